//! One rank has other data, weights, seeds or orders than the rest.

use shardwise::prelude::*;
use shardwise::{Export, ReduceOp, check_replicas, local_map, usage};

use crate::{alone, assert_mismatch, on, read};

const ODD: usize = 2;

fn is_odd(mesh: &DeviceMesh) -> bool {
    mesh.world().rank() == ODD
}

/// `usual` on all ranks but one.
fn unless_odd<T>(mesh: &DeviceMesh, usual: T, odd: T) -> T {
    if is_odd(mesh) { odd } else { usual }
}

fn own_piece(mesh: &DeviceMesh) -> Result<Tensor> {
    Tensor::from_vec(vec![unless_odd(mesh, 1_f32, 2.0); 2], &[2])
}

/// Two steps of a replicated layer.
fn train(mesh: &DeviceMesh, weights: Weights, rate: f64, limit: f64) -> Result<Vec<f64>> {
    let mut layer = Linear::without_bias(weights.at("layer"), 3, 2)?;
    replicate(&mut layer, mesh)?;
    let mut optimizer = AdamW::new(layer.parameters(), rate);
    for _ in 0..2 {
        layer.forward(&DTensor::ones([5, 3], mesh, "S(0)")?)?.tanh()?.sum(..)?.backward()?;
        optimizer.clip_and_step(limit)?;
        optimizer.zero_grad();
    }
    read(&layer.weight().value()?)
}

#[test]
fn other_data_is_named_at_the_first_collective() {
    let line = format!("drift.rs:{}", line!() + 2);
    let outcome = on("dp=4", |mesh| {
        let x = DTensor::from_vec(vec![1, 2, 3, unless_odd(mesh, 4_i64, 5), 6], [5], mesh, "S(0)")?;
        x.mul(2)?.sum(..)?.item::<i64>()
    });
    assert_mismatch(outcome, &["rank 2 had other values at ", &line]);
}

#[test]
fn values_that_no_collective_carries_are_compared_when_the_job_ends() {
    let outcome =
        on("dp=4", |mesh| read(&DTensor::from_whole(&own_piece(mesh)?, mesh, "R")?.sum(..)?));
    assert_mismatch(outcome, &["on a tensor that they read", "rank 2", "other values"]);
}

#[test]
fn ranks_may_read_alone_and_each_something_else() -> Result<()> {
    on("dp=4", |mesh| {
        let make = |value| DTensor::from_vec(vec![value], [1], mesh, "R");
        let (all, rank) = ((0..4_i64).map(make).collect::<Result<Vec<_>>>()?, mesh.world().rank());
        if is_odd(mesh) {
            assert_eq!(make(9)?.item::<i64>()?, 9);
        }
        assert_eq!(all[rank].item::<i64>()?, rank as i64);
        assert_eq!(DTensor::arange(0..5, mesh, "S(0)")?.sum(..)?.item::<i64>()?, 10);
        Ok(())
    })
    .map(drop)
}

#[test]
fn slices_of_a_submesh_may_have_their_own_data() -> Result<()> {
    on("dp=2,tp=2", |mesh| {
        let row = (mesh.world().rank() / 2) as f32;
        let x = DTensor::from_vec(vec![row, 1.0], [2], &mesh.submesh(["tp"])?, "S(0)")?;
        let sum = x.sum(..)?.redistribute("R")?.reshape([1])?;
        assert_eq!(read(&DTensor::from_local(&sum.to_local(), mesh, "S(0),R")?)?, [1.0, 2.0]);
        Ok(())
    })
    .map(drop)
}

#[test]
fn another_number_or_position_is_noticed() {
    let scaled =
        on("dp=4", |mesh| read(&DTensor::ones([4], mesh, "S(0)")?.mul(unless_odd(mesh, 1, 2))?));
    assert_mismatch(scaled, &["rank 2 computed it from other tensors or numbers"]);
    let sliced = on("dp=4", |mesh| {
        let part = DTensor::arange(0..8, mesh, "R")?.narrow(0, unless_odd(mesh, 0, 4), 4)?;
        read(&part.redistribute("S(0)")?)
    });
    assert_mismatch(sliced, &["rank 2 computed it"]);
}

