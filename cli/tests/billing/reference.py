"""The rules of docs/billing.md, written from that page alone. It shares no code with Weir.

Settings are the mappings of `weir.yaml`, with every number and date as text.
"""

import calendar
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time
from decimal import ROUND_CEILING, ROUND_HALF_UP, Decimal, getcontext
from itertools import pairwise
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

# Every amount has one division, and it comes last. At this precision an exact half stays one.
getcontext().prec = 120

Keys = dict[str, Any]
Month = tuple[int, int]
ZERO = Decimal(0)
MINOR_UNITS = {"USD": 2, "EUR": 2, "JPY": 0, "KWD": 3}


class Row(NamedTuple):
    meter: str
    at: datetime
    value: Decimal
    dimensions: dict[str, str | None]


class Line(NamedTuple):
    """What tells one line of a period from the others."""

    kind: str
    start: datetime
    end: datetime
    charge: str = ""
    dimensions: str = "{}"
    tier: int | None = None


Lines = dict[Line, Decimal]


@dataclass
class Segment:
    start: datetime
    end: datetime
    days: int
    period_days: int
    plan: Keys

    def share_of(self, amount: Decimal, per: Decimal = Decimal(1)) -> Decimal:
        return amount * self.days / (per * self.period_days)

    def round(self, amount: Decimal) -> Decimal:
        return to_minor_unit(amount, self.plan["currency"])


@dataclass
class Invoice:
    lines: Lines
    adjustments: dict[Month, Lines]
    subtotal: Decimal
    tax: Decimal


def to_places(amount: Decimal, places: int) -> Decimal:
    return amount.quantize(Decimal(1).scaleb(-places), ROUND_HALF_UP)


def to_minor_unit(amount: Decimal, currency: str) -> Decimal:
    return to_places(amount, MINOR_UNITS[currency])


def percentage(text: str) -> Decimal:
    return Decimal(text.removesuffix("%")) / 100


def total(lines: Lines) -> Decimal:
    return sum(lines.values(), ZERO)


def first_instant(day: date, zone: str) -> datetime:
    # A midnight that a clock change skips gets the earlier offset, and so is the instant of the change.
    return datetime.combine(day, time(), ZoneInfo(zone)).astimezone(UTC)


