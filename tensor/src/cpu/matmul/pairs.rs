//! The `bf16` instruction of AVX-512, which multiplies two pairs in each lane and sums in `f32`.

use std::arch::x86_64::_mm512_dpbf16_ps;
use std::mem::transmute_copy;

use pulp::x86::V4;

use super::vectors::Arithmetic;

/// Proof that the processor has the instruction.
#[derive(Clone, Copy)]
pub(super) struct Pairs(V4);

impl Pairs {
    pub fn detect() -> Option<Self> {
        V4::try_new().filter(|_| is_x86_feature_detected!("avx512bf16")).map(Self)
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
    fn enable(self, work: impl FnOnce()) {
        #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx512bf16")]
        fn enabled(work: impl FnOnce()) {
            work();
        }
        // SAFETY: `self` exists only where these instructions do.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn multiply_add(self, a: pulp::f32x16, b: pulp::f32x16, sum: pulp::f32x16) -> pulp::f32x16 {
        use bytemuck::cast;
        // SAFETY: `self` exists only where the instruction does, and all bits are valid pairs.
        unsafe { cast(_mm512_dpbf16_ps(cast(sum), transmute_copy(&a), transmute_copy(&b))) }
    }
}
