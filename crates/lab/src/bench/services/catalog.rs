//! Many Services with two endpoints each, and connections that show where a Node sends them.
//!
//! The endpoints are further addresses of `outside`, so no Pod has to run.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use socket2::SockRef;

use super::NODE;
use crate::api::{self, Session};
use crate::bench::probe::FIRST_TRY;
use crate::error::Context;
use crate::namespace::finish;
use crate::{Error, Host, Lab, Result};

const SERVICES: &str = "/api/v1/namespaces/bench/services";
const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/bench/endpointslices";
const PORT: u16 = 8080;
/// A Service has one of these pairs.
const PAIRS: [[Ipv4Addr; 2]; 2] = [
    [
        Ipv4Addr::new(198, 18, 0, 201),
        Ipv4Addr::new(198, 18, 0, 202),
    ],
    [
        Ipv4Addr::new(198, 18, 0, 203),
        Ipv4Addr::new(198, 18, 0, 204),
    ],
];
/// How many Services must answer for the clock of a cold start to stop.
const SAMPLE: usize = 100;
/// kube-proxy's iptables mode takes minutes.
const LIMIT: Duration = Duration::from_secs(900);

pub struct Catalog {
    pub lab: Lab,
    session: Session,
    /// Of all endpoints.
    listener: TcpListener,
    services: Vec<Service>,
    moves: usize,
}

struct Service {
    address: SocketAddr,
    pair: usize,
}

impl Catalog {
    pub fn new(lab: Lab) -> Result<Self> {
        let outside = lab.namespace(Host::Outside)?;
        let add = |address| format!("address add {address}/24 dev eth0\n");
        outside.ip(&String::from_iter(PAIRS.as_flattened().iter().map(add)))?;
        let listener = outside.run(|| {
            let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, PORT))?;
            listener.set_nonblocking(true).map(|()| listener)
        })?;
        let session = Session::open(&lab)?;
        let namespace = json!({"metadata": {"name": "bench"}});
        api::create(&lab, "/api/v1/namespaces", &namespace)?;
        Ok(Self {
            lab,
            session,
            listener: listener.could_not("listen")?,
            services: Vec::new(),
            moves: 0,
        })
    }

    pub fn grow_to(&mut self, count: usize) -> Result<()> {
        let names = (self.services.len()..count).map(name);
        let service = |name| json!({"metadata": {"name": name}, "spec": {"ports": [{"port": 80}]}});
        let services = names.clone().map(|name| (SERVICES.into(), service(name)));
        let created = self.session.create_all(services, |service| {
            let ip: IpAddr = service["spec"]["clusterIP"].as_str()?.parse().ok()?;
            Some(Service {
                address: SocketAddr::new(ip, 80),
                pair: 0,
            })
        })?;
        self.services.extend(created);
        let slice = |name: String| {
            json!({
                "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
                "addressType": "IPv4",
                "ports": [{"name": "", "port": PORT}],
                "endpoints": endpoints(0),
            })
        };
        let slices = names.map(|name| (SLICES.into(), slice(name)));
        self.session.create_all(slices, |_| Some(())).map(drop)
    }

    /// Returns when an even sample of the Services answered. Every other must then, at the first try.
    pub fn await_all(&self) -> Result<Instant> {
        let (listener, services) = (&self.listener, &self.services);
        let step = services.len().div_ceil(SAMPLE);
        self.lab.namespace(NODE)?.run(|| {
            let start = Instant::now();
            for service in services.iter().rev().step_by(step) {
                service.await_arrival(listener, start)?;
            }
            let programmed = Instant::now();
            // The sample's failed attempts may have left the Node entries that a new one would meet.
            let others = services
                .iter()
                .rev()
                .enumerate()
                .filter(|(at, _)| at % step != 0);
            for (_, service) in others {
                let answered = dial(service.address, FIRST_TRY);
                answered.could_not(format_args!(
                    "reach {} once the sample answered",
                    service.address
                ))?;
                arrivals(listener).for_each(drop);
            }
            Ok(programmed)
        })?
    }

    /// Gives a Service the other endpoints. The time is from sending that until a connection arrives.
    pub fn move_one(&mut self) -> Result<Duration> {
        // A prime, so that the moves are spread over the Services.
        self.moves += 7919;
        let index = self.moves % self.services.len();
        let (service, listener) = (&mut self.services[index], &self.listener);
        service.pair ^= 1;
        let path = format!("{SLICES}/{}", name(index));
        let patch = json!({"endpoints": endpoints(service.pair)});
        let node = self.lab.namespace(NODE)?;
        // This opens the connection, if the server has closed it.
        self.session.get(&path)?;
        arrivals(listener).for_each(drop);
        let start = Instant::now();
        thread::scope(|scope| {
            let arrival = || {
                service
                    .await_arrival(listener, start)
                    .map(|()| start.elapsed())
            };
            let probe = scope.spawn(move || node.run(arrival)?);
            self.session.merge(&path, &patch)?;
            finish(probe)
        })
    }
}

impl Service {
    /// Dials until one of its endpoints is reached: less often as time passes, to spare the CPU.
    fn await_arrival(&self, listener: &TcpListener, start: Instant) -> Result<()> {
        while start.elapsed() < LIMIT {
            let pause = (start.elapsed() / 100).max(Duration::from_micros(500));
            let began = Instant::now();
            // Only where it arrives counts.
            let _ = dial(self.address, pause.max(Duration::from_millis(5)));
            let is_own = |endpoint| PAIRS[self.pair].map(IpAddr::from).contains(&endpoint);
            if arrivals(listener).fold(false, |any, endpoint| any | is_own(endpoint)) {
                return Ok(());
            }
            thread::sleep(pause.saturating_sub(began.elapsed()));
        }
        Err(Error::Timeout {
            what: format!("{} to reach its endpoints", self.address),
            limit: LIMIT,
            last: "no connection arrived".into(),
        })
    }
}

fn name(number: usize) -> String {
    format!("service-{number}")
}

fn endpoints(pair: usize) -> Value {
    let endpoint = |address| json!({"addresses": [address], "conditions": {"ready": true}});
    PAIRS[pair].map(endpoint).into_iter().collect()
}

/// Ends with a reset, which leaves the Node little to remember.
fn dial(address: SocketAddr, timeout: Duration) -> io::Result<()> {
    let stream = TcpStream::connect_timeout(&address, timeout)?;
    SockRef::from(&stream).set_linger(Some(Duration::ZERO))
}

/// The endpoints of the connections that have come since the last call.
fn arrivals(listener: &TcpListener) -> impl Iterator<Item = IpAddr> {
    let streams = listener.incoming().map_while(io::Result::ok);
    streams.filter_map(|stream| Some(stream.local_addr().ok()?.ip()))
}
