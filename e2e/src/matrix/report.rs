//! Expected and observed matrices, side by side.

use std::collections::{BTreeMap, BTreeSet};

use super::{Matrix, Outcome, Party, Path};

const LEGEND: &str = "rows dial columns: . connected, X dropped, R rejected, \
                      ! arrived but did not connect, L answered only when sent again";

fn symbol(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Connected => ".",
        Outcome::Dropped => "X",
        Outcome::Rejected => "R",
        Outcome::Leaked => "!",
        Outcome::Late => "L",
    }
}

/// A pair of tables for each port, family and route that differs. Equal pairs are shown once.
pub fn differences(
    matrix: &Matrix,
    paths: &[Path],
    expected: &[Outcome],
    observed: &[Outcome],
) -> String {
    let layer = |path: &Path| {
        let family = if path.ipv6 { "IPv6" } else { "IPv4" };
        let route = if path.by_service { " by ClusterIP" } else { "" };
        format!("{:?} over {family}{route}", path.port)
    };
    let wrong = (0..paths.len()).filter(|&cell| expected[cell] != observed[cell]);
    let wrong: BTreeSet<_> = wrong.map(|cell| layer(&paths[cell])).collect();

    let mut pictures = BTreeMap::<String, Vec<String>>::new();
    for name in wrong {
        let table = |title, outcomes: &[Outcome]| {
            let cells = paths.iter().zip(outcomes);
            let cells: Vec<_> = cells.filter(|(path, _)| layer(path) == name).collect();
            table(matrix, title, &cells)
        };
        let (left, right) = (table("expected", expected), table("observed", observed));
        let lines = left.iter().zip(&right);
        let picture = lines.map(|(left, right)| format!("{left}  |  {right}\n"));
        pictures.entry(picture.collect()).or_default().push(name);
    }
    let pictures = pictures.iter();
    let pictures = pictures.map(|(picture, layers)| format!("\n{}\n{picture}", layers.join(", ")));
    format!("{LEGEND}\n{}", String::from_iter(pictures))
}

fn table(matrix: &Matrix, title: &str, cells: &[(&Path, &Outcome)]) -> Vec<String> {
    let line = |head: &str, cell: &dyn Fn(&Party) -> String| {
        let columns = matrix.targets.iter();
        let columns = columns.map(|to| format!(" {:^1$}", cell(to), to.name.len()));
        format!("{head:<12}{}", String::from_iter(columns))
    };
    let row = |from: &Party| {
        line(&from.name, &|to| {
            let mut cells = cells.iter();
            let cell =
                cells.find(|(path, _)| path.from.name == from.name && path.to.name == to.name);
            cell.map_or("", |(_, outcome)| symbol(**outcome)).into()
        })
    };
    let head = line(title, &|to| to.name.clone());
    [head]
        .into_iter()
        .chain(matrix.sources.iter().map(row))
        .collect()
}
