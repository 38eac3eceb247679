//! What is wrong with a config file, and how that is told.

use std::path::{Path, PathBuf};
use std::{fmt, io};

/// Prints as one `FILE: line N: KEY: CAUSE` for each problem, in the file's order.
#[derive(Debug, thiserror::Error)]
pub struct ConfigError {
    file: Option<PathBuf>,
    problems: Vec<Problem>,
}

#[derive(Debug)]
pub(super) struct Problem {
    /// `None` where the file as a whole is at fault.
    pub line: Option<usize>,
    pub key: Option<String>,
    pub cause: String,
}

impl ConfigError {
    pub(super) fn new(mut problems: Vec<Problem>) -> Self {
        problems.sort_by_key(|problem| problem.line.unwrap_or(usize::MAX));
        Self {
            file: None,
            problems,
        }
    }

    pub(super) fn of_file(cause: impl Into<String>) -> Self {
        Self::single(None, cause.into())
    }

    pub(super) fn at_line(line: usize, cause: impl Into<String>) -> Self {
        Self::single(Some(line), cause.into())
    }

    pub(super) fn unreadable(error: io::Error) -> Self {
        Self::of_file(format!("cannot be read: {error}"))
    }

    pub(super) fn in_file(mut self, file: &Path) -> Self {
        self.file = Some(file.to_owned());
        self
    }

    fn single(line: Option<usize>, cause: String) -> Self {
        let key = None;
        Self::new(vec![Problem { line, key, cause }])
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, Problem { line, key, cause }) in self.problems.iter().enumerate() {
            if index > 0 {
                writeln!(f)?;
            }
            if let Some(file) = &self.file {
                write!(f, "{}: ", file.display())?;
            }
            if let Some(line) = line {
                write!(f, "line {line}: ")?;
            }
            if let Some(key) = key {
                write!(f, "{key}: ")?;
            }
            f.write_str(cause)?;
        }
        Ok(())
    }
}

/// The start of a text from the file: enough to recognise it, and no more than a message can hold.
pub(super) fn clip(text: &str) -> &str {
    &text[..text.floor_char_boundary(80)]
}

/// A text from the file, quoted so that it cannot break a log's line or hide a character.
pub(super) fn quoted(text: &str) -> String {
    let start = clip(text);
    let cut = if start.len() < text.len() { "..." } else { "" };
    format!("{start:?}{cut}")
}

/// The refusal of something that Antrea can do and Seine cannot.
pub(super) fn lacks(feature: &str) -> String {
    format!("Seine does not implement {feature}")
}
