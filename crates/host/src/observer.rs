//! Questions about the Node's stack, which any thread may ask while the reconcile loop writes.

use std::net::IpAddr;
use std::sync::Arc;

use seine_model::{DualStack, PodLink, Sandbox, Transport, TransportSelector};

use crate::netlink::Rtnetlink;
use crate::netns::Netns;
use crate::{Error, pod, transport};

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
