//! The `join` step.

mod interval;
mod lookup;

use arrow::datatypes::{DataType, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use datafusion::common::JoinType;
use datafusion::logical_expr::type_coercion::binary::comparison_coercion;
use datafusion::logical_expr::{Expr, ExprSchemable, cast, ident};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;
use weir_engine::config::{Duration, OneOrMany};
use weir_engine::pipeline::Planner;
use weir_engine::sql::{explain, expression, verify};
use weir_engine::{Edge, Error, Problem, Reference, Result, Step, View};

use crate::stateful::{KEY, Rows, check_names, key_type, match_key, names, scan, schema_with};
use crate::watermark::Patience;

/// The other side's key, while the two are joined.
const OTHER_KEY: &str = "weir_other_key";

/// Adds columns of another table to each row. Without `within` it is a lookup: each row is joined once, with the one row that its key then has. With `within` it pairs the rows of two streams that are close in time, and keeps late rows in `NAME_late` and `NAME_with_late`.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Join {
    /// The table whose rows are joined. The output starts with all its columns.
    input: String,
    /// The other table. In a lookup, the last row of each key counts if this is a stream.
    with: String,
    /// The columns that must be equal: a name that both tables have, or `account = customer_id` with the input's first. Null equals nothing.
    on: OneOrMany<String>,
    /// The columns to add, each an SQL expression over `with`. Defaults to all but its keys.
    select: Option<IndexMap<String, String>>,
    /// `left`, the default, keeps a row without a match, with nulls. `inner` drops it.
    #[serde(default)]
    kind: Kind,
    /// Joins two streams, pairing rows whose times are at most this far apart.
    within: Option<Duration>,
    /// With `within`, the input's time column. Defaults to `event_time`.
    column: Option<String>,
    /// With `within`, the other table's time column. Defaults to `column`.
    with_column: Option<String>,
    /// With `within`, how far the watermark stays behind the slower stream. Defaults to `1m`.
    lateness: Option<Duration>,
    /// With `within`, how long a followed stream may be silent before the watermark moves on without it. Defaults to `1m`.
    idle: Option<Duration>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Kind {
    #[default]
    Left,
    Inner,
}

/// A join's keys and columns, checked against its tables.
#[derive(Clone)]
struct Matching {
    input_key: Expr,
    with_key: Expr,
    /// Named expressions over the other table.
    added: Vec<Expr>,
    added_schema: SchemaRef,
    /// The output's columns.
    shown: SchemaRef,
    kind: Kind,
}

impl Matching {
    /// Rows of the other table, as their key, the added columns and `more`.
    fn other_side(&self, rows: Rows, more: Vec<Expr>) -> datafusion::common::Result<Rows> {
        rows.project([vec![self.with_key.clone().alias(KEY)], self.added.clone(), more].concat())
    }

    fn join_type(&self) -> JoinType {
        if self.kind == Kind::Left { JoinType::Left } else { JoinType::Inner }
    }
}

#[async_trait]
impl Step for Join {
    const TYPE: &'static str = "join";

    fn inputs(&self) -> Result<Vec<Reference>> {
        Ok(vec![Reference::new(&self.input, "input"), Reference::new(&self.with, "with")])
    }

    async fn plan(&self, planner: &mut Planner<'_>) -> Result<()> {
        self.check(planner)?;
        let matching = self.matching(planner)?;
        let outline = self.outline(planner, &matching)?;
        match self.within {
            Some(within) => interval::plan(planner, self, matching, within.micros())?,
            None => lookup::plan(planner, self, matching)?,
        }
        planner.derives("", outline.plan());
        Ok(())
    }
}

/// The input's column and the other table's, from an item of `on`.
fn key_names(text: &str) -> (&str, &str) {
    text.split_once('=').map_or((text, text), |(own, other)| (own.trim(), other.trim()))
}

impl Join {
    /// A plain join with the same columns, from which their lineage is read.
    fn outline(&self, planner: &mut Planner<'_>, matching: &Matching) -> Result<Rows> {
        let (mut columns, mut tests) = (matching.added.clone(), Vec::new());
        for (index, (own, other)) in self.on.0.iter().map(|text| key_names(text)).enumerate() {
            columns.push(ident(other).alias(format!("{OTHER_KEY}_{index}")));
            tests.push(ident(own).eq(ident(format!("{OTHER_KEY}_{index}"))));
        }
        let with = scan(&planner.read(&self.with, View::Current)?)?.project(columns)?.build()?;
        Ok(scan(&planner.read(&self.input, View::Current)?)?.join_on(with, matching.join_type(), tests)?)
    }

    fn check(&self, planner: &Planner<'_>) -> Result<()> {
        let refuse =
            |key: &str, message: String, help: &str| Err(Problem::new(message).under(key).help(help).into());
        if planner.edge(&self.input)? == Edge::Replace {
            let message = format!("`{}` is replaced on every run, so it has no new rows to join", self.input);
            return refuse("input", message, "use JOIN in an `sql` step");
        }
        if self.on.0.is_empty() {
            return refuse("on", "`on` must name a column".to_owned(), "on: [account]");
        }
        if self.within.is_none() {
            let given = [
                ("column", self.column.is_some()),
                ("with_column", self.with_column.is_some()),
                ("lateness", self.lateness.is_some()),
                ("idle", self.idle.is_some()),
            ];
            return Ok(Patience::refuse(&given, "within")?);
        }
        for (key, table) in [("input", &self.input), ("with", &self.with)] {
            if planner.edge(table)? != Edge::Append {
                let message = format!("`{table}` takes rows back, and a pair that was emitted cannot be");
                return refuse(
                    key,
                    message,
                    "join the streams before they are metered, or remove `within` for a lookup",
                );
            }
        }
        Ok(())
    }

    fn matching(&self, planner: &mut Planner<'_>) -> Result<Matching> {
        let input = planner.read(&self.input, View::Current)?.schema();
        let with = scan(&planner.read(&self.with, View::Current)?)?;
        let (state, with_schema) = (planner.session().state(), with.schema().as_arrow());
        let (mut problems, mut keys, mut others) = (Vec::new(), (Vec::new(), Vec::new()), names(with_schema));
        for (index, text) in self.on.0.iter().enumerate() {
            let (own, other) = key_names(text);
            others.retain(|name| name != other);
            match self.common_type((&input, own), (with_schema, other)) {
                Ok(kind) => keys.extend([(cast(ident(own), kind.clone()), cast(ident(other), kind))]),
                Err(problem) => problems.push(problem.under(index).under("on")),
            }
        }
        let mut added = Vec::new();
        match &self.select {
            None => added.extend(others.iter().map(|name| (name, ident(name)))),
            Some(select) => {
                for (name, text) in select {
                    let key = ["select", name];
                    let checked = expression(&state, text, with.schema(), &key).and_then(|value| {
                        let alone = with.clone().project([value.clone()]).and_then(Rows::build);
                        verify(&state, &alone.map_err(|error| explain(error, &key))?, &key)?;
                        Ok(datafusion::logical_expr::expr_rewriter::unnormalize_col(value.unalias()))
                    });
                    match checked {
                        Ok(value) => added.push((name, value)),
                        Err(Error::Config(found)) => problems.extend(found),
                        Err(other) => return Err(other),
                    }
                }
            }
        }
        if let Some((name, _)) = added.iter().find(|(name, _)| input.column_with_name(name).is_some()) {
            let problem = Problem::new(format!("`{}` has a column `{name}` already", self.input));
            let problem = problem
                .help(format!("name the columns to add, as in `select: {{{}_{name}: {name}}}`", self.with));
            problems.push(if self.select.is_some() {
                problem.under(name).under("select")
            } else {
                problem.under("with")
            });
        }
        problems.extend(check_names(&names(&input), "input").err());
        problems.extend(check_names(&names(with_schema), "with").err());
        problems.extend(
            check_names(&Vec::from_iter(added.iter().map(|(name, _)| (*name).clone())), "select").err(),
        );
        if !problems.is_empty() {
            return Err(Error::Config(problems));
        }
        let kinds = added.iter().map(|(name, value)| Ok((name.as_str(), value.get_type(with.schema())?)));
        let kinds = kinds.collect::<Result<Vec<_>>>()?;
        Ok(Matching {
            input_key: match_key(keys.0),
            with_key: match_key(keys.1),
            added_schema: schema_with(&Schema::empty(), kinds.clone()),
            shown: schema_with(&input, kinds),
            added: added.into_iter().map(|(name, value)| value.alias(name)).collect(),
            kind: self.kind,
        })
    }

    /// The type in which two key columns are compared.
    fn common_type(&self, own: (&Schema, &str), other: (&Schema, &str)) -> Result<DataType, Problem> {
        let kinds = [key_type(&self.input, own.0, own.1)?, key_type(&self.with, other.0, other.1)?];
        // A sheet's ids may look like numbers, and text that is no number must not stop a run.
        let has_text = kinds.iter().any(DataType::is_string);
        has_text
            .then_some(DataType::Utf8View)
            .or_else(|| comparison_coercion(&kinds[0], &kinds[1]))
            .ok_or_else(|| {
                Problem::new(format!(
                    "`{}` and `{}` cannot be compared: {} and {}",
                    own.1, other.1, kinds[0], kinds[1]
                ))
                .help("cast one in an `sql` step")
            })
    }
}
