//! One type for the models of all families.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use shardwise_dtensor::seam::with_claim;
use shardwise_dtensor::{CrossEntropy, DTensor, Layout, LossReduction, LossTerms, no_grad};
use shardwise_mesh::DeviceMesh;
use shardwise_parallel::{
    DataParallel, Linear, Module, Pipeline, Pipelined, Scope, Visitor, Weights,
};
use shardwise_tensor::{Call, DType, Result, ensure};

use crate::adapter::Adapted;
use crate::attention::Pass;
use crate::gpt2::Gpt2;
use crate::lineage::{self, Lineage};
use crate::llama::Llama;
use crate::parallelism::batch_placements;
use crate::routing::Routing;
use crate::{Architecture, Cache, Config, Parallelism};

/// A causal language model. Its modules have the paths that they have in the family's checkpoints.
///
/// ```
/// # use shardwise_mesh::{DeviceMesh, launch};
/// # use shardwise_models::{Config, LanguageModel, Parallelism};
/// # use shardwise_parallel::Weights;
/// let config: Config = r#"{
///     "model_type": "llama", "vocab_size": 11, "hidden_size": 12, "intermediate_size": 7,
///     "num_hidden_layers": 1, "num_attention_heads": 3
/// }"#.parse()?;
/// launch(4, |world| {
///     let mesh = DeviceMesh::new(&world, [("cp", 2), ("tp", 2)])?;
///     let mut model = LanguageModel::new(&config, &Weights::random(&mesh, 0))?;
///     model.parallelize(&Parallelism::training())?;
///     let inputs = model.batch(vec![1, 2, 3], [1, 3])?;
///     model.loss(&inputs, &model.batch(vec![2, 3, 4], [1, 3])?)?.backward()
/// })?;
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
pub struct LanguageModel {
    config: Config,
    mesh: DeviceMesh,
    network: Network,
    scope: Scope,
    pub(crate) is_parallelized: bool,
    pub(crate) adapted: Option<Adapted>,
    data_parallel: Option<DataParallel>,
    pipeline: Pipelined,
    pub(crate) compute_dtype: Option<DType>,
    /// Whether its weights are from files, and no run has begun to change them.
    is_as_loaded: AtomicBool,
    lineage: Mutex<Lineage>,
}

/// The tokens of a training step. With `positions`, its rows are packed.
#[derive(Clone, Debug)]
pub(crate) struct Batch {
    pub inputs: DTensor,
    pub targets: DTensor,
    pub positions: Option<DTensor>,
}

enum Network {
    Llama(Llama),
    Gpt2(Gpt2),
}

impl LanguageModel {
    /// A target that counts for nothing in the loss.
    pub const IGNORED: i64 = -100;

    /// The model of `config`, with random or stored `weights`. It is replicated and holds no values
    /// yet, so [`parallelize`](Self::parallelize) it before its first use.
    #[track_caller]
    pub fn new(config: &Config, weights: &Weights) -> Result<Self> {
        let _call = Call::enter("LanguageModel::new");
        let network = match config.architecture {
            Architecture::Gpt2 => Network::Gpt2(Gpt2::new(config, weights)?),
            _ => Network::Llama(Llama::new(config, weights)?),
        };
        let (config, mesh) = (config.clone(), weights.mesh().clone());
        Ok(Self {
            config,
            pipeline: Pipeline::new().apply(&mut Scope::new(), &mesh.local())?,
            mesh,
            network,
            scope: Scope::new(),
            is_parallelized: false,
            adapted: None,
            data_parallel: None,
            compute_dtype: None,
            is_as_loaded: AtomicBool::new(!weights.names().is_empty()),
            lineage: Mutex::default(),
        })
    }

    /// Its sizes and settings.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The mesh that its parameters lie on.
    pub fn mesh(&self) -> &DeviceMesh {
        &self.mesh
    }

    /// Spreads the model over its mesh, as the names of the axes say. All ranks must call it, once.
    #[track_caller]
    pub fn parallelize(&mut self, parallelism: &Parallelism) -> Result<()> {
        let _call = Call::enter("parallelize");
        ensure!(!self.is_parallelized, "the model is parallelized already");
        let (config, mesh) = (self.config.clone(), self.mesh.clone());
        self.data_parallel = parallelism.apply(self, &config, &mesh)?;
        self.pipeline = parallelism.apply_pipeline(self, &config, &mesh)?;
        (self.is_parallelized, self.compute_dtype) = (true, parallelism.compute_dtype);
        Ok(())
    }

