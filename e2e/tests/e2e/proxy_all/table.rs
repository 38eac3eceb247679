//! Every kind of Service, from every kind of client, to every kind of endpoint.
//!
//! `by_kube_proxy` is checked against the real one on the reference network. Seine must do the
//! same, but for the cases of [`Exception`].

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use ipnet::IpNet;
use seine_e2e::Setup::{Dual, Ipv6, NoEncap, Reference};
use seine_e2e::{
    AWAY, Answer, Cluster, Expected, Exposed, HOME, PORT, PodSpec, Routed, Server, Service, Stack,
    Suite, Survey, with_port,
};
use seine_lab::Network;
use serde_json::{Value, json};

use super::{gateway, let_kube_proxy_refuse, ports_with_sctp};

pub fn register(suite: &mut Suite) {
    suite.shared(
        &[Dual, Ipv6, NoEncap, Reference],
        each_client_meets_what_kube_proxy_would_give_it,
    );
}

fn each_client_meets_what_kube_proxy_would_give_it(cluster: &Cluster) -> Result<()> {
    with_table(cluster, |survey, _| survey.becomes())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    ClusterIp,
    NodePort,
    LoadBalancer,
    ExternalIp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Policy {
    Cluster,
    Local,
}

/// All enter at [`HOME`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Client {
    Pod,
    Node,
    Outside,
    /// These two dial the node port of a Node that is not theirs, to which they are outside.
    OtherNode,
    PodOnOtherNode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Endpoint {
    LocalPod,
    RemotePod,
    /// The Pod that is the client. The Node's own case is `LocalHost`.
    Itself,
    LocalHost,
    RemoteHost,
}

const ENDPOINTS: [&[Endpoint]; 8] = [
    &[Endpoint::LocalPod],
    &[Endpoint::RemotePod],
    &[Endpoint::Itself],
    &[Endpoint::LocalHost],
    &[Endpoint::RemoteHost],
    &[Endpoint::LocalPod, Endpoint::LocalHost],
    &[],
    // Last, since every client has an answer from it: a Node that gives those has seen the rest.
    &[Endpoint::LocalPod, Endpoint::RemotePod],
];

#[derive(Clone, Copy)]
struct Shape {
    kind: Kind,
    external: Policy,
    internal: Policy,
    endpoints: &'static [Endpoint],
}

#[derive(Clone, Copy)]
struct Case {
    service: Shape,
    /// The Service's own kind of address, or its ClusterIP.
    dialled: Kind,
    client: Client,
}

/// What an endpoint sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Source {
    /// What it would see if the client dialled it directly.
    Client,
    /// The address of [`HOME`] on the way to it.
    Node,
}

/// The endpoints that may answer.
fn eligible(case: Case) -> Vec<Endpoint> {
    let policy = match (case.dialled, case.client) {
        (Kind::ClusterIp, _) => case.service.internal,
        // From inside, it is as if a load balancer had chosen a Node with an endpoint.
        (_, Client::Pod | Client::Node) => Policy::Cluster,
        _ => case.service.external,
    };
    let is_remote = |endpoint| matches!(endpoint, Endpoint::RemotePod | Endpoint::RemoteHost);
    let endpoints = case.service.endpoints.iter().copied();
    Vec::from_iter(endpoints.filter(|&one| policy == Policy::Cluster || !is_remote(one)))
}

/// What comes of a connection.
#[derive(Clone, Debug)]
enum Outcome {
    /// Any of these may answer.
    Answer(Vec<(Endpoint, Source)>),
    Refusal,
    Silence,
}

fn by_kube_proxy(case: Case) -> Outcome {
    let seen = |endpoint| (endpoint, source_by_kube_proxy(case, endpoint));
    let answers = Vec::from_iter(eligible(case).into_iter().map(seen));
    match (case.service.endpoints, case.client, case.dialled) {
        ([], Client::Node, Kind::LoadBalancer | Kind::ExternalIp) => Outcome::Silence,
        ([], ..) => Outcome::Refusal,
        _ if answers.is_empty() => Outcome::Silence,
        _ => Outcome::Answer(answers),
    }
}

