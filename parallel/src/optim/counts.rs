//! How often each parameter has been updated. Only the device knows whether it skipped a step, so
//! the counts lie there.

use std::sync::{Arc, Mutex};

use itertools::Itertools;
use shardwise_dtensor::seam::{Origin, State, changes, computed, uses};
use shardwise_dtensor::{DTensor, Layout, Placement};
use shardwise_mesh::DeviceMesh;
use shardwise_tensor::context::UNCOUNTED;
use shardwise_tensor::seam::fused::pack;
use shardwise_tensor::{Binary, DType, Device, Element, Result, Tensor};

use super::rate::Rate;
use crate::lock;

#[derive(Debug, Default)]
pub(super) struct Counts(Arc<Kept>);

/// One f64 for each member, but for the last ones if they have had no update. It is on the rank's own mesh.
#[derive(Debug, Default)]
struct Kept(Mutex<Option<DTensor>>);

impl State for Kept {
    fn settings(&self) -> Option<u64> {
        Some(0)
    }

    fn visit(&self, each: &mut dyn FnMut(&mut DTensor)) {
        lock(&self.0).iter_mut().for_each(each);
    }

    fn clear(&self) {
        lock(&self.0).take();
    }

    fn set(&self, mut tensors: Vec<DTensor>, _: u64) {
        *lock(&self.0) = tensors.pop();
    }
}

/// What the host knows of one member's update.
pub(super) struct Row {
    /// The factor on the learning rate.
    pub scale: f64,
    pub weight_decay: f64,
    /// Which of the step's factors multiplies its gradient.
    pub factor: usize,
}

impl Counts {
    pub fn get(&self, row: usize) -> Result<u64> {
        match self.kept().filter(|counts| row < counts.numel()) {
            Some(counts) => Ok(counts.narrow(0, row, 1)?.to_vec::<f64>()?[0] as u64),
            None => Ok(0),
        }
    }

    pub fn set(&mut self, row: usize, count: u64, rows: usize, mesh: &DeviceMesh) -> Result<()> {
        let _uncounted = UNCOUNTED.set(true);
        let mut counts = self.all(rows, mesh.device())?;
        self.0.clear();
        let written = counts.write(&[row], &uploaded(vec![count as f64], mesh.device())?);
        self.keep(counts, mesh).and(written)
    }

    /// The [numbers](super::batch::Batch::numbers) of the next step. `factors` are 0-D and f64.
    pub fn numbers(
        &self,
        rows: &[Row],
        rate: &Rate,
        factors: &[Tensor],
        mesh: &DeviceMesh,
    ) -> Result<Tensor> {
        // A few numbers for each parameter are no part of a model's memory.
        let (_uncounted, len, device) = (UNCOUNTED.set(true), rows.len(), mesh.device());
        let column = |of: fn(&Row) -> f64| {
            uploaded(rows.iter().map(of).collect(), device)?.reshape(&[len, 1])
        };
        let chosen = uploaded(rows.iter().map(|row| row.factor as i64).collect(), device)?;
        let columns = [
            &column(|row| row.scale)?.binary(Binary::Mul, &rate.on(mesh)?)?,
            &column(|row| row.weight_decay)?,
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
        mesh: &DeviceMesh,
    ) -> Result<()> {
        let (_uncounted, len, device) = (UNCOUNTED.set(true), numbers.shape()[0], mesh.device());
        let mut tried = vec![0.0; len];
        rows.for_each(|row| tried[row] = 1.0_f64);
        let factors = numbers.narrow(1, 3, 1)?.reshape(&[len])?;
        let taken = factors.binary(Binary::Eq, &factors)?.to_dtype(DType::F64)?;
        let taken = taken.binary(Binary::Mul, &uploaded(tried, device)?)?;
        self.keep(self.all(len, device)?.binary(Binary::Add, &taken)?, mesh)
    }

    fn all(&self, rows: usize, device: Device) -> Result<Tensor> {
        let zeros = |len| Tensor::zeros(&[len], DType::F64, device);
        match self.kept() {
            Some(counts) if counts.numel() < rows => {
                pack(&[&counts, &zeros(rows - counts.numel())?])
            }
            kept => kept.map_or_else(|| zeros(rows), Ok),
        }
    }

    fn kept(&self) -> Option<Tensor> {
        uses(&self.0);
        lock(&self.0.0).as_ref().map(|counts| counts.local_tensor().clone())
    }

    fn keep(&mut self, counts: Tensor, mesh: &DeviceMesh) -> Result<()> {
        let (layout, _change) =
            (Layout::new(counts.shape(), &mesh.local(), Placement::Replicate)?, changes(&self.0));
        self.0.set(vec![computed(counts, &layout, Origin::default())], 0);
        Ok(())
    }
}

fn uploaded<T: Element>(values: Vec<T>, device: Device) -> Result<Tensor> {
    let len = values.len();
    Tensor::from_vec(values, &[len])?.to_device(device)
}
