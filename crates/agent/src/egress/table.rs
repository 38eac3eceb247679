//! The rows of Egress IPs: their marks, and whether the kernel has them. No I/O.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;

use seine_model::{EgressIp, EgressMark, Tenure, Update, WriteError};

use crate::reconcile::EgressOutcome;

/// About a second and a half of retries. A shorter failure is no news for an Egress's status.
const LASTING_FAILURE: u32 = 5;

/// A row without its mark.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Want {
    Hold(Tenure),
    Elsewhere,
    Ownerless,
}

/// What has become of the wish to hold an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hold {
    Pending,
    InKernel,
    Failing(WriteError),
}

#[derive(Debug, thiserror::Error)]
#[error("the Node holds as many Egress IPs as there are packet marks")]
struct NoMark;

#[derive(Default)]
struct Entry {
    want: Option<Want>,
    /// It is the address's until the kernel is known to have stopped using it.
    mark: Option<EgressMark>,
    /// As last sent to the loop.
    row: Option<EgressIp>,
    /// Whether `row` has yet to be written.
    unwritten: bool,
    /// Whether the last row that was written holds the address.
    in_kernel: bool,
    /// It outlasts a release, since the next hold is likely to meet it again.
    failure: Option<WriteError>,
}

pub struct Table {
    entries: BTreeMap<IpAddr, Entry>,
    /// The longest unused first: a packet under an old mark must not leave from a new address.
    free: VecDeque<EgressMark>,
    updates: Vec<Update>,
}

impl Table {
    /// `found` are the marks in the kernel.
    pub fn new(found: impl IntoIterator<Item = (IpAddr, EgressMark)>) -> Self {
        let taken = BTreeMap::from_iter(found.into_iter().map(|(address, mark)| (mark, address)));
        // The last agent gave marks out in ascending order, so it freed those below its highest.
        let highest = taken.keys().next_back().copied();
        let free = EgressMark::all().filter(|mark| !taken.contains_key(mark));
        let (above, below): (Vec<_>, Vec<_>) = free.partition(|mark| Some(*mark) > highest);
        let entry = |mark| Entry {
            mark: Some(mark),
            ..Entry::default()
        };
        Self {
            entries: taken.into_iter().map(|(m, ip)| (ip, entry(m))).collect(),
            free: above.into_iter().chain(below).collect(),
            updates: Vec::new(),
        }
    }

    /// Removes the rows that were set before and are not among these.
    pub fn replace(&mut self, wants: BTreeMap<IpAddr, Want>) {
        let before = self.entries.iter().filter(|(_, it)| it.want.is_some());
        let gone = before.map(|(address, _)| *address);
        for address in Vec::from_iter(gone.filter(|it| !wants.contains_key(it))) {
            self.set(address, None);
        }
        for (address, want) in wants {
            self.set(address, Some(want));
        }
    }

    fn set(&mut self, address: IpAddr, want: Option<Want>) {
        let entry = self.entries.entry(address).or_default();
        let row = want.clone().map(|want| match want {
            Want::Hold(tenure) => {
                entry.mark = entry.mark.or_else(|| self.free.pop_front());
                let held = |mark| EgressIp::Held { mark, tenure };
                entry.mark.map_or(EgressIp::Elsewhere, held)
            }
            Want::Elsewhere => EgressIp::Elsewhere,
            Want::Ownerless => EgressIp::Ownerless,
        });
        entry.want = want;
        if entry.row != row {
            entry.unwritten = true;
            entry.row = row.clone();
            self.updates.push(Update::EgressIp(address, row));
        }
    }

    pub fn take_updates(&mut self) -> Vec<Update> {
        std::mem::take(&mut self.updates)
    }

    pub fn note(&mut self, outcome: &EgressOutcome) {
        let Some(entry) = self.entries.get_mut(&outcome.address) else {
            return;
        };
        if let Err((error, attempts)) = &outcome.result {
            if *attempts >= LASTING_FAILURE && holds(outcome.row.as_ref()) {
                entry.failure = Some(error.clone());
            }
            return;
        }
        entry.in_kernel = holds(outcome.row.as_ref());
        entry.unwritten = outcome.row != entry.row;
        if entry.in_kernel {
            entry.failure = None;
        } else if !entry.unwritten {
            self.free.extend(entry.mark.take());
            if entry.want.is_none() {
                self.entries.remove(&outcome.address);
            }
        }
    }

