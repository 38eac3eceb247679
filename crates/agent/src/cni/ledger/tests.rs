use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use seine_model::{Frontend, Protocol};

use super::*;

fn owner(container: impl std::fmt::Display) -> Owner {
    Owner {
        network: "seine".into(),
        attachment: Attachment {
            container: format!("c{container}").try_into().unwrap(),
            interface: "eth0".parse().unwrap(),
        },
        pod: None,
    }
}

fn link(container: impl std::fmt::Display) -> PodLink {
    link_of(&owner(container).attachment)
}

fn cidrs(text: &str) -> DualStack<PodCidr> {
    let cidrs = text.split(',').map(|cidr| cidr.parse::<PodCidr>().unwrap());
    cidrs.collect()
}

fn addresses(text: &str) -> DualStack<IpAddr> {
    let addresses = text.split(',').map(|ip| ip.parse::<IpAddr>().unwrap());
    addresses.collect()
}

impl Ledger {
    fn take_next(
        &mut self,
        owner: &Owner,
        cidrs: DualStack<PodCidr>,
    ) -> Result<DualStack<IpAddr>, Refusal> {
        let record = self.allocate(owner, cidrs, &AddressAdvice::default())?;
        Ok(record.addresses)
    }
}

fn reloaded(ledger: &Ledger) -> Ledger {
    serde_json::from_slice(&serde_json::to_vec(ledger).unwrap()).unwrap()
}

#[test]
fn the_name_of_a_link_is_the_same_in_every_release() {
    assert_eq!(link(1).to_string(), "seined72e032fed");
}

#[test]
fn a_lost_ledger_passes_over_the_addresses_that_the_saved_view_has() {
    let range = cidrs("10.244.1.0/29");
    let known = || BTreeSet::from(["10.244.1.2", "10.244.1.5"].map(|it| it.parse().unwrap()));
    let mut ledger = Ledger::default();
    ledger.recall(known);
    ledger.adopt(&Links::new());
    let mut ledger = reloaded(&ledger);
    for number in [6, 3, 4, 2, 5] {
        // One that has a memory of its own is left alone.
        ledger.recall(known);
        let next = ledger.take_next(&owner(number), range);
        assert_eq!(next, Ok(addresses(&format!("10.244.1.{number}"))));
    }
}

#[test]
fn addresses_go_round_even_in_a_huge_range_and_across_a_restart() {
    let range = cidrs("10.244.1.0/24,fd5e:1::/64");
    let mut ledger = Ledger::default();
    let first = ledger.take_next(&owner(1), range);
    assert_eq!(first, Ok(addresses("10.244.1.2,fd5e:1::2")));
    ledger.release(link(1));
    let second = reloaded(&ledger).take_next(&owner(1), range);
    assert_eq!(second, Ok(addresses("10.244.1.3,fd5e:1::3")));
}

#[test]
fn the_address_freed_last_is_reused_last() {
    let range = cidrs("10.244.1.0/29");
    let mut ledger = Ledger::default();
    let held = [0, 1, 2, 3, 4].map(|n| ledger.take_next(&owner(n), range).unwrap());
    for n in [3, 1, 0] {
        ledger.release(link(n));
    }
    let mut ledger = reloaded(&ledger);
    for n in [3, 1, 0] {
        assert_eq!(ledger.take_next(&owner(10 + n), range), Ok(held[n]));
    }
}

#[test]
fn one_full_family_takes_nothing_from_the_other() {
    let range = cidrs("10.244.1.0/24,fd5e:1::/126");
    let mut ledger = Ledger::default();
    for n in 0..2 {
        ledger.take_next(&owner(n), range).unwrap();
    }
    let before = ledger.clone();
    let full = ledger.take_next(&owner(2), range).unwrap_err();
    let message = "all 2 Pod addresses of fd5e:1::/126 are in use";
    assert_eq!(full.to_string(), message);
    assert_eq!(ledger, before);
}

