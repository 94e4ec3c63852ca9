"""`clickhouse()` and the catalogue."""

import json

from tables.support import PASSWORD, ClickHouseCase, cases, remote, start_clickhouse

FILTERED = r"""
CREATE TABLE filtered ENGINE = MergeTree ORDER BY (at, day) SETTINGS index_granularity = 1 AS SELECT
    number AS row, nullIf(toInt32(number), 7) AS n, number AS `odd \`name\``, toBool(number % 3 = 0) AS flag,
    ['it\'s \\ a ? {x:String}', 'été', 'a_b', 'line\nend', 'Zebra', '', NULL][number % 7 + 1] AS word,
    CAST(number % 3 + 1, 'Enum8(\'warn\' = 1, \'debug\' = 2, \'error\' = 3)') AS level,
    toUUID(concat('00000000-0000-0000-0000-0000000000', lower(hex(number)))) AS id,
    toFixedString(concat('c', toString(number % 2), repeat('x', number % 3 = 0)), 3) AS code,
    toDecimal64(number, 2) / 10 AS price, toUInt256(number) * toUInt256('1000000000000000000000') AS wei,
    toDate('2026-01-01') + number AS day, toDateTime('2026-01-01 09:00:00', 'Asia/Tokyo') + number AS at,
    [nan, 0., 2.][number % 3 + 1] AS x
FROM numbers(12)
"""


