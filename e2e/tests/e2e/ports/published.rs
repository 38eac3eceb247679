//! What a load balancer reads from a Pod's NodePortLocal annotation.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use anyhow::{Context, Result, bail, ensure};
use seine_e2e::{Cluster, Entrance, Protocol, SILENCE, Server, Service, Stack, eventually};
use serde::Deserialize;
use serde_json::{Value, json};

pub const ANNOTATION: &str = "nodeportlocal.antrea.io";
pub const ENABLED: &str = "nodeportlocal.antrea.io/enabled";
pub const DEFAULT_RANGE: RangeInclusive<u16> = 61000..=62000;

/// A Service that asks for `ports` of the Pods with the label `app` to be published.
pub fn publishing<'a>(cluster: &'a Cluster, app: &str, ports: Value) -> Result<Service<'a>> {
    let object = json!({
        "metadata": {"annotations": {ENABLED: "true"}},
        "spec": {"selector": {"app": app}, "ports": ports},
    });
    Service::create(cluster, object)
}

/// A value for `spec.ports`, with each of `targets` as TCP and UDP.
pub fn service_ports(targets: &[u16]) -> Value {
    let port = |(protocol, port): (Protocol, u16)| {
        let protocol = format!("{protocol:?}").to_lowercase();
        let name = format!("{protocol}-{port}");
        json!({"name": name, "protocol": protocol.to_uppercase(), "port": port})
    };
    both(targets).into_iter().map(port).collect()
}

pub fn both(ports: &[u16]) -> Vec<(Protocol, u16)> {
    let each = |&port| Protocol::BOTH.map(|protocol| (protocol, port));
    ports.iter().flat_map(each).collect()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub protocol: Protocol,
    pub pod_port: u16,
    pub at: SocketAddr,
}

impl Entry {
    /// Checks that the server on its Pod port answers the first packet.
    pub fn works(&self, client: &Stack, servers: &[&Server]) -> Result<()> {
        let server = servers.iter().find(|server| server.port == self.pod_port);
        let server = server.with_context(|| format!("{self:?} was not asked for"))?;
        client.is_answered_by(server, self.protocol, self.at)?;
        Ok(())
    }

    /// Waits until the Node refuses it, which it does only once it has also let go of the port.
    pub fn closes(&self, client: &Stack) -> Result<()> {
        eventually(&format!("{self:?} to close"), || {
            match client.greet_within(SILENCE, self.protocol, self.at) {
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(()),
                other => bail!("{other:?}"),
            }
        })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Written {
    pod_port: u16,
    #[serde(rename = "nodeIP")]
    node_ip: IpAddr,
    node_port: u16,
    protocol: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Published {
    pub text: Option<String>,
    pub entries: Vec<Entry>,
}

impl Published {
    pub fn on(pod: &Value) -> Result<Self> {
        let Some(text) = pod["metadata"]["annotations"][ANNOTATION].as_str() else {
            return Ok(Self::default());
        };
        let entry = |written: Written| {
            Ok(Entry {
                protocol: match written.protocol.as_str() {
                    "tcp" => Protocol::Tcp,
                    "udp" => Protocol::Udp,
                    other => bail!("{other:?} is published"),
                },
                pod_port: written.pod_port,
                at: (written.node_ip, written.node_port).into(),
            })
        };
        let written: Vec<Written> =
            serde_json::from_str(text).with_context(|| format!("the annotation is {text}"))?;
        ensure!(!written.is_empty(), "an empty list is published");
        Ok(Self {
            text: Some(text.into()),
            entries: written.into_iter().map(entry).collect::<Result<_>>()?,
        })
    }

    pub fn read(cluster: &Cluster, pod: &Stack) -> Result<Self> {
        Self::on(&cluster.get(&format!("pod/{}", pod.name))?)
    }

    /// Waits until the annotation has just these ports, once in each of the Pod's families.
    pub fn becomes(cluster: &Cluster, pod: &Stack, ports: &[(Protocol, u16)]) -> Result<Self> {
        eventually(&format!("{} to publish {ports:?}", pod.name), || {
            let published = Self::read(cluster, pod)?;
            published.has_just(pod, ports).map(|()| published)
        })
    }

    pub fn has_just(&self, pod: &Stack, ports: &[(Protocol, u16)]) -> Result<()> {
        for &family in &pod.addresses {
            for &(protocol, port) in ports {
                self.find(family, protocol, port)?;
            }
        }
        let expected = pod.addresses.len() * ports.len();
        ensure!(self.entries.len() == expected, "it has {:?}", self.text);
        Ok(())
    }

    /// Waits until `port` is published for both protocols, whatever else is.
    pub fn entrances(cluster: &Cluster, pod: &Stack, port: u16) -> Result<Vec<Entrance>> {
        eventually(&format!("{} to publish {port}", pod.name), || {
            let published = Self::read(cluster, pod)?;
            let entrance = |&family: &IpAddr| {
                Ok(Entrance {
                    tcp: published.find(family, Protocol::Tcp, port)?,
                    udp: published.find(family, Protocol::Udp, port)?,
                })
            };
            pod.addresses.iter().map(entrance).collect()
        })
    }

    fn find(&self, family: IpAddr, protocol: Protocol, port: u16) -> Result<SocketAddr> {
        let found = self.entries.iter().find(|entry| {
            (entry.protocol, entry.pod_port) == (protocol, port)
                && entry.at.is_ipv4() == family.is_ipv4()
        });
        Ok(found.with_context(|| format!("it has {:?}", self.text))?.at)
    }

    pub fn works(&self, client: &Stack, servers: &[&Server]) -> Result<()> {
        let mut entries = self.entries.iter();
        entries.try_for_each(|entry| entry.works(client, servers))
    }

    pub fn closes(&self, client: &Stack) -> Result<()> {
        let mut entries = self.entries.iter();
        entries.try_for_each(|entry| entry.closes(client))
    }
}
