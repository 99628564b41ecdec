//! Runs of evenly spaced elements, and walks that cut tensors into them.

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use smallvec::SmallVec;

use super::lane::{Lane, Narrow, round_to_bf16};
use super::simd::vectorized;
use crate::context::split;
use crate::{DType, Tensor};

/// How many elements kernels widen at a time: few enough to stay in the nearest cache.
pub(super) const CHUNK: usize = 1024;

/// Evenly spaced elements of a tensor.
#[derive(Clone, Copy)]
pub(super) struct Line<'a> {
    ptr: *mut u8,
    pub len: usize,
    pub stride: usize,
    pub dtype: DType,
    elements: PhantomData<&'a Tensor>,
}

// SAFETY: a line only reads, but for its unsafe methods, whose callers keep writes apart.
unsafe impl Sync for Line<'_> {}

impl<'a> Line<'a> {
    /// # Safety
    /// The elements must be aligned, initialised and alive for `'a`.
    #[inline]
    pub unsafe fn new(ptr: *mut u8, len: usize, stride: usize, dtype: DType) -> Self {
        Self { ptr, len, stride, dtype, elements: PhantomData }
    }

    /// All the elements of a contiguous tensor.
    #[inline]
    pub fn of(tensor: &'a Tensor) -> Self {
        assert!(tensor.is_contiguous());
        // SAFETY: a contiguous tensor's elements are adjacent.
        unsafe { Self::new(tensor.ptr(), tensor.numel(), 1, tensor.dtype) }
    }

    /// The line along the last dim at `row`, which counts through the other dims in row-major order.
    #[inline]
    pub fn row(tensor: &'a Tensor, mut row: usize) -> Self {
        let last = tensor.ndim() - 1;
        let mut offset = 0;
        for (&size, stride) in tensor.shape[..last].iter().zip(&tensor.strides[..last]).rev() {
            offset += last_digit(&mut row, size) * stride;
        }
        let ptr = tensor.ptr().wrapping_add(offset * tensor.dtype.size());
        // SAFETY: each index is within its dim.
        unsafe { Self::new(ptr, tensor.shape[last], tensor.strides[last], tensor.dtype) }
    }

    /// The elements from `start` on, and at most `len` of them.
    #[inline]
    pub fn part(self, start: usize, len: usize) -> Self {
        let ptr = self.ptr.wrapping_add(start * self.stride * self.dtype.size());
        Self { ptr, len: len.min(self.len.saturating_sub(start)), ..self }
    }

    /// The line that lies `offset` elements further on in memory.
    ///
    /// # Safety
    /// Its elements must belong to the same tensor.
    #[inline]
    pub unsafe fn moved(self, offset: usize) -> Self {
        Self { ptr: self.ptr.wrapping_add(offset * self.dtype.size()), ..self }
    }

    /// The elements, if they already lie in memory as a slice of `L`.
    #[inline]
    pub fn direct<L: Lane>(self) -> Option<*mut [L]> {
        (self.dtype == L::DTYPE && (self.stride == 1 || self.len == 1))
            .then(|| std::ptr::slice_from_raw_parts_mut(self.ptr.cast(), self.len))
    }

