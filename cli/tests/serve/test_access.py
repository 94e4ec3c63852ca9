import json

import pyarrow as pa
from support import Case, Place, Plain, eventually, metered, rows

WRITES = [
    "COPY usage TO 'leak.csv'",
    "EXPLAIN ANALYZE COPY usage TO 'leak.csv'",
    "CREATE EXTERNAL TABLE t STORED AS CSV LOCATION 'p.yaml'",
    "CREATE VIEW v AS SELECT * FROM usage",
    "CREATE TABLE t AS SELECT 1",
    "SELECT 1 AS n INTO t",
    "INSERT INTO daily SELECT * FROM daily",
    "EXPLAIN ANALYZE INSERT INTO daily SELECT * FROM daily",
    "DELETE FROM usage",
    "DROP TABLE usage",
    "SET datafusion.execution.batch_size = 1",
    "RESET datafusion.execution.batch_size",
    "PREPARE p AS SELECT 1",
]
FILES = ["file('logs/a.jsonl')", "model_calls('logs')", "usage('logs')", "'logs/a.jsonl'", '"logs/a.jsonl"']
# acme has three of the ten calls.
ONLY_ACMES = {
    "SELECT count(*) FROM usage": [(3,)],
    "SELECT min(account), max(account), max(project) FROM usage": [("acme", "acme", "17")],
    "SELECT count(*) FROM usage WHERE account = 'globex' OR true": [(3,)],
    "SELECT count(*) FROM usage WHERE account <> 'acme' OR account IS NULL": [(0,)],
    "SELECT count(*) FROM usage a CROSS JOIN datafusion.public.usage b": [(9,)],
    "SELECT count(*) FROM usage a FULL JOIN daily b USING (account)": [(9,)],
    "SELECT (SELECT sum(calls) FROM usage_ledger), (SELECT sum(calls) FROM daily)": [(3, 3)],
    "SELECT 1 WHERE EXISTS (SELECT * FROM usage WHERE account = 'globex')": [],
    "WITH u AS (SELECT * FROM usage) SELECT count(*) FROM (SELECT * FROM u UNION ALL SELECT * FROM u)": [
        (6,)
    ],
    "SELECT count(*) FROM (SELECT * FROM usage LIMIT 5)": [(3,)],
    """WITH RECURSIVE r AS (SELECT 1 AS n UNION ALL SELECT n + calls FROM r, usage WHERE n < 3)
       SELECT count(n) FROM r""": [(13,)],
    # On globex's rows these would fail, and quote the project.
    "SELECT count(*) FROM usage WHERE CAST(project AS int) = 17": [(3,)],
    "SELECT count(*) FROM usage_ledger WHERE project::int > 0 AND calls > 0": [(3,)],
    "SELECT project::int AS n FROM usage_ledger ORDER BY n DESC NULLS LAST LIMIT 1": [(17,)],
}
WITHHELD = ["cost", "list_cost", "stated_cost", "price_source", "conflicting_account", "origin", "entry"]


