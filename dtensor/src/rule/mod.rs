//! Sharding rules as data, and the engine that applies them.
//!
//! `bind` matches a rule's signature with the inputs' shapes, and `choose` settles how each factor
//! is cut. What comes out is [`Operands`]: pieces on which the local kernel gives the right answer.

mod bind;
mod choose;

use std::ops::Range;

use itertools::Itertools;
use shardwise_tensor::{Call, Reduction, Result, Tensor, ensure};
use smallvec::SmallVec;

use crate::DTensor;
use crate::layout::{Dim, DimList, Layout, cut_axes};
use bind::{Binding, Label};
use choose::Choice;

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
        DTensor::check_same_mesh(name, inputs)?;
        let binding = Binding::new(self, name, inputs)?;
        let choice = Choice::new(self, &binding, inputs);
        let align = |(index, input): (usize, &&DTensor)| {
            input.implied(&choice.input_layout(&binding, index, input.layout()))
        };
        let inputs = inputs.iter().enumerate().map(align).collect::<Result<_>>()?;
        Ok(Operands { name, inputs, binding, choice, reduction: self.reduction, flops: 0 })
    }
}

/// An operator's inputs, aligned by its [`Rule`]. Run the kernel on the pieces, and hand what it
/// gives to [`output`](Self::output).
pub struct Operands {
    name: &'static str,
    inputs: SmallVec<[DTensor; 3]>,
    binding: Binding,
    choice: Choice,
    reduction: Reduction,
    flops: u64,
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
        let dim = &self.choice.dims[self.binding.find(factor)?];
        Some(dim.runs_at(self.inputs[0].layout().here()).into_vec())
    }

    /// Notes how many floating-point operations the kernel takes on this rank, for recordings.
    #[must_use]
    pub fn flops(self, flops: usize) -> Self {
        Self { flops: flops as u64, ..self }
    }

    /// The operator's result, given this rank's piece of it.
    pub fn output(&self, piece: Tensor) -> Result<DTensor> {
        self.outputs([piece]).map(|[output]| output)
    }

    /// [`output`](Self::output) for a rule with several outputs.
    pub fn outputs<const N: usize>(&self, pieces: [Tensor; N]) -> Result<[DTensor; N]> {
        let (name, wanted) = (self.name, self.binding.outputs().len());
        ensure!(N == wanted, "the rule of {name} has {wanted} outputs, but its kernel gave {N}");
        let mut labels = self.binding.outputs().iter();
        let outputs = pieces.map(|piece| {
            let layout = self.layout_of(labels.next().map_or(&[], |labels| labels), &piece);
            DTensor::new(piece, layout)
        });
        for output in &outputs {
            let (got, wanted) = (output.local_tensor().shape(), output.layout().piece_shape());
            ensure!(
                got == &wanted[..],
                "the kernel of {name} gave shape {got:?} for {}, where its rule says {wanted:?}",
                self.inputs.iter().map(|input| input.summary()).format(" and ")
            );
            output.note(name, &self.inputs, self.flops);
        }
        Ok(outputs)
    }

    fn layout_of(&self, labels: &[Label], piece: &Tensor) -> Layout {
        let dim = |(index, label): (usize, &Label)| match label.factor() {
            Some(factor) => self.choice.dims[factor].clone(),
            None => Dim::whole(piece.shape().get(index).copied().unwrap_or(1)),
        };
        let dims: DimList = labels.iter().enumerate().map(dim).collect();
        let pending = self.choice.occupied() - cut_axes(&dims);
        let mut layouts = self.inputs.iter().map(DTensor::layout);
        let same = layouts.find(|layout| layout.dims() == &dims[..]);
        same.map(|layout| layout.with_pending(pending, self.reduction)).unwrap_or_else(|| {
            Layout::from_dims(self.inputs[0].mesh(), dims, pending, self.reduction)
        })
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
