//! The footprint benchmark: what an idle agent takes of a Node, and the size of the image.

use std::thread;
use std::time::{Duration, Instant};

use super::borrowed::Borrowed;
use super::report::{Figure, Report, Target::AtMost};
use super::series::Series;
use crate::site::Lock;
use crate::usage::{MIB, Process};
use crate::{Datapath, Result, image};

const ROUNDS: usize = 3;
/// A multiple of the periods of the agent's sweeps and polls.
const WINDOW: Duration = Duration::from_secs(10);

/// Measures the running lab, or else one that it starts and removes.
pub fn run(datapath: Option<Datapath>, progress: impl Fn(&str)) -> Result<Report> {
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
    let [mut resident, mut peak, mut maps, mut cpu] = [const { Vec::new() }; 4];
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
            cpu.push(100.0 * used.div_duration_f64(start.elapsed()));
            resident.push(agent.resident_bytes()? as f64 / MIB);
            peak.push(agent.peak_resident_bytes()? as f64 / MIB);
            maps.push(agent.map_bytes()? as f64 / MIB);
        }
    }
    let image = image::seine(lab.options.datapath, lab.options.binaries.as_deref(), None)?;
    let image = Series::of(&[image.len() as f64 / 1e6]);
    let figures = vec![
        Figure::new("An idle agent's memory", "MiB")
            .with("resident", Series::of(&resident), Some(AtMost(30.0)))
            .with("its peak", Series::of(&peak), None)
            .with("eBPF maps", Series::of(&maps), Some(AtMost(64.0))),
        Figure::new("Its CPU", "% of a core").with("idle", Series::of(&cpu), Some(AtMost(0.5))),
        Figure::new("The image", "MB").with("compressed", image, Some(AtMost(30.0))),
    ];
    let note = format!(
        "{} agents, over {ROUNDS} rounds of {WINDOW:?}.",
        agents.len()
    );
    Report::new(Some(&lab), figures, note)
}
