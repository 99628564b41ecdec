//! Carries out one redistribution on random values, and compares every piece.

use fastrand::Rng;
use shardwise_mesh::Log;
use shardwise_tensor::{Call, DType, Device, Result, Tensor, ensure};

use super::layouts::spread;
use crate::{DTensor, Layout};

/// Every rank builds the whole tensor, so this bounds its elements times the ranks.
const MAX_ELEMENTS: usize = 1 << 28;

/// Moves a random tensor from one layout to another, on the same mesh or not, and checks this
/// rank's new piece against the whole tensor. Gives the recording of the move alone. All ranks
/// must call it, with the same seed.
#[track_caller]
pub fn check_redistribution(from: &Layout, to: &Layout, dtype: DType, seed: u64) -> Result<Log> {
    let (_call, world) = (Call::enter("check_redistribution"), from.mesh().world());
    ensure!(
        from.numel().saturating_mul(world.size()) <= MAX_ELEMENTS,
        "shape {:?} is too large to check on {} ranks: elements x ranks may be 2^28 at most",
        from.shape(),
        world.size()
    );
    // Whole numbers that the dtype holds exactly, so that the comparison needs no tolerance.
    let limit = match dtype {
        DType::Bool => 2,
        DType::U8 | DType::BF16 | DType::F16 => 256,
        _ => 10_000,
    };
    let mut rng = Rng::with_seed(seed);
    let values = (0..from.numel()).map(|_| rng.i64(0..limit)).collect();
    let whole = Tensor::from_vec(values, from.shape())?.to_dtype(dtype)?;
    let source = spread(&whole, from, &mut rng)?;

    let (moved, log) = world.record(|| source.to_layout(to))?;
    let settled = moved.to_layout(&to.reduced())?;
    if to.mesh().coordinate().is_some() {
        let wanted = DTensor::cut_from(&whole, &to.reduced())?;
        let [got, wanted] = [settled, wanted].map(|x| x.local_tensor().to_device(Device::Cpu));
        let (got, wanted) = (got?, wanted?);
        ensure!(
            moved.layout() == to
                && got.shape() == wanted.shape()
                && got.to_bytes()? == wanted.to_bytes()?,
            "from {from:?} to {to:?}, rank {} got\n{got:#}\nand should have\n{wanted:#}",
            world.rank()
        );
    }
    Ok(log)
}
