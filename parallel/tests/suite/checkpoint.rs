//! Checkpoints that are whole: what goes in comes out, on any mesh.

use std::path::{Path, PathBuf};
use std::{env, fs};

use itertools::Itertools;
use shardwise_dtensor::{DTensor, Generator, Placement};
use shardwise_mesh::{DeviceKind, DeviceMesh, Launch, MeshShape, World};
use shardwise_parallel::{
    AdamW, Checkpoint, Export, Init, Module, Optimizer, Param, Save, Sgd, Weights,
};
use shardwise_tensor::{DType, Error, Result};
use tempfile::tempdir;

pub const INDEX: &str = "checkpoint.index.json";

/// What `body` gives on each rank of a mesh, on the device that `SHARDWISE_TEST_DEVICE` names.
pub fn on_mesh<T: Send>(
    shape: &str,
    body: impl Fn(&DeviceMesh) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let shape: MeshShape = shape.parse()?;
    let device =
        env::var("SHARDWISE_TEST_DEVICE").map_or(Ok(DeviceKind::Cpu), |name| name.parse())?;
    Launch::new(shape.size()).device(device).run(|world| body(&DeviceMesh::new(&world, &shape)?))
}

/// 0, 1, 2 and so on, from `start`.
pub fn counting(start: usize, shape: &[usize], mesh: &DeviceMesh, layout: &str) -> Result<DTensor> {
    let values = (start..).take(shape.iter().product()).map(|value| value as f32);
    DTensor::from_vec(values.collect(), shape, mesh, layout)
}

pub fn listing(folder: impl AsRef<Path>) -> Vec<String> {
    let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
    names.map(|name| name.into_string().unwrap()).sorted().collect()
}

pub fn data_files(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let names = listing(&folder).into_iter().filter(|name| name.ends_with(".safetensors"));
    names.map(|name| folder.as_ref().join(name)).collect()
}

#[track_caller]
pub fn assert_says<T>(result: Result<T, Error>, words: &[&str]) {
    let error = result.err().unwrap_or_else(|| panic!("no error, where one with {words:?} is due"));
    assert!(words.iter().all(|word| error.message().contains(word)), "{words:?} in {error}");
}

#[test]
fn every_layout_loads_what_every_other_saved() -> Result<()> {
    let layouts = [
        ("a=1", "R"),
        ("a=5", "S(0)"),
        ("a=3", "S(2)"),
        ("a=2,b=3", "S(1),S(0)"),
        ("a=2,b=2", "S(1,after=b),S(1)"),
        ("a=2,b=2", "R,S(1,groups=3)"),
        ("a=3,b=2", "S(2,groups=2),S(1,unit=2)"),
    ];
    let (folder, shape) = (tempdir().unwrap(), [3, 6, 1202]);
    for (mesh, layout) in layouts {
        on_mesh(mesh, |mesh| {
            Save::new(mesh).tensor("x", &counting(0, &shape, mesh, layout)?).write(&folder)
        })?;
        let entries = |file| {
            safetensors::SafeTensors::read_metadata(&fs::read(file).unwrap()).unwrap().1.data_len()
        };
        let stored: usize = data_files(&folder).into_iter().map(entries).sum();
        assert_eq!(stored, 3 * 6 * 1202 * 4, "replicas are stored once, and old files go");
        for (mesh, layout) in layouts {
            on_mesh(mesh, |mesh| {
                let mut x = DTensor::zeros(shape, mesh, layout)?;
                Checkpoint::open(mesh, &folder)?.restore().tensor("x", &mut x).run()?;
                let expected = counting(0, &shape, mesh, layout)?;
                assert!(x.local_tensor().to_bytes()? == expected.local_tensor().to_bytes()?);
                Ok(())
            })?;
        }
    }
    Ok(())
}

#[test]
fn scalars_empty_shards_and_all_dtypes_survive() -> Result<()> {
    let folder = tempdir().unwrap();
    on_mesh("a=2", |mesh| {
        let cases = [(&[1, 2][..], "S(0)", "S(1)"), (&[], "R", "R"), (&[0, 3], "S(1)", "R")];
        for (&dtype, (shape, from, to)) in DType::ALL.iter().cartesian_product(cases) {
            let saved = counting(5, shape, mesh, from)?.to_dtype(dtype)?;
            Save::new(mesh).tensor("x", &saved).write(&folder)?;
            let mut x = DTensor::full(shape, 0, dtype, mesh, to)?;
            Checkpoint::open(mesh, &folder)?.restore().tensor("x", &mut x).run()?;
            assert_eq!(x.full_tensor()?.to_bytes()?, saved.full_tensor()?.to_bytes()?);
        }
        let pending = Save::new(mesh).tensor("x", &counting(0, &[2], mesh, "P(sum)")?);
        assert_says(pending.write(&folder), &["\"x\"", "redistribute"]);
        Ok(())
    })
    .map(drop)
}