fn source_by_kube_proxy(case: Case, endpoint: Endpoint) -> Source {
    let is_cluster_ip = case.dialled == Kind::ClusterIp;
    match (case.client, endpoint) {
        // Packets for the Node itself never reach the hook where it masquerades.
        (_, Endpoint::LocalHost) => Source::Client,
        (Client::Pod, Endpoint::Itself) | (Client::Node, _) => Source::Node,
        (Client::Pod, _) if is_cluster_ip => Source::Client,
        _ if is_cluster_ip || case.service.external == Policy::Cluster => Source::Node,
        _ => Source::Client,
    }
}

/// Where Seine differs from kube-proxy on purpose. `docs/kube-proxy.md` lists the same.
#[derive(Clone, Copy, Debug)]
enum Exception {
    /// kube-proxy masquerades all that comes to an external address under `Cluster`. Seine
    /// translates a Pod's packet on its veth, which the reply passes anyway, and ingress policy can
    /// then tell who the client is.
    PodKeepsItsAddress,
    /// A reply from the Node's own stack to an outside address would not pass the datapath, which
    /// chose the endpoint and has to undo the translation. `Cluster` does not promise the address.
    /// `Local` keeps it where that is the Node's only endpoint, and there is nothing to choose.
    LocalHostEndpointSeesItsNode,
    /// In iptables mode, kube-proxy's refusals for external addresses are not in the output hook,
    /// so the Node's packet leaves by its default route. Seine refuses every client alike.
    NodeIsRefusedAtAnEmptyExternalAddress,
}

impl Exception {
    const ALL: [Self; 3] = [
        Self::PodKeepsItsAddress,
        Self::LocalHostEndpointSeesItsNode,
        Self::NodeIsRefusedAtAnEmptyExternalAddress,
    ];

    fn apply(self, case: Case, outcome: &mut Outcome) {
        let is_inside = matches!(case.client, Client::Pod | Client::Node);
        let is_spread = case.dialled == Kind::ClusterIp || case.service.external == Policy::Cluster;
        let is_chosen = is_spread || eligible(case).len() > 1;
        match (self, outcome) {
            (Self::PodKeepsItsAddress, Outcome::Answer(answers)) if case.client == Client::Pod => {
                for (_, source) in answers.iter_mut().filter(|one| one.0 != Endpoint::Itself) {
                    *source = Source::Client;
                }
            }
            (Self::LocalHostEndpointSeesItsNode, Outcome::Answer(answers))
                if !is_inside && is_chosen =>
            {
                for (_, source) in answers
                    .iter_mut()
                    .filter(|one| one.0 == Endpoint::LocalHost)
                {
                    *source = Source::Node;
                }
            }
            (Self::NodeIsRefusedAtAnEmptyExternalAddress, outcome)
                if case.service.endpoints.is_empty() =>
            {
                *outcome = Outcome::Refusal;
            }
            _ => {}
        }
    }
}

fn shapes() -> Vec<Shape> {
    let policies = [Policy::Cluster, Policy::Local];
    let mut shapes = Vec::new();
    for endpoints in ENDPOINTS {
        for kind in [
            Kind::ClusterIp,
            Kind::NodePort,
            Kind::LoadBalancer,
            Kind::ExternalIp,
        ] {
            // The API server refuses an external policy where there is no external address.
            let externals = if kind == Kind::ClusterIp { 1 } else { 2 };
            for &external in &policies[..externals] {
                shapes.extend(policies.map(|internal| Shape {
                    kind,
                    external,
                    internal,
                    endpoints,
                }));
            }
        }
    }
    // Each Service costs time, and with several endpoints, policies that differ show nothing new.
    shapes.retain(|shape| {
        shape.endpoints.len() < 2
            || shape.internal == shape.external
            || shape.kind == Kind::ClusterIp
    });
    shapes
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Shape {
            kind,
            external,
            internal,
            endpoints,
        } = self.service;
        if self.dialled != kind {
            write!(f, "{:?} of ", self.dialled)?;
        }
        write!(
            f,
            "{kind:?} ext={external:?} int={internal:?} {endpoints:?}"
        )
    }
}

