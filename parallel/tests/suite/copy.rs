//! Deep copies.

use std::collections::BTreeMap;
use std::sync::Arc;

use itertools::Itertools;
use shardwise_dtensor::{CrossEntropy, DTensor, compile, no_grad};
use shardwise_mesh::DeviceMesh;
use shardwise_parallel::*;
use shardwise_tensor::DType;

use crate::toy::*;

fn stored(module: &impl Module) -> Result<Vec<Vec<f32>>> {
    module.parameters().iter().map(|param| values(&param.value()?)).collect()
}

fn train(toy: &Toy, batch: usize) -> Result<()> {
    toy.loss(batch)?.backward()?;
    AdamW::new(toy.parameters(), 0.01).eps(1e-3).step()?;
    toy.zero_grad();
    Ok(())
}

fn follow(average: &impl Module, model: &impl Module) -> Result<()> {
    for (average, param) in average.parameters().iter().zip_eq(model.parameters()) {
        average.set_value(&average.value()?.mul(0.75)?.add(param.value()?.mul(0.25)?)?)?;
    }
    Ok(())
}

/// With adapters, recomputation, and whatever parallelism the mesh's axes name.
fn wrapped(mesh: &DeviceMesh) -> Result<Toy> {
    let mut toy = Toy::new(mesh)?;
    let plan = Plan::new()
        .with("blocks.*.up", Lora::new(&Weights::random(mesh, 2), 2))
        .with("blocks.*", shardwise_parallel::Recompute::new());
    parallelize_module(&mut toy, mesh, &plan)?;
    let mut toy = toy.split()?;
    toy.norm.weight().freeze();
    if let Ok(fsdp) = mesh.submesh(["fsdp"]) {
        fully_shard(&mut toy, &fsdp, &FullyShard::new().unit("blocks.*"))?;
    } else if let Ok(dp) = mesh.submesh(["dp"]) {
        replicate(&mut toy, &dp)?;
    }
    Ok(toy)
}

#[test]
fn a_copy_is_averaged_and_trained_apart_from_its_original() -> Result<()> {
    let run = |mesh: &DeviceMesh| {
        let (toy, fresh) = (wrapped(mesh)?, wrapped(mesh)?);
        let (average, unread) = (toy.deep_copy()?, toy.deep_copy()?);
        for batch in 0..2 {
            train(&toy, batch)?;
            follow(&average, &toy)?;
        }
        assert_eq!(stored(&unread)?, stored(&fresh)?);

        let (fork, before) = (toy.deep_copy()?, stored(&toy)?);
        assert!(fork.head.weight().same(fork.embed.weight()) && fork.norm.weight().is_frozen());
        train(&fork, 2)?;
        assert_eq!(stored(&toy)?, before);
        assert!(gradients(&toy)?.iter().all(Vec::is_empty));
        train(&toy, 2)?;
        assert_eq!(stored(&toy)?, stored(&fork)?);
        assert_ne!(stored(&toy)?, before);
        Ok([stored(&average)?, vec![values(&no_grad(|| average.loss(3))?)?]].concat())
    };
    let wanted = on("one=1", run)?.remove(0);
    for mesh in ["tp=3", "dp=5", "fsdp=7", "fsdp=3,tp=2"] {
        on(mesh, run)?.iter().for_each(|got| assert_close(got, &wanted));
    }
    Ok(())
}

#[test]
fn a_copy_takes_no_traffic_or_memory_and_then_sends_what_its_original_does() -> Result<()> {
    for mesh in ["dp=3,tp=2", "fsdp=3,tp=2"] {
        let (mesh, mixed) = (fake(mesh)?, MixedPrecision::new(DType::BF16));
        let (world, mut toy) = (mesh.world(), wrapped(&mesh)?);
        parallelize_module(&mut toy, &mesh, &Plan::new().with("", mixed))?;
        toy.materialize()?;
        let before = world.memory().live();
        let (copy, log) = world.record(|| toy.deep_copy())?;
        assert_eq!((log.total(), world.memory().live()), (0, before));
        let step = |toy: &Toy| world.record(|| toy.loss(0)?.backward()).map(|(_, log)| log.graph());
        assert_eq!(step(&copy)?, step(&toy)?);
    }
    Ok(())
}

#[test]
fn part_of_a_unit_can_be_copied_and_outlives_the_model() -> Result<()> {
    let run = |mesh: &DeviceMesh| {
        let layer = wrapped(mesh)?.blocks[1].up.deep_copy()?;
        layer.forward(&DTensor::ones([4, 5], mesh, "S(0)")?)?.tanh()?.sum(..)?.backward()?;
        gradients(&layer)
    };
    let wanted = on("one=1", run)?.remove(0);
    for mesh in ["dp=3", "fsdp=5"] {
        on(mesh, run)?.iter().for_each(|got| assert_close(got, &wanted));
    }
    Ok(())
}

