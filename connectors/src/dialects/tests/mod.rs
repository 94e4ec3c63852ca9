//! Runs the cases in `cases/`. Each starts with `# title`, and its lines are:
//!
//! - `table NAME`, `provider NAME`: the decoder's settings;
//! - `> JSON`: a record; `~ [TYPE] JSON`: a stream's event; `~ end`: a stream's end;
//! - after one of those, all that it must give: `= column=value …` for each row (`∅` is null, `␣` a
//!   space, `buckets` is input/read/write/output), `- reason` for a skip, `! words` for a fault.

mod reference;

use std::collections::BTreeMap;
use std::path::PathBuf;

use arrow::util::display::{ArrayFormatter, FormatOptions};
use serde_json::Value;
use weir_engine::events::MAX_COUNT;

use super::*;

type Row = BTreeMap<String, String>;

fn crate_folder() -> PathBuf {
    std::env::var_os("CARGO_MANIFEST_DIR").unwrap().into()
}

fn all_columns(table: EventTable) -> Vec<usize> {
    (0..table.columns().len()).collect()
}

fn shown(batch: &RecordBatch) -> Vec<Row> {
    let mut rows = vec![Row::new(); batch.num_rows()];
    for (field, column) in batch.schema().fields().iter().zip(batch.columns()) {
        column.to_data().validate_full().unwrap();
        let formatter = ArrayFormatter::try_new(column, &FormatOptions::new().with_null("∅")).unwrap();
        for (index, row) in rows.iter_mut().enumerate() {
            let mut text = formatter.value(index).to_string().replace(' ', "␣").replace('\n', "⏎");
            if field.data_type().is_numeric() && text.contains('.') {
                text = text.trim_end_matches('0').trim_end_matches('.').into();
            }
            row.insert(field.name().clone(), text);
        }
    }
    rows
}

struct Case {
    title: String,
    table: EventTable,
    options: Options,
    /// Each input line, with the lines that say what it gives.
    steps: Vec<(String, Vec<String>)>,
}

fn cases() -> Vec<Case> {
    let mut cases: Vec<Case> = Vec::new();
    let pattern = crate_folder().join("src/dialects/tests/cases/*.txt");
    for path in glob::glob(pattern.to_str().unwrap()).unwrap() {
        for line in std::fs::read_to_string(path.unwrap()).unwrap().lines().filter(|line| !line.is_empty()) {
            let (word, rest) = line.split_once(' ').unwrap();
            if word == "#" {
                let (table, options) = (EventTable::ModelCalls, Options::default());
                cases.push(Case { title: rest.into(), table, options, steps: Vec::new() });
                continue;
            }
            let case = cases.last_mut().unwrap();
            match word {
                "table" => case.table = serde_json::from_value(rest.into()).unwrap(),
                "provider" => case.options.provider = Some(rest.into()),
                ">" | "~" => case.steps.push((line.into(), Vec::new())),
                _ => case.steps.last_mut().unwrap().1.push(line.into()),
            }
        }
    }
    assert!(cases.len() > 30);
    cases
}

fn feed(decoder: &mut Decoder, line: &str, context: &mut Context) -> Result<Outcome, Fault> {
    let place = Place { origin: "logs/a-rather-long-name.jsonl", line: Some(3), stream: 7, position: 11 };
    match line.split_at(2) {
        ("> ", record) => decoder.json(record, &place, context),
        (_, "end") => decoder.stream_end(),
        (_, event) => {
            let (name, data) = event.split_at(event.find('{').unwrap());
            decoder.stream_event(Some(name.trim()).filter(|name| !name.is_empty()), data, &place)
        }
    }
}

impl Case {
    fn run(
        &self,
        columns: &[usize],
        rewrite: impl Fn(&str) -> String,
    ) -> (Vec<Result<Outcome, Fault>>, Vec<Row>) {
        let (mut decoder, mut context) =
            (Decoder::new(self.table, columns, &self.options), Context::default());
        let outcomes =
            self.steps.iter().map(|(line, _)| feed(&mut decoder, &rewrite(line), &mut context)).collect();
        (outcomes, shown(&decoder.flush().unwrap()))
    }
}

