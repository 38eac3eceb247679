//! The protocol's parsers and each version's result, without a process or a socket.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use seine_model::{Family, Frontend, HostPort, PodLink, Protocol};
use serde_json::{Value, json};

use super::*;

const SANDBOX: [(&str, &str); 3] = [
    ("CNI_CONTAINERID", "c1"),
    ("CNI_IFNAME", "eth0"),
    ("CNI_NETNS", "/run/netns/c1"),
];
const COMMANDS: [Command; 5] = [
    Command::Add,
    Command::Del,
    Command::Check,
    Command::Gc,
    Command::Status,
];

fn parse(command: Command, variables: &[(&str, &str)], config: &[u8]) -> Result<Invocation, Error> {
    let environment = |name: &str| {
        let mut all = variables.iter().chain(&SANDBOX);
        all.find(|(key, _)| *key == name)
            .map(|(_, value)| value.into())
    };
    Invocation::parse(command, &environment, config)
}

fn action(command: Command, variables: &[(&str, &str)], mut keys: Value) -> Result<Action, Error> {
    keys["cniVersion"] = "1.1.0".into();
    keys["name"] = "seine".into();
    parse(command, variables, keys.to_string().as_bytes()).map(|invocation| invocation.action)
}

fn attachment() -> Attachment {
    Attachment {
        container: "c1".to_owned().try_into().unwrap(),
        interface: "eth0".parse().unwrap(),
    }
}

fn attached() -> Attached {
    let address = |address: &str, gateway: &str| Address {
        address: address.parse().unwrap(),
        gateway: gateway.parse().unwrap(),
    };
    Attached {
        link: PodLink::new([1, 2, 3, 4, 5]),
        host_mac: "02:5e:10:e0:00:02".into(),
        pod_mac: "0a:01:02:03:04:05".into(),
        mtu: 1450,
        addresses: vec![
            address("10.244.1.2/24", "10.244.1.1"),
            address("fd5e:1::2/64", "fd5e:1::1"),
        ],
    }
}

fn result(previous: Value, version: Version) -> Value {
    let previous: AddResult = serde_json::from_value(previous).unwrap();
    let interface = attachment().interface;
    json!(previous.with(&attached(), &interface, "/run/netns/c1", version))
}

#[test]
fn each_version_gets_its_own_shape_of_result() {
    for version in Version::ALL {
        let mut expected = json!({
            "cniVersion": version.name(),
            "interfaces": [
                {"name": "seine0102030405", "mac": "02:5e:10:e0:00:02"},
                {"name": "eth0", "mac": "0a:01:02:03:04:05", "sandbox": "/run/netns/c1"},
            ],
            "ips": [
                {"address": "10.244.1.2/24", "gateway": "10.244.1.1", "interface": 1},
                {"address": "fd5e:1::2/64", "gateway": "fd5e:1::1", "interface": 1},
            ],
            "routes": [
                {"dst": "0.0.0.0/0", "gw": "10.244.1.1"},
                {"dst": "::/0", "gw": "fd5e:1::1"},
            ],
        });
        if version.name().starts_with("0.") {
            expected["ips"][0]["version"] = "4".into();
            expected["ips"][1]["version"] = "6".into();
        }
        if version.name() == "1.1.0" {
            expected["interfaces"][0]["mtu"] = 1450.into();
            expected["interfaces"][1]["mtu"] = 1450.into();
        }
        assert_eq!(result(json!({}), version), expected);
    }
}

#[test]
fn an_earlier_result_passes_through_and_check_finds_our_part_of_it() {
    let previous = json!({
        "interfaces": [{"name": "net1", "sandbox": "/run/netns/c1", "pciID": "0000:00:1f.6"}],
        "ips": [{"address": "198.18.0.9/24", "interface": 0}],
        "routes": [{"dst": "198.19.0.0/16", "table": 7}],
        "dns": {"nameservers": ["10.96.0.10"]},
    });
    let result = result(previous.clone(), Version::V1_1_0);
    for list in ["interfaces", "ips", "routes"] {
        assert_eq!(result[list][0], previous[list][0]);
    }
    assert_eq!(result["dns"], previous["dns"]);
    assert_eq!(result["ips"][1]["interface"], 2);

    let check = action(Command::Check, &[], json!({"prevResult": result}));
    let Ok(Action::Check { addresses, .. }) = check else {
        panic!("{check:?}");
    };
    assert_eq!(json!(addresses), json!(["10.244.1.2", "fd5e:1::2"]));
}

