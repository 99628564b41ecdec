//! One step over micro-batches: shape-only runs to plan it, and then the rank's passes.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use itertools::Itertools;
use shardwise_dtensor::seam::{Courier, Survey, Turn, as_rows, as_term_on, origin_of};
use shardwise_dtensor::{DTensor, LossTerms, Placement, Shard};
use shardwise_mesh::seam::{fingerprint, stage_of};
use shardwise_mesh::{Group, World};
use shardwise_tensor::context::{self, UNCOUNTED};
use shardwise_tensor::{Result, ensure};

use super::dry::Passes;
use super::mail::{Mail, Messages, listing};
use super::schedule::{Action, Timetable};
use crate::data::HeldBack;
use crate::lock;

pub(super) type Body<'a> = dyn FnMut(&[DTensor]) -> Result<LossTerms> + 'a;

pub(super) struct Step<'a> {
    pub batch: &'a [DTensor],
    /// The rows of each micro-batch.
    pub parts: Vec<Range<usize>>,
    /// The ranks along the axis of the stages.
    pub line: Group,
    pub loss_scale: f64,
    pub reduces_once: bool,
}

/// What the shape-only runs have found.
struct Plan {
    survey: Arc<Survey>,
    /// One over the count, and the gradient of each micro-batch's sum.
    factor: DTensor,
    seed: DTensor,
    trains: bool,
    /// For each micro-batch.
    messages: Vec<Arc<Messages>>,
}

