//! The objects that one path in a bucket stands for, and how often that is found out again.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weir_engine::{Problem, Result};

use super::Sighting;
use crate::file::listing::{GLOB_OPTIONS, Paths, Skipped, Tolerate, reason_to_skip};
use crate::s3::{Job, Object, Pages, Place};

/// So a followed path makes one request a second for full listings, and at most one more for its end.
const PAUSE_PER_REQUEST: Duration = Duration::from_secs(1);
const LISTINGS_PER_PAUSE: u32 = 5;
const WILDCARDS: [char; 3] = ['*', '?', '['];

pub struct Prefix {
    place: Place,
    /// `None` if the path has no wildcard, or names an object or a folder as it stands.
    glob: Option<glob::Pattern>,
    pub objects: Vec<Sighting>,
    pub skipped: Skipped,
    /// The greatest key listed, if that took several requests. Keys that follow time come after it.
    end: Option<String>,
    next_listing: Instant,
    next_look_at_end: Instant,
    running: Option<Running>,
}

struct Running {
    job: Job<Pages>,
    is_full: bool,
    started: Instant,
}

/// The path without what only says that it is a folder.
fn stem(place: &Place) -> &str {
    let key = place.key.trim_end_matches('/');
    if key == "**" { "" } else { key.strip_suffix("/**").unwrap_or(key) }
}

async fn request(place: Place, after: Option<String>) -> Result<Pages> {
    let (client, stem) = (&place.client, stem(&place));
    if let Some(wildcard) = stem.find(WILDCARDS) {
        return client.list(&stem[..wildcard], after).await;
    }
    let may_be_object = !stem.is_empty() && stem == place.key && after.is_none();
    let listed = client.list(&if stem.is_empty() { String::new() } else { format!("{stem}/") }, after).await;
    match listed {
        Ok(pages) if pages.objects.is_empty() && may_be_object => {
            Ok(Pages { objects: client.head(stem).await?.into_iter().collect(), requests: 1 })
        }
        // A key may be allowed to read an object and not to list any.
        Err(refusal @ weir_engine::Error::Refused(_)) if may_be_object => {
            let object = client.head(stem).await.ok().flatten().ok_or(refusal)?;
            Ok(Pages { objects: vec![object], requests: 1 })
        }
        other => other,
    }
}

impl Prefix {
    pub fn list(paths: &Paths, place: &Place, tolerate: Tolerate) -> Result<Self> {
        let now = Instant::now();
        let mut prefix = Self {
            place: place.clone(),
            glob: None,
            objects: Vec::new(),
            skipped: Skipped::new(),
            end: None,
            next_listing: now,
            next_look_at_end: now,
            running: None,
        };
        prefix.take(paths, Job::start(request(place.clone(), None))?.wait()?, Some(now))?;
        // An emptied folder leaves no trace in a bucket, so only a first run can tell it from a mistake.
        match (tolerate, prefix.objects.is_empty(), prefix.skipped.is_empty()) {
            (Tolerate::Nothing, true, true) => {
                Err(Problem::new(format!("`{}` matches no object", place.url())).under("path").into())
            }
            (Tolerate::Nothing, true, false) => {
                Err(crate::file::listing::of_no_known_format(&place.url(), &prefix.skipped)
                    .under("path")
                    .into())
            }
            _ => Ok(prefix),
        }
    }

    /// Never waits. Returns whether the objects have changed.
    pub fn poll(&mut self, paths: &Paths) -> Option<Result<bool>> {
        let now = Instant::now();
        let Some(running) = &self.running else {
            let after = self.end.clone().filter(|_| now < self.next_listing);
            if now < if after.is_some() { self.next_look_at_end } else { self.next_listing } {
                return None;
            }
            let is_full = after.is_none();
            return match Job::start(request(self.place.clone(), after)) {
                Ok(job) => {
                    self.running = Some(Running { job, is_full, started: now });
                    None
                }
                Err(error) => Some(Err(error)),
            };
        };
        let (outcome, started) = (running.job.outcome()?, running.is_full.then_some(running.started));
        self.running = None;
        self.next_look_at_end = now + PAUSE_PER_REQUEST;
        if let Some(started) = started {
            // For when it failed, perhaps at its last page.
            self.next_listing = now + PAUSE_PER_REQUEST.max(started.elapsed().min(PAUSE_PER_REQUEST * 60));
        }
        Some(outcome.and_then(|pages| self.take(paths, pages, started)))
    }

