//! The many ways in which transformers saves one model.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use itertools::Itertools;
use serde_json::{Map, Value, json};
use shardwise_models::{Architecture, Generate, Pretrained};
use shardwise_parallel::Module;
use shardwise_tensor::{DType, Result};
use tempfile::TempDir;

use crate::decoding::generate;
use crate::files::{WEIGHTS, add_weight, copy_of, edit, rename_weights, tokens};
use crate::keys::changed;
use crate::{assert_refused, case, llama_with, on_mesh};

/// The shape and the bytes of each f32 tensor in a file.
type Entries = BTreeMap<String, (Vec<usize>, Vec<u8>)>;

fn entries(bytes: &[u8]) -> Entries {
    let end = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let mut header: Map<String, Value> = serde_json::from_slice(&bytes[8..end]).unwrap();
    header.remove("__metadata__");
    let entry = |(name, entry): (String, Value)| {
        let list = |key| serde_json::from_value::<Vec<usize>>(entry[key].clone()).unwrap();
        let span = list("data_offsets");
        (name, (list("shape"), bytes[end..][span[0]..span[1]].to_vec()))
    };
    header.into_iter().map(entry).collect()
}

fn file(entries: Entries, notes: Value) -> Vec<u8> {
    let (mut header, mut data) = (json!({"__metadata__": notes}), Vec::new());
    for (name, (shape, bytes)) in entries {
        let span = [data.len(), data.len() + bytes.len()];
        header[name] = json!({"dtype": "F32", "shape": shape, "data_offsets": span});
        data.extend(bytes);
    }
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}

fn edit_entries(folder: &TempDir, change: impl FnOnce(&mut Entries)) {
    edit(folder, WEIGHTS, |bytes| {
        let mut entries = entries(&bytes);
        change(&mut entries);
        file(entries, json!({}))
    });
}

fn file_of_rank(folder: &TempDir, rank: usize) -> PathBuf {
    folder.path().join(format!("shard-{:05}-model-00001-of-00001.safetensors", rank + 1))
}

/// The same model as a distributed checkpoint of 4 ranks. The tensors take turns in which dim is cut.
fn distributed(folder: TempDir) -> TempDir {
    let path = folder.path().join(WEIGHTS);
    let whole = entries(&fs::read(&path).unwrap());
    for rank in 0..4 {
        let (mut blocks, mut places) = (Entries::new(), json!({}));
        for (turn, (name, (shape, bytes))) in whole.iter().enumerate() {
            let (dim, mut shape, mut offsets) =
                (turn % shape.len(), shape.clone(), vec![0; shape.len()]);
            let (size, inner) = (shape[dim], 4 * shape[dim + 1..].iter().product::<usize>());
            let [start, end] = [rank, rank + 1].map(|rank| size.min(rank * size.div_ceil(4)));
            let rows = bytes.chunks(size * inner).flat_map(|row| &row[start * inner..end * inner]);
            (shape[dim], offsets[dim]) = (end - start, start);
            places[name] = json!({"saved_offsets": offsets});
            blocks.insert(name.clone(), (shape, rows.copied().collect()));
        }
        let notes = json!({"DCP_SHARDING_INFO": places.to_string()});
        fs::write(file_of_rank(&folder, rank), file(blocks, notes)).unwrap();
    }
    fs::remove_file(path).unwrap();
    folder
}

fn answer(folder: &TempDir, shape: &str) -> Result<(Vec<u32>, Vec<f32>)> {
    generate(folder, shape, Generate::new(3), &[7, 8, 9]).map(|all| (all.tokens, all.logprobs))
}

#[test]
fn a_distributed_checkpoint_loads_on_any_mesh() -> Result<()> {
    for (name, folder) in [("gpt2", copy_of("gpt2")), ("mixtral", fused_mixtral())] {
        let folder = distributed(folder);
        for shape in ["tp=1", "fsdp=2,tp=3"] {
            assert_eq!(
                answer(&folder, shape)?,
                answer(&copy_of(name), shape)?,
                "{name} on {shape}"
            );
        }
    }
    Ok(())
}

#[test]
fn tied_weights_stay_tied_however_each_was_cut() -> Result<()> {
    let count = |folder: &TempDir| {
        let pretrained = Pretrained::open(folder)?;
        on_mesh("tp=1", |mesh| Ok(pretrained.load(mesh, DType::F32)?.parameters().len()))
    };
    let folder = copy_of("llama");
    add_weight(&folder, "lm_head.weight", "model.embed_tokens.weight", |byte| byte);
    assert_eq!(count(&distributed(folder))?, count(&copy_of("llama"))?);
    Ok(())
}

#[test]
fn a_distributed_checkpoint_with_a_file_too_few_or_too_many_is_refused() {
    for (rank, cause) in
        [(0, "don't fit together"), (1, "don't fit together"), (3, "the model needs")]
    {
        let folder = distributed(copy_of("llama"));
        fs::remove_file(file_of_rank(&folder, rank)).unwrap();
        assert_refused(tokens(&folder), cause);
    }
    let folder = distributed(copy_of("llama"));
    fs::copy(file_of_rank(&folder, 1), file_of_rank(&folder, 4)).unwrap();
    assert_refused(tokens(&folder), "is stored twice");
}

/// The tiny Mixtral, with each layer's experts in two tensors.
fn fused_mixtral() -> TempDir {
    let folder = copy_of("mixtral");
    edit_entries(&folder, |entries| {
        for layer in 0..2 {
            let at = format!("model.layers.{layer}.block_sparse_moe.experts");
            for (name, parts, shape) in [
                ("gate_up_proj", &["w1", "w3"][..], [5, 44, 48]),
                ("down_proj", &["w2"], [5, 48, 22]),
            ] {
                let take = |(expert, part)| entries.remove(&format!("{at}.{expert}.{part}.weight"));
                let bytes =
                    (0..5).cartesian_product(parts).flat_map(take).flat_map(|e| e.1).collect();
                entries.insert(format!("{at}.{name}"), (shape.into(), bytes));
            }
        }
    });
    folder
}

