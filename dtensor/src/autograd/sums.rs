//! The contributions to one value's gradient, until its node runs.

use shardwise_tensor::context::{CAUSE, Cause};
use shardwise_tensor::{Binary, Result, Tensor};
use smallvec::SmallVec;

use super::gradient::{accumulate, cut_like};
use super::graph::{Action, Edge, Node, Part};
use crate::layout::Shape;
use crate::stages::send_back;
use crate::{DTensor, Layout};

/// A sum for each way in which contributions are cut.
#[derive(Clone, Default)]
pub(super) struct Sums(SmallVec<[DTensor; 1]>);

impl Sums {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, gradient: DTensor) -> Result<()> {
        let is_alike = |sum: &DTensor| {
            sum.layout().dims() == gradient.layout().dims() && sum.mesh() == gradient.mesh()
        };
        match self.0.iter_mut().find(|sum| is_alike(sum)) {
            Some(sum) => *sum = accumulate(sum, &gradient)?,
            None => self.0.push(gradient),
        }
        Ok(())
    }

    /// Adds the gradient of one `part` in place, so that many parts cost no more than the whole.
    pub fn add_part(&mut self, part: &Part, gradient: &DTensor) -> Result<()> {
        let (layout, piece) = (
            gradient.layout().with_dim(part.dim, part.of.dims()[part.dim].clone()),
            gradient.local_tensor(),
        );
        let fits =
            |sum: &DTensor| *sum.layout() == layout && sum.local_tensor().dtype() == piece.dtype();
        let mut starts = Shape::from_elem(0, piece.ndim());
        starts[part.dim] = part.offset;
        let Some(sum) = self.0.iter_mut().find(|sum| fits(sum)) else {
            let mut whole = Tensor::zeros(&layout.piece_shape(), piece.dtype(), piece.device())?;
            whole.write(&starts, piece)?;
            self.0.push(
                DTensor::with_dtype(whole, layout, gradient.dtype())
                    .with_origin(*gradient.origin()),
            );
            return Ok(());
        };
        sum.change_piece(|sum| {
            let added = sum
                .narrow(part.dim, part.offset, piece.shape()[part.dim])?
                .binary(Binary::Add, piece)?;
            sum.write(&starts, &added)
        })
    }

    pub fn change(&mut self, change: impl Fn(&DTensor) -> Result<DTensor>) -> Result<()> {
        self.0.iter_mut().try_for_each(|sum| change(sum).map(|changed| *sum = changed))
    }

    /// The total, as `node` takes the gradient of a value that was `made` in that layout.
    pub fn settle(mut self, node: &Node, made: &Layout) -> Result<Option<DTensor>> {
        let _cause = CAUSE.set(Cause::Gradient);
        if self.0.iter().any(|sum| sum.mesh() != made.mesh()) {
            self.change(|sum| send_back(sum.clone(), made.mesh()))?;
        }
        let is_finer = |layout: &Layout| {
            let fits = match &node.action {
                Action::Part(Part { of, dim, .. }) => {
                    layout.dims()[*dim] == made.dims()[*dim]
                        && !(layout.cut_axes() - made.cut_axes()).meets(of.cut_axes())
                }
                _ => true,
            };
            // An axis that cuts an input would have to move that input to meet the gradient.
            let further = layout.cut_axes() - made.cut_axes();
            let cuts = |edge: &Edge| further.meets(edge.node.outputs[edge.output].0.cut_axes());
            let fits = fits && !node.inputs.iter().flatten().any(cuts);
            fits && layout.dims().iter().zip(made.dims()).all(|(a, b)| a.is_within(b))
        };
        let layout = match &self.0[..] {
            [only] if node.shrinks && is_finer(only.layout()) => only.layout().reduced(),
            _ => made.clone(),
        };
        let mut total = None;
        for sum in self.0 {
            let sum = sum.to_layout(&if node.keeps_pending {
                cut_like(&layout, &sum)
            } else {
                layout.clone()
            })?;
            total = Some(total.map_or(Ok(sum.clone()), |total| accumulate(&total, &sum))?);
        }
        Ok(total)
    }
}
