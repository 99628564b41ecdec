//! Noticing a styled module whose `forward` does not go through its scope.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use shardwise_tensor::{Result, ensure};

/// Whether a styled module's scope has ever been run. Its parts ask when they are used.
pub(crate) struct FirstRun {
    module: String,
    has_begun: AtomicBool,
}

impl FirstRun {
    pub fn of(module: &str) -> Self {
        Self { module: module.to_owned(), has_begun: AtomicBool::new(false) }
    }

    pub fn begin(&self) {
        self.has_begun.store(true, Relaxed);
    }

    pub fn check(&self) -> Result<()> {
        ensure!(
            self.has_begun.load(Relaxed),
            "{} has a style, but part of it was used before its scope ever ran, so the style would \
             do nothing; run the body of its forward as `self.scope.run(x, |x| ..)`",
            self.module
        );
        Ok(())
    }
}
