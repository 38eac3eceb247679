//! The keys under `egress`, and the feature gate.

use anyhow::{Result, ensure};
use seine_e2e::Setup::Egress;
use seine_e2e::{Cluster, HOME, Server, Suite, eventually};
use serde_json::json;

use super::THIRD;
use super::objects::{Pods, egress};
use super::ownership::{limit, shared_out};
use super::pool::{Pool, on};
use super::sources::comes_to_leave_from;
use crate::permissions;
use crate::policy::webhook::refused;

pub const VALUES: &[&str] = &[
    "egress.maxEgressIPsPerNode=4",
    "egress.fallbackToNodeIP=true",
];

pub fn register(suite: &mut Suite) {
    suite.with_values(
        &[Egress],
        VALUES,
        a_node_takes_the_configured_number_unless_its_annotation_differs,
    );
    suite.with_values(
        &[Egress],
        VALUES,
        with_the_fallback_an_ownerless_egress_leaves_from_the_node,
    );
    suite.with_values(
        &[Egress],
        VALUES,
        turning_the_gate_off_leaves_no_address_socket_or_right,
    );
}

fn a_node_takes_the_configured_number_unless_its_annotation_differs(
    cluster: &Cluster,
) -> Result<()> {
    Pool::during(cluster, on(&[THIRD]), |pool| {
        let egresses = (0..3).map(|_| pool.egress(Pods::None));
        let egresses = egresses.collect::<Result<Vec<_>>>()?;
        shared_out(&egresses, &[(THIRD, 4)])?;
        limit(cluster, THIRD, Some(5))?;
        shared_out(&egresses, &[(THIRD, 5)])?;
        limit(cluster, THIRD, None)
    })
}

fn with_the_fallback_an_ownerless_egress_leaves_from_the_node(cluster: &Cluster) -> Result<()> {
    let (client, server) = (&cluster.client, Server::start(&cluster.outside)?);
    let (to, node) = (&server.addresses, cluster.lab.addresses(HOME)?);
    Pool::during(cluster, on(&[THIRD]), |pool| {
        let (egress, object) = (
            pool.egress(Pods::All)?,
            format!("externalippool/{}", pool.name),
        );
        let select = |nodes| cluster.patch(&object, &json!({"spec": {"nodeSelector": on(nodes)}}));
        comes_to_leave_from(client, to, &egress.addresses)?;
        select(&[seine_lab::Node(9)])?;
        comes_to_leave_from(client, to, &node)?;
        select(&[THIRD])?;
        comes_to_leave_from(client, to, &egress.addresses)?;
        cluster.kubectl(&format!("delete {object}"))?;
        comes_to_leave_from(client, to, &node)
    })
}

fn turning_the_gate_off_leaves_no_address_socket_or_right(cluster: &Cluster) -> Result<()> {
    let (client, server) = (&cluster.client, Server::start(&cluster.outside)?);
    let gossips = || {
        anyhow::Ok(
            !cluster
                .node(THIRD)?
                .run("ss -Huan sport = :10351")?
                .is_empty(),
        )
    };
    Pool::during(cluster, on(&[THIRD]), |pool| {
        let standing = pool.egress(Pods::All)?;
        comes_to_leave_from(client, &server.addresses, &standing.addresses)?;
        assert!(gossips()?);

        cluster.configure(&["featureGates.Egress=false"])?;
        comes_to_leave_from(client, &server.addresses, &cluster.lab.addresses(HOME)?)?;
        standing.comes_to_be_held_by(&[])?;
        assert!(!gossips()?);
        let new = egress("new", Pods::None, json!({"externalIPPool": pool.name}));
        refused(pool.objects.submit(&new), "feature gate is off")?;
        eventually("the rights to go", || {
            let rights = [
                permissions::of_agent(cluster)?,
                permissions::of_controller(cluster)?,
            ]
            .concat();
            let left = rights.iter().find(|it| permissions::is_for_egress(it));
            ensure!(left.is_none(), "there is still {left:?}");
            Ok(())
        })
    })
}
