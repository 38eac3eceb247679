//! The groups that followed Nodes have as peers, and their members. Each is kept once for all
//! Nodes, and only while one uses it.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::{iter, mem};

use ipnet::IpNet;
use seine_model::Frontend;
use seine_model::policy::{GroupId, Groups, Member};

use super::Sources;
use super::definition::{Definition, PortName};
use super::inventory::PodRow;
use super::ordered::Ordered;
use super::table::{FollowerKey, Links, PeersKey, PodKey, Postings, SetKey, Table, Uses, flip};
use crate::{NamespacedName, Node, Selector};

#[derive(Debug, Default)]
pub struct PeerGroups {
    groups: Table<GroupId, PeersKey, Group>,
    holding: Postings<Member, GroupId>,
    // Where a change finds the groups that it concerns.
    of_set: Links<SetKey, PeersKey>,
    of_prefix: Postings<IpNet, PeersKey>,
    of_nodes: BTreeSet<PeersKey>,
    /// Their `listed` must be made anew.
    outdated: BTreeSet<PeersKey>,
    /// The members that came or went since the last flush.
    flipped: BTreeSet<(PeersKey, Member)>,
}

#[derive(Debug)]
struct Group {
    definition: Definition,
    /// Held for as long as the group exists.
    set: Option<SetKey>,
    /// The members that come from Nodes or a Service. Those from Pods are not stored by group.
    listed: Box<[Member]>,
    followers: Ordered<FollowerKey>,
}

impl PeerGroups {
    /// This and [`Self::leave`] need everything flushed.
    pub fn join(
        &mut self,
        sources: &mut Sources,
        follower: FollowerKey,
        id: GroupId,
        definition: &Definition,
    ) {
        let key = match self.groups.key(&id) {
            Some(key) => key,
            None => self.add(sources, id, definition),
        };
        self.groups[key].followers.insert(follower);
    }

    fn add(&mut self, sources: &mut Sources, id: GroupId, definition: &Definition) -> PeersKey {
        let (sets, inventory) = (&mut sources.sets, &sources.inventory);
        let set = match definition {
            Definition::Pods(pods) => Some(sets.hold(inventory, id, pods)),
            Definition::PortOfPods(pods, _) => Some(sets.hold(inventory, pods.id(), pods)),
            _ => None,
        };
        let key = self.groups.key_or_insert(&id, || Group {
            definition: definition.clone(),
            set,
            listed: list(sources, definition),
            followers: Ordered::default(),
        });
        if let Some(set) = set {
            self.of_set.insert(set, key);
        }
        if let Definition::Nodes(_) = definition {
            self.of_nodes.insert(key);
        }
        for net in watched_prefixes(definition) {
            self.of_prefix.insert(*net, key);
        }
        for member in self.groups[key].members(sources) {
            self.holding.insert(member, id);
        }
        key
    }

    pub fn leave(&mut self, sources: &mut Sources, follower: FollowerKey, id: GroupId) {
        let Some(key) = self.groups.key(&id) else {
            return;
        };
        self.groups[key].followers.remove(&follower);
        if !self.groups[key].followers.is_empty() {
            return;
        }
        let group = self.groups.remove(key);
        for member in group.members(sources) {
            self.holding.remove(&member, &id);
        }
        for net in watched_prefixes(&group.definition) {
            self.of_prefix.remove(net, &key);
        }
        self.of_nodes.remove(&key);
        if let Some(set) = group.set {
            self.of_set.remove(set, key);
            sources.sets.release(set);
        }
    }

    /// Each once.
    pub fn members(&self, sources: &Sources, id: GroupId) -> Vec<Member> {
        let group = self.groups.get(&id);
        group.map_or_else(Vec::new, |group| group.members(sources))
    }

    /// Those of `among` that hold the member.
    pub fn holding(&self, member: &Member, among: &Uses<GroupId>) -> Option<Groups> {
        let groups: Groups = if self.holding.count(member) <= among.iter().len() {
            let holding = self.holding.get(member);
            holding.filter(|id| among.contains(id)).collect()
        } else {
            let among = among.iter().copied();
            among
                .filter(|id| self.holding.contains(member, id))
                .collect()
        };
        (!groups.is_empty()).then_some(groups)
    }

    /// Call this before a Pod changes and again afterwards. What stayed the same cancels out.
    pub fn flip_pod(&mut self, sources: &Sources, pod: PodKey) {
        let row = &sources.inventory.pods[pod];
        if self.groups.is_empty() || sources.inventory.namespace_of(pod).is_none() {
            return;
        }
        let mut held = BTreeSet::new();
        for key in sources.sets.of_pod(pod).flat_map(|s| self.of_set.get(s)) {
            self.groups[key].members_from(row, |member| {
                held.insert((key, member));
            });
        }
        if !self.of_prefix.is_empty() && !row.object.ports.is_empty() {
            let hosts = row.owned.iter().map(IpNet::from);
            let prefixes = hosts.flat_map(|host| iter::successors(Some(host), IpNet::supernet));
            for key in prefixes.flat_map(|prefix| self.of_prefix.get(&prefix)) {
                self.groups[key].members_from(row, |member| {
                    held.insert((key, member));
                });
            }
        }
        for pair in held {
            flip(&mut self.flipped, pair);
        }
    }