/// Trains up to step `end` with noise in the loss, from the checkpoint in `folder` if there is one.
fn train(mesh: &DeviceMesh, folder: &Path, end: u64) -> Result<Vec<f32>> {
    let weights = Weights::random(mesh, 0);
    let model = [
        weights.param("full", [5, 3], Init::Ones)?,
        weights.dtype(DType::BF16).param("half", [5, 3], Init::Ones)?,
        weights.param("unused", [2], Init::Ones)?,
    ];
    model.iter().try_for_each(|param| param.place([("a", Placement::shard(0))]))?;
    let mut adamw = AdamW::new(model.parameters(), 1e-3);
    let (mut noise, mut start) = (Generator::new(mesh, u64::MAX)?, 0);
    if let Some(saved) = Checkpoint::find(mesh, folder)? {
        saved.restore().module("model", &model).optimizer("adamw", &mut adamw).run()?;
        (noise, start) = (saved.generator("noise")?, saved.value("step")?);
    }
    for _ in start..end {
        let product = model[0].get()?.mul(model[1].get()?.to_dtype(DType::F32)?)?;
        product.mul(DTensor::rand([5, 3], mesh, "R", &noise)?)?.sum(..)?.backward()?;
        adamw.step()?;
        adamw.zero_grad();
    }
    if start < end {
        let save = Save::new(mesh).module("model", &model).optimizer("adamw", &adamw);
        save.generator("noise", &noise).value("step", &end).write(folder)?;
    }
    let master = &adamw.state(&model[1])?.tensors["master"];
    Ok([model[0].value()?.to_vec()?, master.to_vec()?].concat())
}

#[test]
fn a_run_that_resumes_on_another_mesh_ends_as_an_unbroken_one() -> Result<()> {
    let (whole, broken) = (tempdir().unwrap(), tempdir().unwrap());
    let expected = on_mesh("a=1", |mesh| train(mesh, whole.path(), 6))?;
    on_mesh("a=2", |mesh| train(mesh, broken.path(), 3))?;
    assert_eq!(on_mesh("a=7", |mesh| train(mesh, broken.path(), 6))?[0], expected[0]);
    Ok(())
}

#[test]
fn every_version_loads() -> Result<()> {
    ["checkpoint-v1", "checkpoint-v2"].into_iter().try_for_each(assert_resumes)
}

/// Each fixture is `train` on `a=2` up to step 3.
fn assert_resumes(fixture: &str) -> Result<()> {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(fixture);
    let (fresh, copy) = (tempdir().unwrap(), tempdir().unwrap());
    for name in listing(&fixture) {
        fs::copy(fixture.join(&name), copy.path().join(&name)).unwrap();
    }
    let saved = Checkpoint::open(&DeviceMesh::new(&World::solo(), [("a", 1)])?, &copy)?;
    assert_eq!((saved.value::<u64>("step")?, saved.tensors().count()), (3, 8));
    let expected = on_mesh("a=1", |mesh| train(mesh, fresh.path(), 5))?;
    let resumed = on_mesh("a=3", |mesh| train(mesh, copy.path(), 5))?;
    approx::assert_relative_eq!(resumed[0][..], expected[0][..], epsilon = 1e-6);
    Ok(())
}

#[test]
fn replicas_share_the_writing() -> Result<()> {
    let folder = tempdir().unwrap();
    on_mesh("a=3", |mesh| {
        let x = counting(0, &[100], mesh, "R")?;
        Save::new(mesh).tensor("x", &x).tensor("y", &x).tensor("z", &x).write(&folder)
    })?;
    let files = data_files(&folder).into_iter().map(|file| fs::read(file).unwrap()).collect_vec();
    let entries =
        files.iter().map(|file| safetensors::SafeTensors::deserialize(file).unwrap().len());
    assert_eq!(entries.collect_vec(), [1, 1, 1]);
    Ok(())
}

#[test]
fn ranks_may_save_and_load_different_names() -> Result<()> {
    let folder = tempdir().unwrap();
    on_mesh("a=2", |mesh| {
        let (rank, alone) = (mesh.world().rank(), mesh.local());
        let mut x =
            DTensor::full([1], rank as f64 + 1.0, DType::F32, &alone, Placement::Replicate)?;
        Save::new(mesh).tensor(["a", "b"][rank], &x).write(&folder)?;
        Checkpoint::open(mesh, &folder)?.restore().tensor(["b", "a"][rank], &mut x).run()?;
        assert_eq!(x.item::<f32>()?, [2.0, 1.0][rank]);
        Ok(())
    })
    .map(drop)
}

