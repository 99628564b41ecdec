//! What a run tells while it goes on, and at its end.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Serialize;

use crate::Execution;

/// What a run has just done. Steps count from 1.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Progress {
    /// The weights are loaded.
    #[non_exhaustive]
    Started {
        /// The steps that the checkpoint had taken, or 0.
        done: u64,
        /// The epochs that those steps finished before the present one.
        epochs_done: u64,
        /// The tokens of a stream, or the examples, that they used in the present one.
        used: usize,
        /// The step after which the run ends.
        last: u64,
    },
    /// A step was taken.
    #[non_exhaustive]
    Stepped {
        /// Its number.
        step: u64,
        /// The epoch that it belongs to, from 1.
        epoch: u64,
        /// The tokens that the model read, without padding. If no sequence had a target, it read none and
        /// was not updated, and the loss and the norm are NaN.
        tokens: usize,
        /// The examples that were cut short.
        cut: usize,
        /// Those that had no target, and were left out.
        without_target: usize,
        /// The loss before the update.
        loss: f64,
        /// The gradient norm before clipping.
        grad_norm: f64,
        /// The learning rate.
        learning_rate: f64,
        /// Its speed.
        tokens_per_s: f64,
    },
    /// The loss on the data for evaluation is known.
    #[non_exhaustive]
    Evaluated {
        /// The step that it follows.
        step: u64,
        /// The mean over all its targets, or NaN if it has none.
        loss: f64,
        /// Its examples that were cut short.
        cut: usize,
        /// Those that had no target.
        without_target: usize,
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
    /// The loss of each step of this run. It is NaN for a step that had no target.
    pub losses: Vec<f64>,
    /// The gradient norm of each, before clipping.
    pub grad_norms: Vec<f64>,
    /// The loss on the data for evaluation, each time that it was measured.
    pub eval_losses: Vec<f64>,
    /// The steps that those follow.
    pub eval_steps: Vec<u64>,
    /// How many of the examples of this run's first epoch were cut short.
    pub records_cut: usize,
    /// How many had no target, at least once they were cut.
    pub records_without_target: usize,
    /// The speed of the median step after the first, if there was one.
    pub train_tokens_per_s: Option<f64>,
    /// The most bytes that this rank's tensors held at once.
    pub peak_bytes: usize,
    /// The collectives of a step by name, reading the loss included.
    pub collectives_per_step: BTreeMap<&'static str, usize>,
    /// The kernel calls of its last step.
    pub kernels_per_step: u64,
    /// How that step was taken.
    #[serde(flatten)]
    pub execution: Execution,
    /// Whether it was [stopped](super::Train::stop_on) before its last step.
    pub stopped: bool,
    /// Where it exported the weights.
    #[serde(skip)]
    pub export: Option<PathBuf>,
}
