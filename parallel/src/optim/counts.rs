//! How often each parameter has been updated. Only the device knows whether it skipped a step, so
//! the counts lie there.

use itertools::Itertools;
use shardwise_tensor::context::UNCOUNTED;
use shardwise_tensor::seam::fused::pack;
use shardwise_tensor::{Binary, DType, Device, Element, Result, Tensor};

/// One f64 for each member, but for the last ones if they have had no update.
#[derive(Debug, Default)]
pub(super) struct Counts(Option<Tensor>);

/// What the host knows of one member's update.
pub(super) struct Row {
    pub rate: f64,
    pub weight_decay: f64,
    /// Which of the step's factors multiplies its gradient.
    pub factor: usize,
}

impl Counts {
    pub fn get(&self, row: usize) -> Result<u64> {
        match self.0.as_ref().filter(|counts| row < counts.numel()) {
            Some(counts) => Ok(counts.narrow(0, row, 1)?.to_vec::<f64>()?[0] as u64),
            None => Ok(0),
        }
    }

    pub fn set(&mut self, row: usize, count: u64, rows: usize, device: Device) -> Result<()> {
        let _uncounted = UNCOUNTED.set(true);
        self.all(rows, device)?.write(&[row], &uploaded(vec![count as f64], device)?)
    }

    /// The [numbers](super::batch::Batch::numbers) of the next step. `factors` are 0-D and f64.
    pub fn numbers(&mut self, rows: &[Row], factors: &[Tensor], device: Device) -> Result<Tensor> {
        // A few numbers for each parameter are no part of a model's memory.
        let (_uncounted, len) = (UNCOUNTED.set(true), rows.len());
        let rates = rows.iter().flat_map(|row| [row.rate, row.weight_decay]).collect();
        let chosen = uploaded(rows.iter().map(|row| row.factor as i64).collect(), device)?;
        let columns = [
            &uploaded(rates, device)?.reshape(&[len, 2])?,
            &self.all(len, device)?.binary_scalar(Binary::Add, 1.0.into())?.reshape(&[len, 1])?,
            &pack(&factors.iter().collect_vec())?.index_select(0, &chosen)?.reshape(&[len, 1])?,
        ];
        Tensor::cat(&columns, 1)
    }

    /// Counts the step that had `numbers`, for those of `rows` that it did not skip.
    pub fn advance(
        &mut self,
        numbers: &Tensor,
        rows: impl Iterator<Item = usize>,
        device: Device,
    ) -> Result<()> {
        let (_uncounted, len) = (UNCOUNTED.set(true), numbers.shape()[0]);
        let mut tried = vec![0.0; len];
        rows.for_each(|row| tried[row] = 1.0_f64);
        let factors = numbers.narrow(1, 3, 1)?.reshape(&[len])?;
        let taken = factors.binary(Binary::Eq, &factors)?.to_dtype(DType::F64)?;
        let taken = taken.binary(Binary::Mul, &uploaded(tried, device)?)?;
        let counts = self.all(len, device)?;
        *counts = counts.binary(Binary::Add, &taken)?;
        Ok(())
    }

    fn all(&mut self, rows: usize, device: Device) -> Result<&mut Tensor> {
        let zeros = |len| Tensor::zeros(&[len], DType::F64, device);
        let counts = match &mut self.0 {
            Some(counts) => counts,
            none => none.insert(zeros(rows)?),
        };
        if counts.numel() < rows {
            *counts = pack(&[counts, &zeros(rows - counts.numel())?])?;
        }
        Ok(counts)
    }
}

fn uploaded<T: Element>(values: Vec<T>, device: Device) -> Result<Tensor> {
    let len = values.len();
    Tensor::from_vec(values, &[len])?.to_device(device)
}
