//! The CNI commands, through the installed plugin and the live agent.

use std::fs;

use anyhow::Result;
use seine_e2e::Setup::{Dual, Ipv6};
use seine_e2e::{AWAY, Cluster, CniError, HOME, Plugin, Server, Suite, paths};
use serde_json::{Value, json};

pub fn register(suite: &mut Suite) {
    suite.shared(
        &[Dual],
        the_plugin_speaks_up_to_1_1_and_its_installed_config_asks_for_1_0,
    );
    suite.shared(
        &[Dual, Ipv6],
        add_gives_a_working_interface_in_every_version,
    );
    suite.shared(&[Dual], a_repeated_add_fails_and_changes_nothing);
    suite.shared(&[Dual], del_can_be_repeated_and_needs_no_namespace);
    suite.shared(&[Dual], a_late_del_spares_the_pods_newer_sandbox);
    suite.shared(&[Dual, Ipv6], check_finds_what_is_broken);
    suite.shared(&[Dual], gc_removes_only_this_networks_unlisted_attachments);
    suite.shared(&[Dual], status_succeeds_while_add_could);
    suite.shared(&[Dual], bad_requests_get_the_specs_codes);
}

fn the_plugin_speaks_up_to_1_1_and_its_installed_config_asks_for_1_0(
    cluster: &Cluster,
) -> Result<()> {
    let file = cluster
        .lab
        .node_root(HOME)?
        .join("etc/cni/net.d/10-seine.conflist");
    let config: Value = serde_json::from_slice(&fs::read(file)?)?;
    // From 1.1.0 on, a runtime would turn the Node NotReady while the agent is down.
    assert_eq!(config["cniVersion"], "1.0.0");
    assert_eq!(config.get("cniVersions"), None);
    let answer = Plugin::new(cluster, HOME, "1.1.0").call("VERSION", None, json!({}))?;
    let spoken = json!(["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"]);
    assert_eq!(answer["supportedVersions"], spoken);
    Ok(())
}

fn add_gives_a_working_interface_in_every_version(cluster: &Cluster) -> Result<()> {
    let cidrs = cluster.pod_cidrs(HOME)?;
    for version in ["0.3.1", "0.4.0", "1.0.0", "1.1.0"] {
        let plugin = Plugin::new(cluster, HOME, version);
        let sandbox = plugin.attached()?;
        // No wait: the network works when ADD returns.
        paths::between(cluster, &sandbox.stack, &cluster.far)?;

        let result = &sandbox.result;
        assert_eq!(result["cniVersion"], version);
        assert_eq!(sandbox.stack.addresses.len(), cidrs.len());
        for (index, cidr) in cidrs.iter().enumerate() {
            let ip = &result["ips"][index];
            assert!(cidr.contains(&sandbox.stack.addresses[index]), "{result}");
            assert_eq!(
                ip.get("version").is_some(),
                version.starts_with("0."),
                "{result}"
            );
            let interface =
                &result["interfaces"][serde_json::from_value::<usize>(ip["interface"].clone())?];
            assert_eq!(interface["name"], "eth0");
            assert_eq!(interface["sandbox"], sandbox.path);
        }
        plugin.del(&sandbox)?;
        assert!(!sandbox.has_interface()?);
    }
    Ok(())
}

fn a_repeated_add_fails_and_changes_nothing(cluster: &Cluster) -> Result<()> {
    let plugin = Plugin::new(cluster, HOME, "1.1.0");
    let mut sandbox = plugin.attached()?;
    assert_eq!(CniError::of(plugin.add(&mut sandbox))?.code, 101);
    plugin.check(&sandbox)?;
    paths::between(cluster, &sandbox.stack, &cluster.far)
}

fn del_can_be_repeated_and_needs_no_namespace(cluster: &Cluster) -> Result<()> {
    let plugin = Plugin::new(cluster, HOME, "1.1.0");
    plugin.del(&plugin.sandbox()?)?;
    let mut sandbox = plugin.attached()?;
    for path in ["", "/run/netns/gone", &sandbox.path.clone()] {
        sandbox.path = path.into();
        plugin.del(&sandbox)?;
        assert!(!sandbox.has_interface()?);
    }
    Ok(())
}