#[test]
fn experts_load_fused_or_apart_under_either_name() -> Result<()> {
    let renamed = |folder: TempDir| {
        rename_weights(&folder, |name| name.replace("block_sparse_moe", "mlp"));
        folder
    };
    let layouts = [fused_mixtral(), renamed(fused_mixtral()), renamed(copy_of("mixtral"))];
    for shape in ["tp=1", "ep=2,tp=3", "fsdp=7"] {
        let wanted = answer(&copy_of("mixtral"), shape)?;
        for folder in &layouts {
            assert_eq!(answer(folder, shape)?, wanted, "on {shape}");
        }
    }
    Ok(())
}

#[test]
fn fused_experts_that_do_not_fit_are_refused() {
    let (folder, at) = (fused_mixtral(), "model.layers.1.block_sparse_moe.experts");
    add_weight(&folder, "model.layers.2.mlp.experts.down_proj", "model.norm.weight", |byte| byte);
    assert_refused(tokens(&folder), "layers.2.mlp.experts.down_proj\", for which");
    edit_entries(&folder, |all| all.get_mut(&format!("{at}.gate_up_proj")).unwrap().0.swap(1, 2));
    assert_refused(tokens(&folder), "the model needs [5, 44, 48]");
}

#[test]
fn weights_load_whatever_held_or_wrapped_the_network() -> Result<()> {
    for (name, from, to) in [
        ("llama", "model.", "transformer."),
        ("llama", "model.", "_orig_mod.model."),
        ("llama", ".self_attn", "._checkpoint_wrapped_module.self_attn"),
        ("qwen2", "lm_head", "model.lm_head"),
        ("gpt2", "transformer.", "module._fsdp_wrapped_module.transformer."),
    ] {
        let folder = copy_of(name);
        rename_weights(&folder, |name| name.replace(from, to));
        assert_eq!(tokens(&folder)?, tokens(case("models").join(name))?, "{to}");
    }
    Ok(())
}

#[test]
fn two_names_for_one_parameter_must_have_one_value() -> Result<()> {
    let with_twin = |change: fn(u8) -> u8| {
        let folder = copy_of("llama");
        add_weight(&folder, "norm.weight", "model.norm.weight", change);
        tokens(&folder)
    };
    assert_eq!(with_twin(|byte| byte)?, tokens(case("models").join("llama"))?);
    assert_refused(with_twin(|byte| byte ^ 1), "stand for one parameter");
    Ok(())
}

#[test]
fn any_class_of_a_family_loads_if_it_can_give_logits() -> Result<()> {
    for (name, class, head) in [
        ("llama", "FSDPLlamaForCausalLM", None),
        ("llama", "LLaMAForCausalLM", None),
        ("llama", "MySubclass", None),
        ("llama", "LlamaModel", None),
        ("llama", "LlamaForSequenceClassification", Some("score.weight")),
        ("llama", "LlamaForQuestionAnswering", Some("qa_outputs.weight")),
        ("gpt2", "FSDPGPT2LMHeadModel", None),
        ("gpt2", "GPT2DoubleHeadsModel", Some("multiple_choice_head.summary.weight")),
        ("gpt2", "GPT2ForTokenClassification", Some("classifier.bias")),
    ] {
        let folder = changed(name, json!({"architectures": [class]}));
        edit_entries(&folder, |all| {
            all.extend(head.map(|head| (head.into(), (vec![1], vec![0; 4]))))
        });
        assert_eq!(tokens(&folder)?, tokens(case("models").join(name))?, "{class}");
    }
    let headless = changed("qwen2", json!({"architectures": ["Qwen2Model"]}));
    edit_entries(&headless, |all| drop(all.remove("lm_head.weight")));
    assert_refused(tokens(&headless), "no \"lm_head.weight\" to give logits");
    Ok(())
}

#[test]
fn the_class_names_the_family_only_where_the_type_does_not() -> Result<()> {
    let family = |model_type: Option<&str>, class: &str| {
        llama_with(json!({"model_type": model_type, "architectures": [class]}))
            .map(|config| config.architecture())
    };
    assert_eq!(family(Some("llama"), "MistralForCausalLM")?, Architecture::Llama);
    assert_eq!(family(Some("ministral"), "MinistralForCausalLM")?, Architecture::Mistral);
    assert_eq!(family(None, "FSDPMixtralForCausalLM")?, Architecture::Mixtral);
    assert_refused(family(None, "Qwen2MoeForCausalLM"), "\"Qwen2MoeForCausalLM\" is not supported");
    let own_code = json!({"architectures": ["Bidirectional"], "auto_map": {"AutoModel": "a.B"}});
    assert_refused(llama_with(own_code), "auto_map");
    Ok(())
}

#[test]
fn the_configuration_can_name_the_file_of_weights() -> Result<()> {
    let chosen = |name, file: &str| changed(name, json!({"transformers_weights": file}));
    for (name, usual) in [("llama", WEIGHTS), ("llama3", "model.safetensors.index.json")] {
        let other = usual.replace("model", "other");
        let folder = chosen(name, &other);
        assert_refused(tokens(&folder), &format!("has no {other}"));
        fs::rename(folder.path().join(usual), folder.path().join(other)).unwrap();
        assert_eq!(tokens(&folder)?, tokens(case("models").join(name))?);
    }
    assert_refused(tokens(chosen("llama", "../model.safetensors").path()), "not a file inside");
    Ok(())
}
