//! `usage('path')`: the shipped metering pipeline's `usage` table, as one plan that stores nothing.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::common::{Result, plan_datafusion_err, plan_err};
use datafusion::datasource::TableType;
use datafusion::logical_expr::Expr;
use datafusion::prelude::SessionContext;
use weir_engine::events::schema_of;
use weir_engine::operator::Plan;
use weir_engine::{Engine, Error};
use weir_operators::meter::usage_columns;

pub(crate) struct UsageFunction(pub Engine);

impl fmt::Debug for UsageFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("usage")
    }
}

impl TableFunctionImpl for UsageFunction {
    fn call_with_args(&self, arguments: TableFunctionArgs) -> Result<Arc<dyn TableProvider>> {
        let path = |argument: &Expr| {
            let text = argument.as_literal().and_then(|value| value.try_as_str().flatten());
            text.map(str::to_owned)
                .ok_or_else(|| plan_datafusion_err!("usage() takes paths in single quotes"))
        };
        match arguments.exprs().iter().map(path).collect::<Result<Vec<_>>>()? {
            paths if paths.is_empty() => plan_err!("usage() needs a path"),
            paths => Ok(table(&self.0, paths)),
        }
    }
}

pub(crate) fn table(engine: &Engine, paths: Vec<String>) -> Arc<dyn TableProvider> {
    Arc::new(UsageTable {
        function: UsageFunction(engine.clone()),
        paths,
        schema: schema_of(&usage_columns()),
    })
}

/// Table functions are planned synchronously, so the pipeline is planned when this is scanned.
#[derive(Debug)]
struct UsageTable {
    function: UsageFunction,
    paths: Vec<String>,
    schema: SchemaRef,
}

#[async_trait]
impl TableProvider for UsageTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Plan> {
        let own = state.as_any().downcast_ref().cloned();
        let session =
            SessionContext::new_with_state(own.ok_or_else(|| Error::Internal("a foreign session".into()))?);
        let set: Vec<_> = self.paths.iter().map(|path| ("input".to_owned(), path.clone())).collect();
        let pipeline = crate::shipped::pipeline("metering", &set)?.up_to("usage");
        let graph = pipeline.plan(&self.function.0, session).await.map_err(|error| match error {
            // The user never saw that YAML, so places in it would not help.
            Error::Located(found) if found.iter().all(|mistake| mistake.file == "metering.yaml") => {
                Error::Refused(
                    found.iter().map(|mistake| mistake.message.as_str()).collect::<Vec<_>>().join("\n"),
                )
            }
            other => other,
        })?;
        graph.into_query("usage")?.scan(state, projection, &[], None).await
    }
}
