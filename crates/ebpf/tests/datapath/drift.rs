//! Programs that something else has detached are noticed and attached again.

use std::process::Command;

use seine_datapath::suite::bed::{Bed, cases};
use seine_model::wiring::{GATEWAY_PORT, TUNNEL};
use seine_model::{Kind, RowKey};

use crate::EBPF;

#[test]
fn a_resync_attaches_a_program_that_was_removed() {
    let bed = Bed::new(EBPF);
    let (node, (client, pods)) = (&bed.nodes[0], bed.pods());
    for (link, row) in [
        (GATEWAY_PORT.to_owned(), RowKey::Node),
        (TUNNEL.to_owned(), RowKey::Node),
        (client.link.to_string(), RowKey::Pod(client.link)),
    ] {
        let arguments = ["qdisc", "delete", "dev", &link, "clsact"];
        assert!(
            node.run(|| Command::new("tc").args(arguments).status())
                .unwrap()
                .success()
        );
        assert_eq!(node.sync(&Kind::ALL), [row]);
        for (family, pod) in cases(&pods) {
            let server = pod.serve(family);
            client.reach(server.address, &server);
            node.reach(server.address, &server);
        }
    }
}
