//! Searches against trying every choice singly.

use bytesize::ByteSize;
use itertools::{Itertools, iproduct};
use serde_json::json;
use shardwise_mesh::MeshShape;
use shardwise_models::{Config, Cost, Estimate, Parallelism, Search};
use shardwise_parallel::PipelineSchedule::{GPipe, Interleaved, OneFOneB};
use shardwise_parallel::{Pipeline, Recompute};
use shardwise_tensor::{DType, Result};

use crate::{assert_refused, llama_with};

/// Every way to deal `ranks` out to these axes. With `cp`, an `fsdp` of one rank is a way of its own.
fn meshes(config: &Config, ranks: usize, axes: &[&str]) -> Result<Vec<MeshShape>> {
    let sizes = axes.iter().map(|_| 1..=ranks).multi_cartesian_product();
    let ways = sizes.filter(|sizes| sizes.iter().product::<usize>() == ranks);
    let named = iproduct!(ways, [false, true]).map(|(sizes, keeps_fsdp)| {
        let all = axes.iter().copied().zip(sizes).collect_vec();
        let keeps_fsdp = keeps_fsdp && all.iter().any(|&(name, size)| name == "cp" && size > 1);
        all.into_iter()
            .filter(|&(name, size)| size > 1 || keeps_fsdp && name == "fsdp")
            .collect_vec()
    });
    named.unique().map(|axes| Parallelism::mesh_for(config, &MeshShape::new(axes)?)).collect()
}

/// With limits from none down to too little, the first `rows` are the quickest of `all` that fit.
fn assert_finds(estimate: &Estimate, config: &Config, all: &[Cost], rows: usize) -> Result<()> {
    let (ranks, peaks) =
        (all[0].mesh.size(), all.iter().map(|it| it.peak_bytes).sorted().collect_vec());
    for memory in [usize::MAX, peaks[peaks.len() / 3], peaks[2], peaks[0]] {
        let best = |costs: &[Cost]| {
            let fitting = costs.iter().filter(|cost| cost.peak_bytes <= memory);
            fitting
                .map(|cost| cost.modelled_seconds)
                .sorted_by(f64::total_cmp)
                .take(rows)
                .collect_vec()
        };
        assert_eq!(best(&estimate.rank(config, ranks, memory)?.meshes), best(all), "in {memory}");
    }
    let needed = format!("needs {}", ByteSize(peaks[0] as u64));
    assert_refused(estimate.rank(config, ranks, peaks[0] - 1), &needed);
    Ok(())
}

fn config(layers: usize, width: usize) -> Result<Config> {
    llama_with(json!({"num_hidden_layers": layers, "hidden_size": width, "vocab_size": 5000,
        "intermediate_size": 3 * width, "num_attention_heads": 8, "num_key_value_heads": 4,
        "max_position_embeddings": 8192}))
}

#[test]
fn a_search_of_meshes_gives_what_trying_each_does() -> Result<()> {
    for (layers, width, ranks, rows, length) in [(5, 512, 4, 4, 64), (17, 2048, 6, 5, 4096)] {
        let how = Parallelism::training().compute_dtype(DType::BF16);
        let (config, estimate) =
            (config(layers, width)?, Estimate::training(rows, length).parallelism(how));
        let meshes = meshes(&config, ranks, &["dp", "fsdp", "cp", "tp"])?;
        let all: Vec<_> = meshes.iter().map(|mesh| estimate.run(&config, mesh)).try_collect()?;
        assert_finds(&estimate, &config, &all, 8)?;
        assert_refused(estimate.rank(&config, ranks, 1 << 20), "Search::All");
    }
    Ok(())
}

#[test]
fn a_search_of_all_options_gives_what_trying_each_does() -> Result<()> {
    for (layers, width, ranks, rows, length) in [(4, 2048, 2, 3, 2048), (2, 256, 4, 2, 8192)] {
        let (config, estimate) = (config(layers, width)?, Estimate::training(rows, length));
        let mut all = Vec::new();
        for (mesh, recompute, count, schedule, once) in iproduct!(
            meshes(&config, ranks, &["pp", "dp", "fsdp", "cp", "tp"])?,
            [None, Some(Recompute::selective()), Some(Recompute::new())],
            1..=rows,
            [OneFOneB, GPipe, Interleaved],
            [false, true]
        ) {
            let size = |axis| mesh.axis(axis).map_or(0, |axis| mesh.sizes()[axis]);
            let stages = size("pp") * if schedule == Interleaved { 2 } else { 1 };
            if stages > layers || stages == 0 && schedule != OneFOneB || once && size("fsdp") == 0 {
                continue;
            }
            let pipeline =
                Pipeline::new().micro_batches(count).schedule(schedule).reduce_once(once);
            let how = Parallelism::training().recompute(recompute).pipeline(pipeline);
            all.push(estimate.clone().parallelism(how).run(&config, &mesh)?);
        }
        assert_finds(&estimate.search(Search::All), &config, &all, 1)?;
    }
    Ok(())
}
