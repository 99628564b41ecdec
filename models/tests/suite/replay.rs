//! Recorded forward passes, and work on a thread that a rank has spawned.

use shardwise_dtensor::seam::Program;
use shardwise_dtensor::{DTensor, checkpoint, no_grad};
use shardwise_models::{LanguageModel, Parallelism, Pretrained};
use shardwise_parallel::Module;
use shardwise_tensor::{DType, Result};

use crate::{case, on_mesh, tiny};

fn bits(tensor: &DTensor) -> Result<Vec<u32>> {
    Ok(tensor.to_dtype(DType::F32)?.to_vec()?.into_iter().map(f32::to_bits).collect())
}

fn ids(model: &LanguageModel, step: i64) -> Result<DTensor> {
    model.batch((0..15).map(|at| at * step % 11).collect(), [3, 5])
}

#[test]
fn a_forward_pass_on_other_ids_has_the_bits_of_the_eager_one() -> Result<()> {
    let mixed = Parallelism::training().compute_dtype(DType::BF16);
    for (name, mesh, parallelism) in [
        ("llama", "tp=3", Parallelism::inference()),
        ("gpt2", "dp=2,cp=2", Parallelism::training()),
        ("llama", "fsdp=2,tp=2", mixed),
    ] {
        on_mesh(mesh, |mesh| {
            let mut model = Pretrained::open(case("models").join(name))?.load(mesh, DType::F32)?;
            model.parallelize(&parallelism)?;
            let forward = |ids: &[DTensor]| Ok(vec![model.forward(&ids[0])?]);
            let (first, program) = Program::record(&[&ids(&model, 1)?], forward)?;
            for step in [2, 7] {
                let ids = ids(&model, step)?;
                let replayed = bits(&program.run(&[&ids])?[0])?;
                assert_eq!(replayed, bits(&no_grad(|| model.forward(&ids))?)?);
                assert_ne!(replayed, bits(&first[0])?);
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_whole_model_in_a_checkpoint_has_the_bits_of_its_gradients() -> Result<()> {
    let mixed = Parallelism::training().compute_dtype(DType::BF16);
    for (name, mesh, parallelism) in [
        ("llama", "fsdp=2,tp=2", mixed),
        ("gpt2", "cp=3", Parallelism::training()),
        ("mixtral", "fsdp=2,ep=2", Parallelism::training()),
    ] {
        on_mesh(mesh, |mesh| {
            let gradients = |recomputes: bool| {
                let mut model =
                    Pretrained::open(case("models").join(name))?.load(mesh, DType::F32)?;
                model.parallelize(&parallelism)?;
                let loss = |_: &[DTensor]| model.loss(&ids(&model, 2)?, &ids(&model, 3)?);
                if recomputes { checkpoint(&[], loss) } else { loss(&[]) }?.backward()?;
                let each =
                    model.parameters().into_iter().map(|param| bits(&param.grad()?.unwrap()));
                each.collect::<Result<Vec<_>>>()
            };
            assert!(gradients(true)? == gradients(false)?, "{name} on {mesh}");
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn an_id_out_of_range_on_a_spawned_thread_is_an_error_of_its_rank() -> Result<()> {
    for mesh in ["tp=1", "tp=2"] {
        let outcome = on_mesh(mesh, |mesh| {
            let (model, ids) =
                (tiny("llama", mesh)?, DTensor::from_vec(vec![9999_i64], [1, 1], mesh, "R")?);
            let logits =
                std::thread::scope(|scope| scope.spawn(|| model.forward(&ids)).join().unwrap());
            logits?.to_vec::<f32>()
        });
        assert!(outcome.unwrap_err().message().contains("index 9999 is out of range"));
    }
    Ok(())
}
