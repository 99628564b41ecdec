//! Stopping a job from outside its ranks.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use shardwise_tensor::{Error, ErrorKind, Result};

use crate::monitor::Monitor;
use crate::sync::lock;

/// Stops a job from any thread, before, during or after its initialisation.
///
/// Waits end at once with [`ErrorKind::Aborted`]. A rank that is computing gets the error from its
/// next operator, collective or read.
#[derive(Clone, Default)]
pub struct Abort(Arc<Inner>);

#[derive(Default)]
struct Inner {
    reason: OnceLock<String>,
    monitors: Mutex<Vec<Weak<Monitor>>>,
}

impl Abort {
    /// A handle to give to [`Launch::abort_on`](crate::Launch::abort_on).
    pub fn new() -> Self {
        Self::default()
    }

    /// Stops every job that was given this handle. The first reason is the one that is reported.
    pub fn abort(&self, reason: impl fmt::Display) {
        self.0.reason.get_or_init(|| format!("the job was aborted: {reason}"));
        self.tell_monitors();
    }

    /// Whether [`abort`](Self::abort) has been called.
    pub fn is_aborted(&self) -> bool {
        self.0.reason.get().is_some()
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.0.reason.get().map_or(Ok(()), |reason| Err(Error::new(ErrorKind::Aborted, reason)))
    }

    pub(crate) fn watch(&self, monitor: &Arc<Monitor>) {
        let mut monitors = lock(&self.0.monitors);
        monitors.retain(|monitor| monitor.strong_count() > 0);
        monitors.push(Arc::downgrade(monitor));
        drop(monitors);
        self.tell_monitors();
    }

    fn tell_monitors(&self) {
        if let Err(error) = self.check() {
            let monitors = std::mem::take(&mut *lock(&self.0.monitors));
            monitors.iter().filter_map(Weak::upgrade).for_each(|monitor| monitor.halt(&error));
        }
    }
}

impl fmt::Debug for Abort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Abort").field(&self.0.reason.get()).finish()
    }
}
