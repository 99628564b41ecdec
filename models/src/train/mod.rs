//! Fine-tuning.
//!
//! | module | job |
//! |---|---|
//! | `data`, `order`, `packing` | what a run takes, in which order, and as which batches |
//! | `scale`, `trainer` | one step, and its loss scale |
//! | `settings`, `resume` | a run's checkpoints |
//! | `export` | the way back to transformers and peft |
//! | `report`, `run` | the loop, and what it tells |

mod data;
mod export;
mod order;
mod packing;
mod report;
mod resume;
mod run;
mod saves;
mod scale;
mod settings;
mod trainer;

use std::path::PathBuf;

use shardwise_mesh::Abort;
use shardwise_parallel::{Module, Param, Schedule};
use shardwise_tensor::{DType, Result, ensure};

use crate::{Config, LanguageModel, Pretrained};
use data::Source;
#[cfg(feature = "tokenizer")]
pub(crate) use data::tokens_in;
pub use data::{Data, read_tokens};
use order::{Cursor, Order};
pub use report::{Progress, Training};
pub use scale::LossScale;
pub use trainer::{Step, Trainer};

/// The options of a training run, with AdamW.
///
/// Each step takes the next `rows` sequences: consecutive rows of `length + 1` of a stream of tokens, or
/// [`Examples`](crate::Examples), each cut to that many. Any mesh gives the losses of one device.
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
    epochs: u64,
    shuffle: Option<u64>,
    eval_every: Option<u64>,
    router_loss: f64,
    learning_rate: f64,
    warmup: u64,
    cosine_floor: Option<f64>,
    weight_decay: f64,
    clip: f64,
    loss_scaling: bool,
    eager: bool,
    checkpoint: Option<PathBuf>,
    save_every: Option<u64>,
    keep: usize,
    export: Option<(Pretrained, PathBuf)>,
    merge: bool,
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
            epochs: 1,
            shuffle: None,
            eval_every: None,
            router_loss: 0.0,
            learning_rate: 2e-5,
            warmup: 0,
            cosine_floor: None,
            weight_decay: 0.01,
            clip: 1.0,
            loss_scaling: false,
            eager: false,
            checkpoint: None,
            save_every: None,
            keep: 0,
            export: None,
            merge: false,
            overwrite: false,
            stop: None,
        }
    }

    /// Stops after this many steps in all, counting those before a resume.
    pub fn steps(self, steps: u64) -> Self {
        Self { steps: Some(steps), ..self }
    }

    /// Goes through the data this many times, unless [`steps`](Self::steps) ends the run first.
    pub fn epochs(self, epochs: u64) -> Self {
        Self { epochs, ..self }
    }

    /// Takes each epoch in another order, which depends on `seed` alone.
    pub fn shuffle(self, seed: u64) -> Self {
        Self { shuffle: Some(seed), ..self }
    }

    /// [Evaluates](Data::evaluated_on) after each step whose number is a multiple of `steps`, and not
    /// only after the last.
    pub fn eval_every(self, steps: u64) -> Self {
        Self { eval_every: Some(steps), ..self }
    }

    /// Adds this much of transformers' load-balancing loss, for a model with experts. It couples all the
    /// rows of a batch, so there must be one micro-batch.
    pub fn router_loss(self, factor: f64) -> Self {
        Self { router_loss: factor, ..self }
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

    /// Runs the model's code for each step, which is otherwise [compiled](shardwise_dtensor::compile).
    pub fn eager(self, eager: bool) -> Self {
        Self { eager, ..self }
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

    /// Exports a model that has an adapter as a [whole one](Pretrained::export_merged).
    pub fn merge(self, merge: bool) -> Self {
        Self { merge, ..self }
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
    pub fn check<'a>(&self, config: &Config, data: impl Into<Data<'a>>) -> Result<()> {
        let (&Self { rows, length, .. }, data) = (self, data.into());
        ensure!(rows > 0 && length > 0, "a batch of {rows} x {length} holds no token");
        config.check_positions(length)?;
        let rates = [
            ("learning rate", self.learning_rate),
            ("final learning rate", self.cosine_floor.unwrap_or(0.0)),
            ("weight decay", self.weight_decay),
            ("factor on the router loss", self.router_loss),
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
        ensure!(self.epochs > 0, "a run needs at least one epoch");
        ensure!(self.eval_every != Some(0), "a run can't be evaluated every 0 steps");
        ensure!(
            self.eval_every.is_none() || data.evaluation.is_some(),
            "evaluating every few steps needs data for it"
        );
        ensure!(
            self.router_loss == 0.0 || config.mixture.is_some(),
            "a router loss is for a model with experts, and this one has none"
        );
        if let Some(Source::Tokens(tokens)) = data.evaluation {
            ensure!(tokens.len() > 1, "the data for evaluation needs at least two tokens");
            config.check_tokens(tokens).map_err(|error| error.about("the data for evaluation"))?;
        }
        if let Source::Tokens(tokens) = data.training {
            config.check_tokens(tokens)?;
        }
        // A checkpoint may have got this far with fewer tokens.
        match self.checkpoint {
            Some(_) => Ok(()),
            None => {
                self.last_step(&Order::new(self, data.training), 0, Cursor::default()).map(drop)
            }
        }
    }

    /// What is known only of a model that is ready to be trained.
    fn check_model(&self, model: &LanguageModel) -> Result<()> {
        let dropout = model.adapted.as_ref().map_or(0.0, |adapted| adapted.adapter.dropout);
        ensure!(
            dropout == 0.0,
            "the adapter's lora_dropout of {dropout} is not implemented; set it to 0 to train without it"
        );
        ensure!(!self.merge || model.adapted.is_some(), "there is no adapter to merge");
        ensure!(
            self.router_loss == 0.0 || model.pipeline().micro_batches() == 1,
            "the router loss couples all the rows of a batch, so it needs one micro-batch (Pipeline::micro_batches)"
        );
        Ok(())
    }

    /// The step after which a run ends that has taken `done` steps and stands at `cursor`.
    fn last_step(&self, order: &Order, done: u64, cursor: Cursor) -> Result<u64> {
        let (rows, source, possible) =
            (self.rows, order.source, done.saturating_add(order.steps_left(cursor)));
        let last = self.steps.unwrap_or(possible.max(1));
        ensure!(done <= last, "the checkpoint is at step {done}, which is past step {last}");
        let takes = match source {
            Source::Tokens(_) => format!("{rows} rows of {} tokens", self.length + 1),
            Source::Examples(_) => format!("{rows} records"),
        };
        ensure!(
            last <= possible,
            "too little data to reach step {last}: a step takes {takes}, so the {} {} are enough for {possible} steps{}",
            source.len(),
            source.items(),
            if possible > 0 {
                "; for more, go through them more often (Train::epochs)"
            } else {
                ""
            }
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
