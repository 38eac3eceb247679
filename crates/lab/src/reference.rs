//! The reference network: the CNI bridge plugin, host-local addresses and kernel VXLAN.

use std::path::Path;

use ipnet::IpNet;
use serde_json::json;

use crate::error::Context;
use crate::{Error, IpFamily, KubeProxy, Lab, Node, Result, files};

const BRIDGE_FILTER: &str = "/proc/sys/net/bridge/bridge-nf-call-iptables";

pub fn check_kernel(kube_proxy: KubeProxy) -> Result<()> {
    if kube_proxy == KubeProxy::Off || Path::new(BRIDGE_FILTER).exists() {
        return Ok(());
    }
    Err(Error::Invalid(
        "kube-proxy cannot see the reference network's bridge; run `modprobe br_netfilter`".into(),
    ))
}

/// Sets up `fresh`, Nodes that have just booted, and points every Node at every other.
pub fn connect(lab: &Lab, fresh: &[Node]) -> Result<()> {
    let mut subnets = Vec::new();
    for node in lab.nodes() {
        let mut object = lab.kubectl().json(["get", "node", &node.to_string()])?;
        let cidrs: Vec<IpNet> = serde_json::from_value(object["spec"]["podCIDRs"].take())
            .could_not(format_args!("read the Pod CIDRs of {node}"))?;
        subnets.push((node, cidrs));
    }
    for (node, cidrs) in &subnets {
        if fresh.contains(node) {
            set_up(lab, *node, cidrs)?;
        }
        let peers = subnets.iter().filter(|(peer, _)| peer != node);
        let (mut routes, mut forwarding) = (String::new(), String::new());
        for (peer, cidrs) in peers {
            let mac = tunnel_mac(*peer);
            let address = lab.addresses(*peer)?[0];
            forwarding += &format!("fdb replace {mac} dev vxlan0 dst {address}\n");
            for cidr in cidrs {
                let via = cidr.network();
                routes += &format!("neighbour replace {via} lladdr {mac} dev vxlan0\n");
                routes += &format!("route replace {cidr} via {via} dev vxlan0 onlink\n");
            }
        }
        let namespace = lab.machine(*node).namespace()?;
        namespace.feed("bridge", &["-batch", "-"], &forwarding)?;
        namespace.ip(&routes)?;
    }
    Ok(())
}

fn tunnel_mac(node: Node) -> String {
    format!("02:5e:00:00:01:{:02x}", node.0)
}

fn set_up(lab: &Lab, node: Node, cidrs: &[IpNet]) -> Result<()> {
    let family = lab.options.ip_family;
    let mtu = lab.options.mtu - if family == IpFamily::Ipv6 { 70 } else { 50 };
    let host = lab.machine(node);
    let namespace = host.namespace()?;
    let sysctls = family.pick(
        vec![
            ("ipv4/ip_forward", 1),
            ("bridge/bridge-nf-call-iptables", 1),
        ],
        vec![
            ("ipv6/conf/all/forwarding", 1),
            ("ipv6/conf/default/accept_dad", 0),
            ("bridge/bridge-nf-call-ip6tables", 1),
        ],
    );
    for (name, value) in sysctls.concat() {
        if !name.starts_with("bridge/") || lab.options.kube_proxy != KubeProxy::Off {
            namespace.sysctl(name, value)?;
        }
    }

    // The tunnel takes its family from this, and its source from the Node's address of the moment.
    let any = family.pick("local 0.0.0.0", "local ::")[0];
    let mut script = format!(
        "link add vxlan0 address {} mtu {mtu} up type vxlan id 1 {any} dev eth0 dstport 4789 nolearning\n",
        tunnel_mac(node),
    );
    for cidr in cidrs {
        script += &format!("address add {} dev vxlan0\n", cidr.network());
    }
    namespace.ip(&script)?;

    let mut rules = String::new();
    for (ip, pods) in family
        .pick("ip", "ip6")
        .into_iter()
        .zip(family.pod_ranges())
    {
        rules += &format!("{ip} saddr {pods} {ip} daddr != {pods} masquerade\n");
    }
    let table = format!(
        "table inet reference {{\nchain postrouting {{\ntype nat hook postrouting priority srcnat;\n{rules}}}\n}}\n"
    );
    namespace.feed("nft", &["-f", "-"], &table)?;

    let ranges: Vec<_> = cidrs.iter().map(|cidr| json!([{"subnet": cidr}])).collect();
    let config = json!({
        "cniVersion": "1.0.0",
        "name": "reference",
        "plugins": [{
            "type": "bridge",
            "isDefaultGateway": true,
            "hairpinMode": true,
            "mtu": mtu,
            "ipam": {"type": "host-local", "ranges": ranges},
        }],
    });
    files::write_json(&host.disk("etc/cni/net.d/10-reference.conflist"), &config)
}
