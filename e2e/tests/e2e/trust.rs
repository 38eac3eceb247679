//! How far those get whom Seine has to trust: the underlay, and a Node's root.

use std::io::Read;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, bail, ensure};
use seine_e2e::Setup::{Dual, Egress};
use seine_e2e::{
    AWAY, Arrivals, Caller, Cluster, Grid, HOME, SILENCE, Server, Suite, eventually, packet,
};
use serde_json::json;
use socket2::{Domain, Socket, Type};

use crate::egress::objects::Pods;
use crate::egress::pool::{Pool, on};
use crate::policy::authentication::agents_token;
use crate::policy::progress::reaches;
use crate::policy::yaml::{antrea_policy, closing, cluster_policy};

pub fn register(suite: &mut Suite) {
    suite.on_grid(
        &[Dual],
        a_forged_node_address_opens_the_tunnel_and_not_the_policy,
    );
    suite.shared(&[Dual], the_underlay_sees_what_pods_send);
    suite.alone(&[Egress], another_host_can_claim_an_egress_ip);
    suite.alone(&[Dual], an_address_in_a_pods_status_gets_that_pods_standing);
    suite.alone(&[Dual], a_node_can_report_a_policy_that_it_lacks);
    suite.alone(&[Dual], a_policy_keeps_pods_from_the_controllers_port);
}

/// The same holds for a Node that has been taken over.
fn a_forged_node_address_opens_the_tunnel_and_not_the_policy(grid: &Grid) -> Result<()> {
    let (cluster, open, shut) = (grid.cluster, Server::free_port(), Server::free_port());
    let rule = format!("{{action: Drop, ports: [{{protocol: UDP, port: {shut}}}]}}");
    let spec = format!("  {{priority: 1, appliedTo: [{{podSelector: {{}}}}], ingress: [{rule}]}}");
    grid.apply(&antrea_policy("x/shut", &spec))?;
    let (victim, claimed) = (grid.pod("x/a"), cluster.far.addresses[0]);
    let [at_open, at_shut] = [Arrivals::at(victim, open)?, Arrivals::at(victim, shut)?];
    let end = |node| anyhow::Ok(SocketAddr::new(cluster.node(node)?.addresses[0], 4789));
    let (from, to) = (end(AWAY)?, end(HOME)?);
    for port in [shut, open] {
        let inner = packet::udp(
            (claimed, 9).into(),
            (victim.addresses[0], port).into(),
            b"forged",
        )?;
        packet::send(
            &cluster.outside,
            to,
            &packet::udp(from, to, &packet::vxlan(&inner))?,
        )?;
    }
    eventually("the packet that policy allows", || {
        ensure!(
            at_open.take_addresses()?.contains(&claimed),
            "it has not come"
        );
        Ok(())
    })?;
    at_shut.none()
}

fn the_underlay_sees_what_pods_send(cluster: &Cluster) -> Result<()> {
    const TEXT: &[u8] = b"for all to read";
    let IpAddr::V4(home) = cluster.node(HOME)?.addresses[0] else {
        bail!("{HOME} has no IPv4 address");
    };
    let every_protocol = i32::from((libc::ETH_P_ALL as u16).to_be()).into();
    let tap = || Socket::new(Domain::PACKET, Type::DGRAM, Some(every_protocol));
    let mut tap = cluster.node(AWAY)?.namespace.run(tap)??;
    tap.set_nonblocking(true)?;
    let to = SocketAddr::new(cluster.far.addresses[0], Server::free_port());
    let (flow, mut buffer) = (cluster.client.flow(to)?, [0; 256]);
    eventually("the text in a packet between the Nodes", || {
        // The last one's refusal is reported here.
        flow.socket.take_error()?;
        flow.socket.send(TEXT)?;
        loop {
            let length = tap.read(&mut buffer)?;
            if buffer[..length].ends_with(TEXT) && buffer[12..16] == home.octets() {
                return Ok(());
            }
        }
    })
}

fn another_host_can_claim_an_egress_ip(cluster: &Cluster) -> Result<()> {
    Pool::during(cluster, on(&[AWAY]), |pool| {
        let (egress, _) = pool.egress_on_one_node(Pods::None, None)?;
        let (thief, neighbour) = (&cluster.outside, cluster.node(HOME)?);
        let to = SocketAddr::new(egress.addresses[0], Server::free_port());
        let (arrivals, home) = (Arrivals::at(thief, to.port())?, neighbour.addresses[0]);
        thief.add_address(to.ip(), "lo")?;
        let outcome = eventually("a packet for the Egress IP", || {
            // The ARP request for this packet names its source as the asker.
            thief.run(&format!("ip neighbour flush to {home}"))?;
            let socket = thief.socket(to, Type::DGRAM, None)?;
            socket.bind(&SocketAddr::new(to.ip(), 0).into())?;
            socket.send_to(b"?", &SocketAddr::new(home, to.port()).into())?;
            neighbour.flow(to)?.socket.send(b"?")?;
            ensure!(arrivals.take_addresses()?.contains(&home), "none has come");
            Ok(())
        });
        thief.run(&format!("ip address delete {}/32 dev lo", to.ip()))?;
        neighbour.run(&format!("ip neighbour flush to {}", to.ip()))?;
        outcome
    })
}

