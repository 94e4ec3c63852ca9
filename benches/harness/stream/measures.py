"""The four measurements. Each has topics and a folder of its own."""

import json
import os
import subprocess
import time
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness.stream import contenders, kafka
from harness.stream.contenders import Contender
from harness.stream.kafka import Output, Topics
from harness.stream.load import HISTORY_ACCOUNT, Load
from harness.stream.processes import Process
from harness.totals import BenchmarkError

# The latency of one message in this many is measured.
SAMPLE_EVERY = 50
TICK = 0.004
QUIET_SECONDS = 6


@dataclass(frozen=True)
class Throughput:
    events_per_second: float
    cpu_seconds: float
    peak_bytes: int


@dataclass(frozen=True)
class Latency:
    events_per_second: float
    # In order.
    seconds: list[float]


@dataclass(frozen=True)
class Idle:
    cores: float
    changed_files: int
    messages: int


@dataclass(frozen=True)
class Bench:
    brokers: str
    data: Path
    load: Load

    @contextmanager
    def place(self) -> Iterator[tuple[Topics, Path, Output]]:
        with kafka.topics(self.brokers) as topics, TemporaryDirectory(dir=self.data) as folder:
            output = Output(topics)
            with closing(output.consumer):
                yield topics, Path(folder), output

    def send_warm_up(self, topics: Topics) -> None:
        topics.send(topics.producer(enable_idempotence="true"), self.load.warm_up.messages())

    def drain(self, topics: Topics, output: Output, engine: AbstractContextManager[Process]) -> Throughput:
        """The timed messages wait in an open transaction, which is committed once the engine is warm."""
        self.send_warm_up(topics)
        producer = topics.producer(transactional_id=topics.input, transaction_timeout_ms=900_000)
        producer.init_transactions()
        producer.begin_transaction()
        topics.send(producer, self.load.timed.messages())
        # Otherwise an engine's own syncs would wait for the broker's gigabyte.
        os.sync()
        with engine as process:
            output.reach(self.load.warm_up.expected, process)
            cpu, began = process.cpu_seconds(), time.monotonic()
            producer.commit_transaction()
            seconds = output.reach(self.load.timed.expected, process) - began
            return Throughput(
                self.load.timed.count / seconds, process.cpu_seconds() - cpu, process.peak_bytes()
            )

    def throughput(self, contender: Contender) -> Throughput:
        with self.place() as (topics, folder, output):
            return self.drain(topics, output, contender.start(topics, folder))

    def with_state(self, weir: Path, history: Path, keys: int) -> tuple[Throughput, float]:
        """Also returns how long the bounded run took to fill the state."""
        with self.place() as (topics, folder, output):
            contenders.write_pipeline(topics, folder, history)
            began = time.monotonic()
            command(weir, folder, "run", "stream.yaml")
            seconds = time.monotonic() - began
            # Some old calls come again, and the count below shows that the state knew them.
            with min(history.iterdir()).open("rb") as file:
                repeats = [(HISTORY_ACCOUNT.encode(), line) for line in islice(file, 100)]
            topics.send(topics.producer(enable_idempotence="true"), repeats)
            throughput = self.drain(topics, output, contenders.follow(weir, folder))
            check_stored(weir, folder, keys + output.calls)
            return throughput, seconds

    def latency(self, weir: Path, rate: float) -> Latency:
        with self.place() as (topics, folder, output), contenders.weir(weir).start(topics, folder) as process:
            self.send_warm_up(topics)
            output.reach(self.load.warm_up.expected, process)
            os.sync()
            commits, acknowledged = Commits(folder, topics.input), list[tuple[float, Any]]()

            def note(error: object, message: Any) -> None:
                if error:
                    raise BenchmarkError(f"a message was not delivered: {error}")
                acknowledged.append((time.monotonic(), message))

            producer = topics.producer(enable_idempotence="true", queue_buffering_max_messages=2_000_000)
            # Read beforehand, since the producer shares the cores with the broker and with Weir.
            produce, messages = partial(producer.produce, topics.input), iter([*self.load.timed.messages()])
            sent, began = 0, time.monotonic()
            while sent < self.load.timed.count:
                due = int((time.monotonic() - began) * rate) - sent
                for key, value in islice(messages, min(due, 2000)):
                    produce(value, key, on_delivery=None if sent % SAMPLE_EVERY else note)
                    sent += 1
                producer.poll(0)
                commits.look()
                time.sleep(TICK if due < 2000 else 0)
            while producer.flush(TICK):
                commits.look()
            achieved, deadline = sent / (time.monotonic() - began), time.monotonic() + kafka.PATIENCE
            while commits.records < self.load.warm_up.count + sent and time.monotonic() < deadline:
                process.check()
                commits.look()
                time.sleep(TICK)
            output.reach(self.load.timed.expected, process)
            check_stored(weir, folder, output.calls)
            return Latency(achieved, sorted(commits.time_of(message) - at for at, message in acknowledged))

    def idle(self, weir: Path, seconds: float) -> Idle:
        with self.place() as (topics, folder, output), contenders.weir(weir).start(topics, folder) as process:
            self.send_warm_up(topics)
            output.reach(self.load.warm_up.expected, process)
            # Compaction may still be at work. A run that never rests is measured as it is.
            before = files(folder)
            for _ in range(10):
                output.read(QUIET_SECONDS)
                if before == (before := files(folder)):
                    break
            cpu, began, messages = process.cpu_seconds(), time.monotonic(), output.messages
            output.read(seconds)
            process.check()
            cores = (process.cpu_seconds() - cpu) / (time.monotonic() - began)
            return Idle(cores, len({path for path, _ in before ^ files(folder)}), output.messages - messages)


class Commits:
    """When each manifest appeared, which is when a query could first see its rows."""

    def __init__(self, folder: Path, topic: str) -> None:
        self.manifests, self.topic = folder / "data/pipelines/stream/manifests", topic
        self.newest: Path | None = None
        self.seen: list[tuple[float, list[int]]] = []

    @property
    def records(self) -> int:
        return sum(self.seen[-1][1]) if self.seen else 0

    def look(self) -> None:
        newest = max(self.manifests.glob("[0-9]*.json"))
        if newest != self.newest:
            # One that is already gone is credited with its successor's time.
            with suppress(FileNotFoundError):
                now, manifest = time.monotonic(), json.loads(newest.read_bytes())["manifest"]
                partitions = manifest["sources"]["calls"]["position"]["topics"][self.topic]["partitions"]
                self.seen.append((now, [partition["next"] for partition in partitions]))
                self.newest = newest

    def time_of(self, message: Any) -> float:
        first = bisect_right(self.seen, message.offset(), key=lambda seen: seen[1][message.partition()])
        return self.seen[first][0]


def files(folder: Path) -> set[tuple[Path, int]]:
    found = set()
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            found.add((path, path.stat().st_mtime_ns))
    return found


def command(weir: Path, folder: Path, *arguments: str) -> str:
    done = subprocess.run([weir, *arguments, "--data", "data"], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise BenchmarkError(f"weir {arguments[0]}: exit code {done.returncode}\n{done.stderr[-2000:]}")
    return done.stdout


def check_stored(weir: Path, folder: Path, calls: int) -> None:
    stored = command(weir, folder, "sql", "SELECT count(*) FROM usage", "--format", "csv").split()[-1]
    if int(stored) != calls:
        raise BenchmarkError(f"the table has {stored} calls, not {calls}")
