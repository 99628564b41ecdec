//! What ranks give to a save, a restore or an export: odd values, ties, orders and submeshes.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use serde_json::{Value, json};
use shardwise_dtensor::{DTensor, Layout};
use shardwise_mesh::{DeviceMesh, World};
use shardwise_parallel::{AdamW, Checkpoint, Export, Init, Optimizer, Param, Save, Weights};
use shardwise_tensor::{Result, Tensor};
use tempfile::tempdir;

use crate::checkpoint::{assert_says, counting, on_mesh};

fn exported(folder: &Path, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
    let mesh = DeviceMesh::new(&World::solo(), [("a", 1)])?;
    let weights = Weights::safetensors(&mesh, [folder.join("model.safetensors")])?;
    weights.param(name, shape, Init::Zeros)?.value()?.to_vec()
}

#[test]
fn infinities_and_nan_among_values_come_back() -> Result<()> {
    type Odd = (Vec<f64>, Option<f32>, Option<f32>, Result<f32, String>, u64, i64, String);
    let floats = vec![f64::INFINITY, f64::NEG_INFINITY, f64::NAN, -0.0, 1.0, 0.1, 1e300, 5e-324];
    let text = "NaN \"'\\\n\u{2028}\0".into();
    let odd: Odd = (floats, Some(f32::INFINITY), None, Ok(0.1), u64::MAX, i64::MIN, text);
    let (folder, lookalike) = (tempdir().unwrap(), json!({"$json5": "1"}));
    on_mesh("a=3", |mesh| {
        let by_step: HashMap<u64, f64> = (0..20).map(|step| (step, 1.0 / step as f64)).collect();
        let save = Save::new(mesh).value("best", &f64::INFINITY).value("odd", &odd);
        save.value("by_step", &by_step).value("lookalike", &lookalike).write(&folder)?;
        let saved = Checkpoint::open(mesh, &folder)?;
        assert_eq!(saved.value::<f64>("best")?, f64::INFINITY);
        assert_eq!(format!("{:?}", saved.value::<Odd>("odd")?), format!("{odd:?}"));
        assert_eq!(saved.value::<HashMap<u64, f64>>("by_step")?, by_step);
        assert_eq!(saved.value::<Value>("lookalike")?, lookalike);
        let unlike = [f64::NAN, f64::INFINITY][mesh.world().rank() % 2];
        assert_says(Save::new(mesh).value("best", &unlike).write(&folder), &["\"best\"", "NaN"]);
        Ok(())
    })
    .map(drop)
}

#[test]
fn replicas_that_differ_are_not_saved() -> Result<()> {
    let folder = tempdir().unwrap();
    on_mesh("a=2,b=2", |mesh| {
        let own = Tensor::from_slice(&[f32::from(mesh.world().rank() == 3)], &[1])?;
        let x = DTensor::from_pieces(&Layout::new([2], mesh, "R,S(0)")?, own.dtype(), |_| Ok(own))?;
        assert_says(Save::new(mesh).tensor("x", &x).write(&folder), &["ranks 1 and 3", "\"x\""]);
        Ok(())
    })
    .map(drop)
}

#[test]
fn two_stored_tensors_go_into_one_tied_parameter_only_if_they_are_equal() -> Result<()> {
    let folder = tempdir().unwrap();
    on_mesh("a=3", |mesh| {
        let param = |start| counting(start, &[2], mesh, "S(0)").map(|x| Param::new("w", &x));
        let (tied, other) = (param(7)?, param(0)?);
        let save = |b: &Param| Save::new(mesh).module("a", &other).module("b", b).write(&folder);
        let load = || {
            let saved = Checkpoint::open(mesh, &folder)?;
            saved.restore().module("a", &tied).module("b", &tied).run()
        };
        save(&param(1)?)?;
        assert_says(load(), &["\"a\" and \"b\" are one parameter"]);
        assert_eq!(tied.value()?.to_vec::<f32>()?, [7.0, 8.0]);
        save(&other)?;
        load()?;
        assert_eq!(tied.value()?.to_vec::<f32>()?, [0.0, 1.0]);

        Save::new(mesh).module("m", &[other, param(1)?]).write(&folder)?;
        let saved = Checkpoint::open(mesh, &folder)?;
        assert_says(saved.restore().module("m", &[tied.clone(), tied]).run(), &["\"m.1\""]);
        Ok(())
    })
    .map(drop)
}

