//! The many ways in which transformers saves one model.

use std::collections::BTreeMap;
use std::fs;

use itertools::Itertools;
use serde_json::{Map, Value, json};
use shardwise_models::{Architecture, Generate};
use shardwise_tensor::Result;
use tempfile::TempDir;

use crate::decoding::generate;
use crate::files::{WEIGHTS, add_weight, copy_of, edit, rename_weights, tokens};
use crate::keys::changed;
use crate::{assert_refused, case, llama_with};

/// The shape and the bytes of each f32 tensor in a file.
type Entries = BTreeMap<String, (Vec<usize>, Vec<u8>)>;

fn edit_entries(folder: &TempDir, change: impl FnOnce(&mut Entries)) {
    edit(folder, WEIGHTS, |bytes| {
        let end = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
        let mut header: Map<String, Value> = serde_json::from_slice(&bytes[8..end]).unwrap();
        header.remove("__metadata__");
        let mut entries = Entries::new();
        for (name, entry) in header {
            let list = |key| serde_json::from_value::<Vec<usize>>(entry[key].clone()).unwrap();
            let span = list("data_offsets");
            entries.insert(name, (list("shape"), bytes[end..][span[0]..span[1]].to_vec()));
        }
        change(&mut entries);
        let (mut header, mut data) = (json!({}), Vec::new());
        for (name, (shape, bytes)) in entries {
            let span = [data.len(), data.len() + bytes.len()];
            header[name] = json!({"dtype": "F32", "shape": shape, "data_offsets": span});
            data.extend(bytes);
        }
        let header = header.to_string();
        [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
    });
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
    let answer = |folder: &TempDir, shape| {
        generate(folder, shape, Generate::new(3), &[7, 8, 9]).map(|all| (all.tokens, all.logprobs))
    };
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
