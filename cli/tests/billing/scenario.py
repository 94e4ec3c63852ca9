"""Seeded random plans, subscriptions and usage."""

import random
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import NamedTuple

from reference import MINOR_UNITS, Keys, Month, Row, Terms

MODELS = ["house-small", "house-large", "house-vision"]
# Havana and Beirut skip a midnight in March, Santiago repeats an hour before one in April.
ZONES = ["UTC", "America/New_York", "Europe/Berlin", "Asia/Tokyo", "Asia/Kathmandu", "Australia/Lord_Howe"]
ZONES += ["America/Havana", "Asia/Beirut", "America/Santiago"]
USD_RATES = {"USD": None, "EUR": "0.9237", "JPY": "151.37", "KWD": "0.3075"}
METERS: Keys = {
    "output": {"value": "output_tokens", "unit": "tokens", "dimensions": {"model": "model"}},
    "long_calls": {"aggregate": "count", "where": "input_tokens > 20000", "dimensions": {"model": "model"}},
    "sandbox": {"event": "sandbox_seconds", "unit": "seconds", "dimensions": {"project": "project"}},
    "peak": {"event": "storage_gb", "aggregate": "max", "unit": "GB", "dimensions": {"project": "project"}},
    "stored": {"event": "storage_gb", "aggregate": "latest", "dimensions": {"project": "project"}},
    "seats": {"event": "sign_in", "aggregate": "unique", "dimensions": {"project": "project"}},
}
# A period's usual quantity, so that allowances, tiers and limits fall on both sides of it.
USUAL = {
    "model_cost": 5,
    "output": 50000,
    "long_calls": 8,
    "sandbox": 4000,
    "peak": 90,
    "stored": 60,
    "seats": 4,
}


class Call(NamedTuple):
    account: str
    at: datetime
    model: str
    input_tokens: int
    output_tokens: int

    def rows(self, settings: Keys) -> list[Row]:
        rates = next(entry for entry in settings["prices"]["models"] if entry["model"] == self.model)
        cost = self.input_tokens * Decimal(rates["input"]) + self.output_tokens * Decimal(rates["output"])
        values = {"model_cost": cost / 10**6, "output": Decimal(self.output_tokens)}
        if self.input_tokens > 20000:
            values["long_calls"] = Decimal(1)
        return [Row(meter, self.at, value, {"model": self.model}) for meter, value in values.items()]


class Event(NamedTuple):
    account: str
    at: datetime
    meter: str
    quantity: str
    project: str | None

    def rows(self, settings: Keys) -> list[Row]:
        meters = [name for name, meter in settings["meters"].items() if meter.get("event") == self.meter]
        return [Row(meter, self.at, Decimal(self.quantity), {"project": self.project}) for meter in meters]


