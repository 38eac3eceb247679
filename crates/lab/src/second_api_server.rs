//! A second kube-apiserver on the same etcd, for showing that clients move between two.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use hyper::Request;
use nix::sys::signal::{Signal, kill};

use crate::error::Context;
use crate::init::PROGRAMS;
use crate::machine::Machine;
use crate::pki::{ADMIN, Authority};
use crate::wait::PATIENCE;
use crate::{Error, Host, Lab, Result, api, control_plane, files, wait_for};

/// A link to kube-apiserver, so that init and the lab tell the two processes apart.
const PROGRAM: &str = "second-api";
/// The first server has its own port at every address.
const PORT: u16 = 6444;

/// It runs on the control plane's host until it is dropped, at an address of its own, which is the
/// only name in its certificate. Kubernetes' own programs do not use it.
pub struct SecondApiServer {
    lab: Lab,
    address: IpAddr,
    more_flags: Vec<String>,
}

impl Lab {
    /// The first API server, as the lab's hosts reach it.
    pub fn api_server_url(&self) -> String {
        self.options.ip_family.api_url()
    }
}

impl SecondApiServer {
    /// Returns when it is ready. There can be one at a time.
    pub fn start(lab: &Lab) -> Result<Self> {
        Self::start_with(lab, &[])
    }

    /// The same, with more of kube-apiserver's flags.
    pub fn start_with(lab: &Lab, flags: &[&str]) -> Result<Self> {
        let address: IpAddr = lab.options.ip_family.pick(
            Ipv4Addr::new(198, 18, 0, 1).into(),
            Ipv6Addr::new(0xfd5e, 0, 0, 0x18, 0, 0, 0, 1).into(),
        )[0];
        let host = lab.machine(Host::ControlPlane);
        // Deprecated, so that the host never dials from it.
        let options = if address.is_ipv6() {
            "nodad preferred_lft 0"
        } else {
            ""
        };
        let add = format!("address add {address} dev eth0 {options}");
        host.namespace()?.ip(&add)?;
        let lab = lab.clone();
        let more_flags = flags.iter().map(ToString::to_string).collect();
        let server = Self {
            lab,
            address,
            more_flags,
        };

        let (dir, names) = (host.disk("etc/kubernetes"), vec![address.to_string()]);
        Authority::load(server.lab.site)?.issue(&dir, PROGRAM, &ADMIN, names)?;
        let link = host.disk(PROGRAMS).join(PROGRAM);
        if !link.is_symlink() {
            files::symlink("kube-apiserver", &link)?;
        }
        server.run()?;
        Ok(server)
    }

    pub fn url(&self) -> String {
        format!("https://{}", SocketAddr::new(self.address, PORT))
    }

    /// Starts it again after [`Self::kill`], and returns when it is ready.
    pub fn run(&self) -> Result<()> {
        // Of two equal flags, the later one counts.
        let mut flags = control_plane::api_server_flags(&self.lab);
        flags.extend([
            format!("--bind-address={}", self.address),
            format!("--secure-port={PORT}"),
            format!("--tls-cert-file=/etc/kubernetes/{PROGRAM}.crt"),
            format!("--tls-private-key-file=/etc/kubernetes/{PROGRAM}.key"),
            // The `kubernetes` Service stays the first server's.
            "--endpoint-reconciler-type=none".into(),
            "--shutdown-delay-duration=10m".into(),
        ]);
        flags.extend(self.more_flags.clone());
        self.host().start(PROGRAM, &flags)?;
        wait_for("the second API server", PATIENCE, || self.check_ready())
            .map_err(|error| Error::Failed(format!("{error}{}", self.host().log(PROGRAM))))
    }

    /// Its connections are closed, and new ones refused.
    pub fn kill(&self) -> Result<()> {
        self.host().stop(PROGRAM)
    }

    /// It turns unready and goes on serving, as in the first stage of a graceful shutdown.
    pub fn drain(&self) -> Result<()> {
        self.signal(Signal::SIGTERM)
    }

    /// Stops the process where it is. Its kernel keeps its connections, and accepts more.
    pub fn freeze(&self) -> Result<()> {
        self.signal(Signal::SIGSTOP)
    }

    pub fn thaw(&self) -> Result<()> {
        self.signal(Signal::SIGCONT)
    }

    /// Silently drops all that it sends. It still acts on requests in open connections.
    pub fn cut(&self) -> Result<()> {
        let rules = format!(
            "table inet second_api {{\n chain output {{\n type filter hook output priority 0\n \
             tcp sport {PORT} drop\n }}\n}}\n"
        );
        self.nft(&rules)
    }

    /// Undoes [`Self::cut`], if there was one.
    pub fn heal(&self) -> Result<()> {
        self.nft("add table inet second_api\ndelete table inet second_api\n")
    }

    fn nft(&self, script: &str) -> Result<()> {
        self.host().namespace()?.feed("nft", &["-f", "-"], script)
    }

    fn host(&self) -> Machine {
        self.lab.machine(Host::ControlPlane)
    }

    fn signal(&self, signal: Signal) -> Result<()> {
        kill(self.host().pid_of(PROGRAM)?, signal).could_not("signal the second API server")
    }

    fn check_ready(&self) -> Result<()> {
        let ask = async {
            let (kubeconfig, urls) = (self.lab.kubeconfig(), [self.url()]);
            let client = seine_kubernetes::connect(Some(&kubeconfig), &urls).await;
            let client = client.could_not("read the kubeconfig")?;
            let request = Request::get("/readyz").body(Vec::new());
            let answer = client.request_text(request.could_not("make a request")?);
            let answer = tokio::time::timeout(api::TIMEOUT, answer).await;
            answer.could_not("GET /readyz")?.could_not("GET /readyz")?;
            Ok(())
        };
        self.host()
            .namespace()?
            .run(|| api::runtime()?.block_on(ask))?
    }
}

impl Drop for SecondApiServer {
    fn drop(&mut self) {
        // It may have been killed, or the whole lab stopped.
        let _ = self.kill();
        let _ = self.heal();
        let delete = format!("address flush dev eth0 to {}", self.address);
        let _ = self.host().namespace().and_then(|host| host.ip(&delete));
    }
}
