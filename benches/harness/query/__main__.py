"""Times `weir serve` beside DuckDB and a pyarrow Flight server, on the same Parquet files."""

import argparse
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from harness.host import REPOSITORY, build_weir, machine, show
from harness.query import ledger, measures, servers
from harness.totals import BenchmarkError

PARTS = ["queries", "day", "bulk", "crowd"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benches/query", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--weir", type=Path, help="a Weir binary to use instead of building one")
    add("--data", type=Path, default=REPOSITORY / "benches/.data", help="where inputs are kept")
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="what to measure (default all)")
    add("--runs", type=int, default=5, help="timed runs of each tool (default 5)")
    add("--rows", type=int, default=20_000_000, help="rows in the ledger (default 20,000,000)")
    add("--seconds", type=float, default=20, help="how long `crowd` lasts (default 20)")
    add("--prepare-only", action="store_true", help="write and meter the inputs, and stop")
    arguments = parser.parse_args()
    if min(arguments.runs, arguments.seconds) <= 0 or arguments.rows < 150_000:
        parser.error("every number must be positive, and --rows at least 150,000")
    return arguments


def measure_stored(weir: Path, data: Path, arguments: argparse.Namespace) -> None:
    parts, runs, per_day = arguments.parts, arguments.runs, -(-arguments.rows // ledger.DAYS)
    small, large = (ledger.prepare(weir, data, per_day, days) for days in (ledger.DAYS // 10, ledger.DAYS))
    if arguments.prepare_only:
        return
    with servers.weir(weir, small.folder) as of_small, servers.weir(weir, large.folder) as of_large:
        sizes = [(of_small, small), (of_large, large)]
        if "queries" in parts:
            show(f"{large.rows:,} rows, median of {runs}", *measures.ten_queries(of_large, large, runs))
        if "day" in parts:
            show(f"One account and one day, median of {runs * 10}", *measures.one_day(sizes, runs))
        if "bulk" in parts:
            show(f"Bulk DoGet, median of {runs}", *measures.bulk(sizes, runs))


def main() -> None:
    arguments = parse_arguments()
    weir, data = (arguments.weir or build_weir()).resolve(), arguments.data.resolve()
    data.mkdir(parents=True, exist_ok=True)
    peers = [f"{name} {version(name)}" for name in ("duckdb", "pyarrow", "adbc-driver-flightsql")]
    print(
        f"{machine()}\n{subprocess.check_output([weir, '--version'], text=True).strip()}, {', '.join(peers)}."
    )
    if arguments.parts != ["crowd"]:
        measure_stored(weir, data, arguments)
    if "crowd" in arguments.parts and not arguments.prepare_only:
        with TemporaryDirectory(dir=data) as folder:
            title = f"Queries during {arguments.seconds:g} seconds of ingestion"
            show(title, *measures.crowd(weir, Path(folder), arguments.seconds))


if __name__ == "__main__":
    # So that the servers are stopped too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except (BenchmarkError, OSError, subprocess.CalledProcessError) as failure:
        sys.exit(f"error: {failure}")
