//! Parameters that are saved, but neither trained nor rounded.

use shardwise_dtensor::{DTensor, Generator, compile};
use shardwise_mesh::DeviceMesh;
use shardwise_parallel::*;
use shardwise_tensor::{DType, Tensor};

use crate::toy::*;

/// No half-precision float is near it.
const START: f32 = 1.001;

/// A layer whose inputs are centred on their running mean.
#[derive(DeepCopy, Module)]
struct Centred {
    mean: Param,
    seen: Param,
    layer: Linear,
    scope: Scope,
}

impl Centred {
    fn new(weights: &Weights) -> Result<Self> {
        Ok(Self {
            mean: weights.non_trainable("mean", [4], DType::F32, Init::Constant(START.into()))?,
            seen: weights.non_trainable("seen", [], DType::I64, Init::Zeros)?,
            layer: Linear::new(weights.at("layer"), 4, 2)?,
            scope: Scope::new(),
        })
    }

    fn step(&self, sgd: &mut Sgd, x: &DTensor) -> Result<()> {
        let y = self.scope.run(x, |x| {
            let centred = x.sub(self.mean.get()?)?;
            self.mean.set_value(&self.mean.get()?.mul(0.9)?.add(x.mean(0)?.mul(0.1)?)?)?;
            self.seen.set_value(&self.seen.get()?.add(1)?)?;
            self.layer.forward(&centred.tanh()?)
        })?;
        y.pow(2)?.mean(..)?.backward()?;
        sgd.clip_and_step(1.0)?;
        sgd.zero_grad();
        Ok(())
    }

    fn stored(&self) -> Result<Vec<Vec<f32>>> {
        self.parameters().iter().map(|param| values(&param.value()?)).collect()
    }
}

fn spread(model: &mut Centred, mesh: &DeviceMesh) -> Result<()> {
    match mesh.axis("fsdp") {
        Ok(_) => fully_shard(model, mesh, &FullyShard::new()).map(drop),
        Err(_) => replicate(model, mesh).map(drop),
    }
}

#[test]
fn a_running_mean_is_that_of_one_device_also_when_recomputed_and_replayed() -> Result<()> {
    let run = |mesh: &DeviceMesh, is_recomputed: bool, is_compiled: bool| {
        let mut model = Centred::new(&Weights::random(mesh, 0))?;
        if is_recomputed {
            let plan = Plan::new().with("", shardwise_parallel::Recompute::new());
            parallelize_module(&mut model, mesh, &plan)?;
        }
        spread(&mut model, mesh)?;
        let (mut sgd, noise) = (Sgd::new(model.parameters(), 0.1), Generator::new(mesh, 1)?);
        let mut step = compile(mesh, |sgd: &mut Sgd, [x]| model.step(sgd, x).map(|()| []));
        for _ in 0..6 {
            let x = DTensor::randn([4, 4], mesh, "S(0)", &noise)?;
            match is_compiled {
                true => step.run(&mut sgd, [&x]).map(|[]| ())?,
                false => model.step(&mut sgd, &x)?,
            }
        }
        assert_eq!(step.replays() > 0, is_compiled, "{:?}", step.eager_because());
        assert_eq!(model.mean.layout().local_shape(), [4]);
        model.stored()
    };
    let wanted = on("dp=1", |mesh| run(mesh, false, false))?.remove(0);
    assert!(wanted[0].iter().all(|mean| *mean < 0.9) && wanted[1] == [6.0], "{wanted:?}");
    for mesh in ["dp=3", "fsdp=5", "fsdp=7"] {
        for (is_recomputed, is_compiled) in itertools::iproduct!([false, true], [false, true]) {
            let all = on(mesh, |mesh| run(mesh, is_recomputed, is_compiled))?;
            all.iter().for_each(|got| assert_close(got, &wanted));
        }
    }
    Ok(())
}

#[test]
fn it_is_neither_rounded_nor_trained() -> Result<()> {
    on("fsdp=3", |mesh| {
        let mut model = Centred::new(&Weights::random(mesh, 0).dtype(DType::BF16))?;
        parallelize_module(
            &mut model,
            mesh,
            &Plan::new().with("", MixedPrecision::new(DType::F16)),
        )?;
        fully_shard(&mut model, mesh, &FullyShard::new().compute_dtype(DType::F16))?;
        for model in [model.deep_copy()?, model] {
            model.parameters().iter().for_each(Param::unfreeze);
            let (mean, weight) = (model.mean.get()?, model.layer.weight().get()?);
            assert_eq!((mean.dtype(), weight.dtype()), (DType::F32, DType::F16));
            assert!(weight.is_tracked() && !mean.is_tracked());
            assert_eq!(values(&mean)?, [START; 4]);
        }
        Ok(())
    })
    .map(drop)
}

#[test]
fn it_is_saved_exported_and_loaded_on_another_mesh() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let [saved, exported] = ["saved", "exported"].map(|name| folder.path().join(name));
    let trained = on("fsdp=3", |mesh| {
        let mut model = Centred::new(&Weights::random(mesh, 0))?;
        spread(&mut model, mesh)?;
        let mut sgd = Sgd::new(model.parameters(), 0.1).momentum(0.9);
        model.step(&mut sgd, &DTensor::ones([4, 4], mesh, "S(0)")?)?;
        Save::new(mesh).module("model", &model).optimizer("sgd", &sgd).write(&saved)?;
        let mut export = Export::new(mesh);
        for (path, param) in model.named_parameters() {
            export = export.tensor(&path, &param.value()?);
        }
        export.write(&exported)?;
        model.stored()
    })?
    .remove(0);
    on("dp=5", |mesh| {
        let model = Centred::new(&Weights::random(mesh, 1))?;
        let mut sgd = Sgd::new(model.parameters(), 0.1).momentum(0.9);
        let checkpoint = Checkpoint::open(mesh, &saved)?;
        checkpoint.restore().module("model", &model).optimizer("sgd", &mut sgd).run()?;
        assert_eq!(model.stored()?, trained);

        let files = Weights::safetensors(mesh, [exported.join("model.safetensors")])?;
        let half = Centred::new(&files.dtype(DType::BF16))?.stored()?;
        assert_eq!(half[..2], trained[..2]);
        assert_ne!(half[2], trained[2]);
        Ok(())
    })
    .map(drop)
}

#[test]
fn replicas_start_from_the_first_one() -> Result<()> {
    for mesh in ["dp=3", "fsdp=3"] {
        on(mesh, |mesh| {
            let mut model = Centred::new(&Weights::random(mesh, 0))?;
            let own = Tensor::from_vec(vec![mesh.world().rank() as f32 + 2.0; 4], &[4])?;
            model.mean = Param::non_trainable("mean", &DTensor::from_whole(&own, mesh, "R")?);
            spread(&mut model, mesh)?;
            assert_eq!(values(&model.mean.get()?)?, [2.0; 4]);
            check_replicas(&model)
        })?;
    }
    Ok(())
}