    /// The elements as `L`: borrowed if they can be, else widened into `scratch`.
    #[inline]
    pub fn read<'s, L: Lane>(self, scratch: &'s mut Vec<L>) -> &'s [L]
    where
        'a: 's,
    {
        match self.direct() {
            // SAFETY: the elements are valid by the contract of `new`.
            Some(values) => unsafe { &*values },
            None => {
                let values = sized(scratch, self.len);
                self.read_into(values);
                values
            }
        }
    }

    /// The element at `index`.
    pub fn get<L: Lane>(self, index: usize) -> L {
        let mut value = [L::default()];
        self.part(index, 1).read_into(&mut value);
        value[0]
    }

    /// Widens the elements into `out`, which is as long.
    pub fn read_into<L: Lane>(self, out: &mut [L]) {
        assert_eq!(out.len(), self.len);
        // SAFETY: each arm reads the line's elements as the type that they have.
        unsafe {
            match (self.dtype, L::DTYPE, self.stride) {
                (_, _, 0) if self.len > 1 => out.fill(self.get(0)),
                (from, to, 1) if from == to => out.copy_from_slice(self.slice()),
                (DType::BF16, DType::F32, 1) => self.map_into(out, |x: bf16| x.widen().into()),
                (DType::F32, DType::F64, 1) => self.map_into::<f32, L>(out, f64::from),
                (DType::F16, DType::F32, 1) => {
                    self.slice::<f16>().convert_to_f32_slice(bytemuck::cast_slice_mut(out));
                }
                (DType::F32, ..) => self.gather(out, |x: f32| L::from_f64(x.into())),
                (DType::F64, ..) => self.gather(out, L::from_f64),
                (DType::BF16, ..) => self.gather(out, |x: bf16| L::from_f64(x.widen().into())),
                (DType::F16, ..) => self.gather(out, |x: f16| L::from_f64(x.widen().into())),
                (DType::I64, ..) => self.gather(out, L::from_i64),
                (DType::I32, ..) => self.gather(out, |x: i32| L::from_i64(x.into())),
                (DType::U32, ..) => self.gather(out, |x: u32| L::from_i64(x.into())),
                (DType::U8, ..) => self.gather(out, |x: u8| L::from_i64(x.into())),
                (DType::Bool, ..) => self.gather(out, |x: u8| L::from_i64((x != 0).into())),
            }
        }
    }

    /// Has `compute` set every element, working in `scratch` if the elements are not a slice of `L`.
    ///
    /// # Safety
    /// Nothing else may use the elements meanwhile.
    #[inline]
    pub unsafe fn write<L: Lane>(self, scratch: &mut Vec<L>, compute: impl FnOnce(&mut [L])) {
        let direct = self.direct();
        // SAFETY: the caller has the elements to itself.
        unsafe {
            let values = direct.map_or_else(|| sized(scratch, self.len), |values| &mut *values);
            compute(values);
            if direct.is_none() {
                self.store(values);
            }
        }
    }

    /// As [`write`](Self::write), but `compute` starts from the present values.
    ///
    /// # Safety
    /// Nothing else may use the elements meanwhile.
    #[inline]
    pub unsafe fn update<L: Lane>(self, scratch: &mut Vec<L>, compute: impl FnOnce(&mut [L])) {
        if self.direct::<L>().is_none() {
            self.read(scratch);
        }
        // SAFETY: the contract is the same.
        unsafe { self.write(scratch, compute) }
    }

    /// Narrows `values`, which are as many, into the elements.
    ///
    /// # Safety
    /// Nothing else may use the elements meanwhile.
    pub unsafe fn store<L: Lane>(self, values: &[L]) {
        assert_eq!(values.len(), self.len);
        // SAFETY: each arm writes the line's elements as the type that they have.
        unsafe {
            match (L::DTYPE, self.dtype, self.stride) {
                (from, to, 1) if from == to => self.slice_mut().copy_from_slice(values),
                (DType::F32, DType::BF16, 1) => {
                    let pairs = self.slice_mut().iter_mut().zip(values);
                    vectorized!(for (out, x) in pairs {
                        *out = round_to_bf16(x.to_f64() as f32);
                    });
                }
                (DType::F32, DType::F16, 1) => {
                    self.slice_mut::<f16>().convert_from_f32_slice(bytemuck::cast_slice(values));
                }
                (_, DType::F32, _) => self.scatter(values, |x| x.to_f64() as f32),
                (_, DType::F64, _) => self.scatter(values, L::to_f64),
                (_, DType::BF16, _) => self.scatter(values, |x| round_to_bf16(x.to_f64() as f32)),
                (_, DType::F16, _) => self.scatter(values, |x| f16::from_f32(x.to_f64() as f32)),
                (_, DType::I64, _) => self.scatter(values, L::to_i64),
                (_, DType::I32, _) => self.scatter(values, |x| x.to_i64() as i32),
                (_, DType::U32, _) => self.scatter(values, |x| x.to_i64() as u32),
                (_, DType::U8, _) => self.scatter(values, |x| x.to_i64() as u8),
                (_, DType::Bool, _) => self.scatter(values, |x| u8::from(x != L::default())),
            }
        }
    }

    /// Copies the bits of `from`, which is as long and of the same dtype.
    ///
    /// # Safety
    /// Nothing else, `from` included, may use the elements meanwhile.
    pub unsafe fn copy_from(self, from: Line<'_>) {
        unsafe fn each<T: Copy>(to: Line<'_>, from: Line<'_>) {
            let (out, x) = (to.ptr.cast::<T>(), from.ptr.cast::<T>());
            for i in 0..to.len {
                // SAFETY: both lines have element `i`, and `T` has its size.
                unsafe { *out.add(i * to.stride) = *x.add(i * from.stride) };
            }
        }
        assert!(self.len == from.len && self.dtype == from.dtype);
        // SAFETY: the lines are alike and apart.
        unsafe {
            match self.dtype.size() {
                size if self.stride == 1 && from.stride == 1 => {
                    self.ptr.copy_from_nonoverlapping(from.ptr, self.len * size);
                }
                1 => each::<u8>(self, from),
                2 => each::<u16>(self, from),
                4 => each::<u32>(self, from),
                _ => each::<u64>(self, from),
            }
        }
    }

    // The helpers below need `T` to be the elements' type, and slices need a stride of 1.

    unsafe fn slice<T>(self) -> &'a [T] {
        // SAFETY: see above.
        unsafe { slice::from_raw_parts(self.ptr.cast(), self.len) }
    }

    unsafe fn slice_mut<T>(self) -> &'a mut [T] {
        // SAFETY: see above.
        unsafe { slice::from_raw_parts_mut(self.ptr.cast(), self.len) }
    }

    unsafe fn map_into<T: Copy + 'a, L: Lane>(self, out: &mut [L], widen: impl Fn(T) -> f64) {
        // SAFETY: see above.
        let pairs = out.iter_mut().zip(unsafe { self.slice::<T>() });
        vectorized!(for (out, &x) in pairs {
            *out = L::from_f64(widen(x));
        });
    }

    unsafe fn gather<T: Copy, L>(self, out: &mut [L], widen: impl Fn(T) -> L) {
        for (i, out) in out.iter_mut().enumerate() {
            // SAFETY: see above.
            *out = widen(unsafe { *self.ptr.cast::<T>().add(i * self.stride) });
        }
    }

    unsafe fn scatter<T, L: Copy>(self, values: &[L], narrow: impl Fn(L) -> T) {
        for (i, &value) in values.iter().enumerate() {
            // SAFETY: see above.
            unsafe { self.ptr.cast::<T>().add(i * self.stride).write(narrow(value)) };
        }
    }
}

