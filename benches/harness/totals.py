"""The job's result, and whether two results agree."""

import csv
import operator
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

NANOS = 10**9


class BenchmarkError(Exception):
    """A tool failed or gave a wrong answer, so no time can be reported."""


class Group(NamedTuple):
    payer: str
    model: str
    day: str


class Sums(NamedTuple):
    calls: int
    input_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    output_tokens: int
    total_tokens: int
    cost_nanos: int


Totals = dict[Group, Sums]


def add(totals: Totals, group: Group, sums: Sums) -> None:
    earlier = totals.get(group)
    totals[group] = Sums._make(map(operator.add, earlier, sums)) if earlier else sums


def write_csv(totals: Totals, path: Path) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(Group._fields + Sums._fields)
        writer.writerows(group + sums for group, sums in totals.items())


def read_csv(path: Path) -> Totals:
    """Reads three grouping columns and then the sums by name, with `cost` in dollars or `cost_nanos`."""
    totals: Totals = {}
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            group = Group._make(list(row.values())[:3])
            if group in totals:
                raise BenchmarkError(f"{group} is listed twice")
            if int(row.get("unpriced_calls", 0)) or "" in row.values():
                raise BenchmarkError(f"unpriced calls or a null in {row}")
            nanos = Decimal(row["cost"]) * NANOS if "cost" in row else Decimal(row["cost_nanos"])
            if nanos != int(nanos):
                raise BenchmarkError(f"no sum of the list prices gives the cost in {row}")
            totals[group] = Sums._make([*(int(row[name]) for name in Sums._fields[:-1]), int(nanos)])
    return totals


def compare(found: Totals, expected: Totals, cost_tolerance_nanos: int = 0) -> None:
    def agree(a: Sums | None, b: Sums | None) -> bool:
        if a is None or b is None:
            return False
        return a[:-1] == b[:-1] and abs(a.cost_nanos - b.cost_nanos) <= cost_tolerance_nanos

    wrong = sorted(g for g in found.keys() | expected.keys() if not agree(found.get(g), expected.get(g)))
    if wrong:
        raise BenchmarkError(
            f"{len(wrong)} groups differ from the {len(expected)} expected, first {wrong[0]}\n"
            f"  found    {found.get(wrong[0])}\n  expected {expected.get(wrong[0])}"
        )
