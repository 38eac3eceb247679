//! ClusterGroup and Group.

use seine_api::crd;
use seine_policy::{Block, Defect, GroupSpec, Name};

use super::field::{Field, in_spec};
use super::{block, peer, selector, shared};

pub fn cluster_group(group: &crd::ClusterGroup) -> GroupSpec {
    project(&group.spec, None)
}

pub fn unreadable_group(error: &str) -> GroupSpec {
    GroupSpec::Defective(Defect {
        field: "spec".to_owned(),
        reason: format!("Seine cannot read this object: {error}"),
    })
}

pub fn group(group: &crd::Group) -> GroupSpec {
    let home = shared::name(group.metadata.namespace.as_deref().unwrap_or_default());
    project(&group.spec, Some(&home))
}

/// All of them, where a projection keeps the first. They are the same in both kinds of group.
pub fn group_defects(spec: &crd::GroupSpec) -> Vec<Defect> {
    in_spec(|field| members(spec, None, field)).1
}

fn project(spec: &crd::GroupSpec, home: Option<&Name>) -> GroupSpec {
    let (members, defects) = in_spec(|field| members(spec, home, field));
    let defective = defects.into_iter().next().map(GroupSpec::Defective);
    defective.or(members).unwrap_or(GroupSpec::Empty)
}

/// `None` where there are none, or there is a defect.
fn members(spec: &crd::GroupSpec, home: Option<&Name>, field: Field) -> Option<GroupSpec> {
    if spec.external_entity_selector.is_some() {
        field.at("externalEntitySelector").unsupported(
            "externalEntitySelector",
            "select the addresses with ipBlocks",
        );
    }
    let (namespaces, pods) = (spec.namespace_selector.as_ref(), spec.pod_selector.as_ref());
    let ways = [
        namespaces.or(pods).is_some(),
        spec.node_selector.is_some(),
        spec.ip_blocks.is_some(),
        spec.service_reference.is_some(),
        spec.child_groups.is_some(),
    ];
    if ways.into_iter().filter(|set| *set).count() > 1 {
        field.report(
            "a group selects in one way, and only podSelector and namespaceSelector go together: \
            make a group for each, and join them with childGroups",
        );
    }

    // Each part is read, used or not, so that one defect hides no other.
    let pods = selector::custom_pods(home, namespaces, pods, field);
    let nodes = selector::custom(spec.node_selector.as_ref(), field.at("nodeSelector"));
    let blocks = blocks(spec.ip_blocks.as_deref().unwrap_or_default(), field);
    if let Some(children) = &spec.child_groups {
        let children = Box::from_iter(children.iter().map(|name| shared::name(name)));
        (!children.is_empty()).then_some(GroupSpec::Children(children))
    } else if spec.ip_blocks.is_some() {
        (!blocks.is_empty()).then_some(GroupSpec::Blocks(blocks))
    } else if let Some(service) = &spec.service_reference {
        Some(GroupSpec::Service(peer::reference(service)))
    } else if spec.node_selector.is_some() {
        nodes.map(GroupSpec::Nodes)
    } else {
        let pods = pods.filter(|pods| *pods != selector::no_pods());
        pods.map(GroupSpec::Pods)
    }
}

fn blocks(written: &[crd::IpBlock], field: Field) -> Box<[Block]> {
    let blocks = field.each("ipBlocks", written, |it, field| {
        block::block(&it.cidr, &it.except, field)
    });
    let blocks = Box::from_iter(blocks.into_iter().flatten());
    if block::casts(&blocks) == (true, true) {
        let reason = "multicast ranges cannot go with unicast ones: give them a group of their own";
        field.at("ipBlocks").report(reason);
    }
    blocks
}
