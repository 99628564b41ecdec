//! Fine-tuning: `trainer` is one step, `scale` its loss scale, `run` the loop around it, `data` the stream of tokens and
//! the place in it, `resume` and `settings` its checkpoints, and `export` the way back to
//! transformers.

mod data;
mod export;
mod resume;
mod run;
mod scale;
mod settings;
mod trainer;

use std::path::PathBuf;

use shardwise_mesh::Abort;
use shardwise_parallel::{Module, Param, Schedule};
use shardwise_tensor::{DType, Result, ensure};

use crate::{Config, LanguageModel, Pretrained};
pub use data::read_tokens;
pub use run::{Progress, Training};
pub use scale::LossScale;
pub use trainer::{Step, Trainer};

/// The options of a training run, with AdamW.
///
/// The tokens are cut into consecutive rows of `length + 1`, and each step takes the next `rows` of
/// them. Any mesh gives the losses of one device.
///
/// ```
/// # use shardwise_mesh::{DeviceMesh, launch};
/// # use shardwise_models::{Config, LanguageModel, Parallelism, Train};
/// # use shardwise_parallel::Weights;
/// # let config: Config = r#"{
/// #     "model_type": "llama", "vocab_size": 11, "hidden_size": 12, "intermediate_size": 7,
/// #     "num_hidden_layers": 1, "num_attention_heads": 3
/// # }"#.parse()?;
/// let tokens: Vec<u32> = (0..11).cycle().take(200).collect();
/// launch(4, |world| {
///     let mesh = DeviceMesh::new(&world, [("fsdp", 2), ("tp", 2)])?;
///     let mut model = LanguageModel::new(&config, &Weights::random(&mesh, 0))?;
///     model.parallelize(&Parallelism::training())?;
///     let training = Train::new(3, 8).learning_rate(0.03).run(&model, &tokens, |_| ())?;
///     assert!(training.losses.last() < training.losses.first());
///     Ok(())
/// })?;
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Train {
    rows: usize,
    length: usize,
    steps: Option<u64>,
    learning_rate: f64,
    warmup: u64,
    cosine_floor: Option<f64>,
    weight_decay: f64,
    clip: f64,
    loss_scaling: bool,
    checkpoint: Option<PathBuf>,
    save_every: Option<u64>,
    keep: usize,
    export: Option<(Pretrained, PathBuf)>,
    overwrite: bool,
    stop: Option<Abort>,
}

impl Train {
    /// One pass over the data in global batches of `rows` by `length` positions, at a constant rate
    /// of 2e-5, with weight decay 0.01 and the gradient norm clipped to 1.
    pub fn new(rows: usize, length: usize) -> Self {
        Self {
            rows,
            length,
            steps: None,
            learning_rate: 2e-5,
            warmup: 0,
            cosine_floor: None,
            weight_decay: 0.01,
            clip: 1.0,
            loss_scaling: false,
            checkpoint: None,
            save_every: None,
            keep: 0,
            export: None,
            overwrite: false,
            stop: None,
        }
    }

    /// Stops after this many steps in all, counting those before a resume.
    pub fn steps(self, steps: u64) -> Self {
        Self { steps: Some(steps), ..self }
    }

    /// The highest learning rate.
    pub fn learning_rate(self, learning_rate: f64) -> Self {
        Self { learning_rate, ..self }
    }

    /// The rate rises over the first `steps` steps.
    pub fn warmup(self, steps: u64) -> Self {
        Self { warmup: steps, ..self }
    }

    /// After the warm-up, the rate falls along a cosine to `floor` at the end of the run.
    pub fn cosine(self, floor: f64) -> Self {
        Self { cosine_floor: Some(floor), ..self }
    }

    /// The weight decay of every parameter.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// The limit on the gradient norm. Infinity only measures it.
    pub fn clip(self, limit: f64) -> Self {
        Self { clip: limit, ..self }
    }

    /// Has the loss [scaled](LossScale) in any case. It always is if a parameter is stored or used
    /// in f16, so this is for a wrapper of your own that computes in f16.
    pub fn loss_scaling(self, loss_scaling: bool) -> Self {
        Self { loss_scaling, ..self }
    }

