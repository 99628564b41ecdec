//! A program, and what it relies on.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::storage::{Storage, Watch};
use crate::tape::{Buffer, Held, Operand, Step, Work};
use crate::view::View;
use crate::{Call, DType, Device, Tensor, raw};

/// Kernel calls and collectives over numbered buffers.
#[derive(Clone)]
pub struct Program {
    pub(super) buffers: Vec<Buffer>,
    pub(super) steps: Vec<Step>,
    pub(super) inputs: Vec<Operand>,
    pub(super) outputs: Vec<Operand>,
    /// The tensors that its closure found, as against those that it made.
    pub(super) pins: Vec<Arc<Pin>>,
}

/// A reference to storage which shows whether anything but programs still has one.
pub(super) struct Pin(Arc<Storage>);

impl Pin {
    pub fn new(storage: Arc<Storage>) -> Arc<Self> {
        let pin = Self(storage);
        pin.watch().pins.fetch_add(1, Relaxed);
        pin.into()
    }

    fn watch(&self) -> &Watch {
        self.0.watch.get_or_init(Arc::default)
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.watch().pins.fetch_sub(1, Relaxed);
    }
}

impl Program {
    /// Whether each tensor that its closure found still has an owner. If not, the closure would now find
    /// another in its place.
    pub fn is_current(&self) -> bool {
        self.pins.iter().all(|pin| Arc::strong_count(&pin.0) > pin.watch().pins.load(Relaxed))
    }

    /// Whether `tensor` lies in memory as the input with this `index` did.
    #[inline]
    pub fn takes(&self, index: usize, tensor: &Tensor) -> bool {
        self.inputs.get(index).is_some_and(|input| {
            input.view.shows(tensor) && self.device(input.buffer) == tensor.device()
        })
    }

    /// The call of the first collective that has a member for which `is_outside` holds.
    pub fn reaches(&self, is_outside: impl Fn(&[usize]) -> bool) -> Option<Option<Call>> {
        let reaches =
            |step: &&Step| matches!(&step.work, Work::Start(_, it) if is_outside(it.ranks()));
        self.steps.iter().find(reaches).map(|step| step.call)
    }