    /// Whether the kernel has the row that is wanted, and not an earlier one.
    pub fn is_written(&self, address: IpAddr) -> bool {
        self.entries.get(&address).is_none_or(|it| !it.unwritten)
    }

    /// `None` unless the address is to be held here.
    pub fn hold(&self, address: IpAddr) -> Option<Hold> {
        let entry = self.entries.get(&address)?;
        matches!(entry.want, Some(Want::Hold(_))).then(|| match (&entry.failure, entry.mark) {
            (_, None) => Hold::Failing(NoMark.into()),
            (Some(error), _) => Hold::Failing(error.clone()),
            _ if entry.in_kernel => Hold::InKernel,
            _ => Hold::Pending,
        })
    }
}

fn holds(row: Option<&EgressIp>) -> bool {
    matches!(row, Some(EgressIp::Held { .. }))
}

#[cfg(test)]
mod tests {
    use std::io;
    use std::net::Ipv4Addr;

    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    const HOLD: Option<Want> = Some(Want::Hold(Tenure::Static));

    fn ip(number: u32) -> IpAddr {
        Ipv4Addr::from_bits(0xc612_0000 + number).into()
    }

    fn outcomes(table: &mut Table) -> Vec<EgressOutcome> {
        let outcome = |update| match update {
            Update::EgressIp(address, row) => EgressOutcome {
                address,
                row,
                result: Ok(()),
            },
            other => panic!("{other:?}"),
        };
        table.take_updates().into_iter().map(outcome).collect()
    }

    /// Sets and writes a row, and returns its mark.
    fn write(table: &mut Table, number: u32, want: Option<Want>) -> Option<u32> {
        table.set(ip(number), want);
        let outcome = outcomes(table).remove(0);
        assert!(!table.is_written(ip(number)));
        table.note(&outcome);
        assert!(table.is_written(ip(number)));
        match outcome.row {
            Some(EgressIp::Held { mark, .. }) => Some(mark.into()),
            _ => None,
        }
    }

    #[test]
    fn marks_in_the_kernel_are_kept_and_a_freed_one_is_used_last() {
        let table = &mut Table::new([(ip(1), 7.try_into().unwrap())]);
        assert_eq!(write(table, 2, HOLD), Some(8));
        assert_eq!(write(table, 1, HOLD), Some(7));
        write(table, 1, Some(Want::Elsewhere));
        let marks = Vec::from_iter((3..).map_while(|number| write(table, number, HOLD)));
        assert_eq!(marks.len(), EgressMark::all().count() - 1);
        assert_eq!(marks.last(), Some(&7));
        let unmarked = ip(3 + marks.len() as u32);
        assert_eq!(table.hold(unmarked), Some(Hold::Failing(NoMark.into())));
    }

    #[test]
    fn only_a_failure_that_lasts_is_reported() {
        let mut table = Table::new([]);
        table.set(ip(1), HOLD);
        let written = outcomes(&mut table).remove(0);
        let error = WriteError::from(io::Error::other("no such link"));
        let mut after = |result| {
            table.note(&EgressOutcome {
                result,
                ..written.clone()
            });
            table.hold(ip(1)).unwrap()
        };
        assert_eq!(after(Err((error.clone(), 1))), Hold::Pending);
        assert_eq!(after(Err((error.clone(), 5))), Hold::Failing(error));
        assert_eq!(after(Ok(())), Hold::InKernel);
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(64) })]

        #[test]
        fn however_late_rows_are_written_no_two_share_a_mark_and_none_is_lost(
            steps in prop::collection::vec((0..4_u32, 0..5_usize), 0..80),
        ) {
            let mut table = Table::new([]);
            table.free.truncate(2);
            let (mut queue, mut kernel) = (VecDeque::new(), BTreeMap::new());
            let cleanup = (0..4).map(|number| (number, 0)).chain([(0, 4); 90]);
            for (number, step) in steps.into_iter().chain(cleanup) {
                if let Some(want) = [None, HOLD, Some(Want::Elsewhere)].get(step) {
                    table.set(ip(number), want.clone());
                    queue.extend(outcomes(&mut table));
                } else if let Some(outcome) = queue.pop_front() {
                    kernel.remove(&outcome.address);
                    if let Some(EgressIp::Held { mark, .. }) = outcome.row {
                        prop_assert!(!kernel.values().any(|used| *used == mark));
                        kernel.insert(outcome.address, mark);
                    }
                    table.note(&outcome);
                }
            }
            prop_assert_eq!(table.free.len(), 2);
        }
    }
}
