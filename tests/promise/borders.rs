//! Gradients between a mesh, its submeshes and a rank's own mesh.

use shardwise::prelude::*;
use shardwise::{checkpoint, collective, local_map};

use crate::{gradient, on, read};

type Way = fn(&DTensor, &DeviceMesh, &str) -> Result<DTensor>;

const WAYS: [(&str, Way); 4] = [
    ("own mesh", |x, mesh, at| x.redistribute(Placement::Replicate)?.to_local().to_mesh(mesh, at)),
    ("to_mesh", |x, mesh, at| x.to_mesh(mesh, at)),
    ("from_local", |x, mesh, at| DTensor::from_local(&x.to_local(), mesh, at)),
    ("local_map", |x, mesh, at| {
        local_map(&[x], &Layout::new(x.shape(), mesh, at)?, |it| Ok(it[0].clone()))
    }),
];

#[test]
fn any_way_between_a_mesh_and_its_submesh_gives_one_devices_gradient() -> Result<()> {
    on("dp=2,tp=2", |mesh| {
        let tp = mesh.submesh(["tp"])?;
        for (whole, part) in [("R,S(0)", "S(0)"), ("R,R", "R")] {
            let (whole, part) = ((mesh, whole), (&tp, part));
            for (from, to) in [(whole, part), (part, whole), (part, part), (whole, whole)] {
                for (name, way) in WAYS {
                    let x = DTensor::from_vec(vec![1_f32, 2.0, 3.0], [3], from.0, from.1)?
                        .requires_grad()?;
                    let y = way(&x, to.0, to.1)?;
                    y.mul(&y)?.sum(..)?.backward()?;
                    assert_eq!(gradient(&x)?, [2.0, 4.0, 6.0], "{name} from {from:?} to {to:?}");
                }
            }
        }
        Ok(())
    })
    .map(drop)
}

#[test]
fn a_leaf_on_a_ranks_own_mesh_gets_the_gradient_of_its_piece_or_replica() -> Result<()> {
    on("dp=2,tp=2", |mesh| {
        for at in ["R,R", "S(0),R", "S(0),S(0)"] {
            let own = DTensor::ones([1], &mesh.local(), Placement::Replicate)?.requires_grad()?;
            DTensor::from_local(&own, mesh, at)?.mul(3.0)?.sum(..)?.backward()?;
            assert_eq!(gradient(&own)?, [3.0], "{at}");
        }
        Ok(())
    })
    .map(drop)
}

#[test]
fn no_grad_stops_a_redistribution_whether_or_not_it_moves_anything() -> Result<()> {
    on("dp=1,tp=4", |mesh| {
        for at in ["R,R", "R,S(0)", "S(0),S(0)"] {
            let x =
                DTensor::from_vec(vec![1_f32, 2.0, 3.0], [3], mesh, "R,S(0)")?.requires_grad()?;
            let stopped = no_grad(|| x.redistribute(at)?.to_dtype(DType::F32)?.narrow(0, 0, 3))?;
            x.mul(&stopped)?.sum(..)?.backward()?;
            assert_eq!(gradient(&x)?, [1.0, 2.0, 3.0], "{at}");
        }
        Ok(())
    })
    .map(drop)
}

#[test]
fn one_get_serves_two_losses_and_a_checkpoint() -> Result<()> {
    on("dp=4", |mesh| {
        for is_sharded in [false, true] {
            let mut layer = Linear::without_bias(Weights::random(mesh, 0), 1, 2)?;
            match is_sharded {
                true => fully_shard(&mut layer, mesh, &FullyShard::new())?,
                false => replicate(&mut layer, mesh)?,
            };
            let (x, weight) = (DTensor::ones([5, 1], mesh, "S(0)")?, layer.weight().get()?);
            x.linear(&weight)?.sum(..)?.backward()?;
            checkpoint(&[&x, &weight], |it| it[0].linear(&it[1]))?.sum(..)?.backward()?;
            assert_eq!(read(&layer.weight().grad()?.expect("a gradient"))?, [10.0; 2]);
        }
        Ok(())
    })
    .map(drop)
}

#[test]
fn a_tensor_of_a_submesh_moves_to_meshes_that_equal_it_on_some_ranks() -> Result<()> {
    on("dp=2,tp=2", |mesh| {
        let x = DTensor::arange(0..3, &mesh.submesh(["tp"])?, "S(0)")?;
        let row = DeviceMesh::with_ranks(mesh.world(), [("tp", 2)], [0, 1])?;
        let on_row = x.to_mesh(&row, "S(0)")?;
        let joined = DTensor::from_local(&on_row.to_local(), &row, "S(0)")?;
        for y in [joined.to_mesh(mesh, "R,R")?, x.to_mesh(&mesh.local(), Placement::Replicate)?] {
            assert_eq!(read(&y)?, [0.0, 1.0, 2.0]);
        }
        Ok(())
    })
    .map(drop)
}

/// Runs `body` on another thread, on rank 0 only.
fn elsewhere<T: Send>(world: &World, body: impl FnOnce() -> T + Send) -> T {
    if world.rank() > 0 {
        return body();
    }
    let context = world.context();
    std::thread::scope(|scope| scope.spawn(|| context.enter(body)).join().unwrap())
}

#[test]
fn a_branch_that_one_rank_runs_on_another_thread_keeps_its_own_gradient() -> Result<()> {
    on("dp=4", |mesh| {
        let leaf = || DTensor::ones([3], mesh, "R")?.requires_grad();
        let (first, second, x) = (leaf()?, leaf()?, DTensor::ones([2, 3], mesh, "S(0)")?);
        let loss = x.mul(&first)?.sum(..)?;
        loss.add(elsewhere(mesh.world(), || x.mul(100.0)?.mul(&second)?.sum(..))?)?.backward()?;
        assert_eq!([gradient(&first)?, gradient(&second)?], [[2.0; 3], [200.0; 3]]);
        Ok(())
    })
    .map(drop)
}

#[test]
fn collectives_in_a_map_stay_in_step_with_checkpoints_branches_and_threads() -> Result<()> {
    on("dp=4", |mesh| {
        let (group, world) = (mesh.group("dp")?, mesh.world());
        let x = DTensor::ones([4], mesh, "S(0)")?.requires_grad()?;
        let y = local_map(&[&x], x.layout(), |it| {
            let squared = checkpoint(&[], |_| collective::all_reduce(&it[0], &group)?.pow(2))?;
            let tripled = collective::all_reduce(&it[0].mul(3.0)?, &group)?;
            Ok(if world.rank() == 0 { squared } else { tripled })
        })?;
        elsewhere(world, || y.mul(2.0))?.sum(..)?.backward()?;
        assert_eq!(gradient(&x)?, [2.0 * (8.0 + 3.0 * 3.0); 4]);
        Ok(())
    })
    .map(drop)
}
