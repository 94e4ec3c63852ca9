//! Objects in buckets, as a source's files.
//!
//! `prefix` lists them. One whose key and ETag are those of a stream is *resting*, and is not fetched
//! again. `arrivals` lets the others in, an epoch's worth at a time.

mod arrivals;
mod prefix;

use std::ops::Range;

use weir_engine::Result;

pub use self::arrivals::Arrivals;
use self::prefix::Prefix;
use super::Format;
use super::input::Input;
use super::listing::{Paths, Skipped, Tolerate};
use crate::s3::{Object, Prefetch};

/// An object, and whether the user named it.
type Sighting = (Object, bool);

impl Paths {
    /// Every object, with its first bytes.
    pub(super) fn inspect_objects(&self, tolerate: Tolerate, skipped: &mut Skipped) -> Result<Vec<Input>> {
        let prefixes = self.prefixes(tolerate)?;
        for (reason, count) in prefixes.iter().flat_map(|prefix| &prefix.skipped) {
            *skipped.entry(reason.clone()).or_default() += count;
        }
        let sightings = distinct(&prefixes).into_iter().cloned().collect();
        inspect(sightings, self.format, false).filter_map(|(_, input)| input.transpose()).collect()
    }

    fn prefixes(&self, tolerate: Tolerate) -> Result<Vec<Prefix>> {
        self.places.iter().map(|place| Prefix::list(self, place, tolerate)).collect()
    }
}

/// In the order of their paths, and each once however many of those reach it.
fn distinct(prefixes: &[Prefix]) -> Vec<&Sighting> {
    let mut all = Vec::from_iter(prefixes.iter().flat_map(|prefix| &prefix.objects));
    if prefixes.len() > 1 {
        all.sort_by_cached_key(|(object, named)| (object.url(), !named));
        all.dedup_by_key(|(object, _)| object.url());
    }
    all
}

/// Each listed stamp with its input, or `None` if the object has gone. Many are fetched at once: all of
/// each if `are_read_whole`, or else its start.
fn inspect(
    mut sightings: Vec<Sighting>,
    format: Option<Format>,
    are_read_whole: bool,
) -> impl Iterator<Item = (u64, Result<Option<Input>>)> {
    let fits = |size: fn(&Object) -> u64| {
        sightings.iter().map(|(object, _)| size(object)).sum::<u64>() <= Prefetch::ROOM
    };
    let end = if are_read_whole && fits(|object| object.size) { u64::MAX } else { 1 };
    if !fits(Object::first_bytes) {
        sightings = sightings.into_iter().map(|(object, named)| (object.sparingly(), named)).collect();
    }
    (0..sightings.len()).map(move |index| {
        Prefetch::start(sightings[index..].iter().map(|(object, _)| (object, 0..end)));
        let (object, named) = &sightings[index];
        let input = |latest| Input::listed(latest, *named).fetched(format);
        (object.stamp, object.clone().latest().and_then(|latest| latest.map(input).transpose()))
    })
}

/// Starts to fetch these ranges, of the inputs that are objects.
pub fn prefetch<'a>(upcoming: impl Iterator<Item = (&'a Input, Range<u64>)>) {
    Prefetch::start(upcoming.map_while(|(input, range)| Some((input.object.as_deref()?, range))));
}

/// Goes through `inputs`, and has the start of each fetched by the time that it comes.
pub fn prefetching(inputs: &[Input]) -> impl Iterator<Item = &Input> {
    inputs.iter().enumerate().map(|(index, input)| {
        prefetch(inputs[index..].iter().map(|input| (input, 0..1)));
        input
    })
}
