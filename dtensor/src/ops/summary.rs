//! Statistics of a dim that is cut, which no elementwise reduction can combine.

use shardwise_mesh::seam::group_over;
use shardwise_tensor::context::{CAUSE, Cause};
use shardwise_tensor::{Result, Tensor};

use crate::DTensor;
use crate::layout::{Dim, DimList, Factor, Shape};
use crate::plan::WORTH_A_COLLECTIVE;
use crate::strict::statistics;

impl DTensor {
    /// Combines one `summary` from each of the ranks among which `dim` is cut.
    ///
    /// A summary is shaped like the rank's piece, but with `dim` last and of any length, and so is
    /// the result. `combine` goes from `[rows, ranks, length]` to `[rows, any length]`.
    pub(super) fn combine_summaries(
        &self,
        dim: usize,
        summary: Tensor,
        combine: impl FnOnce(Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let (cut, last) = (&self.layout().dims()[dim], summary.ndim() - 1);
        let (ranks, length) = (cut.axes().ranks(self.mesh().sizes()), summary.shape()[last]);
        let mut shape = Shape::from(summary.shape());
        let rows: usize = shape[..last].iter().product();
        let gathered = rows * (ranks - 1) * length;
        let combined = if gathered <= 2 * rows * length + WORTH_A_COLLECTIVE
            || self.mesh().coordinate().is_none()
        {
            let parts = cut.cuts().map(|cut| Factor::new(cut.parts, &[cut]));
            let mut dims = DimList::from(self.layout().dims());
            dims.remove(dim);
            dims.push(Dim::from_factors(parts.chain([Factor::new(length, &[])])));
            let layout = self.layout().with_dims(dims);
            let all = statistics(|| {
                DTensor::new(summary, layout.clone()).implied(&layout.with_whole(last))
            })?;
            combine(all.local_tensor().reshape(&[rows, ranks, length])?)?
        } else {
            // Each rank combines a share of the rows, so none receives more as the ranks grow.
            let (_cause, group) =
                (CAUSE.set(Cause::Statistic), group_over(self.mesh(), &cut.axes().to_list())?);
            let shares: Vec<_> =
                (0..ranks).map(|at| rows / ranks + usize::from(at < rows % ranks)).collect();
            let own = shares[group.index().unwrap_or(0)];
            let all = group.all_to_all_uneven(
                &summary.reshape(&[rows, length])?,
                &shares,
                &vec![own; ranks],
            )?;
            let combined = combine(all.wait()?.reshape(&[ranks, own, length])?.transpose(0, 1)?)?;
            group.all_gather_uneven(&combined, &shares)?.wait()?
        };
        shape[last] = combined.shape()[1];
        combined.reshape(&shape)
    }
}
