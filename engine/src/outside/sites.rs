//! Finds a statement's calls of table functions, and gives each a name of its own.
//!
//! DataFusion compares scans by name alone, and would take two subqueries over `file('a')` and
//! `file('b')` for the same one.

use std::collections::HashMap;
use std::convert::Infallible;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use datafusion::catalog::TableProvider;
use datafusion::common::ScalarValue;
use datafusion::execution::SessionState;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{
    self, FunctionArg, FunctionArgExpr, Ident, ObjectName, TableFactor, VisitorMut,
};

use super::call::{Call, evaluate};
use super::{ConnectionFunction, Reach, as_query_error};
use crate::{Engine, Error, Principal, Problem, Result, lock};

const MOST_CALLS: usize = 64;

/// One call of a function over a connection.
pub(super) struct Site {
    pub name: String,
    pub function: ConnectionFunction,
    engine: Engine,
    within: (usize, usize),
    /// Each with its name, if it was given by name.
    arguments: Vec<(Option<String>, ScalarValue)>,
}

struct Finder<'a> {
    state: &'a mut SessionState,
    engine: &'a Engine,
    may_name_files: bool,
    counts: HashMap<String, usize>,
    found: Vec<(Site, Vec<FunctionArg>)>,
}

impl VisitorMut for Finder<'_> {
    type Break = Infallible;

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Infallible> {
        match factor {
            TableFactor::Table { name, args: Some(given), .. } => self.rename(name, &mut given.args),
            TableFactor::Function { name, args, .. } => self.rename(name, args),
            _ => {}
        }
        ControlFlow::Continue(())
    }
}

impl Finder<'_> {
    fn rename(&mut self, written: &mut ObjectName, arguments: &mut Vec<FunctionArg>) {
        let Some(word) = written.0.last().and_then(|part| part.as_ident()) else { return };
        let (function, start) = (word.value.to_lowercase(), word.span.start);
        let count = self.counts.entry(function.clone()).and_modify(|count| *count += 1).or_insert(1);
        let name = if *count == 1 { function.clone() } else { format!("{function}#{count}") };
        let registry = self.engine.registry();
        let of_path = registry.path_functions.get(function.as_str()).filter(|_| self.may_name_files);
        if let Some(function) = registry.connection_functions.get(function.as_str()).or(of_path).cloned() {
            let (engine, within) = (self.engine.clone(), (start.line as usize, start.column as usize));
            let site = Site { name: name.clone(), function, engine, within, arguments: Vec::new() };
            self.found.push((site, std::mem::take(arguments)));
        } else if let Some(known) = self.state.table_functions().get(&function) {
            let known = Arc::clone(known.function());
            self.state.register_udtf(&name, known);
        } else {
            return;
        }
        *written = Ident::with_span(word.span, name).into();
    }
}

pub(super) async fn find(
    state: &mut SessionState,
    reach: &Reach,
    statement: &mut Statement,
) -> Result<Vec<Site>> {
    let may_name_files = state.config().get_extension::<Principal>().is_some_and(|who| who.may_name_files);
    let mut finder =
        Finder { state, engine: &reach.engine, may_name_files, counts: HashMap::new(), found: Vec::new() };
    let ControlFlow::Continue(()) = super::names::walk(statement, &mut finder);
    let (found, mut sites) = (finder.found, Vec::new());
    if found.len() > MOST_CALLS {
        return Err(Problem::new(format!("a query can call connections at most {MOST_CALLS} times")).into());
    }
    for (mut site, written) in found {
        for argument in written {
            let (name, value) = parts(argument).map_err(|error| site.place(error))?;
            site.arguments.push((name, evaluate(state, value).await.map_err(|error| site.place(error))?));
        }
        let names_path = reach.engine.registry().path_functions.contains_key(site.function.name);
        let check = |call: Call| if names_path { Ok(()) } else { reach.check(&call.connection) };
        site.call(&[]).and_then(check).map_err(|error| site.place(error))?;
        sites.push(site);
    }
    Ok(sites)
}

fn parts(argument: FunctionArg) -> Result<(Option<String>, ast::Expr)> {
    match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(value)) => Ok((None, value)),
        FunctionArg::Named { name, arg: FunctionArgExpr::Expr(value), .. } => {
            Ok((Some(name.value.to_lowercase()), value))
        }
        other => Err(Problem::new(format!("`{other}` is not an argument")).into()),
    }
}

impl Site {
    fn call(&self, labels: &[String]) -> Result<Call> {
        let placed = self.arguments.iter().filter(|(name, _)| name.is_none()).map(|(_, value)| value.clone());
        let named = self.arguments.iter().filter_map(|(name, value)| Some((name.clone()?, value.clone())));
        let mut call = Call {
            engine: self.engine.clone(),
            connection: String::new(),
            labels: labels.to_vec(),
            placed: placed.collect(),
            named: Arc::new(Mutex::new(named.collect())),
        };
        if !self.function.arguments.contains(&call.placed.len()) {
            let (name, count) = (self.function.name, call.placed.len());
            return Err(Problem::new(format!("{name}() does not take {count} arguments")).into());
        }
        call.connection = call.required(call.text(0)?, 0)?;
        Ok(call)
    }

    pub async fn table(&self, labels: &[String]) -> Result<Arc<dyn TableProvider>> {
        let call = self.call(labels)?;
        let unread = Arc::clone(&call.named);
        let table = (self.function.table)(call).await.map_err(|error| self.place(error))?;
        match lock(&unread).first() {
            Some((name, _)) => {
                let problem =
                    Problem::new(format!("{}() has no argument named `{name}`", self.function.name));
                Err(self.place(problem.into()))
            }
            None => Ok(table),
        }
    }

    fn place(&self, error: Error) -> Error {
        let Error::Config(problems) = error else { return as_query_error(error).into() };
        let place = |problem: Problem| Problem {
            key: Vec::new(),
            within: Some(self.within),
            help: problem.help.or_else(|| Some(format!("write {}", self.function.usage))),
            message: problem.message,
        };
        Error::Config(problems.into_iter().map(place).collect())
    }
}
