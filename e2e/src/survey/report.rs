//! The cells of a survey that differ from what was expected, as a table.

use std::ptr;

use anyhow::{Result, bail};

use super::{Cell, Expected, Seen};

const MOST_LINES: usize = 150;
const HEADINGS: [&str; 6] = ["ROW", "FROM", "TO", "OVER", "EXPECTED", "OBSERVED"];

/// Cells that differ in their protocol alone share a line.
pub(super) fn differences(cells: &[Cell]) -> Result<()> {
    let differs = |cell: &&Cell| !cell.row.expected.admits(&cell.seen);
    let wrong = Vec::from_iter(cells.iter().filter(differs));
    if wrong.is_empty() {
        return Ok(());
    }
    let alike = |a: &&Cell, b: &&Cell| ptr::eq(a.row, b.row) && (a.to, &a.seen) == (b.to, &b.seen);
    let mut lines = vec![HEADINGS.map(String::from)];
    lines.extend(wrong.chunk_by(alike).take(MOST_LINES).map(line));

    let widths: [usize; 6] = std::array::from_fn(|column| {
        let lengths = lines.iter().map(|line| line[column].len());
        lengths.max().unwrap_or_default()
    });
    let mut table = String::new();
    for line in &lines {
        let padded = |(text, width)| format!("{text:width$}  ");
        table += String::from_iter(line.iter().zip(widths).map(padded)).trim_end();
        table += "\n";
    }
    bail!("{} of {} cells differ\n{table}", wrong.len(), cells.len())
}

fn line(cells: &[&Cell]) -> [String; 6] {
    let Cell { row, to, seen, .. } = cells[0];
    let expected = match &row.expected {
        Expected::Answer(answers) => {
            let answers = answers.iter().map(|answer| {
                let mut sources = answer.sources.iter();
                match sources.find(|source| source.is_ipv4() == to.is_ipv4()) {
                    Some(source) => format!("{} sees {source}", answer.server),
                    None => answer.server.clone(),
                }
            });
            Vec::from_iter(answers).join(" or ")
        }
        Expected::Refusal => "refusal".into(),
        Expected::Silence => "silence".into(),
    };
    let observed = match seen {
        Seen::Answer(greeting) => format!("{} sees {}", greeting.server, greeting.source),
        Seen::Refusal => "refusal".into(),
        Seen::Silence => "silence".into(),
        Seen::Other(text) => text.clone(),
    };
    let protocols = Vec::from_iter(cells.iter().map(|cell| cell.protocol.name()));
    [
        row.label.clone(),
        row.from.name.clone(),
        to.to_string(),
        protocols.join(" "),
        expected,
        observed,
    ]
}