impl Step<'_> {
    /// Gives the mean loss. `timetable` is told whether there is anything to train.
    pub fn run(
        self,
        timetable: impl FnOnce(bool) -> Result<Timetable>,
        body: &mut Body,
    ) -> Result<DTensor> {
        let inputs = self.micro_batches()?;
        // What the first run made and kept, as a cache does, puts its calls out of step with later ones.
        let Plan { survey, factor, seed, trains, messages } =
            self.plan(&inputs, body)?.or_else(|_| self.plan(&inputs, body)?)?;
        let timetable = timetable(trains)?;
        let batch =
            fingerprint(self.batch.iter().map(|input| origin_of(input).shared()).collect_vec());
        let mut mail = Mail::new(self.line.clone(), messages, &timetable, batch);
        let index = self.line.index().unwrap_or(0);
        let (actions, mut dry) =
            (timetable.actions(index), Passes::begin(&timetable, index, &self.parts));
        mail.is_run = dry.as_ref().map(|dry| dry.is_run.clone());

        let (mut in_flight, mut sums) = (HashMap::new(), vec![None; self.parts.len()]);
        for (at, action @ &Action { is_backward, stage, micro_batch, start }) in
            actions.iter().enumerate()
        {
            mail.start_until(start)?;
            let pass = || {
                if let Some(sum) = in_flight.remove(&(stage, micro_batch)).filter(|_| is_backward) {
                    let held = HeldBack { even_shards: self.reduces_once };
                    let _held =
                        (at + 1 < actions.len()).then(|| context::provide::<HeldBack>(held));
                    return DTensor::backward_with(&sum, &seed);
                }
                let sum = survey
                    .part(self.parts[micro_batch].clone(), || body(&inputs[micro_batch]))?
                    .sum;
                if sums[micro_batch].is_none() || sum.mesh().coordinate().is_some() {
                    sums[micro_batch] = Some(sum.detach());
                }
                in_flight.insert((stage, micro_batch), sum);
                Ok(())
            };
            let serve = || mail.serve(action, |courier| self.in_turn(Some(stage), courier, pass));
            let outcome = match &mut dry {
                Some(dry) => dry.take(action, serve),
                None => serve(),
            };
            outcome.map_err(|error| {
                error.about(format_args!("stage {stage}, micro-batch {micro_batch}"))
            })?;
        }
        mail.start_until(usize::MAX)?;
        survey.finish();

        let terms: Vec<_> =
            sums.iter().flatten().map(|sum| as_term_on(sum, factor.mesh())).try_collect()?;
        let wide = |term: &DTensor| term.to_dtype(factor.dtype());
        let total =
            terms[1..].iter().try_fold(wide(&terms[0])?, |total, term| total.add(wide(term)?))?;
        total.mul(&factor)?.to_dtype(terms[0].dtype())
    }

    /// Runs the batch, and a micro-batch of each size, on shapes alone. The inner error is the refusal of
    /// a loss that couples rows.
    fn plan(&self, inputs: &[Vec<DTensor>], body: &mut Body) -> Result<Result<Plan>> {
        let (rows, ignored) = (self.batch[0].shape()[0], Box::new(|_, _: &_| Ok(None)));
        let (LossTerms { sum, count }, survey) =
            Survey::of(self.world(), rows, || self.in_turn(None, ignored, || body(self.batch)))?;
        ensure!(
            sum.numel() == 1 && count.numel() == 1,
            "a loss needs a sum and a count of one element each, not {sum:?} and {count:?}"
        );
        ensure!(
            stage_of(count.mesh()).is_none(),
            "the count of a loss must come from the batch alone and not from weights; compute it from the \
             closure's arguments, or make it on their mesh"
        );
        let count = count.redistribute(Placement::Replicate)?.reshape(sum.shape())?;
        let factor = count.to_dtype(sum.dtype().accumulator())?.reciprocal()?;
        let (seed, trains) = (factor.mul(self.loss_scale)?, sum.is_tracked());

        let mut rehearse = |rows: Range<usize>, inputs: &[DTensor]| {
            let (listed, inputs) =
                (Arc::<Mutex<Messages>>::default(), inputs.iter().map(as_rows).collect_vec());
            let verdict = self.in_turn(None, listing(&listed), || {
                let mut sum = None;
                let verdict =
                    survey.compare(rows, || Ok(origin_of(sum.insert(body(&inputs)?.sum))))?;
                let sum = sum.filter(|_| self.is_staged() && trains);
                sum.map_or(Ok(()), |sum| sum.backward_with(&seed)).map(|()| verdict)
            })?;
            Result::Ok(verdict.map(|()| Arc::new(std::mem::take(&mut *lock(&listed)))))
        };
        // One row shows too little of how rows are used.
        if self.parts[0].len() == 1 && rows > 2 {
            let two: Vec<_> = self.batch.iter().map(|input| input.narrow(0, 0, 2)).try_collect()?;
            if let Err(refusal) = rehearse(0..2, &two)? {
                return Ok(Err(refusal));
            }
        }
        let mut messages = Vec::<Arc<Messages>>::new();
        for (at, rows) in self.parts.iter().enumerate() {
            let alike = messages.last().filter(|_| self.parts[at - 1].len() == rows.len()).cloned();
            match alike
                .map_or_else(|| rehearse(rows.clone(), &inputs[at]), |alike| Ok(Ok(alike)))?
            {
                Ok(listed) => messages.push(listed),
                Err(refusal) => return Ok(Err(refusal)),
            }
        }
        Ok(Ok(Plan { survey, factor, seed, trains, messages }))
    }

    /// Runs `pass` with values in `stage` alone.
    fn in_turn<T>(
        &self,
        stage: Option<usize>,
        courier: Courier,
        pass: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        // What has only a shape takes no memory and no time.
        let _uncounted = stage.is_none().then(|| UNCOUNTED.set(true));
        match (self.is_staged(), stage) {
            (false, Some(_)) => pass(),
            (is_staged, _) => Turn::new(stage, is_staged, courier).take(self.world(), pass),
        }
    }

    /// The inputs of each micro-batch, cut as those of the batch are.
    fn micro_batches(&self) -> Result<Vec<Vec<DTensor>>> {
        let (count, lengths) = (self.parts.len(), self.parts.iter().map(Range::len).collect_vec());
        let mut inputs = vec![Vec::new(); count];
        for input in self.batch {
            let placements = input.placements();
            // Equal micro-batches take one exchange, in which a rank gets only its rows of each.
            let in_groups = placements.iter().map(|placement| match placement {
                Placement::Shard(shard) if shard.dim() == 0 && lengths.iter().all_equal() => {
                    Shard::new(0).groups(count).into()
                }
                other => other.clone(),
            });
            let parts = input.redistribute(in_groups.collect_vec())?.split(0, &lengths)?;
            for (inputs, part) in inputs.iter_mut().zip(parts) {
                inputs.push(part.redistribute(&placements)?);
            }
        }
        Ok(inputs)
    }

    fn is_staged(&self) -> bool {
        self.line.size() > 1
    }

    fn world(&self) -> &World {
        self.line.world()
    }
}
