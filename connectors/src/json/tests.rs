use serde::de::IgnoredAny;
use serde_json::Value;

use super::*;

fn random_value(random: &mut fastrand::Rng, depth: usize) -> Value {
    let text = |random: &mut fastrand::Rng| -> String {
        let pieces = ["word ", "a", "\"", "\\", "\n", "\r", "é", "😀", "\u{1}", "/", "0123456789abcdef"];
        let longest = if random.bool() { 4 } else { 60 };
        (0..random.usize(..longest)).map(|_| pieces[random.usize(..pieces.len())]).collect()
    };
    match random.usize(..if depth == 0 { 6 } else { 9 }) {
        0 => Value::Null,
        1 => random.bool().into(),
        2 => (random.i64(..) >> random.u32(..64)).into(),
        3 => [0.5, -1.25e-7, 3e30][random.usize(..3)].into(),
        4 | 5 => text(random).into(),
        6 => (0..random.usize(..4)).map(|_| random_value(random, depth - 1)).collect(),
        _ => (0..random.usize(..4)).map(|_| (text(random), random_value(random, depth - 1))).collect(),
    }
}

fn rebuild(json: Json) -> Value {
    match json.kind() {
        Kind::Null => Value::Null,
        Kind::Text | Kind::Escaped => json.text().into(),
        Kind::Number | Kind::Boolean => serde_json::from_str(json.written()).unwrap(),
        Kind::Array => json.items().into_iter().map(rebuild).collect(),
        Kind::Object => {
            let mut map = serde_json::Map::new();
            json.each_member(|key, value| drop(map.insert(key.text().into(), rebuild(value))));
            map.into()
        }
    }
}

/// Reads as the dialects do, descending instead of skipping.
fn descend(cursor: &mut Cursor) -> Step {
    match cursor.peek() {
        b'[' => cursor.array(descend),
        _ if cursor.small_integer().is_some() => Ok(()),
        _ => object_in_order!(cursor, "" "a" "word ", |cursor, _| descend(cursor)),
    }
}

fn verdicts(text: &str) -> [bool; 2] {
    let mut cursor = Cursor::new(text);
    [Json::parse(text).is_ok(), descend(&mut cursor).and_then(|()| cursor.finish()).is_ok()]
}

#[test]
fn agrees_with_serde_json_on_valid_and_mutated_text() {
    let mut random = fastrand::Rng::with_seed(2);
    let intruders: Vec<char> = "\"\\{}[],:0-+.eEu tn\n\0\u{c}é".chars().collect();
    let mut refused = 0;
    for _ in 0..1500 {
        let value = random_value(&mut random, 3);
        let text = if random.bool() { value.to_string() } else { format!("{value:#}") };
        assert_eq!(rebuild(Json::parse(&text).unwrap()), serde_json::from_str::<Value>(&text).unwrap());
        for _ in 0..12 {
            let mut letters: Vec<char> = text.chars().collect();
            let (at, intruder) = (random.usize(..letters.len()), intruders[random.usize(..intruders.len())]);
            match random.usize(..5) {
                0 => letters.truncate(at),
                1 => drop(letters.remove(at)),
                2 => letters.insert(at, intruder),
                3 => letters.push(intruder),
                _ => letters[at] = intruder,
            }
            let mutant: String = letters.into_iter().collect();
            let valid = serde_json::from_str::<IgnoredAny>(&mutant).is_ok();
            assert_eq!(verdicts(&mutant), [valid; 2], "{mutant}");
            refused += usize::from(!valid);
        }
    }
    assert!((6000..17000).contains(&refused), "{refused}");
}

#[test]
fn depth_is_limited() {
    let nested = |depth: usize| format!("{}{}", "[".repeat(depth), "]".repeat(depth));
    assert_eq!(verdicts(&nested(MAX_DEPTH)), [true; 2]);
    assert_eq!(verdicts(&nested(MAX_DEPTH + 1)), [false; 2]);
    let endless = "{\"a\":".repeat(100_000);
    assert!(Json::parse(&endless).err().unwrap().describe(&endless).contains("128 levels"));
}
