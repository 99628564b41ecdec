//! The launches of kernels that take many tensors at once, as a `List` of `kernels/lists.cu`.

#![expect(unsafe_op_in_unsafe_fn, reason = "each function passes on what `Kernels::run` asks")]

use super::launch::{Argument, Words};
use super::tuned::Tuned;
use super::{Gpu, reduce};
use crate::{DType, Reduction, Result, Tensor};

const CHUNK: usize = 16384;
const THREADS: usize = 256;
/// As many as fit in the 4 KiB of a launch's arguments, and a power of two.
const MOST_GRADIENTS: usize = 128;
const MOST_PARAMETERS: usize = 64;

/// Items of `N` tensors each, of which the first is there and gives the length.
struct List<'a, const N: usize> {
    items: &'a [[Option<&'a Tensor>; N]],
    most: usize,
}

fn len<const N: usize>(item: &[Option<&Tensor>; N]) -> usize {
    item[0].map_or(0, Tensor::numel)
}

impl<const N: usize> List<'_, N> {
    fn chunks(&self) -> usize {
        self.items.iter().map(|item| len(item).div_ceil(CHUNK)).sum()
    }
}

impl<const N: usize> Argument for &List<'_, N> {
    fn append_to(self, words: &mut Words) {
        let padded = || self.items.iter().chain(std::iter::repeat(&[None; N])).take(self.most);
        self.items.len().append_to(words);
        let mut chunks = 0;
        for item in padded() {
            chunks += len(item).div_ceil(CHUNK);
            chunks.append_to(words);
        }
        for item in padded() {
            item.append_to(words);
            len(item).append_to(words);
        }
    }
}

pub(super) unsafe fn sum_of_squares(gpu: &Gpu, out: &Tensor, parts: &[&Tensor]) -> Result<()> {
    let chunks = parts.iter().map(|part| part.numel().div_ceil(CHUNK)).sum();
    let (sums, mut done) = (Tensor::allocate(&[1, chunks, 1], DType::F64, out.device())?, 0);
    for &dtype in DType::ALL {
        let alike = parts.iter().filter(|part| part.dtype == dtype);
        for items in alike.map(|part| [Some(*part)]).collect::<Vec<_>>().chunks(MOST_GRADIENTS) {
            let list = List { items, most: MOST_GRADIENTS };
            let launch = gpu.twin(Tuned::SumOfSquares, dtype, true)?;
            let own = sums.narrow(1, done, list.chunks())?;
            launch.with(&own).with(&list).over_blocks(list.chunks(), THREADS)?;
            done += list.chunks();
        }
    }
    reduce::reduce(gpu, out, Reduction::Sum, &sums)
}

pub(super) unsafe fn adamw(
    gpu: &Gpu,
    states: &[&Tensor],
    grads: &[&Tensor],
    factors: &Tensor,
) -> Result<()> {
    let items = states.chunks(states.len() / grads.len()).zip(grads).map(|(state, &grad)| {
        [Some(state[0]), Some(state[1]), Some(state[2]), state.get(3).copied(), Some(grad)]
    });
    for (index, items) in items.collect::<Vec<_>>().chunks(MOST_PARAMETERS).enumerate() {
        let list = List { items, most: MOST_PARAMETERS };
        let launch = gpu.twin(Tuned::AdamW, grads[0].dtype, true)?;
        launch
            .with(factors)
            .with(index * MOST_PARAMETERS)
            .with(&list)
            .over_blocks(list.chunks(), THREADS)?;
    }
    Ok(())
}
