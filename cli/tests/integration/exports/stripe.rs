use std::process::Stdio;

use super::fake_stripe::{FakeStripe, KEY, Mishap, SANDBOX_KEY};
use crate::support::{METERING, Outcome, Sandbox, call, eventually, finish, python};

const EXPORT: &[&str] = &["bill", "export", "stripe"];
const OUTPUT: &str = "events: {tokens: {meter: output, from: 2026-09}}";
const SINK: &str = "  stripe: {type: stripe, input: usage, connection: stripe, every: 100ms}\n";

struct Shop {
    sandbox: Sandbox,
    stripe: FakeStripe,
}

impl Shop {
    /// Accounts `a0`, `a1` and so on are the customers `cus_0`, `cus_1`.
    fn with(accounts: usize, keys: &str) -> Self {
        let shop = Self { sandbox: Sandbox::with(METERING), stripe: FakeStripe::start() };
        shop.sandbox.write("key", KEY);
        shop.configure(accounts, keys);
        shop
    }

    fn configure(&self, accounts: usize, keys: &str) {
        let each = |entry: fn(usize) -> String| (0..accounts).map(entry).collect::<Vec<_>>().join(", ");
        let settings = format!(
            "connections:\n  stripe: {{type: stripe, url: '{}', token: {{file: key}}, {keys}}}\n\
             meters: {{output: {{value: output_tokens}}}}\n\
             plans: {{pro: {{currency: USD, fee: 1}}}}\n\
             subscriptions: [{{account: cash, plan: pro, start: 2026-01-01}}, {}]\ncustomers: [{}]\n",
            self.stripe.url,
            each(|n| format!("{{account: a{n}, plan: pro, start: 2026-01-01}}")),
            each(|n| format!("{{account: a{n}, stripe_customer: cus_{n}}}")),
        );
        self.sandbox.write("weir.yaml", settings);
    }

    fn meter(&self, calls: &str) {
        self.sandbox.append("logs/a.jsonl", calls);
        self.sandbox.run().exits(0);
    }

    fn export(&self, more: &[&str]) -> Outcome {
        self.sandbox.weir(&[EXPORT, more].concat())
    }

    fn kill_during(&self, script: &[Mishap]) {
        self.stripe.books().script.extend(script);
        let mut export = self.sandbox.command(EXPORT).stdout(Stdio::null()).spawn().unwrap();
        eventually("the request that hangs", || self.stripe.books().script.is_empty());
        export.kill().unwrap();
        export.wait().unwrap();
    }
}

#[test]
fn stripe_gets_the_total_less_what_it_has() {
    let shop = Shop::with(2, OUTPUT);
    let august = call(9, "a0", 5000).replace("2026-09", "2026-08");
    shop.meter(
        &(call(1, "a0", 100) + &call(2, "a0", 20) + &call(3, "a1", 7) + &call(4, "cash", 9) + &august),
    );
    shop.export(&["--dry-run"]).exits(0).says("would send 2 events");
    assert!(shop.stripe.totals().is_empty());
    shop.export(&[]).exits(0).says("sent 2 events").says("no `stripe_customer`, such as cash");
    shop.export(&[]).exits(0).says("sent 0 events");

    // A count that grew, and a call in another period.
    shop.meter(&(call(1, "a0", 130) + &call(5, "a0", 1).replace("2026-09", "2026-10")));
    shop.export(&[]).exits(0);
    assert_eq!(shop.stripe.values()[2..], ["30", "1"]);

    shop.sandbox.weir(&["run", "p.yaml", "--fresh"]).exits(0);
    shop.stripe.books().identifiers.clear();
    shop.export(&[]).exits(0).says("sent 0 events");
    assert_eq!(shop.stripe.totals(), ["tokens cus_0 151", "tokens cus_1 7"]);
    assert_eq!(shop.sandbox.sql("SELECT sum(value) FROM stripe_events WHERE state = 'confirmed'"), ["158"]);
}

#[test]
fn a_cost_needs_a_factor_and_a_lower_one_is_corrected() {
    let events = |times: &str| format!("events: {{cents: {{meter: model_cost, from: 2026-09{times}}}}}");
    let shop = Shop::with(1, &events(""));
    shop.meter(&call(1, "a0", 1000));
    shop.export(&[]).exits(2).says("what providers charge");
    for times in [", times: 120", ", times: 100"] {
        shop.configure(1, &events(times));
        shop.export(&[]).exits(0);
    }
    assert_eq!(shop.stripe.values(), ["0.09", "-0.015"]);

    // More digits than one event may have.
    shop.configure(1, &events(", times: 12345678901.234568"));
    shop.export(&[]).exits(0).says("sent 2 events");
    assert_eq!(shop.stripe.totals(), ["cents cus_0 9259259.175925926"]);

    shop.sandbox.append("logs/a.jsonl", &call(2, "a0", 1).replace("gpt-4o-mini", "mystery"));
    shop.sandbox.run().exits(3);
    shop.export(&[]).exits(3).says("lack 1 call without a cost");
}

