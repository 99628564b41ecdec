//! Micro-batches that add up to their batch.
//!
//! A step first runs on the whole batch, on shapes alone. What grows with the rows is then known by
//! comparison: where a micro-batch lies in each random draw, and whether an operator couples rows.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use itertools::Itertools;
use shardwise_mesh::DeviceMesh;
use shardwise_tensor::{Call, Result, context, ensure, usage};

use crate::layout::Shape;
use crate::origin::{Origin, Rows};
use crate::{DTensor, Layout, lock};

/// What a step did on the whole batch.
pub struct Survey {
    rows: usize,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    calls: Vec<Step>,
    draws: Vec<Shape>,
    generators: Vec<Rewind>,
}

/// An operator with the shape of its result, or an argument of the last one.
#[derive(PartialEq)]
enum Step {
    Operator(&'static str, Shape),
    Argument(u64),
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
    is_compared: bool,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    calls: usize,
    draws: usize,
    /// Whether it has made other calls than the survey, so that they can't be compared.
    is_lost: bool,
    couplings: Vec<Option<Call>>,
}

impl Survey {
    /// Runs `step` on a batch of `rows`. Generators are put back, until [`finish`](Self::finish).
    pub fn of<T>(rows: usize, step: impl FnOnce() -> Result<T>) -> Result<(T, Arc<Self>)> {
        let survey = Arc::new(Self { rows, seen: Mutex::default() });
        survey.run(None, true, step).map(|(value, _)| (value, survey))
    }

    /// Runs `step` on these `rows` of the batch.
    pub fn part<T>(
        self: &Arc<Self>,
        rows: Range<usize>,
        step: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.run(Some(rows), false, step).map(|(value, _)| value)
    }

    /// [`part`](Self::part) on `inputs`, which fails unless the result is a sum over the rows.
    pub fn additive_part(
        self: &Arc<Self>,
        rows: Range<usize>,
        inputs: &[DTensor],
        step: impl FnOnce(&[DTensor]) -> Result<DTensor>,
    ) -> Result<DTensor> {
        let is_compared = rows.len() < self.rows;
        let mark = |input: &DTensor| input.clone().with_origin(input.origin().having(Rows::Singly));
        let inputs = inputs.iter().map(mark).collect_vec();
        let (sum, progress) = self.run(Some(rows), is_compared, || step(&inputs))?;
        let is_known =
            is_compared && !progress.is_lost && progress.calls == lock(&self.seen).calls.len();
        let at = match sum.origin().rows {
            Rows::Coupled(at) if is_known => progress.couplings[at as usize],
            Rows::NotAtAll if is_known => None,
            _ => return Ok(sum),
        };
        Err(usage!(
            "micro-batches would not add up to the batch: the loss must be a sum of one term for each \
             row, but {}. Give the sum, and in place of a mean, its count",
            at.map_or("it has no such terms".into(), |call| format!("{call} couples the rows"))
        ))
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
        let run =
            Arc::new(Run { survey: self.clone(), rows, is_compared, progress: Mutex::default() });
        let value = {
            let _run = context::provide::<Run>(run.clone());
            step()
        };
        for generator in &mut lock(&self.seen).generators {
            generator.after = generator.after.max((generator.seek)(generator.before));
        }
        Ok((value?, std::mem::take(&mut lock(&run.progress))))
    }
}

impl Run {
    pub fn current() -> Option<Arc<Self>> {
        context::provided()
    }

    /// For a draw of `shape` from `stream` of the generator `id`: the shape of that draw for the whole
    /// batch, and where in it this one starts.
    pub fn draw(&self, shape: &[usize], id: usize, stream: u64, seek: Seek) -> Result<[Shape; 2]> {
        let (seen, progress) = (&mut *lock(&self.survey.seen), &mut *lock(&self.progress));
        if seen.generators.iter().all(|known| known.id != id) {
            seen.generators.push(Rewind { id, seek, before: stream, after: stream });
        }
        let mut starts = Shape::from_elem(0, shape.len());
        let Some(rows) = &self.rows else {
            seen.draws.push(shape.into());
            return Ok([shape.into(), starts]);
        };
        let whole = seen.draws.get(progress.draws).filter(|whole| whole.len() == shape.len());
        let whole =
            whole.ok_or_else(|| usage!("a micro-batch makes other draws than its batch"))?;
        progress.draws += 1;
        for (count, dim) in (0..shape.len()).filter(|&dim| whole[dim] != shape[dim]).enumerate() {
            let each = whole[dim] / self.survey.rows;
            ensure!(
                count == 0
                    && [shape[dim], whole[dim]] == [each * rows.len(), each * self.survey.rows],
                "a draw of {shape:?} for a micro-batch is no part of the batch's, of {whole:?}"
            );
            starts[dim] = each * rows.start;
        }
        Ok([whole.clone(), starts])
    }

