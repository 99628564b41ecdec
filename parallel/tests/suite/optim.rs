//! Optimizers and clipping.

use approx::assert_relative_eq;
use shardwise_dtensor::{DTensor, Placement};
use shardwise_mesh::{Collective, DeviceMesh, World, launch};
use shardwise_parallel::{
    AdamW, Clip, Optimizer, Param, ParamGroup, Schedule, Sgd, clip_grad_norm,
};
use shardwise_tensor::{DType, Result, Tensor};

fn vector(values: &[f32], mesh: &DeviceMesh, layout: &str) -> Result<DTensor> {
    DTensor::from_vec(values.to_vec(), [values.len()], mesh, layout)
}

fn with_gradient(gradient: &DTensor) -> Result<Param> {
    let param = Param::new("w", &DTensor::full_in(&gradient.layout().reduced(), 1, DType::F32)?);
    param.get()?.backward_with(gradient)?;
    Ok(param)
}

fn line(world: &World) -> Result<DeviceMesh> {
    DeviceMesh::new(world, [("tp", world.size())])
}

/// Three steps down the sum of cubes, with the parameter cut after the first.
fn descend<O: Optimizer>(ranks: usize, make: impl Fn(Param) -> O + Sync) -> Result<Vec<f32>> {
    let mut values = launch(ranks, |world| {
        let param = Param::new("w", &vector(&[1.0, -2.0, 0.5], &line(&world)?, "R")?);
        let mut optimizer = make(param.clone());
        for _ in 0..3 {
            let w = param.get()?;
            w.mul(&w)?.mul(&w)?.sum(..)?.backward()?;
            optimizer.step()?;
            optimizer.zero_grad();
            param.place([("tp", Placement::shard(0))])?;
        }
        assert!(optimizer.state(&param)?.tensors.values().all(|t| *t.layout() == param.layout()));
        param.value()?.to_vec::<f32>()
    })?;
    Ok(values.remove(0))
}

#[test]
fn steps_match_pytorch_though_the_layout_changes() -> Result<()> {
    for ranks in [1, 2, 5] {
        let adamw = descend(ranks, |w| AdamW::new([w.clone(), w], 0.1).weight_decay(0.1))?;
        assert_relative_eq!(adamw[..], [0.678091, -2.23807, 0.202413], epsilon = 1e-5);
        let sgd = descend(ranks, |w| Sgd::new([w], 0.01).momentum(0.9).weight_decay(0.1))?;
        assert_relative_eq!(sgd[..], [0.834766, -2.735712, 0.456283], epsilon = 1e-5);
        let nesterov = descend(ranks, |w| Sgd::new([w], 0.01).momentum(0.9).nesterov(true))?;
        assert_relative_eq!(nesterov[..], [0.781588, -3.20399, 0.442635], epsilon = 1e-5);
    }
    Ok(())
}

#[test]
fn groups_have_their_own_rates_and_idle_parameters_rest() -> Result<()> {
    let mesh = line(&World::solo())?;
    let make = || with_gradient(&vector(&[1.0], &mesh, "R")?);
    let params = [make()?, make()?, make()?, make()?, make()?];
    let [plain, slow, undecayed, frozen, unused] = params.clone();
    frozen.freeze();
    unused.zero_grad();
    let mut sgd = Sgd::new([plain, undecayed.clone(), frozen, unused], 9.0)
        .weight_decay(1.0)
        .group(ParamGroup::new([slow]).learning_rate_scale(0.5))
        .group(ParamGroup::new([undecayed]).weight_decay(0.0));
    sgd.set_learning_rate(0.25);
    sgd.step()?;
    assert_eq!(
        params.map(|p| p.value().unwrap().item::<f32>().unwrap()),
        [0.5, 0.75, 0.75, 1., 1.]
    );
    Ok(())
}

#[test]
fn updates_too_small_for_half_precision_add_up() -> Result<()> {
    let one = vector(&[1.0], &line(&World::solo())?, "R")?.to_dtype(DType::BF16)?;
    let param = Param::new("w", &one);
    param.set_grad(&one)?;
    let mut adamw = AdamW::new([param.clone()], 1e-3).weight_decay(0.0);
    let mut after = |steps| {
        (0..steps).try_for_each(|_| adamw.step())?;
        param.value()?.to_dtype(DType::F32)?.item::<f32>()
    };
    assert_eq!(after(125)?, 0.875);
    param.set_value(&one.mul(4.0)?)?;
    assert_eq!(after(1)?, 4.0, "the master value must not undo set_value");
    Ok(())
}

#[test]
fn adamw_allocates_nothing_after_its_first_step() -> Result<()> {
    launch(1, |world| {
        let param = with_gradient(&vector(&[1.0; 1000], &line(&world)?, "R")?)?;
        let mut adamw = AdamW::new([param], 0.1);
        adamw.step()?;
        world.memory().reset_peak();
        adamw.clip_and_step(1.0)?;
        assert!(world.memory().peak() < world.memory().live() + 100);
        Ok(())
    })
    .map(drop)
}

