//! What each axis of a mesh does to a model and its batches.

use shardwise_dtensor::Placement;
use shardwise_mesh::{DeviceMesh, MeshShape};
use shardwise_parallel::{
    DataParallel, FullyShard, MixedPrecision, Module, NarrowWire, Param, Pipeline, Pipelined, Plan,
    Recompute, ReplicateOptions, fully_shard, parallelize_module, replicate_with,
};
use shardwise_tensor::{DType, Result, ensure};

use crate::{Config, plans, positions};

const AXES: [&str; 7] = ["pp", "dp", "fsdp", "ep", "cp", "tp", "tp2"];
const DATA_AXES: [&str; 3] = ["dp", "fsdp", "ep"];
const TENSOR_AXES: [&str; 2] = ["tp", "tp2"];

/// How a [`LanguageModel`](crate::LanguageModel) is spread over its mesh. The names of the axes decide, in any order:
///
/// | axis | weights | batch |
/// |---|---|---|
/// | `pp` | layers are dealt out, as the stages of a pipeline | goes through in micro-batches |
/// | `dp` | replicated | rows are cut |
/// | `fsdp` | cut, and gathered a layer at a time | rows are cut |
/// | `ep` | experts are dealt out, the rest is replicated | rows are cut |
/// | `cp` | replicated | positions are dealt out in small blocks |
/// | `tp` | cut by heads and features | replicated |
/// | `tp2` | as on `tp`, but ranks may share their kv heads | replicated |
///
/// If the mesh has `fsdp`, of any size, what `ep` and `cp` would replicate is cut on them too.
#[derive(Clone, Debug)]
#[must_use]
pub struct Parallelism {
    pub(crate) trains: bool,
    pub(crate) sequence_parallel: bool,
    pub(crate) reshard_after_forward: bool,
    pub(crate) narrow_wire: bool,
    pub(crate) recompute: Option<Recompute>,
    pub(crate) pipeline: Pipeline,
    pub(crate) compute_dtype: Option<DType>,
}

impl Parallelism {
    /// For generation: two all-reduces a layer on `tp`.
    pub fn inference() -> Self {
        Self { trains: false, sequence_parallel: false, ..Self::training() }
    }

    /// For training: with sequence parallelism on `tp`, and gradients reduced during backward.
    pub fn training() -> Self {
        Self {
            trains: true,
            sequence_parallel: true,
            reshard_after_forward: true,
            narrow_wire: false,
            recompute: None,
            pipeline: Pipeline::new(),
            compute_dtype: None,
        }
    }

    /// Whether the positions are cut on `tp` between blocks. It moves the same bytes, and saves
    /// activations.
    pub fn sequence_parallel(self, sequence_parallel: bool) -> Self {
        Self { sequence_parallel, ..self }
    }

    /// Whether `fsdp` frees a layer's gathered weights after forward, and gathers them again in
    /// backward. It does unless told otherwise.
    pub fn reshard_after_forward(self, reshard_after_forward: bool) -> Self {
        Self { reshard_after_forward, ..self }
    }

    /// Computes in `dtype`, while weights and their gradients keep their own.
    pub fn compute_dtype(self, dtype: DType) -> Self {
        Self { compute_dtype: Some(dtype), ..self }
    }

    /// Whether half-precision activations and gradients are summed over ranks as they are, and not
    /// in f32. See [`NarrowWire`].
    pub fn narrow_wire(self, narrow_wire: bool) -> Self {
        Self { narrow_wire, ..self }
    }

    /// Gives each layer this style, or none as by default. It changes no result.
    pub fn recompute(self, recompute: impl Into<Option<Recompute>>) -> Self {
        Self { recompute: recompute.into(), ..self }
    }

    /// Micro-batches, and on a `pp` axis the schedule and the layers of each stage. It needs no
    /// [`stages`](Pipeline::stages), and changes no result.
    pub fn pipeline(self, pipeline: Pipeline) -> Self {
        Self { pipeline, ..self }
    }

    /// Refuses a mesh that the model has no use for, before any rank is started.
    pub fn check(&self, config: &Config, mesh: &MeshShape) -> Result<()> {
        for name in mesh.names() {
            ensure!(
                AXES.contains(&name.as_str()),
                "a model has no use for the axis {name:?}; its axes are among {}",
                AXES.join(", ")
            );
        }
        ensure!(
            config.mixture.is_some() || active(mesh, &["ep"]).is_empty(),
            "the axis \"ep\" deals out experts, and this model has none; use dp or fsdp"
        );
        ensure!(
            self.compute_dtype.is_none_or(DType::is_float),
            "a model computes in a float dtype"
        );
        self.pipeline
            .check(active(mesh, &["pp"]).first().map_or(1, |(_, size)| *size), config.layers)
    }