#[test]
fn a_correction_never_takes_a_period_below_zero() {
    let shop = Shop::with(1, OUTPUT);
    shop.meter(&call(1, "a0", 60));
    // 100 tokens were billed in a period that is over.
    let store = weir_engine::store::Store::new(shop.sandbox.path(".weir"));
    let earlier = weir_server::billing::stripe::Event {
        state: "confirmed".into(),
        mode: "live".into(),
        event_name: "tokens".into(),
        account: "a0".into(),
        period: "2026-09".into(),
        billed_in: "2026-09".into(),
        value: "100".parse().unwrap(),
        ..Default::default()
    };
    let rows = weir_operators::billing::Record::to_batch([&earlier]).unwrap();
    weir_engine::store::Journal::open(&store, "stripe").unwrap().append(&[("stripe_events", rows)]).unwrap();
    shop.export(&[])
        .exits(0)
        .says("sent 0 events")
        .says("a correction of -40 tokens for a0 in 2026-09 waits");
    for (id, output) in [(2, 25), (3, 50)] {
        shop.meter(&call(id, "a0", output).replace("2026-09", "2026-10"));
        shop.export(&[]).exits(0);
    }
    assert_eq!(shop.stripe.values(), ["25", "-25", "50", "-15"]);
}

#[test]
fn kills_and_crashes_lose_and_double_nothing() {
    const ACCOUNTS: usize = 40;
    let shop = Shop::with(ACCOUNTS, OUTPUT);
    let mut rounds = 0;
    let mut more_usage = || {
        rounds += 1;
        shop.meter(&String::from_iter(
            (0..ACCOUNTS).map(|n| call(rounds * ACCOUNTS + n, &format!("a{n}"), 10)),
        ));
    };
    for last in [Mishap::TakesAndHangs, Mishap::Hangs] {
        more_usage();
        shop.kill_during(&[Mishap::None, Mishap::TakesAndFails, Mishap::None, last]);
    }
    for point in
        ["after-staging=", "before-commit=", "after-commit=", "before-commit=1*off->", "after-commit=1*off->"]
    {
        more_usage();
        finish(shop.sandbox.command(EXPORT).env("FAILPOINTS", format!("{point}return")), "")
            .exits(1)
            .says("injected");
    }
    // Enough commits for the journal's files to be merged.
    for _ in 0..3 {
        more_usage();
        shop.export(&[]).exits(0);
    }
    shop.stripe.books().identifiers.clear();
    shop.export(&[]).exits(0).says("sent 0 events");
    let totals = shop.stripe.totals();
    assert!(totals.len() == ACCOUNTS && totals.iter().all(|total| total.ends_with(" 100")), "{totals:?}");
    assert!(std::fs::read_dir(shop.sandbox.path(".weir/pipelines/weir.stripe/files")).unwrap().count() < 8);
}

#[test]
fn an_old_unconfirmed_event_stops_and_asks() {
    for (mishap, answer) in [(Mishap::TakesAndHangs, "--arrived"), (Mishap::Hangs, "--lost")] {
        let shop = Shop::with(2, &format!("{OUTPUT}, retry_for: 1ms"));
        shop.meter(&call(1, "a0", 100));
        shop.kill_during(&[mishap]);
        let identifier = shop.stripe.books().requests[0].fields["identifier"].clone();
        shop.stripe.books().identifiers.clear();

        shop.meter(&(call(2, "a0", 20) + &call(3, "a1", 7)));
        shop.export(&[])
            .exits(3)
            .says("sent 1 event")
            .says(&format!("{identifier}: 100 tokens for a0 (cus_0)"));
        assert_eq!(shop.stripe.books().requests.len(), 2);
        shop.export(&[answer, "weir-typo"]).exits(2).says("not an unconfirmed event");
        shop.export(&[answer, &identifier]).exits(0);
        assert_eq!(shop.stripe.totals(), ["tokens cus_0 120", "tokens cus_1 7"]);
    }
}

