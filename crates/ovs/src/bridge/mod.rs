//! The bridge and its ports, as the database describes them. Nothing here touches a flow.

mod ports;

use std::collections::{BTreeMap, BTreeSet};

use seine_model::wiring::{AGENT_DUCT, GATEWAY_DUCT, GATEWAY_PORT, TUNNEL, TUNNEL_DUCT};
use seine_model::{NodeNetwork, PodLink};
use serde::Deserialize;
use serde_json::json;

use self::ports::{Ports, Wanted};
use crate::DatapathType;
use crate::daemon::ovsdb::{self, Database, Map, RESTORE_WAIT, ROOT, Set, Uuid};
use crate::daemon::{Error, RunDir};
use crate::openflow::Port;
use crate::pipeline::{port, table};

const OWNER: (&str, &str) = ("owner", "seine");
/// On the userspace datapath, where an association takes three.
const MOST_SCTP_FLOWS: u32 = 65_536;
const IN_BAND: (&str, &str) = ("disable-in-band", "true");
const PROTOCOLS: [&str; 2] = ["OpenFlow13", "OpenFlow15"];
/// The highest number that a port can ask for.
const LAST_POD: Port = Port(0xfeff);
/// Of either datapath type.
const FIXED_NAMES: [&str; 5] = [
    GATEWAY_PORT,
    TUNNEL,
    GATEWAY_DUCT.port,
    TUNNEL_DUCT.port,
    AGENT_DUCT.port,
];

/// It remembers nothing: each call reads the database. Use it in the Node's network namespace.
#[derive(Clone, Debug)]
pub struct Bridge {
    run_dir: RunDir,
    name: String,
    datapath: DatapathType,
}

#[derive(Deserialize)]
struct Row {
    #[serde(rename = "_uuid")]
    uuid: Uuid,
    name: String,
    datapath_type: String,
    fail_mode: Set<String>,
    protocols: Set<String>,
    other_config: Map,
    external_ids: Map,
}

impl Row {
    const COLUMNS: [&str; 7] = [
        "_uuid",
        "name",
        "datapath_type",
        "fail_mode",
        "protocols",
        "other_config",
        "external_ids",
    ];

    fn is_ours(&self) -> bool {
        self.external_ids.get(OWNER.0) == Some(OWNER.1)
    }

    /// An operator may have added versions of OpenFlow.
    fn is_set_up(&self) -> bool {
        let speaks = |version| self.protocols.items().iter().any(|it| it == version);
        self.fail_mode.items() == ["secure"]
            && PROTOCOLS.into_iter().all(speaks)
            && self.other_config.get(IN_BAND.0) == Some(IN_BAND.1)
    }
}

impl Bridge {
    pub fn new(run_dir: RunDir, name: &str, datapath: DatapathType) -> Self {
        Self {
            run_dir,
            name: name.to_owned(),
            datapath,
        }
    }

