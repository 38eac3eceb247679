//! Prints answers. What comes from the cluster may be any text, and goes to a terminal.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    #[value(aliases = ["wide", "raw"])]
    Table,
    Json,
    Yaml,
}

impl Format {
    pub fn show<T: Serialize>(self, answer: &T, text: impl FnOnce(&T) -> String) -> Result<()> {
        print(&match self {
            Self::Table => text(answer),
            Self::Json => serde_json::to_string_pretty(answer)? + "\n",
            Self::Yaml => yaml(answer)?,
        })
    }

    /// As [`Self::show`], with a word for a person that there is nothing.
    pub fn list<T: Serialize>(self, items: &[T], table: impl FnOnce(&[T]) -> Table) -> Result<()> {
        if items.is_empty() && self == Self::Table {
            eprintln!("Nothing was found.");
            return Ok(());
        }
        self.show(&items, |items| table(items).to_string())
    }
}

/// By way of JSON, so that the two formats have one shape.
pub fn yaml(value: &impl Serialize) -> Result<String> {
    Ok(serde_saphyr::to_string(&serde_json::to_value(value)?)?)
}

pub fn print(text: &str) -> Result<()> {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        // The reader has seen enough, as `head` does.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(0),
        written => Ok(written?),
    }
}

pub fn complain(message: impl Display) {
    let lines = Vec::from_iter(message.to_string().lines().map(clean));
    // There is nowhere else to say that this failed.
    let _ = writeln!(io::stderr(), "seine: {}", lines.join("\n  "));
}

/// One line, that moves no cursor and hides no character.
pub fn clean(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '"' | '\'' | '\\' => line.push(character),
            _ => line.extend(character.escape_debug()),
        }
    }
    line
}

/// The first few, and how many more there are. JSON has them all.
pub fn some(items: impl IntoIterator<Item: Display>) -> String {
    const SHOWN: usize = 4;
    let mut items = items.into_iter();
    let shown = Vec::from_iter(items.by_ref().take(SHOWN).map(|it| it.to_string()));
    match items.count() {
        0 => shown.join(","),
        more => format!("{} + {more} more", shown.join(",")),
    }
}

pub fn or_blank(value: Option<impl Display>) -> String {
    value.map(|it| it.to_string()).unwrap_or_default()
}

/// Prints with aligned columns. An empty cell shows as a dash.
#[derive(Default)]
pub struct Table(Vec<Vec<String>>);

impl Table {
    pub fn new(headings: &[&str]) -> Self {
        Self(vec![headings.iter().map(|it| (*it).to_owned()).collect()])
    }

    pub fn row(&mut self, cells: &[&dyn Display]) {
        let cell = |value: &&dyn Display| match clean(&value.to_string()) {
            text if text.is_empty() => "-".to_owned(),
            text => text,
        };
        self.0.push(cells.iter().map(cell).collect());
    }

    pub fn of<T>(
        headings: &[&str],
        items: impl IntoIterator<Item = T>,
        add: impl Fn(&mut Self, T),
    ) -> Self {
        let mut table = Self::new(headings);
        items.into_iter().for_each(|item| add(&mut table, item));
        table
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut widths = vec![0; self.0.iter().map(Vec::len).max().unwrap_or(0)];
        for (column, cell) in self.0.iter().flat_map(|row| row.iter().enumerate()) {
            widths[column] = widths[column].max(cell.chars().count());
        }
        for row in &self.0 {
            let mut line = String::new();
            for (cell, width) in row.iter().zip(&widths) {
                line += cell;
                line += &" ".repeat(width + 3 - cell.chars().count());
            }
            writeln!(f, "{}", line.trim_end())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_item_is_one_aligned_row_whatever_its_text() {
        let mut table = Table::new(&["RULE", "BYTES", "NOTE"]);
        table.row(&[&"x\ny\u{1b}[2J", &3, &""]);
        table.row(&[&"é\"", &120, &"\u{202e}"]);
        let expected = r#"
RULE            BYTES   NOTE
x\ny\u{1b}[2J   3       -
é"              120     \u{202e}
"#;
        assert_eq!(table.to_string(), expected.trim_start());
    }
}
