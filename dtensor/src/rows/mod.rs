//! Micro-batches that add up to their batch.
//!
//! A step first runs on the whole batch, on shapes alone. What grows with the rows is then known by
//! comparison: where a micro-batch lies in each random draw, and whether an operator couples rows.

mod coupling;

use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use shardwise_mesh::seam::rank_of;
use shardwise_mesh::{DeviceMesh, World};
use shardwise_tensor::{Call, Result, context, ensure, usage};

use crate::layout::Shape;
use crate::lock;
use crate::origin::{Origin, Rows};
pub(crate) use coupling::Event;
use coupling::Sizes;

/// What a step did on the whole batch.
pub struct Survey {
    world: World,
    rows: usize,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    events: Vec<Event>,
    /// The shape of each draw, and if it is known, how many indices in a run are one row's.
    draws: Vec<(Shape, Option<usize>)>,
    generators: Vec<Rewind>,
}

/// Sets a generator's stream, and gives the one that it had.
pub(crate) type Seek = Box<dyn Fn(u64) -> u64 + Send>;

/// A generator that the step draws from, with its stream before the step and after it.
struct Rewind {
    id: usize,
    seek: Seek,
    before: u64,
    after: u64,
}

/// One run of the step.
pub(crate) struct Run {
    survey: Arc<Survey>,
    /// `None` for the survey itself.
    rows: Option<Range<usize>>,
    progress: Mutex<Progress>,
}

/// It is the rank's, so that a thread which the model spawns draws for the right rows.
#[derive(Default)]
struct CurrentRun(Mutex<Weak<Run>>);

/// Provided while a run's operators are noted or compared.
struct Comparing(Arc<Run>);

#[derive(Default)]
struct Progress {
    events: usize,
    draws: usize,
    /// Whether it has made other calls than the survey, so that no more can be compared.
    is_lost: bool,
    couplings: Vec<Option<Call>>,
}

/// Where a micro-batch's draw lies in that of its batch.
pub(crate) struct Window {
    pub whole: Shape,
    /// The dim of the rows, with the stretch of each period along it that is the micro-batch's.
    rows: Option<(usize, Range<usize>, usize)>,
}

impl Window {
    pub fn all(shape: &[usize]) -> Self {
        Self { whole: shape.into(), rows: None }
    }

    /// The index in the batch's draw of `index` along `dim`.
    pub fn index(&self, dim: usize, index: usize) -> usize {
        match &self.rows {
            Some((along, part, period)) if *along == dim => {
                index / part.len() * period + part.start + index % part.len()
            }
            _ => index,
        }
    }
}

impl Survey {
    /// Runs `step` on a batch of `rows`. Generators are put back, until [`finish`](Self::finish).
    pub fn of<T>(
        world: &World,
        rows: usize,
        step: impl FnOnce() -> Result<T>,
    ) -> Result<(T, Arc<Self>)> {
        ensure!(!Self::is_running(world), "a pipeline can't be run within another's closure");
        let survey = Arc::new(Self { world: world.clone(), rows, seen: Mutex::default() });
        survey.run(None, true, step).map(|(value, _)| (value, survey))
    }

    /// Whether the rank of `world` is in a step that runs more than once.
    pub fn is_running(world: &World) -> bool {
        Run::current(world).is_some()
    }

    /// Runs `step` on these `rows` of the batch.
    pub fn part<T>(
        self: &Arc<Self>,
        rows: Range<usize>,
        step: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.run(Some(rows), false, step).map(|(value, _)| value)
    }

    /// [`part`](Self::part) for a step that is given [its rows](crate::seam::as_rows), and gives the
    /// origin of its loss. The inner error says why that is no sum over the rows.
    pub fn compare(
        self: &Arc<Self>,
        rows: Range<usize>,
        step: impl FnOnce() -> Result<Origin>,
    ) -> Result<Result<()>> {
        let (is_compared, is_one) = (rows.len() < self.rows, rows.len() == 1);
        let (sum, progress) = self.run(Some(rows), is_compared, step)?;
        let is_whole = !progress.is_lost && progress.events == lock(&self.seen).events.len();
        let why = match sum.rows {
            // Operators take shortcuts for one row, after which the calls that were compared may be others.
            Rows::Coupled(at) if is_whole || !is_one => {
                progress.couplings[at as usize]
                    .map_or("an operator".into(), |call| call.to_string())
                    + " couples the rows"
            }
            Rows::NotAtAll if is_compared && is_whole => "it has no such terms".into(),
            _ => return Ok(Ok(())),
        };
        let refusal = usage!(
            "micro-batches would not add up to the batch: the loss must be a sum of one term for each \
             row, but {why}. Give the sum, and in place of a mean, its count"
        );
        Ok(Err(refusal))
    }

