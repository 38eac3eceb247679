//! Blocks with exceptions, as plain prefixes.

use ipnet::IpNet;

use crate::Block;

/// The fewest prefixes that hold just the addresses that any of `blocks` does, in ascending order.
pub fn flatten(blocks: &[&Block]) -> Box<[IpNet]> {
    let mut nets = Vec::new();
    for block in blocks {
        subtract(block.cidr.trunc(), &block.except, &mut nets);
    }
    // A prefix sorts before those inside it.
    nets.sort_unstable();
    let mut merged: Vec<IpNet> = Vec::new();
    for mut net in nets {
        if merged.last().is_some_and(|last| last.contains(&net)) {
            continue;
        }
        while let Some(both) = net.supernet()
            && merged.pop_if(|last| last.is_sibling(&net)).is_some()
        {
            net = both;
        }
        merged.push(net);
    }
    merged.into()
}

fn subtract(net: IpNet, except: &[IpNet], rest: &mut Vec<IpNet>) {
    if except.iter().any(|hole| hole.contains(&net)) {
        return;
    }
    let holes = Vec::from_iter(except.iter().copied().filter(|hole| net.contains(hole)));
    if holes.is_empty() {
        rest.push(net);
        return;
    }
    // It is larger than a hole, so it has halves.
    for end in [net.network(), net.broadcast()] {
        let half = IpNet::new_assert(end, net.prefix_len() + 1).trunc();
        subtract(half, &holes, rest);
    }
}
