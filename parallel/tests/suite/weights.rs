//! Parameters from seeds and from safetensors files.

use std::fs;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use shardwise_dtensor::Placement;
use shardwise_mesh::DeviceMesh;
use shardwise_parallel::{Init, Module, Param, Weights};
use shardwise_tensor::{DType, ErrorKind, Result};

use crate::toy::*;

/// Writes a file with one f32 tensor, whose elements count up from 0.
fn write(folder: &Path, file: &str, name: &str, shape: &[usize]) -> PathBuf {
    let elements = (0..shape.iter().product::<usize>()).map(|at| at as f32);
    let bytes: Vec<u8> = elements.flat_map(f32::to_le_bytes).collect();
    let view = TensorView::new(Dtype::F32, shape.to_vec(), &bytes).unwrap();
    let path = folder.join(file);
    fs::write(&path, safetensors::serialize([(name, view)], None).unwrap()).unwrap();
    path
}

fn placed(param: Param, mesh: &DeviceMesh, layout: &str) -> Result<Param> {
    param.place(mesh.names().iter().zip(Placement::parse_list(layout)?)).map(|()| param)
}

const LAYOUTS: [&str; 5] =
    ["R,R", "S(0),S(0)", "S(1),S(0)", "S(1,after=b),S(1)", "S(1,unit=2),S(0,groups=3)"];

#[test]
fn random_weights_depend_on_seed_and_path_but_not_on_the_layout() -> Result<()> {
    let draw = |mesh: &DeviceMesh, seed, name, layout| {
        let init = Init::Normal { mean: 0.0, std: 1.0 };
        let param = Weights::random(mesh, seed).param(name, [9, 4], init)?;
        values(&placed(param, mesh, layout)?.value()?)
    };
    let one = fake("a=1,b=1")?;
    let wanted = draw(&one, 0, "w", "R,R")?;
    assert!(wanted != draw(&one, 1, "w", "R,R")? && wanted != draw(&one, 0, "v", "R,R")?);
    for layout in LAYOUTS {
        // All ranks take the first one's seed.
        let drawn = on("a=3,b=2", |mesh| draw(mesh, mesh.world().rank() as u64, "w", layout))?;
        assert!(drawn.iter().all(|values| *values == wanted), "{layout}");
    }
    Ok(())
}

#[test]
fn each_rank_reads_its_piece_in_any_layout_dtype_and_order() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    for [rows, columns] in [[9, 4], [3, 2], [6, 2200]] {
        let files = [
            write(folder.path(), "1.safetensors", "net.plain", &[rows, columns]),
            write(folder.path(), "2.safetensors", "net.turned", &[columns, rows]),
        ];
        let all = 0..rows * columns;
        let plain: Vec<_> = all.clone().map(|at| at as f32).collect();
        let turned: Vec<_> = all.map(|at| (at % columns * rows + at / columns) as f32).collect();
        on("a=3,b=2", |mesh| {
            let weights = Weights::safetensors(mesh, &files)?.renamed(|path| format!("net.{path}"));
            for (weights, name, wanted) in [
                (weights.clone(), "plain", &plain),
                (weights.dtype(DType::F64), "plain", &plain),
                (weights.transposed(), "turned", &turned),
            ] {
                for layout in LAYOUTS {
                    let param = weights.param(name, [rows, columns], Init::Zeros)?;
                    assert_eq!(values(&placed(param, mesh, layout)?.value()?)?, *wanted);
                }
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn no_rank_ever_holds_a_whole_weight() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let (file, mesh) = (write(folder.path(), "w.safetensors", "w", &[64, 64]), fake("tp=8")?);
    let memory = mesh.world().memory();
    for weights in [Weights::safetensors(&mesh, [file])?, Weights::random(&mesh, 0)] {
        let param = weights.param("w", [64, 64], Init::Uniform { low: 0.0, high: 1.0 })?;
        memory.reset_peak();
        placed(param, &mesh, "S(1)")?.materialize()?;
        assert_eq!(memory.peak(), 64 * 8 * 4);
    }
    Ok(())
}

#[test]
fn a_damaged_or_missing_file_is_refused_by_name() -> Result<()> {
    let (folder, mesh) = (tempfile::tempdir().unwrap(), fake("tp=2")?);
    let path = write(folder.path(), "w.safetensors", "w", &[2, 3]);
    let (sound, open) = (fs::read(&path).unwrap(), || Weights::safetensors(&mesh, [&path]));
    assert_refused(Weights::safetensors(&mesh, [&path, &path]), "\"w\" is stored twice");
    for length in 0..sound.len() {
        fs::write(&path, &sound[..length]).unwrap();
        assert_refused(open(), "w.safetensors is truncated");
    }
    for (bytes, words) in [
        ([&sound[..], b"\n"].concat(), "is too long"),
        ([&sound[..8], b"[", &sound[9..]].concat(), "has a malformed safetensors header"),
        (b"version https://git-lfs".to_vec(), "is not a safetensors file"),
    ] {
        fs::write(&path, bytes).unwrap();
        assert_refused(open(), words);
    }
    fs::remove_file(&path).unwrap();
    assert_eq!(open().unwrap_err().kind(), ErrorKind::Io);
    assert_refused(open(), "w.safetensors");
    assert_refused(Weights::safetensors(&mesh, [folder.path()]), "not a file");
    assert_refused(Weights::safetensors(&mesh, [""; 0]), "no safetensors file");
    Ok(())
}

#[test]
fn an_entry_that_does_not_fit_the_model_is_refused_by_name() -> Result<()> {
    let (folder, mesh) = (tempfile::tempdir().unwrap(), fake("tp=2")?);
    let path = write(folder.path(), "w.safetensors", "up.weight", &[2, 3]);
    let weights = Weights::safetensors(&mesh, [&path])?.at("up");
    let param = |weights: &Weights, name, shape| weights.param(name, shape, Init::Zeros);
    assert_refused(param(&weights, "weights", [2, 3]), "the nearest is \"up.weight\"");
    assert_refused(param(&weights, "weight", [3, 2]), "shape [2, 3], but the model needs [3, 2]");
    assert_refused(param(&weights.dtype(DType::I64), "weight", [2, 3]), "can't be read as i64");

    let unread = param(&weights, "weight", [2, 3])?;
    write(folder.path(), "w.safetensors", "up.weight", &[2, 2]);
    assert_refused(unread.value(), "has changed since its header was read");
    Ok(())
}
