//! The controller benchmark: the policy computation of a large cluster, in this process.

mod cluster;

use std::time::Instant;

use nix::unistd::Pid;
use seine_policy::Index;

use self::cluster::{APPS, Cluster};
use super::report::{Figure, Report, Target::AtMost};
use super::series::Series;
use crate::usage::Process;
use crate::{Error, Result};

const ROUNDS: usize = 5;
const RELABELLED: u32 = 1000;

#[derive(Clone, Copy)]
struct Round {
    /// Until every selector, plan and span is known.
    index: f64,
    /// Until every Node's view is made too.
    computation: f64,
    label_change: f64,
    peak_bytes: u64,
}

pub fn run(namespaces: u32, progress: impl Fn(&str)) -> Result<Report> {
    let at_rest = Process(Pid::this()).resident_bytes()?;
    let [tenth, full] = [namespaces / 10, namespaces].map(Cluster::of);
    let (mut small, mut large) = (Vec::new(), Vec::new());
    for round in 1..=ROUNDS {
        progress(&format!("Round {round} of {ROUNDS}"));
        small.push(compute(tenth)?);
        large.push(compute(full)?);
    }
    let figure = |title, unit, of: fn(&Round) -> f64, [target, growth]: [_; 2]| {
        let [tenth, all] = [&small, &large].map(|rounds| Series::from_iter(rounds.iter().map(of)));
        Figure::new(title, unit)
            .with("a tenth", tenth.clone(), None)
            .with("all", all.clone(), target)
            .ratio("growth", all.over(&tenth), growth)
    };
    // A peak never falls, so only the first round's is that cluster's own.
    let [less, more] = [&small, &large]
        .map(|rounds| Series::of(&[rounds[0].peak_bytes.saturating_sub(at_rest) as f64 / 1e6]));
    let figures = vec![
        figure(
            "Full computation",
            "s",
            |round| round.computation,
            [Some(AtMost(1.5)), Some(AtMost(10.0))],
        ),
        figure(
            "Of that, before the Nodes' views",
            "s",
            |round| round.index,
            [None; 2],
        ),
        figure(
            "One Pod's new label",
            "µs",
            |round| round.label_change * 1e6,
            [None, Some(AtMost(1.0))],
        ),
        Figure::new("Peak memory", "MB")
            .with("a tenth", less.clone(), None)
            .with("all", more.clone(), Some(AtMost(300.0)))
            .growth("growth", &less, &more),
    ];
    let Cluster {
        namespaces,
        pods,
        policies,
        nodes,
    } = full;
    let note = format!(
        "All is {namespaces} Namespaces, {pods} Pods, {policies} policies and {nodes} Nodes. \
         The sizes take {ROUNDS} turns each."
    );
    Report::new(None, figures, note)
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
