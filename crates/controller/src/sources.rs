//! Watches all that the views depend on, and lists it afresh whenever this replica comes to lead.

use std::cell::RefCell;
use std::convert::Infallible;
use std::fmt::Debug;

use futures::future::{FutureExt, LocalBoxFuture, select_all};
use k8s_openapi::api::core::v1::{Namespace, Node, Pod, Service};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::api::ObjectMeta;
use kube::runtime::watcher;
use kube::{Api, Client, Resource};
use seine_api::config::ControllerConfig;
use seine_api::crd;
use seine_kubernetes::{Change, ObjectName, Unreadable, Watch};
use seine_model::policy::{PolicyKind, PolicyName};
use seine_policy::{GroupName, GroupSpec, Input, NamespacedName, PolicySpec};
use serde::de::DeserializeOwned;

use crate::distribution::{Handle, Update};
use crate::leadership::{Leadership, Term};
use crate::status::{Status, Stored, Subject};
use crate::{egress, project};

pub async fn run(
    client: Client,
    config: &ControllerConfig,
    leadership: Leadership,
    hub: Handle,
) -> Infallible {
    let sources = Sources {
        client,
        leadership,
        hub,
        listed: RefCell::default(),
    };
    let mut feeds = sources.kubernetes();
    if config.antrea_policy {
        feeds.extend(sources.antrea());
    }
    if config.egress {
        feeds.push(sources.egress());
    }
    select_all(feeds).await.0
}

struct Sources {
    client: Client,
    leadership: Leadership,
    hub: Handle,
    /// For each feed, the term in which its last list began. `None` before its first.
    listed: RefCell<Vec<Option<Option<Term>>>>,
}

type Feed<'a> = LocalBoxFuture<'a, Infallible>;

impl Sources {
    fn kubernetes(&self) -> Vec<Feed<'_>> {
        vec![
            self.feed(
                self.watch(|object: Namespace| Some(project::namespace(&object))),
                |name, now| input(Input::Namespace(name.name().into(), now)),
            ),
            self.feed(
                self.watch(|object: Pod| project::pod(&object)),
                |name, now| input(Input::Pod(namespaced(&name), now)),
            ),
            self.feed(
                self.watch(|object: Node| Some(project::node(&object))),
                |name, now| input(Input::Node(name.name().into(), now)),
            ),
            self.feed(
                self.watch(|object: Service| Some(project::service(&object))),
                |name, now| input(Input::Service(namespaced(&name), now)),
            ),
            self.feed(
                self.watch(|object: NetworkPolicy| Some(project::kubernetes_policy(&object))),
                |name, now| {
                    input(Input::Policy(
                        policy_name(PolicyKind::Kubernetes, &name),
                        now,
                    ))
                },
            ),
        ]
    }

    fn antrea(&self) -> Vec<Feed<'_>> {
        let tiers = self.watch(|object: crd::Tier| Some(project::tier(&object)));
        let cluster_policies = self.watch(|object: crd::ClusterNetworkPolicy| {
            let spec = project::cluster_policy(&object);
            Some((
                spec,
                stored(&object.metadata, object.status.map(Status::Policy)),
            ))
        });
        let policies = self.watch(|object: crd::NetworkPolicy| {
            let spec = project::namespaced_policy(&object);
            Some((
                spec,
                stored(&object.metadata, object.status.map(Status::Policy)),
            ))
        });
        let cluster_groups = self.watch(|object: crd::ClusterGroup| {
            let spec = project::cluster_group(&object);
            Some((
                spec,
                stored(&object.metadata, object.status.map(Status::Group)),
            ))
        });
        let groups = self.watch(|object: crd::Group| {
            let spec = project::group(&object);
            Some((
                spec,
                stored(&object.metadata, object.status.map(Status::Group)),
            ))
        });
        vec![
            self.feed(tiers, |name, now| {
                input(Input::Tier(name.name().into(), now))
            }),
            self.feed(cluster_policies.or_else(unreadable_policy), |name, now| {
                policy(policy_name(PolicyKind::Cluster, &name), now)
            }),
            self.feed(policies.or_else(unreadable_policy), |name, now| {
                policy(policy_name(PolicyKind::Namespaced, &name), now)
            }),
            self.feed(cluster_groups.or_else(unreadable_group), group),
            self.feed(groups.or_else(unreadable_group), group),
        ]
    }

    fn egress(&self) -> Feed<'_> {
        let slot = self.add_slot();
        let listed = async move |term| self.list_done(slot, term).await;
        egress::run(&self.client, self.leadership.clone(), &self.hub, listed).boxed_local()
    }

    fn watch<K, P, F>(&self, project: F) -> Watch<K, P, F>
    where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
        F: Fn(K) -> Option<P>,
    {
        let api = Api::all(self.client.clone());
        Watch::new(api, watcher::Config::default(), project)
    }

    fn feed<K, P: 'static>(
        &self,
        mut watch: Watch<K, P, impl Fn(K) -> Option<P> + 'static>,
        updates: fn(ObjectName, Option<P>) -> Vec<Update>,
    ) -> Feed<'_>
    where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let slot = self.add_slot();
        let mut leadership = self.leadership.clone();
        let (mut term, mut listing) = (None, Some(None));
        let feed = async move {
            loop {
                tokio::select! {
                    biased;
                    now = leadership.change_from(term) => {
                        term = now;
                        if term.is_some() {
                            watch.relist();
                            listing = Some(term);
                        }
                    }
                    changes = watch.next() => {
                        let changes = changes.into_iter();
                        let batch = changes.flat_map(|Change { name, now }| updates(name, now));
                        self.hub.update(batch.collect()).await;
                        if let Some(term) = listing.take() {
                            self.list_done(slot, term).await;
                        }
                    }
                }
            }
        };
        feed.boxed_local()
    }

    /// No agent is served until the feed in this slot has listed.
    fn add_slot(&self) -> usize {
        let mut listed = self.listed.borrow_mut();
        listed.push(None);
        listed.len() - 1
    }

    async fn list_done(&self, slot: usize, term: Option<Term>) {
        self.listed.borrow_mut()[slot] = Some(term);
        if self
            .listed
            .borrow()
            .iter()
            .all(|other| *other == Some(term))
        {
            tracing::info!("in sync with the API server");
            self.hub.listed(term).await;
        }
    }
}

