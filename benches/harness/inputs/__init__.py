"""The inputs on disk, each with the totals that its generator knows to be true."""

import hashlib
import shutil
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from harness import totals
from harness.inputs import claude_code, openai

GENERATORS = {"claude": claude_code.generate, "openai": openai.generate}
TITLES = {"claude": "Claude Code logs", "openai": "Wrapped OpenAI bodies"}


@dataclass(frozen=True)
class Input:
    dialect: str
    folder: Path
    layout: str

    @property
    def home(self) -> Path:
        """Laid out like `~/.claude`, which is the only thing that ccusage reads."""
        return self.folder / self.layout

    @property
    def path(self) -> Path:
        return self.home / ("projects/all/all.jsonl" if self.layout == "one" else "projects")

    @property
    def pattern(self) -> str:
        return str(self.path if self.layout == "one" else self.path / "*/*.jsonl")

    @property
    def payer(self) -> str:
        return "project" if self.dialect == "claude" else "account"

    @cached_property
    def expected(self) -> totals.Totals:
        return totals.read_csv(self.folder / "expected.csv")

    def describe(self) -> str:
        sizes = [file.stat().st_size for file in self.home.rglob("*.jsonl")]
        calls = sum(sums.calls for sums in self.expected.values())
        files = "one file" if len(sizes) == 1 else f"{len(sizes):,} files"
        size = f"{sum(sizes) / 1e6:,.0f} MB" if sum(sizes) >= 1e6 else f"{sum(sizes) / 1e3:.0f} kB"
        return f"{TITLES[self.dialect]}: {size} in {files}, {calls:,} calls, {len(self.expected):,} groups"


def prepare(data: Path, dialect: str, calls: int, layout: str) -> Input:
    """Generates both layouts of an input, unless these generators have already done so."""
    here = Path(__file__).parent
    sources = [*sorted(here.glob("*.py")), here.parent / "rates.py"]
    version = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    folder = data / f"{dialect}-{calls}"
    stamp = folder / "generator.sha256"
    if not stamp.exists() or stamp.read_text() != version:
        print(f"generating {folder}", file=sys.stderr)
        write(Input(dialect, folder, "one"), Input(dialect, folder, "many"), calls)
        stamp.write_text(version)
    return Input(dialect, folder, layout)


def write(one: Input, many: Input, calls: int) -> None:
    if many.path.exists():
        shutil.rmtree(many.path)
    one.path.parent.mkdir(parents=True, exist_ok=True)
    expected: totals.Totals = {}
    with one.path.open("wb") as whole:
        for name, text in GENERATORS[one.dialect](calls, expected):
            content = text.encode()
            whole.write(content)
            (many.path / name).parent.mkdir(parents=True, exist_ok=True)
            (many.path / name).write_bytes(content)
    totals.write_csv(expected, one.folder / "expected.csv")
