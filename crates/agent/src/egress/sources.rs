//! Follows the objects and addresses that Egress depends on, and passes on what they ask for.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use ipnet::IpNet;
use kube::{Api, Client};
use seine_api::crd::ExternalIpPool;
use seine_api::egress::Pool;
use seine_kubernetes::{Change, ObjectName, Watch};
use seine_model::{Transport, WriteError};
use tokio::sync::watch;
use tokio::time::MissedTickBehavior;

use super::Context;
use super::exemptions::{self, Exemptions};
use super::gossip::Input;
use super::keeper::Wanted;
use super::listing::Listing;
use super::nodes::NodeFacts;
use super::objects::{self, Claim};
use super::plan::{Objects, Source, Whereabouts};
use super::saved::Link;
use super::status::Statuses;

const ADDRESSES_RETRY: Duration = Duration::from_secs(2);
/// A route to the link's neighbours can come without a change of address.
const SUBNETS_RECHECK: Duration = Duration::from_secs(30);

/// What other parts of the agent follow already.
pub struct Shared {
    pub nodes: watch::Receiver<Listing<NodeFacts>>,
    /// The Services' addresses that Seine's proxy leaves to another. Never listed where it is off.
    pub left_services: watch::Receiver<Listing<Vec<IpAddr>>>,
    pub address_changes: watch::Receiver<()>,
}

struct Sources<'a> {
    context: &'a Context<'a>,
    shared: Shared,
    ranges: watch::Receiver<Listing<Vec<IpNet>>>,
    claims: Listing<Claim>,
    /// Those that are supported.
    pools: Listing<Pool>,
    /// As in the Node's row in the kernel.
    transport: Option<Transport>,
    addresses: Option<BTreeSet<IpAddr>>,
    subnets: Vec<IpNet>,
    addresses_failed: bool,
    exemptions: Exemptions,
    /// As the gossip thread was last told, and how often it has been.
    wanted: Option<Wanted>,
    revision: u64,
    sources: BTreeMap<ObjectName, Source>,
}

pub async fn follow(
    context: &Context<'_>,
    client: Client,
    shared: Shared,
    ranges: watch::Receiver<Listing<Vec<IpNet>>>,
) -> Infallible {
    // An object that cannot be read gives no address, as in the controller.
    let egress = |object| Some(Some(objects::egress(object)));
    let mut egresses =
        Watch::new(Api::all(client.clone()), Default::default(), egress).or_else(|_| None);
    let pool = |object: ExternalIpPool| Some(Pool::try_from(&object.spec).ok());
    let mut pools =
        Watch::new(Api::all(client.clone()), Default::default(), pool).or_else(|_| None);
    let mut statuses = Statuses::new(client, &context.options.node_name);
    let (mut node, mut report) = (context.rows.installed_node(), context.report.clone());
    node.mark_changed();
    let mut all = Sources {
        context,
        shared,
        ranges,
        claims: Listing::default(),
        pools: Listing::default(),
        transport: None,
        addresses: None,
        subnets: Vec::new(),
        addresses_failed: false,
        exemptions: Exemptions::default(),
        wanted: None,
        revision: 0,
        sources: BTreeMap::new(),
    };
    context.awaited.send_replace(all.awaited());
    let mut recheck = tokio::time::interval(SUBNETS_RECHECK);
    recheck.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let changed = tokio::select! {
            mut changes = egresses.next() => {
                // A failover changes many at once, and one review serves them all.
                while let Some(more) = egresses.next().now_or_never() {
                    changes.extend(more);
                }
                let claims = changes.into_iter().map(|Change { name, now }| {
                    let (claim, reported) = now.flatten().unzip();
                    statuses.observe(Change { name: name.clone(), now: reported });
                    Change { name, now: claim }
                });
                all.claims.apply(claims)
            }
            changes = pools.next() => {
                let usable = |Change { name, now }| Change { name, now: Option::flatten(now) };
                all.pools.apply(changes.into_iter().map(usable))
            }
            Ok(()) = node.changed() => {
                let transport = node.borrow_and_update().as_ref().map(|it| it.transport.clone());
                all.set_transport(transport);
                true
            }
            Ok(()) = all.shared.nodes.changed() => true,
            Ok(()) = all.shared.left_services.changed() => true,
            Ok(()) = all.ranges.changed() => true,
            Ok(()) = all.shared.address_changes.changed() => all.read_addresses(),
            () = tokio::time::sleep(ADDRESSES_RETRY), if all.addresses_failed => all.read_addresses(),
            _ = recheck.tick() => all.read_addresses(),
            Ok(()) = report.changed() => false,
            () = statuses.progress() => false,
        };
        if changed {
            context.awaited.send_replace(all.awaited());
            all.derive();
        }
        // A copy, so that the gossip thread never waits for a review.
        let report = report.borrow_and_update().clone();
        if all.wanted.is_some() && report.view.revision == all.revision {
            statuses.review(&all.sources, &report);
        }
    }
}

