//! What formulas keep for backward: the value itself, or a way to get it again.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use shardwise_tensor::{Call, RandomKey, Result, ensure, usage};

use super::{ENABLED, Gradient, is_grad_enabled, lock};
use crate::{DTensor, scoped};

pub(crate) type Source = Arc<dyn Fn() -> Result<DTensor> + Send + Sync>;

/// A tensor that a [`Backward`](super::Backward) formula will need. Capture this rather than the
/// tensor, so that [`checkpoint`] and sharded parameters can free the memory in between.
pub struct Saved(Kept);

enum Kept {
    Value(DTensor),
    Source(Source),
    Recomputed(Arc<Checkpoint>, usize),
}

impl DTensor {
    /// Keeps this value for backward.
    #[doc(hidden)]
    pub fn save(&self) -> Saved {
        if let Some(source) = &self.parts().source {
            return Saved(Kept::Source(source.clone()));
        }
        Saved(PASSES.with_borrow_mut(|passes| match passes.last_mut() {
            None => Kept::Value(self.detach()),
            Some(Pass::First(checkpoint)) => {
                let values = &mut lock(&checkpoint.state).values;
                values.push(None);
                Kept::Recomputed(checkpoint.clone(), values.len() - 1)
            }
            Some(Pass::Again { values, .. }) => {
                values.push(Some(self.detach()));
                Kept::Value(self.detach())
            }
        }))
    }

    /// This value, marked so that backward calls `source` for it instead of keeping it alive. A
    /// gathered parameter uses this to be freed after forward.
    #[must_use]
    #[doc(hidden)]
    pub fn with_source(
        &self,
        source: impl Fn() -> Result<DTensor> + Send + Sync + 'static,
    ) -> DTensor {
        let mut marked = self.clone();
        marked.parts_mut().source = Some(Arc::new(source));
        marked
    }
}

impl Saved {
    /// The value, without history.
    pub fn load(self) -> Result<DTensor> {
        match self.0 {
            Kept::Value(value) => Ok(value),
            Kept::Source(source) => Ok(source()?.detach()),
            Kept::Recomputed(checkpoint, index) => {
                checkpoint.recompute()?;
                let value = lock(&checkpoint.state).values.get_mut(index).and_then(Option::take);
                value
                    .ok_or_else(|| usage!("the checkpointed function failed when it was run again"))
            }
        }
    }

    pub(crate) fn load_all<const N: usize>(saved: [Saved; N]) -> Result<[DTensor; N]> {
        let mut loaded = saved.into_iter().map(Saved::load).collect::<Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|_| loaded.remove(0)))
    }
}

type Body = dyn Fn(&[DTensor]) -> Result<DTensor> + Send + Sync;

struct Checkpoint {
    body: Box<Body>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each input, and whether it was tracked. `None` once the body has been run again.
    inputs: Option<Vec<(Saved, bool)>>,
    keys: VecDeque<RandomKey>,
    /// One entry for each tensor that the body saves.
    values: Vec<Option<DTensor>>,
}

/// A run of a checkpoint's body.
enum Pass {
    First(Arc<Checkpoint>),
    Again { keys: VecDeque<RandomKey>, values: Vec<Option<DTensor>> },
}

thread_local! {
    /// Outermost first. A second run starts a stack of its own.
    static PASSES: RefCell<Vec<Pass>> = const { RefCell::new(Vec::new()) };
}

/// Runs `body` without keeping what its operators save, and runs it again when backward needs
/// that. Random numbers repeat in the second run, so the gradients are the same, bit for bit.
///
/// ```
/// # use shardwise_dtensor::{DTensor, checkpoint};
/// # use shardwise_mesh::{DeviceMesh, World};
/// # let mesh = DeviceMesh::new(&World::solo(), [("tp", 1)])?;
/// let x = DTensor::zeros([3], &mesh, "R")?.requires_grad()?;
/// checkpoint(&[&x], |inputs| inputs[0].sin()?.exp())?.sum(..)?.backward()?;
/// assert_eq!(x.grad().unwrap().to_vec::<f32>()?, [1.0; 3]);
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
pub fn checkpoint(
    inputs: &[&DTensor],
    body: impl Fn(&[DTensor]) -> Result<DTensor> + Send + Sync + 'static,
) -> Result<DTensor> {
    let given: Vec<DTensor> = inputs.iter().copied().cloned().collect();
    if !is_grad_enabled() {
        return body(&given);
    }
    let inputs = Some(given.iter().map(|input| (input.save(), input.is_tracked())).collect());
    let state = Mutex::new(State { inputs, ..State::default() });
    let checkpoint = Arc::new(Checkpoint { body: Box::new(body), state });

    let mut passes = PASSES.take();
    passes.push(Pass::First(checkpoint.clone()));
    let (output, mut passes) = scoped::with(&PASSES, passes, || (checkpoint.body)(&given));
    passes.pop();
    PASSES.set(passes);
    // The second run may communicate, so it starts at a point that all ranks share.
    Ok(output?.on_backward(move || checkpoint.recompute()))
}

impl Checkpoint {
    fn recompute(&self) -> Result<()> {
        let Some(inputs) = lock(&self.state).inputs.take() else { return Ok(()) };
        let restore = |(saved, tracked): (Saved, bool)| match saved.load()? {
            input if tracked => input.accumulating_into(&Gradient::new()),
            input => Ok(input),
        };
        let inputs = inputs.into_iter().map(restore).collect::<Result<Vec<_>>>()?;
        let keys = std::mem::take(&mut lock(&self.state).keys);
        let pass = vec![Pass::Again { keys, values: Vec::new() }];
        let (output, mut passes) = scoped::with(&PASSES, pass, || {
            let _call = Call::resume(None);
            scoped::with(&ENABLED, true, || (self.body)(&inputs)).0
        });
        output?;
        if let Some(Pass::Again { values, .. }) = passes.pop() {
            let mut state = lock(&self.state);
            let (first, second) = (state.values.len(), values.len());
            ensure!(
                first == second,
                "a checkpointed function must do the same each time, but it saved {first} \
                 tensors in forward and {second} when it was run again"
            );
            state.values = values;
        }
        Ok(())
    }
}

/// The key for a random draw: a `fresh` one, or in a checkpoint's second run that of the first.
pub(crate) fn replayable_key(fresh: impl FnOnce() -> RandomKey) -> RandomKey {
    PASSES.with_borrow_mut(|passes| {
        let replayed = match passes.first_mut() {
            Some(Pass::Again { keys, .. }) => keys.pop_front(),
            _ => None,
        };
        let key = replayed.unwrap_or_else(fresh);
        for pass in passes.iter() {
            if let Pass::First(checkpoint) = pass {
                lock(&checkpoint.state).keys.push_back(key);
            }
        }
        key
    })
}
