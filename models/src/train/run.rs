//! The training loop: when it evaluates, saves or stops.

use std::cell::OnceCell;
use std::path::PathBuf;
use std::time::Instant;

use itertools::Itertools;
use shardwise_dtensor::no_grad;
use shardwise_mesh::DeviceMesh;
use shardwise_mesh::seam::Exchange;
use shardwise_parallel::Optimizer;
use shardwise_tensor::context::kernel_calls;
use shardwise_tensor::{Call, Error, ErrorKind, Result, ensure, usage};

use super::data::Source;
use super::export::Exporter;
use super::order::Order;
use super::packing::{self, Loaded};
use super::resume::Start;
use super::saves::Saves;
use super::trainer::number;
use super::{Data, Progress, Train, Trainer, Training};
use crate::LanguageModel;
use crate::generate::median;
use crate::model::Batch;

#[derive(Default)]
struct Evaluation {
    loss: f64,
    cut: usize,
    without_target: usize,
}

impl Train {
    /// Trains `model` on `data`. All ranks must call it, with the same data.
    ///
    /// A run may resume on another mesh, with other rates, and with another batch or length: it goes
    /// on from the first token or example that it hasn't used. Other data, starting weights or settings
    /// are refused. So are too little data, and a folder that can't take the results or that another
    /// job has, all before the first step. A loss that is not finite is an error, also right after
    /// the last step, and such weights are never saved.
    #[track_caller]
    pub fn run<'a>(
        &self,
        model: &LanguageModel,
        data: impl Into<Data<'a>>,
        mut progress: impl FnMut(Progress),
    ) -> Result<Training> {
        let (_call, world, data) = (Call::enter("Train::run"), model.mesh().world(), data.into());
        self.check(model.config(), data)?;
        let (mut trainer, order) = (Trainer::new(model, self)?, Order::new(self, data.training));
        let export =
            self.export.as_ref().map(|(source, to)| Exporter::claim(source, model, to, self.merge));
        let mut exporter = export.transpose()?;
        let Start { done, mut cursor, last, folder } = self.start(model, &mut trainer, &order)?;
        exporter.iter_mut().try_for_each(|exporter| exporter.judge(self.overwrite))?;
        progress(Progress::Started { done, epochs_done: cursor.epoch, used: cursor.used, last });

        let (schedule, mut speeds) = (self.schedule(last), Vec::new());
        let mut report = Training { resumed_from: done, ..Training::default() };
        let (mut saves, mut latest) = (Saves::new(folder, done), None);
        let first_epoch = OnceCell::new();
        // Gives whether it got to the end.
        let evaluate = |step, report: &mut Training, progress: &mut dyn FnMut(Progress)| {
            let Some(source) = data.evaluation else { return Ok(true) };
            let outcome = self.evaluation(model, source, || self.must_stop(model.mesh()))?;
            let Some(Evaluation { loss, cut, without_target }) = outcome else { return Ok(false) };
            report.eval_losses.push(loss);
            report.eval_steps.push(step);
            progress(Progress::Evaluated { step, loss, cut, without_target });
            Result::Ok(true)
        };
        // Gives whether the run goes on.
        let mut advance = |step: u64,
                           saves: &mut Saves,
                           progress: &mut dyn FnMut(Progress)|
         -> Result<bool> {
            let (started, learning_rate) = (Instant::now(), schedule.at(step - 1));
            let Loaded { batch, tokens, cut, without_target, .. } =
                packing::load(model, order.source, &order.take(&mut cursor), self.length)?;
            let [mut loss, mut grad_norm] = [f64::NAN; 2];
            if let Some(batch) = batch {
                trainer.optimizer().set_learning_rate(learning_rate);
                let mut measure = || {
                    let (before, step) = (kernel_calls(), trainer.step_on(&batch)?);
                    (report.kernels_per_step, report.execution) =
                        (kernel_calls() - before, trainer.execution());
                    Ok([number(&step.loss)?, number(&step.grad_norm)?])
                };
                if latest.is_none() {
                    let (values, log) = world.record(measure)?;
                    ([loss, grad_norm], report.collectives_per_step) = (values, log.counts());
                } else {
                    [loss, grad_norm] = measure()?;
                    speeds.push(tokens as f64 / started.elapsed().as_secs_f64());
                }
                self.check_finite(loss, &format!("the loss at step {step}"), || {
                    saves.finish(progress)
                })?;
                self.check_finite(grad_norm, &format!("the gradient norm at step {step}"), || {
                    saves.finish(progress)
                })?;
                latest = Some(batch);
            }
            saves.poll(progress)?;
            let (epoch, tokens_per_s) =
                (cursor.epoch + 1, tokens as f64 / started.elapsed().as_secs_f64());
            report.losses.push(loss);
            report.grad_norms.push(grad_norm);
            if *first_epoch.get_or_init(|| epoch) == epoch {
                report.records_cut += cut;
                report.records_without_target += without_target;
            }
            progress(Progress::Stepped {
                step,
                epoch,
                tokens,
                cut,
                without_target,
                loss,
                grad_norm,
                learning_rate,
                tokens_per_s,
            });

            report.stopped = step < last && self.must_stop(model.mesh())?;
            let is_due = |every: Option<u64>| {
                step == last || every.is_some_and(|every| step.is_multiple_of(every))
            };
            // Saves and evaluations run the model too.
            if report.stopped || is_due(self.save_every) || is_due(self.eval_every) {
                trainer.free_memory();
            }
            let mut save = |is_last, saves: &mut Saves, progress: &mut dyn FnMut(Progress)| {
                let (is_whole_run, saved) = (step == last && done == 0, saves.finish(progress)?);
                self.check_weights(model, latest.as_ref(), (step, is_whole_run), saved)?;
                exporter.iter().filter(|_| step == last).try_for_each(Exporter::own_weights)?;
                if self.checkpoint.is_none() {
                    return Ok(());
                }
                let save = self.save(model, &mut trainer, (step, order.position(cursor)?));
                saves.begin((step, is_last), save, progress)
            };
            if is_due(self.save_every) {
                save(step == last || report.stopped, saves, progress)?;
            }
            if is_due(self.eval_every) && step < last && !report.stopped {
                // An evaluation may be long, and the save should count meanwhile.
                data.evaluation.iter().try_for_each(|_| saves.finish(progress).map(drop))?;
                report.stopped = !evaluate(step, &mut report, progress)?;
            }
            if report.stopped && !is_due(self.save_every) {
                save(true, saves, progress)?;
            }
            Ok(!report.stopped)
        };
        for step in done + 1..=last {
            match advance(step, &mut saves, &mut progress) {
                Ok(true) => {}
                Ok(false) => break,
                // If all ranks have failed alike, as on bad input, they can still commit what they have written.
                Err(error) if error.kind() == ErrorKind::Usage || model.mesh().size() == 1 => {
                    drop(saves.finish(&mut progress));
                    return Err(error);
                }
                Err(error) => return Err(error),
            }
        }
        saves.finish(&mut progress)?;
        report.train_tokens_per_s = median(speeds.into_iter());
        // The weights are safe before the last evaluation, which may be long.
        let step = done + report.losses.len() as u64;
        report.peak_bytes = world.memory().peak();
        report.export =
            exporter.map_or(Ok(None), |exporter| self.finish(&exporter, step, report.stopped))?;
        if !report.stopped {
            evaluate(step, &mut report, &mut progress)?;
        }
        Ok(report)
    }

    /// The mean loss over all the targets of `data`, in batches like a step's. It is NaN if there is no
    /// target. All ranks must call it.
    #[track_caller]
    pub fn evaluate<'a>(&self, model: &LanguageModel, data: impl Into<Data<'a>>) -> Result<f64> {
        let (_call, &Self { rows, length, .. }) = (Call::enter("Train::evaluate"), self);
        ensure!(rows > 0 && length > 0, "a batch of {rows} x {length} holds no token");
        model.config().check_positions(length)?;
        let outcome = self.evaluation(model, data.into().training, || Ok(false))?;
        Ok(outcome.map_or(f64::NAN, |evaluation| evaluation.loss))
    }

    /// `None` if it `stops` before some batch.
    fn evaluation(
        &self,
        model: &LanguageModel,
        source: Source,
        stops: impl Fn() -> Result<bool>,
    ) -> Result<Option<Evaluation>> {
        let (mut total, mut count) = (Evaluation::default(), 0);
        for items in &(0..source.len()).step_by(source.unit(self.length)).chunks(self.rows) {
            if stops()? {
                return Ok(None);
            }
            let Loaded { batch, targets, cut, without_target, .. } =
                packing::load(model, source, &items.collect_vec(), self.length)?;
            if let Some(batch) = batch {
                total.loss += loss_on(model, &batch)? * targets as f64;
                count += targets;
            }
            if source.has_examples() {
                total.cut += cut;
                total.without_target += without_target;
            }
        }
        Ok(Some(Evaluation { loss: total.loss / count as f64, ..total }))
    }

    /// Tries the weights after `step` on the `latest` batch. A step's own loss came before its update,
    /// which may be the one that diverged.
    fn check_weights(
        &self,
        model: &LanguageModel,
        latest: Option<&Batch>,
        (step, is_whole_run): (u64, bool),
        saved: u64,
    ) -> Result<()> {
        ensure!(
            latest.is_some() || !is_whole_run,
            "nothing was learned, since no record had a target among its first {} tokens; give a greater length (Train::new)",
            self.length + 1
        );
        let loss = latest.map_or(Ok(0.0), |batch| loss_on(model, batch))?;
        self.check_finite(loss, &format!("the loss after step {step}"), || Ok(saved))
    }

    /// Exports a run that has ended after `step`, unless it was `stopped` and can resume. Gives the folder.
    fn finish(&self, exporter: &Exporter, step: u64, stopped: bool) -> Result<Option<PathBuf>> {
        if stopped {
            return self.checkpoint.is_none().then(|| exporter.write_unfinished(step)).transpose();
        }
        // Something may have got in the way since the start, and nothing else has the weights.
        let rescue =
            |error: Error| match self.checkpoint.is_none().then(|| exporter.write_aside(step)) {
                Some(Ok(aside)) => {
                    error.about(format_args!("the weights went to {}", aside.display()))
                }
                _ => error,
            };
        exporter.write().map_err(rescue)?;
        Ok(Some(exporter.path().to_owned()))
    }

    /// Ranks hear of a signal at different times, or not at all, so they vote.
    fn must_stop(&self, mesh: &DeviceMesh) -> Result<bool> {
        let Some(handle) = &self.stop else { return Ok(false) };
        Exchange::new(mesh.whole_group()?)?.all(!handle.is_aborted()).map(|goes_on| !goes_on)
    }

    /// `saved` gives the step that the checkpoint folder holds, or 0.
    fn check_finite(
        &self,
        value: f64,
        what: &str,
        saved: impl FnOnce() -> Result<u64>,
    ) -> Result<()> {
        if value.is_finite() {
            return Ok(());
        }
        let saved = saved()?;
        let kept = self.checkpoint.as_ref().map(|folder| match saved {
            0 => format!(" and nothing is saved in {}", folder.display()),
            step => format!(" and {} holds step {step}", folder.display()),
        });
        Err(usage!(
            "{what} is {value}, which is not finite, so training has stopped{}; a lower learning \
             rate may help",
            kept.unwrap_or_default()
        ))
    }
}

fn loss_on(model: &LanguageModel, batch: &Batch) -> Result<f64> {
    number(&no_grad(|| model.step(batch, 1.0, 0.0))?)
}
