//! Functions whose result can be far larger than their arguments. DataFusion does not count what a
//! function allocates, so these estimate it first.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef, Float64Type, IntervalMonthDayNanoType, IntervalUnit, TimeUnit};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, resources_err};
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::{
    ColumnarValue, Expr, LogicalPlan, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl,
    Signature,
};

const DAY_NANOS: f64 = 86_400e9;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Growth {
    /// The first argument, as often as the second says.
    Repeats,
    /// As many items as the second argument says, each filled from the last.
    Pads,
    /// The last argument, up to once for each byte of the first.
    Replaces,
    Series,
}

const GROWING: [(&str, Growth); 8] = [
    ("repeat", Growth::Repeats),
    ("array_repeat", Growth::Repeats),
    ("lpad", Growth::Pads),
    ("rpad", Growth::Pads),
    ("array_resize", Growth::Pads),
    ("replace", Growth::Replaces),
    ("range", Growth::Series),
    ("generate_series", Growth::Series),
];

#[derive(Debug, PartialEq, Eq, Hash)]
struct Bounded {
    function: Arc<ScalarUDF>,
    growth: Growth,
    limit: usize,
}

/// Replacements for `state`'s functions, which give at most about `limit` bytes in one call.
pub fn functions(state: &SessionState, limit: usize) -> Result<Vec<Arc<ScalarUDF>>> {
    let bound = |(name, growth)| Ok(Arc::new(Bounded { function: state.udf(name)?, growth, limit }.into()));
    GROWING.into_iter().map(bound).collect()
}

/// A constant is copied for each row of a batch, so large ones call for small batches.
pub fn batch_rows(plan: &LogicalPlan, limit: usize) -> Result<usize> {
    const LARGE: usize = 1 << 10;
    let mut bytes = 1;
    let mut measure = |part: &Expr| {
        if let Expr::Literal(value, _) = part
            && value.size() > LARGE
        {
            bytes += value.size();
        }
        Ok(TreeNodeRecursion::Continue)
    };
    plan.apply_with_subqueries(|node| node.apply_expressions(|value| value.apply(&mut measure)))?;
    Ok((limit / bytes).max(1))
}

/// Times and intervals in nanoseconds, and nulls as 0.
fn numbers(values: &ArrayRef) -> Result<Vec<f64>> {
    let scale = match values.data_type() {
        DataType::Interval(IntervalUnit::MonthDayNano) => {
            let steps = values.as_primitive::<IntervalMonthDayNanoType>().values().iter();
            let days = |months: i32, days: i32| f64::from(months) * 28.0 + f64::from(days);
            return Ok(steps
                .map(|step| days(step.months, step.days) * DAY_NANOS + step.nanoseconds as f64)
                .collect());
        }
        DataType::Date32 => DAY_NANOS,
        DataType::Timestamp(TimeUnit::Second, _) => 1e9,
        DataType::Timestamp(TimeUnit::Millisecond, _) | DataType::Date64 => 1e6,
        DataType::Timestamp(TimeUnit::Microsecond, _) => 1e3,
        _ => 1.0,
    };
    let values = cast(&cast(values, &DataType::Int64)?, &DataType::Float64)?;
    Ok(values.as_primitive::<Float64Type>().iter().map(|value| value.unwrap_or(0.0) * scale).collect())
}

/// The bytes of each value: exactly for text, and on average for other types.
fn widths(values: &ArrayRef) -> Result<Vec<f64>> {
    Ok(match values.data_type().is_string() {
        true => numbers(&arrow::compute::kernels::length::length(values)?)?,
        false => vec![values.to_data().get_slice_memory_size()? as f64 / values.len() as f64; values.len()],
    })
}

impl Growth {
    /// The bytes of the result for each row of `arguments`, which are all as long.
    fn bytes(self, arguments: &[ArrayRef]) -> Result<Vec<f64>> {
        let pair = |left: Vec<f64>, right: Vec<f64>, join: fn(f64, f64) -> f64| -> Vec<f64> {
            left.into_iter().zip(right).map(|(left, right)| join(left, right)).collect()
        };
        Ok(match (self, arguments) {
            (Self::Repeats, [item, count]) => pair(widths(item)?, numbers(count)?, |w, n| w.max(1.0) * n),
            (Self::Pads, [_, count]) => pair(widths(count)?, numbers(count)?, |w, n| w * n),
            (Self::Pads, [_, count, fill]) => pair(widths(fill)?, numbers(count)?, |w, n| w.max(8.0) * n),
            (Self::Replaces, [text, old, new]) => {
                let places = pair(widths(text)?, widths(old)?, |text, old| text / old.max(1.0));
                pair(places, widths(new)?, |places, new| places * new)
            }
            (Self::Series, [end]) => numbers(end)?.into_iter().map(|end| end * 8.0).collect(),
            (Self::Series, [start, end, step @ ..]) => {
                let spans = pair(numbers(end)?, numbers(start)?, |end, start| (end - start) * 8.0);
                let steps = step.first().map_or_else(|| Ok(vec![1.0; end.len()]), numbers)?;
                pair(spans, steps, |span, step| if step == 0.0 { 0.0 } else { span / step })
            }
            _ => Vec::new(),
        })
    }
}

impl ScalarUDFImpl for Bounded {
    fn name(&self) -> &str {
        self.function.name()
    }

    fn aliases(&self) -> &[String] {
        self.function.aliases()
    }

    fn signature(&self) -> &Signature {
        self.function.signature()
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        self.function.coerce_types(types)
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.function.return_type(types)
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs) -> Result<FieldRef> {
        self.function.return_field_from_args(arguments)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let sizes = self.growth.bytes(&ColumnarValue::values_to_arrays(&call.args)?)?;
        // A constant result is copied for each row later.
        let copies = call.number_rows.max(1) as f64 / sizes.len().max(1) as f64;
        if sizes.into_iter().map(|bytes| bytes.max(0.0)).sum::<f64>() * copies > self.limit as f64 {
            return resources_err!("`{}` would need more memory than the query may use", self.name());
        }
        self.function.invoke_with_args(call)
    }
}
