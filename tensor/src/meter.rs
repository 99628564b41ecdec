//! What a shape-only kernel call would ask of a device, for models of time and of where values go.

use crate::context::{self, UNCOUNTED};
use crate::{DType, Kernel, Tensor};

/// The work of one kernel call.
#[derive(Clone, Copy, Debug)]
pub struct Load<'a> {
    /// Its results.
    pub writes: &'a [&'a Tensor],
    /// Its operands.
    pub reads: &'a [&'a Tensor],
    /// Floating-point operations, with no discount for a mask.
    pub flops: u128,
    /// The dtype in which they are done.
    pub dtype: DType,
    /// Whether they are those of attention.
    pub is_attention: bool,
    /// The bytes that it reads and writes. What it reads twice counts once.
    pub bytes: f64,
}

/// While it is [provided](context::provide), it is told of each shape-only call that the rank counts.
pub struct Meter(pub Box<dyn Fn(Load) + Send + Sync>);

#[cold]
pub(crate) fn note(kernel: &Kernel, writes: &[&Tensor], reads: &[&Tensor]) {
    let Some(meter) = context::provided::<Meter>().filter(|_| !UNCOUNTED.get()) else { return };
    let bytes =
        |all: &[&Tensor]| all.iter().map(|x| x.bytes().min(x.view().span()) as f64).sum::<f64>();
    let bytes = match kernel {
        // Only some of the table is touched.
        Kernel::Gather { .. } => 2.0 * bytes(writes) + bytes(&reads[1..]),
        Kernel::Scatter { .. } | Kernel::ScatterAdd { .. } => 2.0 * bytes(reads),
        Kernel::AdamW { .. } => 2.0 * bytes(writes) + bytes(reads),
        _ => bytes(writes) + bytes(reads),
    };
    let is_attention = matches!(kernel, Kernel::Attention(_) | Kernel::AttentionBackward(_));
    let dtype = reads.first().unwrap_or(&writes[0]).dtype();
    meter.0(Load { writes, reads, flops: kernel.flops(reads), dtype, is_attention, bytes });
}
