//! `connections()` and `contents('name')`.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use datafusion::catalog::{TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::datasource::MemTable;
use datafusion::error::DataFusionError;

use super::ConnectionFunction;
use crate::{Engine, Principal, Result};

pub(crate) const CONTENTS: ConnectionFunction = ConnectionFunction {
    name: "contents",
    usage: "contents('connection')",
    arguments: 1..=1,
    has_labels: false,
    table: |call| {
        Box::pin(async move {
            let found =
                (call.engine.connector(&call.connection)?.contents)(&call.engine, &call.connection).await?;
            let rows = Vec::from_iter(found.iter().map(|item| [item.kind, &item.name, &item.detail]));
            texts(["kind", "name", "detail"], &rows)
        })
    },
};

/// The names and types of those that a principal may reach.
#[derive(Debug)]
pub(crate) struct Connections(Vec<[String; 2]>);

impl Connections {
    pub fn of(engine: &Engine, principal: &Principal) -> Self {
        let granted = engine.connections().filter(|(name, _)| principal.may_reach(name));
        Self(granted.map(|(name, kind)| [name.to_owned(), kind.to_owned()]).collect())
    }
}

impl TableFunctionImpl for Connections {
    fn call_with_args(&self, _: TableFunctionArgs) -> Result<Arc<dyn TableProvider>, DataFusionError> {
        Ok(texts(["name", "type"], &self.0)?)
    }
}

fn texts<const N: usize>(names: [&str; N], rows: &[[impl AsRef<str>; N]]) -> Result<Arc<dyn TableProvider>> {
    let column = |index: usize| StringArray::from_iter_values(rows.iter().map(|row| row[index].as_ref()));
    let columns = names.iter().enumerate().map(|(index, name)| (name, Arc::new(column(index)) as ArrayRef));
    let batch = RecordBatch::try_from_iter(columns)?;
    Ok(Arc::new(MemTable::try_new(batch.schema(), vec![vec![batch]])?))
}
