"""DuckDB. A shape is a way to read and a way to deduplicate."""

import json
from pathlib import Path

from harness.peers import USAGE_MARK, Job, priced_sql
from harness.rates import RATES, Rates

SHAPES = {
    "claude": ["read_json, group by", "filtered lines, group by"],
    "openai": ["read_json, group by", "read_json, distinct on", "read_json, distinct"],
}

# Buffers are sized from this, and small ones are quicker and lighter than the default.
LONGEST_LINE = 1_000_000

COLUMNS = {
    "claude": {
        "cwd": "varchar",
        "timestamp": "varchar",
        "message": "struct(id varchar, model varchar, usage struct(input_tokens bigint, "
        "cache_read_input_tokens bigint, output_tokens bigint, "
        "cache_creation struct(ephemeral_5m_input_tokens bigint, ephemeral_1h_input_tokens bigint)))",
    },
    "openai": {
        "account": "varchar",
        "event_time": "varchar",
        "response": "struct(id varchar, model varchar, usage struct(prompt_tokens bigint, "
        "completion_tokens bigint, prompt_tokens_details struct(cached_tokens bigint)))",
    },
}

REPORTS = {
    "claude": """
        select message.id as id, cwd as payer, message.model as model, timestamp[:10] as day,
               message.usage.input_tokens as n_input, message.usage.cache_read_input_tokens as n_read,
               message.usage.cache_creation.ephemeral_5m_input_tokens as n_5m,
               message.usage.cache_creation.ephemeral_1h_input_tokens as n_1h,
               message.usage.output_tokens as n_output
        from {records} where message.usage is not null""",
    "openai": """
        select response.id as id, account as payer, response.model as model, event_time[:10] as day,
               response.usage.prompt_tokens_details.cached_tokens as n_read,
               response.usage.prompt_tokens - n_read as n_input, 0 as n_5m, 0 as n_1h,
               response.usage.completion_tokens as n_output
        from {records}""",
}

DEDUPLICATE = {
    "group by": """
        select any_value(payer) as payer, any_value(model) as model, any_value(day) as day,
               max(n_input) as n_input, max(n_read) as n_read, max(n_5m) as n_5m, max(n_1h) as n_1h,
               max(n_output) as n_output
        from ({reports}) group by id""",
    "distinct on": "select distinct on (id) * from ({reports})",
    "distinct": "select distinct * from ({reports})",
}


def query(dialect: str, shape: str, pattern: str) -> str:
    reader, deduplicate = shape.split(", ")
    columns = COLUMNS[dialect]
    if reader == "read_json":
        records = f"""read_json('{pattern}', format = 'newline_delimited', columns = {columns},
                                maximum_object_size = {LONGEST_LINE})"""
    else:
        records = f"""(
            select unnest(json_transform(line, '{json.dumps(columns)}'))
            from read_csv('{pattern}', columns = {{'line': 'varchar'}}, delim = '\x01', quote = '',
                          escape = '', header = false, auto_detect = false,
                          max_line_size = {LONGEST_LINE}, buffer_size = {4 * LONGEST_LINE})
            where contains(line, '{USAGE_MARK}'))"""
    calls = DEDUPLICATE[deduplicate].format(reports=REPORTS[dialect].format(records=records))
    rows = ", ".join(str((model, *rates)) for model, rates in RATES.items())
    return priced_sql(calls, f"(values {rows}) as rates(model, {', '.join(Rates._fields)})")


def start() -> Job:
    import duckdb

    connection = duckdb.connect(config={"preserve_insertion_order": False})
    connection.execute("set enable_progress_bar = false")

    def job(dialect: str, shape: str, pattern: str, output: Path) -> None:
        connection.execute(f"copy ({query(dialect, shape, pattern)}) to '{output}' (format csv, header)")

    return job
