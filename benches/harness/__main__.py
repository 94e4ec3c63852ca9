"""Times Weir beside its peers: decode, deduplicate, price, and sum by payer, model and day."""

import argparse
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import inputs, report, tools
from harness.host import REPOSITORY, build_weir
from harness.inputs import Input
from harness.report import Result
from harness.tools import Sample, Tool
from harness.totals import BenchmarkError

CALLS = {"claude": 120_000, "openai": 1_000_000}
# With the repeated lines, 100 lines.
SMALL_CALLS = 98
CASES = ["claude-one", "claude-many", "openai-one", "openai-many", "small"]
# A shape that comes this close to the fastest gets more tries.
CLOSE = 1.3


def parse_arguments() -> argparse.Namespace:
    def absolute(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(prog="benches/run", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--weir", type=absolute, help="a Weir binary to use instead of building one")
    add(
        "--peers",
        type=absolute,
        default=REPOSITORY / "benches/.peers",
        help="where the peers are already installed",
    )
    add("--data", type=absolute, default=REPOSITORY / "benches/.data", help="where inputs are kept")
    add("--scale", type=float, default=1.0, help="multiplies the large inputs' size (default 1)")
    add("--runs", type=int, default=5, help="timed runs of each tool (default 5)")
    add("--cases", nargs="+", choices=CASES, default=CASES, help="which inputs (default all)")
    add("--tools", nargs="+", default=[""], metavar="NAME", help="only tools whose names start like this")
    add("--generate-only", action="store_true", help="write the inputs and stop")
    arguments = parser.parse_args()
    if arguments.scale <= 0 or arguments.runs < 1:
        parser.error("--scale and --runs must be positive")
    return arguments


def prepare(case: str, data: Path, scale: float) -> Input:
    if case == "small":
        return inputs.prepare(data, "openai", SMALL_CALLS, "one")
    dialect, layout = case.split("-")
    return inputs.prepare(data, dialect, max(1, round(CALLS[dialect] * scale)), layout)


def run_once(tool: Tool, shape: str, data: Path) -> Sample:
    label = f"{tool.name} ({shape})" if shape else tool.name
    # Beside the inputs, because the system's temporary folder may be in memory, where syncing is free.
    with TemporaryDirectory(dir=data) as scratch:
        try:
            sample = tool.run(shape, Path(scratch))
        except BenchmarkError as error:
            raise BenchmarkError(f"{label}: {error}") from None
    print(f"  {sample.seconds:7.3f} s  {label}", file=sys.stderr)
    return sample


def fastest_shape(tool: Tool, data: Path) -> str:
    """Tries every shape on the real input, after a run that only warms the cache."""
    run_once(tool, tool.shapes[-1], data)
    if len(tool.shapes) == 1:
        return tool.shapes[0]
    times = {shape: run_once(tool, shape, data).seconds for shape in tool.shapes}
    close = [shape for shape, seconds in times.items() if seconds <= CLOSE * min(times.values())]
    for shape in close * 2 if len(close) > 1 else []:
        times[shape] = min(times[shape], run_once(tool, shape, data).seconds)
    return min(times, key=times.__getitem__)


def measure(contenders: list[Tool], runs: int, data: Path) -> list[Result]:
    results = [Result(tool, fastest_shape(tool, data)) for tool in contenders]
    for run in range(runs):
        for result in results[::-1] if run % 2 else results:
            result.samples.append(run_once(result.tool, result.shape, data))
    return results


def main() -> None:
    arguments = parse_arguments()
    data, peers = arguments.data, arguments.peers
    cases = {case: prepare(case, data, arguments.scale) for case in arguments.cases}
    if arguments.generate_only:
        print("\n".join(f"{logs.path}  {logs.describe()}" for logs in cases.values()))
        return
    wanted = tuple(name.lower() for name in arguments.tools)
    needs_weir = any("weir".startswith(name[:4]) for name in wanted)
    weir = (arguments.weir or build_weir()) if needs_weir else None
    print(report.heading(weir, peers, arguments.runs))
    for case, logs in cases.items():
        contenders = tools.weir_tools(weir, logs) if weir else []
        if case == "small":
            contenders.append(tools.duckdb_command_line(peers, logs))
        else:
            contenders += tools.library_tools(logs, inputs.prepare(data, logs.dialect, SMALL_CALLS, "one"))
        if logs.dialect == "claude":
            contenders.append(tools.ccusage(peers, logs))
        if contenders := [tool for tool in contenders if tool.name.lower().startswith(wanted)]:
            print(case, file=sys.stderr)
            print(f"\n{report.table(logs.describe(), measure(contenders, arguments.runs, data))}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, OSError, subprocess.CalledProcessError) as failure:
        sys.exit(f"error: {failure}")