    /// `started` is that of a full listing. Without it, `pages` come after the others.
    fn take(&mut self, paths: &Paths, pages: Pages, started: Option<Instant>) -> Result<bool> {
        let (Pages { mut objects, requests }, now) = (pages, Instant::now());
        let (last, stem) =
            (objects.last().map(|object| object.location.to_string()), stem(&self.place).to_owned());
        objects.retain(|object| object.size > 0);
        self.next_look_at_end = now + PAUSE_PER_REQUEST * if started.is_some() { 1 } else { requests };
        let mut earlier = Vec::new();
        if let Some(started) = started {
            self.next_listing =
                now + (PAUSE_PER_REQUEST * requests).max((now - started) * LISTINGS_PER_PAUSE);
            self.end = last.filter(|_| requests > 1);
            let is_literal = !stem.contains(WILDCARDS)
                || objects.iter().any(|object| below(&stem, object.location.as_ref()).is_some());
            self.glob = (!is_literal).then(|| glob::Pattern::new(&stem)).transpose().map_err(|error| {
                let message =
                    format!("`{}` is neither an object nor a glob: {}", self.place.url(), error.msg);
                Problem::new(message).under("path")
            })?;
            (earlier, self.skipped) = (std::mem::take(&mut self.objects), Skipped::new());
        } else if last.is_some() {
            self.end = last;
        }
        let (kept, is_folder) = (self.objects.len(), stem != self.place.key);
        for object in objects {
            let key: &str = object.location.as_ref();
            let rest = self.glob.as_ref().map_or_else(|| below(&stem, key), |glob| below_match(glob, key));
            let Some(rest) = rest.filter(|rest| !(rest.is_empty() && is_folder)) else { continue };
            let named = rest.is_empty();
            if rest.split('/').any(|part| part.starts_with('.')) {
                *self.skipped.entry("hidden file or folder".into()).or_default() += 1;
            } else if named || paths.takes(Path::new(rest)) {
                self.objects.push((Object::new(&self.place.client, object), named));
            } else {
                *self.skipped.entry(reason_to_skip(Path::new(rest))).or_default() += 1;
            }
        }
        let stamp = |(object, _): &Sighting| object.stamp;
        Ok(!self.objects[kept..].iter().map(stamp).eq(earlier.iter().map(stamp)))
    }

    /// Takes note that the object which was listed with `stamp` is now `latest`.
    pub fn revise(&mut self, stamp: u64, latest: Option<&Arc<Object>>) {
        let Some(index) = self.objects.iter().position(|(object, _)| object.stamp == stamp) else { return };
        match latest {
            Some(latest) => self.objects[index].0 = Object::clone(latest),
            None => drop(self.objects.remove(index)),
        }
    }
}

/// What follows the folder `stem` in `key`: nothing, if they are the same.
fn below<'a>(stem: &str, key: &'a str) -> Option<&'a str> {
    let rest = key.strip_prefix(stem)?;
    if stem.is_empty() || rest.is_empty() { Some(rest) } else { rest.strip_prefix('/') }
}

/// The same, for the key itself or the nearest of its folders that `glob` matches.
fn below_match<'a>(glob: &glob::Pattern, key: &'a str) -> Option<&'a str> {
    let mut ends = [key.len()].into_iter().chain(key.rmatch_indices('/').map(|(end, _)| end));
    below(&key[..ends.find(|end| glob.matches_with(&key[..*end], GLOB_OPTIONS))?], key)
}
