//! Trains the encoder, saves it, and resumes on other meshes.

use std::path::Path;

use shardwise::prelude::*;

use crate::encoder::{Encoder, batch, plan};
use crate::support::{Scratch, assert_close, on_mesh};

const STEPS: u64 = 12;

/// Trains until step `end`, from the checkpoint in `folder` if there is one. Gives the losses, and
/// then the logits and the accuracy on a new batch.
fn train(mesh: &DeviceMesh, folder: &Path, end: u64) -> Result<(Vec<f32>, Vec<f32>, f32)> {
    let model = Encoder::new(mesh, &plan())?;
    let schedule = Schedule::warmup_cosine(0.02, 2, STEPS);
    let mut optimizer = AdamW::new(model.parameters(), schedule.at(0));
    let (mut noise, mut start) = (Generator::new(mesh, 1)?, 0);
    if let Some(saved) = Checkpoint::find(mesh, folder)? {
        saved.restore().module("model", &model).optimizer("adamw", &mut optimizer).run()?;
        (noise, start) = (saved.generator("noise")?, saved.value("step")?);
    }

    let mut losses = Vec::new();
    for step in start..end {
        let (ids, labels) = batch(mesh, step)?;
        let loss = model.forward(&ids, Some(&noise))?.cross_entropy(&labels)?;
        loss.backward()?;
        optimizer.set_learning_rate(schedule.at(step));
        optimizer.clip_and_step(1.0)?;
        optimizer.zero_grad();
        losses.push(loss.item()?);
    }
    let save = Save::new(mesh).module("model", &model).optimizer("adamw", &optimizer);
    save.generator("noise", &noise).value("step", &end).write(folder)?;

    let (ids, labels) = batch(mesh, STEPS)?;
    let logits = no_grad(|| model.forward(&ids, None))?;
    let accuracy = logits.argmax(-1)?.eq(&labels)?.to_dtype(DType::F32)?.mean(..)?;
    Ok((losses, logits.to_vec()?, accuracy.item()?))
}

#[test]
fn a_run_that_changes_its_mesh_twice_matches_one_device() -> Result<()> {
    let (alone, moving) = (Scratch::new("alone")?, Scratch::new("moving")?);
    let (wanted, logits, accuracy) =
        on_mesh("fsdp=1,tp=1", |mesh| train(mesh, alone.path(), STEPS))?;
    assert!(wanted[wanted.len() - 1] < wanted[0] / 2.0, "{wanted:?}");
    assert_eq!(accuracy, 1.0);

    // This closure's error type is inferred, which a `From` impl on `Error` would end.
    let losses = |shape, end| Ok(on_mesh(shape, |mesh| train(mesh, moving.path(), end))?.0);
    let (first, second) = (losses("fsdp=1,tp=3", 4)?, losses("fsdp=2,tp=2", 8)?);
    let (third, resumed, _) = on_mesh("fsdp=3,tp=1", |mesh| train(mesh, moving.path(), STEPS))?;
    assert_close(&[first, second, third].concat(), &wanted);
    assert_close(&resumed, &logits);
    Ok(())
}
