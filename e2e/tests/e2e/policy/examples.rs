//! The files in `examples/policy`, unchanged, on the Namespaces and Pods that they name.

use std::fs;

use anyhow::{Context, Result};
use seine_e2e::Setup::Dual;
use seine_e2e::matrix::Outcome::{self, Connected, Rejected};
use seine_e2e::matrix::Port::{Tcp, Udp};
use seine_e2e::matrix::{Matrix, Party, Path};
use seine_e2e::{AWAY, Cluster, HOME, Objects, PodSpec, Server, Suite};
use serde_json::json;

use super::logging;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/policy");

type Expected = fn(&Path) -> Outcome;

const EXAMPLES: [(&str, Expected); 5] = [
    ("default-deny.yaml", default_deny),
    ("groups.yaml", groups),
    ("logging.yaml", logged),
    ("namespace-isolation.yaml", namespace_isolation),
    ("tiers.yaml", tiers),
];

pub fn register(suite: &mut Suite) {
    suite.with_policy(&[Dual], each_example_does_what_it_says);
}

fn default_deny(path: &Path) -> Outcome {
    let dns = path.from("shop/*") && path.to("*/dns") && path.port == Udp(53);
    let db = path.from("*/web") && path.to("*/db") && path.port == Tcp(5432);
    Outcome::dropped_if((path.from("shop/*") || path.to("shop/*")) && !dns && !db)
}

fn groups(path: &Path) -> Outcome {
    Outcome::dropped_if(path.to("*/db") && !(path.from("*/api") && path.port == Tcp(5432)))
}

fn logged(path: &Path) -> Outcome {
    match path.to("*/db") && !path.from("*/web") {
        true => Rejected,
        false => Connected,
    }
}

fn namespace_isolation(path: &Path) -> Outcome {
    Outcome::dropped_if(path.to("billing/*") || (path.to("shop/*") && !path.from("shop/*")))
}

fn tiers(path: &Path) -> Outcome {
    let tenant = "shop/* billing/*";
    if !path.to(tenant) || (path.from("monitoring/*") && path.port == Tcp(9100)) {
        Connected
    } else if path.from(tenant) {
        Outcome::dropped_if(path.to("*/db") && path.port != Tcp(5432))
    } else {
        Rejected
    }
}

fn start(cluster: &Cluster) -> Result<[Party; 5]> {
    let tenant = json!({"tenant": "retail"});
    let mut objects = Vec::new();
    for (name, labels) in [
        ("shop", &tenant),
        ("billing", &tenant),
        ("monitoring", &json!({})),
    ] {
        let metadata = json!({"name": name, "labels": labels});
        objects.push(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}));
        let metadata = json!({"namespace": name, "name": "default"});
        objects.push(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}));
    }
    objects.push(json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"namespace": "shop", "name": "db"},
        "spec": {"selector": {"app": "db"}, "ports": [{"port": 5432}]},
    }));
    cluster.apply(&objects)?;

    let pods = [
        ("shop", "web", "app", "web", HOME),
        ("shop", "db", "app", "db", AWAY),
        ("billing", "api", "app", "api", AWAY),
        ("monitoring", "scraper", "app", "scraper", HOME),
        ("kube-system", "dns", "k8s-app", "kube-dns", AWAY),
    ];
    let stacks = cluster.pods(pods.map(|(namespace, name, key, value, node)| {
        let metadata = json!({"metadata": {"name": name, "labels": {key: value}}});
        PodSpec::new(name, node)
            .in_namespace(namespace)
            .with(metadata)
    }))?;
    Ok(std::array::from_fn(|index| {
        let (namespace, name, ..) = pods[index];
        Party::new(&format!("{namespace}/{name}"), &stacks[index])
    }))
}

fn each_example_does_what_it_says(cluster: &Cluster) -> Result<()> {
    let files = fs::read_dir(FOLDER)?.map(|entry| Ok(entry?.file_name()));
    let mut files = files.collect::<Result<Vec<_>>>()?;
    files.sort();
    assert_eq!(files, EXAMPLES.map(|(file, _)| file));

    let parties = start(cluster)?;
    let matrix = Matrix::among(&parties, &[Udp(53), Tcp(5432), Tcp(9100)]);
    let mut servers = Vec::new();
    for party in &parties {
        for port in &matrix.ports {
            servers.push(Server::on_port(&party.stack, port.number())?);
        }
    }
    for (file, expected) in EXAMPLES {
        matrix.becomes(|_| Connected)?;
        let text = fs::read_to_string(format!("{FOLDER}/{file}"))?;
        let outcome = Objects::during(cluster, |objects| {
            objects.apply(&text)?;
            matrix.becomes(expected)
        });
        outcome.context(file)?;
    }
    logging::finds(
        cluster,
        AWAY,
        ":shop/audit-db web Ingress Allow ",
        " db-access",
    )?;
    logging::finds(
        cluster,
        AWAY,
        ":shop/audit-db everyone-else Ingress Reject ",
        " db-refused",
    )
}
