//! One epoch's records as a table, whose rejects go to the quarantine before they are committed.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, Weak};

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::logical_expr::{Expr, TableType};
use weir_engine::operator::Plan;
use weir_engine::push_log::{Loss, Quarantine, Records};
use weir_engine::{Counts, Reject, Result, Tally, lock};

pub struct Pushed {
    pub source: String,
    pub decoded: Arc<dyn TableProvider>,
    /// The source holds them until they are committed.
    pub records: Weak<Vec<Records>>,
    pub losses: Vec<Loss>,
    pub quarantine: Arc<Mutex<Quarantine>>,
}

impl fmt::Debug for Pushed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pushed").field(&self.source).finish()
    }
}

impl Pushed {
    fn reject(&self, Loss { file, stream, records }: &Loss) -> Reject {
        let (first, last) = (*records.start(), *records.end());
        let cause =
            format!("the push log is damaged or missing here, and its records {first} to {last} are lost");
        let origin = file.display().to_string();
        tracing::error!("{origin}: {cause}");
        let source = self.source.clone();
        Reject { source, origin, line: first, stream: *stream, position: first, cause, items: None }
    }
}

fn keep(rejects: &[Reject], pieces: &[Records], quarantine: &Mutex<Quarantine>) -> Result<()> {
    let Some(stream) = pieces.first().map(|piece| piece.stream) else { return Ok(()) };
    let record = |reject: &Reject| {
        let is_earlier = |piece: &Records| piece.ends.last().is_some_and(|(last, _)| *last < reject.position);
        Some((reject.position, pieces.get(pieces.partition_point(is_earlier))?.get(reject.position)?))
    };
    let records: BTreeMap<_, _> =
        rejects.iter().filter(|reject| reject.stream == stream).filter_map(record).collect();
    lock(quarantine).keep(stream, &records)
}

#[async_trait]
impl TableProvider for Pushed {
    fn schema(&self) -> SchemaRef {
        self.decoded.schema()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> datafusion::common::Result<Plan> {
        let tally = Tally::of(&session.task_ctx());
        let (records, quarantine) = (Weak::clone(&self.records), Arc::clone(&self.quarantine));
        let watch = move |rejects: &[Reject]| {
            records.upgrade().map_or(Ok(()), |held| keep(rejects, &held, &quarantine))
        };
        tally.watch_rejects(&self.source, Arc::new(watch));
        if !self.losses.is_empty() {
            let lost = self.losses.len() as u64;
            let counts = Counts { records: lost, rejected: lost, ..Counts::default() };
            tally.report(
                &self.source,
                &counts,
                self.losses.iter().map(|loss| self.reject(loss)).collect(),
            )?;
        }
        self.decoded.scan(session, projection, filters, limit).await
    }
}