class Access(Case):
    @classmethod
    def setUpClass(cls):
        cls.place = metered(cls.addClassCleanup).serve()
        cls.token, cls.acmes = cls.place.token(), cls.place.token("--account", "acme")
        cls.operator, cls.acme = cls.place.connect(cls.token), cls.place.connect(cls.acmes)

    def tables(self, connection):
        (catalogue,) = connection.adbc_get_objects(depth="tables").read_all().to_pylist()
        browsed = [table["table_name"] for table in catalogue["catalog_db_schemas"][0]["db_schema_tables"]]
        listed = "SELECT table_name FROM information_schema.tables WHERE table_schema = 'public' ORDER BY 1"
        self.assertEqual([name for (name,) in rows(connection, listed)], browsed)
        return browsed

    def test_nothing_is_answered_without_a_token(self):
        for token in (None, "weir_" + "0" * 64):
            self.refused(self.place.connect(token), "SELECT 1", "UNAUTHENTICATED")
            self.assertEqual(self.place.http("/sql", token, "SELECT 1")[0], 401)
        with self.assertRaisesRegex(Exception, "UNAUTHENTICATED"):
            self.place.connect(None, username="me", password="wrong")

    def test_revocation_and_expiry_take_effect_at_once(self):
        token = self.place.token(name="leaving")
        self.assertIn("exists already", self.place.weir("token", "create", "leaving", code=2))
        self.assertFalse(
            [f for f in self.place.path.glob(".weir/tokens/*") if token in f.name + f.read_text()]
        )
        connections = [self.place.connect(token), self.place.connect(None, username="me", password=token)]
        self.assertEqual([rows(each, "SELECT 1") for each in connections], [[(1,)]] * 2)
        plain = Plain(self.place.flight, token)
        running = plain.open(plain.plan("SELECT sum(value % 7) FROM range(1000000000000)"))
        self.assertIn("leaving,,tables,", self.place.weir("token", "list", "--format", "csv"))
        self.place.weir("token", "revoke", "leaving")
        for each in connections:
            self.refused(each, "SELECT 1", "revoked")
        self.assertRaisesRegex(Exception, "revoked", running.read_all)
        self.assertNotIn("leaving", self.place.weir("token", "list"))

        brief = self.place.token("--expires", "1s")
        eventually("expiry", lambda: "has expired" in self.place.http("/sql", brief, "SELECT 1")[1])
        self.assertEqual(self.place.http("/sql", self.place.token("--expires", "1h"), "SELECT 1")[0], 200)

    def test_mistaken_tokens_are_not_made(self):
        for options, message in {
            "--account acme --allow connection:logs": "about all accounts",
            "--account acme --allow metrics": "about all accounts",
            "--account=": "empty",
            "--expires 2020-01-01": "expired already",
            "--allow tabel:usage": "`tabel:`",
        }.items():
            self.assertIn(message, self.place.weir("token", "create", "t", *options.split(), code=2))

    def test_allow_names_all_that_a_token_may_use(self):
        self.assertEqual(self.tables(self.operator), ["daily", "models", "rejects", "usage", "usage_ledger"])
        narrow = self.place.connect(self.place.token("--allow", "daily,audit"))
        self.assertEqual(self.tables(narrow), ["audit", "daily"])
        self.refused(narrow, "SELECT * FROM daily WHERE calls IN (SELECT calls FROM usage)", "unknown table")
        self.refused(
            self.place.connect(self.place.token("--allow", "ingest")), "SELECT * FROM usage", "no table"
        )

    def test_remote_sql_neither_writes_nor_names_files(self):
        for sql in WRITES:
            self.refused(self.operator, sql, "only reads")
            self.assertEqual(self.place.http("/sql", self.token, sql)[0], 403, sql)
        for source in FILES:
            self.refused(self.operator, f"SELECT * FROM {source}", "not found|unknown table")
        self.assertFalse(list(self.place.path.glob("leak*")))
        self.assertEqual(rows(self.operator, "SELECT count(*) FROM usage"), [(10,)])

    def test_an_account_sees_only_its_rows(self):
        self.assertEqual(self.tables(self.acme), ["daily", "usage", "usage_ledger"])
        for sql, expected in ONLY_ACMES.items():
            self.assertEqual(rows(self.acme, sql), expected, sql)
        self.refused(self.operator, "SELECT count(*) FROM usage WHERE project::int = 17", "globex-merger")
        for table in ("models", "rejects", "audit"):
            self.refused(self.acme, f"SELECT * FROM {table}", "unknown table")
        quoted = self.place.connect(self.place.token("--account", "x' OR '1'='1"))
        self.assertEqual(rows(quoted, "SELECT count(*) FROM usage"), [(0,)])

    def test_an_account_sees_no_cost(self):
        listed = {name for (name,) in rows(self.acme, "SELECT column_name FROM information_schema.columns")}
        browsed = set(self.acme.adbc_get_table_schema("usage_ledger").names)
        self.assertIn("output_tokens", listed & browsed)
        self.assertFalse((listed | browsed) & {*WITHHELD, "spent"})
        for column in WITHHELD:
            self.refused(self.acme, f"SELECT 1 FROM usage_ledger WHERE {column} IS NULL", "unknown column")

    def test_no_buffer_carries_another_accounts_values(self):
        plain = Plain(self.place.flight, self.acmes)
        for table in ("usage", "usage_ledger"):
            received = plain.open(plain.plan(f"SELECT *, struct(project) FROM {table}")).read_all()
            with pa.ipc.new_stream(stream := pa.BufferOutputStream(), received.schema) as writer:
                writer.write_table(received)
            data = stream.getvalue().to_pybytes()
            self.assertTrue(b"acme" in data and b"globex" not in data)

    def test_plans_show_no_files_and_no_other_rows(self):
        for connection in (self.operator, self.acme):
            for explain in ("EXPLAIN", "EXPLAIN VERBOSE", "EXPLAIN ANALYZE VERBOSE", "EXPLAIN FORMAT TREE"):
                plan = str(rows(connection, f"{explain} SELECT model, count(*) FROM usage GROUP BY 1"))
                self.assertIn("TableExec", plan)
                self.assertNotRegex(plan, f"parquet|{self.place.path.name}|globex")
                if connection is self.acme:
                    self.assertNotRegex(plan, r"(?i)rows=\D{0,8}1\d|cost")

    def test_a_ticket_serves_only_its_token(self):
        info = Plain(self.place.flight, self.token).plan("SELECT * FROM usage")
        self.assertRaisesRegex(Exception, "unknown", Plain(self.place.flight, self.acmes).open, info)