/// kubelet may write a Pod's status, and so may whoever has its Node.
fn an_address_in_a_pods_status_gets_that_pods_standing(cluster: &Cluster) -> Result<()> {
    Grid::lend(cluster, lie_about_an_address)
}

fn lie_about_an_address(grid: &Grid) -> Result<()> {
    let (cluster, port) = (grid.cluster, Server::free_port());
    let (victim, stranger) = (grid.pod("x/a"), cluster.outside.addresses[0]);
    let ports = format!("ports: [{{protocol: UDP, port: {port}}}]");
    let allow = format!(
        "{{action: Allow, {ports}, from: [{{podSelector: {{matchLabels: {{pod: liar}}}}}}]}}"
    );
    let rules = format!("[{allow}, {{action: Drop, {ports}}}]");
    let spec = format!("  {{priority: 1, appliedTo: [{{podSelector: {{}}}}], ingress: {rules}}}");
    grid.apply(&antrea_policy("x/trusting", &spec))?;
    let (to, home) = (victim.addresses[0], cluster.node(HOME)?.addresses[0]);
    (cluster.outside).run(&format!("ip route replace {to} via {home}"))?;
    let arrivals = Arrivals::at(victim, port)?;
    let send = || anyhow::Ok(cluster.outside.flow((to, port).into())?.socket.send(b"?")?);
    send()?;
    arrivals.none()?;

    // No kubelet has that Node's name, so none corrects the status.
    grid.kubectl(&format!(
        r#"run liar -n $x --image=none --labels=pod=liar --overrides={}"#,
        json!({"spec": {"nodeName": "absent"}})
    ))?;
    let status =
        json!({"status": {"phase": "Running", "podIP": stranger, "podIPs": [{"ip": stranger}]}});
    let patch = format!("patch pod liar -n $x --subresource=status --type=merge --patch={status}");
    let outcome = grid.kubectl(&patch).and_then(|_| {
        eventually("a packet from that address", || {
            send()?;
            ensure!(
                arrivals.take_addresses()?.contains(&stranger),
                "none has come"
            );
            Ok(())
        })
    });
    grid.kubectl("delete pod liar -n $x --force --wait=false")?;
    outcome
}

fn a_node_can_report_a_policy_that_it_lacks(cluster: &Cluster) -> Result<()> {
    Grid::lend(cluster, |grid| {
        let (caller, leader) = (Caller::new(cluster)?, cluster.controllers().leader()?);
        let (token, agent) = (agents_token(cluster, AWAY)?, cluster.agent(AWAY));
        let server = Server::start(grid.pod("x/b"))?;
        let shut = grid.expand(&closing("x/shut", "pod: b", server.addresses[0].port()));
        agent.freeze()?;
        let lie = || {
            let policy = &grid.objects.submit(&shut)?[0];
            reaches(cluster, policy, "Realizing 0/1 at 1")?;
            let realized = || reaches(cluster, policy, "Realized 1/1 at 1").map(drop);
            caller.reporting_all(&leader, &token, AWAY, realized)?;
            cluster.client.reaches(&server)
        };
        lie().and(agent.restart())
    })
}

/// So they cannot use up their Node's rates there.
fn a_policy_keeps_pods_from_the_controllers_port(cluster: &Cluster) -> Result<()> {
    Grid::lend(cluster, |grid| {
        let leader = cluster.node(cluster.controllers().leader()?.node)?;
        let to = SocketAddr::new(leader.addresses[0], 10349);
        let dial = |pod: &str| -> Result<bool> {
            let socket = grid.pod(pod).socket(to, Type::STREAM, None)?;
            Ok(socket.connect_timeout(&to.into(), SILENCE).is_ok())
        };
        let pods = ["x/a", "x/b"];
        for pod in pods {
            eventually("a connection", || {
                ensure!(dial(pod)?, "none opens");
                Ok(())
            })?;
        }
        let rule = "{action: Drop, ports: [{port: 10349}]}";
        let spec =
            format!("  {{priority: 1, appliedTo: [{{podSelector: {{}}}}], egress: [{rule}]}}");
        grid.apply(&cluster_policy("controllers", &spec))?;
        for pod in pods {
            ensure!(!dial(pod)?, "{pod} reaches {to}");
        }
        Ok(())
    })
}
