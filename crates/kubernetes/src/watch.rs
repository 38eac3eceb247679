//! Lists and watches one resource, and keeps of each object only what a feature needs.

use std::collections::HashSet;
use std::fmt::Debug;
use std::mem;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use k8s_openapi::NamespaceResourceScope;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource};
use seine_model::WriteError;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep_until};

use super::patience::LONGEST_WAIT;
use super::{Guarded, ObjectName, Retry, Unreadable};

/// Whole objects exist a page at a time, so this bounds the process's peak memory.
const PAGE_SIZE: u32 = 250;

/// An object's new projection. `None` if it is deleted, or of no interest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change<P> {
    pub name: ObjectName,
    pub now: Option<P>,
}

/// Yields the batches of a [`Watch`] of the whole cluster, for ever.
pub fn watch<K, P>(
    client: Client,
    config: watcher::Config,
    project: impl Fn(K) -> Option<P>,
) -> impl Stream<Item = Vec<Change<P>>>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    Watch::new(Api::all(client), config, project).into_stream()
}

/// As [`watch`], within one Namespace.
pub fn watch_in<K, P, F>(
    client: Client,
    namespace: &str,
    config: watcher::Config,
    project: F,
) -> impl Stream<Item = Vec<Change<P>>> + use<K, P, F>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    K: Clone + Debug + DeserializeOwned + Send + 'static,
    F: Fn(K) -> Option<P>,
{
    Watch::new(Api::namespaced(client, namespace), config, project).into_stream()
}

/// Gives batches of changes, retrying with backoff.
///
/// A list is one batch, which includes what was deleted since the watch broke. So the first batch is
/// the whole state, and a feature never sees half of a list.
pub struct Watch<K, P, F> {
    api: Api<Guarded<K>>,
    config: watcher::Config,
    events: BoxStream<'static, watcher::Result<Event<Guarded<K>>>>,
    tracker: Tracker<P, F>,
    retry: Retry,
    paused_until: Option<Instant>,
}

impl<K, P, F> Watch<K, P, F>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
    F: Fn(K) -> Option<P>,
{
    pub fn new(api: Api<Guarded<K>>, config: watcher::Config, project: F) -> Self {
        let config = config.page_size(PAGE_SIZE);
        Self {
            events: watcher::watcher(api.clone(), config.clone()).boxed(),
            api,
            config,
            tracker: Tracker::new(project),
            retry: Retry::default(),
            paused_until: None,
        }
    }

    /// Gives an object that cannot be read this projection, in place of its last.
    pub fn or_else(mut self, unreadable: fn(Unreadable) -> P) -> Self {
        self.tracker.unreadable = Some(unreadable);
        self
    }

    /// Makes the next batch a list that is read after this call.
    pub fn relist(&mut self) {
        self.events = watcher::watcher(self.api.clone(), self.config.clone()).boxed();
        self.paused_until = None;
    }

    /// Nothing is lost if this is cancelled.
    pub async fn next(&mut self) -> Vec<Change<P>> {
        loop {
            if let Some(until) = self.paused_until {
                sleep_until(until).await;
                self.paused_until = None;
            }
            match self.events.next().await {
                Some(Ok(event)) => {
                    if let Some(changes) = self.tracker.accept(event) {
                        self.retry.succeeded();
                        return changes;
                    }
                }
                Some(Err(error)) => self.pause(error),
                None => self.relist(),
            }
        }
    }

    fn pause(&mut self, error: watcher::Error) {
        let Remedy { relist, wait } = Remedy::of(&error);
        if relist {
            self.relist();
        }
        let error = WriteError::from(error);
        // The server forgets old versions as a matter of course.
        if !relist && self.retry.is_news(&error) {
            let (resource, group) = (K::plural(&()), K::group(&()));
            tracing::warn!(%resource, ?group, %error, "cannot watch; will retry");
        }
        self.paused_until = Some(Instant::now() + self.retry.pause() + wait);
    }

    fn into_stream(self) -> impl Stream<Item = Vec<Change<P>>> {
        stream::unfold(self, |mut watch| async move {
            Some((watch.next().await, watch))
        })
    }
}

/// What the server asks of a client whose list or watch it refused.
#[derive(Debug, Default, PartialEq, Eq)]
struct Remedy {
    /// It no longer has the version, or has been restored to before it. The watcher would offer
    /// that version again for ever, unless the refusal is a 410 within the stream.
    relist: bool,
    wait: Duration,
}

impl Remedy {
    fn of(error: &watcher::Error) -> Self {
        use watcher::Error::{InitialListFailed, WatchError, WatchStartFailed};
        let (WatchError(status)
        | WatchStartFailed(kube::Error::Api(status))
        | InitialListFailed(kube::Error::Api(status))) = error
        else {
            return Self::default();
        };
        let details = status.details.as_ref();
        let mut causes = details.into_iter().flat_map(|it| &it.causes);
        let seconds = details.map_or(0, |it| it.retry_after_seconds);
        Self {
            relist: status.code == 410 || causes.any(|it| it.reason == "ResourceVersionTooLarge"),
            // The first second is within the usual pauses, and a starting server asks for that.
            wait: Duration::from_secs(seconds.saturating_sub(1).into()).min(LONGEST_WAIT),
        }
    }
}

struct Tracker<P, F> {
    project: F,
    unreadable: Option<fn(Unreadable) -> P>,
    known: HashSet<ObjectName>,
    /// The list that is under way.
    listed: HashSet<ObjectName>,
    pending: Vec<Change<P>>,
}

