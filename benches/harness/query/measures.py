"""The four measurements. Each checks its answers, and returns the rows of a table."""

import json
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path
from statistics import geometric_mean, median

import duckdb
from pyarrow import flight

from harness.query import ledger, queries, servers
from harness.query.ledger import Ledger
from harness.query.servers import Weir, fetch
from harness.totals import BenchmarkError

Table = list[list[str]]
BILLING_COLUMNS = ["call_id", "event_time", "account", "model", "input_tokens", "output_tokens", "cost"]
CLIENTS = 32
LIVE = """
name: live
sources:
  calls: {type: flight, events: model_calls}
steps:
  usage: {type: meter, input: calls}
  daily: {type: window, input: usage, size: 1d, by: [account], select: {calls: sum(calls)}}
sinks:
  usage: {type: table, input: usage}
  daily: {type: table, input: daily}
"""


def race(jobs: list[Callable[[], object]], runs: int) -> list[float]:
    """The median seconds of each job, in turns, after one that is not timed."""
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(runs + 1):
        for job, own in zip(jobs, times, strict=True):
            began = time.perf_counter()
            job()
            own.append(time.perf_counter() - began)
    return [median(own[1:]) for own in times]


def in_duckdb(stored: Ledger) -> Callable[[str], object]:
    connection = duckdb.connect()
    connection.execute("SET TimeZone = 'UTC'; SET parquet_metadata_cache = true")
    connection.read_parquet(stored.files()).create_view("usage")
    return lambda sql: connection.sql(sql).to_arrow_table()


def ten_queries(weir: Weir, stored: Ledger, runs: int) -> Table:
    table, ratios = [["Query", "Weir ms", "DuckDB ms", "Weir ÷ DuckDB"]], []
    with weir.connect(weir.token()) as connection:
        own, peer = partial(fetch, connection), in_duckdb(stored)
        for name, sql in queries.TEN.items():
            queries.compare(name, own(sql), peer(sql))
            times = race([partial(own, sql), partial(peer, sql)], runs)
            ratios.append(times[0] / times[1])
            table.append([name, *(f"{seconds * 1000:,.0f}" for seconds in times), f"{ratios[-1]:.2f}"])
    return [*table, ["Geometric mean", "", "", f"{geometric_mean(ratios):.2f}"]]


def one_day(sizes: list[tuple[Weir, Ledger]], runs: int) -> Table:
    table = [["Rows", "Weir ms", "With the account's token", "DuckDB ms", "Files", "Row groups read"]]
    for weir, stored in sizes:
        with (
            weir.connect(weir.token()) as whole,
            weir.connect(weir.token("--account", "account-0007")) as own,
        ):
            peer = partial(in_duckdb(stored), queries.DAY)
            jobs: list[Callable[[], object]] = [partial(fetch, each, queries.DAY) for each in (whole, own)]
            for job in jobs:
                queries.compare("one day", job(), peer())
            times = [f"{seconds * 1000:.1f}" for seconds in race([*jobs, peer], runs * 10)]
        plan = weir.command("sql", f"EXPLAIN ANALYZE {queries.DAY}", "--format", "csv")
        groups = re.search(r"row_groups_pruned_statistics=[^→]*→ ([^ ]+) matched", plan)
        table.append([f"{stored.rows:,}", *times, str(len(stored.files())), groups[1] if groups else ""])
    return table


def bulk(sizes: list[tuple[Weir, Ledger]], runs: int) -> Table:
    def drain(client: flight.FlightClient, ticket: flight.Ticket, rows: int, *options: object) -> None:
        if (received := sum(chunk.data.num_rows for chunk in client.do_get(ticket, *options))) != rows:
            raise BenchmarkError(f"{received:,} rows came instead of {rows:,}")

    def from_weir(client: flight.FlightClient, sql: str, rows: int, options: object) -> None:
        drain(
            client, client.get_flight_info(servers.statement(sql), options).endpoints[0].ticket, rows, options
        )

    table = [["Rows", "Columns", "Weir rows a second", "pyarrow rows a second", "Weir ÷ pyarrow"]]
    for (weir, stored), columns in zip(sizes, [None, BILLING_COLUMNS], strict=True):
        token = weir.token()
        with weir.connect(token) as connection:
            names = columns or fetch(connection, "SELECT * FROM usage LIMIT 0").column_names
        options = flight.FlightCallOptions(headers=[(b"authorization", f"Bearer {token}".encode())])
        sql = f"SELECT {', '.join(names)} FROM usage"
        with servers.pyarrow_server(stored.files()) as url:
            jobs: list[Callable[[], object]] = [
                partial(from_weir, flight.connect(weir.url), sql, stored.rows, options)
            ]
            for as_views in (False, True):
                ticket = flight.Ticket(json.dumps([names, as_views]))
                jobs.append(partial(drain, flight.connect(url), ticket, stored.rows))
            own, *peer = (stored.rows / seconds for seconds in race(jobs, runs))
        rates = [f"{own:,.0f}", f"{max(peer):,.0f}", f"{own / max(peer):.2f}"]
        table.append([f"{stored.rows:,}", str(len(names)), *rates])
    return table


def crowd(binary: Path, folder: Path, seconds: float) -> Table:
    """Any error ends the benchmark, as does a query that sees two tables at different epochs."""
    both = "SELECT (SELECT count(*) FROM usage), (SELECT coalesce(sum(calls), 0) FROM daily)"

    def ask(weir: Weir, token: str, until: float) -> list[float]:
        times = []
        with weir.connect(token) as connection:
            while (began := time.perf_counter()) < until:
                ((calls, summed),) = queries.rows(fetch(connection, both))
                times.append(time.perf_counter() - began)
                if calls != summed:
                    raise BenchmarkError(f"one query saw {calls} calls, and windows that sum to {summed}")
        return times

    def await_calls(weir: Weir, calls: int) -> None:
        deadline = time.perf_counter() + 120
        while weir.command("sql", both, "--format", "csv").split()[-1] != f"{calls},{calls}":
            if time.perf_counter() > deadline:
                raise BenchmarkError(f"the ledger never came to {calls:,} calls")
            time.sleep(0.2)

    (folder / "live.yaml").write_text(LIVE)
    size = 2000
    with servers.weir(binary, folder, "live.yaml") as weir, ThreadPoolExecutor(CLIENTS) as threads:
        while not any(folder.glob(".weir/pipelines/live/manifests/*.json")):
            weir.process.check()
            time.sleep(0.05)
        tokens = [
            weir.token("--account", f"account-{n:04}") if n % 2 else weir.token() for n in range(CLIENTS)
        ]
        until = time.perf_counter() + seconds
        askers = [threads.submit(ask, weir, token, until) for token in tokens]
        with weir.connect(weir.token("--allow", "ingest")) as connection, connection.cursor() as cursor:
            for sent in count(0, size):
                if time.perf_counter() >= until:
                    break
                batch = duckdb.sql(ledger.calls(sent, sent + size, 100_000))
                assert batch is not None
                cursor.adbc_ingest("calls", batch.to_arrow_table(), mode="append")
        times = sorted(each for asker in askers for each in asker.result())
        await_calls(weir, sent)
        peak = weir.process.peak_bytes()
    shares = [f"{times[int(share * (len(times) - 1))] * 1000:.0f}" for share in (0.5, 0.99)]
    return [
        ["Clients", "Queries", "p50 ms", "p99 ms", "Calls ingested", "Peak MB"],
        [str(CLIENTS), f"{len(times):,}", *shares, f"{sent:,}", f"{peak / 1e6:,.0f}"],
    ]
