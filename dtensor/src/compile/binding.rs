//! How a program meets the state of the moment: what it must find, and what it leaves.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use shardwise_tensor::seam::program::{Program, Recording, Run};
use shardwise_tensor::{Result, Scalar, Tensor};

use super::vote::Ballot;
use crate::DTensor;
use crate::origin::Origin;
use crate::state::{Fed, Form, Found, State, on_host};

pub(super) struct Binding {
    pub arguments: Vec<Form>,
    pub states: Vec<Found>,
    /// Each with what a step adds to it.
    pub numbers: Vec<(Fed, i64)>,
    /// The first of the program's outputs.
    pub results: Vec<Made>,
    /// In the order of their marks.
    pub changes: Vec<Left>,
}

/// An output of a program, but for its piece.
pub(super) struct Made {
    pub index: usize,
    pub form: Form,
    pub origin: Origin,
}

/// A state as the step leaves it.
pub(super) struct Left {
    /// Among the binding's states.
    pub place: usize,
    pub mark: usize,
    pub settings: u64,
    pub tensors: Vec<Made>,
}

/// What a replay starts from.
pub(super) struct Start {
    pub inputs: Vec<Tensor>,
    pub ballot: Ballot,
    /// The states that it changes, each with the origins that its tensors have now.
    changed: Vec<(Arc<dyn State>, Vec<Origin>)>,
}

impl Made {
    /// `run` tells it from what other runs made.
    fn tensor(&self, replay: &Run, run: u64) -> DTensor {
        let Self { index, form, origin } = self;
        DTensor::assemble(replay.output(*index), form.layout.clone(), form.dtype, origin.with(run))
    }
}

fn all<T>(a: &[T], b: &[T], are_alike: impl Fn(&T, &T) -> bool) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| are_alike(a, b))
}

impl Binding {
    /// Whether both found alike the states that both came to.
    pub fn begins_like(&self, other: &Self) -> bool {
        let theirs: HashMap<_, _> =
            other.states.iter().map(|found| (found.state.as_ptr().addr(), found)).collect();
        self.states.iter().all(|a| {
            theirs
                .get(&a.state.as_ptr().addr())
                .is_none_or(|b| (a.settings, &a.forms) == (b.settings, &b.forms))
        })
    }

    /// For bindings that [begin alike](Self::begins_like).
    pub fn is_like(&self, other: &Self) -> bool {
        let made = |a: &Made, b: &Made| a.form == b.form;
        let found = |a: &Found, b: &Found| Weak::ptr_eq(&a.state, &b.state) && a.inputs == b.inputs;
        let left = |a: &Left, b: &Left| {
            (a.place, a.settings) == (b.place, b.settings) && all(&a.tensors, &b.tensors, made)
        };
        all(&self.states, &other.states, found)
            && all(&self.numbers, &other.numbers, |a, b| {
                (a.0.id, a.0.input, a.1) == (b.0.id, b.0.input, b.1)
            })
            && all(&self.results, &other.results, made)
            && all(&self.changes, &other.changes, left)
    }

    /// What `program` would start from, unless anything is not as it was recorded. Nothing changes yet.
    pub fn start(&self, program: &Program, arguments: &[&DTensor]) -> Result<Option<Start>> {
        let count = self.arguments.len()
            + self.numbers.len()
            + self.states.iter().map(|it| it.inputs.len()).sum::<usize>();
        let (mut inputs, mut ballot, mut holds) =
            (Vec::with_capacity(count), Ballot::default(), program.is_current());
        let mut take = |inputs: &mut Vec<Tensor>, piece: Tensor, tensor: &DTensor| {
            ballot.add(tensor.mesh(), tensor.origin());
            let fits = program.takes(inputs.len(), &piece) && !tensor.origin().has_strays();
            inputs.push(piece);
            fits
        };
        for argument in arguments {
            holds &= take(&mut inputs, Recording::plain(argument.local_tensor())?, argument);
        }
        // Numbers lie among the states' tensors, in the order in which the step came to each.
        let (mut numbers, mut values) = (self.numbers.iter().peekable(), Vec::new());
        let mut feed = |inputs: &mut Vec<Tensor>| {
            while let Some((fed, added)) = numbers.next_if(|(fed, _)| fed.input == inputs.len()) {
                let Some(value) = fed.number.get().filter(|_| fed.number.has_room(*added)) else {
                    return Ok(false);
                };
                inputs.push(on_host(value)?);
                values.push((fed, value));
            }
            Result::Ok(true)
        };
        for Found { state, settings, forms, .. } in &self.states {
            holds = holds && feed(&mut inputs)?;
            let Some(state) =
                state.upgrade().filter(|it| holds && it.settings() == Some(*settings))
            else {
                return Ok(None);
            };
            let mut forms = forms.iter();
            state.visit(&mut |tensor| {
                holds &= forms.next().is_some_and(|form| form.is_of(tensor))
                    && take(&mut inputs, tensor.parts().piece.clone(), tensor);
            });
            holds &= forms.next().is_none();
        }
        if !(holds && feed(&mut inputs)?) {
            return Ok(None);
        }
        for (fed, value) in values {
            // Hosts may differ in the last bits of a schedule's cosine.
            let bits = if let Scalar::Int(whole) = value {
                whole
            } else {
                (value.to_f64() as f32).to_bits().into()
            };
            fed.shared_by.iter().for_each(|mesh| ballot.add(mesh, &Origin::default().with(bits)));
        }
        let changed = self.changes.iter().map(|left| {
            let (state, mut origins) = (self.states[left.place].state.upgrade()?, Vec::new());
            state.visit(&mut |tensor| origins.push(*tensor.origin()));
            Some((state, origins))
        });
        Ok(changed.collect::<Option<_>>().map(|changed| Start { inputs, ballot, changed }))
    }

    /// Has `replay` run from `start`, as the run with the number `run`. If that fails, a state whose last
    /// change it has not come to gets back the tensors that it gave.
    pub fn replay<'a>(
        &self,
        start: Start,
        run: u64,
        replay: impl FnOnce(Vec<Tensor>) -> Run<'a>,
    ) -> Result<Vec<DTensor>> {
        let Start { inputs, changed, .. } = start;
        changed.iter().for_each(|(state, _)| state.clear());
        let replay = replay(inputs);
        for (left, (state, origins)) in self.changes.iter().zip(changed) {
            if replay.has_passed(left.mark) {
                state.set(
                    left.tensors.iter().map(|made| made.tensor(&replay, run)).collect(),
                    left.settings,
                );
                continue;
            }
            let Found { settings, inputs, forms, .. } = &self.states[left.place];
            let old = |((index, form), origin): ((usize, &Form), Origin)| {
                DTensor::assemble(replay.input(index), form.layout.clone(), form.dtype, origin)
            };
            state.set(inputs.clone().zip(forms).zip(origins).map(old).collect(), *settings);
        }
        replay.outcome.clone()?;
        self.numbers.iter().for_each(|(fed, added)| fed.number.advance(*added));
        Ok(self.results.iter().map(|made| made.tensor(&replay, run)).collect())
    }
}
