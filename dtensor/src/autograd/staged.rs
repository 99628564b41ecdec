//! A parameter as a stage of a pipeline sees it, where it has values and where it has none.

use shardwise_mesh::DeviceMesh;
use shardwise_tensor::{DType, Device, Result, Tensor};

use super::graph::{Action, Backward};
use crate::stages::seen_by;
use crate::{DTensor, Layout};

/// A parameter's `value` as a tensor of `stage`, whose gradient is taken as `dtype`.
pub fn on_stage(value: &DTensor, stage: &DeviceMesh, dtype: DType) -> Result<DTensor> {
    let backward = Backward::new(&[value]).keep_pending().taking(dtype);
    Ok(backward.attach_action(seen_by(value, stage)?, || Action::Pass(Box::new(|| Ok(())))))
}

/// What [`on_stage`] gives on a rank outside `stage`, for a value of `dtype` in `layout`. If it has the
/// dtype of a `gradient`, backward calls `reached` there.
pub fn stand_in(
    (layout, dtype): (&Layout, DType),
    stage: &DeviceMesh,
    gradient: Option<DType>,
    reached: impl Fn() + Send + Sync + 'static,
) -> Result<DTensor> {
    let layout = layout.carried_to(stage);
    let piece = Tensor::empty(&[], dtype, Device::Meta)?.expand(&layout.piece_shape())?;
    let backward = Backward::new(&[]).keep_pending().taking(gradient.unwrap_or(dtype));
    let reached = move || {
        reached();
        Ok(())
    };
    Ok(backward
        .forced(gradient.is_some())
        .attach_action(DTensor::new(piece, layout), || Action::Pass(Box::new(reached))))
}
