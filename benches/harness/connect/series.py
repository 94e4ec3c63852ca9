"""Prometheus and Loki replies into totals: `weir sql` beside `requests` and pandas."""

import csv
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from statistics import median
from urllib.request import ProxyHandler, build_opener

from harness.connect.series_replay import SERIES, START, labels, replaying, value
from harness.host import REPOSITORY
from harness.stream.processes import running
from harness.tools import Sample, execute
from harness.totals import BenchmarkError

RUNS = 3
# The rows of the large case. The others have a hundredth of them, and ten times as many.
LARGE = {"prometheus": 2_000_000, "loki": 400_000}
ROWS_A_SECOND = {"prometheus": SERIES, "loki": 1000}
STATEMENTS = {
    "prometheus": "SELECT job, count(*), sum(value), max(event_time) "
    "FROM prometheus('server', 'load', {start}, {end}, 1) GROUP BY job",
    "loki": "SELECT job, count(*), sum(length(line) + length(trace_id)), max(event_time) "
    "FROM loki('server', '{{job=~\".+\"}}', {start}, {end}) GROUP BY job",
}


def totals(lines: list[str]) -> dict[str, tuple[int, float, datetime]]:
    rows = csv.reader(lines[1:])
    return {job: (int(count), float(total), datetime.fromisoformat(last)) for job, count, total, last in rows}


def measure(weir: Path, work: Path, service: str, url: str, seconds: int) -> list[str]:
    """One row of the table. The first round is not counted: in it the replies are made."""
    (work / "weir.yaml").write_text(f"connections:\n  server: {{type: {service}, url: '{url}'}}\n")
    end, rows = START + seconds - (service == "prometheus"), seconds * ROWS_A_SECOND[service]
    statement = STATEMENTS[service].format(start=START, end=end)
    peer: list[str | Path] = [sys.executable, "-P", Path(__file__).with_name("series_peer.py")]
    ours: list[Sample] = []
    theirs: list[Sample] = []
    for _ in range(1 + RUNS):
        ours.append(execute([weir, "sql", statement, "--format", "csv"], work))
        found = totals((work / "stdout").read_text().splitlines())
        process = execute([*peer, service, url, str(START), str(end)], work)
        took, *expected = (work / "stdout").read_text().splitlines()
        theirs.append(replace(process, seconds=float(took)))
        if found != totals(expected) or sum(count for count, _, _ in found.values()) != rows:
            raise BenchmarkError(f"{service}: {rows} rows gave {found} and {totals(expected)}")
    times = [median(sample.seconds for sample in samples[1:]) for samples in (ours, theirs)]
    peaks = [median(sample.peak_bytes for sample in samples[1:]) / 1e6 for samples in (ours, theirs)]
    ratio = f"{times[1] / times[0]:.1f}×"
    return [f"{rows:,}", *(f"{took:.3f}" for took in times), ratio, *(f"{peak:.0f}" for peak in peaks)]


@contextmanager
def real_prometheus(work: Path, seconds: int) -> Iterator[str]:
    """With the samples that the replaying server answers with."""
    folder, script = work / "prometheus", REPOSITORY / "scripts/metrics-server"
    folder.mkdir()
    subprocess.run([script, "install"], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with running([script, "prometheus", folder, str(port)], folder) as server:
        while True:
            server.check()
            with suppress(OSError), build_opener(ProxyHandler({})).open(f"{url}/-/ready"):
                break
            time.sleep(0.1)
        for first in range(START, START + seconds, 1000):
            times = range(first, min(first + 1000, START + seconds))
            series = [
                {
                    "labels": {"__name__": "load", **labels(index)},
                    "samples": [(second * 1000, value(index, second)) for second in times],
                }
                for index in range(SERIES)
            ]
            writer = REPOSITORY / "cli/tests/services/remote_write.py"
            subprocess.run([sys.executable, writer, url], input=json.dumps(series), text=True, check=True)
        yield url


def run(weir: Path, work: Path, scale: float) -> list[str]:
    def seconds(service: str, factor: float) -> int:
        return max(1, round(LARGE[service] * scale * factor / ROWS_A_SECOND[service]))

    table = []
    for service in LARGE:
        for factor in (0.01, 1, 10):
            with replaying() as url:
                cells = measure(weir, work, service, url, seconds(service, factor))
            table.append([f"{service.title()}, prepared replies", *cells])
    with real_prometheus(work, seconds("prometheus", 1)) as url:
        cells = measure(weir, work, "prometheus", url, seconds("prometheus", 1))
        table.append(["A real Prometheus, end to end", *cells])
    return [
        "### Prometheus and Loki, beside `requests` and pandas",
        "",
        "| Server | Rows | Weir, s | Python, s | Python ÷ Weir | Weir, peak MB | Python, peak MB |",
        "|---|--:|--:|--:|--:|--:|--:|",
        *(f"| {' | '.join(row)} |" for row in table),
        "",
        f"Median of {RUNS} interleaved runs, whose totals were equal. "
        "Weir's time is its whole process, and Python's begins after its imports.",
    ]
