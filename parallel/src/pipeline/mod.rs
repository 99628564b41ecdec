//! Micro-batches, and pipelines of stages.
//!
//! | module | job |
//! |---|---|
//! | `balance` | shares out rows and modules |
//! | `schedule` | who runs which pass when |
//! | `stages` | gives parameters and modules their stages |
//! | `mail` | what the stages send each other |
//! | `dry` | times a step on shapes alone |
//! | `step` | plans a step and runs it |

mod balance;
mod dry;
mod mail;
mod schedule;
mod stages;
mod step;

use std::ops::Range;

use itertools::Itertools;
use shardwise_dtensor::seam::abandon_gradients;
use shardwise_dtensor::{DTensor, LossTerms, Placement};
use shardwise_mesh::{DeviceMesh, Group};
use shardwise_tensor::{Call, Result, ensure, usage};

use crate::Module;
use crate::module::Tree;
use crate::param::home::StageMeshes;
pub use dry::DryStep;
pub use schedule::{Action, PipelineSchedule, Timetable};
use step::Step;

/// A rank runs the whole model, on shapes, for each of its stages.
const MAX_STAGES: usize = 1024;

/// How a step is cut into micro-batches, and a model into stages.
///
/// The model's `forward` stays as it is. Each rank runs all of it, with values in its own stages and
/// only shapes in the others, and any tensor that one stage needs of another is sent.
///
/// ```
/// # use shardwise_dtensor::{CrossEntropy, DTensor};
/// # use shardwise_mesh::{DeviceMesh, launch};
/// # use shardwise_parallel::*;
/// launch(2, |world| {
///     let mesh = DeviceMesh::new(&world, [("pp", 2)])?;
///     let layer = |index| Linear::new(Weights::random(&mesh, 0).at(index), 4, 4);
///     let mut layers = [layer(0)?, layer(1)?, layer(2)?];
///     let pipeline = Pipeline::new().stages("*").micro_batches(3).apply(&mut layers, &mesh)?;
///
///     let (x, targets) = (DTensor::ones([4, 4], &mesh, "R")?, DTensor::arange(0..4, &mesh, "R")?);
///     let loss = pipeline.run([&x, &targets], |[x, targets]| {
///         let logits = layers.iter().try_fold(x.clone(), |x, layer| layer.forward(&x))?;
///         logits.cross_entropy_terms(targets, &CrossEntropy::new())
///     })?;
///     assert!(loss.item::<f32>()? > 0.0);
///     Sgd::new(layers.parameters(), 0.1).step()
/// })?;
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Pipeline {
    keys: Vec<String>,
    sizes: Option<Vec<usize>>,
    micro_batches: Option<usize>,
    schedule: PipelineSchedule,
    stages_per_rank: Option<usize>,
    reduces_once: bool,
}

impl Pipeline {
    /// With the 1F1B schedule, and one micro-batch for each rank along the axis of the stages.
    pub fn new() -> Self {
        Self::default()
    }

    /// The modules that `key` matches are the blocks that are dealt out to the stages, in the order of
    /// the model's fields. It may be repeated. What comes before the blocks goes to the first stage,
    /// and what comes after them to the last.
    pub fn stages(mut self, key: impl Into<String>) -> Self {
        self.keys.push(key.into());
        self
    }

    /// How many blocks each stage takes. Without this, stages are balanced by the elements of their
    /// parameters, embeddings aside.
    pub fn sizes(self, blocks: impl IntoIterator<Item = usize>) -> Self {
        Self { sizes: Some(blocks.into_iter().collect()), ..self }
    }

    /// Into how many parts the rows of a batch are cut. It need not divide them, and is lowered where
    /// a part would have no row for some rank.
    pub fn micro_batches(self, count: usize) -> Self {
        Self { micro_batches: Some(count), ..self }
    }

    /// The order of the passes.
    pub fn schedule(self, schedule: PipelineSchedule) -> Self {
        Self { schedule, ..self }
    }

    /// For the interleaved schedule; 2 by default.
    pub fn stages_per_rank(self, count: usize) -> Self {
        Self { stages_per_rank: Some(count), ..self }
    }

    /// Whether the gradients of [sharded](crate::fully_shard) weights are reduced only after the last
    /// micro-batch, as those of replicated ones are. That sends less, but holds them whole until then.
    pub fn reduce_once(self, reduces_once: bool) -> Self {
        Self { reduces_once, ..self }
    }

