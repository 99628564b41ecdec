//! Each kernel against a naive oracle in `f64`. Test bodies take the device that they run on.

/// Makes tests of functions of a device.
macro_rules! on_each_device {
    ($($body:ident),* $(,)?) => {
        mod cpu {
            $(#[test]
            fn $body() -> shardwise_tensor::Result<()> {
                for count in [1, 3] {
                    let _threads = shardwise_tensor::Threads::new(count)?.install();
                    super::$body(shardwise_tensor::Device::Cpu)?;
                }
                Ok(())
            })*
        }
    };
}

mod attention;
mod elementwise;
mod index;
mod matmul;
mod movement;
mod oracle;
mod random;
mod reduce;
mod rows;
mod values;
