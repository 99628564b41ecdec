//! What each style sends, and that it changes no value and no gradient.

use shardwise_dtensor::{DTensor, Generator, Mask, Placement, no_grad, strict};
use shardwise_mesh::DeviceMesh;
use shardwise_parallel::{
    ColwiseParallel, Embedding, Linear, Module, Param, Plan, RowwiseParallel, Style, Weights,
    parallelize_module,
};
use shardwise_tensor::Result;

use crate::toy::*;

fn styled<M: Module>(mut module: M, mesh: &DeviceMesh, style: impl Style + 'static) -> Result<M> {
    parallelize_module(&mut module, mesh, &Plan::new().with("", style)).map(|()| module)
}

#[test]
fn each_style_takes_the_collectives_that_it_should() -> Result<()> {
    let check = |mesh: &DeviceMesh| {
        let check = |forward: &dyn Fn() -> Result<DTensor>, alone: &str, with_backward: &str| {
            let world = mesh.world();
            assert_eq!(counts(&world.record(|| strict(forward))?.1), alone);
            let both = || strict(|| forward()?.sum(..)?.backward());
            assert_eq!(counts(&world.record(both)?.1), with_backward);
            Result::<()>::Ok(())
        };
        let weights = || Weights::random(mesh, 0);
        let (linear, table) =
            (|| Linear::new(weights(), 7, 10), || Embedding::new(weights(), 7, 10));
        let x = |layout| DTensor::ones([5, 7], mesh, layout)?.requires_grad();
        let (ids, rows) = (DTensor::arange(0..5, mesh, "R")?, Placement::shard(0));
        let (all_reduce, both_ways) = ("1 all_reduce", "1 all_gather, 1 reduce_scatter");

        let layer = styled(linear()?, mesh, ColwiseParallel::new())?;
        check(&|| layer.forward(&x("R")?), "", all_reduce)?;
        let layer = styled(linear()?, mesh, ColwiseParallel::new().input(rows.clone()))?;
        check(&|| layer.forward(&x("S(0)")?), "1 all_gather", both_ways)?;
        let layer = styled(table()?, mesh, ColwiseParallel::new())?;
        check(&|| layer.forward(&ids), "", "")?;
        let layer = styled(linear()?, mesh, RowwiseParallel::new())?;
        check(&|| layer.forward(&x("S(-1)")?), all_reduce, all_reduce)?;
        let layer = styled(linear()?, mesh, RowwiseParallel::new().output(rows))?;
        check(&|| layer.forward(&x("S(-1)")?), "1 reduce_scatter", both_ways)?;
        let layer = styled(table()?, mesh, RowwiseParallel::new())?;
        check(&|| layer.forward(&ids), all_reduce, all_reduce)
    };
    for mesh in ["tp=2", "tp=3"] {
        on(mesh, check)?;
        check(&fake(mesh)?)?;
    }
    Ok(())
}

/// The values of `y`, and the gradients that a loss on it gives to `module`.
fn outcome(module: &impl Module, y: &DTensor) -> Result<Vec<Vec<f32>>> {
    y.sin()?.sum(..)?.backward()?;
    Ok([vec![values(y)?], gradients(module)?].concat())
}

#[track_caller]
fn assert_as_alone(
    meshes: &[&str],
    body: impl Fn(&DeviceMesh) -> Result<Vec<Vec<f32>>> + Sync,
) -> Result<()> {
    let wanted = on("tp=1", &body)?.remove(0);
    for mesh in meshes {
        on(mesh, &body).map_err(|e| e.about(mesh))?.iter().for_each(|g| assert_close(g, &wanted));
    }
    Ok(())
}

