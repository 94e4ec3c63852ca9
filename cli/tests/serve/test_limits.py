from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
from pyarrow import flight
from support import METERING, Case, Place, Plain, call, eventually, field, rows

ENDLESS = "SELECT sum(value % 7) FROM range(1000000000000)"
BOTH = "SELECT (SELECT count(*) FROM usage), (SELECT coalesce(sum(calls), 0) FROM daily)"
DOUBLING = ", ".join(f"t{n + 1} AS (SELECT * FROM t{n} UNION ALL SELECT * FROM t{n})" for n in range(40))
OVERSIZED = {
    "1 MiB of text": f"SELECT '{'x' * 2**20}'",
    "names and operators": "SELECT 1" + " + 1" * 100_000,
    "levels of expressions": "SELECT 1" + " + 1" * 19_000,
    "steps in its plan": f"WITH t0 AS (SELECT 1), {DOUBLING} SELECT * FROM t40",
    "joins and unions": "SELECT 1" + " UNION ALL SELECT 1" * 5000,
    "recursion": "SELECT " + "(" * 5000 + "1" + ")" * 5000,
}
GREEDY = [
    "SELECT array_agg(value) FROM range(1000000000)",
    "SELECT count(*) FROM range(1000000000) a JOIN range(1000000000) b USING (value)",
    "SELECT repeat('x', 2000000000)",
    "SELECT array_agg(repeat('x', 1000000)) FROM range(100000)",
    "SELECT lpad('x', value + 100000000) FROM range(100)",
    "SELECT range(10000000000)",
    """WITH RECURSIVE t AS (SELECT 1 AS n, 'x' AS s UNION ALL SELECT n + 1, s || s FROM t WHERE n < 31)
       SELECT max(n), max(length(s)) FROM t""",
    """WITH RECURSIVE t AS (SELECT 1 AS n, 'x' AS s UNION ALL SELECT n + 1, concat(s, s) FROM t WHERE n < 31)
       SELECT max(n), max(length(s)) FROM t""",
    "SELECT array_repeat(1, 10000000000)",
    "SELECT generate_series(TIMESTAMP '2000-01-01', TIMESTAMP '2200-01-01', INTERVAL '1 second')",
]


class Limits(Case):
    @classmethod
    def setUpClass(cls):
        cls.place = Place(cls.addClassCleanup, {"p.yaml": METERING, "logs/a.jsonl": ""})
        cls.place.serve("p.yaml", "--query-memory", "32MiB", "--max-queries", "8")
        cls.token, cls.calls = cls.place.token(), 0
        cls.bystander = cls.place.connect(cls.place.token("--allow", "tables,audit"))
        eventually("the tables", lambda: "daily" in str(rows(cls.bystander, "SHOW TABLES")))

    def add_call(self):
        with (self.place.path / "logs/a.jsonl").open("a") as log:
            log.write(call(self.calls, "acme"))
        type(self).calls += 1

    def all_is_well(self):
        self.add_call()
        eventually("a new call", lambda: rows(self.bystander, BOTH) == [(self.calls, self.calls)])

    def await_status(self, sql, statuses):
        audited = "SELECT status FROM audit WHERE query = ?"
        eventually(statuses, lambda: rows(self.bystander, audited, sql) == [(each,) for each in statuses])

    def test_oversized_queries_are_refused(self):
        connection = self.place.connect(self.token)
        for message, sql in OVERSIZED.items():
            self.refused(connection, sql, f"(?i){message}")
        self.assertEqual(self.place.http("/sql", self.token, OVERSIZED["1 MiB of text"])[0], 413)
        self.assertEqual(rows(connection, f"SELECT 7 IN ({', '.join(map(str, range(2000)))})"), [(True,)])
        self.all_is_well()

    def test_running_out_of_memory_harms_only_that_query(self):
        connection = self.place.connect(self.token)
        for sql in GREEDY:
            self.add_call()
            self.refused(connection, sql, "memory")
        self.all_is_well()

    def test_clients_that_stop_reading_hold_up_only_their_own_token(self):
        sql, token = "SELECT * FROM range(1000000000000)", self.place.token()
        clients = [Plain(self.place.flight, token) for _ in range(4)]
        readers = [client.open(client.plan(sql)) for client in clients]
        for reader in readers:
            self.assertGreater(reader.read_chunk().data.num_rows, 0)
        self.all_is_well()
        with ThreadPoolExecutor() as threads:
            waiting = threads.submit(self.place.http, "/sql?format=csv", token, "SELECT 1 AS n")
            self.all_is_well()
            self.assertFalse(waiting.done())
            for reader in readers:
                reader.cancel()
            self.assertEqual(waiting.result(), (200, "n\n1\n"))
        self.await_status(sql, ["cancelled"] * 4)

    def test_a_query_can_be_cancelled_from_another_call(self):
        plain, stranger = Plain(self.place.flight, self.token), Plain(self.place.flight, self.place.token())
        info = plain.plan(ENDLESS)
        reader, action = plain.open(info), flight.Action("CancelFlightInfo", field(1, info.serialize()))
        # The protocol's NOT_CANCELLABLE, and then CANCELLED.
        for client, status in ((stranger, 3), (plain, 1)):
            (answer,) = client.client.do_action(action, client.options)
            self.assertEqual(answer.body, pa.py_buffer(bytes([8, status])))
        # `read_all` would turn the cancellation into a KeyboardInterrupt.
        self.assertRaisesRegex(Exception, "cancelled", reader.read_chunk)
        self.await_status(ENDLESS, ["cancelled"])

    def test_32_clients_see_whole_epochs_during_ingestion(self):
        def ask(connection):
            return [row for _ in range(4) for row in rows(connection, BOTH)]

        self.all_is_well()
        with ThreadPoolExecutor(32) as threads:
            askers = [threads.submit(ask, self.place.connect(self.token)) for _ in range(32)]
            eventually("the clients", lambda: self.add_call() or all(asker.done() for asker in askers))
        for calls, summed in (row for asker in askers for row in asker.result()):
            self.assertEqual(calls, summed)
        self.all_is_well()


class Failures(Case):
    def test_a_failing_pipeline_and_a_slow_query_stop_nothing_else(self):
        other = "params: {input: nowhere}\nsources: {s: {type: file, path: '${input}'}}\n"
        other += "sinks: {other: {type: table, input: s}}"
        files = {"p.yaml": METERING, "logs/a.jsonl": call(1, "acme"), "other.yaml": other + "\nstepz: {}"}
        place = Place(self.addCleanup, files | {"other.csv": "n\n7\n"})
        alone = ["serve", "other.yaml", "--flight", "0", "--http", "0"]
        self.assertIn("stepz", place.weir(*alone, code=2))
        place.serve("other.yaml", "p.yaml", "--set", "input=other.csv", "--query-timeout", "3s")
        self.assertEqual(place.http("/ready"), (200, '{"status":"degraded"}'))
        token = place.token()
        self.assertEqual(place.http("/sql", token, ENDLESS)[0], 504)
        eventually(
            "usage",
            lambda: place.http("/sql?format=csv", token, "SELECT calls FROM usage")[1] == "calls\n1\n",
        )
        (place.path / "other.yaml").write_text(other)
        eventually(
            "the mended pipeline",
            lambda: place.http("/sql?format=csv", token, "SELECT n FROM other")[1] == "n\n7\n",
        )
        self.assertEqual(place.http("/ready"), (200, '{"status":"ready"}'))
