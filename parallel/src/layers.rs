//! The layers. None of them knows how it is sharded.

use std::borrow::Borrow;
use std::fmt::Display;

use shardwise_dtensor::seam::Backward;
use shardwise_dtensor::{CrossEntropy, DTensor, Placement};
use shardwise_tensor::{Call, Result, context, ensure};

use crate::target::OutputGoal;
use crate::{DeepCopy, Init, LayerKind, Module, Param, Scope, Visitor, Weights};

/// `x @ weight.T + bias`, with a weight of shape `[outputs, inputs]`.
///
/// ```
/// # use shardwise_dtensor::DTensor;
/// # use shardwise_mesh::{DeviceMesh, World};
/// # use shardwise_parallel::{Linear, Weights};
/// # let mesh = DeviceMesh::new(&World::solo(), [("tp", 1)])?;
/// let head = Linear::new(Weights::random(&mesh, 0).at("head"), 8, 3)?;
/// assert_eq!(head.forward(&DTensor::ones([5, 8], &mesh, "R")?)?.shape(), [5, 3]);
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone, Debug, DeepCopy)]
pub struct Linear {
    weight: Param,
    bias: Option<Param>,
    scope: Scope,
}

impl Linear {
    /// With `weight` and `bias` from `weights`. Random ones are uniform within `±1/√inputs`.
    #[track_caller]
    pub fn new(weights: impl Borrow<Weights>, inputs: usize, outputs: usize) -> Result<Self> {
        let (_call, init) = (Call::enter("Linear::new"), Self::init(inputs));
        Self::with_init(weights, inputs, outputs, init, Some(init))
    }

    /// With only a `weight`.
    #[track_caller]
    pub fn without_bias(
        weights: impl Borrow<Weights>,
        inputs: usize,
        outputs: usize,
    ) -> Result<Self> {
        let _call = Call::enter("Linear::without_bias");
        Self::with_init(weights, inputs, outputs, Self::init(inputs), None)
    }

    /// With random weights that start from `weight` and `bias`. It has a bias if that is `Some`.
    #[track_caller]
    pub fn with_init(
        weights: impl Borrow<Weights>,
        inputs: usize,
        outputs: usize,
        weight: Init,
        bias: Option<Init>,
    ) -> Result<Self> {
        let (_call, weights) = (Call::enter("Linear::with_init"), weights.borrow());
        let weight = weights.param("weight", [outputs, inputs], weight)?;
        let bias = bias.map(|init| weights.param("bias", [outputs], init)).transpose()?;
        Self::from_params(weights, weight, bias)
    }

    /// With parameters that are at hand, such as an embedding's weight, to which it is then tied.
    /// `path` names it in recordings, and may be [`Weights`].
    #[track_caller]
    pub fn from_params(path: impl Display, weight: Param, bias: Option<Param>) -> Result<Self> {
        let _call = Call::enter("Linear::from_params");
        ensure!(weight.shape().len() == 2, "a Linear's weight has 2 dims, unlike {weight:?}");
        if let Some(bias) = &bias {
            ensure!(bias.shape() == &weight.shape()[..1], "{bias:?} is no bias for {weight:?}");
        }
        Ok(Self { weight, bias, scope: Scope::built_in(path) })
    }

    /// From `[..., inputs]` to `[..., outputs]`.
    #[track_caller]
    pub fn forward(&self, x: &DTensor) -> Result<DTensor> {
        let _call = Call::enter("Linear::forward");
        self.scope.run(x, |x| {
            let (x, weight) = operands(x, &self.weight)?;
            let y = x.linear(&weight)?;
            match &self.bias {
                Some(bias) => add_bias(&y, &bias.get()?),
                None => Ok(y),
            }
        })
    }

    /// The cross entropy of this layer's outputs, which are never all held if they are large. See
    /// [`DTensor::linear_cross_entropy`].
    ///
    /// A wrapper that does not [pass the outputs on](crate::Wrapper::passes_outputs) gets them all,
    /// as from [`forward`](Self::forward).
    #[track_caller]
    pub fn cross_entropy(
        &self,
        x: &DTensor,
        targets: &DTensor,
        options: &CrossEntropy,
    ) -> Result<DTensor> {
        let _call = Call::enter("Linear::cross_entropy");
        if !self.scope.passes_outputs() {
            return self.forward(x)?.cross_entropy_with(targets, options);
        }
        self.scope.run(x, |x| {
            let (x, weight) = operands(x, &self.weight)?;
            let bias = self.bias.as_ref().map(Param::get).transpose()?;
            x.linear_cross_entropy(&weight, bias.as_ref(), targets, options)
        })
    }

