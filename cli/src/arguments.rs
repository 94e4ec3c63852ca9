//! The command line.

use std::path::{Path, PathBuf};

use clap::{Args, Parser, Subcommand, ValueEnum};
use weir_engine::config::{Size, Zone};
use weir_engine::output::Format;
use weir_engine::pipeline::Pipeline;
use weir_engine::store::Store;
use weir_engine::{Engine, Problem, Result};

const EXIT_CODES: &str = "Exit codes: 0 done, 1 failed, 2 bad arguments or configuration, \
                          3 finished with rejected rows or unpriced calls.";

/// Turns the logs of LLM systems into exact costs.
#[derive(Parser)]
#[command(name = "weir", version, after_help = EXIT_CODES)]
pub struct Arguments {
    #[command(flatten)]
    pub common: Common,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Common options")]
pub struct Common {
    /// The folder of stored tables and state, or s3://BUCKET/PREFIX
    #[arg(long, global = true, env = "WEIR_DATA", default_value = ".weir", value_name = "DIR")]
    data: PathBuf,
    /// Shared settings [default: weir.yaml beside the pipeline, or else in this folder]
    #[arg(long, global = true, env = "WEIR_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// How much to hold in memory before spilling to disk [default: 2GiB]
    #[arg(long, global = true, env = "WEIR_MEMORY", value_name = "SIZE")]
    memory: Option<Size>,
    /// What to log: off, error, warn, info or debug [default: info with --follow or serve, or else error]
    #[arg(long, global = true, env = "WEIR_LOG", value_name = "LEVEL")]
    pub log: Option<tracing::level_filters::LevelFilter>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Report what logs cost, with no set-up and nothing left behind
    Usage(Usage),
    /// Write a shipped pipeline and its samples into this folder, or list the pipelines
    Init { name: Option<String> },
    /// Find every mistake in a pipeline, without reading its data
    Check {
        /// The pipeline's YAML file
        #[arg(value_name = "PIPELINE", required_unless_present = "connect")]
        path: Option<PathBuf>,
        /// Set a parameter; repeat a name to give a list
        #[arg(long, value_name = "NAME=VALUE", value_parser = assignment, requires = "path")]
        set: Vec<(String, String)>,
        /// Try each connection of weir.yaml with its credentials
        #[arg(long)]
        connect: bool,
        /// Print the pipeline as a Mermaid flowchart
        #[arg(long)]
        mermaid: bool,
        /// Also check that the pipeline can be followed
        #[arg(long)]
        follow: bool,
    },
    /// Run a pipeline's own tests
    Test {
        #[command(flatten)]
        pipeline: PipelineFile,
    },
    /// Process what is new since the last run, commit and exit
    Run {
        #[command(flatten)]
        pipeline: PipelineFile,
        /// Forget the pipeline's state and read all input again
        #[arg(long)]
        fresh: bool,
        /// Keep going until SIGINT or SIGTERM
        #[arg(long, short)]
        follow: bool,
    },
    /// Read rejected records again, under the sources' present settings
    Replay {
        #[command(flatten)]
        pipeline: PipelineFile,
    },
    /// Show each pipeline's progress, tables and rejects
    Status {
        /// A pipeline's name or file
        pipeline: Option<String>,
    },
    /// Query stored tables and files; without a query, read standard input or open a shell
    Sql(crate::commands::sql::Sql),
    /// Follow pipelines, and serve the stored tables over Flight SQL and HTTP
    Serve(crate::commands::serve::Serve),
    /// Create, list and revoke the server's tokens
    #[command(subcommand)]
    Token(crate::commands::token::TokenCommand),
    /// Turn usage into invoices
    #[command(subcommand)]
    Bill(crate::commands::bill::Bill),
    /// Show and import prices
    #[command(subcommand)]
    Prices(Prices),
    /// Print a JSON Schema for editors, or a reference page
    Schema {
        #[arg(value_enum, default_value = "pipeline")]
        of: Schema,
    },
}

#[derive(Args)]
pub struct PipelineFile {
    /// The pipeline's YAML file
    #[arg(value_name = "PIPELINE")]
    pub path: PathBuf,
    /// Set a parameter; repeat a name to give a list
    #[arg(long, value_name = "NAME=VALUE", value_parser = assignment)]
    pub set: Vec<(String, String)>,
}

#[derive(Args)]
pub struct Rows {
    /// table, csv, jsonl, json or parquet [default: by the extension of --output, or else table]
    #[arg(long)]
    pub format: Option<Format>,
    /// Write to this file instead of standard output
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,
}

#[derive(Args)]
pub struct Usage {
    /// Files, folders, globs or `-` [default: Claude Code's and Codex's logs]
    #[arg(value_name = "PATH")]
    pub paths: Vec<String>,
    /// Columns or SQL expressions to group by, or day, week or month
    #[arg(long, value_name = "COLUMNS", default_value = "model")]
    pub by: Vec<String>,
    /// From the start of this month or day, or from this time
    #[arg(long, value_name = "WHEN")]
    pub since: Option<String>,
    /// To the end of this month or day, or to just before this time
    #[arg(long, value_name = "WHEN")]
    pub until: Option<String>,
    /// Count only the calls for which this SQL is true
    #[arg(long = "where", value_name = "SQL")]
    pub filter: Option<String>,
    /// Whose days to use, such as UTC or Europe/Paris [default: this machine's]
    #[arg(long, alias = "timezone", value_name = "ZONE")]
    pub time_zone: Option<Zone>,
    #[command(flatten)]
    pub rows: Rows,
}

#[derive(Subcommand)]
pub enum Prices {
    /// List rates, in US dollars per million tokens
    Show {
        /// Only models whose name holds this text
        model: Option<String>,
        /// The rates of this date or time, in UTC [default: now]
        #[arg(long, value_name = "WHEN")]
        at: Option<String>,
        #[command(flatten)]
        rows: Rows,
    },
    /// Convert the price data of genai-prices and LiteLLM into a catalogue
    Import {
        /// data/prices.json of the genai-prices crate
        genai_prices: PathBuf,
        /// model_prices_and_context_window_backup.json of the litellm package
        litellm: PathBuf,
        /// Write to this file instead of standard output
        #[arg(long, short, value_name = "FILE")]
        output: Option<PathBuf>,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Schema {
    /// The JSON Schema of a pipeline
    Pipeline,
    /// The JSON Schema of weir.yaml
    Settings,
    /// Every configuration key, as Markdown
    Keys,
    /// Every table's columns, as Markdown
    Tables,
}

pub fn assignment(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or("write NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

impl Common {
    /// `pipeline` is as for [`Self::engine`], whose settings may say how to reach a bucket.
    pub fn store(&self, pipeline: Option<&Path>) -> Result<Store> {
        match self.data.to_str().filter(|data| data.contains("://")) {
            Some(url) => weir_server::data_folder(&self.engine(pipeline)?, url),
            None => Ok(Store::new(&self.data)),
        }
    }

    pub fn engine(&self, pipeline: Option<&Path>) -> Result<Engine> {
        let beside = pipeline.map(|path| path.with_file_name("weir.yaml"));
        let found = || beside.into_iter().chain([PathBuf::from("weir.yaml")]).find(|path| path.exists());
        Engine::new(weir_server::registry(), self.config.clone().or_else(found).as_deref(), self.memory)
    }
}

impl PipelineFile {
    pub fn read(&self) -> Result<Pipeline> {
        Pipeline::read(&self.path, &self.set)
    }
}

impl Rows {
    pub fn format(&self) -> Result<Format> {
        if self.output.as_ref().is_some_and(|path| path.to_string_lossy().starts_with("s3://")) {
            return Err(Problem::new("--output cannot write to a bucket").help("a `file` sink can").into());
        }
        let extension = self
            .output
            .as_ref()
            .and_then(|path| path.extension())
            .map(|text| text.to_string_lossy().to_lowercase());
        let refuse = |extension, help| {
            Err(Problem::new(format!("--output cannot write a `.{extension}` file")).help(help).into())
        };
        match (self.format, extension.as_deref()) {
            (_, Some(packed @ ("gz" | "zst"))) => refuse(packed, "pipe the output into gzip or zstd"),
            (Some(format), _) => Ok(format),
            (None, None | Some("txt")) => Ok(Format::Table),
            (None, Some("ndjson")) => Ok(Format::Jsonl),
            (None, Some(other)) => other
                .parse()
                .or_else(|_| refuse(other, "use .csv, .jsonl, .json or .parquet, or give --format")),
        }
    }
}
