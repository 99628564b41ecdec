//! Each kernel against a naive oracle in `f64`. Test bodies take the device that they run on.

use shardwise_tensor::context::Rank;
use shardwise_tensor::{Device, Result};

/// Makes tests of functions of a device. The `cuda` tests take this module in, with their own `run`.
macro_rules! on_each_device {
    ($($body:ident),* $(,)?) => {
        mod device {
            $(#[test]
            fn $body() -> shardwise_tensor::Result<()> {
                crate::run(super::$body)
            })*
        }
    };
}

pub(crate) mod attention;
mod custom;
mod elementwise;
mod index;
mod matmul;
mod movement;
pub(crate) mod oracle;
mod programs;
mod random;
mod reduce;
mod rows;
mod sample;
mod sharing;
mod training;
mod values;

fn run(body: fn(Device) -> Result<()>) -> Result<()> {
    [1, 3].into_iter().try_for_each(|count| {
        let rank = Rank::new();
        rank.set_threads(count)?;
        rank.context().enter(|| body(Device::Cpu))
    })
}
