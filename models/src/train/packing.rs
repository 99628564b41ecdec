//! A step's sequences as one batch.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use itertools::Itertools;
use shardwise_dtensor::DTensor;
use shardwise_mesh::seam::Exchange;
use shardwise_tensor::{Result, ensure};

use super::data::Source;
use crate::model::Batch;
use crate::parallelism::{batch_placements, context_ranks, data_ranks};
use crate::{Example, LanguageModel, positions};

/// The sequences of a step.
pub(super) struct Loaded {
    /// `None` if none has a target.
    pub batch: Option<Batch>,
    /// The inputs of the batch, without padding, and the targets that count.
    pub tokens: usize,
    pub targets: usize,
    /// How many sequences were cut short, and how many have no target.
    pub cut: usize,
    pub without_target: usize,
}

/// The sequences of at most `length` inputs that start at these `items`. All ranks must call it.
pub(super) fn load(
    model: &LanguageModel,
    source: Source,
    items: &[usize],
    length: usize,
) -> Result<Loaded> {
    let mut sequences = match source {
        Source::Tokens(_) => {
            items.iter().map(|&item| source.sequence(item, length)).try_collect()?
        }
        Source::Examples(_) => fetch(model, source, items, length)?,
    };
    let cut = sequences.iter().filter(|sequence| sequence.ids.len() > length + 1).count();
    sequences.iter_mut().for_each(|sequence| truncate(sequence, length + 1));
    sequences.retain(|sequence| sequence.targets() > 0);
    let are_full_rows =
        !source.has_examples() && sequences.iter().all(|row| row.ids.len() > length);
    let batch = (!sequences.is_empty()).then(|| match are_full_rows {
        true => batch(model, &sequences.iter().map(|row| vec![row]).collect_vec(), length, false),
        false => packed(model, &sequences),
    });
    Ok(Loaded {
        batch: batch.transpose()?,
        tokens: sequences.iter().map(inputs).sum(),
        targets: sequences.iter().map(Example::targets).sum(),
        cut,
        without_target: items.len() - sequences.len(),
    })
}

fn truncate(example: &mut Example, tokens: usize) {
    example.ids.truncate(tokens);
    example.labels.truncate(tokens);
}

/// The last token is only a target.
fn inputs(example: &Example) -> usize {
    example.ids.len() - 1
}

/// Each example is read and tokenized by one rank, and all get them all. One that is too long keeps a
/// token too many. A bad one is every rank's error.
fn fetch(
    model: &LanguageModel,
    source: Source,
    items: &[usize],
    length: usize,
) -> Result<Vec<Example>> {
    let team = Exchange::new(model.mesh().whole_group()?)?;
    let each = items.len().div_ceil(team.size());
    let own = items.iter().skip(team.index() * each).take(each);
    let words: Result<Vec<_>> =
        own.map(|&item| encode(model, source, item, length)).flatten_ok().collect();
    let lengths = team.all_gather(&[words.as_ref().map_or(usize::MAX, Vec::len)])?;
    let mut words = if lengths.contains(&usize::MAX) { team.agree(words) } else { words }?;
    let longest = lengths.iter().copied().fold(1, usize::max);
    words.resize(longest, 0);
    let (all, mut examples) = (team.all_gather(&words)?, Vec::new());
    for (words, length) in all.chunks(longest).zip(lengths) {
        let mut words = words[..length].iter();
        while let Some(&count) = words.next() {
            let (ids, labels) =
                words.by_ref().take(count).map(|&word| (word as u32, word as i64 >> 32)).unzip();
            examples.push(Example { ids, labels });
        }
    }
    Ok(examples)
}

/// An example as its length, and then a word for each token and its label.
fn encode(model: &LanguageModel, source: Source, item: usize, length: usize) -> Result<Vec<usize>> {
    let mut example = source.sequence(item, length)?;
    ensure!(
        example.ids.len() == example.labels.len(),
        "example {item} needs one label for each token"
    );
    truncate(&mut example, length + 2);
    example.check(model.config()).map_err(|error| error.about(format_args!("example {item}")))?;
    let words = example
        .ids
        .iter()
        .zip(example.labels)
        .map(|(&id, label)| id as usize | (label as usize) << 32);
    Ok([example.ids.len()].into_iter().chain(words).collect())
}

/// One row for each data rank and micro-batch, of about one length. Attention skips the keys of other
/// sequences, so a long row costs no more than several short ones.
fn packed(model: &LanguageModel, sequences: &[Example]) -> Result<Batch> {
    let count = data_ranks(model.mesh())
        .saturating_mul(model.pipeline().micro_batches())
        .min(sequences.len());
    let mut rows = vec![Vec::new(); count];
    let mut emptiest: BinaryHeap<_> = (0..count).map(|row| Reverse((0, row))).collect();
    for sequence in sequences.iter().sorted_by_key(|sequence| Reverse(inputs(sequence))) {
        if let Some(mut top) = emptiest.peek_mut() {
            let Reverse((filled, row)) = &mut *top;
            *filled += inputs(sequence);
            rows[*row].push(sequence);
        }
    }
    let longest = emptiest.into_iter().map(|Reverse((filled, _))| filled).fold(1, usize::max);
    batch(model, &rows, usual_length(longest), true)
}

/// The next of a few lengths, four to each doubling, so that steps have few shapes.
fn usual_length(least: usize) -> usize {
    least.next_multiple_of((least.next_power_of_two() / 8).max(16))
}

fn batch(
    model: &LanguageModel,
    rows: &[Vec<&Example>],
    length: usize,
    is_packed: bool,
) -> Result<Batch> {
    let padded = positions::padded(length, context_ranks(model.mesh()));
    let (is_packed, length) = (is_packed || padded > length, padded);
    let (mut ids, mut targets, mut positions) = (Vec::new(), Vec::new(), Vec::new());
    for (index, row) in rows.iter().enumerate() {
        for sequence in row {
            ids.extend(sequence.ids[..inputs(sequence)].iter().map(|&id| i64::from(id)));
            targets.extend(&sequence.labels[1..]);
            positions.extend(0..inputs(sequence) as i64);
        }
        let end = (index + 1) * length;
        ids.resize(end, 0);
        targets.resize(end, LanguageModel::IGNORED);
        positions.resize(end, -1);
    }
    let (shape, mesh) = ([rows.len(), length], model.mesh());
    let positions = is_packed
        .then(|| DTensor::from_vec(positions, shape, mesh, batch_placements(mesh, length)));
    Ok(Batch {
        inputs: model.batch(ids, shape)?,
        targets: model.batch(targets, shape)?,
        positions: positions.transpose()?,
    })
}
