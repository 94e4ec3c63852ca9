//! Cases that are data files.

use std::fs;

use crate::support::{Sandbox, files_in, repository};

#[test]
fn pipeline_tests_pass_in_one_epoch_and_in_many() {
    for path in [files_in("cli/tests/cases", "yaml"), files_in("pipelines", "yaml")].concat() {
        let text = fs::read_to_string(&path).unwrap();
        // One that only queries connections is run against servers instead.
        if path.ends_with("consumer_lag.yaml") {
            continue;
        }
        let settings = fs::read(path.with_file_name("settings").join(path.file_name().unwrap()));
        for epoch_size in ["", "epoch_size: 1\n"] {
            let sandbox = Sandbox::with(&format!("{epoch_size}{text}"));
            settings.iter().for_each(|settings| sandbox.write("weir.yaml", settings));
            sandbox.weir(&["test", "p.yaml"]).exits(0).says(" 0 failed");
        }
    }
}

/// A comment `# ^ message | help` points at a mistake in the line above. `#^` points at its start.
#[test]
fn check_reports_every_mistake_with_its_place() {
    for path in files_in("cli/tests/mistakes", "yaml") {
        let (mut yaml, mut expected) = (Vec::new(), Vec::new());
        let text = fs::read_to_string(&path).unwrap();
        for line in text.lines() {
            match line.split_once('^').filter(|(before, _)| before.trim() == "#") {
                Some((before, said)) => {
                    expected.push((yaml.len(), before.len() + usize::from(!before.ends_with('#')), said))
                }
                None => yaml.push(line),
            }
        }
        let outcome = Sandbox::with(&yaml.join("\n")).weir(&["check", "p.yaml"]).exits(2);
        let reports: Vec<&str> = outcome.err.split(" p.yaml:").skip(1).collect();
        assert_eq!(reports.len(), expected.len(), "{}", outcome.err);
        for (report, (line, column, said)) in reports.iter().zip(expected) {
            assert!(report.starts_with(&format!("{line}:{column}:")), "not at {line}:{column}: {report}");
            assert!(said.split('|').all(|part| report.contains(part.trim())), "no `{said}` in {report}");
        }
    }
}

#[test]
fn generated_pages_are_current() {
    let pages = [
        ("keys", "keys.md"),
        ("tables", "tables.md"),
        ("pipeline", "pipeline.schema.json"),
        ("settings", "weir.schema.json"),
    ];
    for (name, file) in pages {
        let committed = fs::read_to_string(repository().join("docs").join(file)).unwrap();
        let current = Sandbox::new().weir(&["schema", name]).exits(0).out;
        assert!(committed == current, "stale; run: cargo run -- schema {name} > docs/{file}");
    }
}
