//! The controller's settings, once validated.

use std::path::PathBuf;
use std::time::Duration;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ControllerConfig {
    pub api_port: u16,
    /// `kubeAPIServerOverride`, as a URL with no slash at its end.
    pub api_server: Option<String>,
    pub kubeconfig: Option<PathBuf>,
    pub metrics: bool,
    /// The `AntreaPolicy` gate.
    pub antrea_policy: bool,
    /// At least 10 s.
    pub certificate_lifetime: Duration,
}

impl Default for ControllerConfig {
    fn default() -> Self {
        Self {
            api_port: 10349,
            api_server: None,
            kubeconfig: None,
            metrics: true,
            antrea_policy: true,
            certificate_lifetime: Duration::from_hours(365 * 24),
        }
    }
}
