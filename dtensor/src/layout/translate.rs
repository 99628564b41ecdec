//! From placements to a layout, and back.

use shardwise_tensor::{Result, ensure, usage};

use super::{Axes, DimList, Layout, Placement, Shard, resolve_dim};

/// A piece has a run of indices for each group, and these are listed.
const MAX_GROUPS: usize = 1 << 22;

impl Layout {
    /// One placement for each axis, which [`Layout::new`] turns into this layout again.
    pub fn placements(&self) -> Vec<Placement> {
        let names = self.mesh().names();
        let mut placements = vec![Placement::Replicate; names.len()];
        for axis in self.pending_axes().iter() {
            placements[axis] = Placement::Partial(self.reduction());
        }
        for (index, dim) in self.dims().iter().enumerate() {
            let mut groups = 1;
            for factor in dim.factors().iter().filter(|_| !dim.is_whole()) {
                let unit = dim.size() / groups / factor.size;
                for (position, cut) in factor.cuts.iter().enumerate() {
                    let earlier = &factor.cuts[..position];
                    let out_of_order = earlier.iter().any(|other| other.axis > cut.axis);
                    let after = out_of_order.then(|| names[earlier[position - 1].axis].clone());
                    placements[cut.axis] =
                        Shard { dim: index as isize, groups, unit, after }.into();
                }
                groups *= factor.size;
            }
        }
        placements
    }

    /// Clears the given axes, then gives each its new placement. A plain cut of a dim that the other
    /// axes have cut in groups or units divides each rank's piece further.
    pub(super) fn place(&self, changes: Vec<(usize, Placement)>) -> Result<Layout> {
        let changed: Axes = changes.iter().map(|(axis, _)| *axis).collect();
        let (mut pending, mut reduction) = (self.pending_axes() - changed, self.reduction());
        let mut shards = Vec::new();
        for (axis, placement) in changes {
            match placement {
                Placement::Shard(shard) => shards.push((axis, shard)),
                Placement::Partial(wanted) if self.mesh().sizes()[axis] > 1 => {
                    ensure!(
                        pending.is_empty() || wanted == reduction,
                        "a layout can't have both P({reduction}) and P({wanted}): the result \
                         would depend on which came first"
                    );
                    (pending, reduction) = (pending | Axes::one(axis), wanted);
                }
                Placement::Partial(_) | Placement::Replicate => {}
            }
        }
        let mut dims: DimList = self.dims().iter().map(|dim| dim.without(changed)).collect();
        for (axis, shard) in self.in_cutting_order(shards, changed)? {
            let dim = &mut dims[shard.dim as usize];
            let Shard { groups, unit, .. } = shard;
            let (name, size) = (&self.mesh().names()[axis], dim.size());
            ensure!(
                groups.checked_mul(unit).is_some_and(|n| n > 0 && size.is_multiple_of(n)),
                "dim {} of shape {:?} is not a multiple of groups x unit = {groups} x {unit}",
                shard.dim,
                self.shape()
            );
            ensure!(groups <= MAX_GROUPS, "groups={groups} is past the limit of {MAX_GROUPS}");
            let (cut, follows) =
                (self.cut_by(axis), shard.is_plain() && !(dim.axes() - changed).is_empty());
            let further = || follows.then(|| dim.cut_further(cut));
            *dim = dim.cut(cut, groups, unit).or_else(further).ok_or_else(|| {
                usage!(
                    "{} on axis {name:?} would cut across the pieces of {}; give the axes the \
                     same unit and groups",
                    Placement::from(shard),
                    self.name_axes(dim.axes())
                )
            })?;
        }
        Ok(Layout::from_dims(self.mesh(), dims, pending, reduction))
    }

    /// Orders cuts as given, except that each waits for the axis that it comes `after`. Dims are
    /// resolved, and `unit` and `groups` inherited.
    fn in_cutting_order(
        &self,
        mut waiting: Vec<(usize, Shard)>,
        changed: Axes,
    ) -> Result<Vec<(usize, Shard)>> {
        let mesh = self.mesh();
        let mut ordered: Vec<(usize, Shard)> = Vec::new();
        while !waiting.is_empty() {
            let waits_for = |name| waiting.iter().any(|(axis, _)| &mesh.names()[*axis] == name);
            let next = waiting.iter().position(|(_, s)| !s.after.as_ref().is_some_and(waits_for));
            let next = next.ok_or_else(|| usage!("the after= of the placements form a cycle"))?;
            let (axis, mut shard) = waiting.remove(next);
            let index = resolve_dim(shard.dim, self.shape())?;
            shard.dim = index as isize;
            if let Some(name) = &shard.after {
                let before = mesh.axis(name)?;
                let around = if changed.contains(before) {
                    let found = ordered.iter().find(|(a, s)| *a == before && s.dim == shard.dim);
                    found.map(|(_, other)| (other.groups, other.unit))
                } else {
                    // The normal form has no trace of a cut that divides nothing.
                    let idle = mesh.sizes()[before] == 1 || self.shape()[index] == 0;
                    self.dims()[index].around(before).or(idle.then_some((1, 1)))
                };
                let around = around
                    .ok_or_else(|| usage!("after={name} needs axis {name:?} to cut dim {index}"))?;
                if shard.is_plain() {
                    (shard.groups, shard.unit) = around;
                }
            }
            ordered.push((axis, shard));
        }
        Ok(ordered)
    }
}
