//! The one integration-test binary. Most tests drive `weir` as a user does.

#![allow(clippy::unwrap_used, reason = "helpers outside #[test] functions fail by panicking too")]

mod billing;
mod broker;
mod cases;
mod commands;
mod conformance;
mod connections;
mod exports;
mod followed_files;
mod kafka;
mod kafka_follow;
mod kafka_security;
mod plans;
mod properties;
mod push;
mod reference;
mod runs;
mod serve;
mod soak;
mod state;
mod steps;
mod streams;
mod support;
