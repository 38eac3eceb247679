//! The controller benchmark: the policy computation of a large cluster, in this process.

mod cluster;

use std::fmt::{self, Display};
use std::time::Instant;

use nix::unistd::Pid;
use seine_policy::Index;
use serde::Serialize;

use self::cluster::{APPS, Cluster};
use super::series::Series;
use super::usage::Process;
use crate::{Error, Result};

const NAMESPACES: u32 = 25_000;
const ROUNDS: usize = 5;
const RELABELLED: u32 = 1000;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    tenth: Figures,
    full: Figures,
    debug_build: bool,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct Figures {
    cluster: Cluster,
    /// Until every selector, plan and span is known.
    index_seconds: Series,
    /// Until every Node's view is made too.
    computation_seconds: Series,
    /// How far the process's peak resident memory rose.
    memory_bytes: u64,
    label_change_seconds: Series,
}

#[derive(Clone, Copy)]
struct Round {
    index: f64,
    computation: f64,
    label_change: f64,
    peak_bytes: u64,
}

pub fn run(progress: impl Fn(&str)) -> Result<Report> {
    let at_rest = Process(Pid::this()).resident_bytes()?;
    let [tenth, full] = [NAMESPACES / 10, NAMESPACES].map(Cluster::of);
    let (mut small, mut large) = (Vec::new(), Vec::new());
    for round in 1..=ROUNDS {
        progress(&format!("Round {round} of {ROUNDS}"));
        small.push(compute(tenth)?);
        large.push(compute(full)?);
    }
    let figures = |cluster, rounds: &[Round]| {
        let series = |of: fn(&Round) -> f64| Series::of(&Vec::from_iter(rounds.iter().map(of)));
        Figures {
            cluster,
            index_seconds: series(|round| round.index),
            computation_seconds: series(|round| round.computation),
            // A peak never falls, so only the first round's is this cluster's own.
            memory_bytes: rounds[0].peak_bytes.saturating_sub(at_rest),
            label_change_seconds: series(|round| round.label_change),
        }
    };
    Ok(Report {
        tenth: figures(tenth, &small),
        full: figures(full, &large),
        debug_build: cfg!(debug_assertions),
    })
}

fn compute(cluster: Cluster) -> Result<Round> {
    let (inputs, mut index) = (cluster.inputs(), Index::default());
    let start = Instant::now();
    inputs.into_iter().for_each(|input| index.update(input));
    let policies = index.settle().policies.len();
    let indexed = start.elapsed();
    let views = cluster.node_names().map(|node| index.follow(&node));
    let pods: usize = views.map(|view| view.pods.len()).sum();
    let computed = start.elapsed();
    if (pods, policies) != (cluster.pods as usize, cluster.policies as usize) {
        let found = format!("the views have {pods} Pods, of {policies} policies");
        return Err(Error::Failed(found));
    }

    let step = (cluster.pods / RELABELLED).max(1) as usize;
    let changes = (0..cluster.pods).step_by(step).map(|number| {
        let input = cluster.pod(number, APPS[(number as usize + 1) % 2]);
        let start = Instant::now();
        index.update(input);
        let nodes = index.settle().nodes;
        match nodes
            .iter()
            .filter_map(|node| index.take_delta(node))
            .count()
        {
            0 => Err(Error::Failed("a new label changed no view".into())),
            _ => Ok(start.elapsed().as_secs_f64()),
        }
    });
    Ok(Round {
        label_change: Series::of(&changes.collect::<Result<Vec<_>>>()?).median,
        index: indexed.as_secs_f64(),
        computation: computed.as_secs_f64(),
        peak_bytes: Process(Pid::this()).peak_resident_bytes()?,
    })
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (tenth, full) = (&self.tenth, &self.full);
        let Cluster {
            namespaces,
            pods,
            policies,
            nodes,
        } = full.cluster;
        writeln!(
            f,
            "{namespaces} Namespaces, {pods} Pods, {policies} policies and {nodes} Nodes"
        )?;
        let mut row = |[name, tenth, full, growth, target]: [&str; 5]| {
            writeln!(
                f,
                "  {name:<30}{tenth:>13}{full:>13}{growth:>13}{target:>8}"
            )
        };
        row(["", "a tenth", "all", "growth", "target"])?;
        for (name, small, large, scale, target) in [
            (
                "Full computation, s",
                &tenth.computation_seconds,
                &full.computation_seconds,
                1.0,
                "1.5",
            ),
            (
                "  before the Nodes' views, s",
                &tenth.index_seconds,
                &full.index_seconds,
                1.0,
                "",
            ),
            (
                "One Pod's new label, µs",
                &tenth.label_change_seconds,
                &full.label_change_seconds,
                1e-6,
                "",
            ),
        ] {
            let growth = Series::ratio(&large.rounds, &small.rounds).cell(1.0);
            row([
                name,
                &small.cell(scale),
                &large.cell(scale),
                &growth,
                target,
            ])?;
        }
        let [small, large] = [tenth, full].map(|it| it.memory_bytes as f64 / 1e6);
        let [small, large, growth] =
            [small, large, large / small].map(|it| format!("{it:.2}     "));
        row(["Peak memory, MB", &small, &large, &growth, "300"])?;
        write!(
            f,
            "\nMedians of {ROUNDS} interleaved rounds; ± is half the interquartile range."
        )?;
        if self.debug_build {
            write!(f, "\nThis is a debug build, which is many times slower.")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_node_of_the_made_up_cluster_gets_two_policies_for_each_pod() {
        let (cluster, mut index) = (Cluster::of(250), Index::default());
        cluster.inputs().into_iter().for_each(|it| index.update(it));
        index.settle();
        for node in cluster.node_names() {
            let view = index.follow(&node);
            assert_eq!(
                (view.pods.len(), view.policies.len(), view.members.len()),
                (100, 200, 200)
            );
        }
    }
}
