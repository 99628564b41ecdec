//! Matrix products.
//!
//! `f32` and half precision share kernels of our own, which `widen` as they read: `streamed` for a few
//! rows, where memory is the limit, `packed` for many, and `tiny`. `f64` goes to the `matrixmultiply`
//! crate. `packed` has the loops, with `pack` and `ahead`, around the processor's `choice` of kernel:
//! `vectors` of `f32` or of `pairs` of `bf16`, or the tiles of `amx`.

mod ahead;
#[cfg(target_arch = "x86_64")]
mod amx;
mod choice;
#[cfg(all(test, target_arch = "x86_64"))]
mod emulation;
mod pack;
mod packed;
#[cfg(target_arch = "x86_64")]
mod pairs;
mod streamed;
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;
mod tiny;
mod vectors;
mod widen;

use std::marker::PhantomData;
use std::ops::Range;

use self::choice::Choice;
use super::lane::Float;
use super::line::Line;
use crate::context::split;
use crate::{DType, Element, Tensor};

/// Two strided dims of floats.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    ptr: *mut u8,
    dtype: DType,
    height: usize,
    width: usize,
    /// From one row to the next, in elements.
    down: usize,
    /// From one column to the next.
    across: usize,
    elements: PhantomData<&'a Tensor>,
}

// SAFETY: a matrix is only read, but by unsafe functions, whose callers keep writes apart.
unsafe impl Sync for Matrix<'_> {}

impl<'a> Matrix<'a> {
    /// The last two dims of `tensor`, at `index` in the others.
    #[inline]
    pub fn of(tensor: &'a Tensor, index: &[usize]) -> Self {
        let dim = index.len();
        assert!(index.iter().zip(&tensor.shape).all(|(i, size)| i < size));
        let offset: usize = index.iter().zip(&tensor.strides).map(|(i, stride)| i * stride).sum();
        Self {
            ptr: tensor.ptr().wrapping_add(offset * tensor.dtype.size()),
            dtype: tensor.dtype,
            height: tensor.shape[dim],
            width: tensor.shape[dim + 1],
            down: tensor.strides[dim],
            across: tensor.strides[dim + 1],
            elements: PhantomData,
        }
    }

    /// `values` in rows of `width`.
    pub fn dense<R: Float>(values: &'a [R], width: usize) -> Self {
        Self::row_major(values.as_ptr().cast_mut().cast(), R::DTYPE, values.len() / width, width)
    }

    /// As [`dense`](Self::dense), for a matrix that is written to.
    fn dense_mut<T: Element>(values: &'a mut [T], width: usize) -> Self {
        Self::row_major(values.as_mut_ptr().cast(), T::DTYPE, values.len() / width, width)
    }

    fn row_major(ptr: *mut u8, dtype: DType, height: usize, width: usize) -> Self {
        Self { ptr, dtype, height, width, down: width, across: 1, elements: PhantomData }
    }

    #[inline]
    pub fn transposed(self) -> Self {
        Self {
            height: self.width,
            width: self.height,
            down: self.across,
            across: self.down,
            ..self
        }
    }

    /// Those of `rows` that exist.
    #[inline]
    pub fn rows(self, rows: Range<usize>) -> Self {
        let ptr = self.ptr.wrapping_add(rows.start * self.down * self.dtype.size());
        Self { ptr, height: rows.end.min(self.height).saturating_sub(rows.start), ..self }
    }

    #[inline]
    fn columns(self, columns: Range<usize>) -> Self {
        self.transposed().rows(columns).transposed()
    }

    /// Where an element would be. `T` must have its size.
    #[inline(always)]
    fn at<T>(self, row: usize, column: usize) -> *mut T {
        self.ptr.cast::<T>().wrapping_add(row * self.down + column * self.across)
    }

    /// The same bits as `f32`, if the rows are dense, and whole lanes of 32 bits with `terms` each.
    #[inline]
    fn lanes(self, terms: usize) -> Option<Self> {
        let fits = self.across == 1
            && self.dtype.size() * terms == size_of::<f32>()
            && (self.width | self.down).is_multiple_of(terms)
            && self.ptr.cast::<f32>().is_aligned();
        let (width, down) = (self.width / terms, self.down / terms);
        fits.then_some(Self { dtype: DType::F32, width, down, ..self })
    }

    #[inline]
    pub fn row(self, row: usize) -> Line<'a> {
        assert!(row < self.height);
        // SAFETY: the row is within the matrix.
        unsafe { Line::new(self.rows(row..row + 1).ptr, self.width, self.across, self.dtype) }
    }
}

/// Threads share a product in strips of this many columns, or rows if those are more.
const STRIP: usize = 48;

