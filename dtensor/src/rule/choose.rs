//! Settles how each factor is cut, and which inputs stay pending.

use itertools::Itertools;
use shardwise_tensor::Reduction;
use smallvec::{SmallVec, smallvec};

use super::Rule;
use super::bind::{Binding, Label};
use crate::layout::{Axes, Dim, Layout, ORIGIN, cut_axes, elements_at};
use crate::plan::all_reduce_cost;
use crate::{DTensor, Redistribution};

type FactorDims = SmallVec<[Dim; 6]>;

pub(super) struct Choice {
    /// The cut of each factor.
    pub dims: FactorDims,
    /// The axes on which each input is pending when the kernel runs.
    pending: SmallVec<[Axes; 4]>,
    reduction: Reduction,
}

impl Choice {
    /// Takes the inputs as they are if slicing is all that it needs, else weighs the candidates.
    pub fn new(rule: &Rule, binding: &Binding, inputs: &[&DTensor]) -> Self {
        let problem = Problem { rule, binding, inputs };
        problem.as_given().unwrap_or_else(|| problem.cheapest())
    }

    /// The axes that cut a factor or carry a pending input. Those that don't cut an output leave
    /// it pending.
    pub fn occupied(&self) -> Axes {
        cut_axes(&self.dims) | self.pending.iter().copied().collect()
    }

    pub fn input_layout(&self, binding: &Binding, index: usize, given: &Layout) -> Layout {
        let wanted = binding.inputs()[index].iter().zip(given.dims()).map(|(label, dim)| {
            label.factor().map_or(Dim::whole(dim.size()), |factor| self.dims[factor].clone())
        });
        let fits = |(label, dim): (&Label, &Dim)| {
            label.factor().map_or(dim.is_whole(), |factor| self.dims[factor] == *dim)
        };
        if binding.inputs()[index].iter().zip(given.dims()).all(fits) {
            return given.with_pending(self.pending[index], self.reduction);
        }
        Layout::from_dims(given.mesh(), wanted.collect(), self.pending[index], self.reduction)
    }
}

struct Problem<'a> {
    rule: &'a Rule<'a>,
    binding: &'a Binding,
    inputs: &'a [&'a DTensor],
}

impl Problem<'_> {
    /// Each cut dim of each input, with its factor.
    fn cut_dims(&self) -> impl Iterator<Item = (Option<usize>, &Dim)> {
        let inputs = self.binding.inputs().iter().zip(self.inputs);
        let dims = inputs.flat_map(|(labels, input)| labels.iter().zip(input.layout().dims()));
        dims.filter(|(_, dim)| !dim.is_whole()).map(|(label, dim)| (label.factor(), dim))
    }

    fn all_whole(&self) -> FactorDims {
        self.binding.factors.iter().map(|factor| Dim::whole(factor.size)).collect()
    }

    fn as_given(&self) -> Option<Choice> {
        let (mut dims, mut used) = (self.all_whole(), Axes::NONE);
        for (factor, dim) in self.cut_dims() {
            let factor = factor.filter(|&factor| !self.binding.factors[factor].whole)?;
            if dims[factor] != *dim {
                if !dims[factor].is_whole() || used.meets(dim.axes()) {
                    return None;
                }
                (dims[factor], used) = (dim.clone(), used | dim.axes());
            }
        }
        let choice = self.choice(dims, true);
        // An input that stays pending makes the output pending: a poor trade if that is larger.
        let stays = |(input, kept): (&&DTensor, &Axes)| {
            let pending = input.layout().pending_axes();
            pending.is_empty()
                || (pending - *kept).is_empty()
                    && self.output_elements(&choice) <= elements_at(input.layout().dims(), &ORIGIN)
        };
        self.inputs.iter().zip(&choice.pending).all(stays).then_some(choice)
    }

    fn cheapest(&self) -> Choice {
        let mut candidates = vec![self.all_whole()];
        for (index, _) in self.binding.factors.iter().enumerate().filter(|(_, f)| !f.whole) {
            let given = self.cut_dims().filter(|(factor, _)| *factor == Some(index));
            let cuts = given.flat_map(|(_, dim)| dim.coarsenings()).unique().collect_vec();
            if cuts.is_empty() {
                continue;
            }
            let extend = |(dims, cut): (&FactorDims, &Dim)| {
                let mut dims = (!cut_axes(dims).meets(cut.axes())).then(|| dims.clone())?;
                dims[index] = cut.clone();
                Some(dims)
            };
            // Among equal costs the first wins, so the finest cuts come first: they share the work.
            let cuts = cuts.iter().sorted_by_key(|cut| cut.is_whole());
            candidates = candidates.iter().cartesian_product(cuts).filter_map(extend).collect();
        }
        let any_pending = self.inputs.iter().any(|input| input.layout().is_pending());
        let lazy: &[bool] = if any_pending { &[true, false] } else { &[false] };
        let choices = candidates.into_iter().cartesian_product(lazy);
        let best =
            choices.map(|(dims, &lazy)| self.choice(dims, lazy)).min_by_key(|c| self.cost(c));
        best.unwrap_or_else(|| self.choice(self.all_whole(), false))
    }

    /// If `lazy`, inputs stay pending wherever the rule allows it.
    fn choice(&self, dims: FactorDims, lazy: bool) -> Choice {
        let Rule { linear, jointly, reduction, .. } = *self.rule;
        let mut pending: SmallVec<[Axes; 4]> = smallvec![Axes::NONE; self.inputs.len()];
        let (cut, mut kept) = (cut_axes(&dims), Axes::NONE);
        for &index in linear.iter().filter(|_| lazy) {
            let input = self.inputs[index];
            if input.layout().reduction() == reduction && !input.is_widened() {
                pending[index] = input.layout().pending_axes() - cut - kept;
                kept |= pending[index];
            }
        }
        // A widened input has to be rounded, and so reduced, before any kernel sees it.
        if jointly {
            let kept =
                if linear.iter().any(|&i| self.inputs[i].is_widened()) { Axes::NONE } else { kept };
            linear.iter().for_each(|&index| pending[index] = kept);
        }
        Choice { dims, pending, reduction }
    }

    fn output_elements(&self, choice: &Choice) -> usize {
        let length = |label: &Label| label.factor().map_or(1, |f| choice.dims[f].len_at(&ORIGIN));
        let outputs = self.binding.outputs().iter();
        outputs
            .map(|labels| labels.iter().map(length).fold(1, usize::saturating_mul))
            .max()
            .unwrap_or(0)
    }

    /// The elements that move now or will have to for a pending output, then the collectives now.
    fn cost(&self, choice: &Choice) -> (usize, usize) {
        let (mut elements, mut collectives) = (0, 0);
        for (index, input) in self.inputs.iter().enumerate() {
            let wanted = choice.input_layout(self.binding, index, input.layout());
            let plan = Redistribution::between(input.layout(), &wanted);
            if plan.communicates() {
                (elements, collectives) = (elements + plan.cost(), collectives + 1);
            }
        }
        let kept = self.binding.outputs()[0].iter().filter_map(|label| label.factor());
        let pending = choice.occupied() - kept.map(|factor| choice.dims[factor].axes()).collect();
        let ranks = pending.ranks(self.inputs[0].mesh().sizes());
        let later = all_reduce_cost(ranks, self.output_elements(choice));
        (elements.saturating_add(later), collectives)
    }
}
