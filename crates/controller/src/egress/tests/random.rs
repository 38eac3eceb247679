//! Users, agents, lagging watches, lost answers and changes of leader, in any order. Admission is
//! left out, since requests that race get past it.

use std::collections::HashSet;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use seine_api::crd::ExternalIpPoolSpec;
use seine_api::egress::Ranges;

use super::*;

const EGRESSES: [&str; 5] = ["a", "b", "c", "d", "e"];
const POOLS: [&str; 2] = ["p", "q"];
/// After this the API server has given up on a request.
const REQUEST_LIFE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
enum Step {
    Ask(&'static str, Option<&'static str>, Option<IpAddr>),
    /// Changes the pool, and leaves the address as it is.
    Move(&'static str, &'static str),
    /// A merge patch, if the Egress exists.
    Overwrite(&'static str, Value),
    Delete(Subject),
    SetPool(&'static str, Vec<Value>),
    See(usize, usize),
    Send,
    Land(usize),
    /// The leader stops waiting for a write, which may still land.
    TimeOut(usize),
    Wait,
    Restart,
    NewTerm,
}

fn step() -> impl Strategy<Value = Step> {
    use prop::sample::select;
    let (name, pool_name) = (|| select(&EGRESSES[..]), || select(&POOLS[..]));
    let v6 = |last| ip(&format!("2001:db8::{last}"));
    let address = select(vec![host(1), host(2), host(3), host(5), v6(1), v6(2)]);
    let ranges = select(vec![
        vec![span(1, 1)],
        vec![span(1, 2)],
        vec![span(3, 5)],
        vec![json!({"cidr": "192.0.2.0/30"}), span(5, 5)],
        vec![json!({"cidr": "2001:db8::/48"})],
        vec![span(2, 1)],
    ]);
    let overwrite = select(vec![
        json!({"status": null}),
        json!({"status": {"egressNode": "n", "egressIP": host(1)}}),
        json!({"metadata": {"annotations": null}}),
        json!({"metadata": {"annotations": null}, "spec": {"egressIP": null}}),
    ]);
    let wish = (
        prop::option::weighted(0.9, pool_name()),
        prop::option::weighted(0.3, address),
    );
    prop_oneof![
        6 => (name(), wish).prop_map(|(name, (pool, address))| Step::Ask(name, pool, address)),
        1 => (name(), pool_name()).prop_map(|(name, pool)| Step::Move(name, pool)),
        2 => (name(), overwrite).prop_map(|(name, patch)| Step::Overwrite(name, patch)),
        2 => name().prop_map(|name| Step::Delete(egress(name))),
        1 => pool_name().prop_map(|name| Step::Delete(pool(name))),
        3 => (pool_name(), ranges).prop_map(|(name, ranges)| Step::SetPool(name, ranges)),
        10 => (0..2_usize, 1..6_usize).prop_map(|(watch, count)| Step::See(watch, count)),
        10 => Just(Step::Send),
        14 => (0..8_usize).prop_map(Step::Land),
        2 => (0..8_usize).prop_map(Step::TimeOut),
        1 => Just(Step::Wait),
        2 => Just(Step::Restart),
        1 => Just(Step::NewTerm),
    ]
}

struct Flight {
    write: Write,
    sent: Instant,
    /// Whether the present leader waits for its outcome.
    awaited: bool,
}

struct Run {
    scene: Scene,
    /// Newest first.
    flights: Vec<Flight>,
}

impl Run {
    fn new() -> Self {
        let mut scene = Scene::new();
        scene.set_pool("p", &[span(1, 2)]);
        scene.set_pool("q", &[span(3, 5)]);
        let flights = Vec::new();
        Self { scene, flights }
    }

    fn take(&mut self, step: &Step) {
        let scene = &mut self.scene;
        match *step {
            Step::Ask(name, pool, address) => scene.ask(name, pool, address),
            Step::Move(name, pool) => {
                scene.patch(&egress(name), &json!({"spec": {"externalIPPool": pool}}));
            }
            Step::Overwrite(name, ref patch) if scene.egresses.contains_key(name) => {
                scene.patch(&egress(name), patch);
            }
            Step::Delete(ref subject) => scene.store(subject, None),
            Step::SetPool(name, ref ranges) => scene.set_pool(name, ranges),
            Step::See(watch, count) => scene.see(watch, count),
            Step::Send => {
                let (sent, awaited) = (scene.now, true);
                let writes = scene.take_writes().into_iter();
                let new = writes.map(|write| Flight {
                    write,
                    sent,
                    awaited,
                });
                self.flights.splice(..0, new);
            }
            Step::Land(index) if !self.flights.is_empty() => {
                let flight = self.flights.remove(index % self.flights.len());
                scene.land(&flight.write);
                if flight.awaited {
                    scene.report(&flight.write, Outcome::Superseded);
                }
            }
            Step::TimeOut(index) => self.time_out(index),
            Step::Wait => {
                scene.now += Duration::from_secs(25);
                (0..self.flights.len()).for_each(|index| self.time_out(index));
                let now = self.scene.now;
                self.flights.retain(|it| now < it.sent + REQUEST_LIFE);
            }
            Step::Restart => {
                self.flights.iter_mut().for_each(|it| it.awaited = false);
                scene.restart();
            }
            Step::NewTerm => scene.lead(),
            Step::Overwrite(..) | Step::Land(_) => {}
        }
    }

    fn time_out(&mut self, index: usize) {
        if let Some(flight) = self.flights.get_mut(index).filter(|it| it.awaited) {
            flight.awaited = false;
            (self.scene).report(&flight.write, Outcome::Unknown("no answer".into()));
        }
    }

    fn finish(&mut self) {
        (0..self.flights.len()).for_each(|index| self.time_out(index));
        self.scene.settle();
        for flight in &self.flights {
            self.scene.land(&flight.write);
        }
        self.scene.settle();
    }
}

fn grants(scene: &Scene) -> BTreeMap<Name, IpAddr> {
    let egresses = scene.egresses.iter();
    let grants = egresses.filter_map(|(name, it)| Some((name.clone(), read(it).granted()?)));
    grants.collect()
}

fn assert_never_twice(scene: &Scene) {
    let grants = grants(scene);
    let distinct = HashSet::<_>::from_iter(grants.values());
    assert_eq!(distinct.len(), grants.len(), "{grants:?}");
}

/// Of the pools that work, by their own status.
fn ranges(scene: &Scene, pool: &str) -> Option<Ranges> {
    let spec = ExternalIpPoolSpec::deserialize(&scene.pools.get(pool)?["spec"]).unwrap();
    (scene.usage(pool)[1] > 0).then(|| Ranges::try_from(&spec).unwrap())
}

fn assert_at_rest(scene: &Scene) {
    let egresses = Vec::from_iter(scene.egresses.iter().map(|(name, it)| (name, read(it))));
    let spoken_for = |address| {
        let mut all = egresses.iter();
        all.any(|(_, it)| [it.address, it.granted()].contains(&Some(address)))
    };
    for (name, egress) in &egresses {
        let Some(pool) = &egress.pool else { continue };
        let ranges = ranges(scene, pool);
        if let [Exit::Address(address)] = scene.exits[*name][..] {
            assert_eq!(scene.address(name), address);
            assert!(ranges.unwrap().contains(address));
            let users = scene.exits.values().flatten();
            assert_eq!(users.filter(|it| **it == Exit::Address(address)).count(), 1);
            continue;
        }
        let excuse = scene.excuse(name);
        match (ranges, egress.address) {
            (None, _) => assert!(excuse.contains(&format!("ExternalIPPool {pool} "))),
            (Some(ranges), None) => {
                let mut known = (1..=5).map(host).filter(|it| ranges.contains(*it));
                assert!(ranges.size() <= 5 && known.all(spoken_for), "{excuse}");
            }
            (Some(ranges), Some(address)) => {
                let mut others = egresses.iter().filter(|(other, _)| other != name);
                let rival =
                    others.any(|(_, it)| [it.address, it.granted()].contains(&Some(address)));
                assert!(rival || !ranges.contains(address), "{excuse}");
            }
        }
    }
    for name in scene.pools.keys() {
        let held = egresses
            .iter()
            .filter_map(|(_, it)| it.granted().filter(|ip| it.claims(*ip)));
        let ranges = ranges(scene, name).unwrap_or_default();
        let used = held.filter(|it| ranges.contains(*it)).count();
        assert_eq!(scene.usage(name)[0], used as i64);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 192, ..ProptestConfig::default() })]

