//! BERT on a padded batch, with the plan that a search finds. It prints a line of JSON for each sequence.
//!
//! `cargo run --example bert -- [RANKS [MODEL [IDS]...]]`
//!
//! `MODEL` is a folder that transformers saved or, with the feature `hub`, an id such as
//! `sentence-transformers/all-MiniLM-L6-v2`. Without one, the model is small and random. Each `IDS`
//! is a sequence's token ids, such as `101,7592,999,102`.

#[path = "bert/model.rs"]
mod model;

use std::path::PathBuf;

use model::{Batch, Bert, Config, Sequence};
use shardwise::prelude::*;
use shardwise::usage;

/// The model's `config.json` and its weights.
fn files(model: &str) -> Result<[PathBuf; 2]> {
    #[cfg(feature = "hub")]
    let source = shardwise::models::Source::open(model)?;
    let file = |name| {
        #[cfg(feature = "hub")]
        let found = source.file(name)?;
        #[cfg(not(feature = "hub"))]
        let found = Some(PathBuf::from(model).join(name)).filter(|path| path.exists());
        found.ok_or_else(|| usage!("{model} has no {name}"))
    };
    Ok([file("config.json")?, file("model.safetensors")?])
}

fn sequence(ids: &str) -> Result<Sequence> {
    let id = |id: &str| id.trim().parse().map_err(|error| usage!("the token id {id:?}: {error}"));
    let ids: Vec<i64> = ids.split(',').map(id).collect::<Result<_>>()?;
    Ok(Sequence { types: vec![0; ids.len()], ids })
}

/// The mean over each row's tokens, which is how sentence-transformers embeds a text.
fn mean_of_tokens(hidden: &DTensor, lengths: &DTensor) -> Result<DTensor> {
    let ([_, count, _], lengths) = (hidden.sizes()?, lengths.unsqueeze(1)?);
    let positions = DTensor::arange(0..count as i64, hidden.mesh(), Placement::Replicate)?;
    hidden.masked_fill(&positions.ge(&lengths)?.unsqueeze(2)?, 0.0)?.sum(1)?.div(&lengths)
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let ranks = arguments.next().map_or(Ok(3), |count| count.parse());
    let ranks = ranks.map_err(|error| usage!("the number of ranks: {error}"))?;
    let files = arguments.next().map(|model| files(&model)).transpose()?;
    let mut rows = arguments.map(|ids| sequence(&ids)).collect::<Result<Vec<_>>>()?;
    if rows.is_empty() {
        rows = vec![sequence("1,5,9,14,2")?, sequence("1,7,2")?];
    }
    let config = match &files {
        Some([config, _]) => Config::read(config)?,
        None => Config {
            vocab_size: 50,
            hidden_size: 16,
            num_hidden_layers: 2,
            num_attention_heads: 4,
            intermediate_size: 64,
            ..Config::default()
        },
    };

    launch(ranks, |world| {
        let mesh = DeviceMesh::new(&world, [("tp", world.size())])?;
        let plan = model::plan(&config, mesh.shape())?;
        if world.rank() == 0 {
            eprintln!("{plan}");
        }
        let weights = match &files {
            Some([_, weights]) => model::stored_weights(&mesh, weights)?,
            None => Weights::random(&mesh, 0),
        };
        let mut bert = Bert::new(&config, &weights)?;
        parallelize_module(&mut bert, &mesh, &plan)?;

        let batch = Batch::new(&mesh, &rows)?;
        let output = no_grad(|| bert.forward(&batch))?;
        let means = mean_of_tokens(&output.hidden, &batch.lengths)?;
        for row in 0..rows.len() {
            let values = |all: &DTensor| all.select(0, row as isize)?.to_vec::<f32>();
            let (mean, pooled) = (values(&means)?, output.pooled.as_ref().map(values).transpose()?);
            if world.rank() == 0 {
                println!("{}", serde_json::json!({ "mean": mean, "pooled": pooled }));
            }
        }
        Ok(())
    })?;
    Ok(())
}
