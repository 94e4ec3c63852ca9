//! YAML as a tree that remembers where each value was written.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};

use crate::{Diagnostic, Error, Problem, Result};

const MAX_DEPTH: usize = 64;
/// Counted after aliases are expanded, so a small file cannot grow without bound.
const MAX_NODES: usize = 1_000_000;

#[derive(Debug, Clone)]
pub struct Node {
    pub value: Value,
    /// The byte offset in the file.
    pub offset: usize,
}

#[derive(Debug, Clone)]
pub enum Value {
    Scalar(Scalar),
    List(Vec<Node>),
    Map(Vec<(Node, Node)>),
}

#[derive(Debug, Clone, Default)]
pub struct Scalar {
    pub text: String,
    /// Unquoted, so it may spell a number, a boolean or null.
    pub plain: bool,
    /// It starts with a value from the command line, so as a path it is not relative to the file.
    pub from_command_line: bool,
}

impl Node {
    pub fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Scalar(scalar) => Some(&scalar.text),
            _ => None,
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(&self.value, Value::Scalar(s) if s.plain && matches!(&*s.text, "" | "~" | "null"))
    }

    pub fn entries(&self) -> &[(Node, Node)] {
        match &self.value {
            Value::Map(entries) => entries,
            _ => &[],
        }
    }

    /// A mapping's value by key, or a list's by index.
    pub fn get(&self, key: &str) -> Option<&Node> {
        match &self.value {
            Value::List(items) => items.get(key.parse::<usize>().ok()?),
            _ => self.entries().iter().find(|(k, _)| k.text() == Some(key)).map(|(_, v)| v),
        }
    }

    pub fn without(&self, keys: &[&str]) -> Node {
        let mut node = self.clone();
        if let Value::Map(entries) = &mut node.value {
            entries.retain(|(key, _)| !key.text().is_some_and(|key| keys.contains(&key)));
        }
        node
    }

    /// The content alone, for fingerprints: layout, comments and quoting do not change it.
    pub fn canonical(&self) -> String {
        let join = |parts: Vec<String>| parts.join(",");
        match &self.value {
            Value::Scalar(scalar) => format!("{:?}", scalar.text.trim()),
            Value::List(items) => format!("[{}]", join(items.iter().map(Self::canonical).collect())),
            Value::Map(entries) => {
                let pair = |(k, v): &(Node, Node)| format!("{}:{}", k.canonical(), v.canonical());
                let mut pairs: Vec<String> = entries.iter().map(pair).collect();
                pairs.sort();
                format!("{{{}}}", join(pairs))
            }
        }
    }

    fn size(&self) -> usize {
        1 + match &self.value {
            Value::Scalar(scalar) => scalar.text.len() / 64,
            Value::List(items) => items.iter().map(Self::size).sum(),
            Value::Map(entries) => entries.iter().map(|(k, v)| k.size() + v.size()).sum(),
        }
    }

    fn depth(&self) -> usize {
        1 + match &self.value {
            Value::Scalar(_) => 0,
            Value::List(items) => items.iter().map(Self::depth).max().unwrap_or(0),
            Value::Map(entries) => entries.iter().map(|(_, v)| v.depth()).max().unwrap_or(0),
        }
    }
}

/// A parsed YAML file.
#[derive(Debug, Clone)]
pub struct Document {
    pub root: Node,
    name: String,
    text: Arc<str>,
    pub(super) folder: PathBuf,
}

impl Document {
    pub fn read(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path)
            .map_err(|error| Problem::new(format!("cannot read {}: {error}", path.display())))?;
        Self::parse(path, &text)
    }

    /// A file that is one text and not YAML, so that problems can be placed in it.
    pub fn of_text(path: &Path, text: &str) -> Self {
        let value = Value::Scalar(Scalar { text: text.to_owned(), ..Scalar::default() });
        Self {
            root: Node { value, offset: 0 },
            name: path.display().to_string(),
            text: text.into(),
            folder: PathBuf::new(),
        }
    }

    pub fn parse(path: &Path, text: &str) -> Result<Self> {
        let mut document = Self {
            root: Node { value: Value::Map(Vec::new()), offset: 0 },
            name: path.display().to_string(),
            text: text.trim_start_matches('\u{feff}').into(),
            folder: path.parent().map(Path::to_owned).unwrap_or_default(),
        };
        match build(&document.text) {
            Ok(root) => document.root = root.unwrap_or(document.root),
            Err((offset, problem)) => return Err(Error::Located(vec![document.at(offset, problem)])),
        }
        Ok(document)
    }

    /// Reads `node` as a `T`, reporting as many mistakes as can be told apart.
    pub fn parse_node<T: DeserializeOwned>(&self, node: &Node) -> Result<T> {
        let mut found = Vec::new();
        let value = self.parse_leniently(node, &mut found);
        value.filter(|_| found.is_empty()).ok_or(Error::Located(found))
    }

    /// Like [`Self::parse_node`], but still gives a value if dropping the faulty keys leaves one.
    pub fn parse_leniently<T: DeserializeOwned>(
        &self,
        node: &Node,
        found: &mut Vec<Diagnostic>,
    ) -> Option<T> {
        super::de::parse(self, node, found)
    }

    /// Gives a component's problems their places under `node`. Other errors pass through.
    pub fn locate(&self, node: &Node, error: Error) -> Error {
        let Error::Config(problems) = error else {
            return error;
        };
        Error::Located(problems.into_iter().map(|problem| self.place(node, problem)).collect())
    }

    pub fn place(&self, mut node: &Node, problem: Problem) -> Diagnostic {
        for key in &problem.key {
            node = node.get(key).unwrap_or(node);
        }
        let inner = problem.within.and_then(|within| self.offset_within(node, within));
        self.at(inner.unwrap_or(node.offset), problem)
    }

    /// Finds a place in a scalar's value in the file, where the value may be indented or folded,
    /// by following its characters other than white space.
    fn offset_within(&self, node: &Node, (line, column): (usize, usize)) -> Option<usize> {
        let lines = node.text()?.split('\n').take(line).enumerate();
        let reach = |index: usize| if index + 1 == line { column } else { usize::MAX };
        let wanted = lines.flat_map(|(index, text)| text.chars().take(reach(index)));
        let mut written = self.text.get(node.offset..)?.char_indices();
        let mut last = None;
        for character in wanted.filter(|c| !c.is_whitespace()) {
            let is_layout = |c: char| c != character && (c.is_whitespace() || "\"'\\|>-+".contains(c));
            last = written.find(|(_, c)| !is_layout(*c)).filter(|(_, c)| *c == character);
            last?;
        }
        last.map(|(offset, _)| node.offset + offset)
    }

    pub fn at(&self, offset: usize, problem: Problem) -> Diagnostic {
        let before = self.text.get(..offset).unwrap_or_default();
        let line_start = before.rfind('\n').map_or(0, |newline| newline + 1);
        Diagnostic {
            file: self.name.clone(),
            line: before.matches('\n').count() + 1,
            column: before[line_start..].chars().count() + 1,
            // An excerpt would show the secret.
            text: if problem.message == super::de::SECRET_IN_PLACE {
                "".into()
            } else {
                Arc::clone(&self.text)
            },
            offset: before.len(),
            message: problem.message,
            help: problem.help,
        }
    }
}