class Queries(ClickHouseCase):
    def refusal(self, project, query, code=1, **environment):
        return project.weir("sql", query, code=code, **environment)

    def test_types(self):
        types, project = cases("clickhouse_types.txt"), self.project()
        columns = ", ".join(f"c{n} {case[0]}" for n, case in enumerate(types))
        self.ask(f"CREATE TABLE typed ({columns}) ENGINE = MergeTree ORDER BY ()")
        self.ask(f"INSERT INTO typed SELECT {', '.join(case[1] for case in types)}")
        for table in ("ch.typed", "one.default.typed", remote("SELECT * FROM typed; ", "two")):
            [row] = project.objects(f"SELECT * FROM {table}")
            self.assertEqual(list(row.values()), [json.loads(case[3], parse_float=str) for case in types])
        for case, column in zip(types, project.objects("DESCRIBE ch.typed"), strict=True):
            self.assertIn(case[2], ("*", column["data_type"]))

        # The sink puts every one of them back as it was.
        self.ask("CREATE TABLE copied AS typed SETTINGS non_replicated_deduplication_window = 9")
        source = {"type": "clickhouse", "connection": "ch", "table": "typed"}
        sink = {"type": "clickhouse", "connection": "packed", "input": "rows"}
        sinks = {"old": sink | {"table": "copied"}, "new": sink | {"table": "default.created"}}
        project.pipeline({"rows": source}, sinks).run()
        self.assertEqual(self.ask("SELECT * FROM copied"), self.ask("SELECT * FROM typed"))
        self.assertEqual(project.objects("SELECT * FROM ch.created"), [row])

    def test_values_without_a_type_of_their_own(self):
        sql = "SELECT NULL, [] AS e, [1]::Dynamic AS d, count(), 1::BFloat16 AS b -- a comment"
        expected = {"NULL": None, "e": [], "d": "[1]", "count()": 1, "b": "1.0"}
        self.assertEqual(self.project().objects(f"SELECT * FROM {remote(sql)}"), [expected])

    def test_values_that_weir_cannot_hold(self):
        project = self.project()
        for value, message, code in [
            ("toUInt256(-1)", "over 76 digits", 1),
            (f"[toInt256('1{'0' * 76}')]", "over 76 digits", 1),
            ("unhex('ff')", "hex()", 1),
            ("sumState(1)", "sumMerge", 2),
        ]:
            table = remote(f"SELECT {value} AS bad, 1 AS good")
            self.assertIn(message, self.refusal(project, f"SELECT bad FROM {table}", code))
        self.assertEqual(project.sql(f"SELECT good FROM {table}"), ["1"])

    def test_filters(self):
        self.ask(FILTERED)
        filters, project = cases("clickhouse_filters.txt"), self.project()
        source = {"type": "clickhouse", "connection": "ch", "table": "filtered"}
        project.pipeline({"rows": source}, {"here": {"type": "table", "input": "rows"}}).run()

        def kept(table, chosen):
            parts = (f"SELECT {n} AS f, row FROM {table} WHERE {filters[n][1]}" for n in chosen)
            return project.sql(f"{' UNION ALL '.join(parts)} ORDER BY 1, 2")

        for place in ("server", "weir"):
            chosen = [n for n, case in enumerate(filters) if case[0] == place]
            self.requests()
            self.assertEqual(kept("ch.filtered", chosen), kept("here", chosen))
            scans = [request["sql"] for request in self.requests("FROM `filtered`")]
            self.assertEqual(len(scans), len(chosen))
            for scan in scans:
                is_pushed = scan.startswith("SELECT `row` FROM `filtered` WHERE ")
                self.assertTrue(is_pushed if place == "server" else "WHERE" not in scan, scan)

    def test_limits_counts_and_order(self):
        self.ask("CREATE TABLE many ENGINE = Memory AS SELECT number AS n, 'x' AS s FROM numbers(100000)")
        project = self.project()
        self.assertEqual(project.sql("SELECT s FROM ch.many WHERE n > 5 LIMIT 2"), ["x", "x"])
        self.assertEqual(project.sql("SELECT count(*) FROM ch.many WHERE n > 5"), ["99994"])
        self.assertEqual(
            [request["sql"] for request in self.requests("FROM `many`")],
            [
                "SELECT `s` FROM `many` WHERE `n` > 5 LIMIT 2",
                "SELECT toString(count()) FROM `many` WHERE `n` > 5",
            ],
        )
        ordered = project.sql(f"SELECT * FROM {remote('SELECT n FROM many ORDER BY n DESC')}")
        self.assertEqual(ordered, [str(n) for n in reversed(range(100000))])
        self.assertIn('table,many,"Memory, 100000 rows"', project.sql("SELECT * FROM contents('ch')"))
        self.assertIn("unknown table", self.refusal(project, 'SELECT * FROM ch."numbers(1)"', 2))
        setting = remote("SELECT getSetting('max_block_size')", "packed")
        self.assertEqual(project.sql(f"SELECT * FROM {setting}"), ["7"])

    def test_queries_only_read(self):
        project = self.project()
        project.write("private.csv", "1\n")
        private = project.path / "private.csv"
        self.ask("CREATE TABLE kept ENGINE = Memory AS SELECT 1 AS n")
        for user in ("ch", "two"):
            for sql, message, code in [
                (f"SELECT * FROM file('{private}')", "file() is not allowed", 2),
                (f"SELECT `fil\\x65`('{private}')", "file() is not allowed", 2),
                (f"SELECT 1 IN (SELECT * FROM url('{self.url}/ping', LineAsString))", "url() is not", 2),
                (f"SELECT * FROM s3('{self.url}/bucket/key')", "s3() is not allowed", 2),
                (f"SELECT * FROM remote('{self.url[7:]}', system.one)", "remote() is not allowed", 2),
                ("SELECT * FROM eval('SELECT 1')", "eval() is not allowed", 2),
                ("SELECT 1 SETTINGS readonly = 0", "cannot have SETTINGS", 2),
                ("DROP TABLE kept", "Syntax error", 1),
            ]:
                self.assertIn(message, self.refusal(project, f"SELECT * FROM {remote(sql, user)}", code))
        modes = [
            remote("SELECT getSetting('readonly') AS m FROM kept", user) for user in ("ch", "one", "two")
        ]
        query = f"SELECT a.m, b.m, c.m FROM {modes[0]} a, {modes[1]} b, {modes[2]} c"
        self.assertEqual(project.sql(query), ["1,1,2"])

    def test_a_profile_cannot_shorten_a_result(self):
        self.ask("CREATE TABLE long ENGINE = MergeTree ORDER BY () AS SELECT * FROM numbers(400000)")
        project = self.project()
        self.assertIn("TOO_MANY_ROWS", self.refusal(project, "SELECT sum(number) FROM breaking.long"))
        self.assertIn("read_overflow_mode=throw", self.refusal(project, "SELECT 1 FROM locked.long"))

    def test_failures_after_the_status(self):
        project = self.project()
        # The later one comes after rows have been passed on.
        for row, trouble in [(150_000, "pass"), (150_000, "untagged"), (1_500_000, "pass")]:
            self.spoil("SELECT `n`", trouble)
            table = remote(f"SELECT number + throwIf(number = {row}, 'gave up') AS n FROM numbers(2000000)")
            self.assertIn("Code: 395. gave up", self.refusal(project, f"SELECT sum(n) FROM {table}"))

    def test_a_reply_without_its_end(self):
        project = self.project()
        # Its last batch ends with the very bytes of the marker.
        short = f"SELECT sum(n) FROM {remote('SELECT toInt64(4294967295) AS n FROM numbers(8)')}"
        self.spoil("SELECT `n`", "drop_end", "busy")
        self.assertEqual(project.sql(short), [str(8 * 4294967295)])
        self.spoil("SELECT `n`", *["drop_end"] * 9)
        self.assertIn("cut short", self.refusal(project, short))
        self.spoil("SELECT `n`", "drop_end")
        long = f"SELECT sum(n) FROM {remote('SELECT number AS n FROM numbers(2000000)')}"
        self.assertIn("cut short", self.refusal(project, long))

    def test_tls(self):
        project = self.project()
        project.certify()
        port = start_clickhouse(self.addCleanup, "--tls", project.path / "cert.pem", project.path / "key.pem")
        connection = {"type": "clickhouse", "url": f"https://127.0.0.1:{port}"}
        connections = {"trusting": connection | {"ca": "cert.pem"}, "wary": connection}
        project.write("weir.yaml", json.dumps({"connections": connections}))
        self.assertEqual(project.sql("SELECT * FROM trusting.system.one"), ["0"])
        self.assertIn("certificate", self.refusal(project, "SELECT * FROM wary.system.one"))

    def test_a_wrong_password(self):
        said = self.refusal(self.project(), "SELECT * FROM ch.t", PASSWORD="wrong-" + PASSWORD)
        self.assertIn("check its `username` and `password`", said)
        self.assertNotIn(PASSWORD, said)
        self.assertEqual(len(said.splitlines()), 1)
