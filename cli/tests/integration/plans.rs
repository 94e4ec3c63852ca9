//! Plans and sessions, through the library.

use arrow::util::pretty::pretty_format_batches;
use datafusion::physical_plan::{collect, displayable};
use datafusion::prelude::SessionContext;
use datafusion_proto::bytes::{
    physical_plan_from_bytes_with_extension_codec, physical_plan_to_bytes_with_extension_codec,
};
use weir_engine::store::{Snapshot, Store};
use weir_engine::{Engine, Principal};

use crate::support::{METERING, Sandbox, call, repository};

fn engine() -> Engine {
    Engine::new(weir_server::registry(), None, None).unwrap()
}

/// Returns the plan as text, having shown that another session runs its bytes to the same rows.
pub async fn round_trip(session: &SessionContext, settings: Option<&std::path::Path>, query: &str) -> String {
    let plan = session.sql(query).await.unwrap().create_physical_plan().await.unwrap();
    let shown = displayable(plan.as_ref()).indent(false).to_string();
    let elsewhere = Engine::new(weir_server::registry(), settings, None).unwrap();
    let codec = &elsewhere.registry().codec;
    let bytes = physical_plan_to_bytes_with_extension_codec(std::sync::Arc::clone(&plan), codec).unwrap();
    let context = elsewhere.session(&Principal::local(), Snapshot::default()).unwrap().task_ctx();
    let decoded = physical_plan_from_bytes_with_extension_codec(&bytes, &context, codec).unwrap();
    let (here, there) =
        (collect(plan, session.task_ctx()).await.unwrap(), collect(decoded, context).await.unwrap());
    assert!(here.iter().any(|batch| batch.num_rows() > 0));
    assert_eq!(
        pretty_format_batches(&here).unwrap().to_string(),
        pretty_format_batches(&there).unwrap().to_string()
    );
    shown
}

#[tokio::test(flavor = "multi_thread")]
async fn the_metering_plan_survives_datafusion_proto() {
    let session = engine().session(&Principal::local(), Snapshot::default()).unwrap();
    let samples = repository().join("pipelines/samples/usage");
    let query = format!(
        "SELECT account, model, window_start(event_time, '1d', 'Europe/Paris'), sum(calls), sum(cost) \
         FROM usage('{}') GROUP BY 1, 2, 3 ORDER BY 1, 2, 3",
        samples.display()
    );
    let plan = round_trip(&session, None, &query).await;
    assert!(["SupersedeExec", "MergeExec", "PriceExec"].iter().all(|node| plan.contains(node)), "{plan}");
    for unread in ["messages", "response", "session_id"] {
        assert!(!plan.contains(unread), "{unread} is decoded in\n{plan}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_session_holds_only_what_its_principal_is_granted() {
    let sandbox = Sandbox::with(METERING);
    for output in [1, 2] {
        sandbox.append("logs/a.jsonl", &call(1, "acme", output));
        sandbox.run().exits(0);
    }
    let principal = Principal { tables: Some(["usage".to_owned()].into()), ..Principal::default() };
    let session =
        engine().session(&principal, Store::new(sandbox.path(".weir")).snapshot().unwrap()).unwrap();
    assert!(round_trip(&session, None, "SELECT output_tokens FROM usage").await.contains("StandingExec"));
    for refused in ["usage_ledger", "rejects", "file('p.yaml')", "usage('logs')"] {
        let error = session.sql(&format!("SELECT * FROM {refused}")).await.unwrap_err();
        assert!(error.to_string().contains("not found"), "{refused}: {error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_query_keeps_its_snapshot_while_a_run_replaces_the_table() {
    let sandbox = Sandbox::with(METERING);
    sandbox.write("logs/a.jsonl", call(1, "acme", 1));
    sandbox.run().exits(0);
    let session =
        engine().session(&Principal::local(), Store::new(sandbox.path(".weir")).snapshot().unwrap()).unwrap();
    sandbox.append("logs/a.jsonl", &call(2, "acme", 1));
    sandbox.weir(&["run", "p.yaml", "--fresh"]).exits(0);
    let rows = session.sql("SELECT call_id FROM usage").await.unwrap().collect().await.unwrap();
    assert_eq!(rows.iter().map(|batch| batch.num_rows()).sum::<usize>(), 1);
}
