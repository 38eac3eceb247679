//! A pool on the lab's link, and Egresses with an address of each of the lab's families.

use std::cell::Cell;
use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::{LazyLock, Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use seine_e2e::{Cluster, Objects, eventually, unique};
use seine_lab::Node;
use serde_json::{Value, json};

use super::link;
use super::objects::{self, ALLOCATED, ASSIGNED, Pods, condition};

/// The addresses that one test may put on the link.
pub struct Block {
    number: u8,
    /// How many of each family it has given out.
    given: [Cell<u8>; 2],
}

/// The longest unused comes first, since the Nodes may still be letting go of the last.
static FREE: LazyLock<Mutex<VecDeque<u8>>> = LazyLock::new(|| Mutex::new((0..5).collect()));

impl Block {
    /// The examples have the addresses above the last block.
    const SIZE: u8 = 9;

    pub fn borrow() -> Result<Self> {
        let mut free = FREE.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(Self {
            number: free
                .pop_front()
                .context("more tests run than there are blocks")?,
            given: Default::default(),
        })
    }

    /// IPv6 has more, for the search for one with a given owner.
    fn size(like: IpAddr) -> u8 {
        if like.is_ipv4() { Self::SIZE } else { 64 }
    }

    fn address(&self, like: IpAddr, index: u8) -> IpAddr {
        let first = 200 + Self::SIZE * self.number;
        match like {
            IpAddr::V4(_) => Ipv4Addr::new(198, 18, 0, first + index).into(),
            IpAddr::V6(_) => {
                Ipv6Addr::new(0xfd5e, 0, 0, 0x18, 0, 0, first.into(), index.into()).into()
            }
        }
    }

    /// An address in the family of `like` that it has not given before.
    pub fn next(&self, like: IpAddr) -> Result<IpAddr> {
        let given = &self.given[usize::from(like.is_ipv6())];
        ensure!(given.get() < Self::size(like), "the block is used up");
        Ok(self.address(like, given.replace(given.get() + 1)))
    }

    /// One for each of the lab's families.
    pub fn next_of_each(&self, cluster: &Cluster) -> Result<Vec<IpAddr>> {
        let families = cluster.outside.addresses.iter();
        families.map(|&like| self.next(like)).collect()
    }

    pub fn range(&self, like: IpAddr) -> Value {
        json!({"start": self.address(like, 0), "end": self.address(like, Self::size(like) - 1)})
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let mut free = FREE.lock().unwrap_or_else(PoisonError::into_inner);
        free.push_back(self.number);
    }
}

pub struct Pool<'a> {
    pub cluster: &'a Cluster,
    pub objects: &'a Objects<'a>,
    pub name: String,
    pub block: &'a Block,
}

/// A selector for these Nodes.
pub fn on(nodes: &[Node]) -> Value {
    let names = Vec::from_iter(nodes.iter().map(Node::to_string));
    json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": names}]})
}

impl<'a> Pool<'a> {
    /// Runs `test` with a pool on the Nodes that `nodes` selects, then deletes what it applied.
    pub fn during(
        cluster: &Cluster,
        nodes: Value,
        test: impl FnOnce(&Pool) -> Result<()>,
    ) -> Result<()> {
        let block = Block::borrow()?;
        Objects::during(cluster, |objects| {
            let name = unique("pool");
            let ranges = cluster
                .outside
                .addresses
                .iter()
                .map(|&like| block.range(like));
            objects.apply(&objects::pool(&name, ranges.collect(), nodes))?;
            test(&Pool {
                cluster,
                objects,
                name,
                block: &block,
            })
        })
    }

    pub fn egress(&self, pods: Pods) -> Result<Egress<'a>> {
        let addresses = self.block.next_of_each(self.cluster)?;
        Egress::apply(
            self.cluster,
            self.objects,
            pods,
            Some(&self.name),
            addresses,
        )
    }

    /// An Egress whose addresses all have one owner, which is not `but`. Returns that too.
    pub fn egress_on_one_node(&self, pods: Pods, but: Option<Node>) -> Result<(Egress<'a>, Node)> {
        let mut egress = self.egress(pods)?;
        loop {
            let owners = egress.owners()?;
            let misplaced = |&owner| Some(owner) == but || owner != owners[0];
            let Some(family) = owners.iter().position(misplaced) else {
                return Ok((egress, owners[0]));
            };
            egress.addresses[family] = self.block.next(egress.addresses[family])?;
            let patch = json!({"spec": {"egressIP": egress.addresses[family]}});
            self.cluster
                .patch(&format!("egress/{}", egress.names[family]), &patch)?;
        }
    }
}

