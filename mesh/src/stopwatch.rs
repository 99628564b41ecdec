//! The clock of deadlines, which stands still while the process is suspended.
//!
//! A job that Ctrl-Z or a scheduler has stopped would otherwise wake up past every deadline, and
//! blame whichever rank happened to be behind.

use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use crate::sync::lock;

/// How often a running job looks at the clock, at the least.
pub(crate) const TICK: Duration = Duration::from_millis(100);

/// The most that counts of the time between two looks.
const LONGEST_GAP: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
pub(crate) struct Stopwatch(Duration);

impl Stopwatch {
    pub fn start() -> Self {
        Self(tick())
    }

    pub fn elapsed(self) -> Duration {
        tick() - self.0
    }
}

/// Looks at the clock, and gives the time for which this process was seen to run.
pub(crate) fn tick() -> Duration {
    static CLOCK: LazyLock<Mutex<(Instant, Duration)>> =
        LazyLock::new(|| Mutex::new((Instant::now(), Duration::ZERO)));
    let (last_look, awake) = &mut *lock(&CLOCK);
    let now = Instant::now();
    *awake += (now - std::mem::replace(last_look, now)).min(LONGEST_GAP);
    *awake
}
