//! Half precision is rounded once, however it is cut.

use shardwise::prelude::*;
use shardwise::{NarrowWire, ReduceOp};

use crate::{alone, gradient, on, read};

#[test]
fn a_product_that_is_cut_along_its_sum_is_that_of_one_rank_forward_and_backward() -> Result<()> {
    // Small whole numbers make every f32 sum exact, while their sums do not fit bf16.
    let products = |mesh: &DeviceMesh| {
        let generator = Generator::new(mesh, 1)?;
        let draw = |shape: [usize; 2], at: &str| {
            let whole =
                DTensor::rand(shape, mesh, at, &generator)?.mul(40.0)?.to_dtype(DType::I64)?;
            whole.to_dtype(DType::BF16)
        };
        let (x, weight) = (draw([5, 7], "R")?.requires_grad()?, draw([33, 7], "S(0)")?);
        x.linear(&weight)?.backward_with(&draw([5, 33], "S(1)")?)?;
        let (wide, tall) = (draw([5, 33], "S(1)")?, draw([33, 3], "S(0)")?);
        let linear = wide.linear(&tall.transpose(0, 1)?)?;
        Result::Ok([
            gradient(&x)?,
            read(&linear)?,
            read(&wide.matmul(&tall)?)?,
            read(&wide.sum(1)?)?,
        ])
    };
    on("tp=4", |mesh| {
        assert_eq!(products(mesh)?, products(&alone(mesh)?)?);
        Ok(())
    })
    .map(drop)
}

#[test]
fn terms_may_leave_the_range_of_f16_if_their_sum_does_not() -> Result<()> {
    on("tp=4", |mesh| {
        let weight =
            DTensor::from_vec(vec![300_f32, -299.0], [1, 2], mesh, "R")?.to_dtype(DType::F16)?;
        let mut layer = Linear::from_params("layer", Param::new("weight", &weight), None)?;
        parallelize_module(&mut layer, mesh, &Plan::new().with("", RowwiseParallel::new()))?;
        assert_eq!(
            read(&layer.forward(&DTensor::full([1, 2], 256.0, DType::F16, mesh, "R")?)?)?,
            [256.0]
        );
        Ok(())
    })
    .map(drop)
}

#[test]
fn gradients_add_up_in_one_width_on_any_mesh() -> Result<()> {
    for shape in ["fsdp=4,tp=1", "fsdp=2,tp=2", "fsdp=1,tp=4"] {
        on(shape, |mesh| {
            let mut layer =
                Linear::without_bias(Weights::random(mesh, 0).dtype(DType::BF16), 1, 2)?;
            parallelize_module(
                &mut layer,
                &mesh.submesh(["tp"])?,
                &Plan::new().with("", ColwiseParallel::new()),
            )?;
            let parallel = fully_shard(&mut layer, &mesh.submesh(["fsdp"])?, &FullyShard::new())?;
            let backward = |value: f32| {
                let x = DTensor::from_vec(vec![value, 0.0], [2, 1], mesh, "S(0),R")?;
                layer.forward(&x.to_dtype(DType::BF16)?)?.sum(..)?.backward()
            };
            backward(256.0)?;
            (0..8).try_for_each(|_| backward(1.0))?;
            parallel.no_sync(|| (0..7).try_for_each(|_| backward(1.0)))?;
            backward(1.0)?;
            assert_eq!(read(&layer.weight().grad()?.expect("a gradient"))?, [272.0; 2], "{shape}");
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn the_recorder_counts_the_bytes_of_the_wire() -> Result<()> {
    on("tp=4", |mesh| {
        let (world, x) = (mesh.world(), DTensor::ones([8, 4], mesh, "R")?.to_dtype(DType::BF16)?);
        let mut bytes = Vec::new();
        for is_narrow in [false, true] {
            let mut layer =
                Linear::without_bias(Weights::random(mesh, 0).dtype(DType::BF16), 4, 4)?;
            parallelize_module(&mut layer, mesh, &Plan::new().with("", RowwiseParallel::new()))?;
            if is_narrow {
                parallelize_module(&mut layer, mesh, &Plan::new().with("", NarrowWire::new()))?;
            }
            bytes.push(world.record(|| read(&layer.forward(&x)?))?.1.bytes());
        }
        let plain = || world.all().all_reduce(x.local_tensor(), ReduceOp::Sum)?.wait();
        bytes.push(world.record(plain)?.1.bytes());
        // A ring brings each rank 3/4 of the 32 elements twice.
        assert_eq!(bytes, [48 * 4, 48 * 2, 48 * 4]);
        Ok(())
    })
    .map(drop)
}

#[test]
fn a_row_with_an_infinity_has_one_softmax_on_any_mesh() -> Result<()> {
    on("tp=4", |mesh| {
        for at in ["R", "S(0)"] {
            let x = DTensor::from_vec(vec![1.0, 2.0, f32::INFINITY], [3], mesh, at)?;
            assert!(
                read(&x.softmax(0)?)?.iter().chain(&read(&x.log_softmax(0)?)?).all(|y| y.is_nan()),
                "{at}"
            );
        }
        Ok(())
    })
    .map(drop)
}
