//! Remembers the engine's recent decisions, since a model asks the same questions over and over.
//!
//! Each thread has a fixed number of slots, and a new decision replaces what its slot held. A
//! decision depends on a mesh only through its sizes, so no mesh or world is kept alive.

use std::cell::RefCell;
use std::sync::Arc;

use shardwise_tensor::{Reduction, Result};
use smallvec::SmallVec;

use super::Rule;
use super::bind::{Binding, Labels};
use super::choose::Choice;
use crate::DTensor;
use crate::layout::{Axes, DimList, Layout};

const SLOT_BITS: u32 = 8;

// It is asked for every operator, which is too often for a lock, and changes no result.
thread_local! {
    static SLOTS: RefCell<[Option<Arc<Decision>>; 1 << SLOT_BITS]> =
        const { RefCell::new([const { None }; _]) };
}

/// How a rule applies to inputs that are laid out in one way.
pub(super) struct Decision {
    pub binding: Binding,
    pub choice: Choice,
    /// Whether the inputs are taken as they are.
    pub agrees: bool,
    pub outputs: SmallVec<[Output; 2]>,
    question: Question,
}

/// How an output is laid out.
#[derive(Clone, Copy)]
pub(super) struct Output {
    /// An input that, once aligned, has the same dims. Sharing its layout saves making one, and makes later
    /// comparisons quick.
    pub like: Option<usize>,
    pub pending: Axes,
}

/// All that a decision depends on.
struct Question {
    signature: String,
    whole: String,
    linear: Vec<usize>,
    jointly: bool,
    reduction: Reduction,
    mesh: Vec<usize>,
    inputs: Vec<(DimList, Pending)>,
}

/// The axes, the reduction, and whether the terms are wider than the tensor's dtype.
type Pending = (Axes, Reduction, bool);

fn pending(input: &DTensor) -> Pending {
    (input.layout().pending_axes(), input.layout().reduction(), input.is_widened())
}

/// `inputs` must share a mesh.
pub(super) fn decide(rule: &Rule, name: &str, inputs: &[&DTensor]) -> Result<Arc<Decision>> {
    SLOTS.with_borrow_mut(|slots| match &mut slots[slot(rule, inputs)] {
        Some(decision) if decision.question.is(rule, inputs) => Ok(decision.clone()),
        slot => Ok(slot.insert(Decision::new(rule, name, inputs)?).clone()),
    })
}

fn slot(rule: &Rule, inputs: &[&DTensor]) -> usize {
    let mix = |hash: u64, word: usize| (hash ^ word as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let letters = rule.signature.bytes().map(usize::from).sum::<usize>();
    let mut hash = mix(0, letters << 8 | rule.linear.len() << 1 | usize::from(rule.jointly));
    for layout in inputs.iter().map(|input| input.layout()) {
        hash = layout.dims().iter().fold(mix(hash, layout.is_pending().into()), |hash, dim| {
            mix(hash, dim.size() << 1 | usize::from(dim.is_whole()))
        });
    }
    (hash >> (u64::BITS - SLOT_BITS)) as usize
}

impl Decision {
    #[cold]
    fn new(rule: &Rule, name: &str, inputs: &[&DTensor]) -> Result<Arc<Self>> {
        let binding = Binding::new(rule, name, inputs)?;
        let choice = Choice::new(rule, &binding, inputs);
        let given = || inputs.iter().map(|input| input.layout());
        let aligned = |(at, given)| choice.input_layout(&binding, at, given);
        let aligned: Vec<_> = given().enumerate().map(aligned).collect();
        let Rule { signature, whole, reduction, linear, jointly } = *rule;
        let output = |labels: &Labels| {
            let dims = labels.iter().map(|label| Some(&choice.dims[label.factor()?]));
            let is_like = |layout: &Layout| {
                dims.clone().map(Option::<&_>::cloned).eq(layout.dims().iter().cloned().map(Some))
            };
            let cut = dims.clone().flatten().map(|dim| dim.axes()).collect();
            Output { like: aligned.iter().position(is_like), pending: choice.occupied() - cut }
        };
        let (agrees, outputs) =
            (given().eq(&aligned), binding.outputs().iter().map(output).collect());
        let question = Question {
            signature: signature.into(),
            whole: whole.into(),
            linear: linear.into(),
            jointly,
            reduction,
            mesh: inputs[0].mesh().sizes().into(),
            inputs: inputs.iter().map(|x| (x.layout().dims().into(), pending(x))).collect(),
        };
        Ok(Arc::new(Self { binding, choice, agrees, outputs, question }))
    }
}

impl Question {
    fn is(&self, rule: &Rule, inputs: &[&DTensor]) -> bool {
        let Rule { signature, whole, reduction, linear, jointly } = *rule;
        let same = |((dims, state), input): (&(DimList, Pending), &&DTensor)| {
            dims[..] == *input.layout().dims() && *state == pending(input)
        };
        // Iterators compare inline, where slices this short would pay for a call to `memcmp`.
        self.signature == signature
            && self.whole.bytes().eq(whole.bytes())
            && self.linear.iter().eq(linear)
            && (self.jointly, self.reduction, self.inputs.len())
                == (jointly, reduction, inputs.len())
            && self.mesh.iter().eq(inputs[0].mesh().sizes())
            && self.inputs.iter().zip(inputs).all(same)
    }
}
