use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use super::*;

fn batch(records: &[&str], key: Option<&str>) -> Arc<Batch> {
    let mut batch = Batch::default();
    records.iter().for_each(|record| batch.push(record.as_bytes()));
    key.iter().for_each(|key| batch.identify(key.as_bytes()));
    Arc::new(batch)
}

fn texts(pieces: &[Records]) -> Vec<String> {
    let text =
        |piece: &Records, number| format!("{number}{}", str::from_utf8(piece.get(number).unwrap()).unwrap());
    pieces.iter().flat_map(|piece| piece.ends.iter().map(move |(number, _)| text(piece, *number))).collect()
}

/// A closed log of three requests: its folder, its one segment, and where each frame ends.
fn three_requests() -> (tempfile::TempDir, PathBuf, Vec<usize>) {
    let folder = tempfile::tempdir().unwrap();
    let log = PushLog::open(folder.path(), None, 1 << 20).unwrap();
    let ends = [&["a", "b"][..], &["c"], &["d", "e"]].map(|records| {
        assert_eq!(log.append(&batch(records, None)), Appended::Stored);
        log.unread(None) as usize
    });
    (folder, log.shared.path(1), ends.into())
}

#[test]
fn a_tail_torn_at_any_byte_is_dropped_and_the_log_goes_on() {
    let (folder, path, ends) = three_requests();
    let whole = fs::read(&path).unwrap();
    for length in ends[1]..ends[2] {
        fs::write(&path, &whole[..length]).unwrap();
        let stream = PushLog::open(folder.path(), None, 1 << 20).unwrap().shared.stream;
        Receipt::open(&folder.path().join("acknowledged")).unwrap().write(stream, 4);
        let log = PushLog::open(folder.path(), None, 1 << 20).unwrap();
        log.append(&batch(&["f"], None));
        let reading = log.read(None, u64::MAX).unwrap();
        assert_eq!(texts(&reading.pieces), ["1a", "2b", "3c", "4f"], "{length}");
        assert_eq!(reading.losses, []);
        fs::remove_file(log.shared.path(2)).unwrap();
    }
}

#[test]
fn acknowledged_requests_that_were_cut_off_or_removed_are_named_once() {
    for case in 0..4 {
        let (folder, path, ends) = three_requests();
        let (length, lost) =
            [(Some(ends[2] - 1), 4..=5), (Some(ends[0]), 3..=5), (Some(0), 1..=5), (None, 1..=5)][case]
                .clone();
        match length {
            Some(length) => fs::write(&path, &fs::read(&path).unwrap()[..length]).unwrap(),
            None => fs::remove_file(&path).unwrap(),
        }
        let log = PushLog::open(folder.path(), None, 1 << 20).unwrap();
        assert!(log.unread(None) > 0);
        let reading = log.read(None, u64::MAX).unwrap();
        assert_eq!(Vec::from_iter(reading.losses.into_iter().map(|loss| loss.records)), [lost]);
        assert_eq!(log.unread(Some(reading.end)), 0);
        log.append(&batch(&["f"], None));
        assert_eq!(texts(&log.read(Some(reading.end), u64::MAX).unwrap().pieces), ["6f"]);
    }
}

#[test]
fn damage_to_any_byte_costs_only_its_request_and_is_named() {
    let (folder, path, ends) = three_requests();
    let whole = fs::read(&path).unwrap();
    for index in 0..whole.len() {
        let mut bytes = whole.clone();
        bytes[index] ^= 0x55;
        fs::write(&path, bytes).unwrap();
        let reading = PushLog::open(folder.path(), None, 1 << 20).unwrap().read(None, u64::MAX).unwrap();
        let (kept, first_lost) = match ends.partition_point(|end| *end <= index) {
            _ if index < segment::HEADER_BYTES as usize => ("1a 2b 3c 4d 5e", None),
            0 => ("3c 4d 5e", Some(1)),
            1 => ("1a 2b 4d 5e", Some(3)),
            _ => ("1a 2b 3c", Some(4)),
        };
        assert_eq!(texts(&reading.pieces).join(" "), kept, "{index}");
        let losses: Vec<_> = reading.losses.iter().map(|loss| (&loss.file, *loss.records.start())).collect();
        assert_eq!(losses, Vec::from_iter(first_lost.map(|first| (&path, first))), "{index}");
    }
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let (folder, path, _) = three_requests();
    fs::write(&path, segment::header(Some(2))).unwrap();
    let error = PushLog::open(folder.path(), None, 1 << 20).err().unwrap().to_string();
    assert!(error.contains("format 2") && error.contains(path.to_str().unwrap()), "{error}");
}

#[test]
fn a_commit_makes_room_and_numbers_and_keys_outlive_their_segments() {
    let folder = tempfile::tempdir().unwrap();
    let log = PushLog::open(folder.path(), None, 150).unwrap();
    let outcomes = ["a", "b", "a", "c"].map(|key| log.append(&batch(&[key], Some(key))));
    assert_eq!(outcomes, [Appended::Stored, Appended::Stored, Appended::Repeated, Appended::Full]);
    let first = log.read(None, 1).unwrap();
    log.trim(first.end).unwrap();
    let second = log.read(Some(first.end), 1).unwrap();
    log.trim(second.end).unwrap();
    assert_eq!([texts(&first.pieces), texts(&second.pieces)], [["1a"], ["2b"]]);
    assert_eq!(fs::read_dir(folder.path().join("log")).unwrap().count(), 0);

    let log = PushLog::open(folder.path(), Some(second.end), 150).unwrap();
    let outcomes = [("a", "a"), ("b", "b"), ("other", "a")]
        .map(|(record, key)| log.append(&batch(&[record], Some(key))));
    assert_eq!(outcomes, [Appended::Repeated, Appended::Repeated, Appended::Stored]);
    assert_eq!(texts(&log.read(Some(second.end), u64::MAX).unwrap().pieces), ["3other"]);
}

#[test]
fn the_quarantine_gives_back_what_is_asked_for_until_it_expires() {
    let folder = tempfile::tempdir().unwrap();
    let open = |keep_for| Quarantine::open(folder.path(), keep_for, 8192).unwrap();
    let mut quarantine = open(Duration::MAX);
    for first in [1, 11, 11, 21] {
        quarantine.keep(7, &BTreeMap::from([(first, &b"x"[..]), (first + 2, b"y")])).unwrap();
    }
    let wanted = [(7, 1), (7, 12), (7, 13), (7, 21), (8, 23)];
    assert_eq!(texts(&open(Duration::MAX).find(&wanted).unwrap()), ["13y", "21x"]);
    assert!(open(Duration::ZERO).find(&wanted).unwrap().is_empty());
    assert_eq!(fs::read_dir(folder.path().join("quarantine")).unwrap().count(), 0);
}
