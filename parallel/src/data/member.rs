//! A parameter as part of a unit.

use std::sync::Arc;

use shardwise_dtensor::{Layout, Placement};
use shardwise_tensor::Result;
use shardwise_tensor::context::Guard;

use crate::param::Slot;
use crate::{Param, naming};

pub(super) struct Member {
    path: String,
    pub slot: Arc<Slot>,
    /// The axes on which it is cut while stored and whole while used.
    pub axes: Vec<String>,
}

impl Member {
    pub fn new(path: &str, param: &Param, axes: Vec<String>) -> Self {
        let path = if path.is_empty() { param.name() } else { path };
        Self { path: path.to_owned(), slot: param.slot().clone(), axes }
    }

    /// The same place for another parameter.
    pub fn taken_by(&self, param: &Param) -> Self {
        Self::new(&self.path, param, self.axes.clone())
    }

    /// The layout in which it is used, given that in which it is stored.
    pub fn gathered(&self, stored: &Layout) -> Result<Layout> {
        stored.with(self.axes.iter().map(|axis| (axis, Placement::Replicate)))
    }
}

/// Says that the collectives which follow are for `members`. Ranks that took different branches
/// then get a mismatch, and never the sum of one parameter's gradient with another's.
pub(super) fn subject<'a>(
    members: impl IntoIterator<Item = &'a Member>,
) -> Guard<Option<Arc<str>>> {
    naming::subject(members.into_iter().map(|member| &member.path[..]))
}
