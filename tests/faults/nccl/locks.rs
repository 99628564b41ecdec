//! Calls that wait for the GPU within the driver, and hold up other threads meanwhile.

use std::ffi::c_int;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, fs, thread};

use shardwise_mesh::{ReduceOp, World};
use shardwise_tensor::seam::raw::{Gpu, Library};
use shardwise_tensor::{DType, ErrorKind, Result, Tensor, Unary};
use tempfile::TempDir;

use super::{LOCKS, communicators, count, on_nccl};
use crate::processes::{by_hand, is_worker, signal_self};
use crate::scenarios::ones;
use crate::{alone, assert_fails};

/// Each needs what no collective has loaded: a module, a kernel of it, cuBLAS and one of its kernels.
const FIRST_USES: [fn(&Tensor) -> Result<Tensor>; 4] = [
    |x| x.cumsum(0, false),
    |x| x.unary(Unary::Gelu),
    |x| x.matmul(x, DType::F32),
    |x| x.matmul(&x.transpose(0, 1)?, DType::F32),
];

/// Uses something new behind each of its collectives, and ever more memory. Ranks take turns to be late.
fn work_behind_collectives(world: &World) -> Result<()> {
    let x = ones(world, &[32, 32])?;
    count(world, &Vec::from_iter(0..world.size()))?;
    for round in 0..12 {
        if round % world.size() == world.rank() {
            thread::sleep(Duration::from_millis(20));
        }
        let sum = world.all().all_reduce(&x, ReduceOp::Sum)?;
        let _more = Tensor::empty(&[(round + 1) << 16], DType::F32, world.device())?;
        FIRST_USES[round % FIRST_USES.len()](&x)?;
        // A new group needs a new communicator.
        let pair = [0, 1 + round % (world.size() - 1)];
        if pair.contains(&world.rank()) {
            assert_eq!(count(world, &pair)?, 2.);
        }
        assert_eq!(sum.wait()?.to_vec::<f32>()?, [world.size() as f32; 1024]);
    }
    Ok(())
}

/// A cache with the usual kernels and no outcome of a trial, so that trials load and read too.
fn untried_cache() -> TempDir {
    let kernels = Path::new(&env::var("SHARDWISE_CACHE_DIR").unwrap()).join("kernels");
    let cache = tempfile::tempdir().unwrap();
    fs::create_dir_all(&kernels).unwrap();
    symlink(kernels, cache.path().join("kernels")).unwrap();
    cache
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn threads_load_and_allocate_while_their_collectives_are_under_way() {
    for lock in LOCKS {
        let cache = untried_cache();
        let folder = cache.path().to_str().unwrap();
        alone(&[("STANDIN_LOCK", lock), ("SHARDWISE_CACHE_DIR", folder)], || {
            on_nccl(3).run(|world| work_behind_collectives(&world)).unwrap();
        });
    }
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn processes_load_and_allocate_while_their_collectives_are_under_way() {
    if is_worker() {
        return drop(on_nccl(3).run(|world| work_behind_collectives(&world)).unwrap());
    }
    for lock in LOCKS {
        let cache = untried_cache();
        let folder = format!("SHARDWISE_CACHE_DIR={}", cache.path().display());
        let processes = by_hand(3, &[&format!("STANDIN_LOCK={lock}"), &folder]);
        processes.iter().for_each(|process| process.passed_in(1));
        assert!(fs::read_dir(cache.path().join("trials")).unwrap().count() > 0);
    }
}

/// Rank 2 keeps its pool growing, which waits for any GPU that has only its own half of a collective.
#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn a_thread_allocates_while_the_others_launch() {
    alone(&[("STANDIN_LOCK", "process")], || {
        let is_over = AtomicBool::new(false);
        let outcome = on_nccl(3).timeout(Duration::from_secs(20)).run(|world| {
            if world.rank() < 2 {
                let counts = (0..100).map(|_| count(&world, &[0, 1])).collect::<Result<Vec<_>>>();
                is_over.store(true, Ordering::Relaxed);
                return counts.map(|counts| assert_eq!(counts, [2.; 100]));
            }
            let mut kept = Vec::new();
            while !is_over.load(Ordering::Relaxed) {
                kept.push(Tensor::empty(&[1], DType::F32, world.device())?);
                thread::sleep(Duration::from_micros(20));
            }
            Ok(())
        });
        outcome.unwrap();
    });
}

/// Waits within the driver as a program's own CUDA code might, with no regard for collectives.
fn lock_pages() -> Result<()> {
    let (stand_in, mut pages) = (Library::nccl()?, 0);
    Gpu::get(0)?.bind()?;
    // SAFETY: these are the functions' signatures.
    unsafe {
        stand_in.function::<extern "C" fn()>("standinTolerateMisuse")?();
        let allocate: extern "C" fn(&mut usize, usize, u32) -> c_int =
            stand_in.function("cuMemHostAlloc")?;
        assert_eq!(allocate(&mut pages, 1, 0), 0);
    }
    Ok(())
}

/// Rank 0 is stuck in a load, behind a collective that rank 1 never joins.
#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn a_load_behind_a_collective_ends_when_its_peer_is_lost_or_late() {
    if !is_worker() {
        for lock in LOCKS.map(|lock| format!("STANDIN_LOCK={lock}")) {
            for load in ["LOAD=kernel", "LOAD=foreign"] {
                by_hand(2, &[&lock, load, "PEER=lost"])[0].passed_in(1);
                by_hand(2, &[&lock, load, "PEER=late"]).iter().for_each(|p| p.passed_in(1));
            }
        }
        return;
    }
    let is_lost = env::var("PEER").unwrap() == "lost";
    on_nccl(2).run(|world| count(&world, &[0, 1])).unwrap();
    let outcome =
        on_nccl(2).timeout(Duration::from_secs(if is_lost { 90 } else { 2 })).run(|world| {
            count(&world, &[0, 1])?;
            if world.rank() == 1 {
                if is_lost {
                    thread::sleep(Duration::from_millis(500));
                    signal_self("-KILL");
                }
                while communicators() > 0 {
                    thread::sleep(Duration::from_millis(5));
                }
                return world.synchronize();
            }
            let x = ones(&world, &[32, 32])?;
            let sum = world.all().all_reduce(&x, ReduceOp::Sum)?.wait()?;
            match env::var("LOAD").unwrap().as_str() {
                "kernel" => FIRST_USES[0](&x).map(drop)?,
                _ => lock_pages()?,
            }
            sum.to_vec::<f32>().map(|values| panic!("read {values:?}"))
        });
    match is_lost {
        true => assert_fails(outcome, ErrorKind::PeerFailed, "rank 1 was lost"),
        false => assert_fails(outcome, ErrorKind::Timeout, "rank 1 never arrived at collective 2"),
    };
    assert_eq!(communicators(), 0);
}
