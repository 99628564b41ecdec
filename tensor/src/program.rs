//! A list of recorded calls, which can be run again.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::context::LABELS;
use crate::storage::Storage;
use crate::tape::{Buffer, Held, Operand, Purpose, Recorded, Step, Tape, Work};
use crate::view::View;
use crate::{Call, DType, Device, Kernel, Result, Tensor, dispatch, ensure, usage};

/// The kernel calls and collectives that a closure made, over numbered buffers.
///
/// Whatever the closure used besides its inputs keeps the values that it had then, and random
/// draws repeat.
///
/// ```
/// # use shardwise_tensor::{Tensor, Unary, seam::program::Program};
/// let number = |x: f32| Tensor::from_vec(vec![x], &[1]);
/// let (_, root) = Program::record(&[&number(4.0)?], |x| Ok(vec![x[0].unary(Unary::Sqrt)?]))?;
/// assert_eq!(root.run(&[&number(9.0)?])?[0].to_vec::<f32>()?, [3.0]);
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
pub struct Program {
    steps: Steps,
    inputs: Vec<(Operand, Device)>,
    outputs: Vec<Operand>,
}

impl Program {
    /// Runs `body` on `inputs`, and gives its results with the calls that led to them. It fails if
    /// `body` read a value that it had computed, since a replay could not act on that.
    pub fn record(
        inputs: &[&Tensor],
        body: impl FnOnce(Vec<Tensor>) -> Result<Vec<Tensor>>,
    ) -> Result<(Vec<Tensor>, Self)> {
        // Two inputs may share storage now, and not in a replay.
        let own = |input: &&Tensor| Ok(input.contiguous()?.alias(None));
        let (given, tape) =
            (inputs.iter().map(own).collect::<Result<Vec<_>>>()?, Tape::new(Purpose::Replay));
        let inputs = given.iter().filter_map(|x| Some((tape.input(x)?, x.device()))).collect();
        let results = {
            let _recording = tape.record();
            body(given)?
        };
        let outputs: Vec<_> = results.iter().filter_map(|result| tape.output(result)).collect();
        let recorded = tape.close();
        if let Some((cause, call)) = recorded.spoiled_by {
            let place = call.map_or_else(String::new, |call| format!(" in {call}"));
            return Err(usage!("this cannot be replayed, since {cause}{place}"));
        }
        let steps = Steps::leading_to(recorded, outputs.iter().map(|output| output.buffer));
        Ok((results, Self { steps, inputs, outputs }))
    }

    /// Makes the calls again, on inputs of the same shapes, dtypes and devices.
    pub fn run(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        let (given, wanted) = (inputs.len(), self.inputs.len());
        ensure!(given == wanted, "the program was recorded with {wanted} inputs, not {given}");
        let mut replay = Replay::new(&self.steps);
        for (input, (Operand { buffer, view }, device)) in inputs.iter().zip(&self.inputs) {
            ensure!(input.device() == *device, "{input:?} is not on {device}, as it was recorded");
            replay.storages[*buffer] = Some(laid_out_as(view, input)?);
        }
        replay.run()?;
        self.outputs.iter().map(|output| replay.read(output)).collect()
    }
}

/// A line for each kernel call, and for the start and the end of each collective.
impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |operands: &[Operand]| {
            let name = |Operand { buffer, view }: &Operand| format!("%{buffer} {view}");
            operands.iter().map(name).collect::<Vec<_>>().join(", ")
        };
        for Step { work, writes, reads, .. } in &self.steps.steps {
            match work {
                Work::Kernel(kernel) => {
                    writeln!(f, "{} = {kernel:?}({})", list(writes), list(reads))?
                }
                Work::Start(number, call) => writeln!(f, "#{number} = {call}({})", list(reads))?,
                Work::Wait(number) => writeln!(f, "{} = wait(#{number})", list(writes))?,
                Work::Effect(_) | Work::Note(_) => {}
            }
        }
        Ok(())
    }
}

/// Steps, with the buffers that they use.
pub(crate) struct Steps {
    /// `None` for a buffer that nothing needs.
    buffers: Vec<Option<Buffer>>,
    steps: Vec<Step>,
    /// For each buffer, the step after which it is freed.
    last_uses: Vec<usize>,
}