    /// Notes a call of the survey. For a micro-batch, gives what `judge` makes of the survey's same call.
    fn compare(
        &self,
        mine: Step,
        judge: impl FnOnce(&Step, &Step) -> Option<Rows>,
    ) -> Option<Rows> {
        let (seen, progress) = (&mut *lock(&self.survey.seen), &mut *lock(&self.progress));
        if self.rows.is_none() {
            seen.calls.push(mine);
            return None;
        }
        let theirs = seen.calls.get(progress.calls).filter(|theirs| match (&mine, theirs) {
            (Step::Operator(a, x), Step::Operator(b, y)) => a == b && x.len() == y.len(),
            (a, b) => matches!((a, b), (Step::Argument(_), Step::Argument(_))),
        });
        (progress.calls, progress.is_lost) =
            (progress.calls + 1, progress.is_lost || theirs.is_none());
        Some(judge(&mine, theirs?).unwrap_or_else(|| {
            progress.couplings.push(Call::current());
            Rows::Coupled(progress.couplings.len() as u32 - 1)
        }))
    }
}

impl Origin {
    fn having(mut self, rows: Rows) -> Self {
        self.rows = rows;
        self
    }
}

/// A rank's own tensors have sizes of their own.
fn comparing(mesh: &DeviceMesh) -> Option<Arc<Run>> {
    Run::current().filter(|run| run.is_compared && !mesh.sizes().is_empty())
}

/// `origin`, for a result in `layout` that the operator `name` made of `inputs`.
#[inline]
pub(crate) fn with_operator<'a>(
    origin: Origin,
    name: &'static str,
    inputs: impl Iterator<Item = &'a Origin>,
    layout: &Layout,
) -> Origin {
    let Some(run) = comparing(layout.mesh()) else { return origin };
    let inputs = inputs.map(|input| input.rows).collect_vec();
    let rows = run.compare(Step::Operator(name, layout.shape().into()), |mine, theirs| {
        let (Step::Operator(_, mine), Step::Operator(_, theirs)) = (mine, theirs) else {
            return None;
        };
        match (origin.rows, mine.iter().zip(theirs).filter(|(a, b)| a != b).count()) {
            (Rows::Coupled(_), _) | (Rows::NotAtAll, 0) => Some(origin.rows),
            (Rows::AsSum, 0) => keeps_sums(name, &inputs).then_some(Rows::AsSum),
            (Rows::Singly, 0) => SUMS.contains(&name).then_some(Rows::AsSum),
            (Rows::NotAtAll | Rows::Singly, 1) => Some(Rows::Singly),
            _ => None,
        }
    });
    origin.having(rows.unwrap_or(origin.rows))
}

/// `origin`, for a result that depends on an `argument`, which must not depend on the rows.
#[inline]
pub(crate) fn with_argument(origin: Origin, mesh: &DeviceMesh, argument: u64) -> Origin {
    let Some(run) = comparing(mesh) else { return origin };
    let rows = run
        .compare(Step::Argument(argument), |mine, theirs| (mine == theirs).then_some(origin.rows));
    origin.having(rows.unwrap_or(origin.rows))
}

/// The operators that add up along a dim that their result lacks.
const SUMS: [&str; 4] = ["sum", "linear", "matmul", "scatter"];

/// Whether the operator `name` is linear in those of its `inputs` that are sums over the rows.
fn keeps_sums(name: &str, inputs: &[Rows]) -> bool {
    let sums = inputs.iter().filter(|&&rows| rows == Rows::AsSum).count();
    let others_are_constant = !inputs.contains(&Rows::Singly);
    match name {
        "add" | "sub" => sums == 2,
        "cat" => sums == inputs.len(),
        "div" => sums == 1 && inputs[0] == Rows::AsSum && others_are_constant,
        "mul" | "neg" | "reshape" | "permute" | "narrow" | "expand" => {
            sums == 1 && others_are_constant
        }
        _ => SUMS.contains(&name) && sums == 1 && others_are_constant,
    }
}
