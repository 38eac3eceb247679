//! A place in an object, and the defects found so far.

use std::cell::RefCell;
use std::fmt;

use seine_policy::Defect;

/// Its path is spelled out only for a defect, so a sound object costs no strings.
#[derive(Clone, Copy)]
pub struct Field<'a> {
    parent: Option<&'a Field<'a>>,
    step: Step,
    defects: &'a RefCell<Vec<Defect>>,
}

#[derive(Clone, Copy)]
enum Step {
    Name(&'static str),
    Index(usize),
}

/// Runs `read` on the field `spec`, and gives what it reported as well.
pub fn in_spec<T>(read: impl FnOnce(Field) -> T) -> (T, Vec<Defect>) {
    let defects = RefCell::default();
    let value = read(Field {
        parent: None,
        step: Step::Name("spec"),
        defects: &defects,
    });
    (value, defects.into_inner())
}

/// What `read` gives, unless it reports a defect. It may give `None` only if it does.
pub fn sound_spec<T>(read: impl FnOnce(Field) -> Option<T>) -> Result<T, Defects> {
    let (value, defects) = in_spec(read);
    value.filter(|_| defects.is_empty()).ok_or(Defects(defects))
}

/// Why an object cannot be used. It prints on one line, short enough for a condition to hold.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Defects(pub Vec<Defect>);

impl fmt::Display for Defects {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 3;
        for (index, Defect { field, reason }) in self.0.iter().take(SHOWN).enumerate() {
            write!(f, "{}{field}: {reason}", if index == 0 { "" } else { "; " })?;
        }
        match self.0.len().saturating_sub(SHOWN) {
            0 => Ok(()),
            more => write!(f, "; and {more} more"),
        }
    }
}

impl Field<'_> {
    pub fn at(&self, name: &'static str) -> Field<'_> {
        self.child(Step::Name(name))
    }

    pub fn item(&self, index: usize) -> Field<'_> {
        self.child(Step::Index(index))
    }

    fn child(&self, step: Step) -> Field<'_> {
        Field {
            parent: Some(self),
            step,
            defects: self.defects,
        }
    }

    /// Reads every item of the list `name`.
    pub fn each<'i, I, T>(
        &self,
        name: &'static str,
        items: &'i [I],
        mut read: impl FnMut(&'i I, Field) -> T,
    ) -> Vec<T> {
        let list = self.at(name);
        let items = items.iter().enumerate();
        Vec::from_iter(items.map(|(index, item)| read(item, list.item(index))))
    }

    /// `reason` says how to fix it. It holds no position, so that admission knows a defect that moved.
    pub fn report(&self, reason: impl Into<String>) {
        self.defects.borrow_mut().push(Defect {
            field: self.to_string(),
            reason: reason.into(),
        });
    }

    pub fn refuse<T>(&self, reason: impl Into<String>) -> Option<T> {
        self.report(reason);
        None
    }

    pub fn unsupported(&self, what: &str, instead: &str) {
        self.report(format!("Seine does not support {what} yet: {instead}"));
    }

    /// What `read` gives, unless it reports a defect.
    pub fn sound<T>(&self, read: impl FnOnce() -> Option<T>) -> Option<T> {
        let before = self.defects.borrow().len();
        read().filter(|_| self.defects.borrow().len() == before)
    }
}

impl fmt::Display for Field<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.parent, self.step) {
            (Some(parent), Step::Name(name)) => write!(f, "{parent}.{name}"),
            (Some(parent), Step::Index(index)) => write!(f, "{parent}[{index}]"),
            (None, Step::Name(name)) => f.write_str(name),
            (None, Step::Index(index)) => write!(f, "[{index}]"),
        }
    }
}

/// A user's text for a reason: escaped, and short enough for a status to hold.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(100) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