#[test]
fn the_pod_is_read_from_among_other_arguments() {
    let arguments = "IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;X=a=b;K8S_POD_NAME=web;K8S_POD_UID=u;";
    let add = action(Command::Add, &[("CNI_ARGS", arguments)], json!({}));
    let Ok(Action::Add { pod: Some(pod), .. }) = add else {
        panic!("{add:?}");
    };
    assert_eq!(pod.to_string(), "shop/web");
    assert_eq!(pod.uid.as_deref(), Some("u"));
}

fn mappings(list: Value) -> Value {
    json!({"runtimeConfig": {"portMappings": list, "bandwidth": {"ingressRate": 1}}})
}

fn host_ports(list: Value) -> Result<Vec<String>, Error> {
    let Action::Add { host_ports, .. } = action(Command::Add, &[], mappings(list))? else {
        panic!("not an ADD");
    };
    let describe = |port: &HostPort| format!("{} {}", port.frontend, port.port);
    Ok(host_ports.iter().map(describe).collect())
}

#[test]
fn port_mappings_are_read_as_containerd_and_cri_o_spell_them() {
    for list in [
        json!([{"HostPort": 80, "ContainerPort": 8080, "Protocol": "tcp", "HostIP": ""}]),
        json!([{"hostPort": 80, "containerPort": 8080, "protocol": "TCP", "hostIP": ""}]),
        json!([{"hostPort": 80, "containerPort": 8080}, {"hostPort": 0, "containerPort": 9090}]),
        json!([{"hostPort": 80, "containerPort": 8080}, {"hostPort": 80, "containerPort": 8080, "hostIP": "::"}]),
    ] {
        let both = ["0.0.0.0:80/TCP 8080", "[::]:80/TCP 8080"];
        assert_eq!(host_ports(list).unwrap(), both);
    }
    assert!(host_ports(Value::Null).unwrap().is_empty());
}

#[test]
fn a_host_ip_limits_a_mapping_to_its_family() {
    for (ip, expected) in [
        ("0.0.0.0", "0.0.0.0:9/SCTP 7"),
        ("::", "[::]:9/SCTP 7"),
        ("127.0.0.1", "127.0.0.1:9/SCTP 7"),
        ("::ffff:198.18.0.1", "198.18.0.1:9/SCTP 7"),
    ] {
        let list = json!([{"hostPort": 9, "containerPort": 7, "protocol": "sctp", "hostIP": ip}]);
        assert_eq!(host_ports(list).unwrap(), [expected]);
    }
}

