import subprocess
import sys

from support import HERE, Case, Place, rows

SLOTS = "SELECT count(*) FROM http('dora', '/all')"


class Connections(Case):
    def setUp(self):
        self.place = Place(self.addCleanup, {"records": '{"slot": 1}\n{"slot": 2}\n', "token": "sesame"})
        fake = [sys.executable, "-B", HERE / "../services/api.py", self.place.path / "records"]
        api = self.enterContext(subprocess.Popen(fake, stdout=subprocess.PIPE, text=True))
        self.addCleanup(api.kill)
        connection = f"{{type: http, url: 'http://127.0.0.1:{api.stdout.readline().split()[-1]}/v1', "
        connection += "token: {file: token}}"
        settings = f"connections:\n  dora: {connection}\n  payroll: {connection}\n"
        (self.place.path / "weir.yaml").write_text(settings)
        self.place.serve()

    def test_a_grant_opens_one_connection(self):
        client = self.place.connect(self.place.token("--allow", "connection:dora"))
        self.assertEqual(rows(client, SLOTS), [(2,)])
        self.assertEqual(rows(client, "SELECT * FROM connections()"), [("dora", "http")])
        for sql in ["http('payroll', '/all')", "http('pay' || 'roll', '/all')", "contents('payroll')"]:
            self.refused(client, f"SELECT * FROM {sql}", "unknown connection `payroll`")
        self.refused(client, "SELECT * FROM payroll.wages", "unknown connection `payroll`")
        self.refused(client, "SELECT * FROM http('dora', '/nothing')", "404 Not Found: no such path")
        self.refused(client, "SELECT * FROM http('dora', ?)", "must be constants", "/all")
        shown = self.refused(client, "SELECT * FROM http('dora', '/echo')", "cannot use Bearer")
        shown += str(rows(client, f"EXPLAIN ANALYZE {SLOTS}"))
        for private in ["sesame", "/v1", "/tmp"]:
            self.assertNotIn(private, shown)

    def test_other_tokens_see_none(self):
        for options in [[], ["--account", "acme"]]:
            client = self.place.connect(self.place.token(*options))
            self.assertNotIn("payroll", self.refused(client, SLOTS, "unknown connection `dora`"))
            self.assertEqual(rows(client, "SELECT * FROM connections()"), [])
