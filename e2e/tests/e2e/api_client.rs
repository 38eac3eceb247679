//! What the agent's and the controller's client assumes of the API server, against the real one.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Once;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, anyhow, ensure};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::runtime::watcher;
use kube::{Api, Client};
use seine_e2e::Setup::{Dual, Tuned};
use seine_e2e::{Cluster, Suite, TIMEOUT, eventually, unique, within};
use seine_kubernetes::{Change, Watch};
use seine_lab::SecondApiServer;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::api_servers::on_outside;
use crate::policy::authentication::token;

/// The client reads its token's file once a minute.
const LIMIT: Duration = Duration::from_secs(150);
/// More than a page.
const MANY: usize = 260;

pub fn register(suite: &mut Suite) {
    suite.alone(&[Dual], a_request_that_is_told_to_wait_is_sent_again);
    suite
        .alone(&[Tuned], a_list_or_a_watch_that_expires_misses_nothing)
        .extended();
    suite
        .alone(&[Tuned], a_watch_goes_on_with_a_rotated_token)
        .extended();
}

/// A ServiceAccount that may use the ConfigMaps of its own Namespace, which has its name.
struct Reader<'a> {
    cluster: &'a Cluster,
    name: String,
    folder: TempDir,
}

impl<'a> Reader<'a> {
    fn new(cluster: &'a Cluster) -> Result<Self> {
        let (name, folder) = (unique("reader"), TempDir::new()?);
        for line in [
            format!("namespace {name}"),
            format!("serviceaccount {name} -n kube-system"),
            format!("role read -n {name} --verb=create,get,list,watch --resource=configmaps"),
            format!("rolebinding read -n {name} --role=read --serviceaccount=kube-system:{name}"),
        ] {
            cluster.kubectl(&format!("create {line}"))?;
        }
        let file = cluster.kubectl("config view --flatten --output=json")?;
        let mut file: Value = serde_json::from_str(&file)?;
        file["users"][0]["user"] = json!({"tokenFile": folder.path().join("token")});
        fs::write(folder.path().join("kubeconfig"), file.to_string())?;
        let reader = Self {
            cluster,
            name,
            folder,
        };
        reader.issue_token("first")?;
        Ok(reader)
    }

    /// It is valid for as long as the Secret of this name exists.
    fn issue_token(&self, secret: &str) -> Result<()> {
        let secret = format!("{}-{secret}", self.name);
        (self.cluster).kubectl(&format!("create secret generic {secret} -n kube-system"))?;
        let binding = format!("--bound-object-kind=Secret --bound-object-name={secret}");
        let token = eventually("a token", || token(self.cluster, &self.name, &binding))?;
        Ok(fs::write(self.folder.path().join("token"), token)?)
    }

    fn kubeconfig(&self) -> PathBuf {
        self.folder.path().join("kubeconfig")
    }

    /// Runs `work` on `outside`.
    fn reads<T: Send>(
        &self,
        url: String,
        work: impl AsyncFnOnce(Client) -> Result<T> + Send,
    ) -> Result<T> {
        let (kubeconfig, urls) = (self.kubeconfig(), [url]);
        on_outside(self.cluster, LIMIT, async || {
            let client = seine_kubernetes::connect(Some(&kubeconfig), &urls).await;
            work(client.map_err(|error| anyhow!(error))?).await
        })
    }

    fn watch<F: Fn(ConfigMap) -> Option<()>>(
        &self,
        client: Client,
        see: F,
    ) -> Watch<ConfigMap, (), F> {
        let own = watcher::Config::default().labels("own");
        Watch::new(Api::namespaced(client, &self.name), own, see)
    }

    fn add(&self, numbers: impl Iterator<Item = usize>) -> Result<()> {
        let map = |number| {
            let metadata =
                json!({"namespace": self.name, "name": name(number), "labels": {"own": ""}});
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})
        };
        self.cluster.apply(&Vec::from_iter(numbers.map(map)))
    }

    fn remove(&self, number: usize) -> Result<()> {
        let line = format!("delete configmap {} -n {}", name(number), self.name);
        self.cluster.kubectl(&line).map(drop)
    }
}

impl Drop for Reader<'_> {
    fn drop(&mut self) {
        let kinds = "namespace,flowschema,prioritylevelconfiguration";
        let line = format!(
            "delete {kinds} {} --wait=false --ignore-not-found",
            self.name
        );
        let _ = self.cluster.kubectl(&line);
    }
}

/// For kubectl, from within [`Reader::reads`].
fn on_machine(work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    seine_lab::Namespace::open(Path::new("/proc/self/ns/net"))?.run(work)?
}

fn name(number: usize) -> String {
    format!("map-{number:03}")
}

/// Those that exist, or those that are gone.
fn names(batch: &[Change<()>], exist: bool) -> BTreeSet<String> {
    let changes = batch.iter().filter(|it| it.now.is_some() == exist);
    changes.map(|it| it.name.name().to_owned()).collect()
}

