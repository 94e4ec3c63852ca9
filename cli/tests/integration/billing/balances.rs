//! Live balances and their alerts.

use super::{PIPELINE, shop};
use crate::support::{Sandbox, finish};

const SETTINGS: &str = "
prices: {models: [{model: m, input: 0, output: 1000000}]}
meters:
  largest: {value: output_tokens, aggregate: max}
  seconds: {event: seconds}
  models: {value: model, aggregate: unique}
plans:
  pro: {currency: USD, budget: 100, charges: [{meter: model_cost, cost_plus: 2}, {meter: seconds, unit_price: 1}]}
  prepaid: {currency: USD, prepaid: true, charges: [{meter: largest, unit_price: 1}, {meter: models, unit_price: 9, included: 1}]}
subscriptions:
  - {account: acme, plan: pro, start: 2026-01-01}
  - {account: globex, plan: prepaid, start: 2026-01-01}
credits:
  - {account: globex, amount: 50, start: 2026-01-01}
";
const BALANCES: &str =
    "SELECT account, period, spend, credit_left, budget, state FROM balances ORDER BY 1, 2";
const ALERTS: &str = "SELECT account, period, threshold, budget FROM file('alerts') ORDER BY 1, 2, 4, 3";

fn watched() -> Sandbox {
    let sandbox = shop(SETTINGS);
    let step = "  balances: {type: balances, input: [usage, usage_events]}\nsinks:
  balances: {type: table, input: balances}
  alerts: {type: file, input: balances_alerts, path: alerts}\n";
    sandbox.write("p.yaml", PIPELINE.replace("sinks:\n", step));
    sandbox
}

#[test]
fn an_alert_fires_once_through_crashes_and_a_spend_that_falls_and_rises() {
    let sandbox = watched();
    sandbox.log(1, "acme", "01-05", "m", 30);
    sandbox.append("events.csv", "acme,2026-01-02,seconds,,19\n");
    sandbox.run().exits(0);
    assert_eq!(sandbox.sql(BALANCES), ["acme,2026-01,79,0,100,allow"]);

    sandbox.append("events.csv", "acme,2026-01-02,seconds,,1\n");
    for point in ["before-commit", "after-publish"] {
        finish(sandbox.command(&["run", "p.yaml"]).env("FAILPOINTS", format!("{point}=return")), "").exits(1);
    }
    sandbox.run().exits(0);
    assert_eq!(sandbox.sql(BALANCES), ["acme,2026-01,80,0,100,degrade"]);

    sandbox.edit("weir.yaml", "output: 1000000", "output: 500000");
    sandbox.run().exits(0);
    assert_eq!(sandbox.sql(BALANCES), ["acme,2026-01,50,0,100,allow"]);
    sandbox.log(1, "acme", "01-05", "m", 90);
    sandbox.run().exits(0);
    assert_eq!(sandbox.sql(BALANCES), ["acme,2026-01,110,0,100,deny"]);

    sandbox.edit("weir.yaml", "budget: 100", "budget: 120");
    sandbox.run().exits(0);
    assert_eq!(sandbox.sql(BALANCES), ["acme,2026-01,110,0,120,degrade"]);
    assert_eq!(sandbox.sql(ALERTS), ["acme,2026-01,0.8,100", "acme,2026-01,1,100"]);

    // An edited file is read again from its start, and must not count twice.
    sandbox.edit("events.csv", ",19\n", ",10\n");
    sandbox.run().exits(0);
    assert_eq!(sandbox.sql(BALANCES), ["acme,2026-01,101,0,120,degrade"]);
    sandbox.log(2, "acme", "01-06", "m", 19);
    sandbox.run().exits(0);
    assert_eq!(sandbox.sql(ALERTS)[2..], ["acme,2026-01,1,120"]);
}

#[test]
fn a_followed_balance_draws_on_credit_and_agrees_with_the_invoice() {
    let sandbox = watched();
    sandbox.log(1, "globex", "01-05", "m", 10);
    sandbox.log(2, "globex", "01-06", "m", 30);
    sandbox.log(3, "globex", "02-05", "m", 25);
    let _running = sandbox.following();
    sandbox.await_rows(BALANCES, &["globex,2026-01,30,20,50,allow", "globex,2026-02,25,0,20,deny"]);
    // The largest call turns out to be another month's, which a maximum cannot subtract.
    sandbox.append("calls.csv", &format!("chatcmpl-Test{:025},globex,2025-12-31T12:00:00Z,m,0,30\n", 2));
    sandbox.await_rows(BALANCES, &["globex,2026-01,10,40,50,allow", "globex,2026-02,25,15,40,allow"]);
    sandbox.bill("close 2026-01 --account globex").exits(0);
    assert_eq!(
        sandbox.sql("SELECT kind, amount FROM invoice_lines ORDER BY line"),
        ["usage,10", "usage,0", "credit,-10"]
    );
}
