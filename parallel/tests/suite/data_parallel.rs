//! What `replicate` and `fully_shard` both promise: the results of one device.

use shardwise_dtensor::{DTensor, Placement, local_map, strict};
use shardwise_mesh::{DeviceMesh, Event, verify};
use shardwise_parallel::{
    AdamW, DataParallel, FullyShard, Linear, Module, Optimizer, Param, ReplicateOptions, Scope,
    Sgd, clip_grad_norm, fully_shard, parallelize_module, replicate, replicate_with,
};
use shardwise_tensor::{ErrorKind, Result, usage};

use crate::toy::*;

/// Shards by block if the mesh has `fsdp`, and else replicates in several buckets.
fn spread(toy: &mut Toy) -> Result<DataParallel> {
    let mesh = toy.mesh();
    let Ok(fsdp) = mesh.submesh(["fsdp"]) else {
        return replicate_with(
            toy,
            &slice(&mesh, &["dp"])?,
            &ReplicateOptions::new().bucket_bytes(200),
        );
    };
    let options = FullyShard::new().unit("blocks.*").replicate_on(&slice(&mesh, &["dp"])?);
    fully_shard(toy, &fsdp, &options)
}

const MESHES: [&str; 4] = ["dp=3", "fsdp=3", "dp=2,tp=2", "dp=2,fsdp=2,tp=2"];

/// Checks that `body` gives on each mesh what it gives without data parallelism.
#[track_caller]
fn assert_as_alone(
    meshes: &[&str],
    body: impl Fn(&mut Toy, Option<&DataParallel>) -> Result<Vec<Vec<f32>>> + Sync,
) -> Result<()> {
    let wanted = alone(|toy| body(toy, None))?;
    for mesh in meshes {
        let results = on(mesh, |mesh| {
            let mut toy = Toy::new(mesh)?.split()?;
            let parallel = spread(&mut toy)?;
            body(&mut toy, Some(&parallel))
        });
        results.map_err(|e| e.about(mesh))?.iter().for_each(|got| assert_close(got, &wanted));
    }
    Ok(())
}

/// The losses and gradient norms of three steps, then the weights.
fn train(toy: &Toy) -> Result<Vec<Vec<f32>>> {
    let (mut optimizer, mut seen) = (Sgd::new(toy.parameters(), 0.1).momentum(0.9), Vec::new());
    for batch in 0..3 {
        let loss = toy.loss(batch)?;
        loss.backward()?;
        seen.extend([loss, optimizer.clip_and_step(1.0)?]);
        optimizer.zero_grad();
    }
    seen.extend(toy.parameters().iter().map(|param| param.value()).collect::<Result<Vec<_>>>()?);
    seen.iter().map(values).collect()
}

/// Whether it has a gradient, and reading that takes no collective.
fn is_reduced(param: &Param) -> Result<bool> {
    let (gradient, log) = param.layout().mesh().world().record(|| param.grad())?;
    Ok(gradient.is_some() && log.total() == 0)
}

#[test]
fn training_matches_one_device_on_meshes_of_up_to_four_axes() -> Result<()> {
    let awkward = ["dp=1", "fsdp=1,tp=2", "dp=7", "fsdp=7", "fsdp=2,tp=3", "tp=2,fsdp=3"];
    assert_as_alone(&[&MESHES[..], &awkward, &["dp=2,fsdp=2,tp=2,tp2=2"]].concat(), |toy, _| {
        train(toy)
    })
}

#[test]
fn recomputed_blocks_train_as_on_one_device() -> Result<()> {
    for recompute in [Recompute::WithinBlocks, Recompute::AroundBlocks] {
        assert_as_alone(&MESHES, |toy, _| {
            toy.recompute = recompute;
            train(toy)
        })?;
    }
    Ok(())
}

