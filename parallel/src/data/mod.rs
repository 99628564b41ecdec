//! Data parallelism: the batch is cut along some axes, so gradients come out pending on them.
//!
//! Nothing here is needed for the right answer, which a pending gradient already holds. It decides
//! when sums are carried out, and where weights are kept in between. Parameters are grouped into
//! units that communicate as one: the buckets of `replicate`, or the modules of `fully_shard`.
//!
//! | module | job |
//! |---|---|
//! | `replicate`, `shard` | form the units |
//! | `unit` | what happens on entering, using and leaving one, in forward and backward |
//! | `member`, `gather`, `order` | its parameters, their whole weights, and which unit's to fetch next |
//! | `reduce` | its gradients |
//!
//! What a rank sends depends only on the calls that it made, never on when a tensor was dropped or
//! on a value, so ranks stay in step and the fake backend plays the same schedule.

mod gather;
mod member;
mod order;
mod reduce;
mod replicate;
mod shard;
mod unit;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use itertools::Itertools;
use shardwise_dtensor::Layout;
use shardwise_tensor::{Call, Result, ensure};

use crate::Param;
use crate::module::Tree;
use reduce::Reducer;

pub(crate) use reduce::HeldBack;
pub use replicate::{ReplicateOptions, replicate, replicate_with};
pub use shard::{FullyShard, fully_shard};

/// Controls the gradient reductions of a module that went through [`replicate`] or
/// [`fully_shard`]. The module works the same if this is dropped.
#[derive(Clone)]
pub struct DataParallel(Arc<Reducer>);

impl DataParallel {
    /// Runs `body`, in which backward calls add to the gradients without reducing them. The next
    /// backward outside it reduces the total.
    ///
    /// Under [`fully_shard`] each rank holds whole gradients until then.
    pub fn no_sync<T>(&self, body: impl FnOnce() -> T) -> T {
        let _paused = self.0.pause();
        body()
    }

    /// Fails if the last backward that came to the module stopped part of the way, which leaves
    /// its gradients incomplete.
    #[track_caller]
    pub fn check_finished(&self) -> Result<()> {
        let _call = Call::enter("check_finished");
        ensure!(
            self.0.has_finished(),
            "the last backward did not finish, so the gradients are incomplete; call zero_grad, \
             then run forward and backward again"
        );
        Ok(())
    }
}

impl fmt::Debug for DataParallel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DataParallel(over {})", self.0.axes.iter().format(", "))
    }
}

/// The trainable parameters that no earlier call has taken, each once, under its first path.
fn unclaimed(tree: &Tree) -> Result<Vec<&(String, Param)>> {
    let trainable = || tree.params.iter().filter(|(_, param)| param.is_trainable());
    let params = trainable().filter(|(_, param)| !param.has_supplier());
    let params = params.unique_by(|(_, param)| param.id()).collect_vec();
    ensure!(
        !params.is_empty() || trainable().next().is_none(),
        "all of the module's parameters have been through replicate or fully_shard already; to \
         shard on one axis and replicate on another, use FullyShard::replicate_on"
    );
    Ok(params)
}

/// Non-trainable parameters belong to no unit, so forward can change them. They only start from the
/// first replica's values along `axes`.
fn broadcast_non_trainable(tree: &Tree, axes: &[String]) -> Result<()> {
    let params = tree.params.iter().map(|(_, param)| param).filter(|param| !param.is_trainable());
    params.unique_by(|it| it.id()).try_for_each(|it| it.move_to(&it.layout().reduced(), axes))
}

/// The shape of the first rank's piece, which is the largest.
fn first_piece(layout: &Layout) -> Vec<usize> {
    let held = layout.held_by(layout.mesh().ranks()[0]).unwrap_or_default();
    held.iter().map(|runs| runs.iter().map(Range::len).sum()).collect()
}
