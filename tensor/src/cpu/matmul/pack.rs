//! Copies matrices into the panels of 32-bit lanes that kernels read, and their sums back.

use half::{bf16, f16};
use pulp::Simd;

use super::Matrix;
use super::widen::load;
use crate::DType;
use crate::cpu::lane::{Narrow, round_to_bf16};
use crate::cpu::simd::vectorized;

/// So many lanes move together.
const GROUP: usize = 8;

fn whole(len: usize) -> usize {
    len - len % GROUP
}

/// Cuts `from` into panels of `height` rows of `width` lanes, padded with zeros, and has `copy` put
/// each part of it, of `terms` rows for a row of lanes, at its place.
#[inline(always)]
fn each_part(
    panels: &mut [f32],
    [height, width]: [usize; 2],
    terms: usize,
    from: Matrix<'_>,
    copy: impl Fn(&mut [f32], Matrix<'_>),
) {
    // Dense rows are taken a few at a time across all panels, to read memory in order.
    let band = if from.across == 1 { GROUP } else { height };
    for top in (0..height).step_by(band) {
        for left in (0..from.width).step_by(width) {
            let part = from.rows(top * terms..(top + band) * terms).columns(left..left + width);
            let panel = &mut panels[left * height..][top * width..height.min(top + band) * width];
            let (used, below) = panel.split_at_mut(part.height.div_ceil(terms) * width);
            if part.width < width {
                used.chunks_mut(width).for_each(|row| row[part.width..].fill(0.0));
            }
            if !below.is_empty() {
                below.fill(0.0);
            }
            copy(used, part);
        }
    }
}

/// Writes `from` as panels of `f32` of this height and width, one after another, each row by row.
pub(super) fn pack(panels: &mut [f32], size: [usize; 2], from: Matrix<'_>) {
    struct Packing<'a>(&'a mut [f32], [usize; 2], Matrix<'a>);

    impl pulp::WithSimd for Packing<'_> {
        type Output = ();

        #[inline(always)]
        fn with_simd<S: Simd>(self, _: S) {
            let Self(panels, size @ [_, width], from) = self;
            each_part(
                panels,
                size,
                1,
                from,
                // SAFETY: the type is that of the elements, and the panel was cut to size.
                #[inline(always)]
                |panel, part| unsafe {
                    let panel = Panel(panel.as_mut_ptr(), width);
                    match from.dtype {
                        DType::BF16 => transfer::<S, bf16>(part, panel),
                        DType::F16 => transfer::<S, f16>(part, panel),
                        _ => transfer::<S, f32>(part, panel),
                    }
                },
            );
        }
    }

    pulp::Arch::new().dispatch(Packing(panels, size, from));
}

/// As [`pack`], but a lane holds the `bf16` of two rows, the first in its low half.
pub(super) fn pack_pairs(panels: &mut [f32], size @ [_, width]: [usize; 2], from: Matrix<'_>) {
    if let Some(pairs) = from.transposed().lanes(2) {
        // The pairs lie together already, and packing moves an `f32` bit for bit.
        return pack(panels, size, pairs.transposed());
    }
    vectorized!(each_part(
        panels,
        size,
        2,
        from,
        #[inline(always)]
        |panel, part| {
            let pair = |low: u16, high: u16| f32::from_bits(u32::from(high) << 16 | u32::from(low));
            for (step, lanes) in panel.chunks_mut(width).enumerate() {
                let [low, high] = [0, 1].map(|i| part.at::<u16>(2 * step + i, 0));
                // An odd last row is paired with zeros.
                let is_paired = 2 * step + 1 < part.height;
                let dense = if is_paired && part.across == 1 { whole(part.width) } else { 0 };
                // SAFETY: each column is within the part, and so is the second row if it is read.
                unsafe {
                    for (i, lanes) in
                        lanes[..dense].as_chunks_mut::<GROUP>().0.iter_mut().enumerate()
                    {
                        let [low, high] = [low, high].map(|row| *row.cast::<[u16; GROUP]>().add(i));
                        *lanes = std::array::from_fn(|i| pair(low[i], high[i]));
                    }
                    for (i, lane) in lanes[..part.width].iter_mut().enumerate().skip(dense) {
                        let at = i * part.across;
                        *lane = pair(*low.add(at), if is_paired { *high.add(at) } else { 0 });
                    }
                }
            }
        }
    ));
}

