//! The order of a module's wrappers, what they may own, and mixed precision as one of them.

use std::sync::{Arc, Mutex};

use shardwise_dtensor::{DTensor, Placement};
use shardwise_parallel::{
    FullyShard, Inner, LayerKind, Level, Linear, MixedPrecision, Module, Param, Plan,
    PrepareModuleInput, Scope, Wrapper, fully_shard, parallelize_module, replicate,
};
use shardwise_tensor::{DType, Result};

use crate::toy::*;

/// Notes its name on the way in, and in capitals on the way out.
#[derive(Module)]
struct Noting(#[module(skip)] (char, Level, Arc<Mutex<String>>));

impl Wrapper for Noting {
    fn forward(&self, inputs: Vec<DTensor>, inner: Inner) -> Result<Vec<DTensor>> {
        let (name, _, notes) = &self.0;
        notes.lock().unwrap().push(*name);
        inner.run(inputs).inspect(|_| notes.lock().unwrap().push(name.to_ascii_uppercase()))
    }

    fn level(&self) -> Level {
        self.0.1
    }
}

/// Adds `side` of the input to the output, or with no layer, gives no output at all.
#[derive(Module)]
struct Beside {
    side: Option<Arc<Linear>>,
}

impl Wrapper for Beside {
    fn forward(&self, inputs: Vec<DTensor>, inner: Inner) -> Result<Vec<DTensor>> {
        let Some(side) = &self.side else { return Ok(Vec::new()) };
        let added = side.forward(&inputs[0])?;
        Ok(vec![inner.run(inputs)?[0].add(added)?])
    }
}

#[test]
fn levels_decide_the_order_and_then_the_time_of_adding() -> Result<()> {
    use Level::*;
    let (mesh, notes) = (fake("tp=1")?, Arc::<Mutex<String>>::default());
    let layer = row(&[1.], &mesh)?;
    let levels = [Body, Inputs, Parameters, Inputs, Outputs, Outputs, Caller, Body];
    for (name, level) in ('a'..).zip(levels) {
        layer.named_modules()[0].wrap(Noting((name, level, notes.clone())))?;
    }
    layer.forward(&matrix(&[1.], [1, 1], &mesh)?)?;
    assert_eq!(*notes.lock().unwrap(), "cgfebdhaAHDBEFGC");
    Ok(())
}

#[test]
fn modules_are_listed_by_path_with_those_of_their_wrappers() -> Result<()> {
    let mesh = fake("tp=1")?;
    let layers = [row(&[1.], &mesh)?, row(&[2.], &mesh)?];
    layers.named_modules()[2].wrap(Beside { side: Some(row(&[3.], &mesh)?.into()) })?;
    let modules = layers.named_modules();
    let listed: Vec<_> =
        modules.iter().map(|m| (m.path(), m.kind(), m.named_parameters().len())).collect();
    let linear = Some(LayerKind::Linear);
    assert_eq!(listed, [("", None, 3), ("0", linear, 1), ("1", linear, 2), ("1.side", linear, 1)]);
    assert_eq!(layers.named_parameters()[2].0, "1.side.weight");
    Ok(())
}

#[test]
fn a_term_that_a_wrapper_adds_shares_the_layers_reduction() -> Result<()> {
    on("tp=3", |mesh| {
        let mut layers = [column(&[1., 2.], mesh)?, row(&[3., 4.], mesh)?];
        parallelize_module(&mut layers, mesh, &colwise_then_rowwise())?;
        let side = row(&[10., 100.], mesh)?;
        side.weight().place([("tp", shardwise_dtensor::Placement::shard(1))])?;
        layers.named_modules()[2].wrap(Beside { side: Some(side.into()) })?;
        let (y, log) = mesh.world().record(|| chain(&layers, &matrix(&[1.], [1, 1], mesh)?))?;
        assert_eq!((values(&y)?, counts(&log).as_str()), (vec![221.], "1 all_reduce"));
        Ok(())
    })
    .map(drop)
}

#[test]
fn a_wrapper_that_does_not_fit_is_refused() -> Result<()> {
    let mesh = fake("tp=1")?;
    let (layers, beside) =
        ([row(&[1.], &mesh)?], || row(&[1.], &mesh).map(|l| Beside { side: Some(l.into()) }));
    let modules = layers.named_modules();
    assert_refused(modules[0].wrap(beside()?), "has no Scope");
    modules[1].wrap(beside()?)?;
    assert_refused(modules[1].wrap(beside()?), "has a parameter \"side.weight\" already");
    modules[1].wrap(Beside { side: None })?;
    assert_refused(
        chain(&layers, &matrix(&[1.], [1, 1], &mesh)?),
        "gave 0 outputs, but its scope has 1",
    );
    Ok(())
}

fn in_bf16() -> Plan {
    Plan::new().with("", MixedPrecision::new(DType::BF16))
}

#[test]
fn mixed_precision_gives_the_same_before_and_after_data_parallelism() -> Result<()> {
    let gradients_after = |spread: &(dyn Fn(&mut Toy) -> Result<()> + Sync)| {
        let step = |mesh: &_| {
            let mut toy = Toy::new(mesh)?;
            spread(&mut toy)?;
            toy.loss(0)?.backward()?;
            assert!(
                toy.parameters().iter().all(|p| p.grad().unwrap().unwrap().dtype() == DType::F32)
            );
            gradients(&toy)
        };
        on("dp=3", step).map(|mut ranks| ranks.remove(0))
    };
    let mix = |toy: &mut Toy| parallelize_module(toy, &toy.mesh(), &in_bf16());
    let shard = |toy: &mut Toy, options| fully_shard(toy, &toy.mesh(), &options).map(drop);
    let plain = gradients_after(&mix)?;
    assert_ne!(plain, gradients_after(&|_| Ok(()))?);
    assert_close(
        &gradients_after(&|toy| replicate(toy, &toy.mesh()).and_then(|_| mix(toy)))?,
        &plain,
    );
    assert_close(
        &gradients_after(&|toy| mix(toy).and_then(|()| shard(toy, FullyShard::new())))?,
        &plain,
    );
    assert_close(
        &gradients_after(&|toy| shard(toy, FullyShard::new()).and_then(|()| mix(toy)))?,
        &plain,
    );
    assert_close(
        &gradients_after(&|toy| shard(toy, FullyShard::new().compute_dtype(DType::BF16)))?,
        &plain,
    );
    Ok(())
}

#[test]
fn mixed_precision_keeps_no_cast_for_backward_and_the_inner_style_decides() -> Result<()> {
    let mesh = fake("tp=1")?;
    let mut toy = Toy::sized(&mesh, 4, 256, 256)?;
    let plan = Plan::new().with("norm", MixedPrecision::new(DType::F64)).with_plan("", &in_bf16());
    parallelize_module(&mut toy, &mesh, &plan)?;
    let dtype = |param: &Param| param.get().map(|value| value.dtype());
    assert_eq!([dtype(toy.norm.weight())?, dtype(toy.head.weight())?], [DType::F64, DType::BF16]);

    toy.materialize()?;
    let before = mesh.world().memory().live();
    let loss = toy.loss(0)?;
    assert!(mesh.world().memory().live() - before < 2 * 256 * 256 * 2);
    loss.backward()?;
    let integers = Plan::new().with("", MixedPrecision::new(DType::I64));
    assert_refused(parallelize_module(&mut toy, &mesh, &integers), "must be a float");
    Ok(())
}

#[test]
fn a_wrapper_that_holds_its_own_module_is_refused() -> Result<()> {
    let layer = Arc::new(column(&[1.0], &fake("tp=1")?)?);
    assert!(layer.named_modules()[0].wrap(Beside { side: Some(layer.clone()) }).is_err());
    assert_eq!(layer.parameters().len(), 1);
    Ok(())
}

#[test]
fn a_shared_module_is_listed_and_so_wrapped_once() -> Result<()> {
    let (mesh, notes) = (fake("tp=1")?, Arc::<Mutex<String>>::default());
    let layers = Vec::from_iter(std::iter::repeat_n(Arc::new(column(&[1.0], &mesh)?), 3));
    for module in layers.named_modules().iter().filter(|module| module.kind().is_some()) {
        module.wrap(Noting(('a', Level::Body, notes.clone())))?;
    }
    layers[0].forward(&matrix(&[1.0], [1, 1], &mesh)?)?;
    assert_eq!(*notes.lock().unwrap(), "aA");
    Ok(())
}

#[test]
fn the_precision_of_an_inner_module_holds_in_whichever_order_they_are_chosen() -> Result<()> {
    let mesh = fake("tp=1")?;
    let plans = [("blocks.1", DType::F32), ("", DType::BF16)]
        .map(|(path, dtype)| Plan::new().with(path, MixedPrecision::new(dtype)));
    for order in [[0, 1], [1, 0]] {
        let mut toy = Toy::new(&mesh)?;
        order.iter().try_for_each(|&at| parallelize_module(&mut toy, &mesh, &plans[at]))?;
        let used = |layer: &Linear| layer.weight().get().map(|weight| weight.dtype());
        assert_eq!([used(&toy.blocks[0].up)?, used(&toy.blocks[1].up)?], [DType::BF16, DType::F32]);
    }
    Ok(())
}

#[test]
fn a_style_on_a_module_that_skips_its_scope_is_an_error() -> Result<()> {
    #[derive(Module)]
    struct Careless {
        layer: Linear,
        scope: Scope,
    }
    let mesh = fake("tp=2")?;
    let mut model = Careless { layer: column(&[1.0], &mesh)?, scope: Scope::new() };
    parallelize_module(
        &mut model,
        &mesh,
        &Plan::new().with("", PrepareModuleInput::new([Some(Placement::shard(0))])),
    )?;
    assert_refused(model.layer.forward(&matrix(&[1.0], [1, 1], &mesh)?), "scope");
    Ok(())
}