impl Sources<'_> {
    fn set_transport(&mut self, transport: Option<Transport>) {
        self.transport = transport;
        self.read_addresses();
        if let Some(Transport {
            interface,
            addresses,
            ..
        }) = self.transport.clone()
        {
            let link = Link {
                interface,
                addresses,
            };
            self.context.gossip.send(Input::Link(link));
        }
    }

    /// Returns whether they have changed.
    fn read_addresses(&mut self) -> bool {
        let Context {
            observer, gossip, ..
        } = self.context;
        let Some(transport) = &self.transport else {
            return false;
        };
        let read = || {
            Ok::<_, WriteError>((
                observer.addresses()?,
                observer.subnets(&transport.interface)?,
            ))
        };
        let result = read();
        let failed_before = std::mem::replace(&mut self.addresses_failed, result.is_err());
        match result {
            Ok((addresses, subnets)) => {
                gossip.send(Input::Subnets(subnets.clone()));
                let moved = std::mem::replace(&mut self.subnets, subnets) != self.subnets;
                self.addresses.replace(addresses) != self.addresses || moved
            }
            Err(error) => {
                if !failed_before {
                    tracing::warn!(%error, "cannot read this Node's addresses; will retry");
                }
                false
            }
        }
    }

    fn awaited(&self) -> Vec<&'static str> {
        let has_proxy = self.context.options.config.proxy.is_some();
        let services = self.shared.left_services.borrow().all().is_some();
        let listed = [
            (self.claims.all().is_some(), "Egresses"),
            (self.pools.all().is_some(), "ExternalIPPools"),
            (self.shared.nodes.borrow().all().is_some(), "Nodes"),
            (services || !has_proxy, "Services"),
            (self.ranges.borrow().all().is_some(), "ServiceCIDRs"),
            (self.addresses.is_some(), "this Node's network"),
        ];
        let missing = listed.into_iter().filter(|(listed, _)| !listed);
        missing.map(|(_, name)| name).collect()
    }

    /// Does nothing while a source is missing.
    fn derive(&mut self) -> Option<()> {
        self.awaited().is_empty().then_some(())?;
        let Context {
            options,
            config,
            rows,
            gossip,
            ..
        } = self.context;
        let (nodes, ranges) = (self.shared.nodes.borrow(), self.ranges.borrow());
        let (local, own) = (self.addresses.as_ref()?, self.transport.as_ref()?.addresses);
        let objects = Objects {
            claims: self.claims.all()?,
            pools: self.pools.all()?,
            nodes: nodes.all()?,
            subnets: &self.subnets,
        };

        let configured = config
            .except_cidrs
            .iter()
            .chain(&options.config.service_cidrs);
        let ranges = configured.chain(ranges.all()?.values().flatten());
        let left = self.shared.left_services.borrow();
        let left = left.all().into_iter().flat_map(BTreeMap::values);
        let of_nodes = objects.nodes.values();
        let addresses = of_nodes
            .flat_map(|node| exemptions::of_node(node, own))
            .chain(local.iter().copied())
            .chain(left.flatten().copied())
            .filter(|address| own.iter().all(|own| own != *address));
        // Before the gossip thread hears, since that declares the kind in sync.
        rows.update(self.exemptions.set(ranges.copied(), addresses));

        let (layout, sources) = objects.resolve(config.max_ips_per_node);
        let mut statics = objects.statics(local, config.mode.fallback_to_node);
        for source in sources.values() {
            if let Source::Reserved(address, _) = source {
                statics.entry(*address).or_insert(Whereabouts::Nowhere);
            }
        }
        self.sources = sources;
        let wanted = Wanted {
            layout: Arc::new(layout),
            statics,
        };
        if self.wanted.as_ref() != Some(&wanted) {
            self.revision += 1;
            gossip.send(Input::Wanted(wanted.clone(), self.revision));
            self.wanted = Some(wanted);
        }
        Some(())
    }
}
