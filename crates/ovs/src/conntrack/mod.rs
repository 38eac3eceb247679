//! The connection tracker: the kernel's, or that of the userspace datapath. Both are reached
//! through `ovs-vswitchd`.

mod listing;

use std::fs;
use std::net::IpAddr;
use std::time::Duration;

use seine_datapath::{Connection, ConnectionLimits, TableUse};
use seine_model::PodLink;
use serde::Deserialize;
use serde_json::json;

use crate::daemon::{Error, RunDir, ovsdb};
use crate::pipeline::zone;
use crate::{DatapathType, Options};

const HANDSHAKE: Duration = Duration::from_secs(30);
const CLOSED: Duration = Duration::from_secs(10);
/// The userspace datapath drops any fragment but the last that is shorter. It allows no less.
const SHORTEST_FRAGMENT: &str = "400";
/// Those that it holds at a time. It allows no more.
const MOST_FRAGMENTS: &str = "5000";

pub struct Tracker<'a> {
    run_dir: &'a RunDir,
    datapath: DatapathType,
    limits: ConnectionLimits,
}

impl<'a> Tracker<'a> {
    pub fn of(options: &'a Options) -> Self {
        Self {
            run_dir: &options.run_dir,
            datapath: options.datapath,
            limits: options.connections,
        }
    }

    fn name(&self) -> &'static str {
        match self.datapath {
            DatapathType::System => "system@ovs-system",
            DatapathType::Netdev => "netdev@ovs-netdev",
        }
    }

    fn call(&self, command: &str, arguments: &[&str]) -> Result<String, Error> {
        (self.run_dir).call(command, &[&[self.name()], arguments].concat())
    }

    /// The kernel's table is the Node's, and keeps its size.
    pub fn set_limits(&self) -> Result<(), Error> {
        if self.datapath == DatapathType::Netdev {
            let capacity = self.limits.capacity.to_string();
            self.call("dpctl/ct-set-maxconns", &[&capacity])?;
            // It would drop a SYN on the ports of a connection whose client has vanished.
            self.call("dpctl/ct-disable-tcp-seq-chk", &[])?;
            self.call("dpctl/ipf-set-max-nfrags", &[MOST_FRAGMENTS])?;
            for family in ["v4", "v6"] {
                self.call("dpctl/ipf-set-min-frag", &[family, SHORTEST_FRAGMENT])?;
            }
        }
        self.set_timeouts()
    }

    fn set_timeouts(&self) -> Result<(), Error> {
        #[derive(Deserialize)]
        struct Row {
            external_ids: ovsdb::Map,
        }
        const POLICIES: &str = "CT_Timeout_Policy";
        const MADE_FOR: &str = "seine-timeouts";

        let (tcp, udp) = (self.limits.tcp_idle, self.limits.udp_idle);
        let timeouts = [
            ("tcp_syn_sent", HANDSHAKE.min(tcp)),
            ("tcp_syn_recv", HANDSHAKE.min(tcp)),
            ("tcp_established", tcp),
            ("tcp_time_wait", CLOSED.min(tcp)),
            ("tcp_close", CLOSED.min(tcp)),
            ("udp_first", HANDSHAKE.min(udp)),
            ("udp_single", HANDSHAKE.min(udp)),
            ("udp_multiple", udp),
        ];
        let timeouts = ovsdb::map(timeouts.map(|(state, it)| (state, it.as_secs().max(1))));
        let name = ovsdb::datapath_name(self.datapath);
        let wanted = format!("{name} {timeouts}");

        let mut database = self.run_dir.database()?;
        let rows = database.select::<Row>(POLICIES, &["external_ids"])?;
        if (rows.iter()).any(|row| row.external_ids.get(MADE_FOR) == Some(&wanted)) {
            return Ok(());
        }
        let policy =
            json!({"timeouts": timeouts, "external_ids": ovsdb::map([(MADE_FOR, wanted)])});
        let zone = json!({"timeout_policy": ovsdb::inserted("policy")});
        let zones = ovsdb::map(zone::NUMBERS.map(|number| (number, ovsdb::inserted("zone"))));
        let datapaths = ovsdb::map([(name, ovsdb::inserted("datapath"))]);
        database.apply(vec![
            ovsdb::insert(POLICIES, "policy", policy),
            ovsdb::insert("CT_Zone", "zone", zone),
            ovsdb::insert("Datapath", "datapath", json!({"ct_zones": zones})),
            ovsdb::update(ovsdb::ROOT, None, json!({"datapaths": datapaths})),
        ])
    }

    /// It reads no entry. A connection whose source is translated has two.
    pub fn table_use(&self) -> Result<TableUse, Error> {
        let number = |text: String| {
            let number = text.trim().parse();
            number.map_err(|_| Error::unreadable("the count of connections", &text))
        };
        let sysctl = |name| {
            let path = format!("/proc/sys/net/netfilter/nf_conntrack_{name}");
            number(fs::read_to_string(&path).map_err(Error::failed_to(format!("read {path}")))?)
        };
        Ok(match self.datapath {
            DatapathType::System => TableUse {
                entries: sysctl("count")?,
                capacity: sysctl("max")?,
            },
            DatapathType::Netdev => TableUse {
                entries: number(self.call("dpctl/ct-get-nconns", &[])?)?,
                capacity: self.limits.capacity,
            },
        })
    }

    /// Without the connections of Pods other than these.
    pub fn list(&self, pods: &[PodLink]) -> Result<Vec<Connection>, Error> {
        let text = (self.run_dir).call("dpctl/dump-conntrack", &["-m", "-s", self.name()])?;
        listing::read(&text, pods)
    }

    /// Ends the TCP connections of a Pod that has gone, which would stay for their idle timeout.
    pub fn end_streams_of(&self, address: IpAddr) -> Result<(), Error> {
        let field = match address {
            IpAddr::V4(_) => "ct_nw_src",
            IpAddr::V6(_) => "ct_ipv6_src",
        };
        let (tcp, sender) = ("ct_nw_proto=6", format!("{field}={address}"));
        // Version 3.1 takes a datapath's name for a tuple here. There is only one datapath.
        let flush = |arguments: &[&str]| self.run_dir.call("dpctl/flush-conntrack", arguments);
        for number in zone::NUMBERS {
            let zone = format!("zone={number}");
            flush(&[&zone, &format!("{tcp},{sender}")])?;
            flush(&[&zone, tcp, &sender])?;
        }
        Ok(())
    }
}
