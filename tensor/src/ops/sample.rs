//! Choosing a token from each row of logits.

use crate::random::Sampling;
use crate::{DType, Kernel, Result, Tensor, dispatch, ensure};

/// For each row of logits `[rows, tokens]`, an `I64` token and its `F32` log probability before
/// temperature and top-p. That is not finite if the row's logsumexp isn't.
pub fn sample(logits: &Tensor, how: &[Sampling]) -> Result<(Tensor, Tensor)> {
    logits.expect_float("sample")?;
    ensure!(
        matches!(*logits.shape(), [rows, (1..)] if rows == how.len()),
        "sampling needs logits of shape [{}, at least 1], not {logits}",
        how.len()
    );
    how.iter().try_for_each(Sampling::check)?;
    let (rows, device) = ([how.len()], logits.device());
    let mut logprobs = Tensor::empty(&rows, DType::F32, device)?;
    let mut tokens = Tensor::empty(&rows, DType::I64, device)?;
    let words = how.iter().flat_map(|row| row.to_words()).collect();
    let settings = Tensor::from_vec(words, &[how.len(), 4])?.to_device(device)?;
    dispatch::run(Kernel::Sample, [&mut tokens, &mut logprobs], &[&*logits.dense()?, &settings])?;
    Ok((tokens, logprobs))
}
