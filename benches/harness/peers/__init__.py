"""The job as each peer does it best.

A peer module has `SHAPES`, the ways to write the query for each dialect, and `start`, which returns a
function that runs one and writes the totals as CSV. No prompt here reaches a long-context price, so the
peers may sum first and price each group once, in integers.
"""

from collections.abc import Callable
from pathlib import Path

# Takes the dialect, the shape, the files' pattern, and where to write.
Job = Callable[[str, str, str, Path], None]

# Only a response has this outside a string, where its quotes would be escaped.
USAGE_MARK = '"usage":{'


def priced_sql(calls: str, rates: str) -> str:
    """Sums and prices a query that gives one row for each call."""
    return f"""
        select payer, model, day, calls,
               s_input as input_tokens, s_read as cache_read_tokens,
               s_5m + s_1h as cache_write_tokens, s_output as output_tokens,
               s_input + s_read + s_5m + s_1h + s_output as total_tokens,
               s_input * input + s_read * cache_read + s_5m * cache_write_5m + s_1h * cache_write_1h
                   + s_output * output as cost_nanos
        from (select payer, model, day, count(*) as calls, sum(n_input) as s_input, sum(n_read) as s_read,
                     sum(n_5m) as s_5m, sum(n_1h) as s_1h, sum(n_output) as s_output
              from ({calls}) group by payer, model, day) as sums
        left join {rates} using (model)"""
