//! Takes Seine out of the Node's own stack. The sysctls stay, since others may have come to rely on them.

use seine_model::{Family, PodLink};

use crate::egress::Egress;
use crate::firewall::{self, Nftables, mark_of_zone};
use crate::netlink::{Rtnetlink, forget_flows};
use crate::{Error, links, routes};

/// How many Pods still have a link.
pub fn attached_pods() -> Result<usize, Error> {
    let links = Rtnetlink::open()?.links()?;
    let pods = links
        .iter()
        .filter_map(|link| PodLink::from_name(&link.name));
    Ok(pods.count())
}

/// What is gone already is no error. The firewall goes last, so no packet passes without it.
pub fn remove_everything() -> Result<(), Error> {
    let mut netlink = Rtnetlink::open()?;
    Egress::default().remove_addresses(&mut netlink)?;
    for route in routes::installed(&mut netlink)? {
        netlink.delete_route(&route)?;
    }
    // The gateway goes with its other end, whatever its name.
    for link in netlink.links()? {
        if links::is_switch_side(&link.name) {
            netlink.delete_link(&link.name)?;
        }
    }
    firewall::remove_forward_accepts(&mut Nftables::open()?)?;
    firewall::delete_table()?;
    // A client that keeps sending would otherwise never reach the proxy that comes next.
    forget_flows(false, |flow| {
        let ends = [flow.client.ip(), flow.server.ip()];
        let is_internal = |end| routes::internal_range(Family::of(end)).contains(&end);
        ends.into_iter().any(is_internal) || mark_of_zone(flow.zone).is_some()
    })
}
