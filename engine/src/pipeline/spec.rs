//! A pipeline file's top level.

use std::path::Path;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::config::{Document, Duration, Node, OneOrMany, Size, Value};
use crate::{Diagnostic, Problem, Result};

/// A graph of named tables, from sources through steps to sinks.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "Weir pipeline")]
pub(crate) struct Spec {
    /// Names the pipeline's state in the data folder. Defaults to the file's name.
    name: Option<String>,
    /// What the pipeline is for.
    pub description: Option<String>,
    /// Defaults for `${name}`, which `--set name=value` overrides. One without a default must be set.
    #[serde(default)]
    #[schemars(with = "IndexMap<String, serde_json::Value>")]
    #[expect(dead_code, reason = "read from the tree, before this struct can be")]
    params: IndexMap<String, IgnoredAny>,
    /// How much of each source one commit takes. With `--follow` it defaults to 64MiB. Otherwise a source that feeds a meter gives about a million records, and any other, or one in a pipeline with recomputed steps or watermarks, gives 1GiB or as much as it gave before, whichever is more.
    pub epoch_size: Option<Size>,
    /// How often `--follow` commits new input. Defaults to 250ms.
    pub epoch_interval: Option<Duration>,
    /// How many stored bytes may wait for one sink before the sources are paused. Defaults to 1GiB.
    pub backlog_limit: Option<Size>,
    /// Where rows come from, by table name.
    #[serde(default)]
    #[schemars(with = "IndexMap<String, serde_json::Value>")]
    pub sources: IndexMap<String, IgnoredAny>,
    /// What happens to rows, by table name.
    #[serde(default)]
    #[schemars(with = "IndexMap<String, serde_json::Value>")]
    pub steps: IndexMap<String, IgnoredAny>,
    /// Where rows go.
    #[serde(default)]
    #[schemars(with = "IndexMap<String, serde_json::Value>")]
    pub sinks: IndexMap<String, IgnoredAny>,
    /// What `weir test` runs.
    #[serde(default)]
    pub tests: Vec<Test>,
}

/// Records in, rows expected.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Test {
    /// What the test shows.
    pub name: String,
    /// Records by source: mappings, or lines of text as they are. Other sources give nothing.
    #[schemars(with = "IndexMap<String, Vec<serde_json::Value>>")]
    pub given: IndexMap<String, Vec<IgnoredAny>>,
    /// All rows by table, `rejects` included, in any order. Only the columns named are compared.
    #[schemars(with = "IndexMap<String, Vec<IndexMap<String, serde_json::Value>>>")]
    pub expect: IndexMap<String, Vec<IndexMap<String, IgnoredAny>>>,
}

/// Stores its input under the sink's name, as Parquet in the data folder. A ledger gives two tables: its standing entries, and `NAME_ledger` with every entry and reversal.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct TableSink {
    /// Drops rows older than this, such as `30d`, within about an hour. By default all are kept.
    pub retain: Option<Duration>,
    /// The time column that `retain` goes by. Defaults to `event_time`.
    pub column: Option<String>,
    /// Columns to show to an account's tokens although their lineage hides them, such as a price made from `cost`. Naming `account` vouches that each row is that account's alone.
    #[serde(default)]
    pub disclose: OneOrMany<String>,
    /// Further columns to hide from an account's tokens. Naming `account` hides the table.
    #[serde(default)]
    pub withhold: OneOrMany<String>,
}

/// A pipeline file with its parameters filled in. Planning it reports any mistakes.
#[derive(Debug, Clone)]
pub struct Pipeline {
    pub name: String,
    pub(crate) spec: Spec,
    pub(crate) document: Document,
    pub(crate) mistakes: Vec<Diagnostic>,
    pub(crate) invocation: crate::run::Invocation,
    /// Whether it is planned to run until it is stopped.
    pub following: bool,
}

impl Pipeline {
    /// `set` overrides parameters; a name given several times makes a list.
    pub fn read(path: &Path, set: &[(String, String)]) -> Result<Self> {
        Self::new(path, Document::read(path)?, set)
    }

    pub fn parse(path: &Path, text: &str, set: &[(String, String)]) -> Result<Self> {
        Self::new(path, Document::parse(path, text)?, set)
    }

    fn new(path: &Path, mut document: Document, set: &[(String, String)]) -> Result<Self> {
        let mut mistakes = super::params::fill(&mut document, set)?;
        let spec: Spec = document.parse_leniently(&document.root, &mut mistakes).unwrap_or_default();
        let name = spec.name.clone().or_else(|| Some(path.file_stem()?.to_string_lossy().into_owned()));
        let name = name.unwrap_or_default();
        let is_safe = |c: char| c.is_alphanumeric() || "_-".contains(c);
        if name.is_empty() || name.len() > 64 || !name.chars().all(is_safe) {
            let problem = Problem::new(format!("`{name}` cannot name a pipeline")).under("name");
            let help = "set `name` to at most 64 letters, digits, `_` and `-`";
            mistakes.push(document.place(&document.root, problem.help(help)));
        }
        let invocation = crate::run::Invocation::new(path, set);
        Ok(Self { name, spec, document, mistakes, invocation, following: false })
    }

    /// Leaves out the sinks, and the steps that the file lists after `step`, or all if it lists no such step.
    pub fn up_to(mut self, step: &str) -> Self {
        self.document.root = self.document.root.without(&["sinks"]);
        if let Value::Map(sections) = &mut self.document.root.value
            && let Some((_, Node { value: Value::Map(steps), .. })) =
                sections.iter_mut().find(|(key, _)| key.text() == Some("steps"))
        {
            steps.truncate(self.spec.steps.get_index_of(step).map_or(0, |index| index + 1));
        }
        self
    }

    /// Places problems whose keys start from the top level.
    pub(crate) fn locate(&self, error: crate::Error) -> crate::Error {
        self.document.locate(&self.document.root, error)
    }

    pub fn description(&self) -> Option<&str> {
        self.spec.description.as_deref()
    }

    /// The keys and values under `sources`, `steps` or `sinks`.
    pub(crate) fn section(&self, key: &str) -> &[(Node, Node)] {
        self.document.root.get(key).map_or(&[], Node::entries)
    }
}