    /// Resumes from `folder` if it holds a checkpoint, and saves there at the end.
    pub fn checkpoint(self, folder: impl Into<PathBuf>) -> Self {
        Self { checkpoint: Some(folder.into()), ..self }
    }

    /// Also saves after each step whose number is a multiple of `steps`.
    pub fn save_every(self, steps: u64) -> Self {
        Self { save_every: Some(steps), ..self }
    }

    /// Keeps this many checkpoints before the latest, in subfolders such as `step-100`.
    pub fn keep(self, checkpoints: usize) -> Self {
        Self { keep: checkpoints, ..self }
    }

    /// Ends with an [`export`](Pretrained::export) of the model, which was loaded from `source`.
    /// All that this needs is read or tried before the first step.
    pub fn export(self, source: &Pretrained, folder: impl Into<PathBuf>) -> Self {
        Self { export: Some((source.clone(), folder.into())), ..self }
    }

    /// Lets the export replace another run's, or any other model.
    pub fn overwrite(self, overwrite: bool) -> Self {
        Self { overwrite, ..self }
    }

    /// Once `handle` is aborted on any rank, all end their step, save, and return with
    /// [`Training::stopped`]. Without a checkpoint folder they export instead. The handle must not
    /// be the one that aborts the job.
    pub fn stop_on(self, handle: &Abort) -> Self {
        Self { stop: Some(handle.clone()), ..self }
    }

    /// Refuses what [`run`](Self::run) would, as far as that is known before any rank is started.
    pub fn check(&self, config: &Config, tokens: &[u32]) -> Result<()> {
        let Self { rows, length, .. } = *self;
        ensure!(rows > 0 && length > 0, "a batch of {rows} x {length} holds no token");
        config.check_positions(length)?;
        let rates = [
            ("learning rate", self.learning_rate),
            ("final learning rate", self.cosine_floor.unwrap_or(0.0)),
            ("weight decay", self.weight_decay),
        ];
        for (name, rate) in rates {
            ensure!(rate.is_finite() && rate >= 0.0, "the {name} must be from 0 up, not {rate}");
        }
        ensure!(
            self.clip > 0.0,
            "the limit on the gradient norm must be above 0, not {}",
            self.clip
        );
        ensure!(self.save_every != Some(0), "a checkpoint can't be saved every 0 steps");
        ensure!(
            self.save_every.is_none() || self.checkpoint.is_some(),
            "saving every few steps needs a checkpoint folder"
        );
        ensure!(
            self.keep == 0 || self.checkpoint.is_some(),
            "keeping earlier checkpoints needs a checkpoint folder"
        );
        config.check_tokens(tokens)?;
        // A checkpoint may have got this far with fewer tokens.
        match self.checkpoint {
            Some(_) => Ok(()),
            None => self.last_step(tokens, 0, 0).map(drop),
        }
    }

    /// The step after which a run ends that has taken `done` steps and `used` tokens.
    fn last_step(&self, tokens: &[u32], done: u64, used: usize) -> Result<u64> {
        let (rows, length, all) = (self.rows, self.length, tokens.len());
        let possible = done + ((all - used) / (length + 1) / rows) as u64;
        let last = self.steps.unwrap_or(possible.max(1));
        ensure!(done <= last, "the checkpoint is at step {done}, which is past step {last}");
        ensure!(
            last <= possible,
            "too little data to reach step {last}: a step takes {rows} rows of {} tokens, so the \
             {all} tokens are enough for {possible} steps",
            length + 1
        );
        Ok(last)
    }

    fn scales_loss(&self, model: &LanguageModel) -> bool {
        let has_f16 = |param: &Param| [param.dtype(), param.compute_dtype()].contains(&DType::F16);
        self.loss_scaling || model.parameters().iter().any(has_f16)
    }

    fn schedule(&self, last_step: u64) -> Schedule {
        let Self { learning_rate, warmup, .. } = *self;
        match self.cosine_floor {
            Some(floor) => Schedule::warmup_cosine(learning_rate, warmup, last_step).floor(floor),
            None => Schedule::constant(learning_rate).warmup(warmup),
        }
    }
}
