//! Whose each frontend is, for those who explain the proxy's rows.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use seine_api::config::ProxyConfig;
use seine_api::query::{Exposure, Name};
use seine_kubernetes::{Change, ObjectName};
use seine_model::{Frontend, Service, Update};

use super::index::Index;
use super::service::{self, Role};
use super::{Location, slice};
use crate::peers::NodeInfo;

/// Empty where the proxy is off.
#[derive(Clone, Default)]
pub struct Directory(pub(super) Rc<RefCell<Index>>);

impl Directory {
    pub fn owner(&self, frontend: Frontend) -> Option<(Name, Exposure)> {
        let index = self.0.borrow();
        let (name, role) = index.owner(frontend)?;
        let exposure = match role {
            Role::ClusterIp => Exposure::ClusterIp,
            Role::LoadBalancer => Exposure::LoadBalancer,
            Role::ExternalIp => Exposure::ExternalIp,
            Role::NodePort => Exposure::NodePort,
        };
        let name = Name::new(name.namespace().unwrap_or_default(), name.name());
        Some((name, exposure))
    }
}

#[derive(Clone, Debug)]
pub struct Served {
    pub service: Name,
    pub exposure: Exposure,
    pub row: Service,
}

/// The rows that the agent on `node` makes of these objects. No I/O.
pub fn serve(
    config: &ProxyConfig,
    node: &core::Node,
    services: impl IntoIterator<Item = core::Service>,
    slices: impl IntoIterator<Item = EndpointSlice>,
) -> BTreeMap<Frontend, Served> {
    let (directory, info) = (Directory::default(), NodeInfo::from(node));
    let node_name = node.metadata.name.as_deref().unwrap_or_default();
    let mut index = directory.0.borrow_mut();
    index.set_host_addresses(info.addresses.iter().collect());
    index.set_location(Location {
        zone: info.zone,
        addresses: info.addresses,
        leaving: info.leaving,
    });
    for object in services {
        let name = ObjectName::of(&object.metadata);
        let now = service::split(object, config).own;
        index.set_service(Change { name, now });
    }
    for object in slices {
        let name = ObjectName::of(&object.metadata);
        let now = slice::project(object, node_name, config.prefer_same_node);
        index.set_slice(Change { name, now });
    }
    let updates = index.take_updates();
    drop(index);
    let served = updates.into_iter().filter_map(|update| {
        let Update::Service(frontend, Some(row)) = update else {
            return None;
        };
        let (service, exposure) = directory.owner(frontend)?;
        Some((
            frontend,
            Served {
                service,
                exposure,
                row,
            },
        ))
    });
    served.collect()
}
