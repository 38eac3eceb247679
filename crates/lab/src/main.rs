//! The `seine-lab` command.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::{Args, Parser, Subcommand, value_parser};
use seine_lab::{
    Datapath, Host, IpFamily, KubeProxy, Lab, Network, Node, Options, Target, bench, chaos,
};

/// A real Kubernetes cluster with Seine, on one machine. Needs root, and no Docker.
#[derive(Parser)]
#[command(name = "seine-lab", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Install the programs that the lab needs
    Setup,
    /// Start the cluster and install Seine
    Up(Up),
    /// Show each feature working
    Tour,
    /// Run kubectl as the administrator
    #[command(disable_help_flag = true)]
    Kubectl {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Print the path of a kubeconfig that works from this machine
    Kubeconfig,
    /// Run one of this machine's programs in the network of a host or a Pod
    Exec {
        /// node1 and so on, outside, control-plane, or pod/NAMESPACE/NAME
        target: Target,
        program: OsString,
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Silently drop all of a host's traffic
    Cut { host: Host },
    /// Restore a host's traffic
    Heal { host: Host },
    /// Restart a Node, keeping only its disk
    Reboot { node: Node },
    /// Write Seine's image as an OCI archive
    Image {
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
        /// With ovs, the variant that has Open vSwitch too
        #[arg(long, default_value = "ebpf")]
        datapath: Datapath,
        /// The image's name [default: seine:VERSION, or seine:VERSION-ovs]
        #[arg(long, value_name = "NAME")]
        tag: Option<String>,
    },
    /// Run a benchmark, on the running lab or on one of its own
    Bench {
        /// The datapath to measure [default: the running lab's, or ebpf]
        #[arg(long, global = true)]
        datapath: Option<Datapath>,
        #[command(subcommand)]
        name: Benchmark,
        /// Print the results, with every round, as JSON
        #[arg(long, global = true)]
        json: bool,
    },
    /// Do faults at random to the running lab, under churn, and check that Seine holds
    Chaos {
        /// It fixes the faults and the churn
        #[arg(long, value_name = "N", default_value_t = 1)]
        seed: u64,
        /// How long to begin new rounds of faults
        #[arg(long, value_name = "M", default_value = "2", value_parser = minutes)]
        minutes: Duration,
        /// Print the figures as JSON
        #[arg(long)]
        json: bool,
    },
    /// Draw what `bench --json` printed as an SVG chart
    Chart {
        report: PathBuf,
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
    },
    /// Remove the lab, or what is left of one
    Down,
    #[command(hide = true)]
    Boot { dir: PathBuf },
    #[command(hide = true)]
    Init { dir: PathBuf },
}

#[derive(Args)]
struct Up {
    /// How many Nodes to start
    #[arg(long, value_name = "N", default_value_t = Options::default().nodes)]
    nodes: u8,
    /// Seine's datapath
    #[arg(long, default_value = "ebpf")]
    datapath: Datapath,
    /// The addresses of hosts, Pods and Services
    #[arg(long, value_name = "FAMILY", default_value = "ipv4")]
    ip_family: IpFamily,
    /// kube-proxy's mode; off turns on proxyAll [default: off, or iptables on the reference network]
    #[arg(long, value_name = "MODE")]
    kube_proxy: Option<KubeProxy>,
    /// The Pod network
    #[arg(long, default_value = "seine")]
    network: Network,
    /// A Helm value; may repeat
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// The MTU of the link between the hosts
    #[arg(long, value_name = "N", default_value_t = Options::default().mtu)]
    mtu: u16,
    /// The prefix length of each Node's IPv4 Pod CIDR
    #[arg(long, value_name = "N", default_value_t = Options::default().pod_cidr_bits)]
    pod_cidr_bits: u8,
    /// If the lab fails to start, leave it in place to look into
    #[arg(long)]
    keep_failed: bool,
}

#[derive(Subcommand)]
enum Benchmark {
    /// Seine against the reference network and a bare veth pair
    Datapath,
    /// Seine against kube-proxy with many Services, and with a tenth of them
    Services {
        #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = value_parser!(u16).range(100..=30_000))]
        services: u16,
    },
    /// CNI ADD and DEL, against the bridge plugin
    Pods,
    /// One controller and many simulated agents, and a tenth of them
    Fanout {
        #[arg(long, value_name = "N", default_value_t = 1000, value_parser = value_parser!(u16).range(10..=10_000))]
        agents: u16,
    },
    /// The time from a write to Realized, and the connection rate under 10,000 rules
    Policy,
    /// The policy computation for a large cluster, and for a tenth of it, in this process
    Controller {
        /// Each has four Pods and three policies
        #[arg(long, value_name = "N", default_value_t = 25_000, value_parser = value_parser!(u32).range(2500..=1_000_000))]
        namespaces: u32,
    },
    /// An idle agent's memory and CPU, and the size of the image
    Footprint,
    /// The gap in a Pod's traffic when the Node that holds its Egress IP is cut
    Failover {
        /// How long to keep every core busy afterwards; 0 skips that
        #[arg(long, value_name = "SECONDS", default_value_t = 300)]
        saturate: u64,
    },
}

fn minutes(text: &str) -> Result<Duration, &'static str> {
    let time =
        (text.parse::<f64>().ok()).and_then(|it| Duration::try_from_secs_f64(it * 60.0).ok());
    time.filter(|it| !it.is_zero())
        .ok_or("write a number above zero, such as 30 or 0.5")
}

