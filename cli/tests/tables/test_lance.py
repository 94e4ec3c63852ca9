"""Lance, with `pylance` on the other side."""

import shutil
import unittest
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import lance
import pyarrow as pa
from serve.support import call, eventually
from tables.support import Project

CALLS = {"calls": {"type": "file", "path": "logs", "events": "model_calls"}}
USAGE = {"usage": {"type": "meter", "input": "calls"}}
DAILY = {"type": "window", "input": "usage", "size": "1d", "by": "account", "select": {"cost": "sum(cost)"}}
ROWS = {"rows": {"type": "file", "path": "rows.csv", "schema": {"k": "text", "n": "integer"}}}


class Case(unittest.TestCase):
    def setUp(self):
        self.project = Project(self.addCleanup, {})
        # An address would have to escape these.
        self.name = "my data#1%.lance"
        self.path = self.project.path / self.name

    def add(self, *numbers, mode="append", **options):
        table = pa.table(
            {"n": pa.array(numbers, pa.int64()), "k": pa.array([f"k{n}" for n in numbers], pa.string())}
        )
        return lance.write_dataset(table, self.path, mode=mode, **options)

    def dataset(self):
        return lance.dataset(self.path)

    def clean_up(self):
        self.dataset().cleanup_old_versions(timedelta(0))


class Function(Case):
    def test_types(self):
        row = {
            "at": datetime(2026, 1, 2, tzinfo=UTC),
            "cost": Decimal("0.25"),
            "a b": {"c": [1]},
            "v": [1, 2],
        }
        schema = pa.Table.from_pylist([row]).schema.set(3, pa.field("v", pa.list_(pa.float32(), 2)))
        lance.write_dataset(pa.Table.from_pylist([row], schema), self.path)
        expected = {"at": "2026-01-02T00:00:00Z", "cost": "0.25", "a b": {"c": [1]}, "v": ["1.0", "2.0"]}
        self.assertEqual(self.project.objects(f"SELECT * FROM lance('{self.name}')"), [expected])

    def test_json_stays_text_and_filters_keep_their_meaning(self):
        columns = {
            "Id": [1, 2],
            "doc": pa.array(['{"a":1}', '{"a":2}'], pa.json_()),
            "tags": pa.array([[("k", "v")], []], pa.map_(pa.string(), pa.string())),
            "x": [-0.0, float("nan")],
        }
        lance.write_dataset(pa.table(columns), self.path)
        filters = ["json_get_int(doc, 'a') = 2", "tags['k'] = 'v'", "x < 0", "x > 1", '"Id" > 1.5']
        parts = (f"SELECT {n}, \"Id\" FROM lance('{self.name}') WHERE {f}" for n, f in enumerate(filters))
        kept = self.project.sql(" UNION ALL ".join(part.replace(",", " AS f,", 1) for part in parts))
        self.assertEqual(sorted(kept), ["0,2", "1,1", "2,1", "3,2", "4,2"])

        lance.write_dataset(pa.table(columns).slice(0, 0), self.project.path / "copy")
        source = {"type": "lance", "path": self.name, "where": "tags['k'] = 'v'"}
        self.project.pipeline(
            {"rows": source}, {"out": {"type": "lance", "input": "rows", "path": "copy"}}
        ).run()
        self.assertEqual(lance.dataset(self.project.path / "copy").to_table()["doc"].to_pylist(), ['{"a":1}'])

    def test_versions_and_pushdown(self):
        self.add(1, 2)
        self.add(4, 8).tags.create("release", 2)
        self.dataset().delete("n = 1")
        sums = (f"(SELECT sum(n) FROM lance('{self.name}'{rest}))" for rest in ("", ", 1", ", 'release'"))
        self.assertEqual(self.project.sql("SELECT {} a, {} b, {} c".format(*sums)), ["14,3,15"])
        query = f"SELECT k FROM lance('{self.name}') WHERE n > 2 AND k LIKE 'k%' LIMIT 1"
        self.assertEqual(self.project.sql(query), ["k4"])
        self.assertRegex(
            " ".join(self.project.sql(f"EXPLAIN {query}")), r"projection=\[k\], full_filters=.*fetch=1"
        )
        self.assertEqual(self.project.sql(f"SELECT count(*) FROM lance('{self.name}')"), ["3"])
        for arguments, message in [
            (f"'{self.name}', 9", "its latest is 3"),
            ("'nowhere'", "no Lance dataset"),
        ]:
            self.assertIn(message, self.project.weir("sql", f"SELECT * FROM lance({arguments})", code=2))

    def test_a_token_cannot_name_one(self):
        self.add(1)
        token = self.project.token()
        status, answer = self.project.serve().http("/sql", token, f"SELECT * FROM lance('{self.name}')")
        self.assertEqual(status, 400)
        self.assertIn("table function 'lance' not found", answer)


