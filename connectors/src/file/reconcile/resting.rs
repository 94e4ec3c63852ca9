//! Objects that are as they were, and so are not fetched.
//!
//! Until the new files are sorted out their streams are left free, as if they had vanished. Digests and
//! trails then show what continues or repeats them.

use weir_engine::Result;

use super::Reconciler;
use crate::file::copies::Original;
use crate::file::position::Stream;
use crate::file::survey::digest_at;
use crate::file::window::Window;

impl Reconciler<'_> {
    /// Gives each its stream back, unless a longer file has taken that. It is then a shorter copy.
    pub(super) fn claim_resting(&mut self) -> Result<()> {
        for (index, input) in std::mem::take(&mut self.resting) {
            match self.is_claimed(index) {
                true => _ = self.state.copies.insert(input.stamp),
                false => self.claim(index, Original { input, copies: Vec::new() })?,
            }
        }
        Ok(())
    }

    /// Whether `part` is the start of one whose trail is on another machine.
    pub(super) fn starts_resting(&self, part: &Stream) -> Result<bool> {
        for index in self.alike(part) {
            let (trails, id) = (self.memory.trails.as_ref(), self.state.streams[index].id);
            let has_trail = || trails.is_some_and(|trails| trails.reaches(part.chain, id));
            let Some(listed) = self.resting.get(&index).filter(|_| !has_trail()) else { continue };
            let whole = listed.clone().fetched(None)?;
            let start = Window::hashing(&whole).and_then(|mut window| digest_at(&mut window, part.known.0));
            if start.map_err(whole.failed())? == Some(part.known) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
