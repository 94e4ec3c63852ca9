//! Assembles Weir's components, and the jobs that are built from shipped pipelines.

pub mod access;
pub mod agent_logs;
pub mod billing;
pub mod client;
mod flight;
mod http;
pub mod query;
pub mod report;
pub mod serve;
pub mod shipped;
mod usage_function;

use std::sync::Arc;

pub use weir_connectors::s3::data_folder;
use weir_engine::events::EventTable;
use weir_engine::{Registry, reference, store};

pub fn registry() -> Registry {
    let mut registry = Registry::default();
    weir_connectors::register(&mut registry);
    weir_operators::register(&mut registry);
    billing::register(&mut registry);
    registry.codec.register::<store::Standing>();
    registry.codec.register::<store::Find>();
    registry.file_function("usage", |engine| Arc::new(usage_function::UsageFunction(engine.clone())));
    registry
}

/// The manual's page on every table's columns.
pub fn table_reference() -> String {
    let mut page = reference::columns("usage", &weir_operators::meter::usage_columns());
    for table in EventTable::ALL {
        page += &reference::columns(table.name(), &table.columns());
    }
    page + &reference::columns("rejects", store::REJECT_COLUMNS) + &billing::table_reference()
}
