//! What each pass makes of a program. An `exact` one is what comes before fusing and joining.

use shardwise_dtensor::{DTensor, compile};
use shardwise_tensor::{DType, Result};

use crate::{fake, on, read, vector};

/// The exact program of `step` on inputs of these shapes and placements, and the one after all passes.
fn programs<const N: usize, const M: usize>(
    inputs: [(&[usize], &str); N],
    step: impl Fn([&DTensor; N]) -> Result<[DTensor; M]> + Sync,
) -> Result<[String; 2]> {
    let mesh = fake(0, "a=2");
    let inputs = inputs.map(|(shape, placements)| DTensor::ones(shape, &mesh, placements).unwrap());
    let step = |(): &mut (), inputs: [&DTensor; N]| step(inputs);
    let mut both = [compile(&mesh, step).exact(), compile(&mesh, step)];
    for compiled in &mut both {
        (0..4).try_for_each(|_| compiled.run(&mut (), inputs.each_ref()).map(drop))?;
        assert_eq!(compiled.eager_because(), None);
    }
    Ok(both.map(|compiled| compiled.to_string()))
}

#[track_caller]
fn assert_lines(program: &str, wanted: &[&str]) {
    assert_eq!(Vec::from_iter(program.lines()), wanted);
}

#[test]
fn dead_calls_go_and_constant_ones_are_made_once() -> Result<()> {
    let [exact, _] = programs([(&[4], "R")], |[x]| {
        let _unused = x.cos()?;
        Ok([x.add(DTensor::ones([4], x.mesh(), "R")?.exp()?)?])
    })?;
    assert_lines(&exact, &["%2 f32[4] = Binary(Add, None)(%0 f32[4], %1 f32[4])"]);
    Ok(())
}

#[test]
fn pointwise_calls_become_a_chain_that_writes_only_what_has_another_use() -> Result<()> {
    let [exact, fused] = programs([(&[2, 4], "R"), (&[4], "R")], |[x, bias]| {
        let gate = x.add(bias)?.sigmoid()?;
        Ok([gate.mul(x)?.to_dtype(DType::BF16)?, gate])
    })?;
    assert_eq!(exact.lines().count(), 4);
    assert_lines(
        &fused,
        &[
            "%2 f32[2, 4], %3 bf16[2, 4] = Chain(add, sigmoid, mul, bf16)(%0 f32[2, 4], %1 f32[2, 4])",
        ],
    );
    Ok(())
}

#[test]
fn a_residual_joins_its_norm_and_products_their_siblings() -> Result<()> {
    let [exact, fused] = programs(
        [(&[1, 4], "R"), (&[4], "R"), (&[6, 4], "S(0)"), (&[2, 4], "S(0)")],
        |[x, gain, a, b]| {
            let normed = x.add(x)?.rms_norm(gain, 0.5)?;
            Ok([normed.linear(a)?, normed.linear(b)?])
        },
    )?;
    assert_eq!(exact.lines().count(), 4);
    assert_lines(
        &fused,
        &[
            "%4 f32[1, 4], %5 f32[1, 4] = AddNorm(Norm { eps: 0.5, center: false })(%0 f32[1, 4], %0 f32[1, 4], %1 f32[4])",
            "%6 f32[1, 3], %7 f32[1, 1] = SiblingMatMul(%4 f32[1, 1, 4], %2 f32[1, 4, 3], %3 f32[1, 4, 1])",
        ],
    );
    Ok(())
}

#[test]
fn a_collective_starts_early_and_is_awaited_late_if_that_takes_no_more_memory() -> Result<()> {
    let [exact, _] = programs([(&[4], "S(0)"), (&[64], "R")], |[x, y]| {
        let before = y.exp()?;
        let whole = x.redistribute("R")?;
        let after = before.softmax(0)?;
        Ok([whole.exp()?, DTensor::cat(&[&after, &after, &after], 0)?])
    })?;
    assert_lines(
        &exact.lines().take(4).collect::<Vec<_>>().join("\n"),
        &[
            "#0 = all_gather over a(%0 f32[2])",
            "%2 f32[64] = Unary(Exp)(%1 f32[64])",
            "%3 f32[64] = Softmax(Probabilities)(%2 f32[64])",
            "%4 f32[4] = wait(#0)",
        ],
    );
    Ok(())
}

#[test]
fn small_all_reduces_that_do_not_wait_for_each_other_become_one() -> Result<()> {
    let [exact, joined] = programs([(&[4], "S(0)"), (&[64], "R")], |[x, y]| {
        let [sum, squares] = [x.sum(..)?, x.mul(x)?.sum(..)?].map(|terms| terms.redistribute("R"));
        Ok([sum?.div(squares?)?, y.softmax(0)?])
    })?;
    let collectives = |program: &str| {
        Vec::from_iter(program.lines().filter(|line| line.contains('#')).map(str::to_owned))
    };
    assert_eq!(collectives(&exact).len(), 4);
    assert_eq!(
        collectives(&joined),
        ["#0 = all_reduce(sum) over a(%5 f32[2])", "%6 f32[2] = wait(#0)"]
    );
    Ok(())
}

#[test]
fn ranks_that_would_join_different_all_reduces_join_none() {
    for differs in [false, true] {
        let counts = on("a=3", |mesh| {
            let mut step = compile(mesh, |(), [x, y]| {
                let first = x.sum(..)?.redistribute("R")?;
                let used = |sum: &DTensor| sum.unsqueeze(0)?.cumsum(0);
                // One rank uses the first sum before it starts the second.
                let early =
                    (differs && mesh.world().rank() == 1).then(|| used(&first)).transpose()?;
                let second = x.mul(x)?.sum(..)?.redistribute("R")?;
                Ok([early.map_or_else(|| used(&first), Ok)?.add(1)?.div(second)?, y.softmax(0)?])
            });
            let (x, y) =
                (vector(&[0., 1., -1., 0.], mesh, "S(0)")?, DTensor::ones([64], mesh, "R")?);
            for _ in 0..6 {
                assert_eq!(read(&step.run(&mut (), [&x, &y])?[0])?, [0.5]);
            }
            Ok((step.replays(), step.to_string().matches("all_reduce").count()))
        });
        assert_eq!(counts, [if differs { (2, 2) } else { (3, 1) }; 3]);
    }
}
