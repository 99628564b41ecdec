//! A mixture of experts.
//!
//! How many tokens an expert gets is known only at run time, and differs between ranks. Such ragged
//! tensors stay inside one `local_map`: `route` brings each token to its experts and back, and
//! `grouped` multiplies each expert's tokens by its weights.

mod grouped;
mod route;
mod style;

use std::borrow::Borrow;

use itertools::Itertools;
use shardwise_dtensor::seam::to_stage;
use shardwise_dtensor::{DTensor, Layout, Placement, local_map};
use shardwise_tensor::{Call, DType, Result, ensure};

use crate::weights::Packed;
use crate::{DeepCopy, Init, Module, Param, Scope, Weights};
use grouped::Stack;
use route::Route;

pub use style::{ExpertParallel, ExpertTensorParallel};

/// Gated feed-forward blocks, `w2(silu(w1 x) * w3 x)`, of which each token visits a few.
///
/// The weights are stacked: `w1` and `w3` are `[experts, inner, width]`, and `w2` is
/// `[experts, width, inner]`. No token is ever dropped. On the fake backend, where choices can't be
/// read, the tokens are taken to be spread evenly.
///
/// ```
/// # use shardwise_dtensor::DTensor;
/// # use shardwise_mesh::{DeviceMesh, launch};
/// # use shardwise_parallel::*;
/// launch(2, |world| {
///     let mesh = DeviceMesh::new(&world, [("ep", 2)])?;
///     let weights = Weights::random(&mesh, 0);
///     let router = Linear::without_bias(weights.at("router"), 8, 5)?;
///     let mut experts = Experts::new(weights.at("experts"), 5, 8, 16)?;
///     parallelize_module(&mut experts, &mesh, &Plan::new().with("", ExpertParallel::new()))?;
///
///     let x = DTensor::ones([7, 8], &mesh, "S(0)")?;
///     let (scores, choices) = router.forward(&x)?.topk(2, -1)?;
///     experts.forward(&x, &choices, &scores.softmax(-1)?)?.sum(..)?.backward()
/// })?;
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone, Debug, DeepCopy, Module)]
pub struct Experts {
    w1: Param,
    w2: Param,
    w3: Param,
    scope: Scope,
}

impl Experts {
    /// `count` experts. Files have `w1` whole, or as `0.w1.weight`, `1.w1.weight` and so on, and
    /// the others alike. Or they have `gate_up_proj`, in which each expert's `w3` follows its `w1`,
    /// and `w2` as `down_proj`. Random weights start as those of a [`Linear`](crate::Linear) do.
    #[track_caller]
    pub fn new(
        weights: impl Borrow<Weights>,
        count: usize,
        width: usize,
        inner: usize,
    ) -> Result<Self> {
        let (_call, weights) = (Call::enter("Experts::new"), weights.borrow());
        ensure!(count > 0, "a mixture needs at least one expert");
        let stack = |name: &str, packed: Packed, outputs: usize, inputs: usize| {
            let bound = (inputs.max(1) as f64).sqrt().recip();
            let init = Init::Uniform { low: -bound, high: bound };
            let slice = |at| format!("{at}.{name}.weight");
            weights.stack(name, slice, packed, [count, outputs, inputs], init)
        };
        let gate_up = |index| Packed { name: "gate_up_proj", index, count: 2 };
        Ok(Self {
            w1: stack("w1", gate_up(0), inner, width)?,
            w2: stack("w2", Packed { name: "down_proj", index: 0, count: 1 }, width, inner)?,
            w3: stack("w3", gate_up(1), inner, width)?,
            scope: Scope::built_in(weights),
        })
    }

