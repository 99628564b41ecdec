//! Steps that are compiled, pipelined, or saved in the background.

use shardwise::prelude::*;
use shardwise::{CrossEntropy, Formula, Optim, PipelineSchedule, State, Update};

use crate::modules::{Mlp, input};
use crate::support::{Scratch, assert_close, on_mesh};

struct Momentum;

impl Formula for Momentum {
    fn state(&self, _: &Param) -> Vec<State> {
        vec![State::new("velocity")]
    }

    fn update(&self, p: &mut Update) -> Result<()> {
        p.state[0] = p.state[0].mul(0.9)?.add(&p.gradient)?;
        p.value = p.value.sub(p.state[0].mul(&p.learning_rate)?)?;
        Ok(())
    }
}

fn step(mlp: &Mlp, optimizer: &mut impl Optimizer, x: &DTensor) -> Result<DTensor> {
    let loss = mlp.forward(x)?.pow(2)?.mean(..)?;
    loss.backward()?;
    optimizer.clip_and_step(1.0)?;
    optimizer.zero_grad();
    Ok(loss)
}

#[test]
fn a_compiled_step_with_a_formula_matches_sgd_on_one_device() -> Result<()> {
    let wanted: Vec<f32> = on_mesh("tp=1", |mesh| {
        let (mlp, x) = (Mlp::sharded(mesh)?, input(mesh)?);
        let mut optimizer = Sgd::new(mlp.parameters(), 0.1).momentum(0.9);
        (0..6).map(|_| step(&mlp, &mut optimizer, &x)?.item()).collect()
    })?;
    on_mesh("tp=3", |mesh| {
        let (mlp, x) = (Mlp::sharded(mesh)?, input(mesh)?);
        let mut optimizer = Optim::from_formula(Momentum, mlp.parameters(), 0.1);
        let mut compiled =
            compile(mesh, |optimizer: &mut Optim<Momentum>, [x]| Ok([step(&mlp, optimizer, x)?]));
        for &wanted in &wanted {
            let [loss] = compiled.run(&mut optimizer, [&x])?;
            assert_close(&[loss.item()?], &[wanted]);
        }
        assert!(compiled.replays() > 0, "{:?}", compiled.eager_because());
        Ok(())
    })
}

#[test]
fn a_pipeline_has_the_losses_of_the_whole_batch() -> Result<()> {
    let losses = |shape, options: Pipeline| {
        on_mesh(shape, |mesh| {
            let layer = |index| Linear::new(Weights::random(mesh, 0).at(index), 8, 8);
            let mut layers = (0..5).map(layer).collect::<Result<Vec<_>>>()?;
            replicate(&mut layers, &mesh.submesh(["dp"])?)?;
            let pipeline = options.apply(&mut layers, &mesh.submesh(["pp"])?)?;

            let x = DTensor::randn([7, 8], mesh, "R,S(0)", &Generator::new(mesh, 1)?)?;
            let targets = DTensor::arange(0..7, mesh, "R,S(0)")?;
            let mut optimizer = Sgd::new(layers.parameters(), 0.5);
            let step = |_| {
                let loss = pipeline.run([&x, &targets], |[x, targets]| {
                    let logits = layers.iter().try_fold(x.clone(), |x, layer| layer.forward(&x))?;
                    logits.cross_entropy_terms(targets, &CrossEntropy::new())
                })?;
                optimizer.clip_and_step(1.0)?;
                optimizer.zero_grad();
                loss.item::<f32>()
            };
            (0..3).map(step).collect::<Result<Vec<_>>>()
        })
    };
    let wanted = losses("pp=1,dp=1", Pipeline::new().stages("*"))?;
    assert!(wanted[2] < wanted[0], "{wanted:?}");
    let options = Pipeline::new().stages("*").micro_batches(3);
    assert_close(&losses("pp=3,dp=2", options.clone())?, &wanted);
    assert_close(&losses("pp=2,dp=1", options.schedule(PipelineSchedule::Interleaved))?, &wanted);
    Ok(())
}

#[test]
fn a_save_in_the_background_has_the_values_of_its_start() -> Result<()> {
    let folder = Scratch::new("background")?;
    let wanted = on_mesh("tp=3", |mesh| {
        let (mlp, x) = (Mlp::sharded(mesh)?, input(mesh)?);
        let before = mlp.forward(&x)?.to_vec::<f32>()?;
        let saving = Save::new(mesh).module("model", &mlp).start(folder.path())?;
        step(&mlp, &mut Sgd::new(mlp.parameters(), 1.0), &x)?;
        saving.wait()?;
        assert_ne!(mlp.forward(&x)?.to_vec::<f32>()?, before);
        Ok(before)
    })?;
    on_mesh("tp=2", |mesh| {
        let mlp = Mlp::new(&Weights::random(mesh, 9), 5, 7)?;
        Checkpoint::open(mesh, folder.path())?.restore().module("model", &mlp).run()?;
        assert_close(&mlp.forward(&input(mesh)?)?.to_vec()?, &wanted);
        Ok(())
    })
}
