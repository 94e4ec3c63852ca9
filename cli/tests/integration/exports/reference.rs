//! Weir against the Python implementation of `docs/billing.md`.

use crate::support::{Sandbox, finish, python, repository};

fn agrees(seed: &str) {
    let (sandbox, mut python) = (Sandbox::new(), python());
    python.arg("-B").arg(repository().join("cli/tests/billing/compare.py"));
    python.arg(sandbox.command(&[]).get_program()).arg(seed).current_dir(sandbox.path(""));
    finish(&mut python, "").exits(0).says("invoices agree");
}

#[test]
fn random_plans_agree_in_a_leap_year() {
    agrees("0");
}

#[test]
fn random_plans_agree_when_a_month_is_closed_late() {
    agrees("1");
}
