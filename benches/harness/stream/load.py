"""The messages, with their true totals, and the earlier calls that fill Weir's state."""

import base64
import hashlib
import shutil
import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from random import Random

from harness import totals
from harness.inputs import openai
from harness.inputs.calls import START, timestamp
from harness.inputs.text import Text
from harness.totals import Totals

CALLS_PER_SECOND = 1000
HISTORY_ACCOUNT = "history"
HISTORY_CALLS_PER_FILE = 200_000


@dataclass(frozen=True)
class Part:
    path: Path

    def messages(self) -> Iterator[tuple[bytes, bytes]]:
        """Each message's key, which is its account, and its value."""
        with self.path.open("rb") as file:
            for line in file:
                key, _, value = line[:-1].partition(b" ")
                yield key, value

    @cached_property
    def count(self) -> int:
        return int(self.path.with_suffix(".count").read_text())

    @cached_property
    def expected(self) -> Totals:
        """The totals of this part and the one before it. A group's `day` is its minute since 1970."""
        return totals.read_csv(self.path.with_suffix(".csv"))


@dataclass(frozen=True)
class Load:
    warm_up: Part
    timed: Part


def cached(folder: Path, write: Callable[[], None]) -> None:
    harness = Path(__file__).parents[1]
    sources = [Path(__file__), harness / "rates.py", *sorted(harness.glob("inputs/*.py"))]
    version = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    stamp = folder / "generator.sha256"
    if not stamp.exists() or stamp.read_text() != version:
        print(f"generating {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        write()
        stamp.write_text(version)


def prepare(data: Path, warm_up: int, timed: int) -> Load:
    folder = data / f"stream-{warm_up}-{timed}"
    load = Load(Part(folder / "warm-up.txt"), Part(folder / "timed.txt"))

    def write() -> None:
        text, expected = Text(Random(3)), Totals()
        recent: deque[str] = deque(maxlen=5000)
        for part, numbers in (load.warm_up, range(warm_up)), (load.timed, range(warm_up, warm_up + timed)):
            count = 0
            with part.path.open("w", encoding="utf-8") as file:
                for number in numbers:
                    # A repeat never comes last, so complete totals mean that all was read.
                    if recent and number % (openai.REPEAT_EVERY - 1) == 0:
                        file.write(text.random.choice(recent))
                        count += 1
                    seconds, one = START + number / CALLS_PER_SECOND, Totals()
                    line = openai.call(text, seconds, one)
                    [(group, sums)] = one.items()
                    totals.add(expected, group._replace(day=str(int(seconds) // 60)), sums)
                    recent.append(f"{group.payer} {line}")
                    file.write(recent[-1])
                    count += 1
            part.path.with_suffix(".count").write_text(str(count))
            totals.write_csv(expected, part.path.with_suffix(".csv"))

    cached(folder, write)
    return load


def history(data: Path, keys: int) -> Path:
    """A folder of short calls from before the load. Their ids are random, as the load's are."""
    folder = data / f"stream-history-{keys}"

    def write() -> None:
        random = Random(4)
        (folder / "logs").mkdir()
        for minute, first in enumerate(range(0, keys, HISTORY_CALLS_PER_FILE), 1):
            count = min(HISTORY_CALLS_PER_FILE, keys - first)
            letters = base64.b64encode(random.randbytes(22 * count), b"xZ")
            before = (
                f'{{"event_time":"{timestamp(START - 60 * minute)}","account":"{HISTORY_ACCOUNT}",'
                '"response":{"id":"chatcmpl-'
            ).encode()
            after = b'","model":"gpt-4o-mini","usage":{"prompt_tokens":9,"completion_tokens":1}}}\n'
            ids = (letters[at : at + 29] for at in range(0, 29 * count, 29))
            (folder / f"logs/{minute:05}.jsonl").write_bytes(before + (after + before).join(ids) + after)

    cached(folder, write)
    return folder / "logs"
