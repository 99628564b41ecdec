//! Einstein summation, as a chain of matrix products.

use itertools::Itertools;
use shardwise_tensor::{Call, Result, ensure, usage};

use crate::DTensor;

/// A tensor with a label for each dim.
struct Labelled {
    tensor: DTensor,
    labels: Vec<char>,
}

impl DTensor {
    /// `torch.einsum`: `"bij,bjk->bik"` is a batched matrix product. Operands are combined from
    /// left to right. Without `->`, the result has the letters that occur once, in order.
    #[track_caller]
    pub fn einsum(equation: &str, operands: &[&DTensor]) -> Result<DTensor> {
        let _call = Call::enter("einsum");
        let (terms, output) =
            parse(equation, operands).map_err(|e| e.about(format!("{equation:?}")))?;
        let mut result: Option<Labelled> = None;
        for (index, (labels, &tensor)) in terms.iter().zip(operands).enumerate() {
            let later = |label: &char| {
                output.contains(label) || terms[index + 1..].concat().contains(label)
            };
            let next = Labelled { tensor: tensor.clone(), labels: labels.clone() }.diagonal()?;
            result = Some(match result {
                Some(so_far) => so_far.contract(next, later)?,
                None => next.keep(later)?,
            });
        }
        result.ok_or_else(|| usage!("einsum needs an operand"))?.arranged(&output)
    }
}

/// The labels of each operand and of the result. The dims of `...` get digits.
fn parse(equation: &str, operands: &[&DTensor]) -> Result<(Vec<Vec<char>>, Vec<char>)> {
    let equation: String = equation.split_whitespace().collect();
    let (left, right) = equation.split_once("->").map_or((&*equation, None), |(l, r)| (l, Some(r)));
    let terms = left.split(',').collect_vec();
    ensure!(
        terms.len() == operands.len(),
        "it has {} terms for {} operands",
        terms.len(),
        operands.len()
    );
    let labels = |term: &str, dots: usize| {
        let (before, after) = term.split_once("...").unwrap_or((term, ""));
        ensure!(
            before.chars().chain(after.chars()).all(|letter| letter.is_ascii_alphabetic()),
            "{term:?} should have only letters and one ..."
        );
        let dots = if term.contains("...") { dots as u8 } else { 0 };
        let digits = (0..dots).rev().map(|digit| char::from(b'0' + digit));
        Ok(before.chars().chain(digits).chain(after.chars()).collect_vec())
    };
    let mut inputs = Vec::new();
    for (term, operand) in terms.iter().zip(operands) {
        inputs.push(labels(term, (operand.ndim() + 3).saturating_sub(term.len()))?);
        ensure!(
            inputs[inputs.len() - 1].len() == operand.ndim(),
            "{term:?} doesn't fit {}",
            operand.summary()
        );
    }
    let counts = inputs.iter().flatten().copied().counts();
    let dots = counts.keys().filter(|label| !label.is_ascii_alphabetic()).count();
    let once = counts.iter().filter(|&(label, &count)| count == 1 && label.is_ascii_alphabetic());
    let implicit = format!("...{}", once.map(|(label, _)| label).sorted().format(""));
    let output = labels(right.unwrap_or(&implicit), dots)?;
    ensure!(
        output.iter().all_unique() && output.iter().all(|label| counts.contains_key(label)),
        "the result has a letter that is new or repeated"
    );
    Ok((inputs, output))
}

impl Labelled {
    fn dim(&self, label: char) -> Option<usize> {
        self.labels.iter().position(|&own| own == label)
    }

    fn size(&self, label: char) -> usize {
        self.dim(label).map_or(1, |dim| self.tensor.shape()[dim])
    }

    /// Takes the diagonal wherever a label is repeated.
    fn diagonal(mut self) -> Result<Self> {
        let repeated = |labels: &[char]| {
            (0..labels.len()).tuple_combinations().find(|&(a, b)| labels[a] == labels[b])
        };
        while let Some((first, second)) = repeated(&self.labels) {
            let (x, label) = (&self.tensor, self.labels.remove(second));
            ensure!(
                x.shape()[first] == x.shape()[second],
                "{label} has two sizes in {}",
                x.summary()
            );
            let position = |dim| DTensor::positions(&x.layout().reduced(), dim);
            let off = position(first)?.ne(position(second)?)?;
            self.tensor = x.masked_fill(&off, 0)?.sum(second as isize)?;
        }
        Ok(self)
    }

    /// Sums over the dims whose labels are not `wanted`.
    fn keep(self, wanted: impl Fn(&char) -> bool) -> Result<Self> {
        let summed = self
            .labels
            .iter()
            .positions(|label| !wanted(label))
            .map(|dim| dim as isize)
            .collect_vec();
        let tensor = if summed.is_empty() { self.tensor } else { self.tensor.sum(&summed[..])? };
        Ok(Self { tensor, labels: self.labels.into_iter().filter(wanted).collect() })
    }

    fn arranged(&self, order: &[char]) -> Result<DTensor> {
        self.tensor.permute(
            order.iter().filter_map(|&label| self.dim(label)).map(|d| d as isize).collect_vec(),
        )
    }

    /// As a batch of matrices, with the dims of `rows` merged and those of `columns`.
    fn matrices(&self, batch: &[char], rows: &[char], columns: &[char]) -> Result<DTensor> {
        let merged = [rows, columns].map(|labels| labels.iter().map(|&l| self.size(l)).product());
        let shape = batch.iter().map(|&label| self.size(label)).chain(merged).collect_vec();
        self.arranged(&[batch, rows, columns].concat())?.reshape(shape)
    }

    fn contract(self, other: Self, later: impl Fn(&char) -> bool) -> Result<Self> {
        // A label of size 1 broadcasts: the other side sums over it alone.
        let pairs = |label: &char, a: &Self, b: &Self| {
            b.dim(*label).is_some() && (a.size(*label) == 1) == (b.size(*label) == 1)
        };
        let shared =
            self.labels.iter().copied().filter(|label| pairs(label, &self, &other)).collect_vec();
        let needed = |label: &char| later(label) || shared.contains(label);
        let (a, b) = (self.keep(needed)?, other.keep(needed)?);
        let (both, rows): (Vec<char>, Vec<char>) =
            a.labels.iter().partition(|&&l| b.dim(l).is_some());
        let (batch, inner): (Vec<char>, Vec<char>) = both.into_iter().partition(&later);
        let columns =
            b.labels.iter().copied().filter(|&label| a.dim(label).is_none()).collect_vec();
        for &label in &inner {
            ensure!(
                a.size(label) == b.size(label),
                "{label} is both {} and {}",
                a.size(label),
                b.size(label)
            );
        }
        let product =
            a.matrices(&batch, &rows, &inner)?.matmul(&b.matrices(&batch, &inner, &columns)?)?;
        let sizes = rows.iter().map(|&l| a.size(l)).chain(columns.iter().map(|&l| b.size(l)));
        let shape = product.shape()[..batch.len()].iter().copied().chain(sizes).collect_vec();
        Ok(Self { tensor: product.reshape(shape)?, labels: [batch, rows, columns].concat() })
    }
}