#[test]
fn an_attachment_with_the_same_hash_neither_finds_nor_replaces_the_record() {
    let (first, second) = (owner(497_391), owner(966_270));
    let range = cidrs("10.244.1.0/24");
    let mut ledger = Ledger::default();
    ledger.take_next(&first, range).unwrap();
    let taken = Refusal::Taken(link_of(&first.attachment));
    assert_eq!(ledger.take_next(&second, range), Err(taken));
    assert!(ledger.find(&second.attachment).is_none());
    assert!(ledger.find(&first.attachment).is_some());
}

fn host_port(address: &str, protocol: Protocol) -> HostPort {
    let address = address.parse().unwrap();
    HostPort {
        frontend: Frontend { address, protocol },
        port: 8080,
    }
}

#[test]
fn host_ports_clash_where_one_packet_could_match_both() {
    use Protocol::{Tcp, Udp};
    for (held, wanted, protocol, clash) in [
        ("0.0.0.0:80", "0.0.0.0:80", Tcp, Some("80/TCP")),
        ("0.0.0.0:80", "198.18.0.1:80", Tcp, Some("80/TCP")),
        ("[fd5e::1]:80", "[::]:80", Tcp, Some("[fd5e::1]:80/TCP")),
        ("198.18.0.1:80", "198.18.0.2:80", Tcp, None),
        ("0.0.0.0:80", "[::]:80", Tcp, None),
        ("0.0.0.0:80", "0.0.0.0:80", Udp, None),
    ] {
        let mut ledger = Ledger::default();
        for n in [1, 2] {
            ledger.take_next(&owner(n), cidrs("10.244.1.0/24")).unwrap();
        }
        let (held, wanted) = ([host_port(held, Tcp)], [host_port(wanted, protocol)]);
        ledger.assign_host_ports(link(1), &held).unwrap();
        let mut ledger = reloaded(&ledger);
        let refusal = ledger.clone().assign_host_ports(link(2), &wanted).err();
        let expected = |it| format!("hostPort {it} is already in use by eth0 of container c1");
        assert_eq!(refusal.map(|it| it.to_string()), clash.map(expected));

        ledger.release_host_ports(link(1), &Footprint::of(&wanted));
        let kept = &ledger.get(link(1)).unwrap().host_ports;
        assert_eq!(kept.is_empty(), clash.is_some());
        assert_eq!(ledger.assign_host_ports(link(2), &wanted), Ok(()));
    }
}

#[test]
fn a_link_without_a_record_gets_the_host_ports_that_lead_to_it() {
    let port = host_port("0.0.0.0:80", Protocol::Tcp);
    let mut ledger = Ledger::default();
    ledger.take_next(&owner(1), cidrs("10.244.1.0/24")).unwrap();
    ledger.assign_host_ports(link(1), &[port]).unwrap();
    let links = [(2, "10.244.1.7"), (3, "10.244.1.8")];
    let adopted = ledger.adopt(&links.map(|(n, ip)| (link(n), addresses(ip))).into());
    let found = [(port.frontend, "10.244.1.7:8080".parse().unwrap())];
    ledger.adopt_host_ports(&adopted, &found);
    let held = [1, 2, 3].map(|n| ledger.get(link(n)).unwrap().host_ports.clone());
    assert_eq!(held, [vec![], vec![port], vec![]]);

    let record = ledger.get(link(2)).unwrap();
    assert!(record.is_of(&owner(4), addresses("10.244.1.7")));
    assert!(!record.is_of(&owner(4), addresses("10.244.1.8")));
}

