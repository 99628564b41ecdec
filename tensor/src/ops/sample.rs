//! Choosing a token from each row of logits.

use crate::random::Sampling;
use crate::{DType, Kernel, Result, Tensor, dispatch, usage};

/// For each row of logits `[rows, tokens]`, an `I64` token and its `F32` log probability before
/// temperature and top-p. That is not finite if the row's logsumexp isn't.
pub fn sample(logits: &Tensor, settings: &Tensor) -> Result<(Tensor, Tensor)> {
    logits.expect_float("sample")?;
    let &[rows, (1..)] = logits.shape() else {
        return Err(usage!("sampling needs logits of shape [rows, at least 1], not {logits}"));
    };
    settings.expect("the settings of sampling", DType::I64, &[rows, 4])?;
    let device = logits.device();
    let mut logprobs = Tensor::empty(&[rows], DType::F32, device)?;
    let mut tokens = Tensor::empty(&[rows], DType::I64, device)?;
    let reads = [&*logits.dense()?, &settings.to_device(device)?.contiguous()?];
    dispatch::run(Kernel::Sample, [&mut tokens, &mut logprobs], &reads)?;
    Ok((tokens, logprobs))
}

/// The `settings` of [`sample`], with a row for each of `how`.
pub fn sampling(how: &[Sampling]) -> Result<Tensor> {
    how.iter().try_for_each(Sampling::check)?;
    Tensor::from_vec(how.iter().flat_map(|row| row.to_words()).collect(), &[how.len(), 4])
}