#[test]
fn what_stripe_surely_refused_is_sent_later_without_a_question() {
    let shop = Shop::with(2, &format!("{OUTPUT}, retry_for: 1ms"));
    shop.meter(&(call(1, "a0", 100) + &call(2, "a1", 7)));
    shop.sandbox.write("key", "rk_wrong_sesame");
    let refused = shop.export(&[]).exits(1).says("401 Unauthorized; check its `token`");
    assert!(!refused.err.contains("sesame"));
    shop.sandbox.write("key", KEY);
    shop.stripe.books().script.extend([Mishap::Refuses(400), Mishap::Refuses(429)]);
    shop.export(&[]).exits(1).says("Not this one.").says("sent 1 event");
    shop.export(&[]).exits(0).says("sent 1 event");
    assert_eq!(shop.stripe.totals(), ["tokens cus_0 100", "tokens cus_1 7"]);
}

#[test]
fn a_sandbox_is_sent_slowly_and_leaves_the_live_totals_unsent() {
    let shop = Shop::with(30, OUTPUT);
    shop.meter(&String::from_iter((0..30).map(|n| call(n, &format!("a{n}"), 1))));
    for key in [SANDBOX_KEY, KEY] {
        shop.sandbox.write("key", key);
        shop.export(&[]).exits(0).says("sent 30 events");
        shop.stripe.books().identifiers.clear();
    }
    assert!(shop.stripe.totals().iter().all(|total| total.ends_with(" 2")));
}

#[test]
fn the_sink_shares_its_record_with_the_command() {
    let shop = Shop::with(1, OUTPUT);
    shop.meter(&call(1, "a0", 100));
    shop.export(&[]).exits(0);
    shop.sandbox.append("p.yaml", SINK);
    shop.meter(&call(2, "a0", 20));
    assert_eq!(shop.stripe.values(), ["100", "20"]);

    // A rebuilt table passes through smaller totals, which Stripe must not see.
    shop.sandbox.write("p.yaml", format!("{METERING}{SINK}epoch_size: 200\n"));
    shop.sandbox.weir(&["run", "p.yaml", "--fresh"]).exits(0);
    assert_eq!(shop.stripe.values(), ["100", "20"]);

    shop.stripe.books().script.extend([Mishap::TakesAndFails; 5]);
    let run = shop.sandbox.following();
    shop.sandbox.append("logs/a.jsonl", &call(3, "a0", 3));
    shop.sandbox.await_rows("SELECT sum(value) FROM stripe_events WHERE state = 'confirmed'", &["123"]);
    assert_eq!(run.signal("TERM"), Some(0));
    assert_eq!(shop.stripe.totals(), ["tokens cus_0 123"]);
}

#[test]
fn a_request_is_what_the_official_package_sends() {
    const SCRIPT: &str = "
import sys, stripe
url, key, identifier, time = sys.argv[1:]
client = stripe.StripeClient(key, base_addresses={'api': url})
payload = {'stripe_customer_id': 'cus_0', 'value': '100'}
event = {'event_name': 'a b&c=é', 'identifier': identifier, 'timestamp': int(time), 'payload': payload}
try:
    client.v1.billing.meter_events.create(event)
except stripe.InvalidRequestError as error:
    print(error.user_message)
";
    let shop = Shop::with(1, &OUTPUT.replace("tokens", "'a b&c=é'"));
    shop.meter(&call(1, "a0", 100));
    shop.export(&[]).exits(0);
    let ours = shop.stripe.books().requests[0].clone();
    let arguments =
        ["-c", SCRIPT, &shop.stripe.url, KEY, &ours.fields["identifier"], &ours.fields["timestamp"]];
    finish(python().args(arguments).env("no_proxy", "127.0.0.1"), "").exits(0).says("already exists");
    let theirs = shop.stripe.books().requests[1].clone();
    assert_eq!(ours.fields, theirs.fields);
    for header in ["authorization", "content-type", "stripe-version"] {
        assert_eq!(ours.headers[header], theirs.headers[header]);
    }
    assert!([ours, theirs].iter().all(|request| request.headers.contains_key("idempotency-key")));
}

#[test]
fn check_connect_tries_the_key_and_sends_no_event() {
    let shop = Shop::with(1, OUTPUT);
    shop.sandbox.weir(&["check", "--connect"]).exits(0).says("live mode");
    shop.sandbox.write("key", "sk_live_wrong");
    assert!(
        !shop.sandbox.weir(&["check", "--connect"]).exits(1).says("check its `token`").out.contains("wrong")
    );
    assert!(shop.stripe.books().requests.is_empty());
}
