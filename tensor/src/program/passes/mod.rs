//! Passes, each of which makes a program into one with the same results.
//!
//! | module | job |
//! |---|---|
//! | `fold` | computes once what depends on no input |
//! | `merge` | finds pairs of calls that may become one, for the next two |
//! | `fuse` | pointwise chains, and a sum with its norm |
//! | `join` | sibling products, and pairs of ropes and of writes to a cache |
//! | `overlap` | starts collectives early, and waits for them late |
//! | `coalesce` | small all-reduces as one |
//! | `stage` | keeps addresses the same from run to run |
//!
//! Only `coalesce` changes which collectives a rank starts, or their order.

mod coalesce;
mod fold;
mod fuse;
mod join;
mod merge;
mod overlap;
mod stage;

use super::list::Program;
use crate::Result;

/// Which passes run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Passes {
    /// Those after which a replay has the bits of the recorded calls.
    Exact,
    /// Also those that make several kernel calls into one.
    Local,
    /// Also the one that makes several collectives into one.
    #[default]
    All,
}

impl Program {
    /// With so many `staged` arguments, it is made fit for graphs.
    pub(super) fn optimised(mut self, passes: Passes, staged: Option<usize>) -> Result<Self> {
        fold::constants(&mut self)?;
        if passes >= Passes::Local {
            for rule in [join::siblings, fuse::chain, fuse::add_norm] {
                merge::neighbours(&mut self, rule);
            }
        }
        overlap::wait_late(&mut self);
        if passes == Passes::All {
            coalesce::all_reduces(&mut self);
            self.renumber();
        }
        overlap::start_early(&mut self);
        staged.into_iter().for_each(|arguments| stage::at_the_ends(&mut self, arguments));
        self.renumber();
        Ok(self)
    }
}