    /// For tokens `[..., width]`, the sum of their chosen experts' outputs, each times its gate.
    /// `choices` (i64) and `gates` are `[..., k]`.
    #[track_caller]
    pub fn forward(&self, x: &DTensor, choices: &DTensor, gates: &DTensor) -> Result<DTensor> {
        let _call = Call::enter("Experts::forward");
        let mix = |[x, choices, gates]: [&DTensor; 3]| Ok([self.mix(x, choices, gates)?]);
        self.scope.run_many([x, choices, gates], mix).map(|[y]| y)
    }

    fn mix(&self, x: &DTensor, choices: &DTensor, gates: &DTensor) -> Result<DTensor> {
        let [w1, w2, w3] = [self.w1.get()?, self.w2.get()?, self.w3.get()?];
        let [_, _, width] = w1.sizes()?;
        let here = |input| to_stage(input, w1.mesh());
        let (x, choices, gates) = (&here(x)?, &here(choices)?, &here(gates)?);
        let tokens = x.shape().split_last().filter(|(last, _)| **last == width).map(|x| x.1);
        ensure!(
            tokens.is_some_and(|tokens| !tokens.is_empty())
                && tokens == choices.shape().split_last().map(|choices| choices.1)
                && choices.shape() == gates.shape()
                && choices.dtype() == DType::I64
                && [x, choices, gates].iter().all(|input| input.mesh() == w1.mesh()),
            "experts of width {width} need tokens [..., {width}] with i64 choices and gates of one \
             shape [..., k], all on their mesh, not {x:?}, {choices:?} and {gates:?}"
        );
        let (by_expert, by_feature) = (axes_cutting(&w1, 0), axes_cutting(&w1, 1));
        ensure!(
            w1.layout() == w3.layout()
                && *w2.layout() == *w1.detach().transpose(1, 2)?.layout()
                && axes_cutting(&w1, 2).is_empty(),
            "{w1:?}, {w2:?} and {w3:?} must be cut alike, by experts or by inner features"
        );

        // Ranks that hold different features of an expert need the same, whole tokens.
        let names = x.mesh().names();
        let whole = by_feature.iter().copied().chain(axes_cutting(x, x.ndim() - 1)).unique();
        let layout =
            x.layout().reduced().with(whole.map(|at| (&names[at], Placement::Replicate)))?;
        let beside = Layout::new(choices.shape(), x.mesh(), layout.placements())?;
        let x = x.to_layout(&layout)?;
        let x = if w1.dtype() == self.w1.dtype() { x } else { x.to_dtype(w1.dtype())? };
        let (choices, gates) = (choices.to_layout(&beside)?, gates.to_layout(&beside)?);

        let terms = layout.with(by_feature.iter().map(|&at| (&names[at], Placement::SUM)))?;
        let route = x
            .mesh()
            .coordinate()
            .map(|_| Route::new(&choices, w1.layout(), &by_expert))
            .transpose()?;
        local_map(&[&x, &gates, &w1, &w2, &w3], &terms, |pieces| {
            // A rank outside the mesh needs only the shape.
            let Some(route) = &route else { return Ok(pieces[0].clone()) };
            let (x, gates) = (&pieces[0], pieces[1].flatten(0, -2)?);
            let [w1, w2, w3] =
                [2, 3, 4].map(|at| Stack { piece: &pieces[at], counts: route.counts() });
            let rows = route.dispatch(&x.flatten(0, -2)?)?;
            let hidden = w1.apply(&rows)?.silu()?.mul(w3.apply(&rows)?)?;
            let [tokens, k] = gates.sizes()?;
            let outputs = route.combine(&w2.apply(&hidden)?)?.reshape([tokens, k, width])?;
            outputs.mul(gates.to_dtype(x.dtype())?.unsqueeze(-1)?)?.sum(1)?.reshape(x.shape())
        })
    }
}

/// The mesh axes that cut `dim` of `tensor`.
fn axes_cutting(tensor: &DTensor, dim: usize) -> Vec<usize> {
    let cuts =
        |on: &Placement| matches!(on, Placement::Shard(shard) if shard.dim() == dim as isize);
    tensor.placements().iter().positions(cuts).collect()
}
