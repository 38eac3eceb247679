//! A bad config file stops the agent, and nothing else.

use anyhow::{Context, Result, ensure};
use seine_e2e::Setup::Dual;
use seine_e2e::{Cluster, HOME, Suite, eventually, paths, without_loss};
use serde_json::json;

const CONFIG_MAP: &str = "--namespace=kube-system configmap/seine-config";
const FILE: &str = "antrea-agent.conf";

pub fn register(suite: &mut Suite) {
    suite.alone(
        &[Dual],
        a_bad_file_is_reported_by_key_and_line_while_traffic_goes_on,
    );
}

pub fn agent_file(cluster: &Cluster) -> Result<String> {
    let object = cluster.get(CONFIG_MAP)?;
    Ok(object["data"][FILE].as_str().context("no file")?.to_owned())
}

/// Replaces the agent on `HOME` alone.
pub fn start_agent_with(cluster: &Cluster, file: &str) -> Result<()> {
    cluster.patch(CONFIG_MAP, &json!({"data": {FILE: file}}))?;
    cluster.kubectl(&format!(
        "delete pod --namespace=kube-system --selector=component=seine-agent \
         --field-selector=spec.nodeName={HOME}"
    ))?;
    Ok(())
}

fn a_bad_file_is_reported_by_key_and_line_while_traffic_goes_on(cluster: &Cluster) -> Result<()> {
    let good = agent_file(cluster)?;
    // The valid first line would break the network, if it were acted on.
    let bad = "tunnelPort: 4790\ntunnelTyp: vxlan\nnoSNAT: perhaps\ntrafficEncryptionMode: ipsec\n\
               featureGates:\n  L7NetworkPolicy: true\n";
    let messages = [
        "line 2: tunnelTyp: unknown key; the nearest known name is tunnelType",
        "line 3: noSNAT: ",
        "line 4: trafficEncryptionMode: ",
        "line 6: featureGates.L7NetworkPolicy: ",
    ];
    without_loss(cluster, || {
        start_agent_with(cluster, bad)?;
        eventually("every problem to be logged", || {
            let log = cluster.agent(HOME).log();
            ensure!(
                messages.iter().all(|message| log.contains(message)),
                "it is not"
            );
            Ok(())
        })?;
        start_agent_with(cluster, &good)?;
        Ok(cluster.lab.wait_ready()?)
    })?;
    paths::services(cluster)
}
