//! New placements for some axes, whatever the others have.

use std::sync::Mutex;

use itertools::Itertools;
use shardwise_dtensor::{Layout, Placement};
use shardwise_tensor::Result;

use crate::lock;

/// New placements for some axes.
pub(crate) type Changes = Vec<(String, Placement)>;

/// Changes to a layout, with the last answer kept: a layer sees the same one token after token.
pub(crate) struct Target {
    changes: Changes,
    last: Mutex<Option<(Layout, Layout)>>,
}

impl Target {
    pub fn new(changes: Changes) -> Self {
        Self { changes, last: Mutex::new(None) }
    }

    pub fn for_layout(&self, layout: &Layout) -> Result<Layout> {
        let mut last = lock(&self.last);
        if let Some((_, to)) = last.as_ref().filter(|(from, _)| from == layout) {
            return Ok(to.clone());
        }
        let changes = || self.changes.iter().map(|(axis, to)| (axis, to.clone()));
        // Other axes may cut a dim in a way that these cannot go on from. Then they have to let go.
        let to =
            layout.with(changes()).or_else(|_| self.with_dims_whole(layout)?.with(changes()))?;
        Ok(last.insert((layout.clone(), to)).1.clone())
    }

    /// `layout` with no cut of the dims that the changes cut.
    fn with_dims_whole(&self, layout: &Layout) -> Result<Layout> {
        let dim_of = |placement: &Placement| match placement {
            Placement::Shard(shard) => {
                shard.dim().checked_rem_euclid(layout.shape().len() as isize)
            }
            _ => None,
        };
        let dims = self.changes.iter().filter_map(|(_, to)| dim_of(to)).collect_vec();
        let axes = layout.mesh().names().iter().zip(layout.placements());
        let cutting = axes.filter(|(_, on)| dim_of(on).is_some_and(|dim| dims.contains(&dim)));
        layout.with(cutting.map(|(axis, _)| (axis, Placement::Replicate)))
    }
}

/// While this is provided, it is where the pending output of the running layer is bound.
pub(crate) struct OutputGoal(pub Target);