class Source(Case):
    def reading(self, **keys):
        source = {"type": "lance", "path": self.name} | keys
        self.project.pipeline({"rows": source}, {"got": {"type": "table", "input": "rows"}})

    def got(self):
        return [int(n) for n in self.project.sql("SELECT n FROM got ORDER BY n")]

    def test_appends_and_compactions_give_only_new_rows(self):
        self.add(1)
        self.add(2)
        # An append-only sink is refused any row twice.
        sinks = {"out": {"type": "lance", "input": "rows", "path": "copy"}}
        self.project.pipeline({"rows": {"type": "lance", "path": self.name}}, sinks).run()
        for number in (3, 5):
            self.add(number).optimize.compact_files()
            self.add(number + 1).create_scalar_index("n", "BTREE")
        self.project.run()
        self.add(7)
        self.clean_up()
        self.project.run()
        self.assertEqual(
            sorted(lance.dataset(self.project.path / "copy").to_table()["n"].to_pylist()), [*range(1, 8)]
        )
        self.dataset().delete("n = 1")
        self.assertIn("would be sent its rows again", self.project.run(code=1))

    def test_any_other_change_starts_again(self):
        def compact_unseen():
            self.add(20).optimize.compact_files()
            self.clean_up()

        def recreate():
            shutil.rmtree(self.path)
            self.add(30)

        self.add(1, 2, 3)
        self.reading()
        for change in [
            lambda: None,
            lambda: self.dataset().delete("n = 2"),
            lambda: self.dataset().update({"n": "n + 10"}, "n = 1"),
            lambda: self.add(mode="overwrite"),
            lambda: self.dataset().checkout_version(2).restore(),
            compact_unseen,
            recreate,
        ]:
            change()
            self.project.run()
            self.assertEqual(self.got(), sorted(self.dataset().to_table()["n"].to_pylist()))

    def test_a_version_columns_and_a_condition(self):
        self.add(1, 2, 3)
        self.add(4)
        self.reading(version=1, columns="n", where="k <> 'k2'")
        self.project.run()
        self.assertEqual(self.project.objects("SELECT * FROM got ORDER BY n"), [{"n": 1}, {"n": 3}])
        self.reading(columns="n", where="k <> 'k2'", every="100ms")
        self.project.follow()
        self.add(2, 5)
        eventually("the appended rows", lambda: self.got() == [1, 3, 4, 5])


