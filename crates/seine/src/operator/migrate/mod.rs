//! `seine migrate`. It changes nothing in a cluster: it says what would differ, and what to run.

mod findings;
mod inventory;
mod steps;
mod values;

use std::fmt::Write;
use std::fs::File;
use std::io::Write as _;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::Serialize;

use self::findings::{Finding, Severity};
use self::inventory::Inventory;
use self::steps::Step;
use super::Ending;
use super::output::{clean, yaml};
use super::session::Session;

#[derive(clap::Args)]
pub struct Args {
    /// Read this file or folder and no cluster: manifests, `kubectl get -o yaml`, or the two .conf files
    #[arg(short, long, value_name = "FILE")]
    filename: Vec<PathBuf>,
    /// Write Antrea's config to this file, as values for Seine's chart
    #[arg(long, value_name = "FILE")]
    values: Option<PathBuf>,
}

#[derive(Serialize)]
struct Plan {
    /// Whether nothing blocks the move.
    ready: bool,
    /// How many of Antrea's objects and Kubernetes policies were read.
    objects: usize,
    findings: Vec<Finding>,
    steps: Vec<Step>,
}

pub async fn run(session: &Session, args: Args) -> Result<Ending> {
    let inventory = match args.filename.is_empty() {
        true => Inventory::of_cluster(session.api().await?, session.globals.namespace()).await?,
        false => Inventory::of_files(&args.filename)?,
    };
    if let Some(path) = &args.values {
        let values = yaml(&values::of(&inventory)?)?;
        let written = File::create_new(path).and_then(|mut it| it.write_all(values.as_bytes()));
        written.with_context(|| {
            format!("cannot write {}, which must be a new file", path.display())
        })?;
    }
    let findings = findings::of(&inventory);
    let plan = Plan {
        ready: findings.iter().all(|it| it.severity != Severity::Blocks),
        objects: inventory.user_objects().count(),
        findings,
        steps: steps::of(&inventory, &session.globals),
    };
    session.globals.output.show(&plan, text)?;
    Ok(Ending::bad_if(!plan.ready))
}

fn text(plan: &Plan) -> String {
    let mut text = format!("Objects read: {}\n", plan.objects);
    for (severity, title) in [
        (Severity::Blocks, "Refused, or not served"),
        (Severity::Differs, "Treated differently"),
    ] {
        let findings = Vec::from_iter(plan.findings.iter().filter(|it| it.severity == severity));
        let _ = writeln!(text, "\n{title} ({}):", findings.len());
        for Finding {
            subject, detail, ..
        } in findings
        {
            let _ = writeln!(text, "  {}", clean(&format!("{subject}: {detail}")));
        }
    }
    text += match plan.ready {
        true => "\nSteps, from the folder that has Seine's chart:\n",
        false => "\nSteps, once nothing is refused, from the folder that has Seine's chart:\n",
    };
    for (number, step) in (1..).zip(&plan.steps) {
        let _ = writeln!(text, "\n{number}. {}", step.title);
        for command in &step.commands {
            let _ = writeln!(text, "     {}", clean(command));
        }
    }
    text
}
