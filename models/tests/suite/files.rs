use std::fs;
use std::path::Path;

use serde_json::{Map, Value};
use shardwise_models::{Generate, Parallelism, Pretrained};
use shardwise_parallel::Module;
use shardwise_tensor::{DType, Result};
use tempfile::TempDir;

use crate::{assert_refused, case, on_mesh};

pub const WEIGHTS: &str = "model.safetensors";

pub fn copy_of(name: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for file in fs::read_dir(case("models").join(name)).unwrap().map(Result::unwrap) {
        fs::write(folder.path().join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
    }
    folder
}

pub fn edit(folder: &TempDir, file: &str, change: impl FnOnce(Vec<u8>) -> Vec<u8>) {
    let path = folder.path().join(file);
    fs::write(&path, change(fs::read(&path).unwrap())).unwrap();
}

fn replace(folder: &TempDir, file: &str, from: &str, to: &str) {
    edit(folder, file, |bytes| String::from_utf8(bytes).unwrap().replace(from, to).into());
}

pub fn rename_weights(folder: &TempDir, rename: impl Fn(&str) -> String) {
    edit(folder, WEIGHTS, |bytes| {
        let end = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
        let header: Map<String, Value> = serde_json::from_slice(&bytes[8..end]).unwrap();
        let header = Map::from_iter(header.into_iter().map(|(name, at)| (rename(&name), at)));
        let header = serde_json::to_vec(&header).unwrap();
        [&(header.len() as u64).to_le_bytes(), &header[..], &bytes[end..]].concat()
    });
}

pub fn tokens(folder: impl AsRef<Path>) -> Result<Vec<u32>> {
    let pretrained = Pretrained::open(folder)?;
    let ranks = on_mesh("tp=2", |mesh| {
        let mut model = pretrained.load(mesh, DType::F32)?;
        model.parallelize(&Parallelism::inference())?;
        Ok(Generate::new(4).run(&model, &[7, 8, 9])?.tokens)
    });
    Ok(ranks?.remove(0))
}

#[test]
fn weights_load_without_their_prefix() -> Result<()> {
    for (name, prefix) in [("llama", "model."), ("mixtral", "model."), ("gpt2", "transformer.")] {
        let folder = copy_of(name);
        rename_weights(&folder, |name| name.trim_start_matches(prefix).into());
        assert_eq!(tokens(&folder)?, tokens(case("models").join(name))?);
    }
    Ok(())
}

#[test]
fn either_of_two_tied_weights_serves_both() -> Result<()> {
    let folder = copy_of("llama");
    rename_weights(&folder, |name| name.replace("model.embed_tokens", "lm_head"));
    assert_eq!(tokens(&folder)?, tokens(case("models/llama"))?);
    Ok(())
}

#[test]
fn a_configuration_saved_on_windows_is_read() -> Result<()> {
    let (folder, wanted) = (copy_of("llama"), tokens(case("models/llama"))?);
    replace(&folder, "config.json", "\n", "\r\n");
    let text =
        format!("\u{feff}{}", fs::read_to_string(folder.path().join("config.json")).unwrap());
    edit(&folder, "config.json", |_| text.clone().into());
    assert_eq!(tokens(&folder)?, wanted);
    edit(&folder, "config.json", |_| text.encode_utf16().flat_map(u16::to_le_bytes).collect());
    assert_eq!(tokens(&folder)?, wanted);
    Ok(())
}

#[test]
fn the_generation_config_has_the_last_word_on_stop_tokens() -> Result<()> {
    let (folder, all) = (copy_of("llama"), tokens(case("models/llama"))?);
    edit(&folder, "generation_config.json", |_| {
        format!(r#"{{"eos_token_id": [{}]}}"#, all[0]).into()
    });
    assert_eq!(tokens(&folder)?, all[..1]);
    Ok(())
}

#[test]
fn a_damaged_folder_is_refused_with_its_cause() {
    let index = "model.safetensors.index.json";
    let remove = |folder: &TempDir, file: &str| fs::remove_file(folder.path().join(file)).unwrap();
    let refused = |name: &str, damage: &dyn Fn(&TempDir), cause: &str| {
        let folder = copy_of(name);
        damage(&folder);
        assert_refused(tokens(&folder), cause);
    };
    refused("llama", &|at| remove(at, "config.json"), "has no config.json");
    refused(
        "llama",
        &|at| edit(at, "config.json", |text| text[..99].into()),
        "config.json: not a JSON",
    );
    refused("llama", &|at| remove(at, WEIGHTS), "pytorch_model.bin");
    refused("llama", &|at| edit(at, WEIGHTS, |bytes| bytes[..9999].into()), "is truncated");
    refused(
        "llama",
        &|at| edit(at, WEIGHTS, |_| b"version https://git-lfs".into()),
        "not a safetensors",
    );
    refused("llama", &|at| replace(at, "config.json", ": 70", ": 71"), "the model needs [71, 48]");
    refused(
        "llama",
        &|at| replace(at, "config.json", "layers\": 2", "layers\": 3"),
        "no \"model.layers.2",
    );
    refused(
        "mixtral",
        &|at| rename_weights(at, |name| name.replace("4.w3", "4.w4")),
        "experts.4.w3.weight",
    );
    refused("llama3", &|at| remove(at, "model-00002-of-00003.safetensors"), "has no model-00002");
    refused(
        "llama3",
        &|at| replace(at, index, "model-00001", "../model-00001"),
        "not a file inside",
    );
    assert_refused(tokens(case("models/absent")), "absent");
}

/// Stores a copy of the entry `like` as `name`, with each byte changed by `change`.
pub fn add_weight(folder: &TempDir, name: &str, like: &str, change: impl Fn(u8) -> u8) {
    edit(folder, WEIGHTS, |bytes| {
        let end = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
        let mut header: Value = serde_json::from_slice(&bytes[8..end]).unwrap();
        let (data, mut entry) = (&bytes[end..], header[like].clone());
        let [from, to] = [0, 1].map(|at| entry["data_offsets"][at].as_u64().unwrap() as usize);
        entry["data_offsets"] = [data.len(), data.len() + to - from].into();
        header[name] = entry;
        let header = serde_json::to_vec(&header).unwrap();
        let copy: Vec<_> = data[from..to].iter().map(|&byte| change(byte)).collect();
        [&(header.len() as u64).to_le_bytes(), &header[..], data, &copy].concat()
    });
}

#[test]
fn a_stored_head_stays_tied_only_if_it_is_the_embedding() -> Result<()> {
    let (embedding, wanted) = ("model.embed_tokens.weight", tokens(case("models/llama"))?);
    let count = |folder: &TempDir| {
        let pretrained = Pretrained::open(folder)?;
        on_mesh("tp=1", |mesh| Ok(pretrained.load(mesh, DType::F32)?.parameters().len()))
    };
    let (same, negated) = (copy_of("llama"), copy_of("llama"));
    add_weight(&same, "lm_head.weight", embedding, |byte| byte);
    add_weight(&negated, "lm_head.weight", embedding, |byte| byte ^ 0x80);
    assert_eq!(count(&same)?[0] + 1, count(&negated)?[0]);
    assert_eq!(tokens(&same)?, wanted);
    let got = tokens(&negated)?;
    replace(&negated, "config.json", "embeddings\": true", "embeddings\": false");
    assert!(got != wanted && got == tokens(&negated)?);
    Ok(())
}

#[test]
fn a_stored_parameter_is_never_dropped_but_a_buffer_or_another_head_is() -> Result<()> {
    let (folder, norm) = (copy_of("llama"), "model.norm.weight");
    for harmless in ["model.layers.0.self_attn.rotary_emb.inv_freq", "value_head.weight"] {
        add_weight(&folder, harmless, norm, |byte| byte);
    }
    assert_eq!(tokens(&folder)?, tokens(case("models/llama"))?);
    add_weight(&folder, "model.layers.1.self_attn.o_proj.bias", norm, |byte| byte);
    assert_refused(tokens(&folder), "o_proj.bias\", for which");
    replace(&folder, "config.json", "layers\": 2", "layers\": 1");
    assert_refused(tokens(&folder), "model.layers.1.input_layernorm.weight");
    Ok(())
}
