//! One version of a dataset, as a table.
//!
//! Lance's own provider takes every filter, even those that it cannot run or reads differently,
//! and gives JSON columns in their stored form.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{DataType, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{ScalarValue, project_schema};
use datafusion::datasource::TableType;
use datafusion::error::DataFusionError;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::TableProviderFilterPushDown::{Exact, Unsupported};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown};
use futures::{StreamExt, TryFutureExt};
use lance::Dataset;
use lance::dataset::scanner::DatasetRecordBatchStream;
use weir_engine::operator::Plan;
use weir_engine::{Error, Result};

use super::place::Place;
use crate::polled::{self, Batches};

/// How much a scan may fetch before its rows are wanted.
const READ_AHEAD: u64 = 64 << 20;

#[derive(Clone)]
pub struct Table {
    pub place: Arc<Place>,
    pub dataset: Arc<Dataset>,
    pub schema: SchemaRef,
    /// `None` for all of them.
    pub fragments: Option<Range<usize>>,
}

impl Table {
    pub async fn of(place: &Arc<Place>, dataset: Arc<Dataset>) -> Result<Self> {
        // A scan shows JSON as text and a blob as its size, which the dataset's schema does not.
        let unread = dataset.scan().try_into_stream().await.map_err(|error| place.failure(error))?;
        let schema = Arc::new(Schema::new(SendableRecordBatchStream::from(unread).schema().fields().clone()));
        Ok(Self { place: Arc::clone(place), dataset, schema, fragments: None })
    }

    fn is_left_to_weir(&self, part: &Expr) -> bool {
        match part {
            Expr::Column(column) => {
                let stored = self.dataset.schema().fields.iter().find(|field| field.name == column.name);
                let shown = self.schema.field_with_name(&column.name).map(|field| field.data_type());
                !stored.zip(shown.ok()).is_some_and(|(stored, shown)| {
                    stored.data_type() == *shown && !matches!(shown, DataType::Map(..) | DataType::Struct(_))
                })
            }
            // Lance takes the two zeros for equal.
            Expr::Literal(value, _) if value.data_type().is_floating() => {
                !matches!(value.cast_to(&DataType::Float64), Ok(ScalarValue::Float64(Some(number))) if number.is_normal())
            }
            Expr::ScalarFunction(call) => call.name() != "array_has",
            Expr::Literal(..) | Expr::BinaryExpr(_) | Expr::InList(_) | Expr::Like(_) | Expr::Cast(_) => {
                false
            }
            Expr::Not(_) | Expr::IsNull(_) | Expr::IsNotNull(_) => false,
            _ => true,
        }
    }

    async fn start(
        &self,
        filter: Option<Expr>,
        limit: Option<usize>,
    ) -> lance::Result<DatasetRecordBatchStream> {
        let mut scanner = self.dataset.scan();
        let names = Vec::from_iter(self.schema.fields().iter().map(|field| field.name()));
        scanner.io_buffer_size(READ_AHEAD).project(&names)?;
        scanner.limit(limit.and_then(|rows| rows.try_into().ok()), None)?;
        if let Some(fragments) = &self.fragments {
            scanner.with_fragments(self.dataset.fragments()[fragments.clone()].to_vec());
        }
        if let Some(filter) = filter {
            scanner.filter_expr(filter);
        }
        scanner.try_into_stream().await
    }

    async fn read(self, filter: Option<Expr>, limit: Option<usize>) -> Result<Batches> {
        let batches = self.start(filter, limit).await.map_err(|error| self.place.failure(error))?;
        let Self { place, schema, .. } = self;
        let conform = move |batch: lance::Result<RecordBatch>| {
            let batch = batch.map_err(|error| place.failure(error))?;
            let columns = batch.columns().iter().take(schema.fields().len()).cloned().collect();
            let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
            RecordBatch::try_new_with_options(Arc::clone(&schema), columns, &options)
                .map_err(|_| Error::Refused(format!("the columns of {place} have changed their types")))
        };
        Ok(batches.map(conform).boxed())
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.place)
    }
}

#[async_trait]
impl TableProvider for Table {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>, DataFusionError> {
        let is_pushed =
            |filter: &Expr| filter.exists(|part| Ok(self.is_left_to_weir(part))).is_ok_and(|is| !is);
        let support = |filter: &&Expr| if is_pushed(filter) { Exact } else { Unsupported };
        Ok(filters.iter().map(support).collect())
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Plan, DataFusionError> {
        let projected = Self { schema: project_schema(&self.schema, projection)?, ..self.clone() };
        let filter = conjunction(filters.iter().cloned());
        let rows = polled::table(self.place.to_string(), projected.schema(), move |_| {
            projected.clone().read(filter.clone(), limit).try_flatten_stream().boxed()
        });
        rows.scan(state, None, &[], limit).await
    }
}
