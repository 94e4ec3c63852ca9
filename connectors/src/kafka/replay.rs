//! Finds single messages again, by their offsets.

use std::collections::BTreeSet;

use weir_engine::Result;

use super::buffer::Lane;
use super::cluster::{Cluster, PATIENCE};
use super::feed::read_through;
use super::position::{Offsets, Partition};
use crate::messages::Chunk;

/// Reading through fewer offsets than this is quicker than starting again after them.
const LONG_GAP: u64 = 100_000;

/// Those of `records`, each a stream and an offset, that Kafka still has.
pub fn find(cluster: &Cluster, offsets: &Offsets, records: &[(i64, u64)]) -> Result<Vec<Chunk>> {
    let wanted: BTreeSet<(i64, u64)> = records.iter().copied().collect();
    let mut found = Vec::new();
    for name in offsets.topics.keys() {
        if cluster.describe(name, PATIENCE)?.is_none() {
            continue;
        }
        let survey = cluster.survey(name)?;
        // Each pass reads one range of every partition that has one left.
        let mut passes: Vec<Vec<Lane>> = Vec::new();
        for (number, &(first, end)) in survey.partitions.iter().enumerate() {
            let partition = Partition::new(name, &survey.id, number);
            let kept =
                wanted.range((partition.stream, first as u64)..(partition.stream, end.max(first) as u64));
            let kept: Vec<u64> = kept.map(|(_, offset)| *offset).collect();
            for (pass, near) in kept.chunk_by(|a, b| b - a < LONG_GAP).enumerate() {
                passes.resize_with(passes.len().max(pass + 1), Vec::new);
                let end = near.last().map(|last| *last as i64 + 1);
                passes[pass].push(Lane::new(partition.clone(), near[0] as i64, end));
            }
        }
        for lanes in passes {
            let check = || cluster.survey(name).map(drop);
            read_through(cluster.settings(), lanes, check, |chunk| found.extend(only(&wanted, chunk)))?;
        }
    }
    Ok(found)
}

fn only(wanted: &BTreeSet<(i64, u64)>, chunk: Chunk) -> Option<Chunk> {
    let (mut bytes, mut messages, mut start) = (Vec::new(), Vec::new(), 0);
    for &(offset, end) in &chunk.messages {
        if wanted.contains(&(chunk.stream, offset)) {
            bytes.extend_from_slice(&chunk.bytes[start..end]);
            messages.push((offset, bytes.len()));
        }
        start = end;
    }
    (!messages.is_empty()).then_some(Chunk { bytes, messages, ..chunk })
}
