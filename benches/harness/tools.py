"""How each tool is run once, in a process of its own, and its answer checked."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness import totals
from harness.host import REPOSITORY
from harness.inputs import Input
from harness.inputs.claude_code import project_folder
from harness.peers import clickhouse, duckdb, polars
from harness.totals import NANOS, BenchmarkError, Group, Sums, Totals

RSS_UNIT = 1 if sys.platform == "darwin" else 1024
WEIR_USAGE = "weir usage"


@dataclass(frozen=True)
class Sample:
    seconds: float
    peak_bytes: int
    # The peak before the timed query, for a peer that runs inside Python.
    startup_bytes: int | None = None


@dataclass(frozen=True)
class Tool:
    name: str
    # Takes a shape and an empty folder to work in.
    run: Callable[[str, Path], Sample]
    shapes: Sequence[str] = ("",)


def execute(command: Sequence[str | Path], scratch: Path, **environment: str) -> Sample:
    """Runs a whole process, which leaves its output in `scratch/stdout`."""
    launch: list[str | Path] = [sys.executable, "-IS", Path(__file__).with_name("launch.py"), "measured"]
    with (scratch / "stdout").open("wb") as stdout:
        process = subprocess.run(
            [*launch, *command],
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=subprocess.PIPE,
            cwd=scratch,
            env=os.environ | environment,
            text=True,
        )
    if process.returncode:
        raise BenchmarkError(f"exit code {process.returncode}\n{process.stderr[-2000:]}")
    seconds, peak = (scratch / "measured").read_text().split()
    (scratch / "measured").unlink()
    return Sample(float(seconds), int(peak) * RSS_UNIT)


def printing_csv(command: Sequence[str | Path], logs: Input, scratch: Path) -> Sample:
    sample = execute(command, scratch)
    totals.compare(totals.read_csv(scratch / "stdout"), logs.expected)
    return sample


def weir_tools(weir: Path, logs: Input) -> list[Tool]:
    def sql(table: str) -> list[str | Path]:
        sums = ", ".join(f"sum({name}) as {name}" for name in (*Sums._fields[:-1], "cost"))
        groups = f"{logs.payer}, model, cast(event_time as date) as day"
        return [weir, "sql", f"select {groups}, {sums} from {table} group by 1, 2, 3", "--format", "csv"]

    def usage(_: str, scratch: Path) -> Sample:
        options = ["--by", f"{logs.payer},model,day", "--time-zone", "UTC", "--format", "csv"]
        return printing_csv([weir, "usage", logs.path, *options], logs, scratch)

    def query(_: str, scratch: Path) -> Sample:
        return printing_csv(sql(f"usage('{logs.path}')"), logs, scratch)

    def durable(_: str, scratch: Path) -> Sample:
        pipeline, data = REPOSITORY / "pipelines/metering.yaml", scratch / "data"
        sample = execute([weir, "run", pipeline, "--set", f"input={logs.path}", "--data", data], scratch)
        printing_csv([*sql("usage"), "--data", data], logs, scratch)
        return sample

    return [Tool(WEIR_USAGE, usage), Tool("weir sql", query), Tool("weir run (durable)", durable)]


def library_tools(logs: Input, warm_up: Input) -> list[Tool]:
    def tool(name: str, module: str, shapes: dict[str, list[str]]) -> Tool:
        def run(shape: str, scratch: Path) -> Sample:
            output = scratch / "totals.csv"
            arguments = [module, logs.dialect, shape, warm_up.pattern, logs.pattern, str(output)]
            process = execute([sys.executable, "-m", "harness.peers", *arguments], scratch)
            totals.compare(totals.read_csv(output), logs.expected)
            query = json.loads((scratch / "stdout").read_text())
            return replace(process, seconds=query["seconds"], startup_bytes=query["startup_rss"] * RSS_UNIT)

        return Tool(name, run, shapes[logs.dialect])

    return [
        tool("ClickHouse (schema)", "clickhouse", clickhouse.SCHEMA_SHAPES),
        tool("ClickHouse (tuned)", "clickhouse", clickhouse.SHAPES),
        tool("ClickHouse (text search)", "clickhouse", clickhouse.SEARCH_SHAPES),
        tool("DuckDB", "duckdb", duckdb.SHAPES),
        tool("Polars", "polars", polars.SHAPES),
    ]


def duckdb_command_line(peers: Path, logs: Input) -> Tool:
    def run(shape: str, scratch: Path) -> Sample:
        binary = native_binary(peers, "lib/*/site-packages/duckdb_cli/duckdb")
        query = duckdb.query(logs.dialect, shape, logs.pattern)
        return printing_csv([binary, "-no-init", "-csv", "-c", query], logs, scratch)

    return Tool("DuckDB command line", run, duckdb.SHAPES[logs.dialect])


def ccusage(peers: Path, logs: Input) -> Tool:
    def run(_: str, scratch: Path) -> Sample:
        options = ["--instances", "--json", "--offline", "--mode", "calculate", "--timezone", "UTC"]
        command: list[str | Path] = [ccusage_binary(peers), "claude", "daily", *options]
        sample = execute(command, scratch, CLAUDE_CONFIG_DIR=str(logs.home))
        # It counts no calls, takes a file's folder for its project, and sums costs as floats.
        expected: Totals = {}
        for group, sums in logs.expected.items():
            folder = logs.path.parent.name if logs.layout == "one" else project_folder(group.payer)
            totals.add(expected, group._replace(payer=folder), sums._replace(calls=0))
        totals.compare(read_ccusage(scratch / "stdout"), expected, cost_tolerance_nanos=10)
        return sample

    return Tool("ccusage", run)


def read_ccusage(path: Path) -> Totals:
    found: Totals = {}
    for project, days in json.loads(path.read_text())["projects"].items():
        for day in days:
            for model in day["modelBreakdowns"]:
                tokens = [
                    model[f"{name}Tokens"] for name in ("input", "cacheRead", "cacheCreation", "output")
                ]
                sums = Sums._make([0, *tokens, sum(tokens), round(model["cost"] * NANOS)])
                totals.add(found, Group(project, model["modelName"], day["date"]), sums)
    return found


def ccusage_binary(peers: Path) -> Path:
    return native_binary(peers, "node_modules/@ccusage/*/bin/ccusage")


def native_binary(peers: Path, pattern: str) -> Path:
    """The program itself: its package's launcher would add Python's or Node's start-up."""
    for path in peers.glob(pattern):
        return path
    raise BenchmarkError(f"{peers / pattern} is not installed")
