//! How traffic gets from Node to Node: the mode, the tunnel and the link.

use anyhow::{Result, ensure};
use seine_e2e::Setup::{Dual, NoEncap, Tuned};
use seine_e2e::{
    AWAY, Cluster, HOME, PodSpec, Server, Skip, Stack, Suite, eventually, paths, without_loss,
};
use seine_lab::{Datapath, Namespace};

use crate::{permissions, security};

pub fn register(suite: &mut Suite) {
    suite.shared(
        &[NoEncap],
        without_a_tunnel_pod_cidrs_are_routed_to_their_nodes,
    );
    suite
        .alone(&[NoEncap], the_mode_and_the_tunnels_port_can_be_changed)
        .extended();
    suite.alone(&[Tuned], geneve_carries_traffic_where_the_kernel_has_it);
    suite
        .alone(
            &[Dual],
            geneve_is_a_clear_and_harmless_error_where_the_kernel_lacks_it,
        )
        .extended();
    suite
        .alone(&[Tuned], traffic_takes_the_chosen_transport_interface)
        .extended();
}

fn tunnel(cluster: &Cluster) -> Result<String> {
    cluster.node(HOME)?.run("ip -details link show seine-tun0")
}

fn without_a_tunnel_pod_cidrs_are_routed_to_their_nodes(cluster: &Cluster) -> Result<()> {
    assert!(tunnel(cluster).is_err());
    let (home, away) = (cluster.node(HOME)?, cluster.node(AWAY)?);
    for (pod, node) in cluster.far.addresses.iter().zip(&away.addresses) {
        let route = home.run(&format!("ip route get {pod}"))?;
        assert!(route.contains(&format!("via {node} dev eth0")), "{route}");
    }
    Ok(())
}

/// Running Pods keep their MTU, and must learn the path's. Returns a new Pod on the client's Node.
fn after_the_mtu_fell(cluster: &Cluster) -> Result<Stack> {
    let [here, there] = cluster.pods([PodSpec::new("new", HOME), PodSpec::new("new", AWAY)])?;
    eventually("the paths to work", || {
        paths::between(cluster, &here, &there)
    })?;
    // Open vSwitch does not tell them.
    if cluster.lab.options().datapath == Datapath::Ebpf {
        paths::pod_network(cluster)?;
    }
    Ok(here)
}

fn the_mode_and_the_tunnels_port_can_be_changed(cluster: &Cluster) -> Result<()> {
    cluster.configure(&[
        "trafficEncapMode=encap",
        "tunnelPort=4790",
        "tunnelCsum=true",
    ])?;
    assert!(tunnel(cluster)?.contains("dstport 4790"));
    after_the_mtu_fell(cluster)?;
    paths::services(cluster)?;
    cluster.configure(&[])?;
    without_a_tunnel_pod_cidrs_are_routed_to_their_nodes(cluster)?;
    paths::all(cluster)
}

fn kernel_has_geneve() -> Result<bool> {
    let scratch = Stack {
        name: "scratch".into(),
        node: None,
        addresses: Vec::new(),
        namespace: Namespace::anonymous()?,
    };
    Ok(scratch
        .run("ip link add probe type geneve external")
        .is_ok())
}

fn geneve_carries_traffic_where_the_kernel_has_it(cluster: &Cluster) -> Result<()> {
    ensure!(kernel_has_geneve()?, Skip("this kernel has no Geneve"));
    cluster.configure(&["tunnelType=geneve"])?;
    assert!(tunnel(cluster)?.contains("geneve"));
    paths::all(cluster)
}

fn geneve_is_a_clear_and_harmless_error_where_the_kernel_lacks_it(cluster: &Cluster) -> Result<()> {
    ensure!(!kernel_has_geneve()?, Skip("this kernel has Geneve"));
    without_loss(cluster, || {
        cluster.begin_upgrade(&["tunnelType=geneve"])?;
        let agents = [cluster.agent(HOME), cluster.agent(AWAY)];
        let failed = eventually("an agent to name the cause", || {
            let says = |log: String| log.contains("this kernel has no geneve support");
            let failed = agents.iter().find(|agent| says(agent.log()));
            failed.ok_or_else(|| anyhow::anyhow!("none does"))
        })?;
        assert!(failed.get("/readyz").is_err(), "the roll would go on");
        cluster.configure(&[])
    })
}

fn traffic_takes_the_chosen_transport_interface(cluster: &Cluster) -> Result<()> {
    let (home, away) = (cluster.node(HOME)?, cluster.node(AWAY)?);
    home.wire(&away, "eth1", 1400)?;
    for (node, number) in [(&home, 1), (&away, 2)] {
        node.add_address(format!("198.19.8.{number}/24"), "eth1")?;
        node.add_address(format!("fd5e:0:0:8::{number}/64"), "eth1")?;
    }
    let server = Server::start(&cluster.far)?;
    let by_cidr = "transportInterfaceCIDRs={198.19.8.0/24,fd5e:0:0:8::/64}";
    for (values, mtu) in [
        (&["transportInterface=eth1"][..], 1330),
        (&[by_cidr, "trafficEncapMode=noEncap"], 1400),
    ] {
        cluster.configure(values)?;
        let node = cluster.get(&format!("node/{AWAY}"))?;
        let published = &node["metadata"]["annotations"]["node.antrea.io/transport-addresses"];
        assert_eq!(published, "198.19.8.2,fd5e:0:0:8::2");
        assert!(permissions::of_agent(cluster)?.contains(&"patch nodes/status".into()));
        security::an_agent_may_write_only_its_own_nodes_transport_addresses(cluster)?;
        let pod = after_the_mtu_fell(cluster)?;
        assert_eq!(pod.mtu("eth0")?, mtu);

        cluster.lab.cut(AWAY)?;
        pod.reaches_as(&server, &pod)?;
        cluster.lab.heal(AWAY)?;
    }

    // The annotations stay behind, and must not lead anyone to a link that is gone.
    cluster.configure(&[])?;
    home.run("ip link delete eth1")?;
    eventually("the paths to work", || paths::pod_network(cluster))
}
