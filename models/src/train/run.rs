//! The training loop: where it starts, when it saves, and what it reports.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;

use serde::Serialize;
use shardwise_dtensor::no_grad;
use shardwise_parallel::{Checkpoint, Module, Optimizer, Save};
use shardwise_tensor::{Call, Result, ensure};

use super::data::{self, Position};
use super::trainer::number;
use super::{Train, Trainer};
use crate::generate::median;
use crate::{Config, LanguageModel};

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
}

impl Train {
    /// Trains `model` on `tokens`. All ranks must call it, with the same tokens.
    ///
    /// A run may resume on another mesh, and with another batch or length: it goes on from the
    /// first token that it hasn't used. Other data is refused. So is too little data, before the
    /// first step. A loss that is not finite is an error, also right after the last step, and such
    /// weights are never saved.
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
        let (done, mut used, last) = self.start(model, &mut trainer, tokens)?;
        progress(Progress::Started { done, tokens_used: used, last });

        let (schedule, mut speeds) = (self.schedule(last), Vec::new());
        let mut report = Training { resumed_from: done, ..Training::default() };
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
            self.check_finite(loss, &format!("the loss at step {step}"))?;
            self.check_finite(grad_norm, &format!("the gradient norm at step {step}"))?;
            report.losses.push(loss);
            report.grad_norms.push(grad_norm);
            speeds.extend((step > done + 1).then_some(tokens_per_s));
            progress(Progress::Stepped { step, loss, grad_norm, learning_rate, tokens_per_s });

            let is_due = step == last || self.save_every.is_some_and(|every| step % every == 0);
            if !is_due {
                continue;
            }
            // The step's own loss came before its update, which may be the one that diverged.
            let loss = number(&no_grad(|| model.loss(&inputs, &targets))?)?;
            self.check_finite(loss, &format!("the loss after step {step}"))?;
            if let Some(folder) = &self.checkpoint {
                Save::new(model.mesh())
                    .module("model", model)
                    .optimizer("optimizer", trainer.optimizer())
                    .value("step", &step)
                    .value("data", &Position::after(&tokens[..used]))
                    .value("settings", &model.config().settings())
                    .write(folder)?;
                progress(Progress::Saved { step });
            }
        }
        Ok(Training {
            train_tokens_per_s: median(speeds.into_iter()),
            peak_bytes: world.memory().peak(),
            ..report
        })
    }

    /// Loads the weights, from the checkpoint if there is one. Gives the steps and tokens that are
    /// behind the run, and its last step.
    fn start(
        &self,
        model: &LanguageModel,
        trainer: &mut Trainer,
        tokens: &[u32],
    ) -> Result<(u64, usize, u64)> {
        let (mesh, folder) = (model.mesh(), self.checkpoint.as_deref());
        let saved = folder.map(|folder| Checkpoint::find(mesh, folder)).transpose()?.flatten();
        let (done, used) = match saved.as_ref().zip(folder) {
            Some((saved, folder)) => {
                check_settings(saved, folder, model.config())?;
                place_in(saved, folder, tokens)?
            }
            None => (0, 0),
        };
        let last = self.last_step(tokens, done, used)?;
        if let Some(folder) = folder.filter(|_| done < last) {
            Checkpoint::prepare(mesh, folder)?;
        }
        match saved {
            Some(saved) => {
                saved
                    .restore()
                    .module("model", model)
                    .optimizer("optimizer", trainer.optimizer())
                    .run()?;
            }
            None => model.materialize()?,
        }
        Ok((done, used, last))
    }

    fn check_finite(&self, value: f64, what: &str) -> Result<()> {
        let kept =
            self.checkpoint.as_ref().map(|at| format!(" and {} is left as it was", at.display()));
        ensure!(
            value.is_finite(),
            "{what} is {value}, which is not finite, so training has stopped{}; a lower learning \
             rate may help",
            kept.unwrap_or_default()
        );
        Ok(())
    }
}

/// Refuses the checkpoint of another model, even if its tensors would fit.
fn check_settings(saved: &Checkpoint, folder: &Path, config: &Config) -> Result<()> {
    let (stored, ours): (BTreeMap<String, String>, _) =
        (saved.value("settings")?, config.settings());
    for (name, theirs) in stored {
        let ours = ours.get(&name[..]).unwrap_or(&theirs);
        ensure!(
            *ours == theirs,
            "the checkpoint in {} is of another model: its {name} is {theirs}, not {ours}",
            folder.display()
        );
    }
    Ok(())
}

/// The steps and the tokens that are behind a checkpoint.
fn place_in(saved: &Checkpoint, folder: &Path, tokens: &[u32]) -> Result<(u64, usize)> {
    let (step, position): (u64, Position) = (saved.value("step")?, saved.value("data")?);
    ensure!(
        position.is_in(tokens) && step <= position.tokens as u64,
        "the checkpoint in {} was trained on other data: these tokens don't start with its {}; \
         to train its weights on new data, export them and start from the export",
        folder.display(),
        position.tokens
    );
    Ok((step, position.tokens))
}
