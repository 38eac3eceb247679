//! The Nodes and `outside`, as parties to a matrix.

use anyhow::Result;
use ipnet::IpNet;
use seine_e2e::matrix::{Matrix, Party, Port};
use seine_e2e::{AWAY, Grid, HOME, Server, Stack};

/// Named `node1`, `node2` and `outside`.
fn parties(grid: &Grid) -> Result<[Party; 3]> {
    let cluster = grid.cluster;
    let stacks = [
        cluster.node(HOME)?,
        cluster.node(AWAY)?,
        cluster.outside.clone(),
    ];
    Ok(stacks.map(|stack| Party::new(&stack.name, &stack)))
}

/// The hosts dial the Pods. `outside` gets a route to each, by the Pod's own Node.
pub fn dialling_pods(grid: &Grid) -> Result<Matrix> {
    let mut matrix = grid.matrix();
    for pod in &matrix.targets {
        let node = grid.cluster.lab.addresses(pod.stack.node.unwrap_or(HOME))?;
        for (address, node) in pod.stack.addresses.iter().zip(node) {
            let route = format!("ip route replace {address} via {node}");
            grid.cluster.outside.run(&route)?;
        }
    }
    matrix.sources = parties(grid)?.into();
    Ok(matrix)
}

/// The Pods dial the hosts, for as long as the servers are kept.
pub fn dialled_by_pods(grid: &Grid) -> Result<(Matrix, [Server; 3])> {
    let hosts = parties(grid)?;
    let servers = Server::group(hosts.each_ref().map(|host| &host.stack))?;
    let port = servers[0].port;
    let mut matrix = grid.matrix_on(&[Port::Tcp(port), Port::Udp(port)]);
    matrix.targets = hosts.into();
    Ok((matrix, servers))
}

/// The stack's IPv4 and IPv6 address, each as a block of its own.
pub fn blocks(stack: &Stack) -> [IpNet; 2] {
    [0, 1].map(|family| stack.addresses[family].into())
}
