//! Low-rank adapters.

use shardwise_dtensor::seam::low_rank_linear;
use shardwise_dtensor::{DTensor, Placement};
use shardwise_tensor::{Result, ensure, usage};

use super::{Site, Style};
use crate::{Copier, DeepCopy, Init, Inner, LayerKind, Linear, Module, Param, Weights, Wrapper};

/// Adds `x @ A.T @ B.T * alpha / rank` to what a [`Linear`] gives. This is LoRA.
///
/// The layer gains the parameters `lora_A.weight`, `[rank, inputs]`, and `lora_B.weight`,
/// `[outputs, rank]`. They are cut as its weight is, whether the styles that cut it come before or
/// after, and its output needs no further collective. Apply it before data parallelism and pipelines.
///
/// ```
/// # use shardwise_mesh::{DeviceMesh, World};
/// # use shardwise_parallel::*;
/// # let mesh = DeviceMesh::new(&World::fake(0, 2)?, [("tp", 2)])?;
/// let mut layer = Linear::without_bias(Weights::random(&mesh, 0), 8, 6)?;
/// layer.parameters().iter().for_each(Param::freeze);
/// let lora = Lora::new(&Weights::random(&mesh, 1), 2);
/// parallelize_module(&mut layer, &mesh, &Plan::new().with("", lora).with("", ColwiseParallel::new()))?;
///
/// let (path, param) = &layer.named_parameters()[2];
/// assert_eq!((&path[..], param.layout().local_shape()), ("lora_B.weight", vec![3, 2]));
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Lora {
    weights: Weights,
    rank: usize,
    alpha: f64,
}

impl Lora {
    /// With each layer's parameters from `weights`, under its path. A fresh `A` is drawn as a
    /// `Linear`'s weight is, and a fresh `B` is zeros.
    pub fn new(weights: &Weights, rank: usize) -> Self {
        Self { weights: weights.clone(), rank, alpha: rank as f64 }
    }

    /// What is added is scaled by `alpha / rank`, which is 1 by default.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }
}

impl Style for Lora {
    fn apply(&self, site: &mut Site) -> Result<()> {
        let Self { rank, alpha, .. } = *self;
        ensure!(site.kind() == Some(LayerKind::Linear), "Lora is for a Linear");
        ensure!(
            rank > 0 && alpha.is_finite(),
            "Lora needs a rank from 1 up and a finite alpha, not {rank} and {alpha}"
        );
        let (weight, weights) = (site.param("weight")?, self.weights.at(site.path()));
        let &[outputs, inputs] = weight.shape() else {
            return Err(usage!("{weight:?} is no matrix"));
        };
        ensure!(
            !weight.has_supplier() && weight.pipeline_mesh().is_none(),
            "Lora must come before replicate, fully_shard and a pipeline"
        );
        ensure!(
            weights.mesh() == weight.layout().mesh(),
            "Lora's weights must lie on the mesh of {weight:?}, not on {:?}",
            weights.mesh()
        );
        let a = weights.param("lora_A.weight", [rank, inputs], Linear::init(inputs))?;
        let b = weights.param("lora_B.weight", [outputs, rank], Init::Zeros)?;
        site.follow(&a, &weight, 1);
        site.follow(&b, &weight, 0);
        site.wrap(Adapted { a, b, scale: alpha / rank as f64 })
    }
}

#[derive(DeepCopy, Module)]
struct Adapted {
    #[module(rename = "lora_A.weight")]
    a: Param,
    #[module(rename = "lora_B.weight")]
    b: Param,
    #[module(skip)]
    scale: f64,
}

impl Wrapper for Adapted {
    fn forward(&self, inputs: Vec<DTensor>, inner: Inner) -> Result<Vec<DTensor>> {
        let (given, outputs) = (inputs.clone(), inner.run(inputs)?);
        let ([x], [y]) = (&given[..], &outputs[..]) else {
            return Err(usage!("Lora is for a layer of one input and one output"));
        };
        let like_y = |input: &DTensor| input.to_dtype(y.dtype());
        let (x, a, b) = (like_y(x)?, like_y(&self.a.get()?)?, like_y(&self.b.get()?)?);
        // A half-precision layer with a bias has reduced its sum, so this one is reduced where it is small.
        let is_reduced =
            !y.layout().is_pending() && a.placements().iter().any(|on| *on != Placement::Replicate);
        let added = if is_reduced {
            x.linear(&a)?.linear(&b)?.mul(self.scale)?
        } else {
            low_rank_linear(&x, &a, &b, self.scale)?
        };
        Ok(vec![y.add(added)?])
    }

    fn for_copy(&self, copier: &mut Copier) -> Result<Option<Box<dyn Wrapper>>> {
        Ok(Some(Box::new(self.copy_with(copier)?)))
    }
}
