//! Pricing a batch of `model_calls`.

use std::hash::{BuildHasher, Hasher};
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, Decimal128Builder, Int64Array, RecordBatch, StringViewArray, UInt32Array,
};
use arrow::buffer::{BooleanBuffer, ScalarBuffer};
use arrow::compute::{CastOptions, cast_with_options, is_not_null, take};
use arrow::datatypes::{Decimal128Type, Int64Type, TimestampMicrosecondType};
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use indexmap::IndexSet;
use weir_engine::events::Type;
use weir_engine::groups::is_blank;
use weir_engine::money::MONEY;
use weir_engine::{Error, Result};

use super::{Call, PriceBook, Route, Status, Tariff};

/// The columns of `model_calls` that pricing reads.
#[rustfmt::skip]
pub const INPUTS: &[&str] = &[
    "event_time", "account", "provider", "model", "service_tier", "region", "context_tokens", "stated_cost",
    "input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens",
    "reasoning_tokens", "cache_write_1h_tokens", "cache_write_12h_tokens",
    "input_audio_tokens", "input_image_tokens", "input_video_tokens",
    "cache_read_audio_tokens", "cache_read_image_tokens",
    "output_audio_tokens", "output_image_tokens", "output_video_tokens",
    "web_searches", "file_searches",
];

/// Logs can hold any number of model names, so the cache starts over past this many.
const MAX_TARIFFS: usize = 4096;

/// One value for each row of the batch.
#[derive(Debug, Clone)]
pub struct Priced {
    pub cost: ArrayRef,
    pub list_cost: ArrayRef,
    pub price_status: ArrayRef,
    pub price_source: ArrayRef,
}

struct Resolved {
    /// The bytes of a [`Route`]'s four texts, with nothing for a null, which means the same.
    key: [Box<[u8]>; 4],
    hash: u64,
    tariff: Tariff,
}

pub struct Pricer {
    book: Arc<PriceBook>,
    now_micros: i64,
    resolved: Vec<Resolved>,
    /// Indexes into `resolved`.
    places: HashTable<usize>,
    hasher: RandomState,
}

impl Pricer {
    /// Calls without a time are priced as at `now_micros`.
    pub fn new(book: Arc<PriceBook>, now_micros: i64) -> Self {
        Self {
            book,
            now_micros,
            resolved: Vec::new(),
            places: HashTable::new(),
            hasher: RandomState::default(),
        }
    }

    pub fn price(&mut self, batch: &RecordBatch) -> Result<Priced> {
        let rows = batch.num_rows();
        let places = self.resolve(batch)?;
        let account = texts(batch, "account")?;
        let time = column(batch, "event_time", Type::Time)?;
        let time = time.as_primitive::<TimestampMicrosecondType>();
        let stated = column(batch, "stated_cost", Type::Decimal)?;
        let stated = stated.as_primitive::<Decimal128Type>();
        let context = integers(batch, "context_tokens")?;
        // A call reported no usage if all its buckets are null.
        let mut reported = BooleanBuffer::new_unset(rows);
        for bucket in ["input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens"] {
            reported = &reported | is_not_null(&integers(batch, bucket)?)?.values();
        }
        let has_accounts = self.book.contracts.iter().any(|(_, contract)| contract.scope.account.is_some());

        let money = || Decimal128Builder::with_capacity(rows).with_data_type(MONEY);
        let (mut cost, mut list_cost) = (money(), money());
        let (mut statuses, mut sources) = (Vec::with_capacity(rows), Vec::with_capacity(rows));
        let mut described = IndexSet::<_, RandomState>::default();
        let mut latest = vec![None; self.resolved.len()];

        macro_rules! price_rows {
            ($($count:ident)*) => {
                $(let $count = counts(batch, stringify!($count))?; let $count = &$count[..rows];)*
                for (row, &place) in places[..rows].iter().enumerate() {
                    #[allow(clippy::needless_update, reason = "one of the expansions names every count")]
                    let call = Call {
                        event_time: time.is_valid(row).then(|| time.value(row)),
                        account: if has_accounts { text_at(&account, row) } else { None },
                        stated_cost: stated.is_valid(row).then(|| stated.value(row)),
                        no_usage: !reported.value(row),
                        context_tokens: context.is_valid(row).then(|| context.value(row)),
                        $($count: $count[row],)*
                        ..Call::default()
                    };
                    let quote = self.resolved[place].tariff.quote(&call, self.now_micros);
                    cost.append_option(quote.cost);
                    list_cost.append_option(quote.list_cost);
                    statuses.push(quote.status as u32);
                    // A tariff's calls nearly always share one basis.
                    let source = match latest[place] {
                        Some((basis, source)) if basis == quote.basis => source,
                        _ => described.insert_full((place, quote.basis)).0 as u32,
                    };
                    latest[place] = Some((quote.basis, source));
                    sources.push(source);
                }
            };
        }
        // Without media or tools, most of a quote's work compiles away.
        let is_rare = |name: &&&str| {
            ["_audio_", "_image_", "_video_", "_12h_", "_searches"].iter().any(|part| name.contains(part))
        };
        if INPUTS
            .iter()
            .filter(is_rare)
            .all(|name| batch.column_by_name(name).is_some_and(|column| is_blank(column)))
        {
            price_rows!(input_tokens cache_read_tokens cache_write_tokens output_tokens reasoning_tokens cache_write_1h_tokens);
        } else {
            price_rows!(
                input_tokens cache_read_tokens cache_write_tokens output_tokens
                reasoning_tokens cache_write_1h_tokens cache_write_12h_tokens
                input_audio_tokens input_image_tokens input_video_tokens
                cache_read_audio_tokens cache_read_image_tokens
                output_audio_tokens output_image_tokens output_video_tokens
                web_searches file_searches
            );
        }
        let texts = described.iter().map(|(place, basis)| self.resolved[*place].tariff.describe(*basis));
        let spread =
            |texts: StringViewArray, places: Vec<u32>| take(&texts, &UInt32Array::from(places), None);
        Ok(Priced {
            cost: Arc::new(cost.finish()),
            list_cost: Arc::new(list_cost.finish()),
            price_status: spread(StringViewArray::from_iter_values(Status::ALL.map(Status::name)), statuses)?,
            price_source: spread(StringViewArray::from_iter_values(texts), sources)?,
        })
    }

