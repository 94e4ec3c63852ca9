//! From logs to invoices.

mod balances;
mod blockers;
mod closing;
mod properties;

use std::fs;

use weir_engine::store::Store;
use weir_engine::{Engine, Principal};

use crate::support::{Outcome, Sandbox, repository};

const PIPELINE: &str = "
name: billing
sources:
  calls: {type: file, path: calls.csv, events: model_calls}
  usage_events: {type: file, path: events.csv, events: usage_events}
steps:
  usage: {type: meter, input: calls}
sinks:
  usage: {type: table, input: usage}
  usage_events: {type: table, input: usage_events}
";

/// An output token of the model `m` costs a dollar, and is sold for two.
const SETTINGS: &str = "
prices: {models: [{model: m, input: 0, output: 1000000}]}
plans:
  pro: {currency: USD, fee: 20, charges: [{meter: model_cost, cost_plus: 2}]}
subscriptions:
  - {account: acme, plan: pro, start: 2026-01-01}
  - {account: globex, plan: pro, start: 2026-01-01}
";

fn shop(settings: &str) -> Sandbox {
    let sandbox = Sandbox::with(PIPELINE);
    sandbox.write("weir.yaml", settings);
    sandbox.write("calls.csv", "call_id,account,event_time,model,input_tokens,output_tokens\n");
    sandbox.write("events.csv", "account,event_time,meter,project,quantity\n");
    sandbox
}

impl Sandbox {
    /// `day` is in 2026, or empty.
    fn log(&self, id: usize, account: &str, day: &str, model: &str, tokens: u64) {
        let time = if day.is_empty() { String::new() } else { format!("2026-{day}T12:00:00Z") };
        self.append("calls.csv", &format!("chatcmpl-Test{id:025},{account},{time},{model},0,{tokens}\n"));
    }

    fn edit(&self, name: &str, from: &str, to: &str) {
        assert!(self.read(name).contains(from), "no `{from}` in {name}");
        self.write(name, self.read(name).replace(from, to));
    }

    fn bill(&self, arguments: &str) -> Outcome {
        self.weir(&["bill"].into_iter().chain(arguments.split(' ')).collect::<Vec<_>>())
    }

    #[track_caller]
    fn totals(&self) -> Vec<String> {
        self.sql("SELECT number, account, period, total FROM invoices ORDER BY number")
    }
}

fn case(name: &str) -> String {
    fs::read_to_string(repository().join("cli/tests/billing").join(name)).unwrap()
}

#[test]
fn every_rule_gives_the_lines_that_the_manual_says() {
    let sandbox = shop(&case("weir.yaml"));
    sandbox.write("events.csv", case("events.csv"));
    sandbox.run().exits(0);
    sandbox.bill("close 2026-01").exits(0);
    let expected = case("lines.csv");
    let (columns, rows) = expected.split_once('\n').unwrap();
    let lines = sandbox.sql(&format!("SELECT {columns} FROM invoice_lines ORDER BY number, line"));
    assert_eq!(lines.join("\n"), rows.trim_end());
}

#[test]
fn mistakes_in_the_settings_are_named_with_their_place() {
    for (settings, message) in case("mistakes.txt").lines().map(|line| line.split_once(" => ").unwrap()) {
        shop(settings).bill("preview 2026-01").exits(2).says("weir.yaml:1:").says(message);
    }
}

#[test]
fn subscriptions_come_from_a_table_as_people_save_it() {
    let settings = SETTINGS.split("subscriptions:").next().unwrap().to_owned();
    let sandbox = shop(&(settings + "billing: {import: {subscriptions: \"SELECT * FROM file('s.csv')\"}}"));
    sandbox.write(
        "s.csv",
        "Account;Plan;Start;Anchor day;Discount\n007;pro;15.01.2026;15;10%\n\nacme;pro;01.01.2026;;\n",
    );
    sandbox.log(1, "007", "02-14", "m", 5);
    sandbox.run().exits(0);
    sandbox.bill("close 2026-01").exits(0);
    assert_eq!(sandbox.totals(), ["INV-000001,007,2026-01,27", "INV-000002,acme,2026-01,20"]);
    sandbox.edit("s.csv", "acme;pro", "acme;por");
    sandbox.bill("close 2026-02").exits(2).says("row 2, of `acme`: unknown plan `por`");
}

#[test]
fn the_guide_goes_from_the_samples_to_an_explained_invoice() {
    let sandbox = Sandbox::new();
    sandbox.weir(&["init", "billing"]).exits(0).says("weir.yaml");
    sandbox.weir(&["run", "billing.yaml"]).exits(0);
    let preview = sandbox.bill("preview 2026-08 --lines --format csv").exits(0).rows();
    assert!(!sandbox.path(".weir/pipelines/weir.books").exists());
    sandbox.bill("close 2026-08").exits(0).says("3 invoices issued");
    let issued = sandbox.bill("show 2026-08 --lines --format csv").exits(0).rows();
    assert_eq!(Vec::from_iter(issued.iter().map(|line| &line["INV-000001".len()..])), preview);
    sandbox.bill("show INV-000002").exits(0).says("Globex Ltd").says("Tax at 20%");

    sandbox.write("samples/billing/calls/late.jsonl", sandbox.read("samples/billing/late.jsonl"));
    sandbox.weir(&["run", "billing.yaml"]).exits(0);
    sandbox.bill("close 2026-09").exits(0);
    let line = sandbox.sql("SELECT number || ' ' || line FROM invoice_lines WHERE corrects = '2026-08'");
    let calls = sandbox.bill(&format!("explain {} --format csv", line[0])).exits(0).rows();
    assert!(matches!(&calls[..], [call] if call.ends_with("calls/late.jsonl,1")), "{calls:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_customer_sees_their_invoices_and_balance_but_no_margin() {
    let sandbox = Sandbox::new();
    sandbox.weir(&["init", "billing"]).exits(0);
    sandbox.weir(&["run", "billing.yaml"]).exits(0);
    sandbox.bill("close 2026-08").exits(0);
    let engine = Engine::new(weir_server::registry(), Some(&sandbox.path("weir.yaml")), None).unwrap();
    let rows = async |principal: &Principal, query: &str| {
        let session =
            engine.session(principal, Store::new(sandbox.path(".weir")).snapshot().unwrap()).unwrap();
        Some(session.sql(query).await.ok()?.count().await.unwrap())
    };
    let acme = Principal { account: Some("acme".into()), ..Principal::default() };
    let cases = [
        ("total FROM invoices", Some(1)),
        ("amount FROM invoice_lines", Some(5)),
        ("spend, state FROM balances", Some(2)),
        ("threshold FROM alerts", Some(3)),
        ("weir_usage FROM balances", None),
        ("account FROM margin", None),
        ("account FROM bill_closings", None),
    ];
    for (query, expected) in cases {
        assert_eq!(rows(&acme, &format!("SELECT {query}")).await, expected, "{query}");
    }
    let analyst = Principal { tables: Some(["margin".to_owned()].into()), ..Principal::default() };
    assert_eq!(rows(&analyst, "SELECT * FROM margin WHERE status = 'closed' AND cost > 0").await, Some(3));
}
