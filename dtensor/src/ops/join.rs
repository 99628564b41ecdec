//! Joining tensors.

use itertools::Itertools;
use shardwise_tensor::{Call, Result, Tensor, ensure, usage};

use super::cast::promote;
use crate::rule::letters_with;
use crate::{Backward, DTensor, Rule};

impl DTensor {
    /// Joins tensors along `dim`. Parts of one size that are cut along it stay where they are, as
    /// `groups`; otherwise that dim is gathered first.
    #[track_caller]
    pub fn cat(parts: &[&DTensor], dim: isize) -> Result<DTensor> {
        let _call = Call::enter("cat");
        let first = parts.first().ok_or_else(|| usage!("cat needs at least one tensor"))?;
        let index = first.dim(dim)?;
        let is_cut = |part: &&DTensor| !part.layout().dims()[index].is_whole();
        if parts.iter().map(|part| part.shape()).all_equal() && parts.iter().any(is_cut) {
            let dim = index as isize;
            return Self::stack(parts, dim)?.flatten(dim, dim + 1);
        }
        Self::joined(parts, index)
    }

    /// Joins tensors of one shape along a new dim.
    #[track_caller]
    pub fn stack(parts: &[&DTensor], dim: isize) -> Result<DTensor> {
        let _call = Call::enter("stack");
        ensure!(
            parts.iter().map(|part| part.shape()).all_equal(),
            "stack needs one shape, but got {}",
            parts.iter().map(|part| part.summary()).format(" and ")
        );
        let parts: Vec<DTensor> = parts.iter().map(|part| part.unsqueeze(dim)).try_collect()?;
        Self::cat(&parts.iter().collect_vec(), dim)
    }

    fn joined(parts: &[&DTensor], dim: usize) -> Result<DTensor> {
        let widest = parts.iter().try_fold(parts[0].scalar_like(0)?, |widest, part| {
            Result::<_>::Ok(promote(&widest, &part.scalar_like(0)?)?.0)
        })?;
        let parts: Vec<DTensor> =
            parts.iter().map(|part| part.to_dtype(widest.dtype())).try_collect()?;
        let (parts, all) = (parts.iter().collect_vec(), (0..parts.len()).collect_vec());
        let term = letters_with(parts[0].ndim(), dim, '_');
        let signature = format!("{}->{term}", all.iter().map(|_| &term).format(","));
        let operands = Rule::new(&signature).linear_in_all(&all).align("cat", &parts)?;
        let y = operands
            .output(Tensor::cat(&all.iter().map(|&i| operands.piece(i)).collect_vec(), dim)?)?;
        let lengths = parts.iter().map(|part| part.shape()[dim]).collect_vec();
        Ok(Backward::new(&parts).keep_pending().taking_any_cut().attach_one(y, move |g| {
            Ok(g.split(dim as isize, lengths)?.into_iter().map(Some).collect())
        }))
    }
}
