//! The pipeline stages that use a parameter, and which of them have values on this rank just now.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use shardwise_dtensor::seam::Turn;
use shardwise_mesh::DeviceMesh;
use shardwise_mesh::seam::{Stage, stage_mesh};
use shardwise_tensor::context;

/// For each stage of a pipeline, its mesh, and the same without this rank.
pub(crate) struct StageMeshes {
    pub whole: DeviceMesh,
    /// The axis along which the stages lie.
    pub axis: usize,
    meshes: Vec<[DeviceMesh; 2]>,
}

/// The stage whose module is running.
pub(crate) struct RunningStage(pub usize);

impl StageMeshes {
    /// Stages are dealt out to the ranks along `axis` in turn.
    pub fn new(whole: &DeviceMesh, axis: usize, stages: usize) -> Self {
        let both = |index| {
            let place = Some((axis, index % whole.sizes()[axis]));
            [false, true].map(|is_absent| {
                stage_mesh(Stage { index, whole: whole.clone(), place }, is_absent)
            })
        };
        Self { whole: whole.clone(), axis, meshes: (0..stages).map(both).collect() }
    }

    /// The mesh of `stage`. In a schedule, a rank is in that of one stage at a time.
    pub fn of(&self, stage: usize) -> &DeviceMesh {
        let is_absent =
            Turn::current(self.whole.world()).is_some_and(|turn| turn.stage != Some(stage));
        &self.meshes[stage][usize::from(is_absent)]
    }
}

/// Where a parameter lives. One that is tied across stages has a copy on each.
pub(crate) struct Home {
    /// Ascending.
    pub stages: Vec<usize>,
    pub meshes: Arc<StageMeshes>,
    /// Whether backward has come to it on another rank's stage. A copy forgets that once it has joined
    /// their gradients.
    pub has_terms_elsewhere: Arc<AtomicBool>,
}

impl Home {
    /// The mesh on which it is used just now.
    pub fn mesh(&self) -> &DeviceMesh {
        let running = context::provided::<RunningStage>().filter(|it| self.stages.contains(&it.0));
        self.meshes.of(running.map_or(self.stages[0], |running| running.0))
    }

    /// Whether this rank is in any stage that uses it.
    pub fn is_here(&self) -> bool {
        self.stages.iter().any(|&stage| self.meshes.of(stage).coordinate().is_some())
    }
}
