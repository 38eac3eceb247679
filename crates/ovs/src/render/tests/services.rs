use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddr};

use seine_model::{Frontend, Kind, Protocol, RowKey, Service, Update};

use super::agent::Agent;
use crate::openflow::{Action, Group, GroupId};
use crate::render::{Owner, Part};

fn frontend(number: u32) -> Frontend {
    Frontend {
        address: (Ipv4Addr::from_bits(0x0a60_0000 + number), 80).into(),
        protocol: Protocol::Tcp,
    }
}

fn service(number: u32, endpoints: impl IntoIterator<Item = u32>) -> Update {
    let endpoint = |nth| SocketAddr::from((Ipv4Addr::from_bits(0x0af4_0000 + nth), 8080));
    let service = Service {
        endpoints: endpoints.into_iter().map(endpoint).collect(),
        ..Service::default()
    };
    Update::Service(frontend(number), Some(service))
}

fn part(agent: &Agent, number: u32) -> &Part {
    &agent.parts[&Owner::Row(RowKey::Service(frontend(number)))]
}

fn groups_for(endpoints: impl IntoIterator<Item = u32>) -> Vec<Group> {
    let mut agent = Agent::new(Kind::Service, 0);
    assert_eq!(agent.apply([service(1, endpoints)]), []);
    part(&agent, 1).groups.clone()
}

/// The share of the connections that each endpoint gets from `group` on.
fn add_shares(groups: &[Group], group: &Group, share: f64, shares: &mut BTreeMap<String, f64>) {
    let total: f64 = group.buckets.iter().map(|it| f64::from(it.weight)).sum();
    for bucket in &group.buckets {
        let share = share * f64::from(bucket.weight) / total;
        match &bucket.actions[..] {
            [Action::Group(id)] => {
                let next = groups.iter().find(|it| it.id == *id).unwrap();
                add_shares(groups, next, share, shares);
            }
            actions => *shares.entry(format!("{actions:?}")).or_default() += share,
        }
    }
}

#[test]
fn every_endpoint_gets_about_its_share_from_groups_that_fit_a_message() {
    for count in (2..=17).chain([512, 513, 3000]) {
        let (groups, mut shares) = (groups_for(0..count), BTreeMap::new());
        add_shares(&groups, groups.last().unwrap(), 1.0, &mut shares);
        assert_eq!(shares.len(), count as usize);
        for share in shares.values() {
            let ratio = share * f64::from(count);
            assert!((0.93..1.07).contains(&ratio), "{ratio} among {count}");
        }
        assert!(groups.iter().all(|group| group.buckets.len() <= 600));
    }
}

#[test]
fn one_more_endpoint_of_thousands_changes_one_leaf_and_at_most_the_root() {
    let (before, after) = (groups_for(0..3000), groups_for(0..3001));
    let leaves = &after[..after.len() - 1];
    assert!(leaves.len() >= 6);
    assert_eq!(leaves.iter().filter(|it| !before.contains(it)).count(), 1);
}

#[test]
fn no_two_rows_share_a_group_and_a_new_agent_keeps_their_numbers() {
    let mut agent = Agent::new(Kind::Service, 0);
    // Enough for some to prefer one number. In this order the later frontend gets it.
    for number in (0..4000).rev() {
        agent.apply([service(number, 0..2)]);
    }
    let ids = (0..4000).map(|number| part(&agent, number).groups[0].id);
    assert_eq!(BTreeSet::<GroupId>::from_iter(ids).len(), 4000);

    agent.render(None);
    assert!(agent.successor().parts == agent.parts);
    let adopted = std::mem::take(&mut agent.parts);
    assert!(agent.successor().parts != adopted, "no numbers clashed");
}

#[test]
fn a_stored_memo_gives_a_frontend_its_number() {
    let mut agent = Agent::new(Kind::Service, 0);
    let owner = Owner::Row(RowKey::Service(frontend(1)));
    let memo = br#"{"number":77,"alias":"169.254.1.2:3"}"#;
    agent.renderers.adopt(owner, memo);
    agent.apply([service(1, 0..2)]);
    assert_eq!(part(&agent, 1).memo, br#"{"number":77,"alias":null}"#);
}
