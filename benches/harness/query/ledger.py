"""Seeded calls, metered by Weir into a data folder that both engines then read."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import duckdb

from harness.rates import RATES

DAYS = 300
ACCOUNTS = 1000
PIPELINE = """
name: metering
sources:
  calls: {type: file, path: calls, events: model_calls}
steps:
  usage: {type: meter, input: calls}
sinks:
  usage: {type: table, input: usage}
"""


def calls(start: int, end: int, per_day: int) -> str:
    """SQL for the calls with these numbers, in the order of time. A few accounts make most of them."""
    return f"""
        SELECT 'chatcmpl-' || substr(md5(i::text), 1, 29) AS call_id,
               TIMESTAMPTZ '2026-01-01 00:00:00Z'
                   + to_microseconds(i * 86400000000 // {per_day}) AS event_time,
               printf('account-%04d', floor({ACCOUNTS} * pow(hash(i, 1) % 100000 / 100000, 3))::int)
                   AS account,
               'project-' || hash(i, 2) % 12 AS project,
               'session-' || (i // 5000 * 200 + hash(i, 3) % 200) AS session_id,
               {list(RATES)}[1 + (hash(i, 4) % {len(RATES)})::int] AS model,
               (200 + hash(i, 5) % 1000 * (1 + hash(i, 6) % 12))::bigint AS latency_ms,
               (20 + hash(i, 7) % 4000)::bigint AS input_tokens,
               (hash(i, 8) % 16 // 8 * (hash(i, 9) % 20000))::bigint AS cache_read_tokens,
               (1 + hash(i, 10) % 1500)::bigint AS output_tokens
        FROM range({start}, {end}) AS numbers(i)"""


@dataclass(frozen=True)
class Ledger:
    folder: Path
    rows: int

    def files(self) -> list[str]:
        """Those of `usage` that the newest manifest lists."""
        home = self.folder / ".weir/pipelines/metering"
        manifest = json.loads(max((home / "manifests").glob("*.json")).read_text())["manifest"]
        return [str(home / "files" / file["name"]) for file in manifest["histories"]["usage"]["files"]]


def prepare(weir: Path, data: Path, per_day: int, days: int) -> Ledger:
    """Both steps go on from what an earlier run left."""
    folder = data / f"query-{per_day}-{days}"
    (folder / "calls").mkdir(parents=True, exist_ok=True)
    for day in range(days):
        file = folder / f"calls/{day:04}.parquet"
        if not file.exists():
            query = calls(day * per_day, (day + 1) * per_day, per_day)
            duckdb.execute(f"COPY ({query}) TO ? (FORMAT parquet)", [str(folder / "draft")])
            (folder / "draft").rename(file)
    (folder / "metering.yaml").write_text(PIPELINE)
    subprocess.run([weir, "run", "metering.yaml"], cwd=folder, check=True, stdout=sys.stderr)
    return Ledger(folder, per_day * days)