/// The products of `a` with each of `all`, whose strips the threads share out together.
pub(super) unsafe fn siblings(results: &[&Tensor], a: &Tensor, all: &[&Tensor]) {
    let (m, k, a) = (a.shape[1], a.shape[2], Matrix::of(a, &[0]));
    let strips = |b: &&Tensor| b.shape[2].div_ceil(STRIP);
    split(all.iter().map(strips).sum(), STRIP * k, &|tasks| {
        let mut first = 0;
        for (out, b) in results.iter().zip(all) {
            let own =
                tasks.start.saturating_sub(first) * STRIP..tasks.end.saturating_sub(first) * STRIP;
            let c = Matrix::row_major(out.ptr(), out.dtype, m, b.shape[2]).columns(own.clone());
            if c.width > 0 {
                // SAFETY: each thread has its own strips of the results.
                unsafe { any_product(c, a, Matrix::of(b, &[0]).columns(own)) };
            }
            first += strips(b);
        }
    });
}

/// [`product`] into a `c` of any dtype.
#[inline]
unsafe fn any_product(c: Matrix<'_>, a: Matrix<'_>, b: Matrix<'_>) {
    // SAFETY: both ask for what the caller has promised.
    unsafe { if c.dtype.size() == 2 { rounded_product(c, a, b) } else { product(c, false, a, b) } }
}

pub(super) unsafe fn matmul(out: &Tensor, a: &Tensor, b: &Tensor) {
    let (batch, m, k, n) = (a.shape[0], a.shape[1], a.shape[2], b.shape[2]);
    let results = Matrix::row_major(out.ptr(), out.dtype, batch * m, n);
    let strips = m.max(n).div_ceil(STRIP);
    split(batch * strips, STRIP * k * m.min(n).div_ceil(16), &|tasks| {
        for i in tasks.start / strips..tasks.end.div_ceil(strips) {
            let own =
                tasks.start.saturating_sub(i * strips) * STRIP..(tasks.end - i * strips) * STRIP;
            let (c, a, b) =
                (results.rows(i * m..(i + 1) * m), Matrix::of(a, &[i]), Matrix::of(b, &[i]));
            let (c, a, b) = if m > n {
                (c.rows(own.clone()), a.rows(own), b)
            } else {
                (c.columns(own.clone()), a, b.columns(own))
            };
            // SAFETY: each thread has its own strips of the result.
            unsafe { any_product(c, a, b) };
        }
    });
}

/// Sets the row-major `c` to `a * b`, or adds that to it.
pub(super) fn multiply<R: Float>(c: &mut [R], add: bool, a: Matrix<'_>, b: Matrix<'_>) {
    assert!(c.len() == a.height * b.width && a.width == b.height);
    assert!(a.dtype.accumulator() == R::DTYPE && b.dtype.accumulator() == R::DTYPE);
    let c = Matrix::row_major(c.as_mut_ptr().cast(), R::DTYPE, a.height, b.width);
    // SAFETY: `c` is borrowed mutably, and the shapes and dtypes were checked.
    unsafe { product(c, add, a, b) }
}

/// Sets the half-precision `c` to `a * b`, summing a block at a time in `f32`.
///
/// # Safety
/// The shapes must fit, and nothing else may use `c` meanwhile.
unsafe fn rounded_product(c: Matrix<'_>, a: Matrix<'_>, b: Matrix<'_>) {
    const ROWS: usize = 512;
    const COLUMNS: usize = 1536;
    if c.dtype == DType::BF16 && a.width <= packed::DEPTH && !streamed::suits(a, b) {
        // SAFETY: these sums are finished in one block, and rounded as they are stored.
        return unsafe { Choice::of(a, b).product(c, false, a, b) };
    }
    for top in (0..c.height).step_by(ROWS) {
        for left in (0..c.width).step_by(COLUMNS) {
            let (rows, columns) = (top..top + ROWS, left..left + COLUMNS);
            let c = c.rows(rows.clone()).columns(columns.clone());
            packed::with_scratch(c.height * c.width, |sums| {
                multiply(sums, false, a.rows(rows), b.columns(columns));
                for (row, sums) in sums.chunks(c.width).enumerate() {
                    // SAFETY: the caller has `c` to itself.
                    unsafe { c.row(row).store(sums) };
                }
            });
        }
    }
}

/// Sets `c` to `a * b`, or adds that to it.
///
/// # Safety
/// The shapes must fit and not be empty. `c` must be in the operands' accumulator dtype, with
/// adjacent columns, and nothing else may use it meanwhile.
unsafe fn product(c: Matrix<'_>, add: bool, a: Matrix<'_>, b: Matrix<'_>) {
    // SAFETY: each kernel asks for what the caller has promised.
    unsafe {
        if c.dtype == DType::F64 {
            #[rustfmt::skip]
            matrixmultiply::dgemm(
                c.height, a.width, c.width,
                1.0, a.ptr.cast(), a.down as isize, a.across as isize,
                b.ptr.cast(), b.down as isize, b.across as isize,
                add.into(), c.ptr.cast(), c.down as isize, 1,
            );
        } else if tiny::suits(a, b) {
            tiny::product(c, add, a, b);
        } else if streamed::suits(a, b) {
            streamed::product(c, add, a, b);
        } else {
            Choice::of(a, b).product(c, add, a, b);
        }
    }
}
