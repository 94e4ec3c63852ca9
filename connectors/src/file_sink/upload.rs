//! Publishes staged files to a bucket, where an object appears whole and nothing can be renamed.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use weir_engine::Result;

use super::staging::{Staging, is_part};
use crate::s3::{Place, wait};

impl Staging {
    pub(super) fn upload_file(self, place: &Place) -> Result<()> {
        place.client.upload(vec![(place.key.clone(), self.staged(0))])
    }

    /// The same delivery always gives the same names.
    ///
    /// A whole table's parts have the epoch 0 and are numbered within their partitions. Each therefore
    /// overwrites the one before it, so that a reader never finds both tables in a partition.
    pub(super) fn upload_parts(self, place: &Place, epoch: u64, replaces: bool) -> Result<()> {
        let (mut files, mut counts) = (Vec::new(), HashMap::<&Path, usize>::new());
        for (index, folder) in self.folders.iter().enumerate() {
            let count = counts.entry(folder).or_default();
            let name = if replaces { self.part_name(0, *count) } else { self.part_name(epoch, index) };
            files.push((format!("{}{}", place.folder(), folder.join(name).display()), self.staged(index)));
            *count += 1;
        }
        if replaces {
            let mut earlier = self.uploaded_parts(place)?;
            files.iter().for_each(|(key, _)| _ = earlier.remove(key));
            place.client.remove(earlier.into_iter().collect())?;
        }
        place.client.upload(files)
    }

    /// The keys of this owner's parts, in any format.
    fn uploaded_parts(&self, place: &Place) -> Result<BTreeSet<String>> {
        let (client, root, prefix) = (Arc::clone(&place.client), place.folder(), self.part_prefix());
        let is_ours = |key: &String| {
            let mut last_first = key.get(place.folder().len()..).unwrap_or_default().rsplit('/');
            last_first.next().is_some_and(|name| is_part(name, &prefix))
                && last_first.all(|folder| folder.contains('='))
        };
        let listed = wait(async move { client.list(&root, None).await })?.objects;
        Ok(listed.into_iter().map(|object| object.location.to_string()).filter(is_ours).collect())
    }
}