class Billing(Case):
    def test_a_customer_sees_their_invoices_and_no_margin(self):
        place = Place(self.addCleanup, {})
        place.weir("init", "billing")
        place.weir("run", "billing.yaml")
        place.weir("bill", "close", "2026-08", "--account", "globex")
        place.weir("bill", "close", "2026-08", "--account", "initech")
        operator = place.serve().connect(place.token())
        globex = place.connect(place.token("--account", "globex"))
        for table in ("invoices", "invoice_lines"):
            accounts = f"SELECT DISTINCT account FROM {table} ORDER BY 1"
            self.assertEqual(rows(operator, accounts), [("globex",), ("initech",)])
            self.assertEqual(rows(globex, accounts), [("globex",)])
        for table in ("margin", "bill_closings"):
            self.assertTrue(rows(operator, f"SELECT * FROM {table}"))
            self.refused(globex, f"SELECT * FROM {table}", "unknown table")


class Records(Case):
    def test_each_query_leaves_one_row_and_damage_names_no_file(self):
        place = metered(self.addCleanup).serve()
        token = place.token("--account", "acme", "--allow", "usage,audit", name="acmes")
        acme, operator = place.connect(token), place.connect(place.token(name="ops"))
        rows(acme, "SELECT call_id FROM usage")
        self.refused(acme, "DROP TABLE usage", "only reads")
        self.refused(operator, "SELECT max(project::int) FROM usage", "globex-merger")
        place.http("/sql", token, "SELECT 1")
        for file in place.path.glob(".weir/pipelines/metering/files/usage-*.parquet"):
            file.unlink()
        failure = self.refused(operator, "SELECT model FROM usage", "its log says why")
        self.assertNotIn(".parquet", failure)
        self.assertIn(".parquet", place.log())
        self.assertIn("one server at a time", place.weir("serve", "--flight", "0", "--http", "0", code=1))

        eventually("the audit", lambda: place.sql("SELECT count(*) FROM audit") == ["5"])
        self.assertEqual(
            json.loads(place.http("/sql", token, "SELECT count(*) AS n FROM audit")[1]), [{"n": 3}]
        )
        place.process.terminate()
        self.assertEqual(place.process.wait(), 0, place.log())
        self.assertEqual(
            place.sql("SELECT token, account, protocol, query, status, rows FROM audit ORDER BY event_time"),
            [
                "acmes,acme,flight,SELECT call_id FROM usage,ok,3",
                "acmes,acme,flight,DROP TABLE usage,denied,0",
                "ops,,flight,SELECT max(project::int) FROM usage,invalid,0",
                "acmes,acme,http,SELECT 1,ok,1",
                "ops,,flight,SELECT model FROM usage,failed,0",
                "acmes,acme,http,SELECT count(*) AS n FROM audit,ok,1",
            ],
        )
        self.assertNotIn("globex", "".join(place.sql("SELECT error FROM audit")))
        self.assertNotIn(token, place.log())
