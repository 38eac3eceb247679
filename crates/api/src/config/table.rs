//! How a config file is described to the reader: a row for each key, saying how it is treated.
//!
//! A new feature changes its keys' rows from `Missing…` or `Idle` to `Read`.

use super::error::{lacks, quoted};
use super::scalar::{Parsed, boolean, mode, number, port};

/// A file's settings while it is being read.
pub trait Settings: Default + 'static {
    /// The file's name in the ConfigMap.
    const FILE: &'static str;
    /// Applied in this order, whatever the file's, so a row may depend on the rows above it.
    const KEYS: &'static [(&'static str, Key<Self>)];
    /// The gates that have an effect. They are applied before any key.
    const GATES: &'static [(&'static str, GateSetter<Self>)];

    /// Whether the program that has these settings serves Services.
    fn has_proxy(&self) -> bool;

    /// Asked once every key is in, since a default may be one side of a conflict.
    fn conflicts(&self) -> Vec<Conflict> {
        Vec::new()
    }
}

/// Settings that are valid apart, and not together.
pub struct Conflict {
    /// It is reported at the first of these that the file has.
    pub keys: &'static [&'static str],
    pub cause: String,
}

pub type GateSetter<D> = fn(&mut D, bool);
pub type Setter<D> = fn(&mut D, &str) -> Parsed<()>;

/// `D` holds the settings of the file that is being read.
pub enum Key<D> {
    /// A single value that has an effect.
    Read(Setter<D>),
    /// A list whose entries have an effect.
    ReadEach(Setter<D>),
    /// As `ReadEach`, and a single value counts as a list of one.
    ReadSeveral(Setter<D>),
    /// Asks for nothing: it tunes a feature that is off, or turns off what Seine lacks.
    Idle(Shape),
    /// True asks for this missing feature.
    MissingSwitch(&'static str),
    /// True asks for this missing feature, unless the file sets the named gate to false.
    MissingGated(&'static str, &'static str),
    /// Any value but the listed ones asks for this missing feature.
    MissingUnless(&'static str, &'static [&'static str]),
}

/// What the value of an idle key must look like.
pub enum Shape {
    Bool,
    Number,
    Port,
    Text,
    Mode(&'static [&'static str]),
    Texts,
    /// A list of maps with these keys.
    Records(&'static [&'static str]),
}

use Key::{Idle, MissingGated, MissingSwitch, MissingUnless, Read, ReadEach, ReadSeveral};
use Shape::{Bool, Mode, Number, Port, Records, Text, Texts};

const JSON: &[&str] = &["application/json"];

impl<D: 'static> Key<D> {
    /// The keys that both files have, and treat alike.
    #[rustfmt::skip]
    pub const SHARED: &'static [(&'static str, Self)] = &[
        ("clientConnection.qps", MissingUnless("a rate limit on API requests", &["0", "0.0"])),
        ("clientConnection.burst", MissingUnless("a rate limit on API requests", &["0"])),
        // Kubernetes documents these two in camel case, and Antrea reads them in lower case.
        ("clientConnection.acceptContentTypes", MissingUnless("other API encodings", JSON)),
        ("clientConnection.acceptcontenttypes", MissingUnless("other API encodings", JSON)),
        ("clientConnection.contentType", MissingUnless("other API encodings", JSON)),
        ("clientConnection.contenttype", MissingUnless("other API encodings", JSON)),
    ];

    pub fn is_list(&self) -> bool {
        matches!(
            self,
            ReadEach(_) | ReadSeveral(_) | Idle(Texts | Records(_))
        )
    }

    /// Takes the key's value, or one entry of its list.
    pub fn apply(&self, draft: &mut D, closed_gates: &[&str], text: &str) -> Parsed<()> {
        match self {
            Read(read) | ReadEach(read) | ReadSeveral(read) => read(draft, text),
            Idle(Bool) => boolean(text).map(drop),
            Idle(Number) => number(text, 0..=u32::MAX).map(drop),
            Idle(Port) => port(text).map(drop),
            Idle(Mode(names)) => mode(text, names).map(drop),
            Idle(Text | Texts | Records(_)) => Ok(()),
            MissingSwitch(feature) => refuse_true(text, feature, false),
            MissingGated(feature, gate) => refuse_true(text, feature, closed_gates.contains(gate)),
            MissingUnless(_, harmless) if mode(text, harmless).is_ok() => Ok(()),
            MissingUnless(feature, harmless) => Err(refusal(text, feature, harmless)),
        }
    }
}

fn refuse_true(text: &str, feature: &str, off_anyway: bool) -> Parsed<()> {
    match boolean(text)? && !off_anyway {
        true => Err(format!("{}; set it to false", lacks(feature))),
        false => Ok(()),
    }
}

pub fn refusal(text: &str, feature: &str, instead: &[&str]) -> String {
    let (text, lacks) = (quoted(text), lacks(feature));
    match instead.first() {
        Some(instead) => format!("{text} is refused: {lacks}; use {instead}"),
        None => format!("{text} is refused: {lacks}; leave it empty"),
    }
}

pub fn set<T>(field: &mut T, value: T) -> Parsed<()> {
    *field = value;
    Ok(())
}

pub fn add<T>(list: &mut Vec<T>, value: T) -> Parsed<()> {
    list.push(value);
    Ok(())
}
