//! Searches for a plan and for a mesh, with no weights and no devices.

use shardwise::models::{Config, Estimate, Parallelism, Search};
use shardwise::prelude::*;
use shardwise::{Device, Verify};

use crate::modules::Mlp;

#[test]
fn the_suggested_plan_of_an_mlp_takes_one_all_reduce() -> Result<()> {
    let build = |mesh: &DeviceMesh| Mlp::new(&Weights::random(mesh, 0), 4096, 16384);
    let forward =
        |mlp: &Mlp, mesh: &DeviceMesh| mlp.forward(&DTensor::zeros([256, 4096], mesh, "R")?);
    let step = |mlp: &Mlp, mesh: &DeviceMesh| forward(mlp, mesh)?.sum(..)?.backward();
    let plan = suggest_plan(&"tp=4".parse()?, build, step)?;

    Verify::new(4).device(Device::Meta).run(|world| {
        let mesh = DeviceMesh::new(&world, [("tp", 4)])?;
        let mut mlp = build(&mesh)?;
        parallelize_module(&mut mlp, &mesh, &plan)?;
        let (_, log) = world.record(|| strict(|| forward(&mlp, &mesh)))?;
        assert_eq!((log.count(Collective::AllReduce), log.collectives().count()), (1, 1), "{plan}");
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_search_of_all_options_fits_where_no_mesh_alone_does() -> Result<()> {
    let config: Config = r#"{
        "model_type": "llama", "vocab_size": 1000, "hidden_size": 256, "intermediate_size": 1024,
        "num_hidden_layers": 2, "num_attention_heads": 4
    }"#
    .parse()?;
    let estimate = Estimate::training(8, 512);
    let meshes = estimate.rank(&config, 2, 1 << 40)?.meshes;
    let memory = meshes.iter().map(|cost| cost.peak_bytes).min().unwrap() - 1;
    assert!(estimate.rank(&config, 2, memory).is_err());

    let best = estimate.clone().search(Search::All).rank(&config, 2, memory)?.meshes.remove(0);
    assert!(best.peak_bytes <= memory);
    let chosen = best.choice.unwrap().applied_to(Parallelism::training());
    assert_eq!(estimate.parallelism(chosen).run(&config, &best.mesh)?.peak_bytes, best.peak_bytes);
    Ok(())
}
