"""The `clickhouse` source."""

import random

from serve.support import eventually
from tables.support import ClickHouseCase

TOTALS = "SELECT count(*), sum(n) FROM got"


class Source(ClickHouseCase):
    def reading(self, kind, **keys):
        self.ask(f"CREATE TABLE {self.table} (c {kind}, n Int64) ENGINE = MergeTree ORDER BY ()")
        return self.configure(self.project(), **keys)

    def configure(self, project, **keys):
        what = {} if "query" in keys else {"table": self.table}
        source = {"type": "clickhouse", "connection": "one"} | what | keys
        return project.pipeline({"rows": source}, {"got": {"type": "table", "input": "rows"}})

    def insert(self, cursor, rows=1, n="number"):
        self.ask(f"INSERT INTO {self.table} SELECT {cursor}, {n} FROM numbers({rows})")

    def has_all(self, project):
        return project.sql(TOTALS) == self.ask(f"SELECT concat(count(), ',', sum(n)) FROM {self.table}")

    def test_rows_that_share_a_value_and_are_even_alike(self):
        project, chance, second = self.reading("DateTime", cursor="c"), random.Random(6), 1_700_000_000
        for _ in range(8):
            for _ in range(chance.randint(1, 2)):
                second += chance.random() < 0.3
                self.insert(second, chance.randint(1, 300), "number % 7")
            project.run()
            self.assertTrue(self.has_all(project))
        project.run()
        self.assertTrue(self.has_all(project))

    def test_a_backfill_in_several_ranges(self):
        project = self.reading("UInt32", cursor="c")
        self.insert("intDiv(number, 70000)", 1_120_000)
        project.run()
        self.assertEqual(len(self.requests("SELECT `c`, `n`")), 2)
        self.insert(16)
        project.run()
        self.assertTrue(self.has_all(project))

    def test_a_value_with_too_many_rows_to_remember(self):
        project = self.reading("Int8", cursor="c")
        self.insert(-1, 70000)
        project.run()
        self.insert(-1, 2)
        self.assertIn("had already passed 2 rows", project.run(code=1))

    def test_lag_leaves_time_for_late_rows(self):
        project = self.reading("DateTime64(9)", cursor="c", lag="1h")
        self.insert("now() - 7200", n=1)
        self.insert("now() - 60", n=2)
        self.insert("now() + 86400", n=4)
        project.run()
        self.assertEqual(project.sql(TOTALS), ["1,1"])
        self.insert("now() - 1800", n=8)
        self.configure(project, cursor="c", lag="0s").run()
        self.assertEqual(project.sql(TOTALS), ["3,11"])

    def test_an_integer_lag(self):
        project = self.reading("UInt64", cursor="c", lag=10)
        self.insert("number", 25)
        project.run()
        self.assertEqual(project.sql("SELECT count(*), max(c) FROM got"), ["15,14"])

    def test_a_day_is_read_when_it_is_over(self):
        project = self.reading("Date", cursor="c")
        self.insert("toDate('2026-01-01')", n=1)
        self.insert("today() + 1", n=2)
        project.run()
        self.insert("toDate('2026-01-01')", n=4)
        project.run()
        self.assertEqual(project.sql(TOTALS), ["2,5"])

    def test_a_row_that_comes_too_late_is_reported(self):
        project = self.reading("Int64", cursor="c")
        self.insert("number", 10)
        project.run()
        self.insert(3, n=100)
        self.insert(10, n=10)
        self.assertIn("had already passed 1 rows", project.run(code=1))
        self.configure(project, cursor="c", skip_late=True).run()
        self.configure(project, cursor="c").run()
        self.assertEqual(project.sql(TOTALS), ["11,55"])
        project.run("--fresh")
        self.assertTrue(self.has_all(project))

    def test_expired_rows_stay_and_stop_a_fresh_start(self):
        project = self.reading("Int64", cursor="c")
        self.insert("number", 10)
        project.run()
        self.ask(f"TRUNCATE TABLE {self.table}")
        self.insert(10, n=10)
        project.run()
        self.assertEqual(project.sql(TOTALS), ["11,55"])
        self.assertIn("10 rows of `one`", project.run("--fresh", code=1))

    def test_rows_that_change_are_not_given_twice(self):
        project = self.reading("Int64", cursor="c", query=f"SELECT c, n, rand64() AS r FROM {self.table}")
        self.insert(1)
        project.run()
        self.insert(2)
        self.assertIn("would come twice", project.run(code=1))

    def test_mistakes(self):
        project = self.reading("Nullable(Int64)", cursor="c")
        self.insert("NULL")
        self.assertIn("is NULL in 1 rows", project.run(code=1))
        for keys, message in [
            ({"cursor": "cc"}, "there is no column `cc`"),
            ({"cursor": "c", "lag": "1m"}, "lag is a number"),
            ({"cursor": "s", "query": "SELECT 'a' AS s"}, "a cursor must be"),
            ({"table": "nowhere"}, "there is no table"),
            ({"table": "t", "query": "SELECT 1"}, "either"),
        ]:
            self.assertIn(message, self.configure(project, **keys).run(code=2))

    def test_without_a_cursor_each_run_replaces(self):
        project = self.reading("Int64")
        for rows in (3, 0, 2):
            self.ask(f"TRUNCATE TABLE {self.table}")
            self.insert(1, rows)
            project.run()
            self.assertEqual(project.sql("SELECT count(*) FROM got"), [str(rows)])

    def test_a_long_reply_that_is_cut_is_asked_for_again(self):
        project = self.reading("Int64", query=f"SELECT c, n, repeat('x', 200) AS text FROM {self.table}")
        self.insert(1, 100_000)
        self.spoil("SELECT `c`", "drop_end")
        project.run()
        self.assertTrue(self.has_all(project))

    def test_following(self):
        project = self.reading("Int64", cursor="c", every="100ms")
        self.insert(1, 5)
        project.run()
        project.follow()
        for value in (1, 2):
            self.spoil("AS front", *["lose_request"] * (5 * (value - 1)))
            self.insert(value, 5)
            eventually("the new rows", lambda: self.has_all(project))
