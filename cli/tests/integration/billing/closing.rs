//! Closing, correcting and explaining.

use std::process::Stdio;

use super::{SETTINGS, shop};
use crate::support::{Sandbox, finish};

fn ledger_files(sandbox: &Sandbox) -> Vec<std::path::PathBuf> {
    let files = std::fs::read_dir(sandbox.path(".weir/pipelines/billing/files")).unwrap().map(Result::unwrap);
    let is_ledger = |name: &str| name.starts_with("usage-") && name.ends_with(".parquet");
    files.filter(|file| is_ledger(&file.file_name().to_string_lossy())).map(|file| file.path()).collect()
}

#[test]
fn late_events_and_new_prices_become_adjustments_that_explain_themselves() {
    let sandbox = shop(SETTINGS);
    sandbox.log(1, "acme", "01-05", "m", 1);
    sandbox.log(2, "acme", "01-06", "m", 2);
    sandbox.run().exits(0);
    sandbox.log(2, "acme", "01-06", "m", 3);
    sandbox.run().exits(0);
    sandbox.bill("close 2026-01").exits(0).says("2 invoices issued");

    sandbox.log(1, "acme", "01-05", "m", 10);
    sandbox.log(3, "acme", "02-01", "m", 100);
    sandbox.run().exits(0);
    sandbox.bill("close 2026-01").exits(0).says("0 invoices issued, 2 accounts closed before");
    sandbox.bill("close 2026-02 --account acme").exits(0);
    let explained = |line: &str| {
        let rows = sandbox.bill(&format!("explain {line} --format csv")).exits(0).rows();
        Vec::from_iter(rows.iter().map(|row| row.split(',').skip(3).take(2).collect::<Vec<_>>().join(" × ")))
    };
    assert_eq!(explained("INV-000001 2"), ["1 × 1", "1 × 3"]);
    assert_eq!(explained("INV-000003 3"), ["-1 × 1", "1 × 10"]);

    sandbox.edit("weir.yaml", "output: 1000000", "output: 500000");
    sandbox.run().exits(0);
    sandbox.bill("close 2026-03 --account acme").exits(0);
    assert_eq!(
        sandbox.sql("SELECT period, corrects, adjusts, quantity, amount FROM invoice_lines WHERE kind = 'adjustment' ORDER BY 1, 2"),
        ["2026-02,2026-01,usage,18,18", "2026-03,2026-01,usage,-13,-13", "2026-03,2026-02,usage,-100,-100"]
    );
    assert_eq!(
        sandbox.sql("SELECT period, status, revenue, cost, margin FROM margin WHERE account = 'acme' ORDER BY 1 LIMIT 4"),
        ["2026-01,closed,33,6.5,26.5", "2026-02,closed,120,50,70", "2026-03,closed,20,0,20", "2026-04,open,20,0,20"]
    );
    sandbox.weir(&["run", "p.yaml", "--fresh"]).exits(1).says("invoices were issued");
}

#[test]
fn a_closed_month_is_read_again_only_if_it_may_have_changed() {
    let sandbox = shop(SETTINGS);
    sandbox.log(0, "acme", "01-04", "m", 1);
    sandbox.log(1, "acme", "01-05", "m", 1);
    sandbox.run().exits(0);
    let january = ledger_files(&sandbox).remove(0);
    sandbox.bill("close 2026-01").exits(0);
    sandbox.log(2, "acme", "02-05", "m", 1);
    sandbox.run().exits(0);
    std::fs::remove_file(&january).unwrap();
    sandbox.bill("close 2026-02").exits(0);
    sandbox.edit("weir.yaml", "fee: 20", "fee: 20, changes: [{from: 2026-03-01, fee: 30}]");
    sandbox.bill("preview 2026-03").exits(0);
    sandbox.edit("weir.yaml", "fee: 20", "fee: 21");
    sandbox.bill("preview 2026-03").exits(1).says("usage-");
}

#[test]
fn credit_notes_never_give_back_more_than_was_billed() {
    let sandbox = shop(&format!("{SETTINGS}billing: {{tax_rate: 10%}}"));
    sandbox.log(1, "acme", "01-05", "m", 1);
    sandbox.run().exits(0);
    sandbox.bill("close 2026-01").exits(0);
    sandbox.bill("credit INV-000001 --amount 0.05 --reason outage").exits(0).says("issued CN-000001");
    sandbox.bill("credit INV-000001 --amount 0.05 --reason outage").exits(0).says("nothing new");
    sandbox.bill("credit INV-000001 --amount 22 --reason more").exits(2).says("at most 21.95 USD");
    sandbox.bill("credit INV-000001 --reason rest").exits(0);
    sandbox.bill("credit INV-000001 --reason again").exits(1).says("nothing left");
    sandbox.bill("close 2026-02 --account acme").exits(0);
    assert_eq!(
        sandbox.sql(
            "SELECT number, credits, subtotal, tax FROM invoices WHERE account = 'acme' ORDER BY issued_at"
        ),
        [
            "INV-000001,,22,2.2",
            "CN-000001,INV-000001,-0.05,-0.01",
            "CN-000002,INV-000001,-21.95,-2.19",
            "INV-000003,,20,2"
        ]
    );
}