/// The stacks and servers behind the table's words.
struct Ground<'a> {
    cluster: &'a Cluster,
    home: Stack,
    away: Stack,
    /// Not the standing Pods, in which other tests count the SYNs that are sent again.
    pod: Stack,
    other_pod: Stack,
    /// In the order of [`Endpoint`].
    servers: [Server; 5],
    gateway: Vec<IpAddr>,
    /// What [`HOME`] sends from to Pods on other Nodes.
    towards_remote_pods: Vec<IpAddr>,
}

impl<'a> Ground<'a> {
    fn prepare(cluster: &'a Cluster) -> Result<Self> {
        let (home, away) = (cluster.node(HOME)?, cluster.node(AWAY)?);
        let [pod, other_pod] = cluster.pods([HOME, AWAY].map(|node| PodSpec::new("pod", node)))?;
        let (options, gateway) = (cluster.lab.options(), gateway(cluster, HOME)?);
        let towards_remote_pods = if options.network == Network::Reference {
            Vec::from_iter(cluster.pod_cidrs(HOME)?.iter().map(IpNet::network))
        } else if options.set.iter().any(|value| value.ends_with("=noEncap")) {
            home.addresses.clone()
        } else {
            gateway.clone()
        };
        Ok(Self {
            servers: Server::group([&cluster.near, &other_pod, &pod, &home, &away])?,
            cluster,
            home,
            away,
            pod,
            other_pod,
            gateway,
            towards_remote_pods,
        })
    }

    fn stack(&self, client: Client) -> &Stack {
        match client {
            Client::Pod => &self.pod,
            Client::Node => &self.home,
            Client::Outside => &self.cluster.outside,
            Client::OtherNode => &self.away,
            Client::PodOnOtherNode => &self.other_pod,
        }
    }

    fn addresses(&self, source: Source, client: Client, endpoint: Endpoint) -> &[IpAddr] {
        match (source, client, endpoint) {
            (Source::Node, _, Endpoint::LocalPod | Endpoint::Itself) => &self.gateway,
            (Source::Node, _, Endpoint::RemotePod) => &self.towards_remote_pods,
            (Source::Node, ..) | (_, Client::Pod, Endpoint::RemoteHost) => &self.home.addresses,
            (_, Client::PodOnOtherNode, _) => &self.away.addresses,
            _ => &self.stack(client).addresses,
        }
    }

    fn expected(&self, case: Case) -> Expected {
        let mut outcome = by_kube_proxy(case);
        if self.cluster.lab.options().network == Network::Seine {
            for exception in Exception::ALL {
                exception.apply(case, &mut outcome);
            }
        }
        let answer = |(endpoint, source)| {
            let addresses = self.addresses(source, case.client, endpoint);
            Answer::new(&self.servers[endpoint as usize], addresses)
        };
        match outcome {
            Outcome::Answer(answers) => Expected::Answer(answers.into_iter().map(answer).collect()),
            Outcome::Refusal => Expected::Refusal,
            Outcome::Silence => Expected::Silence,
        }
    }

