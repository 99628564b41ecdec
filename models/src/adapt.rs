//! Putting an [`Adapter`] on a model, and merging it into the model's weights.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use itertools::Itertools;
use shardwise_dtensor::{DTensor, Placement, no_grad};
use shardwise_mesh::{DeviceMesh, World};
use shardwise_parallel::{
    LayerKind, Lora, Module, Param, Plan, Submodule, Visitor, Weights, parallelize_module,
};
use shardwise_tensor::{Call, Result, ensure, usage};

use crate::adapter::{Adapted, last_name, names, peft};
use crate::lineage::Named;
use crate::names::Names;
use crate::{Adapter, Config, LanguageModel};

const MAX_RANK: usize = 1 << 16;
const FACTORS: [&str; 2] = ["lora_A.weight", "lora_B.weight"];

impl Adapter {
    /// Refuses what [`LanguageModel::adapt`] would, before any of the model's weights is at hand.
    pub fn check(&self, config: &Config) -> Result<()> {
        let world = World::fake(0, 1)?;
        let mesh = DeviceMesh::new(&world, [("tp", 1)])?;
        world
            .context()
            .enter(|| LanguageModel::new(config, &Weights::random(&mesh, 0))?.adapt(self))
    }
}

impl LanguageModel {
    /// Adds `adapter`, and freezes all other parameters. Training then keeps state for the adapter
    /// alone, and saves and exports it alone. All ranks must call it, once, before
    /// [`parallelize`](Self::parallelize).
    #[track_caller]
    pub fn adapt(&mut self, adapter: &Adapter) -> Result<()> {
        let (_call, rank, mesh) =
            (Call::enter("LanguageModel::adapt"), adapter.rank, self.mesh().clone());
        ensure!(self.adapted.is_none(), "the model has an adapter already");
        ensure!(!self.is_parallelized, "an adapter must be added before the model is parallelized");
        ensure!(
            (1..=MAX_RANK).contains(&rank),
            "an adapter's rank is from 1 to {MAX_RANK}, not {rank}"
        );
        let is_linear = |module: &Submodule| module.kind() == Some(LayerKind::Linear);
        // A router is no linear layer to transformers.
        let linears = self
            .named_modules()
            .into_iter()
            .filter(is_linear)
            .map(|module| module.path().to_owned());
        let linears = linears.filter(|path| last_name(path) != "gate").collect_vec();
        let (weights, layers) = match &adapter.folder {
            Some(folder) => stored(folder, &mesh, &linears, adapter.targets.as_deref())?,
            None => {
                (Weights::random(&mesh, adapter.seed), adapter.chosen(&linears, self.config())?)
            }
        };
        ensure!(!layers.is_empty(), "the adapter is on no layer");
        let style =
            Lora::new(&weights.dtype(self.dtype()), rank).alpha(adapter.scale() * rank as f64);
        let (base, plan) = (
            self.parameters(),
            layers.iter().fold(Plan::new(), |plan, path| plan.with(path, style.clone())),
        );
        parallelize_module(self, &mesh, &plan)?;
        base.iter().for_each(Param::freeze);
        let others = linears.into_iter().filter(|path| !layers.contains(path)).collect();
        self.adapted = Some(Adapted { adapter: adapter.clone(), layers, others });
        Ok(())
    }

    /// What a run trains and saves: its adapter, or else all of it.
    pub(crate) fn trained(&self) -> Trained {
        let all = self.named_parameters().into_iter();
        Trained(all.filter(|(path, _)| self.adapted.is_none() || is_factor(path)).collect())
    }

    /// The values of its own parameters, with what an adapter adds to each if it `adds`.
    pub(crate) fn merged(&self, adds: bool) -> Result<Named> {
        let (factors, own): (Vec<_>, Vec<_>) =
            self.named_parameters().into_iter().partition(|(path, _)| is_factor(path));
        let factors: HashMap<_, _> = factors.into_iter().collect();
        let value = |(path, param): (String, Param)| {
            let pair = path
                .strip_suffix("weight")
                .map(|layer| FACTORS.map(|name| factors.get(&format!("{layer}{name}"))));
            let value = match (pair, self.adapted.as_ref().filter(|_| adds)) {
                (Some([Some(a), Some(b)]), Some(it)) => {
                    no_grad(|| merge(&param.value()?, a, b, it.adapter.scale()))?
                }
                _ => param.value()?,
            };
            Ok((path, value))
        };
        own.into_iter().map(value).collect()
    }
}

fn is_factor(path: &str) -> bool {
    FACTORS.iter().any(|factor| names(factor, path))
}

/// The weights of the adapter in `folder`, and those of the `linears` that it has any for.
pub(crate) fn stored(
    folder: &Path,
    mesh: &DeviceMesh,
    linears: &[String],
    targets: Option<&[String]>,
) -> Result<(Weights, Vec<String>)> {
    let weights = Weights::safetensors(mesh, [peft::weights_in(folder)?])?;
    let stored = Arc::new(Names::of(&weights)?);
    let is_target = |path: &&String| {
        targets.is_none_or(|targets| targets.iter().any(|target| names(target, path)))
    };
    let is_stored = |path: &&String| {
        FACTORS.map(|name| stored.find(&format!("{path}.{name}"))).iter().any(Option::is_some)
    };
    let layers = linears.iter().filter(is_target).filter(is_stored).cloned().collect();
    if let Some(name) = stored.unused() {
        ensure!(
            !name.contains(".base_layer."),
            "the adapter in {} would replace the model's weight with {name:?}; save it with save_embedding_layers=False",
            folder.display()
        );
        return Err(usage!(
            "the adapter in {} has {name:?}, which is no factor of one of its targets among this model's linear layers",
            folder.display()
        ));
    }
    Ok((weights.renamed(move |path| stored.find(path).unwrap_or(path).to_owned()), layers))
}

/// `weight + scale * b @ a`, of which each rank computes only its own piece.
fn merge(weight: &DTensor, a: &Param, b: &Param, scale: f64) -> Result<DTensor> {
    let wide = weight.dtype().accumulator();
    let along = |factor: &Param, dim| {
        let cuts = weight.placements().into_iter().map(|placement| match placement {
            Placement::Shard(ref shard) if shard.dim() == dim => placement,
            _ => Placement::Replicate,
        });
        factor.value()?.redistribute(cuts.collect_vec())?.to_dtype(wide)
    };
    let added = along(b, 0)?.mul(scale)?.matmul(&along(a, 1)?)?;
    added.add(weight.to_dtype(wide)?)?.to_dtype(weight.dtype())
}

/// Some of a model's parameters, under their paths in it.
pub(crate) struct Trained(Vec<(String, Param)>);

impl Module for Trained {
    fn visit(&self, visitor: &mut Visitor) {
        self.0.iter().for_each(|(path, param)| visitor.child(path, param));
    }
}
