//! The derive, parameters and layers.

use std::collections::BTreeMap;

use shardwise_dtensor::{DTensor, Placement};
use shardwise_parallel::{Embedding, Init, Linear, Module, Param, RmsNorm, Weights};
use shardwise_tensor::{DType, Result, usage};

use crate::toy::*;

#[derive(Module)]
enum Either<T> {
    One(T),
    Two(T, T),
    Neither,
}

#[derive(Module)]
struct Everything {
    r#type: Param,
    #[module(rename = "h")]
    choices: Vec<Either<Param>>,
    #[module(flatten)]
    named: BTreeMap<&'static str, Box<Param>>,
    absent: Option<Param>,
    tied: Param,
    #[module(skip)]
    _hidden: Param,
}

#[test]
fn the_derive_names_each_parameter_once() -> Result<()> {
    let weights = Weights::random(&fake("tp=1")?, 0);
    let param = || weights.param("p", [1], Init::Zeros);
    let first = param()?;
    let module = Everything {
        r#type: first.clone(),
        choices: vec![Either::One(param()?), Either::Neither, Either::Two(param()?, param()?)],
        named: [("key", Box::new(param()?))].into(),
        absent: None,
        tied: first,
        _hidden: param()?,
    };
    let (paths, _): (Vec<_>, Vec<_>) = module.named_parameters().into_iter().unzip();
    assert_eq!(paths, ["type", "h.0", "h.2.0", "h.2.1", "key"]);
    Ok(())
}

#[test]
fn a_parameter_in_use_keeps_its_value_and_gradient_when_it_moves() -> Result<()> {
    on("tp=3", |mesh| {
        let param = Param::new("w", &matrix(&[1.0, 2.0, 3.0, 4.0], [2, 2], mesh)?);
        let square = || param.get()?.mul(param.get()?)?.sum(..)?.backward();
        square()?;
        param.place([("tp", Placement::shard(1))])?;
        square()?;
        assert_eq!(values(&param.value()?)?, [1.0, 2.0, 3.0, 4.0]);
        assert_eq!(gradient(&param)?, [4.0, 8.0, 12.0, 16.0]);
        Ok(())
    })
    .map(drop)
}

#[test]
fn bad_changes_to_a_parameter_are_refused_and_lose_nothing() -> Result<()> {
    on("tp=2", |mesh| {
        let value = matrix(&[1.0, 2.0], [2, 1], mesh)?;
        let param = Param::new("w", &value);
        assert_refused(param.set_value(&value.transpose(0, 1)?), "one shape and one dtype");
        assert_refused(param.set_value(&value.to_dtype(DType::F64)?), "one shape and one dtype");
        assert_refused(param.place([("tp", Placement::SUM)]), "can be cut or replicated");
        assert_refused(param.place([("tp", Placement::shard(2))]), "w: dim 2 is out of range");
        assert_refused(param.update(|_| Result::<()>::Err(usage!("no luck"))), "no luck");
        let recut = |value: &mut DTensor| value.redistribute("S(0)").map(|cut| *value = cut);
        param.update(recut)?;
        assert_eq!(&param.layout(), value.layout());
        assert_eq!(values(&param.value()?)?, [1.0, 2.0]);
        Ok(())
    })
    .map(drop)
}

#[test]
fn layers_refuse_what_does_not_fit() -> Result<()> {
    let mesh = fake("tp=1")?;
    let weights = Weights::random(&mesh, 0);
    let (vector, layer) = (weights.param("v", [3], Init::Ones)?, Linear::new(&weights, 3, 2)?);
    assert_refused(Linear::from_params("", vector.clone(), None), "has 2 dims");
    assert_refused(
        Linear::from_params("", layer.weight().clone(), Some(vector.clone())),
        "no bias",
    );
    assert_refused(Embedding::from_param("", vector), "has 2 dims");
    assert_refused(RmsNorm::new(&weights, 3, f64::NAN), "eps");
    assert_refused(layer.forward(&DTensor::ones([2, 4], &mesh, "R")?), "is both 4 and 3");
    let ids = DTensor::arange(0..4, &mesh, "R")?;
    assert_refused(Embedding::new(weights.at("table"), 3, 2)?.forward(&ids), "out of range");
    Ok(())
}

#[test]
fn a_linear_layer_starts_as_it_is_told() -> Result<()> {
    let normal = Init::Normal { mean: 0.0, std: 0.02 };
    let drawn = Weights::random(&fake("tp=1")?, 0).param("weight", [2, 3], normal)?;
    let wanted = values(&drawn.value()?)?;
    on("tp=3", |mesh| {
        let weights = Weights::random(mesh, 0);
        let layer = Linear::with_init(&weights, 3, 2, normal, Some(Init::Constant(0.5)))?;
        layer.weight().place([("tp", Placement::shard(0))])?;
        assert_eq!(values(&layer.weight().value()?)?, wanted);
        assert_eq!(values(&layer.bias().unwrap().value()?)?, [0.5; 2]);
        assert!(Linear::with_init(weights.at("gate"), 3, 2, Init::Zeros, None)?.bias().is_none());
        Ok(())
    })
    .map(drop)
}

#[test]
fn two_layers_are_not_drawn_from_one_path() -> Result<()> {
    let mesh = fake("tp=3")?;
    let weights = Weights::random(&mesh, 0).at("tower");
    let first = Linear::new(&weights, 3, 2)?;
    assert_refused(Linear::new(&weights, 3, 2), "\"tower.weight\" has been drawn");
    assert_refused(Embedding::new(weights.dtype(DType::F64), 5, 4), "its own path");

    // Tying, a second source, and a layer that replaces the first are all meant.
    let tied = Linear::from_params(&weights, first.weight().clone(), None)?;
    let twin = Linear::new(Weights::random(&mesh, 0).at("tower"), 3, 2)?;
    let wanted = values(&tied.weight().value()?)?;
    drop((first, tied));
    for layer in [twin, Linear::new(&weights, 3, 2)?] {
        assert_eq!(values(&layer.weight().value()?)?, wanted);
    }
    Ok(())
}
