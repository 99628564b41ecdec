//! Matrix products.

use super::device_of;
use crate::contract::grouped_shape;
use crate::tensor::dims;
use crate::view::broadcast_shape;
use crate::{Binary, DType, Kernel, Result, Tensor, ensure, usage};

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
        ensure!(self.dtype != DType::Bool, "matmul needs numbers, not {self}");
        self.expect_dtype_of(other, "matmul")?;
        ensure!(k == *rows, "cannot multiply {self} by {other}: {k} columns meet {rows} rows");
        ensure!(
            out == self.dtype || out == self.dtype.accumulator(),
            "the product of {self} and {other} cannot be {out}: cast it afterwards"
        );
        let (device, rows) = (device_of(&[self, other])?, m * batch.iter().product::<usize>());
        let is_one = other_batch.iter().all(|&size| size == 1);
        if is_one && self.dtype.is_float() && ![rows, k, n].contains(&0) {
            // One matrix on the right is read once, by one tall product.
            let mut shape = dims(self.shape());
            shape[batch.len() + 1] = n;
            (batch.len()..other_batch.len()).for_each(|_| shape.insert(0, 1));
            return Self::empty(&shape, out, device)?.computed(
                Kernel::MatMul,
                &[&self.as_batch([1, rows, k])?, &other.as_batch([1, k, n])?],
            );
        }
        let batch = broadcast_shape(batch, other_batch).ok_or_else(|| {
            usage!("cannot multiply {self} by {other}: their leading dims do not broadcast")
        })?;
        let batched = |rows, columns| {
            let mut shape = dims(&batch);
            shape.push(rows);
            shape.push(columns);
            shape
        };
        if !self.dtype.is_float() {
            // Integer products are rare, so they are exact and simple: a sum of outer products.
            return (0..k)
                .try_fold(Self::zeros(&batched(m, n), self.dtype, device)?, |sum, step| {
                    let column = self.narrow(self.ndim() - 1, step, 1)?;
                    let row = other.narrow(other.ndim() - 2, step, 1)?;
                    sum.binary(Binary::Add, &column.binary(Binary::Mul, &row)?)
                })?
                .to_dtype(out);
        }
        let (out, count) = (Self::empty(&batched(m, n), out, device)?, batch.iter().product());
        if k == 0 || out.numel() == 0 {
            return out.filled(0);
        }
        let a = self.expand(&batched(m, k))?.reshape(&[count, m, k])?;
        let b = other.expand(&batched(k, n))?.reshape(&[count, k, n])?;
        out.computed(Kernel::MatMul, &[&a, &b])
    }
}

/// One product for each group of rows, in one call. `counts` says how many rows each group has.
///
/// `[rows, k]` and `[groups, k, n]` give `[rows, n]`. `[m, rows]` and `[rows, n]` give `[groups, m, n]`.
pub fn grouped_matmul(a: &Tensor, b: &Tensor, counts: &[usize]) -> Result<Tensor> {
    a.expect_float("a grouped product")?;
    a.expect_dtype_of(b, "a grouped product")?;
    let shape = grouped_shape(counts, a, b)
        .ok_or_else(|| usage!("cannot multiply {a} by {b} in groups of {counts:?} rows"))?;
    let out = Tensor::empty(&shape, a.dtype, device_of(&[a, b])?)?;
    match a.numel() {
        0 => out.filled(0),
        _ => out.computed(Kernel::GroupedMatMul(counts.into()), &[a, b]),
    }
}
