//! What holds an invoice back.

use super::{SETTINGS, shop};
use crate::support::eventually;

#[test]
fn a_blocked_account_waits_and_the_rest_do_not() {
    let sandbox = shop(SETTINGS);
    sandbox.log(1, "acme", "01-05", "new", 1);
    sandbox.log(2, "globex", "01-05", "m", 1);
    sandbox.log(3, "globex", "02-05", "new", 1);
    sandbox.run().exits(3);
    sandbox.bill("close 2026-01").exits(3).says("unpriced: 1 call without a cost in 2026-01; blocks acme");
    assert_eq!(sandbox.totals(), ["INV-000001,globex,2026-01,22"]);

    sandbox.bill("waive 2026-01 unpriced --reason pending").exits(0);
    sandbox.bill("preview 2026-01").exits(0);
    sandbox.log(4, "acme", "01-06", "new", 2);
    sandbox.run().exits(3);
    sandbox.bill("close 2026-01").exits(3).says("2 calls without a cost");
    sandbox.bill("waive 2026-01 unpriced --reason pending").exits(0);
    sandbox.bill("close 2026-01").exits(0);
    assert_eq!(
        sandbox.sql("SELECT account, period, rows FROM bill_waivers ORDER BY 3"),
        ["acme,2026-01,1", "acme,2026-01,2"]
    );

    sandbox.edit("weir.yaml", "models: [", "models: [{model: new, input: 0, output: 1000000}, ");
    sandbox.run().exits(0);
    sandbox.bill("close 2026-02").exits(0);
    assert_eq!(
        sandbox.totals()[1..],
        ["INV-000002,acme,2026-01,20", "INV-000003,acme,2026-02,26", "INV-000004,globex,2026-02,22"]
    );
}

#[test]
fn each_cause_blocks_the_accounts_that_it_may_touch_until_it_is_waived() {
    let initech = "  - {account: initech, plan: pro, start: 2026-01-10}\n";
    let sandbox = shop(&(SETTINGS.replace("cost_plus: 2", "cost_plus: 2, match: {model: m}") + initech));
    sandbox.log(1, "acme", "", "m", 1);
    sandbox.log(2, "acme", "01-05", "m", 1);
    sandbox.log(2, "globex", "01-05", "m", 1);
    sandbox.log(3, "", "01-05", "m", 1);
    sandbox.log(4, "initech", "01-09", "m", 1);
    sandbox.log(5, "stranger", "01-09", "m", 1);
    sandbox.log(6, "globex", "01-09", "gpt-5", 1);
    sandbox.log(7, "", "02-01", "m", 1);
    sandbox.append("calls.csv", "x,acme,2026-01-01,m,many,few\n");
    sandbox.run().exits(3);
    sandbox.log(8, "globex", "01-31", "m", 1);
    sandbox.log(9, "acme", "02-01", "m", 1);
    let expected = [
        "untimed: 1 row without a time; blocks acme",
        "conflicting: 1 call reported under two accounts in 2026-01; blocks acme, globex",
        "unassigned: 1 row without an account in 2026-01; blocks acme, globex, initech",
        "unsubscribed: 1 row outside any subscription in 2026-01; blocks initech, stranger",
        "unmatched: 1 row that no charge matches in 2026-01; blocks globex",
        "rejects: 1 record rejected; blocks acme, globex, initech",
        "unread: the source `calls` of `billing` has new input; blocks globex",
    ];
    let report = sandbox.bill("close 2026-01").exits(3).says("0 invoices issued").err;
    assert_eq!(
        Vec::from_iter(report.lines().filter(|line| line.contains("; blocks")).map(str::trim)),
        expected
    );
    for blocker in expected {
        let cause = blocker.split(':').next().unwrap();
        sandbox.bill(&format!("waive 2026-01 {cause} --reason known")).exits(0).says("recorded");
    }
    sandbox.bill("close 2026-01").exits(0).says("3 invoices issued");
}

