//! From a client's SQL to a plan that only reads.

use std::collections::HashMap;
use std::ops::ControlFlow;

use arrow::datatypes::{DataType, Field, Fields, Schema, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::prelude::SQLOptions;
use datafusion::sql::parser::{DFParserBuilder, Statement};
use datafusion::sql::sqlparser::ast::{self, Visit, Visitor};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use tonic::Status;

use super::failure::status;
use super::plain;
use crate::query;

pub const MAX_SQL_BYTES: usize = 1 << 20;
/// Planning cannot be interrupted, and its time and stack grow with these.
const MAX_WORDS: usize = 20_000;
const MAX_JOINS: usize = 256;
const MAX_DEPTH: usize = 256;
const MAX_NODES: usize = 2_000;

const COMBINING: [Keyword; 4] = [Keyword::JOIN, Keyword::UNION, Keyword::EXCEPT, Keyword::INTERSECT];
pub const READ_ONLY: &str = "remote SQL only reads: it cannot write, define anything or change a setting";

/// Values by position, each also under its name if that is not empty.
pub type Parameters = Vec<(String, ScalarValue)>;

fn too_large(what: String) -> Status {
    Status::out_of_range(format!("the query is too large: it has more than {what}"))
}

pub fn parse(text: &str) -> Result<Statement, Status> {
    if text.len() > MAX_SQL_BYTES {
        return Err(too_large("1 MiB of text".into()));
    }
    let mistaken = |error| status(query::mistake(text, error));
    let tokens = Tokenizer::new(&GenericDialect, text).tokenize_with_location();
    let mut tokens = tokens.map_err(|error| mistaken(ParserError::from(error).into()))?;
    let (mut words, mut joins, mut marks) = (0, 0, 0);
    for token in tokens.iter_mut().map(|token| &mut token.token) {
        match token {
            // JDBC and ADBC write `?` where DataFusion wants `$1`.
            Token::Placeholder(mark) if mark == "?" => {
                marks += 1;
                *mark = format!("${marks}");
            }
            Token::Whitespace(_) | Token::Comma | Token::Number(..) | Token::SingleQuotedString(_) => {}
            Token::Word(word) if COMBINING.contains(&word.keyword) => joins += 1,
            _ => words += 1,
        }
    }
    if words > MAX_WORDS {
        return Err(too_large(format!("{MAX_WORDS} names and operators")));
    }
    if joins > MAX_JOINS {
        return Err(too_large(format!("{MAX_JOINS} joins and unions")));
    }
    let statements = DFParserBuilder::new(tokens).build().and_then(|mut parser| parser.parse_statements());
    let mut statements = statements.map_err(mistaken)?;
    match (statements.pop_front(), statements.is_empty()) {
        (Some(statement), true) => check(&statement).map(|()| statement),
        (Some(_), false) => Err(Status::invalid_argument("send one statement at a time")),
        (None, _) => Err(Status::invalid_argument("the query is empty")),
    }
}

/// Measures a statement before DataFusion sees it.
#[derive(Default)]
struct Extent {
    depth: usize,
    /// For each query that is open, how many scans it unfolds to so far.
    scans: Vec<usize>,
    /// The same for each `WITH` table. Each can use the one before twice, so a short text can be vast.
    defined: HashMap<String, usize>,
    names: HashMap<*const ast::Query, String>,
}

impl Extent {
    fn count(&mut self, more: usize) -> ControlFlow<String> {
        let Some(scans) = self.scans.last_mut() else { return ControlFlow::Continue(()) };
        *scans += more;
        match *scans > MAX_NODES {
            true => ControlFlow::Break(format!("{MAX_NODES} steps in its plan")),
            false => ControlFlow::Continue(()),
        }
    }
}

impl Visitor for Extent {
    type Break = String;

    fn pre_visit_expr(&mut self, _: &ast::Expr) -> ControlFlow<String> {
        self.depth += 1;
        match self.depth > MAX_DEPTH {
            true => ControlFlow::Break(format!("{MAX_DEPTH} levels of expressions")),
            false => ControlFlow::Continue(()),
        }
    }

    fn post_visit_expr(&mut self, _: &ast::Expr) -> ControlFlow<String> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }

    fn pre_visit_query(&mut self, query: &ast::Query) -> ControlFlow<String> {
        for table in query.with.iter().flat_map(|with| &with.cte_tables) {
            self.names.insert(&raw const *table.query, table.alias.name.value.to_lowercase());
        }
        self.scans.push(0);
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &ast::Query) -> ControlFlow<String> {
        let scans = self.scans.pop().unwrap_or_default().max(1);
        if let Some(name) = self.names.remove(&std::ptr::from_ref(query)) {
            let known = self.defined.entry(name).or_default();
            *known = scans.max(*known);
        }
        self.count(scans)
    }

    fn pre_visit_relation(&mut self, table: &ast::ObjectName) -> ControlFlow<String> {
        // DataFusion knows a `WITH` table by its dotted text, however that is quoted.
        let parts = table.0.iter().filter_map(|part| Some(part.as_ident()?.value.to_lowercase()));
        self.count(self.defined.get(&Vec::from_iter(parts).join(".")).copied().unwrap_or(1))
    }
}