    /// Moves the generators past the step's draws.
    pub fn finish(&self) {
        lock(&self.seen).generators.iter().for_each(|it| _ = (it.seek)(it.after));
    }

    fn run<T>(
        self: &Arc<Self>,
        rows: Option<Range<usize>>,
        is_compared: bool,
        step: impl FnOnce() -> Result<T>,
    ) -> Result<(T, Progress)> {
        let run = Arc::new(Run { survey: self.clone(), rows, progress: Mutex::default() });
        *lock(&rank_of(&self.world).shared::<CurrentRun>().0) = Arc::downgrade(&run);
        let value = {
            let _comparing =
                is_compared.then(|| context::provide::<Comparing>(Comparing(run.clone())));
            step()
        };
        *lock(&rank_of(&self.world).shared::<CurrentRun>().0) = Weak::new();
        for generator in &mut lock(&self.seen).generators {
            generator.after = generator.after.max((generator.seek)(generator.before));
        }
        Ok((value?, std::mem::take(&mut lock(&run.progress))))
    }
}

impl Run {
    pub fn current(world: &World) -> Option<Arc<Self>> {
        lock(&rank_of(world).shared::<CurrentRun>().0).upgrade()
    }

    /// Has the generator `id`, which stood at `stream` if this is its first draw, put back after each run.
    pub fn rewind(&self, id: usize, stream: u64, seek: Seek) {
        let generators = &mut lock(&self.survey.seen).generators;
        if generators.iter().all(|known| known.id != id) {
            generators.push(Rewind { id, seek, before: stream, after: stream });
        }
    }

    /// Where the next draw lies, which has `shape`, and is for a tensor that depends on the rows `so`.
    pub fn window(&self, shape: &[usize], so: Rows) -> Result<Window> {
        let (seen, progress) = (&mut *lock(&self.survey.seen), &mut *lock(&self.progress));
        let Some(rows) = &self.rows else {
            seen.draws.push((shape.into(), None));
            return Ok(Window::all(shape));
        };
        let known =
            seen.draws.get_mut(progress.draws).filter(|(whole, _)| whole.len() == shape.len());
        let (whole, unit) =
            known.ok_or_else(|| usage!("a micro-batch makes other draws than its batch"))?;
        progress.draws += 1;
        if let (Rows::Singly { unit: found, .. }, false) = (so, progress.is_lost) {
            *unit = Some(found);
        }
        let (mut window, all) = (Window::all(whole), self.survey.rows);
        for dim in (0..shape.len()).filter(|&dim| whole[dim] != shape[dim]) {
            let each = whole[dim] / all;
            ensure!(
                window.rows.is_none()
                    && [shape[dim], whole[dim]] == [each * rows.len(), each * all],
                "a draw of {shape:?} for a micro-batch is no part of the batch's, of {whole:?}"
            );
            let unit = unit.filter(|&unit| each.is_multiple_of(unit)).unwrap_or(each);
            window.rows = Some((dim, rows.start * unit..rows.end * unit, all * unit));
        }
        Ok(window)
    }

    /// Notes an event of the survey. For a micro-batch, says how its result depends on the rows.
    fn compare(&self, event: Event, inputs: &[Rows]) -> Option<Rows> {
        let (seen, progress) = (&mut *lock(&self.survey.seen), &mut *lock(&self.progress));
        let Some(rows) = &self.rows else {
            seen.events.push(event);
            return None;
        };
        let whole = seen
            .events
            .get(progress.events)
            .filter(|whole| event.is_like(whole) && !progress.is_lost);
        (progress.events, progress.is_lost) = (progress.events + 1, whole.is_none());
        let sizes = Sizes { part: rows.len(), whole: self.survey.rows };
        Some(event.judge(whole?, inputs, sizes).unwrap_or_else(|| {
            progress.couplings.push(Call::current());
            Rows::Coupled(progress.couplings.len() as u32 - 1)
        }))
    }
}

impl Origin {
    pub(crate) fn having(mut self, rows: Rows) -> Self {
        self.rows = rows;
        self
    }

    /// That of a tensor on `mesh` after `event`, which had `inputs`, or else this tensor itself.
    #[inline]
    pub(crate) fn after(
        self,
        mesh: &DeviceMesh,
        event: impl FnOnce() -> (Event, Vec<Rows>),
    ) -> Self {
        // A rank's own tensors have sizes of their own.
        let Some(run) = context::provided::<Comparing>().filter(|_| !mesh.sizes().is_empty())
        else {
            return self;
        };
        let (event, inputs) = event();
        let own = [self.rows];
        self.having(
            run.0
                .compare(event, if inputs.is_empty() { &own } else { &inputs })
                .unwrap_or(self.rows),
        )
    }
}
