import json
import os
import pty
import select
import ssl
import subprocess
from datetime import UTC, datetime
from decimal import Decimal

import polars
import pyarrow as pa
from adbc_driver_flightsql import DatabaseOptions
from support import HERE, PATIENCE, WEIR, Case, Plain, command, eventually, metered, rows

TOTALS = "SELECT account, count(*) AS calls, sum(cost) AS cost FROM usage GROUP BY 1 ORDER BY 1"
EXPECTED = [("acme", 3, Decimal("0.00225")), ("globex", 7, Decimal("0.00525"))]
AS_CSV = "account,calls,cost\nacme,3,0.00225\nglobex,7,0.00525"
TABLES = ["daily", "models", "rejects", "usage", "usage_ledger"]


class Clients(Case):
    @classmethod
    def setUpClass(cls):
        cls.place = metered(cls.addClassCleanup).serve("p.yaml")
        cls.token = cls.place.token()
        cls.connection = cls.place.connect(cls.token)

    def test_rows_reach_pyarrow_and_polars(self):
        self.assertEqual(polars.read_database(TOTALS, self.connection).rows(), EXPECTED)
        with self.connection.cursor() as cursor:
            cursor.execute("SELECT *, [account] AS listed FROM usage")
            table = cursor.fetch_arrow_table()
        self.assertEqual(table.num_rows, 10)
        self.assertEqual(table.schema.field("account").type, pa.string())
        self.assertEqual(table.schema.field("listed").type.value_type, pa.string())
        for sql, expected in {
            "SELECT 1 UNION ALL SELECT 2.5 ORDER BY 1": [(1,), (Decimal("2.5"),)],
            "SELECT account FROM usage WHERE false": [],
            "SELECT s || '-' || n, concat(s, n), [n, n] || [3] FROM (VALUES ('a', 1)) t(s, n)": [
                ("a-1", "a1", [1, 1, 3])
            ],
            "SELECT NULL, '?', '{\"a\": [1]}' -> 'a';": [(None, "?", "[1]")],
            "SELECT repeat('ab', 2), lpad('1', 3, '0'), range(1, 3), replace('ab', 'a', 'c')": [
                ("abab", "001", [1, 2], "cb")
            ],
        }.items():
            self.assertEqual(rows(self.connection, sql), expected)

    def test_parameters_are_values(self):
        count = "SELECT count(*) FROM usage WHERE account = {} AND event_time >= {} AND cost > {}"
        since = datetime(2026, 9, 2, 12, tzinfo=UTC)
        for marks in (["?"] * 3, ["$1", "$2", "$3"]):
            for account, calls in {"acme": 2, "globex": 7, "acme' OR '1'='1": 0}.items():
                found = rows(self.connection, count.format(*marks), account, since, Decimal("0.0007"))
                self.assertEqual(found, [(calls,)])
        self.assertEqual(rows(self.connection, "SELECT ?, ? + 1", "a", 1), [("a", 2)])
        self.refused(self.connection, "SELECT ?, ?", "2 parameters, and 1", 1)
        self.refused(self.connection, "SELECT ?", "1 parameters, and 0")

    def test_adbc_browses_the_catalogue(self):
        (catalogue,) = self.connection.adbc_get_objects().read_all().to_pylist()
        (schema,) = catalogue["catalog_db_schemas"]
        self.assertEqual([table["table_name"] for table in schema["db_schema_tables"]], TABLES)
        self.assertIn("cost", self.connection.adbc_get_table_schema("usage").names)
        self.assertEqual(self.connection.adbc_get_table_types(), ["TABLE"])
        self.assertEqual(self.connection.adbc_get_info()["vendor_name"], "Weir")
        with self.connection.cursor() as cursor:
            self.assertEqual(cursor.adbc_execute_schema(TOTALS).names, ["account", "calls", "cost"])
        plain = Plain(self.place.flight, self.token)
        types = plain.open(plain.client.get_flight_info(command("CommandGetXdbcTypeInfo"), plain.options))
        self.assertIn("DECIMAL", types.read_all()["type_name"].to_pylist())

    def test_jdbc_browses_and_binds(self):
        driver = subprocess.check_output([HERE / "../../../scripts/jdbc-driver"], text=True).strip()
        url = self.place.flight.replace("grpc", "jdbc:arrow-flight-sql") + "?useEncryption=false"
        java = ["java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Duser.timezone=UTC"]
        java += ["--add-opens=java.base/java.nio=ALL-UNNAMED", "-cp", driver, HERE / "Browse.java"]
        done = subprocess.run([*java, url, self.token], capture_output=True, text=True, timeout=PATIENCE)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        self.maxDiff = None
        self.assertEqual(
            dict(line.split("=", 1) for line in done.stdout.splitlines()),
            {
                "product": "Weir",
                "failed": "[]",
                "catalogs": "datafusion",
                "schemas": "public",
                "types": "TABLE",
                "tables": ",".join(TABLES),
                "columns": "window_start,TIMESTAMP_WITH_TIMEZONE,window_end,TIMESTAMP_WITH_TIMEZONE,"
                "account,VARCHAR,calls,BIGINT,spent,DECIMAL,unpriced_calls,BIGINT",
                **dict.fromkeys(["primary", "imported", "exported", "crossed"], ""),
                "acme": "2,0.001500000000000000",
                "globex": "7,0.005250000000000000",
                "whole": "acme,2026-09-01 12:00:00.0",
                "delete": "true",
            },
        )

    def test_http_answers_in_each_format(self):
        def ask(path, body=None):
            return self.place.http(path, self.token, body)

        self.assertEqual(ask("/sql?format=csv", TOTALS), (200, AS_CSV + "\n"))
        self.assertEqual(json.loads(ask("/sql?query=SELECT+1+AS+n")[1]), [{"n": 1}])
        self.assertEqual(json.loads(ask("/sql", "SELECT 1 WHERE false")[1]), [])
        sql = "SELECT count(*) AS n FROM usage WHERE account = $who AND cost = $cost"
        asked = json.dumps({"query": sql, "parameters": {"who": "acme", "cost": 0.00075}})
        self.assertEqual(ask("/sql?format=jsonl", asked), (200, '{"n":3}\n'))
        for path, body, message in [
            ("/sql", "SELECT * FROM usages", "did you mean `usage`"),
            ("/sql", "SELECT 1 / (calls - 1) FROM usage", "Divide by zero"),
            ("/sql", "SELECT 1; SELECT 2", "one statement"),
            ("/sql", '{"qeury": "SELECT 1"}', "qeury"),
            ("/sql?format=xml", "SELECT 1", "choose from"),
            ("/sql", None, "empty"),
        ]:
            status, text = ask(path, body)
            self.assertEqual(status, 400, text)
            self.assertIn(message, json.loads(text)["error"])

    def test_health_is_open_and_metrics_are_not(self):
        self.assertEqual(self.place.http("/health")[0], 200)
        self.assertEqual(self.place.http("/ready"), (200, '{"status":"ready"}'))
        self.assertEqual(self.place.http("/metrics")[0], 401)
        self.assertEqual(self.place.http("/metrics", self.token)[0], 403)
        rows(self.connection, "SELECT 1")
        lines = self.place.http("/metrics", self.place.token("--allow", "metrics"))[1].splitlines()
        values = dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        self.assertEqual(values['weir_table_rows{table="usage"}'], "10")
        self.assertEqual(values['weir_pipeline_up{pipeline="metering"}'], "1")
        self.assertGreater(
            int(values['weir_requests_total{action="query",protocol="flight",status="ok"}']), 0
        )

    def test_weir_sql_is_a_client(self):
        def remote(sql, url=self.place.flight, token=self.token, code=0):
            return self.place.weir(
                "sql", sql, "--server", url, "--format", "csv", code=code, WEIR_TOKEN=token
            )

        self.assertEqual(remote(TOTALS), AS_CSV)
        self.assertEqual(
            remote("SELECT 'it''s;' AS a; -- ;\nSELECT 2 AS b;", self.place.web), "a\nit's;\nb\n2"
        )
        self.assertIn("unknown column `nothing`", remote("SELECT nothing FROM usage", code=2))
        self.assertIn("unknown, or was revoked", remote("SELECT 1", token="wrong", code=1))
        self.assertIn("WEIR_TOKEN", remote("SELECT 1", token="", code=2))

    def test_the_shell_completes_names_and_remembers_statements(self):
        def type_into_shell(keys, *arguments):
            keyboard, terminal = pty.openpty()
            environment = self.place.environment | {"TERM": "xterm", "WEIR_TOKEN": self.token}
            streams = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
            shell = subprocess.Popen(
                [WEIR, "sql", *arguments], cwd=self.place.path, env=environment, **streams
            )
            screen = bytearray()

            def shows(text):
                while select.select([keyboard], [], [], 0)[0]:
                    screen.extend(os.read(keyboard, 4096))
                return text in screen

            try:
                eventually("the prompt", lambda: shows(b"weir> "))
                os.write(keyboard, keys)
                eventually(screen, lambda: shows(b"10,000") or shows(b"10000"))
            finally:
                shell.kill()
                shell.wait()
                os.close(keyboard)
                os.close(terminal)

        type_into_shell(b"sel\t sum(output_tok\t) FRO\t usage_l\t;\r", "--server", self.place.flight)
        type_into_shell(b"\x1b[A\r")


class Tls(Case):
    def test_every_client_speaks_it(self):
        place = metered(self.addCleanup)
        place.certify()
        self.assertIn(
            "no certificate", place.weir("serve", "--tls-cert", "key.pem", "--tls-key", "key.pem", code=2)
        )
        token = place.serve("--tls-cert", "cert.pem", "--tls-key", "key.pem").token()
        trust = {DatabaseOptions.TLS_ROOT_CERTS.value: (place.path / "cert.pem").read_text()}
        self.assertEqual(rows(place.connect(None, username="me", password=token, **trust), TOTALS), EXPECTED)
        context = ssl.create_default_context(cafile=place.path / "cert.pem")
        self.assertEqual(place.http("/sql?format=csv", token, TOTALS, context), (200, AS_CSV + "\n"))
        query = ["sql", TOTALS, "--format", "csv", "--token", token, "--server"]
        self.assertEqual(place.weir(*query, place.flight, "--tls-ca", "cert.pem"), AS_CSV)
        self.assertIn("cannot reach", place.weir(*query, place.flight, code=1))
        place.weir(*query, place.flight.replace("+tls", ""), code=1)
