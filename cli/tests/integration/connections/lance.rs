//! Most cases are Python, in `cli/tests/tables`, where `pylance` is the other party.

use super::{Relay, S3Server, drill};
use crate::support::{Sandbox, finish, python, python_cases};

#[test]
fn weir_and_pylance_read_each_other() {
    python_cases(".", "tables.test_lance");
}

/// Makes a dataset, and a pipeline that copies it in each mode. `root` ends with `/`.
fn prepare(sandbox: Sandbox, root: &str) -> Sandbox {
    sandbox.write(
        "p.yaml",
        format!(
            "name: p
sources:
  rows: {{type: lance, path: \"{root}in\"}}
sinks:
  appended: {{type: lance, input: rows, path: \"{root}appended\"}}
  upserted: {{type: lance, input: rows, path: \"{root}upserted\", mode: upsert, key: k}}
  replaced: {{type: lance, input: rows, path: \"{root}replaced\", mode: replace}}
"
        ),
    );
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
    drill::crashes(|_| prepare(Sandbox::new(), "./"), |sandbox, _| verify(sandbox, "./"));
}

#[test]
fn on_s3_they_survive_outages_limits_and_cut_replies() {
    let server = S3Server::start();
    let relay = Relay::to(&server.url());
    let root = |word: &str| format!("s3://weir/{word}/");
    let prepare = |word: &str| prepare(S3Server::sandbox_at(&relay.url(), ""), &root(word));
    drill::troubles(&relay, prepare, |sandbox, word| verify(sandbox, &root(word)));
}

#[test]
fn on_s3_weir_and_pylance_read_each_other() {
    const DOUBLE: &str = "
import lance, sys
url, key_id, secret = sys.argv[1:]
options = dict(endpoint=url, access_key_id=key_id, secret_access_key=secret, region='us-east-1', allow_http='true')
path = 's3://weir/a%20b%25%23+/in'
lance.write_dataset(lance.dataset(path, storage_options=options).to_table(), path, mode='append', storage_options=options)
";
    let server = S3Server::start();
    let sandbox = prepare(server.sandbox(""), "s3://weir/a b%#+/");
    finish(python().args(["-c", DOUBLE, &server.url(), S3Server::KEY_ID, S3Server::SECRET]), "").exits(0);
    let query = "SELECT sum(n) FROM lance('s3://weir/a b%#+/in', connection => 'lake')";
    assert_eq!(sandbox.sql(query), ["14"]);

    sandbox.write("secret", "wrong-horse");
    let refused = sandbox.weir(&["sql", query]).exits(1).says("`secret`");
    assert!(refused.err.lines().count() == 1 && !refused.err.contains("horse"), "{refused:?}");
}
