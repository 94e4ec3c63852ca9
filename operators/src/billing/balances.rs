//! The `balances` step. A row keeps its period's totals, so an epoch reads only new rows and the
//! accounts that they touch.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::{RecordBatch, StringViewArray};
use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use datafusion::datasource::MemTable;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, ident, lit};
use datafusion::prelude::DataFrame;
use schemars::JsonSchema;
use serde::Deserialize;
use weir_engine::config::OneOrMany;
use weir_engine::grants::{Lineage, Secrecy};
use weir_engine::pipeline::{Planner, Slot, frame};
use weir_engine::store::fingerprint;
use weir_engine::{Edge, Error, Output, Problem, Reference, Result, Step, View, hidden};

use super::measure::{measure, project_for};
use super::{Account, AccountUsage, Alert, Balance, Month, Number, Rater, Record, Terms, Usage};
use crate::stateful::{Epoch, KEY, Keys, Recipe, Rows, names, output, scan, signed};

/// Keeps each account's spend, credit and state for each period in which it has usage, by the plans of `weir.yaml`. It also gives `NAME_alerts`, which gains one row when a spend reaches one of `billing.alert_at`.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Balances {
    /// The metered tables, under the names that meters know them by: `[usage, usage_events]`.
    input: OneOrMany<String>,
}

#[async_trait]
impl Step for Balances {
    const TYPE: &'static str = "balances";

    fn inputs(&self) -> Result<Vec<Reference>> {
        Ok(self.input.0.iter().map(|table| Reference::new(table, "input")).collect())
    }

    async fn plan(&self, planner: &mut Planner<'_>) -> Result<()> {
        let terms = Arc::new(Terms::load(planner.engine(), planner.session()).await?);
        let tables: BTreeSet<&str> = self.input.0.iter().map(String::as_str).collect();
        if let Some(missing) = terms.charged_tables().into_iter().find(|table| !tables.contains(table)) {
            let problem = Problem::new(format!("a plan charges for `{missing}`, which is not an input"));
            return Err(problem.under("input").help("give its step that name, and list it here").into());
        }
        let state = planner.session().state();
        let past = planner.own_past("", Balance::schema());
        let (mut inputs, mut reads) = (Vec::new(), vec![scan(&past)?]);
        for table in tables {
            let edge = planner.edge(table)?;
            let [new, previous, current] =
                [View::New, View::Previous, View::Current].map(|view| planner.read(table, view));
            let input =
                Input { table: table.to_owned(), edge, new: new?, previous: previous?, current: current? };
            for rows in [input.new_rows()?, scan(&input.current)?] {
                let rows = project_for(&terms, table, DataFrame::new(state.clone(), rows.build()?))?;
                reads.push(rows.into_unoptimized_plan().into());
            }
            inputs.push(input);
        }
        let thresholds = terms.billing.alert_at();
        let has_new_terms = planner.remember("terms", digest(&terms));
        let balances =
            output(Edge::Update, Balance::schema(), reads, Revised { terms, has_new_terms, inputs, past })?;
        let key = vec!["account".to_owned(), "period".to_owned()];
        let balances = planner.add(Output { indexed: &[KEY], key, recounts: true, ..balances })?;

        let new = scan(&planner.read(&balances, View::New)?)?;
        let alerts = output(Edge::Append, Alert::schema(), vec![new.clone()], Alerts { new, thresholds })?;
        planner.add(Output { suffix: "_alerts", ..alerts })?;

        // Amounts are in the customer's prices. The stored totals hold providers' costs.
        let secrecy = |name: &str| match name.starts_with(hidden::PREFIX) || name == "unpriced_calls" {
            true => Secrecy::Withheld,
            false => Secrecy::Own,
        };
        planner.declares("", Lineage::declared(&Balance::schema(), secrecy));
        planner.declares("_alerts", Lineage::declared(&Alert::schema(), secrecy));
        Ok(())
    }
}

