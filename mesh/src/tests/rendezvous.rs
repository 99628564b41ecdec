//! Processes that are slow, leave or come back while the ranks meet.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener};
use std::thread;
use std::time::Duration;

use shardwise_tensor::{ErrorKind, Result};

use super::access::{GREETING, PROOF, connect, count};
use super::assert_fails;
use super::cluster::Cluster;

fn count_all(cluster: &Cluster, rank: usize) -> Result<f32> {
    cluster.process(rank, |world, _| count(&world, &Vec::from_iter(0..cluster.size)))
}

/// Runs a process of a job of three, which leaves when only rank 2 is missing.
fn come_and_go(cluster: &Cluster, rank: usize) {
    let left = cluster.clone().timeout(1500).join(rank);
    assert_fails(left, ErrorKind::Timeout, "waiting for rank 2 to launch");
}

/// Rank 1 calls through a relay, which loses rank 0's answer to one call, or holds it back.
#[test]
fn ranks_meet_though_an_answer_is_late_or_lost() {
    for (spoiled, delay) in [(0, None), (1, None), (0, Some(Duration::from_millis(3200)))] {
        let cluster = Cluster::new(2);
        let mut far = cluster.clone();
        far.master = Cluster::new(2).master;
        let relay = TcpListener::bind(far.master).unwrap();
        thread::scope(|scope| {
            let ranks = [(&cluster, 0), (&far, 1)]
                .map(|(cluster, rank)| scope.spawn(move || count_all(cluster, rank)));
            // It takes two calls to join, and one more if the nonce was lost.
            for call in 0..if (spoiled, delay) == (0, None) { 3 } else { 2 } {
                let (leader, caller) = (connect(cluster.master), relay.accept().unwrap().0);
                thread::scope(|scope| {
                    scope.spawn(|| io::copy(&mut &caller, &mut &leader));
                    let mut handshake = (&leader).take((GREETING + PROOF) as u64);
                    io::copy(&mut handshake, &mut &caller).unwrap();
                    let mut answer = Vec::new();
                    (&leader).read_to_end(&mut answer).unwrap();
                    if let Some(delay) = if call == spoiled { delay } else { Some(Duration::ZERO) }
                    {
                        thread::sleep(delay);
                        // A rank that has the list needs no answer.
                        drop((&caller).write_all(&answer));
                    }
                    drop(caller.shutdown(Shutdown::Both));
                });
            }
            assert_eq!(ranks.map(|rank| rank.join().unwrap().unwrap()), [2.; 2]);
        });
    }
}

#[test]
fn a_rank_0_that_leaves_is_named_before_the_deadline() {
    let cluster = Cluster::new(3);
    thread::scope(|scope| {
        scope.spawn(|| come_and_go(&cluster, 0));
        assert_fails(cluster.join(1), ErrorKind::PeerFailed, "rank 0 was lost");
    });
}

#[test]
fn a_rank_that_leaves_is_named_when_the_last_one_comes() {
    let cluster = Cluster::new(3);
    thread::scope(|scope| {
        let leader = scope.spawn(|| count_all(&cluster, 0));
        come_and_go(&cluster, 1);
        for outcome in [count_all(&cluster, 2), leader.join().unwrap()] {
            assert_fails(outcome, ErrorKind::PeerFailed, "rank 1 was lost");
        }
    });
}

#[test]
fn a_process_that_is_restarted_takes_its_place_again() {
    for restarted in [0, 1] {
        let cluster = &Cluster::new(3);
        thread::scope(|scope| {
            let start = |rank| scope.spawn(move || count_all(cluster, rank));
            let stays = start(1 - restarted);
            come_and_go(cluster, restarted);
            // When one of two is turned away, the other has the place.
            let mut twins = [start(restarted), start(restarted)];
            while !twins.iter().any(|twin| twin.is_finished()) {
                thread::sleep(Duration::from_millis(5));
            }
            twins.sort_by_cached_key(|twin| twin.is_finished());
            let [again, _] = twins;
            assert_eq!([stays, again, start(2)].map(|t| t.join().unwrap().unwrap()), [3.; 3]);
        });
    }
}

#[test]
fn a_wrong_size_is_named_on_both_sides() {
    let (cluster, mut larger) = (Cluster::new(2).timeout(1500), Cluster::new(3));
    larger.master = cluster.master;
    let words = "the job's size is 2 on rank 0, but 3 on rank 2";
    thread::scope(|scope| {
        scope.spawn(|| {
            assert_fails(larger.clone().timeout(10_000).join(2), ErrorKind::Store, words)
        });
        let missed = cluster.join(0);
        assert_fails(missed.clone(), ErrorKind::Timeout, words);
        assert_fails(missed, ErrorKind::Timeout, "listening on loopback only");
    });
}
