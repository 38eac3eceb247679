//! Egresses for the tour and the failover benchmark, and a failover as a Pod lives through it.

mod probe;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde_json::{Value, json};

pub use self::probe::{Passage, Probe};
use crate::wait::PATIENCE;
use crate::workload::Workload;
use crate::{Error, Host, Lab, Node, Result, api, interrupt, wait_for};

const LABEL: &str = "lab.seine.io/egress";
pub const POOL: &str = "lab";

/// With the label by which [`Egresses`] finds what to delete.
pub fn object(kind: &str, name: &str, spec: Value) -> Value {
    json!({
        "apiVersion": "crd.antrea.io/v1beta1",
        "kind": kind,
        "metadata": {"name": name, "labels": {LABEL: ""}},
        "spec": spec,
    })
}

/// Addresses below the hosts', which leaves the range for pools to the lab's user.
pub fn addresses(like: IpAddr) -> impl Iterator<Item = IpAddr> {
    (2..=9).map(move |last| match like {
        IpAddr::V4(_) => Ipv4Addr::new(198, 18, 0, last).into(),
        IpAddr::V6(_) => Ipv6Addr::new(0xfd5e, 0, 0, 0x18, 0, 0, 0, last.into()).into(),
    })
}

/// Why a release with these Helm values gives no Egress IP to traffic for `outside`, if it does not.
pub fn ruled_out(lab: &Lab, values: &Value) -> Option<&'static str> {
    let outside = Host::Outside.addresses(lab.options.ip_family);
    let excepted = values["egress"]["exceptCIDRs"].as_array().into_iter();
    let mut excepted = excepted
        .flatten()
        .filter_map(|cidr| cidr.as_str()?.parse::<ipnet::IpNet>().ok());
    let mode = values["trafficEncapMode"].as_str().unwrap_or_default();
    if values["featureGates"]["Egress"] == false {
        Some("the Egress gate is off")
    } else if mode.eq_ignore_ascii_case("noEncap") {
        Some("noEncap has no Egress")
    } else if excepted.any(|cidr| outside.iter().any(|address| cidr.contains(address))) {
        Some("egress.exceptCIDRs covers outside")
    } else {
        None
    }
}

/// A pool on every Node, and an Egress for each of its addresses. Deletes them when dropped.
pub struct Egresses<'a> {
    lab: &'a Lab,
    addresses: Vec<IpAddr>,
}

/// What a Pod saw when the owner of its Egress IP was cut, and when it came back.
pub struct Failover {
    pub successor: Node,
    pub away: Passage,
    pub back: Passage,
}

impl<'a> Egresses<'a> {
    /// The first address of each family is for the workload's Pods, and the others for no Pod.
    pub fn create(lab: &'a Lab, workload: &Workload, addresses: Vec<IpAddr>) -> Result<Self> {
        let egresses = Self { lab, addresses };
        // A run that was killed has left its own.
        egresses.delete()?;
        let addresses = &egresses.addresses;
        let ranges = addresses.iter().map(|it| json!({"start": it, "end": it}));
        let pool = json!({"ipRanges": Vec::from_iter(ranges), "nodeSelector": {}});
        let pool = object("ExternalIPPool", POOL, pool);
        // Admission judges by what the controllers have seen, which may lag behind.
        let create = |resource: &str, object: &Value| {
            let path = format!("/apis/crd.antrea.io/v1beta1/{resource}");
            wait(&format!("{resource} to be admitted"), || {
                api::create(lab, &path, object)
            })
        };
        create("externalippools", &pool)?;
        for address in addresses {
            let first = addresses
                .iter()
                .find(|it| it.is_ipv4() == address.is_ipv4());
            let mut applied_to = json!({"namespaceSelector": {
                "matchLabels": {"kubernetes.io/metadata.name": workload.namespace},
            }});
            if first != Some(address) {
                applied_to["podSelector"] = json!({"matchLabels": {LABEL: "none"}});
            }
            let spec =
                json!({"appliedTo": applied_to, "externalIPPool": POOL, "egressIP": address});
            create("egresses", &object("Egress", &name(*address), spec))?;
        }
        Ok(egresses)
    }

    fn delete(&self) -> Result<()> {
        let selector = format!("--selector={LABEL}");
        let delete = ["delete", "egresses,externalippools", &selector];
        self.lab.kubectl().run(delete).map(drop)
    }

    /// For each address, the Nodes that have it on a link.
    pub fn holders(&self) -> Result<Vec<Vec<Node>>> {
        let mut holders = vec![Vec::new(); self.addresses.len()];
        for node in self.lab.nodes() {
            let local = self.lab.namespace(node)?.addresses()?;
            for (address, nodes) in self.addresses.iter().zip(&mut holders) {
                if local.contains(address) {
                    nodes.push(node);
                }
            }
        }
        Ok(holders)
    }

    fn named_in_status(&self, address: IpAddr) -> Result<Node> {
        let path = format!("/apis/crd.antrea.io/v1beta1/egresses/{}", name(address));
        let status = api::get(self.lab, &path)?["status"].take();
        let node = status["egressNode"].as_str().unwrap_or_default().parse();
        node.map_err(|_| Error::Failed(format!("the status of {address} is {status}")))
    }

    /// Each address's owner, if it alone holds the address and the status names it.
    fn agreed(&self) -> Result<Vec<Node>> {
        let agree = |(&address, holders): (&IpAddr, Vec<Node>)| {
            let named = self.named_in_status(address)?;
            (holders == [named]).then_some(named).ok_or_else(|| {
                Error::Failed(format!(
                    "{address} is on {holders:?}, and its status names {named}"
                ))
            })
        };
        self.addresses
            .iter()
            .zip(self.holders()?)
            .map(agree)
            .collect()
    }

    /// Waits until each address has one owner.
    pub fn owners(&self) -> Result<Vec<Node>> {
        wait("each Egress IP to have an owner", || self.agreed())
    }

    /// Cuts the owner of the first address until another Node has taken over, and heals it.
    pub fn fail_over(&self, probe: &mut Probe) -> Result<Failover> {
        let owners = self.owners()?;
        let cut = Cut {
            lab: self.lab,
            node: owners[0],
        };
        let (successor, away) = probe.through(|| {
            self.lab.cut(cut.node)?;
            wait("another Node to take over", || {
                match self.named_in_status(self.addresses[0])? {
                    node if node == cut.node => Err(Error::Failed(format!("{node} is the owner"))),
                    node => Ok(node),
                }
            })
        })?;
        let ((), back) = probe.through(|| {
            self.lab.heal(cut.node)?;
            wait("the addresses to return", || match self.agreed()? {
                now if now == owners => Ok(()),
                now => Err(Error::Failed(format!("{now:?} own them, not {owners:?}"))),
            })
        })?;
        Ok(Failover {
            successor,
            away,
            back,
        })
    }
}

impl Drop for Egresses<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.delete() {
            eprintln!("{error}");
        }
    }
}

/// Heals its Node when dropped.
struct Cut<'a> {
    lab: &'a Lab,
    node: Node,
}

impl Drop for Cut<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.lab.heal(self.node) {
            eprintln!("{error}; run `seine-lab heal {}`", self.node);
        }
    }
}

fn name(address: IpAddr) -> String {
    format!("lab-{}", address.to_string().replace([':', '.'], "-"))
}

/// Waits for a success, or for Ctrl-C.
fn wait<T>(what: &str, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    wait_for(what, PATIENCE, || match interrupt::check() {
        Ok(()) => attempt().map(Ok),
        Err(interrupted) => Ok(Err(interrupted)),
    })?
}
