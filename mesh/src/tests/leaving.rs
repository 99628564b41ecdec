//! Worlds that are dropped without `shutdown`.

use std::thread;

use shardwise_tensor::ErrorKind;

use super::access::count;
use super::assert_fails;
use super::cluster::Cluster;

/// Rank 0 does nothing until the drop has returned, even if that owes it a call.
#[test]
fn a_dropped_world_does_not_wait_for_an_idle_process() {
    let leave = |owes_a_call: bool| {
        let cluster = Cluster::new(2);
        let idle = thread::scope(|scope| {
            scope.spawn(|| {
                let world = cluster.join(1).unwrap();
                drop(owes_a_call.then(|| world.all().barrier().unwrap()));
            });
            cluster.join(0).unwrap()
        });
        assert_fails(idle.shutdown(), ErrorKind::PeerFailed, "rank 1 dropped its world");
    };
    thread::scope(|scope| {
        scope.spawn(|| leave(true));
        leave(false);
    });
}

#[test]
fn a_world_that_is_dropped_as_the_others_end_is_no_failure() {
    let cluster = Cluster::new(2);
    thread::scope(|scope| {
        scope.spawn(|| count(&cluster.join(1).unwrap(), &[0, 1]).unwrap());
        assert_eq!(cluster.process(0, |world, _| count(&world, &[0, 1])).unwrap(), 2.);
    });
}
