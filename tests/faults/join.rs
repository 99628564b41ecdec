//! Ranks without a closure: a program that has its own threads keeps each `World` itself.

use std::thread;
use std::time::Duration;

use shardwise_mesh::{Launch, ReduceOp, World};
use shardwise_tensor::{ErrorKind, Result};

use crate::assert_fails;
use crate::scenarios::ones;

/// What a server might keep between requests.
struct Service {
    world: World,
}

impl Service {
    /// Each request is on a thread of its own, as it may be in an async runtime.
    fn serve(&self) -> Result<f32> {
        let count =
            || self.world.all().all_reduce(&ones(&self.world, &[1])?, ReduceOp::Sum)?.wait();
        thread::scope(|scope| scope.spawn(|| Ok(count()?.to_vec()?[0])).join().unwrap())
    }
}

/// Joins twice in a row, and serves a few requests each time.
pub fn serve_and_shut_down(launch: &Launch, size: usize) {
    for _ in 0..2 {
        let serve = move |service: Service| {
            (0..3).for_each(|_| assert_eq!(service.serve().unwrap(), size as f32));
            service.world.shutdown().unwrap();
            assert_fails(service.serve(), ErrorKind::Usage, "has shut down");
        };
        let spawn = |world| thread::spawn(move || serve(Service { world }));
        let threads = Vec::from_iter(launch.join().unwrap().into_iter().map(spawn));
        assert!(!threads.is_empty());
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    }
}

#[test]
fn worlds_are_kept_in_structs_and_used_from_any_thread() {
    serve_and_shut_down(&Launch::new(3), 3);
}

#[test]
fn a_world_that_is_dropped_releases_its_peers() {
    for (panics, words) in [(false, "rank 1 returned without joining"), (true, "rank 1 panicked")] {
        let mut worlds = Launch::new(2).join().unwrap();
        let other = worlds.pop();
        let thread = thread::spawn(move || other.map(|_world| assert!(!panics, "a bug")));
        assert_fails(Service { world: worlds.remove(0) }.serve(), ErrorKind::PeerFailed, words);
        assert_eq!(thread.join().is_err(), panics);
    }
}

/// A launch would end the process, since rank 1 never stops. Nor is there one to keep the clock.
#[test]
fn a_frozen_rank_does_not_end_the_process() {
    let launch = Launch::new(2).timeout(Duration::from_secs(1)).grace(Duration::ZERO);
    let worlds = launch.join().unwrap();
    assert_fails(worlds[0].all().barrier().unwrap().wait(), ErrorKind::Timeout, "rank 1 never");
    worlds[0].shutdown().unwrap();
    thread::sleep(Duration::from_millis(500));
    assert_fails(worlds[1].all().barrier(), ErrorKind::Timeout, "rank 1 never arrived");
}
