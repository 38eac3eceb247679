//! `seine supportbundle`. It reads no Secret, and no file that holds a key.

use std::fs::{self, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use flate2::write::GzEncoder;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::core::v1::{ConfigMap, Event, Node, Pod};
use kube::ResourceExt;
use kube::api::LogParams;
use seine_api::crd::{AgentInfo, ControllerInfo};
use seine_api::query::{self, Request, Scope};
use seine_controller::offline::Kind;
use serde::Serialize;
use serde_json::Value;

use super::api::{Among, resource};
use super::fleet::{Program, Role};
use super::output::{complain, yaml};
use super::session::Session;
use super::{Ending, duration, progress, status};

/// Each holds a Node's whole state in memory.
const AT_ONCE: usize = 8;
const REDACTED: &str = "<redacted>";

#[derive(clap::Args)]
pub struct Args {
    /// The folder to write, which is made if it is absent [default: support-bundles_TIME]
    #[arg(short, long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// Only the agents on Nodes with these labels
    #[arg(short, long, value_name = "SELECTOR")]
    label_selector: Option<String>,
    /// Only the agents on the Nodes in this file, one a line
    #[arg(short = 'f', long, value_name = "FILE")]
    node_list_file: Option<PathBuf>,
    /// Only the agents on these Nodes, as with --node
    #[arg(value_name = "NODE")]
    names: Vec<String>,
    /// No agent
    #[arg(long)]
    controller_only: bool,
    /// Only this much of the logs, such as 30m
    #[arg(long, value_name = "TIME", value_parser = duration)]
    since: Option<Duration>,
}

struct Archive {
    path: PathBuf,
    folder: String,
    builder: tar::Builder<GzEncoder<File>>,
    missing: Vec<String>,
}

#[derive(Serialize)]
struct Written {
    path: PathBuf,
    /// What could not be collected, and why.
    missing: Vec<String>,
}

impl Archive {
    fn create(dir: &Path, name: String) -> Result<Self> {
        let path = dir.join(format!("{name}.tar.gz"));
        let mut options = File::options();
        let file = options
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(&path);
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self {
            builder: tar::Builder::new(GzEncoder::new(file, flate2::Compression::fast())),
            folder: name,
            missing: Vec::new(),
            path,
        })
    }

    fn add(&mut self, name: &str, text: Result<String>) -> Result<()> {
        let text = match text {
            Ok(text) => text,
            Err(error) => {
                self.missing.push(format!("{name}: {error:#}"));
                return Ok(());
            }
        };
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(jiff::Timestamp::now().as_second().unsigned_abs());
        // An agent chooses some of the names.
        let path = format!("{}/{}", self.folder, name.replace('/', "_"));
        Ok(self
            .builder
            .append_data(&mut header, path, text.as_bytes())?)
    }

    fn finish(mut self) -> Result<Written> {
        if !self.missing.is_empty() {
            self.add("missing.txt", Ok(self.missing.join("\n") + "\n"))?;
        }
        self.builder.into_inner()?.finish()?;
        Ok(Written {
            path: self.path,
            missing: self.missing,
        })
    }
}

/// Takes out where people put secrets: variables, others' annotations, and all that says what
/// others' containers run.
fn redact(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(redact),
        Value::Object(fields) => {
            let variables = fields.get_mut("env").and_then(Value::as_array_mut);
            for value in variables
                .into_iter()
                .flatten()
                .filter_map(|it| it.get_mut("value"))
            {
                *value = REDACTED.into();
            }
            let name = fields.get("name").and_then(Value::as_str);
            if fields.contains_key("image") && !name.is_some_and(|it| it.starts_with("seine-")) {
                let is_order = |key: &str| {
                    ["args", "command", "lifecycle"].contains(&key) || key.ends_with("Probe")
                };
                let orders = fields.iter_mut().filter(|(key, _)| is_order(key));
                orders.for_each(|(_, value)| *value = REDACTED.into());
            }
            let annotations = fields.get_mut("annotations").and_then(Value::as_object_mut);
            for (key, value) in annotations.into_iter().flatten() {
                let domain = key.split('/').next().unwrap_or_default();
                if !domain.ends_with(".antrea.io") && domain != "seine.internal" {
                    *value = REDACTED.into();
                }
            }
            fields.values_mut().for_each(redact);
        }
        _ => {}
    }
}

