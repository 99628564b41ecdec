//! Sharing things out: rows among micro-batches, and modules among stages.

use std::ops::Range;

/// `0..count` in `parts` ranges whose lengths differ by at most one, the longer ones first.
pub(super) fn even_parts(count: usize, parts: usize) -> Vec<Range<usize>> {
    let start = |part: usize| part * (count / parts) + part.min(count % parts);
    (0..parts).map(|part| start(part)..start(part + 1)).collect()
}

/// How many of the blocks with these `costs` each of the `stages` takes, so that the dearest stage is
/// about as cheap as can be. The first stage has the cost `before` too, and the last `after`.
pub(super) fn balanced(costs: &[u128], [before, after]: [u128; 2], stages: usize) -> Vec<usize> {
    let mut left = before + costs.iter().sum::<u128>() + after;
    let (mut costs, mut sizes) = (costs, vec![0; stages]);
    for stage in (1..stages).rev() {
        let (share, mut taken) =
            (left / (stage as u128 + 1), if stage + 1 == stages { after } else { 0 });
        // The first stage keeps a block if it has nothing else.
        while let [rest @ .., next] = costs
            && 2 * taken + next <= 2 * share
            && (before > 0 || !rest.is_empty())
        {
            (costs, taken, sizes[stage]) = (rest, taken + next, sizes[stage] + 1);
        }
        left -= taken;
    }
    sizes[0] = costs.len();
    sizes
}
