//! The `meter` step: reports of model calls in, a ledger of priced calls out.
//!
//! Its state is every report so far. An epoch merges all reports of the calls that it touches,
//! so the result cannot depend on the order in which they came.

mod columns;
mod dropped;
mod identity;
mod lineage;
mod merge;
mod price;
mod revise;
mod tables;
mod unmatched;

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::logical_expr::{ident, lit};
use schemars::JsonSchema;
use serde::Deserialize;
use weir_engine::config::OneOrMany;
use weir_engine::grants::{ACCOUNT, Lineage, Secrecy};
use weir_engine::ledger::ENTRY;
use weir_engine::operator::Codec;
use weir_engine::pipeline::{Planner, frame};
use weir_engine::{Edge, Finding, Output, Problem, Reference, Result, Step, View};

pub use self::columns::usage_columns;
use self::columns::{CONFLICT, KEY, ledger_schema, report_schema};
use self::lineage::TRACE;
use self::tables::{LedgerTable, ReportTable};
use crate::prices::{PriceBook, PricesConfig};

/// Gives one priced entry for each real call, however often it was reported. With several ranks it also gives `NAME_unmatched`: lower-ranked reports that have no globally unique id, and so are listed but not billed.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Meter {
    /// A table of model calls, or a list of them from the most trusted to the least. Tables in an inner list share a rank.
    input: OneOrMany<OneOrMany<String>>,
}

pub fn register_operators(codec: &mut Codec) {
    codec.register::<lineage::Supersede>();
    codec.register::<merge::Merge>();
    codec.register::<price::Price>();
    codec.register::<revise::Revise>();
    codec.register::<unmatched::Unmatched>();
}

/// What a total over `usage` should be read with.
pub fn findings() -> Vec<Finding> {
    let status = |status: &str| ident("price_status").eq(lit(status));
    let finding = |label, rows, incomplete| Finding { label, rows, incomplete };
    vec![
        finding("without a price, so not in the cost", status("unpriced"), true),
        finding("without reported usage, so not in the cost", status("no_usage"), true),
        finding("without a time, priced at current rates", status("estimated"), false),
        finding("without an id, known by place in the file", ident("call_id").is_null(), false),
        finding("reported under two accounts", ident("conflicting_account").is_not_null(), false),
    ]
}

/// Whether a row of `usage` lacks a cost, as SQL that counts such calls.
pub const UNPRICED_CALLS: &str = "sum(CASE WHEN cost IS NULL THEN calls ELSE 0 END)";

impl Meter {
    fn ranked(&self) -> impl Iterator<Item = (usize, &str)> {
        let ranks = self.input.0.iter().enumerate();
        ranks.flat_map(|(rank, tables)| tables.0.iter().map(move |table| (rank, table.as_str())))
    }

    /// An entry is one call, and its `account` pays for it, however the inputs came by that.
    fn lineage(&self, planner: &Planner<'_>) -> Lineage {
        let own = [ENTRY, KEY, CONFLICT, "price_status", "price_source", "origin", "line"];
        Lineage::declared(&ledger_schema(), |column| {
            let is_withheld = |(_, table)| planner.secrecy(table, column) == Some(Secrecy::Withheld);
            match own.contains(&column) || (column != ACCOUNT && self.ranked().any(is_withheld)) {
                true => Secrecy::Withheld,
                false => Secrecy::Own,
            }
        })
    }

    /// Adds the table of this epoch's reports, or of all of them if an input is recomputed.
    fn plan_reports(&self, planner: &mut Planner<'_>) -> Result<(String, Edge)> {
        let edges = self.ranked().map(|(_, table)| planner.edge(table)).collect::<Result<Vec<_>>>()?;
        let appends = edges.iter().all(|edge| *edge == Edge::Append);
        let (edge, view) = if appends { (Edge::Append, View::New) } else { (Edge::Replace, View::Current) };
        let inputs = self.ranked().map(|(rank, table)| Ok((rank, planner.read(table, view)?)));
        let identified = identity::identify(inputs.collect::<Result<_>>()?)?;
        self.ranked().try_for_each(|(rank, table)| dropped::check(planner, table, rank))?;
        let identified =
            planner.add(Output { suffix: ".inputs", private: true, ..Output::new(edge, identified) })?;

        let new = planner.read(&identified, View::New)?;
        let previous = appends.then(|| planner.own_past(".reports", report_schema()));
        let hidden_reads = previous.iter().chain([&new]).cloned().collect();
        let plan = frame("reports", Arc::new(ReportTable { new, previous }))?.build()?;
        let output = Output {
            suffix: ".reports",
            private: true,
            absorbs_repeats: appends,
            indexed: if appends { &[KEY, TRACE] } else { &[] },
            hidden_reads,
            ..Output::new(edge, plan)
        };
        Ok((planner.add(output)?, edge))
    }
}

#[async_trait]
impl Step for Meter {
    const TYPE: &'static str = "meter";

    fn inputs(&self) -> Result<Vec<Reference>> {
        let mut inputs: Vec<Reference> = Vec::new();
        for (rank, table) in self.ranked() {
            let place = Problem::default().under(rank).under("input");
            if inputs.iter().any(|input| input.table == table) {
                return Err(Problem { message: format!("`{table}` is listed twice"), ..place }
                    .help("remove one")
                    .into());
            }
            inputs.push(Reference { table: table.to_owned(), place });
        }
        if inputs.is_empty() || self.input.0.len() > 100 || self.input.0[0].0.is_empty() {
            let problem = Problem::new("`input` must name a table, or from 1 to 100 ranks of them");
            return Err(problem.under("input").help("input: calls").into());
        }
        Ok(inputs)
    }

    async fn plan(&self, planner: &mut Planner<'_>) -> Result<()> {
        let (prices, book) = planner.engine().section("prices", |prices: PricesConfig| {
            let book = PriceBook::new(&prices)?;
            Ok((prices, book))
        })?;
        let repriced = planner.remember("prices", book.fingerprint());
        let (reports, edge) = self.plan_reports(planner)?;
        let table = LedgerTable {
            new_reports: planner.read(&reports, View::New)?,
            previous_reports: (edge == Edge::Append).then(|| planner.own_past(".reports", report_schema())),
            previous_entries: planner.own_past("", ledger_schema()),
            every_call: repriced || edge == Edge::Replace,
            prices,
            book: Arc::new(book),
        };
        let reads = [&table.new_reports, &table.previous_entries].into_iter().chain(&table.previous_reports);
        let hidden_reads = reads.cloned().collect();
        let plan = frame("ledger", Arc::new(table))?.build()?;
        let ledger = Output::new(Edge::Ledger, plan);
        planner.add(Output { hidden_reads, findings: findings(), indexed: &[KEY], ..ledger })?;
        planner.declares("", self.lineage(planner));

        if self.input.0.len() > 1 {
            unmatched::plan(planner, &reports, edge)?;
        }
        Ok(())
    }
}
