//! This Node's row, from the config, its Pod CIDRs and its transport.

use seine_api::config::AgentConfig;
use seine_model::{DualStack, Family, InterfaceName, Mtu, NodeNetwork, PodCidr, Transport};

#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    #[error("the API server has no Node of this name; check --node-name")]
    NoNode,
    #[error("the Node has no Pod CIDR; start kube-controller-manager with --allocate-node-cidrs")]
    NoPodCidr,
    #[error(transparent)]
    NoTransport(#[from] seine_host::Error),
    #[error(
        "the MTU would be {mtu}, and {family} needs {least}; raise defaultMTU or that of {interface}"
    )]
    MtuTooSmall {
        mtu: u32,
        family: Family,
        least: Mtu,
        interface: InterfaceName,
    },
}

pub fn network(
    config: &AgentConfig,
    pod_cidrs: DualStack<PodCidr>,
    transport: Transport,
) -> Result<NodeNetwork, Unusable> {
    let family = pod_cidrs
        .iter()
        .map(PodCidr::family)
        .max()
        .ok_or(Unusable::NoPodCidr)?;
    // Each family travels over its own where it can, and IPv6 has the longer header.
    let outer = match transport.addresses.get(family) {
        Some(_) => family,
        None => family.other(),
    };
    let overhead = config
        .tunnel
        .map_or(0, |tunnel| tunnel.kind.overhead(outer));
    let mtu = config
        .default_mtu
        .map_or(transport.mtu.get() - overhead, Mtu::get);
    let least = match family {
        Family::V4 => Mtu::MIN,
        Family::V6 => Mtu::MIN_IPV6,
    };
    let too_small = || Unusable::MtuTooSmall {
        mtu,
        family,
        least,
        interface: transport.interface.clone(),
    };
    Ok(NodeNetwork {
        mtu: Mtu::try_from(mtu)
            .ok()
            .filter(|mtu| *mtu >= least)
            .ok_or_else(too_small)?,
        pod_cidrs,
        gateway: config.gateway.clone(),
        transport,
        tunnel: config.tunnel,
        masquerade: config.masquerade,
        tx_checksum_offload: config.tx_checksum_offload,
        proxy_all: config.proxy.as_ref().is_some_and(|it| it.all.is_some()),
        local_port_range: config.node_port_local,
        kube_proxy_cidrs: match config.proxy {
            Some(_) => Vec::new(),
            None => config.service_cidrs.clone(),
        },
        egress: config.egress.as_ref().map(|egress| egress.mode),
    })
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn build(
        config: &str,
        cidrs: &[&str],
        addresses: &[&str],
        mtu: u32,
    ) -> Result<NodeNetwork, Unusable> {
        let transport = Transport {
            interface: "eth0".parse().unwrap(),
            addresses: addresses
                .iter()
                .map(|address| address.parse().unwrap())
                .collect(),
            mtu: mtu.try_into().unwrap(),
        };
        let cidrs = cidrs.iter().map(|cidr| cidr.parse().unwrap()).collect();
        network(
            &AgentConfig::parse(config.as_bytes()).unwrap(),
            cidrs,
            transport,
        )
    }

    const V4: &str = "10.244.0.0/24";
    const V6: &str = "fd5e:244::/64";
    const BOTH: &[&str] = &["198.18.0.1", "fd5e::1"];

    #[test]
    fn the_mtu_leaves_room_for_the_longest_outer_header_in_use() {
        let mtu =
            |config, cidrs, addresses| build(config, cidrs, addresses, 1500).unwrap().mtu.get();
        assert_eq!(mtu("", &[V4], BOTH), 1450);
        assert_eq!(mtu("", &[V4, V6], BOTH), 1430);
        assert_eq!(mtu("", &[V4, V6], &["198.18.0.1"]), 1450);
        assert_eq!(mtu("", &[V4], &["fd5e::1"]), 1430);
        assert_eq!(mtu("trafficEncapMode: noEncap", &[V4, V6], BOTH), 1500);
        assert_eq!(mtu("defaultMTU: 1300", &[V4], BOTH), 1300);
    }

    #[test]
    fn the_service_range_is_left_to_kube_proxy_only_with_the_proxy_off() {
        let cidrs = |config| build(config, &[V4], BOTH, 1500).unwrap().kube_proxy_cidrs;
        let off = "serviceCIDR: 10.96.0.0/16\nantreaProxy: {enable: false}";
        assert_eq!(cidrs(off), ["10.96.0.0/16".parse().unwrap()]);
        assert_eq!(cidrs("serviceCIDR: 10.96.0.0/16"), []);
    }

    #[test]
    fn proxy_all_and_the_range_of_node_port_local_count_only_where_they_are_on() {
        let of = |config| {
            let row = build(config, &[V4], BOTH, 1500).unwrap();
            (row.proxy_all, row.local_port_range.is_some())
        };
        assert_eq!(of(""), (false, false));
        assert_eq!(of("antreaProxy: {proxyAll: true}"), (true, false));
        assert_eq!(of("nodePortLocal: {enable: true}"), (false, true));
    }

    #[test]
    fn an_mtu_too_small_for_ipv6_names_the_link() {
        let error = build("", &[V4, V6], BOTH, 1300).unwrap_err().to_string();
        assert_eq!(
            error,
            "the MTU would be 1230, and IPv6 needs 1280; raise defaultMTU or that of eth0"
        );
        assert!(build("", &[V4], BOTH, 1300).is_ok());
    }
}
