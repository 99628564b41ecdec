//! Replaying a program.
//!
//! Each buffer has a window, over which the tensors of all calls are made and checked once. A run only
//! aims the windows, and calls the kernels.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use smallvec::SmallVec;

use super::arena::{Arena, Places};
#[cfg(feature = "cuda")]
use super::graphs::Stretch;
use super::list::Program;
use super::passes::Passes;
use crate::context::{self, LABELS, PHASE, UNCOUNTED};
use crate::kernel::Kernels;
use crate::steps::laid_out_as;
use crate::storage::Storage;
use crate::tape::{Buffer, Operand, Step, Work};
use crate::view::View;
use crate::{Call, DType, Result, Tensor, dispatch, ensure};

/// A program that is ready to be run.
pub struct Executable {
    program: Program,
    places: Places,
    windows: Vec<Arc<Storage>>,
    /// One for each step.
    calls: Vec<Linked>,
    /// The steps that a run takes unless it is being logged.
    unlogged: Vec<usize>,
    #[cfg(feature = "cuda")]
    stretches: Vec<Stretch>,
}

struct Linked {
    /// What it writes, and then what it reads.
    tensors: Vec<Tensor>,
    /// `None` unless it is a kernel call with something to compute.
    kernels: Option<&'static dyn Kernels>,
    /// The buffers outside the arena that it uses first or writes, and those that it uses last.
    claims: SmallVec<[usize; 2]>,
    frees: SmallVec<[usize; 2]>,
    /// Whether it starts a collective that a later step waits for.
    is_awaited: bool,
}

impl Linked {
    /// # Safety
    /// Its windows must be aimed, and nothing else may see what it writes.
    #[inline]
    unsafe fn launch(&self, step: &Step) -> Result<()> {
        let Some((kernel, kernels)) = step.kernel().zip(self.kernels) else { return Ok(()) };
        let tensors = SmallVec::<[_; 8]>::from_iter(&self.tensors);
        let (writes, reads) = tensors.split_at(step.writes.len());
        // SAFETY: the call was checked when it was linked, and the caller has promised the rest.
        unsafe { kernels.run(kernel, writes, reads) }
    }
}

impl Executable {
    /// On a GPU it uses `graphs` if it is told how many of the inputs are arguments.
    pub(super) fn new(program: Program, passes: Passes, graphs: Option<usize>) -> Result<Self> {
        let program = program.optimised(passes, graphs)?;
        let (places, lives) = (Places::of(&program), program.lives());
        let window = |buffer| Storage::window(program.bytes(buffer), program.device(buffer));
        let windows = Vec::from_iter((0..program.buffers.len()).map(window));
        let number =
            |step: &Step| if let Work::Wait(number) = step.work { Some(number) } else { None };
        let awaited: HashSet<_> = program.steps.iter().filter_map(number).collect();
        let link = |(at, step): (usize, &Step)| {
            let tensors =
                Vec::from_iter(step.operands().map(|x| x.view.of(windows[x.buffer].clone())));
            let is_apart =
                |out: &Operand| step.operands().filter(|x| x.buffer == out.buffer).count() == 1;
            let all = Vec::from_iter(&tensors);
            let (writes, reads) = all.split_at(step.writes.len());
            let kernels = step.kernel().map(|kernel| {
                dispatch::prepare(kernel, writes, step.writes.iter().all(is_apart), reads)
            });
            let (mut claims, mut frees) = (SmallVec::new(), SmallVec::new());
            for (index, &Operand { buffer, .. }) in step.operands().enumerate() {
                let Some((first, last)) =
                    lives[buffer].filter(|_| places.offsets[buffer].is_none())
                else {
                    continue;
                };
                let is_new = first == at && matches!(program.buffers[buffer], Buffer::Made { .. });
                claims.extend(
                    (is_new || index < writes.len() && kernels.is_some()).then_some(buffer),
                );
                frees.extend((last == at).then_some(buffer));
            }
            let is_awaited =
                matches!(&step.work, Work::Start(number, _) if awaited.contains(number));
            Ok(Linked {
                kernels: kernels.transpose()?.flatten(),
                tensors,
                claims,
                frees,
                is_awaited,
            })
        };
        let calls = program.steps.iter().enumerate().map(link).collect::<Result<_>>()?;
        let unlogged: Vec<_> = (0..program.steps.len())
            .filter(|&at| !matches!(program.steps[at].work, Work::Note(_)))
            .collect();
        Ok(Self {
            #[cfg(feature = "cuda")]
            stretches: graphs.map_or(Ok(Vec::new()), |arguments| {
                Stretch::all(&program, &places, &unlogged, arguments)
            })?,
            program,
            places,
            windows,
            calls,
            unlogged,
        })
    }

