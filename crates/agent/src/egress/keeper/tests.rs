//! One Node's keeper with the real membership, in simulated time. No other Node answers.

use seine_host::FoundLease;
use seine_membership::{Key, LEASE, NoOwner, Node, Pool};
use seine_model::{DesiredState, EgressIp};

use super::*;

const KEY: &[u8] = b"AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=";
const SECOND: Duration = Duration::from_secs(1);

struct Bed {
    keeper: Keeper,
    now: Instant,
    can_gossip: bool,
    /// Rows that the loop has been sent, and has not written.
    queue: Vec<Update>,
    kernel: DesiredState,
    announced: Vec<IpAddr>,
}

fn ip(host: u8) -> IpAddr {
    [198, 18, 9, host].into()
}

fn layout(selected: &[&str], hosts: &[u8]) -> Arc<Layout> {
    let node = Node {
        addresses: [IpAddr::from([198, 18, 0, 1])].into_iter().collect(),
        cordoned: false,
        capacity: 255,
    };
    let pool = Pool {
        nodes: selected.iter().map(|name| name.to_string()).collect(),
        addresses: hosts.iter().map(|host| (ip(*host), 0)).collect(),
    };
    Arc::new(Layout {
        nodes: [("a".to_owned(), node)].into(),
        pools: vec![pool],
    })
}

impl Bed {
    /// `held` is `None` if the kernel has no table.
    fn new(held: Option<&[u8]>, saved: Option<Arc<Layout>>, fallback: bool) -> Self {
        let now = Instant::now();
        let found = |host: &u8| FoundEgressIp {
            mark: Some(u32::from(*host).try_into().unwrap()),
            pool: Some(FoundLease {
                interface: "eth0".parse().unwrap(),
                until: Some(now + LEASE / 2),
            }),
        };
        let start = Start {
            name: "a".to_owned(),
            port: 10351,
            fallback,
            found: held.map(|hosts| hosts.iter().map(|it| (ip(*it), found(it))).collect()),
            layout: saved,
            keys: SavedKeys::default(),
        };
        let mut keeper = Keeper::new(start, 1, now);
        keeper.set_interface(&"eth0".parse().unwrap());
        keeper
            .membership
            .set_keys(Key::parse_list(KEY).unwrap(), now);
        Self {
            keeper,
            now,
            can_gossip: true,
            queue: Vec::new(),
            kernel: DesiredState::default(),
            announced: Vec::new(),
        }
    }

    fn list(&mut self, layout: Arc<Layout>) {
        let statics = BTreeMap::new();
        self.keeper.want(Wanted { layout, statics }, 1);
    }

    fn step(&mut self) {
        self.now += Duration::from_millis(50);
        for action in self.keeper.tick(self.can_gossip, self.now) {
            if let Action::Announce { address } = action {
                self.announced.push(address);
            }
        }
        self.queue.extend(self.keeper.take_updates());
    }

    fn run(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            self.step();
            for update in self.queue.drain(..) {
                self.kernel.update(update.clone());
                if let Update::EgressIp(address, row) = update {
                    let result = Ok(());
                    self.keeper.note(&EgressOutcome {
                        address,
                        row,
                        result,
                    });
                }
            }
        }
    }

    fn row(&self, host: u8) -> Option<&EgressIp> {
        self.kernel.egress_ips.get(&ip(host))
    }

    /// The mark and the link of an address that has not lapsed.
    fn lease(&self, host: u8) -> Option<(u32, &str)> {
        match self.row(host)? {
            EgressIp::Held {
                mark,
                tenure: Tenure::Pool { interface, until },
            } if until.is_none_or(|it| it > self.now) => Some(((*mark).into(), interface.as_str())),
            _ => None,
        }
    }

    fn standing(&self, host: u8) -> Option<&Standing> {
        self.keeper.view.addresses.get(&ip(host))
    }
}

#[test]
fn an_address_is_announced_and_reported_only_once_its_row_is_written() {
    let mut bed = Bed::new(None, None, false);
    bed.list(layout(&["a"], &[1]));
    (0..60).for_each(|_| bed.step());
    assert_eq!(bed.standing(1), Some(&Standing::Pending));
    assert!(bed.announced.is_empty());
    bed.run(SECOND);
    assert_eq!(bed.standing(1), Some(&Standing::Held));
    assert_eq!(bed.announced.first(), Some(&ip(1)));
    assert_eq!(bed.keeper.figures().held, 1);
}