    /// What reduces the gradients during backward, if the mesh cuts the batch. Gradients are
    /// accumulated within its [`no_sync`](DataParallel::no_sync).
    pub fn data_parallel(&self) -> Option<&DataParallel> {
        self.data_parallel.as_ref()
    }

    /// What runs a step over the micro-batches and stages that [`Parallelism::pipeline`] asks for.
    pub fn pipeline(&self) -> &Pipelined {
        &self.pipeline
    }

    /// That of its weights.
    pub(crate) fn dtype(&self) -> DType {
        self.parameters()[0].dtype()
    }

    /// Gives whether it was as its files have it. From now on it is not.
    pub(crate) fn leave_loaded_state(&self) -> bool {
        self.is_as_loaded.swap(false, Ordering::Relaxed)
    }

    pub(crate) fn lineage(&self) -> MutexGuard<'_, Lineage> {
        self.lineage.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn fingerprint(&self) -> Result<String> {
        lineage::fingerprint_of(&self.mesh, &lineage::values(self)?)
    }

    /// Token ids of shape `[rows, length]`, cut as the mesh wants them: rows on `dp`, `fsdp` and
    /// `ep`, and positions on `cp`. Every rank gives the whole batch.
    #[track_caller]
    pub fn batch(&self, ids: Vec<i64>, shape: [usize; 2]) -> Result<DTensor> {
        let _call = Call::enter("batch");
        // Here every rank sees a bad id; later only the rank that holds it would.
        self.config.check_ids(ids.iter().map(|&id| if id == Self::IGNORED { 0 } else { id }))?;
        let ids =
            DTensor::from_vec(ids, shape, &self.mesh, batch_placements(&self.mesh, shape[1]))?;
        with_claim(ids, "model settings", || Ok(self.config.unseen_settings()))
    }

    /// The layout that [`batch`](Self::batch) gives, for ranks that read only their own tokens.
    /// On `cp`, a rank holds many runs of positions.
    #[track_caller]
    pub fn batch_layout(&self, shape: [usize; 2]) -> Result<Layout> {
        Layout::new(shape, &self.mesh, batch_placements(&self.mesh, shape[1]))
    }

    /// From ids `[rows, length]` to logits `[rows, length, vocabulary]`, which tensor parallelism
    /// leaves cut along the vocabulary.
    #[track_caller]
    pub fn forward(&self, ids: &DTensor) -> Result<DTensor> {
        let _call = Call::enter("LanguageModel::forward");
        self.logits(ids, &mut Pass::of_rows(&self.config, ids, None)?)
    }

    /// Continues the positions in `cache` with ids `[rows, length]`, and gives the logits after the
    /// last of them, `[rows, 1, vocabulary]`, without history.
    #[track_caller]
    pub fn forward_cached(&self, ids: &DTensor, cache: &mut Cache) -> Result<DTensor> {
        let _call = Call::enter("LanguageModel::forward_cached");
        let logits =
            no_grad(|| self.logits(ids, &mut Pass::of_rows(&self.config, ids, Some(cache))?))?;
        cache.advance(ids.size(1)?);
        Ok(logits)
    }

    /// The mean cross entropy of `targets`, each of which is the token after its input. The logits
    /// are never gathered, and if they are large, never all held.
    #[track_caller]
    pub fn loss(&self, inputs: &DTensor, targets: &DTensor) -> Result<DTensor> {
        let _call = Call::enter("LanguageModel::loss");
        self.loss_terms(inputs, targets)?.mean()
    }

    /// The terms of [`loss`](Self::loss), for [`Pipelined::run`].
    #[track_caller]
    pub fn loss_terms(&self, inputs: &DTensor, targets: &DTensor) -> Result<LossTerms> {
        let _call = Call::enter("LanguageModel::loss_terms");
        self.terms(inputs, targets, None, 0.0)
    }