def period_days(month: Month, anchor: int) -> tuple[date, date]:
    def start(year: int, number: int) -> date:
        return date(year, number, min(anchor, calendar.monthrange(year, number)[1]))

    year, number = month
    return start(year, number), start(year + number // 12, number % 12 + 1)


def aggregate(kind: str, rows: list[Row]) -> Decimal:
    values = [row.value for row in rows]
    match kind:
        case "sum":
            return sum(values, ZERO)
        case "count":
            return Decimal(len(values))
        case "unique":
            return Decimal(len(set(values)))
        case "max":
            return max(values)
        case "latest":
            return max((row.at, row.value) for row in rows)[1]
    raise ValueError(kind)


def price(charge: Keys, quantity: Decimal, bound: Callable[[str], Decimal]) -> Iterator[tuple[int, Decimal]]:
    """Each tier that has a quantity, with its amount before `per` and rounding."""
    if quantity <= 0:
        return
    if "unit_price" in charge:
        yield 1, quantity * Decimal(charge["unit_price"])
    elif "cost_plus" in charge:
        yield 1, quantity
    elif "package" in charge:
        packages = (quantity / Decimal(charge["package"]["size"])).to_integral_value(ROUND_CEILING)
        yield 1, packages * Decimal(charge["package"]["price"])
    elif "volume" in charge:
        for number, tier in enumerate(charge["volume"], 1):
            if "up_to" not in tier or quantity <= bound(tier["up_to"]):
                yield number, quantity * Decimal(tier["unit_price"])
                return
    else:
        below = ZERO
        for number, tier in enumerate(charge["graduated"], 1):
            top = min(quantity, bound(tier["up_to"])) if "up_to" in tier else quantity
            if top > below:
                yield number, (top - below) * Decimal(tier["unit_price"])
                below = top


def rate_group(segment: Segment, charge: Keys, kind: str, rows: list[Row]) -> Iterator[tuple[int, Decimal]]:
    adds_up = kind in ("sum", "count")

    def bound(text: str) -> Decimal:
        if not adds_up or segment.days == segment.period_days:
            return Decimal(text)
        part = segment.share_of(Decimal(text))
        return to_places(part, 0 if part >= 1000 else 4)

    quantity = max(aggregate(kind, rows), ZERO)
    if "cost_plus" in charge:
        factor = Decimal(charge["cost_plus"]) * Decimal(segment.plan.get("usd_rate", 1))
        quantity = to_places(quantity * factor, 18)
    allowance = min(quantity, bound(charge.get("included", "0")))
    if allowance:
        yield 0, ZERO
    per = Decimal(charge.get("per", 1))
    for tier, amount in price(charge, quantity - allowance, bound):
        yield tier, segment.round(amount / per if adds_up else segment.share_of(amount, per))


def with_limits(segment: Segment, keys: Keys, charge: str, lines: Lines) -> Lines:
    def add(kind: str, amount: Decimal) -> None:
        if amount:
            lines[Line(kind, segment.start, segment.end, charge)] = amount

    def distance_to(key: str) -> Decimal:
        return segment.round(segment.share_of(Decimal(keys[key]))) - total(lines)

    if "discount" in keys:
        add("discount", -segment.round(total(lines) * percentage(keys["discount"])))
    if "minimum" in keys:
        add("minimum", max(distance_to("minimum"), ZERO))
    if "cap" in keys:
        add("cap", min(distance_to("cap"), ZERO))
    return lines


def takes(charge: Keys, row: Row) -> bool:
    return charge["meter"] == row.meter and all(
        row.dimensions[name] in (wanted if isinstance(wanted, list) else [wanted])
        for name, wanted in charge.get("match", {}).items()
    )


def rate_segment(segment: Segment, meters: Keys, rows: list[Row]) -> Lines:
    lines: Lines = {}
    if fee := Decimal(segment.plan.get("fee", 0)):
        lines[Line("fee", segment.start, segment.end)] = segment.round(segment.share_of(fee))
    rows = [row for row in rows if segment.start <= row.at < segment.end]
    for charge in segment.plan.get("charges", []):
        name = charge.get("name", charge["meter"])
        kind = meters.get(charge["meter"], {}).get("aggregate", "sum")
        groups = defaultdict(list)
        for row in rows:
            if takes(charge, row):
                group = {by: row.dimensions[by] for by in charge.get("by", [])}
                groups[json.dumps(group, sort_keys=True)].append(row)
        rows = [row for row in rows if not takes(charge, row)]
        usage = {
            Line("usage", segment.start, segment.end, name, group, tier): amount
            for group, members in groups.items()
            for tier, amount in rate_group(segment, charge, kind, members)
        }
        lines |= with_limits(segment, charge, name, usage)
    return with_limits(segment, segment.plan, "", lines)


class Terms:
    """What the settings say about one account."""

    def __init__(self, settings: Keys, account: str) -> None:
        def own(section: str) -> list[Keys]:
            return [entry for entry in settings.get(section, []) if entry["account"] == account]

        def stated(entries: list[Keys], key: str, default: Any) -> Any:
            return next((entry[key] for entry in entries if key in entry), default)

        self.settings = settings
        self.subscriptions = sorted(own("subscriptions"), key=lambda entry: entry["start"])
        self.anchor = stated(self.subscriptions, "anchor_day", 1)
        self.zone = stated(self.subscriptions, "time_zone", "UTC")
        self.currency = settings["plans"][self.subscriptions[0]["plan"]]["currency"]
        self.tax_rate = percentage(stated([*own("customers"), settings["billing"]], "tax_rate", "0%"))
        self.credits = sorted(
            ({"id": credit["start"]} | credit for credit in own("credits")),
            key=lambda credit: (credit.get("expires", "never"), credit["start"], credit["id"]),
        )

    def instant(self, day: date | str) -> datetime:
        return first_instant(date.fromisoformat(str(day)), self.zone)

    def bounds(self, month: Month) -> tuple[datetime, datetime]:
        first, last = period_days(month, self.anchor)
        return self.instant(first), self.instant(last)

    def segments(self, month: Month) -> Iterator[Segment]:
        first, last = period_days(month, self.anchor)
        successors = [entry["start"] for entry in self.subscriptions[1:]] + [str(last)]
        for subscription, successor in zip(self.subscriptions, successors, strict=True):
            start = max(str(first), subscription["start"])
            end = min(str(last), successor, subscription.get("end", successor))
            if start >= end:
                continue
            plan = self.settings["plans"][subscription["plan"]]
            changes = plan.get("changes", [])
            cuts = [change["from"] for change in changes if start < change["from"] < end]
            for since, until in pairwise([start, *cuts, end]):
                version = dict(plan)
                for change in changes:
                    if change["from"] <= since:
                        version |= change
                if "discount" in subscription:
                    version["discount"] = subscription["discount"]
                days = (date.fromisoformat(until) - date.fromisoformat(since)).days
                yield Segment(self.instant(since), self.instant(until), days, (last - first).days, version)

    def charges(self, month: Month, rows: list[Row]) -> Lines:
        lines: Lines = {}
        for segment in self.segments(month):
            lines |= rate_segment(segment, self.settings["meters"], rows)
        return lines

    def rate(self, month: Month, rows: list[Row], earlier: list[Lines]) -> Lines:
        start, end = self.bounds(month)
        lines = self.charges(month, rows)
        charges, paid = total(lines), ZERO
        for credit in self.credits:
            expires = self.instant(credit.get("expires", "9000-01-01"))
            if self.instant(credit["start"]) >= end or expires <= start:
                continue
            spent = -sum(
                amount
                for period in earlier
                for line, amount in period.items()
                if (line.kind, line.charge) == ("credit", credit["id"])
            )
            limits = [Decimal(credit["amount"]) - spent, charges - paid]
            if expires < end:
                limits.append(total(self.charges(month, [row for row in rows if row.at < expires])) - paid)
            if min(limits) > 0:
                lines[Line("credit", start, end, credit["id"])] = -min(limits)
                paid += min(limits)
        return lines


@dataclass
class Books:
    """All that one account was billed for each closed period."""

    billed: dict[Month, Lines] = field(default_factory=dict)

    def close(self, terms: Terms, month: Month, rows: list[Row]) -> Invoice | None:
        if month in self.billed:
            return None
        adjustments: dict[Month, Lines] = {}
        if all(closed < month for closed in self.billed):
            again: dict[Month, Lines] = {}
            for closed, was in sorted(self.billed.items()):
                now = again[closed] = terms.rate(closed, rows, list(again.values()))
                differences = {line: now.get(line, ZERO) - was.get(line, ZERO) for line in now | was}
                if changed := {line: amount for line, amount in differences.items() if amount}:
                    adjustments[closed] = changed
            self.billed = again
        if not adjustments and not any(terms.segments(month)):
            self.billed[month] = {}
            return None
        lines = self.billed[month] = terms.rate(month, rows, list(self.billed.values()))
        subtotal = total(lines) + sum(map(total, adjustments.values()))
        return Invoice(lines, adjustments, subtotal, to_minor_unit(subtotal * terms.tax_rate, terms.currency))
