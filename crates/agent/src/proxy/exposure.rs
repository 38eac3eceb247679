//! What `proxyAll` keeps of a Service: its other addresses, and how it treats outside clients.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use k8s_openapi::api::core::v1 as core;
use seine_api::config::ProxyAllConfig;
use seine_kubernetes::ObjectName;
use seine_model::wiring::{ALIASES_V6, TURNAROUND_V6};
use seine_model::{DualStack, Family};
use tracing::warn;

use super::service::{Address, Handling, Role, port_number};

/// External IPs times ports. One object could ask for millions of rows, and leave the others no room.
const EXTERNAL_IP_ROWS: usize = 1024;
/// Every row has its own copy of the endpoints and the source ranges. This bounds the copies for one
/// Service's external IPs, and those of its ranges at each address.
const ENTRIES: usize = 65_536;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Exposure {
    /// All but the ClusterIPs that are served. The external IPs are last, in ascending order.
    pub addresses: Box<[Address]>,
    /// `externalTrafficPolicy: Local`.
    pub local_only: bool,
    /// The valid `loadBalancerSourceRanges`. `None` if the Service lists none.
    source_ranges: Option<Box<[IpNet]>>,
    pub health_port: Option<u16>,
}

/// An address in a Service's status.
pub struct Balancer {
    pub ip: IpAddr,
    /// Whether its packets reach the Nodes as they were sent. If not, the balancer is a proxy, which
    /// clients in the cluster must pass too.
    pub is_vip: bool,
}

pub fn balancers(service: &core::Service) -> impl Iterator<Item = Balancer> {
    let status = service.status.iter().flat_map(|it| &it.load_balancer);
    let ingresses = status.flat_map(|it| it.ingress.iter().flatten());
    ingresses.filter_map(|ingress| {
        Some(Balancer {
            ip: ingress.ip.as_ref()?.parse::<IpAddr>().ok()?.to_canonical(),
            is_vip: ingress.ip_mode.as_deref() != Some("Proxy"),
        })
    })
}

impl Exposure {
    /// `served` and `unserved` are the Service's ClusterIPs. `None` if there is nothing to keep.
    pub fn new(
        service: &core::Service,
        served: DualStack<IpAddr>,
        unserved: DualStack<IpAddr>,
        config: &ProxyAllConfig,
    ) -> Option<Self> {
        let spec = service.spec.as_ref()?;
        let name = ObjectName::of(&service.metadata);
        let in_family = |ip: &IpAddr| served.get(Family::of(*ip)).is_some();

        let mut external_ips = external_ips(spec, &name);
        external_ips.retain(in_family);
        let mut addresses = Vec::from_iter(unserved.iter().map(|ip| Address {
            ip,
            role: Role::ClusterIp,
            handling: Handling::Reserved,
        }));
        for Balancer { ip, is_vip } in balancers(service).filter(|it| is_usable(it.ip, &name)) {
            // Listed as an external IP too, it is served in any case, but never without its ranges.
            let serve =
                external_ips.remove(&ip) || is_vip && config.load_balancer_ips && in_family(&ip);
            addresses.push(Address {
                ip,
                role: Role::LoadBalancer,
                handling: match serve {
                    true => Handling::Served,
                    false => Handling::Reserved,
                },
            });
        }
        addresses.extend(external_ips.into_iter().map(|ip| Address {
            ip,
            role: Role::ExternalIp,
            handling: Handling::Served,
        }));

        let local_only = spec.external_traffic_policy.as_deref() == Some("Local");
        let is_checked = local_only
            && spec.type_.as_deref() == Some("LoadBalancer")
            && !served.is_empty()
            && config.health_address.is_some();
        let health_port = spec.health_check_node_port.filter(|_| is_checked);
        let exposure = Self {
            addresses: addresses.into(),
            local_only,
            source_ranges: source_ranges(spec, &name),
            health_port: health_port.and_then(port_number),
        };
        (exposure != Self::default()).then_some(exposure)
    }

