//! What each kind of tunnel looks like to the network between the Nodes.

use seine_model::TunnelKind;

use super::Backend;
use super::bed::packet::noise;
use super::bed::{Bed, Plan, families};

/// `header` is in the language of nftables, and counts bits from the start of the UDP header.
fn passes_a_firewall_that_admits_only(backend: Backend, tunnel_kind: TunnelKind, header: &str) {
    for outer in families() {
        let plan = Plan {
            tunnel: Some(outer),
            tunnel_kind,
            ..Plan::default()
        };
        let bed = Bed::with(backend, plan);
        for node in &bed.nodes {
            node.nft(&format!(
                "add table inet firewall
                 add chain inet firewall in {{ type filter hook prerouting priority -500; }}
                 add rule inet firewall in iifname eth0 {header} accept
                 add rule inet firewall in iifname eth0 meta l4proto != icmpv6 drop"
            ));
        }
        let (client, pod) = (bed.nodes[0].pod(), bed.nodes[1].pod());
        for family in families() {
            let server = pod.serve(family);
            for dialled in bed.ways_to(server.address) {
                client.connect(dialled, &server).transfer(100_000);
                server.echo(&client.udp(dialled), &noise(4000));
            }
        }
        bed.assert_no_drops();
    }
}

pub fn vxlan_has_its_standard_port_and_header(backend: Backend) {
    let header = "udp dport 4789 @th,64,32 0x08000000";
    passes_a_firewall_that_admits_only(backend, TunnelKind::Vxlan, header);
}

/// An option would take room that the Pods' MTU does not leave.
pub fn geneve_has_its_standard_port_and_no_options(backend: Backend) {
    let header = "udp dport 6081 @th,64,32 0x00006558";
    passes_a_firewall_that_admits_only(backend, TunnelKind::Geneve, header);
}
