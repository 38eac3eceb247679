//! The rows and the datapath's tables, as `seine get` shows them.

use seine_api::query::server::{Refusal, Reply};
use seine_api::query::{self, FlowLine, FlowsOf, Name, Scope};
use seine_datapath::ConnectionState;
use seine_membership::MemberState;
use seine_model::{Frontend, Kind, Outside, RowKey, WriteError};

use super::Inspector;
use super::names::Steering;
use crate::egress::Standing;

/// Between these, the agent's other work on this thread has its turn.
const CONNECTIONS_AT_ONCE: usize = 256;

pub fn failed(error: WriteError) -> String {
    format!("it cannot read the datapath: {error}")
}

impl Inspector<'_> {
    async fn frontends(&self, scope: &Scope) -> Result<Vec<Frontend>, String> {
        let all = (self.rows).inspect(|it, _| Vec::from_iter(it.state().services.keys().copied()));
        let mut frontends = all.await.map_err(failed)?;
        frontends.retain(|it| scope.holds(self.services.owner(*it).map(|(name, _)| name).as_ref()));
        Ok(frontends)
    }

    pub(super) async fn services(&self, scope: &Scope) -> Result<Vec<query::ServicePort>, String> {
        let frontends = self.frontends(scope).await?;
        let rows = self.rows.inspect(|reconciler, _| {
            let failures = reconciler.failures(Kind::Service);
            let rows = frontends.into_iter().filter_map(|frontend| {
                let error = match &failures {
                    Some(Ok(rows)) => rows
                        .get(&RowKey::Service(frontend))
                        .map(ToString::to_string),
                    Some(Err(error)) => Some(error.to_string()),
                    None => Some("the agent is not in sync yet".to_owned()),
                };
                Some((
                    frontend,
                    reconciler.state().services.get(&frontend)?.clone(),
                    error,
                ))
            });
            Vec::from_iter(rows)
        });
        let rows = rows.await.map_err(failed)?.into_iter();
        let ports = rows.filter_map(|(frontend, row, error)| {
            let (service, exposure) = self.services.owner(frontend)?;
            Some(query::ServicePort {
                service,
                exposure,
                address: frontend.address,
                protocol: frontend.protocol,
                endpoints: row.endpoints.to_vec(),
                local_endpoints: row.external.and_then(|external| match external.outside {
                    Outside::Cluster => None,
                    Outside::Local { endpoints, .. } => Some(endpoints.to_vec()),
                    Outside::Host(only) => Some(vec![only]),
                }),
                affinity_seconds: row.affinity.map(|it| it.seconds()),
                error,
            })
        });
        Ok(ports.collect())
    }

    pub(super) fn egress_ips(&self) -> Vec<query::EgressIp> {
        let standings = self.egress.view().unwrap_or_default().addresses;
        let mut pods = self.policy.pods_by_exit();
        for address in standings.keys() {
            pods.entry(*address).or_default();
        }
        let addresses = pods.into_iter().map(|(address, pods)| query::EgressIp {
            address,
            held: standings.get(&address) == Some(&Standing::Held),
            problem: standings.get(&address).and_then(Standing::trouble),
            pods,
        });
        addresses.collect()
    }

    pub(super) fn members(&self) -> Result<Vec<query::Member>, String> {
        let view = self.egress.view();
        let view = view.ok_or("Egress is off, so there is no gossip")?;
        let nodes = self.nodes.borrow();
        let members = view.members.into_iter().map(|(name, state)| {
            let node = nodes.get(&seine_kubernetes::ObjectName::new(None, &name));
            query::Member {
                addresses: node.iter().flat_map(|it| it.transport.iter()).collect(),
                name,
                state: match state {
                    MemberState::Alive => query::MemberState::Alive,
                    MemberState::Silent => query::MemberState::Silent,
                    MemberState::Lapsed => query::MemberState::Lapsed,
                    MemberState::Gone => query::MemberState::Gone,
                },
            }
        });
        Ok(members.collect())
    }

    pub(super) async fn connections(
        &self,
        scope: &Scope,
        reply: &mut Reply,
    ) -> Result<(), Refusal> {
        let read =
            (self.rows).inspect(|it, datapath| (Steering::of(it.state()), datapath.connections()));
        let (steering, connections) = read.await.map_err(failed)?;
        for some in connections.map_err(failed)?.chunks(CONNECTIONS_AT_ONCE) {
            let described = some.iter().map(|it| query::Connection {
                parties: self.parties(&steering, it.protocol, it.dialled, it.delivered.destination),
                seen_as: Some(it.delivered.source).filter(|seen| *seen != it.dialled.source),
                state: match it.state {
                    ConnectionState::Opening => query::ConnectionState::Opening,
                    ConnectionState::Established => query::ConnectionState::Established,
                    ConnectionState::Closed => query::ConnectionState::Closed,
                },
                expires_in_seconds: it.expires_in.as_secs(),
            });
            let wanted = described.filter(|it| {
                let ends = [&it.parties.source, &it.parties.destination];
                ends.iter().any(|end| scope.holds(end.pod.as_ref()))
            });
            reply.send_all(wanted).await?;
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    pub(super) async fn flows(&self, of: Option<FlowsOf>) -> Result<Vec<FlowLine>, String> {
        let rows = match of {
            None => None,
            Some(FlowsOf::Pod(pod)) => {
                let interfaces = self.policy.interfaces().into_iter();
                let links = interfaces.filter(|it| it.pod.as_ref() == Some(&pod));
                let rows =
                    links.flat_map(|it| [RowKey::Pod(it.interface), RowKey::Subject(it.interface)]);
                Some(Vec::from_iter(rows))
            }
            Some(FlowsOf::Service(Name { namespace, name })) => {
                let (namespace, name) = (Some(namespace), Some(name));
                let frontends = self.frontends(&Scope { namespace, name }).await?;
                Some(frontends.into_iter().map(RowKey::Service).collect())
            }
            Some(FlowsOf::Policy(name)) => Some(Vec::from_iter(
                self.policy.id_of(&(&name).into()).map(RowKey::Policy),
            )),
        };
        let reader =
            (self.rows).inspect(move |it, datapath| datapath.flows(it.state(), rows.as_deref()));
        let reader = reader.await.map_err(failed)?.ok_or(
            "its datapath is eBPF, which has no flows: try `seine get networkpolicy`, `service` or `connections`",
        )?;
        let read = tokio::task::spawn_blocking(reader).await;
        let read = read.map_err(WriteError::from).flatten().map_err(failed)?;
        let groups = read.groups.into_iter().map(FlowLine::Group);
        Ok(read
            .flows
            .into_iter()
            .map(FlowLine::Flow)
            .chain(groups)
            .collect())
    }
}
