//! Gives rules their flows' priorities. A new rule takes a gap, and others move only if there is none.

use std::ops::Range;

/// The places are 1 to one less than this. Zero is for the flow that no rule matches.
const END: usize = u16::MAX as usize;
/// The most rules in one direction.
pub const MOST_RULES: usize = 60_000;
/// The distance kept at either end of the ladder, where rules tend to be added one after another.
const STRIDE: usize = 64;
/// Rules that are moved get this many places each, if there are as many.
const ROOM: usize = 8;

/// `had` has each rule's place so far, from the rule that is asked last to the one that is asked
/// first. The result ascends. There are at most [`MOST_RULES`].
pub fn place(had: &[Option<u16>]) -> Vec<u16> {
    let mut highest = 0;
    let keep = |place: &Option<u16>| {
        let kept = place
            .map(usize::from)
            .filter(|it| (highest + 1..END).contains(it));
        highest = kept.unwrap_or(highest);
        kept
    };
    let mut places = Vec::from_iter(had.iter().map(keep));
    let mut next = 0;
    while let Some(start) = (next..places.len()).find(|at| places[*at].is_none()) {
        let mut run = start..end_of_run(&places, start);
        if free(&places, &run).len() < run.len() {
            run = widen(&places, run);
        }
        next = run.end;
        spread(&mut places, run);
    }
    let narrow = |place: Option<usize>| place.and_then(|it| it.try_into().ok()).unwrap_or(0);
    places.into_iter().map(narrow).collect()
}

fn end_of_run(places: &[Option<usize>], from: usize) -> usize {
    let placed = (from..places.len()).find(|at| places[*at].is_some());
    placed.unwrap_or(places.len())
}

/// The places between the rules on either side of `run`.
fn free(places: &[Option<usize>], run: &Range<usize>) -> Range<usize> {
    let below = run.start.checked_sub(1).and_then(|at| places[at]);
    let above = places.get(run.end).copied().flatten();
    below.unwrap_or(0) + 1..above.unwrap_or(END)
}

fn widen(places: &[Option<usize>], mut run: Range<usize>) -> Range<usize> {
    let mut step = 1;
    while run.len() < places.len() && free(places, &run).len() < ROOM * run.len() {
        run = run.start.saturating_sub(step)..end_of_run(places, run.end + step);
        step *= 2;
    }
    run
}

fn spread(places: &mut [Option<usize>], run: Range<usize>) {
    let room = free(places, &run);
    let (below, above) = (room.start - 1, room.end);
    let (is_first, is_last) = (run.start == 0, run.end == places.len());
    let span = match is_first || is_last {
        true => (above - below).min(STRIDE * (run.len() + 1)),
        false => above - below,
    };
    let base = match (is_first, is_last) {
        (true, true) => (END - span) / 2,
        (true, false) => above - span,
        (false, _) => below,
    };
    let gaps = run.len() + 1;
    for (nth, place) in (1..).zip(&mut places[run]) {
        *place = Some(base + span * nth / gaps);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns how many of the others moved.
    fn insert(places: &mut Vec<u16>, at: usize) -> usize {
        let mut had = Vec::from_iter(places.iter().copied().map(Some));
        had.insert(at, None);
        *places = place(&had);
        assert!(places[0] > 0 && places.is_sorted_by(|a, b| a < b));
        let both = had.iter().zip(&*places);
        both.filter(|(old, new)| old.is_some_and(|old| old != **new))
            .count()
    }

    #[test]
    fn a_rule_at_either_end_or_in_a_gap_moves_no_other() {
        let mut places = place(&[None; 100]);
        for round in 0..100 {
            let last = places.len();
            assert_eq!(insert(&mut places, last), 0);
            assert_eq!(insert(&mut places, 0), 0);
            assert_eq!(insert(&mut places, 3 * round + 2), 0);
        }
    }

    #[test]
    fn rules_that_crowd_one_gap_move_only_their_neighbours() {
        let mut places = place(&[None; 1000]);
        let moved = Vec::from_iter((0..100).map(|_| insert(&mut places, 500)));
        assert!(moved.iter().all(|count| *count < 150), "{moved:?}");
    }

    #[test]
    fn any_places_that_were_had_end_in_order() {
        let mut random = fastrand::Rng::with_seed(7);
        for count in (0..200).chain([MOST_RULES]) {
            let had = (0..count).map(|_| random.bool().then(|| random.u16(..)));
            let places = place(&Vec::from_iter(had));
            assert_eq!(places.len(), count);
            assert!(!places.contains(&0) && places.is_sorted_by(|a, b| a < b));
        }
    }
}
