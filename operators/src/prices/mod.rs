//! What a model call costs: list prices from a catalogue, under the user's own rates.
//!
//! A [`PriceBook`] resolves a [`Route`] to a [`Tariff`] once; the tariff quotes each [`Call`].
//! [`Pricer`] does that for a batch.

mod book;
mod call;
mod card;
mod catalogue;
mod config;
mod contract;
mod import;
mod names;
mod pricer;
mod providers;
mod rates;
mod show;
mod tariff;
#[cfg(test)]
mod tests;
mod typos;

pub use book::{PriceBook, Route};
pub use call::Call;
pub use config::{Percent, PricesConfig};
pub use import::import;
pub use names::{provider_name, served_by, undated_name};
pub use pricer::{INPUTS, Priced, Pricer};
pub use rates::Unit;
pub use tariff::{Basis, Line, Quote, Status, Tariff};
