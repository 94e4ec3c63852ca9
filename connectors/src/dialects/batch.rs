//! The batch in progress: every column of the event tables, of which only the wanted ones are filled.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::{
    Decimal128Type, Field, Float64Type, Int64Type, Schema, SchemaRef, TimestampMicrosecondType,
};
use weir_engine::events::{EventTable, SUBSETS};
use weir_engine::{Error, Result};

use super::Place;
use super::columns::{Maps, Texts, Values, Zeros};
use super::rows::{Call, Cell, Labels, Tags, Telemetry, ToolOutput, UsageEvent};
use super::{telemetry, tools};
use crate::json::{Json, Kind};

enum Builder<'a> {
    Text(&'a mut Texts),
    Integer(&'a mut Values<i64>),
    Time(&'a mut Values<i64>),
    Decimal(&'a mut Values<i128>),
    Float(&'a mut Values<f64>),
    Boolean(&'a mut Values<u8>),
    Tags(&'a mut Maps),
}

/// Declares a field for each column, under the column's name.
macro_rules! columns {
    ($($variant:ident($builder:ty): $($name:ident)+;)+) => {
        #[derive(Default)]
        struct Columns { $($($name: $builder,)+)+ }

        impl Columns {
            fn named(&mut self, name: &str) -> Option<Builder<'_>> {
                match name {
                    $($(stringify!($name) => Some(Builder::$variant(&mut self.$name)),)+)+
                    _ => None,
                }
            }
        }
    };
}

columns! {
    Text(Texts): call_id id_scope account project session_id provider model service_tier region dialect
        kind trace_id span_id parent_span_id messages tools response tool_call_id tool arguments output
        event_id event_source meter origin trace_state name status status_message events links severity body
        description unit temporality distribution exemplars service scope_name scope_version;
    Integer(Values<i64>): latency_ms input_tokens cache_read_tokens cache_write_tokens output_tokens
        total_tokens reasoning_tokens cache_write_1h_tokens cache_write_12h_tokens input_audio_tokens
        input_image_tokens input_video_tokens cache_read_audio_tokens cache_read_image_tokens
        output_audio_tokens output_image_tokens output_video_tokens web_searches file_searches
        context_tokens precedence line stream position part duration_ns severity_number integer_value count;
    Time(Values<i64>): event_time end_time observed_time start_time;
    Decimal(Values<i128>): stated_cost quantity;
    Float(Values<f64>): value sum min max;
    Boolean(Values<u8>): is_error is_monotonic;
    Tags(Maps): tags attributes resource;
}

pub struct Batch {
    schema: SchemaRef,
    columns: Box<Columns>,
    zeros: Zeros,
    pub rows: usize,
}

/// Sets each column whose value is `Some`, and evaluates none that is not wanted.
macro_rules! fill {
    ($batch:ident, texts: $($name:ident = $value:expr),+ $(,)?) => {$(
        if $batch.columns.$name.views.wanted && let Some(text) = $value {
            $batch.columns.$name.set($batch.rows, &text);
        }
    )+};
    ($batch:ident, values: $($name:ident = $value:expr),+ $(,)?) => {$(
        if let Some(value) = $value {
            $batch.columns.$name.set($batch.rows, value);
        }
    )+};
}

impl Batch {
    pub fn new(table: EventTable, projection: &[usize]) -> Self {
        let all = table.schema();
        let fields: Vec<_> =
            projection.iter().filter_map(|index| all.fields().get(*index).cloned()).collect();
        let mut columns = Box::<Columns>::default();
        for field in &fields {
            match columns.named(field.name()) {
                Some(Builder::Text(column)) => column.views.wanted = true,
                Some(Builder::Integer(column) | Builder::Time(column)) => column.wanted = true,
                Some(Builder::Decimal(column)) => column.wanted = true,
                Some(Builder::Float(column)) => column.wanted = true,
                Some(Builder::Boolean(column)) => column.wanted = true,
                Some(Builder::Tags(column)) => column.sizes.wanted = true,
                None => {}
            }
        }
        Self { schema: Arc::new(Schema::new(fields)), columns, zeros: Zeros::default(), rows: 0 }
    }

    pub fn call(&mut self, call: &Call, place: &Place, part: usize) {
        fill!(self, texts:
            call_id = call.id.filled(),
            id_scope = call.id_scope,
            provider = call.provider.as_deref(),
            model = call.model.as_deref(),
            service_tier = call.tier.as_deref(),
            region = call.region.as_deref(),
            dialect = Some(call.dialect),
            kind = Some(call.kind),
            trace_id = call.trace,
            span_id = call.span,
            parent_span_id = call.parent,
            messages = tools::messages(call.request).source(),
            tools = tools::definitions(call.request).source(),
            response = call.response.source(),
        );
        fill!(self, values:
            latency_ms = call.latency_ms,
            stated_cost = call.stated_cost,
            precedence = Some(call.precedence),
        );
        let some = |count: i64| (count != 0).then_some(count);
        fill!(self, values: web_searches = some(call.web_searches), file_searches = some(call.file_searches));
        if let Some(tokens) = &call.tokens {
            fill!(self, values:
                input_tokens = Some(tokens.input),
                cache_read_tokens = Some(tokens.cache_read),
                cache_write_tokens = Some(tokens.cache_write),
                output_tokens = Some(tokens.output),
                total_tokens = Some(tokens.prompt() + tokens.output),
                reasoning_tokens = some(tokens.reasoning),
                cache_write_1h_tokens = some(tokens.cache_write_1h),
                cache_write_12h_tokens = some(tokens.cache_write_12h),
                input_audio_tokens = some(tokens.input_media.audio),
                input_image_tokens = some(tokens.input_media.image),
                input_video_tokens = some(tokens.input_media.video),
                cache_read_audio_tokens = some(tokens.cached_media.audio),
                cache_read_image_tokens = some(tokens.cached_media.image),
                output_audio_tokens = some(tokens.output_media.audio),
                output_image_tokens = some(tokens.output_media.image),
                output_video_tokens = some(tokens.output_media.video),
                context_tokens = some(tokens.context),
            );
        }
        self.end_row(&call.labels, place, part);
    }

    pub fn tool_output(&mut self, result: &ToolOutput, place: &Place, part: usize) {
        fill!(self, texts:
            tool_call_id = result.id.filled(),
            tool = result.tool.filled(),
            arguments = tools::arguments_json(result.arguments),
            output = tools::output_text(result.output),
            dialect = Some(result.dialect),
        );
        fill!(self, values: is_error = result.is_error.map(u8::from));
        self.end_row(&result.labels, place, part);
    }

    pub fn usage_event(&mut self, event: &UsageEvent, place: &Place, part: usize) {
        fill!(self, texts: event_id = Some(event.id), event_source = event.source.filled(), meter = Some(event.meter));
        fill!(self, values: quantity = Some(event.quantity));
        self.end_row(&event.labels, place, part);
    }

    pub fn telemetry(&mut self, row: &Telemetry, place: &Place, part: usize) {
        let index = self.rows;
        for (name, cell) in row.cells {
            match (self.columns.named(name), cell) {
                (Some(Builder::Text(column)), Cell::Text(Some(text))) => column.set(index, text),
                (Some(Builder::Integer(column) | Builder::Time(column)), Cell::Integer(Some(value))) => {
                    column.set(index, *value)
                }
                (Some(Builder::Float(column)), Cell::Float(Some(value))) => column.set(index, *value),
                (Some(Builder::Boolean(column)), Cell::Boolean(Some(value))) => {
                    column.set(index, (*value).into())
                }
                (column, _) => debug_assert!(column.is_some(), "{name}"),
            }
        }
        fill!(self, texts: service = row.service.filled(), scope_name = row.scope[0].filled(), scope_version = row.scope[1].filled());
        let maps =
            [(&mut self.columns.attributes, row.attributes), (&mut self.columns.resource, row.resource)];
        for (map, pairs) in maps.into_iter().filter(|(map, pairs)| map.sizes.wanted && !pairs.is_empty()) {
            let mut size = 0;
            for (key, value) in pairs {
                map.insert(&mut size, key, telemetry::plain_text(*value).as_deref());
            }
            map.sizes.set(index, size);
        }
        self.end_row(&row.labels, place, part);
    }

    fn end_row(&mut self, labels: &Labels, place: &Place, part: usize) {
        fill!(self, texts:
            account = labels.account.filled(),
            project = labels.project.filled(),
            session_id = labels.session.filled(),
            origin = Some(place.origin),
        );
        fill!(self, values:
            event_time = labels.time,
            line = place.line.map(u64::cast_signed),
            stream = Some(place.stream),
            position = Some(place.position.cast_signed()),
            part = Some(part as i64),
        );
        if self.columns.tags.sizes.wanted && !(labels.tags.written.is_blank() && labels.tags.pairs.is_empty())
        {
            self.tags(labels.tags);
        }
        self.rows += 1;
    }

    fn tags(&mut self, tags: Tags) {
        let (maps, mut size) = (&mut self.columns.tags, 0);
        let mut pair = |key: &str, value: Json| {
            maps.insert(&mut size, key, (!value.is_null()).then(|| value.text()).as_deref());
        };
        tags.pairs.iter().filter(|(_, value)| !value.is_blank()).for_each(|(key, value)| pair(key, *value));
        let mut listed = |label: Json| {
            if let Some(label) = label.filled() {
                let (key, value) = label.split_once(':').unwrap_or((&label, ""));
                pair(key.trim(), value.trim().into());
            }
        };
        match tags.written.kind() {
            Kind::Object => tags.written.each_member(|key, value| pair(&key.text(), value)),
            Kind::Array => tags.written.items().into_iter().for_each(listed),
            _ => listed(tags.written),
        }
        if size > 0 {
            maps.sizes.set(self.rows, size);
        }
    }

    pub fn flush(&mut self) -> Result<RecordBatch> {
        let schema = Arc::clone(&self.schema);
        let mut arrays: Vec<ArrayRef> = Vec::with_capacity(schema.fields().len());
        for field in schema.fields() {
            // A column that is asked for twice is built once.
            let built = schema.index_of(field.name()).ok().and_then(|first| arrays.get(first).cloned());
            arrays.push(built.map_or_else(|| self.array(field), Ok)?);
        }
        let options = RecordBatchOptions::new().with_row_count(Some(std::mem::take(&mut self.rows)));
        Ok(RecordBatch::try_new_with_options(schema, arrays, &options)?)
    }

    fn array(&mut self, field: &Field) -> Result<ArrayRef> {
        let (rows, zeros, holds) = (self.rows, &mut self.zeros, field.data_type().clone());
        Ok(match self.columns.named(field.name()) {
            Some(Builder::Text(column)) => column.array(rows, zeros),
            Some(Builder::Integer(column)) => {
                let is_subset = SUBSETS.iter().any(|subset| subset.name == field.name());
                Arc::new(column.array::<Int64Type>(rows, is_subset, zeros))
            }
            Some(Builder::Time(column)) => {
                Arc::new(column.array::<TimestampMicrosecondType>(rows, false, zeros).with_data_type(holds))
            }
            Some(Builder::Decimal(column)) => {
                Arc::new(column.array::<Decimal128Type>(rows, false, zeros).with_data_type(holds))
            }
            Some(Builder::Float(column)) => Arc::new(column.array::<Float64Type>(rows, false, zeros)),
            Some(Builder::Boolean(column)) => column.booleans(rows, zeros),
            Some(Builder::Tags(column)) => column.array(rows, &holds, zeros)?,
            None => return Err(Error::Internal(format!("no dialect fills the column {}", field.name()))),
        })
    }
}
