//! A user's own wrapper on a stock model, through the public names alone.

use std::path::Path;

use approx::assert_abs_diff_eq;
use shardwise::models::{LanguageModel, Parallelism, Pretrained};
use shardwise::prelude::*;
use shardwise::{Inner, MeshShape, Site, Style, Wrapper};

/// Scales each output feature of a layer.
#[derive(Module)]
struct Gained {
    gain: Param,
}

impl Wrapper for Gained {
    fn forward(&self, inputs: Vec<DTensor>, inner: Inner) -> Result<Vec<DTensor>> {
        inner.run(inputs)?.iter().map(|output| output.mul(self.gain.get()?)).collect()
    }
}

#[derive(Debug)]
struct Gain;

impl Style for Gain {
    fn apply(&self, site: &mut Site) -> Result<()> {
        let weight = site.param("weight")?;
        let weights = Weights::random(weight.layout().mesh(), 0).at(site.path());
        site.wrap(Gained { gain: weights.param("gain", [weight.shape()[0]], Init::Ones)? })
    }
}

const PATH: &str = "model.layers.1.mlp.down_proj.gain";

fn gained(mesh: &DeviceMesh) -> Result<(LanguageModel, Param)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cases/models/llama");
    let mut model = Pretrained::open(folder)?.load(mesh, DType::F32)?;
    parallelize_module(&mut model, mesh, &Plan::new().with("**.down_proj", Gain))?;
    model.parallelize(&Parallelism::training())?;
    let (_, gain) = model.named_parameters().into_iter().find(|(path, _)| path == PATH).unwrap();
    Ok((model, gain))
}

fn on<T: Send>(mesh: &str, body: impl Fn(&DeviceMesh) -> Result<T> + Sync) -> Result<T> {
    let shape: MeshShape = mesh.parse()?;
    Ok(launch(shape.size(), |world| body(&DeviceMesh::new(&world, &shape)?))?.remove(0))
}

/// Trains and saves. Gives the gain, and how much of it the first rank holds.
fn train(mesh: &DeviceMesh, folder: &Path) -> Result<(Vec<f32>, usize)> {
    let (model, gain) = gained(mesh)?;
    let mut optimizer = Sgd::new(model.parameters(), 0.1);
    for step in 1..4 {
        let ids =
            |shift: i64| model.batch((0..20).map(|at| (at * step + shift) % 11).collect(), [4, 5]);
        model.loss(&ids(0)?, &ids(1)?)?.backward()?;
        optimizer.step()?;
        optimizer.zero_grad();
    }
    Save::new(mesh).module("model", &model).write(folder)?;
    Ok((gain.value()?.to_vec()?, gain.layout().local_shape()[0]))
}

#[test]
fn its_parameter_is_listed_cut_trained_and_saved() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let (alone, width) = on("tp=1", |mesh| train(mesh, &folder.path().join("alone")))?;
    assert!(alone.iter().any(|gain| (gain - 1.0).abs() > 1e-3), "{alone:?} was not trained");

    let (sharded, held) = on("fsdp=3,tp=2", |mesh| train(mesh, &folder.path().join("sharded")))?;
    assert_eq!(held, width.div_ceil(3));
    assert_abs_diff_eq!(sharded[..], alone[..], epsilon = 1e-5);

    let restored = on("fsdp=5", |mesh| {
        let (model, gain) = gained(mesh)?;
        let saved = Checkpoint::open(mesh, folder.path().join("sharded"))?;
        saved.restore().module("model", &model).run()?;
        gain.value()?.to_vec::<f32>()
    })?;
    assert_eq!(restored, sharded);
    Ok(())
}
