//! Questions about the Node's stack, which any thread may ask while the reconcile loop writes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use seine_model::{
    Alias, DualStack, Frontend, InterfaceName, PodLink, Sandbox, Transport, TransportSelector,
};

use crate::firewall::Nftables;
use crate::netlink::Rtnetlink;
use crate::netns::Netns;
use crate::{Error, FoundEgressIp, FoundMapping, egress, nat, pod, transport};

/// Reads, and never writes. Its methods block.
#[derive(Clone, Debug)]
pub struct Observer {
    netns: Arc<Netns>,
}

impl Observer {
    pub fn open() -> Result<Self, Error> {
        let netns = Arc::new(Netns::current()?);
        Ok(Self { netns })
    }

    /// Node addresses that no link holds are left out of the result.
    pub fn transport(&self, selector: &TransportSelector) -> Result<Transport, Error> {
        transport::find(&mut self.netlink()?, selector)
    }

    /// The Node's own addresses: not pool addresses, not those of Seine's links or of kube-proxy's
    /// `kube-ipvs0`, and none that is link-local, loopback or tentative.
    pub fn addresses(&self) -> Result<BTreeSet<IpAddr>, Error> {
        transport::usable_addresses(&mut self.netlink()?)
    }

    /// Where a link's neighbours are: the subnets of its addresses, and its routes that have no
    /// gateway. Empty if there is no such link.
    pub fn subnets(&self, interface: &InterfaceName) -> Result<Vec<IpNet>, Error> {
        transport::subnets(&mut self.netlink()?, interface)
    }

    /// The Egress IPs that the kernel holds or translates to. `None` if Seine has no table.
    pub fn egress(&self) -> Result<Option<BTreeMap<IpAddr, FoundEgressIp>>, Error> {
        egress::find(&mut self.netlink()?, &mut self.netns.run(Nftables::open)?)
    }

    /// The aliases to which the kernel steers Services. No two are the same.
    pub fn aliases(&self) -> Result<BTreeMap<Frontend, Alias>, Error> {
        nat::find_aliases(&mut self.netns.run(Nftables::open)?)
    }

    /// The hostPorts and NodePortLocal ports that the kernel translates, in ascending order.
    pub fn port_mappings(&self) -> Result<Vec<FoundMapping>, Error> {
        nat::find_mappings(&mut self.netns.run(Nftables::open)?)
    }

    /// The complete Pod links, with the addresses that they were made with.
    pub fn pod_links(&self) -> Result<Vec<(PodLink, DualStack<IpAddr>)>, Error> {
        let links = pod::list(&mut self.netlink()?)?.into_iter();
        Ok(links
            .filter_map(|(link, addresses)| Some((link, addresses?)))
            .collect())
    }

    /// Checks that both ends of a Pod's veth are up, with its addresses and default routes.
    pub fn check_pod(
        &self,
        link: PodLink,
        addresses: &DualStack<IpAddr>,
        sandbox: &Sandbox,
    ) -> Result<(), Error> {
        pod::check(&mut self.netlink()?, &self.netns, link, addresses, sandbox)
    }

    fn netlink(&self) -> Result<Rtnetlink, Error> {
        self.netns.run(Rtnetlink::open)
    }
}
