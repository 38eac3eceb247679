//! The tour's Egress steps: Pods leave from one address, which moves when its Node is cut.

use super::{Tour, expect};
use crate::egress::{self, Egresses, Failover, Probe};
use crate::interrupt::Deferred;
use crate::plan::commas;
use crate::workload::{Pod, Workload};
use crate::{Host, Result};

/// `far` is on another Node than the client, if the lab has two.
pub fn show(tour: &Tour, workload: &Workload, far: &Pod) -> Result<()> {
    let (lab, client) = (tour.lab, &tour.client);
    let _signals = Deferred::begin()?;
    let outside = lab.addresses(Host::Outside)?.into_iter();
    let addresses = Vec::from_iter(outside.flat_map(|like| egress::addresses(like).take(1)));
    let egresses = Egresses::create(lab, workload, addresses.clone())?;
    for (index, &address) in addresses.iter().enumerate() {
        tour.step("Egress", || {
            let owner = egresses.owners()?[index];
            Probe::open(lab, client, address)?;
            Probe::open(lab, far, address)?;
            Ok(format!(
                "outside saw {address}, which {owner} holds, from client on {} and {} on {}",
                client.node, far.name, far.node
            ))
        })?;
    }
    if far.node == client.node {
        tour.skip("Egress failover", "the lab has one Node");
        return Ok(());
    }

    let random_ports = tour.values["egress"]["snatFullyRandomPorts"].as_bool();
    let random_ports = random_ports.unwrap_or(tour.values["snatFullyRandomPorts"] == true);
    tour.step("Egress failover", || {
        let (address, owner) = (addresses[0], egresses.owners()?[0]);
        let pod = if client.node == owner { far } else { client };
        let mut probe = Probe::open(lab, pod, address)?;
        let Failover { successor, away, .. } = egresses.fail_over(&mut probe)?;
        lab.wait_ready()?;
        let fate = match (away.connection_survived, random_ports) {
            (true, _) => "survived",
            (false, true) => "broke, as it must with snatFullyRandomPorts",
            (false, false) => "broke",
        };
        expect(
            probe.sources == [address].into() && (away.connection_survived || random_ports),
            format!(
                "cut {owner}, and {successor} took over after a gap of {:.0?}; outside saw only {}, and {}'s open connection {fate}",
                away.gap,
                commas(&probe.sources),
                pod.name,
            ),
        )
    })
}