    /// The weight.
    pub fn weight(&self) -> &Param {
        &self.weight
    }

    /// The bias, if it has one.
    pub fn bias(&self) -> Option<&Param> {
        self.bias.as_ref()
    }

    pub(crate) fn init(inputs: usize) -> Init {
        let bound = (inputs.max(1) as f64).sqrt().recip();
        Init::Uniform { low: -bound, high: bound }
    }
}

impl Module for Linear {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.kind(LayerKind::Linear);
        visitor.child("weight", &self.weight);
        visitor.child("bias", &self.bias);
        visitor.child("scope", &self.scope);
    }
}

/// A table of shape `[rows, width]` in which ids are looked up.
#[derive(Clone, Debug, DeepCopy)]
pub struct Embedding {
    weight: Param,
    #[module(skip)]
    padding: Option<usize>,
    scope: Scope,
}

impl Embedding {
    /// With `weight` from `weights`. A random one is standard normal.
    #[track_caller]
    pub fn new(weights: impl Borrow<Weights>, rows: usize, width: usize) -> Result<Self> {
        let (_call, weights) = (Call::enter("Embedding::new"), weights.borrow());
        let init = Init::Normal { mean: 0.0, std: 1.0 };
        Self::from_param(weights, weights.param("weight", [rows, width], init)?)
    }

    /// With a table that is at hand. `path` names it in recordings, and may be [`Weights`].
    #[track_caller]
    pub fn from_param(path: impl Display, weight: Param) -> Result<Self> {
        let _call = Call::enter("Embedding::from_param");
        ensure!(weight.shape().len() == 2, "an Embedding's weight has 2 dims, unlike {weight:?}");
        Ok(Self { weight, padding: None, scope: Scope::built_in(path) })
    }

    /// The lookup gives `row` no gradient, as with PyTorch's `padding_idx`. The row keeps its
    /// values, and a layer that is tied to the table still trains it.
    #[track_caller]
    pub fn padding(self, row: usize) -> Result<Self> {
        let _call = Call::enter("Embedding::padding");
        ensure!(row < self.weight.shape()[0], "{:?} has no row {row} for padding", self.weight);
        Ok(Self { padding: Some(row), ..self })
    }

    /// From ids of shape `[...]` to `[..., width]`.
    #[track_caller]
    pub fn forward(&self, ids: &DTensor) -> Result<DTensor> {
        let _call = Call::enter("Embedding::forward");
        self.scope.run(ids, |ids| match self.padding {
            Some(row) => ids.embedding_with_padding(&self.weight.get()?, row),
            None => ids.embedding(&self.weight.get()?),
        })
    }

    /// The table.
    pub fn weight(&self) -> &Param {
        &self.weight
    }
}

impl Module for Embedding {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.kind(LayerKind::Embedding);
        visitor.child("weight", &self.weight);
        visitor.child("scope", &self.scope);
    }
}

/// Gives the last dim mean 0 and variance 1, then scales and shifts it.
#[derive(Clone, Debug, DeepCopy, Module)]
pub struct LayerNorm {
    weight: Param,
    bias: Param,
    #[module(skip)]
    eps: f64,
    scope: Scope,
}

impl LayerNorm {
    /// With `weight` and `bias` from `weights`. Fresh ones are ones and zeros.
    #[track_caller]
    pub fn new(weights: impl Borrow<Weights>, width: usize, eps: f64) -> Result<Self> {
        let (_call, weights) = (Call::enter("LayerNorm::new"), weights.borrow());
        let RmsNorm { weight, eps, scope, .. } = RmsNorm::new(weights, width, eps)?;
        Ok(Self { weight, bias: weights.param("bias", [width], Init::Zeros)?, eps, scope })
    }

