//! The `window` step.

mod close;
mod groups;
mod measures;
mod revise;
mod states;

use async_trait::async_trait;
use datafusion::common::DFSchema;
use datafusion::execution::SessionState;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::utils::{columnize_expr, find_aggregate_exprs};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlanBuilder, cast, ident};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;
use weir_engine::config::{Duration, OneOrMany, Zone};
use weir_engine::pipeline::Planner;
use weir_engine::sql::{explain, expression, verify};
use weir_engine::{Edge, Error, Output, Problem, Reference, Result, Step, View};

use self::groups::{Groups, Span, WINDOW_END, WINDOW_START};
use self::measures::{Measures, Upkeep};
use self::revise::Incremental;
use crate::calendar::Period;
use crate::meter::UNPRICED_CALLS;
use crate::stateful::{Rows, check_names, names, scan, schema_with, signed, time_column};
use crate::watermark::Patience;

/// Each row is aggregated once for each window that holds it.
const MOST_SLIDES: usize = 1440;

/// Aggregates standing rows in tumbling, hopping or session windows. Gives `window_start`, `window_end`, then `by` and `select`. Late rows and reversals revise their window, and rows without a time share one whose bounds are null. A window that uses a ledger's `cost` also gives `unpriced_calls`.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Window {
    /// The table to aggregate.
    input: String,
    /// Such as `30s`, `15m`, `1h`, `1d`, `1w` or `1mo`. Weeks start on Monday. A window needs this or `gap`.
    size: Option<Period>,
    /// How often a window starts, for windows that overlap. `size` must be a multiple of it.
    slide: Option<Period>,
    /// Makes sessions, each of which ends when its group has had no row for this long.
    gap: Option<Duration>,
    /// Whose clocks the windows follow, such as `Europe/Paris`. Defaults to UTC.
    time_zone: Option<Zone>,
    /// The time column. Defaults to `event_time`.
    column: Option<String>,
    /// Columns to group by, or expressions such as `tags['team'] AS team`.
    #[serde(default)]
    by: OneOrMany<String>,
    /// Output columns, each an SQL aggregate such as `sum(cost)`.
    select: IndexMap<String, String>,
    /// `updates`, the default, revises a window whenever its rows change. `final` appends it once, when the watermark passes its end, and keeps later rows in `NAME_late`.
    #[serde(default)]
    emit: Emit,
    /// With `emit: final`, how far the watermark stays behind the greatest time seen. Defaults to `1m`.
    lateness: Option<Duration>,
    /// With `emit: final`, how long a followed input may be silent before the watermark moves on without it. Defaults to `1m`.
    idle: Option<Duration>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Emit {
    #[default]
    Updates,
    Final,
}

#[async_trait]
impl Step for Window {
    const TYPE: &'static str = "window";

    fn inputs(&self) -> Result<Vec<Reference>> {
        Ok(vec![Reference::new(&self.input, "input")])
    }

