//! Refuses an input that lost, on its way from the source, a column that the totals depend on.

use weir_engine::events::{BUCKETS, LINEAGE, SUBSETS};
use weir_engine::pipeline::Planner;
use weir_engine::{Problem, Result};

const IDENTITY: &[&str] = &["call_id", "id_scope", "precedence", "stream", "position", "part"];
const TERMS: &[&str] = &["event_time", "provider", "service_tier", "region", "context_tokens", "stated_cost"];

pub fn check(planner: &Planner<'_>, table: &str, rank: usize) -> Result<()> {
    let described = [LINEAGE, BUCKETS, SUBSETS].concat();
    let described = described.iter().map(|column| column.name).filter(|name| *name != super::columns::TOTAL);
    let needed: Vec<&str> = IDENTITY.iter().chain(TERMS).copied().chain(described).collect();
    let mut lineage = planner.lineage(table).into_iter();
    let Some(own) = lineage.next() else { return Ok(()) };
    // A ledger has already used the columns that it lacks.
    let is_merged = own.column_with_name(super::columns::KEY).is_some();
    let from_model_calls =
        lineage.any(|schema| needed.iter().all(|name| schema.column_with_name(name).is_some()));
    let lost: Vec<&str> = needed.into_iter().filter(|name| own.column_with_name(name).is_none()).collect();
    if is_merged || !from_model_calls || lost.is_empty() {
        return Ok(());
    }
    let problem = Problem::new(format!(
        "`{table}` drops columns that tell calls apart or price them: {}",
        lost.join(", ")
    ));
    Err(problem
        .under(rank)
        .under("input")
        .help("keep them with SELECT *, and change others with * REPLACE (… AS account)")
        .into())
}
