//! Turns the step's inputs into reports, each under the key of the call that it is about.

use std::sync::Arc;

use arrow::datatypes::{DataType, Schema};
use datafusion::catalog::TableProvider;
use datafusion::common::ScalarValue;
use datafusion::functions::expr_fn::{character_length, coalesce, concat, uuid};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, cast, ident, lit, when};
use weir_engine::events::{id_scope, kind};
use weir_engine::pipeline::{Slot, frame};
use weir_engine::{Error, Problem, Result};

use super::columns::{KEY, PARTS, RANK, SUPERSEDED, reported_columns};

pub fn identify(inputs: Vec<(usize, Arc<Slot>)>) -> Result<LogicalPlan> {
    let mut union: Option<LogicalPlanBuilder> = None;
    for (rank, table) in inputs {
        let input = Input { name: table.table.clone(), schema: &table.schema() };
        input.check().map_err(|problem| problem.under(rank).under("input"))?;
        let mut columns = vec![
            input.key(rank)?.alias(KEY),
            lit(rank as i8).alias(RANK),
            lit(false).alias(SUPERSEDED),
            text(&input.name).alias("source"),
        ];
        for column in reported_columns() {
            columns.push(input.column(column.name, &column.holds.arrow())?.alias(column.name));
        }
        let reports = frame(&input.name, table)?.project(columns)?;
        union = Some(match union {
            Some(earlier) => earlier.union(reports.build()?)?,
            None => reports,
        });
    }
    Ok(union.ok_or_else(|| Error::Internal("a meter without inputs".into()))?.build()?)
}

fn text(value: &str) -> Expr {
    lit(ScalarValue::Utf8View(Some(value.to_owned())))
}

struct Input<'a> {
    name: String,
    schema: &'a Schema,
}

impl Input<'_> {
    fn has(&self, column: &str) -> bool {
        self.schema.column_with_name(column).is_some()
    }

    fn check(&self) -> Result<(), Problem> {
        let missing = |what: &str| {
            let problem =
                Problem::new(format!("`{}` has no {what}, so it is not a table of model calls", self.name));
            Err(problem
                .help("give its source `events: model_calls`, and keep those columns in any step between"))
        };
        if !self.has("model") {
            return missing("`model` column");
        }
        if !PARTS.iter().any(|bucket| self.has(bucket)) {
            return missing("token counts");
        }
        for column in reported_columns() {
            let Some((_, field)) = self.schema.column_with_name(column.name) else { continue };
            let (given, wanted) = (field.data_type(), column.holds.arrow());
            // A cast from text could fail on one row and stop the rest; one from a float is not exact.
            let fits = match &wanted {
                _ if given.is_null() => true,
                DataType::Int64 => given.is_integer(),
                DataType::Decimal128(..) => given.is_numeric() && !given.is_floating(),
                DataType::Timestamp(..) => matches!(given, DataType::Timestamp(..) | DataType::Date32),
                _ => arrow::compute::can_cast_types(given, &wanted),
            };
            if !fits {
                let problem =
                    Problem::new(format!("`{}` of `{}` is {given}, not {wanted}", column.name, self.name));
                return Err(problem.help("cast it in the step that gives it"));
            }
        }
        Ok(())
    }

    /// The column as `wanted`, or nulls if the input lacks it.
    fn column(&self, name: &str, wanted: &DataType) -> Result<Expr> {
        Ok(match self.schema.column_with_name(name) {
            Some((_, field)) if field.data_type() == wanted => ident(name),
            Some(_) => cast(ident(name), wanted.clone()),
            None => lit(ScalarValue::try_from(wanted)?),
        })
    }

    fn key(&self, rank: usize) -> Result<Expr> {
        let column = |name| self.column(name, &DataType::Utf8View);
        let (id, no_key) = (column("call_id")?, lit(ScalarValue::Utf8View(None)));
        let is_global = column("id_scope")?.eq(text(id_scope::GLOBAL)).and(id.clone().is_not_null());
        let mut key = when(is_global, id.clone());
        if rank > 0 {
            return Ok(key.otherwise(no_key)?);
        }
        // The account's length keeps `a/b` with `c` apart from `a` with `b/c`.
        let account = coalesce(vec![column("account")?, text("")]);
        let length = cast(character_length(account.clone()), DataType::Utf8View);
        let scoped =
            concat(vec![text(&format!("{}/", self.name)), length, text(":"), account, text("/"), id.clone()]);
        let place = [column("stream")?, text(":"), column("position")?, text(":"), column("part")?];
        let placed = concat([text(&format!("{}@", self.name))].into_iter().chain(place).collect());
        Ok(key
            .when(column("kind")?.eq(text(kind::LINK)), no_key)
            .when(id.is_not_null(), scoped)
            .when(self.column("position", &DataType::Int64)?.is_not_null(), placed)
            .otherwise(cast(uuid(), DataType::Utf8View))?)
    }
}