/// Sets `c`, which is `f32` or `bf16`, to the top left of `sums`, or adds that to it.
///
/// # Safety
/// `sums` must be `f32` and no smaller. `c` must have dense rows or columns, and nothing else may use
/// it meanwhile.
pub(super) unsafe fn unpack(c: Matrix<'_>, add: bool, sums: Matrix<'_>) {
    struct Unpacking<'a>(Matrix<'a>, bool, Matrix<'a>);

    impl pulp::WithSimd for Unpacking<'_> {
        type Output = ();

        #[inline(always)]
        fn with_simd<S: Simd>(self, _: S) {
            let Self(c, add, sums) = self;
            // SAFETY: the sums have the shape of `c`, whose rows are dense.
            unsafe {
                match (c.dtype, add) {
                    (DType::BF16, _) => transfer::<S, f32>(sums, Rounded(c.ptr.cast(), c.down)),
                    (_, true) => transfer::<S, f32>(sums, Added(c.ptr.cast(), c.down)),
                    (_, false) => transfer::<S, f32>(sums, Panel(c.ptr.cast(), c.down)),
                }
            }
        }
    }

    let sums = sums.rows(0..c.height).columns(0..c.width);
    let (c, sums) = if c.across == 1 { (c, sums) } else { (c.transposed(), sums.transposed()) };
    pulp::Arch::new().dispatch(Unpacking(c, add, sums));
}

/// Dense rows that take values, each with its first element and its stride.
trait Target: Copy {
    /// # Safety
    /// The row must have `N` elements from `column` on, which nothing else uses meanwhile.
    unsafe fn put<const N: usize>(self, row: usize, column: usize, values: [f32; N]);
}

#[derive(Clone, Copy)]
struct Panel(*mut f32, usize);
#[derive(Clone, Copy)]
struct Added(*mut f32, usize);
#[derive(Clone, Copy)]
struct Rounded(*mut bf16, usize);

impl Target for Panel {
    #[inline(always)]
    unsafe fn put<const N: usize>(self, row: usize, column: usize, values: [f32; N]) {
        // SAFETY: the caller has these elements.
        unsafe { *self.0.add(row * self.1 + column).cast() = values };
    }
}

impl Target for Added {
    #[inline(always)]
    unsafe fn put<const N: usize>(self, row: usize, column: usize, values: [f32; N]) {
        // SAFETY: the caller has these elements.
        let out = unsafe { &mut *self.0.add(row * self.1 + column).cast::<[f32; N]>() };
        *out = std::array::from_fn(|i| out[i] + values[i]);
    }
}

impl Target for Rounded {
    #[inline(always)]
    unsafe fn put<const N: usize>(self, row: usize, column: usize, values: [f32; N]) {
        // SAFETY: the caller has these elements.
        let out = unsafe { &mut *self.0.add(row * self.1 + column).cast::<[bf16; N]>() };
        for i in 0..N {
            out[i] = round_to_bf16(values[i]);
        }
    }
}

/// Gives `to` each element of `from` once, widened.
///
/// # Safety
/// `T` must be the type of the elements, and `to` have a place for each.
#[inline(always)]
unsafe fn transfer<S: Simd, T: Narrow>(from: Matrix<'_>, to: impl Target) {
    let Matrix { height, down, across, .. } = from;
    let source = from.ptr.cast::<T>().cast_const();
    // SAFETY: every row is below `height`, and every column below `from.width`.
    unsafe {
        // The corner that is done in groups.
        let (mut rows, columns) = (0, whole(from.width));
        if across == 1 {
            rows = height;
            for row in 0..rows {
                for column in (0..columns).step_by(GROUP) {
                    let values = load::<S, T, [f32; GROUP]>(source.add(row * down + column));
                    to.put(row, column, values);
                }
            }
        } else if down == 1 {
            rows = whole(height);
            macro_rules! square {
                ($row:ident, $column:ident) => {
                    let mut square = [[0.0; GROUP]; GROUP];
                    for (i, values) in square.iter_mut().enumerate() {
                        *values = load::<S, T, _>(source.add(($column + i) * across + $row));
                    }
                    for (i, values) in transpose::<S>(square).into_iter().enumerate() {
                        to.put($row + i, $column, values);
                    }
                };
            }
            // The short side is innermost, so that both matrices' cache lines are used up at once.
            if rows < columns {
                for column in (0..columns).step_by(GROUP) {
                    for row in (0..rows).step_by(GROUP) {
                        square!(row, column);
                    }
                }
            } else {
                for row in (0..rows).step_by(GROUP) {
                    for column in (0..columns).step_by(GROUP) {
                        square!(row, column);
                    }
                }
            }
        }
        for row in if columns == from.width { rows } else { 0 }..height {
            for column in if row < rows { columns } else { 0 }..from.width {
                to.put(row, column, [(*source.add(row * down + column * across)).widen()]);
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
