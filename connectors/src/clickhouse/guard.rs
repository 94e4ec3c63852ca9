//! Keeps a caller's query from naming files, URLs and other servers.
//!
//! `readonly=1` is not enough: it leaves the scalar `file()` open, and a user whose profile has
//! `readonly=2` cannot ask for it. So the server parses the query, and its tree is checked first.

use weir_engine::{Error, Problem, Result};

use super::server::Server;

/// What `readonly=1` closes, and `eval`, whose query is text. `format` reads only its own arguments.
const CLOSED: &str = "SELECT lower(name) FROM system.table_functions \
    WHERE (NOT allow_readonly AND name != 'format') OR name IN ('file', 'eval')";

pub async fn check(server: &Server, sql: &str) -> Result<()> {
    let explain = format!("EXPLAIN AST {sql}");
    let (tree, closed) = futures::try_join!(server.rows::<1>(&explain), server.rows::<1>(CLOSED))?;
    if !tree.first().is_some_and(|[root]| root.starts_with("Select")) {
        return Err(Problem::new("the query must be one SELECT").into());
    }
    for [node] in &tree {
        let mut words = node.split_whitespace();
        let refusal = match (words.next(), words.next()) {
            (Some("Function"), Some(name)) if closed.contains(&[name.to_lowercase()]) => {
                Problem::new(format!("{name}() is not allowed in a read-only ClickHouse query"))
                    .help("create a table or view for it in ClickHouse, and read that")
            }
            // In a subquery the server would drop them, and say nothing.
            (Some("Set"), _) => Problem::new("a read-only ClickHouse query cannot have SETTINGS")
                .help("put them under `settings` in the connection"),
            _ => continue,
        };
        return Err(Error::from(refusal));
    }
    Ok(())
}
