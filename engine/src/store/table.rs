//! Reads exactly the Parquet files that a manifest lists.

use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::stats::Precision;
use datafusion::common::{Result, ScalarValue, Statistics, project_schema};
use datafusion::datasource::TableType;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfigBuilder, ParquetSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::logical_expr::Expr;
use datafusion::physical_plan::empty::EmptyExec;

use super::file::StoredFile;
use super::reader::Readers;
use super::standing::StandingTable;
use super::{DataFile, Folder, standing_schema};
use crate::Edge;
use crate::operator::Plan;

/// Which rows of stored files a table shows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rows {
    Raw,
    /// Those that were not taken back.
    Standing(Edge),
    /// The same, with their numbers and hidden columns.
    Numbered(Edge),
}

pub(crate) fn open(
    folder: &Folder,
    schema: SchemaRef,
    files: &[DataFile],
    rows: Rows,
) -> Arc<dyn TableProvider> {
    let table = ParquetTable::new(Arc::clone(&schema), [(folder, files)]);
    let (shown, numbering) = match rows {
        Rows::Raw => (schema, None),
        Rows::Standing(edge) => (standing_schema(&schema, edge), edge.numbering()),
        Rows::Numbered(edge) => (schema, edge.numbering()),
    };
    match numbering {
        Some(numbering) => Arc::new(StandingTable::new(table, shown, numbering)),
        None => Arc::new(table),
    }
}

#[derive(Debug, Clone)]
pub(super) struct ParquetTable {
    pub schema: SchemaRef,
    pub files: Vec<StoredFile>,
}

impl ParquetTable {
    pub fn new<'a>(schema: SchemaRef, lists: impl IntoIterator<Item = (&'a Folder, &'a [DataFile])>) -> Self {
        let located = |(folder, files): (&Folder, &[DataFile])| -> Vec<_> {
            files.iter().map(|file| StoredFile::new(folder, file)).collect()
        };
        Self { schema, files: lists.into_iter().flat_map(located).collect() }
    }

    /// Lets DataFusion skip a file without opening it.
    fn statistics(&self, file: &DataFile) -> Result<Statistics> {
        let mut statistics = Statistics::new_unknown(&self.schema);
        statistics.num_rows = Precision::Exact(file.rows as usize);
        for (field, column) in self.schema.fields().iter().zip(&mut statistics.column_statistics) {
            let range = match (field.data_type(), &file.accounts) {
                (DataType::Timestamp(..), _) => file
                    .times
                    .get(field.name())
                    .map(|(min, max)| (ScalarValue::from(*min), ScalarValue::from(*max))),
                (DataType::Utf8View, Some((min, max))) if field.name() == "account" => {
                    Some((min.as_str().into(), max.as_str().into()))
                }
                _ => None,
            };
            if let Some((min, max)) = range {
                column.min_value = Precision::Exact(min.cast_to(field.data_type())?);
                column.max_value = Precision::Exact(max.cast_to(field.data_type())?);
            }
            if file.times.contains_key(field.name()) && !file.untimed.contains(field.name()) {
                column.null_count = Precision::Exact(0);
            }
        }
        Ok(statistics)
    }
}

#[async_trait]
impl TableProvider for ParquetTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        limit: Option<usize>,
    ) -> Result<Plan> {
        let projected = project_schema(&self.schema, projection)?;
        if self.files.is_empty() {
            return Ok(Arc::new(EmptyExec::new(projected)));
        }
        // One group keeps the files in order, for a plan that asks for that.
        let spreads = state.config_options().optimizer.repartition_file_scans;
        let most_groups = if spreads { state.config().target_partitions() } else { 1 };
        let mut groups = vec![Vec::new(); most_groups.min(self.files.len())];
        let mut totals = Statistics::new_unknown(&self.schema);
        totals.num_rows = Precision::Exact(self.files.iter().map(|file| file.listing.rows as usize).sum());
        let mut readers = Readers::default();
        for (index, file) in self.files.iter().enumerate() {
            let statistics = Arc::new(self.statistics(&file.listing)?);
            let mut listed = PartitionedFile::new("", file.listing.bytes).with_statistics(statistics);
            listed.object_meta.location = object_store::path::Path::from_absolute_path(&file.path)?;
            readers.0.insert(listed.object_meta.location.clone(), Arc::new(file.clone()));
            let group = index % groups.len();
            groups[group].push(listed);
        }
        let mut options = state.table_options().parquet.clone();
        // Stored pages have no statistics of their own.
        options.global.enable_page_index = false;
        let source = ParquetSource::new(self.schema())
            .with_table_parquet_options(options)
            .with_parquet_file_reader_factory(Arc::new(readers));
        let scan = FileScanConfigBuilder::new(ObjectStoreUrl::local_filesystem(), Arc::new(source))
            .with_file_groups(groups.into_iter().map(FileGroup::new).collect())
            .with_statistics(totals)
            .with_projection_indices(projection.cloned())?
            .with_limit(limit);
        Ok(DataSourceExec::from_data_source(scan.build()))
    }
}
