//! One matrix product for each expert's rows, as a single operator.

use itertools::Itertools;
use shardwise_dtensor::seam::{Backward, Saved};
use shardwise_dtensor::{DTensor, no_grad};
use shardwise_tensor::Result;

/// This rank's experts' matrices, `[experts, outputs, inputs]`, and how many rows each one has.
pub(super) struct Stack<'a> {
    pub piece: &'a DTensor,
    pub counts: &'a [usize],
}

impl Stack<'_> {
    /// From `[rows, inputs]`, in which the experts' rows follow one another, to `[rows, outputs]`.
    pub fn apply(&self, rows: &DTensor) -> Result<DTensor> {
        let output = no_grad(|| products(rows, self.piece, self.counts))?;
        let backward = Backward::new(&[rows, self.piece]).always();
        if !backward.is_needed() {
            return Ok(output);
        }
        let (rows, matrices, counts) =
            (Saved::new(rows), Saved::new(self.piece), self.counts.to_vec());
        let wanted = backward.wanted();
        Ok(backward.attach_one(output, move |gradient| {
            let (rows, matrices) = (rows.load()?, matrices.load()?);
            let of_rows = || products(&gradient, &matrices.transpose(1, 2)?, &counts);
            let of_matrices = || {
                let pairs = gradient.split(0, &counts)?.into_iter().zip(rows.split(0, &counts)?);
                let each = pairs.map(|(g, x)| g.transpose(0, 1)?.matmul(&x)?.unsqueeze(0));
                joined(each.try_collect()?, &matrices.shape()[1..], &matrices)
            };
            Ok(vec![wanted[0].then(of_rows).transpose()?, wanted[1].then(of_matrices).transpose()?])
        }))
    }
}

fn products(rows: &DTensor, matrices: &DTensor, counts: &[usize]) -> Result<DTensor> {
    let busy = (0..).zip(rows.split(0, counts)?).filter(|(_, rows)| rows.shape()[0] > 0);
    let each = busy.map(|(expert, rows)| rows.linear(&matrices.select(0, expert)?));
    joined(each.try_collect()?, &matrices.shape()[1..2], matrices)
}

/// `parts` of shape `[n, inner..]` one after another. A rank with no expert or no token has none.
fn joined(parts: Vec<DTensor>, inner: &[usize], like: &DTensor) -> Result<DTensor> {
    match &parts[..] {
        [] => DTensor::full([&[0], inner].concat(), 0, like.dtype(), like.mesh(), Vec::new()),
        [only] => Ok(only.clone()),
        _ => DTensor::cat(&parts.iter().collect_vec(), 0),
    }
}