fn digest(terms: &Terms) -> String {
    let plans = |account: &Account| Vec::from_iter(account.subscriptions.iter().map(|s| Arc::clone(&s.plan)));
    let plans: BTreeMap<_, _> =
        terms.accounts.values().flat_map(plans).map(|plan| (plan.name.clone(), plan)).collect();
    let mut text =
        format!("{:?}", (&terms.meters, plans, terms.billing.alert_at(), terms.billing.degrade_at()));
    for account in terms.accounts.values() {
        let subscriptions =
            account.subscriptions.iter().map(|s| (&s.plan.name, s.start, s.end, s.discount, s.budget));
        text += &format!(
            "{:?}",
            (&account.name, account.calendar, Vec::from_iter(subscriptions), &account.credits)
        );
    }
    fingerprint([text.as_str()])
}

struct Input {
    table: String,
    edge: Edge,
    new: Arc<Slot>,
    previous: Arc<Slot>,
    current: Arc<Slot>,
}

impl Input {
    fn new_rows(&self) -> Result<Rows> {
        let mut columns = names(&self.new.schema());
        columns.retain(|name| !name.starts_with(hidden::PREFIX));
        Ok(signed(scan(&self.new)?, self.edge, &columns)?)
    }

    /// Whether its new rows are all that it has, so that any earlier ones no longer count.
    fn starts_over(&self) -> bool {
        self.edge == Edge::Replace || (self.previous.is_empty() && !self.new.is_empty())
    }
}

fn run(epoch: Epoch<'_>, rows: Rows) -> Result<DataFrame> {
    let state = epoch.0.as_any().downcast_ref::<SessionState>();
    Ok(DataFrame::new(
        state.ok_or_else(|| Error::Internal("a foreign session".into()))?.clone(),
        rows.build()?,
    ))
}

fn in_memory(batch: RecordBatch) -> Result<Rows> {
    Ok(frame("rows", Arc::new(MemTable::try_new(batch.schema(), vec![vec![batch]])?))?)
}

struct Revised {
    terms: Arc<Terms>,
    has_new_terms: bool,
    inputs: Vec<Input>,
    past: Arc<Slot>,
}

#[async_trait]
impl Recipe for Revised {
    async fn rows(&self, epoch: Epoch<'_>) -> datafusion::common::Result<Option<Rows>> {
        let changes = self.changes(epoch).await?;
        Ok((!changes.is_empty()).then(|| in_memory(Balance::to_batch(&changes)?)).transpose()?)
    }
}

impl Revised {
    async fn changes(&self, epoch: Epoch<'_>) -> Result<Vec<Balance>> {
        let starts_over = self.has_new_terms || self.inputs.iter().any(Input::starts_over);
        let mut usage = match starts_over {
            true => self.measure(epoch, |input| Ok(scan(&input.current)?)).await?,
            false => self.measure(epoch, Input::new_rows).await?,
        };
        usage.accounts.retain(|name, _| self.terms.accounts.contains_key(name));
        let earlier = match starts_over {
            true => scan(&self.past)?,
            false if usage.accounts.is_empty() => return Ok(Vec::new()),
            false => {
                let keys = Arc::new(StringViewArray::from_iter_values(usage.accounts.keys()));
                let keys = in_memory(RecordBatch::try_from_iter([(KEY, keys as _)])?)?;
                Keys::of(epoch, keys).await?.find(&self.past)?
            }
        };
        let earlier = Balance::collect(run(epoch, earlier)?).await?;
        if !starts_over {
            self.add_earlier(epoch, &mut usage, &earlier).await?;
        }
        // A row stays once it has fired an alert, so that it cannot fire it again.
        let mut alerted = BTreeMap::<String, BTreeSet<Month>>::new();
        for row in earlier.iter().filter(|row| row.weir_reached > Number::ZERO) {
            if self.terms.accounts.contains_key(&row.account) {
                alerted.entry(row.account.clone()).or_default().extend(row.period.parse::<Month>().ok());
                usage.accounts.entry(row.account.clone()).or_default();
            }
        }
        let mut earlier: BTreeMap<_, _> =
            earlier.into_iter().map(|row| ((row.account.clone(), row.period.clone()), row)).collect();
        let mut changes = Vec::new();
        for (name, usage) in &usage.accounts {
            let rater = Rater { terms: &self.terms, account: &self.terms.accounts[name], usage };
            for mut row in Balance::all(&rater, alerted.remove(name).unwrap_or_default())? {
                let old = earlier.remove(&(row.account.clone(), row.period.clone()));
                old.iter().for_each(|old| row.follow(old));
                let is_same = |old: &Balance| {
                    row == Balance { weir_entry: None, weir_reached_before: old.weir_reached, ..old.clone() }
                };
                if !old.as_ref().is_some_and(is_same) {
                    changes.extend(old.map(|old| Balance { weir_sign: -1, ..old }));
                    changes.push(row);
                }
            }
        }
        changes.extend(earlier.into_values().map(|old| Balance { weir_sign: -1, ..old }));
        Ok(changes)
    }