async fn of_cluster(session: &Session, dir: &Path) -> Result<Written> {
    let mut archive = Archive::create(dir, "cluster".to_owned())?;
    let (api, home) = (
        session.api().await?,
        Among::namespace(session.namespace().await?),
    );
    archive.add(
        "status.yaml",
        status::gather(session).await.and_then(|it| yaml(&it)),
    )?;
    let version = api.call(api.client.apiserver_version()).await;
    archive.add("version.yaml", version.and_then(|it| yaml(&it)))?;
    let (all, ours) = (Among::default(), home.labelled("app=seine"));
    let mut kinds = vec![
        (resource::<Node>(), all),
        (resource::<Pod>(), ours),
        (resource::<DaemonSet>(), ours),
        (resource::<Deployment>(), ours),
        (resource::<ConfigMap>(), home.named("seine-config")),
        (resource::<Event>(), all),
        (AgentInfo::resource(), all),
        (ControllerInfo::resource(), all),
    ];
    kinds.extend(Kind::ALL.map(|kind| (kind.resource(), all)));
    for (resource, among) in kinds {
        let mut objects = Vec::new();
        let mut add = |mut object: Value| {
            let is_ours = |value: &Value| value.as_str().is_some_and(|it| it.starts_with("seine-"));
            let concerns_us = is_ours(&object["source"]["component"])
                || is_ours(&object["involvedObject"]["name"]);
            if object["kind"] != "Event" || concerns_us {
                redact(&mut object);
                objects.push(object);
            }
        };
        let listed = api.visit(&resource, among, &mut add).await;
        let name = [&resource.plural, &resource.group, "yaml"]
            .join(".")
            .replace("..", ".");
        archive.add(&name, listed.and_then(|()| yaml(&objects)))?;
    }
    archive.finish()
}

async fn add_logs(
    session: &Session,
    archive: &mut Archive,
    pod: &Pod,
    since: Option<Duration>,
) -> Result<()> {
    let (api, namespace) = (session.api().await?, session.namespace().await?);
    let statuses = pod
        .status
        .iter()
        .flat_map(|it| it.container_statuses.iter().flatten());
    for container in statuses {
        let runs = [(false, "log"), (true, "previous.log")].into_iter();
        for (previous, suffix) in runs.take(1 + usize::from(container.restart_count > 0)) {
            let params = LogParams {
                container: Some(container.name.clone()),
                since_seconds: since.map(|it| it.as_secs().max(1) as i64),
                previous,
                ..LogParams::default()
            };
            let log = api.log(namespace, &pod.name_any(), &params).await;
            // The kubelet may have removed it.
            if !previous || log.is_ok() {
                archive.add(&format!("{}.{suffix}", container.name), log)?;
            }
        }
    }
    Ok(())
}

async fn of_program(
    session: &Session,
    program: &Program,
    dir: &Path,
    args: &Args,
) -> Result<Written> {
    // A controller may have no Node yet, or share one with the Pod that it replaces.
    let by_name = (program.pod.as_ref()).filter(|_| program.role == Role::Controller);
    let place = by_name.map_or_else(|| program.node.replace(' ', "-"), ResourceExt::name_any);
    let mut archive = Archive::create(dir, format!("{}_{place}", program.role.name()))?;
    if let Some(pod) = &program.pod {
        add_logs(session, &mut archive, pod, args.since).await?;
    }
    let status = session.ask::<Value>(program, &Request::Status).await;
    let own = status.as_ref().ok().and_then(|it| it.first().cloned());
    archive.add("status.yaml", status.and_then(|it| yaml(&it)))?;
    // Or each of the other questions would wait for it too.
    let Some(own) = own else {
        return archive.finish();
    };

    let scope = Scope::default;
    let mut requests = vec![("featuregates", Request::FeatureGates)];
    if program.role == Role::Controller {
        requests.push(("lagging", Request::Lags));
    } else {
        requests.extend([
            ("networkpolicies", Request::NetworkPolicies { pod: None }),
            ("appliedtogroups", Request::AppliedToGroups),
            ("addressgroups", Request::AddressGroups),
            ("podinterfaces", Request::PodInterfaces),
            ("services", Request::Services { scope: scope() }),
            ("egressips", Request::EgressIps),
            ("connections", Request::Connections { scope: scope() }),
        ]);
        requests.extend((!own["gossip"].is_null()).then_some(("memberlist", Request::Members)));
    }
    if own["datapath"] == "ovs" {
        requests.push(("ovsflows", Request::Flows { of: None }));
        if program.pod.is_some() {
            let switch = Among::namespace(session.namespace().await?)
                .labelled("app=seine,component=seine-ovs");
            let switch = Among {
                node: Some(&program.node),
                ..switch
            };
            for pod in session.api().await?.list::<Pod>(switch).await? {
                add_logs(session, &mut archive, &pod, args.since).await?;
            }
        }
    }
    for (name, request) in requests {
        let items = session.ask::<Value>(program, &request).await;
        let lines = items.map(|items| items.iter().map(|it| format!("{it}\n")).collect());
        archive.add(&format!("{name}.jsonl"), lines)?;
    }
    match session.ask::<query::File>(program, &Request::Files).await {
        Ok(files) => (files.into_iter()).try_for_each(|it| archive.add(&it.name, Ok(it.text)))?,
        Err(error) => archive.add("files", Err(error))?,
    }
    archive.finish()
}

