//! Only a job's own ranks get in. Every socket here is one that the test's own job or mock opened.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use itertools::Itertools;
use shardwise_tensor::{ErrorKind, Result};

use super::cluster::{Cluster, TOKEN};
use super::{assert_fails, floats};
use crate::collective::ReduceOp;
use crate::world::World;

/// The protocol's name and a random number; and the length and tag of an empty message.
pub const GREETING: usize = 11 + 32;
pub const PROOF: usize = 4 + 32;

pub fn count(world: &World, ranks: &[usize]) -> Result<f32> {
    Ok(world.group(ranks)?.all_reduce(&floats(&[1.]), ReduceOp::Sum)?.wait()?.to_vec()?[0])
}

pub fn connect(address: SocketAddr) -> TcpStream {
    let connect =
        || TcpStream::connect(address).inspect_err(|_| thread::sleep(Duration::from_millis(5)));
    std::iter::repeat_with(connect).find_map(io::Result::ok).unwrap()
}

/// Says `bytes` at `address`, and asserts that it gets a greeting and a refusal at the most.
#[track_caller]
fn assert_turned_away(address: SocketAddr, bytes: &[u8]) {
    let (mut stream, mut heard) = (connect(address), Vec::new());
    stream.write_all(bytes).unwrap();
    // It may hang up with a reset.
    drop(stream.read_to_end(&mut heard));
    let refusal = heard.get(GREETING..).unwrap_or_default();
    assert!(refusal.len() <= PROOF && refusal.iter().all(|&byte| byte == 0), "{heard:?}");
}

/// Runs a job of two, with `meddle` between the starts of rank 0 and rank 1.
fn survives(cluster: &Cluster, meddle: impl FnOnce()) {
    let rank = |rank| cluster.process(rank, |world, _| count(&world, &[0, 1])).unwrap();
    thread::scope(|scope| {
        let first = scope.spawn(|| rank(0));
        meddle();
        assert_eq!([rank(1), first.join().unwrap()], [2.; 2]);
    });
}

#[test]
fn a_process_without_the_key_cannot_take_the_place_of_a_rank() {
    let cluster = Cluster::new(2);
    survives(&cluster, || {
        let mut stranger = cluster.clone();
        stranger.token = "a-guess";
        let joined = stranger.process(1, |_, _| -> Result<()> { panic!("it joined") });
        assert_fails(joined, ErrorKind::Store, "need the same SHARDWISE_TOKEN");
    });
}

#[test]
fn a_rank_of_another_job_of_the_same_user_is_refused() {
    let cluster = Cluster::new(2);
    survives(&cluster, || {
        let mut other = cluster.clone();
        other.job = "another";
        assert_fails(other.join(1), ErrorKind::Store, "it belongs to another job");
    });
}

/// Ranks 3 and 6 have no connection until they need one, behind a crowd that says nothing.
#[test]
fn strangers_at_the_ports_of_a_running_job_neither_read_nor_halt_it() {
    let results = Cluster::new(7).run(|world, process| {
        let address = process.network.lock().unwrap().as_ref().unwrap().address();
        let mut rng = fastrand::Rng::with_seed(world.rank() as u64);
        assert!(address.ip().is_loopback());
        for start in [&b""[..], b"shardwise 2", &[&b"shardwise 2"[..], &[7; 32], &[0; 4]].concat()]
        {
            let noise = std::iter::repeat_with(|| rng.u8(..)).take(200).collect_vec();
            assert_turned_away(address, &[start, &noise].concat());
        }
        let is_crowded = matches!(world.rank(), 3 | 6);
        let crowd = (0..if is_crowded { 70 } else { 0 }).map(|_| connect(address)).collect_vec();
        let all = count(&world, &[0, 1, 2, 3, 4, 5, 6])?;
        let pair = if is_crowded { count(&world, &[3, 6])? } else { 2. };
        drop(crowd);
        Ok([all, pair])
    });
    assert_eq!(results.into_iter().collect::<Result<Vec<_>>>().unwrap(), [[7., 2.]; 7]);
}

/// The mock gets rank 1's proof, and tries it on rank 0: first at once, as a relay, and then again.
#[test]
fn a_mock_that_holds_the_port_learns_nothing_that_lets_it_in() {
    let cluster = Cluster::new(2);
    survives(&cluster, || {
        let mock = TcpListener::bind((cluster.master.ip(), 0)).unwrap();
        let (mut misled, said) = (cluster.clone(), Mutex::new(Vec::new()));
        misled.master = mock.local_addr().unwrap();
        thread::scope(|scope| {
            let rank_1 =
                scope.spawn(|| misled.process(1, |_, _| -> Result<()> { panic!("it joined") }));
            let (leader, caller) = (connect(cluster.master), mock.accept().unwrap().0);
            thread::scope(|scope| {
                scope.spawn(|| {
                    io::copy(&mut &leader, &mut &caller)
                        .and_then(|_| caller.shutdown(Shutdown::Write))
                });
                let mut buffer = [0; 256];
                while let Ok(length @ 1..) = (&caller).read(&mut buffer) {
                    said.lock().unwrap().extend(&buffer[..length]);
                    drop((&leader).write_all(&buffer[..length]));
                }
            });
            assert_fails(rank_1.join().unwrap(), ErrorKind::Store, "refused this rank");
        });
        let said = said.into_inner().unwrap();
        assert_eq!(said.len(), GREETING + PROOF);
        assert!(!said.windows(8).any(|part| TOKEN.as_bytes().windows(8).contains(part)));
        assert_turned_away(cluster.master, &said);
    });
}

#[test]
fn a_second_process_for_one_rank_is_refused() {
    let cluster = Cluster::new(3);
    let rank = |rank| cluster.process(rank, |world, _| count(&world, &[0, 1, 2]));
    thread::scope(|scope| {
        let [leader, one, twin] = [0, 1, 1].map(|number| scope.spawn(move || rank(number)));
        while !one.is_finished() && !twin.is_finished() {
            thread::sleep(Duration::from_millis(5));
        }
        let results = [rank(2)].into_iter().chain([leader, one, twin].map(|t| t.join().unwrap()));
        let (counts, errors): (Vec<_>, Vec<_>) = results.partition_result();
        assert_eq!(counts, [3.; 3]);
        assert!(errors[0].message().contains("another process has joined as rank 1"));
    });
}
