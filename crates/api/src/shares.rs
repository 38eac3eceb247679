//! Shares connections or memory among the addresses that ask.
//!
//! When there is no room, the address that holds most loses its oldest claim. Refusing the new claim
//! instead would let one caller that only holds on shut all others out.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures::future::{AbortHandle, Abortable};

#[derive(Clone)]
pub struct Shares(Arc<Mutex<Book>>);

#[derive(Default)]
struct Book {
    capacity: usize,
    used: usize,
    issued: u64,
    holders: HashMap<IpAddr, Holder>,
}

#[derive(Default)]
struct Holder {
    total: usize,
    claims: BTreeMap<u64, (usize, AbortHandle)>,
}

/// Gives back what it holds when it is dropped.
pub struct Claim {
    shares: Shares,
    from: IpAddr,
    number: u64,
    work: AbortHandle,
}

impl Shares {
    pub fn new(capacity: usize) -> Self {
        Self(Arc::new(Mutex::new(Book {
            capacity,
            ..Book::default()
        })))
    }

    /// The work is aborted if its claim, which starts empty, has to give way.
    pub fn run<F: Future>(&self, from: IpAddr, work: impl FnOnce(Claim) -> F) -> Abortable<F> {
        let (handle, registration) = AbortHandle::new_pair();
        let mut book = self.book();
        book.issued += 1;
        let claim = Claim {
            shares: self.clone(),
            from,
            number: book.issued,
            work: handle,
        };
        drop(book);
        Abortable::new(work(claim), registration)
    }

    /// For work that holds one place from now to its end.
    pub fn seat<F: Future>(&self, from: IpAddr, work: F) -> impl Future<Output = ()> + use<F> {
        let seated = self.run(from, |claim| {
            claim.grow(1);
            async move { drop((work.await, claim)) }
        });
        async { seated.await.unwrap_or_default() }
    }

    fn book(&self) -> MutexGuard<'_, Book> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Book {
    fn release(&mut self, from: IpAddr, number: u64) -> Option<AbortHandle> {
        let holder = self.holders.get_mut(&from)?;
        let (amount, work) = holder.claims.remove(&number)?;
        holder.total -= amount;
        self.used -= amount;
        if holder.claims.is_empty() {
            self.holders.remove(&from);
        }
        Some(work)
    }

    fn take_from_the_biggest(&mut self) -> Option<AbortHandle> {
        let oldest = self.holders.iter().filter_map(|(from, holder)| {
            Some((holder.total, Reverse(*holder.claims.keys().next()?), *from))
        });
        let (_, Reverse(number), from) = oldest.max()?;
        self.release(from, number)
    }
}

impl Claim {
    pub fn grow(&self, amount: usize) {
        let mut book = self.shares.book();
        if self.work.is_aborted() {
            return;
        }
        book.used += amount;
        let holder = book.holders.entry(self.from).or_default();
        holder.total += amount;
        let held = holder.claims.entry(self.number);
        held.or_insert_with(|| (0, self.work.clone())).0 += amount;
        while book.used > book.capacity
            && let Some(work) = book.take_from_the_biggest()
        {
            work.abort();
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.shares.book().release(self.from, self.number);
    }
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use super::*;

    #[test]
    fn the_address_that_holds_most_loses_its_oldest_claims_and_all_is_given_back() {
        let shares = Shares::new(10);
        let hold = |host: u8, amount| {
            shares.run([198, 18, 0, host].into(), |claim| {
                claim.grow(amount);
                ready(claim)
            })
        };
        let held = [(1, 1), (2, 3), (2, 3), (2, 3), (3, 4)].map(|(host, size)| hold(host, size));
        let lost = || held.each_ref().map(Abortable::is_aborted);
        assert_eq!(lost(), [false, true, true, false, false]);
        assert!(hold(4, 11).is_aborted());
        assert_eq!(lost(), [false, true, true, false, false]);
        drop(held);
        let book = shares.book();
        assert_eq!((book.used, book.holders.len()), (0, 0));
    }
}
