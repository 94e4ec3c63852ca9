"""`weir serve` and its clients, and as a program, the pyarrow server that it is compared with."""

import json
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
from adbc_driver_flightsql import DatabaseOptions, dbapi
from pyarrow import dataset, flight

from harness.stream.processes import Process, running


@dataclass(frozen=True)
class Weir:
    binary: Path
    folder: Path
    url: str
    process: Process

    def command(self, *arguments: str) -> str:
        done = subprocess.run([self.binary, *arguments], cwd=self.folder, check=True, capture_output=True)
        return done.stdout.decode().strip()

    def token(self, *options: str) -> str:
        return self.command("token", "create", uuid.uuid4().hex, "--expires", "2h", *options)

    def connect(self, token: str) -> Any:
        header = {DatabaseOptions.AUTHORIZATION_HEADER.value: f"Bearer {token}"}
        return dbapi.connect(self.url, db_kwargs=header, autocommit=True)


def fetch(connection: Any, sql: str) -> pa.Table:
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetch_arrow_table()


def first_line(file: Path, process: Process) -> str:
    while not (file.exists() and file.read_text().endswith("\n")):
        process.check()
        time.sleep(0.05)
    return file.read_text().split()[0]


@contextmanager
def weir(binary: Path, folder: Path, *pipelines: str) -> Iterator[Weir]:
    address = folder / ".weir/server/address"
    address.unlink(missing_ok=True)
    with running([binary, "serve", *pipelines, "--flight", "0", "--http", "0"], folder) as process:
        yield Weir(binary, folder, first_line(address, process), process)


@contextmanager
def pyarrow_server(files: list[str]) -> Iterator[str]:
    command = [sys.executable, "-m", __name__, *files]
    with TemporaryDirectory() as folder, running(command, Path(folder)) as process:
        yield first_line(Path(folder) / "address", process)


def statement(sql: str) -> flight.FlightDescriptor:
    """Flight SQL's `CommandStatementQuery`, so that pyarrow's client can read from both servers."""

    def field(number: int, value: bytes) -> bytes:
        length = [len(value)] if len(value) < 128 else [len(value) & 127 | 128, len(value) >> 7]
        return bytes([number << 3 | 2, *length]) + value

    kind = b"type.googleapis.com/arrow.flight.protocol.sql.CommandStatementQuery"
    return flight.FlightDescriptor.for_command(field(1, kind) + field(2, field(1, sql.encode())))


class ParquetServer(flight.FlightServerBase):  # type: ignore[misc]
    """A ticket lists columns, and says whether text is sent as views, as it is stored."""

    def __init__(self, files: list[str]) -> None:
        super().__init__("grpc://127.0.0.1:0")
        stored = dataset.dataset(files)
        plain = [f.with_type(pa.string()) if f.type == pa.string_view() else f for f in stored.schema]
        self.datasets = {True: stored, False: dataset.dataset(files, schema=pa.schema(plain))}

    def do_get(self, _: object, ticket: flight.Ticket) -> flight.RecordBatchStream:
        columns, as_views = json.loads(ticket.ticket)
        return flight.RecordBatchStream(self.datasets[as_views].scanner(columns=columns).to_reader())


if __name__ == "__main__":
    server = ParquetServer(sys.argv[1:])
    Path("address").write_text(f"grpc://127.0.0.1:{server.port}\n")
    server.serve()
