"""Reads from and writes to ClickHouse: Weir beside clickhouse-connect's Arrow path, on one server."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

import clickhouse_connect
from clickhouse_connect.driver import Client

from harness.host import REPOSITORY
from harness.tools import Sample, execute
from harness.totals import BenchmarkError

RUNS = 5
SMALL, LARGE = 1_000, 1_000_000
ROWS = """SELECT toInt64(number) AS id,
    toDateTime64('2026-09-01 00:00:00', 6, 'UTC') + toIntervalMillisecond(number * 37) AS event_time,
    concat('chatcmpl-', hex(cityHash64(number))) AS call_id,
    concat('account-', toString(intHash32(number) % 500)) AS account,
    ['gpt-5', 'claude-sonnet-4-5', 'gemini-2.5-flash'][number % 3 + 1] AS model,
    toInt64(intHash32(number) % 90000) AS tokens,
    CAST(toDecimal128(tokens, 18) / 400000, 'Decimal(38, 18)') AS cost
FROM numbers({rows})"""
# It touches every column, so none can be left unread.
WEIR_TOTALS = """SELECT count(*), sum(id), CAST(max(event_time) AS BIGINT), sum(octet_length(call_id)),
    sum(octet_length(account)), sum(octet_length(model)), sum(tokens), CAST(sum(cost) * 400000 AS BIGINT)
FROM ch.source"""
SERVER_TOTALS = """SELECT count(), sum(id), toUnixTimestamp64Micro(max(event_time)), sum(length(call_id)),
    sum(length(account)), sum(length(model)), sum(tokens), toInt64(sum(cost) * 400000) FROM source"""
DIGEST = "SELECT count(), sum(cityHash64(*)) FROM {}"


@contextmanager
def server(folder: Path) -> Iterator[int]:
    command: list[str | Path] = [sys.executable, REPOSITORY / "cli/tests/services/clickhouse.py", folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            yield int(process.stdout.readline().split()[-1])
        finally:
            process.kill()


@dataclass(frozen=True)
class Bench:
    weir: Path
    work: Path
    port: int
    client: Client

    def ask(self, sql: str, format: str = "CSV") -> bytes:
        answer: bytes = self.client.raw_query(sql, fmt=format)
        return answer

    def load(self, rows: int) -> None:
        self.client.command(f"CREATE OR REPLACE TABLE source ORDER BY id AS {ROWS.format(rows=rows)}")
        self.client.command("OPTIMIZE TABLE source FINAL")
        (self.work / "rows.parquet").write_bytes(self.ask("SELECT * FROM source", "Parquet"))

    def peer(self, job: str, is_warm: bool = True) -> Sample:
        command = [sys.executable, "-m", "harness.connect.clickhouse_peer", job, str(self.port)]
        sample = execute(command, self.work, PYTHONPATH=str(REPOSITORY / "benches"))
        return replace(sample, seconds=float((self.work / "seconds").read_text())) if is_warm else sample

    def read(self, tool: Callable[[], Sample]) -> Sample:
        sample = tool()
        got = (self.work / "stdout").read_bytes().splitlines()[-1]
        if got != self.ask(SERVER_TOTALS).strip():
            raise BenchmarkError(f"a read gave the wrong totals: {got!r}")
        return sample

    def write(self, tool: Callable[[], Sample]) -> Sample:
        window = "non_replicated_deduplication_window = 10000"
        self.client.command("DROP TABLE IF EXISTS target SYNC")
        self.client.command(f"CREATE TABLE target AS source ORDER BY id SETTINGS {window}")
        sample = tool()
        if self.ask(DIGEST.format("target")) != self.ask(DIGEST.format("source")):
            raise BenchmarkError("a write left other rows than it was given")
        self.client.command("TRUNCATE TABLE target")
        return sample

    def weir_sql(self) -> Sample:
        return execute([self.weir, "sql", WEIR_TOTALS, "--format", "csv"], self.work)

    def weir_run(self, is_stored: bool) -> Sample:
        """With `is_stored` the rows are committed beforehand, and only their delivery is timed."""
        shutil.rmtree(self.work / ".weir", ignore_errors=True)
        sinks: dict[str, dict[str, str]] = {"kept": {"type": "table", "input": "rows"}}

        def run_pipeline() -> Sample:
            sources = {"rows": {"type": "file", "path": "rows.parquet"}}
            (self.work / "p.yaml").write_text(json.dumps({"name": "p", "sources": sources, "sinks": sinks}))
            return execute([self.weir, "run", "p.yaml"], self.work)

        if is_stored:
            run_pipeline()
        sinks["out"] = {"type": "clickhouse", "connection": "ch", "input": "rows", "table": "target"}
        return run_pipeline()

    def cases(self) -> dict[str, Callable[[], Sample]]:
        return {
            "Read: `weir sql`": partial(self.read, self.weir_sql),
            "Read: `query_arrow`": partial(self.read, partial(self.peer, "whole")),
            "Read: `query_arrow_stream`": partial(self.read, partial(self.peer, "stream")),
            "Read: the same, as a whole process": partial(self.read, partial(self.peer, "stream", False)),
            "Write: Weir's sink, from its stored rows": partial(self.write, partial(self.weir_run, True)),
            "Write: `weir run`, which also stores them": partial(self.write, partial(self.weir_run, False)),
            "Write: `insert_arrow`, from Parquet": partial(self.write, partial(self.peer, "insert")),
            "Write: the same, as a whole process": partial(self.write, partial(self.peer, "insert", False)),
        }


def run(weir: Path, work: Path, scale: float) -> list[str]:
    sizes = [SMALL, int(LARGE * scale), int(10 * LARGE * scale)]
    work = (work / "clickhouse").resolve()
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir(parents=True)
    cells: dict[str, list[str]] = {}
    with server(work / "server") as port:
        connection = {"type": "clickhouse", "url": f"http://127.0.0.1:{port}"}
        (work / "weir.yaml").write_text(json.dumps({"connections": {"ch": connection}}))
        bench = Bench(weir.resolve(), work, port, clickhouse_connect.get_client(host="127.0.0.1", port=port))
        for rows in sizes:
            bench.load(rows)
            rounds = [{name: case() for name, case in bench.cases().items()} for _ in range(RUNS)]
            for name in rounds[0]:
                seconds = median(samples[name].seconds for samples in rounds)
                peak = median(samples[name].peak_bytes for samples in rounds)
                cells.setdefault(name, []).append(f"{seconds:.3f} s, {peak / 1e6:.0f} MB")
    shutil.rmtree(work)
    return [
        "### ClickHouse",
        "",
        f"Time and peak memory, as medians of {RUNS} interleaved runs, each checked against the server."
        " Weir's times are whole processes. Unless they say so, clickhouse-connect's leave out starting"
        " Python and connecting.",
        "",
        f"| Seven columns | {' | '.join(f'{rows:,} rows' for rows in sizes)} |",
        f"|---|{'--:|' * len(sizes)}",
        *(f"| {name} | {' | '.join(row)} |" for name, row in cells.items()),
    ]
