//! An MLP that is written in candle, cut over the ranks of a Shardwise mesh.
//!
//! `cargo run --manifest-path examples/candle/Cargo.toml`
//!
//! candle does all of the arithmetic. Shardwise starts the ranks, says which part of each weight a rank
//! holds, and adds up their results.

use candle_core::{Device, Module, Storage, Tensor};
use shardwise::{DType, DeviceMesh, Group, Layout, RawParts, Reduction, Result};
use shardwise::{ensure, launch, usage};

const WIDTH: usize = 16;
const HIDDEN: usize = 18;

/// The model, which knows nothing of ranks.
struct Mlp {
    /// `[hidden, width]`.
    up: Tensor,
    /// `[width, hidden]`.
    down: Tensor,
}

impl Module for Mlp {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        x.matmul(&self.up.t()?)?.gelu()?.matmul(&self.down.t()?)
    }
}

impl Mlp {
    /// This rank's hidden units. Its output is then one term of the whole model's.
    fn shard(&self, mesh: &DeviceMesh) -> Result<Self> {
        let held = Layout::new([HIDDEN], mesh, "S(0)")?.held();
        // A rank may hold none.
        let units = held[0].first().cloned().unwrap_or_default();
        let cut =
            |weight: &Tensor, dim| weight.narrow(dim, units.start, units.len())?.force_contiguous();
        Ok(Self {
            up: cut(&self.up, 0).map_err(failed)?,
            down: cut(&self.down, 1).map_err(failed)?,
        })
    }
}

fn failed(error: candle_core::Error) -> shardwise::Error {
    usage!("candle: {error}")
}

/// A candle tensor of f32 as one of ours, over the same memory.
fn wrap(x: &Tensor) -> Result<shardwise::Tensor> {
    let (storage, layout) = x.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else { return Err(usage!("{x:?} is not on the CPU")) };
    let first = storage.as_slice::<f32>().map_err(failed)?[layout.start_offset()..].as_ptr();
    let parts = RawParts::new(first, DType::F32, layout.dims()).strides(layout.stride());
    // SAFETY: the clone keeps the storage alive, and this program changes no candle tensor in place.
    let wrapped = unsafe { shardwise::Tensor::from_raw_parts(parts, x.clone())? };
    assert_eq!(wrapped.as_ndarray::<f32>()?.as_ptr(), first);
    Ok(wrapped)
}

/// The sum of `x` over `group`. The result is copied once, since candle holds only `Vec`s of its own.
fn all_reduce(x: &Tensor, group: &Group) -> Result<Tensor> {
    let sum = group.all_reduce(&wrap(x)?, Reduction::Sum)?.wait()?;
    Tensor::from_vec(sum.to_vec::<f32>()?, sum.shape(), &Device::Cpu).map_err(failed)
}

/// Numbers that are the same in every process.
fn wave(rows: usize, columns: usize, step: f64) -> candle_core::Result<Tensor> {
    let counts = Tensor::arange(0_f32, (rows * columns) as f32, &Device::Cpu)?;
    (counts * step)?.sin()?.reshape((rows, columns))
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let whole = Mlp { up: wave(HIDDEN, WIDTH, 0.37)?, down: wave(WIDTH, HIDDEN, 0.91)? };
    let x = wave(4, WIDTH, 0.43)?;
    let wanted = whole.forward(&x)?;
    let largest = |x: &Tensor| x.abs()?.max_all()?.to_scalar::<f32>();

    for ranks in [1, 3, 5, 7] {
        let errors = launch(ranks, |world| {
            let mesh = DeviceMesh::new(&world, [("tp", ranks)])?;
            let term = whole.shard(&mesh)?.forward(&x).map_err(failed)?;
            let y = all_reduce(&term, &mesh.group("tp")?)?;
            let error = (y - &wanted).and_then(|off| Ok(largest(&off)? / largest(&wanted)?));
            let error = error.map_err(failed)?;
            ensure!(error < 1e-5, "the result is {error:e} away from that of one device");
            Ok(error)
        })?;
        println!("tp={ranks}: the result of one device, to a relative error of {:.1e}", errors[0]);
    }
    Ok(())
}