#[test]
fn cases_give_what_they_state() {
    let mut wrong = Vec::new();
    for case in cases() {
        let (outcomes, rows) = case.run(&all_columns(case.table), str::to_owned);
        let mut rows = rows.into_iter();
        for (step, ((_, expected), outcome)) in case.steps.iter().zip(outcomes).enumerate() {
            let (count, note) = match outcome {
                Ok(Outcome::Rows(count)) => (count, None),
                Ok(Outcome::Skipped(reason)) => (0, Some(format!("- {reason}"))),
                Ok(Outcome::Partial(count, Fault(cause), _)) => (count, Some(format!("! {cause}"))),
                Err(Fault(cause)) => (0, Some(format!("! {cause}"))),
            };
            let mut found = Vec::new();
            for (index, row) in rows.by_ref().take(count).enumerate() {
                let wanted =
                    expected.get(index).filter(|line| line.starts_with('=')).map_or("", |line| &line[2..]);
                let cell = |name| match name {
                    "buckets" => ["input", "cache_read", "cache_write", "output"]
                        .map(|name| &*row[&format!("{name}_tokens")])
                        .join("/"),
                    _ => row[name].clone(),
                };
                let names = wanted.split(' ').filter_map(|pair| Some(pair.split_once('=')?.0));
                found.push(names.fold("=".to_owned(), |line, name| format!("{line} {name}={}", cell(name))));
            }
            found.extend(note);
            let agrees = |(found, expected): (&String, &String)| {
                found == expected
                    || (expected.starts_with('!') && found.starts_with('!') && found.contains(&expected[2..]))
            };
            if found.len() != expected.len() || !found.iter().zip(expected).all(agrees) {
                wrong.push(format!(
                    "{}, step {}:\n  expected {expected:?}\n     found {found:?}",
                    case.title,
                    step + 1
                ));
            }
        }
        assert_eq!(rows.next(), None, "{}: a row that no outcome counted", case.title);
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn projection_changes_nothing_else() {
    let mut random = fastrand::Rng::with_seed(3);
    for case in cases() {
        let all = all_columns(case.table);
        let (outcomes, rows) = case.run(&all, str::to_owned);
        for width in [0, 1, 4, 12] {
            let columns: Vec<usize> = (0..width).map(|_| random.usize(..all.len())).collect();
            let (narrow_outcomes, narrow_rows) = case.run(&columns, str::to_owned);
            assert_eq!((&narrow_outcomes, narrow_rows.len()), (&outcomes, rows.len()), "{}", case.title);
            for (narrow, full) in narrow_rows.iter().zip(&rows) {
                assert!(narrow.iter().all(|(name, value)| full[name] == *value), "{}", case.title);
            }
        }
    }
}

fn shuffled(value: Value, random: &mut fastrand::Rng) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(|item| shuffled(item, random)).collect(),
        Value::Object(map) => {
            let mut members: Vec<_> =
                map.into_iter().map(|(key, value)| (key, shuffled(value, random))).collect();
            random.shuffle(&mut members);
            members.into_iter().collect()
        }
        scalar => scalar,
    }
}

#[test]
fn key_order_and_white_space_change_nothing() {
    let as_written = ["messages", "tools", "response", "arguments", "output", "tags"];
    for case in cases() {
        let mut columns = all_columns(case.table);
        columns.retain(|index| !as_written.contains(&case.table.columns()[*index].name));
        let sorted = |(outcomes, mut rows): (_, Vec<Row>)| {
            rows.iter_mut().for_each(|row| drop(row.remove("part")));
            rows.sort();
            (outcomes, rows)
        };
        let expected = sorted(case.run(&columns, str::to_owned));
        for seed in 0..6 {
            let rewrite = |line: &str| {
                let (start, json) = line.split_at(line.find('{').unwrap_or(line.len()));
                let value = serde_json::from_str(json)
                    .map(|value| shuffled(value, &mut fastrand::Rng::with_seed(seed)));
                value.map_or(line.into(), |value| format!("{start}{value:#}"))
            };
            assert_eq!(sorted(case.run(&columns, rewrite)), expected, "{}", case.title);
        }
    }
}

