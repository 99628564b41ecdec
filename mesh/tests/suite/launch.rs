use std::time::Duration;

use shardwise_mesh::{Backend, DeviceKind, Launch, World, launch};
use shardwise_tensor::Result;

use crate::{assert_refused, floats};

#[test]
fn each_rank_counts_its_own_memory() {
    let peaks = launch(3, |world| {
        drop(floats(&vec![0.; 100 * world.rank()]));
        Ok((world.memory().peak(), world.memory().live()))
    });
    assert_eq!(peaks.unwrap(), [(0, 0), (400, 0), (800, 0)]);
}

#[test]
fn a_rank_has_room_for_deep_recursion() {
    fn descend(depth: usize) -> usize {
        let frame = std::hint::black_box([1u8; 4096]);
        if depth == 0 { 0 } else { descend(depth - 1) + usize::from(frame[depth % 4096]) }
    }
    for backend in [Backend::Threads, Backend::Fake] {
        assert_eq!(Launch::new(1).backend(backend).run(|_| Ok(descend(2500))).unwrap(), [2500]);
    }
}

#[test]
fn the_fake_backend_launches_rank_0_alone() {
    let worlds = Launch::new(16_384).backend(Backend::Fake).run(|world| {
        world.all().barrier()?.wait()?;
        Ok((world.rank(), world.size(), world.backend()))
    });
    assert_eq!(worlds.unwrap(), [(0, 16_384, Backend::Fake)]);
}

#[test]
fn a_timeout_too_long_to_reach_is_allowed() {
    let launch = Launch::new(2).timeout(Duration::MAX);
    let timeouts = launch.run(|world| {
        std::thread::sleep(Duration::from_millis(30 * world.rank() as u64));
        world.all().barrier()?.wait().map(|()| world.timeout())
    });
    assert_eq!(timeouts.unwrap(), [Some(Duration::MAX); 2]);
}

#[test]
fn a_world_that_outlives_its_launch_refuses_to_communicate() {
    let worlds = launch(2, Ok).unwrap();
    assert_refused(worlds[0].all().barrier(), "has shut down");
}

#[test]
fn bad_options_are_refused() {
    let nothing = |_| Ok(());
    assert_refused(launch(0, nothing), "not 0");
    assert_refused(launch(5000, nothing), "too many to run as threads");
    assert_refused(Launch::new(1).threads(0).run(nothing), "at least one thread");
    assert_refused(Launch::new(1).timeout(Duration::ZERO).run(nothing), "longer than zero");
    assert_refused(World::fake(4, 4), "no rank 4 in a world of 4");
    assert_refused(World::fake(0, usize::MAX), "1 to 1048576 ranks");
}

#[test]
fn backends_and_devices_parse_from_their_names() -> Result<()> {
    for backend in [Backend::Threads, Backend::Nccl, Backend::Mpi, Backend::Fake] {
        assert_eq!(backend.to_string().parse::<Backend>()?, backend);
    }
    assert_eq!("CUDA".parse::<DeviceKind>()?, DeviceKind::Cuda);
    assert_refused("gloo".parse::<Backend>(), "use threads, nccl, mpi or fake");
    assert_refused("gpu".parse::<DeviceKind>(), "use cpu or cuda");
    Ok(())
}
