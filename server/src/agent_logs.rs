//! Where coding agents keep their logs.

use std::env;
use std::path::{Path, PathBuf};

use weir_engine::{Problem, Result};

/// The folders of Claude Code and Codex that hold any log.
pub fn find() -> Result<Vec<String>> {
    let home = env::home_dir().unwrap_or_default();
    let config = env::var_os("XDG_CONFIG_HOME").map_or_else(|| home.join(".config"), PathBuf::from);
    let claude = roots("CLAUDE_CONFIG_DIR", [config.join("claude"), home.join(".claude")]);
    let codex = roots("CODEX_HOME", [home.join(".codex")]);
    let mut folders: Vec<PathBuf> = claude.iter().map(|root| root.join("projects")).collect();
    folders.extend(codex.iter().flat_map(|root| [root.join("sessions"), root.join("archived_sessions")]));

    let found: Vec<String> =
        folders.iter().filter(|folder| holds_logs(folder)).map(|folder| every_log(folder)).collect();
    if found.is_empty() {
        let searched: Vec<String> = folders.iter().map(|folder| folder.display().to_string()).collect();
        let problem = Problem::new(format!("no Claude Code or Codex logs in {}", searched.join(", ")));
        return Err(problem.help("name the logs to read: weir usage PATH").into());
    }
    Ok(found)
}

/// The variable's comma-separated folders, or else the defaults.
fn roots(variable: &str, defaults: impl Into<Vec<PathBuf>>) -> Vec<PathBuf> {
    match env::var(variable) {
        Ok(list) if !list.trim().is_empty() => {
            list.split(',').map(|root| PathBuf::from(root.trim())).collect()
        }
        _ => defaults.into(),
    }
}

/// Only `.jsonl`: the agents keep other files beside their logs, such as saved tool results.
fn every_log(folder: &Path) -> String {
    format!("{}/**/*.jsonl*", glob::Pattern::escape(&folder.to_string_lossy()))
}

fn holds_logs(folder: &Path) -> bool {
    glob::glob(&every_log(folder)).is_ok_and(|mut logs| logs.next().is_some())
}
