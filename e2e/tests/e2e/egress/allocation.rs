//! The controller's share: which Egress gets which address.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Result, ensure};
use seine_e2e::{Cluster, HOME, Objects, PodSpec, Server, Setup, Suite, eventually};
use serde_json::json;

use super::link;
use super::objects::{
    ALLOCATED, Pods, allocated, egress, explains, pool, unserved_pool, usage_reaches,
};
use super::pool::Block;
use super::sources::{comes_to_leave_from, never_leaking};

pub fn register(suite: &mut Suite) {
    suite.with_policy(
        &[Setup::Egress],
        a_pool_gives_each_host_address_once_and_follows_edits,
    );
    suite.with_policy(
        &[Setup::Egress],
        traffic_follows_the_deletion_and_re_creation_of_a_pool,
    );
    suite.alone(&[Setup::Egress], a_new_leader_keeps_every_allocation);
}

fn from_pool(pool: &str, names: &[&str]) -> String {
    let document = |name: &&str| egress(name, Pods::None, json!({"externalIPPool": pool}));
    names.iter().map(document).collect()
}

fn addresses(cluster: &Cluster, names: &[&str]) -> Result<Vec<IpAddr>> {
    names.iter().map(|name| allocated(cluster, name)).collect()
}

fn a_pool_gives_each_host_address_once_and_follows_edits(cluster: &Cluster) -> Result<()> {
    let host = |last| IpAddr::from([198, 19, 32, last]);
    let asking = |name, last| {
        egress(
            name,
            Pods::None,
            json!({"externalIPPool": "small", "egressIP": host(last)}),
        )
    };
    Objects::during(cluster, |objects| {
        let cidr = json!({"cidr": "198.19.32.0/29"});
        objects.apply(&(unserved_pool("small", json!([cidr])) + &asking("asked", 3)))?;
        assert_eq!(allocated(cluster, "asked")?, host(3));
        let names = ["any-1", "any-2", "any-3", "any-4", "any-5"];
        objects.apply(&from_pool("small", &names))?;
        let given = addresses(cluster, &names)?;
        assert_eq!(
            BTreeSet::from_iter(given.clone()),
            [1, 2, 4, 5, 6].map(host).into()
        );
        usage_reaches(cluster, "small", 6, 6)?;

        objects.apply(&from_pool("small", &["late"]))?;
        explains(cluster, "late", ALLOCATED, "small")?;
        cluster.kubectl("delete egress asked")?;
        assert_eq!(allocated(cluster, "late")?, host(3));

        objects.apply(&from_pool("small", &["later"]))?;
        explains(cluster, "later", ALLOCATED, "small")?;
        let more = json!({"start": host(20), "end": host(21)});
        objects.apply(&unserved_pool("small", json!([cidr, more])))?;
        assert!([host(20), host(21)].contains(&allocated(cluster, "later")?));
        usage_reaches(cluster, "small", 7, 8)?;
        // The manifest has no address, and a lower one is free.
        let kept = allocated(cluster, "later")?;
        cluster.kubectl("delete egress late")?;
        let replace = ["replace", "--validate=false", "--filename=-"];
        let kubectl = cluster.lab.kubectl();
        eventually("a replacement that races no status", || {
            Ok(kubectl.run_with_input(replace, &from_pool("small", &["later"]))?)
        })?;
        usage_reaches(cluster, "small", 6, 8)?;
        assert_eq!(allocated(cluster, "later")?, kept);
        assert_eq!(addresses(cluster, &names)?, given);

        let huge: ipnet::IpNet = "fd5e:32::/64".parse()?;
        objects.apply(
            &(unserved_pool("huge", json!([{"cidr": huge}]))
                + &from_pool("huge", &["one-of-many"])),
        )?;
        let address = allocated(cluster, "one-of-many")?;
        assert!(
            huge.contains(&address) && address != huge.network(),
            "{address}"
        );

        objects.apply(&from_pool("huge", &["any-1"]))?;
        usage_reaches(cluster, "small", 5, 8)?;
        let moved = allocated(cluster, "any-1")?;
        assert!(huge.contains(&moved) && moved != address, "{moved}");
        Ok(())
    })
}

fn traffic_follows_the_deletion_and_re_creation_of_a_pool(cluster: &Cluster) -> Result<()> {
    let (server, block) = (Server::start(&cluster.outside)?, Block::borrow()?);
    let to = &server.addresses[..1];
    let (first, second) = (block.next(to[0].ip())?, block.next(to[0].ip())?);
    Objects::during(cluster, |objects| {
        objects.apply(&egress(
            "patient",
            Pods::App("patient"),
            json!({"externalIPPool": "fickle"}),
        ))?;
        explains(cluster, "patient", ALLOCATED, "fickle")?;
        let [mut pod] = cluster.pods([PodSpec::new("patient", HOME).app("patient")])?;
        // Once the pool's family is known, IPv6 is none of this Egress's business.
        pod.addresses.truncate(1);
        never_leaking(cluster, &[&pod], &[first, second], || {
            for address in [first, first, second] {
                let ranges = json!([{"start": address, "end": address}]);
                objects.apply(&pool("fickle", ranges, json!({})))?;
                comes_to_leave_from(&pod, to, &[address])?;
                assert_eq!(allocated(cluster, "patient")?, address);
                usage_reaches(cluster, "fickle", 1, 1)?;

                cluster.kubectl("delete externalippool fickle")?;
                explains(cluster, "patient", ALLOCATED, "fickle")?;
                eventually("the address to go", || {
                    let holders = link::holders(cluster, address)?;
                    ensure!(holders.is_empty(), "{holders:?} have it");
                    Ok(())
                })?;
            }
            Ok(())
        })
    })
}

fn a_new_leader_keeps_every_allocation(cluster: &Cluster) -> Result<()> {
    let controllers = cluster.controllers();
    Objects::during(cluster, |objects| {
        let ranges = json!([{"start": "198.19.33.1", "end": "198.19.33.4"}]);
        let old = ["old-1", "old-2", "old-3"];
        objects.apply(&(unserved_pool("lasting", ranges) + &from_pool("lasting", &old)))?;
        let given = addresses(cluster, &old)?;
        // A leader that counted from the start again would now move the other two.
        cluster.kubectl("delete egress old-1")?;

        let leader = controllers.leader()?;
        cluster.kubectl(&format!(
            "delete pod --namespace=kube-system --wait=false {}",
            leader.pod
        ))?;
        let new = ["a-new-1", "a-new-2"];
        eventually("a webhook to answer", || {
            objects.apply(&from_pool("lasting", &new))
        })?;
        controllers.successor(&leader)?;
        cluster.lab.wait_ready()?;

        assert_eq!(addresses(cluster, &old[1..])?, given[1..]);
        let all = BTreeSet::from_iter([addresses(cluster, &new)?, given[1..].into()].concat());
        assert_eq!(all.len(), 4, "{all:?}");
        usage_reaches(cluster, "lasting", 4, 4)
    })
}
