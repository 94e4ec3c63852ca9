"""The `clickhouse` sink."""

from serve.support import call
from tables.support import ClickHouseCase, cases

WINDOW = "SETTINGS non_replicated_deduplication_window = {}"
CALLS = {"calls": {"type": "file", "path": "logs", "events": "model_calls"}}
USAGE = {"usage": {"type": "meter", "input": "calls"}}
DAILY = {"type": "window", "input": "usage", "size": "1d", "by": "account", "select": {"cost": "sum(cost)"}}


class Sink(ClickHouseCase):
    def sink(self, table, **keys):
        return {"out": {"type": "clickhouse", "connection": "ch", "table": self.table, "input": table} | keys}

    def selecting(self, values, project=None, rows=1, **keys):
        """Sends `values` for each `n` of a file."""
        if not project:
            project = self.project()
            project.write("rows.csv", "n\n" + "".join(f"{n}\n" for n in range(rows)))
        source = {"type": "file", "path": "rows.csv", "schema": {"n": "integer"}}
        step = {"type": "sql", "query": f"SELECT {values} FROM rows"}
        return project.pipeline({"rows": source}, self.sink("shaped", **keys), {"shaped": step})

    def create(self, columns, engine="MergeTree ORDER BY ()", window=100):
        self.ask(
            f"CREATE OR REPLACE TABLE {self.table} ({columns}) ENGINE = {engine} {WINDOW.format(window)}"
        )

    def totals(self):
        return self.ask(f"SELECT count(), sum(n) FROM {self.table}")

    def test_a_ledger_keeps_its_sums(self):
        project = self.project().pipeline(CALLS, self.sink("usage"), USAGE)
        project.write("logs/a.jsonl", call(1, "acme", tags={"team": "a"}) + call(2, None))
        project.run()
        project.write("logs/a.jsonl", call(1, "acme", output=2000), "a")
        project.run()
        sums = f"SELECT account, tags['team'], count(), sum(calls), sum(cost) FROM {self.table}"
        self.assertEqual(
            self.ask(f"{sums} GROUP BY ALL ORDER BY 1"), ["acme\ta\t3\t1\t0.00135", "\\N\t\\N\t1\t1\t0.00075"]
        )
        self.ask(f"DROP TABLE {self.table}")
        project.write("logs/a.jsonl", call(3, "acme"), "a")
        self.assertIn("is gone", project.run(code=1))
        self.create("entry Int64", "ReplacingMergeTree ORDER BY entry")
        self.assertIn("would drop entries or reversals", project.run(code=1))

    def test_tokens_alone_absorb_a_repeat_of_several_inserts_and_partitions(self):
        self.create("n Int64, text String", "MergeTree PARTITION BY n % 120 ORDER BY n", window=1000)
        project = self.selecting("n, repeat('x', 20000) AS text", rows=2000, shared=True)
        self.requests()
        project.run()
        first = [request["settings"]["insert_deduplication_token"] for request in self.requests("INSERT")]
        project.forget_deliveries()
        project.run()
        again = [request["settings"]["insert_deduplication_token"] for request in self.requests("INSERT")]
        self.assertEqual((len(set(first)), first), (2, again))
        self.assertEqual(self.totals(), ["2000\t1999000"])

    def test_equal_rows_in_another_delivery_are_kept(self):
        project = self.selecting("1 AS n")
        project.run()
        project.write("rows.csv", "0\n", "a")
        self.spoil("INSERT", "lose_reply", "busy", "lose_request")
        project.run()
        self.assertEqual(self.totals(), ["2\t2"])

    def test_another_name_for_the_same_table_gets_nothing_twice(self):
        project = self.selecting("1 AS n")
        project.run()
        self.table = f"default.{self.table}"
        self.assertIn("would get them again", self.selecting("1 AS n", project).run(code=1))
        self.ask(f"TRUNCATE TABLE {self.table}")
        project.run()
        self.assertEqual(self.totals(), ["1\t1"])

    def move_the_window(self):
        for n in range(4):
            self.ask(f"INSERT INTO {self.table} (n) SETTINGS insert_deduplication_token = '{n}' VALUES (0)")

    def test_confirmed_inserts_are_not_repeated_after_the_window(self):
        self.create("n Int64", window=3)
        project = self.selecting("n + 1 AS n")
        project.run(code=1, FAILPOINTS="after-publish=return")
        self.move_the_window()
        project.run()
        self.assertEqual(self.totals(), ["5\t1"])

    def test_an_unanswered_insert_is_not_guessed_at_after_the_window(self):
        for trouble, choice in [("lose_reply", "skip"), ("lose_request", "resend")]:
            self.create("n Int64", window=3)
            project = self.selecting("n + 1 AS n")
            self.spoil("INSERT", trouble, *["lose_request"] * 9)
            project.run(code=1)
            self.spoil()
            self.move_the_window()
            self.assertIn("deduplication window may have moved", project.run(code=1))
            self.selecting("n + 1 AS n", project, when_unsure=choice).run()
            self.assertEqual(self.totals(), ["5\t1"])

    def test_an_insert_over_more_partitions_than_the_window_is_not_repeated(self):
        self.create("n Int64", "MergeTree PARTITION BY n ORDER BY n", window=3)
        self.spoil("INSERT", "lose_reply")
        self.assertIn("deduplication window may have moved", self.selecting("n", rows=5).run(code=1))
        self.assertEqual(self.totals(), ["5\t10"])

    def test_tables_that_would_double_or_drop(self):
        project = self.selecting("n, 'acme' AS account")
        for definition, message in [
            (
                "(n Int64, account String) ENGINE = MergeTree ORDER BY n",
                "MODIFY SETTING non_replicated_dedup",
            ),
            ("(n Int64, account String) ENGINE = Memory", "ignores deduplication tokens"),
            (f"(n Int64, Account String) ORDER BY n {WINDOW.format(9)}", "did you mean `Account`"),
            (f"(n Int64, account String ALIAS 'a') ORDER BY n {WINDOW.format(9)}", "computes `account`"),
        ]:
            self.ask(f"CREATE OR REPLACE TABLE {self.table} {definition}")
            self.assertIn(message, project.run(code=1))
            self.assertEqual(self.totals(), ["0\t0"])
        self.create("extra Int8 DEFAULT 7, account LowCardinality(String), n UInt8")
        project.run()
        self.assertEqual(self.ask(f"SELECT * FROM {self.table}"), ["7\tacme\t0"])

    def test_values_that_a_column_would_not_keep(self):
        for kind, value, reason in cases("clickhouse_misfits.txt"):
            with self.subTest(kind=kind, value=value):
                self.create(f"v {kind}")
                self.assertIn(reason, self.selecting(f"{value} AS v").run(code=1))
                self.assertEqual(self.ask(f"SELECT count() FROM {self.table}"), ["0"])

    def test_a_narrower_column_takes_values_that_fit(self):
        self.create("at DateTime('UTC'), cost Decimal(9, 2), n Float32, day Date")
        times = "TIMESTAMP '2026-01-02 03:04:05' AS at, TIMESTAMP '2026-01-02 00:00:00' AS day"
        self.selecting(f"{times}, CAST(1.25 AS DECIMAL(38, 18)) AS cost, n").run()
        self.assertEqual(
            self.ask(f"SELECT * FROM {self.table}"), ["2026-01-02 03:04:05\t1.25\t0\t2026-01-02"]
        )

    def test_a_window_replaces_its_rows(self):
        steps = USAGE | {"daily": DAILY}
        project = self.project().pipeline(CALLS, self.sink("daily"), steps)
        project.write("logs/a.jsonl", call(1, None) + call(2, None) + call(3, "acme"))
        self.assertIn("`updates: true`", project.run(code=2))
        project.pipeline(CALLS, self.sink("daily", updates=True), steps)
        for engine in ("MergeTree ORDER BY ()", "ReplacingMergeTree(_version, _deleted) ORDER BY account"):
            self.create("account String, _version UInt64, _deleted UInt8", engine)
            self.assertIn("cannot take updates", project.run(code=1))
        self.ask(f"DROP TABLE {self.table}")
        project.run()
        self.ask(f"SYSTEM STOP MERGES {self.table}")
        # One row moves to another account, and two are revised.
        project.write("logs/a.jsonl", call(1, "acme") + call(30, None) + call(31, "acme"), "a")
        project.run()
        rows = project.sql(f"SELECT account, cost FROM ch.{self.table} ORDER BY window_start")
        self.assertEqual(rows, ["acme,0.00075", ",0.0015", "acme,0.0015"])

    def test_a_window_keyed_by_time_alone(self):
        steps = USAGE | {"daily": DAILY | {"by": []}}
        project = self.project().pipeline(CALLS, self.sink("daily", updates=True), steps)
        for number in (1, 29):
            project.write("logs/a.jsonl", call(number, "acme"), "a")
            project.run()
        self.assertEqual(self.ask(f"SELECT cost FROM {self.table} FINAL"), ["0.0015"])
