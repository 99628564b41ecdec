//! A chain of pointwise operators, on a stretch of elements at a time that stays in the nearest cache.

use half::f16;
use half::slice::HalfFloatSliceExt;
use smallvec::SmallVec;

use super::lane::{Lane, Narrow, round_to_bf16};
use super::line::{Line, walk};
use super::simd::vectorized;
use crate::chain::{Chain, Link};
use crate::{DType, Tensor};

const STRETCH: usize = 512;

pub(super) unsafe fn run(chain: &Chain, results: &[&Tensor], operands: &[&Tensor]) {
    // SAFETY: these are the caller's tensors.
    unsafe {
        match results.len() + operands.len() {
            ..=4 => over::<4>(chain, results, operands),
            _ => over::<{ Chain::MOST_RESULTS + Chain::MOST_OPERANDS }>(chain, results, operands),
        }
    }
}

/// For at most `N` tensors.
unsafe fn over<const N: usize>(chain: &Chain, results: &[&Tensor], operands: &[&Tensor]) {
    let mut all = results.iter().chain(operands).copied();
    let tensors = std::array::from_fn::<_, N, _>(|_| all.next().unwrap_or(results[0]));
    let stretch = STRETCH.min(results[0].numel());
    walk(tensors, stretch, |lines| {
        let mut rooms = vec![0.0; stretch * chain.values.len()];
        for lines in lines {
            let (results, operands) = lines.split_at(results.len());
            // SAFETY: lines of the results are disjoint.
            unsafe { compute(chain, results, operands, rooms.chunks_mut(stretch)) };
        }
    });
}

unsafe fn compute<'a>(
    chain: &Chain,
    results: &[Line<'a>],
    operands: &[Line<'a>],
    rooms: impl Iterator<Item = &'a mut [f32]>,
) {
    let (mut values, mut operands) =
        (SmallVec::<[&[f32]; Chain::MOST_VALUES]>::new(), operands.iter());
    for (place, (&(link, dtype), room)) in chain.values.iter().zip(rooms).enumerate() {
        let result = chain.results.iter().position(|&it| it == place).map(|at| results[at]);
        let direct = result.and_then(Line::direct::<f32>);
        // SAFETY: the caller has the result's elements to itself.
        let out = direct.map_or(&mut room[..results[0].len], |out| unsafe { &mut *out });
        match link {
            Link::Operand => {
                let line = operands.next().expect("the contract has counted the operands");
                // SAFETY: an operand is alive, and is only read.
                let borrowed = line.direct::<f32>().map(|values| unsafe { &*values });
                values.push(borrowed.unwrap_or_else(|| {
                    line.read_into(out);
                    out
                }));
                continue;
            }
            Link::Constant(value) => out.fill(value),
            Link::Cast(x) => out.copy_from_slice(values[x]),
            Link::Unary(op, x) => f32::unary(op, out, values[x]),
            Link::Binary(op, a, b) => f32::binary(op, out, values[a], values[b]),
            Link::Select(condition, a, b) => {
                let choices =
                    out.iter_mut().zip(values[condition]).zip(values[a].iter().zip(values[b]));
                vectorized!(for ((out, &condition), (&a, &b)) in choices {
                    *out = if condition == 0.0 { b } else { a };
                });
            }
        }
        if let Some(result) = result.filter(|_| direct.is_none()) {
            // SAFETY: as above.
            unsafe { result.store(out) };
        }
        if place + 1 < chain.values.len() {
            round(out, dtype);
        }
        values.push(out);
    }
}

fn round(values: &mut [f32], dtype: DType) {
    match dtype {
        DType::BF16 => vectorized!(for value in values {
            *value = round_to_bf16(*value).widen();
        }),
        DType::F16 => {
            let narrow = &mut [f16::ZERO; STRETCH][..values.len()];
            narrow.convert_from_f32_slice(values);
            narrow.convert_to_f32_slice(values);
        }
        _ => {}
    }
}