    /// From `[..., width]` to the same.
    #[track_caller]
    pub fn forward(&self, x: &DTensor) -> Result<DTensor> {
        let _call = Call::enter("LayerNorm::forward");
        self.scope.run(x, |x| {
            let (x, weight) = operands(x, &self.weight)?;
            x.layer_norm(&weight, Some(&self.bias.get()?), self.eps)
        })
    }

    /// The scale.
    pub fn weight(&self) -> &Param {
        &self.weight
    }

    /// The shift.
    pub fn bias(&self) -> Option<&Param> {
        Some(&self.bias)
    }
}

/// Divides the last dim by its root mean square, then scales it.
#[derive(Clone, Debug, DeepCopy, Module)]
pub struct RmsNorm {
    weight: Param,
    #[module(skip)]
    is_zero_centered: bool,
    #[module(skip)]
    eps: f64,
    scope: Scope,
}

impl RmsNorm {
    /// With `weight` from `weights`. A fresh one is ones.
    #[track_caller]
    pub fn new(weights: impl Borrow<Weights>, width: usize, eps: f64) -> Result<Self> {
        let _call = Call::enter("RmsNorm::new");
        Self::of(weights.borrow(), width, eps, false)
    }

    /// One that scales by `1 + weight`, as Gemma's do. A fresh weight is zeros.
    #[track_caller]
    pub fn zero_centered(weights: impl Borrow<Weights>, width: usize, eps: f64) -> Result<Self> {
        let _call = Call::enter("RmsNorm::zero_centered");
        Self::of(weights.borrow(), width, eps, true)
    }

    fn of(weights: &Weights, width: usize, eps: f64, is_zero_centered: bool) -> Result<Self> {
        ensure!(
            eps.is_finite() && eps >= 0.0,
            "a norm's eps is a small positive number, not {eps}"
        );
        let weight = weights.param(
            "weight",
            [width],
            if is_zero_centered { Init::Zeros } else { Init::Ones },
        )?;
        Ok(Self { weight, is_zero_centered, eps, scope: Scope::built_in(weights) })
    }

    /// From `[..., width]` to the same.
    #[track_caller]
    pub fn forward(&self, x: &DTensor) -> Result<DTensor> {
        let _call = Call::enter("RmsNorm::forward");
        self.scope.run(x, |x| {
            let (x, weight) = operands(x, &self.weight)?;
            if !self.is_zero_centered {
                return x.rms_norm(&weight, self.eps);
            }
            // Beside the 1, half precision would keep little of a small weight.
            let wide = x.dtype().accumulator();
            let scale = weight.detach().to_dtype(wide)?.add(1)?;
            // Its gradient is the weight's, and stays pending to be reduced with the others.
            let backward = Backward::new(&[&weight]).keep_pending();
            let scale = backward.attach_one(scale, |gradient| Ok(vec![Some(gradient)]));
            x.to_dtype(wide)?.rms_norm(&scale, self.eps)?.to_dtype(x.dtype())
        })
    }

    /// The scale.
    pub fn weight(&self) -> &Param {
        &self.weight
    }
}

/// One device rounds a half-precision product before it adds the bias. So a pending one is reduced
/// first, straight to where it is bound; if that is pending too, the bias becomes a term.
fn add_bias(product: &DTensor, bias: &DTensor) -> Result<DTensor> {
    let is_wide = product.local_tensor().dtype() != product.dtype();
    let Some(goal) = is_wide.then(context::provided::<OutputGoal>).flatten() else {
        return product.add(bias);
    };
    let product = product.to_layout(&goal.0.for_layout(product.layout())?)?;
    let axes = product.mesh().names().iter().zip(product.placements());
    let pending = axes.filter(|(_, placement)| *placement == Placement::SUM);
    product.add(bias.to_layout(&bias.layout().with(pending)?)?)
}

/// The input and the weight. Where a weight computes in another dtype than it is stored in, the
/// input follows it, so that mixed precision needs no change to a model.
fn operands(x: &DTensor, param: &Param) -> Result<(DTensor, DTensor)> {
    let weight = param.get()?;
    let follows = weight.dtype() != param.dtype() && x.dtype().is_float();
    Ok((if follows { x.to_dtype(weight.dtype())? } else { x.clone() }, weight))
}
