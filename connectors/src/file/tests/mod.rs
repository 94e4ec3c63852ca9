mod config;
mod following;
mod hardships;
mod mappings;
mod records;
mod rotation;
mod runs;
mod tables;

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::catalog::TableProvider;
use datafusion::prelude::{SessionConfig, SessionContext};
use weir_engine::{Result, Source, SourceConfig, Tally, Totals};

pub use self::records::codex_log;
use super::{FileSource, table_functions};

pub const CALLS: &str = "events: model_calls";

/// A folder of input, and a session of four partitions to read it in.
pub struct Bench {
    folder: tempfile::TempDir,
    pub session: SessionContext,
    tally: Arc<Tally>,
}

/// What a query gave: rows as cells joined by `|`, and the accounts.
pub struct Read {
    pub rows: Vec<String>,
    pub totals: Totals,
}

impl Read {
    pub fn rejects(&self) -> Vec<String> {
        self.totals.examples.iter().map(|reject| format!("{}: {}", reject.line, reject.cause)).collect()
    }

    #[track_caller]
    pub fn assert(&self, rows: &[&str], rejects: &[(u64, &str)]) {
        let found = self.rejects();
        assert_eq!(self.rows, rows, "with rejects {found:?}");
        assert_eq!(found.len(), rejects.len(), "{found:?}");
        for (found, (line, cause)) in found.iter().zip(rejects) {
            assert!(found.starts_with(&format!("{line}: ")) && found.contains(cause), "{found}");
        }
    }
}

impl Bench {
    pub fn new() -> Self {
        let tally = Arc::new(Tally::default());
        let config = SessionConfig::new().with_target_partitions(4).with_extension(Arc::clone(&tally));
        let mut session = SessionContext::new_with_config(config);
        datafusion_functions_json::register_all(&mut session).unwrap();
        table_functions().into_iter().for_each(|(name, function)| session.register_udtf(name, function));
        Self { folder: tempfile::tempdir().unwrap(), session, tally }
    }

    pub fn with(name: &str, content: impl AsRef<[u8]>) -> Self {
        let bench = Self::new();
        bench.write(name, content);
        bench
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), content).unwrap();
    }

    pub fn append(&self, name: &str, content: impl AsRef<[u8]>) {
        let mut file = std::fs::OpenOptions::new().append(true).open(self.path(name)).unwrap();
        file.write_all(content.as_ref()).unwrap();
    }

    pub async fn source(&self, path: &str, settings: &str) -> Result<Arc<dyn Source>> {
        let yaml = format!("path: '{}'\n{settings}", self.path(path).display());
        weir_engine::config::from_yaml::<FileSource>("test.yaml", &yaml)?.build("input", &self.session).await
    }

    pub async fn sql(&self, query: &str) -> Result<Read> {
        let batches = self.session.sql(query).await?.collect().await?;
        Ok(Read { rows: batches.iter().flat_map(lines).collect(), totals: self.tally.take() })
    }

    /// The rows are sorted as text.
    pub async fn select(&self, table: Arc<dyn TableProvider>, columns: &str) -> Result<Read> {
        self.session.deregister_table("t")?;
        self.session.register_table("t", table)?;
        let mut read = self.sql(&format!("select {columns} from t")).await?;
        read.rows.sort();
        Ok(read)
    }

    pub async fn try_read(&self, path: &str, settings: &str, columns: &str) -> Result<Read> {
        self.select(self.source(path, settings).await?.everything()?, columns).await
    }

    /// Reads the whole folder.
    pub async fn read(&self, settings: &str, columns: &str) -> Read {
        self.try_read("", settings, columns).await.unwrap()
    }

    pub async fn failure(&self, path: &str, settings: &str) -> String {
        self.try_read(path, settings, "*").await.err().unwrap().to_string()
    }
}

pub fn lines(batch: &RecordBatch) -> Vec<String> {
    let options = FormatOptions::new().with_null("-");
    let columns: Vec<_> =
        batch.columns().iter().map(|c| ArrayFormatter::try_new(c, &options).unwrap()).collect();
    let line = |row| columns.iter().map(|column| column.value(row).to_string()).collect::<Vec<_>>().join("|");
    (0..batch.num_rows()).map(line).collect()
}

/// A response without an id, known by its number of input tokens.
pub fn call(tokens: u64) -> String {
    format!(
        r#"{{"object":"chat.completion","model":"gpt-4o","usage":{{"prompt_tokens":{tokens},"completion_tokens":1}}}}"#
    )
}

pub fn identified(tokens: u64) -> String {
    call(tokens).replacen('{', &format!(r#"{{"id":"chatcmpl-{tokens:029}","#), 1)
}

pub fn log(numbers: impl IntoIterator<Item = u64>) -> String {
    numbers.into_iter().map(|number| call(number) + "\n").collect()
}

pub fn gzip(content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(content.as_ref()).unwrap();
    encoder.finish().unwrap()
}
