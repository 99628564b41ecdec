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

use crate::attention::Pass;
use crate::gpt2::Gpt2;
use crate::lineage::{self, Lineage};
use crate::llama::Llama;
use crate::parallelism::batch_placements;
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
    is_parallelized: bool,
    data_parallel: Option<DataParallel>,
    pipeline: Pipelined,
    pub(crate) compute_dtype: Option<DType>,
    /// Whether its weights are from files, and no run has begun to change them.
    is_as_loaded: AtomicBool,
    lineage: Mutex<Lineage>,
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
        Ok(lineage::fingerprint(&self.mesh, Some(lineage::share(self)?))?.unwrap_or_default())
    }

    /// Counts the weights as they are now among its run's.
    pub(crate) fn own_weights(&self) -> Result<()> {
        self.fingerprint().map(|fingerprint| self.lineage().add(fingerprint))
    }

    /// Token ids of shape `[rows, length]`, cut as the mesh wants them: rows on `dp`, `fsdp` and
    /// `ep`, and positions on `cp`. Every rank gives the whole batch.
    #[track_caller]
    pub fn batch(&self, ids: Vec<i64>, shape: [usize; 2]) -> Result<DTensor> {
        let _call = Call::enter("batch");
        // Here every rank sees a bad id; later only the rank that holds it would.
        self.config.check_ids(ids.iter().map(|&id| if id == Self::IGNORED { 0 } else { id }))?;
        let ids = DTensor::from_vec(ids, shape, &self.mesh, batch_placements(&self.mesh))?;
        with_claim(ids, "model settings", || Ok(self.config.unseen_settings()))
    }

    /// The layout that [`batch`](Self::batch) gives, for ranks that read only their own tokens.
    #[track_caller]
    pub fn batch_layout(&self, shape: [usize; 2]) -> Result<Layout> {
        Layout::new(shape, &self.mesh, batch_placements(&self.mesh))
    }

    /// From ids `[rows, length]` to logits `[rows, length, vocabulary]`, which tensor parallelism
    /// leaves cut along the vocabulary.
    #[track_caller]
    pub fn forward(&self, ids: &DTensor) -> Result<DTensor> {
        let _call = Call::enter("LanguageModel::forward");
        self.run(ids, None, Linear::forward)
    }

    /// Continues the positions in `cache` with ids `[rows, length]`, and gives the logits after the
    /// last of them, `[rows, 1, vocabulary]`, without history.
    #[track_caller]
    pub fn forward_cached(&self, ids: &DTensor, cache: &mut Cache) -> Result<DTensor> {
        let _call = Call::enter("LanguageModel::forward_cached");
        let logits = no_grad(|| self.run(ids, Some(cache), Linear::forward))?;
        cache.len += ids.size(1)?;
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
        let options = CrossEntropy::new().ignore_index(Self::IGNORED).reduction(LossReduction::Sum);
        let sum = match self.scope.passes_outputs() {
            true => self
                .run(inputs, None, |head, hidden| head.cross_entropy(hidden, targets, &options))?,
            false => self.forward(inputs)?.cross_entropy_with(targets, &options)?,
        };
        Ok(LossTerms { sum, count: options.count(targets)? })
    }

    /// Forward and backward by its [`pipeline`](Self::pipeline), for `loss_scale` times the loss.
    pub(crate) fn step(&self, batch: [&DTensor; 2], loss_scale: f64) -> Result<DTensor> {
        self.pipeline
            .run_scaled(batch, loss_scale, |[inputs, targets]| self.loss_terms(inputs, targets))
    }

    /// The head is used within the model's scope, where its weight is gathered.
    fn run(
        &self,
        ids: &DTensor,
        cache: Option<&mut Cache>,
        by_head: impl FnOnce(&Linear, &DTensor) -> Result<DTensor>,
    ) -> Result<DTensor> {
        let pass = &mut Pass::new(&self.config, ids, cache)?;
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
