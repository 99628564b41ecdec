//! The BERT example against transformers, on a tiny model whose file has the old names.

#[path = "../examples/bert/model.rs"]
mod model;

use std::path::PathBuf;

use approx::assert_abs_diff_eq;
use model::{Batch, Bert, Config, Sequence};
use serde::Deserialize;
use shardwise::prelude::*;
use shardwise::{Device, FakeWorld, MeshShape};

#[derive(Deserialize)]
struct Answer {
    #[serde(flatten)]
    sequence: Sequence,
    hidden: Vec<f32>,
    pooled: Vec<f32>,
}

fn case(file: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests/cases/bert", file].iter().collect()
}

fn load(mesh: &DeviceMesh, config: &Config) -> Result<Bert> {
    let mut bert = Bert::new(config, &model::stored_weights(mesh, &case("model.safetensors"))?)?;
    parallelize_module(&mut bert, mesh, &model::plan(config, mesh.shape())?)?;
    Ok(bert)
}

/// There are 4 heads, so the fifth and later ranks have none.
#[test]
fn a_padded_batch_gives_what_transformers_gives() -> Result<()> {
    let config = Config::read(&case("config.json"))?;
    let lines = std::fs::read_to_string(case("answers.jsonl")).unwrap();
    let answers: Vec<Answer> = lines.lines().map(|it| serde_json::from_str(it).unwrap()).collect();
    let rows: Vec<_> = answers.iter().map(|answer| answer.sequence.clone()).collect();
    for ranks in [1, 2, 3, 5, 7] {
        launch(ranks, |world| {
            let mesh = DeviceMesh::new(&world, [("tp", ranks)])?;
            let (bert, batch) = (load(&mesh, &config)?, Batch::new(&mesh, &rows)?);
            let (output, log) = world.record(|| strict(|| bert.forward(&batch)))?;
            // The plan leaves the embeddings whole.
            let reductions = if ranks == 1 { 0 } else { 2 * config.num_hidden_layers };
            assert_eq!((log.count(Collective::AllReduce), log.total()), (reductions, reductions));
            for (row, answer) in (0..).zip(&answers) {
                let hidden =
                    output.hidden.select(0, row)?.narrow(0, 0, answer.sequence.ids.len())?;
                let pooled = output.pooled.as_ref().unwrap().select(0, row)?;
                assert_abs_diff_eq!(hidden.to_vec::<f32>()?[..], answer.hidden, epsilon = 2e-5);
                assert_abs_diff_eq!(pooled.to_vec::<f32>()?[..], answer.pooled, epsilon = 2e-5);
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn other_models_and_bad_sequences_are_refused() -> Result<()> {
    let mesh = DeviceMesh::new(&World::solo(), [("tp", 1)])?;
    let config = Config::read(&case("config.json"))?;
    let refusal = |config: Config, ids: Vec<i64>| {
        let rows = [Sequence { types: vec![0; ids.len()], ids }];
        let run = || load(&mesh, &config)?.forward(&Batch::new(&mesh, &rows)?);
        run().err().unwrap().to_string()
    };
    let roberta = Config { model_type: "roberta".into(), ..config.clone() };
    assert!(refusal(roberta, vec![1]).contains("model_type is \"roberta\""));
    let headless = Config { num_attention_heads: 0, ..config.clone() };
    assert!(refusal(headless, vec![1]).contains("0 attention heads"));
    assert!(refusal(config.clone(), vec![]).contains("each sequence a token"));
    assert!(refusal(config, vec![1; 12]).contains("12 tokens"));
    Ok(())
}

#[test]
fn the_suggested_plan_moves_and_computes_no_more_than_megatrons() -> Result<()> {
    let config = Config { num_hidden_layers: 3, ..Config::default() };
    let layer = Plan::new()
        .with("attention.self.*", ColwiseParallel::new().unit(64))
        .with("attention.output.dense", RowwiseParallel::new().unit(64))
        .with("intermediate.dense", ColwiseParallel::new())
        .with("output.dense", RowwiseParallel::new());
    let written = Plan::new()
        .with("embeddings.word_embeddings", RowwiseParallel::new())
        .with_plan("encoder.layer.*", &layer);
    let rows = vec![Sequence { ids: vec![0; 120], types: vec![0; 120] }; 8];
    for ranks in [2, 3, 5] {
        let cost = |plan: &Plan| {
            let world = FakeWorld::new(0, ranks).device(Device::Meta).build()?;
            let mesh = DeviceMesh::new(&world, [("tp", ranks)])?;
            let mut bert = Bert::new(&config, &Weights::random(&mesh, 0))?;
            parallelize_module(&mut bert, &mesh, plan)?;
            let run = || bert.forward(&Batch::new(&mesh, &rows)?)?.hidden.full_tensor();
            world.record(run).map(|(_, log)| (log.bytes(), log.flops()))
        };
        let plan = model::plan(&config, &MeshShape::new([("tp", ranks)])?)?;
        let (found, written) = (cost(&plan)?, cost(&written)?);
        assert!(found.0 <= written.0 && found.1 <= written.1, "{found:?}, not {written:?}: {plan}");
    }
    Ok(())
}
