//! The ports that the database lists, and the transactions that make them those that are wanted.

use std::collections::BTreeMap;

use nix::net::if_::if_nametoindex;
use seine_model::wiring::TUNNEL;
use seine_model::{Tunnel, TunnelKind};
use serde::Deserialize;
use serde_json::json;

use crate::daemon::Error;
use crate::daemon::ovsdb::{self, Database, Map, Set, Uuid};
use crate::openflow::Port;
use crate::pipeline::port;

/// The key of `external_ids` for the index that a link had when it was added. The userspace
/// datapath goes on reading a link that is gone, and reports no fault if another has its name.
const LINK_INDEX: &str = "link-index";

#[derive(Clone)]
pub struct Wanted {
    pub name: String,
    pub number: Port,
    device: Device,
}

#[derive(Clone)]
enum Device {
    /// With its index.
    Link(u32),
    Missing,
    /// With its type and options.
    Tunnel(&'static str, BTreeMap<String, String>),
}

impl Wanted {
    /// The link that has this name now.
    pub fn link(name: &str, number: Port) -> Self {
        Self {
            name: name.to_owned(),
            number,
            device: if_nametoindex(name).map_or(Device::Missing, Device::Link),
        }
    }

    /// Flows give each packet its addresses and network identifier.
    pub fn tunnel(tunnel: Tunnel, checksum: bool) -> Self {
        let kind = match tunnel.kind {
            TunnelKind::Vxlan => "vxlan",
            TunnelKind::Geneve => "geneve",
        };
        let options = [
            ("remote_ip", "flow"),
            ("local_ip", "flow"),
            ("key", "flow"),
            ("dst_port", &tunnel.port.to_string()),
            ("csum", &checksum.to_string()),
            // As from an eBPF Node, so that a narrow link on the way fragments it.
            ("df_default", "false"),
        ]
        .map(|(key, value)| (key.to_owned(), value.to_owned()));
        Self {
            name: TUNNEL.to_owned(),
            number: port::TUNNEL,
            device: Device::Tunnel(kind, options.into()),
        }
    }
}

#[derive(Deserialize)]
struct Interface {
    name: String,
    #[serde(rename = "type")]
    kind: String,
    options: Map,
    external_ids: Map,
    ofport_request: Set<u16>,
    /// -1 if the daemon has failed to add it.
    ofport: Set<i64>,
    error: Set<String>,
}

impl Interface {
    const COLUMNS: [&str; 7] = [
        "name",
        "type",
        "options",
        "external_ids",
        "ofport_request",
        "ofport",
        "error",
    ];

    fn actual_number(&self) -> Option<Port> {
        u16::try_from(*self.ofport.items().first()?).ok().map(Port)
    }

    fn asked_number(&self) -> Option<Port> {
        self.ofport_request.items().first().copied().map(Port)
    }
}

#[derive(Deserialize)]
struct PortRow {
    #[serde(rename = "_uuid")]
    uuid: Uuid,
    name: String,
}

/// Each port has one interface, of the same name. Names are unique among all bridges.
pub struct Ports<'a> {
    bridge: &'a str,
    interfaces: BTreeMap<String, Interface>,
}

impl<'a> Ports<'a> {
    pub fn read(database: &mut Database, bridge: &'a str) -> Result<Self, Error> {
        let rows = database.select::<Interface>("Interface", &Interface::COLUMNS)?;
        let interfaces = rows.into_iter().map(|it| (it.name.clone(), it)).collect();
        Ok(Self { bridge, interfaces })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.interfaces.keys().map(String::as_str)
    }

    pub fn lists(&self, name: &str) -> bool {
        self.interfaces.contains_key(name)
    }

    /// The one that it has asked for, whether or not it works.
    pub fn number(&self, name: &str) -> Option<Port> {
        self.interfaces.get(name)?.asked_number()
    }

    pub fn taken(&self) -> impl Iterator<Item = Port> {
        let numbers = |it: &Interface| [it.asked_number(), it.actual_number()];
        self.interfaces.values().flat_map(numbers).flatten()
    }

