//! The product of a few rows, where memory is the limit: `b` is read once, in place.

use half::{bf16, f16};
use pulp::Simd;

use super::Matrix;
use super::widen::load;
use crate::DType;
use crate::cpu::lane::Narrow;
use crate::cpu::simd::prefetch;

/// The most rows of `a`, which share a pass over some lines of `b`. With more, packing them pays.
const ROWS: usize = 4;
/// How many lines of `b` are read side by side.
const STREAMS: usize = 4;
/// How many bytes ahead a line is prefetched: the processor's own prefetcher stops at each page.
const AHEAD: usize = 512;
/// Lines shorter than this have too few whole vectors.
const SHORTEST: usize = 16;

pub(super) fn suits(a: Matrix<'_>, b: Matrix<'_>) -> bool {
    let dense = |stride, len| stride == 1 && len >= SHORTEST;
    a.height <= ROWS && (dense(b.down, b.height) || dense(b.across, b.width))
}

/// # Safety
/// As for [`super::product`], with `c` in `f32`, for operands that this kernel [`suits`].
pub(super) unsafe fn product(c: Matrix<'_>, add: bool, a: Matrix<'_>, b: Matrix<'_>) {
    let mut widened = Vec::new();
    let a = if a.dtype == DType::F32 && a.across == 1 {
        a
    } else {
        widened.resize(a.height * a.width, 0f32);
        widened.chunks_mut(a.width).enumerate().for_each(|(row, out)| a.row(row).read_into(out));
        Matrix::dense(&widened, a.width)
    };
    if !add {
        // SAFETY: the caller has `c` to itself.
        (0..c.height)
            .for_each(|row| unsafe { c.row(row).write(&mut Vec::new(), |c| c.fill(0f32)) });
    }
    pulp::Arch::new().dispatch(StreamedProduct { c, a, b });
}

/// Adds `a * b` to `c`. Both `a` and `c` have dense rows of `f32`.
#[derive(Clone, Copy)]
struct StreamedProduct<'a> {
    c: Matrix<'a>,
    a: Matrix<'a>,
    b: Matrix<'a>,
}

impl pulp::WithSimd for StreamedProduct<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        // SAFETY: the type is that of `b`, and only `product` makes a job.
        unsafe {
            match self.b.dtype {
                DType::BF16 => self.run::<S, bf16>(simd),
                DType::F16 => self.run::<S, f16>(simd),
                _ => self.run::<S, f32>(simd),
            }
        }
    }
}

