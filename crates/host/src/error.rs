//! What can go wrong, in words that tell an operator the cause.

use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use seine_model::{EgressMark, Family, Frontend, InterfaceName, PodCidr, PodLink, TunnelKind};

/// Each message is whole: it includes the text of its cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot {action}: {cause}")]
    System { action: String, cause: String },
    #[error(
        "{program} did not finish in {limit:?}; does something else keep changing the firewall?"
    )]
    Stalled { program: String, limit: Duration },
    #[error("{0} is not as it should be")]
    Drifted(String),
    #[error("the Node's own network is not known yet")]
    NoNode,

    #[error("no transport interface: {0}")]
    NoTransport(String),
    #[error(
        "link {0} exists and is not Seine's gateway: delete it, or set hostGateway to another name"
    )]
    GatewayNameTaken(InterfaceName),
    #[error("Seine needs the name {0} for another link: set hostGateway to another name")]
    GatewayNameReserved(InterfaceName),
    #[error("link {0} exists and is not Seine's: delete or rename it")]
    ForeignLink(&'static str),
    #[error(
        "tunnelType is {0}, but this kernel has no {0} support: \
         load the {0} module on every Node, or choose another tunnelType"
    )]
    TunnelUnsupported(TunnelKind),
    #[error(
        "the tunnel's UDP port {0} is in use by another tunnel device or a process: \
         remove that, or set tunnelPort to another port on every Node"
    )]
    TunnelPortInUse(u16),

    #[error("Pod CIDR {cidr} overlaps {other}, which belongs to this or another Node")]
    Overlap { cidr: PodCidr, other: PodCidr },
    #[error("Pod CIDR {cidr} contains {address}, which is a Node's transport address")]
    CoversTransport { cidr: PodCidr, address: IpAddr },

    #[error("table inet seine has no Egress rules yet, so nothing would be translated")]
    NoEgressRules,
    #[error(
        "{address} is already on {link}, and Seine did not put it there: \
         remove it, or give the Egress another address or no pool"
    )]
    AddressTaken { address: IpAddr, link: String },
    #[error("mark {mark} still stands for Egress IP {other}")]
    MarkTaken { mark: EgressMark, other: IpAddr },
    #[error("link {0} is not Ethernet, so no address can be announced or probed on it")]
    NotEthernet(InterfaceName),

    #[error("endpoint {endpoint} is not of the IP family of {frontend}")]
    OtherFamily {
        frontend: Frontend,
        endpoint: SocketAddr,
    },
    #[error("no Pod has the link {0}, so the port leads nowhere")]
    NoPod(PodLink),
    #[error("the Pod of link {link} has no {family} address")]
    NoPodAddress { link: PodLink, family: Family },

    #[error("{0:?} is not a network namespace")]
    NotANamespace(PathBuf),
    #[error("{0:?} is the Node's own network namespace, not a sandbox's")]
    NodeNamespace(PathBuf),
    #[error("the sandbox already has an interface named {0}")]
    InterfaceExists(InterfaceName),
    #[error("{0} is not a Pod address in this Node's Pod CIDRs")]
    ForeignAddress(IpAddr),
    #[error("Pod link {link} is broken: {fault}")]
    BrokenPod { link: PodLink, fault: String },
}

impl Error {
    pub(crate) fn system(action: impl Display, cause: impl Display) -> Self {
        Self::System {
            action: action.to_string(),
            cause: cause.to_string(),
        }
    }
}

pub(crate) trait Context<T> {
    /// Says what was attempted, in words that follow "cannot".
    fn to(self, action: impl Display) -> Result<T, Error>;
}

impl<T, E: std::error::Error> Context<T> for Result<T, E> {
    fn to(self, action: impl Display) -> Result<T, Error> {
        self.map_err(|cause| Error::system(action, cause))
    }
}