#[test]
fn any_styles_on_any_sizes_match_one_device() -> Result<()> {
    for seed in 0..24 {
        let meshes = ["tp=2", "tp=3", "tp=5", "tp=7", "a=2,b=3"];
        assert_as_alone(&[meshes[seed as usize % 5]], |mesh| {
            let (mut rng, weights) = (fastrand::Rng::with_seed(seed), Weights::random(mesh, seed));
            let [rows, width, inner, outputs, length] = [(); 5].map(|()| rng.usize(1..9));
            let mut table = Embedding::new(weights.at("table"), rows, width)?;
            let mut layers = [
                Linear::new(weights.at(0), width, inner)?,
                Linear::new(weights.at(1), inner, outputs)?,
            ];
            let mut any =
                |key| {
                    let [input, output] = [(); 2].map(|()| match rng.isize(-1..3) {
                        2 => Placement::Replicate,
                        dim => Placement::shard(dim),
                    });
                    match rng.bool() {
                        true => Plan::new()
                            .with(key, ColwiseParallel::new().input(input).output(output)),
                        false => Plan::new()
                            .with(key, RowwiseParallel::new().input(input).output(output)),
                    }
                };
            parallelize_module(&mut table, mesh, &any(""))?;
            parallelize_module(&mut layers, mesh, &any("0").with_plan("1", &any("")))?;
            let ids = (0..2 * length).map(|_| rng.i64(0..rows as i64)).collect();
            let ids = DTensor::from_vec(ids, [2, length], mesh, Placement::Replicate)?;
            let y = chain(&layers, &table.forward(&ids)?)?;
            Ok([outcome(&layers, &y)?, gradients(&table)?].concat())
        })?;
    }
    Ok(())
}

#[test]
fn sequence_parallelism_matches_one_device_on_any_length() -> Result<()> {
    assert_as_alone(&["tp=2", "tp=5", "tp=2,tp2=3"], |mesh| {
        let toy = Toy::new(mesh)?.split()?;
        outcome(&toy, &toy.loss(0)?)
    })
}

#[test]
fn attention_matches_one_device_however_heads_and_ranks_divide() -> Result<()> {
    const WIDTH: usize = 6;
    for (heads, kv_heads) in [(4, 4), (4, 1), (9, 3)] {
        assert_as_alone(&["tp=2", "tp=3", "tp=5"], |mesh| {
            let weights = Weights::random(mesh, 0);
            let project = |name, heads| Linear::new(weights.at(name), 5, heads * WIDTH);
            let out = Linear::new(weights.at("o"), heads * WIDTH, 5)?;
            let mut layers =
                [project("q", heads)?, project("k", kv_heads)?, project("v", kv_heads)?, out];
            // With more ranks than kv heads, k and v stay whole.
            let (mut plan, mut unit) = (Plan::new(), WIDTH);
            if mesh.size() <= kv_heads {
                let by_head = ColwiseParallel::new().unit(WIDTH);
                plan = plan.with("1", by_head.clone()).with("2", by_head);
                unit *= heads / kv_heads;
            }
            plan = plan.with("0", ColwiseParallel::new().unit(unit));
            parallelize_module(
                &mut layers,
                mesh,
                &plan.with("3", RowwiseParallel::new().unit(unit)),
            )?;

            let x = DTensor::randn([2, 3, 5], mesh, "R", &Generator::new(mesh, 0)?)?;
            let (y, log) = mesh.world().record(|| {
                let heads =
                    |at: usize| layers[at].forward(&x)?.reshape([2, 3, -1, 6])?.transpose(1, 2);
                let mixed = heads(0)?.attention(&heads(1)?, &heads(2)?, Mask::Causal)?;
                layers[3].forward(&mixed.transpose(1, 2)?.flatten(2, 3)?)
            })?;
            assert_eq!(log.total(), usize::from(mesh.size() > 1));
            outcome(&layers, &y)
        })?;
    }
    Ok(())
}

/// Runs `body` on two ranks with a colwise and a rowwise layer, and an input of 1.
fn with_pair(
    first: &[f32],
    second: &[f32],
    body: impl Fn(&[Linear; 2], &DTensor) -> Result<()> + Sync,
) -> Result<()> {
    on("tp=2", |mesh| {
        let mut layers = [column(first, mesh)?, row(second, mesh)?];
        parallelize_module(&mut layers, mesh, &colwise_then_rowwise())?;
        body(&layers, &matrix(&[1.0], [1, 1], mesh)?)
    })
    .map(drop)
}

