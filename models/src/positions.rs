//! How `cp` deals out the positions of a row, so that its ranks have equal shares of causal attention.
//!
//! ```text
//! position  0 1 2 3 4 5 6 7 8 9 10 11      3 groups on 2 ranks
//! rank      0 0 1 1 0 0 1 1 0 0 1  1
//! ```

use itertools::Itertools;
use shardwise_dtensor::Shard;

/// More groups even out shorter documents, but each is a run of indices that the host walks.
const MOST_GROUPS: usize = 512;

/// The cut of dim 1, of this `length`, over `ranks`.
pub(crate) fn cut(length: usize, ranks: usize) -> Shard {
    // No row is that long, and its divisors would take too long to find.
    let length = if length >> 40 > 0 { 0 } else { length };
    let choices = divisors(length)
        .into_iter()
        .map(|groups| (groups, busiest(length, groups, ranks)))
        .collect_vec();
    let least = choices.iter().map(|(_, pairs)| *pairs).fold(f64::INFINITY, f64::min);
    let good =
        choices.iter().filter(|(_, pairs)| *pairs <= 1.02 * least).map(|(groups, _)| *groups);
    let groups = good.reduce(|best, more| if more <= MOST_GROUPS { more } else { best });
    Shard::new(1).groups(groups.unwrap_or(1))
}

/// The length to which a row is padded, so that it has a good cut. A short one is not worth that.
pub(crate) fn padded(length: usize, ranks: usize) -> usize {
    match length / ranks {
        ..16 => length,
        16..2048 => length.next_multiple_of(ranks),
        // Otherwise the only good cut might have a group for each position.
        _ => length.next_multiple_of(64 * ranks),
    }
}

/// The most query-key pairs that a causal mask leaves to one rank.
fn busiest(length: usize, groups: usize, ranks: usize) -> f64 {
    let (each, pairs_before) =
        (length / groups, |end: usize| end as f64 * (end as f64 + 1.0) / 2.0);
    let (block, earlier_groups) = (each.div_ceil(ranks), each as f64 * pairs_before(groups - 1));
    let pairs = |start: usize| {
        let end = each.min(start + block);
        groups as f64 * (pairs_before(end) - pairs_before(start))
            + (end - start) as f64 * earlier_groups
    };
    // It is the last rank that has a whole block, or the one after it.
    let last_whole = (each / block - 1) * block;
    pairs(last_whole).max(pairs(last_whole + block))
}

/// In ascending order.
pub(crate) fn divisors(number: usize) -> Vec<usize> {
    let small = (1..=number.isqrt()).filter(|divisor| number.is_multiple_of(*divisor));
    small.flat_map(|divisor| [divisor, number / divisor]).sorted().dedup().collect()
}
