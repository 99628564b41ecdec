//! One rank's view of a job, and the groups through which it communicates.
//!
//! Each module uses only those above it.
//!
//! | module | job |
//! |---|---|
//! | `rank` | the [`World`] |
//! | `seam` | what the other crates ask of it |
//! | `fake` | worlds that no launch made |
//! | `handle`, `issue` | a collective that is under way, and the one function that starts one |
//! | `group`, `calls` | groups, and the arguments of their collectives |
//! | `agreement` | what members take to be the same on all of them |
//! | `exchange` | small values and errors that ranks share on the host |

mod agreement;
mod calls;
mod exchange;
mod fake;
mod group;
mod handle;
mod issue;
mod rank;
mod seam;

pub use agreement::{
    count, count_in, note_claim, note_error, note_read, note_update, take_own_errors,
};
pub use exchange::Exchange;
pub use fake::FakeWorld;
pub use group::Group;
pub use handle::Handle;
pub use rank::World;
pub(crate) use rank::{Parts, SharedJob};
pub use seam::{check_owner, check_same_world, is_recording, note_operator, rank_of};