#[test]
fn a_bad_port_mapping_is_named() {
    let good = json!({"hostPort": 80, "containerPort": 8080});
    for (key, value, reason) in [
        ("hostPort", json!(65536), "hostPort 65536 is outside"),
        ("containerPort", json!(0), "containerPort 0 is outside"),
        ("containerPort", json!(81), "both containerPort 8080 and 81"),
        ("protocol", json!("icmp"), r#"protocol "icmp""#),
        ("hostIP", json!("node1"), r#"hostIP "node1""#),
    ] {
        let mut bad = good.clone();
        bad[key] = value;
        let error = host_ports(json!([good, bad])).unwrap_err();
        assert_eq!(error.code, Code::INVALID_CONFIG);
        assert!(error.details.contains(reason), "{error}");
    }
}

#[test]
fn what_fails_an_add_does_not_fail_its_del() {
    let del = Action::Del(attachment());
    for (variable, keys, expected) in [
        (("CNI_ARGS", "nonsense"), json!({}), &del),
        (("CNI_NETNS", ""), json!({}), &del),
        (("", ""), json!({"prevResult": 7}), &del),
        (("", ""), mappings(json!([{"hostPort": -1}])), &del),
        (("", ""), json!({"ipam": {"type": "dhcp"}}), &del),
        (("CNI_IFNAME", "eth+0"), json!({}), &Action::Nothing),
    ] {
        assert!(action(Command::Add, &[variable], keys.clone()).is_err());
        assert_eq!(&action(Command::Del, &[variable], keys).unwrap(), expected);
    }
}

#[test]
fn gc_removes_only_when_it_has_a_readable_list() {
    let gc = |keys| action(Command::Gc, &[], keys);
    for key in ["cni.dev/valid-attachments", "cni.dev/attachments"] {
        let listed = json!({key: [
            {"containerID": "c1", "ifname": "eth0"},
            {"containerID": "c2", "ifname": "eth+0"},
        ]});
        assert_eq!(gc(listed), Ok(Action::Gc(vec![attachment()])));
        assert_eq!(gc(json!({key: []})), Ok(Action::Gc(vec![])));
        assert_eq!(gc(json!({key: null})), Ok(Action::Nothing));
        let misspelt = gc(json!({key: [{"containerId": "c1", "ifname": "eth0"}]}));
        assert_eq!(misspelt.unwrap_err().code, Code::UNDECODABLE);
    }
    assert_eq!(gc(json!({})), Ok(Action::Nothing));
}

#[test]
fn a_message_of_the_next_release_is_understood_and_a_later_one_is_not() {
    let del = |version: u32| {
        let attachment = json!({"container": "c1", "interface": "eth0", "new": 1});
        let message =
            json!({"version": version, "command": "DEL", "attachment": attachment, "new": 1});
        Request::decode(message.to_string().as_bytes())
    };
    let attachment = attachment();
    assert_eq!(del(2), Ok(Request::Del { attachment }));
    assert_eq!(del(3).unwrap_err().code, Code::TRY_AGAIN_LATER);
    let status = br#"{"version": 2, "command": "STATUS", "new": 1}"#;
    assert_eq!(Request::decode(status), Ok(Request::Status));
    let done = br#"{"version": 2, "outcome": "done", "new": 1}"#;
    assert_eq!(Reply::decode(done), Ok(Reply::Done));
}

#[test]
fn a_message_is_one_line_that_decodes_to_itself() {
    let failed = Error::new(Code::IO, "two\nlines").because("why");
    for reply in [
        Reply::Attached(attached()),
        Reply::Done,
        Reply::Failed(failed),
    ] {
        let line = reply.encode();
        assert_eq!(line.iter().position(|b| *b == b'\n'), Some(line.len() - 1));
        assert_eq!(Reply::decode(&line), Ok(reply));
    }
}

/// Noise, or a valid input with a few bytes changed, which gets further into a parser.
fn damaged(valid: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![any::<u8>(), 0x20..0x7f_u8];
    let edits = prop::collection::vec((0..valid.len(), byte), 0..4);
    let edited = edits.prop_map(move |edits| {
        let mut bytes = valid.clone();
        edits.into_iter().for_each(|(at, byte)| bytes[at] = byte);
        bytes
    });
    prop_oneof![1 => any::<Vec<u8>>(), 4 => edited]
}

fn full_config() -> Vec<u8> {
    let config = json!({
        "cniVersion": "1.1.0",
        "name": "seine",
        "socket": "/tmp/s",
        "runtimeConfig": {"portMappings": [{"hostPort": 80, "containerPort": 8080, "hostIP": "::"}]},
        "prevResult": result(json!({}), Version::V1_1_0),
        "cni.dev/valid-attachments": [{"containerID": "c1", "ifname": "eth0"}],
    });
    config.to_string().into_bytes()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_invocation_is_accepted_or_gets_a_code_of_the_specification(
        config in damaged(full_config()),
        name in prop::sample::select(vec!["CNI_CONTAINERID", "CNI_IFNAME", "CNI_ARGS", "OTHER"]),
        value in damaged(b"K8S_POD_NAME=a;K8S_POD_NAMESPACE=b".to_vec()),
    ) {
        for command in COMMANDS {
            if let Err(error) = parse(command, &[(name, &String::from_utf8_lossy(&value))], &config) {
                let report = error.report(&config);
                prop_assert!(matches!(report["code"].as_u64(), Some(1..=7)), "{report}");
            }
        }
    }

    #[test]
    fn any_request_is_refused_or_survives_a_round_trip(
        line in damaged(Request::Check {
            attachment: attachment(),
            addresses: vec!["10.244.1.2".parse().unwrap()],
            host_ports: vec![HostPort {
                frontend: Frontend::on_node(Family::V6, 80, Protocol::Udp),
                port: 8080,
            }],
        }.encode()),
    ) {
        match Request::decode(&line) {
            Ok(request) => prop_assert_eq!(Request::decode(&request.encode()), Ok(request)),
            Err(error) => prop_assert!(!error.details.is_empty()),
        }
    }
}
