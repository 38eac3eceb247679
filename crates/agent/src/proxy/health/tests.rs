//! The board with a clock of its own, and the servers on loopback addresses.

use std::io::ErrorKind;
use std::net::Ipv4Addr;

use http_body_util::BodyExt;
use seine_kubernetes::ObjectName;
use seine_model::Family;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::yield_now;

use super::board::{Board, NodeHealth, PATIENCE};
use super::*;
use crate::service_progress::{self, Request};

const PORT: u16 = 31000;

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn check(cluster_ips: &[&str], endpoints: &[&str]) -> Check {
    Check {
        service: ObjectName::new(Some("ns"), "web"),
        cluster_ips: cluster_ips.iter().copied().map(ip).collect(),
        balancers: [ip("198.18.5.1")].into(),
        endpoints: endpoints.iter().copied().map(ip).collect(),
        rows: Vec::new(),
    }
}

fn v4(endpoints: &[&str]) -> Check {
    check(&["10.96.0.1"], endpoints)
}

/// Returns the loop's end of the receipt.
fn post(board: &mut Board, check: Check, now: Instant) -> Request {
    let (request, receipt) = service_progress::request(Vec::new());
    board.set(PORT, check, |_| receipt, now);
    request
}

fn board(now: Instant) -> (Board, watch::Sender<Option<Instant>>) {
    let (settled, receiver) = watch::channel(Some(now));
    (Board::new(receiver), settled)
}

fn told(board: &mut Board, now: Instant) -> (usize, bool) {
    let health = board.service(PORT, Family::V4, now).unwrap();
    (health.endpoints, health.proxy_healthy)
}

#[test]
fn an_endpoint_counts_from_when_it_is_in_the_kernel_until_it_is_no_longer_ready() {
    let now = Instant::now();
    let board = &mut board(now).0;
    let first = post(board, v4(&["10.244.1.2", "10.244.1.3"]), now);
    assert_eq!(told(board, now), (0, true));
    first.grant();
    let second = post(board, v4(&["10.244.1.3", "10.244.1.4"]), now);
    assert_eq!(told(board, now), (1, true));

    let third = post(board, v4(&["10.244.1.3", "10.244.1.5", "10.244.1.6"]), now);
    second.grant();
    assert_eq!(told(board, now), (1, true));
    third.grant();
    assert_eq!(told(board, now), (3, true));

    let mut successor = v4(&["10.244.1.3"]);
    successor.service = ObjectName::new(Some("ns"), "next");
    post(board, successor, now);
    assert_eq!(told(board, now), (0, true));
}

#[test]
fn a_receipt_that_a_change_overtakes_counts_for_the_endpoints_that_have_stayed() {
    let now = Instant::now();
    let board = &mut board(now).0;
    let first = post(board, v4(&["10.244.1.2", "10.244.1.3"]), now);
    post(board, v4(&["10.244.1.2"]), now);
    let last = post(board, v4(&["10.244.1.2", "10.244.1.3"]), now);
    first.grant();
    assert_eq!(told(board, now), (1, true));
    last.grant();
    assert_eq!(told(board, now), (2, true));
}

#[test]
fn a_service_whose_rows_stay_unwritten_is_unhealthy_and_the_node_is_not() {
    let start = Instant::now();
    let ((mut board, settled), late) = (board(start), start + PATIENCE);
    post(&mut board, v4(&["10.244.1.2"]), start).grant();
    post(&mut board, v4(&["10.244.1.2", "10.244.1.3"]), start);
    let last = post(&mut board, v4(&["10.244.1.2"]), start + PATIENCE / 2);
    settled.send_replace(Some(late));
    assert_eq!(told(&mut board, late), (1, false));
    assert!(board.node(late).healthy);
    last.grant();
    assert_eq!(told(&mut board, late), (1, true));

    assert_eq!(told(&mut board, late + PATIENCE), (1, false));
    assert!(!board.node(late + PATIENCE).healthy);
}

#[test]
fn each_family_counts_its_own_endpoints() {
    let now = Instant::now();
    let counts = |cluster_ips, endpoints| {
        let board = &mut board(now).0;
        post(board, check(cluster_ips, endpoints), now).grant();
        Family::ALL.map(|family| board.service(PORT, family, now).unwrap().endpoints)
    };
    let all = ["10.244.1.2", "fd5e:244::2", "fd5e:244::3"];
    assert_eq!(counts(&["10.96.0.1", "fd5e:96::1"], &all), [1, 2]);
    assert_eq!(counts(&["fd5e:96::1"], &all[1..]), [2, 2]);
}