    /// The schedule on this many ranks. It fails if the options don't fit them.
    #[track_caller]
    pub fn timetable(&self, ranks: usize) -> Result<Timetable> {
        let _call = Call::enter("Pipeline::timetable");
        let (each, micro_batches) = (self.each(ranks)?, self.micro_batches.unwrap_or(ranks));
        ensure!(micro_batches > 0, "a batch can't be cut into 0 micro-batches");
        Timetable::new(self.schedule, ranks, each, micro_batches, true)
    }

    /// Refuses what [`apply`](Self::apply) would on this many `ranks`, for a model with that many
    /// `blocks`.
    #[track_caller]
    pub fn check(&self, ranks: usize, blocks: usize) -> Result<()> {
        let _call = Call::enter("Pipeline::check");
        self.timetable(ranks)?;
        self.sizes.iter().try_for_each(|sizes| {
            let sum = sizes.iter().copied().fold(0, usize::saturating_add);
            ensure!(
                sum == blocks,
                "the stages' sizes {sizes:?} must add up to the {blocks} layers that there are"
            );
            Ok(())
        })
    }

    /// Deals the stages of `module` out along the one axis of `submesh`. With one rank there, as on
    /// `mesh.local()`, there are only micro-batches.
    ///
    /// All ranks must call it, after `parallelize_module` and data parallelism. Parameters keep their
    /// identity, and each then lies on the ranks of its stage.
    #[track_caller]
    pub fn apply(
        &self,
        module: &mut (impl Module + ?Sized),
        submesh: &DeviceMesh,
    ) -> Result<Pipelined> {
        let (_call, ranks) = (Call::enter("Pipeline::apply"), submesh.size());
        self.timetable(ranks)?;
        let mut pipelined =
            Pipelined { options: self.clone(), line: submesh.whole_group()?, stages: Vec::new() };
        if ranks == 1 {
            return Ok(pipelined);
        }
        let (tree, count) = (Tree::of(module), ranks * self.each(ranks)?);
        let [name] = submesh.names() else {
            return Err(usage!("stages lie along one axis, not along {submesh}"));
        };
        ensure!(
            !self.keys.is_empty(),
            "a pipeline needs `stages`, with a key such as \"layers.*\""
        );
        let whole = tree.params.first().map(|(_, param)| param.layout().mesh().clone());
        let whole = whole.ok_or_else(|| usage!("the module has no parameters to deal out"))?;
        ensure!(
            tree.params.iter().all(|(_, param)| param.pipeline_mesh().is_none()),
            "the module is in a pipeline already"
        );
        tree.check_submesh(submesh)?;
        let blocks = stages::blocks(&tree, &self.keys)?;
        let sizes =
            self.sizes.clone().unwrap_or_else(|| stages::sizes_by_cost(&tree, &blocks, count));
        self.check(ranks, blocks.len())?;
        tree.label_scopes();
        let meshes = StageMeshes::new(&whole, whole.axis(name)?, count);
        pipelined.stages = stages::assign(&tree, &blocks, &sizes, meshes)?;
        Ok(pipelined)
    }

    /// The number of stages of each of `ranks`.
    fn each(&self, ranks: usize) -> Result<usize> {
        let is_interleaved = self.schedule == PipelineSchedule::Interleaved;
        let given =
            self.sizes.as_ref().map(|sizes| sizes.len() / ranks.max(1)).filter(|_| is_interleaved);
        let each = self.stages_per_rank.or(given).unwrap_or(if is_interleaved { 2 } else { 1 });
        ensure!(ranks > 0 && each > 0, "a pipeline needs a rank, and a stage for each rank");
        ensure!(
            is_interleaved || each == 1,
            "only the interleaved schedule has several stages a rank"
        );
        ensure!(
            ranks.saturating_mul(each) <= MAX_STAGES,
            "{ranks} ranks with {each} stages each are past the limit of {MAX_STAGES} stages"
        );
        if let Some(sizes) = &self.sizes {
            let stages = ranks.saturating_mul(each);
            ensure!(
                sizes.len() == stages,
                "there are {stages} stages on {ranks} ranks, but {} sizes",
                sizes.len()
            );
        }
        Ok(if ranks == 1 { 1 } else { each })
    }
}

/// How many stages `pipeline` has on so many `ranks`.
pub fn stage_count(pipeline: &Pipeline, ranks: usize) -> Result<usize> {
    pipeline.each(ranks).map(|each| each * ranks)
}

