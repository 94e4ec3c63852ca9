//! Every shipped pipeline gives the same tables as one epoch, as many, and through a crash at any step.

use std::fs;

use crate::support::{Sandbox, call, files_in, finish};

pub const FAIL_POINTS: [&str; 7] = [
    "after-staging",
    "before-commit",
    "after-commit",
    "during-clean-up",
    "before-publish",
    "after-publish",
    "after-recording",
];

struct Case {
    name: String,
    /// The table sinks, each also exported to a folder so that publishing is covered.
    tables: Vec<String>,
}

impl Case {
    fn sandbox(&self, settings: &str) -> Sandbox {
        let sandbox = Sandbox::new();
        sandbox.weir(&["init", &self.name]).exits(0);
        let export =
            |table: &String| format!("  {table}_files: {{type: file, input: {table}, path: out/{table}}}\n");
        let exports: String = self.tables.iter().map(export).collect();
        let yaml = sandbox.read(&format!("{}.yaml", self.name)).replacen(
            "\nsinks:\n",
            &format!("\nsinks:\n{exports}"),
            1,
        );
        sandbox.write("p.yaml", format!("{settings}{yaml}"));
        // Reports that revise one another, first and last in the input, and a bad record.
        sandbox
            .write("samples/usage/0.jsonl", [call(1, "", 5), call(2, "acme", 900)].concat() + "not JSON\n");
        sandbox.write("samples/usage/z.jsonl", [call(1, "globex", 7), call(2, "", 1)].concat());
        sandbox
    }

    fn results(&self, sandbox: &Sandbox) -> Vec<Vec<String>> {
        let mut results = vec![sandbox.sql("SELECT origin, line FROM rejects")];
        for table in &self.tables {
            let columns = sandbox.sql(&format!(
                "SELECT column_name FROM information_schema.columns WHERE table_name = '{table}'"
            ));
            // Which of two equal reports an entry names depends on which came first.
            let compared = columns
                .iter()
                .filter(|name| !["origin", "line", "source", "dialect"].contains(&name.as_str()));
            let mut rows = sandbox
                .sql(&format!("SELECT {} FROM {table}", compared.cloned().collect::<Vec<_>>().join(", ")));
            rows.sort();
            assert!(!rows.is_empty(), "{table}");
            let totals = |from: &str| sandbox.sql(&format!("SELECT sum(calls), sum(cost) FROM {from}"));
            assert_eq!(totals(&format!("file('out/{table}')")), totals(table), "{table}");
            results.push(rows);
        }
        results
    }
}

#[test]
fn shipped_pipelines_conform() {
    for path in files_in("pipelines", "yaml") {
        let yaml = fs::read_to_string(&path).unwrap();
        let sinks = yaml.lines().filter_map(|line| line.trim().split_once(": {type: table"));
        let name = path.file_stem().unwrap().to_string_lossy().into_owned();
        let case = Case { name, tables: sinks.map(|(name, _)| name.to_owned()).collect() };

        let whole = case.sandbox("");
        whole.weir(&["check", "p.yaml", "--follow"]).exits(0);
        whole.run().exits(3).says("1 epoch in");
        let expected = case.results(&whole);

        let tiny = case.sandbox("epoch_size: 1KiB\n");
        tiny.run().exits(3);
        assert_eq!(case.results(&tiny), expected, "in tiny epochs");

        for point in FAIL_POINTS {
            let sandbox = case.sandbox("epoch_size: 8KiB\n");
            for passes in ["", "2*off->"] {
                let mut crashing = sandbox.command(&["run", "p.yaml"]);
                finish(crashing.env("FAILPOINTS", format!("{point}={passes}return")), "")
                    .exits(1)
                    .says(point);
            }
            assert!(matches!(sandbox.run().code, Some(0 | 3)));
            assert_eq!(case.results(&sandbox), expected, "with crashes at {point}");
        }
    }
}
