//! What `seine-cni` and the agent say to each other: one line of JSON each way on a unix socket.
//!
//! The two may be a release apart. A reader ignores fields that it does not know, so a new field
//! must be optional; and it accepts the version before and the version after its own.

use std::net::IpAddr;

use ipnet::IpNet;
use seine_model::{HostPort, PodLink};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Attachment, Code, Error, MAX_CONFIG, PodIdentity};

const VERSION: u32 = 1;

/// Bytes in a message. Any request made from a network config fits.
pub const MAX_MESSAGE: usize = 2 * MAX_CONFIG;

/// `Add` and `Check` come with a descriptor of the sandbox's network namespace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "UPPERCASE")]
pub enum Request {
    Add {
        network: String,
        attachment: Attachment,
        pod: Option<PodIdentity>,
        /// The agent leaves out those of a family that the Pod lacks.
        #[serde(default)]
        host_ports: Vec<HostPort>,
    },
    Del {
        attachment: Attachment,
    },
    Check {
        attachment: Attachment,
        /// Those that the runtime believes the interface to have.
        addresses: Vec<IpAddr>,
        #[serde(default)]
        host_ports: Vec<HostPort>,
    },
    Gc {
        network: String,
        valid: Vec<Attachment>,
    },
    Status,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "outcome", rename_all = "lowercase")]
pub enum Reply {
    Attached(Attached),
    Done,
    Failed(Error),
}

/// What ADD made.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attached {
    pub link: PodLink,
    pub host_mac: String,
    pub pod_mac: String,
    pub mtu: u32,
    pub addresses: Vec<Address>,
}

/// An address of the Pod, and the next hop of its family's default route.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    pub address: IpNet,
    pub gateway: IpAddr,
}

impl Request {
    pub fn encode(&self) -> Vec<u8> {
        encode(self)
    }

    pub fn decode(line: &[u8]) -> Result<Self, Error> {
        decode(line)
    }
}

impl Reply {
    pub fn encode(&self) -> Vec<u8> {
        encode(self)
    }

    pub fn decode(line: &[u8]) -> Result<Self, Error> {
        decode(line)
    }
}

fn encode(body: impl Serialize) -> Vec<u8> {
    let mut message = serde_json::json!(body);
    message["version"] = VERSION.into();
    format!("{message}\n").into_bytes()
}

fn decode<T: DeserializeOwned>(line: &[u8]) -> Result<T, Error> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let undecodable = |error| {
        let msg = "cannot decode a message between seine-cni and the agent";
        Error::new(Code::UNDECODABLE, msg).because(error)
    };
    let Versioned { version } = serde_json::from_slice(line).map_err(undecodable)?;
    if version.abs_diff(VERSION) > 1 {
        // A starting agent installs its own plugin, so this passes.
        let msg = "seine-cni and the agent are more than one release apart";
        return Err(Error::new(Code::TRY_AGAIN_LATER, msg)
            .because(format!("message versions {version} and {VERSION}")));
    }
    serde_json::from_slice(line).map_err(undecodable)
}
