//! Finds the running agents and controllers, and asks them.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result, anyhow, bail};
use clap::ValueEnum;
use futures::stream::{self, LocalBoxStream};
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use seine_api::query::{self, AGENT_SOCKET, CONTROLLER_SOCKET, Request};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::api::{Among, Container, code_of};
use super::output::{complain, some};
use super::session::Session;
use super::{Ending, progress};

/// Each is a connection through the API server to a kubelet.
pub const AT_ONCE: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Agent,
    Controller,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Agent => "agent",
            Self::Controller => "controller",
        }
    }

    pub fn socket(self) -> &'static str {
        match self {
            Self::Agent => AGENT_SOCKET,
            Self::Controller => CONTROLLER_SOCKET,
        }
    }

    /// Of its workload, its container and its Pods' `component`.
    pub fn component(self) -> String {
        format!("seine-{}", self.name())
    }
}

pub struct Program {
    pub role: Role,
    /// Empty for a controller that is not scheduled.
    pub node: String,
    /// `None` for the one in whose Pod this command runs.
    pub pod: Option<Pod>,
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.pod {
            Some(pod) if self.node.is_empty() => write!(f, "the Pod {}", pod.name_any()),
            _ => write!(f, "the {} on {}", self.role.name(), self.node),
        }
    }
}

/// An item of one Node's answer.
#[derive(Serialize)]
pub struct OnNode<T> {
    pub node: String,
    #[serde(flatten)]
    pub item: T,
}

/// Why a Pod's container cannot be asked, if that is plain from its status.
pub fn not_running(pod: &Pod) -> Option<String> {
    let status = pod.status.as_ref()?;
    let container = status.container_statuses.iter().flatten().next();
    let state = container.and_then(|it| it.state.as_ref());
    if state.is_some_and(|it| it.running.is_some()) {
        return None;
    }
    let waiting = state.and_then(|it| it.waiting.as_ref());
    let ended = container.and_then(|it| {
        let now = it.state.as_ref()?.terminated.as_ref();
        now.or(it.last_state.as_ref()?.terminated.as_ref())
    });
    let mut conditions = status.conditions.iter().flatten();
    let unscheduled = conditions.find(|it| it.type_ == "PodScheduled" && it.status == "False");
    let last_words = ended.and_then(|it| it.message.as_deref()?.lines().last());
    let state = waiting.and_then(|it| it.reason.as_deref());
    let state = state
        .or(ended.map(|_| "Terminated"))
        .or(status.phase.as_deref());
    let detail = (last_words.or(waiting.and_then(|it| it.message.as_deref())))
        .or(unscheduled.and_then(|it| it.message.as_deref()));
    let detail = detail.map(|it| format!(": {it}")).unwrap_or_default();
    Some(format!("its Pod is {}{detail}", state.unwrap_or("Pending")))
}

impl Session {
    /// In a Pod, its own program or none. Otherwise those on the chosen Nodes, by Node.
    pub async fn programs(&self, role: Role) -> Result<Vec<Program>> {
        let mut all = self.all_programs(role).await?;
        let nodes = &self.globals.nodes;
        all.retain(|it| nodes.is_empty() || nodes.contains(&it.node));
        let absent = nodes
            .iter()
            .find(|node| all.iter().all(|it| it.node != **node));
        match absent {
            Some(node) if role == Role::Agent && self.beside.is_some() => {
                bail!(
                    "this is not the agent's Pod on {node}; to ask another Node, use a kubeconfig"
                )
            }
            Some(node) if role == Role::Agent => {
                bail!("no agent is on a Node named {node}; `seine status` lists them")
            }
            _ => Ok(all),
        }
    }

    /// Whatever `--node` says.
    pub async fn all_programs(&self, role: Role) -> Result<Vec<Program>> {
        self.find(role, None).await
    }

    pub async fn agent_on(&self, node: &str) -> Result<Option<Program>> {
        Ok(self.find(Role::Agent, Some(node)).await?.pop())
    }

    async fn find(&self, role: Role, node: Option<&str>) -> Result<Vec<Program>> {
        if let Some(own) = self.beside {
            let node = std::env::var("NODE_NAME").unwrap_or_else(|_| "this Node".to_owned());
            let pod = None;
            return Ok(Vec::from_iter((own == role).then_some(Program {
                role,
                node,
                pod,
            })));
        }
        let labels = format!("app=seine,component={}", role.component());
        let among = Among::namespace(self.namespace().await?).labelled(&labels);
        let pods = self
            .api()
            .await?
            .list::<Pod>(Among { node, ..among })
            .await?;
        // An evicted Pod stays, and has been replaced.
        let pods = pods.into_iter().filter(|pod| {
            let phase = pod.status.as_ref().and_then(|it| it.phase.as_deref());
            !matches!(phase, Some("Succeeded" | "Failed"))
        });
        let mut programs = Vec::from_iter(pods.map(|pod| Program {
            role,
            node: (pod.spec.as_ref().and_then(|it| it.node_name.clone())).unwrap_or_default(),
            pod: Some(pod),
        }));
        programs.sort_by(|a, b| a.node.cmp(&b.node));
        Ok(programs)
    }

    /// At least one.
    pub async fn agents(&self) -> Result<Vec<Program>> {
        match self.programs(Role::Agent).await? {
            agents if !agents.is_empty() => Ok(agents),
            _ if self.beside.is_some() => {
                bail!("only agents know that; use a kubeconfig, or an agent's Pod")
            }
            _ => bail!(self.not_installed().await?),
        }
    }

    /// Controllers first, and at least one.
    pub async fn everyone(&self) -> Result<Vec<Program>> {
        let mut all = self.programs(Role::Controller).await?;
        all.extend(self.programs(Role::Agent).await?);
        match all.is_empty() {
            true => bail!(self.not_installed().await?),
            false => Ok(all),
        }
    }

