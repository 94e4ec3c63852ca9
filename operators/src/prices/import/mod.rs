//! Building a catalogue from the price data of genai-prices and LiteLLM.

mod corrections;
mod genai;
mod litellm;
mod overlay;
mod tiers;

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use serde_json::Value;
use weir_engine::{Error, Result, money};

use super::card::Card;
use super::catalogue::{FORMAT, MAGIC, version_of};
use corrections::Corrections;
use tiers::Tier;

/// A catalogue line in the making. Its card holds standard sheets only until tiers are expanded.
#[derive(Debug, Clone, Default)]
struct Model {
    names: Vec<String>,
    card: Card,
    tiers: Vec<Tier>,
}

/// By provider.
type Models = BTreeMap<String, Vec<Model>>;

/// The text of a catalogue. The same inputs always give the same text.
pub fn import(genai_prices_json: &Path, litellm_json: &Path) -> Result<String> {
    let corrections = Corrections::shipped()?;
    let mut models = read(genai_prices_json, "genai-prices", genai::read)?;
    let listed = read(litellm_json, "LiteLLM", litellm::read)?;
    corrections.replace(&mut models)?;
    overlay::apply(&mut models, listed);
    corrections.complete(&mut models)?;

    let mut body = String::from(
        "# US dollars per million tokens, or per thousand searches or calls. Made by `weir prices import`\n\
         # from genai-prices (MIT, Pydantic Services Inc.) and LiteLLM (MIT, Berri AI).\n",
    );
    for (provider, models) in &models {
        // As in the sources, the first model to claim a name has it.
        let mut taken = HashSet::new();
        let lines = models.iter().filter_map(|model| {
            let names: Vec<&str> =
                model.names.iter().map(String::as_str).filter(|name| taken.insert(*name)).collect();
            (!names.is_empty()).then(|| format!(" {} = {}\n", names.join(" "), model.card))
        });
        let mut lines: Vec<String> = lines.collect();
        lines.sort();
        if !lines.is_empty() {
            body += &format!("[{provider}]\n{}", lines.concat());
        }
    }
    Ok(format!("{MAGIC} {FORMAT} {}\n{body}", version_of(&body)))
}

fn read(path: &Path, source: &str, convert: fn(&Value) -> Result<Models, String>) -> Result<Models> {
    let text = std::fs::read_to_string(path).map_err(Error::at(path))?;
    let json = serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| error.to_string());
    let models =
        json.and_then(|json| convert(&json)).and_then(|models| match models.values().all(Vec::is_empty) {
            true => Err("it prices no model".to_owned()),
            false => Ok(models),
        });
    models.map_err(|cause| {
        Error::Refused(format!("{} is not the price data of {source}: {cause}", path.display()))
    })
}

/// A number that was written from a float, without the float's noise.
fn decimal(value: &Value) -> Option<i128> {
    money::parse_float(&value.as_number()?.to_string())
}

/// A name as a catalogue line can hold it.
fn word(name: &str) -> Option<String> {
    let fits =
        !name.is_empty() && !name.contains(|c: char| c.is_whitespace() || "|*".contains(c)) && name != "=";
    fits.then(|| name.to_lowercase())
}
