"""Projects that run `p.yaml`, and a ClickHouse for each module that needs one."""

import json
import subprocess
import sys
import tempfile
import unittest
import urllib.request
from pathlib import Path

import clickhouse_connect
from serve.support import WEIR, Place

PASSWORD = "open-sesame-42"
# Each is also a connection's name.
PROFILES = {
    "ch": "",
    "one": "readonly=1",
    "two": "readonly=2",
    "breaking": "max_rows_to_read=100000,read_overflow_mode=break",
    "locked": "read_overflow_mode=break,readonly=1",
}


class Project(Place):
    def write(self, name, text, mode="w"):
        (self.path / name).parent.mkdir(exist_ok=True)
        with (self.path / name).open(mode) as file:
            file.write(text)

    def pipeline(self, sources, sinks, steps=None):
        parts = {"name": "p", "sources": sources, "steps": steps or {}, "sinks": sinks}
        self.write("p.yaml", json.dumps(parts))
        return self

    def run(self, *options, code=0, **environment):
        return self.weir("run", "p.yaml", *options, code=code, **environment)

    def objects(self, query):
        """Decimals and floats stay text."""
        lines = self.weir("sql", query, "--format", "jsonl").split("\n")
        return [json.loads(line, parse_float=str) for line in lines if line]

    def follow(self):
        command = [WEIR, "run", "p.yaml", "--follow"]
        process = subprocess.Popen(command, cwd=self.path, env=self.environment, stderr=subprocess.DEVNULL)
        self.cleanup(process.wait)
        self.cleanup(process.kill)

    def forget_deliveries(self, pattern="*"):
        """As if the run had died before it could note that its rows had arrived."""
        files = list(self.path.glob(f".weir/**/published/{pattern}"))
        assert files
        for file in files:
            file.unlink()


def start_clickhouse(cleanup, *options):
    """Returns its port."""
    folder = tempfile.TemporaryDirectory()
    cleanup(folder.cleanup)
    script = Path(__file__).parent.parent / "services/clickhouse.py"
    server = subprocess.Popen([sys.executable, script, folder.name, *options], stdout=subprocess.PIPE)
    cleanup(server.communicate)
    cleanup(server.kill)
    return int(server.stdout.readline().split()[-1])


class ClickHouseCase(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        users = [f"--user={name}:{PASSWORD}:{profile}" for name, profile in PROFILES.items()]
        port = start_clickhouse(cls.addClassCleanup, *users)
        cls.url = f"http://127.0.0.1:{port}"
        cls.client = clickhouse_connect.get_client(
            host="127.0.0.1", port=port, username="ch", password=PASSWORD, settings={"async_insert": 0}
        )
        cls.addClassCleanup(cls.client.close)

    def setUp(self):
        self.spoil()
        self.table = self._testMethodName

    def project(self):
        common = {"type": "clickhouse", "url": self.url, "password": {"env": "PASSWORD"}}
        connections = {name: common | {"username": name} for name in PROFILES}
        connections["packed"] = connections["ch"] | {"compress": True, "settings": {"max_block_size": 7}}
        project = Project(self.addCleanup, {"weir.yaml": json.dumps({"connections": connections})})
        project.environment["PASSWORD"] = PASSWORD
        return project

    def ask(self, sql):
        """Lines of tab-separated values."""
        return self.client.raw_query(sql).decode().splitlines()

    def post(self, path, value):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(self.url + path, json.dumps(value).encode()) as reply:
            return reply.read()

    def spoil(self, text="", *troubles):
        self.post("/spoil", [{"if": text, "then": trouble} for trouble in troubles])

    def requests(self, text=""):
        """Those since the last call."""
        return [request for request in json.loads(self.post("/requests", None)) if text in request["sql"]]


def remote(sql, connection="ch"):
    return "clickhouse('{}', '{}')".format(connection, sql.replace("'", "''"))


def cases(name):
    lines = Path(__file__).with_name(name).read_text().splitlines()
    return [line.split(" | ") for line in lines if not line.startswith("#")]
