//! Whole training programs, drawn from seeds and held against one device.

use std::path::Path;

use fastrand::Rng;
use shardwise::prelude::*;

use crate::model::{Model, VOCABULARY};
use crate::{on, read, seeds};

const MESHES: [&str; 7] =
    ["dp=1,tp=3", "dp=3,tp=1", "dp=2,tp=2", "dp=2,tp=3", "dp=3,tp=2", "dp=5,tp=1", "dp=1,tp=7"];
const STEPS: usize = 3;

/// What one rank does differently at one step.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Slip {
    OtherWeights,
    OtherOrder,
    OtherToken,
    BadToken,
    DrawOnMesh,
    DrawAlone,
    OtherFactor,
    OtherRate,
    SecondBackward,
    NoStep,
    NoZeroGrad,
}

#[derive(Clone, Copy, Debug)]
struct Deviation {
    rank: usize,
    step: usize,
    slip: Slip,
}

/// The losses and the last weights of program `seed`, which at one step saves, and goes on from the
/// checkpoint under another plan.
fn run(
    mesh: &DeviceMesh,
    seed: u64,
    folder: &Path,
    deviation: Option<Deviation>,
) -> Result<Vec<f64>> {
    let slips = |slip, step| {
        deviation.is_some_and(|it| (it.rank, it.slip, it.step) == (mesh.world().rank(), slip, step))
    };
    let ever = |slip| (0..STEPS).any(|step| slips(slip, step));
    let mut rng = Rng::with_seed(seed);
    let (is_adam, saved_at, rows) = (rng.bool(), rng.usize(..STEPS), rng.usize(1..6));
    let build = |rng: &mut Rng| {
        let mut model = Model::new(mesh, seed)?;
        model.spread(mesh, rng)?;
        let mut params = model.parameters();
        if ever(Slip::OtherWeights) {
            params[0].set_value(&params[0].value()?.mul(1.5)?)?;
        }
        params.rotate_left(ever(Slip::OtherOrder).into());
        let optimizer: Box<dyn Optimizer> = match is_adam {
            true => Box::new(AdamW::new(params, 0.0).eps(1e-3)),
            false => Box::new(Sgd::new(params, 0.0).momentum(0.5)),
        };
        Result::Ok((model, optimizer))
    };
    let ((mut model, mut optimizer), mut generator) =
        (build(&mut rng)?, Generator::new(mesh, seed)?);
    let mut results = Vec::new();
    for step in 0..STEPS {
        for batch in 0..rng.usize(1..3) {
            let mut ids: Vec<_> = (0..rows * 3).map(|_| rng.i64(0..VOCABULARY as i64)).collect();
            ids[0] = (ids[0] + i64::from(slips(Slip::OtherToken, step))) % VOCABULARY as i64;
            if slips(Slip::BadToken, step) && batch == 0 {
                ids.fill(99);
            }
            for (slip, mesh) in [(Slip::DrawOnMesh, mesh), (Slip::DrawAlone, &mesh.local())] {
                if slips(slip, step) {
                    DTensor::rand([2], mesh, Placement::Replicate, &generator)?;
                }
            }
            let ids = DTensor::from_vec(ids, [rows, 3], mesh, "S(0),R")?;
            for _ in 0..1 + usize::from(slips(Slip::SecondBackward, step)) {
                let loss = match model.loss(&ids, &generator) {
                    Err(_) if slips(Slip::BadToken, step) => continue,
                    loss => loss?,
                };
                loss.mul(if slips(Slip::OtherFactor, step) { 0.5 } else { 1.0 })?.backward()?;
                results.extend(read(&loss)?);
            }
        }
        optimizer.set_learning_rate(if slips(Slip::OtherRate, step) { 0.2 } else { 0.1 });
        match (rng.bool(), slips(Slip::NoStep, step)) {
            (_, true) => {}
            (true, _) => drop(optimizer.clip_and_step(0.5)?),
            (false, _) => optimizer.step()?,
        }
        if !slips(Slip::NoZeroGrad, step) {
            optimizer.zero_grad();
        }
        if step == saved_at {
            let save = Save::new(mesh).module("model", &model).optimizer("optimizer", &*optimizer);
            save.generator("noise", &generator).write(folder)?;
            (model, optimizer) = build(&mut rng)?;
            let checkpoint = Checkpoint::open(mesh, folder)?;
            checkpoint
                .restore()
                .module("model", &model)
                .optimizer("optimizer", &mut *optimizer)
                .run()?;
            generator = checkpoint.generator("noise")?;
        }
    }
    for param in model.parameters() {
        results.extend(read(&param.value()?)?);
    }
    Ok(results)
}

/// Whether program `seed` ran to its end. If so, every rank had the results of one device.
fn agrees_with_one_device(seed: u64, deviation: Option<Deviation>) -> Result<()> {
    let (mesh, folder) = (MESHES[seed as usize % MESHES.len()], tempfile::tempdir().unwrap());
    let one = DeviceMesh::new(&World::solo(), [("dp", 1), ("tp", 1)]).unwrap();
    let wanted = run(&one, seed, &folder.path().join("one"), None).unwrap();
    for got in on(mesh, |mesh| run(mesh, seed, &folder.path().join("many"), deviation))? {
        let is_close =
            got.len() == wanted.len() && got.iter().zip(&wanted).all(|(a, b)| (a - b).abs() < 1e-7);
        assert!(is_close, "program {seed} on {mesh}, {deviation:?}:\n{got:?}\n{wanted:?}");
    }
    Ok(())
}

#[test]
fn any_program_gives_the_results_of_one_device() {
    for seed in seeds() {
        agrees_with_one_device(seed, None)
            .unwrap_or_else(|error| panic!("program {seed}: {error}"));
    }
}

#[test]
fn a_rank_that_deviates_gives_the_right_result_or_an_error() {
    use Slip::*;
    let slips = [
        OtherWeights,
        OtherOrder,
        OtherToken,
        BadToken,
        DrawOnMesh,
        DrawAlone,
        OtherFactor,
        OtherRate,
        SecondBackward,
        NoStep,
        NoZeroGrad,
    ];
    for (seed, &slip) in seeds().zip(slips.iter().cycle()) {
        let mut rng = Rng::with_seed(!seed);
        let deviation = Deviation { rank: rng.usize(..3), step: rng.usize(..STEPS), slip };
        let outcome = agrees_with_one_device(seed, Some(deviation));
        let is_harmless = matches!(slip, OtherOrder | DrawAlone);
        assert!(outcome.is_ok() || !is_harmless, "program {seed}, {deviation:?}: {outcome:?}");
    }
}