#[test]
fn another_seed_rate_or_limit_is_named() {
    let with = |seed, rate, limit| {
        on("dp=4", |mesh| {
            let (seed, rate, limit) = unless_odd(mesh, (0, 0.1, 1.0), (seed, rate, limit));
            train(mesh, Weights::random(mesh, 0), rate, limit)?;
            read(&DTensor::rand([4], mesh, "S(0)", &Generator::resume(seed, 0))?)
        })
    };
    assert!(with(0, 0.1, 1.0).is_ok());
    assert_mismatch(with(1, 0.1, 1.0), &["rank 2 had other random numbers"]);
    assert_mismatch(with(0, 0.2, 1.0), &["rank 2 had other learning rates"]);
    assert_mismatch(with(0, 0.1, 2.0), &["rank 2 had other limits on the norm"]);
}

#[test]
fn a_host_with_other_weights_is_named_with_the_parameter() {
    let stored = |mesh: &DeviceMesh, folder: &std::path::Path| {
        let (one, value) = (alone(mesh)?, unless_odd(mesh, 1.0, 1.5));
        let weight = DTensor::full([2, 3], value, DType::F32, &one, "R")?;
        Export::new(&one).tensor("layer.weight", &weight).write(folder)?;
        Weights::safetensors(mesh, [folder.join("model.safetensors")])
    };
    let replicated = on("dp=4", |mesh| {
        train(mesh, stored(mesh, tempfile::tempdir().unwrap().path())?, 0.1, 1.0)
    });
    assert_mismatch(replicated, &["rank 2 had other stored weights for layer.weight"]);
    let sharded = on("dp=4", |mesh| {
        let folder = tempfile::tempdir().unwrap();
        let mut layer = Linear::without_bias(stored(mesh, folder.path())?.at("layer"), 3, 2)?;
        fully_shard(&mut layer, mesh, &FullyShard::new())?;
        read(&layer.forward(&DTensor::ones([5, 3], mesh, "S(0)")?)?)
    });
    assert_mismatch(sharded, &["rank 2 had other stored weights for layer.weight"]);
}

#[test]
fn pieces_that_are_called_replicas_must_be_alike() {
    let gathered = on("dp=4", |mesh| {
        assert_mismatch(
            read(&DTensor::from_local(&own_piece(mesh)?, mesh, "R")?.sum(..)?),
            &["rank 2's"],
        );
        Ok(())
    });
    gathered.unwrap();
    let trusted = on("dp=2,tp=2", |mesh| {
        let x = DTensor::from_local_in(&own_piece(mesh)?, &Layout::new([4], mesh, "S(0),R")?)?;
        read(&x.unsqueeze(1)?.mul(DTensor::ones([1, 2], mesh, "R,S(1)")?)?.sum(1)?)
    });
    assert_mismatch(trusted, &["had other pieces"]);
}

#[test]
fn replicas_that_take_the_first_ranks_values_may_differ_until_then() -> Result<()> {
    on("dp=4", |mesh| {
        let weight = DTensor::from_local(&own_piece(mesh)?.reshape(&[1, 2])?, mesh, "R")?;
        let mut layer = Linear::from_params("layer", Param::new("weight", &weight), None)?;
        replicate(&mut layer, mesh)?;
        assert_eq!(read(&layer.forward(&DTensor::ones([5, 2], mesh, "S(0)")?)?)?, [2.0; 5]);
        assert_eq!(read(&distribute_tensor(&own_piece(mesh)?, mesh, "S(0)")?)?, [1.0; 2]);
        check_replicas(&layer)
    })
    .map(drop)
}