#[test]
fn different_things_under_one_name_are_refused() -> Result<()> {
    let folder = tempdir().unwrap();
    on_mesh("a=2,b=2", |mesh| {
        let (rank, slice) = (mesh.world().rank(), mesh.submesh(["b"])?);
        let save = |x: &DTensor| Save::new(mesh).tensor("x", x).write(&folder);
        save(&counting(0, &[3], &slice, "S(0)")?)?;
        assert_says(
            save(&counting(rank / 2, &[3], &slice, "S(0)")?),
            &["\"x\"", "different values"],
        );
        assert_says(save(&counting(0, &[4], mesh, "S(0),S(0)")?.to_local()), &["different values"]);
        assert_says(save(&counting(0, &[3 + rank / 2], &slice, "R")?), &["f32[3]", "f32[4]"]);
        assert_says(save(&counting(0, &[3], &slice, ["R", "S(0)"][rank / 2])?), &["overlap"]);
        assert_says(Save::new(mesh).value("step", &rank).write(&folder), &["\"step\" is 0"]);
        assert_says(Save::new(mesh).value("v", &1).value("v", &1).write(&folder), &["two things"]);
        Ok(())
    })?;
    assert_eq!(data_files(&folder).len(), 2);
    Ok(())
}

#[test]
fn what_does_not_fit_is_named_on_every_rank_and_changes_nothing() -> Result<()> {
    let folder = tempdir().unwrap();
    on_mesh("a=2", |mesh| {
        let param = |start, size| Ok(Param::new("p", &counting(start, &[size], mesh, "S(0)")?));
        let model: Vec<Param> = vec![param(1, 1)?, param(257, 1)?];
        model[0].set_grad(&model[0].value()?)?;
        let mut adamw = AdamW::new(model.clone(), 0.0);
        adamw.step()?;
        Save::new(mesh).module("m", &model).optimizer("o", &adamw).write(&folder)?;

        let (saved, first) = (Checkpoint::open(mesh, &folder)?, param(9, 1)?);
        let half = Param::new("p", &DTensor::full([1], 0, DType::BF16, mesh, "R")?);
        let load = |rest: &[Param]| {
            saved.restore().module("m", &[std::slice::from_ref(&first), rest].concat())
        };
        assert_says(load(&[]).run(), &["\"m.1\"", "no place"]);
        assert_says(load(&[param(0, 1)?, param(0, 1)?]).run(), &["no \"m.2\""]);
        assert_says(load(&[param(0, 2)?]).run(), &["\"m.1\"", "[1]", "[2]"]);
        assert_says(load(std::slice::from_ref(&half)).run(), &["\"m.1\"", "f32", "bf16"]);
        let mut sgd = Sgd::new([first.clone()], 0.1);
        assert_says(load(&model[1..]).optimizer("o", &mut sgd).run(), &["\"o.m.0.exp_avg\""]);
        assert_says(saved.restore().optimizer("o", &mut adamw).run(), &["add its module"]);
        assert_says(saved.value::<u64>("step"), &["no \"step\""]);
        assert_eq!(first.value()?.item::<f32>()?, 9.0);

        load(std::slice::from_ref(&half)).convert_dtypes().run()?;
        assert_eq!(half.value()?.to_dtype(DType::F32)?.item::<f32>()?, 256.0);
        Ok(())
    })
    .map(drop)
}

#[test]
fn an_export_holds_whole_tensors_and_replaces_only_an_export() -> Result<()> {
    let folder = tempdir().unwrap();
    on_mesh("a=3", |mesh| {
        let export = |start, config: &str| {
            let x = counting(start, &[2, 2], mesh, "S(1)")?;
            let export = Export::new(mesh).tensor("t", &x.transpose(0, 1)?);
            export.stack(|at| format!("e.{at}"), &x).file(config, start.to_string()).write(&folder)
        };
        export(8, "tokenizer.json")?;
        export(9, "config.json")?;
        assert!(!folder.path().join("tokenizer.json").exists());
        export(0, "config.json")?;
        fs::write(folder.path().join("notes"), "mine").unwrap();
        assert_says(export(1, "notes"), &["won't replace", "notes"]);
        assert_says(export(1, "../config.json"), &["can't be the name"]);

        let weights = Weights::safetensors(mesh, [folder.path().join("model.safetensors")])?;
        let read = |name, shape: &[usize]| {
            weights.param(name, shape, Init::Zeros)?.value()?.to_vec::<f32>()
        };
        assert_eq!((read("t", &[2, 2])?, read("e.1", &[2])?), (vec![0., 2., 1., 3.], vec![2., 3.]));
        Ok(())
    })?;
    assert_eq!(listing(&folder), ["config.json", "model.safetensors", "notes"]);

    fs::write(folder.path().join("model.safetensors"), "mine").unwrap();
    let mesh = DeviceMesh::new(&World::solo(), [("a", 1)])?;
    assert_says(Export::new(&mesh).prepare(&folder), &["won't replace", "model.safetensors"]);
    Ok(())
}
