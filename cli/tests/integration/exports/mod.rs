//! What leaves the books: files, pages and Stripe's events, and the comparisons with outside figures.

mod documents;
mod fake_stripe;
mod reconcile;
mod reference;
mod stripe;

fn case(name: &str) -> String {
    std::fs::read_to_string(crate::support::repository().join("cli/tests/exports").join(name)).unwrap()
}