    /// It fails if the next item is too long in coming.
    pub async fn follow<T: DeserializeOwned + 'static>(
        &self,
        program: &Program,
        request: &Request,
    ) -> Result<LocalBoxStream<'static, Result<T>>> {
        let (role, request) = (program.role, serde_json::to_string(request)?);
        let items = match &program.pod {
            None => {
                let socket = UnixStream::connect(role.socket()).await;
                let mut socket = socket.with_context(|| {
                    format!(
                        "cannot open {}; it must be running, and this its user or root",
                        role.socket()
                    )
                })?;
                socket.write_all(format!("{request}\n").as_bytes()).await?;
                query::answer(socket).err_into().boxed_local()
            }
            Some(pod) => {
                if let Some(reason) = not_running(pod) {
                    bail!(reason);
                }
                let at = Container {
                    namespace: self.namespace().await?,
                    pod: &pod.name_any(),
                    name: &role.component(),
                };
                let arguments = ["ask", "--tied", role.name(), &request];
                self.api().await?.run(at, &arguments).await?
            }
        };
        let patience = self.globals.request_timeout;
        let timed = stream::try_unfold(items, move |mut items| async move {
            let next = timeout(patience, items.try_next()).await;
            let next = next.map_err(|_| anyhow!("it did not answer in {patience:?}"))?;
            Ok(next?.map(|item| (item, items)))
        });
        Ok(timed.boxed_local())
    }

    pub async fn ask<T: DeserializeOwned + 'static>(
        &self,
        program: &Program,
        request: &Request,
    ) -> Result<Vec<T>> {
        // One copy of the code above serves every kind of answer.
        let items = self.follow::<serde_json::Value>(program, request).await?;
        let read = |item| serde_json::from_value(item).map_err(query::AnswerError::Unreadable);
        items.map(|item| Ok(read(item?)?)).try_collect().await
    }

    /// Gives `take` each answer as it comes, with its program's place. A lack of rights is an error of the whole.
    async fn hear_each<T: DeserializeOwned + 'static>(
        &self,
        programs: &[Program],
        request: &Request,
        mut take: impl FnMut(usize, Result<Vec<T>>),
    ) -> Result<()> {
        let progress = progress::counting("Asking", programs.len());
        let ask = async |(place, program)| (place, self.ask(program, request).await);
        let asked = stream::iter(programs.iter().enumerate()).map(ask);
        let mut answers = asked.buffer_unordered(AT_ONCE);
        while let Some((place, answer)) = answers.next().await {
            progress.inc(1);
            match answer {
                Err(error) if matches!(code_of(&error), Some(401 | 403)) => return Err(error),
                answer => take(place, answer),
            }
        }
        Ok(())
    }

    /// Each one's answer, in their order.
    pub async fn ask_each<'a, T: DeserializeOwned + 'static>(
        &self,
        programs: &'a [Program],
        request: &Request,
    ) -> Result<Vec<(&'a Program, Result<Vec<T>>)>> {
        let mut answers = BTreeMap::new();
        let keep = |place, answer| _ = answers.insert(place, (&programs[place], answer));
        self.hear_each(programs, request, keep).await?;
        Ok(answers.into_values().collect())
    }

    /// The items of those that answer, in their order. See [`Self::fold`].
    pub async fn gather<'a, T: DeserializeOwned + 'static>(
        &self,
        programs: &'a [Program],
        request: &Request,
    ) -> Result<(Vec<(&'a Program, T)>, Ending)> {
        let mut items = Vec::new();
        let keep = |program: &'a Program, item| items.push((program, item));
        let ending = self.fold(programs, request, keep).await?;
        items.sort_by_key(|(program, _)| (program.role == Role::Agent, &program.node));
        Ok((items, ending))
    }

    /// Gives `take` the items of those that answer, as they come. It says which do not, and fails if none does.
    pub async fn fold<'a, T: DeserializeOwned + 'static>(
        &self,
        programs: &'a [Program],
        request: &Request,
        mut take: impl FnMut(&'a Program, T),
    ) -> Result<Ending> {
        let mut failures = BTreeMap::<String, Vec<&Program>>::new();
        let mut answered = programs.is_empty();
        let hear = |place: usize, answer: Result<Vec<T>>| match answer {
            Ok(items) => {
                answered = true;
                (items.into_iter()).for_each(|item| take(&programs[place], item));
            }
            Err(error) => {
                let alike = failures.entry(format!("{error:#}")).or_default();
                alike.push(&programs[place]);
            }
        };
        self.hear_each(programs, request, hear).await?;
        (failures.values_mut()).for_each(|alike| alike.sort_by_key(|it| &it.node));
        let failures = failures.iter().map(|(error, alike)| match alike[..] {
            [one] => format!("{one}: {error}"),
            _ => format!("on {}: {error}", some(alike.iter().map(|it| &it.node))),
        });
        let failures = Vec::from_iter(failures);
        if !answered {
            bail!(failures.join("\n"));
        }
        failures.iter().for_each(complain);
        Ok(match failures.is_empty() {
            true => Ending::Fine,
            false => Ending::Incomplete,
        })
    }

    /// [`Self::gather`], from the chosen Nodes' agents.
    pub async fn of_agents<T: DeserializeOwned + 'static>(
        &self,
        request: &Request,
    ) -> Result<(Vec<OnNode<T>>, Ending)> {
        let agents = self.agents().await?;
        let (items, ending) = self.gather(&agents, request).await?;
        let items = items.into_iter().map(|(agent, item)| OnNode {
            node: agent.node.clone(),
            item,
        });
        Ok((items.collect(), ending))
    }
}
