//! From a running closure to a program, unless a replay could not do what the closure did.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::list::{Pin, Program};
use crate::context::{Guard, Provided};
use crate::storage::{Storage, Watch};
use crate::tape::{Buffer, Held, Operand, Purpose, Recorded, Tape, Work, unrecorded};
use crate::{Call, Device, Kernel, Result, Tensor, steps};

/// What a replay could not repeat, and where that happened.
type Spoiled = (&'static str, Option<Call>);

/// A program while its calls are being made.
///
/// ```
/// # use shardwise_tensor::seam::program::{Arena, Passes, Recording};
/// # use shardwise_tensor::{Tensor, Unary};
/// let mut recording = Recording::default();
/// let x = recording.argument(&Tensor::from_vec(vec![4_f32], &[1])?)?;
/// let root = {
///     let _recorded = recording.resume();
///     x.unary(Unary::Sqrt)?
/// };
/// let mut root = recording.finish(&[root], &[]).unwrap().compile(Passes::All, 0)?;
/// let inputs = vec![Tensor::from_vec(vec![9_f32], &[1])?];
/// assert_eq!(root.run(inputs, &mut Arena::default(), false).output(0).to_vec::<f32>()?, [3.0]);
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
pub struct Recording {
    tape: Arc<Tape>,
    inputs: Vec<Operand>,
    /// For each mark, the inputs that last until there, and the outputs that are complete by then.
    marks: HashMap<usize, [Vec<usize>; 2]>,
    count: usize,
}

impl Default for Recording {
    fn default() -> Self {
        Self {
            tape: Tape::new(Purpose::Replay),
            inputs: Vec::new(),
            marks: HashMap::new(),
            count: 0,
        }
    }
}

impl Recording {
    /// This thread's calls are recorded while the guard lives.
    pub fn resume(&self) -> Guard<Provided> {
        self.tape.record()
    }

    /// `tensor`, as it must be given for an [`argument`](Self::argument).
    pub fn plain(tensor: &Tensor) -> Result<Tensor> {
        let view = tensor.view();
        if !view.is_plain() {
            return unrecorded(|| tensor.copied(tensor.dtype));
        }
        Ok(crate::view::View::contiguous(&view.shape, view.dtype).of(tensor.storage.clone()))
    }

    /// Adds an input, and gives the tensor that stands for it.
    pub fn argument(&mut self, tensor: &Tensor) -> Result<Tensor> {
        let mut own = Self::plain(tensor)?;
        self.state(&mut own, true);
        Ok(own)
    }

    /// Adds an input that may be written in place. What else holds its storage now need not do so in a
    /// replay, so if it `is_shared` in any way, it becomes an alias.
    pub fn state(&mut self, tensor: &mut Tensor, is_shared: bool) {
        if is_shared || Arc::strong_count(&tensor.storage) > 1 || tensor.storage.behind().is_some()
        {
            tensor.storage = tensor.storage.owner().alias(None);
        }
        self.inputs.extend(self.tape.input(tensor));
    }

    /// How many inputs there are.
    pub fn inputs(&self) -> usize {
        self.inputs.len()
    }

    /// Whether a replay would compute `tensor`, or be given it.
    pub fn computes(&self, tensor: &Tensor) -> bool {
        self.tape.computes(tensor)
    }

    /// Whether `tensor` is the input with this `index`.
    pub fn is_input(&self, index: usize, tensor: &Tensor) -> bool {
        let mut is_input = false;
        self.tape.edit(|recorded| {
            is_input = recorded.operand(Purpose::Replay, tensor) == self.inputs[index]
        });
        is_input
    }

    /// Has [`finish`](Self::finish) fail, since the open call did this.
    pub fn spoil(&self, cause: &'static str) {
        self.tape.edit(|recorded| _ = recorded.spoiled_by.get_or_insert((cause, Call::current())));
    }

    /// Gives this point of the program a number.
    pub fn mark(&mut self) -> usize {
        self.tape.edit(|recorded| recorded.push(Work::Mark(self.count), [], []));
        self.count += 1;
        self.count - 1
    }

    /// Has a replay keep these `inputs` until `mark`, and have these `outputs` from then on.
    pub fn hand_over(&mut self, mark: usize, inputs: Vec<usize>, outputs: Vec<usize>) {
        self.marks.insert(mark, [inputs, outputs]);
    }

    /// The program that gives `outputs`. Nothing may hold what it computed but those, and one more
    /// tensor for each of `kept`.
    pub fn finish(self, outputs: &[Tensor], kept: &[Tensor]) -> Result<Program, Spoiled> {
        let (mut recorded, inputs) = (self.tape.close(), self.inputs);
        let results =
            Vec::from_iter(outputs.iter().map(|it| recorded.operand(Purpose::Replay, it)));
        let Recorded { buffers, mut steps, spoiled_by, watches, .. } = recorded;
        spoiled_by.map_or(Ok(()), Err)?;
        let constants = buffers.iter().filter_map(|buffer| match buffer {
            Buffer::Outside(Held::Here(storage)) => Some(storage),
            _ => None,
        });
        let held = outputs.iter().chain(kept).map(|tensor| &tensor.storage);
        find_escape(&watches, held.chain(constants)).map_or(Ok(()), Err)?;

        steps.retain_mut(|step| {
            let Work::Mark(number) = step.work else { return true };
            let Some([before, after]) = self.marks.get(&number) else { return false };
            let before = before.iter().map(|&at| &inputs[at]);
            step.reads = before.chain(after.iter().map(|&at| &results[at])).cloned().collect();
            true
        });
        let mut program =
            Program { buffers, steps: Vec::new(), inputs, outputs: results, pins: Vec::new() };
        // An index that is out of range is an error, whether or not anything comes of it.
        let checks = |step: &crate::tape::Step| {
            matches!(step.kernel(), Some(Kernel::Locate(_)))
                && program.device(step.writes[0].buffer) != Device::Meta
        };
        steps::drop_dead(
            &mut steps,
            program.buffers.len(),
            program.outputs.iter().map(|it| it.buffer),
            checks,
        );
        steps
            .iter_mut()
            .filter(|step| matches!(step.work, Work::Note(_)))
            .for_each(|note| note.reads.clear());
        program.steps = steps;
        program.renumber();

        let made: HashSet<_> = watches.iter().map(Arc::as_ptr).collect();
        for buffer in &mut program.buffers {
            let Buffer::Outside(Held::Here(storage)) = buffer else { continue };
            let is_made =
                storage.watch.get().is_some_and(|watch| made.contains(&Arc::as_ptr(watch)));
            if !is_made && storage.device() != Device::Meta {
                program.pins.push(Pin::new(storage.clone()));
            }
            // The pin must be the program's one reference to it.

            *storage = storage.uncounted();
        }
        Ok(program)
    }
}

/// Where storage was made that has another reference than those which are `expected`.
fn find_escape<'a>(
    watches: &[Arc<Watch>],
    expected: impl Iterator<Item = &'a Arc<Storage>>,
) -> Option<Spoiled> {
    let (mut left, mut seen) = (HashMap::new(), HashSet::new());
    for storage in expected {
        // An alias has one reference to what is behind it, however many there are to itself.
        for storage in std::iter::successors(Some(storage), |it| it.behind()) {
            if let Some(watch) = storage.watch.get() {
                let count = left.entry(Arc::as_ptr(watch)).or_insert(Arc::strong_count(storage));
                *count = count.saturating_sub(1);
            }
            if !seen.insert(Arc::as_ptr(storage)) {
                break;
            }
        }
    }
    let escapes = |watch: &&Arc<Watch>| {
        Arc::strong_count(watch) > 1 && left.get(&Arc::as_ptr(watch)) != Some(&0)
    };
    let call = watches.iter().find(escapes)?.call;
    Some(("something other than its outputs or its state keeps a tensor that was made", call))
}
