//! The MPI backend beside the bare MPI calls.
//!
//! Run it on an idle machine:
//!
//! ```text
//! cargo bench -p shardwise-mesh --features mpi --bench mpi \
//!     --config 'target."cfg(unix)".runner = "mpirun -n 2"'
//! ```

use std::ffi::{c_int, c_void};
use std::time::Instant;

use mpi_sys::*;
use shardwise_mesh::{Group, Handle, Launch, Launcher, ReduceOp};
use shardwise_tensor::seam::raw;
use shardwise_tensor::{DType, Device, Result, Tensor};

type Checked = fn(&Group, &Tensor) -> Result<Handle>;

/// Takes the input, the output, the input's length and one rank's share of it.
type Bare = unsafe fn(*mut c_void, *mut c_void, c_int, c_int) -> c_int;

#[expect(unsafe_op_in_unsafe_fn, reason = "each is one foreign call")]
const BARE: [Bare; 4] = {
    use {RSMPI_COMM_WORLD as WORLD, RSMPI_FLOAT as F32, RSMPI_SUM as SUM};
    unsafe fn all_reduce(x: *mut c_void, y: *mut c_void, whole: c_int, _: c_int) -> c_int {
        MPI_Allreduce(x, y, whole, F32, SUM, WORLD)
    }
    unsafe fn reduce_scatter(x: *mut c_void, y: *mut c_void, _: c_int, share: c_int) -> c_int {
        MPI_Reduce_scatter_block(x, y, share, F32, SUM, WORLD)
    }
    unsafe fn all_gather(x: *mut c_void, y: *mut c_void, whole: c_int, _: c_int) -> c_int {
        MPI_Allgather(x, whole, F32, y, whole, F32, WORLD)
    }
    unsafe fn all_to_all(x: *mut c_void, y: *mut c_void, _: c_int, share: c_int) -> c_int {
        MPI_Alltoall(x, share, F32, y, share, F32, WORLD)
    }
    [all_reduce, reduce_scatter, all_gather, all_to_all]
};

const CHECKED: [(&str, Checked); 4] = [
    ("all_reduce", |group, x| group.all_reduce(x, ReduceOp::Sum)),
    ("reduce_scatter", |group, x| group.reduce_scatter(x, ReduceOp::Sum)),
    ("all_gather", Group::all_gather),
    ("all_to_all", Group::all_to_all),
];

const BATCHES: usize = 15;

fn main() -> Result<()> {
    let Some(launcher) = Launcher::detect()? else {
        eprintln!("this benchmark needs mpirun; the top of benches/mpi.rs has the command");
        return Ok(());
    };
    let (ranks, prints) = (launcher.size(), launcher.rank() == 0);
    if prints {
        println!("{:16}{:>10}{:>12}{:>12}{:>8}", "", "bytes", "ours (us)", "bare (us)", "ratio");
    }
    for ((name, checked), bare) in CHECKED.into_iter().zip(BARE) {
        for bytes in [64usize, 4 << 10, 256 << 10, 1 << 20, 8 << 20] {
            let (share, calls) = (bytes.div_ceil(4 * ranks), ((32 << 20) / bytes).min(1000));
            let mut input = Tensor::full(&[share * ranks], 1, DType::F32, Device::Cpu)?;
            let mut output = Tensor::zeros(&[share * ranks * ranks], DType::F32, Device::Cpu)?;
            let ours = Launch::new(ranks).threads(1).run(|world| {
                let group = world.all();
                median(calls, || checked(&group, &input)?.wait().map(drop))
            })?[0];
            let (x, y) = (raw::as_mut_ptr(&mut input)?, raw::as_mut_ptr(&mut output)?);
            let theirs = median(calls, || {
                // SAFETY: the buffers are large enough, and between launches nothing else uses MPI.
                let code = unsafe { bare(x.cast(), y.cast(), (share * ranks) as _, share as _) };
                assert_eq!(code, 0);
                Ok(())
            })?;
            if prints {
                println!("{name:16}{bytes:>10}{ours:>12.1}{theirs:>12.1}{:>8.2}", ours / theirs);
            }
        }
    }
    Ok(())
}

fn median(calls: usize, call: impl Fn() -> Result<()>) -> Result<f64> {
    let mut times = [0.; BATCHES];
    for time in &mut times {
        let start = Instant::now();
        (0..calls).try_for_each(|_| call())?;
        *time = start.elapsed().as_secs_f64() * 1e6 / calls as f64;
    }
    times.sort_by(f64::total_cmp);
    Ok(times[BATCHES / 2])
}
