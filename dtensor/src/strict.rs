//! Communication that an operator implies, and the mode that refuses it.

use shardwise_tensor::context::{self, CAUSE, Cause, Guard, Provided};
use shardwise_tensor::{Result, ensure};

use crate::{DTensor, Layout, Redistribution};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Refused,
    /// An operator is exchanging statistics, which is part of its job.
    Statistics,
    /// A formula has a gradient that has not been brought to the layout of its value.
    Gradients,
}

/// Runs `body` in strict mode: an operator whose inputs would have to be redistributed fails
/// instead, with an error that names the fix.
///
/// Still allowed are `redistribute` (and so all styles), reading a value, exchanges of statistics
/// such as a softmax's maximum, and bringing a gradient to the layout of its value.
///
/// ```
/// # use shardwise_dtensor::{DTensor, strict};
/// # use shardwise_mesh::{DeviceMesh, World};
/// let mesh = DeviceMesh::new(&World::fake(0, 2)?, [("tp", 2)])?;
/// let rows = DTensor::ones([4, 4], &mesh, "S(0)")?;
/// let columns = DTensor::ones([4, 4], &mesh, "S(1)")?;
/// assert!(strict(|| rows.add(&columns)).is_err());
/// assert!(strict(|| rows.add(columns.redistribute("S(0)")?)).is_ok());
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
pub fn strict<T>(body: impl FnOnce() -> T) -> T {
    let _mode = context::provide(Mode::Refused);
    body()
}

pub(crate) fn is_strict() -> bool {
    context::provided::<Mode>().is_some_and(|mode| *mode == Mode::Refused)
}

/// Runs `body`, in which nothing larger than a statistic of its inputs is redistributed.
pub(crate) fn statistics<T>(body: impl FnOnce() -> T) -> T {
    let _mode = context::provide(Mode::Statistics);
    body()
}

/// While the guard lives, what operators move is a gradient on its way.
pub(crate) fn gradients() -> Guard<Provided> {
    context::provide(Mode::Gradients)
}

impl DTensor {
    /// Redistributes because an operator needs it.
    pub(crate) fn implied(&self, to: &Layout) -> Result<DTensor> {
        if self.layout() == to {
            return Ok(self.unchanged());
        }
        let plan = Redistribution::between(self.layout(), to);
        let mode = context::provided::<Mode>().as_deref().copied();
        ensure!(
            mode != Some(Mode::Refused) || !plan.communicates(),
            "strict mode: {} would be redistributed by {}; if that is meant, call \
             redistribute(\"{to}\") first, or give the module that made it that output layout",
            self.summary(),
            plan.to_string().replace('\n', ", then ")
        );
        let _cause = CAUSE.set(match mode {
            Some(Mode::Statistics) => Cause::Statistic,
            Some(Mode::Gradients) => Cause::Gradient,
            _ => Cause::Implied,
        });
        self.follow(plan, to)
    }

    /// Carries out a pending reduction because an operator needs it.
    pub(crate) fn implied_reduced(&self) -> Result<DTensor> {
        self.implied(&self.layout().reduced())
    }
}