#[test]
fn backward_leaves_nothing_pending_on_the_data_axes() -> Result<()> {
    for mesh in ["dp=3", "fsdp=3", "dp=2,fsdp=3"] {
        on(mesh, |mesh| {
            let mut toy = Toy::new(mesh)?;
            spread(&mut toy)?;
            toy.loss(0)?.backward()?;
            for param in toy.parameters() {
                assert!(is_reduced(&param)?);
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn forwards_and_backwards_may_come_in_any_order() -> Result<()> {
    assert_as_alone(&MESHES, |toy, _| {
        let _never_used = toy.loss(0)?;
        let [a, b, c, d] = [toy.loss(1)?, toy.loss(2)?, toy.loss(3)?, toy.loss(4)?];
        a.backward()?;
        b.add(&d)?.backward()?;
        c.backward()?;
        gradients(toy)
    })
}

#[test]
fn backward_uses_the_weights_that_forward_saw() -> Result<()> {
    assert_as_alone(&MESHES, |toy, _| {
        let loss = toy.loss(0)?;
        for param in toy.parameters() {
            param.set_value(&param.value()?.mul(0.5)?)?;
        }
        let later = toy.loss(0)?;
        loss.backward()?;
        Ok([gradients(toy)?, vec![values(&later)?]].concat())
    })
}

#[test]
fn no_sync_holds_reductions_back_and_loses_nothing() -> Result<()> {
    // Each digit is a backward call, and 1 means that it is held back.
    for calls in ["110", "010", "01", "1"] {
        assert_as_alone(&["dp=3", "dp=2,fsdp=3", "fsdp=2,tp=2"], |toy, parallel| {
            for (batch, call) in calls.chars().enumerate() {
                let (loss, mesh) = (toy.loss(batch)?, toy.mesh());
                let Some(parallel) = parallel.filter(|_| call == '1') else {
                    loss.backward()?;
                    continue;
                };
                let ((), log) = mesh.world().record(|| parallel.no_sync(|| loss.backward()))?;
                let mut reductions = log.collectives().filter(|event| event.op.is_some());
                assert!(reductions.all(|event| event.axes[..] == ["tp"]), "{}", log.graph());
            }
            let norm = clip_grad_norm(&toy.parameters(), 1.0)?;
            Ok([gradients(toy)?, vec![values(&norm)?]].concat())
        })?;
    }
    Ok(())
}

#[test]
fn a_block_that_the_last_backward_skips_is_reduced_too() -> Result<()> {
    assert_as_alone(&["dp=3", "fsdp=3"], |toy, parallel| {
        let first = || toy.loss(0)?.backward();
        parallel.map_or_else(first, |parallel| parallel.no_sync(first))?;
        let skipped = toy.blocks.remove(1);
        toy.loss(1)?.backward()?;
        assert!(is_reduced(skipped.up.weight())?);
        Ok([gradients(toy)?, gradients(&skipped)?].concat())
    })
}

#[test]
fn unused_and_frozen_parameters_get_no_gradient() -> Result<()> {
    assert_as_alone(&MESHES, |toy, _| {
        let unused = toy.blocks.remove(0);
        toy.blocks[0].parameters().iter().for_each(|param| param.freeze());
        toy.blocks[1].up.weight().freeze();
        let trained = train(toy)?;
        toy.loss(0)?.backward()?;
        let idle = [gradients(&unused)?, gradients(&toy.blocks[0])?].concat();
        assert!(idle.iter().all(Vec::is_empty));
        Ok([trained, gradients(toy)?].concat())
    })
}

#[test]
fn a_failed_backward_is_noticed_and_does_not_leak_into_the_next() -> Result<()> {
    assert_as_alone(&["dp=2", "fsdp=2"], |toy, parallel| {
        let check = || parallel.map_or(Ok(()), DataParallel::check_finished);
        let early = toy.norm.weight().get()?.sum(..)?.on_backward(|| Err(usage!("broken")));
        check()?;
        assert_refused(toy.loss(0)?.add(early)?.backward(), "broken");
        if parallel.is_some() {
            assert_refused(check(), "the last backward did not finish");
        }
        toy.zero_grad();
        toy.loss(1)?.backward()?;
        check()?;
        gradients(toy)
    })
}

#[test]
fn a_step_is_strict_reads_no_value_and_has_a_sound_schedule() -> Result<()> {
    let step = |mesh: &DeviceMesh| {
        let mut toy = Toy::new(mesh)?.split()?;
        spread(&mut toy)?;
        let mut optimizer = AdamW::new(toy.parameters(), 0.1);
        let step = || toy.loss(0)?.backward().and_then(|()| optimizer.clip_and_step(1.0));
        Ok(mesh.world().record(|| strict(step))?.1.graph())
    };
    let faked = verify(12, |w| step(&DeviceMesh::new(&w, [("dp", 2), ("fsdp", 3), ("tp", 2)])?))?;
    assert_eq!(faked, on("dp=2,fsdp=3,tp=2", step)?);
    Ok(())
}

#[derive(Module)]
struct Branches {
    a: Linear,
    b: Linear,
    scope: Scope,
}

impl Branches {
    fn new(mesh: &DeviceMesh, sharded: bool) -> Result<(Self, DTensor)> {
        let (a, b) = (column(&[1.0, 2.0], mesh)?, column(&[3.0, 4.0], mesh)?);
        let mut model = Self { a, b, scope: Scope::new() };
        match sharded {
            true => fully_shard(&mut model, mesh, &FullyShard::new())?,
            false => replicate(&mut model, mesh)?,
        };
        Ok((model, DTensor::from_vec(vec![2_f32, 10.0], [2, 1], mesh, "S(0)")?))
    }
}

#[test]
fn ranks_may_branch_within_a_local_map() -> Result<()> {
    for sharded in [false, true] {
        on("dp=2", |mesh| {
            let (model, x) = Branches::new(mesh, sharded)?;
            let y = model.scope.run(&x, |x| {
                let (a, b) = (model.a.weight().get()?, model.b.weight().get()?);
                local_map(&[x, &a, &b], x.layout(), |pieces| {
                    pieces[0].linear(&pieces[1 + mesh.world().rank()])?.sum(1)?.unsqueeze(1)
                })
            })?;
            y.mean(..)?.backward()?;
            assert_eq!(gradients(&model)?, [[1.0, 1.0], [5.0, 5.0]]);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn ranks_that_use_different_parameters_get_a_mismatch_that_names_them() {
    for sharded in [false, true] {
        let error = on("dp=2", |mesh| {
            let (model, x) = Branches::new(mesh, sharded)?;
            let layer = [&model.a, &model.b][mesh.world().rank()];
            model.scope.run(&x, |x| layer.forward(x))?.sum(..)?.backward()
        })
        .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert!(["a.weight", "b.weight"].iter().all(|n| error.message().contains(n)), "{error}");
    }
}

#[test]
fn weights_that_differ_between_ranks_become_the_first_ones() -> Result<()> {
    on("dp=2", |mesh| {
        let own = || column(&[[1.0, 2.0], [30.0, 40.0]][mesh.world().rank()], mesh);
        let (mut sharded, mut whole) = (own()?, own()?);
        fully_shard(&mut sharded, mesh, &FullyShard::new())?;
        replicate(&mut whole, mesh)?;
        for layer in [sharded, whole] {
            assert_eq!(values(&layer.weight().value()?)?, [1.0, 2.0]);
        }
        Ok(())
    })
    .map(drop)
}

#[test]
fn a_replicated_tensor_parallel_model_keeps_its_parameters() -> Result<()> {
    on("dp=2,tp=2", |mesh| {
        let mut layers = [column(&[1.0, 2.0], mesh)?, row(&[3.0, 4.0], mesh)?];
        parallelize_module(&mut layers, &mesh.submesh(["tp"])?, &colwise_then_rowwise())?;
        replicate(&mut layers, &mesh.submesh(["dp"])?)?;
        let x = DTensor::from_vec(vec![1_f32, 3.0], [2, 1], mesh, [("dp", Placement::shard(0))])?;
        chain(&layers, &x)?.mean(..)?.backward()?;
        assert_eq!(gradients(&layers)?, [[6.0, 8.0], [2.0, 4.0]]);
        let norm = clip_grad_norm(&layers.parameters(), 100.0)?;
        Sgd::new(layers.parameters(), 0.1).step()?;
        let y = chain(&layers, &matrix(&[1.0], [1, 1], mesh)?)?;
        assert_close(&[values(&norm)?, values(&y)?], &[vec![10.95445], vec![5.44]]);
        Ok(())
    })
    .map(drop)
}

#[test]
fn buckets_are_reduced_while_backward_goes_on() -> Result<()> {
    let mesh = fake("dp=4")?;
    for (bytes, buckets) in [(0, 6), (32, 3), (usize::MAX, 1)] {
        let layer = |_| column(&[1.0; 4], &mesh);
        let mut layers = (0..6).map(layer).collect::<Result<Vec<_>>>()?;
        replicate_with(&mut layers, &mesh, &ReplicateOptions::new().bucket_bytes(bytes))?;
        let mut x = DTensor::ones([8, 1], &mesh, "S(0)")?;
        for layer in &layers {
            x = layer.forward(&x)?.narrow(1, 0, 1)?;
        }
        let ((), log) = mesh.world().record(|| x.sum(..)?.backward())?;
        assert_eq!(counts(&log), format!("{buckets} all_reduce"));
        let is_collective = |event: &&Event| matches!(event, Event::Collective(_));
        assert_eq!(log.events().iter().rev().take_while(is_collective).count(), 1);
    }
    Ok(())
}