#[test]
fn neither_a_running_month_nor_an_absurd_amount_can_be_closed() {
    let sandbox = shop(&SETTINGS.replace("cost_plus: 2", "cost_plus: 1e15"));
    sandbox.log(1, "acme", "01-05", "m", 1000);
    sandbox.run().exits(0);
    sandbox.bill("close 2026-01").exits(3).says("1 invoice issued").says("invalid: a quantity or an amount");
    sandbox.bill("close 2999-01 --account globex").exits(3).says("2999-01 has not ended");
    sandbox.bill("waive 2999-01 open --reason hurry").exits(2);
    sandbox.bill("preview 2999-01 --account globex").exits(0).says("1 invoice drafted");
}

#[test]
fn input_that_cannot_be_looked_at_blocks_while_it_lags() {
    let sandbox = shop(SETTINGS);
    sandbox.log(1, "acme", "01-05", "m", 1);
    sandbox.edit(
        "p.yaml",
        "type: file, path: events.csv",
        "type: http, listen: '127.0.0.1:0', token: {file: token}",
    );
    sandbox.write("token", "a token that is long enough");
    sandbox.run().exits(0);
    sandbox.bill("preview 2026-01").exits(0);
    let note = ".weir/pipelines/billing/status.json";
    sandbox.edit(note, "\"bytes\":0", "\"bytes\":9");
    sandbox.bill("preview 2026-01").exits(3).says("is behind");
    let _running = sandbox.following();
    eventually("a close beside the server", || sandbox.bill("close 2026-01").code == Some(0));
}

#[test]
fn a_table_that_has_dropped_rows_is_not_billed_from() {
    let sandbox = shop(&format!(
        "{}meters: {{s: {{event: s}}}}",
        SETTINGS.replace("model_cost, cost_plus", "s, unit_price")
    ));
    sandbox.edit("p.yaml", "input: usage_events}", "input: usage_events, retain: 1d}");
    sandbox.append("events.csv", "acme,2026-01-02,s,,1\n");
    sandbox.run().exits(0);
    sandbox.bill("close 2026-01").exits(1).says("lost its old rows");
}

#[test]
fn a_misspelt_customer_or_event_does_not_lower_an_invoice() {
    let charges = "charges: [{meter: sandbox, unit_price: 1}, ";
    let sandbox = shop(&(SETTINGS.replace("charges: [", charges) + "meters: {sandbox: {event: seconds}}\n"));
    sandbox.append("events.csv", "acme,2026-01-05T00:00:00Z,seconds,,3\nacme,2026-01-06T00:00:00Z,secs,,4\n");
    sandbox.run().exits(0);
    sandbox.append("weir.yaml", "customers: [{account: globx, tax_rate: 20%}]\n");
    sandbox.bill("close 2026-01").exits(2).says("`globx` has no subscription").says("globex");
    sandbox.edit("weir.yaml", "globx", "globex");
    sandbox.bill("close 2026-01").exits(3).says("1 event that no meter names in 2026-01; blocks acme");
    sandbox.edit("weir.yaml", "meters: {", "meters: {free: {event: secs}, ");
    sandbox.bill("close 2026-01").exits(0);
    assert_eq!(sandbox.totals(), ["INV-000001,globex,2026-01,24", "INV-000002,acme,2026-01,23"]);
}

#[test]
fn a_period_is_not_given_back_twice_unless_that_is_waived() {
    let sandbox = shop(SETTINGS);
    sandbox.run().exits(0);
    sandbox.bill("close 2026-01").exits(0);
    sandbox.bill("credit INV-000001 --amount 5 --reason fee").exits(0);
    sandbox.edit("weir.yaml", "fee: 20", "fee: 15");
    sandbox.bill("close 2026-02").exits(3).says("for 2026-01, as CN-000001 did; blocks acme");
    sandbox.bill("waive 2026-02 credited --account acme --reason goodwill").exits(0);
    sandbox.bill("close 2026-02").exits(0);
    assert_eq!(sandbox.sql("SELECT total FROM invoices WHERE period = '2026-02'"), ["10", "10"]);
}
