//! Another release may have pinned maps of another layout. `make test-upgrade` has a whole such release.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use libbpf_rs::{MapCore, MapFlags, ObjectBuilder};
use seine_datapath::suite::bed::{Bed, cases, limits};
use seine_model::Kind;

use crate::capacity::pins;
use crate::{BPFFS, EBPF};

/// Its fields have changed places and sizes, and it has one more.
const OTHER: &str = r#"
struct addr { unsigned word[4]; };
struct pod { unsigned char mac[6], extra[2]; unsigned long long ifindex; };
struct {
    int (*type)[1], (*max_entries)[8192];
    struct addr *key;
    struct pod *value;
} pods __attribute__((section(".maps"), used));
"#;

/// In the calling thread's namespaces.
fn pin_pods_in_the_other_layout() {
    let [source, object] = ["/run/other.c", "/run/other.o"];
    fs::write(source, OTHER).unwrap();
    let mut clang = Command::new(env::var_os("CLANG").unwrap_or("clang".into()));
    let compiled = clang.args(["--target=bpf", "-g", "-c", source, "-o", object]);
    assert!(compiled.status().unwrap().success());
    let object = ObjectBuilder::default().open_file(object).unwrap();
    let mut object = object.load().unwrap();
    let mut map = object.maps_mut().next().unwrap();

    let listed = seine_ebpf::list_pinned(Path::new(BPFFS), |name| name == "pods").unwrap();
    for entry in &listed["pods"] {
        let value = [
            &entry["value.mac"][..],
            &[0xff; 2],
            &entry["value.ifindex"],
            &[0; 4],
        ];
        map.update(&entry["key.word"], &value.concat(), MapFlags::ANY)
            .unwrap();
    }
    let path = format!("{BPFFS}/seine/v1/pods_8192");
    fs::remove_file(&path).unwrap();
    map.pin(path).unwrap();
}

#[test]
fn a_map_of_another_layout_is_converted_even_if_an_agent_dies_on_the_way() {
    let bed = Bed::new(EBPF);
    let (node, (client, pods)) = (&bed.nodes[0], bed.pods());
    let (before, state) = (pins(node), node.stop());
    node.run(pin_pods_in_the_other_layout);
    node.open(EBPF, limits(1024), &state).unwrap();
    assert!(pins(node).iter().any(|it| it.starts_with("pods_8192_")));

    node.open(EBPF, limits(1024), &node.stop()).unwrap();
    // The new programs run, and no Pod's row has been written.
    node.sync(&[Kind::Node]);
    for (family, pod) in cases(&pods) {
        let server = pod.serve(family);
        client.reach(server.address, &server);
    }
    let of_pods = |mut pins: std::collections::BTreeSet<String>| {
        pins.retain(|it| it.starts_with("pods"));
        pins
    };
    assert_eq!(of_pods(pins(node)), of_pods(before));
    bed.assert_no_drops();
}