#[test]
fn gc_spares_what_is_listed_and_other_networks() {
    let range = cidrs("10.244.1.0/24");
    let mut ledger = Ledger::default();
    let adopted = [(1, "10.244.1.7"), (2, "10.244.1.8")];
    ledger.adopt(&adopted.map(|(n, ip)| (link(n), addresses(ip))).into());
    let elsewhere = Owner {
        network: "other".into(),
        ..owner(5)
    };
    for owner in [owner(3), owner(4), elsewhere] {
        ledger.take_next(&owner, range).unwrap();
    }
    let unlisted = ledger.unlisted("seine", &[owner(1).attachment, owner(3).attachment]);
    assert_eq!(BTreeSet::from_iter(unlisted), [link(2), link(4)].into());
}

#[test]
fn without_a_file_the_round_robin_goes_on_from_the_highest_address_in_use() {
    let mut ledger = Ledger::default();
    let links = [(1, "10.244.1.9"), (2, "10.244.1.4")].map(|(n, ip)| (link(n), addresses(ip)));
    assert_eq!(ledger.adopt(&links.into()).len(), 2);
    let next = ledger.next(cidrs("10.244.1.0/24"), &AddressAdvice::default());
    assert_eq!(next, Ok(addresses("10.244.1.10")));
}

fn sandbox_of_web(container: u8) -> Owner {
    Owner {
        pod: Some(crate::policy::samples::identity("web")),
        ..owner(container)
    }
}

#[test]
fn a_pod_gets_its_own_address_back_if_that_is_free_and_in_range() {
    let range = cidrs("10.244.1.0/24,fd5e:1::/64");
    let advice = AddressAdvice {
        own: addresses("10.244.1.77,fd5e:2::77"),
        ..AddressAdvice::default()
    };
    let mut ledger = Ledger::default();
    let first = ledger.allocate(&sandbox_of_web(1), range, &advice).unwrap();
    assert_eq!(first.addresses, addresses("10.244.1.77,fd5e:1::2"));
    assert_eq!(
        ledger.own_holders(&sandbox_of_web(2), advice.own),
        [link(1)]
    );
    assert_eq!(ledger.own_holders(&owner(2), advice.own), []);

    let second = ledger.allocate(&sandbox_of_web(2), range, &advice).unwrap();
    assert_eq!(second.addresses, addresses("10.244.1.2,fd5e:1::3"));
    assert!(reloaded(&ledger).get(link(2)).unwrap().serial > first.serial);
}

#[test]
fn a_barred_address_is_not_given_out_even_if_it_is_the_last() {
    let range = cidrs("fd5e:1::/126");
    let advice = AddressAdvice {
        barred: addresses("fd5e:1::2").iter().collect(),
        ..AddressAdvice::default()
    };
    let mut ledger = Ledger::default();
    let first = ledger.allocate(&owner(1), range, &advice).unwrap();
    assert_eq!(first.addresses, addresses("fd5e:1::3"));
    let second = ledger.allocate(&owner(2), range, &advice);
    assert!(matches!(second, Err(Refusal::Barred(_))));
}

/// How far an ADD or a DEL gets.
#[derive(Clone, Copy, Debug)]
enum Fate {
    Succeeds,
    DiskFull,
    WriteFails,
    CrashBeforeWrite,
    CrashAfterWrite,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Add(u8, Fate),
    Del(u8, Fate),
    SandboxVanishes(u8),
    Restart,
    Reboot,
    FileLost,
    FileBackedUp,
    FileRestored,
}

/// The ledger, driven in the order that the agent drives it, with what it saved and what is in use.
#[derive(Default)]
struct Node {
    range: DualStack<PodCidr>,
    ledger: Ledger,
    file: Ledger,
    backup: Ledger,
    links: Links,
}

impl Node {
    fn restart(&mut self) {
        self.ledger = reloaded(&self.file);
        self.ledger.adopt(&self.links);
    }

