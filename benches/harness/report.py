"""The results as Markdown."""

import subprocess
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from statistics import median

from harness.host import machine
from harness.tools import WEIR_USAGE, Sample, Tool, ccusage_binary


@dataclass
class Result:
    tool: Tool
    shape: str
    samples: list[Sample] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return median(sample.seconds for sample in self.samples)


def heading(weir: Path | None, peers: Path, runs: int) -> str:
    programs = [program for program in (weir, ccusage_binary(peers)) if program]
    versions = [subprocess.check_output([program, "--version"], text=True).strip() for program in programs]
    versions += [f"{name} {version(name)}" for name in ("chdb-core", "duckdb", "duckdb-cli", "polars")]
    return (
        f"{machine()}\n"
        f"{', '.join(versions)}.\n"
        f"Median of {runs} interleaved runs, warm cache. Every run's totals were checked, group by group."
    )


def table(title: str, results: list[Result]) -> str:
    weir = next((result.seconds for result in results if result.tool.name == WEIR_USAGE), None)
    lines = [
        f"### {title}\n",
        "| Tool | Seconds | Range | Time ÷ `weir usage` | Peak MB | Of which start-up | Fastest shape |",
        "|---|--:|--:|--:|--:|--:|---|",
    ]
    for result in results:
        times = [sample.seconds for sample in result.samples]
        startups = [sample.startup_bytes for sample in result.samples if sample.startup_bytes]
        cells = [
            result.tool.name,
            f"{result.seconds:.3f}",
            f"{min(times):.3f}–{max(times):.3f}",
            f"{result.seconds / weir:.2f}" if weir else "",
            f"{median(sample.peak_bytes for sample in result.samples) / 1e6:.0f}",
            f"{median(startups) / 1e6:.0f}" if startups else "",
            result.shape,
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
