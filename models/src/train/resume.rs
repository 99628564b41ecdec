//! A run's checkpoints: what they store, and which of them it may go on from.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use shardwise_mesh::DeviceMesh;
use shardwise_parallel::{Checkpoint, Module, OutputFolder, Save};
use shardwise_tensor::{Result, ensure, usage};

use super::data::Source;
use super::order::{Cursor, Order, Position};
use super::settings::Settings;
use super::{Train, Trainer};
use crate::LanguageModel;
use crate::lineage::Lineage;

/// The value that a run has if it scales its loss.
const LOSS_SCALE: &str = "loss_scale";

/// Where a run starts and ends.
pub(super) struct Start {
    /// The steps that are behind it, and its place in the data.
    pub done: u64,
    pub cursor: Cursor,
    pub last: u64,
    /// Its checkpoint folder, if it has one and a step to take.
    pub folder: Option<OutputFolder>,
}

impl Train {
    /// Whether the checkpoint folder holds a run that the first release began on `tokens`. All ranks
    /// must call it.
    #[doc(hidden)]
    pub fn resumes_first_release<'a>(
        &self,
        mesh: &DeviceMesh,
        tokens: impl FnOnce() -> &'a [u32],
    ) -> Result<bool> {
        let saved =
            self.checkpoint.as_ref().map(|path| Checkpoint::find(mesh, path)).transpose()?;
        let Some(saved) = saved.flatten() else { return Ok(false) };
        Ok(lineage_of(&saved)?.is_of_first_release
            && saved.value::<Position>("data")?.is_in(Source::Tokens(tokens()))?)
    }

    /// Loads the weights, from the checkpoint if there is one.
    pub(super) fn start(
        &self,
        model: &LanguageModel,
        trainer: &mut Trainer,
        order: &Order,
    ) -> Result<Start> {
        let (mesh, is_as_loaded) = (model.mesh(), model.leave_loaded_state());
        let Some(path) = &self.checkpoint else {
            let (cursor, last) = (Cursor::default(), self.last_step(order, 0, Cursor::default())?);
            return model.materialize().map(|()| Start { done: 0, cursor, last, folder: None });
        };
        // It is claimed before it is read. A finished run only reads, so it needs no claim.
        let claim = OutputFolder::claim(mesh, path);
        let examine = || {
            let saved = Checkpoint::find(mesh, path)?;
            let place = saved.as_ref().map(|saved| self.place_in(saved, path, model, order));
            let (done, cursor) = place.transpose()?.unwrap_or_default();
            Ok((saved, done, cursor, self.last_step(order, done, cursor)?))
        };
        let (saved, done, cursor, last) =
            examine().map_err(|error| claim.as_ref().err().cloned().unwrap_or(error))?;
        let folder = (done < last).then_some(claim).transpose()?;
        if let Some(folder) = &folder {
            Checkpoint::prepare(mesh, folder)?;
            self.check_room(folder, model, done, last)?;
        }

        let start = is_as_loaded.then(|| model.fingerprint()).transpose()?;
        let lineage = match saved {
            Some(saved) => restore(&saved, path, model, trainer, start)?,
            None => model.materialize().map(|()| Lineage { start, ..model.lineage().clone() })?,
        };
        *model.lineage() = lineage;
        Ok(Start { done, cursor, last, folder })
    }

    /// What to save of the run after `step`, which has brought it to `position`.
    pub(super) fn save<'a>(
        &self,
        model: &LanguageModel,
        trainer: &'a mut Trainer,
        (step, position): (u64, Position),
    ) -> Save<'a> {
        let lineage = model.lineage().clone();
        let save = Save::new(model.mesh());
        let save = trainer
            .loss_scale()
            .into_iter()
            .fold(save, |save, scale| save.value(LOSS_SCALE, scale));
        save.module("model", &model.trained())
            .optimizer("optimizer", trainer.optimizer())
            .value("step", &step)
            .value("data", &position)
            .value("settings", &Settings::of(model, self).stored())
            .value("lineage", &lineage)
            .keep("step", self.keep)
    }

    /// The steps that are behind a checkpoint, and its place in the data, if it is of this run.
    fn place_in(
        &self,
        saved: &Checkpoint,
        path: &Path,
        model: &LanguageModel,
        order: &Order,
    ) -> Result<(u64, Cursor)> {
        let (folder, ours) = (path.display(), model.dtype());
        if let Some((_, dtype, _)) = saved.tensors().find(|(name, ..)| name.starts_with("model.")) {
            ensure!(
                dtype == ours,
                "the checkpoint in {folder} was trained with other options: its weights are {dtype}, \
                 not {ours} (the dtype of Pretrained::load)"
            );
        }
        Settings::of(model, self).check(saved.value("settings")?, path)?;
        let (step, position): (u64, Position) = (saved.value("step")?, saved.value("data")?);
        let cursor = order.cursor(&position, step);
        Ok((
            step,
            cursor.map_err(|error| usage!("the checkpoint in {folder} {}", error.message()))?,
        ))
    }

    /// A save is whole before the one that it replaces goes.
    fn check_room(
        &self,
        folder: &OutputFolder,
        model: &LanguageModel,
        done: u64,
        last: u64,
    ) -> Result<()> {
        const HEADERS: u64 = 500;
        let (ranks, mut weights, mut state) = (model.mesh().size() as u64, 0, 0);
        for param in model.trained().parameters() {
            let (own, wide) = (param.dtype().size(), param.dtype().accumulator().size());
            let (count, master) =
                (param.shape().iter().product::<usize>(), usize::from(own < wide));
            weights += (count * own) as u64;
            state += (count * (2 + master) * wide) as u64 + HEADERS;
        }
        let saves = 1 + self.save_every.map_or(0, |every| (last - 1) / every);
        // A run that resumes may have all the others on the disk already.
        let lasting = if done > 0 { 0 } else { saves.min((self.keep as u64).saturating_add(1)) };
        let disk = |path: &Path| path.metadata().ok().map(|facts| facts.dev());
        let shares_disk = self.export.iter().any(|(_, to)| disk(to) == disk(folder.as_ref()));
        let (one, export) = (weights + state, if shares_disk { weights } else { 0 });
        let passing = if saves > lasting { one } else { export };
        folder.check_room(lasting.saturating_mul(one).saturating_add(passing), one / ranks)
    }
}

