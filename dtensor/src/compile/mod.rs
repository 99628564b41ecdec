//! A step that is recorded once, and then replayed.
//!
//! | module | job |
//! |---|---|
//! | `vote` | whether all ranks are about to replay the same |
//! | `binding` | how a program meets the state of the moment |
//! | `record` | running the closure, to get a program and its binding |
//! | `replayer` | the programs of one closure, and when each is trusted |

mod binding;
mod record;
mod replayer;
mod vote;

use std::fmt;
use std::hash::Hash;
use std::marker::PhantomData;

use shardwise_mesh::DeviceMesh;
use shardwise_mesh::seam::fingerprint;
use shardwise_tensor::Result;
use shardwise_tensor::seam::program::Passes;

pub use self::replayer::Replayer;
use crate::DTensor;

/// Compiles `step`, which the ranks of `mesh` run together: its kernel calls and collectives are recorded,
/// optimised, and from then on replayed without the closure.
///
/// A replay gives what the closure would. Parameters, gradients, optimizers, generators and a model's
/// cache may change within the step and between steps. Where a replay could not be trusted, the
/// closure runs, and [`eager_because`](Compiled::eager_because) says why.
///
/// The closure must depend on nothing else that changes. It is `Sync` so that it can't hold a `Cell`;
/// a counter or a flag belongs in the state that [`run`](Compiled::run) is given.
///
/// ```
/// # use shardwise_dtensor::{DTensor, compile};
/// # use shardwise_mesh::{DeviceMesh, launch};
/// launch(2, |world| {
///     let mesh = DeviceMesh::new(&world, [("tp", 2)])?;
///     let mut norm = compile(&mesh, |_: &mut (), [x]| Ok([x.mul(x)?.sum(..)?.sqrt()?]));
///     for scale in [1.0, 2.0, 3.0, 4.0_f32] {
///         let x = DTensor::from_vec(vec![3.0 * scale, 4.0 * scale], [2], &mesh, "S(0)")?;
///         let [length] = norm.run(&mut (), [&x])?;
///         assert_eq!(length.item::<f32>()?, 5.0 * scale);
///     }
///     assert_eq!(norm.replays(), 1);
///     Ok(())
/// })?;
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
pub fn compile<S: Hash, F, const N: usize, const M: usize>(
    mesh: &DeviceMesh,
    step: F,
) -> Compiled<S, F, N, M>
where
    F: Fn(&mut S, [&DTensor; N]) -> Result<[DTensor; M]> + Sync,
{
    Compiled { step, replayer: Replayer::new(mesh), state: PhantomData }
}

/// A step from [`compile`]. It prints as the program that it replayed last.
#[must_use = "nothing happens until `run`"]
pub struct Compiled<S, F, const N: usize, const M: usize> {
    step: F,
    replayer: Replayer,
    state: PhantomData<fn(&mut S)>,
}

impl<S: Hash, F, const N: usize, const M: usize> Compiled<S, F, N, M>
where
    F: Fn(&mut S, [&DTensor; N]) -> Result<[DTensor; M]>,
{
    /// Makes no call of several, so that a replay has the bits of the closure.
    pub fn exact(self) -> Self {
        Self { replayer: self.replayer.passes(Passes::Exact), ..self }
    }

    /// Takes the step. Its outputs have no history.
    ///
    /// A program is for inputs of the same shapes, dtypes and layouts, and for a `state` with the same
    /// hash. That of an optimizer or a cache says which one it is, and not how far it has got.
    #[track_caller]
    pub fn run(&mut self, state: &mut S, inputs: [&DTensor; N]) -> Result<[DTensor; M]> {
        let step = |state: &mut S, inputs: &[DTensor]| {
            (self.step)(state, std::array::from_fn(|at| &inputs[at])).map(Vec::from)
        };
        let outputs = self.replayer.run(state, &inputs, |state| fingerprint(state), step)?;
        Ok(outputs.try_into().expect("a program has the outputs of its closure"))
    }

    /// How many runs have been replays.
    pub fn replays(&self) -> u64 {
        self.replayer.replays()
    }

    /// Frees the memory that it computes in, which on a GPU it otherwise keeps between replays. That makes
    /// room for other work, such as an evaluation. The next replay may have to capture its graphs again.
    pub fn free_memory(&mut self) {
        self.replayer.free_memory();
    }

    /// Why the last run was no replay, unless it was one.
    pub fn eager_because(&self) -> Option<&str> {
        self.replayer.eager_because()
    }
}

impl<S, F, const N: usize, const M: usize> fmt::Display for Compiled<S, F, N, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.replayer.fmt(f)
    }
}

impl<S, F, const N: usize, const M: usize> fmt::Debug for Compiled<S, F, N, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.replayer, f)
    }
}
