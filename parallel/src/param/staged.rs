//! A parameter in a pipeline.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use shardwise_dtensor::seam::{Origin, Survey, Turn, computed, named, on_stage, stand_in};
use shardwise_dtensor::{DTensor, Layout, Placement};
use shardwise_mesh::DeviceMesh;
use shardwise_tensor::{Result, ensure};

use super::home::Home;
use super::{Param, Slot};

impl Param {
    /// [`get`](Self::get) as a tensor of `stage`.
    pub(super) fn get_on(&self, stage: &DeviceMesh) -> Result<DTensor> {
        let plain = || Ok((self.layout(), self.dtype()));
        let (layout, dtype) = self.supplier.get().map_or_else(plain, |supplier| supplier.leaf())?;
        if stage.coordinate().is_some() {
            return on_stage(&self.get_stored()?, stage, dtype);
        }
        let flag = self.slot.home.get().map(|home| home.has_terms_elsewhere.clone());
        let reached = move || flag.iter().for_each(|flag| flag.store(true, Ordering::Relaxed));
        let gradient = self.slot.is_tracked().then_some(dtype);
        Ok(named(
            stand_in((&layout, self.slot.compute_dtype()), stage, gradient, reached)?,
            self.name(),
        ))
    }

    /// The whole mesh of its pipeline, if it is in one.
    pub(crate) fn pipeline_mesh(&self) -> Option<&DeviceMesh> {
        self.slot.home.get().map(|home| &home.meshes.whole)
    }

    /// Has it live with the stages of `home`, whose ranks make up `mesh`.
    pub(crate) fn move_in(&self, home: Home, mesh: &DeviceMesh) -> Result<()> {
        let stored = self.layout();
        self.zero_grad();
        self.move_to(&Layout::new(self.shape(), mesh, stored.placements())?, &[])?;
        self.slot.home.get_or_init(|| home);
        Ok(())
    }

    /// If it has copies on several stages' ranks, gives their gradients one form, in which they are
    /// the terms of a sum over those stages.
    pub(crate) fn ready_copies(&self) -> Result<()> {
        let Some(Home { meshes, has_terms_elsewhere, .. }) = self.slot.home.get() else {
            return Ok(());
        };
        let (stored, gradient) = (self.layout().reduced(), self.gradient().get());
        let (mesh, wide) = (stored.mesh(), self.dtype().accumulator());
        let is_term = |gradient: &DTensor| gradient.placements()[meshes.axis] == Placement::SUM;
        let is_copy = mesh.sizes()[meshes.axis] > 1 && mesh.coordinate().is_some();
        if is_copy
            && (has_terms_elsewhere.swap(false, Ordering::Relaxed) || gradient.iter().any(is_term))
        {
            let terms = stored.with([(&mesh.names()[meshes.axis], Placement::SUM)])?;
            let term = gradient
                .map_or_else(|| DTensor::full_in(&terms, 0, wide), |it| it.to_layout(&terms))?;
            let origin = Origin::default().with(self.name());
            self.gradient().replace(Some(computed(
                term.local_tensor().to_dtype(wide)?,
                &terms,
                origin,
            )));
        }
        Ok(())
    }

    pub(super) fn check_changeable(&self) -> Result<()> {
        ensure!(
            !Survey::is_running(self.layout().mesh().world()),
            "{} can't be changed in the closure of a pipeline, which runs several times for each micro-batch",
            self.name()
        );
        Ok(())
    }
}

impl Slot {
    /// The mesh of the pipeline stage that uses it just now, if there is one.
    pub(super) fn stage(self: &Arc<Self>) -> Result<Option<DeviceMesh>> {
        if let Some(home) = self.home.get() {
            return Ok(Some(home.mesh().clone()));
        }
        let mesh = self.layout().mesh().clone();
        let Some(turn) = Turn::current(mesh.world()) else { return Ok(None) };
        ensure!(
            !turn.is_staged || !self.is_tracked(),
            "{} is trained in the closure of a pipeline, but belongs to none of its stages; make it \
             part of the module that the pipeline is applied to",
            self.name
        );
        Ok((!turn.is_staged).then(|| turn.away(&mesh)))
    }

    /// Whether this rank computes with its values just now, and not only with its shape.
    pub fn is_here(&self) -> bool {
        let plain =
            || Turn::current(self.layout().mesh().world()).is_none_or(|turn| turn.is_staged);
        self.home.get().map_or_else(plain, Home::is_here)
    }
}
