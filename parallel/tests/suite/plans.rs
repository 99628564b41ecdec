//! Applying a plan: its keys, parameters' identity, users' styles, refusals and recordings.

use shardwise_dtensor::{DTensor, Placement};
use shardwise_parallel::{
    ColwiseParallel, Embedding, Init, LayerNorm, Linear, Module, Optimizer, Param, Plan,
    PrepareModuleInput, PrepareModuleOutput, RowwiseParallel, Scope, SequenceParallel, Sgd, Site,
    Style, Weights, parallelize_module,
};
use shardwise_tensor::context::Phase;
use shardwise_tensor::{ErrorKind, Result};

use crate::toy::*;

fn cut_paths(module: &impl Module) -> Vec<String> {
    let cut = module.named_parameters().into_iter().filter(|(_, p)| !p.layout().is_replicated());
    cut.map(|(path, _)| path).collect()
}

#[test]
fn wildcards_match_within_a_segment_or_across_them() -> Result<()> {
    let mesh = fake("tp=2")?;
    for (key, wanted) in [
        ("blocks.1.down", &["blocks.1.down.weight"][..]),
        ("blocks.*.d*n", &["blocks.0.down.weight", "blocks.1.down.weight"]),
        ("**.0.up", &["blocks.0.up.weight"]),
        ("**.embed", &["embed.weight"]),
    ] {
        let mut toy = Toy::sized(&mesh, 2, 4, 4)?;
        parallelize_module(&mut toy, &mesh, &Plan::new().with(key, RowwiseParallel::new()))?;
        assert_eq!(cut_paths(&toy), wanted);
    }
    Ok(())
}

#[test]
fn a_plan_that_is_refused_says_why_and_changes_nothing() -> Result<()> {
    let mesh = fake("tp=2")?;
    let (mut toy, colwise) = (Toy::new(&mesh)?, ColwiseParallel::new);
    let sound = || Plan::new().with("blocks.0.down", RowwiseParallel::new());
    for (plan, words) in [
        (sound().with("blocks.*.upp", colwise()), "did you mean \"blocks.*.up\""),
        (sound().with("0.up", colwise()), "did you mean \"blocks.0.up\""),
        (sound().with("norm", colwise()), "norm: ColwiseParallel is for a Linear or an Embedding"),
        (sound().with("blocks", PrepareModuleOutput::new([None])), "add a field `scope: Scope`"),
        (sound().with("head", colwise().unit(2)), "is not a multiple of"),
        (sound().with("head", colwise().groups(0)), "is not a multiple of"),
        (sound().with("head", colwise().axes(["pt"])), "\"pt\""),
        (sound().with("embed", colwise()).with("head", colwise()), "is one parameter"),
        (sound().with("norm", ByRows), "it has no parameter \"table\""),
    ] {
        assert_refused(parallelize_module(&mut toy, &mesh, &plan), words);
    }
    assert_refused(parallelize_module(&mut toy, &fake("dp=2")?, &sound()), "is not a slice");
    assert!(cut_paths(&toy).is_empty());
    assert_eq!(mesh.world().record(|| toy.loss(0))?.1.total(), 0);
    Ok(())
}

#[test]
fn a_style_that_does_not_fit_the_call_names_the_module() -> Result<()> {
    let mesh = fake("tp=2")?;
    for (plan, words) in [
        (
            Plan::new().with("norm", PrepareModuleInput::new([None, None])),
            "norm: its style is for 2",
        ),
        (Plan::new().with("norm", SequenceParallel::new().dim(3)), "norm: dim 3 is out of range"),
    ] {
        let mut toy = Toy::new(&mesh)?;
        parallelize_module(&mut toy, &mesh, &plan)?;
        assert_refused(toy.loss(0), words);
    }
    Ok(())
}

#[derive(Module)]
struct Tied(Embedding, Linear);

#[test]
fn tied_weights_stay_one_parameter() -> Result<()> {
    on("tp=2", |mesh| {
        let head = column(&[1.0, 2.0], mesh)?;
        let mut model = Tied(Embedding::from_param("", head.weight().clone())?, head);
        let plan = Plan::new().with("0", RowwiseParallel::new()).with("1", ColwiseParallel::new());
        parallelize_module(&mut model, mesh, &plan)?;
        let hidden = model.0.forward(&DTensor::arange(0..1, mesh, "R")?)?;
        model.1.forward(&hidden)?.sum(..)?.backward()?;
        Sgd::new(model.parameters(), 0.1).step()?;
        let stored = model.parameters().into_iter().map(|param| values(&param.value()?));
        assert_close(&stored.collect::<Result<Vec<_>>>()?, &[vec![0.6, 1.9]]);
        Ok(())
    })
    .map(drop)
}

