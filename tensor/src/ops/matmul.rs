//! The matrix product.

use super::device_of;
use crate::tensor::dims;
use crate::view::broadcast_shape;
use crate::{DType, Result, Tensor, ensure, usage};

impl Tensor {
    /// `[.., m, k]` times `[.., k, n]`, with any strides. The leading dims broadcast.
    ///
    /// `out` is the operands' dtype or its [accumulator](DType::accumulator).
    pub fn matmul(&self, other: &Tensor, out: DType) -> Result<Self> {
        let ([batch @ .., m, k], [other_batch @ .., rows, n]) = (self.shape(), other.shape())
        else {
            return Err(usage!(
                "matmul needs at least 2 dims on each side, not {self} and {other}"
            ));
        };
        let (m, k, n) = (*m, *k, *n);
        self.expect_float("matmul")?;
        self.expect_dtype_of(other, "matmul")?;
        ensure!(k == *rows, "cannot multiply {self} by {other}: {k} columns meet {rows} rows");
        ensure!(
            out == self.dtype || out == self.dtype.accumulator(),
            "the product of {self} and {other} cannot be {out}: cast it afterwards"
        );
        let batch = broadcast_shape(batch, other_batch).ok_or_else(|| {
            usage!("cannot multiply {self} by {other}: their leading dims do not broadcast")
        })?;
        let batched = |rows, columns| {
            let mut shape = dims(&batch);
            shape.push(rows);
            shape.push(columns);
            shape
        };
        Self::empty(&batched(m, n), out, device_of(&[self, other])?)?.computed(|kernels, out| {
            let count = batch.iter().product();
            if k == 0 {
                kernels.fill(out, 0.into())
            } else if other.numel() == k * n {
                // One matrix on the right is read once, by one tall product.
                kernels.matmul(out, &self.reshape(&[1, count * m, k])?, &other.reshape(&[1, k, n])?)
            } else {
                let a = self.expand(&batched(m, k))?.reshape(&[count, m, k])?;
                kernels.matmul(out, &a, &other.expand(&batched(k, n))?.reshape(&[count, k, n])?)
            }
        })
    }
}
