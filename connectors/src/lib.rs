mod file_sink;

pub use file_sink::FileSink;

pub mod dialects;
mod json;
pub mod time;
