//! An operator, a style and an optimizer of a user's own.

use shardwise::prelude::*;
use shardwise::testing::LayoutCheck;
use shardwise::{Binary, ErrorKind, Formula, Optim, Rule, Site, State, Style, Update};

use crate::support::{Scratch, assert_close, on_mesh};

fn square(x: &DTensor) -> Result<DTensor> {
    let operands = Rule::new("...->...").align("square", &[x])?;
    let y = operands.output(operands.piece(0).binary(Binary::Mul, operands.piece(0))?)?;
    Ok(y.with_gradient(&[x], [x], |_, [x], gradient| 2.0 * (gradient * x)?))
}

#[test]
fn an_operator_holds_in_every_layout() -> Result<()> {
    let x = Tensor::from_vec(vec![1_f32, -2.0, 3.0, 0.5, 4.0, -1.0], &[3, 2])?;
    assert!(LayoutCheck::new([x]).meshes(&[&[2]]).run(|inputs| square(&inputs[0]))? > 1);
    Ok(())
}

#[derive(Module)]
struct Gain {
    gain: Param,
    scope: Scope,
}

#[derive(Debug)]
struct ByFeatures;

impl Style for ByFeatures {
    fn apply(&self, site: &mut Site) -> Result<()> {
        site.place(&site.param("gain")?, Placement::shard(0));
        site.inputs([Some(Placement::shard(-1))])?;
        site.outputs([Some(Placement::Replicate)])
    }
}

struct Adagrad;

impl Formula for Adagrad {
    fn state(&self, _: &Param) -> Vec<State> {
        vec![State::new("squares")]
    }

    fn update(&self, p: &mut Update) -> Result<()> {
        p.state[0] = (&p.state[0] + square(&p.gradient)?)?;
        let change = p.gradient.div(p.state[0].sqrt()?.add(1e-8)?)?.mul(&p.learning_rate)?;
        p.value = p.value.sub(change)?;
        Ok(())
    }
}

/// Takes `steps` more steps than the checkpoint in `folder` has, and gives the gain.
fn fit(mesh: &DeviceMesh, folder: &Scratch, steps: usize) -> Result<Vec<f32>> {
    let gain = Weights::random(mesh, 0).param("gain", [5], Init::Ones)?;
    let mut model = Gain { gain: gain.clone(), scope: Scope::new() };
    parallelize_module(&mut model, mesh, &Plan::new().with("", ByFeatures))?;
    let mut optimizer: Box<dyn Optimizer> = Box::new(Optim::from_formula(Adagrad, [gain], 0.3));
    if let Some(saved) = Checkpoint::find(mesh, folder.path())? {
        saved.restore().module("model", &model).optimizer("adagrad", &mut *optimizer).run()?;
    }
    let x = DTensor::arange(1..6, mesh, "R")?.to_dtype(DType::F32)?;
    for _ in 0..steps {
        let y = model.scope.run(&x, |x| x * model.gain.get()?)?;
        square(&(y - 3.0)?)?.sum(..)?.backward()?;
        optimizer.clip_and_step(10.0)?;
        optimizer.zero_grad();
    }
    let save = Save::new(mesh).module("model", &model).optimizer("adagrad", &*optimizer);
    save.write(folder.path())?;
    model.gain.value()?.to_vec()
}

#[test]
fn a_style_and_an_optimizer_resume_on_another_mesh() -> Result<()> {
    let (alone, moving) = (Scratch::new("gain-alone")?, Scratch::new("gain-moving")?);
    let wanted = on_mesh("tp=1", |mesh| fit(mesh, &alone, 4))?;
    assert!(wanted[0] > 1.0 && wanted[4] < 1.0, "{wanted:?}");
    on_mesh("tp=2", |mesh| fit(mesh, &moving, 2))?;
    assert_close(&on_mesh("tp=3", |mesh| fit(mesh, &moving, 2))?, &wanted);
    Ok(())
}

#[test]
fn a_gradient_can_be_replaced_before_the_step() -> Result<()> {
    let stepped = on_mesh("tp=2", |mesh| {
        let param = Param::new("param", &DTensor::ones([3], mesh, "S(0)")?);
        let misshapen = param.set_grad(&DTensor::ones([4], mesh, "R")?);
        assert_eq!(misshapen.unwrap_err().kind(), ErrorKind::Usage);
        param.set_grad(&DTensor::from_vec(vec![1_f32, 2.0, 3.0], [3], mesh, "R")?)?;
        Sgd::new([param.clone()], 0.5).step()?;
        param.value()?.to_vec::<f32>()
    })?;
    assert_eq!(stepped, [0.5, 0.0, -0.5]);
    Ok(())
}
