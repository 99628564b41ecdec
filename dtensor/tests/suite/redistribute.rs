//! The planner, and its plans carried out.

use fastrand::Rng;
use itertools::Itertools;
use shardwise_dtensor::testing::{check_redistribution, random_layout};
use shardwise_dtensor::{DTensor, Layout, Redistribute, Redistribution, distribute_tensor};
use shardwise_mesh::{Collective, DeviceMesh};
use shardwise_tensor::{DType, Device, Result, Tensor};

use crate::{fake, on, pending, read, vector};

const MESHES: [&str; 7] = ["a=2", "a=3", "a=5", "a=7", "a=2,b=2", "a=3,b=2", "a=2,b=2,c=2"];

fn random_shape(rng: &mut Rng) -> Result<Tensor> {
    let shape =
        (0..rng.usize(..4)).map(|_| *rng.choice(&[0, 1, 2, 3, 5, 6, 6, 8, 12, 12]).unwrap());
    Tensor::empty(&shape.collect_vec(), DType::F32, Device::Meta)
}

#[test]
fn any_move_keeps_the_value_and_with_nothing_pending_takes_the_least_bytes() {
    for (seed, mesh) in (0..).zip(MESHES) {
        let by_rank = on(mesh, |mesh| {
            let mut rng = Rng::with_seed(seed);
            let mut trial = |_| {
                let like = random_shape(&mut rng)?;
                let from = random_layout(&like, mesh, rng.u64(..))?;
                let to = random_layout(&like, mesh, rng.u64(..))?;
                let dtype = *rng.choice(&[DType::F32, DType::I64, DType::BF16]).unwrap();
                let log = check_redistribution(&from, &to, dtype, rng.u64(..))?;
                let plan = Redistribution::new(&from, &to)?;
                assert_eq!(log.collectives().map(|c| c.kind).collect_vec(), plan.collectives());
                if let Some(least) = plan.least_bytes(dtype) {
                    assert_eq!((plan.bytes(dtype), log.total()), (least, least.min(1)), "{plan}");
                }
                Ok((log.bytes(), plan.bytes(dtype), plan))
            };
            (0..120).map(&mut trial).collect::<Result<Vec<_>>>()
        });
        for (trial, (_, planned, plan)) in by_rank[0].iter().enumerate() {
            let busiest = by_rank.iter().map(|trials| trials[trial].0).max();
            assert_eq!(busiest, Some(*planned), "on {mesh}: {plan:?}");
        }
    }
}

#[test]
fn a_tensor_moves_between_meshes_of_other_shapes_and_ranks() {
    on("all=6", |all| {
        let world = all.world();
        let grid = DeviceMesh::new(world, [("a", 2), ("b", 3)])?;
        let meshes = [
            all.clone(),
            grid.submesh(["b"])?,
            grid.submesh(["a"])?,
            grid.submesh(["b", "a"])?,
            DeviceMesh::with_ranks(world, [("a", 2), ("b", 2)], [5, 0, 3, 1])?,
            DeviceMesh::with_ranks(world, [("a", 2)], [4, 2])?,
            grid,
        ];
        let mut rng = Rng::with_seed(3);
        for (source, target) in meshes.iter().cartesian_product(&meshes).cycle().take(147) {
            let like = random_shape(&mut rng)?;
            let from = random_layout(&like, source, rng.u64(..))?;
            let to = random_layout(&like, target, rng.u64(..))?;
            let log = check_redistribution(&from, &to, DType::F32, rng.u64(..))?;
            assert!(from.is_pending() || log.total() <= 1, "{from:?} to {to:?}");
        }
        Ok(())
    });
}

#[test]
fn a_gradient_returns_to_the_mesh_that_its_value_came_from() {
    on("dp=2,tp=2", |mesh| {
        let flat = mesh.flatten(["dp", "tp"], "all")?;
        let x = vector(&[0., 1., 2., 3., 4.], mesh, "S(0),S(0)")?.requires_grad()?;
        let moved = x.to_mesh(&flat, "S(0)")?;
        moved.mul(&moved)?.sum(..)?.backward()?;
        assert_eq!(x.grad().unwrap().layout(), x.layout());
        assert_eq!(crate::gradient(&x)?, [0., 2., 4., 6., 8.]);
        Ok(())
    });
}

#[test]
fn familiar_patterns_get_their_own_collectives() -> Result<()> {
    use Collective::{AllGather, AllReduce, AllToAll, Permute, ReduceScatter};
    let layout = |text| Layout::new([8, 8], &fake(0, "dp=2,tp=2"), text);
    let cases: [(_, _, &[Collective]); 8] = [
        ("R,R", "S(0),S(1)", &[]),
        ("S(0),R", "P(sum),P(sum)", &[]),
        ("S(0),S(1)", "R,R", &[AllGather]),
        ("R,S(0)", "R,S(1)", &[AllToAll]),
        ("S(0),S(1)", "S(1),S(0)", &[Permute]),
        ("P(sum),P(sum)", "R,R", &[AllReduce]),
        ("P(sum),P(sum)", "S(0),S(1)", &[ReduceScatter]),
        ("P(sum),R", "R,S(0)", &[AllReduce]),
    ];
    for (from, to, wanted) in cases {
        let plan = Redistribution::new(&layout(from)?, &layout(to)?)?;
        assert_eq!(plan.collectives(), wanted, "{plan}");
    }
    Ok(())
}