fn main() -> ExitCode {
    match run(Cli::parse().command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("seine-lab: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Setup => seine_lab::setup()?,
        Command::Up(flags) => up(flags)?,
        Command::Tour => seine_lab::tour::run(&Lab::open()?, say)?,
        Command::Kubectl { .. } => {
            // Not clap's copy, which may have lost a `--`.
            let error = Lab::open()?
                .kubectl()
                .command()?
                .args(env::args_os().skip(2))
                .exec();
            return Err(error).context("could not run kubectl");
        }
        Command::Kubeconfig => say(&Lab::open()?.kubeconfig().to_string_lossy()),
        Command::Exec {
            target,
            program,
            args,
        } => {
            let error = Lab::open()?
                .namespace(target)?
                .command(&program)?
                .args(args)
                .exec();
            return Err(error).context(format!("could not run {}", program.display()));
        }
        Command::Cut { host } => Lab::open()?.cut(host)?,
        Command::Heal { host } => Lab::open()?.heal(host)?,
        Command::Reboot { node } => Lab::open()?.reboot(node)?,
        Command::Image {
            output,
            datapath,
            tag,
        } => {
            let archive = seine_lab::image::seine(datapath, None, tag.as_deref())?;
            write(&output, &archive)?;
        }
        Command::Bench {
            datapath,
            name,
            json,
        } => {
            let progress = |stage: &str| eprintln!("{stage}");
            let report = match name {
                Benchmark::Datapath => bench::datapath::run(datapath, progress),
                Benchmark::Services { services } => {
                    bench::services::run(datapath, services, progress)
                }
                Benchmark::Pods => bench::pods::run(datapath, progress),
                Benchmark::Policy => bench::policy::run(datapath, progress),
                Benchmark::Footprint => bench::footprint::run(datapath, progress),
                Benchmark::Controller { namespaces } => {
                    bench::controller::run(namespaces, progress)
                }
                Benchmark::Fanout { agents } => bench::fanout::run(datapath, agents, progress),
                Benchmark::Failover { saturate } => {
                    bench::failover::run(datapath, Duration::from_secs(saturate), progress)
                }
            }?;
            say(&match json {
                true => serde_json::to_string(&report)?,
                false => report.to_string(),
            });
        }
        Command::Chaos {
            seed,
            minutes,
            json,
        } => {
            let report = chaos::run(&Lab::open()?, seed, minutes, &|line| eprintln!("{line}"))?;
            say(&match json {
                true => serde_json::to_string(&report)?,
                false => report.to_string(),
            });
            ensure!(
                report.failures.is_empty(),
                "a check failed, with --seed {seed}"
            );
        }
        Command::Chart { report, output } => {
            let unreadable = || format!("could not read a report from {}", report.display());
            let json = fs::read(&report).with_context(unreadable)?;
            let report: bench::Report = serde_json::from_slice(&json).with_context(unreadable)?;
            write(&output, report.to_svg().as_bytes())?;
        }
        Command::Down => say(if Lab::stop()? {
            "The lab is down."
        } else {
            "No lab was running."
        }),
        Command::Boot { dir } => seine_lab::init::boot(&dir)?,
        Command::Init { dir } => seine_lab::init::init(&dir)?,
    }
    Ok(())
}

/// Prints a line. A reader that has gone away does not stop the work halfway.
fn say(line: &str) {
    let _ = writeln!(io::stdout(), "{line}");
}

fn write(path: &Path, content: &[u8]) -> Result<()> {
    fs::write(path, content).with_context(|| format!("could not write {}", path.display()))
}

fn up(flags: Up) -> Result<()> {
    let options = Options {
        nodes: flags.nodes,
        datapath: flags.datapath,
        ip_family: flags.ip_family,
        kube_proxy: flags.kube_proxy.unwrap_or(match flags.network {
            Network::Seine => KubeProxy::Off,
            Network::Reference => KubeProxy::Iptables,
        }),
        network: flags.network,
        set: flags.set,
        mtu: flags.mtu,
        pod_cidr_bits: flags.pod_cidr_bits,
        binaries: None,
        chart: None,
        keep_failed: flags.keep_failed,
    };
    let start = Instant::now();
    Lab::start_with_progress(&options, |stage| {
        say(&format!("{:5.1} s  {stage}", start.elapsed().as_secs_f32()));
    })?;

    let sudo = if env::var_os("SUDO_USER").is_some() {
        "sudo "
    } else {
        ""
    };
    let program = env::args_os().next().unwrap_or_else(|| "seine-lab".into());
    say("\nThe lab is up. Try:");
    for next in [
        "tour",
        "kubectl get pods --all-namespaces -o wide",
        &format!("kubectl run box --image={}", seine_lab::image::TOOLBOX),
        "exec node1 -- ip route",
        "down",
    ] {
        say(&format!("  {sudo}{} {next}", program.display()));
    }
    Ok(())
}
