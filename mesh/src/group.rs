//! Ranks that communicate together. The collectives themselves are in `collective`.

use std::fmt;
use std::sync::{Arc, OnceLock};

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use shardwise_tensor::{Result, ensure, usage};

use crate::World;
use crate::board::Channel;

/// An ordered set of ranks that issue the same collectives in the same order.
///
/// Making a group communicates nothing and involves nobody outside it. Each collective starts its
/// work and returns a [`Handle`](crate::Handle). Peers and roots are positions in the group, not
/// ranks of the world. Inputs may be strided, and are never changed.
///
/// ```
/// # use shardwise_mesh::{ReduceOp, launch};
/// # use shardwise_tensor::Tensor;
/// let sums = launch(3, |world| {
///     let mine = Tensor::from_vec(vec![world.rank() as f32], &[1])?;
///     world.all().all_reduce(&mine, ReduceOp::Sum)?.wait()?.to_vec::<f32>()
/// })?;
/// assert_eq!(sums, [[3.0]; 3]);
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone)]
pub struct Group {
    world: World,
    team: Arc<Team>,
}

/// What identifies a sequence of collectives, whatever its members call the group.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Members {
    pub ranks: Arc<[usize]>,
    /// Whether these are the messages from the first rank to the second.
    pub point_to_point: bool,
}

impl Members {
    /// `collective 17 of group "tp" [0, 1]`
    pub(crate) fn place(&self, number: u64, name: &str) -> String {
        match *self.ranks {
            [from, to] if self.point_to_point => {
                format!("message {number} from rank {from} to rank {to}")
            }
            _ => format!("collective {number} of group {name:?} [{}]", abridged(&self.ranks)),
        }
    }
}

/// One rank's view of a group. It holds no world, so that a world can hold one.
pub(crate) struct Team {
    pub members: Members,
    pub index: Option<usize>,
    pub name: Arc<str>,
    pub axes: Arc<[String]>,
    pub channel: OnceLock<Arc<Channel>>,
}

impl Team {
    pub(crate) fn new(rank: usize, ranks: Arc<[usize]>, name: &str, axes: Vec<String>) -> Self {
        Self {
            index: ranks.iter().position(|&member| member == rank),
            members: Members { ranks, point_to_point: false },
            name: name.into(),
            axes: axes.into(),
            channel: OnceLock::new(),
        }
    }

    pub(crate) fn position(&self) -> Result<usize> {
        self.index.ok_or_else(|| usage!("this rank is not a member of {self}"))
    }
}

impl Group {
    pub(crate) fn new(world: &World, team: Arc<Team>) -> Self {
        Self { world: world.clone(), team }
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.ranks().len()
    }

    /// This rank's position, if it is a member.
    pub fn index(&self) -> Option<usize> {
        self.team.index
    }

    /// The members' ranks in the world, by position.
    pub fn ranks(&self) -> &[usize] {
        &self.team.members.ranks
    }

    /// What errors and logs call it: its mesh axes joined by `+`, `"world"`, or `"ranks"`.
    pub fn name(&self) -> &str {
        &self.team.name
    }

    /// The world that it is part of.
    pub fn world(&self) -> &World {
        &self.world
    }

    pub(crate) fn team(&self) -> &Arc<Team> {
        &self.team
    }

    pub(crate) fn position(&self) -> Result<usize> {
        self.team.position()
    }

    pub(crate) fn check_member(&self, position: usize) -> Result<()> {
        let size = self.size();
        ensure!(
            position < size,
            "{self} has no member {position}: peers and roots are positions in 0..{size}"
        );
        Ok(())
    }

    /// The line from one member to another.
    pub(crate) fn pair(&self, from: usize, to: usize) -> Result<Arc<Team>> {
        self.check_member(from)?;
        self.check_member(to)?;
        ensure!(from != to, "member {to} of {self} cannot send to itself; use permute");
        let ranks = [self.ranks()[from], self.ranks()[to]];
        let axes = self.team.axes.to_vec();
        let mut pair = Team::new(self.world.rank(), ranks.into(), self.name(), axes);
        pair.members.point_to_point = true;
        Ok(Arc::new(pair))
    }
}

impl fmt::Display for Team {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "group {:?} [{}]", self.name, abridged(&self.members.ranks))
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.team.fmt(f)
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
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
