//! Where `fully_shard` keeps the weights, and what it sends.

use shardwise_dtensor::{DTensor, Placement, no_grad};
use shardwise_mesh::{Collective, DeviceMesh, FakeWorld, Log};
use shardwise_parallel::{
    AdamW, ColwiseParallel, Embedding, FullyShard, Linear, Module, Optimizer, Param, Plan, RmsNorm,
    RowwiseParallel, Scope, SequenceParallel, Weights, fully_shard, parallelize_module, replicate,
};
use shardwise_tensor::context::Phase;
use shardwise_tensor::{DType, Device, Result};

use crate::toy::*;

fn by_block() -> FullyShard {
    FullyShard::new().unit("blocks.*")
}

fn sharded(mut toy: Toy, options: &FullyShard) -> Result<Toy> {
    let fsdp = toy.mesh().submesh(["fsdp"])?;
    fully_shard(&mut toy, &fsdp, options).map(|_| toy)
}

fn step(toy: &Toy) -> Result<Log> {
    Ok(toy.mesh().world().record(|| toy.loss(0)?.backward())?.1)
}

/// The collectives that are for parameters.
fn traffic(log: &Log) -> Vec<String> {
    let events = log.collectives().filter(|event| event.subject.is_some());
    events.map(|e| format!("{} {}", e.kind, e.module.as_deref().unwrap_or("root"))).collect()
}

#[derive(Module)]
struct Normed {
    norm: RmsNorm,
    layers: [Linear; 2],
    scope: Scope,
}

#[test]
fn a_normed_mlp_on_two_axes_takes_seven_collectives() -> Result<()> {
    let check = |mesh: &DeviceMesh| {
        let weights = Weights::random(mesh, 0);
        let layer = |at, inputs, outputs| Linear::without_bias(weights.at(at), inputs, outputs);
        let mut model = Normed {
            norm: RmsNorm::new(weights.at("norm"), 8, 1e-5)?,
            layers: [layer(0, 8, 16)?, layer(1, 16, 8)?],
            scope: Scope::new(),
        };
        let plan = Plan::new()
            .with("norm", SequenceParallel::new().dim(0))
            .with("layers.0", ColwiseParallel::new().input(Placement::shard(0)))
            .with("layers.1", RowwiseParallel::new().output(Placement::shard(0)));
        parallelize_module(&mut model, &mesh.submesh(["tp"])?, &plan)?;
        fully_shard(&mut model, &mesh.submesh(["fsdp"])?, &FullyShard::new())?;
        let x = DTensor::ones([8, 8], mesh, "S(0),S(0)")?.requires_grad()?;
        let (_, log) = mesh.world().record(|| {
            let y = model.scope.run(&x, |x| chain(&model.layers, &model.norm.forward(x)?))?;
            y.sum(..)?.backward()?;
            model.parameters().iter().map(Param::grad).collect::<Result<Vec<_>>>()
        })?;
        assert_eq!(counts(&log), "3 all_gather, 1 all_reduce, 3 reduce_scatter");
        Ok(())
    };
    on("fsdp=2,tp=2", check)?;
    check(&fake("fsdp=2,tp=2")?)
}

#[test]
fn each_unit_is_fetched_ahead_and_scattered_once() -> Result<()> {
    let wanted = [
        "all_gather root",
        "all_gather blocks.0",
        "all_gather blocks.1",
        "all_gather blocks.1",
        "all_gather blocks.0",
        "reduce_scatter blocks.1",
        "reduce_scatter blocks.0",
        "reduce_scatter root",
    ];
    for recompute in [Recompute::Never, Recompute::WithinBlocks, Recompute::AroundBlocks] {
        let mut toy = sharded(Toy::sized(&fake("fsdp=3")?, 2, 5, 7)?, &by_block())?;
        toy.recompute = recompute;
        for _ in 0..2 {
            let log = step(&toy)?;
            assert_eq!(traffic(&log), wanted, "{recompute:?}");
            let graph = log.graph();
            assert!(graph.find("blocks.1 (forward)") < graph.find("blocks.0.up (forward)"));
        }
    }
    Ok(())
}

