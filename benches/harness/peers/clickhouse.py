"""ClickHouse, embedded. A shape is a way to read, a way to deduplicate, and settings."""

from pathlib import Path

from harness.peers import USAGE_MARK, Job, priced_sql
from harness.rates import RATES, Rates

# ClickHouse's own reader of JSON Lines, given the schema.
SCHEMA_SHAPES = {
    "claude": ["JSONEachRow, group by, defaults", "JSONEachRow, group by, small blocks"],
    "openai": ["JSONEachRow, group by hash, defaults", "JSONEachRow, distinct, small blocks"],
}
# These read lines as text, drop those that a search shows to have no usage, and parse the rest.
SHAPES = {
    "claude": [
        "JSONExtract, group by, defaults",
        "JSONExtract, group by, small blocks",
    ],
    "openai": [
        "JSONExtract, group by hash, defaults",
        "JSONExtract, group by hash, small blocks",
        "JSONExtract, group by, small blocks",
        "JSONExtract, distinct, small blocks",
    ],
}
# These take the first occurrence of a key anywhere in a line, without parsing it. That suits the
# generated logs, but would miscount a tool's input that had such a key, and would bill a torn line.
SEARCH_SHAPES = {
    "claude": ["simpleJSON, group by, defaults", "simpleJSON, group by, small blocks"],
    "openai": [
        "simpleJSON, group by hash, defaults",
        "simpleJSON, group by hash, small blocks",
        "simpleJSON, distinct, small blocks",
    ],
}

# Mapping files, the default, is no quicker and counts them as the process's memory.
READ = "storage_file_read_method = 'pread'"
SETTINGS = {
    "defaults": READ,
    "small blocks": f"{READ}, input_format_parallel_parsing = 0, max_block_size = 1024",
}

STRUCTURES = {
    "claude": "cwd String, timestamp String, message Tuple(id String, model String, usage Tuple("
    "input_tokens UInt32, cache_read_input_tokens UInt32, output_tokens UInt32, "
    "cache_creation Tuple(ephemeral_5m_input_tokens UInt32, ephemeral_1h_input_tokens UInt32)))",
    "openai": "account String, event_time String, response Tuple(id String, model String, usage Tuple("
    "prompt_tokens UInt32, completion_tokens UInt32, prompt_tokens_details Tuple(cached_tokens UInt32)))",
}

# Where each value is. Names that start with `n_` are counts.
FIELDS = {
    "claude": {
        "id": "message.id",
        "r_payer": "cwd",
        "r_model": "message.model",
        "r_time": "timestamp",
        "n_prompt": "message.usage.input_tokens",
        "n_cached": "message.usage.cache_read_input_tokens",
        "n_write_5m": "message.usage.cache_creation.ephemeral_5m_input_tokens",
        "n_write_1h": "message.usage.cache_creation.ephemeral_1h_input_tokens",
        "n_completion": "message.usage.output_tokens",
    },
    "openai": {
        "id": "response.id",
        "r_payer": "account",
        "r_model": "response.model",
        "r_time": "event_time",
        "n_prompt": "response.usage.prompt_tokens",
        "n_cached": "response.usage.prompt_tokens_details.cached_tokens",
        "n_completion": "response.usage.completion_tokens",
    },
}

# A call's columns from its reports: `{one}` picks any of their values and `{most}` the largest.
DIMENSIONS = "{one}(r_payer) as payer, {one}(r_model) as model, {one}(toDate(left(r_time, 10))) as day"
COUNTS = {
    "claude": "{most}(n_prompt) as n_input, {most}(n_cached) as n_read, {most}(n_write_5m) as n_5m, "
    "{most}(n_write_1h) as n_1h, {most}(n_completion) as n_output",
    "openai": "{most}(n_prompt - n_cached) as n_input, {most}(n_cached) as n_read, 0 as n_5m, 0 as n_1h, "
    "{most}(n_completion) as n_output",
}


def reports(dialect: str, reader: str, pattern: str) -> str:
    fields, structure = FIELDS[dialect], STRUCTURES[dialect]
    lines = f"file('{pattern}', LineAsString)"
    if dialect == "claude":
        lines += f" where position(line, '{USAGE_MARK}') > 0"
    if reader == "JSONEachRow":
        values = fields
        source = f"file('{pattern}', JSONEachRow, '{structure}') where notEmpty(id)"
    elif reader == "JSONExtract":
        values = {name: f"record.{path}" for name, path in fields.items()}
        source = f"(select JSONExtract(line, 'Tuple({structure})') as record from {lines})"
    else:
        kinds = {name: "UInt" if name.startswith("n_") else "String" for name in fields}
        values = {n: f"simpleJSONExtract{kinds[n]}(line, '{p.split('.')[-1]}')" for n, p in fields.items()}
        source = lines
    return f"select {', '.join(f'{value} as {name}' for name, value in values.items())} from {source}"


def query(dialect: str, shape: str, pattern: str) -> str:
    reader, deduplicate, settings = shape.split(", ")
    columns, source = f"{DIMENSIONS}, {COUNTS[dialect]}", reports(dialect, reader, pattern)
    if deduplicate == "distinct":
        calls = f"select {columns.format(one='', most='')} from (select distinct * from ({source}))"
    else:
        key = "id" if deduplicate == "group by" else "reinterpretAsUInt128(sipHash128(id))"
        calls = f"select {columns.format(one='any', most='max')} from ({source}) group by {key}"
    structure = ", ".join(f"{name} Int64" for name in Rates._fields)
    rows = ", ".join(str((model, *rates)) for model, rates in RATES.items())
    rates = f"values('model String, {structure}', {rows}) as rates"
    return f"{priced_sql(calls, rates)} settings {SETTINGS[settings]}"


def start() -> Job:
    from chdb.session import Session

    session = Session()

    def job(dialect: str, shape: str, pattern: str, output: Path) -> None:
        output.write_bytes(session.query(query(dialect, shape, pattern), "CSVWithNames").bytes())

    return job