/// An Egress object for each address, all applied to the same Pods.
pub struct Egress<'a> {
    pub cluster: &'a Cluster,
    pub names: Vec<String>,
    pub addresses: Vec<IpAddr>,
}

impl<'a> Egress<'a> {
    pub fn apply(
        cluster: &'a Cluster,
        objects: &Objects,
        pods: Pods,
        pool: Option<&str>,
        addresses: Vec<IpAddr>,
    ) -> Result<Self> {
        let names = Vec::from_iter(addresses.iter().map(|_| unique("egress")));
        let documents = names.iter().zip(&addresses).map(|(name, address)| {
            let mut spec = json!({"egressIP": address});
            if let Some(pool) = pool {
                spec["externalIPPool"] = pool.into();
            }
            objects::egress(name, pods, spec)
        });
        objects.apply(&String::from_iter(documents))?;
        Ok(Self {
            cluster,
            names,
            addresses,
        })
    }

    pub fn delete(&self) -> Result<()> {
        let line = format!("delete egress --wait=false {}", self.names.join(" "));
        self.cluster.kubectl(&line).map(drop)
    }

    /// The Node that each status names, if any.
    pub fn named(&self) -> Result<Vec<Option<Node>>> {
        let named = |(name, address): (&String, &IpAddr)| {
            let egress = self.cluster.get(&format!("egress/{name}"))?;
            let status = &egress["status"];
            let Ok(node) = status["egressNode"].as_str().unwrap_or_default().parse() else {
                return condition(&egress, ASSIGNED, false).map(|_| None);
            };
            ensure!(
                status["egressIP"] == address.to_string(),
                "the status is {status}"
            );
            condition(&egress, ASSIGNED, true)?;
            if egress["spec"]["externalIPPool"].is_string() {
                condition(&egress, ALLOCATED, true)?;
            }
            Ok(Some(node))
        };
        self.names.iter().zip(&self.addresses).map(named).collect()
    }

    /// The same, if that Node holds the address and no other does.
    pub fn agreed(&self) -> Result<Vec<Option<Node>>> {
        let named = self.named()?;
        for (&address, node) in self.addresses.iter().zip(&named) {
            let holders = link::holders(self.cluster, address)?;
            ensure!(
                holders == node.as_slice(),
                "{address} is on {holders:?}, and its status names {node:?}"
            );
        }
        Ok(named)
    }

    /// Waits until each address has an owner.
    pub fn owners(&self) -> Result<Vec<Node>> {
        eventually(&format!("owners for {:?}", self.addresses), || {
            let owners = self.agreed()?.into_iter();
            owners.collect::<Option<_>>().context("one has none")
        })
    }

    /// Waits until these are the owners.
    pub fn settles_on(&self, owners: &[Node]) -> Result<()> {
        eventually(&format!("{:?} to be on {owners:?}", self.addresses), || {
            let now = self.agreed()?;
            ensure!(
                now.iter().copied().eq(owners.iter().copied().map(Some)),
                "they are on {now:?}"
            );
            Ok(())
        })
    }

    /// Waits until `owner` has all of its addresses.
    pub fn settles_all_on(&self, owner: Node) -> Result<()> {
        self.settles_on(&vec![owner; self.addresses.len()])
    }

    /// Waits until just these Nodes have its addresses on a link. It needs no API server.
    pub fn comes_to_be_held_by(&self, nodes: &[Node]) -> Result<()> {
        self.addresses.iter().try_for_each(|&address| {
            eventually(&format!("{address} to be on {nodes:?}"), || {
                let holders = link::holders(self.cluster, address)?;
                ensure!(holders == nodes, "it is on {holders:?}");
                Ok(())
            })
        })
    }
}
