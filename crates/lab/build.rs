//! Lists the chart's files for embedding, so that the lab runs outside the checkout.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn collect(dir: &Path, files: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        if path.is_dir() {
            collect(&path, files)?;
        } else {
            files.push(path);
        }
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../chart");
    let chart = fs::canonicalize("../../chart")?;
    let mut files = Vec::new();
    collect(&chart, &mut files)?;
    files.sort();

    let mut table = String::from("&[");
    for file in &files {
        let name = file.strip_prefix(&chart)?;
        writeln!(table, "({name:?}, include_bytes!({file:?})),")?;
    }
    table.push(']');
    fs::write(Path::new(&env::var("OUT_DIR")?).join("chart.rs"), table)?;
    Ok(())
}
