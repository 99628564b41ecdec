//! Output folders: who owns one, which checkpoints it keeps, and how an export replaces another.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde_json::{Value, json};
use shardwise_mesh::{DeviceMesh, World};
use shardwise_parallel::{Checkpoint, Export, Init, OutputFolder, Save, Weights};
use shardwise_tensor::Result;
use tempfile::tempdir;

use crate::checkpoint::{INDEX, assert_says, counting, data_files, listing, on_mesh};

fn solo() -> Result<DeviceMesh> {
    DeviceMesh::new(&World::solo(), [("a", 1)])
}

fn save(mesh: &DeviceMesh, folder: impl AsRef<Path>, step: usize, keep: usize) -> Result<()> {
    let x = counting(step, &[3], mesh, "S(0)")?;
    Save::new(mesh).tensor("x", &x).value("step", &step).keep("step", keep).write(folder)
}

fn first_element(folder: impl AsRef<Path>) -> Result<f32> {
    let mesh = solo()?;
    let mut x = counting(0, &[3], &mesh, "R")?;
    Checkpoint::open(&mesh, folder)?.restore().tensor("x", &mut x).run()?;
    Ok(x.to_vec()?[0])
}

/// Two tensors and a stack of three, of 16 bytes each, that count from `start`.
fn export(mesh: &DeviceMesh, start: usize) -> Result<Export> {
    let [a, b] = [start, start + 4].map(|start| counting(start, &[4], mesh, "S(0)"));
    let stack = counting(start + 8, &[3, 4], mesh, "S(1)")?;
    let export = Export::new(mesh).tensor("a", &a?).tensor("b", &b?);
    Ok(export.stack(|at| format!("e.{at}"), &stack).file("config.json", start.to_string()))
}

/// What [`export`] was given, to which the configuration and all weights must agree.
fn exported(folder: &Path) -> Result<usize> {
    let folder = Export::location(folder);
    let start = fs::read_to_string(folder.join("config.json")).unwrap().parse().unwrap();
    let files = listing(&folder).into_iter().filter(|name| name.starts_with("model"));
    let files = files.filter(|name| name.ends_with(".safetensors")).map(|name| folder.join(name));
    let weights = Weights::safetensors(&solo()?, files)?;
    for (at, name) in ["a", "b", "e.0", "e.1", "e.2"].into_iter().enumerate() {
        let values = weights.param(name, [4], Init::Zeros)?.value()?.to_vec::<f32>()?;
        assert_eq!(values, [0, 1, 2, 3].map(|i| (start + 4 * at + i) as f32));
    }
    Ok(start)
}

fn mode(path: impl AsRef<Path>) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

#[test]
fn a_claimed_folder_is_its_owners_alone_until_it_is_dropped() -> Result<()> {
    let outer = tempdir().unwrap();
    let path = outer.path().join("new/run");
    let claim = OutputFolder::claim(&solo()?, &path)?;
    on_mesh("a=2", |other| {
        assert_says(OutputFolder::claim(other, &path), &["another job", "is using"]);
        assert_says(save(other, &path, 1, 0), &["another job"]);
        assert_says(export(other, 0)?.write(&path), &["another job"]);
        Ok(())
    })?;
    assert_says(claim.check_room(1 << 60, 1 << 20), &["MB free"]);
    drop(claim);
    assert_eq!(listing(&outer), [""; 0]);

    let claim = OutputFolder::claim(&solo()?, &path)?;
    fs::remove_dir_all(&path).unwrap();
    save(&solo()?, &claim, 1, 0).and(export(&solo()?, 0)?.write(&claim))?;
    // As a job on another host does, where locks don't reach that far.
    fs::write(path.join("shardwise.lock"), "7 elsewhere\n").unwrap();
    assert_says(save(&solo()?, &claim, 2, 0), &["another job has taken"]);
    fs::remove_file(path.join("shardwise.lock")).unwrap();
    assert_says(save(&solo()?, &claim, 2, 0), &["another job has taken"]);
    drop(claim);
    on_mesh("a=2", |other| save(other, &path, 3, 0))?;
    assert_eq!((first_element(&path)?, exported(&path)?), (3.0, 0));
    Ok(())
}

#[test]
fn a_rank_may_save_to_its_folder_from_another_thread() -> Result<()> {
    let path = tempdir().unwrap();
    on_mesh("a=2", |mesh| {
        let claim = OutputFolder::claim(mesh, &path)?;
        std::thread::scope(|scope| scope.spawn(|| save(mesh, &claim, 4, 0)).join().unwrap())
    })?;
    assert_eq!(first_element(&path)?, 4.0);
    Ok(())
}

#[test]
fn a_fresh_folder_is_never_one_that_is_there() -> Result<()> {
    let outer = tempdir().unwrap();
    fs::create_dir(outer.path().join("run")).unwrap();
    on_mesh("a=3", |mesh| {
        let fresh = || OutputFolder::fresh(mesh, outer.path().join("run"));
        let (second, third) = (fresh()?, fresh()?);
        assert!(second.as_ref().ends_with("run-2") && third.as_ref().ends_with("run-3"));
        save(mesh, &third, 1, 0)
    })?;
    assert_eq!(listing(&outer), ["run", "run-3"]);
    Ok(())
}

