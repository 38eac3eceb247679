//! Settings that load, but are unlikely to do what their writer meant.

use std::fmt;

/// Prints as one line for the agent's log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    NodePortLocalIgnored,
    ProxyAllIgnored,
    ProxyAllWithoutApiServer,
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NodePortLocalIgnored => {
                "nodePortLocal.enable is ignored, because the NodePortLocal feature gate is off"
            }
            Self::ProxyAllIgnored => {
                "antreaProxy.proxyAll is ignored, because antreaProxy.enable or the AntreaProxy \
                 feature gate is off"
            }
            Self::ProxyAllWithoutApiServer => {
                "antreaProxy.proxyAll is on without kubeAPIServerOverride, so the agent reaches the \
                 API server by a ClusterIP that it serves itself. Without kube-proxy, a new or \
                 rebooted Node cannot start; with it, a Node can lose the API server when that \
                 changes its address. Set kubeAPIServerOverride"
            }
        })
    }
}
