"""The broker, the input topic's producer, and the totals that the output topic shows."""

import json
import socket
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from harness import totals
from harness.host import REPOSITORY
from harness.stream.load import HISTORY_ACCOUNT
from harness.stream.processes import Process, running
from harness.totals import NANOS, BenchmarkError, Group, Sums, Totals

SCRIPT = REPOSITORY / "scripts/kafka/broker"
PARTITIONS = 4
PATIENCE = 900


@dataclass(frozen=True)
class Topics:
    brokers: str
    input: str
    output: str

    def producer(self, **settings: str | int) -> Any:
        named = {name.replace("_", "."): value for name, value in settings.items()}
        return Producer(client(self.brokers) | {"partitioner": "murmur2_random"} | named)

    def send(self, producer: Any, messages: Iterable[tuple[bytes, bytes]]) -> None:
        for number, (key, value) in enumerate(messages):
            producer.produce(self.input, value, key)
            while number % 1000 == 0 and len(producer) > 50_000:
                producer.poll(0.01)
        if producer.flush(PATIENCE):
            raise BenchmarkError("the broker did not take the messages")


def client(brokers: str) -> dict[str, str | int]:
    return {"bootstrap.servers": brokers, "log_level": 2}


@contextmanager
def broker(folder: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        port, controller = one.getsockname()[1], other.getsockname()[1]
    # Kafka Streams stamps its messages with event time, which retention must not go by.
    (folder / "extra.properties").write_text("log.retention.ms=-1\nlog.segment.delete.delay.ms=0\n")
    command: list[str | Path] = [SCRIPT, "run", folder, str(port), str(controller)]
    with running(command, folder, KAFKA_JAVA_OPTIONS="-Xms1g -Xmx1g -XX:+UseParallelGC") as process:
        while True:
            process.check()
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        yield f"127.0.0.1:{port}"


@contextmanager
def topics(brokers: str) -> Iterator[Topics]:
    name, admin = uuid.uuid4().hex[:8], AdminClient(client(brokers))
    made = Topics(brokers, f"{name}-calls", f"{name}-minutely")
    new = [NewTopic(topic, PARTITIONS, 1) for topic in (made.input, made.output)]
    for created in admin.create_topics(new, operation_timeout=60).values():
        created.result()
    yield made
    own = [topic for topic in admin.list_topics(timeout=60).topics if name in topic]
    for deleted in admin.delete_topics(own, operation_timeout=60).values():
        deleted.result()


class Output:
    """The latest committed row of each group."""

    def __init__(self, topics: Topics) -> None:
        settings = {"group.id": "benchmark", "enable.auto.commit": "false", "fetch.wait.max.ms": 100}
        self.consumer = Consumer(client(topics.brokers) | settings | {"isolation.level": "read_committed"})
        self.consumer.assign([TopicPartition(topics.output, n, OFFSET_BEGINNING) for n in range(PARTITIONS)])
        self.found: Totals = {}
        self.calls = 0
        self.messages = 0

    def read(self, seconds: float) -> None:
        for message in self.consumer.consume(10_000, seconds):
            if message.error():
                raise BenchmarkError(f"reading the output: {message.error()}")
            self.messages += 1
            row = json.loads(message.value(), parse_float=Decimal)
            # Pathway also sends a retraction of each row that it replaces, in either order.
            if row.get("diff", 1) > 0 and row["account"] != HISTORY_ACCOUNT:
                self.keep(row)

    def keep(self, row: dict[str, Any]) -> None:
        if "minute" in row:
            minute, cost = row["minute"], row["cost_nanos"]
        else:
            minute = int(datetime.fromisoformat(row["window_start"]).timestamp()) // 60
            cost = row["cost"] * NANOS
        if cost != int(cost) or row.get("unpriced_calls"):
            raise BenchmarkError(f"no sum of the list prices gives the cost in {row}")
        group = Group(row["account"], row["model"], str(minute))
        uncached, read, output = row["input_tokens"], row["cache_read_tokens"], row["output_tokens"]
        self.calls += row["calls"] - (self.found[group].calls if group in self.found else 0)
        self.found[group] = Sums(row["calls"], uncached, read, 0, output, uncached + read + output, int(cost))

    def reach(self, expected: Totals, process: Process) -> float:
        """Returns when the output came to hold every call, having checked each group."""
        calls, deadline = sum(sums.calls for sums in expected.values()), time.monotonic() + PATIENCE
        while self.calls < calls and time.monotonic() < deadline:
            process.check()
            self.read(0.01)
        reached = time.monotonic()
        self.read(0.5)
        totals.compare(self.found, expected)
        return reached
