//! DataFusion's `date_trunc`, kept off its slow path: it looks up the zone of every value, even UTC.

use std::sync::Arc;

use arrow::array::{ArrayRef, make_array};
use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::Result;
use datafusion::logical_expr::sort_properties::{ExprProperties, SortProperties};
use datafusion::logical_expr::{
    ColumnarValue, Documentation, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
};

pub fn function() -> ScalarUDF {
    DateTrunc(datafusion::functions::datetime::date_trunc()).into()
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct DateTrunc(Arc<ScalarUDF>);

fn relabelled(times: &ArrayRef, kind: DataType) -> Result<ArrayRef> {
    Ok(make_array(times.to_data().into_builder().data_type(kind).build()?))
}

impl ScalarUDFImpl for DateTrunc {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn aliases(&self) -> &[String] {
        self.0.aliases()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn documentation(&self) -> Option<&Documentation> {
        self.0.documentation()
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        self.0.return_type(arguments)
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs) -> Result<FieldRef> {
        self.0.return_field_from_args(arguments)
    }

    fn output_ordering(&self, input: &[ExprProperties]) -> Result<SortProperties> {
        self.0.output_ordering(input)
    }

    fn invoke_with_args(&self, mut call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let Some(ColumnarValue::Array(times)) = call.args.get_mut(1) else {
            return self.0.inner().invoke_with_args(call);
        };
        let (zoned, rows) = (times.data_type().clone(), times.len());
        match &zoned {
            DataType::Timestamp(unit, Some(zone)) if &**zone == "UTC" => {
                *times = relabelled(times, DataType::Timestamp(*unit, None))?;
                let truncated = self.0.inner().invoke_with_args(call)?.into_array(rows)?;
                relabelled(&truncated, zoned).map(ColumnarValue::Array)
            }
            _ => self.0.inner().invoke_with_args(call),
        }
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::{RecordBatch, TimestampMicrosecondArray};
    use datafusion::prelude::SessionContext;

    use super::*;

    #[tokio::test]
    async fn gives_what_datafusion_gives() {
        let mut random = fastrand::Rng::with_seed(1);
        let times = (0..500).map(|row| (row % 9 > 0).then(|| random.i64(-1 << 51..1 << 52)));
        let times: TimestampMicrosecondArray = times.collect();
        let zoned = |zone| (zone, Arc::new(times.clone().with_timezone(zone)) as ArrayRef);
        let rows = RecordBatch::try_from_iter([zoned("UTC"), zoned("Asia/Kolkata")]).unwrap();
        let sessions = [SessionContext::new(), SessionContext::new()];
        sessions[0].register_udf(function());
        sessions.iter().for_each(|session| drop(session.register_batch("t", rows.clone()).unwrap()));
        for unit in ["second", "minute", "hour", "day", "week", "month", "quarter", "year"] {
            let sql =
                format!(r#"SELECT date_trunc('{unit}', "UTC"), date_trunc('{unit}', "Asia/Kolkata") FROM t"#);
            let answer =
                async |session: &SessionContext| session.sql(&sql).await.unwrap().collect().await.unwrap();
            assert_eq!(answer(&sessions[0]).await, answer(&sessions[1]).await, "{unit}");
        }
    }
}
