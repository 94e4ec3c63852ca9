"""Usage: compare.py WEIR SEED, in an empty folder.

Closes five months of a random scenario with Weir and with the reference, and compares every line.
"""

import json
import subprocess
import sys
from collections import Counter, defaultdict
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import Any

from reference import Books, Invoice, Keys, Line, Lines, Month, Terms
from scenario import Call, Event, Scenario

ACCOUNTS = 45
PIPELINE = """
name: billing
sources:
  calls: {type: file, path: calls, events: model_calls}
  events: {type: file, path: events, events: usage_events}
steps:
  usage: {type: meter, input: calls}
sinks:
  usage: {type: table, input: usage}
  usage_events: {type: table, input: events}
"""
KINDS = ["fee", "usage", "discount", "minimum", "cap", "credit"]
# By number: the account, the period with its bounds, and the amounts.
Issued = dict[str, tuple[str, str, datetime, datetime, Invoice]]


def weir(*arguments: str) -> str:
    done = subprocess.run([sys.argv[1], *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"weir {' '.join(arguments)} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def query(sql: str) -> list[Keys]:
    rows: list[Keys] = json.loads(weir("sql", sql, "--format", "json"), parse_float=Decimal)
    return rows


def write(records: list[Call | Event], first: int) -> None:
    calls, events = [], ["event_id,event_time,account,meter,quantity,project"]
    for number, record in enumerate(records, first):
        at = record.at.isoformat()
        if isinstance(record, Call):
            usage = {"prompt_tokens": record.input_tokens, "completion_tokens": record.output_tokens}
            response = {"id": f"chatcmpl-Test{number:025}", "model": record.model, "usage": usage}
            calls.append(json.dumps({"account": record.account, "event_time": at, "response": response}))
        else:
            events.append(
                f"e{number},{at},{record.account},{record.meter},{record.quantity},{record.project or ''}"
            )
    for path, lines in ((Path(f"calls/{first}.jsonl"), calls), (Path(f"events/{first}.csv"), events)):
        path.parent.mkdir(exist_ok=True)
        path.write_text("\n".join(lines) + "\n")


def issued() -> Issued:
    lines: dict[str, Lines] = defaultdict(dict)
    adjustments: dict[str, dict[Month, Lines]] = defaultdict(lambda: defaultdict(dict))
    sums: dict[str, Decimal] = defaultdict(Decimal)
    for row in query("SELECT * FROM invoice_lines"):
        sums[row["number"]] += row["amount"]
        if row["kind"] == "tax":
            continue
        line = Line(
            row["adjusts"] or row["kind"],
            datetime.fromisoformat(row["charge_start"]),
            datetime.fromisoformat(row["charge_end"]),
            row["charge"] or "",
            json.dumps(json.loads(row["dimensions"] or "{}"), sort_keys=True),
            row["tier"],
        )
        if row["corrects"]:
            # A new price gives two adjustments, which the reference knows by their sum.
            home = adjustments[row["number"]][int(row["corrects"][:4]), int(row["corrects"][5:])]
            if amount := home.pop(line, 0) + row["amount"]:
                home[line] = Decimal(amount)
        else:
            assert line not in lines[row["number"]], f"twice: {row}"
            lines[row["number"]][line] = Decimal(row["amount"])
    invoices = {}
    for row in query("SELECT * FROM invoices"):
        number = row["number"]
        assert sums[number] == row["total"] == row["subtotal"] + row["tax"], f"does not add up: {row}"
        invoice = Invoice(lines[number], dict(adjustments[number]), row["subtotal"], row["tax"])
        start, end = (datetime.fromisoformat(row[key]) for key in ("period_start", "period_end"))
        invoices[number] = (row["account"], row["period"], start, end, invoice)
    return invoices


def facts(invoice: Invoice) -> dict[Any, Decimal]:
    corrections = {
        (month, line): amount for month, of in invoice.adjustments.items() for line, amount in of.items()
    }
    return {**invoice.lines, **corrections, "subtotal": invoice.subtotal, "tax": invoice.tax}


def main(seed: int) -> None:
    scenario = Scenario(seed)
    for _ in range(ACCOUNTS):
        scenario.add_account()
    Path("p.yaml").write_text(PIPELINE)
    books = {account: Books() for account in sorted(scenario.accounts)}
    records: list[Call | Event] = []
    expected: Issued = {}
    # An odd seed skips March, and closes it after April.
    order = [1, 2, 4, 3, 5] if seed % 2 else [1, 2, 3, 4, 5]
    for step, number in enumerate(order):
        month, name = (scenario.year, number), f"{scenario.year}-{number:02}"
        if step == 2:
            scenario.correct_the_past()
        new = []
        for account in books:
            new += scenario.usage(account, month, scenario.choice([0, 5, 30, 40]))
            # Late and early rows.
            new += scenario.usage(account, (scenario.year, scenario.randint(1, 5)), scenario.choice([0, 3]))
        write(new, len(records))
        records += new
        Path("weir.yaml").write_text(json.dumps(scenario.settings, indent=1))
        weir("run", "p.yaml")
        weir("bill", "close", name)
        for account, book in books.items():
            terms = Terms(scenario.settings, account)
            rows = [
                row
                for record in records
                if record.account == account
                for row in record.rows(scenario.settings)
            ]
            if invoice := book.close(terms, month, rows):
                expected[f"INV-{len(expected) + 1:06}"] = (account, name, *terms.bounds(month), invoice)

    actual = issued()
    for invoice_number, (*heading, invoice) in expected.items():
        *found_heading, found = actual[invoice_number]
        assert found_heading == heading, f"{invoice_number} is for {found_heading}, not {heading}"
        ours, theirs = facts(invoice), facts(found)
        differences = [
            f"{key}: {theirs.get(key)} from Weir, {ours.get(key)} from the reference"
            for key in ours | theirs
            if ours.get(key) != theirs.get(key)
        ]
        assert not differences, "\n".join([f"{invoice_number} {heading}", *differences])
    assert len(actual) == len(expected)

    invoices = [invoice for *_, invoice in expected.values()]
    billed = Counter(line.kind for invoice in invoices for line in invoice.lines)
    adjusted = Counter(
        line.kind for invoice in invoices for of in invoice.adjustments.values() for line in of
    )
    assert all(billed[kind] and adjusted[kind] for kind in KINDS), f"too tame: {billed}, {adjusted}"
    print(f"{len(invoices)} invoices agree, with {billed.total()} lines and {adjusted.total()} adjustments")


if __name__ == "__main__":
    main(int(sys.argv[2]))
