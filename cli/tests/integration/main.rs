//! The one integration-test binary. Most tests drive `weir` as a user does.

#![allow(clippy::unwrap_used, reason = "helpers outside #[test] functions fail by panicking too")]

mod cases;
mod commands;
mod conformance;
mod plans;
mod properties;
mod push;
mod reference;
mod runs;
mod state;
mod streams;
mod support;