    async fn measure(&self, epoch: Epoch<'_>, rows: impl Fn(&Input) -> Result<Rows>) -> Result<Usage> {
        let mut usage = Usage::default();
        for input in &self.inputs {
            usage.merge(measure(&self.terms, &input.table, run(epoch, rows(input)?)?).await?);
        }
        Ok(usage)
    }

    /// Turns what this epoch adds into all that the accounts have.
    async fn add_earlier(&self, epoch: Epoch<'_>, usage: &mut Usage, earlier: &[Balance]) -> Result<()> {
        for row in earlier {
            let damaged = |error| Error::Internal(format!("a balance is damaged: {error}"));
            let stretches = serde_json::from_str(&row.weir_usage).map_err(damaged)?;
            let stored = AccountUsage { stretches, ..AccountUsage::default() };
            usage.accounts.entry(row.account.clone()).or_default().merge(stored);
        }
        let spoilt: Vec<Expr> =
            usage.accounts.extract_if(.., |_, own| own.needs_recount).map(|(name, _)| lit(name)).collect();
        if !spoilt.is_empty() {
            let theirs = ident("account").in_list(spoilt, false);
            let mut counted =
                self.measure(epoch, |input| Ok(scan(&input.current)?.filter(theirs.clone())?)).await?;
            // The other party to a conflict appears there too.
            counted.accounts.retain(|_, own| own.counts((i64::MIN, i64::MAX)).rows > 0);
            usage.accounts.append(&mut counted.accounts);
        }
        Ok(())
    }
}

struct Alerts {
    new: Rows,
    thresholds: Vec<Number>,
}

#[async_trait]
impl Recipe for Alerts {
    async fn rows(&self, epoch: Epoch<'_>) -> datafusion::common::Result<Option<Rows>> {
        let has_risen = ident("weir_reached").gt(ident("weir_reached_before"));
        let risen = self.new.clone().filter(ident(hidden::SIGN).gt(lit(0i64)).and(has_risen))?;
        let mut alerts = Vec::new();
        for row in Balance::collect(run(epoch, risen)?).await? {
            let passed = self
                .thresholds
                .iter()
                .filter(|at| row.weir_reached_before < **at && **at <= row.weir_reached);
            alerts.extend(passed.map(|threshold| Alert {
                account: row.account.clone(),
                period: row.period.clone(),
                threshold: *threshold,
                currency: row.currency.clone(),
                spend: row.spend,
                budget: row.budget.unwrap_or_default(),
                state: row.state.clone(),
            }));
        }
        Ok((!alerts.is_empty()).then(|| in_memory(Alert::to_batch(&alerts)?)).transpose()?)
    }
}
