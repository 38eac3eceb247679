//! The footprint benchmark: what an idle agent takes of a Node, and the size of the image.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde::Serialize;

use super::Labelled;
use super::borrowed::Borrowed;
use super::series::Series;
use super::usage::{MIB, Process, number_after};
use crate::error::Context;
use crate::site::Lock;
use crate::{Datapath, Result, image};

const ROUNDS: usize = 3;
/// A multiple of the periods of the agent's sweeps and polls.
const WINDOW: Duration = Duration::from_secs(10);

/// A series has each agent's figure in each round.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    agents: usize,
    resident_bytes: Series,
    peak_resident_bytes: Series,
    map_bytes: Series,
    cores: Series,
    image_bytes: usize,
    debug_build: bool,
}

/// Measures the running lab, or else one that it starts and removes.
pub fn run(datapath: Option<Datapath>, progress: impl Fn(&str)) -> Result<Labelled<Report>> {
    let mut borrowed = Borrowed::default();
    let lab = {
        let _lock = Lock::take()?;
        borrowed.lab(3, datapath, &progress)?
    };
    let agents = lab
        .nodes()
        .into_iter()
        .map(|node| lab.agent_pid(node).map(Process));
    let agents = agents.collect::<Result<Vec<_>>>()?;
    let [mut resident, mut peak, mut maps, mut cores] = [const { Vec::new() }; 4];
    for round in 1..=ROUNDS {
        progress(&format!("Round {round} of {ROUNDS}"));
        let before = agents
            .iter()
            .map(Process::cpu_time)
            .collect::<Result<Vec<_>>>()?;
        let start = Instant::now();
        thread::sleep(WINDOW);
        for (agent, before) in agents.iter().zip(before) {
            let used = agent.cpu_time()?.saturating_sub(before);
            cores.push(used.div_duration_f64(start.elapsed()));
            resident.push(agent.resident_bytes()? as f64);
            peak.push(agent.peak_resident_bytes()? as f64);
            maps.push(map_bytes(agent)? as f64);
        }
    }
    let report = Report {
        agents: agents.len(),
        resident_bytes: Series::of(&resident),
        peak_resident_bytes: Series::of(&peak),
        map_bytes: Series::of(&maps),
        cores: Series::of(&cores),
        image_bytes: image::seine(lab.options.datapath, lab.options.binaries.as_deref(), None)?
            .len(),
        debug_build: cfg!(debug_assertions),
    };
    Labelled::new(&lab, report)
}

/// Of the eBPF maps that it has open, each once.
fn map_bytes(agent: &Process) -> Result<u64> {
    let folder = PathBuf::from(format!("/proc/{}/fdinfo", agent.0));
    let entries = folder.read_dir().could_not("list the agent's files")?;
    let maps = entries.filter_map(|entry| {
        let text = fs::read_to_string(entry.ok()?.path()).ok()?;
        number_after(&text, "map_id:").zip(number_after(&text, "memlock:"))
    });
    Ok(BTreeMap::from_iter(maps).into_values().sum())
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let image = format!("{:.2}     ", self.image_bytes as f64 / 1e6);
        writeln!(f, "{:<38}{:>12}{:>9}", "", "measured", "target")?;
        for (name, measured, target) in [
            (
                "An idle agent's resident memory, MiB",
                self.resident_bytes.cell(MIB),
                "30",
            ),
            ("Its peak, MiB", self.peak_resident_bytes.cell(MIB), ""),
            ("Its eBPF maps, MiB", self.map_bytes.cell(MIB), "64"),
            ("Its CPU, % of a core", self.cores.cell(0.01), "0.5"),
            ("The image, compressed, MB", image, "30"),
        ] {
            writeln!(f, "{name:<38}{measured:>12}{target:>9}")?;
        }
        write!(
            f,
            "\nMedians of {} agents over {ROUNDS} rounds of {WINDOW:?}; ± is half the interquartile range.",
            self.agents
        )?;
        if self.debug_build {
            write!(f, "\nThis is a debug build, which is far larger.")?;
        }
        Ok(())
    }
}
