"""How each engine is started on a pair of topics."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from harness.host import REPOSITORY
from harness.rates import OPENAI
from harness.stream.kafka import Topics
from harness.stream.processes import Process, running

KAFKA_STREAMS = REPOSITORY / "benches/kafka-streams"
PIPELINE = """
name: stream
sources:
  calls: {type: kafka, connection: kafka, topic: INPUT, events: model_calls}
steps:
  usage: {type: meter, input: calls}
  minutely:
    type: window
    input: usage
    size: 1m
    by: [account, model]
    select:
      calls: sum(calls)
      input_tokens: sum(input_tokens)
      cache_read_tokens: sum(cache_read_tokens)
      output_tokens: sum(output_tokens)
      cost: sum(cost)
sinks:
  usage: {type: table, input: usage}
  minutely: {type: table, input: minutely}
  out: {type: kafka, connection: kafka, input: minutely, topic: OUTPUT, updates: true}
"""


@dataclass(frozen=True)
class Contender:
    name: str
    guarantee: str
    # Takes the topics and an empty folder.
    start: Callable[[Topics, Path], AbstractContextManager[Process]]


def write_pipeline(topics: Topics, folder: Path, history: Path | None = None) -> None:
    pipeline = PIPELINE.replace("INPUT", topics.input).replace("OUTPUT", topics.output)
    if history:
        source = json.dumps({"type": "file", "path": str(history), "events": "model_calls"})
        pipeline = pipeline.replace("input: calls}", "input: [[calls, history]]}")
        pipeline = pipeline.replace("steps:", f"  history: {source}\nsteps:")
    (folder / "stream.yaml").write_text(pipeline)
    (folder / "weir.yaml").write_text(f"connections: {{kafka: {{type: kafka, brokers: '{topics.brokers}'}}}}")


def follow(binary: Path, folder: Path) -> AbstractContextManager[Process]:
    return running([binary, "run", "stream.yaml", "--follow", "--data", "data"], folder)


def weir(binary: Path) -> Contender:
    def start(topics: Topics, folder: Path) -> AbstractContextManager[Process]:
        write_pipeline(topics, folder)
        return follow(binary, folder)

    return Contender("Weir", "exactly once", start)


def build_kafka_streams() -> None:
    goals = ["compile", "dependency:copy-dependencies"]
    subprocess.run(
        ["mvn", "--batch-mode", "--quiet", *goals], cwd=KAFKA_STREAMS, stdout=sys.stderr, check=True
    )


def kafka_streams(stores: str) -> Contender:
    def start(topics: Topics, folder: Path) -> AbstractContextManager[Process]:
        rates = json.dumps([{"model": model} | rates._asdict() for model, rates in OPENAI.items()])
        classes = f"{KAFKA_STREAMS}/target/classes:{KAFKA_STREAMS}/target/dependency/*"
        java = ["java", "-Xmx4g", "-XX:+UseParallelGC", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
        arguments = [
            topics.brokers,
            topics.input,
            topics.output,
            str(folder / "state"),
            stores.lower(),
            rates,
        ]
        return running([*java, "-cp", classes, "Meter", *arguments], folder)

    return Contender(f"Kafka Streams ({stores})", "exactly once", start)


def pathway(threads: int) -> Contender:
    def start(topics: Topics, folder: Path) -> AbstractContextManager[Process]:
        job = [
            sys.executable,
            "-m",
            "harness.stream.pathway_job",
            topics.brokers,
            topics.input,
            topics.output,
        ]
        return running(job, folder, PATHWAY_THREADS=str(threads))

    return Contender(f"Pathway ({threads} thread{'s' * (threads > 1)})", "at least once", start)


def peers() -> list[Contender]:
    threads = sorted({1, len(os.sched_getaffinity(0))})
    return [kafka_streams("RocksDB"), kafka_streams("memory"), *map(pathway, threads)]
