//! Which weights belong to a run. They are known by their values, so a folder may be moved, copied
//! or split into other files.

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use shardwise_dtensor::{DTensor, Placement};
use shardwise_mesh::DeviceMesh;
use shardwise_mesh::seam::Exchange;
use shardwise_parallel::Module;
use shardwise_tensor::Result;

/// The fingerprints of a run's weights. Checkpoints store it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Lineage {
    /// Of the files that it started from. Random weights have none.
    pub start: Option<String>,
    /// Of those that it has resumed from or exported.
    pub own: Vec<String>,
    /// Whether the first release began the run.
    pub is_of_first_release: bool,
}

impl Lineage {
    pub fn add(&mut self, fingerprint: String) {
        if !self.own.contains(&fingerprint) {
            self.own.push(fingerprint);
        }
    }
}

/// The sum of a hash of each element with its place, which is the same on any mesh. It is stored,
/// so it must never change. All ranks must call it, and get nothing if any has no `share`.
pub(crate) fn fingerprint(mesh: &DeviceMesh, share: Option<u64>) -> Result<Option<String>> {
    let mine = [share.is_some().into(), share.unwrap_or(0) as usize];
    let mut shares = Exchange::new(mesh.whole_group()?)?.all_gather(&mine)?.into_iter().tuples();
    let sum =
        shares.try_fold(0, |sum, (known, share)| (known == 1).then(|| share.wrapping_add(sum)));
    Ok(sum.map(|sum| format!("{sum:016x}")))
}

/// Tensors with their paths.
pub(crate) type Named = Vec<(String, DTensor)>;

/// The [`fingerprint`] of tensors that all ranks have.
pub(crate) fn fingerprint_of(mesh: &DeviceMesh, values: &Named) -> Result<String> {
    Ok(fingerprint(mesh, Some(share(values)?))?.unwrap_or_default())
}

/// The values of the parameters of `module`.
pub(crate) fn values(module: &impl Module) -> Result<Named> {
    module.named_parameters().into_iter().map(|(path, param)| Ok((path, param.value()?))).collect()
}

/// This rank's part in the [`fingerprint`] of `values`.
pub(crate) fn share(values: &Named) -> Result<u64> {
    values.iter().try_fold(0_u64, |sum, (name, value)| Ok(sum.wrapping_add(hash(name, value)?)))
}

fn hash(name: &str, value: &DTensor) -> Result<u64> {
    let (layout, piece) = (value.layout(), value.local_tensor());
    let mut axes = layout.placements().into_iter().zip(layout.mesh().coordinate().unwrap_or(&[]));
    if piece.numel() == 0
        || layout.mesh().coordinate().is_none()
        || axes.any(|(placement, &at)| placement == Placement::Replicate && at > 0)
    {
        return Ok(0);
    }
    let mut places = vec![u64::from(crc32fast::hash(name.as_bytes())) << 32];
    let (mut held, mut stride) = (layout.held(), value.numel() as u64);
    let columns = held.pop().unwrap_or_else(|| Vec::from_iter(Some(0..1)));
    for (runs, &size) in held.iter().zip(value.shape()) {
        stride /= size as u64;
        let within =
            |place| runs.iter().cloned().flatten().map(move |at| place + at as u64 * stride);
        places = places.into_iter().flat_map(within).collect();
    }
    let (bytes, mut sum) = (piece.to_bytes()?, 0_u64);
    let mut elements = bytes.chunks(value.dtype().size());
    for (row, run) in places.into_iter().cartesian_product(&columns) {
        for (column, element) in run.clone().zip(&mut elements) {
            let bits = element.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
            sum = sum.wrapping_add(mix(mix(row.wrapping_add(column as u64)) ^ bits));
        }
    }
    Ok(sum)
}

/// Each bit of the result depends on all of `x`, and no two inputs give the same.
pub(crate) fn mix(x: u64) -> u64 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let x = (x ^ x >> 32).wrapping_mul(ODD);
    let x = (x ^ x >> 29).wrapping_mul(ODD);
    x ^ x >> 32
}