async fn choose(session: &Session, args: &Args) -> Result<Vec<Program>> {
    let mut agents = session.programs(Role::Agent).await?;
    agents.dedup_by(|a, b| a.node == b.node);
    let mut names = args.names.clone();
    if let Some(path) = &args.node_list_file {
        let text = fs::read_to_string(path).with_context(|| path.display().to_string())?;
        names.extend(
            text.trim_start_matches('\u{feff}')
                .split_whitespace()
                .map(str::to_owned),
        );
        ensure!(!names.is_empty(), "{} names no Node", path.display());
    }
    for name in &names {
        ensure!(
            agents.iter().any(|it| it.node == *name),
            "no agent is on a Node named {name}"
        );
    }
    agents.retain(|it| !args.controller_only && (names.is_empty() || names.contains(&it.node)));
    if let Some(labels) = &args.label_selector {
        let nodes = session
            .api()
            .await?
            .list::<Node>(Among::default().labelled(labels))
            .await?;
        ensure!(!nodes.is_empty(), "no Node has the labels {labels}");
        agents.retain(|agent| nodes.iter().any(|it| it.name_any() == agent.node));
    }
    let mut programs = session.all_programs(Role::Controller).await?;
    programs.extend(agents);
    Ok(programs)
}

pub async fn run(session: &Session, args: Args) -> Result<Ending> {
    let programs = choose(session, &args).await?;
    let now = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ");
    let dir = (args.dir.clone()).unwrap_or_else(|| format!("support-bundles_{now}").into());
    let made = fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&dir);
    made.with_context(|| {
        format!(
            "cannot make {}; choose another folder with -d",
            dir.display()
        )
    })?;

    let mut written = Vec::new();
    if session.beside.is_none() {
        written.push(of_cluster(session, &dir).await?);
    }
    let progress = progress::counting("Collecting", programs.len());
    let collected = stream::iter(&programs).map(|it| of_program(session, it, &dir, &args));
    let collected = collected.buffered(AT_ONCE).inspect(|_| progress.inc(1));
    written.extend(collected.try_collect::<Vec<_>>().await?);
    drop(progress);

    let paths = |all: &Vec<Written>| {
        all.iter()
            .map(|it| format!("{}\n", it.path.display()))
            .collect()
    };
    session.globals.output.show(&written, paths)?;
    let mut ending = Ending::Fine;
    for Written { path, missing } in written.iter().filter(|it| !it.missing.is_empty()) {
        complain(format_args!(
            "{} lacks {}",
            path.display(),
            missing.join("\n")
        ));
        ending = Ending::Incomplete;
    }
    Ok(ending)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn variables_and_others_annotations_are_redacted_at_any_depth() {
        let workload = |secret: &str| {
            let annotations =
                json!({"node.antrea.io/max-egress-ips": "3", "evil-antrea.io/a": secret});
            let variables = json!([{"name": "A", "value": secret}, {"name": "B", "valueFrom": {}}]);
            let sidecar =
                json!({"name": "a", "image": "a", "args": secret, "livenessProbe": secret});
            let own = json!({"name": "seine-agent", "image": "a", "args": ["agent"]});
            let pod = json!({"metadata": {"annotations": annotations}, "containers": [{"env": variables}, sidecar, own]});
            json!({"spec": {"template": pod}})
        };
        let mut object = workload("hunter2");
        redact(&mut object);
        assert_eq!(object, workload(REDACTED));
    }
}