impl<P, F> Tracker<P, F> {
    fn new(project: F) -> Self {
        Self {
            project,
            unreadable: None,
            known: HashSet::new(),
            listed: HashSet::new(),
            pending: Vec::new(),
        }
    }

    fn accept<K>(&mut self, event: Event<Guarded<K>>) -> Option<Vec<Change<P>>>
    where
        K: Resource<DynamicType = ()>,
        F: Fn(K) -> Option<P>,
    {
        match event {
            Event::Apply(object) => {
                let change = self.read(ObjectName::of(object.meta()), object)?;
                self.known.insert(change.name.clone());
                Some(vec![change])
            }
            Event::Delete(object) => {
                let name = self.known.take(&ObjectName::of(object.meta()))?;
                Some(vec![Change { name, now: None }])
            }
            Event::Init => {
                self.listed.clear();
                self.pending.clear();
                None
            }
            Event::InitApply(object) => {
                let name = ObjectName::of(object.meta());
                self.listed.insert(name.clone());
                let change = self.read(name, object)?;
                self.pending.push(change);
                None
            }
            Event::InitDone => {
                let before = mem::replace(&mut self.known, mem::take(&mut self.listed));
                let gone = before.into_iter().filter(|name| !self.known.contains(name));
                let mut changes = mem::take(&mut self.pending);
                changes.extend(gone.map(|name| Change { name, now: None }));
                Some(changes)
            }
        }
    }

    /// An object that cannot be read keeps its last projection, unless there is one for such.
    fn read<K>(&self, name: ObjectName, object: Guarded<K>) -> Option<Change<P>>
    where
        K: Resource<DynamicType = ()>,
        F: Fn(K) -> Option<P>,
    {
        match object.0 {
            Ok(object) => Some(Change {
                name,
                now: (self.project)(object),
            }),
            Err(error) => {
                tracing::warn!(kind = %K::kind(&()), %name, error = ?error.error, "cannot read the object");
                let now = Some(self.unreadable?(*error));
                Some(Change { name, now })
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Node;
    use serde_json::{Value, json};

    use super::*;

    fn node(name: &str, cidr: Value) -> Guarded<Node> {
        serde_json::from_value(json!({"metadata": {"name": name}, "spec": {"podCIDR": cidr}}))
            .unwrap()
    }

    fn change(name: &str, now: Option<&str>) -> Change<String> {
        Change {
            name: ObjectName::new(None, name),
            now: now.map(str::to_owned),
        }
    }

    fn list(
        tracker: &mut Tracker<String, impl Fn(Node) -> Option<String>>,
        nodes: Vec<Guarded<Node>>,
    ) -> Vec<Change<String>> {
        assert_eq!(tracker.accept(Event::Init), None);
        for node in nodes {
            assert_eq!(tracker.accept(Event::InitApply(node)), None);
        }
        tracker.accept(Event::InitDone).unwrap()
    }

    fn cidr(node: Node) -> Option<String> {
        node.spec?.pod_cidr
    }

    #[test]
    fn a_new_list_deletes_what_went_while_the_watch_was_broken() {
        let mut tracker = Tracker::new(cidr);
        assert_eq!(
            list(&mut tracker, vec![node("a", json!("1"))]),
            [change("a", Some("1"))]
        );
        tracker.accept(Event::Apply(node("b", json!("2"))));
        assert_eq!(
            list(&mut tracker, vec![node("a", json!("3"))]),
            [change("a", Some("3")), change("b", None)]
        );
    }

    #[test]
    fn a_list_that_breaks_off_changes_nothing() {
        let mut tracker = Tracker::new(cidr);
        tracker.accept(Event::Init);
        tracker.accept(Event::InitApply(node("a", json!("1"))));
        assert_eq!(list(&mut tracker, vec![]), []);
    }

    #[test]
    fn an_unreadable_object_neither_stops_the_list_nor_counts_as_deleted() {
        let mut tracker = Tracker::new(cidr);
        list(&mut tracker, vec![node("a", json!("1"))]);
        let changes = list(
            &mut tracker,
            vec![node("a", json!([])), node("b", json!("2"))],
        );
        assert_eq!(changes, [change("b", Some("2"))]);
        assert_eq!(
            tracker.accept(Event::Delete(node("a", json!([])))),
            Some(vec![change("a", None)])
        );
    }

    #[test]
    fn an_unreadable_object_can_have_a_projection_of_its_own() {
        let mut tracker = Tracker::new(cidr);
        tracker.unreadable = Some(|_| "?".to_owned());
        let changes = list(&mut tracker, vec![node("a", json!([]))]);
        assert_eq!(changes, [change("a", Some("?"))]);
    }

    #[test]
    fn a_version_that_the_server_lacks_means_a_list_and_a_busy_server_a_wait() {
        let remedy = |status: Value| {
            let error = kube::Error::Api(serde_json::from_value(status).unwrap());
            let Remedy { relist, wait } = Remedy::of(&watcher::Error::WatchStartFailed(error));
            (relist, wait.as_secs())
        };
        assert_eq!(remedy(json!({"code": 410})), (true, 0));
        let causes = json!([{"reason": "ResourceVersionTooLarge"}]);
        assert_eq!(
            remedy(json!({"code": 504, "details": {"causes": causes}})),
            (true, 0)
        );
        assert_eq!(remedy(json!({"code": 504})), (false, 0));
        let busy = |seconds| json!({"code": 429, "details": {"retryAfterSeconds": seconds}});
        assert_eq!(
            [1, 4, 600].map(busy).map(remedy),
            [(false, 0), (false, 3), (false, 10)]
        );
    }
}
