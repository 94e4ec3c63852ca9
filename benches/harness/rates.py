"""List prices in billionths of a dollar per token, so that every peer can price exactly in integers.

They are kept apart from Weir's catalogue, so agreement checks that too.
"""

from typing import NamedTuple


class Rates(NamedTuple):
    input: int
    cache_read: int
    cache_write_5m: int
    cache_write_1h: int
    output: int


CLAUDE = {
    "claude-sonnet-4-5-20250929": Rates(3_000, 300, 3_750, 6_000, 15_000),
    "claude-opus-4-5-20251101": Rates(5_000, 500, 6_250, 10_000, 25_000),
    "claude-haiku-4-5-20251001": Rates(1_000, 100, 1_250, 2_000, 5_000),
}
OPENAI = {
    "gpt-5-mini-2025-08-07": Rates(250, 25, 0, 0, 2_000),
    "gpt-5-2025-08-07": Rates(1_250, 125, 0, 0, 10_000),
    "gpt-4o-mini-2024-07-18": Rates(150, 75, 0, 0, 600),
    "gpt-4.1-2025-04-14": Rates(2_000, 500, 0, 0, 8_000),
    "gpt-4o-2024-08-06": Rates(2_500, 1_250, 0, 0, 10_000),
}
RATES = CLAUDE | OPENAI