    /// Makes the bridge or mends its settings, and removes one that was made under another name or
    /// datapath type. A bridge that is right keeps its ports and flows.
    pub fn ensure(&self) -> Result<(), Error> {
        let mut database = self.run_dir.database()?;
        let rows = database.select::<Row>("Bridge", &Row::COLUMNS)?;
        let (ours, foreign): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row.is_ours());
        if foreign.iter().any(|row| row.name == self.name) {
            return Err(Error::ForeignBridge(self.name.clone()));
        }
        let is_wanted = |row: &&Row| row.name == self.name && row.datapath_type == self.kind();
        let (wanted, stale): (Vec<_>, Vec<_>) = ours.into_iter().partition(is_wanted);
        if !stale.is_empty() {
            let stale = ovsdb::set(stale.iter().map(|row| &row.uuid));
            let removal = ovsdb::mutate(ROOT, None, json!([["bridges", "delete", stale]]));
            database.apply(vec![removal])?;
        }
        let mut settings = json!({
            // Without it a bridge that has no controller is a learning switch.
            "fail_mode": "secure",
            "protocols": ovsdb::set(PROTOCOLS),
            "other_config": ovsdb::map([IN_BAND]),
        });
        let mut operations = Vec::new();
        match wanted.first() {
            Some(row) if row.is_set_up() => {}
            Some(_) => operations.push(ovsdb::update("Bridge", Some(&self.name), settings)),
            None => {
                settings["name"] = self.name.as_str().into();
                settings["datapath_type"] = self.kind().into();
                settings["external_ids"] = ovsdb::map([OWNER]);
                settings["ports"] = ovsdb::inserted("port");
                let learned = [(table::ASSOCIATIONS.0, ovsdb::inserted("table"))];
                settings["flow_tables"] = ovsdb::map(learned);
                let limit = json!({"flow_limit": MOST_SCTP_FLOWS, "overflow_policy": "evict"});
                let interface = json!({"name": self.name, "type": "internal"});
                let port = json!({"name": self.name, "interfaces": ovsdb::inserted("interface")});
                let adoption = json!([["bridges", "insert", ovsdb::inserted("bridge")]]);
                operations.extend([
                    ovsdb::insert("Flow_Table", "table", limit),
                    ovsdb::insert("Interface", "interface", interface),
                    ovsdb::insert("Port", "port", port),
                    ovsdb::insert("Bridge", "bridge", settings),
                    ovsdb::mutate(ROOT, None, adoption),
                ]);
            }
        }
        // Even with nothing to change: a daemon that has just started may not have its bridge yet.
        database.apply(operations)?;
        match self.ports(&mut database)?.fault(&self.name) {
            None => Ok(()),
            Some(cause) => Err(Error::BadBridge {
                name: self.name.clone(),
                cause,
            }),
        }
    }

    /// Gives the bridge its ports to the gateway, the tunnel and the agent, once the host has made
    /// their links.
    pub fn set_node(&self, node: &NodeNetwork) -> Result<(), Error> {
        let mut database = self.run_dir.database()?;
        let mut ports = self.ports(&mut database)?;
        let wanted = self.fixed_ports(node);
        ports.change(&mut database, &wanted, &unwanted(&wanted))?;
        wanted.iter().try_for_each(|port| ports.require(port))
    }

    pub fn has_node(&self, node: &NodeNetwork) -> Result<bool, Error> {
        let ports = self.ports(&mut self.run_dir.database()?)?;
        let wanted = self.fixed_ports(node);
        Ok(wanted.iter().all(|port| ports.has(port))
            && !unwanted(&wanted).iter().any(|name| ports.lists(name)))
    }

    /// `None` for a port that does not work, because its link is gone or was made anew.
    pub fn pods(&self) -> Result<BTreeMap<PodLink, Option<Port>>, Error> {
        let ports = self.ports(&mut self.run_dir.database()?)?;
        let pods = ports.names().filter_map(|name| {
            let link = PodLink::from_name(name)?;
            let number = ports.number(name);
            Some((
                link,
                number.filter(|&it| ports.has(&Wanted::link(name, it))),
            ))
        });
        Ok(pods.collect())
    }

    /// A link that has a number keeps it. A new one gets none of `avoid`, which flows may still name.
    pub fn add_pods(
        &self,
        links: &[PodLink],
        avoid: &BTreeSet<Port>,
    ) -> Result<BTreeMap<PodLink, Result<Port, Error>>, Error> {
        let mut database = self.run_dir.database()?;
        let mut ports = self.ports(&mut database)?;
        let taken = ports.taken().chain(avoid.iter().copied()).collect();
        let mut free = free_numbers(&taken);
        let mut wanted = BTreeMap::new();
        for &link in links {
            let name = link.to_string();
            let number = ports.number(&name).or_else(|| free.next());
            wanted.insert(link, number.map(|number| Wanted::link(&name, number)));
        }
        let numbered = Vec::from_iter(wanted.values().flatten().cloned());
        ports.change(&mut database, &numbered, &[])?;
        let outcomes = wanted.into_iter().map(|(link, port)| {
            let port = port.ok_or(Error::NoPortNumber);
            (
                link,
                port.and_then(|it| ports.require(&it).map(|()| it.number)),
            )
        });
        Ok(outcomes.collect())
    }

    pub fn remove_pods(&self, links: &[PodLink]) -> Result<(), Error> {
        let mut database = self.run_dir.database()?;
        let names = Vec::from_iter(links.iter().map(PodLink::to_string));
        let names = Vec::from_iter(names.iter().map(String::as_str));
        self.ports(&mut database)?
            .change(&mut database, &[], &names)
    }

    /// Whether `flow-restore-wait` is set, so that the switch handles no packet by its flows.
    /// A running `ovs-vswitchd` never goes back to waiting: setting it is for the next one.
    pub fn set_waiting(&self, waiting: bool) -> Result<(), Error> {
        let setting = ovsdb::map(waiting.then_some((RESTORE_WAIT, "true")));
        let mutations = json!([
            ["other_config", "delete", ovsdb::set([RESTORE_WAIT])],
            ["other_config", "insert", setting],
        ]);
        let change = ovsdb::mutate(ROOT, None, mutations);
        self.run_dir.database()?.apply(vec![change])
    }

    fn kind(&self) -> &'static str {
        ovsdb::datapath_name(self.datapath)
    }

    fn ports(&self, database: &mut Database) -> Result<Ports<'_>, Error> {
        Ports::read(database, &self.name)
    }

    fn fixed_ports(&self, node: &NodeNetwork) -> Vec<Wanted> {
        let (gateway, tunnel) = match self.datapath {
            DatapathType::System => {
                // The port has one setting for both families, and other Nodes drop IPv6 without.
                let has_v6 = node.transport.addresses.iter().any(|it| it.is_ipv6());
                let tunnel = node
                    .tunnel
                    .map(|it| Wanted::tunnel(it, it.checksum || has_v6));
                (GATEWAY_PORT, tunnel)
            }
            DatapathType::Netdev => {
                let tunnel = Wanted::link(TUNNEL_DUCT.port, port::TUNNEL);
                (GATEWAY_DUCT.port, Some(tunnel))
            }
        };
        let links = [(gateway, port::GATEWAY), (AGENT_DUCT.port, port::AGENT)];
        let links = links.map(|(name, number)| Wanted::link(name, number));
        links.into_iter().chain(tunnel).collect()
    }
}

