//! `to_text(value)`: any value as Weir would print it, so that a map of tags can be grouped by.

use std::sync::Arc;

use arrow::array::StringViewArray;
use arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::logical_expr::{
    ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use weir_engine::output::cell_texts;

pub fn function() -> ScalarUDF {
    ScalarUDF::from(ToText(Signature::any(1, Volatility::Immutable)))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct ToText(Signature);

impl ScalarUDFImpl for ToText {
    fn name(&self) -> &str {
        "to_text"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Utf8View)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let texts = cell_texts(&call.args[0].to_array(call.number_rows)?)?;
        Ok(ColumnarValue::Array(Arc::new(StringViewArray::from_iter(texts))))
    }
}