    /// Why the daemon has no port of this name.
    pub fn fault(&self, name: &str) -> Option<String> {
        let interface = self.interfaces.get(name);
        if interface.and_then(Interface::actual_number).is_some() {
            return None;
        }
        let cause = interface.and_then(|it| it.error.items().first().cloned());
        Some(cause.unwrap_or_else(|| "the log of the seine-ovs Pod says why".to_owned()))
    }

    pub fn has(&self, wanted: &Wanted) -> bool {
        self.interfaces.get(&wanted.name).is_some_and(|found| {
            let is_the_device = match &wanted.device {
                Device::Link(index) => {
                    found.external_ids.get(LINK_INDEX) == Some(&index.to_string())
                }
                Device::Missing => false,
                Device::Tunnel(kind, options) => found.kind == *kind && found.options.0 == *options,
            };
            is_the_device && found.actual_number() == Some(wanted.number)
        })
    }

    pub fn require(&self, wanted: &Wanted) -> Result<(), Error> {
        let name = wanted.name.clone();
        let cause = match wanted.device {
            _ if self.has(wanted) => return Ok(()),
            Device::Missing => Some("no link has that name".to_owned()),
            _ => self.fault(&name),
        };
        let cause = cause.unwrap_or_else(|| format!("number {} is taken", wanted.number.0));
        Err(Error::BadPort { name, cause })
    }

    /// Leaves the ports that are right alone. [`Self::require`] then tells how each has fared.
    pub fn change(
        &mut self,
        database: &mut Database,
        wanted: &[Wanted],
        unwanted: &[&str],
    ) -> Result<(), Error> {
        let lacking = Vec::from_iter(wanted.iter().filter(|port| !self.has(port)));
        let wrong = lacking.iter().map(|port| port.name.as_str());
        let listed = wrong.chain(unwanted.iter().copied());
        let stale = Vec::from_iter(listed.filter(|name| self.lists(name)));
        if lacking.is_empty() && stale.is_empty() {
            return Ok(());
        }
        // By itself: the daemon would not reopen a port that goes and comes in one transaction.
        remove(database, &stale)?;
        self.add(database, &lacking)?;
        *self = Self::read(database, self.bridge)?;
        Ok(())
    }

    fn add(&self, database: &mut Database, ports: &[&Wanted]) -> Result<(), Error> {
        let mut operations = Vec::new();
        for Wanted {
            name,
            number,
            device,
        } in ports
        {
            let mut interface = json!({"name": name, "ofport_request": number.0});
            match device {
                Device::Link(index) => {
                    interface["external_ids"] = ovsdb::map([(LINK_INDEX, index.to_string())]);
                }
                Device::Missing => continue,
                Device::Tunnel(kind, options) => {
                    interface["type"] = (*kind).into();
                    interface["options"] = ovsdb::map(options);
                }
            }
            let [inner, outer] = ["interface", "port"].map(|it| format!("{it}{}", number.0));
            let port = json!({"name": name, "interfaces": ovsdb::inserted(&inner)});
            let adoption = json!([["ports", "insert", ovsdb::inserted(&outer)]]);
            operations.extend([
                ovsdb::insert("Interface", &inner, interface),
                ovsdb::insert("Port", &outer, port),
                ovsdb::mutate("Bridge", Some(self.bridge), adoption),
            ]);
        }
        if operations.is_empty() {
            return Ok(());
        }
        database.apply(operations)
    }
}

/// The database deletes the rows that nothing refers to any more.
fn remove(database: &mut Database, names: &[&str]) -> Result<(), Error> {
    if names.is_empty() {
        return Ok(());
    }
    let rows = database.select::<PortRow>("Port", &["_uuid", "name"])?;
    let rows = rows.iter().filter(|row| names.contains(&row.name.as_str()));
    let removal = json!([["ports", "delete", ovsdb::set(rows.map(|row| &row.uuid))]]);
    database.apply(vec![ovsdb::mutate("Bridge", None, removal)])
}