#[test]
fn what_the_kernel_holds_is_renewed_whatever_the_file_says_until_the_sources_are_listed() {
    for saved in [
        None,
        Some(layout(&["a"], &[7])),
        Some(layout(&["a"], &[7, 8])),
    ] {
        let mut bed = Bed::new(Some(&[7, 8]), saved, false);
        bed.run(3 * LEASE);
        assert_eq!(
            [7, 8].map(|it| bed.lease(it)),
            [Some((7, "eth0")), Some((8, "eth0"))]
        );
        assert!(!bed.keeper.is_complete());

        bed.list(layout(&["a"], &[7]));
        bed.run(SECOND);
        assert_eq!((bed.lease(7), bed.row(8)), (Some((7, "eth0")), None));
        assert!(bed.keeper.is_complete());
    }
}

#[test]
fn a_saved_plan_takes_an_address_only_where_an_earlier_agent_left_its_table() {
    for (held, taken) in [(None, false), (Some(&[][..]), true)] {
        let mut bed = Bed::new(held, Some(layout(&["a"], &[1])), false);
        bed.run(5 * SECOND);
        assert_eq!(bed.lease(1).is_some(), taken);
    }
}

#[test]
fn without_its_port_an_agent_takes_nothing_and_keeps_only_what_is_still_wanted() {
    let mut bed = Bed::new(Some(&[7, 8]), None, false);
    bed.can_gossip = false;
    bed.list(layout(&["a"], &[1, 7]));
    bed.run(2 * LEASE);
    assert_eq!(
        [1, 8].map(|it| bed.row(it)),
        [Some(&EgressIp::Elsewhere), None]
    );
    assert!(bed.lease(7).is_some() && bed.keeper.is_complete());
    assert!(bed.keeper.view.members.is_empty());

    bed.can_gossip = true;
    bed.run(5 * SECOND);
    assert_eq!(
        [1, 7, 8].map(|it| bed.lease(it).is_some()),
        [true, true, false]
    );
}

#[test]
fn with_fallback_a_starting_agent_leaves_the_kernels_rows_until_it_knows_the_members() {
    let mut bed = Bed::new(Some(&[]), None, true);
    bed.list(layout(&[], &[1]));
    bed.run(SETTLING / 2);
    assert!(bed.row(1).is_none() && !bed.keeper.is_complete());
    bed.run(SETTLING);
    assert!(bed.row(1) == Some(&EgressIp::Ownerless) && bed.keeper.is_complete());
    assert_eq!(
        bed.standing(1),
        Some(&Standing::NoOwner(NoOwner::NoneSelected))
    );
}

#[test]
fn addresses_follow_the_transport_to_another_link() {
    let mut bed = Bed::new(Some(&[7]), Some(layout(&["a"], &[7])), false);
    bed.run(SECOND);
    assert_eq!(bed.keeper.set_interface(&"eth1".parse().unwrap()), [ip(7)]);
    bed.run(SECOND);
    assert_eq!(bed.lease(7), Some((7, "eth1")));
}

#[test]
fn a_static_address_of_this_node_stays_static_though_a_pool_hands_it_out() {
    for selected in [&[][..], &["a"]] {
        let mut bed = Bed::new(None, None, false);
        let wanted = Wanted {
            layout: layout(selected, &[1]),
            statics: [(ip(1), Whereabouts::Here)].into(),
        };
        bed.keeper.want(wanted, 1);
        bed.run(5 * SECOND);
        let Some(EgressIp::Held { tenure, .. }) = bed.row(1) else {
            panic!("{:?}", bed.row(1));
        };
        assert_eq!(*tenure, Tenure::Static);
    }
}

#[test]
fn a_silent_owner_is_named_and_a_node_without_an_address_is_no_member() {
    let mut plan = Layout::clone(&layout(&["b"], &[1]));
    for (name, address) in [("b", Some([198, 19, 0, 2].into())), ("c", None::<IpAddr>)] {
        let node = Node {
            addresses: address.into_iter().collect(),
            ..plan.nodes["a"].clone()
        };
        plan.nodes.insert(name.to_owned(), node);
    }
    let mut bed = Bed::new(None, None, false);
    bed.list(Arc::new(plan));
    bed.run(5 * SECOND);
    assert_eq!(bed.standing(1), None);
    bed.run(LEASE);
    assert_eq!(bed.standing(1), Some(&Standing::OwnerAway("b".to_owned())));
    assert_eq!(Vec::from_iter(bed.keeper.view.members.keys()), ["a", "b"]);
}
