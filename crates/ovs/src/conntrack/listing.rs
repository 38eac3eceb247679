//! Reads what `dpctl/dump-conntrack -m -s` prints.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::str::FromStr;
use std::time::Duration;

use seine_datapath::{Connection, ConnectionState, Ends};
use seine_model::{PodLink, Protocol};

use crate::daemon::Error;
use crate::openflow::Bits;
use crate::pipeline::{Link, Source, reg, zone};

struct Entry {
    zone: u16,
    mark: u128,
    label: u128,
    connection: Connection,
}

impl Entry {
    fn mark(&self, bits: Bits) -> u128 {
        bits.read(self.mark)
    }
}

pub fn read(text: &str, pods: &[PodLink]) -> Result<Vec<Connection>, Error> {
    // The Node's own connections are in no zone, or in others.
    let ours = |line: &&str| {
        let zone = value::<u16>(line, "zone");
        zone.is_some_and(|it| zone::NUMBERS.contains(&it))
    };
    let entry = |line| entry(line).ok_or_else(|| Error::unreadable("dpctl/dump-conntrack", line));
    let entries = text.lines().filter(ours).map(entry);
    let entries = entries.collect::<Result<Vec<_>, _>>()?;
    let (marked, masks): (Vec<_>, Vec<_>) = entries.into_iter().partition(|it| it.mark != 0);

    let key = |zone, protocol, ends: Ends| (zone, protocol, ends.source, ends.destination);
    let masks: HashMap<_, _> = (masks.iter())
        .map(
            |Entry {
                 zone, connection, ..
             }| {
                let key = key(*zone, connection.protocol, connection.dialled);
                (key, connection.delivered)
            },
        )
        .collect();
    let pods: HashSet<u128> = pods.iter().map(|pod| Link::Pod(*pod).into()).collect();
    let is_here =
        |link: Bits, word| Link::pod_bit(link).read(word) == 0 || pods.contains(&link.read(word));

    let present = marked.into_iter().filter(|entry| {
        is_here(reg::CLIENT_LINK, entry.mark) && is_here(reg::SERVER_LINK, entry.label)
    });
    let connections = present.map(|entry| {
        let [_, gateway, turnaround] = zone::NUMBERS;
        let zones = [(Source::Gateway, gateway), (Source::Turnaround, turnaround)];
        let source = entry.mark(reg::SOURCE);
        let zone = zones.into_iter().find(|(it, _)| u128::from(*it) == source);
        let mut connection = entry.connection;
        let seen =
            zone.and_then(|(_, it)| masks.get(&key(it, connection.protocol, connection.delivered)));
        connection.delivered = seen.copied().unwrap_or(connection.delivered);
        connection
    });
    Ok(connections.collect())
}

fn entry(line: &str) -> Option<Entry> {
    let protocol = match line.split(',').next()? {
        "icmp" => 1,
        "igmp" => 2,
        "tcp" => 6,
        "udp" => 17,
        "dccp" => 33,
        "icmpv6" => 58,
        "sctp" => 132,
        "udplite" => 136,
        number => number.parse().ok()?,
    };
    let reply = ends(line, "reply=(")?;
    let state = if protocol == Protocol::Tcp.number() || line.contains("protoinfo=") {
        stream_state(line.split_once("protoinfo=").map_or("", |(_, state)| state))
    } else if line.contains("ASSURED") {
        ConnectionState::Established
    } else {
        ConnectionState::Opening
    };
    let label = value::<String>(line, "labels").unwrap_or("0".into());
    Some(Entry {
        zone: value(line, "zone")?,
        mark: value(line, "mark").unwrap_or(0),
        label: u128::from_str_radix(label.trim_start_matches("0x"), 16).ok()?,
        connection: Connection {
            protocol,
            dialled: ends(line, "orig=(")?,
            delivered: Ends {
                source: reply.destination,
                destination: reply.source,
            },
            state,
            expires_in: Duration::from_secs(value(line, "timeout").unwrap_or(0)),
        },
    })
}

/// The kernel has one state for a connection, and the userspace datapath one for each end.
fn stream_state(info: &str) -> ConnectionState {
    let states = ["state", "state_orig", "state_reply"].map(|key| value::<String>(info, key));
    let all = |names: &[&str]| (states.iter().flatten()).all(|it| names.contains(&it.as_str()));
    let any = |names: &[&str]| (states.iter().flatten()).any(|it| names.contains(&it.as_str()));
    if any(&["SYN_SENT", "SYN_RECV", "COOKIE_WAIT", "COOKIE_ECHOED"]) {
        ConnectionState::Opening
    } else if all(&["CLOSED", "TIME_WAIT", "FIN_WAIT_2"]) {
        ConnectionState::Closed
    } else {
        ConnectionState::Established
    }
}

fn ends(line: &str, opening: &str) -> Option<Ends> {
    let (tuple, _) = line.split_once(opening)?.1.split_once(')')?;
    let end = |address, port| {
        let port = value(tuple, port).unwrap_or(0);
        Some(SocketAddr::new(value(tuple, address)?, port))
    };
    Some(Ends {
        source: end("src", "sport")?,
        destination: end("dst", "dport")?,
    })
}

fn value<T: FromStr>(text: &str, key: &str) -> Option<T> {
    let mut pairs = text
        .split([',', '(', ')'])
        .filter_map(|it| it.split_once('='));
    pairs.find(|(name, _)| *name == key)?.1.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_listing_is_refused_or_has_no_more_connections_than_lines() {
        let sample = "tcp,orig=(src=10.244.1.2,dst=10.96.0.1,sport=40000,dport=443),\
            reply=(src=198.18.0.10,dst=10.244.1.2,sport=6443,dport=40000),zone=26000,timeout=5,\
            mark=1,labels=0x1,protoinfo=(state=ESTABLISHED)\n";
        assert_eq!(read(sample, &[]).unwrap().len(), 1);
        for text in seine_damage::text(sample, 3000) {
            assert!(read(&text, &[]).unwrap_or_default().len() <= text.lines().count());
        }
    }
}
