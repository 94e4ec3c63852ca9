//! Plans that put rows in windows and aggregate them.

use std::sync::Arc;

use arrow::array::{AsArray, ListBuilder, TimestampMicrosecondBuilder};
use arrow::datatypes::{DataType, TimestampMicrosecondType};
use chrono_tz::Tz;
use datafusion::common::{Column, Result, ScalarValue, UnnestOptions};
use datafusion::functions_aggregate::expr_fn::{max, min};
use datafusion::functions_aggregate::min_max::max_udaf;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprFunctionExt, Volatility, WindowFrame, WindowFrameBound, WindowFrameUnits,
    create_udf, ident, lit, when,
};
use weir_engine::events::Type;

use super::measures::{Measures, Part};
use crate::calendar::{Bound, Period};
use crate::stateful::{KEY, Rows, group_key, names, shifted, with_columns};

// The input may be a window too, so its columns and the step's go by different names.
pub const START: &str = "weir_start";
pub const END: &str = "weir_end";
const SESSION: &str = "weir_session";

pub const WINDOW_START: &str = "window_start";
pub const WINDOW_END: &str = "window_end";

#[derive(Debug, Clone, Copy)]
pub enum Span {
    /// Each window is `slides` consecutive periods. With one, windows tumble.
    Fixed {
        slide: Period,
        slides: usize,
        zone: Tz,
    },
    Session {
        gap: i64,
    },
}

#[derive(Clone)]
pub struct Groups {
    pub span: Span,
    pub time: Expr,
    /// Each grouping's name in the output, and its value for a row.
    pub by: Vec<(String, Expr)>,
    pub measures: Measures,
}

impl Groups {
    pub fn is_session(&self) -> bool {
        matches!(self.span, Span::Session { .. })
    }

    fn by_columns(&self) -> Vec<Expr> {
        (0..self.by.len()).map(|index| ident(format!("weir_by_{index}"))).collect()
    }

    /// The bounds and the groupings, each with its name in the output.
    fn identity(&self) -> impl Iterator<Item = (Expr, &str)> {
        let by = self.by_columns().into_iter().zip(self.by.iter().map(|(name, _)| name.as_str()));
        [(ident(START), WINDOW_START), (ident(END), WINDOW_END)].into_iter().chain(by)
    }

    /// What a group is looked up by. A session's bounds move, so they are no part of it.
    pub fn key(&self) -> Expr {
        let bounds = if self.is_session() { vec![] } else { vec![ident(START)] };
        group_key([bounds, self.by_columns()].concat()).alias(KEY)
    }

    /// Gives each row its groupings and, once for each window that holds it, its bounds.
    pub fn place(&self, rows: Rows) -> Result<Rows> {
        let time = self.time.clone();
        let [start, end] = match self.span {
            Span::Session { gap } => [time.clone(), shifted(time, gap)],
            Span::Fixed { slide, slides: 1, zone } => [Bound::Start, Bound::End].map(|bound| {
                bound.function().call(vec![time.clone(), lit(slide.to_string()), lit(zone.name())])
            }),
            Span::Fixed { slide, slides, zone } => {
                [Bound::Start, Bound::End].map(|bound| hops(time.clone(), bound, slide, slides, zone))
            }
        };
        let by = self
            .by
            .iter()
            .zip(self.by_columns())
            .map(|((_, value), name)| value.clone().alias(name.to_string()));
        let rows = with_columns(rows, [start.alias(START), end.alias(END)].into_iter().chain(by))?;
        match self.span {
            Span::Fixed { slides: 2.., .. } => {
                let bounds = vec![Column::from_name(START), Column::from_name(END)];
                rows.unnest_columns_with_options(bounds, UnnestOptions::new().with_preserve_nulls(true))
            }
            _ => Ok(rows),
        }
    }

    /// One row for each group of placed rows, with `parts`, `more` aggregates, and its key.
    pub fn aggregate(&self, rows: Rows, parts: &[Part], more: Option<Expr>) -> Result<Rows> {
        self.group(
            rows,
            parts.iter().map(|part| part.of_rows.clone().alias(&part.name)).chain(more).collect(),
        )
    }