fn a_late_del_spares_the_pods_newer_sandbox(cluster: &Cluster) -> Result<()> {
    let plugin = Plugin::new(cluster, HOME, "1.1.0");
    let (mut old, new) = (plugin.attached()?, plugin.attached()?);
    plugin.del(&old)?;
    // A path such as /proc/PID/ns/net can come to name the newer one.
    old.path = new.path.clone();
    plugin.del(&old)?;
    assert!(!old.has_interface()?);
    plugin.check(&new)?;
    paths::between(cluster, &new.stack, &cluster.far)
}

fn check_finds_what_is_broken(cluster: &Cluster) -> Result<()> {
    let routes = if cluster.far.addresses[0].is_ipv4() {
        "-4"
    } else {
        "-6"
    };
    for (version, damage, detail) in [
        ("0.4.0", "ip address flush dev eth0", "lacks the address"),
        (
            "1.0.0",
            &format!("ip {routes} route delete default"),
            "default route",
        ),
        ("1.1.0", "ip link set eth0 down", "is down"),
        ("1.1.0", "ip link delete eth0", "is gone"),
    ] {
        let plugin = Plugin::new(cluster, AWAY, version);
        let sandbox = plugin.attached()?;
        plugin.check(&sandbox)?;
        sandbox.stack.run(damage)?;
        let error = CniError::of(plugin.check(&sandbox))?;
        assert!(
            error.code == 103 && error.details.contains(detail),
            "{damage}: {error}"
        );
        plugin.del(&sandbox)?;
        assert_eq!(CniError::of(plugin.check(&sandbox))?.code, 3);
    }
    Ok(())
}

fn gc_removes_only_this_networks_unlisted_attachments(cluster: &Cluster) -> Result<()> {
    let plugin = Plugin::new(cluster, HOME, "1.1.0");
    let (listed, unlisted) = (plugin.attached()?, plugin.attached()?);
    plugin.call("GC", None, json!({}))?;
    assert!(unlisted.has_interface()?, "GC with no list removed one");

    let valid = json!([{"containerID": listed.id, "ifname": "eth0"}]);
    plugin.call("GC", None, json!({"cni.dev/valid-attachments": valid}))?;
    assert!(!unlisted.has_interface()?);
    assert_eq!(CniError::of(plugin.check(&unlisted))?.code, 3);
    listed.stack.reaches(&Server::start(&cluster.near)?)
}

fn status_succeeds_while_add_could(cluster: &Cluster) -> Result<()> {
    Plugin::new(cluster, HOME, "1.1.0").status()
}

fn bad_requests_get_the_specs_codes(cluster: &Cluster) -> Result<()> {
    let plugin = Plugin::new(cluster, HOME, "1.1.0");
    let mut sandbox = plugin.sandbox()?;
    for (command, config, code) in [
        ("ADD", json!({"cniVersion": "0.2.0"}), 1),
        ("CHECK", json!({"cniVersion": "0.3.1"}), 1),
        ("GC", json!({"cniVersion": "1.0.0"}), 1),
        ("ADD", json!({"ipam": {"type": "host-local"}}), 2),
        ("PLUG", json!({}), 4),
        ("ADD", json!({"name": 5}), 6),
        ("CHECK", json!({}), 7),
    ] {
        let error = CniError::of(plugin.call(command, Some(&sandbox), config.clone()))?;
        assert_eq!(error.code, code, "{command} with {config}: {error}");
    }
    for (path, code) in [
        ("/run/netns/gone", 3),
        ("/etc/hosts", 4),
        ("/proc/1/ns/net", 4),
    ] {
        sandbox.path = path.into();
        assert_eq!(CniError::of(plugin.add(&mut sandbox))?.code, code, "{path}");
    }
    assert!(!sandbox.has_interface()?);
    Ok(())
}
