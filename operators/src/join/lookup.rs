//! Joins each new row, once, with the other table as it then stands.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::{DataType, Schema};
use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use datafusion::common::{JoinType, Result};
use datafusion::datasource::MemTable;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::functions_aggregate::expr_fn::{count, max};
use datafusion::logical_expr::{cast, ident, lit};
use datafusion::physical_plan::spill::get_record_batch_memory_size;
use futures::TryStreamExt;
use weir_engine::groups::compact;
use weir_engine::hidden::SIGN;
use weir_engine::pipeline::{Planner, Slot, frame};
use weir_engine::{Edge, Error, Output, View};

use super::{Join, Matching, OTHER_KEY};
use crate::stateful::{
    ARRIVAL, Epoch, KEY, Keys, NUMBER, NUMBERING, Recipe, Rows, added, conform, in_arrival_order, names,
    output, retracted, scan, schema_with, signed, union, with_columns,
};

pub(super) fn plan(planner: &mut Planner<'_>, join: &Join, matching: Matching) -> weir_engine::Result<()> {
    let table = match planner.edge(&join.with)? {
        Edge::Append => Latest::add(planner, &join.with, &matching)?,
        _ => Table::Whole(matching.other_side(scan(&planner.read(&join.with, View::Current)?)?, Vec::new())?),
    };
    let (edge, input) = (planner.edge(&join.input)?, planner.read(&join.input, View::New)?);
    let columns = names(&planner.read(&join.input, View::Current)?.schema());
    let new = with_columns(signed(scan(&input)?, edge, &columns)?, [matching.input_key.clone().alias(KEY)])?;

    // A joined row is kept under its input's number, so that it can be taken back as it was made.
    let mut stored = Arc::clone(&matching.shown);
    let past = edge.numbering().map(|_| {
        stored = schema_with(&stored, [(KEY, DataType::Utf8View)].into_iter().chain(NUMBERING));
        planner.own_past("", Arc::clone(&stored))
    });
    let mut reads = vec![new.clone(), new.clone()];
    match &table {
        Table::Whole(rows) => reads.push(rows.clone()),
        Table::Latest { new, past } => reads.extend([scan(new)?, scan(past)?]),
    }
    reads.extend(past.as_ref().map(scan).transpose()?);
    let (with, on, updates) = (join.with.clone(), join.on.0.join(", "), past.is_some());
    let lookup = Lookup { input, new, table, past, matching, with, on };
    let table = match updates {
        false => output(Edge::Append, stored, reads, lookup)?,
        true => {
            let mut key = planner.key(&join.input)?;
            if key.is_empty() {
                key = if columns.iter().any(|name| name == "call_key") {
                    vec!["call_key".to_owned()]
                } else {
                    return Err(no_key(join));
                };
            }
            Output { key, indexed: &[KEY], ..output(Edge::Update, stored, reads, lookup)? }
        }
    };
    planner.add(table).map(drop)
}

fn no_key(join: &Join) -> Error {
    let message = format!("`{}` takes rows back, and has no `call_key` to know them by", join.input);
    weir_engine::Problem::new(message).under("input").help("select `call_key` in it").into()
}

/// The other table, as keys and added columns.
enum Table {
    Whole(Rows),
    /// The last row of each key of a stream.
    Latest {
        new: Arc<Slot>,
        past: Arc<Slot>,
    },
}

struct Lookup {
    input: Arc<Slot>,
    /// The input's new rows, with their signs and keys.
    new: Rows,
    table: Table,
    /// The output's own past, if the input takes rows back.
    past: Option<Arc<Slot>>,
    matching: Matching,
    with: String,
    on: String,
}

#[async_trait]
impl Recipe for Lookup {
    async fn rows(&self, epoch: Epoch<'_>) -> Result<Option<Rows>> {
        if self.input.is_empty() {
            return Ok(None);
        }
        let Some(past) = &self.past else { return self.join(epoch, self.new.clone()).await.map(Some) };
        let by_number = |rows| with_columns(rows, [cast(ident(NUMBER), DataType::Utf8View).alias(KEY)]);
        let gone = Keys::of(epoch, by_number(self.new.clone().filter(ident(SIGN).lt(lit(0i64)))?)?).await?;
        // When a table is filled from stored rows, an entry comes with its reversal.
        let standing = by_number(self.new.clone())?.filter(!gone.has_row())?;
        let standing = with_columns(standing, [self.matching.input_key.clone().alias(KEY)])?;
        let joined = added(by_number(self.join(epoch, standing).await?)?)?;
        let taken_back = (!gone.is_empty()).then(|| retracted(gone.find(past)?)).transpose()?;
        union([joined].into_iter().chain(taken_back), &past.schema())
    }
}

