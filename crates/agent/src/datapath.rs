//! Opens the datapath that the config chooses. Nothing else in the agent names one.

use std::fs;
use std::path::Path;
use std::time::Duration;

use seine_api::config::{AgentConfig, DatapathConfig, EbpfConfig, OvsConfig, OvsDatapathType};
use seine_datapath::{ConnectionLimits, Datapath};
use seine_ovs::DatapathType;
use seine_ovs::daemon::{RunDir, require_module};

use crate::Error;

pub const BPFFS: &str = "/sys/fs/bpf";
/// Names the datapath that has the Node's links. Like them, it lasts until a reboot.
const CLAIM: &str = "/run/seine/datapath";

/// All that [`open`] can wait for.
pub const AWAITED: &str = "Open vSwitch, in this Node's seine-ovs Pod";

pub async fn open(config: &AgentConfig) -> Result<Box<dyn Datapath>, Error> {
    // First, since the reboot that a change of datapath calls for would not help.
    if let DatapathConfig::Ovs(ovs) = &config.datapath {
        require_module(datapath_type(ovs))?;
    }
    let wanted = name(&config.datapath);
    check_claim(Path::new(CLAIM), wanted)?;
    let datapath = open_unclaimed(config).await?;
    fs::write(CLAIM, wanted).map_err(|source| Error::DatapathClaim {
        path: CLAIM.into(),
        source,
    })?;
    Ok(datapath)
}

pub fn is_claimed_by_ovs() -> bool {
    fs::read_to_string(CLAIM).is_ok_and(|name| name.starts_with("datapath: ovs"))
}

pub fn datapath_type(ovs: &OvsConfig) -> DatapathType {
    match ovs.datapath_type {
        OvsDatapathType::System => DatapathType::System,
        OvsDatapathType::Netdev => DatapathType::Netdev,
    }
}

fn name(datapath: &DatapathConfig) -> &'static str {
    match datapath {
        DatapathConfig::Ebpf(_) => "datapath: ebpf",
        DatapathConfig::Ovs(ovs) => match ovs.datapath_type {
            OvsDatapathType::System => "datapath: ovs with ovsDatapathType: system",
            OvsDatapathType::Netdev => "datapath: ovs with ovsDatapathType: netdev",
        },
    }
}

/// Two datapaths on one link would each forward by their own policy, one of them out of date.
fn check_claim(path: &Path, wanted: &'static str) -> Result<(), Error> {
    match fs::read_to_string(path) {
        Ok(running) if !running.is_empty() && running != wanted => {
            Err(Error::OtherDatapath { running, wanted })
        }
        _ => Ok(()),
    }
}

async fn open_unclaimed(config: &AgentConfig) -> Result<Box<dyn Datapath>, Error> {
    let log_rate = config.policy.log_rate;
    Ok(match &config.datapath {
        DatapathConfig::Ebpf(ebpf) => Box::new(open_ebpf(ebpf, log_rate)?),
        DatapathConfig::Ovs(ovs) => Box::new(
            once_running(seine_ovs::Options {
                run_dir: RunDir::new(&ovs.run_dir),
                bridge: ovs.bridge.as_str().into(),
                datapath: datapath_type(ovs),
                connections: ConnectionLimits {
                    capacity: ovs.max_connections,
                    tcp_idle: ovs.tcp_idle_timeout,
                    udp_idle: ovs.udp_idle_timeout,
                },
                max_policy_flows: ovs.max_policy_flows,
                log_rate,
            })
            .await?,
        ),
    })
}

pub fn open_ebpf(ebpf: &EbpfConfig, log_rate: u32) -> Result<seine_ebpf::Ebpf, seine_ebpf::Error> {
    seine_ebpf::Ebpf::open(&seine_ebpf::Options {
        bpffs: BPFFS.into(),
        connections: ConnectionLimits {
            capacity: ebpf.max_connections,
            tcp_idle: ebpf.tcp_idle_timeout,
            udp_idle: ebpf.udp_idle_timeout,
        },
        max_services: ebpf.max_services,
        max_endpoints: ebpf.max_endpoints,
        max_policy_entries: ebpf.max_policy_entries,
        tunnel_fast_path: ebpf.tunnel_fast_path,
        log_rate,
    })
}

/// It starts beside the agent, which would otherwise give up on its first row.
async fn once_running(options: seine_ovs::Options) -> Result<seine_ovs::Ovs, Error> {
    const GLANCE: Duration = Duration::from_millis(100);
    if let Err(error) = options.run_dir.check() {
        tracing::info!(%error, "waiting for Open vSwitch");
        while options.run_dir.check().is_err() {
            tokio::time::sleep(GLANCE).await;
        }
    }
    Ok(seine_ovs::Ovs::open(options)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_keeps_its_datapath_until_it_reboots() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("datapath");
        check_claim(&path, "datapath: ebpf").unwrap();
        fs::write(&path, "datapath: ebpf").unwrap();
        check_claim(&path, "datapath: ebpf").unwrap();
        let error = check_claim(&path, "datapath: ovs").unwrap_err().to_string();
        assert!(
            error.contains("datapath: ebpf") && error.contains("reboot"),
            "{error}"
        );
    }
}