fn check(statement: &Statement) -> Result<(), Status> {
    match statement {
        Statement::Explain(explain) => check(&explain.statement),
        Statement::Statement(statement) => match statement.visit(&mut Extent::default()) {
            ControlFlow::Break(limit) => Err(too_large(limit)),
            ControlFlow::Continue(()) => Ok(()),
        },
        _ => Err(Status::permission_denied(READ_ONLY)),
    }
}

/// Making the plan has no effects, and one that would have some is never returned.
pub async fn plan(state: &SessionState, text: &str, statement: Statement) -> Result<LogicalPlan, Status> {
    let plan = query::logical_plan(state, text, statement).await.map_err(status)?;
    let mut nodes = 0;
    let counted = plan.apply_with_subqueries(|_| {
        nodes += 1;
        Ok(if nodes > MAX_NODES { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    });
    if counted.map_err(status)? == TreeNodeRecursion::Stop {
        return Err(too_large(format!("{MAX_NODES} steps in its plan")));
    }
    let reading = SQLOptions::new().with_allow_ddl(false).with_allow_dml(false).with_allow_statements(false);
    reading.verify_plan(&plan).map_err(|_| Status::permission_denied(READ_ONLY))?;
    Ok(plan)
}

/// In their order. One whose type the query does not tell is text.
pub fn parameters(plan: &LogicalPlan) -> Result<Schema, Status> {
    let mut types = plan.get_parameter_types().map_err(status)?;
    let limits = plan.apply_with_subqueries(|node| {
        if let LogicalPlan::Limit(limit) = node {
            for count in limit.skip.iter().chain(&limit.fetch) {
                if let Expr::Placeholder(mark) = &**count {
                    types.insert(mark.id.clone(), Some(DataType::Int64));
                }
            }
        }
        Ok(TreeNodeRecursion::Continue)
    });
    let mut types = limits.map(|_| Vec::from_iter(types)).map_err(status)?;
    types.sort_by_key(|(name, _)| (name.len(), name.clone()));
    let field = |(name, kind): (String, Option<DataType>)| {
        let kind = match kind {
            None | Some(DataType::Null) => DataType::Utf8,
            // Arrow's JDBC driver sends milliseconds, whatever unit it is asked for.
            Some(DataType::Timestamp(_, zone)) => DataType::Timestamp(TimeUnit::Millisecond, zone),
            Some(other) => plain::kind(&other),
        };
        Field::new(name, kind, true)
    };
    Ok(Schema::new(types.into_iter().map(field).collect::<Fields>()))
}

pub fn bind(plan: LogicalPlan, given: &Parameters) -> Result<LogicalPlan, Status> {
    let wanted = plan.get_parameter_names().map_err(status)?;
    if wanted.len() != given.len() {
        let message = format!("the query has {} parameters, and {} were given", wanted.len(), given.len());
        return Err(Status::invalid_argument(message));
    }
    if wanted.is_empty() {
        return Ok(plan);
    }
    let named = given.iter().map(|(name, value)| (name.trim_start_matches('$').to_owned(), value.clone()));
    let numbered =
        given.iter().zip(1_usize..).map(|((_, value), number)| (number.to_string(), value.clone()));
    plan.with_param_values(named.chain(numbered).collect::<HashMap<_, _>>()).map_err(status)
}
