"""Times `weir bill close` beside DuckDB's sum of the same ledger by account and model."""

import argparse
import csv
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import duckdb

from harness.billing.ledger import FEE, MARKUP, MONTH, PLANS, Ledger, prepare
from harness.host import REPOSITORY, build_weir, machine
from harness.tools import Sample, execute
from harness.totals import BenchmarkError

DUCKDB = "DuckDB, the sum alone"
Costs = dict[str, list[Decimal]]


def parse_arguments() -> argparse.Namespace:
    def absolute(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(prog="benches/billing", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--weir", type=absolute, help="a Weir binary to use instead of building one")
    add("--data", type=absolute, default=REPOSITORY / "benches/.data", help="where the ledger is kept")
    add("--entries", type=int, default=20_000_000, help="calls in the month (default 20,000,000)")
    add("--accounts", type=int, default=10_000, help="accounts (default 10,000)")
    add("--runs", type=int, default=5, help="timed runs of each (default 5)")
    add("--prepare-only", action="store_true", help="build the ledger and stop")
    arguments = parser.parse_args()
    if min(arguments.entries, arguments.accounts, arguments.runs) < 1:
        parser.error("--entries, --accounts and --runs must be positive")
    return arguments


def read(path: Path) -> list[dict[str, str]]:
    with path.open() as file:
        return list(csv.DictReader(file))


def sum_with_duckdb(ledger: Ledger, scratch: Path) -> tuple[Sample, Costs]:
    sample = execute([sys.executable, "-m", "harness.billing.sums", ledger.files, "sums.csv"], scratch)
    costs: Costs = defaultdict(list)
    for row in read(scratch / "sums.csv"):
        costs[row["account"]].append(Decimal(row["cost"]))
    return replace(sample, seconds=float((scratch / "stdout").read_text())), costs


def close(weir: Path, ledger: Ledger, by_model: bool, costs: Costs) -> Sample:
    """Fails unless every invoice's total follows from DuckDB's sums."""
    ledger.write_settings(by_model)
    ledger.forget_invoices()
    sample = execute([weir, "bill", "close", MONTH, "--format", "csv"], ledger.folder)
    totals = {row["account"]: Decimal(row["total"]) for row in read(ledger.folder / "stdout")}
    for account in (f"account-{n}" for n in range(ledger.accounts)):
        lines = costs[account] if by_model else [sum(costs[account], Decimal())]
        due = Decimal(FEE) + sum(
            (cost * Decimal(MARKUP)).quantize(Decimal("0.01"), ROUND_HALF_UP) for cost in lines
        )
        if totals.get(account) != due:
            raise BenchmarkError(f"{account} was billed {totals.get(account)}, and owes {due}")
    return sample


def main() -> None:
    arguments = parse_arguments()
    weir = arguments.weir or build_weir()
    ledger = prepare(weir, arguments.data, arguments.entries, arguments.accounts)
    if arguments.prepare_only:
        return
    samples: dict[str, list[Sample]] = defaultdict(list)
    # The first round only warms the cache.
    for _ in range(1 + arguments.runs):
        with TemporaryDirectory() as scratch:
            sample, costs = sum_with_duckdb(ledger, Path(scratch))
        samples[DUCKDB].append(sample)
        for name, by_model in PLANS.items():
            samples[f"`weir bill close`, {name}"].append(close(weir, ledger, by_model, costs))
    print(f"{machine()} DuckDB {duckdb.__version__}. Medians of {arguments.runs} runs.\n")
    size = f"{ledger.entries:,} entries, {ledger.accounts:,} accounts"
    print(f"| {size} | Time | Range | × DuckDB | Peak memory |")
    print("|---|--:|--:|--:|--:|")
    base = median(sample.seconds for sample in samples[DUCKDB][1:])
    for name, (_, *timed) in samples.items():
        times, peak = [sample.seconds for sample in timed], max(sample.peak_bytes for sample in timed)
        middle, spread = median(times), f"{min(times):.2f}–{max(times):.2f}"
        print(f"| {name} | {middle:.2f} s | {spread} | {middle / base:.2f} | {peak / 1e6:.0f} MB |")


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, OSError, subprocess.CalledProcessError) as failure:
        sys.exit(f"error: {failure}")
