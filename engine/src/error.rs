//! Failures, sorted by who has to act on them.

use std::fmt;
use std::path::Path;

use datafusion::error::DataFusionError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Mistakes in a component's configuration, or in a command's arguments.
    #[error("{}", lines(.0))]
    Config(Vec<Problem>),
    /// Mistakes placed in the file that holds them.
    #[error("{}", lines(.0))]
    Located(Vec<Diagnostic>),
    /// Going on would lose or double data, or the input cannot be used.
    #[error("{0}")]
    Refused(String),
    /// An outside system failed in a way that may pass, so trying again makes sense.
    #[error("{0}")]
    Unavailable(String),
    #[error("{context}: {source}")]
    Io { context: String, source: std::io::Error },
    #[error("{}", describe(.0))]
    Query(DataFusionError),
    #[error("internal error: {0}")]
    Internal(String),
}

impl Error {
    /// For `map_err`: names the file that an I/O error is about.
    pub fn at(path: impl AsRef<Path>) -> impl FnOnce(std::io::Error) -> Self {
        move |source| Self::Io { context: path.as_ref().display().to_string(), source }
    }

    /// Whether the user must change arguments, configuration or SQL before trying again.
    pub fn is_misuse(&self) -> bool {
        match self {
            Self::Config(_) | Self::Located(_) => true,
            Self::Query(error) => matches!(
                error.find_root(),
                DataFusionError::SQL(..)
                    | DataFusionError::Plan(_)
                    | DataFusionError::SchemaError(..)
                    | DataFusionError::NotImplemented(_)
            ),
            _ => false,
        }
    }
}

fn lines<T: fmt::Display>(items: &[T]) -> String {
    let lines: Vec<String> = items.iter().map(T::to_string).collect();
    lines.join("\n")
}

fn describe(error: &DataFusionError) -> String {
    match error.find_root() {
        DataFusionError::ResourcesExhausted(detail) => {
            format!("the memory limit is too low for this job; raise it with --memory\n{detail}")
        }
        DataFusionError::SQL(error, _) => error.to_string(),
        root if ["Row format support", "Map("].iter().all(|words| root.message().contains(words)) => {
            "a map cannot be grouped, sorted or made distinct; use one value, as in labels['job'], or to_text(labels)".into()
        }
        root => root.message().into_owned(),
    }
}

impl From<DataFusionError> for Error {
    /// Recovers one of our own errors from inside DataFusion's wrappers.
    fn from(error: DataFusionError) -> Self {
        let mut cause: Option<&(dyn std::error::Error + 'static)> = Some(&error);
        while let Some(current) = cause {
            match current.downcast_ref::<Self>() {
                Some(Self::Config(problems)) => return Self::Config(problems.clone()),
                Some(Self::Located(found)) => return Self::Located(found.clone()),
                Some(Self::Unavailable(cause)) => return Self::Unavailable(cause.clone()),
                Some(own) => return Self::Refused(own.to_string()),
                None => cause = current.source(),
            }
        }
        Self::Query(error)
    }
}

impl From<arrow::error::ArrowError> for Error {
    fn from(error: arrow::error::ArrowError) -> Self {
        DataFusionError::from(error).into()
    }
}

impl From<parquet::errors::ParquetError> for Error {
    fn from(error: parquet::errors::ParquetError) -> Self {
        DataFusionError::from(error).into()
    }
}

impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        match error {
            Error::Query(inner) => inner,
            own => Self::External(Box::new(own)),
        }
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        Self::Config(vec![problem])
    }
}

/// A mistake in configuration. It names a key; the engine finds that key's place in the file.
#[derive(Debug, Clone, Default)]
pub struct Problem {
    /// Keys and list indexes, from the component's own mapping down to the value at fault.
    pub key: Vec<String>,
    pub message: String,
    pub help: Option<String>,
    /// The line and column, from 1, inside the value's own text.
    pub within: Option<(usize, usize)>,
}

impl Problem {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), ..Self::default() }
    }

    /// Places the problem under `key`. Call it from the inside out for nested keys.
    pub fn under(mut self, key: impl ToString) -> Self {
        self.key.insert(0, key.to_string());
        self
    }

    pub fn help(mut self, help: impl Into<String>) -> Self {
        self.help = Some(help.into());
        self
    }

    /// Suggests the name closest to `given`, or lists the names when none is close.
    pub fn suggest(self, given: &str, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let names: Vec<String> = names.into_iter().map(|n| n.as_ref().to_owned()).collect();
        let given = given.to_lowercase();
        let likeness = |name: &str| strsim::jaro_winkler(&given, &name.to_lowercase());
        let closest = names.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
        match closest {
            Some(name) if likeness(name) > 0.8 => self.help(format!("did you mean `{name}`?")),
            Some(_) => self.help(format!("choose from: {}", names.join(", "))),
            None => self,
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.key.is_empty() {
            write!(f, "{}: ", self.key.join("."))?;
        }
        f.write_str(&self.message)?;
        self.help.iter().try_for_each(|help| write!(f, "\n  help: {help}"))
    }
}

/// A problem with its place in a file.
#[derive(Debug, Clone)]
pub struct Diagnostic {
    pub file: String,
    pub line: usize,
    pub column: usize,
    /// The file's whole text, and the place as a byte offset in it.
    pub text: std::sync::Arc<str>,
    pub offset: usize,
    pub message: String,
    pub help: Option<String>,
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { file, line, column, message, help, .. } = self;
        write!(f, "{file}:{line}:{column}: {message}")?;
        help.iter().try_for_each(|help| write!(f, "\n  help: {help}"))
    }
}