fn a_request_that_is_told_to_wait_is_sent_again(cluster: &Cluster) -> Result<()> {
    let reader = Reader::new(cluster)?;
    let (own, url) = (&reader.name, || cluster.lab.api_server_url());
    reader.add(0..1)?;
    let object = |kind: &str, spec: Value| {
        let version = "flowcontrol.apiserver.k8s.io/v1";
        json!({"apiVersion": version, "kind": kind, "metadata": {"name": own}, "spec": spec})
    };
    let no_seat = json!({"nominalConcurrencyShares": 0, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}});
    let subject = json!({"kind": "ServiceAccount", "serviceAccount": {"namespace": "kube-system", "name": own}});
    let all = json!({"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "namespaces": ["*"]});
    let rules = json!([{"subjects": [subject], "resourceRules": [all]}]);
    cluster.apply(&[
        object("PriorityLevelConfiguration", json!({"type": "Limited", "limited": no_seat})),
        object("FlowSchema", json!({"priorityLevelConfiguration": {"name": own}, "matchingPrecedence": 100, "rules": rules})),
    ])?;
    let counts = |metric: &str| {
        let metrics = cluster.kubectl("get --raw /metrics")?;
        let start = format!("apiserver_flowcontrol_{metric}{{flow_schema=\"{own}\"");
        let is_counted = |line: &str| line.starts_with(&start) && !line.ends_with(" 0");
        ensure!(metrics.lines().any(is_counted), "{metric} is 0");
        Ok(())
    };
    // Even so the level lets one request run: this one, until its input is closed.
    let mut occupant = eventually("a request that meets the FlowSchema", || {
        let path = format!("/api/v1/namespaces/{own}/configmaps");
        let mut create = cluster.lab.kubectl().command()?;
        create.arg("--kubeconfig").arg(reader.kubeconfig());
        create.args(["create", "--filename=-", "--raw", &path]);
        let mut child = create.stdin(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        match within(TIMEOUT, "it to run", || {
            counts("current_executing_requests")
        }) {
            Ok(()) => Ok(child),
            Err(error) => child.wait().context("wait for kubectl").and(Err(error)),
        }
    })?;
    let get = async |client| {
        let (start, maps) = (Instant::now(), Api::<ConfigMap>::namespaced(client, own));
        match maps.get(&name(0)).await {
            // On a slow machine the occupant outlasts the repeats.
            Err(kube::Error::Api(it)) if it.code == 429 && start.elapsed().as_secs() >= 3 => {}
            answer => drop(answer?),
        }
        Ok(start.elapsed())
    };
    let waited = thread::scope(|scope| {
        let asking = scope.spawn(|| reader.reads(url(), get));
        let refused = eventually("a refusal", || counts("rejected_requests_total"));
        occupant.wait()?;
        refused.and(asking.join().map_err(|_| anyhow!("it panicked"))?)
    })?;
    // The server asks for a second or more each time.
    assert!(waited.as_secs() >= 1, "{waited:?}");
    Ok(())
}

fn a_list_or_a_watch_that_expires_misses_nothing(cluster: &Cluster) -> Result<()> {
    let flags = ["--watch-cache=false", "--etcd-compaction-interval=1s"];
    let second = SecondApiServer::start_with(&cluster.lab, &flags)?;
    let reader = Reader::new(cluster)?;
    reader.add(0..MANY)?;
    // Deletes one, and waits until no earlier version can be read.
    let outdate = |number| {
        let work = || {
            let list = cluster.kubectl("get --raw /api/v1/namespaces?limit=1")?;
            let list: Value = serde_json::from_str(&list)?;
            let version = list["metadata"]["resourceVersion"].as_str();
            let version = version.context("no version")?;
            reader.remove(number)?;
            let old = kube::api::ListParams::default().at(version);
            let old = old.matching(kube::api::VersionMatch::Exact);
            within(LIMIT, "etcd to forget", || {
                reader.reads(second.url(), async |client| {
                    let maps = Api::<ConfigMap>::namespaced(client, &reader.name);
                    let answer = maps.list(&old).await.map(drop);
                    ensure!(
                        matches!(&answer, Err(kube::Error::Api(it)) if it.code == 410),
                        "{answer:?}"
                    );
                    Ok(())
                })
            })
        };
        on_machine(work)
    };
    reader.reads(second.url(), async |client| {
        let between_pages = Once::new();
        let mut watch = reader.watch(client, |_| {
            between_pages.call_once(|| outdate(0).expect("an outdated list"));
            Some(())
        });
        let first = watch.next().await;
        assert_eq!(first.len(), MANY - 1);
        assert_eq!(names(&first, true), (1..MANY).map(name).collect());

        // The watch begins only with the next call.
        outdate(1)?;
        outdate(2)?;
        let next = watch.next().await;
        assert_eq!(names(&next, true), (3..MANY).map(name).collect());
        assert_eq!(names(&next, false), [name(1), name(2)].into());
        Ok(())
    })
}

fn a_watch_goes_on_with_a_rotated_token(cluster: &Cluster) -> Result<()> {
    let reader = Reader::new(cluster)?;
    reader.reads(cluster.lab.api_server_url(), async |client| {
        let mut watch = reader.watch(client.clone(), |_| Some(()));
        assert_eq!(watch.next().await, []);
        on_machine(|| {
            reader.issue_token("second")?;
            cluster.kubectl(&format!(
                "delete secret {}-first -n kube-system",
                reader.name
            ))?;
            reader.add(0..1)
        })?;
        // The server remembers a token for some seconds.
        let maps = Api::<ConfigMap>::namespaced(client, &reader.name);
        while !matches!(maps.get(&name(0)).await, Err(kube::Error::Api(it)) if it.code == 401) {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        assert_eq!(names(&watch.next().await, true), [name(0)].into());
        Ok(())
    })
}