    async fn plan(&self, planner: &mut Planner<'_>) -> Result<()> {
        let (state, edge) = (planner.session().state(), planner.edge(&self.input)?);
        let current = scan(&planner.read(&self.input, View::Current)?)?;
        let (mut groups, measures) = self.resolve(&state, &current, edge)?;
        let values = groups.by.iter().map(|(_, value)| value).chain(&measures).chain([&groups.time]);
        let read: Vec<_> = values.flat_map(Expr::column_refs).map(|column| &column.name).collect();
        let mut used = names(current.schema().as_arrow());
        used.retain(|name| read.contains(&name));
        check_names(&used, "input")?;
        let standing = signed(current, Edge::Append, &used)?;

        let whole = || {
            let rows = groups.aggregate(groups.place(standing.clone())?, &groups.measures.parts, None)?;
            groups.show(rows, &[])?.build()
        };
        let whole = whole().map_err(|error| explain(error, &["select"]))?;
        verify(&state, &whole, &["by"])?;
        let bounds = [WINDOW_START, WINDOW_END].map(|name| groups.time.clone().alias(name));
        let keys = groups.by.iter().map(|(name, value)| value.clone().alias(name)).chain(bounds);
        let outline = aggregate(standing.clone(), keys.collect(), measures.clone())?.build()?;
        if edge == Edge::Replace {
            planner.add(Output::new(Edge::Replace, whole))?;
            planner.derives("", &outline);
            return Ok(());
        }

        groups.measures = Measures::incremental(&measures, standing.schema())
            .map_err(|error| explain(error, &["select"]))?;
        let takes_back = edge.numbering().is_some();
        let recomputes = match groups.measures.upkeep {
            // A session may split in two without the row.
            Upkeep::Add => takes_back && groups.is_session(),
            Upkeep::Merge => takes_back,
            Upkeep::Recompute => true,
        };
        let input = planner.read(&self.input, View::New)?;
        let window = Incremental {
            groups,
            shown: schema_with(whole.schema().as_arrow(), []),
            new: signed(scan(&input)?, edge, &used)?,
            input,
            standing: recomputes.then_some(standing),
            clock: None,
        };
        match self.emit {
            Emit::Updates => drop(window.add(planner, "")?),
            Emit::Final => close::plan(planner, window, Patience::new(self.lateness, self.idle))?,
        }
        planner.derives("", &outline);
        Ok(())
    }
}

fn gather<T>(result: Result<T>, problems: &mut Vec<Problem>) -> Option<T> {
    let keep = |error| match error {
        Error::Config(found) => problems.extend(found),
        other => problems.push(Problem::new(other.to_string())),
    };
    result.map_err(keep).ok()
}

impl Window {
    /// The window as it would be computed from all rows, and its named measures.
    fn resolve(&self, state: &SessionState, rows: &Rows, edge: Edge) -> Result<(Groups, Vec<Expr>)> {
        let (schema, mut problems) = (rows.schema(), Vec::new());
        let span = gather(self.span().map_err(Error::from), &mut problems);
        let time = gather(time_column(&self.input, schema, self.column.as_deref(), "column"), &mut problems);
        problems.extend(self.check_emit(edge).err());
        let mut by = Vec::new();
        for (index, text) in self.by.0.iter().enumerate() {
            let key = ["by", &index.to_string()];
            let named = grouping(state, text, schema, &key).and_then(|named| {
                let kind = named.get_type(schema).map_err(|error| explain(error, &key))?;
                let name = named.schema_name().to_string();
                Ok((name, cast(unnormalize_col(named.unalias()), kind)))
            });
            by.extend(gather(named, &mut problems));
        }
        let mut measures = Vec::new();
        for (name, text) in &self.select {
            measures.extend(gather(measure(state, rows, name, text), &mut problems));
        }
        problems.extend(check_names(&Vec::from_iter(by.iter().map(|(name, _)| name.clone())), "by").err());
        problems.extend(check_names(&Vec::from_iter(self.select.keys().cloned()), "select").err());
        let (Some(span), Some(time), true) = (span, time, problems.is_empty()) else {
            return Err(Error::Config(problems));
        };
        let uses_cost =
            measures.iter().any(|measure| measure.column_refs().iter().any(|column| column.name == "cost"));
        let is_usage = edge == Edge::Ledger
            || ["calls", "call_key", "price_status"]
                .iter()
                .all(|name| schema.has_column_with_unqualified_name(name));
        if uses_cost && is_usage && edge != Edge::Replace && !self.select.contains_key("unpriced_calls") {
            measures.push(measure(state, rows, "unpriced_calls", UNPRICED_CALLS)?);
        }
        let measures: Vec<Expr> = measures.into_iter().map(unnormalize_col).collect();
        Ok((Groups { span, time, by, measures: Measures::recomputed(&measures)? }, measures))
    }

