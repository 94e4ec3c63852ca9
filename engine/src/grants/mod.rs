//! What a principal sees of the stored tables.

mod lineage;
mod trace;
mod view;

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::catalog::TableProvider;

pub use self::lineage::{Lineage, Secrecy};
pub(crate) use self::trace::trace;
use self::view::Screened;
use crate::store::ShownTable;

/// The column that says whose a row is.
pub const ACCOUNT: &str = "account";

/// Who a session is for.
#[derive(Debug, Clone, Default)]
pub struct Principal {
    /// `None` grants every table.
    pub tables: Option<BTreeSet<String>>,
    /// Tables that are not granted, even by `None`.
    pub except: BTreeSet<String>,
    /// Narrows every table to this account's rows, and to the columns disclosed to it.
    pub account: Option<String>,
    /// Also opens every connection, since whoever may name files can read their secrets.
    pub may_name_files: bool,
    pub connections: BTreeSet<String>,
    /// Keeps files out of plans, at some cost in speed. An account's scans are always so.
    pub opaque_scans: bool,
}

impl Principal {
    /// The user who started the process.
    pub fn local() -> Self {
        Self { may_name_files: true, ..Self::default() }
    }

    pub(crate) fn may_reach(&self, connection: &str) -> bool {
        self.account.is_none() && (self.may_name_files || self.connections.contains(connection))
    }

    /// `None` if the table does not exist for this principal.
    pub(crate) fn view(&self, table: &ShownTable) -> Option<Arc<dyn TableProvider>> {
        let is_granted = self.tables.as_ref().is_none_or(|granted| granted.contains(&table.name));
        if !is_granted || self.except.contains(&table.name) {
            return None;
        }
        match (&self.account, &table.account_column) {
            (None, _) if self.opaque_scans => Some(Arc::new(Screened::whole(table))),
            (None, _) => Some(Arc::clone(&table.rows)),
            (Some(account), Some(column)) if table.disclosed.contains(column) => {
                Some(Arc::new(Screened::for_account(table, column, account)))
            }
            (Some(_), _) => None,
        }
    }
}
