//! `weir serve`, driven by real clients. The cases are Python, in `cli/tests/serve`.

use crate::support::python_cases;

#[track_caller]
fn passes(module: &str) {
    python_cases("serve", module);
}

#[test]
fn adbc_jdbc_http_and_the_shell_query_a_server() {
    passes("test_clients");
}

#[test]
fn a_token_gets_what_it_is_granted_and_no_more() {
    passes("test_access");
}

#[test]
fn an_account_sees_only_columns_of_known_lineage() {
    passes("test_lineage");
}

#[test]
fn ingested_rows_are_durable_and_confined_to_their_account() {
    passes("test_ingest");
}

#[test]
fn no_query_or_pipeline_harms_the_others() {
    passes("test_limits");
}

#[test]
fn a_connection_is_reached_only_with_its_grant() {
    passes("test_connections");
}
