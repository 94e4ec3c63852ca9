//! What holds for every table function.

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
