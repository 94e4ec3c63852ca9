//! Any of DataFusion's aggregates, taken apart: rows to a state, states to a state, and a state to
//! the result. A state is one struct, so it can be stored as a column.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, StructArray, new_empty_array};
use arrow::datatypes::{DataType, Field, FieldRef, Fields};
use datafusion::common::{Result, internal_err};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, ColumnarValue, EmitTo, Expr, GroupsAccumulator, Signature,
    Volatility, create_udf,
};
use datafusion::physical_expr::GroupsAccumulatorAdapter;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;

#[derive(Debug, Clone)]
pub struct States {
    aggregate: Arc<AggregateFunctionExpr>,
    fields: Fields,
}

impl States {
    pub fn new(aggregate: Arc<AggregateFunctionExpr>) -> Result<Self> {
        let fields = aggregate.state_fields()?.into_iter().enumerate();
        let fields =
            fields.map(|(index, field)| Field::new(format!("s{index}"), field.data_type().clone(), true));
        let states = Self { fields: fields.collect(), aggregate };
        states.accumulator().map(|_| states)
    }

    pub fn has_list(&self) -> bool {
        self.fields
            .iter()
            .any(|field| matches!(field.data_type(), DataType::List(_) | DataType::LargeList(_)))
    }

    /// Takes the aggregate's arguments, and then what it orders by.
    pub fn of_rows(&self) -> AggregateUDF {
        self.function("state", false)
    }

    pub fn of_states(&self) -> AggregateUDF {
        self.function("merged", true)
    }

    pub fn result(&self, state: Expr) -> Expr {
        let (states, kind) = (self.clone(), self.aggregate.field().data_type().clone());
        let nothing = new_empty_array(&kind);
        let evaluate = move |arguments: &[ColumnarValue]| {
            let state = ColumnarValue::values_to_arrays(arguments)?.remove(0);
            if state.is_empty() {
                return Ok(ColumnarValue::Array(Arc::clone(&nothing)));
            }
            let (mut accumulator, groups) = (states.accumulator()?, Vec::from_iter(0..state.len()));
            accumulator.merge_batch(state.as_struct().columns(), &groups, None, groups.len())?;
            accumulator.evaluate(EmitTo::All).map(ColumnarValue::Array)
        };
        let takes = vec![DataType::Struct(self.fields.clone())];
        create_udf("result", takes, kind, Volatility::Immutable, Arc::new(evaluate)).call(vec![state])
    }

    fn function(&self, verb: &str, merges: bool) -> AggregateUDF {
        let name = format!("{verb}_{}", self.aggregate.name());
        let signature = Signature::variadic_any(Volatility::Immutable);
        AggregateUDF::from(ToState { name, signature, states: self.clone(), merges })
    }

    fn accumulator(&self) -> Result<Box<dyn GroupsAccumulator>> {
        if self.aggregate.groups_accumulator_supported() {
            return self.aggregate.create_groups_accumulator();
        }
        let aggregate = Arc::clone(&self.aggregate);
        Ok(Box::new(GroupsAccumulatorAdapter::new(move || aggregate.create_accumulator())))
    }
}

#[derive(Debug)]
struct ToState {
    /// Unique among a window's aggregates.
    name: String,
    signature: Signature,
    states: States,
    merges: bool,
}

impl PartialEq for ToState {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name && Arc::ptr_eq(&self.states.aggregate, &other.states.aggregate)
    }
}

impl Eq for ToState {}

impl Hash for ToState {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.name.hash(hasher);
    }
}

impl AggregateUDFImpl for ToState {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Struct(self.states.fields.clone()))
    }

    fn state_fields(&self, _: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        let named =
            |field: &FieldRef| Field::clone(field).with_name(format!("{}[{}]", self.name, field.name()));
        Ok(self.states.fields.iter().map(named).map(Arc::new).collect())
    }

    fn accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        internal_err!("a window's aggregates are always grouped")
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs) -> bool {
        true
    }

    fn create_groups_accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        let (inner, fields) = (self.states.accumulator()?, self.states.fields.clone());
        Ok(Box::new(Keeping { inner, fields, merges: self.merges }))
    }
}

/// Gives its state where `inner` would give a result.
struct Keeping {
    inner: Box<dyn GroupsAccumulator>,
    fields: Fields,
    merges: bool,
}

impl GroupsAccumulator for Keeping {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        count: usize,
    ) -> Result<()> {
        match self.merges {
            true => self.inner.merge_batch(values[0].as_struct().columns(), groups, filter, count),
            false => self.inner.update_batch(values, groups, filter, count),
        }
    }

    fn merge_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        count: usize,
    ) -> Result<()> {
        self.inner.merge_batch(values, groups, filter, count)
    }

    fn state(&mut self, groups: EmitTo) -> Result<Vec<ArrayRef>> {
        self.inner.state(groups)
    }

    fn evaluate(&mut self, groups: EmitTo) -> Result<ArrayRef> {
        Ok(Arc::new(StructArray::try_new(self.fields.clone(), self.inner.state(groups)?, None)?))
    }

    fn size(&self) -> usize {
        self.inner.size()
    }
}
