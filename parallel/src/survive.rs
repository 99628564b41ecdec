//! Going on after a failure, on a mesh of the ranks that are left.
//!
//! Nothing here talks to the old mesh: each survivor brings its own piece. The failure may have
//! found them a step apart, so all take the first replica's.

use itertools::Itertools;
use shardwise_dtensor::{DTensor, Layout, Placement};
use shardwise_mesh::{Backend, DeviceMesh};
use shardwise_tensor::context;
use shardwise_tensor::{Call, DType, Result, Tensor, usage};

use crate::optim::Declared;
use crate::param::from_first_replica;
use crate::{Module, Optimizer, OptimizerState, Param, naming};

/// Moves the parameters of `module` to `mesh`, whose ranks must all call this. No other rank takes
/// part, so it works after a failure, for a mesh of the
/// [survivors](shardwise_mesh::World::survivors).
///
/// Each rank must already hold the piece that it is to have: axes that replicate may shrink, and
/// those that cut must stay as they are. Replicas take the first one's values, and gradients are
/// dropped. Styles and data parallelism carry on along the axes of the same names. If the move is
/// refused, the module is unchanged.
///
/// ```
/// # use shardwise_dtensor::DTensor;
/// # use shardwise_mesh::{DeviceMesh, Launch};
/// # use shardwise_parallel::*;
/// # use shardwise_tensor::usage;
/// let outcomes = Launch::new(3).run_each(|world| {
///     let mesh = DeviceMesh::new(&world, [("dp", 3)])?;
///     let mut layer = Linear::new(Weights::random(&mesh, 0), 4, 4)?;
///     replicate(&mut layer, &mesh)?;
///     if world.rank() == 1 {
///         return Err(usage!("out of memory"));
///     }
///     let ranks = world.survivors()?;
///     let mesh = DeviceMesh::with_ranks(&world, [("dp", ranks.len())], ranks)?;
///     move_module(&mut layer, &mesh)?;
///     layer.forward(&DTensor::ones([6, 4], &mesh, "S(0)")?)?.sum(..)?.backward()
/// })?;
/// assert!(outcomes[0].is_ok() && outcomes[2].is_ok());
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[track_caller]
pub fn move_module(module: &mut (impl Module + ?Sized), mesh: &DeviceMesh) -> Result<()> {
    let (_call, params) = (Call::enter("move_module"), module.named_parameters());
    let moved = |(path, param): &(String, Param)| {
        let _subject = context::subject(path.as_str());
        let value = param.value()?;
        carried(&value, &alike_on(mesh, value.layout())?).map_err(|error| error.about(path))
    };
    let values: Vec<_> = params.iter().map(moved).try_collect()?;
    for ((_, param), value) in params.iter().zip(values) {
        param.zero_grad();
        param.store(value);
    }
    Ok(())
}

/// Has the state of `optimizer` follow its parameters after [`move_module`]. As there, replicas
/// take the first one's.
#[track_caller]
pub fn move_optimizer(optimizer: &mut (impl Optimizer + ?Sized)) -> Result<()> {
    let _call = Call::enter("move_optimizer");
    let (params, (formula, members)) = (optimizer.parameters(), optimizer.parts_mut());
    for (label, param) in naming::by_name(&params) {
        let (_subject, mesh) = (context::subject(label), param.layout().mesh().clone());
        let kept = members.kept(param)?;
        // A shape-only count can't be read, and nothing depends on it.
        let mut steps = u64::from(!kept.is_empty());
        if mesh.world().backend() != Backend::Fake && mesh.coordinate().is_some() {
            let (layout, own) =
                (Layout::new([1], &mesh, Placement::Replicate)?, members.steps(param)?);
            let own = DTensor::from_pieces(&layout, DType::I64, |_| {
                Tensor::from_slice(&[own as i64], &[1])
            })?;
            steps = carried(&own, &layout)?.item::<i64>()? as u64;
        }
        let carry = |state: Declared| {
            let tensor = kept.get(state.name).cloned().map_or_else(|| state.fresh(), Ok)?;
            Ok((state.name, carried(&tensor, &state.layout)?))
        };
        let declared = members.declared(formula, param)?.into_iter().filter(|_| steps > 0);
        let tensors = declared.map(carry).collect::<Result<_>>()?;
        members.set_state(formula, param, OptimizerState { steps, tensors })?;
    }
    Ok(())
}

/// On each axis of `mesh`, the placement that `layout` has on the axis of that name.
fn alike_on(mesh: &DeviceMesh, layout: &Layout) -> Result<Layout> {
    let placements = layout.mesh().names().iter().zip(layout.placements());
    let kept = placements.filter(|(axis, _)| mesh.names().contains(axis));
    Layout::new(layout.shape(), mesh, Placement::Replicate)?.with(kept)
}

/// `tensor` in `layout`, made of the pieces that the ranks of its mesh have.
fn carried(tensor: &DTensor, layout: &Layout) -> Result<DTensor> {
    let (mesh, from) = (layout.mesh(), tensor.layout());
    // Every rank looks at every rank, so that all refuse together.
    if let Some(rank) = mesh.ranks().iter().find(|&&r| from.held_by(r) != layout.held_by(r)) {
        return Err(usage!(
            "rank {rank} doesn't hold what it would need to go from {from:?} to {layout:?}; only \
             replicas can be left behind, so load a checkpoint instead"
        ));
    }
    from_first_replica(
        &DTensor::from_local_in(tensor.local_tensor(), layout)?,
        layout,
        mesh.names(),
    )
}
