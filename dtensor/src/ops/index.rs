//! Reading and adding at given indices. Where the indexed dim is cut, each rank handles the indices
//! that it holds, so a read is a pending sum and an addition needs no communication.

use shardwise_tensor::seam::fused;
use shardwise_tensor::{Call, DType, Reduction, Result, Tensor, ensure};

use super::matmul::product;
use crate::layout::Shape;
use crate::origin::{Owner, note_lone_error};
use crate::rule::letters_with;
use crate::{DTensor, Layout, Operands, Rule};

impl DTensor {
    /// The rows of `table` that these ids name: `[...]` and `[rows, width]` give `[..., width]`.
    #[track_caller]
    pub fn embedding(&self, table: &DTensor) -> Result<DTensor> {
        let _call = Call::enter("embedding");
        self.rows_of(table, None)
    }

    /// [`embedding`](Self::embedding) in which the row `padding` is read like any other, but gets
    /// no gradient from being read.
    #[track_caller]
    pub fn embedding_with_padding(&self, table: &DTensor, padding: usize) -> Result<DTensor> {
        let _call = Call::enter("embedding_with_padding");
        let [rows, _] = table.sizes()?;
        ensure!(padding < rows, "{} has no row {padding} for padding", table.summary());
        self.rows_of(table, Some(padding as i64))
    }

    fn rows_of(&self, table: &DTensor, padding: Option<i64>) -> Result<DTensor> {
        let [_, width] = table.sizes()?;
        let rows = table.read("embedding", 0, &self.view(&[self.numel()])?, padding)?;
        rows.view(&self.shape().iter().copied().chain([width]).collect::<Shape>())
    }

    /// The positions of `dim` that the 1-D `indices` name.
    #[track_caller]
    pub fn index_select(&self, dim: isize, indices: &DTensor) -> Result<DTensor> {
        let _call = Call::enter("index_select");
        indices.sizes::<1>()?;
        self.read("index_select", self.dim(dim)?, indices, None)
    }

    /// As `torch.gather`: each element of `indices` names a position along `dim`.
    #[track_caller]
    pub fn gather(&self, dim: isize, indices: &DTensor) -> Result<DTensor> {
        let _call = Call::enter("gather");
        let (dim, mut x) = (self.dim(dim)?, self.clone());
        ensure!(
            indices.ndim() == x.ndim(),
            "{} and its indices {} need as many dims",
            x.summary(),
            indices.summary()
        );
        for other in (0..x.ndim()).filter(|&other| other != dim) {
            x = x.narrow(other as isize, 0, indices.shape()[other])?;
        }
        x.read("gather", dim, indices, None)
    }

    /// This tensor with slice `i` of `values` added at position `indices[i]` of `dim`.
    #[track_caller]
    pub fn index_add(&self, dim: isize, indices: &DTensor, values: &DTensor) -> Result<DTensor> {
        let _call = Call::enter("index_add");
        indices.sizes::<1>()?;
        let dim = self.dim(dim)?;
        self.add(Self::scattered(self.layout(), values.dtype(), dim, indices, values, None)?)
    }

    /// This tensor with each element of `values` added along `dim` where `indices` says.
    #[track_caller]
    pub fn scatter_add(&self, dim: isize, indices: &DTensor, values: &DTensor) -> Result<DTensor> {
        let _call = Call::enter("scatter_add");
        ensure!(
            indices.shape() == values.shape(),
            "{} and {} need one shape",
            indices.summary(),
            values.summary()
        );
        let dim = self.dim(dim)?;
        self.add(Self::scattered(self.layout(), values.dtype(), dim, indices, values, None)?)
    }

    /// Zeroes the elements above the `diagonal`-th diagonal of the last two dims.
    #[track_caller]
    pub fn tril(&self, diagonal: i64) -> Result<DTensor> {
        let _call = Call::enter("tril");
        self.masked_fill(&self.diagonals()?.gt(diagonal)?, 0)
    }

    /// Zeroes the elements below the `diagonal`-th diagonal of the last two dims.
    #[track_caller]
    pub fn triu(&self, diagonal: i64) -> Result<DTensor> {
        let _call = Call::enter("triu");
        self.masked_fill(&self.diagonals()?.lt(diagonal)?, 0)
    }

