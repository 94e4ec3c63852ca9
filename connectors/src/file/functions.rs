//! `file('path')`, and a function of a path for each event table.

use std::sync::Arc;

use datafusion::catalog::{TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::common::{Result, plan_datafusion_err};
use datafusion::datasource::{ViewTable, provider_as_source};
use datafusion::logical_expr::{LogicalPlanBuilder, Operator, binary_expr, col, lit};
use weir_engine::Source;
use weir_engine::config::{ConfigPath, OneOrMany};
use weir_engine::events::{EventTable, kind};

use super::FileSource;

pub fn table_functions() -> Vec<(&'static str, Arc<dyn TableFunctionImpl>)> {
    let tables = [None].into_iter().chain(EventTable::ALL.map(Some));
    let functions = tables.map(|events| OfPaths { name: events.map_or("file", EventTable::name), events });
    functions.map(|function| (function.name, Arc::new(function) as _)).collect()
}

#[derive(Debug)]
struct OfPaths {
    name: &'static str,
    events: Option<EventTable>,
}

impl TableFunctionImpl for OfPaths {
    fn call_with_args(&self, arguments: TableFunctionArgs) -> Result<Arc<dyn TableProvider>> {
        let name = self.name;
        let texts = arguments.exprs().iter().map(|argument| argument.as_literal()?.try_as_str().flatten());
        let paths: Option<Vec<ConfigPath>> = texts.map(|text| text.map(ConfigPath::new)).collect();
        let paths = paths.filter(|paths| !paths.is_empty()).ok_or_else(|| {
            plan_datafusion_err!("{name}() takes one or more paths in single quotes: {name}('logs/*.jsonl')")
        })?;
        let config = FileSource { path: OneOrMany(paths), events: self.events, ..FileSource::default() };
        let engine = arguments.session().config().get_extension();
        let table = config.without_expressions(name, engine.as_deref())?.everything()?;
        if self.events != Some(EventTable::ModelCalls) {
            return Ok(table);
        }
        let is_call = binary_expr(col("kind"), Operator::IsDistinctFrom, lit(kind::LINK));
        let calls = LogicalPlanBuilder::scan(name, provider_as_source(table), None)?.filter(is_call)?;
        Ok(Arc::new(ViewTable::new(calls.build()?, None)))
    }
}