/// Takes the last digit off `number`. Division is slow, and the outer dims seldom need it.
#[inline(always)]
fn last_digit(number: &mut usize, base: usize) -> usize {
    let digit;
    (digit, *number) = if *number < base { (*number, 0) } else { (*number % base, *number / base) };
    digit
}

/// The first `len` elements of `scratch`, which grows if it must.
#[inline]
pub(super) fn sized<L: Lane>(scratch: &mut Vec<L>, len: usize) -> &mut [L] {
    if scratch.len() < len {
        scratch.resize(len, L::default());
    }
    &mut scratch[..len]
}

/// Cuts tensors of one shape into matching lines of at most `longest` elements, and shares those
/// among the threads. Each element of a tensor without repeats is in exactly one line.
#[inline]
pub(super) fn walk<'a, const N: usize>(
    tensors: [&'a Tensor; N],
    longest: usize,
    work: impl Fn(Lines<'a, '_, N>) + Sync,
) {
    // Innermost first, with neighbours merged where every tensor allows.
    let mut dims = SmallVec::<[(usize, [usize; N]); 4]>::new();
    let mut numel = 1;
    for (dim, &size) in tensors[0].shape.iter().enumerate().rev().filter(|(_, size)| **size != 1) {
        let strides = tensors.map(|tensor| tensor.strides[dim]);
        numel *= size;
        match dims.last_mut() {
            Some((inner, steps)) if (0..N).all(|i| strides[i] == *inner * steps[i]) => {
                *inner *= size
            }
            _ => dims.push((size, strides)),
        }
    }
    if dims.is_empty() {
        dims.push((1, [1; N]));
    }
    split(numel, 1, &|elements| work(Lines { tensors, dims: &dims, elements, longest }));
}

/// One thread's share of a [`walk`].
pub(super) struct Lines<'a, 'd, const N: usize> {
    tensors: [&'a Tensor; N],
    dims: &'d [(usize, [usize; N])],
    elements: Range<usize>,
    longest: usize,
}

impl<'a, const N: usize> Iterator for Lines<'a, '_, N> {
    type Item = [Line<'a>; N];

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if self.elements.is_empty() {
            return None;
        }
        let (mut offsets, mut rest) = ([0; N], self.elements.start);
        let mut len = self.longest.min(self.elements.len());
        for (dim, &(size, strides)) in self.dims.iter().enumerate() {
            let index = last_digit(&mut rest, size);
            if dim == 0 {
                len = len.min(size - index);
            }
            (0..N).for_each(|i| offsets[i] += index * strides[i]);
        }
        self.elements.start += len;
        Some(std::array::from_fn(|i| {
            let dtype = self.tensors[i].dtype;
            let ptr = self.tensors[i].ptr().wrapping_add(offsets[i] * dtype.size());
            // SAFETY: the line starts at a valid index and ends within the innermost dim.
            unsafe { Line::new(ptr, len, self.dims[0].1[i], dtype) }
        }))
    }
}
