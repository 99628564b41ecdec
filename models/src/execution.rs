//! How the steps of a run were taken.

use serde::Serialize;
use shardwise_dtensor::seam::Replayer;
use shardwise_mesh::DeviceMesh;

/// Whether the last step of a run was the replay of a [compiled](shardwise_dtensor::compile) one.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Execution {
    /// Whether it was.
    pub compiled: bool,
    /// If not, why.
    pub eager_because: Option<String>,
}

impl Execution {
    pub(crate) fn of(replayer: &Replayer) -> Self {
        let eager_because = replayer.eager_because().map(str::to_owned);
        Self { compiled: eager_because.is_none(), eager_because }
    }
}

pub(crate) fn replayer(mesh: &DeviceMesh, is_eager: bool) -> Replayer {
    if is_eager { Replayer::new(mesh).eager("that was asked for") } else { Replayer::new(mesh) }
}