#[test]
fn an_earlier_optimizer_and_frozen_flags_survive() -> Result<()> {
    on("tp=2", |mesh| {
        let mut layers = [column(&[1.0, 2.0], mesh)?, row(&[3.0, 4.0], mesh)?];
        let mut optimizer = Sgd::new(layers.parameters(), 0.1);
        parallelize_module(&mut layers, mesh, &colwise_then_rowwise())?;
        chain(&layers, &matrix(&[1.0], [1, 1], mesh)?)?.backward()?;
        optimizer.step()?;
        assert_close(&[values(&layers[0].weight().value()?)?], &[vec![0.7, 1.6]]);

        let mut norm = LayerNorm::new(Weights::random(mesh, 0), 2, 1e-5)?;
        norm.weight().freeze();
        parallelize_module(&mut norm, mesh, &Plan::new().with("", SequenceParallel::new()))?;
        norm.forward(&DTensor::ones([1, 3, 2], mesh, "R")?)?.sum(..)?.backward()?;
        assert_eq!(gradients(&norm)?, [vec![], vec![3.0, 3.0]]);
        Ok(())
    })
    .map(drop)
}

#[derive(Module)]
struct Lookup {
    table: Param,
    scope: Scope,
}

#[derive(Debug)]
struct ByRows;

impl Style for ByRows {
    fn apply(&self, site: &mut Site) -> Result<()> {
        site.place(&site.param("table")?, Placement::shard(0));
        site.outputs([Some(Placement::Replicate), None])
    }
}

#[test]
fn a_users_style_and_the_prepare_styles_wrap_a_users_module() -> Result<()> {
    on("tp=3", |mesh| {
        let table = Weights::random(mesh, 0).param("table", [5, 2], Init::Constant(2.0))?;
        let mut module = Lookup { table, scope: Scope::new() };
        let plan = Plan::new()
            .with("", ByRows)
            .with("", PrepareModuleInput::new([Some(Placement::Replicate), None]))
            .with("", PrepareModuleOutput::new([None, Some(Placement::shard(0))]));
        parallelize_module(&mut module, mesh, &plan)?;

        let (ids, other) =
            (DTensor::arange(0..4, mesh, "S(0)")?, DTensor::ones([2, 4], mesh, "S(1)")?);
        let [rows, other] = module.scope.run_many([&ids, &other], |[ids, other]| {
            assert_eq!([ids, other].map(|x| x.layout().to_string()), ["R", "S(1)"]);
            Ok([ids.embedding(&module.table.get()?)?, other.clone()])
        })?;
        assert_eq!([&rows, &other].map(|x| x.layout().to_string()), ["R", "S(0)"]);
        rows.sum(..)?.backward()?;
        assert_eq!((values(&rows)?, cut_paths(&module)), (vec![2.0; 8], vec!["table".into()]));
        assert_eq!(gradient(&module.table)?, [[1.0; 8].as_slice(), &[0.0; 2]].concat());
        Ok(())
    })
    .map(drop)
}

#[test]
fn recordings_show_module_paths_in_both_passes() -> Result<()> {
    let mesh = fake("tp=2")?;
    let toy = Toy::sized(&mesh, 1, 4, 8)?.split()?;
    let ((), log) = mesh.world().record(|| toy.loss(0)?.backward())?;
    let sent = |phase| {
        let events = log.collectives().filter(|event| event.phase == phase);
        let named = events.filter_map(|e| Some(format!("{} {}", e.module.as_deref()?, e.kind)));
        named.collect::<Vec<_>>()
    };
    let forward = [
        "embed reduce_scatter",
        "blocks.0.up all_gather",
        "blocks.0.down reduce_scatter",
        "head all_gather",
    ];
    // A gradient is reduced where the value was made.
    let backward = [
        "norm reduce_scatter",
        "blocks.0.down all_gather",
        "blocks.0.norm reduce_scatter",
        "embed all_gather",
    ];
    assert_eq!(sent(Phase::Forward), forward);
    assert_eq!(sent(Phase::Backward), backward);
    Ok(())
}

#[test]
fn ranks_that_reduce_different_parameters_are_told_which() {
    let error = on("dp=2", |mesh| {
        let weights = Weights::random(mesh, 0);
        let layers = [Linear::new(weights.at("a"), 2, 2)?, Linear::new(weights.at("b"), 2, 2)?];
        chain(&layers, &DTensor::ones([4, 2], mesh, "S(0)")?)?.sum(..)?.backward()?;
        layers[mesh.world().rank()].weight().grad()
    })
    .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Mismatch);
    assert!(
        ["for a.weight", "for b.weight"].iter().all(|n| error.message().contains(n)),
        "{error}"
    );
}
