//! The ready pipelines, embedded with their samples.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use include_dir::{Dir, DirEntry, include_dir};
use weir_engine::pipeline::Pipeline;
use weir_engine::{Error, Problem, Result};

static PIPELINES: Dir = include_dir!("$CARGO_MANIFEST_DIR/../pipelines");

pub fn names() -> impl Iterator<Item = &'static str> {
    PIPELINES.files().filter_map(|file| file.path().to_str()?.strip_suffix(".yaml"))
}

fn text(name: &str) -> Result<&'static str> {
    let text = PIPELINES.get_file(format!("{name}.yaml")).and_then(|file| file.contents_utf8());
    text.ok_or_else(|| Problem::new(format!("no pipeline `{name}` is shipped")).suggest(name, names()).into())
}

pub fn pipeline(name: &str, set: &[(String, String)]) -> Result<Pipeline> {
    Pipeline::parse(Path::new(&format!("{name}.yaml")), text(name)?, set)
}

/// Where [`init`] puts a pipeline's settings if the folder has its own.
pub fn spare_settings(name: &str) -> PathBuf {
    format!("weir.{name}.yaml").into()
}

/// Writes `NAME.yaml`, the samples that it names and any settings into the current folder. Overwrites nothing.
pub fn init(name: &str) -> Result<Vec<PathBuf>> {
    let text = text(name)?;
    let mut files = vec![(PathBuf::from(format!("{name}.yaml")), text.as_bytes())];
    let settings = PIPELINES.get_file(format!("settings/{name}.yaml"));
    if let Some(settings) = settings.map(|file| file.contents()) {
        let is_taken = fs::read("weir.yaml").is_ok_and(|present| present != settings);
        files.push((if is_taken { spare_settings(name) } else { "weir.yaml".into() }, settings));
    }
    let samples = PIPELINES.get_dir("samples").into_iter().flat_map(Dir::dirs);
    for folder in samples.filter(|folder| text.contains(&*folder.path().to_string_lossy())) {
        list(folder, &mut files);
    }
    files.retain(|(path, contents)| !fs::read(path).is_ok_and(|present| present == *contents));
    if let Some((path, _)) = files.iter().find(|(path, _)| path.exists()) {
        return Err(Error::Refused(format!(
            "{} already exists; move it, or use another folder",
            path.display()
        )));
    }
    for (path, contents) in &files {
        let folder = path.parent().unwrap_or(Path::new(""));
        let written = fs::create_dir_all(folder).and_then(|()| File::create_new(path)?.write_all(contents));
        written.map_err(Error::at(path))?;
    }
    Ok(files.into_iter().map(|(path, _)| path).collect())
}

fn list(folder: &'static Dir, files: &mut Vec<(PathBuf, &'static [u8])>) {
    for entry in folder.entries() {
        match entry {
            DirEntry::Dir(inner) => list(inner, files),
            DirEntry::File(file) => files.push((file.path().to_owned(), file.contents())),
        }
    }
}