struct Open {
    offset: usize,
    anchor: usize,
    children: Vec<Node>,
}

fn build(text: &str) -> Result<Option<Node>, (usize, Problem)> {
    let mut open: Vec<Open> = Vec::new();
    let mut anchors: HashMap<usize, Node> = HashMap::new();
    let (mut root, mut nodes) = (None, 0);
    for event in Parser::new_from_str(text) {
        let (event, span) = event.map_err(|error| {
            let offset = error.marker().byte_offset().unwrap_or(0);
            let problem = Problem::new(format!("invalid YAML: {}", error.info()));
            (
                offset,
                problem.help("check the indentation, and quote text that holds `: `, `#`, `,` or braces"),
            )
        })?;
        let offset = span.start.byte_offset().unwrap_or(0);
        let refuse = |message: &str| (offset, Problem::new(message));
        let too_deep = || refuse("nested more than 64 levels deep");
        let (node, anchor) = match event {
            Event::Scalar { value, style, anchor_id, .. } => {
                let plain = matches!(style, ScalarStyle::Plain { .. });
                let scalar = Scalar { text: value.into_owned(), plain, from_command_line: false };
                (Node { value: Value::Scalar(scalar), offset }, anchor_id)
            }
            Event::SequenceStart { anchor_id, .. } | Event::MappingStart { anchor_id, .. } => {
                if open.len() == MAX_DEPTH {
                    return Err(too_deep());
                }
                open.push(Open { offset, anchor: anchor_id, children: Vec::new() });
                continue;
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let Some(Open { offset, anchor, children }) = open.pop() else { continue };
                let value = match event {
                    Event::SequenceEnd { .. } => Value::List(children),
                    _ => Value::Map(pair_up(children)?),
                };
                (Node { value, offset }, anchor)
            }
            Event::Alias { anchor_id, .. } => {
                let node = anchors.get(&anchor_id).ok_or_else(|| refuse("an alias inside its own anchor"))?;
                nodes += node.size();
                if open.len() + node.depth() > MAX_DEPTH {
                    return Err(too_deep());
                }
                (node.clone(), 0)
            }
            _ => continue,
        };
        nodes += 1;
        if nodes > MAX_NODES {
            return Err(refuse("more than a million values"));
        }
        if anchor != 0 {
            anchors.insert(anchor, node.clone());
        }
        match open.last_mut() {
            Some(parent) => parent.children.push(node),
            None if node.is_null() => {}
            None if root.is_some() => return Err(refuse("a file holds one YAML document")),
            None => root = Some(node),
        }
    }
    Ok(root)
}

/// Pairs keys with values, refuses repeated keys, and applies `<<` merges.
fn pair_up(children: Vec<Node>) -> Result<Vec<(Node, Node)>, (usize, Problem)> {
    let mut seen = std::collections::HashSet::new();
    let (mut entries, mut merged) = (Vec::new(), Vec::new());
    let mut children = children.into_iter();
    while let (Some(key), Some(value)) = (children.next(), children.next()) {
        let name = key.text().ok_or((key.offset, Problem::new("a key must be text")))?;
        if name == "<<" {
            match value.value {
                Value::List(maps) => merged.extend(maps.iter().flat_map(Node::entries).cloned()),
                _ => merged.extend_from_slice(value.entries()),
            }
        } else if seen.insert(name.to_owned()) {
            entries.push((key, value));
        } else {
            let problem = Problem::new(format!("`{name}` is given twice"));
            return Err((key.offset, problem.help("remove or rename one of them")));
        }
    }
    merged.retain(|(key, _)| key.text().is_some_and(|name| seen.insert(name.to_owned())));
    entries.extend(merged);
    Ok(entries)
}