#[test]
fn a_copy_runs_in_the_pipeline_of_its_original() -> Result<()> {
    let run = |mesh: &DeviceMesh| {
        let layer = |index| Linear::new(Weights::random(mesh, 0).at(index), 4, 4);
        let mut layers = [layer(0)?, layer(1)?, layer(2)?];
        let pipeline = Pipeline::new().stages("*").micro_batches(2).apply(&mut layers, mesh)?;
        let (x, targets) = (DTensor::ones([4, 4], mesh, "R")?, DTensor::arange(0..4, mesh, "R")?);
        let step = |layers: &[Linear; 3]| {
            let loss = pipeline.run([&x, &targets], |[x, targets]| {
                chain(layers, x)?.cross_entropy_terms(targets, &CrossEntropy::new())
            })?;
            Sgd::new(layers.parameters(), 0.5).step()?;
            layers.zero_grad();
            values(&loss)
        };
        let copy = layers.deep_copy()?;
        let losses = [step(&layers)?, step(&layers)?];
        assert_eq!([step(&copy)?, step(&copy)?], losses);
        follow(&copy, &layers)?;
        Ok([&losses[..], &[step(&copy)?]].concat())
    };
    let wanted = on("pp=1", run)?.remove(0);
    on("pp=3", run)?.iter().for_each(|got| assert_close(got, &wanted));
    Ok(())
}

#[test]
fn a_compiled_step_keeps_an_average() -> Result<()> {
    on("fsdp=3", |mesh| {
        let run = |is_compiled: bool| {
            let mut layer = Linear::new(Weights::random(mesh, 0), 4, 2)?;
            fully_shard(&mut layer, mesh, &FullyShard::new())?;
            let (average, mut sgd) = (layer.deep_copy()?, Sgd::new(layer.parameters(), 0.1));
            let body = |sgd: &mut Sgd, [x]: [&DTensor; 1]| {
                layer.forward(x)?.pow(2)?.mean(..)?.backward()?;
                sgd.step()?;
                sgd.zero_grad();
                follow(&average, &layer).map(|()| [])
            };
            let (mut step, x) = (compile(mesh, body).exact(), DTensor::ones([5, 4], mesh, "S(0)")?);
            for _ in 0..6 {
                let [] = if is_compiled { step.run(&mut sgd, [&x]) } else { body(&mut sgd, [&x]) }?;
            }
            assert_eq!(step.replays() > 0, is_compiled, "{:?}", step.eager_because());
            stored(&average)
        };
        assert_eq!(run(true)?, run(false)?);
        Ok(())
    })
    .map(drop)
}

#[test]
fn what_is_shared_stays_shared_in_every_container() -> Result<()> {
    #[derive(DeepCopy, Module)]
    enum Node<T> {
        Leaf(T),
        Named {
            all: BTreeMap<u8, Option<Box<T>>>,
            #[module(skip)]
            label: String,
        },
        Empty,
    }
    let mesh = fake("tp=1")?;
    let layer = Arc::new(column(&[1.0], &mesh)?);
    let all = [(0, None), (1, Some(Box::new(layer.clone())))].into();
    let nodes = [Node::Leaf(layer.clone()), Node::Named { all, label: "a".into() }, Node::Empty];
    let [Node::Leaf(first), Node::Named { all, label }, Node::Empty] = nodes.deep_copy()? else {
        panic!("the variants changed");
    };
    assert!(Arc::ptr_eq(&first, all[&1].as_ref().unwrap()) && label == "a");
    assert!(!first.weight().same(layer.weight()));
    Ok(())
}

#[test]
fn a_copy_takes_plans_of_its_own_and_its_adapter_follows_them() -> Result<()> {
    let mesh = fake("tp=3")?;
    let (weights, plan) = (Weights::random(&mesh, 0), Plan::new());
    let mut layer = Linear::without_bias(&weights, 4, 6)?;
    parallelize_module(&mut layer, &mesh, &plan.clone().with("", Lora::new(&weights, 2)))?;
    let mut copy = layer.deep_copy()?;
    parallelize_module(&mut copy, &mesh, &plan.with("", ColwiseParallel::new()))?;
    let rows =
        |it: &Linear| it.parameters().iter().map(|p| p.layout().local_shape()[0]).collect_vec();
    assert_eq!([rows(&layer), rows(&copy)], [[6, 2, 6], [2, 2, 2]]);
    Ok(())
}

#[test]
fn a_wrapper_with_parameters_is_never_shared() -> Result<()> {
    #[derive(Module)]
    struct Careless {
        gain: Param,
    }
    impl Wrapper for Careless {
        fn forward(&self, inputs: Vec<DTensor>, inner: Inner) -> Result<Vec<DTensor>> {
            inner.run(inputs)
        }
    }
    let weights = Weights::random(&fake("tp=1")?, 0).at("head");
    let layer = Linear::new(&weights, 2, 2)?;
    layer.named_modules()[0].wrap(Careless { gain: weights.param("gain", [2], Init::Ones)? })?;
    assert_refused(layer.deep_copy(), "a wrapper of head has parameters");
    Ok(())
}
