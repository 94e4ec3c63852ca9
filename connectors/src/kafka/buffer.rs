//! Messages that were fetched and wait for an epoch, already laid out as the decoder wants them.

use std::collections::VecDeque;

use super::position::Partition;
use crate::messages::Chunk;

/// Messages that trickle in share a chunk up to this size.
const SMALL_CHUNK: usize = 256 << 10;
/// What a message costs besides its value, so that empty ones cannot pile up without bound.
const OVERHEAD: usize = size_of::<(u64, usize)>();

/// One partition's waiting messages.
pub struct Lane {
    pub partition: Partition,
    chunks: VecDeque<Chunk>,
    /// Every offset before this has been fetched, or holds no message.
    fetched: i64,
    /// Where a bounded read stops.
    end: Option<i64>,
}

impl Lane {
    pub fn new(partition: Partition, next: i64, end: Option<i64>) -> Self {
        Self { partition, chunks: VecDeque::new(), fetched: next, end }
    }

    /// The first offset that has not been taken.
    pub fn next(&self) -> i64 {
        let waiting = self.chunks.front().and_then(|chunk| chunk.messages.first());
        waiting.map_or(self.fetched, |(offset, _)| *offset as i64)
    }

    /// How many offsets have been fetched and not taken.
    pub fn waiting(&self) -> u64 {
        (self.fetched - self.next()) as u64
    }

    pub fn is_complete(&self) -> bool {
        self.end.is_some_and(|end| self.fetched >= end)
    }

    /// Passes over transaction markers, aborted messages and the gaps that compaction leaves.
    pub fn reach(&mut self, offset: i64) {
        self.fetched = self.fetched.max(self.end.map_or(offset, |end| offset.min(end)));
    }

    fn empty_chunk(&self) -> Chunk {
        let (origin, stream) = (self.partition.origin(), self.partition.stream);
        Chunk { origin, stream, ..Chunk::default() }
    }
}

fn weight(chunk: &Chunk) -> usize {
    chunk.bytes.len() + chunk.messages.len() * OVERHEAD
}

pub struct Buffer {
    pub lanes: Vec<Lane>,
    weight: usize,
    /// The lane that is served first. It rotates, because the last one gets only what is left.
    turn: usize,
}

impl Buffer {
    pub fn new(lanes: Vec<Lane>) -> Self {
        Self { lanes, weight: 0, turn: 0 }
    }

    pub fn weight(&self) -> usize {
        self.weight
    }

    /// Adds one partition's messages, each an offset and a value, in order.
    pub fn push<'a>(
        &mut self,
        lane: usize,
        messages: impl ExactSizeIterator<Item = (i64, &'a [u8])> + Clone,
    ) {
        let lane = &mut self.lanes[lane];
        let size: usize = messages.clone().map(|(_, value)| value.len()).sum();
        let small = lane.chunks.pop_back_if(|last| weight(last) + size < SMALL_CHUNK);
        let mut chunk = small.unwrap_or_else(|| lane.empty_chunk());
        self.weight -= weight(&chunk);
        chunk.bytes.reserve(size);
        chunk.messages.reserve(messages.len());
        for (offset, value) in messages {
            if offset >= lane.fetched && lane.end.is_none_or(|end| offset < end) {
                chunk.bytes.extend_from_slice(value);
                chunk.messages.push((offset as u64, chunk.bytes.len()));
            }
            lane.reach(offset + 1);
        }
        self.weight += weight(&chunk);
        if !chunk.messages.is_empty() {
            lane.chunks.push_back(chunk);
        }
    }

    /// Takes up to the first message past `budget`, in equal shares from the lanes that have any.
    pub fn take(&mut self, budget: usize) -> Vec<Chunk> {
        let mut taken = Vec::new();
        if self.weight <= budget {
            self.lanes.iter_mut().for_each(|lane| taken.extend(lane.chunks.drain(..)));
            self.weight = 0;
            return taken;
        }
        let mut left = budget.max(1);
        self.turn = (self.turn + 1) % self.lanes.len();
        while left > 0 && self.weight > 0 {
            let share = left.div_ceil(self.lanes.iter().filter(|lane| !lane.chunks.is_empty()).count());
            for lane in (self.turn..self.lanes.len()).chain(0..self.turn) {
                if left == 0 {
                    break;
                }
                let got = take_from(&mut self.lanes[lane], share.min(left), &mut taken);
                left = left.saturating_sub(got);
                self.weight -= got;
            }
        }
        taken
    }
}

fn take_from(lane: &mut Lane, share: usize, taken: &mut Vec<Chunk>) -> usize {
    let mut got = 0;
    while got < share
        && let Some(mut chunk) = lane.chunks.pop_front()
    {
        let mut sums = chunk.messages.iter().zip(1..).map(|((_, end), count)| end + count * OVERHEAD);
        if let Some(last) =
            sums.position(|sum| got + sum >= share).filter(|last| last + 1 < chunk.messages.len())
        {
            let cut = chunk.messages[last].1;
            let mut rest = lane.empty_chunk();
            rest.bytes = chunk.bytes.split_off(cut);
            rest.messages =
                chunk.messages.drain(last + 1..).map(|(offset, end)| (offset, end - cut)).collect();
            lane.chunks.push_front(rest);
        }
        got += weight(&chunk);
        taken.push(chunk);
    }
    got
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_budget_gives_each_message_once_in_order_and_starves_no_partition() {
        let value =
            |lane: usize, offset: i64| format!("{lane}:{offset};").repeat(offset as usize % 5).into_bytes();
        for budget in [1, 40, 333, 5000, usize::MAX] {
            let lanes = (0..3).map(|number| Lane::new(Partition::new("t", "id", number), 0, Some(200)));
            let mut buffer = Buffer::new(lanes.collect());
            for lane in 0..3 {
                let messages: Vec<_> = (0..110).map(|n| (n * 2, value(lane, n * 2))).collect();
                for run in messages.chunks(7) {
                    buffer.push(lane, run.iter().map(|(offset, value)| (*offset, &value[..])));
                }
            }
            let mut seen = [0, 0, 0];
            while buffer.weight() > 0 {
                let chunks = buffer.take(budget);
                assert!(chunks.iter().map(weight).sum::<usize>() <= budget.saturating_add(OVERHEAD + 24));
                for chunk in chunks {
                    let (lane, mut start) = (chunk.origin[2..].parse::<usize>().unwrap(), 0);
                    for (offset, end) in chunk.messages {
                        assert_eq!(
                            (offset as i64, &chunk.bytes[start..end]),
                            (seen[lane], &value(lane, seen[lane])[..])
                        );
                        (seen[lane], start) = (seen[lane] + 2, end);
                    }
                }
                assert_eq!(buffer.lanes.iter().map(Lane::next).collect::<Vec<_>>(), seen);
                assert!(seen.iter().max().unwrap() - seen.iter().min().unwrap() <= 60, "{budget}: {seen:?}");
            }
            assert_eq!(seen, [200; 3]);
        }
    }
}
