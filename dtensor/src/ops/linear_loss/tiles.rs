//! One rank's logits, made and used a tile at a time. Nothing here communicates.

use std::ops::Range;

use itertools::Itertools;
use shardwise_tensor::seam::fused;
use shardwise_tensor::{Binary, DType, Reduction, Result, Tensor};

use crate::DTensor;
use crate::ops::loss::{Credit, merged};
use crate::ops::matmul::rows;

/// This rank's logits, as a grid of runs of rows by runs of classes.
pub(super) struct Tiles {
    /// `[rows, width]`
    x: Tensor,
    /// `[classes, width]`
    weight: Tensor,
    bias: Option<Tensor>,
    /// `[rows]`: each target's place among the classes, or -1.
    here: Tensor,
    rows: Vec<Range<usize>>,
    classes: Vec<Range<usize>>,
}

impl Tiles {
    /// For the hidden states, the weight and any bias, with at most `elements` to a tile.
    pub fn new(inputs: &[DTensor], here: &DTensor, elements: usize) -> Result<Self> {
        let (x, weight) = (rows(inputs[0].local_tensor())?, inputs[1].local_tensor().clone());
        let (count, classes) = (x.shape()[0], weight.shape()[0]);
        // Square tiles take the fewest additions to the two gradients.
        let rows = runs(count, elements.isqrt().max(elements / classes.max(1)));
        Ok(Self {
            classes: runs(classes, elements / rows[0].len().max(1)),
            bias: inputs.get(2).map(|bias| bias.local_tensor().clone()),
            here: here.local_tensor().reshape(&[count])?,
            x,
            weight,
            rows,
        })
    }

    /// A tile's logits, and its rows' targets among its classes.
    fn make(&self, rows: &Range<usize>, classes: &Range<usize>) -> Result<[Tensor; 2]> {
        let weight = part(&self.weight, classes)?.transpose(0, 1)?;
        let mut logits = part(&self.x, rows)?.matmul(&weight, self.x.dtype())?;
        if let Some(bias) = &self.bias {
            logits = logits.binary(Binary::Add, &part(bias, classes)?.expand(logits.shape())?)?;
        }
        let held = Vec::from_iter((!classes.is_empty()).then(|| classes.clone()));
        let here =
            fused::locate(&part(&self.here, rows)?, &held, self.weight.shape()[0], Some(-1))?;
        Ok([logits, here])
    }

    /// What [`Credit::summary`] would give for all of them.
    pub fn summary(&self, credit: Credit) -> Result<Tensor> {
        let of_rows = |rows: &Range<usize>| {
            let of_tile = |classes| {
                let [logits, here] = self.make(rows, classes)?;
                credit.summary(&logits, &here)?.reshape(&[rows.len(), 1, 2])
            };
            merged(joined(self.classes.iter().map(of_tile), 1)?)
        };
        joined(self.rows.iter().map(of_rows), 0)
    }

    /// The gradients, as matrices, of those inputs that have one of `dtypes`, given each row's
    /// logsumexp and its loss's gradient.
    pub fn gradients(
        &self,
        credit: Credit,
        of_rows: [&DTensor; 2],
        dtypes: [Option<DType>; 3],
    ) -> Result<[Option<Tensor>; 3]> {
        let [lse, scale] = of_rows.map(|x| x.local_tensor().reshape(self.here.shape()));
        let (lse, scale, wide) = (lse?, scale?, self.x.dtype().accumulator());
        let (mut of_x, mut pieces) = (vec![None; self.rows.len()], [None, None, None]);
        for classes in &self.classes {
            let (mut of_weight, mut of_bias) = (None, None);
            for (rows, of_x) in self.rows.iter().zip(&mut of_x) {
                let g = {
                    let [logits, here] = self.make(rows, classes)?;
                    credit.gradient(&logits, [&here, &part(&lse, rows)?, &part(&scale, rows)?])?
                };
                if dtypes[0].is_some() {
                    add(of_x, g.matmul(&part(&self.weight, classes)?, wide)?)?;
                }
                if dtypes[1].is_some() {
                    add(&mut of_weight, g.transpose(0, 1)?.matmul(&part(&self.x, rows)?, wide)?)?;
                }
                if dtypes[2].is_some() {
                    add(&mut of_bias, g.reduce(Reduction::Sum, &[0], wide)?.transpose(0, 1)?)?;
                }
            }
            for (at, sum) in [(1, of_weight), (2, of_bias)] {
                put(&mut pieces[at], self.weight.shape()[0], classes, sum.zip(dtypes[at]))?;
            }
        }
        for (rows, sum) in self.rows.iter().zip(of_x) {
            put(&mut pieces[0], self.x.shape()[0], rows, sum.zip(dtypes[0]))?;
        }
        Ok(pieces)
    }
}

/// `0..count` in nearly equal runs of at most `most`. Nothing is one empty run.
fn runs(count: usize, most: usize) -> Vec<Range<usize>> {
    // The GPU's fast products want sizes that are multiples of 8.
    let unit = if most >= 64 { 8 } else { 1 };
    let parts = count.div_ceil((most / unit * unit).max(1)).max(1);
    let length = count.div_ceil(parts).next_multiple_of(unit).max(1);
    (0..count.max(1)).step_by(length).map(|start| start..count.min(start + length)).collect()
}

fn part(tensor: &Tensor, run: &Range<usize>) -> Result<Tensor> {
    tensor.narrow(0, run.start, run.len())
}

fn joined(parts: impl Iterator<Item = Result<Tensor>>, dim: usize) -> Result<Tensor> {
    let parts: Vec<_> = parts.try_collect()?;
    Tensor::cat(&parts.iter().collect_vec(), dim)
}

fn add(sum: &mut Option<Tensor>, term: Tensor) -> Result<()> {
    *sum = Some(match sum.take() {
        Some(sum) => sum.binary(Binary::Add, &term)?,
        None => term,
    });
    Ok(())
}

/// Writes a finished sum, in its dtype, as one `run` of a matrix of `count` rows.
fn put(
    matrix: &mut Option<Tensor>,
    count: usize,
    run: &Range<usize>,
    sum: Option<(Tensor, DType)>,
) -> Result<()> {
    let Some((sum, dtype)) = sum else { return Ok(()) };
    let matrix = match matrix {
        Some(matrix) => matrix,
        none => none.insert(Tensor::empty(&[count, sum.shape()[1]], dtype, sum.device())?),
    };
    matrix.write(&[run.start, 0], &sum.to_dtype(dtype)?)
}
