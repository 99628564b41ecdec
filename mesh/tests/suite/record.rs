use itertools::Itertools;
use serde_json::Value;
use shardwise_mesh::seam;
use shardwise_mesh::{Collective, DeviceMesh, Log, ReduceOp, World, launch};
use shardwise_tensor::context::{self, CAUSE, Cause, MODULE, PHASE, Phase};
use shardwise_tensor::{ErrorKind, Result, usage};

use crate::{assert_fails, floats};

/// A step of a two-layer model, as the crates above would report it.
fn step(world: &World, first_module: &str) -> Result<Log> {
    let mesh = DeviceMesh::new(world, [("dp", 2), ("tp", 3)])?;
    let x = floats(&[1.; 6]);
    let ((), log) = world.record(|| {
        let _module = MODULE.set(Some(first_module.into()));
        seam::note_operator(
            world,
            "linear",
            vec!["x R".into(), "w S(0)".into()],
            "S(1)".into(),
            100,
        );
        {
            let _module = MODULE.set(Some("down".into()));
            seam::note_operator(
                world,
                "linear",
                vec!["h S(1)".into(), "w S(1)".into()],
                "P(sum)".into(),
                2000,
            );
            mesh.group("tp")?.all_reduce(&x, ReduceOp::Sum)?.wait()?;
        }
        let _why = (PHASE.set(Phase::Backward), CAUSE.set(Cause::Gradient));
        let _subject = context::subject("up.weight");
        mesh.group("dp")?.reduce_scatter(&x, ReduceOp::Avg)?.wait().map(drop)
    })?;
    Ok(log)
}

#[test]
fn tables_and_graphs_are_the_same_on_threads_and_fake() -> Result<()> {
    let table = "\
module  phase     operators  flops  bytes  collectives
up      forward           1    100      0
down    forward           1   2000     32  1 all_reduce over tp (asked)
up      backward          0      0     12  1 reduce_scatter over dp (gradient)
total                     2   2100     44  1 all_reduce, 1 reduce_scatter
";
    let graph = "\
up (forward)
    linear(x R, w S(0)) -> S(1)
down (forward)
    linear(h S(1), w S(1)) -> P(sum)
  * all_reduce(sum) f32[6] over tp, 32 bytes, asked
up (backward)
  * reduce_scatter(avg) f32[6] for up.weight over dp, 12 bytes, gradient
";
    let real = launch(6, |world| step(&world, "up"))?;
    for log in real.iter().chain([&step(&World::fake(4, 6)?, "up")?]) {
        assert_eq!((log.table(), log.graph()), (table.into(), graph.into()));
    }
    Ok(())
}

#[test]
fn an_event_names_its_group_and_the_users_line() -> Result<()> {
    let log = step(&World::fake(4, 6)?, "up")?;
    let event = log.collectives().last().unwrap();
    assert_eq!((&*event.ranks, &*event.axes), (&[1, 4][..], &["dp".to_owned()][..]));
    assert_eq!(event.call.unwrap().site().file(), file!());
    assert_eq!(log.counts(), [("all_reduce", 1), ("reduce_scatter", 1)].into());
    Ok(())
}

#[test]
fn bytes_are_what_this_rank_receives() -> Result<()> {
    let world = World::fake(1, 3)?;
    let (group, x) = (world.all(), floats(&[0.; 7]));
    let (_, log) = world.record(|| {
        Ok([
            group.all_reduce(&x, ReduceOp::Sum)?,
            group.all_gather_uneven(&x, &[1, 7, 2])?,
            group.reduce_scatter_uneven(&x, &[1, 5, 1], ReduceOp::Sum)?,
            group.all_to_all_uneven(&x, &[3, 2, 2], &[4, 2, 1])?,
            group.broadcast(&x, 0)?,
            group.broadcast(&x, 1)?,
            group.scatter_uneven(&x, &[3, 2, 2], 0)?,
            group.permute(&x, Some(0), Some(2), &[9])?,
            group.permute(&x, Some(0), None, &[9])?,
        ])
    })?;
    let elements = log.collectives().map(|event| event.bytes / 4).collect_vec();
    assert_eq!(elements, [12, 3, 10, 5, 7, 0, 2, 9, 0]);
    Ok(())
}