#[test]
fn the_norm_counts_replicas_once_and_terms_after_their_sum() -> Result<()> {
    launch(2, |world| {
        let mesh = line(&world)?;
        let cut = with_gradient(&vector(&[3.0, 4.0], &mesh, "S(0)")?)?;
        let params = [cut.clone(), with_gradient(&vector(&[12.0], &mesh, "R")?)?, cut];
        let (norm, log) = world.record(|| clip_grad_norm(&params, 6.5))?;
        assert_eq!((norm.item::<f32>()?, log.total()), (13.0, 1));
        let clipped = params[0].grad()?.unwrap().to_vec::<f32>()?;
        assert_relative_eq!(clipped[..], [1.5, 2.0], epsilon = 1e-6);
        assert_relative_eq!(
            clip_grad_norm(&params, Clip::infinity(9.0))?.item::<f32>()?,
            6.0,
            epsilon = 1e-5
        );

        let term = Tensor::from_slice(&[[4f32, -1.0], [-1.0, 5.0]][world.rank()], &[2])?;
        let pending = DTensor::from_local(&term, &mesh, "P(sum)")?;
        assert_eq!(clip_grad_norm(&[with_gradient(&pending)?], 9.0)?.item::<f32>()?, 5.0);
        Ok(())
    })
    .map(drop)
}

#[test]
fn the_norm_spans_submeshes_in_one_collective() -> Result<()> {
    launch(6, |world| {
        let mesh = DeviceMesh::new(&world, [("dp", 2), ("tp", 3)])?;
        let (dp, tp) = (mesh.submesh(["dp"])?, mesh.submesh(["tp"])?);
        let apart = DeviceMesh::with_ranks(&world, [("x", 2)], [5, 2])?;
        let twelves = [
            vector(&[12.0], &dp, "S(0)")?,
            vector(&[12.0], &mesh, "R,S(0)")?,
            vector(&[12.0, 0.0], &apart, "S(0)")?,
            vector(&[12.0, 0.0], &mesh, "R,R")?.to_local(),
        ];
        for twelve in &twelves {
            let params =
                [with_gradient(&vector(&[3.0, 4.0], &tp, "S(0)")?)?, with_gradient(twelve)?];
            let (norm, log) = world.record(|| clip_grad_norm(&params, 1.0))?;
            assert_eq!((norm.item::<f32>()?, log.total()), (13.0, 1), "{twelve:?}");
        }
        Ok(())
    })
    .map(drop)
}

#[test]
fn a_nan_on_any_rank_reaches_the_norm_and_stops_the_step() -> Result<()> {
    launch(2, |world| {
        for values in [[1.0, f32::NAN], [f32::NAN, 1.0]] {
            for clip in [Clip::l2(1.0), Clip::infinity(1.0)] {
                let params = [with_gradient(&vector(&values, &line(&world)?, "S(0)")?)?];
                let norm = Sgd::new(params.clone(), 0.1).clip_and_step_with(clip)?;
                assert!(norm.item::<f32>()?.is_nan());
                assert_eq!(params[0].value()?.to_vec::<f32>()?, [1.0, 1.0]);
                assert!(clip_grad_norm(&params, clip)?.item::<f32>()?.is_nan());
            }
        }
        Ok(())
    })
    .map(drop)
}

#[test]
fn pending_gradients_share_a_collective_on_the_fake_backend() -> Result<()> {
    let world = World::fake(3, 6)?;
    let mesh = DeviceMesh::new(&world, [("dp", 2), ("tp", 3)])?;
    let make = |layout| with_gradient(&vector(&[1.0; 7], &mesh, layout)?);
    let params = [make("S(0),P(sum)")?, make("R,P(sum)")?, make("S(0),S(0)")?, make("R,P(sum)")?];
    let mut adamw = AdamW::new(params, 0.1);
    let (norm, log) = world.record(|| adamw.clip_and_step(1.0))?;
    assert_eq!((log.count(Collective::AllReduce), log.total()), (2, 2));
    assert!(norm.local_tensor().is_meta());
    Ok(())
}

#[test]
fn the_fused_step_clips_as_the_separate_one_and_undoes_a_loss_scale() -> Result<()> {
    for fused in [true, false] {
        let params = [with_gradient(&vector(&[24.0, 32.0], &line(&World::solo())?, "R")?)?];
        let (mut sgd, clip) = (Sgd::new(params.clone(), 1.0), Clip::l2(1.0).loss_scale(8.0));
        let norm = match fused {
            true => sgd.clip_and_step_with(clip)?,
            false => clip_grad_norm(&params, clip).and_then(|norm| sgd.step().map(|()| norm))?,
        };
        assert_eq!(norm.item::<f32>()?, 5.0);
        assert_relative_eq!(params[0].value()?.to_vec::<f32>()?[..], [0.4, 0.2], epsilon = 1e-6);
    }
    Ok(())
}

#[test]
fn senseless_options_are_refused_before_anything_changes() -> Result<()> {
    let params = [with_gradient(&vector(&[1.0], &line(&World::solo())?, "R")?)?];
    let adamw = |lr| AdamW::new(params.clone(), lr);
    let refusals = [
        (adamw(f64::NAN).step(), "learning rate"),
        (adamw(0.1).betas(0.9, 1.0).step(), "betas"),
        (adamw(0.1).weight_decay(-1.0).step(), "weight decay"),
        (adamw(0.1).clip_and_step_with(Clip::l2(-1.0)).map(drop), "limit"),
        (AdamW::new([], 0.1).step(), "no parameters"),
    ];
    for (result, cause) in refusals {
        assert!(result.unwrap_err().message().contains(cause), "{cause}");
    }
    assert_eq!(params[0].value()?.item::<f32>()?, 1.0);
    Ok(())
}

#[test]
fn the_cosine_passes_its_middle_halfway_after_the_warmup() {
    assert_relative_eq!(Schedule::warmup_cosine(3.0, 10, 30).floor(1.0).at(20), 2.0);
    assert_eq!(Schedule::warmup_cosine(3.0, 3, 3).at(2), 3.0);
    assert_eq!(Schedule::constant(3.0).warmup(3).at(0), 1.0);
}
