//! Wrappers, recomputation, adapters, non-trainable parameters and copies, on one small model.

use shardwise::prelude::*;
use shardwise::{Copier, Inner, Lora, Wrapper};

use crate::support::{assert_close, on_mesh};

#[derive(Module, DeepCopy)]
pub struct Mlp {
    up: Linear,
    down: Linear,
    scope: Scope,
}

impl Mlp {
    pub fn new(weights: &Weights, width: usize, hidden: usize) -> Result<Self> {
        Ok(Self {
            up: Linear::new(weights.at("up"), width, hidden)?,
            down: Linear::new(weights.at("down"), hidden, width)?,
            scope: Scope::new(),
        })
    }

    /// Of width 5, cut on `tp`.
    pub fn sharded(mesh: &DeviceMesh) -> Result<Self> {
        let mut mlp = Self::new(&Weights::random(mesh, 0), 5, 7)?;
        let plan =
            Plan::new().with("up", ColwiseParallel::new()).with("down", RowwiseParallel::new());
        parallelize_module(&mut mlp, &mesh.submesh(["tp"])?, &plan)?;
        Ok(mlp)
    }

    pub fn forward(&self, x: &DTensor) -> Result<DTensor> {
        self.scope.run(x, |x| self.down.forward(&self.up.forward(x)?.gelu()?))
    }
}

/// The same `[3, 5]` on any mesh of one axis.
pub fn input(mesh: &DeviceMesh) -> Result<DTensor> {
    DTensor::randn([3, 5], mesh, "R", &Generator::new(mesh, 1)?)
}

#[derive(Module, DeepCopy)]
struct Gained {
    gain: Param,
}

impl Wrapper for Gained {
    fn forward(&self, inputs: Vec<DTensor>, inner: Inner) -> Result<Vec<DTensor>> {
        inner.run(inputs)?.iter().map(|output| output.mul(self.gain.get()?)).collect()
    }

    fn for_copy(&self, copier: &mut Copier) -> Result<Option<Box<dyn Wrapper>>> {
        Ok(Some(Box::new(self.copy_with(copier)?)))
    }
}

#[test]
fn a_wrapper_brings_its_parameter_and_a_copy_has_its_own() -> Result<()> {
    on_mesh("tp=3", |mesh| {
        let (mlp, x) = (Mlp::sharded(mesh)?, input(mesh)?);
        let plain = mlp.forward(&x)?;
        let gain = Weights::random(mesh, 0).at("down").param("gain", [1], Init::Constant(2.0))?;
        for module in mlp.named_modules().iter().filter(|module| module.path() == "down") {
            module.wrap(Gained { gain: gain.clone() })?;
        }
        assert!(mlp.named_parameters().iter().any(|(path, _)| path == "down.gain"));

        let copy = mlp.deep_copy()?;
        gain.set_value(&gain.value()?.neg()?)?;
        assert_close(&mlp.forward(&x)?.to_vec()?, &plain.mul(-2.0)?.to_vec()?);
        assert_close(&copy.forward(&x)?.to_vec()?, &plain.mul(2.0)?.to_vec()?);
        Ok(())
    })
}

#[test]
fn recomputation_changes_no_bit_of_a_gradient() -> Result<()> {
    let gradient = |style: Option<Recompute>| {
        on_mesh("tp=3", |mesh| {
            let (mut mlp, x) = (Mlp::sharded(mesh)?, input(mesh)?);
            if let Some(style) = style.clone() {
                parallelize_module(&mut mlp, mesh, &Plan::new().with("", style))?;
            }
            mlp.forward(&x)?.pow(2)?.sum(..)?.backward()?;
            mlp.up.parameters()[0].grad()?.unwrap().to_vec::<f32>()
        })
    };
    let wanted = gradient(None)?;
    assert_eq!(gradient(Some(Recompute::new()))?, wanted);
    assert_eq!(gradient(Some(Recompute::selective()))?, wanted);
    Ok(())
}

#[test]
fn an_adapter_trains_as_on_one_device() -> Result<()> {
    let losses = |mesh: &DeviceMesh| {
        let (mut mlp, x) = (Mlp::sharded(mesh)?, input(mesh)?);
        mlp.parameters().iter().for_each(|param| param.freeze());
        let lora = Lora::new(&Weights::random(mesh, 2), 2).alpha(4.0);
        parallelize_module(&mut mlp, mesh, &Plan::new().with("down", lora))?;
        assert!(mlp.named_parameters().iter().any(|(path, _)| path == "down.lora_B.weight"));

        let mut optimizer = Sgd::new(mlp.parameters(), 0.1);
        let step = |_| {
            let loss = mlp.forward(&x)?.pow(2)?.mean(..)?;
            loss.backward()?;
            optimizer.step()?;
            optimizer.zero_grad();
            loss.item::<f32>()
        };
        (0..4).map(step).collect::<Result<Vec<_>>>()
    };
    let wanted = on_mesh("tp=1", losses)?;
    assert!(wanted[3] < wanted[0], "{wanted:?}");
    assert_close(&on_mesh("tp=3", losses)?, &wanted);
    Ok(())
}

#[test]
fn a_non_trainable_parameter_changes_only_when_it_is_set() -> Result<()> {
    on_mesh("dp=3", |mesh| {
        let mean = Weights::random(mesh, 0).non_trainable("mean", [2], DType::F32, Init::Zeros)?;
        let x = DTensor::from_vec(vec![1_f32, 2., 3., 6.], [2, 2], mesh, "S(0)")?;
        mean.set_value(&x.mean(0)?)?;

        let gain = Weights::random(mesh, 0).param("gain", [2], Init::Ones)?;
        mean.get()?.mul(gain.get()?)?.sum(..)?.backward()?;
        Sgd::new([mean.clone(), gain.clone()], 0.5).step()?;
        assert!(!mean.is_trainable() && mean.grad()?.is_none());
        assert_close(&mean.value()?.to_vec()?, &[2., 4.]);
        assert_close(&gain.value()?.to_vec()?, &[0., -1.]);
        Ok(())
    })
}
