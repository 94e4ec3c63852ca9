//! Any JSON API.

use super::{Relay, Service, drill};
use crate::support::{Sandbox, call};

const SLOTS: &str =
    "path: /counted, rows: data.slots, page_parameter: page, schema: {slot: integer, who: text}";

pub struct Api {
    pub home: Sandbox,
    pub server: Service,
}

impl Api {
    /// Slots 1 to 10.
    pub fn start() -> Self {
        let home = Sandbox::new();
        home.write(
            "records",
            String::from_iter((1..=10).map(|slot| format!("{{\"slot\": {slot}, \"who\": \"v\"}}\n"))),
        );
        Self { server: Service::script("api.py", &[home.path("records").to_str().unwrap()]), home }
    }
}

pub fn sandbox(url: &str, source: &str) -> Sandbox {
    let sandbox = Sandbox::with(&format!(
        "name: p\nsources:\n  s: {{type: api, connection: dora, every: 100ms, {source}}}\nsinks:\n  s: {{type: table, input: s}}\n"
    ));
    sandbox.write("token", "sesame");
    sandbox.write(
        "weir.yaml",
        format!("connections:\n  dora: {{type: http, url: '{url}/v1', token: {{file: token}}}}\n"),
    );
    sandbox
}

#[test]
fn each_way_of_paging_gives_every_record() {
    let api = Api::start();
    let sandbox = sandbox(&api.server.url(), SLOTS);
    for (arguments, row) in [
        ("'/all'", "10,55"),
        ("'all?from=9'", "2,19"),
        ("'/all?from=99'", "0,"),
        ("'/counted?from=9', rows => 'data.slots', next => 'token?'", "2,19"),
        ("'/linked'", "10,55"),
        ("'/counted', rows => 'data.slots', page_parameter => 'page'", "10,55"),
        ("'/counted?page=2', rows => 'data.slots', page_parameter => 'page', pages => 2", "6,39"),
        ("'/counted', rows => 'data.slots', offset_parameter => 'offset'", "10,55"),
        ("'/addressed', rows => 'results', next => 'next'", "10,55"),
        ("'/tokens', rows => 'data', next => 'meta.token', next_parameter => 'offset'", "10,55"),
    ] {
        assert_eq!(
            sandbox.sql(&format!("SELECT count(*), sum(slot::bigint) FROM http('dora', {arguments})")),
            [row],
            "{arguments}"
        );
    }
    for (arguments, cause) in [
        ("'/counted', rows => 'data.slots', page_parameter => 'p'", "a page came twice"),
        ("'/counted', page_parameter => 'page'", "say with `rows`"),
        ("'/counted', rows => 'slots'", "no `slots` for `rows`, only: data"),
        ("'/tokens', rows => 'data', next => 'meta.token'", "name the `next_parameter`"),
        ("'/addressed', rows => 'results', next => 'nxt'", "no `nxt` for `next`"),
        ("'/page'", "the reply is not JSON"),
        ("'/nothing'", "`dora` answered 404 Not Found: no such path"),
        ("'/echo'", "cannot use Bearer …"),
    ] {
        sandbox.weir(&["sql", &format!("SELECT * FROM http('dora', {arguments})")]).exits(1).says(cause);
    }
}

#[test]
fn nothing_leads_outside_the_connections_address() {
    let api = Api::start();
    let (relay, other) = (Relay::to(&api.server.url()), Relay::to(&api.server.url()));
    let sandbox = sandbox(&relay.url(), SLOTS);
    let ask = |arguments: &str| sandbox.weir(&["sql", &format!("SELECT * FROM http('dora', {arguments})")]);
    for path in
        ["/../private", "%2e%2E/private", "..%2fprivate", "\\..\\private", "/..;/private", &other.url()]
    {
        ask(&format!("'{path}'")).exits(2).says("must lie under the address of `dora`");
    }
    for next in ["/private", "HOST/v10/all", "../private", &format!("{}/v1/all", other.url())] {
        ask(&format!("'/escaping?to={next}', rows => 'data', next => 'next'")).exits(1).says("lies outside");
    }
    ask("'/moved'").exits(1).says("redirects are not followed");
    assert!(relay.requests().iter().all(|line| line.starts_with("GET /v1/")), "{:?}", relay.requests());
    assert_eq!(other.requests(), [""; 0]);
}

#[test]
fn a_cursor_takes_each_record_once_and_without_one_changes_replace() {
    let api = Api::start();
    let sources = [
        format!("{SLOTS}, cursor: slot, cursor_parameter: from"),
        format!("{SLOTS}, cursor: slot"),
        SLOTS.into(),
    ];
    let sandboxes = sources.map(|source| sandbox(&api.server.url(), &source));
    let (mut random, mut total) = (fastrand::Rng::with_seed(6), (10, 55));
    for top in 10..14 {
        for sandbox in &sandboxes {
            sandbox.run().exits(0);
            sandbox.run().exits(0).says("nothing new");
            assert_eq!(
                sandbox.sql("SELECT count(*), sum(slot) FROM s"),
                [format!("{},{}", total.0, total.1)]
            );
        }
        // Identical records, ties with what was taken already, and no order.
        let mut slots = [random.u32(top..=top + 1), top + 1, top, top];
        random.shuffle(&mut slots);
        api.home.append(
            "records",
            &String::from_iter(slots.map(|slot| format!("{{\"slot\": {slot}, \"who\": \"v\"}}\n"))),
        );
        total = (total.0 + 4, total.1 + slots.iter().sum::<u32>());
    }
}

#[test]
fn records_are_decoded_as_events_and_bad_ones_rejected() {
    let api = Api::start();
    api.home.write(
        "records",
        call(1, "acme", 5) + &call(3, "acme", 5).replace(":5}", ":-5}") + &call(2, "acme", 7),
    );
    let sandbox = sandbox(&api.server.url(), "path: /linked, events: model_calls");
    sandbox.run().exits(3);
    assert_eq!(sandbox.sql("SELECT sum(output_tokens) FROM s"), ["12"]);
    assert_eq!(sandbox.sql("SELECT origin, line FROM rejects"), ["dora/linked,2"]);
}

#[test]
fn the_source_comes_through_crashes_and_troubles() {
    let api = Api::start();
    let relay = Relay::to(&api.server.url());
    let prepare = |_: &str| sandbox(&relay.url(), &format!("{SLOTS}, cursor: slot"));
    let verify =
        |sandbox: &Sandbox, _: &str| assert_eq!(sandbox.sql("SELECT count(*), sum(slot) FROM s"), ["10,55"]);
    drill::crashes(prepare, verify);
    drill::troubles(&relay, prepare, verify);

    let sandbox = prepare("");
    relay.set_down(true);
    let _following = sandbox.following();
    crate::support::eventually("the outage", || {
        sandbox.read("follow.log").contains("`dora` cannot be reached")
    });
    relay.set_down(false);
    sandbox.await_rows("SELECT count(*) FROM s", &["10"]);
}
