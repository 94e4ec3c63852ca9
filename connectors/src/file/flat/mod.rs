//! Flat tables: CSV, Parquet, and JSON whose keys are columns.

pub mod cells;
mod events;
pub mod infer;
pub mod mapping;
pub mod numbers;
mod operands;
pub mod parquet;
pub mod sheet;

/// A name without its case, spaces and punctuation, so that `Input Tokens` is `input_tokens`.
pub fn loose(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}
