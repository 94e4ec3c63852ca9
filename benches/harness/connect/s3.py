"""`weir usage` over objects beside Polars, and what following a large prefix asks of the server."""

import json
import os
import socket
import socketserver
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from harness import totals
from harness.host import REPOSITORY
from harness.inputs import openai
from harness.peers import polars
from harness.stream.processes import Process, running
from harness.tools import execute
from harness.totals import BenchmarkError, Totals

KEY_ID, SECRET = "weir-tests", "correct-horse-battery"
SMALL_OBJECTS, CALLS_PER_SMALL_OBJECT = 100_000, 5
LARGE_OBJECTS = 4
# Past the pause between two full listings of that many objects.
IDLE_SECONDS = 120
RUNS = 3
PIPELINE = """
sources:
  calls: {type: file, path: s3://weir/small, events: model_calls}
steps:
  usage: {type: meter, input: calls}
sinks:
  usage: {type: table, input: usage}
"""


def variables(port: int) -> dict[str, str]:
    url = f"http://127.0.0.1:{port}"
    return {
        "AWS_ENDPOINT_URL": url,
        "AWS_ENDPOINT_URL_S3": url,
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_SESSION_TOKEN": "",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def wait_until(process: Process, is_done: Callable[[], bool], seconds: float = 600) -> float:
    began = time.perf_counter()
    while not is_done():
        process.check()
        if time.perf_counter() - began > seconds:
            raise BenchmarkError(f"waited {seconds} s in vain; see {process.log}")
        time.sleep(0.1)
    return time.perf_counter() - began


@contextmanager
def minio(folder: Path) -> Iterator[int]:
    script = REPOSITORY / "scripts/s3-server"
    subprocess.run([script, "install"], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def is_healthy() -> bool:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/minio/health/cluster"):
            return True
        return False

    folder.mkdir(parents=True)
    with running([script, "run", folder, str(port)], folder) as server:
        wait_until(server, is_healthy)
        yield port


@contextmanager
def counting(port: int) -> Iterator[tuple[int, list[bytes]]]:
    """A port that leads to `port`, and the first line of each request without a body that passes it."""
    requests: list[bytes] = []

    def answer(server: socket.socket, client: socket.socket) -> None:
        with suppress(OSError):
            while data := server.recv(1 << 16):
                client.sendall(data)
            client.shutdown(socket.SHUT_RDWR)

    class Forward(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server:
                threading.Thread(target=answer, args=(server, self.request), daemon=True).start()
                head: list[bytes] = []
                for line in self.rfile:
                    head.append(line)
                    if line == b"\r\n":
                        requests.append(head[0])
                        server.sendall(b"".join(head))
                        head.clear()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forward) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        yield relay.server_address[1], requests
        relay.shutdown()


def upload(port: int, objects: Iterable[tuple[str, str]]) -> None:
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    from pyarrow.fs import S3FileSystem

    bucket = S3FileSystem(
        access_key=KEY_ID,
        secret_key=SECRET,
        region="us-east-1",
        endpoint_override=f"http://127.0.0.1:{port}",
        allow_delayed_open=True,
    )

    def put(entry: tuple[str, str]) -> None:
        with bucket.open_output_stream(f"weir/{entry[0]}") as stream:
            stream.write(entry[1].encode())

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(put, objects))


def split(folder: str, lines: list[str], count: int) -> Iterator[tuple[str, str]]:
    for number in range(count):
        part = lines[number * len(lines) // count : (number + 1) * len(lines) // count]
        yield f"{folder}/{number // 1000:03}/{number:06}.jsonl", "".join(part)


def compare(weir: Path, work: Path, port: int, folder: str, expected: Totals) -> str:
    """Each tool's best time and peak memory. Polars' time leaves out starting Python."""
    usage = ["usage", f"s3://weir/{folder}", "--by", "account,model,day", "--format", "csv"]
    peer = [sys.executable, "-m", "harness.connect.s3", f"s3://weir/{folder}/*/*.jsonl", str(port)]
    environment = variables(port) | {"TZ": "UTC", "PYTHONPATH": str(REPOSITORY / "benches")}
    ours, theirs = [], []
    for _ in range(RUNS):
        sample = execute([weir, *usage], work, **environment)
        totals.compare(totals.read_csv(work / "stdout"), expected)
        ours.append((sample.seconds, sample.peak_bytes))
        sample = execute(peer, work, **environment)
        totals.compare(totals.read_csv(work / "polars.csv"), expected)
        theirs.append((float((work / "stdout").read_text()), sample.peak_bytes))
    return " | ".join(f"{seconds:.2f} s, {peak / 1e6:.0f} MB" for seconds, peak in (min(ours), min(theirs)))


def follow(weir: Path, work: Path, port: int, late: list[str], seconds: float) -> list[str]:
    (work / "following.yaml").write_text(PIPELINE)
    first = execute([weir, "run", "following.yaml"], work, **variables(port))
    again = execute([weir, "run", "following.yaml"], work, **variables(port))
    manifests = work / ".weir/pipelines/following/manifests"

    with (
        counting(port) as (relay, requests),
        running([weir, "run", "following.yaml", "--follow"], work, **variables(relay)) as run,
    ):

        def delay(key: str, line: str) -> float:
            before = max(manifests.glob("*.json"))
            upload(port, [(key, line)])
            return wait_until(run, lambda: max(manifests.glob("*.json")) != before)

        delay("small/999/first.jsonl", late[0])
        start, cpu = len(requests), run.cpu_seconds()
        time.sleep(seconds)
        idle, cpu = requests[start:], run.cpu_seconds() - cpu
        delays = delay("small/999/last.jsonl", late[1]), delay("small/000/000000-late.jsonl", late[2])
        peak = run.peak_bytes()
    listings = sum(b"list-type=2" in line for line in idle)
    position = json.loads(max(manifests.glob("*.json")).read_text())["manifest"]["sources"]["calls"]
    return [
        "| Following the small objects | |",
        "|---|---:|",
        f"| The first `weir run` | {first.seconds:.1f} s, {first.peak_bytes / 1e6:.0f} MB |",
        f"| The next, with nothing new | {again.seconds:.1f} s |",
        f"| Requests in {seconds:.0f} idle seconds | {listings} listings, {len(idle) - listings} others |",
        f"| CPU in that time, and peak memory | {cpu:.1f} s, {peak / 1e6:.0f} MB |",
        f"| From upload to commit, for a key after all others | {delays[0]:.1f} s |",
        f"| The same, for a key among the first | {delays[1]:.1f} s |",
        f"| The position in the last manifest | {len(json.dumps(position)) / 1e3:.1f} kB |",
    ]


def run(weir: Path, work: Path, scale: float) -> list[str]:
    """`work` must not hold an earlier run."""
    weir, work = weir.resolve(), work.resolve() / "s3"
    small = max(LARGE_OBJECTS, round(SMALL_OBJECTS * scale))
    expected: Totals = {}
    files = openai.generate(small * CALLS_PER_SMALL_OBJECT, expected)
    lines = [line for _, text in files for line in text.splitlines(keepends=True)]
    late = [line.replace("chatcmpl-", "chatcmpl-L") for line in islice(lines, 3)]
    report = [
        f"| {sum(map(len, lines)) / 1e6:,.0f} MB of calls on MinIO | `weir usage` | Polars |",
        "|---|---:|---:|",
    ]
    with minio(work / "server") as port:
        for folder, count in [("large", LARGE_OBJECTS), ("small", small)]:
            upload(port, split(folder, lines, count))
            report.append(f"| in {count:,} objects | {compare(weir, work, port, folder, expected)} |")
        return [*report, "", *follow(weir, work, port, late, max(3, IDLE_SECONDS * min(scale, 1)))]


def read_with_polars(pattern: str, port: int) -> None:
    names = ["AWS_ENDPOINT_URL", "AWS_REGION", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]
    options = {name.lower(): variables(port)[name] for name in names} | {"aws_allow_http": "true"}
    os.environ.pop("AWS_SESSION_TOKEN")
    began = time.perf_counter()
    sums = polars.query("openai", "scan_ndjson, group_by", pattern, options)
    sums.collect(engine="streaming").write_csv("polars.csv")
    print(time.perf_counter() - began)


if __name__ == "__main__":
    read_with_polars(sys.argv[1], int(sys.argv[2]))
