//! Ranks that communicate together. The collectives themselves are in `calls`.

use std::fmt;
use std::sync::Arc;

use shardwise_tensor::{Call, Result, ensure};

use super::rank::World;
use crate::members::{Members, check_ranks};
use crate::monitor::Membership;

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
    membership: Arc<Membership>,
}

impl World {
    /// The group of `ranks`, in that order. This rank need not be one of them.
    #[track_caller]
    pub fn group(&self, ranks: &[usize]) -> Result<Group> {
        let _call = Call::enter("World::group");
        ensure!(!ranks.is_empty(), "a group needs at least one rank");
        check_ranks(ranks, self.size())?;
        let members = Members::new(ranks.into(), false);
        Ok(Group::new(self, Membership::new(self.rank(), members, "ranks".into(), Arc::default())))
    }

    /// The group of all ranks.
    pub fn all(&self) -> Group {
        Group::new(self, self.everyone().clone())
    }
}

impl Group {
    pub(crate) fn new(world: &World, membership: Arc<Membership>) -> Self {
        Self { world: world.clone(), membership }
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.ranks().len()
    }

    /// This rank's position, if it is a member.
    pub fn index(&self) -> Option<usize> {
        self.membership.index
    }

    /// The members' ranks in the world, by position.
    pub fn ranks(&self) -> &[usize] {
        &self.membership.members.ranks
    }

    /// What errors and logs call it: its mesh axes joined by `+`, `"world"`, or `"ranks"`.
    pub fn name(&self) -> &str {
        &self.membership.name
    }

    /// The world that it is part of.
    pub fn world(&self) -> &World {
        &self.world
    }

    pub(super) fn membership(&self) -> &Arc<Membership> {
        &self.membership
    }

    pub(crate) fn position(&self) -> Result<usize> {
        self.membership.position()
    }

    pub(super) fn check_member(&self, position: usize) -> Result<()> {
        let size = self.size();
        ensure!(
            position < size,
            "{self} has no member {position}: peers and roots are positions in 0..{size}"
        );
        Ok(())
    }

    /// The line from one member to another.
    pub(super) fn pair(&self, from: usize, to: usize) -> Result<Arc<Membership>> {
        self.check_member(from)?;
        self.check_member(to)?;
        ensure!(from != to, "member {to} of {self} cannot send to itself; use permute");
        let members = Members::new([self.ranks()[from], self.ranks()[to]].into(), true);
        let Membership { name, axes, .. } = &*self.membership;
        Ok(Membership::new(self.world.rank(), members, name.clone(), axes.clone()))
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.membership.fmt(f)
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