/// Loads a checkpoint over a model whose weights have the fingerprint `given`.
fn restore(
    saved: &Checkpoint,
    path: &Path,
    model: &LanguageModel,
    trainer: &mut Trainer,
    given: Option<String>,
) -> Result<Lineage> {
    let mut lineage = lineage_of(saved)?;
    saved
        .restore()
        .module("model", &model.trained())
        .optimizer("optimizer", trainer.optimizer())
        .run()?;
    if let Some(scale) = trainer.loss_scale().filter(|_| saved.has_value(LOSS_SCALE)) {
        *scale = saved.value(LOSS_SCALE)?;
    }
    lineage.add(model.fingerprint()?);
    let Some(given) = given.filter(|given| !lineage.own.contains(given)) else {
        return Ok(lineage);
    };
    if *lineage.start.get_or_insert_with(|| given.clone()) != given {
        // The run that kept this checkpoint in a subfolder may have exported over its model since.
        let keeper = Checkpoint::find(model.mesh(), path.join("..")).ok().flatten();
        let keeper = keeper.and_then(|keeper| lineage_of(&keeper).ok()).unwrap_or_default();
        ensure!(
            keeper.start == lineage.start && keeper.own.contains(&given),
            "the checkpoint in {} is of another model: it started from other weights than these; \
             give the model that it started from{}, or another folder",
            path.display(),
            if model.adapted.is_some() { " and the same adapter or seed" } else { "" }
        );
        lineage.add(given);
    }
    Ok(lineage)
}

fn lineage_of(saved: &Checkpoint) -> Result<Lineage> {
    match saved.has_value("lineage") {
        true => saved.value("lineage"),
        false => Ok(Lineage { is_of_first_release: true, ..Lineage::default() }),
    }
}