impl StreamedProduct<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd, T: Narrow>(self, simd: S) {
        let by_columns = self.b.down == 1 && self.b.height >= SHORTEST;
        let lines = if by_columns { self.b.transposed() } else { self.b };
        // Each stream has a stretch of lines to itself, so that it runs on unbroken in memory.
        let stretch = lines.height.div_ceil(STREAMS);
        for first in 0..stretch {
            let streams = Streams::<T>::new(lines, first, stretch);
            // SAFETY: the streams are lines of `b`, and the rows are rows of `a`.
            unsafe {
                if by_columns && self.a.height == 1 {
                    self.dots::<S, T, 1>(simd, &streams);
                } else if by_columns {
                    self.dots::<S, T, ROWS>(simd, &streams);
                } else {
                    for row in 0..self.a.height {
                        self.add_multiples(simd, row, &streams);
                    }
                }
            }
        }
    }

    /// Adds the dot products of the rows of `a`, at most `M`, with the streams, which are columns of `b`.
    #[inline(always)]
    unsafe fn dots<S: Simd, T: Narrow, const M: usize>(self, simd: S, b: &Streams<T>) {
        let (len, count) = (self.a.width, self.a.height);
        let mut a = [self.a.ptr.cast::<f32>().cast_const(); M];
        for (i, a) in a.iter_mut().enumerate() {
            *a = a.wrapping_add(i.min(count - 1) * self.a.down);
        }
        let mut sums = [[simd.splat_f32s(0.0); STREAMS]; M];
        // SAFETY: all lines are `len` long, and only sums of true rows and streams are stored.
        unsafe {
            for vector in 0..len / S::F32_LANES {
                let at = vector.wrapping_mul(S::F32_LANES);
                let b = b.load(simd, at);
                for (sums, a) in sums.iter_mut().zip(a) {
                    let a = a.add(at).cast::<S::f32s>().read_unaligned();
                    for i in 0..STREAMS {
                        sums[i] = simd.mul_add_e_f32s(a, b[i], sums[i]);
                    }
                }
            }
            let mut totals = [[0.0; STREAMS]; M];
            for (totals, sums) in totals.iter_mut().zip(sums) {
                for i in 0..STREAMS {
                    totals[i] = simd.reduce_sum_f32s(sums[i]);
                }
            }
            for at in len - len % S::F32_LANES..len {
                for (totals, a) in totals.iter_mut().zip(a) {
                    for (total, line) in totals.iter_mut().zip(b.lines) {
                        *total += *a.add(at) * (*line.add(at)).widen();
                    }
                }
            }
            for (row, totals) in totals.iter().enumerate().take(count) {
                for (total, column) in totals.iter().zip(b.indices).take(b.count) {
                    *self.c.ptr.cast::<f32>().add(row * self.c.down + column) += total;
                }
            }
        }
    }

    /// Adds to a row of `c` the streams, which are rows of `b`, times their elements of `a`.
    #[inline(always)]
    unsafe fn add_multiples<S: Simd, T: Narrow>(self, simd: S, row: usize, b: &Streams<T>) {
        let len = self.c.width;
        // SAFETY: the row of `c` and the streams are `len` long, and `a` has a column for each stream.
        unsafe {
            let c = self.c.ptr.cast::<f32>().add(row * self.c.down);
            let mut factors = [0.0; STREAMS];
            for (factor, index) in factors.iter_mut().zip(b.indices) {
                *factor = *self.a.ptr.cast::<f32>().add(row * self.a.down + index);
            }
            for vector in 0..len / S::F32_LANES {
                let at = vector.wrapping_mul(S::F32_LANES);
                let (out, lines) = (c.add(at).cast::<S::f32s>(), b.load(simd, at));
                let mut sum = out.read_unaligned();
                for i in 0..STREAMS {
                    if i < b.count {
                        sum = simd.mul_add_e_f32s(simd.splat_f32s(factors[i]), lines[i], sum);
                    }
                }
                out.write_unaligned(sum);
            }
            for at in len - len % S::F32_LANES..len {
                for (factor, line) in factors.iter().zip(b.lines).take(b.count) {
                    *c.add(at) += factor * (*line.add(at)).widen();
                }
            }
        }
    }
}

/// Dense lines of `b` that are read side by side. Those past `count` repeat the first.
struct Streams<T> {
    lines: [*const T; STREAMS],
    indices: [usize; STREAMS],
    count: usize,
}

impl<T: Narrow> Streams<T> {
    /// Every `stretch`th row of `matrix`, from `first` on.
    #[inline(always)]
    fn new(matrix: Matrix<'_>, first: usize, stretch: usize) -> Self {
        let (mut indices, mut count) = ([first; STREAMS], 1);
        let mut lines = [matrix.ptr.cast::<T>().cast_const(); STREAMS];
        for i in 0..STREAMS {
            if first + i * stretch < matrix.height {
                (indices[i], count) = (first + i * stretch, i + 1);
            }
            lines[i] = lines[i].wrapping_add(indices[i] * matrix.down);
        }
        Self { lines, indices, count }
    }

    /// One vector of each line, from element `at` on.
    #[inline(always)]
    unsafe fn load<S: Simd>(&self, simd: S, at: usize) -> [S::f32s; STREAMS] {
        let mut vectors = [simd.splat_f32s(0.0); STREAMS];
        for (vector, line) in vectors.iter_mut().zip(self.lines) {
            prefetch(line.wrapping_add(at).wrapping_byte_add(AHEAD));
            // SAFETY: the caller keeps the vector within the line.
            *vector = unsafe { load::<S, T, _>(line.add(at)) };
        }
        vectors
    }
}