#[test]
fn earlier_checkpoints_are_kept_and_a_run_that_went_on_from_one_is_never_deleted() -> Result<()> {
    let folder = tempdir().unwrap();
    let (path, mesh) = (folder.path(), solo()?);
    let kept = || Vec::from_iter(listing(path).into_iter().filter(|name| name.starts_with("step")));
    on_mesh("a=2", |mesh| (8..=11).try_for_each(|step| save(mesh, path, step, 2)))?;
    assert_eq!(kept(), ["step-10", "step-9"]);
    assert_eq!([first_element(path)?, first_element(path.join("step-9"))?], [11.0, 9.0]);

    save(&mesh, path.join("step-9"), 50, 0)?;
    save(&mesh, path, 12, 1)?;
    save(&mesh, path, 13, 0)?;
    assert_eq!(kept(), ["step-11", "step-9"]);
    assert_eq!(first_element(path.join("step-9"))?, 50.0);
    assert_says(Save::new(&mesh).keep("epoch", 1).write(path), &["\"epoch\""]);
    Ok(())
}

#[test]
fn a_large_export_comes_in_several_files_with_an_index() -> Result<()> {
    let folder = tempdir().unwrap();
    for (start, (limit, files)) in [(32, 3), (1, 5), (80, 1), (48, 2)].into_iter().enumerate() {
        on_mesh("a=3", |mesh| export(mesh, start)?.shard_bytes(limit).write(&folder))?;
        assert_eq!((exported(folder.path())?, data_files(&folder).len()), (start, files));
        assert_eq!(listing(&folder).len(), files + 1 + usize::from(files > 1));
    }
    let index = fs::read(folder.path().join("model.safetensors.index.json")).unwrap();
    let index: Value = serde_json::from_slice(&index).unwrap();
    assert_eq!(index["metadata"]["total_size"], 80);
    assert_eq!(index["weight_map"]["e.0"], "model-00001-of-00002.safetensors");
    assert_eq!(index["weight_map"]["e.1"], "model-00002-of-00002.safetensors");
    Ok(())
}

#[test]
fn a_strangers_model_gives_way_only_when_told_and_leaves_nothing_behind() -> Result<()> {
    let (folder, mesh) = (tempdir().unwrap(), solo()?);
    let index = r#"{"weight_map": {"a": "part.safetensors", "b": "../outside.safetensors"}}"#;
    for name in ["part.safetensors", "config.json", "tokenizer.json", "notes"] {
        fs::write(folder.path().join(name), "theirs").unwrap();
    }
    fs::write(folder.path().join("model.safetensors.index.json"), index).unwrap();
    assert_says(export(&mesh, 1)?.write(&folder), &["won't replace", "no export wrote"]);
    export(&mesh, 1)?.overwrite(["tokenizer.json"]).file("more/a.jinja", "a").write(&folder)?;
    assert_eq!(listing(&folder), ["config.json", "model.safetensors", "more", "notes"]);

    assert_says(export(&mesh, 2)?.refuse_earlier().write(&folder), &["another run"]);
    export(&mesh, 2)?.write(&folder)?;
    assert_eq!((exported(folder.path())?, listing(folder.path().join("more")).len()), (2, 0));
    Ok(())
}

#[test]
fn an_export_that_was_cut_short_anywhere_leaves_one_whole_model() -> Result<()> {
    let (folder, mesh) = (tempdir().unwrap(), solo()?);
    let path = folder.path();
    export(&mesh, 1)?.shard_bytes(32).write(path)?;
    // Before the commit.
    let unfinished = path.join("shardwise-0123456789abcdef-0.tmp");
    export(&mesh, 2)?.write(&unfinished)?;
    assert_eq!(exported(path)?, 1);

    // A failure after it: a broken link keeps a subfolder from being made.
    std::os::unix::fs::symlink("absent", path.join("other")).unwrap();
    let before = Vec::from_iter(listing(path).into_iter().filter(|name| !name.ends_with(".tmp")));
    assert_says(export(&mesh, 3)?.file("other/name", "").write(path), &["other/name"]);
    assert_eq!((exported(path)?, listing(path)), (1, before));

    // A kill after it.
    let committed = path.join("shardwise-export");
    export(&mesh, 4)?.write(&committed)?;
    assert_says(export(&mesh, 5)?.prepare(path), &["shardwise-export is in the way"]);
    let removed = listing(path).into_iter().filter(|name| name.starts_with("model"));
    let changes = json!({"removed": Vec::from_iter(removed), "added": listing(&committed)});
    fs::write(committed.join("shardwise-changes.json"), changes.to_string()).unwrap();
    fs::remove_file(path.join("config.json")).unwrap();
    assert_eq!(exported(path)?, 4);
    export(&mesh, 5)?.write(path)?;
    assert_eq!(exported(path)?, 5);
    assert_eq!(listing(path), ["config.json", "model.safetensors", "other"]);
    Ok(())
}

#[test]
fn a_replaced_file_keeps_its_mode() -> Result<()> {
    let folder = tempdir().unwrap();
    let (saved, out) = (folder.path().join("saved"), folder.path().join("out"));
    let write = |start, limit| {
        on_mesh("a=2", |mesh| {
            save(mesh, &saved, start, 0).and(export(mesh, start)?.shard_bytes(limit).write(&out))
        })
    };
    let chmod =
        |path: &Path, mode| fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    let weights = || [data_files(&saved), data_files(&out)].concat();
    write(0, 80)?;
    weights().iter().for_each(|file| chmod(file, 0o600));
    let small = [saved.join(INDEX), out.join("config.json")];
    small.iter().for_each(|file| chmod(file, 0o666));
    write(1, 32)?;
    assert_eq!(Vec::from_iter(weights().iter().map(mode)), [0o600; 5]);
    assert_eq!(small.map(mode), [0o666; 2]);
    Ok(())
}
