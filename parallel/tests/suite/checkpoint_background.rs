//! Saves that training does not wait for, and what a save costs a rank.

use shardwise_dtensor::DTensor;
use shardwise_mesh::DeviceMesh;
use shardwise_parallel::{AdamW, Checkpoint, Module, Optimizer, Param, Save};
use shardwise_tensor::Result;
use tempfile::tempdir;

use crate::checkpoint::{assert_says, counting, on_mesh};

#[test]
fn a_save_holds_its_own_step_while_training_goes_on() -> Result<()> {
    let folder = tempdir().unwrap();
    on_mesh("a=3", |mesh| {
        let fresh = || {
            let params =
                ["S(0)", "R"].map(|on| Ok(Param::new("x", &counting(1, &[4000, 5], mesh, on)?)));
            params.into_iter().collect::<Result<Vec<_>>>()
        };
        let step = |model: &[Param], adamw: &mut AdamW| {
            model.iter().try_for_each(|x| x.get()?.sin()?.sum(..)?.backward())?;
            adamw.step().map(|()| adamw.zero_grad())
        };
        let values = |model: &[Param], adamw: &AdamW| {
            let both = |x: &Param| {
                Ok([x.value()?.to_vec::<f32>()?, adamw.state(x)?.tensors["exp_avg"].to_vec()?])
            };
            model.iter().map(both).collect::<Result<Vec<_>>>()
        };
        let (model, other) = (fresh()?, fresh()?);
        let [mut adamw, mut others] = [&model, &other].map(|it| AdamW::new(it.parameters(), 0.1));
        step(&model, &mut adamw)?;
        let wanted = values(&model, &adamw)?;
        let saving = Save::new(mesh).module("m", &model).optimizer("o", &adamw).start(&folder)?;
        step(&model, &mut adamw)?;
        while !saving.is_written()? {
            step(&model, &mut adamw)?;
        }
        assert!(Checkpoint::find(mesh, &folder)?.is_none(), "it counts only after `wait`");
        saving.wait()?;
        Checkpoint::open(mesh, &folder)?
            .restore()
            .module("m", &other)
            .optimizer("o", &mut others)
            .run()?;
        assert!(values(&other, &others)? == wanted && values(&model, &adamw)? != wanted);
        Ok(())
    })
    .map(drop)
}

#[test]
fn a_save_that_is_dropped_or_overtaken_leaves_the_earlier_one() -> Result<()> {
    let folder = tempdir().unwrap();
    let save = |mesh: &DeviceMesh, step: usize| {
        Result::Ok(
            Save::new(mesh).tensor("x", &counting(step, &[5], mesh, "S(0)")?).value("step", &step),
        )
    };
    on_mesh("a=2", |mesh| {
        save(mesh, 1)?.write(&folder)?;
        let saving = save(mesh, 2)?.start(&folder)?;
        assert_says(save(mesh, 3)?.write(&folder), &["under way"]);
        drop(saving);
        let (saved, mut x) = (Checkpoint::open(mesh, &folder)?, DTensor::zeros([5], mesh, "R")?);
        saved.restore().tensor("x", &mut x).run()?;
        assert_eq!((saved.value::<u64>("step")?, x.to_vec::<f32>()?[0]), (1, 1.0));
        save(mesh, 4)?.start(&folder)?.wait()
    })
    .map(drop)
}

#[test]
fn what_a_rank_hears_in_a_save_does_not_grow_with_ranks_times_tensors() -> Result<()> {
    let most_bytes = |ranks: usize| {
        let folder = tempdir().unwrap();
        let heard = on_mesh(&format!("a={ranks}"), |mesh| {
            let x = counting(0, &[64], mesh, "S(0)")?;
            let save =
                (0..400).fold(Save::new(mesh), |save, at| save.tensor(&format!("x{at}"), &x));
            mesh.world().record(|| save.write(&folder)).map(|((), log)| log.bytes())
        })?;
        Result::Ok(heard.into_iter().max().unwrap())
    };
    // A claim takes up to log₂ n hops.
    let (few, many) = (most_bytes(4)?, most_bytes(32)?);
    assert!(many < 3 * few, "{many} bytes on 32 ranks, and {few} on 4");
    Ok(())
}
