//! The packed product with the `bf16` instructions of AVX-512, which multiply two pairs in each
//! lane and sum in `f32`. They take subnormal numbers as zero.

use std::arch::x86_64::_mm512_dpbf16_ps;
use std::mem::transmute_copy;

use pulp::x86::V4;

use super::Matrix;
use super::pack::pack;
use super::packed::{Arithmetic, Scratch, blocks};
use crate::DType;

/// Shorter sums gain nothing, and so keep their subnormals.
const SHORTEST: usize = 32;

/// Proof that the processor has the instructions.
#[derive(Clone, Copy)]
pub(super) struct Pairs(V4);

impl Pairs {
    pub fn suiting(a: Matrix<'_>, b: Matrix<'_>) -> Option<Self> {
        let suits = a.dtype == DType::BF16 && b.dtype == DType::BF16 && a.width >= SHORTEST;
        V4::try_new().filter(|_| suits && is_x86_feature_detected!("avx512bf16")).map(Self)
    }

    /// # Safety
    /// As for [`super::product`], for the operands that `self` was made for.
    #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx512bf16")]
    pub unsafe fn product(self, c: Matrix, add: bool, a: Matrix, b: Matrix, scratch: &mut Scratch) {
        // SAFETY: the contract is the same.
        unsafe { blocks(self, c, add, a, b, scratch) }
    }
}

impl Arithmetic for Pairs {
    type Simd = V4;
    const TERMS: usize = 2;

    #[inline(always)]
    fn simd(self) -> V4 {
        self.0
    }

    #[inline(always)]
    fn pack(panels: &mut [f32], width: usize, from: Matrix<'_>) {
        let Matrix { height, down, across, .. } = from;
        if down == 1 && (height | across) % 2 == 0 && from.ptr.cast::<f32>().is_aligned() {
            // The pairs lie together already, and packing moves an `f32` bit for bit.
            let (height, across) = (height / 2, across / 2);
            return pack(panels, width, Matrix { dtype: DType::F32, height, across, ..from });
        }
        let (steps, source) = (height.div_ceil(2), from.ptr.cast::<u16>().cast_const());
        for step in 0..steps {
            // An odd last row is paired with zeros.
            let (second, mask) = if 2 * step + 1 < height { (down, u32::MAX) } else { (0, 0) };
            for left in (0..from.width).step_by(width) {
                let lanes = &mut panels[left * steps + step * width..][..width];
                let (lanes, padding) = lanes.split_at_mut(width.min(from.width - left));
                let first = source.wrapping_add(2 * step * down + left * across);
                // SAFETY: both rows, and a column for each lane, are within the matrix.
                let pair = |at: usize| unsafe {
                    let high = u32::from(*first.add(second + at)) & mask;
                    f32::from_bits(high << 16 | u32::from(*first.add(at)))
                };
                // Spelled out for dense rows, so that their loop vectorises.
                match (across, lanes.len()) {
                    (1, 8) => (0..8).for_each(|i| lanes[i] = pair(i)),
                    (1, 48) => (0..48).for_each(|i| lanes[i] = pair(i)),
                    _ => (0..).zip(lanes).for_each(|(i, lane)| *lane = pair(i * across)),
                }
                padding.fill(0.0);
            }
        }
    }

    #[inline(always)]
    fn multiply_add(self, a: pulp::f32x16, b: pulp::f32x16, sum: pulp::f32x16) -> pulp::f32x16 {
        use bytemuck::cast;
        // SAFETY: `self` exists only where the instruction does, and all bits are valid pairs.
        unsafe { cast(_mm512_dpbf16_ps(cast(sum), transmute_copy(&a), transmute_copy(&b))) }
    }
}