    /// The same, from rows that are groups already.
    pub fn merge(&self, groups: Rows) -> Result<Rows> {
        self.group(groups, self.measures.parts.iter().map(Part::merged).collect())
    }

    fn group(&self, rows: Rows, aggregates: Vec<Expr>) -> Result<Rows> {
        let groups = match self.span {
            Span::Fixed { .. } => rows.aggregate(self.identity().map(|(column, _)| column), aggregates)?,
            Span::Session { .. } => {
                let bounds = [min(ident(START)).alias(START), max(ident(END)).alias(END)];
                let keys = self.by_columns().into_iter().chain([ident(SESSION)]);
                self.mark_sessions(rows)?.aggregate(keys, bounds.into_iter().chain(aggregates))?
            }
        };
        let columns = names(groups.schema().as_arrow()).into_iter().filter(|name| name != SESSION);
        groups.project(columns.map(ident).chain([self.key()]))
    }

    /// Gives intervals that overlap, directly or through others, the start of the first of them.
    fn mark_sessions(&self, rows: Rows) -> Result<Rows> {
        let running_max = |value: Expr, frame: WindowFrame| {
            Expr::from(WindowFunction::new(max_udaf(), vec![value]))
                .partition_by(self.by_columns())
                .order_by(vec![ident(START).sort(true, true)])
                .window_frame(frame)
                .build()
        };
        let back = |rows| WindowFrameBound::Preceding(ScalarValue::UInt64(rows));
        let earlier = WindowFrame::new_bounds(WindowFrameUnits::Rows, back(None), back(Some(1)));
        let rows = rows.window([running_max(ident(END), earlier)?.alias("weir_reached")])?;
        let opens = when(ident(START).lt(ident("weir_reached")).is_not_true(), ident(START)).end()?;
        // This frame includes rows of the same time, in whichever order they were sorted.
        rows.window([running_max(opens, WindowFrame::new(Some(false)))?.alias(SESSION)])
    }

    /// The output's columns, followed by those of `groups` that are `kept`.
    pub fn show(&self, groups: Rows, kept: &[String]) -> Result<Rows> {
        let named = with_columns(groups, self.identity().map(|(column, name)| column.alias(name)))?;
        let identity = self.identity().map(|(_, name)| ident(name));
        named.project(identity.chain(self.measures.columns.clone()).chain(kept.iter().map(ident)))
    }

    /// Stored rows as groups again.
    pub fn restore(&self, stored: Rows) -> Result<Rows> {
        with_columns(stored, self.identity().map(|(column, name)| ident(name).alias(column.to_string())))
    }
}

/// A list with one bound of every window that holds `time`.
fn hops(time: Expr, bound: Bound, slide: Period, slides: usize, zone: Tz) -> Expr {
    let list = move |arguments: &[ColumnarValue]| {
        let times = ColumnarValue::values_to_arrays(arguments)?.remove(0);
        let mut lists = ListBuilder::new(TimestampMicrosecondBuilder::new().with_timezone("UTC"));
        let mut edges: Vec<i64> = Vec::new();
        for time in times.as_primitive::<TimestampMicrosecondType>() {
            let is_known =
                |time| edges.get(slides - 1..=slides).is_some_and(|own| (own[0]..own[1]).contains(&time));
            if !time.is_some_and(is_known) {
                edges = time.and_then(|time| slide.edges_around(zone, time, slides)).unwrap_or_default();
            }
            let (starts, ends) = edges.split_at(edges.len() / 2);
            lists.values().append_slice(if bound == Bound::Start { starts } else { ends });
            lists.append(!edges.is_empty());
        }
        Ok(ColumnarValue::Array(Arc::new(lists.finish())))
    };
    let (name, gives) =
        (format!("{}s", bound.function().name()), DataType::new_list(Type::Time.arrow(), true));
    create_udf(&name, vec![Type::Time.arrow()], gives, Volatility::Immutable, Arc::new(list)).call(vec![time])
}