#[test]
fn a_health_port_answers_at_node_port_addresses_and_at_its_own_balancers() {
    let board = &mut board(Instant::now()).0;
    board.addresses = [ip("198.18.0.11"), ip("127.0.0.1")].into();
    post(board, v4(&[]), Instant::now());
    for address in ["198.18.0.11", "127.0.0.1", "::1", "198.18.5.1"] {
        assert!(board.answers_at(PORT, ip(address)), "{address}");
    }
    assert!(!board.answers_at(PORT, ip("10.244.1.1")));
    assert!(!board.answers_at(PORT + 1, ip("198.18.0.11")));
}

#[tokio::test]
async fn a_leaving_node_fails_healthz_alone_and_a_stuck_one_fails_livez_too() {
    let ask = async |path, healthy, eligible| {
        let health = NodeHealth {
            lag: Duration::from_secs(2),
            healthy,
            eligible,
        };
        let answer = answers::node(path, &health, "2001-01-01T00:00:05Z".parse().unwrap());
        let status = answer.status().as_u16();
        let body = answer.into_body().collect().await.unwrap().to_bytes();
        let body = String::from_utf8(body.to_vec()).unwrap();
        format!("{status} {}", body.replace("2001-01-01T00:00:", ""))
    };
    let status = |healthy| {
        let each = format!(r#"{{"lastUpdated":"03Z","healthy":{healthy}}}"#);
        format!(r#""healthy":{healthy},"status":{{"IPv4":{each},"IPv6":{each}}}}}"#)
    };
    let good = r#"200 {"lastUpdated":"05Z","currentTime":"05Z","#;
    let bad = r#"503 {"lastUpdated":"03Z","currentTime":"05Z","#;
    for (path, healthy, eligible, start, middle) in [
        ("/healthz", true, true, good, r#""nodeEligible":true,"#),
        ("/healthz", true, false, bad, r#""nodeEligible":false,"#),
        ("/healthz", false, true, bad, r#""nodeEligible":true,"#),
        ("/livez", true, false, good, ""),
        ("/livez", false, true, bad, ""),
    ] {
        let expected = format!("{start}{middle}{}", status(healthy));
        assert_eq!(ask(path, healthy, eligible).await, expected);
    }
    assert_eq!(ask("/", true, true).await, "404 404 page not found\n");
}

struct Bed {
    health: Health,
    node: SocketAddr,
    service: SocketAddr,
}

impl Bed {
    /// Each test has a loopback network of its own. Returns it with both ports held by another.
    async fn taken(network: u8) -> (Self, [TcpListener; 2]) {
        let own = IpAddr::from(Ipv4Addr::new(127, 94, network, 1));
        let bind = async || TcpListener::bind((own, 0)).await.unwrap();
        let held = [bind().await, bind().await];
        let [node, service] = held.each_ref().map(|it| it.local_addr().unwrap());
        let config = ProxyAllConfig {
            node_port_addresses: vec!["127.94.0.0/16".parse().unwrap()],
            load_balancer_ips: true,
            health_address: Some(node),
        };
        let mut health = Health::new(&config, watch::channel(Some(Instant::now())).1).unwrap();
        health.set_addresses([own].into());
        let mut bed = Self {
            health,
            node,
            service,
        };
        bed.endpoints(&["10.244.1.2", "10.244.1.3"]);
        (bed, held)
    }

    async fn open(network: u8) -> Self {
        let (mut bed, _) = Self::taken(network).await;
        bed.health.open();
        bed
    }

    fn endpoints(&mut self, endpoints: &[&str]) {
        let (request, receipt) = service_progress::request(Vec::new());
        request.grant();
        (self.health).set_check(self.service.port(), Some(v4(endpoints)), |_| receipt);
    }

    fn figures(&self) -> (usize, usize) {
        let Figures { open, blocked } = *self.health.figures().borrow();
        (open, blocked)
    }
}

async fn ask(mut stream: TcpStream, request: &str) -> String {
    stream.write_all(request.as_bytes()).await.unwrap();
    stream.shutdown().await.unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).await.unwrap();
    answer
}

async fn get(address: SocketAddr, path: &str) -> String {
    let stream = TcpStream::connect(address).await.unwrap();
    ask(
        stream,
        &format!("GET {path} HTTP/1.1\r\nHost: node\r\n\r\n"),
    )
    .await
}

async fn assert_closed(address: SocketAddr) {
    // A dropped listener's task ends when the runtime next looks at it.
    yield_now().await;
    let error = TcpStream::connect(address).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
}

#[tokio::test]
async fn a_services_port_answers_any_path_with_kube_proxys_headers_and_body() {
    let mut bed = Bed::open(1).await;
    let answer = get(bed.service, "/anything").await;
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    for line in [
        "HTTP/1.1 200 OK",
        "Content-Type: application/json",
        "X-Content-Type-Options: nosniff",
        "X-Load-Balancing-Endpoint-Weight: 2",
    ] {
        assert!(head.lines().any(|it| it == line), "{line} in {head}");
    }
    let lines = [
        "{",
        "\t\"service\": {",
        "\t\t\"namespace\": \"ns\",",
        "\t\t\"name\": \"web\"",
        "\t},",
        "\t\"localEndpoints\": 2,",
        "\t\"serviceProxyHealthy\": true",
        "}",
    ];
    assert_eq!(body, lines.join("\n"));

    bed.health.set_leaving(true);
    assert!(get(bed.node, "/healthz").await.starts_with("HTTP/1.1 503"));
    assert!(get(bed.service, "/").await.starts_with("HTTP/1.1 200"));
    bed.endpoints(&[]);
    assert!(get(bed.service, "/").await.starts_with("HTTP/1.1 503"));
}

#[tokio::test]
async fn ports_open_once_the_rows_are_written_and_follow_addresses_and_services() {
    let (mut bed, _) = Bed::taken(2).await;
    assert_closed(bed.node).await;
    assert_closed(bed.service).await;
    bed.health.open();
    assert!(get(bed.node, "/healthz").await.starts_with("HTTP/1.1 200"));

    let moved = SocketAddr::new(ip("127.94.2.2"), bed.service.port());
    assert_closed(moved).await;
    bed.health.set_addresses([moved.ip()].into());
    assert!(get(moved, "/").await.starts_with("HTTP/1.1 200"));
    assert_closed(bed.service).await;

    (bed.health).set_check(moved.port(), None, |_| panic!("no rows to wait for"));
    assert_closed(moved).await;
    assert_eq!(bed.figures(), (1, 0));
}

#[tokio::test]
async fn a_port_that_another_holds_is_taken_when_it_is_free() {
    let (mut bed, [node, service]) = Bed::taken(3).await;
    bed.health.open();
    bed.health.retry();
    assert_eq!(bed.figures(), (0, 2));
    drop(service);
    bed.health.retry();
    assert_eq!(bed.figures(), (1, 1));
    assert!(get(bed.service, "/").await.starts_with("HTTP/1.1 200"));
    drop(node);
    bed.health.retry();
    assert!(!bed.health.is_blocked());
    assert!(get(bed.node, "/livez").await.starts_with("HTTP/1.1 200"));
}

#[tokio::test]
async fn idle_connections_cost_their_own_client_and_no_other() {
    let bed = Bed::open(4).await;
    let from = async |source: &str| {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind((ip(source), 0).into()).unwrap();
        socket.connect(bed.node).await.unwrap()
    };
    let balancer = from("127.94.4.2").await;
    let mut idle = Vec::new();
    for _ in 0..server::CONNECTIONS + 10 {
        idle.push(from("127.94.4.3").await);
    }
    assert!(get(bed.node, "/livez").await.starts_with("HTTP/1.1 200"));
    assert_eq!(idle[0].read(&mut [0]).await.unwrap(), 0);
    let answer = ask(balancer, "GET /livez HTTP/1.0\r\n\r\n").await;
    assert!(answer.starts_with("HTTP/1.0 200"), "{answer}");

    let garbled = ask(from("127.94.4.2").await, "\0junk\r\n\r\n").await;
    assert!(garbled.starts_with("HTTP/1.1 400"), "{garbled}");
}