    /// The Service, and its addresses of its own kind.
    fn create(
        &self,
        index: u8,
        shape: Shape,
        routed: &Routed,
    ) -> Result<(Service<'a>, Vec<SocketAddr>)> {
        // From the band that the API server keeps for fixed addresses. One that it chose might be
        // a deleted Service's, which `outside` still holds as a decoy.
        let fixed = |like: &IpAddr| match like {
            IpAddr::V4(_) => IpAddr::from([10, 96, 0, 100 + index]),
            IpAddr::V6(_) => [0xfd5e, 0x96, 0, 0, 0, 0, 0, 100 + u16::from(index)].into(),
        };
        let cluster_ips = Vec::from_iter(self.home.addresses.iter().map(fixed));
        let name = |policy: Policy| Value::from(format!("{policy:?}"));
        let mut spec = json!({
            "clusterIP": cluster_ips[0],
            "clusterIPs": cluster_ips,
            "ports": ports_with_sctp(),
            "internalTrafficPolicy": name(shape.internal),
        });
        if shape.kind != Kind::ClusterIp {
            spec["externalTrafficPolicy"] = name(shape.external);
        }
        let (addresses, service) = match shape.kind {
            Kind::ClusterIp => {
                let service = Service::create(self.cluster, json!({"spec": spec}))?;
                (service.addresses.clone(), service)
            }
            Kind::NodePort => {
                let exposed = Exposed::node_port(self.cluster, spec)?;
                (exposed.at(&self.home), exposed.service)
            }
            Kind::LoadBalancer => {
                let mut exposed = Exposed::pending(self.cluster, spec)?;
                exposed.set_balancer(&routed.fresh(), "VIP")?;
                (exposed.balancer, exposed.service)
            }
            Kind::ExternalIp => {
                let addresses = routed.fresh();
                spec["externalIPs"] = json!(addresses);
                let service = Service::create(self.cluster, json!({"spec": spec}))?;
                (with_port(&addresses, PORT), service)
            }
        };
        let servers = shape.endpoints.iter();
        let servers = Vec::from_iter(servers.map(|&one| &self.servers[one as usize]));
        service.set_servers(&servers)?;
        Ok((service, addresses))
    }

    /// Some networks route ClusterIPs to the Nodes. The lab's does not, but for these.
    fn route_from_outside(&self, addresses: &[SocketAddr]) -> Result<()> {
        let route = |to: &SocketAddr| {
            let via = self.home.address_for(*to);
            format!("route replace {} via {via}\n", to.ip())
        };
        let script = String::from_iter(addresses.iter().map(route));
        self.cluster.outside.feed("ip -batch -", &script)
    }
}

/// Makes the table's Services, and gives `check` its survey and the last of them.
pub fn with_table(
    cluster: &Cluster,
    check: impl FnOnce(&Survey, &Service) -> Result<()>,
) -> Result<()> {
    let_kube_proxy_refuse(cluster)?;
    let (ground, routed) = (Ground::prepare(cluster)?, Routed::to_home(cluster)?);
    let Ground {
        pod,
        other_pod,
        home,
        away,
        ..
    } = &ground;
    let stacks = [&cluster.near, other_pod, pod, home, away];
    let mut survey = Survey::of(&ground.servers.each_ref()).with_sctp(&stacks);
    let (mut services, mut cluster_ips) = (Vec::new(), Vec::new());
    for (index, shape) in (0..).zip(shapes()) {
        let (service, own) = ground.create(index, shape, &routed)?;
        let mut add = |dialled, to: &[SocketAddr], clients: &[Client]| {
            for &client in clients {
                let case = Case {
                    service: shape,
                    dialled,
                    client,
                };
                let expected = ground.expected(case);
                survey.row(&case.to_string(), ground.stack(client), to, expected);
            }
        };
        let clients = [Client::Pod, Client::Node, Client::Outside];
        add(shape.kind, &own, &clients);
        if shape.kind == Kind::NodePort {
            add(
                shape.kind,
                &own,
                &[Client::OtherNode, Client::PodOnOtherNode],
            );
            add(Kind::ClusterIp, &service.addresses, &clients);
        }
        cluster_ips.extend(&service.addresses);
        services.push(service);
    }
    ground.route_from_outside(&cluster_ips)?;
    check(&survey, &services[services.len() - 1])?;
    // So many would slow every later restart of an agent.
    services.iter().try_for_each(Service::delete_with_slices)
}
