"""A long-running program, and what Linux says it has used."""

import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.totals import BenchmarkError


@dataclass(frozen=True)
class Process:
    child: subprocess.Popen[bytes]
    log: Path

    def check(self) -> None:
        if self.child.poll() is not None:
            raise BenchmarkError(f"exit code {self.child.returncode}\n{self.log.read_text()[-3000:]}")

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.child.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def peak_bytes(self) -> int:
        status = Path(f"/proc/{self.child.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024


@contextmanager
def running(command: Sequence[str | Path], folder: Path, **environment: str) -> Iterator[Process]:
    log = folder / "process.log"
    with log.open("wb") as output:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=folder,
            env=os.environ | environment,
        )
    try:
        yield Process(child, log)
    finally:
        child.kill()
        child.wait()
