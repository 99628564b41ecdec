//! The products of all experts with their rows, as a single operator.

use shardwise_dtensor::DTensor;
use shardwise_dtensor::seam::{Backward, Saved, grouped_matmul};
use shardwise_tensor::Result;

/// This rank's experts' matrices, `[experts, outputs, inputs]`, and how many rows each one has.
pub(super) struct Stack<'a> {
    pub piece: &'a DTensor,
    pub counts: &'a [usize],
}

impl Stack<'_> {
    /// From `[rows, inputs]`, in which the experts' rows follow one another, to `[rows, outputs]`.
    pub fn apply(&self, rows: &DTensor) -> Result<DTensor> {
        let output = grouped_matmul(rows, &self.piece.detach().transpose(1, 2)?, self.counts)?;
        let backward = Backward::new(&[rows, self.piece]).always();
        if !backward.is_needed() {
            return Ok(output);
        }
        let (rows, matrices, counts) =
            (Saved::new(rows), Saved::new(self.piece), self.counts.to_vec());
        let wanted = backward.wanted();
        Ok(backward.attach_one(output, move |gradient| {
            let (rows, matrices) = (rows.load()?, matrices.load()?);
            let of_rows = || grouped_matmul(&gradient, &matrices, &counts);
            let of_matrices = || grouped_matmul(&gradient.transpose(0, 1)?, &rows, &counts);
            Ok(vec![wanted[0].then(of_rows).transpose()?, wanted[1].then(of_matrices).transpose()?])
        }))
    }
}