#[test]
fn options_decide_what_backward_gathers_and_sums() -> Result<()> {
    let mesh = fake("dp=2,fsdp=3")?;
    for (options, gathers, sums) in [
        (by_block(), 3, 0),
        (by_block().unit(""), 4, 0),
        (by_block().reshard_after_forward(false), 0, 0),
        (by_block().replicate_on(&mesh.submesh(["dp"])?), 3, 4),
    ] {
        let log = step(&sharded(Toy::new(&mesh)?, &options)?)?;
        let count = |kind| {
            let events = log.collectives().filter(|event| event.phase == Phase::Backward);
            events.filter(|event| event.kind == kind && event.subject.is_some()).count()
        };
        assert_eq!((count(Collective::AllGather), count(Collective::AllReduce)), (gathers, sums));
    }
    Ok(())
}

#[test]
fn prefetching_learns_the_order_in_which_units_run() -> Result<()> {
    let mut toy = sharded(Toy::new(&fake("fsdp=2")?)?, &by_block())?;
    toy.blocks.reverse();
    toy.blocks.remove(1);
    step(&toy)?;
    let wanted = ["root", "blocks.2", "blocks.0", "blocks.0", "blocks.2"];
    assert_eq!(traffic(&step(&toy)?)[..5], wanted.map(|unit| format!("all_gather {unit}")));
    Ok(())
}

#[test]
fn weights_are_freed_after_use_even_if_frozen() -> Result<()> {
    for (frozen, recompute) in [(false, Recompute::Never), (true, Recompute::WithinBlocks)] {
        let mesh = fake("fsdp=64")?;
        let (memory, block) = (mesh.world().memory(), 2 * 256 * 256 * 4);
        let mut toy = sharded(Toy::sized(&mesh, 16, 256, 256)?, &by_block())?;
        toy.recompute = recompute;
        toy.blocks.parameters().iter().filter(|_| frozen).for_each(Param::freeze);
        no_grad(|| toy.loss(0))?;
        let loss = toy.loss(0)?;
        assert!(memory.live() < block, "{} bytes after forward", memory.live());
        loss.backward()?;
        assert!(memory.live() < block, "{} bytes after backward", memory.live());
        assert!(memory.peak() < 8 * block, "{} bytes at the peak", memory.peak());
    }
    Ok(())
}

#[test]
fn views_of_a_weight_do_not_keep_it_gathered() -> Result<()> {
    let run = |mesh: &DeviceMesh| {
        let param = Param::new("w", &DTensor::arange(0..4096, mesh, "R")?.to_dtype(DType::F32)?);
        let mut holder = Holder { param, scope: Scope::new() };
        fully_shard(&mut holder, mesh, &FullyShard::new().unit(""))?;
        let x = DTensor::ones([4, 32], mesh, "S(0)")?.requires_grad()?;
        let y = holder.scope.run(&x, |x| {
            x.matmul(&holder.param.get()?.reshape([64, 64])?.narrow(0, 3, 32)?)?.sum(..)
        })?;
        mesh.world().all().barrier()?.wait()?;
        assert!(mesh.size() == 1 || mesh.world().memory().live() < 4096 * 4);
        y.backward()?;
        Ok(vec![values(&x.grad().unwrap())?, gradient(&holder.param)?])
    };
    assert_close(&on("fsdp=4", run)?[0], &on("fsdp=1", run)?[0]);
    Ok(())
}

#[test]
fn four_ranks_each_hold_a_quarter_and_memory_stays_flat() -> Result<()> {
    let held = |mesh: &DeviceMesh| {
        let toy = sharded(Toy::sized(mesh, 2, 16, 32)?, &by_block())?;
        let (mut optimizer, mut live) = (AdamW::new(toy.parameters(), 1e-3), Vec::new());
        for batch in 0..12 {
            optimizer.zero_grad();
            toy.loss(batch)?.backward()?;
            optimizer.step()?;
            // A rank's last message is freed once all have read it.
            mesh.world().all().barrier()?.wait()?;
            live.push(mesh.world().memory().live());
        }
        assert!(live.iter().all(|bytes| *bytes == live[0]), "{live:?}");
        Ok(live[0])
    };
    let whole = on("fsdp=1", held)?[0];
    assert!(on("fsdp=4", held)?.iter().all(|bytes| bytes * 10 <= whole * 3));
    Ok(())
}

