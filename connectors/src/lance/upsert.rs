//! An upsert as one commit: rows with the delivery's keys are deleted, and its rows are added.
//!
//! Lance's own merge does not match a NULL in a key, and cannot also delete by key.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::UInt64Type;
use datafusion::common::JoinType;
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::{ExprFunctionExt, Operator, binary_expr, ident, lit};
use datafusion::prelude::{DataFrame, SessionContext};
use futures::{FutureExt, TryStreamExt};
use lance::Dataset;
use lance::datafusion::LanceTableProvider;
use lance::dataset::transaction::Operation;
use weir_engine::{Error, Result, hidden};

use super::place::Place;

/// Lance's column for a row's fragment, in the upper 32 bits, and its offset there.
const ADDRESS: &str = "_rowaddr";

/// Of rows that share a key, the last.
pub fn last_of_each(rows: DataFrame, key: &[String]) -> Result<DataFrame> {
    let [order, rank] = ["order", "rank"].map(|name| format!("{}{name}", hidden::PREFIX));
    let newest_first = vec![ident(&order).sort(false, false)];
    let ranking =
        row_number().partition_by(key.iter().map(ident).collect()).order_by(newest_first).build()?;
    let columns = Vec::from_iter(rows.schema().fields().iter().map(|field| ident(field.name())));
    let ranked = rows.window(vec![row_number().alias(&order)])?.window(vec![ranking.alias(&rank)])?;
    Ok(ranked.filter(ident(&rank).eq(lit(1u64)))?.select(columns)?)
}

/// Makes `append` also delete the rows of `dataset` whose keys are in any of `given`.
pub async fn replacing(
    place: &Place,
    dataset: &Arc<Dataset>,
    key: &[String],
    given: Vec<DataFrame>,
    append: Operation,
) -> Result<Operation> {
    let mut offsets: BTreeMap<usize, Vec<u32>> = BTreeMap::new();
    for rows in given {
        let mut batches = addresses(dataset, key, rows)?.execute_stream().await?;
        while let Some(batch) = batches.try_next().await? {
            for address in batch.column(0).as_primitive::<UInt64Type>().values() {
                offsets.entry((address >> 32) as usize).or_default().push(*address as u32);
            }
        }
    }
    let new_fragments = match append {
        Operation::Append { fragments } if !offsets.is_empty() => fragments,
        plain => return Ok(plain),
    };
    let (mut updated_fragments, mut removed_fragment_ids) = (Vec::new(), Vec::new());
    for (id, offsets) in offsets {
        let fragment =
            dataset.get_fragment(id).ok_or_else(|| Error::Internal("a fragment is missing".into()))?;
        match fragment.extend_deletions(offsets).boxed().await.map_err(|error| place.failure(error))? {
            Some(rest) => updated_fragments.push(rest.metadata().clone()),
            None => removed_fragment_ids.push(id as u64),
        }
    }
    Ok(Operation::Update {
        removed_fragment_ids,
        updated_fragments,
        new_fragments,
        fields_modified: Vec::new(),
        compacted_sstables: Vec::new(),
        fields_for_preserving_frag_bitmap: Vec::new(),
        update_mode: None,
        inserted_rows_filter: None,
        updated_fragment_offsets: None,
    })
}

/// The given keys are the side of the join that is held in memory, and the dataset's stream past.
fn addresses(dataset: &Arc<Dataset>, key: &[String], given: DataFrame) -> Result<DataFrame> {
    let (mut state, plan) = given.into_parts();
    state.config_mut().options_mut().optimizer.join_reordering = false;
    let stored = Arc::new(LanceTableProvider::new(Arc::clone(dataset), false, true));
    let stored = SessionContext::new_with_state(state.clone()).read_table(stored)?;
    let renamed = |name: &String| format!("{}{name}", hidden::PREFIX);
    let keys = DataFrame::new(state, plan).select(key.iter().map(|name| ident(name).alias(renamed(name))))?;
    let same = |name| binary_expr(ident(renamed(name)), Operator::IsNotDistinctFrom, ident(name));
    Ok(keys.join_on(stored, JoinType::RightSemi, key.iter().map(same))?.select([ident(ADDRESS)])?)
}