#[test]
fn replicas_share_out_a_large_reduction_but_not_a_small_one() {
    on("dp=2,tp=3", |mesh| {
        let run = |shape: [usize; 2]| {
            let (from, to) =
                (Layout::new(shape, mesh, "R,P(sum)")?, Layout::new(shape, mesh, "R,S(0)")?);
            check_redistribution(&from, &to, DType::F32, 0).map(|log| (log.total(), log.bytes()))
        };
        assert_eq!(run([6, 2])?, (1, 4 * 12 * 2 / 3));
        assert_eq!(run([600, 200])?, (2, 4 * 120_000 / 2));
        Ok(())
    });
}

#[test]
fn very_uneven_pieces_are_reduced_axis_by_axis() -> Result<()> {
    let bytes = |rows| {
        let layout = |text| Layout::new([rows, 10], &fake(0, "dp=2,tp=2"), text);
        let plan = Redistribution::new(&layout("P(sum),P(sum)")?, &layout("S(0),S(0)")?)?;
        Result::Ok((plan.collectives().len(), plan.bytes(DType::U8)))
    };
    assert_eq!([bytes(5)?, bytes(7)?], [(2, 30 + 20), (1, 3 * 20)]);
    Ok(())
}

#[test]
fn an_exchange_holds_no_more_than_input_output_and_bytes_in_flight() {
    on("dp=2,tp=3", |mesh| {
        let memory = mesh.world().memory();
        for (from, to) in
            [("S(0),S(1)", "S(1),S(0)"), ("S(1),S(1)", "R,R"), ("R,S(0)", "S(0),S(1)")]
        {
            let x = DTensor::ones([61, 47], mesh, from)?;
            let to = Layout::new(x.shape(), mesh, to)?;
            let sent = Redistribution::new(x.layout(), &to)?.bytes_sent(DType::F32);
            mesh.world().all().barrier()?.wait()?;
            memory.reset_peak();
            let before = memory.live();
            let (y, log) = mesh.world().record(|| x.to_layout(&to))?;
            let allowed = y.local_tensor().bytes() + sent + log.bytes();
            assert!(
                memory.peak() - before <= allowed,
                "{from} to {to}: {}",
                memory.peak() - before
            );
        }
        Ok(())
    });
}

#[test]
fn handles_are_waited_on_in_any_order_or_dropped() {
    on("tp=3", |mesh| {
        let start = |values: &[f32]| {
            let whole = Layout::new([values.len()], mesh, "R")?;
            Redistribute::new().with(&vector(values, mesh, "S(0)")?, &whole).start()
        };
        let (first, dropped, last) =
            (start(&[1., 2.])?, start(&[0.; 7])?, start(&[3., 4., 5., 6.])?);
        drop(dropped);
        let mut handles = [(first, &[1., 2.][..]), (last, &[3., 4., 5., 6.])];
        handles.rotate_left(mesh.world().rank() % 2);
        for (handle, wanted) in handles {
            assert_eq!(handle.wait()?[0].local_tensor().to_vec::<f32>()?, wanted);
        }
        Ok(())
    });
}

#[test]
fn the_wire_dtype_sets_the_bytes_and_the_precision() {
    on("tp=2", |mesh| {
        let whole = Layout::new([2], mesh, "R")?;
        let through = |x: &DTensor, wire| {
            let moving = Redistribute::new().with(x, &whole).wire(wire);
            mesh.world().record(|| Ok(moving.start()?.wait()?.remove(0)))
        };
        let (narrow, log) = through(&vector(&[257., 3.], mesh, "S(0)")?, DType::BF16)?;
        assert_eq!((narrow.to_vec::<f32>()?, log.bytes()), (vec![256., 3.], 2));
        let (wide, log) =
            through(&pending(&[&[1., 2.], &[3., 4.]], DType::BF16, mesh)?, DType::F32)?;
        assert_eq!((wide.dtype(), read(&wide)?, log.bytes()), (DType::BF16, vec![4., 6.], 8));
        Ok(())
    });
}

#[test]
fn a_distributed_tensor_has_the_first_rank_s_values() {
    on("dp=3,tp=2", |mesh| {
        let rank = mesh.world().rank() as f32;
        let mine = Tensor::from_vec((0..5).map(|i| i as f32 + 100. * rank).collect(), &[5])?;
        for placements in ["R,R", "S(0),R", "S(0),S(0)", "P(sum),S(0)"] {
            assert_eq!(read(&distribute_tensor(&mine, mesh, placements)?)?, [0., 1., 2., 3., 4.]);
        }
        let scalar = Tensor::from_vec(vec![7. + rank], &[])?;
        assert_eq!(distribute_tensor(&scalar, mesh, "R,R")?.local_tensor().to_vec::<f32>()?, [7.]);
        Ok(())
    });
}
