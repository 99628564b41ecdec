//! `Lora` on a model of one's own.

use shardwise_dtensor::{DTensor, Generator};
use shardwise_mesh::{DeviceMesh, launch};
use shardwise_parallel::{
    ColwiseParallel, FullyShard, Linear, Lora, Module, Plan, RowwiseParallel, Weights, fully_shard,
    parallelize_module,
};
use shardwise_tensor::{DType, Result};

/// The output and the adapters' gradients, with the adapters added before or after the cuts.
fn results(ranks: usize, dtype: DType, is_first: bool) -> Result<Vec<f32>> {
    let mut all = launch(ranks, |world| {
        let mesh = DeviceMesh::new(&world, [("tp", ranks)])?;
        let weights = Weights::random(&mesh, 0).dtype(dtype);
        let mut layers = [Linear::new(weights.at(0), 5, 12)?, Linear::new(weights.at(1), 12, 4)?];
        let cuts = Plan::new()
            .with("0", ColwiseParallel::new().groups(2).unit(2))
            .with("1", RowwiseParallel::new().groups(2).unit(2));
        let mut plans = [cuts, Plan::new().with("*", Lora::new(&weights, 2).alpha(3.0))];
        plans.rotate_left(is_first.into());
        plans.iter().try_for_each(|plan| parallelize_module(&mut layers, &mesh, plan))?;

        let (params, generator) = (layers.named_parameters(), Generator::new(&mesh, 1)?);
        for (_, b) in params.iter().filter(|(path, _)| path.contains("lora_B")) {
            b.set_value(&DTensor::randn(b.shape(), &mesh, "R", &generator)?.to_dtype(dtype)?)?;
        }
        assert_eq!(params[3].1.layout().local_shape()[0], params[0].1.layout().local_shape()[0]);
        assert_eq!(params[6].1.layout().local_shape()[1], params[4].1.layout().local_shape()[1]);
        let x = DTensor::randn([3, 5], &mesh, "R", &generator)?.to_dtype(dtype)?;
        let y = layers[1].forward(&layers[0].forward(&x)?.tanh()?)?;
        y.sum(..)?.backward()?;
        let gradients = params.iter().filter_map(|(_, param)| param.grad().transpose());
        let values = |x: Result<DTensor>| x?.to_dtype(DType::F32)?.to_vec::<f32>();
        Ok([Ok(y)].into_iter().chain(gradients).map(values).collect::<Result<Vec<_>>>()?.concat())
    })?;
    Ok(all.remove(0))
}

#[test]
fn it_is_cut_as_its_layer_is_whichever_came_first() -> Result<()> {
    for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::BF16, 0.07)] {
        let wanted = results(1, dtype, true)?;
        for (ranks, is_first) in [(2, true), (3, false), (5, true)] {
            approx::assert_abs_diff_eq!(
                &results(ranks, dtype, is_first)?[..],
                &wanted[..],
                epsilon = tolerance
            );
        }
    }
    Ok(())
}

#[test]
fn it_is_refused_after_fully_shard() -> Result<()> {
    launch(2, |world| {
        let mesh = DeviceMesh::new(&world, [("fsdp", 2)])?;
        let weights = Weights::random(&mesh, 0);
        let mut layer = Linear::new(&weights, 4, 4)?;
        fully_shard(&mut layer, &mesh, &FullyShard::new())?;
        let error =
            parallelize_module(&mut layer, &mesh, &Plan::new().with("", Lora::new(&weights, 2)))
                .unwrap_err();
        assert!(error.message().contains("must come before"), "{error}");
        Ok(())
    })
    .map(drop)
}

#[test]
fn a_sharded_layer_with_an_adapter_is_freed() -> Result<()> {
    launch(3, |world| {
        let mesh = DeviceMesh::new(&world, [("fsdp", 3)])?;
        let (weights, before) = (Weights::random(&mesh, 0), world.memory().live());
        let mut layer = Linear::new(&weights, 4, 4)?;
        parallelize_module(&mut layer, &mesh, &Plan::new().with("", Lora::new(&weights, 2)))?;
        fully_shard(&mut layer, &mesh, &FullyShard::new())?;
        layer.materialize()?;
        drop(layer);
        assert_eq!(world.memory().live(), before);
        Ok(())
    })
    .map(drop)
}