#[test]
fn a_reader_may_start_at_any_record() {
    for case in cases().iter().filter(|case| case.steps.iter().all(|(line, _)| line.starts_with('>'))) {
        let columns = all_columns(case.table);
        let (_, expected) = case.run(&columns, str::to_owned);
        for start in 1..case.steps.len() {
            let (mut decoder, mut context) =
                (Decoder::new(case.table, &columns, &case.options), Context::default());
            let mut is_rebuilt = false;
            for (index, (line, _)) in case.steps.iter().enumerate() {
                if index == start {
                    context = Context::default();
                }
                if index >= start && !is_rebuilt && decoder.needs_context(&line[2..]) {
                    (context, is_rebuilt) = (Context::default(), true);
                    case.steps[..index]
                        .iter()
                        .for_each(|(line, _)| decoder.observe(&line[2..], &mut context));
                }
                let _ = feed(&mut decoder, line, &mut context);
            }
            assert_eq!(shown(&decoder.flush().unwrap()), expected, "{} from {start}", case.title);
        }
    }
}

/// Whatever a record's numbers become, it is refused whole or its buckets add up.
#[test]
fn mutated_records_are_refused_or_consistent() {
    let mut random = fastrand::Rng::with_seed(4);
    let values = ["0", "1", "7", "-1", "1.5", "999999999999", "1e40", "null", "\"x\"", "[]", "{}", "", "}"];
    let mut decoder =
        Decoder::new(EventTable::ModelCalls, &all_columns(EventTable::ModelCalls), &Options::default());
    for (line, _) in cases().iter().flat_map(|case| &case.steps).filter(|(line, _)| line.starts_with('>')) {
        for _ in 0..12 {
            let Some(span) = random.choice(numbers(line)) else { continue };
            let mut mutant = line.clone();
            mutant.replace_range(span, values[random.usize(..values.len())]);
            let before = decoder.rows();
            let outcome = feed(&mut decoder, &mutant, &mut Context::default());
            let added =
                if let Ok(Outcome::Rows(rows) | Outcome::Partial(rows, ..)) = outcome { rows } else { 0 };
            assert_eq!(decoder.rows(), before + added, "{mutant}");
            assert!(
                outcome.is_err() || serde_json::from_str::<serde::de::IgnoredAny>(&mutant[2..]).is_ok(),
                "{mutant}"
            );
        }
    }
    let rows = shown(&decoder.flush().unwrap());
    assert!(rows.len() > 100);
    rows.iter().for_each(assert_consistent);
}

/// The dialects steer the cursor themselves, so their paths are held to serde_json too.
#[test]
fn a_damaged_record_is_a_json_fault_exactly_when_it_is_not_json() {
    let mut random = fastrand::Rng::with_seed(5);
    let intruders = ["", "", "\"", "\\", "{", "}", "[", "]", ",", ":", "0", "-", ".", "e", " ", "\n", "é"];
    for case in cases() {
        let mut decoder = Decoder::new(case.table, &[], &case.options);
        for record in case.steps.iter().filter_map(|(line, _)| line.strip_prefix("> ")) {
            for _ in 0..100 {
                let (mut mutant, at) = (record.to_owned(), random.usize(..record.len()));
                let end = if random.u8(..8) == 0 { record.len() } else { at + random.usize(..2) };
                mutant.replace_range(at..end, intruders[random.usize(..intruders.len())]);
                let outcome = decoder.json(&mutant, &Place::default(), &mut Context::default());
                let is_refused = outcome
                    .is_err_and(|Fault(cause)| cause.starts_with("invalid JSON") || cause.contains("torn"));
                assert_eq!(
                    is_refused,
                    serde_json::from_str::<serde::de::IgnoredAny>(&mutant).is_err(),
                    "{mutant}"
                );
            }
        }
    }
}

