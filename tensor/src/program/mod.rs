//! A whole step as a list of calls: recorded, optimised, and then replayed.
//!
//! | module | job |
//! |---|---|
//! | `list` | [`Program`], and how it prints |
//! | `recording` | from a running closure to a program |
//! | `passes` | from a program to a better one |
//! | `arena` | where its buffers lie |
//! | `graphs`, `run` | replaying it, on a GPU as graphs |
//! | `trial` | whether a GPU is trusted with all that |

mod arena;
#[cfg(feature = "cuda")]
mod graphs;
mod list;
mod passes;
mod recording;
mod run;
#[cfg(feature = "cuda")]
mod trial;

pub use arena::Arena;
pub use list::Program;
pub use passes::Passes;
pub use recording::Recording;
pub use run::{Executable, Run};

impl Program {
    /// Optimises it. Its first inputs, so many `arguments`, are new tensors in each run.
    pub fn compile(&self, passes: Passes, arguments: usize) -> crate::Result<Executable> {
        #[cfg(feature = "cuda")]
        let (passes, graphs) = trial::trusted(self, passes)?;
        #[cfg(not(feature = "cuda"))]
        let graphs = false;
        Executable::new(self.clone(), passes, graphs.then_some(arguments))
    }
}
