//! Another release may have pinned maps of another layout. `make test-upgrade` has a whole such release.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use libbpf_rs::{MapCore, MapFlags, MapHandle, Object, ObjectBuilder};
use seine_datapath::suite::bed::{Bed, Plan, cases, limits};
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

/// A trie whose key has another field before the address, and flows with a wider slot.
const INCONVERTIBLE: [(&str, &str); 2] = [
    ("peers", "struct key { unsigned length, other, word[4]; }; struct value { unsigned word[4]; };
        struct { int (*type)[11], (*max_entries)[1], (*map_flags)[1]; struct key *key; struct value *value; }"),
    ("flows", "struct { int (*type)[1], (*max_entries)[1]; unsigned *key; unsigned long long *value; }"),
];

/// This and the next in the calling thread's namespaces.
fn load(text: &str) -> Object {
    let [source, object] = ["/run/other.c", "/run/other.o"];
    fs::write(source, text).unwrap();
    let mut clang = Command::new(env::var_os("CLANG").unwrap_or("clang".into()));
    let compiled = clang.args(["--target=bpf", "-g", "-c", source, "-o", object]);
    assert!(compiled.status().unwrap().success());
    let object = ObjectBuilder::default().open_file(object).unwrap();
    object.load().unwrap()
}

fn pin_pods_in_the_other_layout() {
    let mut object = load(OTHER);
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

#[test]
fn what_the_old_programs_write_until_they_are_replaced_is_kept() {
    const NARROW: &str = r#"struct counts { unsigned packets; };
        struct { int (*type)[1], (*max_entries)[131072]; unsigned long long *key; struct counts *value; }
        rule_counts __attribute__((section(".maps"), used));"#;
    let bed = Bed::new(EBPF);
    let (node, path) = (
        &bed.nodes[0],
        format!("{BPFFS}/seine/v1/rule_counts_131072"),
    );
    let count = |packets: u32| {
        let (old, rule) = (
            MapHandle::from_pinned_path(&path).unwrap(),
            7_u64.to_ne_bytes(),
        );
        (old.update(&rule, &packets.to_ne_bytes(), MapFlags::ANY)).unwrap();
    };
    let state = node.stop();
    node.run(|| {
        fs::remove_file(&path).unwrap();
        load(NARROW).maps_mut().next().unwrap().pin(&path).unwrap();
        count(1);
    });
    node.open(EBPF, Plan::default().limits, &state).unwrap();
    node.run(|| count(2));
    node.sync(&[Kind::Node]);
    let list = || seine_ebpf::list_pinned(Path::new(BPFFS), |name| name == "rule_counts").unwrap();
    let counts = &node.run(list)["rule_counts"];
    let packets = Vec::from_iter(counts.iter().map(|it| &it["value.packets"]));
    assert_eq!(packets, [&2_u64.to_ne_bytes()]);
}

#[test]
fn a_layout_that_cannot_be_converted_is_refused_and_the_old_programs_carry_on() {
    for (name, definition) in INCONVERTIBLE {
        let bed = Bed::new(EBPF);
        let (node, (client, pods)) = (&bed.nodes[0], bed.pods());
        let pin = pins(node).into_iter().find(|it| it.starts_with(name));
        let (path, state) = (format!("{BPFFS}/seine/v1/{}", pin.unwrap()), node.stop());
        node.run(|| {
            let section = r#"__attribute__((section(".maps"), used))"#;
            let mut object = load(&format!("{definition} {name} {section};"));
            fs::remove_file(&path).unwrap();
            object.maps_mut().next().unwrap().pin(&path).unwrap();
        });
        let refusal = node.open(EBPF, Plan::default().limits, &state).unwrap_err();
        let expected = format!("map {name} has a layout");
        assert!(refusal.to_string().contains(&expected), "{refusal}");
        for (family, pod) in cases(&pods) {
            let server = pod.serve(family);
            client.reach(server.address, &server);
        }
    }
}
