mod file_sink;

pub use file_sink::FileSink;

pub mod dialects;
pub mod file;
mod json;
pub mod time;
