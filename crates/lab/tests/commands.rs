//! The `seine-lab` command as a newcomer meets it: copied out of the checkout, with its defaults.
//!
//! Needs root, the lab's programs, a built `seine`, and no other lab running.

use std::collections::BTreeSet;
use std::error::Error;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Output, Stdio};

use tempfile::TempDir;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

struct Installed(TempDir);

impl Installed {
    fn with(programs: &[&str]) -> Outcome<Self> {
        let folder = TempDir::new()?;
        for program in programs {
            let built = Path::new(env!("CARGO_BIN_EXE_seine-lab")).with_file_name(program);
            fs::copy(&built, folder.path().join(program))
                .map_err(|error| format!("{}: {error}", built.display()))?;
        }
        Ok(Self(folder))
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(self.0.path().join("seine-lab"));
        command.args(args).current_dir(self.0.path());
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    fn feed(&self, args: &[&str], input: &str) -> Outcome<Output> {
        let mut child = self.command(args).spawn()?;
        child
            .stdin
            .take()
            .ok_or("no stdin")?
            .write_all(input.as_bytes())?;
        Ok(child.wait_with_output()?)
    }

    /// What a command that must succeed prints.
    fn run(&self, args: &[&str]) -> Outcome<String> {
        let output = self.feed(args, "")?;
        let (said, complaints) = (output.stdout, String::from_utf8(output.stderr)?);
        let said = String::from_utf8(said)?;
        // The cause comes first, since a timeline of chaos is long.
        let causes = said.lines().filter(|line| line.starts_with("FAIL"));
        let cause = causes.chain(complaints.lines().last()).next();
        assert!(
            output.status.success(),
            "{args:?}: {cause:?}\n{complaints}\n{said}"
        );
        Ok(said)
    }

    /// What a command that must fail complains of.
    fn refusal(&self, args: &[&str]) -> Outcome<String> {
        let output = self.feed(args, "")?;
        assert_eq!(output.status.code(), Some(1), "{args:?}: {output:?}");
        Ok(String::from_utf8(output.stderr)?)
    }
}

impl Drop for Installed {
    fn drop(&mut self) {
        let _ = self.feed(&["down"], "");
    }
}

/// The processes in the lab's cgroups, and the machine's own mounts and links.
fn traces() -> Outcome<BTreeSet<String>> {
    let mut traces: BTreeSet<_> = fs::read_to_string("/proc/self/mounts")?
        .lines()
        .map(str::to_owned)
        .collect();
    for link in fs::read_dir("/sys/class/net")? {
        traces.insert(link?.path().display().to_string());
    }
    for process in fs::read_dir("/proc")? {
        let process = process?.path();
        let living = fs::read(process.join("cmdline")).is_ok_and(|line| !line.is_empty());
        if living
            && fs::read_to_string(process.join("cgroup"))
                .is_ok_and(|groups| groups.contains("/seine-lab"))
        {
            traces.insert(process.display().to_string());
        }
    }
    Ok(traces)
}

/// One test, because there is one lab to a machine.
#[test]
fn the_commands_work_outside_the_checkout() -> Outcome {
    let before = traces()?;
    let alone = Installed::with(&["seine-lab"])?;
    let complaint = alone.refusal(&["up"])?;
    assert!(
        complaint.contains("cargo"),
        "it should say how to get seine: {complaint}"
    );
    drop(alone);

    let lab = Installed::with(&["seine", "seine-cni", "seine-lab"])?;
    assert!(lab.refusal(&["tour"])?.contains("seine-lab up"));
    down_clears_an_up_that_was_killed(&lab, &before)?;

    assert!(lab.run(&["up"])?.contains("seine-lab tour"));
    assert_eq!(
        lab.run(&["kubectl", "get", "nodes", "-o", "name"])?,
        "node/node1\nnode/node2\nnode/node3\n"
    );
    let tour = lab.run(&["tour"])?;
    assert!(
        tour.contains("ClusterIP")
            && tour.contains("NodePort, Local")
            && tour.contains("NodePortLocal")
            && tour.contains("Policy blocks")
            && tour.contains("Egress failover")
            && tour.lines().all(|line| line.starts_with("ok")),
        "{tour}"
    );
    streams_and_exit_status_pass_through(&lab)?;
    let chaos = lab.run(&["chaos", "--seed=1", "--minutes=0.7"])?;
    assert!(chaos.contains("Every check held"), "{chaos}");

    let kubeconfig = fs::read_to_string(lab.run(&["kubeconfig"])?.trim())?;
    assert!(kubeconfig.contains("https://127.0.0.1:"), "{kubeconfig}");
    only_the_image_variant_has_open_vswitch(&lab)?;

    assert_ne!(traces()?, before);
    lab.run(&["down"])?;
    assert_eq!(traces()?, before);
    Ok(())
}

/// An image's manifest, and the names in its layer of the machine's files.
fn image_listing(lab: &Installed, options: &[&str]) -> Outcome<String> {
    lab.run(&[&["image", "-o", "seine.tar"], options].concat())?;
    let folder = TempDir::new()?;
    tar::Archive::new(fs::File::open(lab.0.path().join("seine.tar"))?).unpack(&folder)?;
    assert!(folder.path().join("oci-layout").exists());
    let mut listing = fs::read_to_string(folder.path().join("manifest.json"))?;
    let manifest: serde_json::Value = serde_json::from_str(&listing)?;
    let system = manifest[0]["Layers"][0].as_str().ok_or("no layer")?;
    let mut tar = Command::new("tar");
    let names = tar.arg("-tzf").arg(folder.path().join(system)).output()?;
    listing.push_str(&String::from_utf8(names.stdout)?);
    Ok(listing)
}

fn only_the_image_variant_has_open_vswitch(lab: &Installed) -> Outcome {
    let plain = image_listing(lab, &[])?;
    assert!(
        plain.contains("bin/nft\n") && !plain.contains("ovs"),
        "{plain}"
    );
    let variant = image_listing(lab, &["--datapath=ovs"])?;
    for part in [
        "-ovs\"",
        "bin/nft\n",
        "bin/ovs-vswitchd\n",
        "vswitch.ovsschema\n",
    ] {
        assert!(variant.contains(part), "no {part} in {variant}");
    }
    if Path::new("/etc/debian_version").exists() {
        assert!(plain.contains("nftables/copyright"), "{plain}");
        assert!(
            variant.contains("openvswitch-switch/copyright"),
            "{variant}"
        );
    }
    Ok(())
}

fn down_clears_an_up_that_was_killed(lab: &Installed, before: &BTreeSet<String>) -> Outcome {
    let mut up = lab.command(&["up"]).spawn()?;
    let mut stages = BufReader::new(up.stdout.take().ok_or("no stdout")?)
        .lines()
        .map_while(Result::ok);
    assert!(stages.any(|stage| stage.contains("API server is ready")));
    up.kill()?;
    up.wait()?;
    assert_ne!(traces()?, *before);
    lab.run(&["down"])?;
    assert_eq!(traces()?, *before);
    Ok(())
}

fn streams_and_exit_status_pass_through(lab: &Installed) -> Outcome {
    let script = "cat; ip -brief address show eth0 >&2; exit 7";
    let output = lab.feed(&["exec", "outside", "--", "sh", "-c", script], "hello")?;
    assert_eq!(
        (output.status.code(), output.stdout.as_slice()),
        (Some(7), &b"hello"[..])
    );
    assert!(String::from_utf8(output.stderr)?.contains("198.18.0.100/"));

    let manifest = r#"{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "piped"}}"#;
    assert_eq!(
        lab.feed(&["kubectl", "create", "-f", "-"], manifest)?
            .stdout,
        b"namespace/piped created\n"
    );
    assert!(
        lab.refusal(&["kubectl", "get", "namespace", "absent"])?
            .contains("NotFound")
    );
    Ok(())
}
