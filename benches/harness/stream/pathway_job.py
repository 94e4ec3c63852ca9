"""The job in Pathway. Every expression runs in its Rust engine; none calls back into Python."""

import sys

import pathway as pw

from harness.rates import OPENAI

FIELDS = {
    "call_id": (str, "/response/id"),
    "account": (str, "/account"),
    "model": (str, "/response/model"),
    "created": (int, "/response/created"),
    "prompt": (int, "/response/usage/prompt_tokens"),
    "cached": (int, "/response/usage/prompt_tokens_details/cached_tokens"),
    "output": (int, "/response/usage/completion_tokens"),
}


def main(brokers: str, source: str, sink: str) -> None:
    this, reducers = pw.this, pw.reducers
    reports = pw.io.kafka.read(
        {"bootstrap.servers": brokers, "group.id": source, "auto.offset.reset": "earliest"}
        # By default librdkafka sleeps for a second whenever its queue is full.
        | {"isolation.level": "read_committed", "fetch.queue.backoff.ms": "10"},
        topic=source,
        format="json",
        schema=pw.schema_from_types(**{name: kind for name, (kind, _) in FIELDS.items()}),
        json_field_paths={name: path for name, (_, path) in FIELDS.items()},
        autocommit_duration_ms=250,
        name="calls",
    )
    # A repeat is an exact copy, so grouping by every column deduplicates without a reducer's state.
    columns = [this[name] for name in FIELDS]
    calls = reports.groupby(*columns).reduce(*columns).with_columns(minute=this.created // 60)
    sums = calls.groupby(this.account, this.model, this.minute).reduce(
        this.account,
        this.model,
        this.minute,
        calls=reducers.count(),
        input_tokens=reducers.sum(this.prompt - this.cached),
        cache_read_tokens=reducers.sum(this.cached),
        output_tokens=reducers.sum(this.output),
    )
    cost = -1
    for model, rates in OPENAI.items():
        prompt = this.input_tokens * rates.input + this.cache_read_tokens * rates.cache_read
        cost = pw.if_else(this.model == model, prompt + this.output_tokens * rates.output, cost)
    pw.io.kafka.write(sums.with_columns(cost_nanos=cost), {"bootstrap.servers": brokers}, sink, format="json")
    backend = pw.persistence.Backend.filesystem("state")
    pw.run(
        monitoring_level=pw.MonitoringLevel.NONE,
        persistence_config=pw.persistence.Config(backend, snapshot_interval_ms=250),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
