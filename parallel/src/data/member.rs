//! A parameter as part of a unit.

use std::sync::Arc;

use itertools::Itertools;
use shardwise_dtensor::{Layout, Placement};
use shardwise_tensor::Result;
use shardwise_tensor::context::{self, Guard};

use crate::Param;
use crate::param::Slot;
use crate::source::fingerprint;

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
    let paths = members.into_iter().map(|member| &member.path).collect_vec();
    let all = paths.iter().join(", ");
    context::subject(match paths[..] {
        [first, _, _, _, ..] => {
            let (more, mark) = (paths.len() - 1, fingerprint(all.bytes()) as u32);
            format!("{first} and {more} more (#{mark:08x})")
        }
        _ => all,
    })
}
