//! Keys as text, and finding earlier rows by them.

use std::fmt::Write;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, StringViewBuilder};
use arrow::compute::{cast, filter};
use arrow::datatypes::{DataType, SchemaRef};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Result, ScalarValue};
use datafusion::datasource::TableType;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, create_udf,
    ident, lit,
};
use futures::TryStreamExt;
use hashbrown::HashSet;
use weir_engine::operator::Plan;
use weir_engine::pipeline::{Slot, frame};
use xxhash_rust::xxh3::xxh3_128;

use super::{Epoch, Rows};

/// The column by which a step's state is indexed.
pub const KEY: &str = "weir_key";

/// Equal for the rows of one SQL group, in which null is a value like any other.
pub fn group_key(columns: Vec<Expr>) -> Expr {
    match columns.is_empty() {
        true => lit(ScalarValue::Utf8View(Some(String::new()))),
        false => KeyText::call(columns, true),
    }
}

/// Equal for rows whose columns are equal in SQL. Null if any of them is.
pub fn match_key(columns: Vec<Expr>) -> Expr {
    KeyText::call(columns, false)
}

/// Its text is stored, so its spelling must never change.
#[derive(Debug, PartialEq, Eq, Hash)]
struct KeyText {
    null_is_value: bool,
    signature: Signature,
}

impl KeyText {
    fn call(columns: Vec<Expr>, null_is_value: bool) -> Expr {
        let signature = Signature::variadic_any(Volatility::Immutable);
        ScalarUDF::from(Self { null_is_value, signature }).call(columns)
    }
}

impl ScalarUDFImpl for KeyText {
    fn name(&self) -> &str {
        if self.null_is_value { "group_key" } else { "match_key" }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Utf8View)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let plain = |column: &ColumnarValue| -> Result<ArrayRef> {
            let column = column.to_array(call.number_rows)?;
            let is_time = matches!(column.data_type(), DataType::Timestamp(..));
            Ok(if is_time { cast(&column, &DataType::Int64)? } else { column })
        };
        let columns = call.args.iter().map(plain).collect::<Result<Vec<_>>>()?;
        if let ([column], false) = (&columns[..], self.null_is_value) {
            return Ok(ColumnarValue::Array(cast(column, &DataType::Utf8View)?));
        }
        let options = FormatOptions::default();
        let parts = columns
            .iter()
            .map(|column| Ok((ArrayFormatter::try_new(column, &options)?, column.logical_nulls())));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let (mut keys, mut key) = (StringViewBuilder::with_capacity(call.number_rows), String::new());
        for row in 0..call.number_rows {
            key.clear();
            let mut has_null = false;
            for (values, nulls) in &parts {
                if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
                    has_null = true;
                    key.push_str(":-");
                    continue;
                }
                // Each value is followed by its length, so no text can pass for two values.
                let start = key.len();
                values.value(row).write(&mut key)?;
                let length = key.len() - start;
                write!(key, ":{length};")?;
            }
            keys.append_option((self.null_is_value || !has_null).then_some(&key));
        }
        Ok(ColumnarValue::Array(Arc::new(keys.finish())))
    }
}

/// The keys that an epoch touches.
#[derive(Debug)]
pub struct Keys {
    arrays: Vec<ArrayRef>,
    digests: HashSet<u128>,
    memory: MemoryReservation,
}

impl Keys {
    /// The distinct values of [`KEY`] in `rows`, less null.
    pub async fn of(epoch: Epoch<'_>, rows: Rows) -> Result<Arc<Self>> {
        let memory = MemoryConsumer::new("an epoch's keys").register(&epoch.0.runtime_env().memory_pool);
        let mut keys = Self { arrays: Vec::new(), digests: HashSet::new(), memory };
        let mut batches = epoch.run(rows.project([ident(KEY)])?).await?;
        while let Some(batch) = batches.try_next().await? {
            let is_first = |key: Option<&str>| Some(key.is_some_and(|key| keys.digests.insert(digest(key))));
            let firsts: BooleanArray = batch.column(0).as_string_view().iter().map(is_first).collect();
            let firsts = filter(batch.column(0), &firsts)?.as_string_view().gc();
            keys.memory.try_grow(firsts.get_array_memory_size() + firsts.len() * 2 * size_of::<u128>())?;
            keys.arrays.push(Arc::new(firsts));
        }
        Ok(Arc::new(keys))
    }

    pub fn is_empty(&self) -> bool {
        self.digests.is_empty()
    }

    /// Whether a row's [`KEY`] is one of these. Never null.
    pub fn has_row(self: &Arc<Self>) -> Expr {
        let keys = Arc::clone(self);
        let test = move |arguments: &[ColumnarValue]| {
            let given = ColumnarValue::values_to_arrays(arguments)?;
            let is_known =
                |key: Option<&str>| Some(key.is_some_and(|key| keys.digests.contains(&digest(key))));
            let known: BooleanArray = given[0].as_string_view().iter().map(is_known).collect();
            Ok(ColumnarValue::Array(Arc::new(known)))
        };
        create_udf(
            "is_touched",
            vec![DataType::Utf8View],
            DataType::Boolean,
            Volatility::Stable,
            Arc::new(test),
        )
        .call(vec![ident(KEY)])
    }

    /// The rows of `slot` that have these keys.
    pub fn find(self: &Arc<Self>, slot: &Arc<Slot>) -> Result<Rows> {
        let found = Found { slot: Arc::clone(slot), keys: Arc::clone(self) };
        frame("found", Arc::new(found))?.filter(self.has_row())
    }
}

fn digest(key: &str) -> u128 {
    xxh3_128(key.as_bytes())
}

#[derive(Debug)]
struct Found {
    slot: Arc<Slot>,
    keys: Arc<Keys>,
}

#[async_trait]
impl TableProvider for Found {
    fn schema(&self) -> SchemaRef {
        self.slot.schema()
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
        self.slot.find(state, projection, KEY, &self.keys.arrays).await
    }
}
