//! One module for each group of commands.

pub mod bill;
mod bill_export;
pub mod pipeline;
pub mod prices;
pub mod schema;
pub mod serve;
pub mod sql;
pub mod status;
pub mod token;
pub mod usage;
