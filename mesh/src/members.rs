//! Lists of ranks: the members of a group, and how reports name them.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use shardwise_tensor::{Result, ensure, usage};

/// The most ranks that a world or a mesh can have.
pub const MAX_RANKS: usize = 1 << 20;

/// What identifies a sequence of collectives, whatever its members call the group.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Members {
    pub ranks: Arc<[usize]>,
    /// Whether these are the messages from the first rank to the second.
    pub point_to_point: bool,
    id: GroupId,
}

/// Stands for [`Members`] between processes, and is as short for any number of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct GroupId(u64);

impl Members {
    pub fn new(ranks: Arc<[usize]>, point_to_point: bool) -> Self {
        Self { id: GroupId(fingerprint((&ranks, point_to_point))), ranks, point_to_point }
    }

    pub fn id(&self) -> GroupId {
        self.id
    }

    /// `collective 17 of group "tp" [0, 1]`
    pub fn place(&self, number: u64, name: &str) -> String {
        match *self.ranks {
            [from, to] if self.point_to_point => {
                format!("message {number} from rank {from} to rank {to}")
            }
            _ => format!("collective {number} of group {name:?} [{}]", abridged(&self.ranks)),
        }
    }
}

impl Hash for Members {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

pub(crate) fn check_size(size: usize) -> Result<()> {
    ensure!((1..=MAX_RANKS).contains(&size), "a world has 1 to {MAX_RANKS} ranks, not {size}");
    Ok(())
}

/// Checks that `ranks` are different ranks of a world of `size`.
pub(crate) fn check_ranks(ranks: &[usize], size: usize) -> Result<()> {
    for &rank in ranks {
        ensure!(rank < size, "there is no rank {rank} in a world of {size} (ranks count from 0)");
    }
    match ranks.iter().duplicates().next() {
        Some(rank) => Err(usage!("rank {rank} is listed twice")),
        None => Ok(()),
    }
}

/// A hash that is the same in every process of one build, and takes a few cycles a word.
pub(crate) fn fingerprint(value: impl Hash) -> u64 {
    foldhash::quality::FixedState::default().hash_one(value)
}

/// `0, 1, 2`, with the middle of a long list left out.
pub(crate) fn abridged(ranks: &[usize]) -> String {
    match ranks {
        [.., last] if ranks.len() > 16 => {
            format!("{}, .. {last} ({} ranks)", ranks[..4].iter().format(", "), ranks.len())
        }
        _ => ranks.iter().join(", "),
    }
}

/// `rank 3` or `ranks 0, 2`.
pub(crate) fn name_ranks(ranks: &[usize]) -> String {
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, abridged(ranks))
}
