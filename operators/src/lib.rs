//! What happens to rows: the steps, and the prices that the meter applies.

pub mod billing;
pub mod calendar;
mod date_trunc;
pub mod dedupe;
pub mod join;
pub mod meter;
pub mod prices;
pub mod sql;
mod stateful;
pub mod text;
mod watermark;
pub mod window;

use weir_engine::Registry;

pub fn register(registry: &mut Registry) {
    registry.step::<meter::Meter>();
    registry.step::<sql::Sql>();
    registry.step::<window::Window>();
    registry.step::<dedupe::Dedupe>();
    registry.step::<join::Join>();
    registry.codec.register::<dedupe::Firsts>();
    registry.section::<prices::PricesConfig>("prices");
    for bound in [calendar::Bound::Start, calendar::Bound::End, calendar::Bound::Date] {
        registry.function(bound.function());
    }
    registry.function(date_trunc::function());
    registry.function(text::function());
    meter::register_operators(&mut registry.codec);
    billing::register(registry);
}
