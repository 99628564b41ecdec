//! What the checks against drift add to a training step.
//!
//! They can't be turned off, and a step varies by more than they cost. So this times each kind of check
//! alone, rounds up, and multiplies by how often a step has it: `cargo bench -p shardwise-models`.

use std::hint::black_box;
use std::time::Instant;

use shardwise_dtensor::DTensor;
use shardwise_dtensor::seam::{computed, named, note_updated, origin_of, with_claim};
use shardwise_mesh::{DeviceMesh, Launch, MeshShape};
use shardwise_models::{Config, LanguageModel, Parallelism, Train, Trainer};
use shardwise_parallel::{Module, Weights};
use shardwise_tensor::Result;

const BATCH: [usize; 2] = [4, 64];

fn main() -> Result<()> {
    println!("{:>6} {:>8} {:>10} {:>10} {:>7}", "width", "mesh", "step, ms", "checks, ms", "share");
    for width in [64, 576] {
        let config = format!(
            r#"{{"model_type": "llama", "vocab_size": 4096, "hidden_size": {width},
            "intermediate_size": {}, "num_hidden_layers": 4, "num_attention_heads": 4}}"#,
            width * 8 / 3
        );
        for mesh in ["tp=2", "fsdp=2"] {
            let (shape, config): (MeshShape, Config) = (mesh.parse()?, config.parse()?);
            let launch = Launch::new(2).threads(1);
            let [step, checks] =
                launch.run(|world| measure(&config, &DeviceMesh::new(&world, &shape)?))?[0];
            println!(
                "{width:6} {mesh:>8} {step:10.2} {checks:10.3} {:6.2}%",
                100.0 * checks / step
            );
        }
    }
    Ok(())
}

/// The milliseconds of a step, and of its checks.
fn measure(config: &Config, mesh: &DeviceMesh) -> Result<[f64; 2]> {
    let mut model = LanguageModel::new(config, &Weights::random(mesh, 0))?;
    model.parallelize(&Parallelism::training())?;
    let mut trainer = Trainer::new(&model, &Train::new(BATCH[0], BATCH[1]))?;
    let batch = || model.batch((0..).take(BATCH[0] * BATCH[1]).collect(), BATCH);
    let mut step = || trainer.step(&batch()?, &batch()?)?.loss.item::<f32>();
    let step_time = median(1, &mut step)?;
    let events = mesh.world().record(step)?.1.events().len();

    let x = DTensor::ones([2], mesh, "R")?;
    // An operator mixes up to three origins, and backward stamps each of their gradients.
    let each_event = median(1000, || {
        let origin = (0..3)
            .fold(origin_of(&x).with("operator"), |all, _| all.and(&origin_of(black_box(&x))));
        Ok(named(computed(x.local_tensor().clone(), x.layout(), origin), 1))
    })?;
    let each_parameter =
        median(1000, || note_updated(0, &with_claim(x.clone(), "rates", || Ok(1))?))?;
    // All of making a batch counts, and as much again for the step's constants and its read.
    let inputs = 4.0 * median(100, batch)?;
    let parameters = model.parameters().len() as f64;
    Ok([step_time, each_event * events as f64 + each_parameter * parameters + inputs])
}

fn median<T>(calls: usize, mut call: impl FnMut() -> Result<T>) -> Result<f64> {
    let mut times = [0.0; 9];
    for time in &mut times {
        let start = Instant::now();
        (0..calls).try_for_each(|_| call().map(|value| drop(black_box(value))))?;
        *time = start.elapsed().as_secs_f64() * 1e3 / calls as f64;
    }
    times.sort_by(f64::total_cmp);
    Ok(times[4])
}