    /// `mesh`, or if its `tp` has more ranks than the model has kv heads, the same ranks with that axis
    /// split into `tp` and `tp2`. A rank then holds the weights of only those kv heads that it uses.
    pub fn mesh_for(config: &Config, mesh: &MeshShape) -> Result<MeshShape> {
        let (Config { heads, kv_heads, .. }, Ok(axis)) = (config, mesh.axis("tp")) else {
            return Ok(mesh.clone());
        };
        let (ranks, group) = (mesh.sizes()[axis], heads / kv_heads);
        // No rank may get more heads than it would have had.
        let serves = |&across: &usize| {
            ranks.is_multiple_of(across)
                && kv_heads.div_ceil(across) * group.div_ceil(ranks / across)
                    <= heads.div_ceil(ranks)
        };
        let is_needed = ranks > *kv_heads && group > 1 && mesh.axis("tp2").is_err();
        let Some(across) = (2..=*kv_heads).rfind(serves).filter(|_| is_needed) else {
            return Ok(mesh.clone());
        };
        let mut axes: Vec<_> =
            mesh.names().iter().map(String::as_str).zip(mesh.sizes().iter().copied()).collect();
        axes.splice(axis..=axis, [("tp", across), ("tp2", ranks / across)]);
        MeshShape::new(axes)
    }

    /// The styles that the model gets on the tensor-parallel axes of `mesh`.
    pub fn plan(&self, config: &Config, mesh: &MeshShape) -> Plan {
        plans::tensor_parallel(config, &active(mesh, &TENSOR_AXES), self.sequence_parallel)
    }

    pub(crate) fn apply(
        &self,
        model: &mut impl Module,
        config: &Config,
        mesh: &DeviceMesh,
    ) -> Result<Option<DataParallel>> {
        self.check(config, mesh.shape())?;
        if let Some(submesh) = submesh(mesh, &TENSOR_AXES)? {
            parallelize_module(model, &submesh, &self.plan(config, mesh.shape()))?;
        }
        if let Some((submesh, mixture)) = submesh(mesh, &["ep"])?.zip(config.mixture.as_ref()) {
            parallelize_module(model, &submesh, &plans::expert_parallel(mixture))?;
        }
        if let Some(style) = self.recompute.clone() {
            parallelize_module(model, mesh, &Plan::new().with(plans::layers(config), style))?;
        }
        let (cutting, replicating): (&[_], &[_]) = match mesh.axis("fsdp") {
            Ok(_) => (&["fsdp", "ep", "cp"], &["dp"]),
            Err(_) => (&[], &["dp", "ep", "cp"]),
        };
        let replicas = submesh(mesh, replicating)?.filter(|_| self.trains);
        if let Some(dtype) = self.compute_dtype {
            parallelize_module(model, mesh, &Plan::new().with("", MixedPrecision::new(dtype)))?;
        }
        let mut reduce_dtype = None;
        if self.narrow_wire {
            parallelize_module(model, mesh, &Plan::new().with("", NarrowWire::new()))?;
            reduce_dtype = self.compute_dtype.or(model.parameters().first().map(Param::dtype));
        }
        let Some(shards) = submesh(mesh, cutting)? else {
            let options = reduce_dtype
                .into_iter()
                .fold(ReplicateOptions::new(), ReplicateOptions::reduce_dtype);
            return replicas.map(|replicas| replicate_with(model, &replicas, &options)).transpose();
        };
        let mut options = FullyShard::new()
            .unit(plans::layers(config))
            .reshard_after_forward(self.reshard_after_forward);
        options = reduce_dtype.into_iter().fold(options, FullyShard::reduce_dtype);
        options = replicas.iter().fold(options, FullyShard::replicate_on);
        fully_shard(model, &shards, &options).map(Some)
    }

    pub(crate) fn apply_pipeline(
        &self,
        model: &mut impl Module,
        config: &Config,
        mesh: &DeviceMesh,
    ) -> Result<Pipelined> {
        let stages = submesh(mesh, &["pp"])?.unwrap_or_else(|| mesh.local());
        self.pipeline.clone().stages(plans::layers(config)).apply(model, &stages)
    }
}

/// Those of `names` along which `mesh` has several ranks, with their sizes.
fn active(mesh: &MeshShape, names: &[&'static str]) -> Vec<(&'static str, usize)> {
    let sized = names.iter().filter_map(|&name| Some((name, mesh.sizes()[mesh.axis(name).ok()?])));
    sized.filter(|&(_, size)| size > 1).collect()
}

fn submesh(mesh: &DeviceMesh, names: &[&'static str]) -> Result<Option<DeviceMesh>> {
    let axes = active(mesh.shape(), names);
    (!axes.is_empty()).then(|| mesh.submesh(axes.iter().map(|(name, _)| name))).transpose()
}

/// How `mesh` cuts ids of shape `[rows, length]`.
pub(crate) fn batch_placements(mesh: &DeviceMesh, length: usize) -> Vec<Placement> {
    let by_cp = |(axis, on): (&String, _)| match axis == "cp" {
        true => positions::cut(length, context_ranks(mesh)).into(),
        false => on,
    };
    mesh.names().iter().zip(row_placements(mesh)).map(by_cp).collect()
}

/// How `mesh` cuts their rows alone.
pub(crate) fn row_placements(mesh: &DeviceMesh) -> Vec<Placement> {
    let on = |axis: &String| {
        if DATA_AXES.contains(&axis.as_str()) { Placement::shard(0) } else { Placement::Replicate }
    };
    mesh.names().iter().map(on).collect()
}

/// Into how many parts `mesh` cuts the rows.
pub(crate) fn data_ranks(mesh: &DeviceMesh) -> usize {
    active(mesh.shape(), &DATA_AXES).iter().map(|(_, size)| size).product()
}

/// Into how many parts `mesh` cuts the positions.
pub(crate) fn context_ranks(mesh: &DeviceMesh) -> usize {
    active(mesh.shape(), &["cp"]).iter().map(|(_, size)| size).product()
}
