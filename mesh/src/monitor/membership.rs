//! One rank's place in a group, and in one of its collectives.

use std::fmt;
use std::sync::{Arc, OnceLock};

use shardwise_tensor::{Result, usage};

use super::sequence::{Post, Round, Sequence};
use crate::collective::Signature;
use crate::members::{Members, abridged};

/// One rank's view of a group. It holds no world, so that a world can hold one.
pub(crate) struct Membership {
    pub members: Members,
    /// The rank's position, if it is a member.
    pub index: Option<usize>,
    pub name: Arc<str>,
    pub axes: Arc<[String]>,
    /// Set at its first call.
    pub(super) sequence: OnceLock<Arc<Sequence>>,
}

impl Membership {
    pub fn new(rank: usize, members: Members, name: Arc<str>, axes: Arc<[String]>) -> Arc<Self> {
        let index = members.ranks.iter().position(|&member| member == rank);
        Arc::new(Self { members, index, name, axes, sequence: OnceLock::new() })
    }

    pub fn position(&self) -> Result<usize> {
        self.index.ok_or_else(|| usage!("this rank is not a member of {self}"))
    }
}

impl fmt::Display for Membership {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "group {:?} [{}]", self.name, abridged(&self.members.ranks))
    }
}

/// A call that a rank has posted.
///
/// It reaches its sequence through the rank's own membership, so that threads do not contend for
/// one count of references.
#[derive(Clone)]
pub(super) struct Posted {
    pub group: Arc<Membership>,
    pub round: Arc<Round>,
    /// The rank's position.
    pub index: usize,
}

impl Posted {
    #[inline]
    pub fn sequence(&self) -> &Arc<Sequence> {
        self.group.sequence.get().expect("a group that was posted in has a sequence")
    }

    pub fn members(&self) -> &Members {
        &self.group.members
    }

    pub fn rank(&self) -> usize {
        self.members().ranks[self.index]
    }

    #[inline]
    pub fn post_of(&self, member: usize) -> &Post {
        self.round.post(self.sequence().slot(member))
    }

    #[inline]
    pub fn signature(&self) -> &Arc<Signature> {
        &self.post_of(self.index).signature
    }

    pub fn place(&self) -> String {
        self.sequence().place(&self.round)
    }

    /// The verdict as an error, if there is one.
    #[inline]
    pub fn outcome(&self) -> Option<Result<()>> {
        self.round.verdict().map(|verdict| verdict.map_err(|fault| fault.to_error()))
    }
}
