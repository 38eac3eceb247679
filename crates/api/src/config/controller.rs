//! The controller's settings, and every key of its file.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::error::lacks;
use super::scalar::{self, Parsed, boolean, port};
use super::table::Key::{self, Idle, MissingGated, MissingUnless, Read, ReadSeveral};
use super::table::Shape::{Bool, Number, Text, Texts};
use super::table::{GateSetter, Settings, set};
use super::{ConfigError, gates, reader};
use crate::query::FeatureGate;

const DEFAULT_API_PORT: u16 = 10349;
const YEAR_IN_HOURS: u64 = 365 * 24;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ControllerConfig {
    pub api_port: u16,
    /// `kubeAPIServerOverride`, as distinct URLs with no slash at their ends.
    pub api_servers: Vec<String>,
    pub kubeconfig: Option<PathBuf>,
    pub metrics: bool,
    /// The `AntreaPolicy` gate.
    pub antrea_policy: bool,
    /// The `Egress` gate.
    pub egress: bool,
    /// At least 10 s.
    pub certificate_lifetime: Duration,
}

impl ControllerConfig {
    /// Reads a config file. The error lists everything that is wrong with it.
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        reader::load(path)
    }

    /// Like [`Self::load`], from a file's content.
    pub fn parse(bytes: &[u8]) -> Result<Self, ConfigError> {
        reader::parse(bytes)
    }

    pub fn feature_gates(&self) -> Vec<FeatureGate> {
        let own = [
            ("AntreaPolicy", self.antrea_policy),
            ("Egress", self.egress),
        ];
        gates::list(&own, None)
    }
}

impl Default for ControllerConfig {
    fn default() -> Self {
        Self {
            api_port: DEFAULT_API_PORT,
            api_servers: Vec::new(),
            kubeconfig: None,
            metrics: true,
            antrea_policy: true,
            egress: true,
            certificate_lifetime: Duration::from_hours(YEAR_IN_HOURS),
        }
    }
}

impl Settings for ControllerConfig {
    const FILE: &str = "antrea-controller.conf";
    const KEYS: &[(&str, Key<Self>)] = KEYS;
    const GATES: &[(&str, GateSetter<Self>)] = &[
        ("AntreaPolicy", |c, on| c.antrea_policy = on),
        ("Egress", |c, on| c.egress = on),
    ];

    fn has_proxy(&self) -> bool {
        false
    }
}

#[rustfmt::skip]
const KEYS: &[(&str, Key<ControllerConfig>)] = &[
    ("kubeAPIServerOverride", ReadSeveral(|c, v| scalar::api_servers(&mut c.api_servers, v))),
    ("clientConnection.kubeconfig", Read(|c, v| set(&mut c.kubeconfig, Some(v.into())))),
    ("apiPort", Read(|c, v| set(&mut c.api_port, port(v)?.unwrap_or(DEFAULT_API_PORT)))),
    ("enablePrometheusMetrics", Read(|c, v| set(&mut c.metrics, boolean(v)?))),
    ("certificateLifetime", Read(|c, v| set(&mut c.certificate_lifetime, scalar::duration(v, 10, 10 * YEAR_IN_HOURS)?))),

    ("selfSignedCert", Read(self_signed)),
    ("tlsMinVersion", MissingUnless("any TLS version but 1.3", &["VersionTLS13"])),
    ("tlsCipherSuites", MissingUnless("TLS below 1.3, to which this list applies", &[])),
    ("clientCAFile", MissingUnless("client certificates", &[])),
    ("nodeIPAM.enableNodeIPAM", MissingGated("giving Nodes their podCIDRs", "NodeIPAM")),
    ("multicluster.enableStretchedNetworkPolicy", MissingGated("multi-cluster", "Multicluster")),

    // These tune features that are off.
    ("ipsecCSRSigner.autoApprove", Idle(Bool)),
    ("ipsecCSRSigner.selfSignedCA", Idle(Bool)),
    ("multicluster.namespace", Idle(Text)),
    ("nodeIPAM.clusterCIDRs", Idle(Texts)),
    ("nodeIPAM.nodeCIDRMaskSizeIPv4", Idle(Number)),
    ("nodeIPAM.nodeCIDRMaskSizeIPv6", Idle(Number)),
    ("nodeIPAM.serviceCIDR", Idle(Text)),
    ("nodeIPAM.serviceCIDRv6", Idle(Text)),
];

fn self_signed(_: &mut ControllerConfig, text: &str) -> Parsed<()> {
    match boolean(text)? {
        true => Ok(()),
        false => Err(format!(
            "{}; set it to true",
            lacks("serving a certificate that you provide")
        )),
    }
}