    pub fn balancers(&self) -> impl Iterator<Item = IpAddr> {
        let balancers = self.addresses.iter();
        balancers.filter_map(|it| (it.role == Role::LoadBalancer).then_some(it.ip))
    }

    /// The lowest external IP that is too many, where each takes `entries`. One always fits.
    pub fn first_excess(&self, entries: usize) -> Option<IpAddr> {
        let others = (self.addresses).partition_point(|it| it.role != Role::ExternalIp);
        let room = (ENTRIES / entries.max(1)).max(1);
        self.addresses.get(others + room).map(|it| it.ip)
    }

    /// Whether a row can change with the Node's addresses.
    pub fn depends_on_addresses(&self) -> bool {
        self.local_only || self.source_ranges.is_some()
    }

    /// Who may dial a load balancer's address of this family. `None` is everyone.
    pub fn sources(&self, family: Family, node: DualStack<IpAddr>) -> Option<Box<[IpNet]>> {
        let mut ranges = self.source_ranges.as_ref()?.to_vec();
        ranges.retain(|range| Family::of(range.addr()) == family);
        // A Node that holds the balancer's address dials it from that address.
        if (node.get(family)).is_some_and(|node| ranges.iter().any(|it| it.contains(&node))) {
            let own = self.balancers().filter(|ip| Family::of(*ip) == family);
            ranges.extend(own.map(IpNet::from));
        }
        // A range sorts before those that it holds.
        ranges.sort_unstable();
        ranges.dedup_by(|inner, outer| outer.contains(&*inner));
        let admits_all = ranges.iter().any(|range| range.prefix_len() == 0);
        (!admits_all).then(|| ranges.into())
    }
}

fn external_ips(spec: &core::ServiceSpec, service: &ObjectName) -> BTreeSet<IpAddr> {
    let listed = spec.external_ips.as_deref().unwrap_or_default();
    let limit = for_each_port(EXTERNAL_IP_ROWS, spec);
    if listed.len() > limit {
        warn!(%service, limit, "ignoring the externalIPs beyond the limit for this many ports");
    }
    let parse = |text: &String| {
        let ip = text.parse::<IpAddr>().ok();
        if ip.is_none() {
            warn!(%service, address = ?text, "ignoring an external IP that is malformed");
        }
        ip.map(|ip| ip.to_canonical())
    };
    let valid = listed.iter().take(limit).filter_map(parse);
    valid.filter(|ip| is_usable(*ip, service)).collect()
}

/// Not an address that means something else to the Node. Seine's own IPv4 ones are link-local.
fn is_usable(address: IpAddr, service: &ObjectName) -> bool {
    let special = match address {
        IpAddr::V4(ip) => ip.is_link_local() || ip.is_broadcast(),
        IpAddr::V6(ip) => {
            ip.is_unicast_link_local() || ALIASES_V6.contains(&ip) || ip == TURNAROUND_V6
        }
    };
    let usable =
        !(special || address.is_unspecified() || address.is_loopback() || address.is_multicast());
    if !usable {
        warn!(%service, %address, "ignoring an address that is loopback, link-local, Seine's own or not unicast");
    }
    usable
}

fn source_ranges(spec: &core::ServiceSpec, service: &ObjectName) -> Option<Box<[IpNet]>> {
    let listed = spec.load_balancer_source_ranges.as_ref()?;
    let limit = for_each_port(ENTRIES, spec);
    if listed.len() > limit {
        warn!(%service, limit, "the loadBalancerSourceRanges beyond the limit for this many ports admit nobody");
    }
    // The API server accepts spaces around a range.
    let parse = |text: &String| {
        let range = text.trim().parse::<IpNet>().ok();
        if range.is_none() {
            warn!(%service, range = ?text, "a malformed entry of loadBalancerSourceRanges admits nobody");
        }
        range.map(|range| range.trunc())
    };
    (!listed.is_empty()).then(|| listed.iter().take(limit).filter_map(parse).collect())
}

fn for_each_port(total: usize, spec: &core::ServiceSpec) -> usize {
    let ports = spec.ports.as_ref().map_or(0, Vec::len);
    (total / ports.max(1)).max(1)
}
