//! One lab, on the reference network, taken through everything that the library can do to it.
//!
//! Needs root, the lab's programs, and no other lab running.

use std::error::Error;
use std::fs;
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use seine_lab::{Host, IpFamily, Lab, Network, Node, Options, Target, image, wait_until};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

struct StopOnDrop;

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        let _ = Lab::stop();
    }
}

/// Whether a connection from `outside` to each of the Node's addresses is answered.
fn reachable(lab: &Lab, node: Node, limit: Duration) -> Outcome<Vec<bool>> {
    let mut answers = Vec::new();
    for address in lab.addresses(node)? {
        let listener = lab
            .namespace(node)?
            .run(|| TcpListener::bind((address, 0)))??;
        let address: SocketAddr = listener.local_addr()?;
        match lab
            .namespace(Host::Outside)?
            .run(|| TcpStream::connect_timeout(&address, limit))?
        {
            Err(error) if error.kind() == ErrorKind::TimedOut => answers.push(false),
            result => answers.push(result.map(|_| true)?),
        }
    }
    Ok(answers)
}

fn lab_cgroups(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let dirs = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    dirs.flat_map(|entry| match entry.file_name().to_str() {
        Some("seine-lab") => vec![entry.path()],
        _ => lab_cgroups(&entry.path()),
    })
    .collect()
}

#[test]
fn a_lab_survives_its_faults_and_leaves_nothing() -> Outcome {
    let (long, short) = (Duration::from_secs(30), Duration::from_millis(300));
    let options = Options {
        nodes: 1,
        network: Network::Reference,
        ip_family: IpFamily::Dual,
        ..Options::default()
    };
    let lab = Lab::start(&options)?;
    let _stop = StopOnDrop;
    assert!(matches!(
        Lab::start(&options),
        Err(seine_lab::Error::AlreadyRunning)
    ));

    let kubectl = Lab::open()?.kubectl();
    kubectl.run(["run", "box", "--image", image::TOOLBOX])?;
    kubectl.run(["wait", "--for=condition=Ready", "--timeout=2m", "pod/box"])?;
    let pod = kubectl.json(["get", "pod", "box"])?;
    let pod_ip = (pod["status"]["podIP"].as_str().ok_or("no Pod IP")?, 0);
    lab.namespace(Target::pod("default", "box"))?
        .run(|| TcpListener::bind(pod_ip))??;

    let node = lab.add_node()?;
    assert_eq!(lab.nodes(), [Node(1), Node(2)]);
    assert_eq!(
        lab.node_command(node, "uname")?.arg("-n").output()?.stdout,
        b"node2\n"
    );

    lab.cut(node)?;
    assert_eq!(reachable(&lab, node, short)?, [false, false]);
    lab.heal(node)?;
    wait_until("the Node to answer", long, || {
        reachable(&lab, node, short).is_ok_and(|answers| answers == [true, true])
    })?;

    lab.change_address(node)?;
    assert_eq!(lab.addresses(node)?[0].to_string(), "198.18.0.112");
    seine_lab::tour::run(&lab, |line| println!("{line}"))?;

    let root = lab.node_root(node)?;
    fs::write(root.join("run/note"), "")?;
    fs::write(root.join("var/note"), "")?;
    let mut sleeper = lab.namespace(node)?.command("sleep")?.arg("1000").spawn()?;
    lab.reboot(node)?;
    let root = lab.node_root(node)?;
    assert!(!root.join("run/note").exists() && root.join("var/note").exists());
    assert!(!sleeper.wait()?.success());
    assert_eq!(reachable(&lab, node, long)?, [true, true]);

    lab.remove_node(node)?;
    assert_eq!(
        kubectl.run(["get", "nodes", "--output=name"])?,
        "node/node1\n"
    );

    assert!(!lab_cgroups(Path::new("/sys/fs/cgroup")).is_empty());
    assert!(Lab::stop()?);
    assert_eq!(lab_cgroups(Path::new("/sys/fs/cgroup")), [] as [PathBuf; 0]);
    assert!(!lab.kubeconfig().exists());
    assert!(matches!(Lab::open(), Err(seine_lab::Error::NotRunning)));
    assert!(!Lab::stop()?);
    Ok(())
}
