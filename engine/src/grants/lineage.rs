//! What each column of a table may reveal to the account that a row belongs to.

use std::collections::{BTreeMap, BTreeSet};

use arrow::datatypes::Schema;

use super::ACCOUNT;

/// A source's places name the server's files and count everyone's records. Raw responses and
/// attributes can state a cost.
const WITHHELD_COLUMNS: [&str; 6] = ["origin", "line", "stream", "position", "response", "attributes"];
const WITHHELD_WORDS: [&str; 6] = ["price", "prices", "rate", "rates", "margin", "spend"];

/// What a value was made from. One made from several is as secret as the most secret of them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Secrecy {
    /// Only the rows of its own account.
    Own,
    /// A table that has no accounts.
    Reference,
    /// Rows of other accounts.
    Foreign,
    /// What providers charge, the server's own details, or something unknown.
    Withheld,
}

/// The default reveals nothing.
#[derive(Debug, Clone, Default)]
pub struct Lineage {
    /// A column that is not listed is withheld.
    pub(super) columns: BTreeMap<String, Secrecy>,
    /// What decides which rows there are. `None` if that is not known.
    pub(super) rows: Option<Secrecy>,
    /// Whether no account's rows went into it.
    pub(super) is_reference: bool,
}

/// A cost that is computed from constants has no other trace than its name.
pub(super) fn by_name(name: &str) -> Secrecy {
    if name.to_lowercase().contains("cost") { Secrecy::Withheld } else { Secrecy::Own }
}

impl Lineage {
    /// For rows that each stand for one account alone, with a step's word for each column.
    pub fn declared(schema: &Schema, secrecy: impl Fn(&str) -> Secrecy) -> Self {
        let names = schema.fields().iter().map(|field| field.name());
        Self {
            columns: names.map(|name| (name.clone(), secrecy(name).max(by_name(name)))).collect(),
            rows: Some(Secrecy::Own),
            is_reference: schema.column_with_name(ACCOUNT).is_none(),
        }
    }

    /// For records from outside, of which only the columns' names are known.
    pub(crate) fn of_records(schema: &Schema) -> Self {
        Self::declared(schema, |name| {
            let name = name.to_lowercase();
            let mut words = name.split(|c: char| !c.is_alphabetic());
            match WITHHELD_COLUMNS.contains(&&*name) || words.any(|word| WITHHELD_WORDS.contains(&word)) {
                true => Secrecy::Withheld,
                false => Secrecy::Own,
            }
        })
    }

    /// For another pipeline's table, of which the manifest says only what is disclosed.
    pub(crate) fn of_stored(schema: &Schema, disclosed: &BTreeSet<String>) -> Self {
        let secrecy = |name: &str| if disclosed.contains(name) { Secrecy::Own } else { Secrecy::Withheld };
        match disclosed.is_empty() {
            true => Self::default(),
            false => Self::declared(schema, secrecy),
        }
    }

    pub fn column(&self, name: &str) -> Secrecy {
        self.columns.get(name).copied().unwrap_or(Secrecy::Withheld)
    }

    pub(super) fn row_secrecy(&self) -> Secrecy {
        self.rows.unwrap_or(Secrecy::Withheld)
    }

    /// The columns that an account may see of its rows. Without `account` among them it sees no row.
    pub(crate) fn disclosed(&self) -> BTreeSet<String> {
        let own = self.columns.iter().filter(|(_, secrecy)| **secrecy == Secrecy::Own);
        let mut names: BTreeSet<String> = own.map(|(name, _)| name.clone()).collect();
        // An account reads only its own name there, so that may come from a list of customers.
        match self.column(ACCOUNT).max(self.row_secrecy()) <= Secrecy::Reference {
            true => names.insert(ACCOUNT.to_owned()),
            false => names.remove(ACCOUNT),
        };
        names
    }
}