#[test]
fn tensors_in_another_order_are_never_mixed() {
    let outcome = on("dp=4", |mesh| {
        let draw =
            |value| distribute_tensor(&Tensor::from_vec(vec![value; 4], &[4])?, mesh, "S(0)");
        let mut listed = [draw(1_f32)?, draw(2.0)?];
        listed.rotate_left(unless_odd(mesh, 0, 1));
        listed.iter().try_for_each(|tensor| read(tensor).map(drop))
    });
    assert_mismatch(outcome, &["rank 2 computed it from other tensors"]);
}

#[test]
fn a_draw_that_one_rank_alone_makes_on_the_mesh_is_named() {
    let outcome = on("dp=4", |mesh| {
        let generator = Generator::new(mesh, 7)?;
        if is_odd(mesh) {
            DTensor::rand([2], mesh, "R", &generator)?;
        }
        read(&DTensor::rand([2], mesh, "R", &generator)?)
    });
    assert_mismatch(outcome, &["rank 2", "other random numbers"]);
}

#[test]
fn draws_for_pieces_differ_between_pieces_only_and_leave_the_rest_alone() -> Result<()> {
    let program = |mesh: &DeviceMesh| {
        let (generator, x) = (Generator::new(mesh, 7)?, DTensor::ones([128], mesh, "S(0),R")?);
        let mapped = local_map(&[&x], x.layout(), |pieces| pieces[0].dropout(0.5, &generator))?;
        let by_hand = DTensor::from_local(&x.to_local().dropout(0.5, &generator)?, mesh, "S(0),R")?;
        if is_odd(mesh) {
            DTensor::rand([2], &mesh.local(), Placement::Replicate, &generator)?;
        }
        Ok([read(&mapped)?, read(&by_hand)?, read(&DTensor::rand([3], mesh, "R,R", &generator)?)?])
    };
    on("dp=2,tp=2", |mesh| {
        let [mapped, by_hand, shared] = program(mesh)?;
        assert!(
            mapped[..64] != mapped[64..] && by_hand[..64] != by_hand[64..] && mapped != by_hand
        );
        assert_eq!(shared, program(&alone(mesh)?)?[2]);
        Ok(())
    })
    .map(drop)
}

#[test]
fn a_generator_from_outside_the_launch_serves_each_rank_as_its_own() -> Result<()> {
    let (shared, reference) = (Generator::resume(7, 0), Generator::resume(7, 0));
    let one = DeviceMesh::new(&World::solo(), [("dp", 1)])?;
    for launches in 1..=2 {
        let wanted = read(&DTensor::rand([5], &one, "R", &reference)?)?;
        let got = on("dp=4", |mesh| read(&DTensor::rand([5], mesh, "S(0)", &shared)?))?;
        assert!(got.iter().all(|got| *got == wanted) && shared.stream() == launches);
    }
    Ok(())
}

/// Sums rows of a table over three batches of one id a rank, and skips each that `is_skipped` says to.
fn skipping(
    ids: [[i64; 4]; 3],
    is_skipped: fn(&DeviceMesh, bool) -> Result<bool>,
) -> Result<Vec<Vec<f64>>> {
    on("dp=4", |mesh| {
        let table = DTensor::arange(0..8, mesh, "R")?.to_dtype(DType::F32)?.unsqueeze(1)?;
        let mut total = DTensor::zeros([4, 1], mesh, "S(0)")?;
        for batch in ids {
            let piece = Tensor::from_vec(vec![batch[mesh.world().rank()]], &[1])?;
            let rows =
                DTensor::from_local_in(&piece, &Layout::new([4], mesh, "S(0)")?)?.embedding(&table);
            // A GPU tells of a bad id only at the next read.
            let rows = rows.and_then(|rows| rows.local_tensor().to_vec::<f32>().map(|_| rows));
            if !is_skipped(mesh, rows.is_err())? {
                total = total.add(rows?)?;
            }
        }
        read(&total)
    })
}

