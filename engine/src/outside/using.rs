//! Outer joins with `USING` or `NATURAL`, whose key DataFusion takes from one side alone.
//!
//! A bare key is always the left side's, and `*` has that of the side whose name sorts first. So `*`
//! is pointed at the left side for a left join, and what cannot be put right is refused.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    Expr, Ident, Join, JoinConstraint, JoinOperator, ReplaceSelectElement, ReplaceSelectItem, Select,
    SelectItem, TableFactor, TableWithJoins, VisitorMut,
};

use super::names::{bare_names, normal};
use crate::Problem;

pub(super) struct OuterKeys;

#[derive(PartialEq)]
enum Keeps {
    Matches,
    Left,
    /// Also in a full join.
    Right,
}

fn kind(join: &Join) -> Option<(Keeps, &JoinConstraint)> {
    use JoinOperator::{FullOuter, Inner, Join, Left, LeftOuter, Right, RightOuter};
    match &join.join_operator {
        Join(constraint) | Inner(constraint) => Some((Keeps::Matches, constraint)),
        Left(constraint) | LeftOuter(constraint) => Some((Keeps::Left, constraint)),
        Right(constraint) | RightOuter(constraint) | FullOuter(constraint) => {
            Some((Keeps::Right, constraint))
        }
        _ => None,
    }
}

fn name(table: &TableFactor) -> Option<String> {
    match table {
        TableFactor::Table { alias: Some(alias), .. } | TableFactor::Derived { alias: Some(alias), .. } => {
            Some(normal(&alias.name))
        }
        TableFactor::Table { name, args: None, .. } if name.0.len() == 1 => name.0[0].as_ident().map(normal),
        _ => None,
    }
}

#[derive(Default)]
struct Keys {
    /// Right under their bare name, but perhaps not in `*`.
    left: Vec<String>,
    /// Wrong under their bare name, for rows of the right side alone.
    right: Vec<String>,
}

impl Keys {
    fn gather(&mut self, from: &TableWithJoins) -> Result<(), Problem> {
        let tables = || [&from.relation].into_iter().chain(from.joins.iter().map(|join| &join.relation));
        for table in tables() {
            if let TableFactor::NestedJoin { table_with_joins, .. } = table {
                self.gather(table_with_joins)?;
            }
        }
        let names: Option<Vec<String>> = tables().map(name).collect();
        let is_in_order = names.is_some_and(|names| names.is_sorted());
        for (keeps, constraint) in from.joins.iter().filter_map(kind) {
            let keys = match constraint {
                JoinConstraint::Using(keys) => {
                    keys.iter().filter_map(|key| key.0.last()?.as_ident().map(normal))
                }
                JoinConstraint::Natural if keeps != Keeps::Matches || !self.right.is_empty() => {
                    return Err(Problem::new("an outer join cannot be NATURAL here")
                        .help("name its keys with USING or ON"));
                }
                _ => continue,
            };
            for key in keys {
                match keeps {
                    _ if self.right.contains(&key) => return Err(one_sided(&key)),
                    Keeps::Right => self.right.push(key),
                    Keeps::Left if !is_in_order => self.left.push(key),
                    _ => {}
                }
            }
        }
        Ok(())
    }
}

fn one_sided(key: &str) -> Problem {
    Problem::new(format!(
        "after a RIGHT or FULL join with USING, `{key}` alone would be null for the right side's own rows"
    ))
    .help(format!("list the columns, and write coalesce(a.{key}, b.{key}) with the tables' names"))
}

fn mend(select: &mut Select) -> Result<(), Problem> {
    let mut keys = Keys::default();
    select.from.iter().try_for_each(|from| keys.gather(from))?;
    if let Some(first) = keys.right.first() {
        let has_star = select.projection.iter().any(|item| matches!(item, SelectItem::Wildcard(_)));
        let mut used =
            bare_names(&*select).into_iter().filter(|(_, depth)| *depth == 0).map(|(name, _)| name);
        if let Some(key) = used.find(|name| keys.right.contains(name)).or(has_star.then(|| first.clone())) {
            return Err(one_sided(&key));
        }
    }
    for item in select.projection.iter_mut().filter(|_| !keys.left.is_empty()) {
        let SelectItem::Wildcard(options) = item else { continue };
        // The first replacement of a column counts, so the user's own stands.
        let replaced = options.opt_replace.get_or_insert_with(|| ReplaceSelectItem { items: Vec::new() });
        replaced.items.extend(keys.left.iter().map(|key| {
            let column_name = Ident::with_quote('"', key);
            Box::new(ReplaceSelectElement {
                expr: Expr::Identifier(column_name.clone()),
                column_name,
                as_keyword: true,
            })
        }));
    }
    Ok(())
}

impl VisitorMut for OuterKeys {
    type Break = Problem;

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Problem> {
        mend(select).map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }
}