#[test]
fn ranks_may_save_and_restore_shared_modules_in_any_order() -> Result<()> {
    let folder = tempdir().unwrap();
    on_mesh("a=2", |mesh| {
        let (tied, mut names) = (Param::new("w", &counting(0, &[3], mesh, "S(0)")?), ["a", "b"]);
        let [mut adamw, mut resumed] = [(); 2].map(|()| AdamW::new([tied.clone()], 0.1));
        tied.set_grad(&tied.value()?)?;
        adamw.step()?;
        names.rotate_left(mesh.world().rank());
        let save = Save::new(mesh).module(names[0], &tied).module(names[1], &tied);
        save.optimizer("o", &adamw).write(&folder)?;
        let saved = Checkpoint::open(mesh, &folder)?;
        let restore = saved.restore().module(names[1], &tied).module(names[0], &tied);
        restore.optimizer("o", &mut resumed).run()?;
        let mean = |adamw: &AdamW| adamw.state(&tied)?.tensors["exp_avg"].to_vec::<f32>();
        assert_eq!(mean(&resumed)?, mean(&adamw)?);
        Ok(())
    })
    .map(drop)
}

#[test]
fn an_export_goes_by_name_and_refuses_lists_that_differ() -> Result<()> {
    let folder = tempdir().unwrap();
    on_mesh("a=3", |mesh| {
        let (rank, mut listed) = (mesh.world().rank(), [("a", 0), ("b", 10), ("c", 20)]);
        let export = |listed: &[(&str, usize)]| {
            let add = |export: Export, &(name, start): &(&str, usize)| {
                counting(start, &[4], mesh, "S(0)").map(|x| export.tensor(name, &x))
            };
            listed.iter().try_fold(Export::new(mesh), add)?.write(&folder)
        };
        assert_says(export(&listed[..3 - rank / 2]), &["rank 0 exports \"c\"", "rank 2 does not"]);
        assert_says(export(&listed[..2 + rank / 2]), &["rank 2 exports \"c\"", "rank 0 does not"]);
        listed.rotate_left(rank);
        export(&listed)
    })?;
    assert_eq!(exported(folder.path(), "b", &[4])?, [10.0, 11.0, 12.0, 13.0]);
    Ok(())
}

#[test]
fn an_export_gathers_from_any_layout_and_mesh() -> Result<()> {
    let folder = tempdir().unwrap();
    let layouts = ["R,R", "S(1),S(0)", "R,S(1,groups=2)", "P(sum),S(1)", "P(sum),R", "R,P(max)"];
    on_mesh("a=2,b=3", |mesh| {
        let mut all = BTreeMap::new();
        for layout in layouts {
            all.insert(layout, counting(0, &[2, 4], mesh, layout)?);
        }
        let apart = DeviceMesh::with_ranks(mesh.world(), [("x", 2)], [4, 1])?;
        all.insert("apart", counting(0, &[2, 4], &apart, "S(1)")?);
        all.insert("slice", counting(0, &[2, 4], &mesh.submesh(["a"])?, "S(1)")?);
        let export = all.iter().fold(Export::new(mesh), |all, (name, x)| all.tensor(name, x));
        export.tensor("scalar", &all["S(1),S(0)"].sum(..)?).write(&folder)
    })?;
    for name in layouts.into_iter().chain(["apart", "slice"]) {
        assert_eq!(exported(folder.path(), name, &[2, 4])?, [0., 1., 2., 3., 4., 5., 6., 7.]);
    }
    assert_eq!(exported(folder.path(), "scalar", &[])?, [28.0]);
    Ok(())
}

#[test]
fn one_replica_saves_and_exports_without_the_others() -> Result<()> {
    for replica in 0..2 {
        let [saved, out] = [(); 2].map(|()| tempdir().unwrap());
        on_mesh("dp=2,tp=3", |mesh| {
            let tp = mesh.submesh(["tp"])?;
            let (x, y) = (counting(0, &[4], &tp, "S(0)")?, counting(4, &[2], mesh, "R,S(0)")?);
            let cut = counting(0, &[4], mesh, "S(0),R")?;
            if mesh.world().rank() / 3 != replica {
                return Ok(());
            }
            assert_says(Export::new(&tp).tensor("z", &cut).write(&out), &["\"z\"", "outside"]);
            assert_says(Save::new(&tp).tensor("z", &cut).write(&saved), &["\"z\"", "2 of its 4"]);
            Export::new(&tp).tensor("x", &x).tensor("y", &y).write(&out)?;
            Save::new(&tp).tensor("x", &x).tensor("y", &y).write(&saved)?;
            let mut loaded = DTensor::zeros([2], &tp, "R")?;
            Checkpoint::open(&tp, &saved)?.restore().tensor("y", &mut loaded).run()?;
            assert_eq!(loaded.to_vec::<f32>()?, [4.0, 5.0]);
            Ok(())
        })?;
        assert_eq!(exported(out.path(), "x", &[4])?, [0.0, 1.0, 2.0, 3.0]);
        assert_eq!(exported(out.path(), "y", &[2])?, [4.0, 5.0]);
    }
    Ok(())
}
