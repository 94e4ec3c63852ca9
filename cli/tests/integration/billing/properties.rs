//! Whatever arrives late and whatever is edited, the books add up to a rating from scratch.

use super::shop;
use crate::support::Sandbox;

const ACCOUNTS: usize = 40;
const MONTHS: usize = 4;

fn day(random: &mut fastrand::Rng, months: usize) -> String {
    format!("{:02}-{:02}", random.usize(1..=months), random.usize(1..=28))
}

fn plan(random: &mut fastrand::Rng, index: usize) -> String {
    let mut number = |most: u32| format!("{}.{:03}", random.u32(..most), random.u32(1..1000));
    let tiers =
        format!("[{{up_to: {}, unit_price: {}}}, {{unit_price: {}}}]", number(30), number(3), number(3));
    let price = match index % 4 {
        0 => format!("unit_price: {}, by: project", number(3)),
        1 => format!("graduated: {tiers}"),
        2 => format!("volume: {tiers}, cap: {}", number(90)),
        _ => format!("package: {{size: {}, price: {}}}, minimum: {}", number(9), number(9), number(9)),
    };
    let (currency, level) = (["USD", "JPY", "KWD"][index % 3], ["peak", "last", "projects"][index % 3]);
    format!(
        "  p{index}: {{currency: {currency}, usd_rate: 1.5, fee: {}, discount: {}%, minimum: {}, charges: [\
         {{meter: model_cost, cost_plus: {}}}, {{meter: units, included: {}, {price}}}, \
         {{meter: {level}, unit_price: {}}}], changes: [{{from: 2026-02-1{index}, fee: {}}}]}}\n",
        number(30),
        number(30),
        number(60),
        number(2),
        number(10),
        number(2),
        number(30),
    )
}

/// The plans come from `edition`, so that a new one corrects the past.
fn settings(seed: u64, edition: u64) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    let plan_of = |index| plan(&mut fastrand::Rng::with_seed(seed + index as u64 * (edition + 1)), index);
    let mut text = format!(
        "prices: {{models: [{{model: m, input: 0, output: 333333}}]}}\nbilling: {{tax_rate: 7.7%}}\nmeters:\n  \
         units: {{event: u, dimensions: {{project: project}}}}\n  peak: {{event: u, aggregate: max}}\n  \
         last: {{event: u, aggregate: latest}}\n  projects: {{event: u, aggregate: unique, value: project}}\n\
         plans:\n{}subscriptions:\n",
        (0..9).map(plan_of).collect::<String>()
    );
    let mut credits = "credits:\n".to_owned();
    for account in 0..ACCOUNTS {
        let (plan, anchor) = (random.usize(..6), [1, 15, 31][random.usize(..3)]);
        let zone = ["UTC", "America/New_York", "Asia/Kathmandu"][random.usize(..3)];
        text += &format!(
            "  - {{account: a{account}, plan: p{plan}, start: 2025-12-01, anchor_day: {anchor}, time_zone: {zone}}}\n  \
             - {{account: a{account}, plan: p{}, start: 2026-{}}}\n",
            plan + 3,
            day(&mut random, MONTHS)
        );
        for id in 0..random.usize(..3) {
            let (amount, expires) = (random.u32(1..200), day(&mut random, MONTHS + 1));
            credits += &format!(
                "  - {{account: a{account}, id: c{id}, amount: {amount}, start: 2025-12-01, expires: 2026-{expires}}}\n"
            );
        }
    }
    text + &credits
}

fn add_usage(sandbox: &Sandbox, random: &mut fastrand::Rng, months: usize) {
    for _ in 0..100 {
        // A call keeps its account and day, and may be reported again with more tokens.
        let id = random.usize(..60) * MONTHS + random.usize(..months);
        let when = format!("{:02}-{:02}", id % MONTHS + 1, id % 28 + 1);
        sandbox.log(id, &format!("a{}", id / MONTHS % ACCOUNTS), &when, "m", random.u64(..50));
        let (account, when, hour) = (random.usize(..ACCOUNTS), day(random, months), random.u32(..24));
        let (project, quantity) = (random.usize(..3), random.u32(..3000));
        sandbox.append(
            "events.csv",
            &format!("a{account},2026-{when}T{hour:02}:00:00Z,u,x{project},{quantity}e-2\n"),
        );
    }
}

#[test]
fn invoices_never_change_and_with_their_adjustments_equal_a_rating_from_scratch() {
    const BY_PERIOD: &str = "SELECT account, coalesce(corrects, period), coalesce(adjusts, kind), charge, tier, \
                             sum(amount) AS sum FROM invoice_lines WHERE kind <> 'tax' GROUP BY 1, 2, 3, 4, 5 \
                             HAVING sum(amount) <> 0 ORDER BY 1, 2, 3, 4, 5";
    const EVERYTHING: &str = "SELECT * FROM invoices JOIN invoice_lines USING (number) ORDER BY number, line";
    for seed in [1, 2] {
        let (mut random, sandbox) = (fastrand::Rng::with_seed(seed), shop(&settings(seed, 0)));
        let mut issued = Vec::new();
        for month in 1..=MONTHS {
            add_usage(&sandbox, &mut random, month);
            // With the first seed the last close has only new rows to go by, and with the second new plans too.
            if month == seed as usize + 2 {
                sandbox.write("weir.yaml", settings(seed, 1));
            }
            sandbox.run().exits(0);
            sandbox.bill(&format!("close 2026-{month:02}")).exits(0);
            let now = sandbox.sql(EVERYTHING);
            assert!(now.len() > issued.len() && now.starts_with(&issued), "seed {seed}: an invoice changed");
            issued = now;
        }
        let unbalanced = "SELECT number FROM invoices JOIN (SELECT number, sum(amount) AS lines, \
                          max(abs(amount - round(amount, CASE currency WHEN 'JPY' THEN 0 WHEN 'USD' THEN 2 ELSE 3 END))) AS dust \
                          FROM invoice_lines GROUP BY 1) USING (number) WHERE lines <> total OR subtotal + tax <> total OR dust <> 0";
        assert_eq!(sandbox.sql(unbalanced), [""; 0]);
        let corrected =
            sandbox.sql("SELECT DISTINCT adjusts FROM invoice_lines WHERE kind = 'adjustment' ORDER BY 1");
        assert_eq!(corrected, ["cap", "credit", "discount", "fee", "minimum", "usage"], "seed {seed}");

        let billed = sandbox.sql(BY_PERIOD);
        std::fs::remove_dir_all(sandbox.path(".weir/pipelines/weir.books")).unwrap();
        (1..=MONTHS).for_each(|month| drop(sandbox.bill(&format!("close 2026-{month:02}")).exits(0)));
        assert_eq!(sandbox.sql("SELECT count(corrects) FROM invoice_lines"), ["0"]);
        assert_eq!(sandbox.sql(BY_PERIOD), billed, "seed {seed}");
    }
}
