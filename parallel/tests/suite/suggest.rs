//! Plans that are searched for.

use shardwise_dtensor::{DTensor, Generator, Mask, Placement};
use shardwise_mesh::DeviceMesh;
use shardwise_parallel::{
    ColwiseParallel, Linear, Module, Plan, RmsNorm, RowwiseParallel, Scope, Suggest, Weights,
    parallelize_module, suggest_plan,
};
use shardwise_tensor::Result;

use crate::checkpoint::{assert_says, on_mesh};

/// A transformer block whose names and order of fields say nothing.
#[derive(Module)]
struct Block {
    a: Linear,
    b: Linear,
    c: RmsNorm,
    d: Linear,
    e: Linear,
    f: RmsNorm,
    g: Linear,
    h: Linear,
    #[module(skip)]
    head: usize,
    scope: Scope,
}

/// With 12 heads, and 4 for keys and values.
fn blocks(mesh: &DeviceMesh, count: usize, head: usize) -> Result<Vec<Block>> {
    let (width, weights) = (12 * head, Weights::random(mesh, 0));
    let block = |index| {
        let linear =
            |name, inputs, outputs| Linear::new(weights.at(index).at(name), inputs, outputs);
        let norm = |name| RmsNorm::new(weights.at(index).at(name), width, 1e-5);
        Ok(Block {
            a: linear("a", 4 * width, width)?,
            b: linear("b", width, 4 * head)?,
            c: norm("c")?,
            d: linear("d", width, width)?,
            e: linear("e", width, 4 * width)?,
            f: norm("f")?,
            g: linear("g", width, width)?,
            h: linear("h", width, 4 * head)?,
            head,
            scope: Scope::new(),
        })
    };
    (0..count).map(block).collect()
}

fn forward(blocks: &[Block], mesh: &DeviceMesh, length: usize) -> Result<DTensor> {
    let x = DTensor::rand(
        [2, length, 12 * blocks[0].head],
        mesh,
        Placement::Replicate,
        &Generator::new(mesh, 0)?,
    )?;
    blocks.iter().try_fold(x, |x, Block { a, b, c, d, e, f, g, h, head, scope }| {
        scope.run(&x, |x| {
            let normed = f.forward(x)?;
            let heads = |layer: &Linear| {
                let y = layer.forward(&normed)?;
                y.reshape([2, length, y.size(2)? / head, *head])?.transpose(1, 2)
            };
            let mixed = heads(g)?.attention(&heads(h)?, &heads(b)?, Mask::Causal)?;
            let x = x.add(d.forward(&mixed.transpose(1, 2)?.flatten(2, 3)?)?)?;
            x.add(a.forward(&e.forward(&c.forward(&x)?)?.gelu()?)?)
        })
    })
}

fn suggested(options: Suggest, shape: &str, length: usize) -> Result<Plan> {
    options.plan(
        &shape.parse()?,
        |mesh| blocks(mesh, 3, 512),
        |blocks, mesh| forward(blocks, mesh, length)?.sum(..)?.backward(),
    )
}

/// Queries come in blocks of `q` features, and keys and values in blocks of `kv`, if they are cut.
fn megatron(q: usize, kv: Option<usize>) -> Plan {
    let colwise = |plan: Plan, key, unit: Option<usize>| {
        unit.into_iter().fold(plan, |plan, unit| plan.with(key, ColwiseParallel::new().unit(unit)))
    };
    let plan = colwise(Plan::new().with("*.a", RowwiseParallel::new()), "*.b", kv);
    let plan = colwise(plan.with("*.d", RowwiseParallel::new().unit(q)), "*.e", Some(1));
    colwise(colwise(plan, "*.g", Some(q)), "*.h", kv)
}

#[test]
fn a_transformer_block_gets_megatrons_plan() -> Result<()> {
    for (shape, wanted) in [
        ("tp=1", Plan::new()),
        ("tp=2", megatron(1, Some(1))),
        ("a=2,b=2", megatron(1, Some(1))),
        ("tp=5", megatron(3 * 512, Some(512))),
    ] {
        assert_eq!(
            suggested(Suggest::new(), shape, 200)?.to_string(),
            wanted.to_string(),
            "{shape}"
        );
    }
    Ok(())
}

