"""Times Weir beside Kafka Streams and Pathway: deduplicate, price, and sum by account, model and minute."""

import argparse
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from harness.host import REPOSITORY, build_weir, machine, show
from harness.stream import contenders, kafka, load
from harness.stream.contenders import Contender
from harness.stream.measures import Bench, Throughput
from harness.totals import BenchmarkError

PARTS = ["throughput", "latency", "state", "idle"]


def parse_arguments() -> argparse.Namespace:
    def absolute(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(prog="benches/stream", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--weir", type=absolute, help="a Weir binary to use instead of building one")
    add("--data", type=absolute, default=REPOSITORY / "benches/.data", help="where inputs are kept")
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="what to measure (default all)")
    add("--tools", nargs="+", default=[""], metavar="NAME", help="only peers whose names start like this")
    add("--runs", type=int, default=3, help="timed runs of each tool (default 3)")
    add("--calls", type=int, default=1_000_000, help="calls in the timed part (default 1,000,000)")
    add("--warm-up", type=int, default=400_000, help="calls before it (default 400,000)")
    add("--keys", type=int, default=20_000_000, help="earlier calls, for `state` (default 20,000,000)")
    add("--rate", type=float, help="events a second, for `latency` (default half of Weir's top rate)")
    add("--idle-seconds", type=float, default=20, help="how long `idle` watches (default 20)")
    add("--prepare-only", action="store_true", help="install the peers, write the inputs and stop")
    arguments = parser.parse_args()
    numbers = [arguments.runs, arguments.calls, arguments.warm_up, arguments.keys, arguments.idle_seconds]
    if min(*numbers, 1 if arguments.rate is None else arguments.rate) <= 0:
        parser.error("every number must be positive")
    return arguments


def rate_of(samples: list[Throughput]) -> float:
    return median(sample.events_per_second for sample in samples)


def peak_of(samples: list[Throughput]) -> str:
    return f"{max(sample.peak_bytes for sample in samples) / 1e6:,.0f}"


def race(bench: Bench, field: list[Contender], runs: int) -> list[Throughput]:
    """Returns the samples of the first contender, which is Weir, and so meets the coldest broker."""
    samples: dict[Contender, list[Throughput]] = {contender: [] for contender in field}
    for contender in field * runs:
        try:
            samples[contender].append(bench.throughput(contender))
        except BenchmarkError as error:
            raise BenchmarkError(f"{contender.name}: {error}") from None
        print(f"  {samples[contender][-1].events_per_second:9,.0f}/s  {contender.name}", file=sys.stderr)
    rows = [["Tool", "Guarantee", "Events a second", "Range", "Weir ÷ this", "CPU seconds", "Peak MB"]]
    for contender, own in samples.items():
        rates = [sample.events_per_second for sample in own]
        speed = [f"{rate_of(own):,.0f}", f"{min(rates):,.0f}–{max(rates):,.0f}"]
        ratio, cpu = rate_of(samples[field[0]]) / rate_of(own), median(sample.cpu_seconds for sample in own)
        rows.append([contender.name, contender.guarantee, *speed, f"{ratio:.2f}", f"{cpu:.1f}", peak_of(own)])
    show(f"Throughput: {bench.load.timed.count:,} events, median of {runs}", *rows)
    return samples[field[0]]


def measure(bench: Bench, weir: Path, peers: list[Contender], arguments: argparse.Namespace) -> None:
    parts, keys = arguments.parts, arguments.keys
    needs_top = "throughput" in parts or "state" in parts or ("latency" in parts and not arguments.rate)
    top = race(bench, [contenders.weir(weir), *peers], arguments.runs) if needs_top else []
    if "latency" in parts:
        rate = arguments.rate or rate_of(top) / 2
        latency = bench.latency(weir, rate)
        times = [latency.seconds[int(share * (len(latency.seconds) - 1))] for share in (0.5, 0.99, 1)]
        show(
            "From acknowledgement to queryable",
            ["Events a second, asked", "Sent", "p50 ms", "p99 ms", "Most ms"],
            [f"{rate:,.0f}", f"{latency.events_per_second:,.0f}", *(f"{time * 1000:.0f}" for time in times)],
        )
    if "idle" in parts:
        idle = bench.idle(weir, arguments.idle_seconds)
        show(
            f"Idle for {arguments.idle_seconds:g} seconds",
            ["Share of a core", "Files changed", "Messages sent"],
            [f"{idle.cores:.2%}", str(idle.changed_files), str(idle.messages)],
        )
    if "state" in parts:
        full, seconds = bench.with_state(weir, load.history(bench.data, keys), keys)
        share = full.events_per_second / rate_of(top)
        show(
            "With earlier calls in state",
            ["Earlier calls", "Events a second", "Share", "Peak MB", "Seconds to fill"],
            ["0", f"{rate_of(top):,.0f}", "1.00", peak_of(top), ""],
            [
                f"{keys:,}",
                f"{full.events_per_second:,.0f}",
                f"{share:.2f}",
                peak_of([full]),
                f"{seconds:.0f}",
            ],
        )


def main() -> None:
    arguments = parse_arguments()
    wanted = tuple(name.lower() for name in arguments.tools) if "throughput" in arguments.parts else ()
    peers = [peer for peer in contenders.peers() if peer.name.lower().startswith(wanted)]
    subprocess.run([kafka.SCRIPT, "install"], check=True)
    if any(peer.name.startswith("Kafka Streams") for peer in peers):
        contenders.build_kafka_streams()
    messages = load.prepare(arguments.data, arguments.warm_up, arguments.calls)
    if "state" in arguments.parts:
        load.history(arguments.data, arguments.keys)
    if arguments.prepare_only:
        return
    weir = arguments.weir or build_weir()
    own = subprocess.check_output([weir, "--version"], text=True).strip()
    print(f"{machine()}\n{own}, Kafka and Kafka Streams 4.1.0, Pathway {version('pathway')}.")
    with TemporaryDirectory(dir=arguments.data) as folder, kafka.broker(Path(folder)) as brokers:
        measure(Bench(brokers, arguments.data, messages), weir, peers, arguments)


if __name__ == "__main__":
    # So that the broker and the engines are stopped too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except (BenchmarkError, OSError, subprocess.CalledProcessError) as failure:
        sys.exit(f"error: {failure}")
