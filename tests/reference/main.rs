//! Runs the programs of `tests/cases/operators.jsonl` on all layouts, against PyTorch's answers.
//!
//! | variable | meaning |
//! |---|---|
//! | `SHARDWISE_CASES` | another file of programs |
//! | `SHARDWISE_TEST_DEVICE` | `cpu` (the default) or `cuda` |
//! | `SHARDWISE_TEST_SAMPLES` | the combinations of layouts tried on a mesh that has more: 24, or 4 without `--release` |

mod program;

use std::env;

use shardwise::testing::LayoutCheck;
use shardwise::{Binary, DTensor, DeviceKind, DeviceMesh, Launch, MeshShape, Result, ensure};
use shardwise_dtensor::seam::Replayer;
use shardwise_dtensor::testing::{random_layout, spread};
use shardwise_tensor::seam::program::Passes;

use program::Program;

const CASES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cases/operators.jsonl");
const SAMPLES: usize = if cfg!(debug_assertions) { 4 } else { 24 };

fn check(program: &Program, seed: u64) -> Result<usize> {
    let device =
        env::var("SHARDWISE_TEST_DEVICE").map_or(Ok(DeviceKind::Cpu), |name| name.parse())?;
    let samples =
        env::var("SHARDWISE_TEST_SAMPLES").map_or(SAMPLES, |count| count.parse().unwrap());
    LayoutCheck::new(program.inputs()?)
        .expect(program.output()?, program.gradients()?)
        .device(device)
        .samples(samples)
        .seed(seed)
        .run(|inputs| program.run(inputs))
}

/// Replays `program` on inputs that are halved each time, with and without merging calls.
fn replay(program: &Program, seed: u64) -> Result<usize> {
    let shape: MeshShape = ["a=3", "a=2,b=2", "a=5"][seed as usize % 3].parse()?;
    Launch::new(shape.size()).threads(1).run(|world| {
        let (mesh, wholes) = (DeviceMesh::new(&world, &shape)?, program.inputs()?);
        let given = |run: u64| {
            let each = wholes.iter().map(|whole| {
                let layout = random_layout(whole, &mesh, seed)?;
                let factor = if whole.dtype().is_float() { 0.5_f64.powi(run as i32) } else { 1.0 };
                spread(&whole.binary_scalar(Binary::Mul, factor.into())?, &layout, run)
            });
            each.collect::<Result<Vec<_>>>()
        };
        let bytes = |output: &DTensor| output.full_tensor()?.to_bytes().map(Vec::from);
        for passes in [Passes::Exact, Passes::All] {
            let mut replayer = Replayer::new(&mesh).passes(passes).warm();
            for inputs in (0..4).map(given) {
                let (inputs, step) =
                    (inputs?, |(): &mut (), inputs: &[DTensor]| Ok(vec![program.run(inputs)?]));
                let got = replayer.run(&mut (), &Vec::from_iter(&inputs), |()| 0, step)?;
                ensure!(
                    bytes(&got[0])? == bytes(&program.run(&inputs)?)?,
                    "a replay differs:\n{replayer}"
                );
            }
            ensure!(replayer.replays() == 2, "{:?}", replayer.eager_because());
        }
        Ok(())
    })?;
    Ok(1)
}

#[test]
fn programs_match_pytorch_on_every_layout() {
    for_each_program(check);
}

#[test]
fn replays_have_the_bits_of_eager_runs() {
    for_each_program(replay);
}

fn for_each_program(check: fn(&Program, u64) -> Result<usize>) {
    let path = env::var("SHARDWISE_CASES").unwrap_or(CASES.into());
    let text = std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("{path}: {error}"));
    let (mut programs, mut runs, mut failures) = (0, 0, Vec::new());
    for (seed, line) in (0..).zip(text.lines().filter(|line| !line.trim().is_empty())) {
        let program: Program = serde_json::from_str(line).unwrap();
        programs += 1;
        match check(&program, seed) {
            Ok(count) => runs += count,
            Err(error) => failures.push(format!("{} (line {}): {error}", program.name, seed + 1)),
        }
    }
    println!("{programs} programs, {runs} combinations of layouts");
    assert!(
        failures.is_empty(),
        "{} of {programs} failed:\n{}",
        failures.len(),
        failures.join("\n\n")
    );
    assert!(programs > 0, "{path} has no program");
}

#[test]
fn an_unknown_operator_fails() {
    let one = r#"{"dtype": "f32", "shape": [], "data": [1]}"#;
    let line = format!(
        r#"{{"name": "x", "inputs": [{one}], "steps": [{{"op": "erfinv", "args": [0]}}], "output": {one}}}"#
    );
    let error = check(&serde_json::from_str(&line).unwrap(), 0).unwrap_err();
    assert!(error.message().contains("unknown operator erfinv"), "{error}");
}
