"""Times Weir's connectors beside each service's usual Python client."""

import argparse
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from harness.connect import clickhouse, s3, series
from harness.host import REPOSITORY, build_weir, machine
from harness.totals import BenchmarkError

PARTS = {"clickhouse": clickhouse.run, "series": series.run, "s3": s3.run}


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/connect", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--weir", type=Path, help="a Weir binary to use instead of building one")
    add("--data", type=Path, default=REPOSITORY / "benches/.data", help="where temporary files go")
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="what to measure (default all)")
    add("--scale", type=float, default=1, help="multiplies the large inputs' size (default 1)")
    arguments = parser.parse_args()
    if arguments.scale <= 0:
        parser.error("--scale must be positive")
    weir, data = (arguments.weir or build_weir()).resolve(), arguments.data.resolve()
    data.mkdir(parents=True, exist_ok=True)
    peers = [f"{name} {version(name)}" for name in ("clickhouse-connect", "requests", "pandas", "pyarrow")]
    own = subprocess.check_output([weir, "--version"], text=True).strip()
    print(f"{machine()}\n{own}, {', '.join(peers)}.")
    for part in arguments.parts:
        with TemporaryDirectory(dir=data) as work:
            print("", *PARTS[part](weir, Path(work), arguments.scale), sep="\n", flush=True)


if __name__ == "__main__":
    # So that the servers are stopped too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except (BenchmarkError, OSError, subprocess.CalledProcessError) as failure:
        sys.exit(f"error: {failure}")
