//! Pricing a batch of `model_calls`.

use std::hash::BuildHasher;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, Decimal128Builder, Int64Array, RecordBatch, StringViewArray, UInt32Array,
};
use arrow::buffer::ScalarBuffer;
use arrow::compute::{CastOptions, cast_with_options, take};
use arrow::datatypes::{Decimal128Type, Int64Type, TimestampMicrosecondType};
use foldhash::fast::RandomState;
use foldhash::{HashMap, HashMapExt};
use hashbrown::HashTable;
use weir_engine::events::Type;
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
    route: [Option<Box<str>>; 4],
    tariff: Tariff,
    /// Tells this tariff's `price_source` texts from others'.
    id: usize,
}

impl Resolved {
    fn route(&self) -> Route<'_> {
        let [provider, model, service_tier, region] = self.route.each_ref().map(Option::as_deref);
        Route { provider, model, service_tier, region }
    }
}

pub struct Pricer {
    book: Arc<PriceBook>,
    now_micros: i64,
    tariffs: HashTable<Resolved>,
    hasher: RandomState,
}

impl Pricer {
    /// Calls without a time are priced as at `now_micros`.
    pub fn new(book: Arc<PriceBook>, now_micros: i64) -> Self {
        Self { book, now_micros, tariffs: HashTable::new(), hasher: RandomState::default() }
    }

    pub fn price(&mut self, batch: &RecordBatch) -> Result<Priced> {
        if self.tariffs.len() > MAX_TARIFFS {
            self.tariffs.clear();
        }
        let text = |name| Ok::<_, Error>(column(batch, name, Type::Text)?.as_string_view().clone());
        let (provider, model) = (text("provider")?, text("model")?);
        let (tier, region, account) = (text("service_tier")?, text("region")?, text("account")?);
        let time = column(batch, "event_time", Type::Time)?;
        let time = time.as_primitive::<TimestampMicrosecondType>();
        let stated = column(batch, "stated_cost", Type::Decimal)?;
        let stated = stated.as_primitive::<Decimal128Type>();
        let context = integers(batch, "context_tokens")?;
        let buckets = ["input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens"];
        let buckets = buckets.iter().map(|name| integers(batch, name)).collect::<Result<Vec<_>>>()?;
        let has_accounts = self.book.contracts.iter().any(|(_, contract)| contract.scope.account.is_some());

        let rows = batch.num_rows();
        let money = || Decimal128Builder::with_capacity(rows).with_data_type(MONEY);
        let (mut cost, mut list_cost) = (money(), money());
        let (mut statuses, mut sources) = (Vec::with_capacity(rows), Vec::with_capacity(rows));
        let (mut texts, mut text_places) = (Vec::new(), HashMap::new());

        macro_rules! calls {
            ($($count:ident)*) => {{
                $(let $count = counts(batch, stringify!($count))?;)*
                let (buckets, context, account) = (&buckets, &context, &account);
                move |row: usize| Call {
                    event_time: time.is_valid(row).then(|| time.value(row)),
                    account: if has_accounts { text_at(account, row) } else { None },
                    stated_cost: stated.is_valid(row).then(|| stated.value(row)),
                    no_usage: buckets.iter().all(|bucket| bucket.is_null(row)),
                    context_tokens: context.is_valid(row).then(|| context.value(row)),
                    $($count: $count[row],)*
                }
            }};
        }
        let call_at = calls!(
            input_tokens cache_read_tokens cache_write_tokens output_tokens
            reasoning_tokens cache_write_1h_tokens cache_write_12h_tokens
            input_audio_tokens input_image_tokens input_video_tokens
            cache_read_audio_tokens cache_read_image_tokens
            output_audio_tokens output_image_tokens output_video_tokens
            web_searches file_searches
        );
        let now_micros = self.now_micros;
        for row in 0..rows {
            let resolved = self.resolve(Route {
                provider: text_at(&provider, row),
                model: text_at(&model, row),
                service_tier: text_at(&tier, row),
                region: text_at(&region, row),
            })?;
            let quote = resolved.tariff.quote(&call_at(row), now_micros);
            cost.append_option(quote.cost);
            list_cost.append_option(quote.list_cost);
            statuses.push(quote.status as u32);
            sources.push(*text_places.entry((resolved.id, quote.basis)).or_insert_with(|| {
                texts.push(resolved.tariff.describe(quote.basis));
                texts.len() as u32 - 1
            }));
        }
        let spread =
            |texts: StringViewArray, places: Vec<u32>| take(&texts, &UInt32Array::from(places), None);
        Ok(Priced {
            cost: Arc::new(cost.finish()),
            list_cost: Arc::new(list_cost.finish()),
            price_status: spread(StringViewArray::from_iter_values(Status::ALL.map(Status::name)), statuses)?,
            price_source: spread(StringViewArray::from_iter_values(texts), sources)?,
        })
    }

    #[inline]
    fn resolve(&mut self, route: Route) -> Result<&Resolved> {
        let Self { book, tariffs, hasher, .. } = self;
        let (hash, id) = (hasher.hash_one(route), tariffs.len());
        Ok(match tariffs.find_entry(hash, |known| known.route() == route) {
            Ok(known) => known.into_mut(),
            Err(absent) => {
                let tariff = book.tariff(route)?;
                let route = [route.provider, route.model, route.service_tier, route.region];
                let resolved = Resolved { route: route.map(|text| text.map(Box::from)), tariff, id };
                absent
                    .into_table()
                    .insert_unique(hash, resolved, |known| hasher.hash_one(known.route()))
                    .into_mut()
            }
        })
    }
}

fn column(batch: &RecordBatch, name: &str, holds: Type) -> Result<ArrayRef> {
    let missing = || Error::Internal(format!("pricing needs the column `{name}`"));
    let strict = CastOptions { safe: false, ..CastOptions::default() };
    Ok(cast_with_options(batch.column_by_name(name).ok_or_else(missing)?, &holds.arrow(), &strict)?)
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

#[inline]
fn text_at(texts: &StringViewArray, row: usize) -> Option<&str> {
    texts.is_valid(row).then(|| texts.value(row))
}