/// Where the line has a number as a member's value.
fn numbers(line: &str) -> Vec<std::ops::Range<usize>> {
    let digits = |start: usize| start..start + line[start..].bytes().take_while(u8::is_ascii_digit).count();
    line.match_indices("\":").map(|(at, _)| digits(at + 2)).filter(|span| !span.is_empty()).collect()
}

/// A null counts as zero here.
fn tokens(row: &Row, name: &str) -> i64 {
    row[&format!("{name}_tokens")].parse().unwrap_or(0)
}

fn assert_consistent(row: &Row) {
    let sum = |names: &str| names.split(' ').map(|name| tokens(row, name)).sum::<i64>();
    assert_eq!(sum("input cache_read cache_write output"), sum("total"), "{row:?}");
    for (parts, whole) in [
        ("reasoning", "output"),
        ("output_audio output_image output_video", "output"),
        ("input_audio input_image input_video", "input"),
        ("cache_read_audio cache_read_image", "cache_read"),
        ("cache_write_1h cache_write_12h", "cache_write"),
    ] {
        assert!(parts.split(' ').all(|part| sum(part) >= 0), "{row:?}");
        assert!(sum(parts) <= sum(whole) && sum(whole) <= MAX_COUNT, "{row:?}");
    }
}

#[test]
fn batches_share_what_repeats() {
    use arrow::array::{Array, AsArray};
    let table = EventTable::ModelCalls;
    let mut decoder = Decoder::new(table, &all_columns(table), &Options::default());
    let mut batch = |first: usize| {
        for index in first..first + 500 {
            let line = format!(
                r#"> {{"id":"{}","model":"a-model-with-a-long-name","usage":{{"prompt_tokens":{index}}}}}"#,
                "x".repeat(index % 40)
            );
            feed(&mut decoder, &line, &mut Context::default()).unwrap();
        }
        decoder.flush().unwrap()
    };
    let (first, second) = (batch(0), batch(500));
    for (index, row) in shown(&second).iter().enumerate() {
        let id = Some("x".repeat((index + 500) % 40)).filter(|id| !id.is_empty()).unwrap_or("∅".into());
        assert_eq!((tokens(row, "input"), &row["call_id"]), (index as i64 + 500, &id));
    }
    let address = |batch: &RecordBatch, name: &str| batch[name].to_data().buffers()[0].as_ptr();
    assert_eq!(address(&second, "web_searches"), address(&second, "trace_id"));
    assert_eq!(address(&first, "dialect"), address(&second, "dialect"));
    assert_eq!(second["web_searches"].null_count(), 0);
    assert_eq!(second["model"].as_string_view().data_buffers()[0].len(), "a-model-with-a-long-name".len());
}

#[test]
fn limits_are_faults_and_old_tool_calls_are_forgotten() {
    let table = EventTable::ToolOutputs;
    let (mut decoder, mut context) =
        (Decoder::new(table, &all_columns(table), &Options::default()), Context::default());
    let mut give = |line: String| feed(&mut decoder, &line, &mut context);
    assert!(give(format!("> {}", " ".repeat(MAX_RECORD_BYTES + 1))).unwrap_err().0.contains("64 MiB"));
    let deep = format!(
        r#"> {{"response":{{"choices":{}{}}}}}"#,
        "[".repeat(MAX_DEPTH - 1),
        "]".repeat(MAX_DEPTH - 1)
    );
    assert!(give(deep).unwrap_err().0.contains("128 levels"));
    let item = |kind: &str, id: usize| {
        format!(
            r#"> {{"type":"response_item","payload":{{"type":"{kind}","call_id":"c{id}","name":"n{id}"}}}}"#
        )
    };
    (0..300).for_each(|id| drop(give(item("function_call", id)).unwrap()));
    for id in [299, 44, 43] {
        give(item("function_call_output", id).replace("name", "other")).unwrap();
    }
    let tools: Vec<_> = shown(&decoder.flush().unwrap()).iter().map(|row| row["tool"].clone()).collect();
    assert_eq!(tools, ["n299", "n44", "∅"]);
}
