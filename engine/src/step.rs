//! The step extension point. A step compiles to plans over its inputs and its own past.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::logical_expr::{Expr, LogicalPlan};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use crate::pipeline::{Planner, Slot};
use crate::{Problem, Result};

/// A step's YAML. Its doc comments are its reference page.
#[async_trait]
pub trait Step: DeserializeOwned + JsonSchema + Send + Sync + 'static {
    const TYPE: &'static str;

    /// The tables it reads, so that they can be planned first.
    fn inputs(&self) -> Result<Vec<Reference>>;

    /// Adds the step's tables. Reports every mistake as [`crate::Error::Config`].
    async fn plan(&self, planner: &mut Planner<'_>) -> Result<()>;
}

/// A table's name, and where the step's YAML gives it.
pub struct Reference {
    pub table: String,
    pub place: Problem,
}

impl Reference {
    pub fn new(table: &str, key: &str) -> Self {
        Self { table: table.to_owned(), place: Problem::default().under(key) }
    }
}

/// How a table changes from one epoch to the next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Edge {
    Append,
    /// Appends entries, and reversals of earlier ones. See [`ledger`].
    Ledger,
    /// Appends rows, and copies of earlier ones that retract them. See [`hidden`].
    Update,
    /// Is computed again in every epoch. `--follow` refuses one that reads all of a stream.
    Replace,
}

impl Edge {
    /// For tables whose rows can be taken back: the column that numbers a row, and the one with its sign.
    pub fn numbering(self) -> Option<(&'static str, &'static str)> {
        match self {
            Self::Ledger => Some((ledger::ENTRY, ledger::CALLS)),
            Self::Update => Some((hidden::ENTRY, hidden::SIGN)),
            Self::Append | Self::Replace => None,
        }
    }
}

/// Columns of an updated table that [`View::Current`], SQL and sinks do not show.
pub mod hidden {
    /// Any column whose name starts with this, such as an aggregate's state.
    pub const PREFIX: &str = "weir_";
    /// A row's number, which its retraction repeats. Plans leave it null for a new row.
    pub const ENTRY: &str = "weir_entry";
    /// 1 for a row, -1 for its retraction, whose other values are the row's own.
    pub const SIGN: &str = "weir_sign";
    /// Optional, in any private or updated table: the row may be removed once the step's watermark has
    /// passed this time. Until it is, the step must ignore it by itself.
    pub const EXPIRES: &str = "weir_expires";
}

/// A step that keeps time adds a private, replaced table of one row, made from its new input and the
/// table's own past. The engine reads these two time columns of it.
pub mod clock {
    pub const SUFFIX: &str = ".clock";
    /// A step's keys that only say how its watermark moves, so that its state outlives a change of them.
    pub const PACING: [&str; 2] = ["lateness", "idle"];
    pub const WATERMARK: &str = "watermark";
    /// When a followed pipeline should run an epoch even without input. Null for never.
    pub const WAKE_AT: &str = "wake_at";
}

/// The two columns that every ledger has.
pub mod ledger {
    /// An entry's number, which its reversal repeats. Plans leave it null for a new entry.
    pub const ENTRY: &str = "entry";
    /// 1 for an entry, -1 for a reversal.
    pub const CALLS: &str = "calls";
}

/// Which of a table's rows a plan reads.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum View {
    /// What this epoch appends, reversals included. All of a replaced table.
    New,
    /// What stood before this epoch. A ledger's entries keep their numbers.
    Previous,
    /// What stands after this epoch. A ledger's entries have no numbers.
    Current,
}

/// One table that a step produces.
pub struct Output {
    /// Added to the step's name. Empty for its main table.
    pub suffix: &'static str,
    pub edge: Edge,
    pub plan: LogicalPlan,
    /// Tables that the plan reads from inside a provider, where the planner cannot see them.
    pub hidden_reads: Vec<Arc<Slot>>,
    /// The same, as plans that are never run, so that only the columns which they read are kept.
    pub hidden_plans: Vec<LogicalPlan>,
    /// What it reads must come in the order of the source's records, even if it is staged on the way.
    pub needs_order: bool,
    /// Rows that arrive again do no harm here, as long as they have ids.
    pub absorbs_repeats: bool,
    /// When an input starts over, it counts that input again by itself.
    pub recounts: bool,
    /// Only the step itself may read it.
    pub private: bool,
    pub findings: Vec<Finding>,
    /// Text columns by which [`Slot::find`] will look up earlier rows.
    pub indexed: &'static [&'static str],
    /// For an updated table: the visible columns that identify a row.
    pub key: Vec<String>,
}

impl Output {
    pub fn new(edge: Edge, plan: LogicalPlan) -> Self {
        let (hidden_reads, findings) = (Vec::new(), Vec::new());
        Self {
            suffix: "",
            edge,
            plan,
            hidden_reads,
            hidden_plans: Vec::new(),
            needs_order: false,
            absorbs_repeats: false,
            recounts: false,
            private: false,
            findings,
            indexed: &[],
            key: Vec::new(),
        }
    }

    pub fn schema(&self) -> SchemaRef {
        crate::store::storable(self.plan.schema().as_arrow())
    }
}

/// Rows that a summary should point out.
#[derive(Debug, Clone)]
pub struct Finding {
    /// Follows the count: "3 calls without a price".
    pub label: &'static str,
    pub rows: Expr,
    /// Whether totals lack something while such rows stand. The command then exits with 3.
    pub incomplete: bool,
}

impl Finding {
    /// The label of rows that missed a watermark. Unlike others, these two are not only about calls.
    pub const LATE: &str = "that came late or without a time";
    pub const REPEATED: &str = "dropped as repeats";
}