impl Steps {
    /// Those of `recorded` that the `wanted` buffers depend on. All collectives stay, because
    /// another rank may depend on one that this rank does not.
    pub fn leading_to(recorded: Recorded, wanted: impl IntoIterator<Item = usize>) -> Self {
        let Recorded { buffers, steps, .. } = recorded;
        // Counted from the end while the steps are taken from it.
        let (mut after, mut kept) = (vec![None; buffers.len()], Vec::new());
        wanted.into_iter().for_each(|buffer| after[buffer] = Some(0));
        for step in steps.into_iter().rev() {
            let any_needed = |all: &[Operand]| all.iter().any(|x| after[x.buffer].is_some());
            let is_needed = match step.work {
                Work::Kernel(_) => any_needed(&step.writes),
                Work::Note(_) => any_needed(&step.reads),
                Work::Start(..) | Work::Wait(_) | Work::Effect(_) => true,
            };
            if is_needed {
                for operand in step.writes.iter().chain(&step.reads) {
                    after[operand.buffer].get_or_insert(kept.len() + 1);
                }
                kept.push(step);
            }
        }
        kept.reverse();
        Self {
            buffers: buffers
                .into_iter()
                .zip(&after)
                .map(|(buffer, after)| after.map(|_| buffer))
                .collect(),
            last_uses: after.iter().map(|after| kept.len() - after.unwrap_or(0)).collect(),
            steps: kept,
        }
    }

    /// What came from outside, and is held for a replay.
    pub fn outside(&mut self) -> impl Iterator<Item = &mut Held> {
        self.buffers.iter_mut().filter_map(|buffer| match buffer {
            Some(Buffer::Outside(held)) => Some(held),
            _ => None,
        })
    }
}

/// One run of some steps.
pub(crate) struct Replay<'a> {
    steps: &'a Steps,
    /// The buffers that are alive.
    storages: Vec<Option<Arc<Storage>>>,
}

impl<'a> Replay<'a> {
    pub fn new(steps: &'a Steps) -> Self {
        Self { steps, storages: vec![None; steps.buffers.len()] }
    }

    pub fn run(&mut self) -> Result<()> {
        let mut under_way = BTreeMap::new();
        for (index, Step { work, writes, reads, call, labels }) in
            self.steps.steps.iter().enumerate()
        {
            let _as_recorded = (Call::resume(*call), LABELS.set(labels.clone()));
            match work {
                Work::Kernel(kernel) => self.call(kernel, writes, reads)?,
                Work::Start(number, communication) => {
                    under_way.insert(number, communication.start(&self.read(&reads[0])?)?);
                }
                Work::Wait(number) => {
                    let wait = under_way.remove(number).expect("a wait follows its start");
                    self.storages[writes[0].buffer] = Some(laid_out_as(&writes[0].view, &wait()?)?);
                }
                Work::Effect(effect) => effect()?,
                Work::Note(note) => note(),
            }
            for Operand { buffer, .. } in writes.iter().chain(reads) {
                self.storages[*buffer].take_if(|_| self.steps.last_uses[*buffer] == index);
            }
        }
        under_way.into_values().try_for_each(|wait| wait().map(drop))
    }

    /// Takes a buffer, which is made or fetched if this is its first use.
    pub fn take(&mut self, buffer: usize) -> Result<Arc<Storage>> {
        match (self.storages[buffer].take(), &self.steps.buffers[buffer]) {
            (Some(storage), _) => Ok(storage),
            (None, Some(Buffer::Outside(held))) => held.get(),
            (None, &Some(Buffer::Made { bytes, device })) => {
                Ok(Tensor::empty(&[bytes], DType::U8, device)?.storage)
            }
            (None, _) => unreachable!("what is given is there until its last use"),
        }
    }

    fn read(&mut self, Operand { buffer, view }: &Operand) -> Result<Tensor> {
        let storage = self.take(*buffer)?;
        Ok(view.of(self.storages[*buffer].insert(storage).clone()))
    }

    fn call(&mut self, kernel: &Kernel, writes: &[Operand], reads: &[Operand]) -> Result<()> {
        let reads = reads.iter().map(|x| self.read(x)).collect::<Result<Vec<_>>>()?;
        let mut results = Vec::with_capacity(writes.len());
        for Operand { buffer, view } in writes {
            let storage = self.take(*buffer)?;
            // A peer may still be reading what a collective sent.
            let mut all = View::contiguous(&[storage.bytes()], DType::U8).of(storage);
            all.make_exclusive()?;
            results.push(view.of(all.storage));
        }
        dispatch::run_all(kernel, results.iter_mut().collect(), &Vec::from_iter(&reads))?;
        for (result, Operand { buffer, .. }) in results.into_iter().zip(writes) {
            self.storages[*buffer] = Some(result.storage);
        }
        Ok(())
    }
}

/// Storage in which `view` shows the values of `tensor`: its own, if it lies there so.
pub(crate) fn laid_out_as(view: &View, tensor: &Tensor) -> Result<Arc<Storage>> {
    if tensor.view() == *view {
        return Ok(tensor.storage.clone());
    }
    ensure!(view.is_like(tensor), "{tensor} cannot take the place of the {view} that was recorded");
    let mut copy = view.of(Tensor::empty(&[view.extent()], tensor.dtype, tensor.device())?.storage);
    dispatch::run(Kernel::Copy, [&mut copy], &[tensor])?;
    Ok(copy.storage)
}
