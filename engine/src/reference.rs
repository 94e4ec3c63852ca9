//! JSON Schemas and reference pages, made from the configuration types.

use indexmap::IndexMap;
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Value, json};

use crate::Registry;
use crate::events::{Column, Type};
use crate::pipeline::spec::{Spec, TableSink};
use crate::registry::Component;

fn generator() -> SchemaGenerator {
    SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true).into_generator()
}

fn schemas<T: ?Sized>(components: &IndexMap<&'static str, Component<T>>) -> Vec<(&'static str, Value)> {
    components
        .iter()
        .map(|(name, component)| (*name, (component.schema)(&mut generator()).to_value()))
        .collect()
}

impl Registry {
    /// Each section of a pipeline, with its components' types and schemas.
    fn components(&self) -> [(&'static str, Vec<(&'static str, Value)>); 3] {
        let mut sinks = vec![("table", TableSink::json_schema(&mut generator()).to_value())];
        sinks.extend(schemas(&self.sinks));
        for (_, sink) in &mut sinks {
            require(sink, "input", json!({"type": "string", "description": "The table to write."}));
        }
        [("sources", schemas(&self.sources)), ("steps", schemas(&self.steps)), ("sinks", sinks)]
    }

    pub fn pipeline_schema(&self) -> Value {
        let mut schema = generator().into_root_schema_for::<Spec>().to_value();
        for (section, components) in self.components() {
            schema["properties"][section]["additionalProperties"] = by_type(components);
        }
        schema
    }

    pub fn settings_schema(&self) -> Value {
        let sections = schemas(&self.sections).into_iter().map(|(key, schema)| (key.to_owned(), schema));
        let mut schema = json!({
            "$schema": "http://json-schema.org/draft-07/schema#",
            "title": "weir.yaml",
            "type": "object",
            "additionalProperties": false,
            "properties": sections.collect::<serde_json::Map<_, _>>(),
        });
        schema["properties"]["connections"]["additionalProperties"] = by_type(schemas(&self.connections));
        schema
    }

    /// Every key of a pipeline and of `weir.yaml`, as Markdown.
    pub fn reference(&self) -> String {
        let mut page = section("Pipeline", &Spec::json_schema(&mut generator()).to_value());
        for (kind, components) in self.components() {
            for (name, schema) in components {
                page += &section(&format!("`{name}` {}", kind.trim_end_matches('s')), &schema);
            }
        }
        page += &section("`weir.yaml`", &self.settings_schema());
        let connections = schemas(&self.connections).into_iter();
        connections
            .fold(page, |page, (name, schema)| page + &section(&format!("`{name}` connection"), &schema))
    }
}

/// `if` and `then` let an editor complain about one component, where `oneOf` would list them all.
fn by_type(components: Vec<(&'static str, Value)>) -> Value {
    let types: Vec<&str> = components.iter().map(|(name, _)| *name).collect();
    let cases = components.into_iter().map(|(name, mut component)| {
        require(&mut component, "type", json!({"const": name}));
        allow_params(&mut component);
        json!({"if": {"properties": {"type": {"const": name}}, "required": ["type"]}, "then": component})
    });
    json!({"type": "object", "required": ["type"], "properties": {"type": {"enum": types}}, "allOf": cases.collect::<Vec<_>>()})
}

fn require(schema: &mut Value, key: &str, property: Value) {
    let mut properties = serde_json::Map::from_iter([(key.to_owned(), property)]);
    properties.extend(schema["properties"].as_object().cloned().unwrap_or_default());
    schema["properties"] = properties.into();
    let required = schema["required"].as_array().into_iter().flatten().cloned();
    schema["required"] = required.chain([key.into()]).collect();
}

/// Any value may be written as `${name}`.
fn allow_params(component: &mut Value) {
    let properties = component["properties"].as_object_mut().into_iter().flatten();
    for (_, property) in properties.filter(|(key, property)| *key != "type" && property["type"] != "string") {
        let description = property["description"].as_str().unwrap_or_default().to_owned();
        *property = json!({"description": description, "anyOf": [property.take(), {"type": "string", "pattern": "\\$\\{"}]});
    }
}

fn section(title: &str, schema: &Value) -> String {
    let description = schema["description"].as_str().map(|text| format!("{text}\n\n")).unwrap_or_default();
    format!("## {title}\n\n{description}| Key | Meaning |\n|---|---|\n{}\n", key_rows("", schema))
}

fn key_rows(prefix: &str, schema: &Value) -> String {
    let mut rows = String::new();
    for (key, property) in schema["properties"].as_object().into_iter().flatten() {
        let required = schema["required"].as_array().is_some_and(|keys| keys.iter().any(|k| k == key));
        let description =
            property["description"].as_str().unwrap_or_default().replace('\n', " ").replace('|', "\\|");
        rows += &format!("| `{prefix}{key}` | {}{description} |\n", if required { "Required. " } else { "" });
        rows += &key_rows(&format!("{prefix}{key}."), property);
        rows += &key_rows(&format!("{prefix}{key}[]."), &property["items"]);
        rows += &key_rows(&format!("{prefix}{key}.NAME."), &property["additionalProperties"]);
    }
    rows
}

/// A table's columns, as Markdown.
pub fn columns(table: &str, columns: &[Column]) -> String {
    let row = |column: &Column| {
        let holds = match column.holds {
            Type::Text => "text",
            Type::Integer => "integer",
            Type::Decimal => "decimal",
            Type::Float => "float",
            Type::Time => "time",
            Type::Boolean => "boolean",
            Type::Tags => "map",
        };
        format!("| `{}` | {holds} | {} |\n", column.name, column.description)
    };
    format!(
        "## `{table}`\n\n| Column | Type | Meaning |\n|---|---|---|\n{}\n",
        columns.iter().map(row).collect::<String>()
    )
}
