//! Sets the account, the project, tags and the like by SQL over each record and its path.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::is_not_null;
use arrow::compute::kernels::zip::zip;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::execution::TaskContext;
use serde::{Deserialize, Serialize};
use weir_engine::Result;

use super::flat::cells::{Spelling, Tags, tags_of};
use super::formula::{Compiled, Formula};
use super::rows::{Faults, assemble};
use super::scan::Shape;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Attribution {
    pub columns: Vec<Formula>,
    pub tags: Vec<Formula>,
}

impl Attribution {
    /// What the expressions can read.
    pub fn scope(decoded: &Schema) -> Schema {
        let extra =
            [Field::new("record", DataType::Utf8, true), Field::new("path", DataType::Utf8View, true)];
        Schema::new([decoded.fields().to_vec(), extra.map(Arc::new).to_vec()].concat())
    }

    /// Whether an expression reads or sets this column.
    pub fn touches(&self, column: &str) -> bool {
        let mut inputs = self.columns.iter().chain(&self.tags).flat_map(|formula| &formula.inputs);
        inputs.any(|input| input == column)
            || self.columns.iter().any(|formula| formula.target == column)
            || (column == "tags" && !self.tags.is_empty())
    }
}

pub struct Attributor {
    scope: SchemaRef,
    columns: Vec<Compiled>,
    tags: Vec<Compiled>,
    spelling: Spelling,
}

impl Attributor {
    pub fn new(shape: &Shape, decoded: &Schema, context: &TaskContext) -> Result<Self> {
        let scope = Arc::new(Attribution::scope(decoded));
        let compile = |formulas: &[Formula]| -> Result<Vec<Compiled>> {
            formulas.iter().map(|formula| formula.compile(&scope, context)).collect()
        };
        let (columns, tags) = (compile(&shape.attribution.columns)?, compile(&shape.attribution.tags)?);
        Ok(Self { scope, columns, tags, spelling: Spelling::new(&shape.options.times, None) })
    }

    pub fn is_empty(&self) -> bool {
        self.columns.is_empty() && self.tags.is_empty()
    }

    /// Every expression sees the columns as decoded, not as another expression set them.
    pub fn apply(
        &self,
        decoded: &RecordBatch,
        record: Option<ArrayRef>,
        path: Option<ArrayRef>,
        faults: &mut Faults,
    ) -> Result<RecordBatch> {
        let scope = assemble(&self.scope, decoded.num_rows(), |name| match name {
            "record" => record.clone(),
            "path" => path.clone(),
            _ => decoded.column_by_name(name).cloned(),
        })?;
        let (schema, mut columns) = (decoded.schema(), decoded.columns().to_vec());
        for formula in &self.columns {
            let values = formula.evaluate(&scope, &self.spelling, faults)?;
            let column = &mut columns[schema.index_of(&formula.target)?];
            *column = match values.null_count() {
                0 => values,
                _ => zip(&is_not_null(&values)?, &values, column)?,
            };
        }
        if !self.tags.is_empty() {
            let column = &mut columns[schema.index_of("tags")?];
            *column = self.tag(column, &scope, faults)?;
        }
        Ok(RecordBatch::try_new(schema, columns)?)
    }

    fn tag(&self, decoded: &ArrayRef, scope: &RecordBatch, faults: &mut Faults) -> Result<ArrayRef> {
        let values = self.tags.iter().map(|formula| formula.evaluate(scope, &self.spelling, faults));
        let values = values.collect::<Result<Vec<ArrayRef>>>()?;
        let mut tags = Tags::new();
        for row in 0..decoded.len() {
            let given = self.tags.iter().zip(&values).filter(|(_, values)| values.is_valid(row));
            let given =
                given.map(|(tag, values)| (tag.target.as_str(), Some(values.as_string_view().value(row))));
            let others = tags_of(decoded.as_map(), row).filter(|old| given.clone().all(|new| new.0 != old.0));
            tags.push(others.chain(given.clone()))?;
        }
        Ok(tags.finish())
    }
}