    #[test]
    fn no_address_is_granted_twice_and_all_come_to_rest(steps in prop::collection::vec(step(), 0..200)) {
        let mut run = Run::new();
        for step in &steps {
            run.take(step);
            if let Step::Land(_) = step {
                assert_never_twice(&run.scene);
            }
        }
        run.finish();
        assert_never_twice(&run.scene);
        assert_at_rest(&run.scene);

        let exits = run.scene.exits.clone();
        run.scene.restart();
        assert_eq!(run.scene.exits, exits);
        assert_eq!(run.scene.settle(), 0);
    }

    #[test]
    fn an_egress_that_nobody_edits_keeps_its_address(
        steps in prop::collection::vec(step(), 0..100),
        asked in prop::option::of(Just(host(2))),
    ) {
        let mut run = Run::new();
        // The others are older, and so would win a tie.
        for name in EGRESSES {
            run.scene.ask(name, Some("q"), None);
        }
        run.scene.ask("quiet", Some("p"), asked);
        run.scene.settle();
        let address = run.scene.address("quiet");
        let spares_its_pool = |step: &&Step| match step {
            Step::SetPool(name, _) => *name != "p",
            Step::Delete(subject) => *subject != pool("p"),
            _ => true,
        };
        for step in steps.iter().filter(spares_its_pool) {
            run.take(step);
            assert_eq!(run.scene.exits["quiet"], [Exit::Address(address)]);
        }
        run.finish();
        assert_eq!(run.scene.address("quiet"), address);
    }
}
