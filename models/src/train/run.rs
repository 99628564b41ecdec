//! The training loop: when it saves or stops, and what it reports.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Instant;

use serde::Serialize;
use shardwise_dtensor::no_grad;
use shardwise_mesh::{DeviceMesh, ReduceOp};
use shardwise_parallel::Optimizer;
use shardwise_tensor::{Call, Error, Result, Tensor, usage};

use super::export::Exporter;
use super::resume::Start;
use super::trainer::number;
use super::{Train, Trainer, data};
use crate::LanguageModel;
use crate::generate::median;

/// What a run has just done. Steps count from 1.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Progress {
    /// The weights are loaded.
    #[non_exhaustive]
    Started {
        /// The steps that the checkpoint had taken, or 0.
        done: u64,
        /// The tokens that those steps used.
        tokens_used: usize,
        /// The step after which the run ends.
        last: u64,
    },
    /// A step was taken.
    #[non_exhaustive]
    Stepped {
        /// Its number.
        step: u64,
        /// The loss before the update.
        loss: f64,
        /// The gradient norm before clipping.
        grad_norm: f64,
        /// The learning rate.
        learning_rate: f64,
        /// Its speed.
        tokens_per_s: f64,
    },
    /// A checkpoint is on the disk.
    #[non_exhaustive]
    Saved {
        /// The step that it follows.
        step: u64,
    },
}

/// What a run did, as one rank saw it.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Training {
    /// The steps that the checkpoint had taken before this run, or 0.
    pub resumed_from: u64,
    /// The loss of each step of this run.
    pub losses: Vec<f64>,
    /// The gradient norm of each, before clipping.
    pub grad_norms: Vec<f64>,
    /// The speed of the median step after the first, if there was one.
    pub train_tokens_per_s: Option<f64>,
    /// The most bytes that this rank's tensors held at once.
    pub peak_bytes: usize,
    /// The collectives of a step by name, reading the loss included.
    pub collectives_per_step: BTreeMap<&'static str, usize>,
    /// Whether it was [stopped](Train::stop_on) before its last step.
    pub stopped: bool,
    /// Where it exported the weights.
    #[serde(skip)]
    pub export: Option<PathBuf>,
}

impl Train {
    /// Trains `model` on `tokens`. All ranks must call it, with the same tokens.
    ///
    /// A run may resume on another mesh, with other rates, and with another batch or length: it goes
    /// on from the first token that it hasn't used. Other data, starting weights or settings are
    /// refused. So are too little data, and a folder that can't take the results or that another
    /// job has, all before the first step. A loss that is not finite is an error, also right after
    /// the last step, and such weights are never saved.
    #[track_caller]
    pub fn run(
        &self,
        model: &LanguageModel,
        tokens: &[u32],
        mut progress: impl FnMut(Progress),
    ) -> Result<Training> {
        let (_call, world) = (Call::enter("Train::run"), model.mesh().world());
        self.check(model.config(), tokens)?;
        let mut trainer = Trainer::new(model, self)?;
        let export = self.export.as_ref().map(|(source, to)| Exporter::claim(source, model, to));
        let mut exporter = export.transpose()?;
        let Start { done, mut used, last, folder } = self.start(model, &mut trainer, tokens)?;
        exporter.iter_mut().try_for_each(|exporter| exporter.judge(self.overwrite))?;
        progress(Progress::Started { done, tokens_used: used, last });

        let (schedule, mut speeds) = (self.schedule(last), Vec::new());
        let mut report = Training { resumed_from: done, ..Training::default() };
        let mut saved = done;
        for step in done + 1..=last {
            let (started, learning_rate) = (Instant::now(), schedule.at(step - 1));
            let taken = &tokens[used..][..self.rows * (self.length + 1)];
            let [inputs, targets] = data::batch(model, taken, self.length)?;
            used += taken.len();
            trainer.optimizer().set_learning_rate(learning_rate);
            let mut measure = || {
                let step = trainer.step(&inputs, &targets)?;
                Ok([number(&step.loss)?, number(&step.grad_norm)?])
            };
            let [loss, grad_norm] = if step == done + 1 {
                let (values, log) = world.record(measure)?;
                report.collectives_per_step = log.counts();
                values
            } else {
                measure()?
            };
            let tokens_per_s = (self.rows * self.length) as f64 / started.elapsed().as_secs_f64();
            self.check_finite(loss, &format!("the loss at step {step}"), saved)?;
            self.check_finite(grad_norm, &format!("the gradient norm at step {step}"), saved)?;
            report.losses.push(loss);
            report.grad_norms.push(grad_norm);
            speeds.extend((step > done + 1).then_some(tokens_per_s));
            progress(Progress::Stepped { step, loss, grad_norm, learning_rate, tokens_per_s });

            report.stopped = step < last && self.must_stop(model.mesh())?;
            let is_due = self.save_every.is_some_and(|every| step % every == 0);
            if !(is_due || step == last || report.stopped) {
                continue;
            }
            // The step's own loss came before its update, which may be the one that diverged.
            let loss = number(&no_grad(|| model.step([&inputs, &targets], 1.0))?)?;
            self.check_finite(loss, &format!("the loss after step {step}"), saved)?;
            if step == last && exporter.is_some() {
                model.own_weights()?;
            }
            if let Some(folder) = &folder {
                self.save(folder, model, &mut trainer, (step, &tokens[..used]))?;
                saved = step;
                progress(Progress::Saved { step });
            }
            if report.stopped {
                break;
            }
        }
        report.train_tokens_per_s = median(speeds.into_iter());
        report.peak_bytes = world.memory().peak();
        let step = done + report.losses.len() as u64;
        report.export = match (exporter, report.stopped, &self.checkpoint) {
            (None, ..) | (_, true, Some(_)) => None,
            (Some(exporter), true, None) => Some(exporter.write_unfinished(step)?),
            (Some(exporter), false, checkpoint) => {
                // Something may have got in the way since the start, and nothing else has the weights.
                let rescue =
                    |error: Error| match checkpoint.is_none().then(|| exporter.write_aside(step)) {
                        Some(Ok(aside)) => {
                            error.about(format_args!("the weights went to {}", aside.display()))
                        }
                        _ => error,
                    };
                exporter.write().map_err(rescue)?;
                Some(exporter.path().to_owned())
            }
        };
        Ok(report)
    }

    /// Ranks hear of a signal at different times, or not at all, so they vote.
    fn must_stop(&self, mesh: &DeviceMesh) -> Result<bool> {
        let Some(handle) = &self.stop else { return Ok(false) };
        let (world, vote) = (mesh.world(), u8::from(handle.is_aborted()));
        let vote = Tensor::from_vec(vec![vote], &[1])?.to_device(world.device())?;
        let verdict = mesh.whole_group()?.all_reduce(&vote, ReduceOp::Max)?.wait()?;
        world.synchronize()?;
        Ok(verdict.to_vec::<u8>()? == [1])
    }

    /// `saved` is the step that the checkpoint folder holds, or 0.
    fn check_finite(&self, value: f64, what: &str, saved: u64) -> Result<()> {
        if value.is_finite() {
            return Ok(());
        }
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
