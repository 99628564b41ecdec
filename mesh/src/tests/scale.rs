//! What the checks cost the busiest rank, as the job grows. `--nocapture` shows the figures.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use shardwise_tensor::ErrorKind;

use super::cluster::{Cluster, Process};
use super::floats;
use crate::collective::ReduceOp;
use crate::device_mesh::DeviceMesh;
use crate::rendezvous::Usage;

/// The sockets of all ranks are in this one process.
fn cluster(size: usize) -> Cluster {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    Cluster::new(size).beside()
}

fn usage(process: &Process) -> Usage {
    process.network.lock().unwrap().as_ref().unwrap().usage()
}

#[test]
fn a_collective_costs_the_busiest_rank_no_more_than_the_logarithm_of_the_size() {
    for size in [4_usize, 32, 256] {
        let all_are_here = Barrier::new(size);
        let costs = cluster(size).run(|world, process| {
            let cost = |group: crate::Group| {
                let before = usage(process);
                all_are_here.wait();
                let sum = group.all_reduce(&floats(&[1.]), ReduceOp::Sum)?.wait()?;
                // A wait of the library's would send probes if this machine were slow.
                while !process.last_check.lock().unwrap().as_ref().unwrap().has_passed() {
                    thread::sleep(Duration::from_millis(5));
                }
                all_are_here.wait();
                let after = usage(process);
                all_are_here.wait();
                assert_eq!(sum.to_vec::<f32>()?, [group.size() as f32]);
                Ok([after.messages - before.messages, after.bytes - before.bytes, after.sockets])
            };
            let mesh = DeviceMesh::new(&world, [("dp", size / 2), ("tp", 2)])?;
            Ok([cost(world.all())?, cost(mesh.group("dp")?)?])
        });
        let costs = Vec::from_iter(costs.into_iter().map(Result::unwrap));
        for (at, group) in ["all", "then every second"].into_iter().enumerate() {
            let [messages, bytes, sockets] =
                [0, 1, 2].map(|kind| costs.iter().map(|cost| cost[at][kind]).max().unwrap());
            println!(
                "{size} ranks, {group}: {messages} messages, {bytes} bytes, {sockets} sockets"
            );
            let limit = 3 * size.ilog2() as usize;
            assert!((2..=limit).contains(&messages) && bytes <= 64 * limit);
            assert!(sockets <= limit * (1 + at));
        }
    }
}

#[test]
fn a_mismatch_among_256_names_the_rank_and_both_call_sites() {
    let line = line!() + 4;
    let results = cluster(256).run(|world, _| {
        let (group, x) = (world.all(), floats(&[1.]));
        let handle = match world.rank() {
            201 => group.all_reduce(&x, ReduceOp::Max),
            _ => group.all_reduce(&x, ReduceOp::Sum),
        };
        handle?.wait().and_then(|_| world.synchronize())
    });
    let expected = format!(
        "ranks disagree on collective 1 of group \"world\" [0, 1, 2, 3, .. 255 (256 ranks)]\n  \
         ranks 0, 1, 2, 3, .. 255 (255 ranks): all_reduce(sum) f32[1] at {file}:{}\n  \
         rank 201:                             all_reduce(max) f32[1] at {file}:{line}",
        line + 1,
        file = file!()
    );
    for error in results.into_iter().map(Result::unwrap_err) {
        assert_eq!((error.kind(), error.message()), (ErrorKind::Mismatch, &*expected));
    }
}
