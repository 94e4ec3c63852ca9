"""The queries, whose text is the same for both engines, and the comparison of their answers."""

import math
from datetime import datetime
from decimal import Decimal

import pyarrow as pa

from harness.totals import BenchmarkError


def between(start: str, end: str) -> str:
    return f"event_time >= '{start}T00:00:00Z' AND event_time < '{end}T00:00:00Z'"


MONTH = between("2026-06-01", "2026-07-01")
WEEK = between("2026-06-08", "2026-06-15")
P95 = "percentile_cont(0.95) WITHIN GROUP (ORDER BY latency_ms::double)"

TEN = {
    "Total cost and tokens": "SELECT count(*), sum(cost), sum(total_tokens) FROM usage",
    "Cost by model": "SELECT model, count(*), sum(cost) FROM usage GROUP BY 1",
    "Cost by day": "SELECT date_trunc('day', event_time), sum(cost) FROM usage GROUP BY 1",
    "Ten dearest accounts": "SELECT account, sum(cost) FROM usage GROUP BY 1 ORDER BY 2 DESC LIMIT 10",
    "A month's invoice lines": f"""
        SELECT account, model, sum(input_tokens), sum(cache_read_tokens), sum(output_tokens), sum(cost)
        FROM usage WHERE {MONTH} GROUP BY 1, 2""",
    "One account by month and project": """
        SELECT date_trunc('month', event_time), project, count(*), sum(cost)
        FROM usage WHERE account = 'account-0007' GROUP BY 1, 2""",
    "A week's dearest sessions": f"""
        SELECT session_id, sum(cost) FROM usage WHERE {WEEK} GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 20""",
    "Latency by model": """
        SELECT model, avg(latency_ms), max(latency_ms), count(*) FILTER (WHERE latency_ms > 10000)
        FROM usage GROUP BY 1""",
    "A month's p95 latency by model": f"SELECT model, {P95} FROM usage WHERE {MONTH} GROUP BY 1",
    "Slowest calls": """
        SELECT event_time, account, model, latency_ms FROM usage
        ORDER BY latency_ms DESC, event_time LIMIT 20""",
}

DAY = f"""
    SELECT model, count(*), sum(total_tokens) FROM usage
    WHERE account = 'account-0007' AND {between("2026-01-15", "2026-01-16")} GROUP BY 1"""


def rows(table: pa.Table) -> list[tuple[object, ...]]:
    def plain(value: object) -> object:
        return value.timestamp() if isinstance(value, datetime) else value

    columns = [[plain(value) for value in column.to_pylist()] for column in table.columns]
    return sorted(zip(*columns, strict=True))


def compare(name: str, own: pa.Table, peer: pa.Table) -> None:
    """Integers and decimals must be equal, and floats nearly so."""

    def agree(one: object, other: object) -> bool:
        if isinstance(one, float) and isinstance(other, float | int | Decimal):
            return math.isclose(one, other, rel_tol=1e-6 if one < 1e9 else 1e-15)
        return one == other

    if not 0 < own.num_rows == peer.num_rows:
        raise BenchmarkError(f"{name}: Weir gives {own.num_rows} rows, and DuckDB {peer.num_rows}")
    for one, other in zip(rows(own), rows(peer), strict=True):
        if not all(map(agree, one, other)):
            raise BenchmarkError(f"{name}: Weir gives {one}, and DuckDB {other}")