    /// If `other` is not the same, down to its scalars and constants, the call at which they part.
    pub fn difference(&self, other: &Self) -> Option<Option<Call>> {
        let is_same_operand = |a: &Operand, b: &Operand| a == b && self.has_same(other, a.buffer);
        let are_same = |a: &[Operand], b: &[Operand]| {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_same_operand(a, b))
        };
        let differs = |(a, b): &(&Step, &Step)| {
            !(is_same_work(a, b) && are_same(&a.writes, &b.writes) && are_same(&a.reads, &b.reads))
        };
        if let Some((step, _)) = self.steps.iter().zip(&other.steps).find(differs) {
            return Some(step.call);
        }
        let found = |it: &Self| Vec::from_iter(it.pins.iter().map(|pin| Arc::as_ptr(&pin.0)));
        let is_same = self.steps.len() == other.steps.len()
            && (are_same(&self.inputs, &other.inputs) && are_same(&self.outputs, &other.outputs))
            && found(self) == found(other);
        (!is_same).then_some(None)
    }

    fn has_same(&self, other: &Self, buffer: usize) -> bool {
        let is_alike = (self.bytes(buffer), self.device(buffer))
            == (other.bytes(buffer), other.device(buffer));
        match (self.constant(buffer), other.constant(buffer)) {
            (Some(a), Some(b)) if is_alike => {
                let [a, b] =
                    [a, b].map(|it| View::contiguous(&[it.bytes()], DType::U8).of(it.clone()));
                a.ptr() == b.ptr()
                    || matches!((raw::bytes(&a), raw::bytes(&b)), (Ok(a), Ok(b)) if a == b)
            }
            (a, b) => is_alike && a.is_none() && b.is_none(),
        }
    }

    pub(super) fn constant(&self, buffer: usize) -> Option<&Arc<Storage>> {
        match &self.buffers[buffer] {
            Buffer::Outside(Held::Here(storage)) => Some(storage),
            _ => None,
        }
    }

    pub(super) fn bytes(&self, buffer: usize) -> usize {
        match self.buffers[buffer] {
            Buffer::Made { bytes, .. } | Buffer::Given { bytes, .. } => bytes,
            Buffer::Outside(_) => self.constant(buffer).map_or(0, |storage| storage.bytes()),
        }
    }

    #[inline]
    pub(super) fn device(&self, buffer: usize) -> Device {
        match self.buffers[buffer] {
            Buffer::Made { device, .. } | Buffer::Given { device, .. } => device,
            Buffer::Outside(_) => {
                self.constant(buffer).map_or(Device::Meta, |storage| storage.device())
            }
        }
    }

    /// For each buffer, the first and the last step that uses it. An output lasts beyond all steps.
    pub(super) fn lives(&self) -> Vec<Option<(usize, usize)>> {
        let mut lives = vec![None; self.buffers.len()];
        let steps = self
            .steps
            .iter()
            .enumerate()
            .flat_map(|(at, step)| step.operands().map(move |x| (at, x)));
        for (at, operand) in steps.chain(self.outputs.iter().map(|x| (self.steps.len(), x))) {
            lives[operand.buffer].get_or_insert((at, at)).1 = at;
        }
        lives
    }

    /// How many bytes the buffers that `count` take during each step, given their `lives`. Inputs are
    /// there from the start, and those that no mark lets go of stay to the end.
    pub(super) fn usage(
        &self,
        lives: &[Option<(usize, usize)>],
        counts: impl Fn(usize) -> bool,
    ) -> Vec<usize> {
        let (mut lives, end) = (lives.to_vec(), self.steps.len());
        for input in &self.inputs {
            let is_mark =
                |&last: &usize| last < end && matches!(self.steps[last].work, Work::Mark(_));
            lives[input.buffer] =
                Some((0, lives[input.buffer].map(|life| life.1).filter(is_mark).unwrap_or(end)));
        }
        // A collective holds its input and its result from its start to its end.
        let mut starts = Vec::new();
        for (at, step) in self.steps.iter().enumerate() {
            match step.work {
                Work::Start(..) => starts.push((at, step.reads[0].buffer)),
                Work::Wait(number) => {
                    let (start, input) = starts[number];
                    lives[input].iter_mut().for_each(|life| life.1 = life.1.max(at));
                    lives[step.writes[0].buffer].iter_mut().for_each(|life| life.0 = start);
                }
                _ => {}
            }
        }
        let mut changes = vec![0; end + 2];
        for (buffer, life) in lives.into_iter().enumerate().filter(|(buffer, _)| counts(*buffer)) {
            let Some((first, last)) = life.filter(|_| self.constant(buffer).is_none()) else {
                continue;
            };
            changes[first] += self.bytes(buffer) as isize;
            changes[last + 1] -= self.bytes(buffer) as isize;
        }
        let sums = changes.into_iter().scan(0, |sum, change| {
            *sum += change;
            Some(*sum as usize)
        });
        sums.collect()
    }

    /// The GPU that it computes on, if there is one.
    pub(super) fn gpu(&self) -> Option<Device> {
        (0..self.buffers.len())
            .map(|buffer| self.device(buffer))
            .find(|device| matches!(device, Device::Cuda(_)))
    }

    /// Numbers the buffers and the collectives in the order of their use, and forgets the others.
    pub(super) fn renumber(&mut self) {
        let (old, mut numbers) = (std::mem::take(&mut self.buffers), Vec::new());
        let mut places = vec![None; old.len()];
        let within =
            self.steps.iter_mut().flat_map(|step| step.reads.iter_mut().chain(&mut step.writes));
        for Operand { buffer, .. } in self.inputs.iter_mut().chain(within).chain(&mut self.outputs)
        {
            *buffer = *places[*buffer].get_or_insert_with(|| {
                self.buffers.push(old[*buffer].clone());
                self.buffers.len() - 1
            });
        }
        let mut count = 0;
        for step in &mut self.steps {
            match &mut step.work {
                Work::Start(number, _) => {
                    numbers.resize(numbers.len().max(*number + 1), 0);
                    (numbers[*number], *number, count) = (count, count, count + 1);
                }
                Work::Wait(number) => *number = numbers[*number],
                _ => {}
            }
        }
    }
}

/// Texts are compared, since a scalar that is NaN does not equal itself.
fn is_same_work(a: &Step, b: &Step) -> bool {
    let text = |step: &Step| match &step.work {
        Work::Kernel(kernel) => format!("{kernel:?}"),
        Work::Start(_, communication) => format!("{communication:?} {}", step.labels.narrow),
        Work::Wait(number) => format!("wait {number}"),
        Work::Mark(number) => format!("mark {number}"),
        Work::Effect(_) => "effect".to_owned(),
        Work::Note(_) => String::new(),
    };
    text(a) == text(b)
}

/// A line for each kernel call, and for the start and the end of each collective.
impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |operands: &[Operand]| {
            let name = |Operand { buffer, view }: &Operand| format!("%{buffer} {view}");
            operands.iter().map(name).collect::<Vec<_>>().join(", ")
        };
        for Step { work, writes, reads, .. } in &self.steps {
            match work {
                Work::Kernel(crate::Kernel::Random(draw)) => writeln!(
                    f,
                    "{} = Random({:?})({})",
                    list(writes),
                    draw.distribution,
                    list(reads)
                )?,
                Work::Kernel(crate::Kernel::Custom(call)) => {
                    writeln!(f, "{} = Custom({call})({})", list(writes), list(reads))?
                }
                Work::Kernel(kernel) => {
                    writeln!(f, "{} = {kernel:?}({})", list(writes), list(reads))?
                }
                Work::Start(number, call) => writeln!(f, "#{number} = {call}({})", list(reads))?,
                Work::Wait(number) => writeln!(f, "{} = wait(#{number})", list(writes))?,
                Work::Effect(_) | Work::Note(_) | Work::Mark(_) => {}
            }
        }
        Ok(())
    }
}