    /// For each set of ranks, a hash of the sizes of its all-reduces, on which its members must agree.
    pub fn sequences(&self) -> Vec<(Vec<usize>, u64)> {
        let mut sequences = BTreeMap::<_, DefaultHasher>::new();
        for step in &self.program.steps {
            if let Work::Start(_, communication) = &step.work
                && communication.flat(0).is_some()
            {
                step.reads[0]
                    .view
                    .shape
                    .hash(sequences.entry(communication.ranks().to_vec()).or_default());
            }
        }
        sequences.into_iter().map(|(ranks, hasher)| (ranks, hasher.finish())).collect()
    }

    /// Makes the calls, on `inputs` that the program [takes](Program::takes). One that it writes is
    /// copied first, unless nothing else holds it. If it `is_logged`, logs hear of its operators.
    pub fn run(&mut self, inputs: Vec<Tensor>, arena: &mut Arena, is_logged: bool) -> Run<'_> {
        let (program, passed) = (&self.program, Vec::new());
        let are_taken = inputs.len() == program.inputs.len()
            && inputs.iter().enumerate().all(|(index, input)| program.takes(index, input));
        let mut alive = Vec::from_iter(
            (0..program.buffers.len()).map(|buffer| program.constant(buffer).cloned()),
        );
        for (input, Operand { buffer, .. }) in inputs.into_iter().zip(&program.inputs) {
            alive[*buffer] = Some(input.storage);
        }
        let Self { program, windows, calls, unlogged, .. } = self;
        let mut run =
            Run { outcome: Ok(()), program, windows, calls, alive, passed, under_way: Vec::new() };
        let all = || {
            ensure!(are_taken, "a program was given other inputs than it was recorded with");
            run.aim(&self.places, arena)?;
            if is_logged {
                return (0..calls.len())
                    .try_for_each(|at| run.logged_step(at))
                    .and_then(|()| run.end());
            }
            let done = 0;
            #[cfg(feature = "cuda")]
            let done = self.stretches.iter_mut().try_fold(done, |done, stretch| {
                run.steps(&unlogged[done..stretch.steps.start])?;
                run.stretch(&unlogged[stretch.steps.clone()], stretch).map(|()| stretch.steps.end)
            })?;
            run.steps(&unlogged[done..]).and_then(|()| run.end())
        };
        run.outcome = { all }();
        arena.rest();
        run
    }
}

impl fmt::Display for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.program.fmt(f)
    }
}

type Wait = Box<dyn FnOnce() -> Result<Tensor>>;

/// One run of a program, which may have failed halfway.
pub struct Run<'a> {
    /// Whether it got to the end.
    pub outcome: Result<()>,
    program: &'a Program,
    windows: &'a [Arc<Storage>],
    calls: &'a [Linked],
    /// The buffers outside the arena, for as long as they are needed.
    alive: Vec<Option<Arc<Storage>>>,
    /// The marks, in ascending order.
    passed: Vec<usize>,
    under_way: Vec<Option<Wait>>,
}

