//! Infers a table's columns from its first rows. Whatever might lose a digit stays text.

use arrow::datatypes::Field;
use indexmap::IndexMap;
use weir_engine::{Problem, Result};

use super::cells::{Kind, Spelling};
use super::numbers::Doubt;
use super::parquet;
use super::sheet::{Member, Sample, Wanted, find, members};
use crate::file::Format;
use crate::file::frames::{Body, Frames, Grammar};
use crate::file::input::Input;
use crate::file::objects::prefetching;
use crate::file::scan::Shape;

/// Shared among the files, each of which still shows its first records.
const SAMPLE_RECORDS: usize = 20_000;
const SAMPLE_BYTES: u64 = 16 << 20;
const MOST_COLUMNS: usize = 2_000;

/// Each column's kind, once it has had a value.
type Seen = IndexMap<String, (Option<Kind>, Sample)>;

fn widen((seen, sample): &mut (Option<Kind>, Sample), kind: Kind) {
    *seen = Some(common(*seen, kind));
    let typed = Some(common(sample.besides_text, kind)).filter(|kind| *kind != Kind::Text);
    sample.besides_text = typed.or(sample.besides_text);
}

fn common(seen: Option<Kind>, kind: Kind) -> Kind {
    match (seen, kind) {
        (None, kind) => kind,
        (Some(old), new) if old == new => new,
        (Some(Kind::Fine), Kind::Integer | Kind::Decimal)
        | (Some(Kind::Integer | Kind::Decimal), Kind::Fine) => Kind::Fine,
        (Some(Kind::Decimal), Kind::Integer) | (Some(Kind::Integer), Kind::Decimal) => Kind::Decimal,
        (Some(Kind::Time), Kind::Date) | (Some(Kind::Date), Kind::Time) => Kind::Time,
        _ => Kind::Text,
    }
}

fn kind_of_string(text: &str, spelling: &Spelling) -> Kind {
    let mut numbers = text.split(|c: char| !c.is_ascii_digit()).filter(|digits| !digits.is_empty());
    // An ambiguous date is still a date, and its rows are rejected with the reason.
    let day = text.split([' ', 'T']).next().unwrap_or_default();
    let lengths =
        |day: &str| day.split(['/', '-']).map(|part| part.parse::<u16>().map_or(0, |_| part.len())).collect();
    let looks_like_date = || matches!(Vec::as_slice(&lengths(day)), [1 | 2, 1 | 2, 4]);
    let has_year = text.len() < 48 && numbers.clone().count() > 1 && numbers.any(|digits| digits.len() >= 4);
    match has_year && text.parse::<f64>().is_err() && (spelling.is_time(text) || looks_like_date()) {
        true if text.contains(':') || text.len() > day.len() && text.as_bytes()[day.len()] == b'T' => {
            Kind::Time
        }
        true => Kind::Date,
        false => Kind::Text,
    }
}

fn kind_of_cell(text: &str, spelling: &Spelling) -> Kind {
    let is_padded = matches!(text.as_bytes(), [b'0', b'0'..=b'9', ..] | [b'+', ..]);
    match spelling.number(text, false) {
        Ok(_) if is_padded => Kind::Text,
        Ok(plain) => Spelling::kind_of_number(&plain),
        Err(Doubt::Ambiguous)
            if spelling.number(&format!("{}000", &text[..text.len() - 3]), true).is_ok() =>
        {
            Kind::Integer
        }
        Err(Doubt::Ambiguous) => Kind::Decimal,
        Err(_) if text.eq_ignore_ascii_case("true") || text.eq_ignore_ascii_case("false") => Kind::Boolean,
        Err(_) => kind_of_string(text, spelling),
    }
}

fn kind_of_member(member: &Member, spelling: &Spelling) -> Kind {
    match &*member.text {
        text if member.is_string => kind_of_string(text, spelling),
        "true" | "false" => Kind::Boolean,
        text if text.starts_with(['{', '[']) => Kind::Text,
        text => Spelling::kind_of_number(text),
    }
}