#[test]
fn uneven_shards_cut_what_tensor_parallelism_left() -> Result<()> {
    let cases: [(usize, [&[f32]; 4]); 3] = [
        (5, [&[1.0, 2.0], &[4.0], &[3.0], &[5.0]]),
        (3, [&[1.0], &[3.0], &[2.0], &[]]),
        (6, [&[1.0, 2.0], &[4.0, 5.0], &[3.0], &[6.0]]),
    ];
    for (rows, pieces) in cases {
        let all: Vec<f32> = (1..=rows).map(|value| value as f32).collect();
        let held = on("fsdp=2,tp=2", |mesh| {
            let mut layer = column(&all, mesh)?;
            let plan = Plan::new().with("", ColwiseParallel::new());
            parallelize_module(&mut layer, &mesh.submesh(["tp"])?, &plan)?;
            fully_shard(&mut layer, &mesh.submesh(["fsdp"])?, &FullyShard::new())?;
            let x = DTensor::from_vec(vec![1_f32, 3.0], [2, 1], mesh, "S(0),R")?;
            layer.forward(&x)?.sum(..)?.div(2.0)?.backward()?;
            assert_eq!(gradient(layer.weight())?, vec![2.0; rows]);
            let stored = layer.weight().value()?;
            assert_eq!(values(&stored)?, all);
            assert_eq!(values(&stored.redistribute("S(0),R")?)?, all);
            stored.local_tensor().to_vec::<f32>()
        })?;
        assert_eq!(held, pieces);
    }
    Ok(())
}

#[test]
fn another_dim_is_cut_where_rows_come_in_blocks_or_are_few() -> Result<()> {
    let mesh = fake("fsdp=4,tp=2")?;
    for (shape, before, after) in [
        (&[16, 32][..], "R,R", "S(0),R"),
        (&[16, 32], "R,S(0)", "S(0,after=tp),S(0)"),
        (&[16, 32], "R,S(1)", "S(0),S(1)"),
        (&[24, 8], "R,S(0,unit=8)", "S(1),S(0,unit=8)"),
        (&[24, 8], "R,S(0,groups=3)", "S(1),S(0,groups=3)"),
        (&[24], "R,S(0,groups=3)", "S(0,groups=3,after=tp),S(0,groups=3)"),
        (&[4, 8, 16], "R,S(0)", "S(2),S(0)"),
        (&[16, 32], "S(1),R", "S(1),R"),
        (&[], "R,R", "R,R"),
    ] {
        let param = Param::new("w", &DTensor::ones(shape, &mesh, before)?);
        let mut holder = Holder { param: param.clone(), scope: Scope::new() };
        fully_shard(&mut holder, &mesh.submesh(["fsdp"])?, &FullyShard::new())?;
        assert_eq!(param.layout().to_string(), after);
        assert_eq!(param.get()?.layout().to_string(), before);
    }
    Ok(())
}

#[derive(Module)]
struct Holder {
    param: Param,
    scope: Scope,
}