class Sink(Case):
    def writing(self, table="rows", sources=ROWS, steps=None, **keys):
        sink = {"type": "lance", "input": table, "path": self.name} | keys
        return self.project.pipeline(sources, {"out": sink}, steps)

    def rows(self, *columns):
        rows = self.dataset().to_table(columns=list(columns or "kn")).to_pylist()
        return sorted((tuple(row.values()) for row in rows), key=str)

    def test_a_ledger(self):
        sink = {"type": "lance", "input": "usage"}
        sinks = {"entries": sink | {"path": self.name}, "standing": sink | {"path": "now", "mode": "replace"}}
        self.project.pipeline(CALLS, sinks, USAGE)
        for output in (1000, 2000):
            self.project.write("logs/a.jsonl", call(1, "acme", output, tags={"team": "a"}), "a")
            self.project.run()
        costs = [(-1, Decimal("-0.00075")), (1, Decimal("0.00075")), (1, Decimal("0.00135"))]
        self.assertEqual(self.rows("calls", "cost"), costs)
        [row] = lance.dataset(self.project.path / "now").to_table().to_pylist()
        self.assertEqual((row["cost"], row["tags"]), (Decimal("0.00135"), [("team", "a")]))
        self.assertEqual(row["event_time"], datetime(2026, 9, 2, 12, tzinfo=UTC))

    def test_an_upsert_keeps_the_last_row_of_each_key(self):
        self.add(1, 2, enable_stable_row_ids=True).create_scalar_index("k", "BTREE")
        self.project.write("rows.csv", "k,n\nk1,10\n,11\nk3,12\nk1,13\n")
        self.writing(mode="upsert", key="k").run()
        self.project.write("rows.csv", ",14\nk2,15\n", "a")
        self.project.run()
        self.assertEqual(self.rows(), [("k1", 13), ("k2", 15), ("k3", 12), (None, 14)])
        self.assertEqual(self.dataset().to_table(filter="k = 'k2'")["n"].to_pylist(), [15])
        self.dataset().validate()

    def test_the_last_row_is_the_last_of_the_input(self):
        rows = "".join(f"k{n % 50000},{n},{'x' * 100}\n" for n in range(200000))
        self.project.write("rows.csv", "k,n,padding\n" + rows)
        steps = {"shaped": {"type": "sql", "query": "SELECT k, n + 1 AS n FROM rows WHERE n >= 0"}}
        self.writing("shaped", steps=steps, mode="upsert", key="k").run()
        self.assertEqual(sorted(n for _, n in self.rows()), [*range(150001, 200001)])

    def test_a_window_revises_and_removes_rows(self):
        self.writing("daily", CALLS, USAGE | {"daily": DAILY}, mode="upsert")
        self.project.write("logs/a.jsonl", call(1, None) + call(2, None))
        self.project.run()
        self.project.write("logs/a.jsonl", call(1, "acme") + call(30, None), "a")
        self.project.run()
        self.assertEqual(
            self.rows("account", "cost"), [("acme", Decimal("0.00075")), (None, Decimal("0.0015"))]
        )
        self.assertEqual(self.dataset().version, 2)

    def test_the_commit_tells_a_repeat_among_other_writers(self):
        self.project.write("rows.csv", "k,n\na,1\n")
        self.writing().run()
        self.add(2).optimize.compact_files()
        self.project.forget_deliveries()
        self.project.run()
        self.assertEqual(self.rows(), [("a", 1), ("k2", 2)])
        self.assertIn("would get them again", self.writing(path=f"./{self.name}").run(code=1))

    def test_a_repeat_whose_commit_was_cleaned_up(self):
        self.project.write("rows.csv", "k,n\na,1\n")
        self.writing().run(code=1, FAILPOINTS="after-publish=return")
        self.add(2)
        self.clean_up()
        self.assertIn("has since been cleaned up", self.project.run(code=1))
        self.writing(when_unsure="skip").run()
        self.project.write("rows.csv", "b,3\n", "a")
        self.writing().run()
        self.assertEqual(self.rows(), [("a", 1), ("b", 3), ("k2", 2)])

    def test_a_dataset_with_columns_of_its_own(self):
        self.project.write("rows.csv", "k,n\n,300\n")
        self.writing()
        for fields, message in [
            ([("K", pa.string()), ("n", pa.int64())], "did you mean `K`"),
            ([("k", pa.string()), ("n", pa.int8())], "cannot hold the input's values"),
            ([pa.field("k", pa.string(), nullable=False), ("n", pa.int64())], "cannot hold a NULL"),
            ([("n", pa.int32()), ("extra", pa.bool_()), ("k", pa.large_string())], None),
        ]:
            lance.write_dataset(pa.schema(fields).empty_table(), self.path, mode="overwrite")
            self.assertIn(message or "", self.project.run(code=1 if message else 0))
        self.assertEqual(self.rows(), [(None, 300)])
        shutil.rmtree(self.path)
        self.project.write("rows.csv", "b,3\n", "a")
        self.assertIn("is gone", self.project.run(code=1))

    def test_mistakes(self):
        self.project.write("logs/a.jsonl", call(1, "acme"))
        for table, keys, message in [
            ("daily", {}, "add `mode: upsert`"),
            ("usage", {"mode": "upsert", "key": "call_id"}, "a ledger has reversals"),
            ("calls", {"mode": "upsert"}, "needs a `key`"),
            ("calls", {"path": "gs://bucket/calls"}, "a folder, or an s3:// address"),
        ]:
            self.assertIn(message, self.writing(table, CALLS, USAGE | {"daily": DAILY}, **keys).run(code=2))
