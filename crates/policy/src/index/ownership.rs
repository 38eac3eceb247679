//! Which Pod each address belongs to, given what statuses show and what agents say.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::IpAddr;

use seine_model::DualStack;
use seine_model::policy::PodId;

use super::inventory::Inventory;
use super::table::{HashMap, Key, NodeKey, PodKey};
use crate::Name;

type Addresses = DualStack<IpAddr>;

#[derive(Debug, Default)]
pub struct Ownership {
    /// By Node, as its agent said them.
    attachments: HashMap<Name, BTreeMap<PodId, Addresses>>,
    claims: BTreeSet<(IpAddr, Claim)>,
    // What `resolve` has to look at.
    disputed: Vec<IpAddr>,
    unsure: Vec<PodId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Claim {
    Status(PodKey),
    /// In that Node's Pod CIDRs. The Pod may be unknown.
    Attachment(NodeKey, PodId),
}

impl Claim {
    fn pod(self, inventory: &Inventory) -> Option<PodKey> {
        match self {
            Self::Status(pod) => Some(pod),
            Self::Attachment(node, id) => inventory.pod_on(node, id),
        }
    }
}

impl Ownership {
    /// Withdraw a Pod's claims before it changes, and make them again afterwards.
    pub fn claim_for_pod(&mut self, inventory: &Inventory, key: PodKey, made: bool) {
        let pod = &inventory.pods[key].object;
        self.claim(pod.addresses, Claim::Status(key), made);
        let attached = self.attached(inventory, key);
        self.disputed.extend(attached.iter());
        self.unsure.push(pod.id);
    }

    /// The same for a Node, when its Pod CIDRs change.
    pub fn claim_for_node(&mut self, inventory: &Inventory, node: &Name, made: bool) {
        for (id, said) in self.attachments.get(node).cloned().unwrap_or_default() {
            self.claim_attachment(inventory, node, id, said, made);
        }
    }

    pub fn attach(
        &mut self,
        inventory: &Inventory,
        node: Name,
        complete: bool,
        mut pods: BTreeMap<PodId, Addresses>,
    ) {
        let mut attachments = self.attachments.remove(&node).unwrap_or_default();
        if complete {
            for id in attachments.keys() {
                pods.entry(*id).or_default();
            }
        }
        for (id, said) in pods {
            let before = attachments.remove(&id).unwrap_or_default();
            if before != said {
                self.claim_attachment(inventory, &node, id, before, false);
                self.claim_attachment(inventory, &node, id, said, true);
            }
            if !said.is_empty() {
                attachments.insert(id, said);
            }
        }
        if !attachments.is_empty() {
            self.attachments.insert(node, attachments);
        }
    }

    fn claim_attachment(
        &mut self,
        inventory: &Inventory,
        node: &Name,
        id: PodId,
        said: Addresses,
        made: bool,
    ) {
        let Some(node) = inventory.nodes.key(node) else {
            return;
        };
        let believed = believed(inventory, node, said);
        self.claim(believed, Claim::Attachment(node, id), made);
        // Its status counts only while it has no attachment.
        if let Some(pod) = inventory.pod_on(node, id) {
            self.unsure.push(id);
            let shown = inventory.pods[pod].object.addresses;
            self.disputed.extend(shown.iter());
        }
    }

    fn claim(&mut self, addresses: Addresses, claim: Claim, made: bool) {
        for address in addresses.iter() {
            match made {
                true => self.claims.insert((address, claim)),
                false => self.claims.remove(&(address, claim)),
            };
            self.disputed.push(address);
        }
    }

    /// The Pods that now own other addresses than their rows say, with those addresses.
    pub fn resolve(&mut self, inventory: &Inventory) -> Vec<(PodKey, Addresses)> {
        let mut disputed = mem::take(&mut self.disputed);
        disputed.sort_unstable();
        disputed.dedup();
        let unsure = mem::take(&mut self.unsure).into_iter();
        let mut pods = Vec::from_iter(unsure.filter_map(|id| inventory.pod(id)));
        // Whatever a Pod might newly own is disputed, so no other address needs an owner found.
        let mut owners = Vec::with_capacity(disputed.len());
        let mut claims = Vec::new();
        for address in &disputed {
            claims.clear();
            claims.extend(self.claims(*address, *address));
            pods.extend(claims.iter().filter_map(|claim| claim.pod(inventory)));
            owners.push(self.owner(inventory, &claims));
        }
        pods.sort_unstable();
        pods.dedup();

        let changes = pods.into_iter().filter_map(|key| {
            let row = &inventory.pods[key];
            let attached = self.attached(inventory, key);
            let claimed = match attached.is_empty() {
                true => row.object.addresses,
                false => attached,
            };
            let owned = claimed
                .iter()
                .filter(|address| match disputed.binary_search(address) {
                    Ok(at) => owners[at] == Some(key),
                    Err(_) => row.owned.iter().any(|owned| owned == *address),
                });
            let owned: Addresses = owned.collect();
            (owned != row.owned).then_some((key, owned))
        });
        changes.collect()
    }

    fn owner(&self, inventory: &Inventory, claims: &[Claim]) -> Option<PodKey> {
        let is_attached = claims.iter().any(|c| matches!(c, Claim::Attachment(..)));
        let standing = claims.iter().filter(|claim| match claim {
            Claim::Status(pod) => !is_attached && self.attached(inventory, *pod).is_empty(),
            Claim::Attachment(..) => true,
        });
        let pods = standing.filter_map(|claim| claim.pod(inventory));
        pods.max_by_key(|pod| {
            let pod = &inventory.pods[*pod].object;
            (!pod.terminating, pod.created, pod.id)
        })
    }

    /// Among them are the owners of all addresses from `first` to `last`.
    pub fn claimants(
        &self,
        inventory: &Inventory,
        first: IpAddr,
        last: IpAddr,
    ) -> impl Iterator<Item = PodKey> {
        let claims = self.claims(first, last);
        claims.filter_map(|claim| claim.pod(inventory))
    }

    fn claims(&self, first: IpAddr, last: IpAddr) -> impl Iterator<Item = Claim> {
        let onwards = self.claims.range((first, Claim::Status(PodKey::at(0)))..);
        onwards.map_while(move |(address, claim)| (*address <= last).then_some(*claim))
    }

    fn attached(&self, inventory: &Inventory, pod: PodKey) -> Addresses {
        let row = &inventory.pods[pod];
        let on_node = self.attachments.get(&row.object.node);
        let said = on_node.and_then(|pods| pods.get(&row.object.id));
        said.map_or_else(Addresses::default, |said| {
            believed(inventory, row.node, *said)
        })
    }
}

fn believed(inventory: &Inventory, node: NodeKey, said: Addresses) -> Addresses {
    let node = inventory.nodes[node].object.as_ref();
    let cidrs = node.map(|node| node.pod_cidrs).unwrap_or_default();
    said.iter()
        .filter(|address| cidrs.iter().any(|cidr| cidr.net().contains(address)))
        .collect()
}