#[test]
fn a_month_closed_out_of_order_never_overdraws_a_credit() {
    let credit = "credits: [{account: acme, amount: 25, start: 2026-01-01}]";
    let sandbox = shop(&format!("{SETTINGS}{credit}"));
    sandbox.log(1, "acme", "03-05", "m", 1);
    sandbox.run().exits(0);
    sandbox.bill("close 2026-02 --account acme").exits(0).says("still open for 1 account, from 2026-01");
    for month in ["2026-01", "2026-03"] {
        sandbox.bill(&format!("close {month} --account acme")).exits(0);
    }
    assert_eq!(
        sandbox.sql("SELECT period, corrects, amount FROM invoice_lines WHERE charge = '2026-01-01' ORDER BY number, line"),
        ["2026-02,,-20", "2026-01,,-5", "2026-03,2026-01,-15", "2026-03,2026-02,15"]
    );
}

#[test]
fn closing_works_beside_a_running_pipeline() {
    let sandbox = shop(SETTINGS);
    sandbox.log(1, "acme", "01-05", "m", 1);
    let running = sandbox.following();
    sandbox.await_rows("SELECT count(*) FROM usage", &["1"]);
    sandbox.log(2, "acme", "02-05", "m", 1);
    sandbox.bill("close 2026-01").exits(0);
    assert_eq!(sandbox.totals(), ["INV-000001,acme,2026-01,22", "INV-000002,globex,2026-01,20"]);
    assert_eq!(running.signal("TERM"), Some(0));
}

#[test]
fn a_close_that_is_killed_loses_and_doubles_nothing() {
    const ACCOUNTS: usize = 300;
    let more: String =
        (2..ACCOUNTS).map(|n| format!("  - {{account: a{n}, plan: pro, start: 2026-01-01}}\n")).collect();
    let sandbox = shop(&format!("{SETTINGS}{more}"));
    sandbox.log(1, "acme", "01-05", "m", 1);
    sandbox.run().exits(0);
    let mut months = (1..).map(|month| format!("2026-{month:02}"));
    let close = |month: &str| sandbox.command(&["bill", "close", month]);
    for (point, month) in ["after-staging", "before-commit", "after-commit"].iter().zip(&mut months) {
        finish(close(&month).env("FAILPOINTS", format!("{point}=return")), "").exits(1).says(point);
        finish(&mut close(&month), "").exits(0);
    }
    // SIGKILL, once the close has begun to write each of its files.
    let files = || std::fs::read_dir(sandbox.path(".weir/pipelines/weir.books/files")).unwrap().count();
    for (written, month) in (1..=3).zip(&mut months) {
        let before = files();
        let mut child = close(&month).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        while files() < before + written && child.try_wait().unwrap().is_none() {
            std::thread::sleep(std::time::Duration::from_micros(200));
        }
        child.kill().unwrap();
        child.wait().unwrap();
        let issued = sandbox.sql(&format!("SELECT count(*) FROM invoices WHERE period = '{month}'"));
        assert!(issued == ["0"] || issued == [ACCOUNTS.to_string()], "{issued:?}");
        // Two at once: one may be turned away, but never both.
        let rivals =
            [(); 2].map(|()| close(&month).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        assert!(rivals.map(|mut rival| rival.wait().unwrap().success()).contains(&true));
    }
    let all = 6 * ACCOUNTS;
    assert_eq!(
        sandbox.sql(
            "SELECT count(*), count(DISTINCT account || period), count(DISTINCT number), max(number), sum(total), \
             (SELECT sum(amount) FROM invoice_lines) FROM invoices"
        ),
        [format!("{all},{all},{all},INV-{all:06},{0},{0}", 20 * all + 2)]
    );
}

#[test]
fn a_line_keeps_its_rows_when_the_ledger_is_compacted() {
    let sandbox = shop(SETTINGS);
    sandbox.write("p.yaml", format!("epoch_size: 1{}", sandbox.read("p.yaml")));
    (0..3).for_each(|id| sandbox.log(id, "acme", "01-05", "m", 1));
    sandbox.run().exits(0);
    sandbox.bill("close 2026-01").exits(0);
    let explained = || sandbox.bill("explain INV-000001 2 --format csv").exits(0).rows();
    let before = explained();
    assert_eq!(before.len(), 3);
    (2..12).for_each(|id| sandbox.log(id, "acme", "01-05", "m", 2));
    sandbox.run().exits(0);
    assert!(ledger_files(&sandbox).len() < 13, "nothing was compacted");
    assert_eq!(explained(), before);
    sandbox.bill("close 2026-02").exits(0);
    assert_eq!(sandbox.sql("SELECT amount FROM invoice_lines WHERE kind = 'adjustment'"), ["38"]);
}
