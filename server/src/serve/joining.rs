//! Operators and functions that join values. Nested, or in a recursive query, they double a value
//! again and again, so each operand is measured first.

use std::sync::Arc;

use arrow::array::{Array, AsArray};
use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, Result, resources_err};
use datafusion::logical_expr::expr_rewriter::FunctionRewrite;
use datafusion::logical_expr::{
    ColumnarValue, Expr, Operator, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility,
};

const JOINING: [&str; 10] = [
    "array_append",
    "array_concat",
    "array_prepend",
    "array_to_string",
    "concat",
    "concat_ws",
    "encode",
    "make_array",
    "overlay",
    "regexp_replace",
];

/// Keeps the operands of one call to this many bytes together.
#[derive(Debug)]
pub struct MeasureOperands(pub usize);

impl FunctionRewrite for MeasureOperands {
    fn name(&self) -> &str {
        "measure_operands"
    }

    fn rewrite(&self, mut expr: Expr, _: &DFSchema, _: &ConfigOptions) -> Result<Transformed<Expr>> {
        let mut operands: Vec<&mut Expr> = match &mut expr {
            Expr::BinaryExpr(both) if both.op == Operator::StringConcat => {
                vec![&mut both.left, &mut both.right]
            }
            Expr::ScalarFunction(call) if JOINING.contains(&call.name()) => call.args.iter_mut().collect(),
            _ => return Ok(Transformed::no(expr)),
        };
        // The statement's own size bounds its constants.
        operands.retain(|operand| !matches!(operand, Expr::Literal(..) | Expr::Placeholder(_)));
        let limit = self.0 / operands.len().max(1);
        let measured =
            ScalarUDF::from(Measured { limit, signature: Signature::any(1, Volatility::Immutable) });
        for operand in operands {
            if !matches!(operand, Expr::ScalarFunction(call) if call.name() == measured.name()) {
                *operand = measured.call(vec![std::mem::take(operand)]);
            }
        }
        Ok(Transformed::yes(expr))
    }
}

/// Gives its argument back, unless that is too large.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Measured {
    limit: usize,
    signature: Signature,
}

impl ScalarUDFImpl for Measured {
    fn name(&self) -> &str {
        "within_memory"
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(types[0].clone())
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs) -> Result<FieldRef> {
        Ok(Arc::clone(&arguments.arg_fields[0]))
    }

    fn invoke_with_args(&self, mut call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let value = call.args.swap_remove(0);
        let bytes = match &value {
            ColumnarValue::Scalar(constant) => constant.size().saturating_mul(call.number_rows.max(1)),
            ColumnarValue::Array(values) => match values.as_string_view_opt() {
                Some(text) => text.total_buffer_bytes_used(),
                None => values.to_data().get_slice_memory_size()?,
            },
        };
        if bytes > self.limit {
            return resources_err!("joining these values would need more memory than the query may use");
        }
        Ok(value)
    }
}
