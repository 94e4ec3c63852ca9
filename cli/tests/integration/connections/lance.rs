//! Most cases are Python, in `cli/tests/tables`, where `pylance` is the other party.

use super::drill;
use crate::support::{Sandbox, python_cases};

#[test]
fn weir_and_pylance_read_each_other() {
    python_cases(".", "tables.test_lance");
}

/// Makes a dataset, and a pipeline that copies it in each mode. `root` ends with `/`.
fn prepare(root: &str, settings: &str) -> Sandbox {
    let sandbox = Sandbox::with(&format!(
        "name: p
sources:
  rows: {{type: lance, path: \"{root}in\"}}
sinks:
  appended: {{type: lance, input: rows, path: \"{root}appended\"}}
  upserted: {{type: lance, input: rows, path: \"{root}upserted\", mode: upsert, key: k}}
  replaced: {{type: lance, input: rows, path: \"{root}replaced\", mode: replace}}
"
    ));
    sandbox.write("weir.yaml", settings);
    sandbox.write(
        "fill.yaml",
        format!(
            "name: fill
sources:
  rows: {{type: file, path: rows.csv, schema: {{k: integer, n: integer}}}}
sinks:
  out: {{type: lance, input: rows, path: \"{root}in\"}}
"
        ),
    );
    sandbox.write("rows.csv", "k,n\n1,1\n2,2\n1,4\n");
    sandbox.weir(&["run", "fill.yaml"]).exits(0);
    sandbox
}

/// Also adds a version, which a run must take by itself.
fn verify(sandbox: &Sandbox, root: &str) {
    sandbox.append("rows.csv", "2,8\n3,16\n");
    sandbox.weir(&["run", "fill.yaml"]).exits(0);
    sandbox.run().exits(0);
    let total = |name| format!("SELECT count(*) AS c, sum(n) AS s, '{name}' AS t FROM lance('{root}{name}')");
    let totals = ["appended", "replaced", "upserted"].map(total).join(" UNION ALL ");
    assert_eq!(
        sandbox.sql(&format!("{totals} ORDER BY t")),
        ["5,31,appended", "5,31,replaced", "3,28,upserted"]
    );
}

#[test]
fn the_source_and_sink_survive_crashes() {
    drill::crashes(|_| prepare("./", ""), |sandbox, _| verify(sandbox, "./"));
}
