mod cluster;
mod group;
mod kubernetes;
mod policy;

use seine_model::Protocol;
use seine_model::policy::{Port, PortRange, Traffic};
use seine_policy::{Block, Defect, NamespacedName, Namespaces, PodSelector, Selector, TrafficSpec};
use serde::de::DeserializeOwned;

use super::selector::equals;

fn read<K: DeserializeOwned>(yaml: &str) -> K {
    let value: serde_json::Value = serde_saphyr::from_str(yaml).unwrap();
    serde_json::from_value(value).unwrap()
}

/// An object in the Namespace `shop`.
fn with_spec<K: DeserializeOwned>(spec: &str) -> K {
    let metadata = "{name: it, namespace: shop, uid: u, generation: 3}";
    read(&format!("{{metadata: {metadata}, spec: {{{spec}}}}}"))
}

fn fields(defects: &[Defect]) -> Vec<&str> {
    defects.iter().map(|defect| &*defect.field).collect()
}

fn all() -> Selector {
    Selector::default()
}

fn label(key: &str, value: &str) -> Selector {
    Selector::from_iter([equals(key, value)])
}

fn in_shop(pods: Selector) -> PodSelector {
    let namespaces = Namespaces::Named("shop".into());
    PodSelector { namespaces, pods }
}

fn across(namespaces: Selector, pods: Selector) -> PodSelector {
    let namespaces = Namespaces::Matching(namespaces);
    PodSelector { namespaces, pods }
}

fn named(namespace: &str, name: &str) -> NamespacedName {
    NamespacedName {
        namespace: namespace.into(),
        name: name.into(),
    }
}

fn block(cidr: &str, except: &[&str]) -> Block {
    Block {
        cidr: cidr.parse().unwrap(),
        except: except.iter().map(|it| it.parse().unwrap()).collect(),
    }
}

fn range(first: i64, last: i64) -> PortRange {
    PortRange::new(first, last).unwrap()
}

fn ports(protocol: Protocol, destination: Port, source: PortRange) -> TrafficSpec {
    TrafficSpec::Traffic(Traffic::Ports {
        protocol,
        destination,
        source,
    })
}

#[test]
fn cidrs_are_read_as_the_api_server_reads_them() {
    for (text, expected) in [
        ("10.1.2.3/8", Some("10.0.0.0/8")),
        ("010.001.000.00/016", Some("10.1.0.0/16")),
        ("0.0.0.0/0", Some("0.0.0.0/0")),
        ("FD00:00000::1/64", Some("fd00::/64")),
        ("::/0", Some("::/0")),
        ("::ffff:10.1.2.3/112", Some("10.1.0.0/16")),
        ("::ffff:0:0/96", Some("0.0.0.0/0")),
        ("::ffff:10.1.2.3/95", Some("::fffe:0:0/95")),
        ("10.0.0.0", None),
        ("10.0.0.0/33", None),
        ("10.0.0.0/+8", None),
        ("10.0.0.0/8 ", None),
        ("0é.0.0.0/8", None),
        ("", None),
    ] {
        let expected = expected.map(|it| it.parse().unwrap());
        assert_eq!(super::block::cidr(text), expected, "{text}");
    }
}
