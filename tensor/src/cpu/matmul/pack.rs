//! Copies a matrix into narrow panels of `f32`, which tiles read in order.

use half::{bf16, f16};
use pulp::Simd;

use super::Matrix;
use super::widen::load;
use crate::DType;
use crate::cpu::lane::Narrow;

/// Panels are a multiple of this wide.
pub(super) const GROUP: usize = 8;

/// Cuts `from` into panels of `width` columns, the last padded with zeros, and writes them one after
/// another, each row by row.
pub(super) fn pack(panels: &mut [f32], width: usize, from: Matrix<'_>) {
    struct Packing<'a>(&'a mut [f32], usize, Matrix<'a>);

    impl pulp::WithSimd for Packing<'_> {
        type Output = ();

        #[inline(always)]
        fn with_simd<S: Simd>(self, _: S) {
            let Self(panels, width, from) = self;
            // Dense rows are taken a few at a time across all panels, to read memory in order.
            let band = if from.across == 1 { 2 * GROUP } else { from.height };
            for top in (0..from.height).step_by(band) {
                for left in (0..from.width).step_by(width) {
                    let part = from.rows(top..top + band).columns(left..left + width);
                    let panel =
                        &mut panels[left * from.height + top * width..][..part.height * width];
                    if part.width < width {
                        panel.fill(0.0);
                    }
                    // SAFETY: the type is that of the elements, and the panel was cut to size.
                    unsafe {
                        match from.dtype {
                            DType::BF16 => pack_as::<S, bf16>(panel.as_mut_ptr(), width, part),
                            DType::F16 => pack_as::<S, f16>(panel.as_mut_ptr(), width, part),
                            _ => pack_as::<S, f32>(panel.as_mut_ptr(), width, part),
                        }
                    }
                }
            }
        }
    }

    pulp::Arch::new().dispatch(Packing(panels, width, from));
}

/// # Safety
/// `T` must be the type of the elements, and `panel` have room for their rows at `width` each.
#[inline(always)]
unsafe fn pack_as<S: Simd, T: Narrow>(panel: *mut f32, width: usize, from: Matrix<'_>) {
    let Matrix { height, down, across, .. } = from;
    let source = from.ptr.cast::<T>().cast_const();
    let whole = |len: usize| len - len % GROUP;
    // SAFETY: every row is below `height`, and every column below `from.width`.
    unsafe {
        let put = |at: usize, values| panel.add(at).cast::<[f32; GROUP]>().write(values);
        // The corner that is done in groups.
        let (mut rows, columns) = (0, whole(from.width));
        if across == 1 {
            rows = height;
            for column in (0..columns).step_by(GROUP) {
                for row in 0..rows {
                    put(row * width + column, load::<S, T, _>(source.add(row * down + column)));
                }
            }
        } else if down == 1 {
            rows = whole(height);
            for column in (0..columns).step_by(GROUP) {
                for row in (0..rows).step_by(GROUP) {
                    let mut square = [[0.0; GROUP]; GROUP];
                    for (i, values) in square.iter_mut().enumerate() {
                        *values = load::<S, T, _>(source.add((column + i) * across + row));
                    }
                    for (i, values) in transpose::<S>(square).into_iter().enumerate() {
                        put((row + i) * width + column, values);
                    }
                }
            }
        }
        for row in if columns == from.width { rows } else { 0 }..height {
            for column in if row < rows { columns } else { 0 }..from.width {
                *panel.add(row * width + column) =
                    (*source.add(row * down + column * across)).widen();
            }
        }
    }
}

#[inline(always)]
fn transpose<S: Simd>(square: [[f32; GROUP]; GROUP]) -> [[f32; GROUP]; GROUP] {
    #[cfg(target_arch = "x86_64")]
    if S::F32_LANES >= GROUP {
        use std::arch::x86_64::*;
        // SAFETY: vectors this wide are chosen only where AVX is present.
        return unsafe {
            let r: [__m256; GROUP] = bytemuck::cast(square);
            let mut quads = r;
            for i in [0, 4] {
                let low =
                    [_mm256_unpacklo_ps(r[i], r[i + 1]), _mm256_unpacklo_ps(r[i + 2], r[i + 3])];
                let high =
                    [_mm256_unpackhi_ps(r[i], r[i + 1]), _mm256_unpackhi_ps(r[i + 2], r[i + 3])];
                quads[i] = _mm256_shuffle_ps::<0x44>(low[0], low[1]);
                quads[i + 1] = _mm256_shuffle_ps::<0xee>(low[0], low[1]);
                quads[i + 2] = _mm256_shuffle_ps::<0x44>(high[0], high[1]);
                quads[i + 3] = _mm256_shuffle_ps::<0xee>(high[0], high[1]);
            }
            let mut out = r;
            for i in 0..4 {
                out[i] = _mm256_permute2f128_ps::<0x20>(quads[i], quads[i + 4]);
                out[i + 4] = _mm256_permute2f128_ps::<0x31>(quads[i], quads[i + 4]);
            }
            bytemuck::cast(out)
        };
    }
    std::array::from_fn(|i| std::array::from_fn(|j| square[j][i]))
}
