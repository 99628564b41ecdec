//! Vector loads that widen to `f32`. They are spelled out for x86, where the compiler finds them
//! only some of the time.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use bytemuck::Pod;
use pulp::Simd;

use crate::DType;
use crate::cpu::lane::Narrow;

/// Fills `V`, a vector or array of `f32` no wider than those of `S`, from the elements at `from`.
///
/// # Safety
/// There must be that many elements, and the processor must have the instructions of `S`.
#[inline(always)]
pub(super) unsafe fn load<S: Simd, T: Narrow, V: Pod>(from: *const T) -> V {
    // SAFETY: each arm reads as many elements as `V` has. On x86, `S` has 8 lanes with AVX2, and 16
    // with AVX-512.
    unsafe {
        if T::DTYPE == DType::F32 {
            return from.cast::<V>().read_unaligned();
        }
        #[cfg(target_arch = "x86_64")]
        match (T::DTYPE, size_of::<V>() / size_of::<f32>(), S::F32_LANES) {
            (DType::BF16, 16, 16) => {
                let bits = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
                return bytemuck::cast(_mm512_slli_epi32::<16>(bits));
            }
            (DType::BF16, 8, 8..) => {
                let bits = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()));
                return bytemuck::cast(_mm256_slli_epi32::<16>(bits));
            }
            (_, 16, 16) => return bytemuck::cast(_mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))),
            (_, 8, 16) => return bytemuck::cast(_mm256_cvtph_ps(_mm_loadu_si128(from.cast()))),
            (_, 8, 8) => return bytemuck::cast(from_f16(_mm_loadu_si128(from.cast()))),
            _ => {}
        }
        let mut vector = V::zeroed();
        let lanes: &mut [f32] = bytemuck::cast_slice_mut(std::slice::from_mut(&mut vector));
        for (i, lane) in lanes.iter_mut().enumerate() {
            *lane = (*from.add(i)).widen();
        }
        vector
    }
}

/// [`Narrow::widen`] of eight `f16`, since AVX2 does not promise the instruction for it.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn from_f16(halves: __m128i) -> __m256 {
    // SAFETY: the caller has AVX2.
    unsafe {
        let bits = _mm256_cvtepi16_epi32(halves);
        let size = _mm256_and_si256(bits, _mm256_set1_epi32(0x7fff));
        let sign = _mm256_and_si256(bits, _mm256_set1_epi32(i32::MIN));
        let rebias = _mm256_set1_epi32((127 - 15) << 23);
        let infinite =
            _mm256_and_si256(_mm256_cmpgt_epi32(size, _mm256_set1_epi32(0x7bff)), rebias);
        let normal =
            _mm256_add_epi32(_mm256_slli_epi32::<13>(size), _mm256_add_epi32(rebias, infinite));
        let subnormal = _mm256_mul_ps(_mm256_cvtepi32_ps(size), _mm256_set1_ps(1.0 / 16_777_216.0));
        let small = _mm256_castsi256_ps(_mm256_cmpgt_epi32(_mm256_set1_epi32(0x400), size));
        let unsigned = _mm256_blendv_ps(_mm256_castsi256_ps(normal), subnormal, small);
        _mm256_or_ps(unsigned, _mm256_castsi256_ps(sign))
    }
}
