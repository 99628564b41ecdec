//! The fused AdamW update.

use super::device_of;
use super::movement::pack;
use crate::context::UNCOUNTED;
use crate::{Binary, DType, Device, Kernel, Result, Tensor, Unary, dispatch, ensure};

/// The numbers of one AdamW step.
#[derive(Clone, Debug)]
pub struct AdamWStep {
    /// The decay of the first and of the second moment.
    pub betas: [f64; 2],
    /// What is added to the denominator.
    pub eps: f64,
    /// `F64` rows of four: the learning rate, the decoupled weight decay, which update this is,
    /// counting from 1, and a factor on the gradient. If that is NaN, nothing is updated.
    pub numbers: Tensor,
}

/// One parameter's part in [`adamw`].
#[derive(Debug)]
pub struct AdamWUpdate<'a> {
    /// The value and its two moments, in the gradient's accumulator dtype.
    pub state: [&'a mut Tensor; 3],
    /// Gets the new value in a dtype that has the same accumulator.
    pub rounded: Option<&'a mut Tensor>,
    /// The gradient.
    pub grad: &'a Tensor,
    /// Its row of [`AdamWStep::numbers`].
    pub row: usize,
}

impl AdamWStep {
    /// The factors of [`Kernel::AdamW`] for these rows. They are worked out on the device.
    fn factors(&self, rows: &[i64], device: Device) -> Result<Tensor> {
        // They are a few numbers for each parameter, and no part of a model's memory.
        let _uncounted = UNCOUNTED.set(true);
        let [beta1, beta2] = self.betas;
        let shared = [self.eps, 1.0 - beta1, beta2, 1.0 - beta2, beta1, beta2];
        let shared = Tensor::from_slice(&shared, &[6])?.to_device(device)?;
        let rows = Tensor::from_slice(rows, &[rows.len()])?.to_device(device)?;
        let numbers = self.numbers.to_device(device)?.index_select(0, &rows)?;
        let [rate, decay, count, scale] = [0, 1, 2, 3].map(|at| numbers.narrow(1, at, 1));
        let from_one = |x: Tensor| x.unary(Unary::Neg)?.binary_scalar(Binary::Add, 1.0.into());
        let (rate, biases) =
            (rate?, from_one(shared.narrow(0, 4, 2)?.binary(Binary::Pow, &count?)?)?);
        let each = [
            &rate.binary(Binary::Div, &biases.narrow(1, 0, 1)?)?,
            &biases.narrow(1, 1, 1)?.unary(Unary::Rsqrt)?,
            &from_one(rate.binary(Binary::Mul, &decay?)?)?,
            &scale?,
        ];
        pack(&[&shared.narrow(0, 0, 4)?, &Tensor::cat(&each, 1)?])
    }
}

impl AdamWUpdate<'_> {
    /// Checks the tensors, and readies them to be written. Gives their device.
    fn prepare(&mut self, numbers: &Tensor) -> Result<Device> {
        let Self { state, rounded, grad, row } = self;
        grad.expect_float("adamw")?;
        let wide = grad.dtype.accumulator();
        for (role, tensor) in
            ["the value", "the first moment", "the second moment"].iter().zip(&*state)
        {
            tensor.expect(role, wide, grad.shape())?;
        }
        if let Some(rounded) = rounded {
            let dtype = if rounded.dtype.accumulator() == wide { rounded.dtype } else { wide };
            rounded.expect("the rounded value", dtype, grad.shape())?;
        }
        ensure!(*row < numbers.size(0)?, "AdamW's numbers {numbers} have no row {row}");
        let device =
            device_of(&[state[0], state[1], state[2], rounded.as_deref().unwrap_or(grad), grad])?;
        let device = if numbers.is_meta() { Device::Meta } else { device };
        for tensor in state.iter_mut().chain(rounded.iter_mut()) {
            **tensor = tensor.to_device(device)?;
            tensor.make_exclusive()?;
        }
        Ok(device)
    }

    /// Whether the kernel itself writes the rounded value, which takes the gradient's dtype.
    fn is_rounded_at_once(&self) -> bool {
        self.rounded.as_ref().is_some_and(|rounded| rounded.dtype == self.grad.dtype)
    }
}

/// The updates that one kernel call can take.
struct Batch<'a> {
    /// The device, the gradients' dtype, and whether values are rounded to it.
    kind: (Device, DType, bool),
    writes: Vec<&'a mut Tensor>,
    grads: Vec<Tensor>,
    rows: Vec<i64>,
}

/// Updates parameters and their moments by PyTorch's formula, in place under the rule of
/// [`Tensor::write`]. If one of them is refused, none has changed.
pub fn adamw(updates: &mut [AdamWUpdate<'_>], step: &AdamWStep) -> Result<()> {
    step.numbers.expect("AdamW's numbers", DType::F64, &[step.numbers.size(0)?, 4])?;
    let mut batches = Vec::<Batch>::new();
    for update in &mut *updates {
        let rounds = update.is_rounded_at_once();
        let kind = (update.prepare(&step.numbers)?, update.grad.dtype, rounds);
        if update.grad.numel() == 0 {
            continue;
        }
        let at = batches.iter().position(|batch| batch.kind == kind).unwrap_or_else(|| {
            batches.push(Batch { kind, writes: Vec::new(), grads: Vec::new(), rows: Vec::new() });
            batches.len() - 1
        });
        batches[at].rows.push(update.row as i64);
        batches[at].grads.push(update.grad.contiguous()?);
        let tensors = update.state.iter_mut().chain(update.rounded.as_mut().filter(|_| rounds));
        batches[at].writes.extend(tensors.map(|tensor| &mut **tensor));
    }
    for Batch { kind: (device, _, rounds), writes, grads, rows } in batches {
        let factors = step.factors(&rows, device)?;
        let reads: Vec<_> = [&factors].into_iter().chain(&grads).collect();
        dispatch::run_all(&Kernel::AdamW { rounds }, writes, &reads)?;
    }
    for update in updates.iter_mut().filter(|update| !update.is_rounded_at_once()) {
        if let Some(rounded) = &mut update.rounded {
            dispatch::run(Kernel::Copy, [&mut **rounded], &[update.state[0]])?;
        }
    }
    Ok(())
}
