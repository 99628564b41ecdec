//! Schedules as data, and on a fake mesh.

use shardwise::PipelineSchedule::{GPipe, Interleaved, OneFOneB};
use shardwise::prelude::*;
use shardwise::{Device, Verify};

use crate::pipelines::{Net, batch};

#[test]
fn one_f_one_b_idles_as_the_formula_says_and_interleaving_about_halves_that() -> Result<()> {
    for (p, m) in itertools::iproduct!(1..9, 1..26) {
        let table = |schedule| Pipeline::new().schedule(schedule).micro_batches(m).timetable(p);
        let share = |bubble: f64| bubble / (m as f64 + bubble);
        let [gpipe, plain, interleaved] = [table(GPipe)?, table(OneFOneB)?, table(Interleaved)?];
        approx::assert_abs_diff_eq!(plain.idle_share(), share((p - 1) as f64), epsilon = 1e-12);
        assert_eq!(
            (gpipe.idle_share(), gpipe.most_held(0), plain.most_held(0)),
            (plain.idle_share(), m, p.min(m))
        );
        if m >= p {
            assert!(
                interleaved.idle_share() <= share((p - 1) as f64 / 2.0) + 1e-12,
                "{p} ranks, {m} micro-batches"
            );
        }
    }
    Ok(())
}

#[test]
fn every_interleaved_schedule_has_each_pass_once_and_ends() -> Result<()> {
    for (p, each, m) in itertools::iproduct!(2..9, 1..6, 1..26) {
        let table = Pipeline::new()
            .schedule(Interleaved)
            .stages_per_rank(each)
            .micro_batches(m)
            .timetable(p)?;
        let passes = (0..p)
            .flat_map(|rank| table.actions(rank))
            .map(|it| (it.stage, it.micro_batch, it.is_backward));
        assert_eq!(passes.collect::<std::collections::HashSet<_>>().len(), 2 * p * each * m);
    }
    Ok(())
}

#[test]
fn no_schedule_can_deadlock_even_if_each_call_waits_for_its_peers() -> Result<()> {
    for (schedule, (pp, m)) in
        itertools::iproduct!([GPipe, OneFOneB, Interleaved], [(2, 5), (3, 2), (3, 7)])
    {
        Verify::new(2 * pp).device(Device::Meta).in_order(true).run(|world| {
            let mesh = DeviceMesh::new(&world, [("pp", pp), ("dp", 2)])?;
            let (mut net, noise) = (Net::new(&mesh, 6)?, Generator::resume(5, 0));
            fully_shard(&mut net, &mesh.submesh(["dp"])?, &FullyShard::new().unit("blocks.*"))?;
            let options = Pipeline::new().stages("blocks.*").schedule(schedule).micro_batches(m);
            let pipeline = options.apply(&mut net, &mesh.submesh(["pp"])?)?;
            let [ids, targets] = &batch(&mesh, 7, 0)?;
            pipeline.run([ids, targets], |batch| net.terms(batch, &noise))?;
            Sgd::new(net.parameters(), 0.1).clip_and_step(1.0).map(drop)
        })?;
    }
    Ok(())
}

#[test]
fn verifying_in_order_finds_a_ring_in_which_every_rank_sends_first() {
    let ring = |world: World| {
        let (all, me) = (world.all(), world.rank());
        let sent = all.send(&Tensor::zeros(&[1], DType::F32, world.device())?, (me + 1) % 3)?;
        all.recv(&[1], DType::F32, (me + 2) % 3)?.wait()?;
        sent.wait()
    };
    assert!(verify(3, ring).is_ok());
    crate::assert_mismatch(Verify::new(3).in_order(true).run(ring), &["in a cycle"]);
}

#[test]
fn stages_are_balanced_by_cost_or_given() -> Result<()> {
    let stages = |options: Pipeline| {
        let mesh = DeviceMesh::new(&World::fake(0, 3)?, [("pp", 3)])?;
        let pipeline = options.stages("blocks.*").apply(&mut Net::new(&mesh, 5)?, &mesh)?;
        Result::Ok(pipeline.stages().iter().map(|paths| paths.join(" ")).collect::<Vec<_>>())
    };
    assert_eq!(
        stages(Pipeline::new())?,
        ["embed blocks.0 blocks.1", "blocks.2 blocks.3", "blocks.4 head"]
    );
    assert_eq!(stages(Pipeline::new().sizes([0, 5, 0]))?[2], "head");
    for (options, words) in [
        (Pipeline::new().sizes([2, 3]), "3 stages on 3 ranks, but 2 sizes"),
        (Pipeline::new().sizes([1, 1, 1]), "add up to the 5 layers"),
        (Pipeline::new().stages_per_rank(2), "only the interleaved"),
        (Pipeline::new().micro_batches(0), "0 micro-batches"),
        (Pipeline::new().micro_batches(usize::MAX), "past the limit"),
    ] {
        assert!(stages(options).is_err_and(|error| error.message().contains(words)), "{words}");
    }
    Ok(())
}
