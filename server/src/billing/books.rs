//! What is kept for good, and the commands that add to it.

use std::collections::BTreeSet;

use datafusion::logical_expr::lit;
use weir_engine::store::{Journal, Store};
use weir_engine::{Engine, Error, Result};
use weir_operators::billing::{Instant, Invoice, Line, Month, Number, Record, kind};
use weir_operators::record;

use super::{Cause, Desk, Document, Draft, credit_note};

pub const INVOICES: &str = "invoices";
pub const LINES: &str = "invoice_lines";
pub(super) const WAIVERS: &str = "bill_waivers";
pub(super) const CLOSINGS: &str = "bill_closings";

record! {
    pub struct Closing {
        /// Whose period was closed.
        account: String,
        /// The month in which it starts.
        period: String,
        /// Its invoice. Null if there was nothing to bill.
        number: Option<String>,
        /// The account's currency.
        currency: String,
        /// Counts the account's closings, from 1.
        turn: i64,
        /// A digest of the terms that its closed periods were rated by.
        terms: String,
        /// Each billed table's pipeline, epoch and rows at the time, as JSON.
        pins: String,
    }
}

record! {
    pub struct Waiver {
        /// The blocker that was accepted.
        cause: String,
        /// Null for every account.
        account: Option<String>,
        /// Where the rows fall. Null for rows that may fall anywhere.
        period: Option<String>,
        /// How many there were.
        rows: i64,
        /// Why they were accepted.
        reason: String,
        /// The user who ran the command.
        waived_by: Option<String>,
        /// When.
        waived_at: Instant,
    }
}

/// The right to issue documents, and a snapshot that has all earlier ones.
pub struct Books {
    pub desk: Desk,
    journal: Journal,
    store: Store,
}

impl Books {
    pub async fn open(engine: &Engine, store: &Store) -> Result<Self> {
        if !store.exists()? {
            return Err(Error::Refused(format!("no pipeline has run in {}", store.root().display())));
        }
        let journal = Journal::open(store, "books")?.disclosing(&[INVOICES, LINES]);
        Ok(Self { desk: Desk::open(engine, store).await?, journal, store: store.clone() })
    }

    /// Issues the invoices of every account that is neither closed nor blocked.
    pub async fn close(mut self, month: Month, accounts: &[String]) -> Result<Draft> {
        let mut draft = Draft::new(&self.desk, &self.store, month, accounts).await?;
        draft.documents.retain(|document| !draft.blocked.contains_key(&document.invoice.account));
        if draft.closings.is_empty() {
            return Ok(draft);
        }
        let issued = self.count(kind::INVOICE).await?;
        // Both lists are in the order of their accounts.
        let mut closings = draft.closings.iter_mut();
        for (index, document) in draft.documents.iter_mut().enumerate() {
            document.give_number(self.desk.terms.billing.invoice_prefix(), issued + index + 1);
            if let Some(closing) = closings.find(|closing| closing.account == document.invoice.account) {
                closing.number = Some(document.invoice.number.clone());
            }
        }
        for table in self.desk.billed_tables()?.values() {
            self.journal.protect(&table.manifest().pipeline);
        }
        self.commit(&draft.documents, &draft.closings, &[])?;
        Ok(draft)
    }

    /// Accepts whatever blocks `month` for `cause` at this moment.
    pub async fn waive(
        mut self,
        month: Month,
        cause: Cause,
        accounts: &[String],
        reason: &str,
    ) -> Result<Vec<Waiver>> {
        let draft = Draft::new(&self.desk, &self.store, month, accounts).await?;
        let is_for_all = accounts.is_empty() && cause.is_shared();
        let mut waived = BTreeSet::new();
        for (account, blockers) in &draft.blocked {
            let account = Some(account).filter(|_| !is_for_all);
            waived.extend(blockers.iter().filter(|b| b.cause == cause).map(|b| (account, b.month, b.rows)));
        }
        let (waived_at, waived_by) = (Instant::now(), std::env::var("USER").ok());
        let record = |(account, month, rows): (Option<&String>, Option<Month>, i64)| Waiver {
            cause: cause.to_string(),
            account: account.cloned(),
            period: month.map(|month| month.to_string()),
            rows,
            reason: reason.to_owned(),
            waived_by: waived_by.clone(),
            waived_at,
        };
        let waivers: Vec<Waiver> = waived.into_iter().map(record).collect();
        if !waivers.is_empty() {
            self.commit(&[], &[], &waivers)?;
        }
        Ok(waivers)
    }

    /// Gives back `amount` of an invoice's subtotal, or all that is left. Also tells whether the note is new.
    pub async fn credit(
        mut self,
        number: &str,
        amount: Option<Number>,
        reason: &str,
    ) -> Result<(Invoice, bool)> {
        let invoice = self.desk.invoice(number).await?;
        let earlier = credit_note::notes_for(&self.desk, number).await?;
        let is_same = |note: &&Invoice| {
            note.note.as_deref() == Some(reason) && amount.is_none_or(|amount| note.subtotal == -amount)
        };
        let is_spent = invoice.subtotal + earlier.iter().map(|note| note.subtotal).sum() == Number::ZERO;
        if let Some(same) = earlier.iter().find(is_same).filter(|_| amount.is_some() || is_spent) {
            return Ok((same.clone(), false));
        }
        let mut note = credit_note::draft(invoice, &earlier, amount, reason)?;
        note.give_number(
            self.desk.terms.billing.credit_note_prefix(),
            self.count(kind::CREDIT_NOTE).await? + 1,
        );
        self.commit(std::slice::from_ref(&note), &[], &[])?;
        Ok((note.invoice, true))
    }

    async fn count(&self, kind: &str) -> Result<usize> {
        if self.desk.snapshot.stored(CLOSINGS).is_none() {
            return Ok(0);
        }
        let of_kind = datafusion::logical_expr::ident("kind").eq(lit(kind));
        Ok(self.desk.table(INVOICES).await?.filter(of_kind)?.count().await?)
    }

    fn commit(&mut self, documents: &[Document], closings: &[Closing], waivers: &[Waiver]) -> Result<()> {
        self.journal.append(&[
            (INVOICES, Invoice::to_batch(documents.iter().map(|document| &document.invoice))?),
            (LINES, Line::to_batch(documents.iter().flat_map(|document| &document.lines))?),
            (CLOSINGS, Closing::to_batch(closings)?),
            (WAIVERS, Waiver::to_batch(waivers)?),
        ])
    }
}