    fn add(&mut self, n: u8, fate: Fate) {
        if self.links.contains_key(&link(n)) {
            return;
        }
        self.ledger.release(link(n));
        if self
            .ledger
            .next(self.range, &AddressAdvice::default())
            .is_err()
        {
            for orphan in self.ledger.orphans(&self.links) {
                self.ledger.release(orphan);
            }
        }
        let Ok(addresses) = self.ledger.take_next(&owner(n), self.range) else {
            return;
        };
        if !matches!(fate, Fate::DiskFull) {
            self.file = self.ledger.clone();
        }
        if matches!(fate, Fate::Succeeds | Fate::CrashAfterWrite) {
            self.links.insert(link(n), addresses);
        }
        match fate {
            Fate::Succeeds => {}
            Fate::DiskFull => self.del(n, Fate::DiskFull),
            Fate::WriteFails => self.del(n, Fate::Succeeds),
            Fate::CrashBeforeWrite | Fate::CrashAfterWrite => self.restart(),
        }
    }

    fn del(&mut self, n: u8, fate: Fate) {
        if self.ledger.find(&owner(n).attachment).is_none() {
            return;
        }
        if !matches!(fate, Fate::WriteFails | Fate::CrashBeforeWrite) {
            self.links.remove(&link(n));
        }
        match fate {
            Fate::Succeeds => {
                self.ledger.release(link(n));
                self.file = self.ledger.clone();
            }
            Fate::DiskFull => drop(self.ledger.release(link(n))),
            Fate::WriteFails => {}
            Fate::CrashBeforeWrite | Fate::CrashAfterWrite => self.restart(),
        }
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Add(n, fate) => self.add(n, fate),
            Step::Del(n, fate) => self.del(n, fate),
            Step::SandboxVanishes(n) => drop(self.links.remove(&link(n))),
            Step::Restart => self.restart(),
            Step::Reboot => {
                self.links.clear();
                self.restart();
            }
            Step::FileLost => self.file = Ledger::default(),
            Step::FileBackedUp => self.backup = self.file.clone(),
            Step::FileRestored => self.file = self.backup.clone(),
        }
    }

    fn check(&self) {
        let mut held = BTreeSet::new();
        let records = self.ledger.records.values();
        for address in records.flat_map(|record| record.addresses.iter()) {
            assert!(held.insert(address), "{address} is held twice");
            let cidr = self.range.iter().find(|cidr| cidr.net().contains(&address));
            assert!(cidr.unwrap().pod_index(address).is_some());
        }
        for (link, addresses) in &self.links {
            assert_eq!(self.ledger.get(*link).unwrap().addresses, *addresses);
        }
    }
}

fn step() -> impl Strategy<Value = Step> {
    let fate = prop_oneof![
        6 => Just(Fate::Succeeds),
        1 => Just(Fate::DiskFull),
        1 => Just(Fate::WriteFails),
        1 => Just(Fate::CrashBeforeWrite),
        1 => Just(Fate::CrashAfterWrite),
    ];
    prop_oneof![
        20 => (0..20_u8, fate.clone()).prop_map(|(n, fate)| Step::Add(n, fate)),
        10 => (0..20_u8, fate).prop_map(|(n, fate)| Step::Del(n, fate)),
        3 => (0..20_u8).prop_map(Step::SandboxVanishes),
        2 => Just(Step::Restart),
        1 => Just(Step::Reboot),
        1 => Just(Step::FileLost),
        1 => Just(Step::FileBackedUp),
        2 => Just(Step::FileRestored),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_address_is_held_twice_and_the_range_can_still_be_filled(
        range in prop::sample::select(vec![
            "10.244.1.0/28",
            "fd5e:1::/125",
            "10.244.1.0/29,fd5e:1::/125",
            "10.244.1.0/29,fd5e:1::/64",
        ]),
        steps in prop::collection::vec(step(), 0..120),
    ) {
        let mut node = Node { range: cidrs(range), ..Node::default() };
        let capacity = node.range.iter().map(PodCidr::capacity).min().unwrap();
        let fill = (100..120).map(|n| Step::Add(n, Fate::Succeeds));
        for step in steps.into_iter().chain(fill) {
            node.take(step);
            node.check();
        }
        prop_assert_eq!(node.links.len() as u128, capacity);
    }
}