impl Run<'_> {
    /// Whether it got as far as `mark`.
    pub fn has_passed(&self, mark: usize) -> bool {
        self.passed.binary_search(&mark).is_ok()
    }

    /// An input that is kept until a mark which has not been passed.
    pub fn input(&self, index: usize) -> Tensor {
        self.tensor(&self.program.inputs[index])
    }

    /// An output, if the run got to the end or has passed its mark.
    pub fn output(&self, index: usize) -> Tensor {
        self.tensor(&self.program.outputs[index])
    }

    fn tensor(&self, Operand { buffer, view }: &Operand) -> Tensor {
        view.of(self.alive[*buffer].clone().expect("a buffer is there until its last use"))
    }

    fn aim(&self, places: &Places, arena: &mut Arena) -> Result<()> {
        let start = arena.reserve(places)?;
        for ((window, offset), storage) in self.windows.iter().zip(&places.offsets).zip(&self.alive)
        {
            if let Some(start) =
                storage.as_ref().map(|it| it.ptr()).or(offset.map(|at| start.wrapping_add(at)))
            {
                // SAFETY: the arena has room for its buffers, and the others have been checked.
                unsafe { window.aim(start) };
            }
        }
        Ok(())
    }

    fn steps(&mut self, steps: &[usize]) -> Result<()> {
        steps.iter().try_for_each(|&at| self.step(at))
    }

    /// Takes the `steps` of `stretch`, as its graph if it can.
    #[cfg(feature = "cuda")]
    fn stretch(&mut self, steps: &[usize], stretch: &mut Stretch) -> Result<()> {
        let (program, calls) = (self.program, self.calls);
        context::check()?;
        steps
            .iter()
            .flat_map(|&at| &calls[at].claims)
            .try_for_each(|&buffer| self.claim(buffer))?;
        let addresses =
            stretch.buffers.iter().map(|&buffer| self.windows[buffer].ptr().addr()).collect();
        // SAFETY: all that the calls write outside the arena has just been claimed.
        let launches =
            || steps.iter().try_for_each(|&at| unsafe { calls[at].launch(&program.steps[at]) });
        // SAFETY: as above, and the windows are aimed.
        if !unsafe { stretch.launch(addresses, launches)? } {
            return self.steps(steps);
        }
        for &at in steps {
            context::add_kernel_calls(calls[at].kernels.is_some().into());
            if let Work::Mark(number) = program.steps[at].work {
                self.passed.push(number);
            }
            calls[at].frees.iter().for_each(|&buffer| self.alive[buffer] = None);
        }
        Ok(())
    }

    fn end(&mut self) -> Result<()> {
        // An output may be one that nothing writes.
        for output in &self.program.outputs {
            if self.alive[output.buffer].is_none() {
                self.claim(output.buffer)?;
            }
        }
        Ok(())
    }

    fn logged_step(&mut self, at: usize) -> Result<()> {
        let (step, call) = (&self.program.steps[at], &self.calls[at]);
        let _as_recorded = (LABELS.set(step.labels.clone()), PHASE.set(step.phase));
        if let Some(kernel) = step.kernel() {
            context::add_flops(kernel.flops(&Vec::from_iter(&call.tensors[step.writes.len()..])));
        }
        self.step(at)
    }

    #[inline]
    fn step(&mut self, at: usize) -> Result<()> {
        let (step, call) = (&self.program.steps[at], &self.calls[at]);
        let _call = Call::resume(step.call);
        call.claims.iter().try_for_each(|&buffer| self.claim(buffer))?;
        match (&step.work, call.kernels) {
            (Work::Kernel(_), kernels) => {
                context::check()?;
                context::add_kernel_calls(kernels.is_some().into());
                // SAFETY: the windows are aimed, and what it writes is in the arena or has been claimed.
                unsafe { call.launch(step)? };
            }
            (Work::Start(_, communication), _) => {
                let _labels = LABELS.set(step.labels.clone());
                let wait = communication.start(&self.tensor(&step.reads[0]))?;
                // As in the closure, nothing holds a collective whose result has no use.
                self.under_way.push(call.is_awaited.then_some(wait));
            }
            (&Work::Wait(number), _) => {
                let (wait, result) = (self.under_way[number].take(), &step.writes[0]);
                let storage =
                    laid_out_as(&result.view, &wait.expect("a wait follows its start")()?)?;
                self.keep(result.buffer, storage)?;
            }
            (Work::Effect(effect), _) => effect()?,
            (Work::Note(note), _) => note(),
            (&Work::Mark(number), _) => self.passed.push(number),
        }
        call.frees.iter().for_each(|&buffer| self.alive[buffer] = None);
        Ok(())
    }

    /// Makes a buffer, or copies it if anything else sees it, such as a snapshot or a slower peer.
    fn claim(&mut self, buffer: usize) -> Result<()> {
        let (program, alive) = (self.program, &mut self.alive[buffer]);
        if alive.as_mut().is_some_and(Storage::is_alone) {
            return Ok(());
        }
        let is_uncounted =
            matches!(program.buffers[buffer], Buffer::Made { is_counted: false, .. });
        let _uncounted = is_uncounted.then(|| UNCOUNTED.set(true));
        let storage = match alive.clone() {
            Some(shared) => {
                View::contiguous(&[program.bytes(buffer)], DType::U8)
                    .of(shared)
                    .copied(DType::U8)?
                    .storage
            }
            None => Storage::new(program.bytes(buffer), program.device(buffer))?,
        };
        self.keep(buffer, storage)
    }

    fn keep(&mut self, buffer: usize, storage: Arc<Storage>) -> Result<()> {
        let window = &self.windows[buffer];
        ensure!(
            storage.device() == window.device() && storage.bytes() >= window.bytes(),
            "a collective gave a tensor on {}, unlike the one that was recorded",
            storage.device()
        );
        // SAFETY: it has just been checked, and is kept until its last use.
        unsafe { window.aim(storage.ptr()) };
        self.alive[buffer] = Some(storage);
        Ok(())
    }
}
