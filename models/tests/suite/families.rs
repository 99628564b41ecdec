//! Qwen3, Qwen3-MoE, Gemma 3, and a family that is added from outside.

use serde_json::json;
use shardwise_mesh::DeviceMesh;
use shardwise_models::{
    Architecture, Estimate, Family, LanguageModel, Parallelism, Pretrained, Train,
};
use shardwise_parallel::{Module, Weights};
use shardwise_tensor::{DType, Result};
use tempfile::tempdir;

use crate::generate::reproduce;
use crate::tune::examples;
use crate::{assert_close, assert_refused, case, llama_with, on_mesh, tiny};

#[test]
fn each_generates_as_in_transformers() -> Result<()> {
    for (name, shape) in [
        ("qwen3", "tp=3"),
        ("qwen3", "tp=2,tp2=2"),
        ("qwen3_moe", "ep=3,tp=2"),
        ("gemma3", "tp=1"),
        ("gemma3", "pp=2,tp=5"),
    ] {
        reproduce(name, shape)?;
    }
    Ok(())
}

#[test]
fn an_export_has_the_names_of_its_source() -> Result<()> {
    for name in ["qwen3_moe", "gemma3"] {
        let (source, folder) = (Pretrained::open(case("models").join(name))?, tempdir().unwrap());
        on_mesh("tp=2", |mesh| {
            source.export(&tiny(name, mesh)?, &folder)?;
            let [theirs, ours] = [source.folder(), folder.path()]
                .map(|at| Weights::safetensors(mesh, [at.join("model.safetensors")]));
            assert_eq!(ours?.names(), theirs?.names());
            Ok(())
        })?;
        assert_eq!(
            Pretrained::open(&folder)?.config().architecture(),
            source.config().architecture()
        );
    }
    Ok(())
}

#[test]
fn a_family_of_ones_own_gives_the_loss_of_transformers() -> Result<()> {
    assert_refused(Pretrained::open(case("models/granite")), "\"granite\" is not supported");
    assert_refused(
        Family::register("llama", Architecture::Llama, |_, _| Ok(())),
        "can't be the model_type",
    );
    Family::register("granite", Architecture::Llama, |keys, design| {
        design.embedding_scale = keys.get_or("embedding_multiplier", 1.0)?;
        design.attention_scale = Some(keys.get_or("attention_multiplier", 1.0)?);
        design.residual_scale = keys.get_or("residual_multiplier", 1.0)?;
        design.logit_scale = 1.0 / keys.get_or("logits_scaling", 1.0)?;
        Ok(())
    })?;
    let held_out = examples("data/ids-eval.jsonl");
    let losses =
        on_mesh("tp=3", |mesh| Train::new(2, 30).evaluate(&tiny("granite", mesh)?, &held_out))?;
    assert_close(&[losses[0] as f32], &[4.66753], "granite");
    Ok(())
}

#[test]
fn gemmas_older_spelling_gives_the_same_model() -> Result<()> {
    let loss = |changes: serde_json::Value| {
        let mut keys = json!({"model_type": "gemma3_text", "head_dim": 6, "sliding_window": 3, "final_logit_softcapping": 2});
        keys.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let config = llama_with(keys)?;
        let tokens = Vec::from_iter((0..40).map(|at| at * at % 13));
        Result::Ok(
            on_mesh("tp=1", |mesh| {
                Train::new(1, 39)
                    .evaluate(&LanguageModel::new(&config, &Weights::random(mesh, 0))?, &tokens)
            })?[0],
        )
    };
    let scaling = json!({"rope_type": "linear", "factor": 8, "rope_theta": 50});
    let kinds = json!(["sliding_attention", "full_attention"]);
    let new = loss(
        json!({"layer_types": kinds, "rope_parameters": {"full_attention": scaling, "sliding_attention": {"rope_theta": 3}}}),
    )?;
    let old = |local| {
        loss(
            json!({"sliding_window_pattern": 2, "rope_scaling": scaling, "rope_local_base_freq": local}),
        )
    };
    assert!(old(3)? == new && old(4)? != new);
    assert_refused(
        loss(json!({"use_bidirectional_attention": true})),
        "use_bidirectional_attention",
    );
    assert_refused(loss(json!({"query_pre_attn_scalar": 0})), "attention_scale");
    Ok(())
}

#[test]
fn the_gradients_of_all_norms_are_reduced_with_the_others() -> Result<()> {
    let all_reduces = |family: &str| {
        let config = llama_with(json!({"model_type": family, "head_dim": 6}))?;
        Result::Ok(
            Estimate::training(4, 8).run(&config, &"dp=2,tp=2".parse()?)?.collectives_per_step["all_reduce"],
        )
    };
    assert_eq!([all_reduces("gemma3_text")?, all_reduces("qwen3")?], [all_reduces("llama")?; 2]);
    Ok(())
}

#[test]
fn yarn_extends_the_context() -> Result<()> {
    let scaling = json!({"type": "yarn", "factor": 4, "original_max_position_embeddings": 50});
    assert_eq!(llama_with(json!({"rope_scaling": scaling}))?.context(), 200);
    Ok(())
}

#[test]
fn the_operators_of_a_step_do_not_grow_with_the_experts() -> Result<()> {
    let operators = |experts: usize| {
        let config = llama_with(
            json!({"model_type": "qwen3_moe", "num_experts": experts, "moe_intermediate_size": 8}),
        )?;
        let step = |mesh: &DeviceMesh| {
            let model = LanguageModel::new(&config, &Weights::random(mesh, 0).dtype(DType::F32))?;
            model.materialize()?;
            let ids = model.batch((0..60).map(|at| at % 13).collect(), [1, 60])?;
            Ok(mesh.world().record(|| model.loss(&ids, &ids)?.backward())?.1.operators().count())
        };
        Result::Ok(on_mesh("tp=1", step)?[0])
    };
    assert_eq!(operators(8)?, operators(128)?);
    Ok(())
}

#[test]
fn more_ranks_than_kv_heads_are_split_so_that_each_holds_its_own() -> Result<()> {
    let config = llama_with(
        json!({"hidden_size": 48, "num_attention_heads": 24, "num_key_value_heads": 4}),
    )?;
    for (given, split) in [
        ("dp=2,tp=8", "dp=2,tp=4,tp2=2"),
        ("tp=6,dp=1", "tp=2,tp2=3,dp=1"),
        ("tp=4", "tp=4"),
        ("tp=7", "tp=7"),
    ] {
        assert_eq!(Parallelism::mesh_for(&config, &given.parse()?)?, split.parse()?);
    }
    let weights = |shape: &_| {
        Result::Ok(Estimate::generation(1, 8, 2).run(&config, shape)?.peak_bytes_by_kind.weights)
    };
    let given = "tp=8".parse()?;
    // Of two layers' k and v, each [8, 48] in f32, three quarters go.
    assert_eq!(
        weights(&given)? - weights(&Parallelism::mesh_for(&config, &given)?)?,
        2 * 2 * 8 * 48 * 3
    );
    Ok(())
}
