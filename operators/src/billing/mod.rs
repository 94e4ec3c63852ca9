//! From metered rows to invoice lines.
//!
//! [`Terms`] is what `weir.yaml` agrees with each account. [`measure`] reduces rows to a small
//! [`Usage`] in one pass, and a [`Rater`] prices that in exact decimals.

mod account;
mod balances;
mod budget;
mod config;
mod credits;
mod documents;
mod import;
mod measure;
mod meter;
mod number;
mod period;
mod plan;
mod rating;
pub mod record;
mod tally;
mod terms;
mod totals;
mod usage;

use indexmap::IndexMap;
use weir_engine::Registry;

pub use self::account::{Account, Segment};
pub use self::budget::{Alert, Balance};
pub use self::config::{BillingConfig, Customer, Seller};
pub use self::credits::Spent;
pub use self::documents::{Invoice, Line, kind};
pub use self::measure::{between, measure};
pub use self::meter::{MODEL_COST, Meter, TIME};
pub use self::number::{Number, TooLarge};
pub use self::period::{Calendar, Instant, Month};
pub use self::plan::Currency;
pub use self::rating::{Rated, Rater};
pub use self::record::Record;
pub use self::terms::Terms;
pub use self::totals::{LineRows, MeterTotal, line_rows, meter_totals};
pub use self::usage::{AccountUsage, Usage};

pub(crate) fn register(registry: &mut Registry) {
    registry.step::<balances::Balances>();
    registry.section::<BillingConfig>("billing");
    registry.section::<config::Meters>("meters");
    registry.section::<config::Plans>("plans");
    registry.section::<config::Customers>("customers");
    registry.section::<config::Subscriptions>("subscriptions");
    registry.section::<config::Credits>("credits");
}

type Named<T> = IndexMap<String, T>;