fn unwanted(fixed: &[Wanted]) -> Vec<&'static str> {
    let is_unwanted = |name: &&str| fixed.iter().all(|port| port.name != *name);
    FIXED_NAMES.into_iter().filter(is_unwanted).collect()
}

/// Upwards from the highest in use and then from the first, so that a gap stays empty for long.
fn free_numbers(taken: &BTreeSet<Port>) -> impl Iterator<Item = Port> {
    let highest = taken.range(port::FIRST_POD..=LAST_POD).next_back();
    let start = highest.map_or(port::FIRST_POD.0, |port| port.0 + 1);
    let all = (start..=LAST_POD.0).chain(port::FIRST_POD.0..start);
    all.map(Port).filter(|port| !taken.contains(port))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_rise_and_then_fill_the_gaps() {
        let first_two = |taken: &[u16]| {
            let taken = taken.iter().copied().map(Port).collect();
            Vec::from_iter(free_numbers(&taken).take(2).map(|port| port.0))
        };
        assert_eq!(first_two(&[1, 2, 3, 0xfffe]), [16, 17]);
        assert_eq!(first_two(&[16, 20]), [21, 22]);
        assert_eq!(first_two(&[16, 0xfefe]), [0xfeff, 17]);
        assert_eq!(first_two(&Vec::from_iter(0..0xff00)), [0_u16; 0]);
    }
}
