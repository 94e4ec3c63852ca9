use super::case;
use crate::support::{METERING, Outcome, Sandbox, call};

/// Two closed months. The second corrects the first, and has a credit note.
fn books() -> Sandbox {
    let sandbox = Sandbox::with(METERING);
    sandbox.write("weir.yaml", case("weir.yaml"));
    let calls = |ids: std::ops::Range<usize>| String::from_iter(ids.map(|id| call(id, "acme", 3_123_457)));
    sandbox.write("logs/a.jsonl", calls(1..4) + &call(4, "odd", 1_234_567));
    sandbox.run().exits(0);
    bill(&sandbox, "close 2026-09").exits(0);
    sandbox.append("logs/a.jsonl", &(calls(5..6) + &calls(6..12).replace("2026-09", "2026-10")));
    sandbox.run().exits(0);
    bill(&sandbox, "close 2026-10").exits(0);
    bill(&sandbox, "credit INV-000003 --amount 100 --reason Outage").exits(0);
    sandbox
}

fn bill(sandbox: &Sandbox, arguments: &str) -> Outcome {
    sandbox.weir(&Vec::from_iter(["bill"].into_iter().chain(arguments.split(' '))))
}

#[test]
fn tables_add_up_to_the_invoices() {
    let sandbox = books();
    let totals = sandbox.sql("SELECT number, total FROM invoices WHERE period = '2026-10' ORDER BY 1");
    assert_eq!(totals.len(), 3);
    let exports = [
        ("csv", "a.csv", "number, sum(amount)"),
        ("parquet", "a.parquet", "number, sum(amount)"),
        ("focus", "f.csv", r#""InvoiceId", sum("BilledCost")"#),
        ("focus", "f.parquet", r#""InvoiceId", sum("BilledCost")"#),
    ];
    for (kind, file, sums) in exports {
        bill(&sandbox, &format!("export {kind} 2026-10 -o {file}")).exits(0);
        assert_eq!(sandbox.sql(&format!("SELECT {sums} FROM file('{file}') GROUP BY 1 ORDER BY 1")), totals);
    }
    for kind in ["csv", "focus"] {
        bill(&sandbox, &format!("export {kind} 2026-10 --account odd"))
            .exits(0)
            .says(",'=1+1 <b>Bold</b> & Co,");
    }
    bill(&sandbox, "export csv 2026-11").exits(2).says("nothing was issued for 2026-11");
    bill(&sandbox, "export csv 2026-10 --account acme --account nobody").exits(2).says("to `nobody`");

    let kinds = sandbox
        .sql(r#"SELECT DISTINCT "ChargeCategory", "ChargeClass" FROM file('f.parquet') ORDER BY 1, 2"#);
    let expected =
        "Adjustment, Credit,Correction Credit, Purchase, Tax,Correction Tax, Usage,Correction Usage,";
    assert_eq!(kinds.join(" "), expected);
    for rule in case("focus_rules.sql").lines().filter(|line| !line.starts_with("--")) {
        let broken =
            sandbox.sql(&format!("SELECT count(*) FROM file('f.parquet') WHERE ({rule}) IS NOT TRUE"));
        assert_eq!(broken, ["0"], "{rule}");
    }
}

#[test]
fn a_page_shows_one_document_and_names_stay_text() {
    let sandbox = books();
    bill(&sandbox, "export html 2026-10").exits(2).says("3 documents");
    bill(&sandbox, "export html 2026-10 -o pages").exits(0).says("wrote 3 pages");
    let page = sandbox.read("pages/INV-000003.html");
    for text in ["Corrections for 1 Sep 2026 – 30 Sep 2026", ">1,200.00<", ">−50.00<", "Tax at 20%", "Due by"]
    {
        assert!(page.contains(text), "no `{text}` in {page}");
    }
    assert!(!page.contains("Bold"));
    let note = sandbox.read("pages/CN-000001.html");
    assert!(
        note.contains("Credit note") && note.contains("−120.00 USD") && !note.contains("Due by"),
        "{note}"
    );

    let odd = bill(&sandbox, "export html INV-000002").exits(0).says("&lt;b&gt;Bold").says("4,833 JPY").out;
    assert!(["<b>", "<i>", "<img"].iter().all(|tag| !odd.contains(tag)), "{odd}");
}
