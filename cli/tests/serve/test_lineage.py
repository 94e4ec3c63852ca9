import json

from support import HERE, Case, Place, call, rows

START = """
sources:
  calls: {type: file, path: calls.jsonl, events: model_calls}
  rates: {type: file, path: rates.csv}
  people: {type: file, path: people.csv}
steps:
  usage: {type: meter, input: calls}
  u:
    type: sql
    query: SELECT call_key, account, project, model, calls, total_tokens AS tokens, event_time, cost
      FROM usage
"""
FILES = {
    "calls.jsonl": call(1, "acme") + call(2, "globex"),
    "rates.csv": "model,per_token,family\ngpt-4o-mini,0.1,small\n",
    "people.csv": "account,contact,margin\nacme,sales,0.2\n",
    "second.yaml": """
        steps:
          again: {type: sql, query: "SELECT account, tokens, x AS y FROM t0"}
        sinks:
          again: {type: table, input: again}
    """,
}


class Lineage(Case):
    def test_cases(self):
        lines = [line for line in (HERE / "lineage.txt").read_text().splitlines() if line and line[0] != "#"]
        steps, sinks, expected = START, "sinks:\n  calls: {type: table, input: calls}\n", []
        for number, line in enumerate(lines):
            step, rest = line.replace("previous", f"t{number - 1}").split(" =>")
            columns, _, keys = rest.partition("|")
            expected.append(sorted(columns.replace(",", " ").split()))
            steps += (
                f"  t{number}: {step if step[0] == '{' else json.dumps({'type': 'sql', 'query': step})}\n"
            )
            sinks += f"  t{number}: {{type: table, input: t{number}, {keys}}}\n"
        place = Place(self.addCleanup, FILES | {"p.yaml": steps + sinks})
        place.weir("run", "p.yaml")
        place.weir("run", "second.yaml")
        acme = place.serve().connect(place.token("--account", "acme"))
        listing = "SELECT table_name, array_agg(column_name) FROM information_schema.columns GROUP BY 1"
        seen = {table: sorted(set(columns) - {"calls"}) for table, columns in rows(acme, listing)}
        for number, line in enumerate(lines):
            with self.subTest(line):
                self.assertEqual(seen.get(f"t{number}", []), expected[number])
        self.assertEqual(seen["again"], ["account", "tokens"])
        self.assertIn("messages", seen["calls"])
        self.assertFalse({"response", "stated_cost", "origin", "position"} & set(seen["calls"]))