#[test]
fn a_fused_projection_splits_rightly_and_with_groups_for_free() -> Result<()> {
    for (parts, wanted) in [(2, 11.0), (3, 63.0)] {
        for groups in [1, parts] {
            on("tp=2", |mesh| {
                let fused = column(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0][..2 * parts], mesh)?;
                let fused = styled(fused, mesh, ColwiseParallel::new().groups(groups))?;
                let sum = styled(row(&[1.0, 1.0], mesh)?, mesh, RowwiseParallel::new())?;
                let (y, log) = mesh.world().record(|| {
                    let parts = fused.forward(&matrix(&[1.0], [1, 1], mesh)?)?.chunk(-1, parts)?;
                    sum.forward(&parts[1..].iter().try_fold(parts[0].clone(), |a, b| a.mul(b))?)
                })?;
                assert_eq!((y.item::<f32>()?, log.total() == 1), (wanted, groups > 1));
                Ok(())
            })?;
        }
    }
    Ok(())
}

#[test]
fn a_weight_left_out_of_the_plan_gets_its_whole_gradient() -> Result<()> {
    with_pair(&[2.0, 5.0], &[1.0, 1.0], |[up, down], x| {
        let gain = Param::new("gain", x);
        down.forward(&up.forward(x)?.mul(gain.get()?)?)?.backward()?;
        assert_eq!(gain.grad()?.unwrap().local_tensor().to_vec::<f32>()?, [7.0]);
        Ok(())
    })
}

#[test]
fn a_hidden_size_need_not_divide() -> Result<()> {
    with_pair(&[1.0, 2.0, 3.0], &[1.0; 3], |layers, x| {
        assert_eq!(chain(layers, x)?.item::<f32>()?, 6.0);
        Ok(())
    })
}

#[test]
fn inference_gives_the_same_value_and_keeps_no_history() -> Result<()> {
    with_pair(&[1.0, 2.0], &[3.0, 4.0], |layers, x| {
        let y = no_grad(|| chain(layers, x))?;
        assert_eq!((y.item::<f32>()?, y.is_tracked()), (11.0, false));
        Ok(())
    })
}

#[test]
fn a_rowwise_bias_counts_once() -> Result<()> {
    on("tp=2", |mesh| {
        let bias = Param::new("bias", &DTensor::from_vec(vec![10_f32], [1], mesh, "R")?);
        let layer = Linear::from_params("", row(&[1.0, 2.0], mesh)?.weight().clone(), Some(bias))?;
        let layer = styled(layer, mesh, RowwiseParallel::new())?;
        let y = layer.forward(&matrix(&[3.0, 4.0], [1, 2], mesh)?)?;
        y.backward()?;
        assert_eq!(
            (values(&y)?, gradients(&layer)?),
            (vec![21.0], vec![vec![3.0, 4.0], vec![1.0]])
        );
        Ok(())
    })
    .map(drop)
}

#[test]
fn a_sequence_of_odd_length_is_cut_and_gathered() -> Result<()> {
    on("tp=2", |mesh| {
        let table = Param::new("table", &matrix(&[1.0, 2.0, 3.0, 4.0], [4, 1], mesh)?);
        let to_sequence = RowwiseParallel::new().output(Placement::shard(0));
        let table = styled(Embedding::from_param("", table)?, mesh, to_sequence)?;
        let gathering =
            ColwiseParallel::new().input(Placement::shard(0)).output(Placement::Replicate);
        let head = styled(column(&[1.0, 10.0], mesh)?, mesh, gathering)?;
        let y = head.forward(&table.forward(&DTensor::arange(0..3, mesh, "R")?)?)?;
        assert_eq!(y.local_tensor().to_vec::<f32>()?, [1.0, 10.0, 2.0, 20.0, 3.0, 30.0]);
        Ok(())
    })
    .map(drop)
}

#[test]
fn a_style_can_cut_on_some_axes_and_leaves_those_outside_the_submesh() -> Result<()> {
    let mesh = fake("dp=2,tp=2,tp2=3")?;
    let layer = Linear::new(Weights::random(&mesh, 0), 4, 6)?;
    let style = ColwiseParallel::new().axes(["tp"]);
    let layer = styled(layer, &mesh.submesh(["tp", "tp2"])?, style)?;
    let y = layer.forward(&DTensor::ones([8, 4], &mesh, "S(0),R,S(0)")?)?;
    assert_eq!(layer.weight().layout().to_string(), "R,S(0),R");
    assert_eq!(y.layout().to_string(), "S(0),S(1),R");
    Ok(())
}
