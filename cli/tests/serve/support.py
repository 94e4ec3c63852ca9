"""A temporary folder, a server in it, and its clients."""

import atexit
import json
import os
import subprocess
import tempfile
import time
import unittest
import urllib.error
import urllib.request
import uuid
from pathlib import Path

from adbc_driver_flightsql import DatabaseOptions, dbapi
from pyarrow import flight

WEIR = os.environ["WEIR"]
HERE = Path(__file__).parent
PATIENCE = 120

METERING = """
name: metering
sources:
  calls: {type: file, path: logs, events: model_calls}
steps:
  usage: {type: meter, input: calls}
  daily: {type: window, input: usage, size: 1d, by: [account], select: {calls: sum(calls), spent: sum(cost)}}
  models: {type: window, input: usage, size: 1d, by: [model], select: {calls: sum(calls)}}
sinks:
  usage: {type: table, input: usage}
  daily: {type: table, input: daily}
  models: {type: table, input: models}
"""


def call(number, account, output=1000, **more):
    """A gpt-4o-mini call as a line. By default it costs 0.00075."""
    usage = {"prompt_tokens": 1000, "completion_tokens": output}
    response = {"id": f"chatcmpl-Test{number:025}", "model": "gpt-4o-mini", "usage": usage}
    time = f"2026-09-{number % 28 + 1:02}T12:00:00Z"
    return json.dumps({"account": account, "event_time": time, "response": response, **more}) + "\n"


def eventually(what, check):
    deadline = time.monotonic() + PATIENCE
    while not check():
        assert time.monotonic() < deadline, f"never saw: {what}"
        time.sleep(0.1)


def rows(connection, sql, *parameters):
    with connection.cursor() as cursor:
        cursor.execute(sql, parameters or None)
        return cursor.fetchall()


def field(number, value):
    length = [len(value)] if len(value) < 128 else [len(value) & 127 | 128, len(value) >> 7]
    return bytes([number << 3 | 2, *length]) + value


def command(name, body=b""):
    """A Flight SQL command for pyarrow's client, which knows only plain Flight."""
    kind = f"type.googleapis.com/arrow.flight.protocol.sql.{name}".encode()
    return flight.FlightDescriptor.for_command(field(1, kind) + field(2, body))


class Plain:
    """pyarrow's Flight client, on a connection of its own."""

    def __init__(self, url, token):
        self.client = flight.connect(url, generic_options=[("grpc.use_local_subchannel_pool", 1)])
        self.options = flight.FlightCallOptions(headers=[(b"authorization", f"Bearer {token}".encode())])

    def plan(self, sql):
        return self.client.get_flight_info(
            command("CommandStatementQuery", field(1, sql.encode())), self.options
        )

    def open(self, info):
        return self.client.do_get(info.endpoints[0].ticket, self.options)


class Place:
    """`cleanup` takes what must be undone, as a test's `addCleanup` does."""

    def __init__(self, cleanup, files):
        folder = tempfile.TemporaryDirectory()
        cleanup(folder.cleanup)
        self.path, self.cleanup = Path(folder.name).resolve(), cleanup
        self.environment = {"HOME": folder.name, "TZ": "UTC"}
        for name, text in files.items():
            (self.path / name).parent.mkdir(exist_ok=True)
            (self.path / name).write_text(text)

    def weir(self, *arguments, code=0, **environment):
        done = subprocess.run(
            [WEIR, *arguments],
            cwd=self.path,
            env=self.environment | environment,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert done.returncode == code, f"{done.returncode}\n{done.stdout}\n{done.stderr}"
        return done.stdout.strip() if code == 0 else done.stderr

    def sql(self, query):
        return self.weir("sql", query, "--format", "csv").splitlines()[1:]

    def token(self, *options, name=None):
        return self.weir("token", "create", name or uuid.uuid4().hex, *options)

    def serve(self, *arguments, **environment):
        address = self.path / ".weir/server/address"
        address.unlink(missing_ok=True)
        with (self.path / "serve.log").open("a") as log:
            self.process = subprocess.Popen(
                [WEIR, "serve", *arguments, "--flight", "0", "--http", "0"],
                cwd=self.path,
                env=self.environment | environment,
                stderr=log,
            )
        atexit.register(self.process.kill)
        self.cleanup(self.process.wait)
        self.cleanup(self.process.kill)
        eventually("the address", lambda: address.exists() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log()
        self.flight, self.web = address.read_text().split()
        if self.web.startswith("http:"):
            eventually("readiness", lambda: self.http("/ready")[0] == 200)
        return self

    def log(self):
        return (self.path / "serve.log").read_text()

    def connect(self, token, **options):
        if token:
            options[DatabaseOptions.AUTHORIZATION_HEADER.value] = f"Bearer {token}"
        connection = dbapi.connect(self.flight, db_kwargs=options, autocommit=True)
        self.cleanup(connection.close)
        return connection

    def http(self, path, token=None, body=None, context=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        request = urllib.request.Request(self.web + path, body and body.encode(), headers)
        handlers = [urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)]
        try:
            with urllib.request.build_opener(*handlers).open(request, timeout=PATIENCE) as answer:
                return answer.status, answer.read().decode()
        except urllib.error.HTTPError as refusal:
            return refusal.code, refusal.read().decode()

    def certify(self):
        """Writes `cert.pem` and `key.pem` for 127.0.0.1."""
        arguments = (
            "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=weir -keyout key.pem -out cert.pem "
            "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
        )
        subprocess.run(["openssl", *arguments.split()], cwd=self.path, check=True, capture_output=True)


class Case(unittest.TestCase):
    def refused(self, connection, sql, message, *parameters):
        """Returns the error's text."""
        with self.assertRaisesRegex(Exception, message, msg=sql[:200]) as caught:
            rows(connection, sql, *parameters)
        return str(caught.exception)


def metered(cleanup):
    """acme has calls 0 to 2, of which 0 was revised, and globex has 3 to 9."""
    lines = [call(n, "acme", project="17") for n in range(3)]
    lines += [call(n, "globex", project="globex-merger-plans") for n in range(3, 10)]
    place = Place(cleanup, {"p.yaml": METERING, "logs/a.jsonl": call(0, "acme", 1) + "".join(lines[1:])})
    place.weir("run", "p.yaml")
    (place.path / "logs/b.jsonl").write_text(lines[0])
    place.weir("run", "p.yaml")
    return place