class Scenario(random.Random):
    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.year = 2024 + seed % 2
        self.accounts: list[str] = []
        self.settings: Keys = {
            "billing": {"seller": {"name": "Example AI"}, "tax_rate": "8.875%"},
            "prices": {"models": [self.rates(model) for model in MODELS]},
            "meters": METERS,
            "plans": {},
            "subscriptions": [],
            "customers": [],
            "credits": [],
        }

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def number(self, usual: float, places: int) -> str:
        return f"{max(self.uniform(0.1, 1.9) * usual, 10**-places):.{places}f}"

    def money(self, dollars: float, currency: str, places: int | None = None) -> str:
        places = MINOR_UNITS[currency] if places is None else places
        return self.number(dollars * float(USD_RATES[currency] or 1), places)

    def days(self, count: int) -> list[str]:
        offsets = sorted(self.sample(range(1, 125), count))
        return [str(date(self.year, 1, 31) + timedelta(offset)) for offset in offsets]

    def rates(self, model: str) -> Keys:
        return {"model": model, "input": self.number(6, 4), "output": self.number(25, 7), "unlisted": True}

    def limits(self, dollars: float, currency: str) -> Keys:
        limits = {
            "discount": self.choice(["10%", "50%", "12.5%", "33.33%"]),
            "minimum": self.money(dollars / 2, currency),
            "cap": self.money(dollars, currency),
        }
        # A minimum above its cap would be a mistake in the plan.
        limits["minimum"], limits["cap"] = sorted((limits["minimum"], limits["cap"]), key=Decimal)
        return {key: value for key, value in limits.items() if self.chance(0.25)}

    def price(self, meter: str, currency: str) -> Keys:
        usual = USUAL[meter]
        if meter == "model_cost":
            return {"cost_plus": self.choice(["1", "1.2", "1.175", "2.333333333"])}
        kind = self.choice(["unit_price", "graduated", "volume", "package"])
        if kind == "package":
            return {"package": {"size": self.number(usual / 3, 0), "price": self.money(3, currency, 3)}}
        per = self.choice([1, 3, 1000, 3600])

        def unit_price() -> str:
            # Few places make exact halves common.
            return self.money(10 * per / usual, currency, self.choice([1, 3, 9]))

        if kind == "unit_price":
            return {kind: unit_price(), "per": str(per)}
        tops = sorted({int(self.number(usual * 0.7, 0)) for _ in range(self.randint(1, 3))})
        tiers = [{"up_to": str(top), "unit_price": unit_price()} for top in tops]
        return {kind: [*tiers, {"unit_price": unit_price()}], "per": str(per)}

    def charge(self, meter: str, currency: str) -> Keys:
        charge = {"meter": meter} | self.price(meter, currency) | self.limits(8, currency)
        if self.chance(0.4):
            is_money = meter == "model_cost"
            charge["included"] = self.money(2, currency) if is_money else self.number(USUAL[meter] / 3, 0)
        if self.chance(0.35):
            charge["by"] = list(METERS[meter]["dimensions"]) if meter in METERS else ["model"]
        return charge

    def version(self, currency: str) -> Keys:
        charges = []
        for meter in self.sample(list(USUAL), self.randint(1, 5)):
            if meter in ("model_cost", "output") and self.chance(0.4):
                match = {"model": self.choice([MODELS[0], MODELS[1:]])}
                charges.append(self.charge(meter, currency) | {"name": f"some {meter}", "match": match})
            charges.append(self.charge(meter, currency))
        fee = self.money(20, currency) if self.chance(0.8) else "0"
        return {"fee": fee, "charges": charges}

    def add_plan(self, currency: str) -> str:
        plan: Keys = {"currency": currency} | self.version(currency) | self.limits(50, currency)
        if USD_RATES[currency]:
            plan["usd_rate"] = USD_RATES[currency]
        plan["changes"] = []
        for day in self.days(self.choice([0, 0, 1, 2])):
            keys = self.version(currency) | {"discount": "5%"}
            if USD_RATES[currency]:
                keys["usd_rate"] = self.money(1, currency, 4)
            plan["changes"].append({"from": day} | dict(self.sample(list(keys.items()), 2)))
        name = f"plan{len(self.settings['plans'])}"
        self.settings["plans"][name] = plan
        return name

    def add_account(self) -> None:
        index = len(self.accounts)
        account = f"{self.choice('aZmB')}{index}"
        self.accounts.append(account)
        currency = list(USD_RATES)[index % len(USD_RATES)]
        first: Keys = {
            "plan": self.add_plan(currency),
            "start": f"{self.year}-01-{self.choice([1, 31, self.randint(2, 30)]):02}",
            "anchor_day": [31, 1, 30, 9, self.randint(2, 29)][index % 5],
            "time_zone": ZONES[index % len(ZONES)],
        }
        # The period before January is never closed, so nothing may start in it.
        first["start"] = max(first["start"], f"{self.year}-01-{first['anchor_day']:02}")
        subscriptions = [first]
        one, two = self.days(2)
        if self.chance(0.3):
            first["end"] = self.choice([one, two])
        if self.chance(0.5):
            start = two if "end" in first else one
            subscriptions.append({"plan": self.add_plan(currency), "start": start})
        for subscription in subscriptions:
            discount = {"discount": "15%"} if self.chance(0.2) else {}
            self.settings["subscriptions"].append({"account": account} | subscription | discount)
        if self.chance(0.5):
            tax_rate = self.choice(["0%", "10%", "20%", "7.7%"])
            self.settings["customers"].append({"account": account, "tax_rate": tax_rate})
        for number in range(self.choice([0, 1, 3])):
            start, expires = self.days(2)
            credit = {"account": account, "id": f"c{number}", "amount": self.money(45, currency)}
            credit["start"] = self.choice([start, first["start"]])
            self.settings["credits"].append(credit | ({"expires": expires} if self.chance(0.6) else {}))

    def usage(self, account: str, month: Month, count: int) -> list[Call | Event]:
        terms = Terms(self.settings, account)
        segments = list(terms.segments(month))
        expiries = [terms.instant(credit["expires"]) for credit in terms.credits if "expires" in credit]
        records: list[Call | Event] = []
        for segment in self.choices(segments, k=count) if segments else []:
            length = segment.end - segment.start
            edges = [segment.start, segment.end - timedelta(milliseconds=1)]
            edges += [expiry for expiry in expiries if segment.start <= expiry < segment.end]
            inside = segment.start + timedelta(seconds=self.randrange(int(length.total_seconds())))
            at = self.choice(edges) if self.chance(0.25) else inside
            if self.chance(0.45):
                tokens = self.randint(1, 60000), self.randint(0, 8000)
                records.append(Call(account, at, self.choice(MODELS), *tokens))
                continue
            quantities = {
                "sandbox_seconds": self.choice(["", "", "", "-"]) + self.number(1200, 3),
                "storage_gb": self.number(60, 1),
                "sign_in": str(self.randint(1, 6)),
            }
            meter, quantity = self.choice(list(quantities.items()))
            records.append(Event(account, at, meter, quantity, self.choice(["web", "lab", None])))
        return records

    def correct_the_past(self) -> None:
        models = self.settings["prices"]["models"]
        models[0] = self.rates(MODELS[0])
        for plan in self.settings["plans"].values():
            if self.chance(0.15):
                plan |= self.version(plan["currency"])
            if self.chance(0.1) and not plan["changes"]:
                plan["changes"] = [{"from": self.days(1)[0], "fee": self.money(30, plan["currency"])}]
        for customer in self.settings["customers"][::4]:
            customer["tax_rate"] = "19%"