    /// Call this with a Node's old object and with its new one.
    pub fn node_changed(&mut self, node: &Node) {
        let selecting = self.of_nodes.iter().filter(|key| {
            let definition = &self.groups[**key].definition;
            matches!(definition, Definition::Nodes(nodes) if nodes.matches(&node.labels))
        });
        self.outdated.extend(selecting);
    }

    pub fn service_changed(&mut self, name: &NamespacedName) {
        if !self.groups.is_empty() {
            let id = Definition::Service(name.clone()).id();
            self.outdated.extend(self.groups.key(&id));
        }
    }

    /// Tells of each member that came to a group or went, once for each follower of the group.
    pub fn flush(&mut self, sources: &Sources, mut tell: impl FnMut(FollowerKey, Member, GroupId)) {
        for key in mem::take(&mut self.outdated) {
            let group = &mut self.groups[key];
            let old = mem::replace(&mut group.listed, list(sources, &group.definition));
            for member in old.iter().chain(&group.listed) {
                flip(&mut self.flipped, (key, *member));
            }
        }
        for (key, member) in mem::take(&mut self.flipped) {
            let id = *self.groups.name(key);
            if !self.holding.remove(&member, &id) {
                self.holding.insert(member, id);
            }
            for follower in self.groups[key].followers.iter() {
                tell(*follower, member, id);
            }
        }
    }
}

impl Group {
    fn members(&self, sources: &Sources) -> Vec<Member> {
        if let Definition::Blocks(nets) = &self.definition {
            return nets.iter().copied().map(Member::Addresses).collect();
        }
        let Sources {
            inventory,
            ownership,
            sets,
            ..
        } = sources;
        let in_blocks = watched_prefixes(&self.definition).iter();
        let in_blocks = in_blocks
            .flat_map(|net| ownership.claimants(inventory, net.network(), net.broadcast()))
            .filter(|pod| inventory.namespace_of(*pod).is_some());
        let in_set = self.set.into_iter().flat_map(|set| sets.pods(set));
        let mut members = self.listed.to_vec();
        for pod in in_set.chain(in_blocks) {
            self.members_from(&inventory.pods[pod], |member| members.push(member));
        }
        members.sort_unstable();
        members.dedup();
        members
    }

    /// For a Pod that is in the group's set, if it has one. A member may be found twice.
    fn members_from(&self, pod: &PodRow, mut found: impl FnMut(Member)) {
        for address in pod.owned.iter() {
            let PortName { name, protocol } = match &self.definition {
                Definition::Pods(_) => {
                    found(Member::Addresses(address.into()));
                    continue;
                }
                Definition::PortOfPods(_, port) => port,
                Definition::PortInBlocks(nets, port) => {
                    let after = nets.partition_point(|net| net.network() <= address);
                    match nets[..after].last() {
                        Some(net) if net.contains(&address) => port,
                        _ => continue,
                    }
                }
                _ => return,
            };
            let ports = pod.object.ports.iter();
            for port in ports.filter(|port| port.name == *name && port.protocol == *protocol) {
                found(Member::Endpoint(Frontend {
                    address: SocketAddr::new(address, port.number),
                    protocol: *protocol,
                }));
            }
        }
    }
}

fn watched_prefixes(definition: &Definition) -> &[IpNet] {
    match definition {
        Definition::PortInBlocks(nets, _) => nets,
        _ => &[],
    }
}

fn list(sources: &Sources, definition: &Definition) -> Box<[Member]> {
    let members = match definition {
        Definition::Nodes(selector) => node_members(sources, selector),
        Definition::Service(name) => {
            let service = sources.catalog.services.get(name).into_iter();
            let frontends = service.flat_map(|service| &service.frontends);
            frontends.copied().map(Member::Service).collect()
        }
        _ => BTreeSet::new(),
    };
    members.into_iter().collect()
}

fn node_members(sources: &Sources, selector: &Selector) -> BTreeSet<Member> {
    let nodes = &sources.inventory.nodes;
    let objects = nodes.keys().filter_map(|key| nodes[key].object.as_ref());
    let selected = objects.filter(|node| selector.matches(&node.labels));
    let addresses = selected.flat_map(|node| {
        let gateways = node.pod_cidrs.iter().map(|cidr| cidr.gateway());
        node.addresses.iter().copied().chain(gateways)
    });
    addresses.map(|own| Member::Addresses(own.into())).collect()
}
