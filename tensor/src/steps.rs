//! Recorded steps, run again through `dispatch`, so that other recordings see them.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::context::LABELS;
use crate::storage::Storage;
use crate::tape::{Buffer, Held, Operand, Recorded, Step, Work};
use crate::view::View;
use crate::{Call, DType, Kernel, Result, Tensor, dispatch, ensure};

/// Drops the kernel calls that lead neither to the `wanted` of so many `buffers`, nor to a call that
/// `stays`. All collectives stay, because another rank may depend on one that this rank does not.
pub(crate) fn drop_dead(
    steps: &mut Vec<Step>,
    buffers: usize,
    wanted: impl IntoIterator<Item = usize>,
    stays: impl Fn(&Step) -> bool,
) {
    let mut needed = vec![false; buffers];
    wanted.into_iter().for_each(|buffer| needed[buffer] = true);
    steps.reverse();
    steps.retain(|step| {
        let any_needed = |all: &[Operand]| all.iter().any(|x| needed[x.buffer]);
        let is_needed = match step.work {
            Work::Kernel(_) => any_needed(&step.writes) || stays(step),
            Work::Note(_) => any_needed(&step.reads),
            _ => true,
        };
        step.operands().for_each(|operand| needed[operand.buffer] |= is_needed);
        is_needed
    });
    steps.reverse();
}

/// Steps, with the buffers that they use.
pub(crate) struct Steps {
    /// `None` for a buffer that nothing needs.
    buffers: Vec<Option<Buffer>>,
    steps: Vec<Step>,
    /// For each buffer, the step after which it is freed.
    last_uses: Vec<Option<usize>>,
}

impl Steps {
    /// Those of `recorded` that the `wanted` buffers depend on.
    pub fn leading_to(recorded: Recorded, wanted: &[usize]) -> Self {
        let Recorded { buffers, mut steps, .. } = recorded;
        drop_dead(&mut steps, buffers.len(), wanted.iter().copied(), |_| false);
        let mut last_uses = vec![None; buffers.len()];
        for (index, step) in steps.iter().enumerate() {
            step.operands().for_each(|operand| last_uses[operand.buffer] = Some(index));
        }
        wanted.iter().for_each(|&buffer| last_uses[buffer] = Some(steps.len()));
        let used = |(buffer, last): (_, &Option<usize>)| last.map(|_| buffer);
        Self { buffers: buffers.into_iter().zip(&last_uses).map(used).collect(), steps, last_uses }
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
        for (index, Step { work, writes, reads, call, labels, .. }) in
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
                Work::Mark(_) => {}
            }
            for Operand { buffer, .. } in writes.iter().chain(reads) {
                self.storages[*buffer].take_if(|_| self.steps.last_uses[*buffer] == Some(index));
            }
        }
        under_way.into_values().try_for_each(|wait| wait().map(drop))
    }

    /// Takes a buffer, which is made or fetched if this is its first use.
    pub fn take(&mut self, buffer: usize) -> Result<Arc<Storage>> {
        match (self.storages[buffer].take(), &self.steps.buffers[buffer]) {
            (Some(storage), _) => Ok(storage),
            (None, Some(Buffer::Outside(held))) => held.get(),
            (None, &Some(Buffer::Made { bytes, device, .. })) => {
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
    if view.shows(tensor) {
        return Ok(tensor.storage.clone());
    }
    ensure!(view.is_like(tensor), "{tensor} cannot take the place of the {view} that was recorded");
    let mut copy = view.of(Tensor::empty(&[view.extent()], tensor.dtype, tensor.device())?.storage);
    dispatch::run(Kernel::Copy, [&mut copy], &[tensor])?;
    Ok(copy.storage)
}