#[test]
fn recordings_nest_and_end_on_an_error() -> Result<()> {
    let world = World::fake(0, 2)?;
    let barrier = || world.all().barrier()?.wait();
    let (inner, outer) = world.record(|| {
        let ((), first) = world.record(barrier)?;
        assert!(world.record(|| barrier().and(Err::<(), _>(usage!("no")))).is_err());
        world.group(&[0])?.barrier()?.wait()?;
        Ok([first, world.record(barrier)?.1])
    })?;
    assert_eq!((inner.map(|log| log.total()), outer.count(Collective::Barrier)), ([1, 1], 3));
    assert!(!seam::is_recording(&world));
    barrier()?;
    assert_eq!(world.record(|| Ok(()))?.1.total(), 0);
    Ok(())
}

#[test]
fn a_trace_has_a_track_for_each_rank() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let (path, module) = (folder.path().join("trace.json"), "a \"quoted\"\n}name");
    let logs = launch(6, |world| {
        let log = step(&world, module)?;
        log.write_chrome_trace(&world, &path).map(|()| log)
    })?;
    let text = std::fs::read_to_string(&path).unwrap();
    assert_eq!(text, Log::chrome_trace(&logs));

    let trace: Value = serde_json::from_str(&text).unwrap();
    for rank in 0..6 {
        let track = trace["traceEvents"].as_array().unwrap().iter().filter(|e| e["tid"] == rank);
        let (slices, labels): (Vec<_>, Vec<_>) = track.partition(|event| event["ph"] == "X");
        assert_eq!(labels[0]["args"]["name"], format!("rank {rank}"));
        assert_eq!(
            slices.iter().map(|e| &e["name"]).collect_vec(),
            ["linear", "linear", "all_reduce", "reduce_scatter"]
        );
        assert_eq!(slices[0]["args"]["module"], module);
        let group = ["group", "ranks", "backend"].map(|key| &slices[2]["args"][key]);
        assert_eq!(group, ["tp", if rank < 3 { "[0, 1, 2]" } else { "[3, 4, 5]" }, "threads"]);
        for (a, b) in slices.iter().tuple_windows() {
            let [start, length, next] =
                [&a["ts"], &a["dur"], &b["ts"]].map(|x| x.as_f64().unwrap());
            assert!(start >= 0. && start + length <= next + 1e-6);
        }
    }
    Ok(())
}

#[test]
fn a_trace_that_cannot_be_written_names_its_path() -> Result<()> {
    let (folder, world) = (tempfile::tempdir().unwrap(), World::fake(1, 6)?);
    let written =
        step(&world, "up")?.write_chrome_trace(&world, folder.path().join("no/trace.json"));
    assert_fails(written, ErrorKind::Io, "no/trace.json");
    Ok(())
}

#[test]
fn a_bounded_recording_keeps_its_start_its_end_and_whole_inner_ones() -> Result<()> {
    let world = World::fake(0, 2)?;
    let gather = |rows: usize| world.all().all_gather(&floats(&vec![0.; rows]))?.wait().map(drop);
    let (inner, log, left_out) = world.record_at_most(8, || {
        (0..50).try_for_each(gather)?;
        let ((), inner) = world.record(|| (50..70).try_for_each(gather))?;
        (70..100).try_for_each(gather).map(|()| inner)
    })?;
    let rows = Vec::from_iter(log.collectives().map(|event| event.shape[0]));
    assert!(rows.starts_with(&[0, 1, 2, 3]) && rows.ends_with(&[97, 98, 99]) && rows.len() <= 8);
    assert_eq!((inner.total(), rows.len() + left_out), (20, 100));
    assert!(log.collectives().all(|event| !event.times.is_empty()));
    Ok(())
}
