//! A Pod's address is its own, and every address comes back, whatever happens to the agent.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Result, ensure};
use seine_e2e::Setup::SmallRange;
use seine_e2e::{
    AWAY, Cluster, CniError, Plugin, PodSpec, Sandbox, Server, Stack, Suite, eventually, paths,
};

/// Of a /28: all but the network, the gateway, the broadcast address and the Pod `far`.
pub const FREE: usize = 12;

pub fn register(suite: &mut Suite) {
    suite
        .alone(&[SmallRange], a_freed_address_is_the_last_to_be_used_again)
        .extended();
    suite.alone(&[SmallRange], an_add_that_fails_halfway_leaves_nothing);
    suite.alone(
        &[SmallRange],
        killing_the_agent_during_churn_neither_doubles_nor_leaks_an_address,
    );
    suite
        .last(&[SmallRange], a_damaged_record_is_rebuilt_from_the_kernel)
        .extended();
}

/// Takes every free address, checks that they are distinct and work, and gives them back.
fn fill_the_range(cluster: &Cluster) -> Result<()> {
    let plugin = Plugin::new(cluster, AWAY, "1.1.0");
    let sandboxes = (0..FREE).map(|_| plugin.attached());
    let sandboxes = sandboxes.collect::<Result<Vec<_>>>()?;
    let held = Held::default();
    for stack in sandboxes
        .iter()
        .map(|sandbox| &sandbox.stack)
        .chain([&cluster.far])
    {
        held.take(stack)?;
        cluster.client.reaches(&Server::start(stack)?)?;
    }
    assert_eq!(CniError::of(plugin.attached())?.code, 100);
    assert_eq!(CniError::of(plugin.status())?.code, 50);
    sandboxes
        .iter()
        .try_for_each(|sandbox| plugin.del(sandbox))?;
    plugin.status()
}

#[derive(Default)]
struct Held(Mutex<BTreeSet<IpAddr>>);

impl Held {
    fn take(&self, stack: &Stack) -> Result<()> {
        let mut held = self.0.lock().expect("no holder panics");
        for &address in &stack.addresses {
            ensure!(held.insert(address), "{address} is held twice");
        }
        Ok(())
    }

    fn release(&self, stack: &Stack) {
        let mut held = self.0.lock().expect("no holder panics");
        held.retain(|address| !stack.addresses.contains(address));
    }
}

fn a_freed_address_is_the_last_to_be_used_again(cluster: &Cluster) -> Result<()> {
    let plugin = Plugin::new(cluster, AWAY, "1.1.0");
    let seen = Held::default();
    for round in 0..FREE {
        if round == FREE / 2 {
            cluster.agent(AWAY).restart()?;
        }
        let sandbox = plugin.attached()?;
        seen.take(&sandbox.stack)?;
        plugin.del(&sandbox)?;
    }
    Ok(())
}

fn an_add_that_fails_halfway_leaves_nothing(cluster: &Cluster) -> Result<()> {
    let plugin = Plugin::new(cluster, AWAY, "1.1.0");
    let node = cluster.node(AWAY)?;
    let veths = || anyhow::Ok(node.run("ip -oneline link show type veth")?.lines().count());
    let before = veths()?;

    // This one fails once its addresses are recorded.
    let mut taken = plugin.sandbox()?;
    taken
        .stack
        .run("ip link add eth0 type veth peer name other")?;
    // This one has its veth and an address by the time that no metric is left for its route.
    let mut routed = plugin.sandbox()?;
    routed.stack.run("ip link set lo up")?;
    for metric in 0..16 {
        routed
            .stack
            .run(&format!("ip route add blackhole default metric {metric}"))?;
    }
    for (sandbox, cause) in [(&mut taken, "eth0"), (&mut routed, "default route")] {
        let error = CniError::of(plugin.add(sandbox))?;
        assert!(
            error.code == 102 && error.details.contains(cause),
            "{error}"
        );
    }
    assert!(!routed.has_interface()?);
    assert_eq!(veths()?, before);

    fill_the_range(cluster)?;
    plugin.del(&taken)?;
    assert!(
        taken.has_interface()?,
        "DEL removed an interface that is not Seine's"
    );
    cluster.agent(AWAY).settle()
}

fn killing_the_agent_during_churn_neither_doubles_nor_leaks_an_address(
    cluster: &Cluster,
) -> Result<()> {
    let (held, done) = (Held::default(), AtomicBool::new(false));
    held.take(&cluster.far)?;
    let server = Server::start(&cluster.far)?;

    // The plugin is called directly to keep the agent busy enough that a kill meets a request.
    let by_plugin = || {
        let plugin = Plugin::new(cluster, AWAY, "1.1.0");
        let del = |sandbox: &Sandbox| eventually("DEL", || plugin.del(sandbox));
        let mut sandboxes = [plugin.sandbox()?, plugin.sandbox()?];
        while !done.load(Ordering::Relaxed) {
            for sandbox in &mut sandboxes {
                held.release(&sandbox.stack);
                sandbox.stack.addresses.clear();
                del(sandbox)?;
                match plugin.add(sandbox) {
                    Ok(()) => {
                        held.take(&sandbox.stack)?;
                        sandbox.stack.reaches_as(&server, &sandbox.stack)?;
                    }
                    added => assert_eq!(CniError::of(added)?.code, 11),
                }
            }
        }
        sandboxes.iter().try_for_each(|sandbox| {
            held.release(&sandbox.stack);
            del(sandbox)
        })
    };
    let by_kubelet = || {
        while !done.load(Ordering::Relaxed) {
            let [pod] = cluster.pods([PodSpec::new("churn", AWAY)])?;
            held.take(&pod)?;
            pod.reaches_as(&server, &pod)?;
            held.release(&pod);
            cluster.kubectl(&format!("delete pod {} --timeout=60s", pod.name))?;
        }
        anyhow::Ok(())
    };
    thread::scope(|scope| {
        let mut workers = vec![scope.spawn(by_kubelet)];
        workers.extend((0..3).map(|_| scope.spawn(by_plugin)));
        let killed = (0..6).try_for_each(|_| {
            thread::sleep(Duration::from_millis(fastrand::u64(..800)));
            cluster.agent(AWAY).kill()
        });
        done.store(true, Ordering::Relaxed);
        let mut results = workers.into_iter().map(|worker| worker.join());
        killed.and(results.try_for_each(|result| result.expect("a worker failed")))
    })?;
    cluster.agent(AWAY).settle()?;
    fill_the_range(cluster)
}

fn a_damaged_record_is_rebuilt_from_the_kernel(cluster: &Cluster) -> Result<()> {
    let (agent, plugin) = (cluster.agent(AWAY), Plugin::new(cluster, AWAY, "1.1.0"));
    let sandbox = plugin.attached()?;
    let file = cluster.lab.node_root(AWAY)?.join("var/lib/seine/pods.json");
    let whole = fs::read(&file)?;
    let half = &whole[..whole.len() / 2];
    seine_e2e::without_loss(cluster, || {
        agent.freeze()?;
        fs::write(&file, half)?;
        agent.restart()
    })?;
    assert_eq!(fs::read(file.with_extension("json.damaged"))?, half);
    assert!(agent.log().contains("pods.json.damaged"));

    paths::between(cluster, &sandbox.stack, &cluster.client)?;
    plugin.check(&sandbox)?;
    plugin.del(&sandbox)?;
    assert!(!sandbox.has_interface()?);
    fill_the_range(cluster)
}
