//! Walking users' SQL, and the column names that it writes without a table.

use std::convert::Infallible;
use std::ops::ControlFlow;

use datafusion::sql::parser::{CopyToSource, Statement};
use datafusion::sql::sqlparser::ast::{Expr, Ident, Query, Visit, VisitMut, Visitor, VisitorMut};

pub(super) fn walk<V: VisitorMut>(statement: &mut Statement, visitor: &mut V) -> ControlFlow<V::Break> {
    match statement {
        Statement::Statement(statement) => VisitMut::visit(statement, visitor),
        Statement::Explain(explain) => walk(&mut explain.statement, visitor),
        Statement::CopyTo(copy) => match &mut copy.source {
            CopyToSource::Query(query) => VisitMut::visit(query, visitor),
            CopyToSource::Relation(_) => ControlFlow::Continue(()),
        },
        _ => ControlFlow::Continue(()),
    }
}

pub(super) fn normal(name: &Ident) -> String {
    if name.quote_style.is_some() { name.value.clone() } else { name.value.to_lowercase() }
}

/// Each with the number of queries that lie between it and `node`.
pub(super) fn bare_names(node: &impl Visit) -> Vec<(String, usize)> {
    #[derive(Default)]
    struct Names(Vec<(String, usize)>, usize);

    impl Visitor for Names {
        type Break = Infallible;

        fn pre_visit_query(&mut self, _: &Query) -> ControlFlow<Infallible> {
            self.1 += 1;
            ControlFlow::Continue(())
        }

        fn post_visit_query(&mut self, _: &Query) -> ControlFlow<Infallible> {
            self.1 -= 1;
            ControlFlow::Continue(())
        }

        fn pre_visit_expr(&mut self, value: &Expr) -> ControlFlow<Infallible> {
            if let Expr::Identifier(name) = value {
                self.0.push((normal(name), self.1));
            }
            ControlFlow::Continue(())
        }
    }

    let mut names = Names::default();
    let ControlFlow::Continue(()) = node.visit(&mut names);
    names.0
}

/// The bare names within subqueries that are values, where one may mean a column of the query outside.
#[derive(Default)]
pub(super) struct InSubqueries(pub Vec<String>);

impl VisitorMut for InSubqueries {
    type Break = Infallible;

    fn pre_visit_expr(&mut self, value: &mut Expr) -> ControlFlow<Infallible> {
        if let Expr::Subquery(subquery) | Expr::Exists { subquery, .. } | Expr::InSubquery { subquery, .. } =
            &*value
        {
            self.0.extend(bare_names(subquery).into_iter().map(|(name, _)| name));
        }
        ControlFlow::Continue(())
    }
}
