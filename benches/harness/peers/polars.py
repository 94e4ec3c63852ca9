"""Polars. A shape is a way to read and a way to deduplicate, on the streaming engine."""

from pathlib import Path

import polars as pl

from harness.peers import USAGE_MARK, Job
from harness.rates import RATES, Rates
from harness.totals import Group

SHAPES = {
    "claude": ["scan_ndjson, group_by", "filtered lines, group_by"],
    "openai": ["scan_ndjson, group_by", "scan_ndjson, unique"],
}

CLAUDE_USAGE = pl.Struct(
    {
        "input_tokens": pl.Int64,
        "cache_read_input_tokens": pl.Int64,
        "output_tokens": pl.Int64,
        "cache_creation": pl.Struct(
            {"ephemeral_5m_input_tokens": pl.Int64, "ephemeral_1h_input_tokens": pl.Int64}
        ),
    }
)
OPENAI_USAGE = pl.Struct(
    {
        "prompt_tokens": pl.Int64,
        "completion_tokens": pl.Int64,
        "prompt_tokens_details": pl.Struct({"cached_tokens": pl.Int64}),
    }
)
# The keys that hold the payer, the time and the response, and the type of its usage.
LAYOUTS = {
    "claude": ("cwd", "timestamp", "message", CLAUDE_USAGE),
    "openai": ("account", "event_time", "response", OPENAI_USAGE),
}


def counts(dialect: str, usage: pl.Expr) -> dict[str, pl.Expr]:
    """Token counts, named after their rates."""
    if dialect == "claude":
        writes = usage.struct["cache_creation"]
        return {
            "input": usage.struct["input_tokens"],
            "cache_read": usage.struct["cache_read_input_tokens"],
            "cache_write_5m": writes.struct["ephemeral_5m_input_tokens"],
            "cache_write_1h": writes.struct["ephemeral_1h_input_tokens"],
            "output": usage.struct["output_tokens"],
        }
    cached = usage.struct["prompt_tokens_details"].struct["cached_tokens"]
    return {
        "input": usage.struct["prompt_tokens"] - cached,
        "cache_read": cached,
        "output": usage.struct["completion_tokens"],
    }


def query(dialect: str, shape: str, pattern: str, storage: dict[str, str] | None = None) -> pl.LazyFrame:
    reader, deduplicate = shape.split(", ")
    payer, time, response, usage = LAYOUTS[dialect]
    body = pl.Struct({"id": pl.String, "model": pl.String, "usage": usage})
    schema = pl.Schema({payer: pl.String(), time: pl.String(), response: body})
    if reader == "scan_ndjson":
        records = pl.scan_ndjson(pattern, schema=schema, storage_options=storage)
    else:
        lines = pl.scan_lines(pattern, name="line").filter(
            pl.col("line").str.contains(USAGE_MARK, literal=True)
        )
        records = lines.select(pl.col("line").str.json_decode(pl.Struct(schema))).unnest("line")
    tokens = counts(dialect, pl.col(response).struct["usage"])
    reports = records.select(
        id=pl.col(response).struct["id"],
        payer=pl.col(payer),
        model=pl.col(response).struct["model"],
        day=pl.col(time).str.head(10),
        **tokens,
    ).drop_nulls("id")
    if deduplicate == "unique":
        calls = reports.unique("id", keep="any")
    else:
        calls = reports.group_by("id").agg(pl.col(Group._fields).first(), pl.col(list(tokens)).max())
    sums = calls.group_by(Group._fields).agg(pl.col(list(tokens)).sum(), calls=pl.len())

    def rate(bucket: str) -> pl.Expr:
        by_model = {model: rates[Rates._fields.index(bucket)] for model, rates in RATES.items()}
        return pl.col("model").replace_strict(by_model, return_dtype=pl.Int64)

    return sums.select(
        *Group._fields,
        "calls",
        input_tokens="input",
        cache_read_tokens="cache_read",
        cache_write_tokens=pl.sum_horizontal(pl.lit(0), *(b for b in tokens if b.startswith("cache_write"))),
        output_tokens="output",
        total_tokens=pl.sum_horizontal(*tokens),
        cost_nanos=pl.sum_horizontal(pl.col(bucket) * rate(bucket) for bucket in tokens),
    )


def start() -> Job:
    def job(dialect: str, shape: str, pattern: str, output: Path) -> None:
        query(dialect, shape, pattern).collect(engine="streaming").write_csv(output)

    return job
