//! Sharding rules as data, and the engine that applies them.
//!
//! `bind` matches a rule's signature with the inputs' shapes, and `choose` settles how each factor
//! is cut; `memo` keeps their answers. What comes out is [`Operands`]: pieces on which the local
//! kernel gives the right answer.

mod bind;
mod choose;
mod memo;

use std::ops::Range;
use std::sync::Arc;

use itertools::Itertools;
use shardwise_tensor::{Call, DType, Reduction, Result, Tensor, ensure};
use smallvec::SmallVec;

use crate::DTensor;
use crate::layout::{Dim, Layout};
use memo::{Decision, Output};

/// All that sharding needs to know of an operator: which dims belong together.
///
/// The signature reads like an einsum, with a letter for each factor:
///
/// | in the signature | meaning |
/// |---|---|
/// | a letter | dims with one letter have one size, and are cut alike |
/// | a letter that an output lacks | reduced over: if it is cut, that output is pending |
/// | `...` | leading dims, which broadcast |
/// | `_` | a dim that stays whole; in an output, of whatever size the kernel gives it |
///
/// ```
/// # use shardwise_dtensor::Rule;
/// const LINEAR: Rule = Rule::new("...i,oi->...o").linear_in_each(&[0, 1]);
/// const RMS_NORM: Rule = Rule::new("...d,d->...d").whole("d");
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Rule<'a> {
    signature: &'a str,
    whole: &'a str,
    reduction: Reduction,
    linear: &'a [usize],
    jointly: bool,
}

impl<'a> Rule<'a> {
    /// An operator with this signature that is linear in nothing.
    pub const fn new(signature: &'a str) -> Self {
        Self { signature, whole: "", reduction: Reduction::Sum, linear: &[], jointly: false }
    }

    /// The kernel needs all of these factors at once.
    #[must_use]
    pub const fn whole(self, factors: &'a str) -> Self {
        Self { whole: factors, ..self }
    }

    /// Factors that an output lacks are reduced with `reduction` rather than summed, and "linear"
    /// means that the operator commutes with it.
    #[must_use]
    pub const fn reduces_with(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }

    /// The operator is linear in each of these inputs while the others are held fixed, as a
    /// product is. One of them may stay pending on each axis.
    #[must_use]
    pub const fn linear_in_each(self, inputs: &'a [usize]) -> Self {
        Self { linear: inputs, jointly: false, ..self }
    }

    /// The operator is linear in these inputs taken together, as a sum is. They may all stay
    /// pending.
    #[must_use]
    pub const fn linear_in_all(self, inputs: &'a [usize]) -> Self {
        Self { linear: inputs, jointly: true, ..self }
    }

    /// Brings `inputs` into layouts that agree with this rule, in the cheapest way. `name` stands
    /// for the operator in errors and recordings.
    #[track_caller]
    pub fn align(&self, name: &'static str, inputs: &[&DTensor]) -> Result<Operands> {
        let _call = Call::enter(name);
        if let Some(sent) = DTensor::together(name, inputs)? {
            return self.align(name, &sent.iter().collect_vec());
        }
        let decision = memo::decide(self, name, inputs)?;
        let (Decision { binding, choice, agrees, .. }, mut aligned) = (&*decision, SmallVec::new());
        for (index, &input) in inputs.iter().enumerate() {
            aligned.push(match agrees {
                true => input.clone(),
                false => input.implied(&choice.input_layout(binding, index, input.layout()))?,
            });
        }
        Ok(Operands { name, inputs: aligned, decision, reduction: self.reduction, flops: 0 })
    }
}

/// An operator's inputs, aligned by its [`Rule`]. Run the kernel on the pieces, and hand what it
/// gives to [`output`](Self::output).
pub struct Operands {
    name: &'static str,
    inputs: SmallVec<[DTensor; 3]>,
    decision: Arc<Decision>,
    reduction: Reduction,
    flops: u128,
}

impl Operands {
    /// The aligned inputs. Save these for backward, so that it need not align them again.
    pub fn inputs(&self) -> &[DTensor] {
        &self.inputs
    }

    /// This rank's piece of an input.
    ///
    /// # Panics
    /// If the operator has no such input.
    pub fn piece(&self, input: usize) -> &Tensor {
        self.inputs[input].local_tensor()
    }