    /// Each row's index into `resolved`.
    fn resolve(&mut self, batch: &RecordBatch) -> Result<Vec<usize>> {
        if self.resolved.len() > MAX_TARIFFS {
            self.resolved.clear();
            self.places.clear();
        }
        let Self { book, resolved, places, hasher, .. } = self;
        let (provider, model) = (texts(batch, "provider")?, texts(batch, "model")?);
        let (tier, region) = (texts(batch, "service_tier")?, texts(batch, "region")?);
        let mut found = Vec::with_capacity(batch.num_rows());
        // Within a batch, equal views are equal texts, and comparing them reads no text.
        let mut recent: [Option<([u128; 4], usize)>; 64] = [None; 64];
        let view = |texts: &StringViewArray, row| if texts.is_valid(row) { texts.views()[row] } else { 0 };
        for row in 0..batch.num_rows() {
            let views = [view(&provider, row), view(&model, row), view(&tier, row), view(&region, row)];
            let seen = &mut recent
                [hasher.hash_one(views[0] ^ views[1].rotate_left(7) ^ views[2] ^ views[3]) as usize % 64];
            if let Some((_, place)) = seen.as_ref().filter(|(known, _)| *known == views) {
                found.push(*place);
                continue;
            }
            let route =
                [text_at(&provider, row), text_at(&model, row), text_at(&tier, row), text_at(&region, row)];
            let key = route.map(|text| text.unwrap_or_default().as_bytes());
            let mut state = hasher.build_hasher();
            key.iter().filter(|text| !text.is_empty()).for_each(|text| state.write(text));
            let hash = state.finish();
            // Most tiers and regions are empty, and comparing those needs no call to `memcmp`.
            let same =
                |known: &[u8], text: &[u8]| known.len() == text.len() && (text.is_empty() || known == text);
            let is_known =
                |place: &usize| resolved[*place].key.iter().zip(&key).all(|(known, text)| same(known, text));
            let place = match places.find(hash, is_known) {
                Some(place) => *place,
                None => {
                    let [provider, model, service_tier, region] = route;
                    let tariff = book.tariff(Route { provider, model, service_tier, region })?;
                    resolved.push(Resolved { key: key.map(Box::from), hash, tariff });
                    *places.insert_unique(hash, resolved.len() - 1, |place| resolved[*place].hash).get()
                }
            };
            *seen = Some((views, place));
            found.push(place);
        }
        Ok(found)
    }
}

fn column(batch: &RecordBatch, name: &str, holds: Type) -> Result<ArrayRef> {
    let missing = || Error::Internal(format!("pricing needs the column `{name}`"));
    let strict = CastOptions { safe: false, ..CastOptions::default() };
    Ok(cast_with_options(batch.column_by_name(name).ok_or_else(missing)?, &holds.arrow(), &strict)?)
}

fn texts(batch: &RecordBatch, name: &str) -> Result<StringViewArray> {
    Ok(column(batch, name, Type::Text)?.as_string_view().clone())
}

fn integers(batch: &RecordBatch, name: &str) -> Result<Int64Array> {
    Ok(column(batch, name, Type::Integer)?.as_primitive::<Int64Type>().clone())
}

/// The column's values, with 0 for null.
fn counts(batch: &RecordBatch, name: &str) -> Result<ScalarBuffer<i64>> {
    let counts = integers(batch, name)?;
    Ok(match counts.null_count() {
        0 => counts.values().clone(),
        _ => counts.iter().map(Option::unwrap_or_default).collect(),
    })
}

#[inline(always)]
fn text_at(texts: &StringViewArray, row: usize) -> Option<&str> {
    texts.is_valid(row).then(|| texts.value(row))
}
