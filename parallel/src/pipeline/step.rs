//! One step over micro-batches: shape-only runs to plan it, and then the rank's passes.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use itertools::Itertools;
use shardwise_dtensor::seam::{Courier, Survey, Turn, as_term_on, origin_of};
use shardwise_dtensor::{DTensor, LossTerms, Placement, Shard};
use shardwise_mesh::seam::{fingerprint, stage_of};
use shardwise_mesh::{Group, World};
use shardwise_tensor::{Result, context, ensure};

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

impl Step<'_> {
    /// Gives the mean loss. `timetable` is told whether there is anything to train.
    pub fn run(
        self,
        timetable: impl FnOnce(bool) -> Result<Timetable>,
        body: &mut Body,
    ) -> Result<DTensor> {
        let (rows, ignored) = (self.batch[0].shape()[0], Box::new(|_, _: &_| Ok(None)));
        let (whole, survey) =
            Survey::of(rows, || self.in_turn(None, ignored, || body(self.batch)))?;
        let (LossTerms { sum, count }, mesh) = (&whole, whole.count.mesh());
        ensure!(
            sum.numel() == 1 && count.numel() == 1 && stage_of(mesh).is_none(),
            "a loss needs a sum and a count of one element each, and a count that comes from the batch \
             alone and not from weights, but it has {sum:?} and {count:?}"
        );
        let factor =
            count.redistribute(Placement::Replicate)?.to_dtype(sum.dtype())?.reciprocal()?;
        let (timetable, seed) =
            (timetable(sum.is_tracked())?, factor.mul(self.loss_scale)?.reshape(sum.shape())?);
        drop(whole);

        let inputs = self.micro_batches()?;
        let mut messages = Vec::<Arc<Messages>>::new();
        for (at, rows) in self.parts.iter().enumerate() {
            messages.push(
                match messages.last().filter(|_| self.parts[at - 1].len() == rows.len()) {
                    Some(alike) => alike.clone(),
                    None => self.plan(&survey, rows, &inputs[at], &seed, body)?,
                },
            );
        }
        let batch =
            fingerprint(self.batch.iter().map(|input| origin_of(input).shared()).collect_vec());
        let mut mail = Mail::new(self.line.clone(), messages, &timetable, batch);

        let actions = timetable.actions(self.line.index().unwrap_or(0));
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
            let outcome = mail.serve(action, |courier| self.in_turn(Some(stage), courier, pass));
            outcome.map_err(|error| {
                error.about(format_args!("stage {stage}, micro-batch {micro_batch}"))
            })?;
        }
        mail.start_until(usize::MAX)?;
        survey.finish();

        let terms: Vec<_> =
            sums.iter().flatten().map(|sum| as_term_on(sum, factor.mesh())).try_collect()?;
        terms[1..].iter().try_fold(terms[0].clone(), |total, term| total.add(term))?.mul(&factor)
    }

    /// Runs a micro-batch on shapes alone, which checks it and lists what its stages send.
    fn plan(
        &self,
        survey: &Arc<Survey>,
        rows: &Range<usize>,
        inputs: &[DTensor],
        seed: &DTensor,
        body: &mut Body,
    ) -> Result<Arc<Messages>> {
        let messages = Arc::<Mutex<Messages>>::default();
        self.in_turn(None, listing(&messages), || {
            let sum = survey.additive_part(rows.clone(), inputs, |inputs| Ok(body(inputs)?.sum))?;
            if self.is_staged() && sum.is_tracked() { sum.backward_with(seed) } else { Ok(()) }
        })?;
        Ok(Arc::new(std::mem::take(&mut lock(&messages))))
    }

    /// Runs `pass` with values in `stage` alone.
    fn in_turn<T>(
        &self,
        stage: Option<usize>,
        courier: Courier,
        pass: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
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
