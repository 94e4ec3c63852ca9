//! The list prices as text. Nothing is indexed: a lookup is a substring search, and only the
//! line that it finds is parsed, which keeps start-up short.
//!
//! ```text
//! weir-prices 1 VERSION
//! [provider]
//!  name other-name = card
//! ```

use std::borrow::Cow;
use std::path::Path;

use memchr::{memmem, memrchr};
use weir_engine::{Error, Problem, Result};

use super::card::Card;
use super::{names, providers};

pub(super) const MAGIC: &str = "weir-prices";
pub(super) const FORMAT: u32 = 1;
const SHIPPED: &str = include_str!("../../catalogue/prices.txt");

#[derive(Debug)]
pub(super) struct Catalogue {
    text: Cow<'static, str>,
    /// Ends with a digest of the prices.
    pub version: String,
}

/// One line of the catalogue.
#[derive(Debug, Clone, Copy)]
pub(super) struct Listing<'a> {
    pub provider: &'a str,
    names: &'a str,
    card: &'a str,
}

impl<'a> Listing<'a> {
    fn of(provider: &'a str, line: &'a str) -> Option<Self> {
        let (names, card) = line.strip_prefix(' ')?.split_once(" = ")?;
        Some(Self { provider, names, card })
    }

    pub fn names(self) -> impl Iterator<Item = &'a str> {
        self.names.split(' ')
    }

    pub fn model(self) -> &'a str {
        self.names().next().unwrap_or_default()
    }

    /// Adds the line's other ways to write these names. Its further names may be of other models.
    pub fn respell(self, spellings: &mut Vec<String>) {
        for name in self.names() {
            if spellings.iter().any(|known| names::words(known) == names::words(name)) {
                spellings.push(name.to_owned());
            }
        }
    }

    pub fn card(self) -> Result<Card> {
        self.card.parse().map_err(|cause| {
            Error::Refused(format!("the catalogue's line for {}/{}: {cause}", self.provider, self.model()))
        })
    }
}

/// The version that the first line of a catalogue states for what follows that line.
pub(super) fn version_of(body: &str) -> String {
    format!("{:012x}", xxhash_rust::xxh3::xxh3_64(body.as_bytes()) >> 16)
}

impl Catalogue {
    pub fn shipped() -> Result<Self, Problem> {
        Self::new(SHIPPED.into())
    }

    pub fn open(path: &Path) -> Result<Self, Problem> {
        let text = std::fs::read_to_string(path)
            .map_err(|error| Problem::new(format!("cannot read {}: {error}", path.display())))?;
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let mut catalogue = Self::new(text.into())?;
        // The file may have been edited since it was imported.
        catalogue.version = version_of(catalogue.body());
        Ok(catalogue)
    }

    fn new(text: Cow<'static, str>) -> Result<Self, Problem> {
        let mut words = text.lines().next().unwrap_or_default().split(' ');
        match (words.next(), words.next().and_then(|format| format.parse::<u32>().ok())) {
            (Some(MAGIC), Some(format)) if format > FORMAT => Err(Problem::new(format!(
                "this catalogue has format {format}, and this Weir reads up to format {FORMAT}"
            ))
            .help("upgrade Weir, or import the prices again")),
            (Some(MAGIC), Some(_)) => Ok(Self { version: words.next().unwrap_or_default().to_owned(), text }),
            _ => {
                Err(Problem::new("this is not a Weir price catalogue")
                    .help("make one with `weir prices import`"))
            }
        }
    }

    pub fn body(&self) -> &str {
        self.text.split_once('\n').map_or("", |(_, body)| body)
    }

    /// The model's line: the provider's own, or that of a vendor whose prices it passes on.
    pub fn find(&self, provider: &str, model: &str) -> Option<Listing<'_>> {
        let spellings = names::spellings(provider, model);
        providers::price_lists(provider).find_map(|provider| {
            let (provider, lines) = self.section(provider)?;
            spellings.iter().find_map(|name| search(provider, lines, name))
        })
    }

    /// Whether any provider lists the model.
    pub fn mentions(&self, model: &str) -> bool {
        names::spellings("", model).iter().any(|name| search("", &self.text, name).is_some())
    }

    /// What follows `key` wherever a card has it, such as each tier after `tier=`.
    pub fn words(&self, key: &str) -> impl Iterator<Item = &str> {
        self.text.split(key).skip(1).filter_map(|rest| rest.split([' ', '=', '\n']).next())
    }

    fn section(&self, provider: &str) -> Option<(&str, &str)> {
        let heading = format!("\n[{provider}]\n");
        let (heading, rest) =
            self.text[memmem::find(self.text.as_bytes(), heading.as_bytes())?..].split_at(heading.len());
        let end = memmem::find(rest.as_bytes(), b"\n[").unwrap_or(rest.len());
        Some((heading.trim_matches(['\n', '[', ']']), &rest[..end]))
    }

    pub fn listings(&self) -> impl Iterator<Item = Listing<'_>> {
        let mut provider = "";
        self.text.lines().filter_map(move |line| {
            provider = line.strip_prefix('[').and_then(|line| line.strip_suffix(']')).unwrap_or(provider);
            Listing::of(provider, line)
        })
    }
}

fn search<'a>(provider: &'a str, lines: &'a str, name: &str) -> Option<Listing<'a>> {
    let needle = format!(" {name} ");
    memmem::find_iter(lines.as_bytes(), &needle).find_map(|at| {
        let start = memrchr(b'\n', &lines.as_bytes()[..at]).map_or(0, |newline| newline + 1);
        Listing::of(provider, lines[start..].lines().next()?).filter(|found| found.names().any(|n| n == name))
    })
}