#[test]
fn ranks_may_skip_a_bad_batch_together_but_not_alone() {
    let ids = [[0, 1, 99, 3], [4, 99, 6, 7], [1, 2, 3, 4]];
    assert_mismatch(skipping(ids, |_, failed| Ok(failed)), &["computed it from other tensors"]);
    let together = skipping(ids, |mesh, failed| {
        let vote = Tensor::from_vec(vec![i64::from(failed)], &[1])?.to_device(mesh.device())?;
        Ok(mesh.whole_group()?.all_reduce(&vote, ReduceOp::Max)?.wait()?.to_vec::<i64>()? == [1])
    });
    assert_eq!(together.unwrap()[0], [1.0, 2.0, 3.0, 4.0]);
}

#[test]
fn the_error_after_which_a_rank_went_on_is_named() {
    let outcome = on("dp=4", |mesh| {
        let layout = Layout::new([4], mesh, "S(0)")?;
        let record = |is_bad| {
            local_map(&[], &layout, |_| match is_bad {
                true => Err(usage!("bad record")),
                false => DTensor::ones([1], &mesh.local(), Placement::Replicate),
            })
        };
        read(&record(is_odd(mesh)).or_else(|_| record(false))?)
    });
    assert_mismatch(outcome, &["rank 2 went on after an error", "bad record"]);
}

#[test]
fn an_extra_backward_or_other_data_through_pieces_is_noticed() {
    let extra = on("dp=4", |mesh| {
        let weight = Param::new("weight", &DTensor::ones([1], mesh, "R")?);
        for _ in 0..unless_odd(mesh, 2, 3) {
            DTensor::ones([4], mesh, "S(0)")?.mul(weight.get()?)?.sum(..)?.backward()?;
        }
        read(&weight.grad()?.expect("a gradient"))
    });
    assert_mismatch(extra, &["rank 2 computed it"]);
    let by_hand = on("dp=4", |mesh| {
        let x = DTensor::from_whole(&own_piece(mesh)?, mesh, "S(0)")?;
        DTensor::from_local(&x.to_local(), mesh, "S(0)").map(drop)
    });
    assert_mismatch(by_hand, &["rank 2", "other values"]);
}

#[test]
fn draws_for_replicas_stay_in_step_after_uneven_draws_and_a_resume() -> Result<()> {
    let folder =
        std::env::temp_dir().join(format!("own-draws-{}", std::os::unix::process::parent_id()));
    on("dp=4", |mesh| {
        let (generator, x) = (Generator::new(mesh, 7)?, DTensor::ones([1, 64], mesh, "S(0)")?);
        let dropped = |x: &DTensor, generator: &Generator| {
            read(&local_map(&[x], x.layout(), |it| match it[0].numel() {
                0 => Ok(it[0].clone()),
                _ => it[0].dropout(0.5, generator),
            })?)
        };
        dropped(&x, &generator)?;
        Save::new(mesh).generator("noise", &generator).write(&folder)?;
        let resumed = Checkpoint::open(mesh, &folder)?.generator("noise")?;
        for x in [x.redistribute("R")?, x] {
            assert_eq!(dropped(&x, &resumed)?, dropped(&x, &generator)?);
        }
        if mesh.world().rank() == 0 {
            std::fs::remove_dir_all(&folder).unwrap();
        }
        Ok(())
    })
    .map(drop)
}

#[test]
fn check_replicas_names_the_rank_and_the_parameter_and_the_job_goes_on() -> Result<()> {
    on("dp=4", |mesh| {
        let layer = Linear::new(Weights::random(mesh, 0), 3, 5)?;
        let ((), log) = mesh.world().record(|| check_replicas(&layer))?;
        assert_eq!(log.total(), 1);
        layer.weight().update(|value| {
            let factor = unless_odd(mesh, 1.0, 1.000_001).into();
            value.update_local(|piece| {
                piece.binary_scalar(shardwise::Binary::Mul, factor).map(|new| *piece = new)
            })
        })?;
        assert_mismatch(
            check_replicas(&layer),
            &["rank 2 has other values in \"weight\" than rank 0"],
        );
        mesh.world().all().barrier()?.wait()
    })
    .map(drop)
}
