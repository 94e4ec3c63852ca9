"""What the generators share: the month they cover, and the true totals of what they write."""

from datetime import UTC, datetime

from harness.rates import RATES
from harness.totals import Sums

START = int(datetime(2026, 9, 1, tzinfo=UTC).timestamp())
DAY = 86_400
DAYS = 30


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


def one_call(model: str, uncached: int, read: int, write_5m: int, write_1h: int, output: int) -> Sums:
    tokens = (uncached, read, write_5m, write_1h, output)
    cost = sum(count * rate for count, rate in zip(tokens, RATES[model], strict=True))
    return Sums(1, uncached, read, write_5m + write_1h, output, sum(tokens), cost)
