//! Properties of the whole catalogue, and of pricing many rows at once.

use arrow::array::AsArray;
use arrow::datatypes::Decimal128Type;
use serde_json::json;
use weir_engine::money;

use super::{NOW, Row, batch, book, parse_time, price, pricer, row};
use crate::prices::catalogue::version_of;
use crate::prices::{Call, Route, Unit};

#[test]
fn the_shipped_catalogue_is_intact_and_every_name_finds_its_line() {
    let book = book("{}");
    assert_eq!(book.catalogue.version, version_of(book.catalogue.body()), "prices.txt was edited by hand");
    let listings: Vec<_> = book.catalogue.listings().collect();
    assert!(listings.len() > 2000);
    for listing in &listings {
        let card = listing.card().unwrap();
        assert_eq!(card.to_string().parse(), Ok(card));
    }
    for listing in listings.iter().filter(|l| ["anthropic", "aws", "google", "openai"].contains(&l.provider))
    {
        for name in listing.names() {
            assert_eq!(book.catalogue.find(listing.provider, name).unwrap().model(), listing.model());
        }
    }
}

#[test]
fn a_row_costs_the_same_in_any_batch_and_its_lines_add_up() {
    let book = book("models: [{account: a, discount: 12.5%}, {model: gpt-5, input: 1.1}]");
    let mut random = fastrand::Rng::with_seed(7);
    let (mut rows, mut expected): (Vec<Row>, Vec<_>) = Default::default();
    for _ in 0..500 {
        let route = Route {
            provider: random.choice([None, None, Some("openai"), Some("anthropic")]).unwrap(),
            model: random.choice(["gpt-5", "claude-opus-4-6", "deepseek-v4-pro", "gemini-2.5-flash", "x"]),
            service_tier: random.choice([None, None, Some("batch")]).unwrap(),
            region: random.choice([None, None, None, Some("us")]).unwrap(),
        };
        let call = Call {
            event_time: Some(parse_time("2026-01-01").unwrap() + random.i64(0..365 * 86_400_000_000)),
            account: random.choice(["a", "b"]),
            input_tokens: random.i64(10..200_000),
            input_image_tokens: random.i64(0..10),
            cache_read_tokens: random.i64(0..200_000),
            output_tokens: random.i64(0..5000),
            web_searches: random.i64(0..2),
            ..Call::default()
        };
        let tariff = book.tariff(route).unwrap();
        let quote = tariff.quote(&call, 0);
        let lines = quote.lines(&call);
        assert_eq!(
            quote.cost.unwrap_or(0),
            lines.iter().map(|l| l.rate * i128::from(l.quantity)).sum::<i128>()
        );
        if quote.cost.is_some() {
            let tokens: i64 =
                lines.iter().filter(|line| line.unit.is_token()).map(|line| line.quantity).sum();
            assert_eq!(tokens, call.input_tokens + call.cache_read_tokens + call.output_tokens);
        }
        expected.push((quote.cost, quote.list_cost, tariff.describe(quote.basis)));
        rows.push(row(json!({
            "provider": route.provider, "model": route.model, "service_tier": route.service_tier,
            "region": route.region, "event_time": call.event_time, "account": call.account,
            "input_tokens": call.input_tokens, "input_image_tokens": call.input_image_tokens,
            "cache_read_tokens": call.cache_read_tokens, "output_tokens": call.output_tokens,
            "web_searches": call.web_searches,
        })));
    }
    assert!(expected.iter().filter(|(cost, ..)| cost.is_some()).count() > 100);
    let mut pricer = pricer(&book);
    for size in [500, 37, 1] {
        let found = rows.chunks(size).flat_map(|rows| price(&mut pricer, rows));
        assert_eq!(found.map(|o| (o.cost, o.list_cost, o.source)).collect::<Vec<_>>(), expected);
    }
    assert_eq!(pricer.price(&batch(&rows).slice(3, 0)).unwrap().cost.len(), 0);
}

#[test]
fn units_are_listed_in_order_after_their_parents() {
    for (place, unit) in Unit::ALL.into_iter().enumerate() {
        assert_eq!(unit as usize, place);
        assert!(unit.parent().is_none_or(|parent| (parent as usize) < place));
    }
}

#[test]
fn show_gives_the_rates_in_force() {
    let book = book("{models: [{model: claude-opus-4-6, input: 4}], aliases: {big: claude-opus-4-6}}");
    let shown = |pattern: &str, date: &str| -> Vec<String> {
        let table = book.show(Some(pattern), parse_time(date).unwrap()).unwrap();
        let tiers = table["service_tier"].as_string_view().iter();
        let rates = tiers.zip(table["input"].as_primitive::<Decimal128Type>());
        let amount =
            |rate: Option<i128>| rate.map(|rate| money::format(rate, money::SCALE)).unwrap_or_default();
        rates.map(|(tier, rate)| format!("{}:{}", tier.unwrap_or("own"), amount(rate))).collect()
    };
    assert_eq!(shown("big", NOW), ["own:4", "own:", "standard:5", "batch:2.5", "fast:30"]);
    assert_eq!(shown("big", "2026-03-01")[2..4], ["standard:5", "standard:10"]);
    assert_eq!(shown("Claude-Opus-4-6", NOW)[..2], ["own:4", "standard:5"]);
    assert_eq!(shown("anthropic/*-3-opus", NOW)[0], "standard:15");
    let peak = shown("deepseek/deepseek-reasoner", "2025-06-01T12:00:00Z");
    assert_eq!(
        (peak, shown("deepseek/deepseek-reasoner", "2025-06-01T20:00:00Z")),
        (vec!["standard:0.55".into()], vec!["standard:0.135".into()])
    );
    assert!(shown("no such model", NOW).is_empty());

    let table = book.show(Some("gpt-5"), parse_time(NOW).unwrap()).unwrap();
    assert_eq!(table["model"].as_string_view().value(0), "gpt-5");
    let providers: Vec<&str> = table["provider"].as_string_view().iter().flatten().collect();
    assert!(providers.is_sorted_by_key(|provider| *provider != "openai") && providers.contains(&"azure"));
}