    fn span(&self) -> Result<Span, Problem> {
        let refuse = |key: &str, message: &str, help: &str| Err(Problem::new(message).under(key).help(help));
        match (self.size, self.gap) {
            (None, None) => refuse("size", "`size` is missing", "add `size: 1h`, or `gap: 30m` for sessions"),
            (None, Some(gap)) if self.slide.is_none() && self.time_zone.is_none() => match gap.micros() {
                0 => refuse("gap", "a session's `gap` cannot be zero", "gap: 30m"),
                gap => Ok(Span::Session { gap }),
            },
            (_, Some(_)) => {
                refuse("gap", "sessions have no `size`, `slide` or `time_zone`", "remove those, or `gap`")
            }
            (Some(size), None) => {
                let (slide, zone) = (self.slide.unwrap_or(size), self.time_zone.unwrap_or_default().0);
                match size.multiple_of(slide) {
                    Some(slides @ ..=MOST_SLIDES) => Ok(Span::Fixed { slide, slides, zone }),
                    Some(slides) => {
                        let message =
                            format!("each row would be in {slides} windows, and the limit is {MOST_SLIDES}");
                        refuse("slide", &message, "use a longer slide")
                    }
                    None => {
                        let message = format!("the size, {size}, is not a multiple of the slide, {slide}");
                        refuse("slide", &message, "use a slide that divides it; months slide by months")
                    }
                }
            }
        }
    }

    fn check_emit(&self, edge: Edge) -> Result<(), Problem> {
        match self.emit {
            Emit::Updates => Patience::refuse(
                &[("lateness", self.lateness.is_some()), ("idle", self.idle.is_some())],
                "emit: final",
            ),
            Emit::Final if edge == Edge::Replace => {
                let message =
                    format!("`{}` is replaced on every run, so its windows are never final", self.input);
                Err(Problem::new(message).under("emit").help("remove `emit`, or read a table that appends"))
            }
            Emit::Final => Ok(()),
        }
    }
}

/// A column or an expression to group by, named as it was written unless it has an alias.
pub fn grouping(state: &SessionState, text: &str, schema: &DFSchema, key: &[&str]) -> Result<Expr> {
    if schema.has_column_with_unqualified_name(text) {
        return Ok(ident(text).alias(text));
    }
    Ok(match expression(state, text, schema, key)? {
        named @ Expr::Alias(_) => named,
        Expr::Column(column) => ident(&column.name).alias(&column.name),
        other => other.alias(text),
    })
}

fn measure(state: &SessionState, rows: &LogicalPlanBuilder, name: &str, text: &str) -> Result<Expr> {
    let key = ["select", name];
    let measure = expression(state, text, rows.schema(), &key)?.unalias();
    let aggregates = find_aggregate_exprs([&measure]);
    if aggregates.is_empty() {
        let problem = Problem::new(format!("`{text}` is not an aggregate")).under(name).under("select");
        return Err(problem.help("use sum, count, max or the like, or move it to `by`").into());
    }
    let alone = rows.clone().aggregate(Vec::<Expr>::new(), aggregates).and_then(LogicalPlanBuilder::build);
    verify(state, &alone.map_err(|error| explain(error, &key))?, &key)?;
    Ok(measure.alias(name))
}

/// Groups by named `keys`, and gives them followed by `measures`, which may compute with aggregates.
pub fn aggregate(
    rows: LogicalPlanBuilder,
    keys: Vec<Expr>,
    measures: Vec<Expr>,
) -> datafusion::common::Result<LogicalPlanBuilder> {
    let mut columns: Vec<Expr> = keys.iter().map(|key| ident(key.schema_name().to_string())).collect();
    let grouped = rows.aggregate(keys, find_aggregate_exprs(&measures))?;
    for measure in measures {
        columns.push(columnize_expr(measure, grouped.plan())?);
    }
    grouped.project(columns)
}
