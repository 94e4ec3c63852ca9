//! What holds for every table function.

use super::api::Api;
use crate::support::Sandbox;

#[test]
fn two_calls_of_one_function_are_two_tables() {
    let sandbox = Sandbox::new();
    sandbox.write("a.csv", "n\n1\n");
    sandbox.write("b.csv", "n\n5\n6\n");
    let sums = "SELECT (SELECT sum(n) FROM file('a.csv')) a, (SELECT sum(n) FROM file('b.csv')) b";
    assert_eq!(sandbox.sql(sums), ["1,11"]);
    assert_eq!(
        sandbox.sql("SELECT (SELECT count(*) FROM range(3)) a, (SELECT count(*) FROM range(5)) b"),
        ["3,5"]
    );
    sandbox.write(
        "p.yaml",
        format!(
            "name: p\nsteps:\n  s: {{type: sql, query: \"{sums}\"}}\nsinks:\n  s: {{type: table, input: s}}\n"
        ),
    );
    sandbox.run().exits(0);
    assert_eq!(sandbox.sql("SELECT * FROM s"), ["1,11"]);
}

#[test]
fn check_connect_gives_a_line_for_each_connection() {
    let (api, sandbox) = (Api::start(), Sandbox::new());
    sandbox.weir(&["check", "--connect"]).exits(2).says("no connections");
    sandbox.write("right", "sesame");
    sandbox.write("wrong", "hunter2");
    let connection = |name: &str| {
        format!("  {name}: {{type: http, url: '{}/v1', token: {{file: {name}}}}}\n", api.server.url())
    };
    sandbox.write("weir.yaml", format!("connections:\n{}", connection("right")));
    sandbox.weir(&["check", "--connect"]).exits(0);
    sandbox.append("weir.yaml", &connection("wrong"));
    let checked = sandbox.weir(&["check", "--connect"]).exits(1);
    let lines = Vec::from_iter(checked.out.lines());
    assert_eq!(
        lines,
        [
            "ok     right (http): answers 404 Not Found",
            "FAILED wrong (http): `wrong` answered 401 Unauthorized; check its `token`"
        ]
    );
}

/// `check` alone sends nothing.
#[test]
fn credentials_go_to_another_machine_only_over_tls() {
    let sandbox = super::api::sandbox("http://weir.invalid", "path: /all, schema: {slot: integer}");
    sandbox.weir(&["check", "p.yaml"]).exits(2).says("to another machine without TLS");
    sandbox.write(
        "weir.yaml",
        sandbox.read("weir.yaml").replace("token:", "allow_plaintext_password: true, token:"),
    );
    sandbox.weir(&["check", "p.yaml"]).exits(0);
}

#[test]
fn mistakes_in_a_call_are_named_and_placed() {
    let api = Api::start();
    let sandbox = super::api::sandbox(&api.server.url(), "");
    for (call, message) in [
        ("http('dor', '/all')", "did you mean `dora`?"),
        ("http('dora')", "write http('connection', '/path"),
        ("http(dora, '/all')", "text takes single quotes"),
        ("http('dora', 1)", "argument 2 must be text"),
        ("http('dora', '/all', pages => 'many')", "`pages` must be a whole number"),
        ("panda_sites('dora')", "no panda connection `dora`"),
        ("panda_tasks('dora', 'Someone', 'yesterday')", "argument 3 must be a time"),
        ("dora.slots", "unknown table `dora.slots`"),
    ] {
        sandbox.weir(&["sql", &format!("SELECT * FROM {call}")]).exits(2).says(message);
    }
}

#[test]
fn a_map_as_a_key_is_explained() {
    let sandbox = Sandbox::new();
    sandbox.write("a.jsonl", crate::support::call(1, "acme", 1).repeat(2));
    let ask =
        |key: &str| sandbox.weir(&["sql", &format!("SELECT DISTINCT {key} FROM model_calls('a.jsonl')")]);
    ask("tags").says("a map cannot be grouped");
    ask("to_text(tags)").exits(0);
}

#[test]
fn an_outer_join_keeps_its_key_or_is_refused() {
    let sandbox = Sandbox::new();
    let query = |select: &str, left: &str, join: &str, rest: &str| {
        format!(
            "SELECT {select} FROM (VALUES (1), (2)) {left}(k) {join} JOIN (VALUES (2), (3)) m(k) {rest} ORDER BY 1"
        )
    };
    for left in ["a", "z"] {
        for select in ["*", "k"] {
            assert_eq!(sandbox.sql(&query(select, left, "LEFT", "USING (k)")), ["1", "2"]);
            assert_eq!(sandbox.sql(&query(select, left, "INNER", "USING (k)")), ["2"]);
            for join in ["RIGHT", "FULL"] {
                sandbox
                    .weir(&["sql", &query(select, left, join, "USING (k)")])
                    .exits(2)
                    .says("coalesce(a.k, b.k)");
            }
        }
        let either = format!("coalesce({left}.k, m.k) AS k");
        assert_eq!(sandbox.sql(&query(&either, left, "FULL", "USING (k)")), ["1", "2", "3"]);
        sandbox.weir(&["sql", &query("*", left, "NATURAL LEFT", "")]).exits(2).says("USING or ON");
    }
}