    /// [`loss_terms`](Self::loss_terms) for rows in which several sequences follow one another.
    /// `positions` has each token's place in its own sequence, from 0, and -1 for padding. A sequence
    /// sees no other, and the rows may be longer than the model's context.
    #[track_caller]
    pub fn packed_loss_terms(
        &self,
        inputs: &DTensor,
        targets: &DTensor,
        positions: &DTensor,
    ) -> Result<LossTerms> {
        let _call = Call::enter("LanguageModel::packed_loss_terms");
        self.terms(inputs, targets, Some(positions), 0.0)
    }

    /// Forward and backward by its [`pipeline`](Self::pipeline), for `loss_scale` times the loss.
    /// That includes `router_loss` times the routers'.
    pub(crate) fn step(&self, batch: &Batch, loss_scale: f64, router_loss: f64) -> Result<DTensor> {
        let Batch { inputs, targets, positions } = batch;
        match positions {
            None => self.pipeline.run_scaled([inputs, targets], loss_scale, |[inputs, targets]| {
                self.terms(inputs, targets, None, router_loss)
            }),
            Some(positions) => self.pipeline.run_scaled(
                [inputs, targets, positions],
                loss_scale,
                |[inputs, targets, positions]| {
                    self.terms(inputs, targets, Some(positions), router_loss)
                },
            ),
        }
    }

    fn terms(
        &self,
        inputs: &DTensor,
        targets: &DTensor,
        positions: Option<&DTensor>,
        router_loss: f64,
    ) -> Result<LossTerms> {
        let pass = &mut match positions {
            Some(positions) => Pass::packed(&self.config, inputs, positions)?,
            None => Pass::of_rows(&self.config, inputs, None)?,
        };
        if router_loss > 0.0 {
            pass.routing = Some(Routing::new(&positions.unwrap_or(inputs).ge(0)?)?);
        }
        let options = CrossEntropy::new().ignore_index(Self::IGNORED).reduction(LossReduction::Sum);
        let mut sum = match self.scope.passes_outputs() && self.config.design.logit_cap.is_none() {
            true => self
                .run(inputs, pass, |head, hidden| head.cross_entropy(hidden, targets, &options))?,
            false => self.logits(inputs, pass)?.cross_entropy_with(targets, &options)?,
        };
        let count = options.count(targets)?;
        if let Some(loss) = pass.routing.as_ref().map(Routing::loss).transpose()?.flatten() {
            sum = sum.add(loss.mul(router_loss)?.mul(&count)?.to_dtype(sum.dtype())?)?;
        }
        Ok(LossTerms { sum, count })
    }

    /// What the head takes.
    pub(crate) fn hidden(&self, ids: &DTensor) -> Result<DTensor> {
        self.run(ids, &mut Pass::of_rows(&self.config, ids, None)?, |_, hidden| Ok(hidden.clone()))
    }

    pub(crate) fn logits(&self, ids: &DTensor, pass: &mut Pass) -> Result<DTensor> {
        self.run(ids, pass, |head, hidden| match self.config.design.logit_cap {
            Some(cap) => head.forward(hidden)?.div(cap)?.tanh()?.mul(cap),
            None => head.forward(hidden),
        })
    }

    /// The head is used within the model's scope, where its weight is gathered.
    fn run(
        &self,
        ids: &DTensor,
        pass: &mut Pass,
        by_head: impl FnOnce(&Linear, &DTensor) -> Result<DTensor>,
    ) -> Result<DTensor> {
        self.scope.run(ids, |ids| match &self.network {
            Network::Llama(llama) => by_head(&llama.lm_head, &llama.hidden(ids, pass)?),
            Network::Gpt2(gpt2) => by_head(&gpt2.lm_head, &gpt2.hidden(ids, pass)?),
        })
    }
}

impl Module for LanguageModel {
    fn visit(&self, visitor: &mut Visitor) {
        match &self.network {
            Network::Llama(llama) => llama.visit(visitor),
            Network::Gpt2(gpt2) => gpt2.visit(visitor),
        }
        visitor.child("scope", &self.scope);
    }
}

impl fmt::Debug for LanguageModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Config { architecture, layers, .. } = self.config;
        write!(f, "LanguageModel({architecture:?} of {layers} layers on {})", self.mesh)
    }
}
