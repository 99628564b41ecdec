//! The tests that need a GPU, or the stand-in: `tests/gpu/stand-in cargo test ...`.
//!
//! On real hardware, pass `--skip stand_in --include-ignored`.

mod against_cpu;
mod large;
mod runtime;
mod stand_in;
mod stand_in_streams;
mod stand_in_waits;
#[expect(dead_code, reason = "the suite's own `run` is for the processor")]
#[path = "../suite/main.rs"]
mod suite;
mod tuned;

use shardwise_tensor::{Device, Result};
use suite::oracle;

const GPU: Device = Device::Cuda(0);

fn run(body: fn(Device) -> Result<()>) -> Result<()> {
    body(GPU)
}
