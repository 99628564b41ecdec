//! Matches a rule's signature with the shapes of the inputs.

use itertools::Itertools;
use shardwise_tensor::{Error, Result, ensure, usage};
use smallvec::SmallVec;

use super::Rule;
use crate::DTensor;

/// What a dim of an operand stands for: a factor, or nothing but itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Label(u8);

impl Label {
    /// A `_`, or a dim of size 1 that is broadcast. Either must be whole.
    const ALONE: Label = Label(u8::MAX);

    pub fn factor(self) -> Option<usize> {
        (self != Self::ALONE).then_some(self.0 as usize)
    }
}

pub(super) type Labels = SmallVec<[Label; 16]>;

pub(super) struct BoundFactor {
    /// A dot for the dims of `...`.
    letter: u8,
    pub size: usize,
    pub whole: bool,
}

/// A rule's factors with their sizes. Those of `...` come first.
pub(super) struct Binding {
    pub factors: SmallVec<[BoundFactor; 6]>,
    /// The inputs, then the outputs.
    operands: SmallVec<[Labels; 4]>,
    inputs: usize,
}

/// One operand of a signature: whether it starts with `...`, and its letters.
fn term(text: &[u8]) -> (bool, &[u8]) {
    text.strip_prefix(b"...").map_or((false, text), |letters| (true, letters))
}

fn terms(text: &[u8]) -> impl Iterator<Item = (bool, &[u8])> + Clone {
    text.split(|&letter| letter == b',').map(term)
}

impl Binding {
    pub fn new(rule: &Rule, name: &str, inputs: &[&DTensor]) -> Result<Self> {
        let signature = rule.signature.as_bytes();
        let malformed = |why: &str| usage!("the rule {:?} of {name} {why}", rule.signature);
        let misfit = |why: String| -> Error {
            let operands = inputs.iter().map(|input| input.summary()).format(" and ");
            usage!("{name} can't take {operands}: {why}")
        };
        let arrow = signature.windows(2).position(|pair| pair == b"->");
        let arrow = arrow.ok_or_else(|| malformed("has no \"->\""))?;
        let (left, right) = (terms(&signature[..arrow]), terms(&signature[arrow + 2..]));
        if left.clone().count() != inputs.len() || rule.linear.iter().any(|&i| i >= inputs.len()) {
            return Err(malformed(&format!("is not for {} inputs", inputs.len())));
        }

        let mut factors = SmallVec::<[BoundFactor; 6]>::new();
        for ((dots, letters), input) in left.clone().zip(inputs) {
            let leading = input.ndim().checked_sub(letters.len()).filter(|&n| dots || n == 0);
            let leading = leading.ok_or_else(|| {
                let at_least = if dots { "at least " } else { "" };
                misfit(format!("{:?} should have {at_least}{} dims", input.shape(), letters.len()))
            })?;
            for _ in factors.len()..leading {
                factors.insert(0, BoundFactor { letter: b'.', size: 1, whole: false });
            }
            for (factor, &size) in
                factors.iter_mut().rev().zip(input.shape()[..leading].iter().rev())
            {
                if factor.size == 1 {
                    factor.size = size;
                } else if size != 1 && size != factor.size {
                    return Err(misfit(format!(
                        "sizes {} and {size} don't broadcast",
                        factor.size
                    )));
                }
            }
        }

        let dotted = factors.len();
        let mut binding = Self { factors, operands: SmallVec::new(), inputs: inputs.len() };
        for ((_, letters), input) in left.zip(inputs) {
            let (leading, named) = input.shape().split_at(input.ndim() - letters.len());
            let mut labels = Labels::new();
            for (factor, &size) in (dotted - leading.len()..).zip(leading) {
                let broadcast = size != binding.factors[factor].size;
                labels.push(if broadcast { Label::ALONE } else { Label(factor as u8) });
            }
            for (&letter, &size) in letters.iter().zip(named) {
                if letter == b'_' {
                    labels.push(Label::ALONE);
                    continue;
                } else if !letter.is_ascii_alphabetic() {
                    return Err(malformed("has something other than letters, _ and a leading ..."));
                }
                let factor = binding.find(letter.into()).unwrap_or_else(|| {
                    let whole = rule.whole.as_bytes().contains(&letter);
                    binding.factors.push(BoundFactor { letter, size, whole });
                    binding.factors.len() - 1
                });
                let bound = &mut binding.factors[factor];
                if bound.size != size {
                    return Err(misfit(format!(
                        "in {:?}, {} is both {} and {size}",
                        rule.signature,
                        char::from(letter),
                        bound.size
                    )));
                }
                // An axis can't cut two dims of one tensor.
                bound.whole |= labels.contains(&Label(factor as u8));
                labels.push(Label(factor as u8));
            }
            binding.operands.push(labels);
        }

        for (dots, letters) in right {
            let mut labels: Labels = (0..if dots { dotted as u8 } else { 0 }).map(Label).collect();
            for &letter in letters {
                let label = match binding.find(letter.into()) {
                    Some(factor) if !labels.contains(&Label(factor as u8)) => Label(factor as u8),
                    None if letter == b'_' => Label::ALONE,
                    _ => return Err(malformed("has an output letter that is new or repeated")),
                };
                labels.push(label);
            }
            binding.operands.push(labels);
        }
        let known = |letter| binding.find(letter).is_some();
        ensure!(
            rule.whole.chars().all(known),
            "{name} wants unknown factors {:?} whole",
            rule.whole
        );
        Ok(binding)
    }

    pub fn find(&self, letter: char) -> Option<usize> {
        let named = |factor: &BoundFactor| char::from(factor.letter) == letter && letter != '.';
        self.factors.iter().position(named)
    }

    pub fn inputs(&self) -> &[Labels] {
        &self.operands[..self.inputs]
    }

    pub fn outputs(&self) -> &[Labels] {
        &self.operands[self.inputs..]
    }
}