/// The micro-batches that `pipeline` asks for, and whether it reduces once.
pub fn micro_batching(pipeline: &Pipeline) -> (Option<usize>, bool) {
    (pipeline.micro_batches, pipeline.reduces_once)
}

/// A model whose steps run over micro-batches, from [`Pipeline::apply`].
#[derive(Clone, Debug)]
pub struct Pipelined {
    options: Pipeline,
    /// The ranks along the axis of the stages.
    line: Group,
    stages: Vec<Vec<String>>,
}

impl Pipelined {
    /// Forward and backward for one batch, which gives its mean loss. Losses, gradients and random
    /// draws are those of the whole batch on one device. Under `no_grad` it runs only forward.
    ///
    /// Dim 0 of each tensor of `batch` has the rows. `body` gets the same tensors for a micro-batch.
    /// It runs several times for each, also with shapes in place of weights, so it must not read what
    /// depends on weights, nor change anything but generators. A loss that is no sum over the rows
    /// is refused.
    #[track_caller]
    pub fn run<const N: usize>(
        &self,
        batch: [&DTensor; N],
        body: impl FnMut([&DTensor; N]) -> Result<LossTerms>,
    ) -> Result<DTensor> {
        self.run_scaled(batch, 1.0, body)
    }

    /// [`run`](Self::run) for the gradients of `loss_scale` times the loss.
    #[track_caller]
    pub fn run_scaled<const N: usize>(
        &self,
        batch: [&DTensor; N],
        loss_scale: f64,
        mut body: impl FnMut([&DTensor; N]) -> Result<LossTerms>,
    ) -> Result<DTensor> {
        // What the pipeline does is the work of this call, but the body's calls are its own.
        let (outer, _call) = (Call::current(), Call::enter("Pipelined::run"));
        let mut body = |inputs: &[DTensor]| {
            let _call = Call::resume(outer);
            body(std::array::from_fn(|at| &inputs[at]))
        };
        let (options, ranks, batch) =
            (&self.options, self.line.size(), &batch.map(DTensor::clone)[..]);
        let parts = self.parts(batch)?;
        let count = parts.len();
        if (ranks, count) == (1, 1) {
            let loss = body(batch)?.mean()?;
            if loss.is_tracked() {
                loss.backward_with(&DTensor::full_in(
                    &loss.layout().reduced(),
                    loss_scale,
                    loss.dtype(),
                )?)?;
            }
            return Ok(loss.detach());
        }
        ensure!(
            !batch.iter().any(DTensor::is_tracked),
            "the batch of a pipeline gets no gradient; compute what needs one in the closure"
        );
        let line = self.line.clone();
        let timetable =
            |trains| Timetable::new(options.schedule, ranks, options.each(ranks)?, count, trains);
        let step = Step { batch, parts, line, loss_scale, reduces_once: options.reduces_once };
        step.run(timetable, &mut body).inspect_err(|_| abandon_gradients(batch[0].mesh()))
    }

    /// The schedule of a step on a `batch` like this one.
    #[track_caller]
    pub fn timetable(&self, batch: &DTensor) -> Result<Timetable> {
        let _call = Call::enter("Pipelined::timetable");
        let count = self.parts(std::slice::from_ref(batch))?.len();
        self.options.clone().micro_batches(count).timetable(self.line.size())
    }

    /// The rows of each micro-batch. They come in runs of one for each rank that shares the rows out,
    /// since a smaller micro-batch would take as long and as much memory.
    fn parts(&self, batch: &[DTensor]) -> Result<Vec<Range<usize>>> {
        let Ok(Some(&rows)) = batch.iter().map(|input| input.shape().first()).all_equal_value()
        else {
            return Err(usage!("the tensors of a batch need the same number of rows: {batch:?}"));
        };
        let axes = batch[0].placements().into_iter().zip(batch[0].mesh().sizes());
        let cutting =
            axes.filter(|(on, _)| matches!(on, Placement::Shard(shard) if shard.dim() == 0));
        let run: usize = cutting.map(|(_, size)| size).product();
        let runs = rows.div_ceil(run);
        let parts = balance::even_parts(runs, self.micro_batches().min(runs).max(1));
        Ok(parts.into_iter().map(|part| part.start * run..rows.min(part.end * run)).collect())
    }

    /// Into how many parts it cuts a batch that has enough rows.
    pub fn micro_batches(&self) -> usize {
        self.options.micro_batches.unwrap_or(self.line.size())
    }

    /// The paths of the modules of each stage, if there are several stages.
    pub fn stages(&self) -> &[Vec<String>] {
        &self.stages
    }
}