fn input(input: Input) -> Vec<Update> {
    vec![Update::Input(input)]
}

fn policy(name: PolicyName, now: Option<(PolicySpec, Stored)>) -> Vec<Update> {
    let (spec, stored) = now.unzip();
    vec![
        Update::Stored(Subject::Policy(name.clone()), stored),
        Update::Input(Input::Policy(name, spec)),
    ]
}

fn group(name: ObjectName, now: Option<(GroupSpec, Stored)>) -> Vec<Update> {
    let (spec, stored) = now.unzip();
    let name = GroupName {
        namespace: name.namespace().map(Into::into),
        name: name.name().into(),
    };
    vec![
        Update::Stored(Subject::Group(name.clone()), stored),
        Update::Input(Input::Group(name, spec)),
    ]
}

fn unreadable_policy(object: Unreadable) -> (PolicySpec, Stored) {
    let spec = project::unreadable_policy(&object.metadata, &object.json["spec"]);
    (spec, stored(&object.metadata, None))
}

fn unreadable_group(object: Unreadable) -> (GroupSpec, Stored) {
    let spec = project::unreadable_group(&object.error);
    (spec, stored(&object.metadata, None))
}

fn stored(metadata: &ObjectMeta, status: Option<Status>) -> Stored {
    Stored {
        version: metadata.resource_version.clone().unwrap_or_default(),
        generation: metadata.generation.unwrap_or_default(),
        status,
    }
}

fn namespaced(name: &ObjectName) -> NamespacedName {
    NamespacedName {
        namespace: name.namespace().unwrap_or_default().into(),
        name: name.name().into(),
    }
}

fn policy_name(kind: PolicyKind, name: &ObjectName) -> PolicyName {
    PolicyName {
        kind,
        namespace: name.namespace().map(Into::into),
        name: name.name().into(),
    }
}