    /// The indices of a factor that this rank's pieces hold, for kernels that depend on position.
    pub fn held(&self, factor: char) -> Option<Vec<Range<usize>>> {
        let dim = &self.decision.choice.dims[self.decision.binding.find(factor)?];
        Some(dim.runs_at(self.inputs[0].layout().here()).into_vec())
    }

    /// Notes how many floating-point operations the kernel takes on this rank, for recordings.
    /// Matrix products and attention count their own.
    #[must_use]
    pub fn flops(self, flops: usize) -> Self {
        Self { flops: flops as u128, ..self }
    }

    /// The operator's result, given this rank's piece of it.
    pub fn output(&self, piece: Tensor) -> Result<DTensor> {
        let dtype = piece.dtype();
        self.output_as(piece, dtype)
    }

    /// [`output`](Self::output) for a piece that may be a term which is wider than `dtype`.
    pub(crate) fn output_as(&self, piece: Tensor, dtype: DType) -> Result<DTensor> {
        self.check_outputs(1)?;
        self.output_at(0, piece, dtype)
    }

    /// Whether the first output is pending.
    pub(crate) fn gives_terms(&self) -> bool {
        !self.decision.outputs[0].pending.is_empty()
    }

    /// [`output`](Self::output) for a rule with several outputs.
    pub fn outputs<const N: usize>(&self, pieces: [Tensor; N]) -> Result<[DTensor; N]> {
        self.check_outputs(N)?;
        let output = |(index, piece): (usize, Tensor)| {
            let dtype = piece.dtype();
            Result::Ok(self.output_at(index, piece, dtype)?.depending_on(index))
        };
        let mut all =
            pieces.into_iter().enumerate().map(output).collect::<Result<SmallVec<[_; 2]>>>()?;
        Ok(std::array::from_fn(|_| all.remove(0)))
    }

    #[inline]
    fn check_outputs(&self, given: usize) -> Result<()> {
        let (name, wanted) = (self.name, self.decision.outputs.len());
        ensure!(
            given == wanted,
            "the rule of {name} has {wanted} outputs, but its kernel gave {given}"
        );
        Ok(())
    }

    /// One output, whose `piece` is held to the rule.
    #[inline]
    fn output_at(&self, index: usize, piece: Tensor, dtype: DType) -> Result<DTensor> {
        let (Output { like, pending }, got) = (self.decision.outputs[index], piece.shape());
        let (layout, fits) = match like.map(|input| &self.inputs[input]) {
            Some(like) => (
                like.layout().with_pending(pending, self.reduction),
                like.local_tensor().shape().iter().eq(got),
            ),
            None => {
                let Decision { binding, choice, .. } = &*self.decision;
                let dims =
                    binding.outputs()[index].iter().enumerate().map(|(at, label)| {
                        match label.factor() {
                            Some(factor) => choice.dims[factor].clone(),
                            None => Dim::whole(got.get(at).copied().unwrap_or(1)),
                        }
                    });
                let layout = Layout::from_dims(
                    self.inputs[0].mesh(),
                    dims.collect(),
                    pending,
                    self.reduction,
                );
                let fits = layout
                    .dims()
                    .iter()
                    .map(|dim| dim.len_at(layout.here()))
                    .eq(got.iter().copied());
                (layout, fits)
            }
        };
        ensure!(
            fits,
            "the kernel of {} gave shape {got:?} for {}, where its rule says {:?}",
            self.name,
            self.inputs.iter().map(|input| input.summary()).format(" and "),
            layout.local_shape()
        );
        Ok(DTensor::result((piece, layout, dtype), self.name, &self.inputs, self.flops))
    }
}

/// One letter for each of `ndim` dims, for rules that are written at run time.
pub(crate) fn letters(ndim: usize) -> &'static str {
    &"abcdefghijklmnop"[..ndim]
}

/// [`letters`], with `letter` at `dim`.
pub(crate) fn letters_with(ndim: usize, dim: usize, letter: char) -> String {
    let all = letters(ndim);
    format!("{}{letter}{}", &all[..dim], &all[dim + 1..])
}
