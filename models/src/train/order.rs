//! The order in which a run takes its data, and its place in it. Neither depends on the mesh.

use serde::{Deserialize, Serialize};
use shardwise_tensor::{Result, ensure};

use super::Train;
use super::data::Source;
use crate::lineage::mix;

/// How far a run has come. It counts items rather than steps, so it holds for any batch.
#[derive(Clone, Copy, Default)]
pub(super) struct Cursor {
    /// The epochs before this one.
    pub epoch: u64,
    /// The items of this epoch that are behind it.
    pub used: usize,
}

pub(super) struct Order<'a> {
    pub source: Source<'a>,
    /// The sequences of a step, and the items of a sequence.
    rows: usize,
    unit: usize,
    epochs: u64,
    seed: Option<u64>,
}

/// A [`Cursor`] as checkpoints store it, with what it relies on.
#[derive(Serialize, Deserialize)]
pub(super) struct Position {
    /// The items used in this epoch.
    tokens: usize,
    /// Of the items that it has relied on, so that other data is noticed, while more may be appended.
    crc32: u32,
    #[serde(default)]
    epoch: u64,
    #[serde(default)]
    of_records: bool,
    /// How many items it has relied on, if that is not those used in this epoch.
    #[serde(default)]
    relied_on: Option<usize>,
    /// The seed, and the items of a sequence.
    #[serde(default)]
    shuffle: Option<(u64, usize)>,
}

impl<'a> Order<'a> {
    pub fn new(options: &Train, source: Source<'a>) -> Self {
        let Train { rows, length, epochs, shuffle, .. } = *options;
        Self { source, rows, unit: source.unit(length), epochs, seed: shuffle }
    }

    /// The steps that the data has from `cursor` on.
    pub fn steps_left(&self, cursor: Cursor) -> u64 {
        match self.epochs.checked_sub(cursor.epoch + 1) {
            Some(later) => later
                .saturating_mul(self.steps_in_epoch(0))
                .saturating_add(self.steps_in_epoch(cursor.used)),
            None => 0,
        }
    }

    /// The last step of an epoch takes the examples that are left, but only a full batch of a stream.
    fn steps_in_epoch(&self, used: usize) -> u64 {
        let sequences = (self.source.len() - used) / self.unit;
        (if self.source.has_examples() {
            sequences.div_ceil(self.rows)
        } else {
            sequences / self.rows
        }) as u64
    }

    /// Moves `cursor` past a step, and gives the first item of each of its sequences.
    pub fn take(&self, cursor: &mut Cursor) -> Vec<usize> {
        if self.steps_in_epoch(cursor.used) == 0 {
            *cursor = Cursor { epoch: cursor.epoch + 1, used: 0 };
        }
        let (all, epoch) = (self.source.len(), cursor.epoch);
        let items =
            (cursor.used..all).step_by(self.unit).take(self.rows).map(|item| match self.seed {
                Some(seed) => {
                    shuffled(item / self.unit, all / self.unit, mix(mix(seed) ^ epoch)) * self.unit
                }
                None => item,
            });
        let items: Vec<_> = items.collect();
        cursor.used += items.len() * self.unit;
        items
    }

    pub fn position(&self, Cursor { epoch, used }: Cursor) -> Result<Position> {
        let relied_on = (epoch > 0 || self.seed.is_some()).then_some(self.source.len());
        Ok(Position {
            tokens: used,
            crc32: self.source.checksum(relied_on.unwrap_or(used))?,
            epoch,
            of_records: self.source.has_examples(),
            relied_on,
            shuffle: self.shuffle(),
        })
    }

    /// Where a run goes on that was saved at `position`, after `step`.
    pub fn cursor(&self, position: &Position, step: u64) -> Result<Cursor> {
        let &Position { tokens: used, epoch, relied_on, shuffle, .. } = position;
        let (items, count) = (self.source.items(), relied_on.unwrap_or(used));
        let is_sound = used <= count && epoch <= step && (epoch > 0 || step <= used as u64);
        ensure!(
            position.is_in(self.source)? && is_sound,
            "was trained on other data: these {items} don't start with its {count}{}; to train its weights \
             on new data, export them and start from the export",
            if self.source.has_examples() { ", or have another chat template" } else { "" }
        );
        let seed = |shuffle: Option<(u64, usize)>| {
            shuffle.map_or("none".into(), |(seed, _)| seed.to_string())
        };
        ensure!(
            seed(shuffle) == seed(self.shuffle()),
            "was trained with other options: its seed of shuffling is {}, not {} (Train::shuffle)",
            seed(shuffle),
            seed(self.shuffle())
        );
        ensure!(
            shuffle.is_none()
                || (shuffle, count) == (self.shuffle(), self.source.len())
                    && used.is_multiple_of(self.unit),
            "has shuffled {count} {items}, so it can't go on with more of them, or with rows of another length"
        );
        Ok(Cursor { epoch, used })
    }

    fn shuffle(&self) -> Option<(u64, usize)> {
        self.seed.map(|seed| (seed, self.unit))
    }
}

impl Position {
    pub fn is_in(&self, source: Source) -> Result<bool> {
        let count = self.relied_on.unwrap_or(self.tokens);
        Ok(self.of_records == source.has_examples()
            && count <= source.len()
            && source.checksum(count)? == self.crc32)
    }
}

/// Where a permutation of `0..count`, which `key` chooses, takes `index`. Nothing is stored, so a file
/// may have any number of records. Resumed runs rely on it, so it must never change.
///
/// This is a Feistel network over the next even power of two, applied until the result is in range.
fn shuffled(index: usize, count: usize, key: u64) -> usize {
    const ROUNDS: u64 = 8;
    let bits = count.next_power_of_two().ilog2().div_ceil(2).max(3);
    let (mask, mut at) = ((1 << bits) - 1, index as u64);
    loop {
        for round in 0..ROUNDS {
            let (left, right) = (at >> bits, at & mask);
            at = right << bits | (left ^ mix(mix(key ^ round) ^ right) & mask);
        }
        if at < count as u64 {
            return at as usize;
        }
    }
}

#[test]
fn a_shuffle_takes_each_index_once_and_never_changes() {
    for count in [1, 2, 7, 64, 65, 1000] {
        let mut all: Vec<_> = (0..count).map(|index| shuffled(index, count, 5)).collect();
        all.sort_unstable();
        assert!(all.into_iter().eq(0..count));
    }
    assert_eq!([0, 1, 2, 3].map(|index| shuffled(index, 1000, 5)), [544, 755, 18, 476]);
}