    /// Each element's column less its row.
    fn diagonals(&self) -> Result<DTensor> {
        let layout = self.layout().reduced();
        Self::positions(&layout, self.dim(-1)?)?.sub(Self::positions(&layout, self.dim(-2)?)?)
    }

    /// What `indices` name along `dim`. No gradient goes back to the position `frozen`.
    fn read(
        &self,
        name: &'static str,
        dim: usize,
        indices: &DTensor,
        frozen: Option<i64>,
    ) -> Result<DTensor> {
        let (table, listed, picked) = terms(self.ndim(), dim, indices);
        let signature = format!("{table},{listed}->{picked}");
        let absent_is_zero =
            if self.dtype() == DType::Bool { Reduction::Max } else { Reduction::Sum };
        let rule = Rule::new(&signature).reduces_with(absent_is_zero).linear_in_each(&[0]);
        let operands = rule.align(name, &[self, indices])?;
        let (piece, here) = (operands.piece(0), locate(&operands, dim, None)?);
        let piece = if here.ndim() == 1 {
            piece.index_select(dim, &here)?
        } else {
            piece.gather(dim, &here)?
        };
        let (from, indices) = (operands.inputs()[0].layout().clone(), &operands.inputs()[1]);
        let wanted = self.gradient_dtype();
        Ok(operands.output(piece)?.along(dim, self).with_slope(
            &[self],
            [indices],
            move |_, [indices], g| Self::scattered(&from, wanted, dim, indices, g, frozen),
        ))
    }

    /// This rank's piece of these indices into `dim` of `table`, as positions in its piece of that.
    pub(super) fn located_in(
        &self,
        table: &Layout,
        dim: usize,
        skipped: Option<i64>,
    ) -> Result<Tensor> {
        fused::locate(self.local_tensor(), &table.runs(dim), table.shape()[dim], skipped)
            .inspect_err(|error| {
                if !self.layout().is_replicated()
                    || self.origin().owner.is_some_and(|it| it != Owner::THIS_RANK)
                {
                    note_lone_error(self.mesh(), error);
                }
            })
    }

    /// Zeros cut like `layout`, with `values` added where `indices` say, unless they say `skipped`:
    /// the adjoint of `read`.
    pub(super) fn scattered(
        layout: &Layout,
        dtype: DType,
        dim: usize,
        indices: &DTensor,
        values: &DTensor,
        skipped: Option<i64>,
    ) -> Result<DTensor> {
        let zeros = DTensor::constant(layout, 0.into(), dtype)?;
        let (table, listed, picked) = terms(zeros.ndim(), dim, indices);
        let signature = format!("{table},{listed},{picked}->{table}");
        let operands = Rule::new(&signature)
            .linear_in_each(&[2])
            .align("scatter", &[&zeros, indices, values])?;
        let (zeros, here, added) =
            (operands.piece(0), locate(&operands, dim, skipped)?, operands.piece(2));
        let sums = product(&operands, dtype, |dtype| {
            let zeros = Tensor::zeros(&[], dtype, zeros.device())?.expand(zeros.shape())?;
            match here.ndim() {
                1 => zeros.index_add(dim, &here, added),
                _ => zeros.scatter_add(dim, &here, added),
            }
        })?;
        let indices = &operands.inputs()[1];
        Ok(sums.with_gradient(&[values], [indices], move |_, [indices], g| {
            g.read("gather", dim, indices, None)
        }))
    }
}

/// The letters of a table, of its indices and of what they pick. 1-D indices pick whole slices.
fn terms(ndim: usize, dim: usize, indices: &DTensor) -> (String, String, String) {
    let picked = letters_with(ndim, dim, 'z');
    let listed = if indices.ndim() == 1 { "z".to_owned() } else { picked.clone() };
    (letters_with(ndim, dim, 'y'), listed, picked)
}

/// The indices (input 1) as positions in this rank's piece of the table (input 0).
fn locate(operands: &Operands, dim: usize, skipped: Option<i64>) -> Result<Tensor> {
    operands.inputs()[1].located_in(operands.inputs()[0].layout(), dim, skipped)
}
