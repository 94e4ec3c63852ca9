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
    /// The table sinks and their inputs, each also exported to a folder so that publishing is covered.
    tables: Vec<(String, String)>,
    /// The folder of model calls.
    input: String,
}

impl Case {
    fn sandbox(&self, settings: &str) -> Sandbox {
        let sandbox = Sandbox::new();
        sandbox.weir(&["init", &self.name]).exits(0);
        let export = |(table, input): &(String, String)| {
            format!("  {table}_files: {{type: file, input: {input}, path: out/{table}}}\n")
        };
        let exports: String = self.tables.iter().map(export).collect();
        let yaml = sandbox.read(&format!("{}.yaml", self.name)).replacen(
            "\nsinks:\n",
            &format!("\nsinks:\n{exports}"),
            1,
        );
        sandbox.write("p.yaml", format!("{settings}{yaml}"));
        // Reports that revise one another, first and last in the input, and a bad record.
        sandbox.write(
            &format!("{}/0.jsonl", self.input),
            [call(1, "", 5), call(2, "acme", 900)].concat() + "not JSON\n",
        );
        sandbox.write(&format!("{}/z.jsonl", self.input), [call(1, "globex", 7), call(2, "", 1)].concat());
        sandbox
    }

    fn results(&self, sandbox: &Sandbox) -> Vec<Vec<String>> {
        let mut results = vec![sandbox.sql("SELECT origin, line FROM rejects")];
        for (table, _) in &self.tables {
            let columns = sandbox.sql(&format!(
                "SELECT column_name FROM information_schema.columns WHERE table_name = '{table}'"
            ));
            // Which of two equal reports an entry names depends on which came first.
            // So does how far past its threshold an account is when an alert fires.
            let varies = match table.as_str() {
                "alerts" => &["spend", "state"][..],
                _ => &["origin", "line", "source", "dialect"],
            };
            let compared = columns.iter().filter(|name| !varies.contains(&name.as_str()));
            let mut rows = sandbox
                .sql(&format!("SELECT {} FROM {table}", compared.cloned().collect::<Vec<_>>().join(", ")));
            rows.sort();
            assert!(!rows.is_empty(), "{table}");
            let sums =
                if columns.contains(&"cost".to_owned()) { "sum(calls), sum(cost)" } else { "count(*)" };
            let totals = |from: &str| sandbox.sql(&format!("SELECT {sums} FROM {from}"));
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
        // Those come through the same crashes beside their servers.
        if yaml.contains("connection: ") || !yaml.contains("\nsources:") {
            continue;
        }
        let sinks = yaml.lines().filter_map(|line| line.trim().split_once(": {type: table, input: "));
        let word = |text: &str| text.split([' ', '}']).next().unwrap().to_owned();
        let input = word(yaml.split_once("\n  input: ").unwrap().1);
        let name = path.file_stem().unwrap().to_string_lossy().into_owned();
        let case =
            Case { name, input, tables: sinks.map(|(name, rest)| (name.to_owned(), word(rest))).collect() };

        let whole = case.sandbox("");
        whole.weir(&["check", "p.yaml", "--follow"]).exits(0);
        whole.run().exits(3).says("1 epoch in");
        let expected = case.results(&whole);

        let tiny = case.sandbox("epoch_size: 1KiB\n");
        tiny.run().exits(3);
        assert_eq!(case.results(&tiny), expected, "in tiny epochs");

        let logs = files_in(&format!("pipelines/{}", case.input), "jsonl");
        let quarter = logs.iter().map(|log| fs::metadata(log).unwrap().len()).sum::<u64>() / 4;
        for point in FAIL_POINTS {
            let sandbox = case.sandbox(&format!("epoch_size: {quarter}\n"));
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