fn sample(input: &Input, shape: &Shape, share: usize, seen: &mut Seen) -> std::io::Result<()> {
    let mut frames = Frames::open(input, 0, shape.separator)?;
    let (mut places, mut style) = (Vec::new(), None);
    if let Grammar::Csv(csv) = &frames.grammar {
        // Another file's spelling of a name is the same column.
        let earlier: Vec<String> = seen.keys().cloned().collect();
        for name in csv.names() {
            let known = find(&earlier, &name).filter(|index| !places.contains(index));
            places.push(known.unwrap_or_else(|| seen.insert_full(name, Default::default()).0));
        }
        style = Some(csv.style);
        style.iter_mut().for_each(|style| style.decimal_comma = shape.decimal_comma.or(style.decimal_comma));
    }
    let spelling = Spelling::new(&shape.options.times, style);
    for _ in 0..(SAMPLE_RECORDS / share).max(20) {
        let Some(frame) = frames.next()? else { break };
        let Some(record) = (frame.body == Body::Record).then(|| frames.text(&frame).ok()).flatten() else {
            continue;
        };
        if let Grammar::Csv(csv) = &frames.grammar {
            let is_total = csv.is_total(record, false);
            for (index, place) in places.iter().enumerate().filter(|_| !is_total) {
                if let Some(cell) = csv.cell(record, index) {
                    widen(&mut seen[*place], kind_of_cell(&cell, &spelling));
                }
            }
            continue;
        }
        let mut found = Vec::new();
        if members(record, &mut String::new(), |key, member| found.push((key.to_owned(), member))).is_err() {
            frames.split(&frame);
            continue;
        }
        for (key, member) in found {
            let kind = seen.entry(key).or_default();
            member.iter().for_each(|member| widen(kind, kind_of_member(member, &spelling)));
        }
        if frame.end > (SAMPLE_BYTES / share as u64).max(64 << 10) || seen.len() > MOST_COLUMNS {
            break;
        }
    }
    Ok(())
}

pub fn columns(inputs: &[Input], shape: &Shape) -> Result<Vec<Wanted>> {
    let mut seen = Seen::new();
    for input in prefetching(inputs) {
        match input.format {
            Format::Parquet => {
                for column in fields(input)?.iter().map(Wanted::like) {
                    widen(seen.entry(column.name).or_default(), column.kind);
                }
            }
            Format::Sse | Format::Eventstream => {}
            _ => sample(input, shape, inputs.len(), &mut seen).map_err(input.failed())?,
        }
        if seen.len() > MOST_COLUMNS {
            let problem = Problem::new(format!("the files have more than {MOST_COLUMNS} columns"));
            return Err(problem.help("declare those you need in `schema`").under("path").into());
        }
    }
    let columns = seen.iter().map(|(name, (kind, sample))| Wanted {
        sample: Some(*sample),
        ..Wanted::new(name, name, kind.unwrap_or(Kind::Text))
    });
    Ok(columns.collect())
}

/// A file that is not sound Parquet has none, and is rejected when it is read.
fn fields(input: &Input) -> Result<Vec<Field>> {
    let file = parquet::open(input).map_err(input.failed())?;
    let fields = file.iter().flat_map(|file| file.schema().fields().iter());
    Ok(fields.map(|field| Field::new(field.name(), field.data_type().clone(), true)).collect())
}

/// The files' own columns, when all are Parquet.
pub fn parquet_fields(inputs: &[Input]) -> Result<Option<Vec<Field>>> {
    if inputs.iter().any(|input| input.format != Format::Parquet) {
        return Ok(None);
    }
    let mut all = IndexMap::new();
    for input in prefetching(inputs) {
        for field in fields(input)? {
            let known: &mut Field = all.entry(field.name().clone()).or_insert_with(|| field.clone());
            let common = datafusion::logical_expr::type_coercion::binary::type_union_resolution(&[
                known.data_type().clone(),
                field.data_type().clone(),
            ]);
            if known.data_type() != field.data_type() {
                known.set_data_type(common.unwrap_or(Kind::Text.arrow()));
            }
        }
    }
    Ok(Some(all.into_values().collect()))
}
