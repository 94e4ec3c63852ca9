use super::case;
use crate::support::{METERING, Outcome, Sandbox, call};

/// $6.00015 of gpt-4o-mini at noon on 2, 3, 4 and 21 September, and $0.501 of Haiku on the 2nd.
fn ledger() -> Sandbox {
    let sandbox = Sandbox::with(METERING);
    let haiku = call(29, "acme", 100_000).replace("gpt-4o-mini", "claude-haiku-4-5-20251001");
    sandbox.write("logs/a.jsonl", [1, 2, 3, 20].map(|id| call(id, "acme", 10_000_000)).concat() + &haiku);
    sandbox.run().exits(0);
    sandbox
}

fn reconcile(sandbox: &Sandbox, export: &str, more: &[&str]) -> Outcome {
    sandbox.write("costs.csv", export);
    sandbox.weir(&[&["bill", "reconcile", "costs.csv", "--format", "csv"], more].concat())
}

#[test]
fn each_export_is_compared_with_its_providers_calls_on_its_days() {
    let sandbox = ledger();
    let openai =
        reconcile(&sandbox, &case("openai.csv"), &[]).exits(3).says("openai, 2026-09-02 to 2026-09-04");
    assert!(!openai.err.contains("rejected"), "{}", openai.err);
    sandbox.write("zero.csv", "name,amount\na,0E-6176\nb,1.5\n");
    assert_eq!(sandbox.sql("SELECT amount FROM file('zero.csv')"), ["0", "1.5"]);
    assert_eq!(
        openai.rows(),
        [
            "2026-09-02,gpt-4o-mini,1,0,6.00015,6.00015,0,matches",
            "2026-09-03,gpt-4o-mini,1,0,6.00015,7.5,-1.49985,differs",
            "2026-09-03,o3,0,0,,2.25,-2.25,unmetered",
            "2026-09-04,gpt-4o-mini,1,0,6.00015,,6.00015,unbilled",
        ]
    );
    assert_eq!(
        reconcile(&sandbox, &case("anthropic.csv"), &[]).exits(0).rows(),
        ["2026-09-02,claude-haiku-4-5,1,0,0.501,0.5,0.001,matches"]
    );
    reconcile(&sandbox, &case("plain.csv"), &[]).exits(3).says("4 of 5 rows match");
    reconcile(&sandbox, &case("plain.csv"), &["--tolerance", "0.5%"]).exits(3).says("3 of 5 rows match");

    let ungrouped = "start_time,amount_value,amount_currency,line_item\n1788307200,6.0,usd,\n";
    let days = reconcile(&sandbox, ungrouped, &[]).exits(0).says("whole days").rows();
    assert_eq!(days, ["2026-09-02,,1,0,6.00015,6,0.00015,matches"]);

    // Noon in UTC is the next day's midnight in Auckland.
    let local = "Date;Model;Cost (USD)\n03.09.2026;GPT-4o mini;6,00\n";
    let options = ["--time-zone", "Pacific/Auckland", "--provider", "OpenAI", "--time-format", "%d.%m.%Y"];
    let rows = reconcile(&sandbox, local, &options).exits(0).rows();
    assert_eq!(rows, ["2026-09-03,gpt-4o-mini,1,0,6.00015,6,0.00015,matches"]);
}

#[test]
fn what_is_unknown_never_matches() {
    let sandbox = ledger();
    let cases = [
        ("day,model,output_tokens\n2026-09-02,o3,5\n", 1, "no `cost` column"),
        ("day,model,cost,currency\n2026-09-02,o3,5,EUR\n", 1, "is in EUR"),
        ("day,model,cost\n2026-09-02,o3,\n", 1, "`o3` without a cost"),
        ("day,model,cost\n2026-09-03,gpt-4o-mini,6\n2026-09-03,o3,soon\n", 3, "costs.csv:3"),
    ];
    for (export, code, message) in cases {
        reconcile(&sandbox, export, &[]).exits(code).says(message);
    }
    sandbox.append("logs/a.jsonl", &call(30, "acme", 5).replace("gpt-4o-mini", "mystery"));
    sandbox.run().exits(3);
    reconcile(&sandbox, "day,model,cost\n2026-09-03,gpt-4o-mini,6\n", &[])
        .exits(3)
        .says("mystery,1,1,,,0,unpriced");
}
