//! Counts the indices that two pieces of a dim share, without listing them. With `groups` they can
//! have thousands of runs, and the planner compares hundreds of pairs.

use std::ops::Range;

/// A factor's size, and the part of it that a piece holds.
pub(super) type Held = (usize, Range<usize>);

/// The count for two factorings of one size above 0, outermost first. It is `None` if their factors
/// don't nest, as 2 x 3 and 3 x 2 don't.
pub(super) fn count(a: &[Held], b: &[Held]) -> Option<usize> {
    of_parts(a.split_first()?, b.split_first()?)
}

fn of_parts(a: (&Held, &[Held]), b: (&Held, &[Held])) -> Option<usize> {
    let (((size, held), rest), ((blocks, wanted), within)) =
        if a.0.0 >= b.0.0 { (a, b) } else { (b, a) };
    if !size.is_multiple_of(*blocks) {
        return None;
    }
    // Each index of the coarser factor is a block of the finer one.
    let block = size / blocks;
    let in_block = |part: Range<usize>| match within.split_first() {
        Some(within) => of_parts((&(block, part), rest), within),
        None => Some(rest.iter().fold(part.len(), |count, (_, held)| count * held.len())),
    };
    let (start, end) = (held.start.max(wanted.start * block), held.end.min(wanted.end * block));
    if start >= end {
        return Some(0);
    }
    // A part of a block, whole blocks, and another part.
    let first_edge = start.next_multiple_of(block).min(end);
    let last_edge = (end - end % block).max(first_edge);
    let parts = [
        (1, start % block..start % block + (first_edge - start)),
        ((last_edge - first_edge) / block, 0..block),
        (1, 0..end - last_edge),
    ];
    let present = parts.into_iter().filter(|(times, part)| *times > 0 && !part.is_empty());
    present.map(|(times, part)| Some(times * in_block(part)?)).sum()
}

#[test]
fn the_count_is_that_of_the_listed_indices() {
    let mut rng = fastrand::Rng::with_seed(0);
    let mut piece = || {
        let (mut left, mut factors) = (72usize, Vec::new());
        while left > 1 || rng.bool() {
            let sizes: Vec<_> = (1..=left).filter(|size| left.is_multiple_of(*size)).collect();
            let size = rng.choice(sizes).unwrap();
            let start = rng.usize(..=size / 2);
            factors.push((size, if rng.bool() { 0..size } else { start..rng.usize(start..=size) }));
            left /= size;
        }
        factors
    };
    let holds = |factors: &[Held], index| {
        let digit =
            |rest: usize, (size, held): &Held| held.contains(&(rest % size)).then_some(rest / size);
        factors.iter().rev().try_fold(index, digit).is_some()
    };
    let mut shared = 0;
    for (a, b) in (0..5000).map(|_| (piece(), piece())) {
        if let Some(count) = count(&a, &b) {
            assert_eq!(
                count,
                (0..72).filter(|&i| holds(&a, i) && holds(&b, i)).count(),
                "{a:?} {b:?}"
            );
            shared += usize::from(count > 0);
        }
    }
    assert!(shared > 500, "only {shared} pairs shared anything");
}