#[test]
fn a_list_of_layers_is_cut_in_pairs() -> Result<()> {
    let plan = suggest_plan(
        &"tp=3".parse()?,
        |mesh| (0..6).map(|at| Linear::new(Weights::random(mesh, 0).at(at), 8192, 8192)).collect(),
        |layers: &Vec<Linear>, mesh| {
            let x = DTensor::zeros([64, 8192], mesh, "R")?;
            layers.iter().try_fold(x, |x, layer| layer.forward(&x)?.relu())?.full_tensor().map(drop)
        },
    )?;
    let pair = |plan: Plan, at: usize| {
        plan.with(at.to_string(), ColwiseParallel::new())
            .with((at + 1).to_string(), RowwiseParallel::new())
    };
    assert_eq!(plan.to_string(), [0, 2, 4].into_iter().fold(Plan::new(), pair).to_string());
    Ok(())
}

#[test]
fn less_memory_gives_leaner_plans_that_are_as_right() -> Result<()> {
    let step = |blocks: &Vec<Block>, mesh: &DeviceMesh| {
        let loss = forward(blocks, mesh, 50)?.sin()?.mean(..)?;
        loss.backward().map(|()| loss)
    };
    let run = |plan: &Plan| {
        let runs = on_mesh("tp=3", |mesh| {
            let mut blocks = blocks(mesh, 4, 2)?;
            parallelize_module(&mut blocks, mesh, plan)?;
            blocks.materialize()?;
            let (loss, peak) = (step(&blocks, mesh)?, mesh.world().memory().peak());
            let gradient = blocks[0].h.weight().grad()?.unwrap().to_vec::<f32>()?;
            Ok((peak, [loss.to_vec()?, gradient].concat()))
        });
        runs.map(|mut runs| runs.swap_remove(0))
    };
    let within = |bytes| {
        let step = |blocks: &_, mesh: &_| step(blocks, mesh).map(drop);
        Suggest::new().memory(bytes).plan(&"tp=3".parse()?, |mesh| blocks(mesh, 4, 2), step)
    };
    assert_eq!(within(usize::MAX)?.to_string(), "Plan::new()", "a small model is quickest uncut");
    let (most, wanted) = run(&Plan::new())?;
    for (share, style) in [(0.8, "ColwiseParallel"), (0.45, "shard(1)"), (0.25, "Recompute")] {
        let limit = share * most as f64;
        let plan = within(limit as usize)?;
        let (peak, got) = run(&plan)?;
        assert!(
            plan.to_string().contains(style) && peak as f64 <= 1.05 * limit,
            "{peak} of {most}: {plan}"
        );
        approx::assert_relative_eq!(got[..], wanted[..], epsilon = 1e-5);
    }
    assert_says(within(1024), &["no plan on 3 ranks fits in 1.0 KiB", "the leanest needs"]);
    Ok(())
}

#[test]
fn an_error_of_the_uncut_model_is_the_callers() -> Result<()> {
    let wrong = |layer: &Linear, mesh: &DeviceMesh| {
        layer.forward(&DTensor::zeros([5], mesh, "R")?).map(drop)
    };
    let plan =
        suggest_plan(&"tp=2".parse()?, |mesh| Linear::new(Weights::random(mesh, 0), 4, 4), wrong);
    assert_says(plan, &["5"]);
    Ok(())
}

#[test]
fn memory_also_cuts_a_layer_that_is_never_run_and_one_with_few_outputs() -> Result<()> {
    let build = |mesh: &DeviceMesh| {
        let layer =
            |at, outputs| Linear::without_bias(Weights::random(mesh, 0).at(at), 65536, outputs);
        Ok([layer(0, 2)?, layer(1, 64)?])
    };
    let plan = Suggest::new().memory(11 * 65536 * 4 - 65536).plan(
        &"tp=8".parse()?,
        build,
        |layers, mesh| layers[0].forward(&DTensor::zeros([2, 65536], mesh, "R")?).map(drop),
    )?;
    let wanted = Plan::new().with("0", RowwiseParallel::new()).with("1", ColwiseParallel::new());
    assert_eq!(plan.to_string(), wanted.to_string());
    Ok(())
}