#[test]
fn half_precision_terms_are_summed_in_the_reduce_dtype_on_every_axis() -> Result<()> {
    for (mesh, cut) in [("fsdp=1,tp=2", "R,S(0)"), ("fsdp=2,tp=1", "S(0),R")] {
        on(mesh, |mesh| {
            let mut layer = column(&[1.0], mesh)?;
            let options = FullyShard::new().compute_dtype(DType::BF16);
            fully_shard(&mut layer, &mesh.submesh(["fsdp"])?, &options)?;
            let y = layer.forward(&DTensor::from_vec(vec![256_f32, 1.0], [2, 1], mesh, cut)?)?;
            assert_eq!((y.dtype(), layer.weight().dtype()), (DType::BF16, DType::F32));
            y.sum(..)?.backward()?;
            assert_eq!(gradient(layer.weight())?, [257.0]);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn half_precision_gradients_reach_f32_weights_unrounded() -> Result<()> {
    on("fsdp=1", |mesh| {
        let options = FullyShard::new().compute_dtype(DType::BF16);
        let terms = DTensor::from_vec(vec![256_f32, 1.0], [2, 1], mesh, "R")?;
        let mut layer = column(&[1.0], mesh)?;
        fully_shard(&mut layer, mesh, &options)?;
        layer.forward(&terms)?.sum(..)?.backward()?;
        assert_eq!(gradient(layer.weight())?, [257.0]);

        let mut table = Embedding::new(Weights::random(mesh, 0), 2, 1)?;
        fully_shard(&mut table, mesh, &options)?;
        table
            .forward(&DTensor::from_vec(vec![1_i64, 1], [2], mesh, "R")?)?
            .backward_with(&terms)?;
        assert_eq!(gradient(table.weight())?, [0.0, 257.0]);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn weights_and_gradients_travel_in_the_dtypes_asked_for() -> Result<()> {
    let half = by_block().compute_dtype(DType::BF16);
    let wanted = alone(|toy| toy.loss(0)?.backward().and_then(|()| gradients(toy)))?;
    for (options, wire) in
        [(half.clone(), DType::F32), (half.reduce_dtype(DType::BF16), DType::BF16)]
    {
        on("fsdp=2,tp=2", |mesh| {
            let toy = sharded(Toy::new(mesh)?.split()?, &options)?;
            let log = step(&toy)?;
            assert_eq!(traffic(&log).len(), 11);
            for event in log.collectives().filter(|event| event.subject.is_some()) {
                assert_eq!(event.dtype, if event.op.is_some() { wire } else { DType::BF16 });
            }
            approx::assert_abs_diff_eq!(
                gradients(&toy)?.concat()[..],
                wanted.concat()[..],
                epsilon = 0.03
            );
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_weight_that_two_units_share_belongs_to_the_unit_around_both() -> Result<()> {
    let wanted = alone(|toy| toy.loss(0)?.backward().and_then(|()| gradients(toy)))?;
    on("fsdp=3", |mesh| {
        let options = by_block().unit("embed").unit("head").unit("blocks.*.up");
        let toy = sharded(Toy::new(mesh)?, &options)?;
        let log = step(&toy)?;
        assert!(toy.head.weight().same(toy.embed.weight()));
        assert_eq!(log.count(Collective::ReduceScatter), 7);
        assert_close(&gradients(&toy)?, &wanted);
        Ok(())
    })
    .map(drop)
}

#[test]
fn blocks_may_be_sharded_one_by_one_and_the_rest_replicated() -> Result<()> {
    let wanted = alone(|toy| toy.loss(0)?.backward().and_then(|()| gradients(toy)))?;
    on("dp=2,fsdp=2", |mesh| {
        let mut toy = Toy::new(mesh)?;
        for block in &mut toy.blocks {
            fully_shard(block, mesh, &FullyShard::new())?;
        }
        replicate(&mut toy, mesh)?;
        assert_eq!(step(&toy)?.count(Collective::ReduceScatter), 3);
        assert_eq!(toy.blocks[0].up.weight().layout().to_string(), "S(0),S(0)");
        assert_close(&gradients(&toy)?, &wanted);
        Ok(())
    })
    .map(drop)
}

#[test]
fn a_step_on_sixteen_thousand_ranks_runs_on_shapes_alone() -> Result<()> {
    let world = FakeWorld::new(0, 16_384).device(Device::Meta).build()?;
    let mesh = DeviceMesh::new(&world, [("dp", 16), ("fsdp", 128), ("tp", 8)])?;
    let options = by_block().replicate_on(&mesh.submesh(["dp"])?);
    let toy = sharded(Toy::sized(&mesh, 4, 16_384, 53_248)?.split()?, &options)?;
    assert_eq!(toy.blocks[0].up.weight().layout().local_shape(), [52, 16_384]);
    // A block's two large weights and its small ones are each gathered twice and scattered. One
    // all-reduce serves them all.
    assert_eq!(traffic(&step(&toy)?).len(), 4 * (3 * 3 + 1) + 3);
    Ok(())
}

#[test]
fn bad_options_are_refused_and_change_nothing() -> Result<()> {
    let mesh = fake("fsdp=2,tp=2")?;
    let (mut toy, fsdp) = (Toy::new(&mesh)?, mesh.submesh(["fsdp"])?);
    for (options, words) in [
        (FullyShard::new().unit("block.*"), "did you mean \"blocks.*\""),
        (FullyShard::new().unit("blocks"), "blocks has no Scope"),
        (by_block().compute_dtype(DType::I64), "must be a float"),
        (by_block().reduce_dtype(DType::U8), "must be a float"),
        (by_block().replicate_on(&mesh), "can't both shard"),
        (by_block().replicate_on(&fake("dp=4")?), "is not a slice"),
    ] {
        assert_refused(fully_shard(&mut toy, &fsdp, &options), words);
    }
    let first_only = FullyShard::new().unit("0");
    assert_refused(fully_shard(&mut toy.blocks, &fsdp, &first_only), "1.norm.weight needs a unit");
    assert!(toy.parameters().iter().all(|param| param.layout().is_replicated()));

    fully_shard(&mut toy, &fsdp, &by_block())?;
    assert_refused(replicate(&mut toy, &mesh.submesh(["tp"])?), "replicate_on");
    assert_refused(toy.split(), "must come after parallelize_module");
    Ok(())
}
