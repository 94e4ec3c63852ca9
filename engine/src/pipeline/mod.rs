//! From a pipeline's YAML to a graph of planned tables.

mod backlogs;
mod build;
mod graph;
mod mermaid;
mod params;
mod planner;
mod slot;
pub(crate) mod spec;
mod testing;

pub use backlogs::Upstream;
pub use graph::Graph;
pub(crate) use graph::{Destination, Origin, Outlet, Retention, Table, definition_mark, is_definition_mark};
pub use planner::Planner;
pub use slot::{Slot, frame};
pub use spec::Pipeline;
pub use testing::{TestResult, run_tests};
