//! Context parallelism: equal work, no kept keys, and one device's result.

use serde_json::json;
use shardwise_dtensor::DTensor;
use shardwise_mesh::{DeviceMesh, MeshShape};
use shardwise_models::{LanguageModel, Parallelism, Train};
use shardwise_parallel::seam::on_shapes;
use shardwise_parallel::{Module, Weights};
use shardwise_tensor::{DType, Result};

use crate::{assert_close, llama_with, on_mesh};

fn model(mesh: &DeviceMesh, layers: usize) -> Result<LanguageModel> {
    let config = llama_with(json!({"num_hidden_layers": layers, "num_key_value_heads": 4,
        "max_position_embeddings": 1 << 20}))?;
    let mut model = LanguageModel::new(&config, &Weights::random(mesh, 1))?;
    model.parallelize(&Parallelism::training())?;
    model.materialize().map(|()| model)
}

fn on_cp<T>(ranks: usize, body: impl FnOnce(&DeviceMesh) -> Result<T>) -> Result<T> {
    on_shapes(&MeshShape::new([("cp", ranks)])?, 0, body)
}

#[test]
fn the_busiest_rank_has_within_a_tenth_of_the_mean_of_causal_attention() -> Result<()> {
    let mut random = fastrand::Rng::with_seed(0);
    for (ranks, length) in [(4, 256), (4, 1000), (4, 8192), (4, 131_072), (3, 4098), (7, 7168)] {
        let layout = on_cp(ranks, |mesh| model(mesh, 1)?.batch_layout([1, length]))?;
        // One document, and then packed ones of any length up to a half and an eighth of the row.
        for longest in [None, Some(length / 2), Some(length / 8)] {
            let documents =
                std::iter::repeat_with(|| longest.map_or(length, |n| random.usize(1..=n)));
            let keys = Vec::from_iter(documents.flat_map(|size| 1..=size).take(length));
            let pairs = |rank| {
                let runs = layout.held_by(rank).unwrap().remove(1);
                runs.into_iter().flat_map(|run| &keys[run]).sum::<usize>()
            };
            let (busiest, all) = ((0..ranks).map(pairs).max().unwrap(), keys.iter().sum::<usize>());
            let share = (busiest * ranks) as f64 / all as f64;
            assert!(share <= 1.1, "{share} for {length} on {ranks}, in documents to {longest:?}");
        }
    }
    Ok(())
}

#[test]
fn gathered_keys_and_values_are_held_for_at_most_two_layers() -> Result<()> {
    let (length, layers) = (4096, 8);
    let peak = |ranks, length| {
        on_cp(ranks, |mesh| {
            let model = model(mesh, layers)?;
            let ids = DTensor::full_in(&model.batch_layout([1, length])?, 0, DType::I64)?;
            model.loss(&ids, &ids)?.backward().map(|()| mesh.world().memory().peak())
        })
    };
    // Keys, values and their gradients, beyond what one device needs for as many positions.
    let (of_a_layer, more) = (2 * length * 24 * 4, peak(4, length)? - peak(1, length / 4)?);
    assert!(more <= 3 * of_a_layer, "{more} bytes, and a layer's are {of_a_layer}");
    Ok(())
}

#[test]
fn rows_of_awkward_lengths_train_as_on_one_device() -> Result<()> {
    let tokens = Vec::from_iter((0..900).map(|at| at * at % 13));
    for length in [2, 12, 67, 90] {
        let train = |mesh: &DeviceMesh| {
            let run = Train::new(3, length).steps(2).run(&model(mesh, 2)?, &tokens, drop)?;
            Ok(Vec::from_iter(run.losses.iter().chain(&run.grad_norms).map(|&it| it as f32)))
        };
        let wanted = on_mesh("tp=1", train)?.remove(0);
        for shape in ["cp=3", "cp=2,tp=2", "fsdp=2,cp=2", "cp=2,tp=3"] {
            assert_close(&on_mesh(shape, train)?[0], &wanted, (shape, length));
        }
    }
    Ok(())
}
