//! Tells operators how this controller is: on its query socket, and in AntreaControllerInfo.

use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use kube::Client;
use kube::api::ObjectMeta;
use seine_api::crd::{
    CONTROLLER_INFO_NAME, ControllerInfo, Heartbeat, InfoReference, PolicyCounts,
};
use seine_api::query::server::{self, Refusal, Reply};
use seine_api::query::{CONTROLLER_SOCKET, ControllerStatus, File, Request};
use seine_kubernetes::Beacon;
use tokio::time::sleep;

use crate::Options;
use crate::distribution::Handle;
use crate::metrics::Metrics;

const GLANCE: Duration = Duration::from_secs(5);

pub struct Inspection {
    pub options: Options,
    pub hub: Handle,
    pub metrics: Metrics,
}

impl Inspection {
    /// Without its socket it goes on, as outside a Pod.
    pub async fn serve(&self) -> Infallible {
        let answer = async |request, reply: &mut Reply| self.answer(request, reply).await;
        match server::listen(Path::new(CONTROLLER_SOCKET)) {
            Ok(listener) => server::serve(&listener, &self.options.log, answer).await,
            Err(error) => {
                tracing::warn!(%error, "cannot listen on {CONTROLLER_SOCKET}; the seine command cannot ask this controller");
                std::future::pending().await
            }
        }
    }

    async fn answer(&self, request: Request, reply: &mut Reply) -> Result<(), Refusal> {
        match request {
            Request::Status => reply.send(self.hub.status().await).await,
            Request::Lags => reply.send_all(self.hub.lags().await).await,
            Request::FeatureGates => reply.send_all(self.options.config.feature_gates()).await,
            Request::Files => {
                let text = self.metrics.render().map_err(|error| error.to_string())?;
                let name = "metrics.txt".to_owned();
                reply.send(File { name, text }).await
            }
            _ => Err(
                "only agents know that; ask from a kubeconfig, or in an agent's Pod"
                    .to_owned()
                    .into(),
            ),
        }
    }

    pub async fn report(&self, client: Client) -> Infallible {
        let mut beacon = Beacon::new(client, ControllerInfo::resource());
        loop {
            let status = self.hub.status().await;
            self.metrics.set_phases(&status);
            let info = self.info(&status);
            if !status.leading {
                beacon.forget();
            } else if beacon.is_due(&info) {
                let mut dated = info.clone();
                Heartbeat::date(&mut dated.controller_conditions);
                let metadata = ObjectMeta {
                    name: Some(CONTROLLER_INFO_NAME.to_owned()),
                    ..ObjectMeta::default()
                };
                beacon.write(info, async { Ok(metadata) }, &dated).await;
            }
            sleep(GLANCE).await;
        }
    }

    fn info(&self, status: &ControllerStatus) -> ControllerInfo {
        let options = &self.options;
        let node = options.node_name.as_ref();
        ControllerInfo {
            version: status.version.clone(),
            pod_ref: InfoReference::new("Pod", &options.namespace, &options.identity),
            node_ref: node
                .map(|it| InfoReference::new("Node", "", it))
                .unwrap_or_default(),
            service_ref: InfoReference::new("Service", &options.namespace, "seine"),
            network_policy_controller_info: PolicyCounts {
                network_policy_num: status.policies,
                ..PolicyCounts::default()
            },
            connected_agent_num: status.agents,
            controller_conditions: vec![Heartbeat::new("ControllerHealthy", true)],
            api_port: options.config.api_port,
        }
    }
}
