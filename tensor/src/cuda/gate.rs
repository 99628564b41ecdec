//! What a thread's reads wait for, when another library computes some of its tensors.

use std::cell::OnceCell;

use crate::Result;

thread_local! {
    static GATE: OnceCell<Box<dyn Fn() -> Result<()>>> = const { OnceCell::new() };
}

/// Makes each later copy from a GPU to the host on this thread call `gate` first, and fail if that
/// does. A thread keeps its first gate.
pub fn gate_reads(gate: impl Fn() -> Result<()> + 'static) {
    GATE.with(|slot| drop(slot.set(Box::new(gate))));
}

pub(super) fn pass() -> Result<()> {
    GATE.try_with(|slot| slot.get().map_or(Ok(()), |gate| gate())).unwrap_or(Ok(()))
}
