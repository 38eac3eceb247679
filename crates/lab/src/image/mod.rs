//! Container images, written without Docker from the programs on this machine.
//!
//! The same files always give the same bytes.

mod archive;
mod layer;
mod name;
mod notices;

use std::env::consts::ARCH;
use std::path::{Path, PathBuf};

use serde_json::json;

use self::layer::Layer;
use self::name::Name;
use crate::{Datapath, Error, Result, files, process, tools};

/// The image for test Pods: busybox, with a default command that sleeps until SIGTERM.
pub const TOOLBOX: &str = "lab.local/toolbox:1";

pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");
const PATH: &str = "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

const OVS_SCHEMA: &str = "share/openvswitch/vswitch.ovsschema";

/// nft looks protocol names up here.
const PROTOCOLS: &str = "ip 0\nicmp 1\ntcp 6\nudp 17\nipv6 41\nipv6-icmp 58\nsctp 132\n";

/// Seine's image as an OCI archive, named `name` or else `seine:VERSION`. For Open vSwitch it is
/// the variant that has the switch too, whose default tag is `VERSION-ovs`.
///
/// `binaries` is as in [`Options`](crate::Options).
pub fn seine(datapath: Datapath, binaries: Option<&Path>, name: Option<&str>) -> Result<Vec<u8>> {
    let tag = match datapath {
        Datapath::Ebpf => VERSION.into(),
        Datapath::Ovs => format!("{VERSION}-ovs"),
    };
    let name = Name::parse(name.unwrap_or("seine"), &tag)?;
    // The two layers change at different rates, so a registry stores the first one once.
    let (mut system, mut own) = (Layer::default(), Layer::default());
    for program in ["seine", "seine-cni"] {
        let source = tools::own_binary(binaries, program)?;
        own.copy(&source, format!("/usr/local/bin/{program}"))?;
        system.add_libraries_of(&source)?;
    }
    system.add_program(&tools::find("nft")?, "/usr/sbin/nft")?;
    for backend in ["nft", "legacy"] {
        let multi = format!("xtables-{backend}-multi");
        system.add_program(
            &tools::find(&format!("iptables-{backend}"))?,
            format!("/usr/sbin/{multi}"),
        )?;
        system.link(&multi, format!("/usr/sbin/iptables-{backend}"));
        system.link(&multi, format!("/usr/sbin/ip6tables-{backend}"));
    }
    let extensions = xtables_extensions()?;
    for extension in ["libxt_standard.so", "libxt_comment.so"] {
        system.add_program(
            &extensions.join(extension),
            format!("/usr/lib/xtables/{extension}"),
        )?;
    }
    system.text("/etc/protocols", PROTOCOLS);
    if datapath == Datapath::Ovs {
        add_open_vswitch(&mut system)?;
    }
    notices::add(&mut system)?;

    let config = json!({
        "Entrypoint": ["/usr/local/bin/seine"],
        "Env": [PATH, "XTABLES_LIBDIR=/usr/lib/xtables"],
        "Labels": {
            "org.opencontainers.image.title": "Seine",
            "org.opencontainers.image.version": VERSION,
        },
    });
    archive::write(&name, &config, &[system, own])
}

fn add_open_vswitch(layer: &mut Layer) -> Result<()> {
    for program in tools::OPEN_VSWITCH {
        layer.add_program(&tools::find(program)?, format!("/usr/bin/{program}"))?;
    }
    // Beside the programs, wherever they are installed.
    let server = tools::find("ovsdb-server")?;
    let prefixes = server
        .ancestors()
        .nth(2)
        .into_iter()
        .chain([Path::new("/usr")]);
    let mut schemas = prefixes.map(|prefix| prefix.join(OVS_SCHEMA));
    let schema = schemas.find(|schema| schema.is_file());
    let schema = schema.ok_or_else(|| Error::Missing(vec!["vswitch.ovsschema".into()]))?;
    layer.data(&Path::new("/usr").join(OVS_SCHEMA), files::read(schema)?);
    Ok(())
}

fn xtables_extensions() -> Result<PathBuf> {
    [
        &format!("/usr/lib/{ARCH}-linux-gnu"),
        "/usr/lib64",
        "/usr/lib",
    ]
    .into_iter()
    .map(|dir| Path::new(dir).join("xtables"))
    .find(|dir| dir.join("libxt_standard.so").exists())
    .ok_or_else(|| Error::Missing(vec!["iptables' extensions".into()]))
}

/// [`TOOLBOX`], which is also every Pod's sandbox.
pub(crate) fn toolbox() -> Result<Vec<u8>> {
    let mut layer = Layer::default();
    layer.add_program(&tools::find("busybox")?, "/bin/busybox")?;
    let applets = process::run(tools::command("busybox")?.arg("--list"), "")?;
    for applet in applets.lines().filter(|&applet| applet != "busybox") {
        layer.link("busybox", format!("/bin/{applet}"));
    }
    layer.text(
        "/etc/passwd",
        "root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n",
    );
    layer.text("/etc/group", "root:x:0:\nnogroup:x:65534:\n");
    // PID 1 gets no signal that it does not handle, and a shell handles one only in `wait`.
    let sleep = "trap 'exit 0' TERM INT; while :; do sleep 86400 & wait; done";
    let config = json!({"Cmd": ["/bin/sh", "-c", sleep], "Env": [PATH]});
    archive::write(&Name::parse(TOOLBOX, VERSION)?, &config, &[layer])
}
