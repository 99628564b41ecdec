//! A run's saves, which training does not wait for unless it must.

use shardwise_parallel::{OutputFolder, Save, Saving};
use shardwise_tensor::Result;

use super::Progress;

pub(super) struct Saves {
    /// With its step. It comes first, so that it ends before the folder is let go.
    under_way: Option<(u64, Saving)>,
    folder: Option<OutputFolder>,
    /// The step that the folder holds, or 0.
    saved: u64,
}

impl Saves {
    pub fn new(folder: Option<OutputFolder>, saved: u64) -> Self {
        Self { under_way: None, folder, saved }
    }

    /// Begins the save of `step`. The one before it must be [finished](Self::finish). If it `is_last`, it
    /// needs no copy on the host, and is done on return.
    pub fn begin(
        &mut self,
        (step, is_last): (u64, bool),
        save: Save,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<()> {
        match &self.folder {
            Some(folder) if is_last => save.write(folder).map(|()| self.note(step, progress)),
            Some(folder) => save.start(folder).map(|saving| self.under_way = Some((step, saving))),
            None => Ok(()),
        }
    }

    /// Commits the save that is under way, if all ranks have written their files.
    pub fn poll(&mut self, progress: &mut dyn FnMut(Progress)) -> Result<()> {
        match &self.under_way {
            Some((_, saving)) if saving.is_written()? => self.finish(progress).map(drop),
            _ => Ok(()),
        }
    }

    /// Waits for the save that is under way, and gives the step that the folder then holds.
    pub fn finish(&mut self, progress: &mut dyn FnMut(Progress)) -> Result<u64> {
        if let Some((step, saving)) = self.under_way.take() {
            saving.wait()?;
            self.note(step, progress);
        }
        Ok(self.saved)
    }

    fn note(&mut self, step: u64, progress: &mut dyn FnMut(Progress)) {
        self.saved = step;
        progress(Progress::Saved { step });
    }
}
