//! Reads statements from a terminal, with a history and completion.

use std::collections::BTreeSet;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use rustyline::completion::Completer;
use rustyline::error::ReadlineError;
use rustyline::history::FileHistory;
use rustyline::{CompletionType, Config, Context, Editor};
use weir_engine::{Error, Result};

const HISTORY_LINES: usize = 1000;
const KEYWORDS: &str = "SELECT DISTINCT FROM WHERE GROUP ORDER HAVING QUALIFY LIMIT OFFSET JOIN LEFT UNION WITH \
                        CASE WHEN THEN ELSE BETWEEN LIKE NULL INTERVAL OVER PARTITION FILTER DESC EXPLAIN \
                        ANALYZE DESCRIBE SHOW TABLES COLUMNS";

/// Tables, columns and functions.
struct Names(BTreeSet<String>);

impl Completer for Names {
    type Candidate = String;

    fn complete(&self, line: &str, end: usize, _: &Context<'_>) -> rustyline::Result<(usize, Vec<String>)> {
        let start = line[..end].trim_end_matches(|c: char| c.is_alphanumeric() || c == '_').len();
        let (typed, is_lower) =
            (line[start..end].to_lowercase(), !line[start..end].contains(char::is_uppercase));
        let keywords =
            KEYWORDS.split(' ').map(|word| if is_lower { word.to_lowercase() } else { word.into() });
        let names = self.0.iter().filter(|_| is_lower).cloned();
        let fitting =
            names.chain(keywords).filter(|word| !typed.is_empty() && word.to_lowercase().starts_with(&typed));
        Ok((start, fitting.collect::<BTreeSet<_>>().into_iter().collect()))
    }
}

impl rustyline::hint::Hinter for Names {
    type Hint = String;
}
impl rustyline::highlight::Highlighter for Names {}
impl rustyline::validate::Validator for Names {}
impl rustyline::Helper for Names {}

pub struct Shell {
    editor: Editor<Names, FileHistory>,
    history: Option<PathBuf>,
}

fn failed(error: ReadlineError) -> Error {
    Error::Refused(format!("cannot read the terminal: {error}"))
}

/// A shell works without one, as under a home that cannot be written.
fn history_file() -> Option<PathBuf> {
    let state = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from);
    let folder = state.or_else(|| Some(std::env::home_dir()?.join(".local/state")))?.join("weir");
    DirBuilder::new().recursive(true).mode(0o700).create(&folder).ok()?;
    Some(folder.join("history"))
}

impl Shell {
    pub fn open(names: BTreeSet<String>) -> Result<Self> {
        let config = Config::builder().completion_type(CompletionType::List).max_history_size(HISTORY_LINES);
        let mut editor = Editor::with_config(config.map_err(failed)?.build()).map_err(failed)?;
        editor.set_helper(Some(Names(names)));
        let history = history_file();
        history.iter().for_each(|path| drop(editor.load_history(path)));
        Ok(Self { editor, history })
    }

    /// Lines up to one that ends with `;`. `None` when the user leaves.
    pub fn read(&mut self) -> Result<Option<String>> {
        let mut text = String::new();
        while !text.trim_end().ends_with(';') {
            let is_leaving =
                |line: &str| matches!(line.trim().trim_end_matches(';'), "exit" | "quit" | "\\q");
            match self.editor.readline(if text.is_empty() { "weir> " } else { "   -> " }) {
                Ok(line) if text.is_empty() && is_leaving(&line) => return Ok(None),
                Ok(line) if text.is_empty() && line.trim().is_empty() => {}
                Ok(line) => text += &(line + "\n"),
                Err(ReadlineError::Interrupted) => text.clear(),
                Err(ReadlineError::Eof) => return Ok(None),
                Err(error) => return Err(failed(error)),
            }
        }
        self.editor.add_history_entry(text.trim_end()).map_err(failed)?;
        self.history.iter().for_each(|path| drop(self.editor.append_history(path)));
        Ok(Some(text))
    }
}
