//! The failover benchmark: how long an Egress IP is away when its Node is cut, and whether a busy
//! machine moves any.

mod saturation;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::thread;
use std::time::Duration;

use super::borrowed::Borrowed;
use super::report::{Figure, Report, Target};
use super::series::Series;
use crate::egress::{self, Egresses, Passage, Probe};
use crate::interrupt::Deferred;
use crate::plan::commas;
use crate::site::Lock;
use crate::workload::{PodSpec, Workload};
use crate::{Datapath, Error, Host, Result, chart};

const NODES: u8 = 3;
const CUTS: u32 = 20;
/// Each cut comes later by its share of this, so that cuts do not keep step with gossip's timers.
const STAGGER: Duration = Duration::from_secs(1);

/// Measures the running lab, or else one that it starts and removes. Then it keeps every core busy
/// for `saturation`, unless that is zero.
pub fn run(
    datapath: Option<Datapath>,
    saturation: Duration,
    progress: impl Fn(&str),
) -> Result<Report> {
    let _signals = Deferred::begin()?;
    let mut borrowed = Borrowed::default();
    let lab = {
        let _lock = Lock::take()?;
        borrowed.lab(NODES, datapath, &progress)?
    };
    if let Some(why) = egress::ruled_out(&lab, &chart::installed_values(&lab)?) {
        return Err(Error::Invalid(format!(
            "the benchmark needs Egress, and {why}"
        )));
    }
    let (workload, nodes) = (Workload::new(&lab, "bench")?, lab.nodes());
    let pod = |name, index: usize| PodSpec {
        name,
        node: nodes[index],
        app: "client",
    };
    let pods = workload.pods([pod("client-1", 0), pod("client-2", 1), pod("client-3", 2)])?;
    let addresses = Vec::from_iter(egress::addresses(lab.addresses(Host::Outside)?[0]));
    let egress_ip = addresses[0];
    let egresses = Egresses::create(&lab, &workload, addresses)?;
    let owner = egresses.owners()?[0];

    // With three Nodes, one of the two that take turns is on the successor.
    let clients = Vec::from_iter(pods.iter().filter(|pod| pod.node != owner));
    let (mut failovers, mut sources) = (Vec::new(), BTreeSet::new());
    for (cut, client) in (1..=CUTS).zip(clients.iter().cycle()) {
        let mut probe = Probe::open(&lab, client, egress_ip)?;
        thread::sleep(STAGGER + STAGGER * cut / CUTS);
        let failover = egresses.fail_over(&mut probe)?;
        progress(&format!(
            "Cut {cut} of {CUTS}: from {owner} to {}, with a gap of {:.0?} on {}",
            failover.successor, failover.away.gap, client.node
        ));
        failovers.push(failover);
        sources.append(&mut probe.sources);
    }

    let away = Vec::from_iter(failovers.iter().map(|failover| failover.away));
    let back = Vec::from_iter(failovers.iter().map(|failover| failover.back));
    let mut figures = vec![
        gaps(
            "cut",
            &away,
            [1.0, 2.0].map(|limit| Some(Target::AtMost(limit))),
        ),
        gaps("back", &back, [None; 2]),
        Figure::new("TCP connections that broke", &format!("of {CUTS}"))
            .with("owner cut", broken(&away), None)
            .with("owner back", broken(&back), None),
    ];
    if !saturation.is_zero() {
        progress(&format!("Keeping every core busy for {saturation:?}"));
        let mut probe = Probe::open(&lab, clients[0], egress_ip)?;
        figures.push(saturation::measure(&egresses, &mut probe, saturation)?);
        sources.append(&mut probe.sources);
    }
    require_only(egress_ip, &sources)?;
    let note = format!(
        "A gap is the longest time between answers to a datagram sent every {:?}.\n\
         outside saw only the Egress IP.",
        Probe::INTERVAL
    );
    Report::new(Some(&lab), figures, note)
}

fn require_only(egress_ip: IpAddr, sources: &BTreeSet<IpAddr>) -> Result<()> {
    if sources.iter().all(|&seen| seen == egress_ip) {
        return Ok(());
    }
    Err(Error::Failed(format!(
        "outside saw more than the Egress IP, {egress_ip}: {}",
        commas(sources)
    )))
}

fn gaps(event: &str, passages: &[Passage], [median, maximum]: [Option<Target>; 2]) -> Figure {
    let gaps = Series::from_iter(passages.iter().map(|passage| passage.gap.as_secs_f64()));
    let longest = Series::of(&[gaps.percentile(100)]);
    Figure::new(
        format!("Gap in a Pod's traffic when the owner is {event}"),
        "s",
    )
    .with("median", gaps, median)
    .with("maximum", longest, maximum)
}

fn broken(passages: &[Passage]) -> Series {
    let broken = passages
        .iter()
        .filter(|passage| !passage.connection_survived);
    Series::of(&[broken.count() as f64])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_slow_cut_a_broken_connection_and_a_leak_are_each_reported() {
        let passages =
            [(400, true), (2001, false), (500, true)].map(|(gap, connection_survived)| Passage {
                gap: Duration::from_millis(gap),
                connection_survived,
            });
        let targets = [1.0, 2.0].map(|limit| Some(Target::AtMost(limit)));
        let text = gaps("cut", &passages, targets).to_string();
        assert!(
            text.contains("at most 1: met") && text.contains("at most 2: MISSED"),
            "{text}"
        );
        assert_eq!(broken(&passages).median, 1.0);

        let [egress_ip, node] = [[198, 18, 0, 2], [198, 18, 0, 11]].map(IpAddr::from);
        require_only(egress_ip, &[egress_ip].into()).unwrap();
        let leak = require_only(egress_ip, &[egress_ip, node].into()).unwrap_err();
        assert!(leak.to_string().contains("198.18.0.11"), "{leak}");
    }
}
