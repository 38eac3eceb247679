//! Notices changes to one named object.

use std::fmt::Debug;

use kube::runtime::watcher;
use kube::{Api, Resource};
use seine_kubernetes::{Guarded, Watch};
use serde::de::DeserializeOwned;

/// Says only that it is time to read the object. What a watch delivers may be older than the
/// answer to the caller's own last write.
pub fn watch<K>(api: Api<Guarded<K>>, name: &str) -> Watch<K, (), fn(K) -> Option<()>>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let config = watcher::Config::default().fields(&format!("metadata.name={name}"));
    Watch::new(api, config, |_| Some(()))
}
