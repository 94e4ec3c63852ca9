import json
import ssl
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
from support import Case, Place, call, eventually, rows

PIPELINE = """
name: live
epoch_interval: 50ms
sources:
  calls: {type: flight, events: model_calls}
  events: {type: flight, events: usage_events}
  notes: {type: flight, schema: {text: text}}
  pushed:
    type: http
    events: model_calls
    listen: 0
    token: {env: TOKEN}
    tls: {certificate: cert.pem, key: key.pem}
steps:
  usage: {type: meter, input: [[calls, pushed]]}
sinks:
  usage: {type: table, input: usage}
  events: {type: table, input: events}
  notes: {type: table, input: notes}
"""
TOTALS = "SELECT account, count(*), sum(output_tokens), sum(cost) FROM usage GROUP BY 1 ORDER BY 1"


def records(*lines):
    return pa.table({"record": lines})


def ingest(connection, source, table, mode="append"):
    with connection.cursor() as cursor:
        return cursor.adbc_ingest(source, table, mode=mode)


class Ingest(Case):
    def start(self, **environment):
        self.place.serve("p.yaml", TOKEN="open-sesame", **environment)
        self.operator = self.place.connect(self.place.token("--allow", "ingest,tables"))
        self.acme = self.place.connect(self.place.token("--account", "acme", "--allow", "ingest"))

    def setUp(self):
        self.place = Place(self.addCleanup, {"p.yaml": PIPELINE})
        self.place.certify()

    def await_rows(self, sql, expected):
        eventually(expected, lambda: rows(self.operator, sql) == expected)

    def test_columns_and_records_arrive_and_mistakes_are_named(self):
        self.start()
        count = 600
        flat = {
            "call_id": [f"c{n}" for n in range(count)],
            "account": ["globex"] * count,
            "event_time": [datetime(2026, 9, 1, tzinfo=UTC)] * count,
            "model": pa.array(["gpt-4o-mini"] * count).dictionary_encode(),
            "input_tokens": [1000] * count,
            "output_tokens": [1000] * count,
        }
        batches = pa.Table.from_batches(pa.table(flat).to_batches(max_chunksize=400))
        self.assertEqual(ingest(self.operator, "calls", batches), count)
        self.assertEqual(ingest(self.operator, "live.pushed", records(call(1, "acme"), '{"torn')), 2)
        self.assertEqual(
            ingest(self.operator, "calls", pa.Table.from_pylist([json.loads(call(2, "acme"))])), 1
        )
        self.await_rows(
            TOTALS, [("acme", 2, 2000, Decimal("0.0015")), ("globex", 600, 600000, Decimal("0.45"))]
        )
        self.assertEqual(rows(self.operator, "SELECT source, line FROM rejects"), [("pushed", 2)])

        for connection, source, mode, message in [
            (self.place.connect(self.place.token()), "calls", "append", "--allow ingest"),
            (
                self.place.connect(self.place.token("--allow", "ingest:notes")),
                "calls",
                "append",
                ": live.notes",
            ),
            (self.operator, "usage", "append", "not a running push source"),
            (self.operator, "calls", "replace", "mode `append`"),
            (self.acme, "notes", "append", "no text column `account`"),
        ]:
            self.assertRaisesRegex(
                Exception, message, ingest, connection, source, records(call(9, "x")), mode
            )

        address = (self.place.path / ".weir/pipelines/live/sources/pushed/address").read_text()
        self.place.web = f"https://{address.strip()}"
        context = ssl.create_default_context(cafile=self.place.path / "cert.pem")
        self.assertEqual(self.place.http("/", "open-sesame", call(3, "acme"), context)[0], 200)
        self.await_rows("SELECT count(*) FROM usage", [(603,)])

    def test_an_account_cannot_touch_anothers_calls_even_across_a_crash(self):
        def span(own, parent, **more):
            counts = {"model": "gpt-4o-mini", "input_tokens": 1000, "output_tokens": 1000}
            place = {"kind": "span", "trace_id": "t", "span_id": own, "parent_span_id": parent}
            return pa.Table.from_pylist([{"call_id": own, "account": "globex", **counts, **place, **more}])

        event = {
            "event_id": ["e"],
            "event_source": ["s"],
            "account": ["globex"],
            "meter": ["m"],
            "quantity": [1],
        }
        self.start()
        ingest(self.operator, "calls", records(call(1, "globex")))
        ingest(self.operator, "calls", span("root", None))
        self.await_rows("SELECT count(*) FROM usage", [(2,)])
        self.place.process.terminate()
        self.place.process.wait()
        slow = PIPELINE.replace("50ms", "1h")
        (self.place.path / "p.yaml").write_text(slow)
        self.start()
        ingest(self.acme, "calls", records(call(1, "globex", 2000)))
        ingest(self.operator, "calls", records(call(2, "initech")))
        ingest(self.acme, "calls", span("child", "root", stated_cost=0))
        ingest(self.acme, "events", pa.table(event))
        self.place.process.kill()
        self.place.process.wait()

        self.place.weir("run", "p.yaml")
        self.assertEqual(
            self.place.sql(TOTALS), ["acme,2,3000,0.0021", "globex,2,2000,0.0015", "initech,1,1000,0.00075"]
        )
        self.assertEqual(
            self.place.sql("SELECT min(calls), count(conflicting_account) FROM usage_ledger"), ["1,0"]
        )
        self.assertEqual(self.place.sql("SELECT account, event_source FROM events"), ["acme,4:acme/s"])