impl Lookup {
    async fn join(&self, epoch: Epoch<'_>, rows: Rows) -> Result<Rows> {
        let keys = Keys::of(epoch, rows.clone()).await?;
        let matches = match &self.table {
            Table::Whole(table) => self.unambiguous(epoch, table.clone().filter(keys.has_row())?).await?,
            Table::Latest { new, past } => {
                let replaced = Keys::of(epoch, scan(new)?).await?;
                let fresh = scan(new)?.filter(ident(SIGN).gt(lit(0i64)).and(keys.has_row()))?;
                conform(fresh, &past.schema())?
                    .union(keys.find(past)?.filter(!replaced.has_row())?.build()?)?
            }
        };
        let columns = names(&self.matching.added_schema).into_iter().map(ident);
        let matches = matches.project(columns.chain([ident(KEY).alias(OTHER_KEY)]))?;
        // The matches come first, as the side that is held in memory.
        matches.join_on(rows.build()?, self.matching.join_type().swap(), [ident(OTHER_KEY).eq(ident(KEY))])
    }

    /// Reads `matches` once, so that what is checked is what is joined.
    async fn unambiguous(&self, epoch: Epoch<'_>, matches: Rows) -> Result<Rows> {
        let schema = schema_with(&self.matching.added_schema, [(KEY, DataType::Utf8View)]);
        let memory = MemoryConsumer::new("a lookup's matches").register(&epoch.0.runtime_env().memory_pool);
        let (mut stream, mut batches) = (epoch.run(conform(matches, &schema)?).await?, Vec::new());
        while let Some(batch) = stream.try_next().await? {
            let batch = compact(&batch)?;
            memory.try_grow(get_record_batch_memory_size(&batch))?;
            batches.push(batch);
        }
        let matches = frame("matches", Arc::new(MemTable::try_new(schema, vec![batches])?))?;
        let counts = matches.clone().aggregate([ident(KEY)], [count(lit(1)).alias("rows")])?;
        let Some(repeated) = epoch.first_batch(counts.filter(ident("rows").gt(lit(1i64)))?).await? else {
            return Ok(matches);
        };
        let example = match self.on.contains(',') {
            true => String::new(),
            false => format!(", such as `{}`", repeated[KEY].as_string_view().value(0)),
        };
        let Self { with, on, .. } = self;
        Err(Error::Refused(format!(
            "`{with}` has several rows for one key ({on}){example}, and a lookup would repeat the input's rows; \
             leave it one row for each key"
        ))
        .into())
    }
}

/// Keeps the last row of each key of a stream.
struct Latest {
    arrivals: Arc<Slot>,
    past: Arc<Slot>,
    matching: Matching,
}

impl Latest {
    fn add(planner: &mut Planner<'_>, stream: &str, matching: &Matching) -> weir_engine::Result<Table> {
        let stream = planner.read(stream, View::New)?;
        let arrivals = in_arrival_order(planner, stream, matching.with_key.clone())?;
        let schema = stored_schema(&matching.added_schema);
        let past = planner.own_past(".latest", Arc::clone(&schema));
        let new = matching.other_side(scan(&arrivals)?, vec![ident(ARRIVAL)])?;
        let reads = vec![new, scan(&arrivals)?.project([ident(KEY)])?, scan(&past)?];
        let latest = Self { arrivals, past: Arc::clone(&past), matching: matching.clone() };
        let table = output(Edge::Update, schema, reads, latest)?;
        let name = planner.add(Output { suffix: ".latest", private: true, indexed: &[KEY], ..table })?;
        Ok(Table::Latest { new: planner.read(&name, View::New)?, past })
    }
}

fn stored_schema(added: &Schema) -> Arc<Schema> {
    schema_with(added, [(KEY, DataType::Utf8View)].into_iter().chain(NUMBERING))
}

#[async_trait]
impl Recipe for Latest {
    async fn rows(&self, epoch: Epoch<'_>) -> Result<Option<Rows>> {
        if self.arrivals.is_empty() {
            return Ok(None);
        }
        let keyed = scan(&self.arrivals)?.filter(ident(KEY).is_not_null())?;
        let lasts = keyed.clone().aggregate([ident(KEY)], [max(ident(ARRIVAL)).alias("weir_last")])?;
        let rows = self.matching.other_side(keyed.clone(), vec![ident(ARRIVAL)])?.build()?;
        let is_last = ident("weir_last").eq(ident(ARRIVAL));
        let lasts = lasts.project([ident("weir_last")])?.join_on(rows, JoinType::RightSemi, [is_last])?;
        let replaced = Keys::of(epoch, keyed).await?.find(&self.past)?;
        union([added(lasts)?, retracted(replaced)?], &self.past.schema())
    }
}
