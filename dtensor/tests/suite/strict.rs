//! Strict mode refuses what nobody asked for.

use shardwise_dtensor::{DTensor, Rule, strict};
use shardwise_tensor::Result;

use crate::{assert_refused, fake, on, read};

#[test]
fn implied_communication_is_an_error_that_names_the_fix() -> Result<()> {
    let mesh = fake(0, "tp=3");
    let (rows, sum) = (DTensor::ones([6, 6], &mesh, "S(0)")?, DTensor::ones([6], &mesh, "P(sum)")?);
    assert_refused(strict(|| sum.relu()), "redistribute(\"R\")");
    assert_refused(strict(|| rows.add(rows.transpose(0, 1)?)), "all_to_all over tp");
    assert_refused(strict(|| rows.narrow(0, 1, 3)), "strict mode");
    assert!(sum.relu().is_ok(), "strict mode ends with its closure");
    Ok(())
}

#[test]
fn a_well_planned_step_passes_forward_and_backward() {
    on("tp=3", |mesh| {
        let x = DTensor::ones([5, 4], mesh, "S(0)")?.requires_grad()?;
        let up = DTensor::ones([7, 4], mesh, "S(0)")?.requires_grad()?;
        let down = DTensor::ones([8, 7], mesh, "S(1)")?.requires_grad()?;
        let loss = strict(|| {
            let hidden = x.redistribute("R")?.linear(&up)?.softmax(-1)?;
            let logits = hidden.linear(&down)?.redistribute("S(1)")?;
            let loss = logits.cross_entropy(&DTensor::arange(0..5, mesh, "R")?)?;
            loss.backward()?;
            read(&loss)
        })?;
        approx::assert_abs_diff_eq!(loss[0], 8_f32.ln(), epsilon = 1e-5);
        assert!([x, up, down].iter().all(|leaf| leaf.grad().is_some()));
        Ok(())
    });
}

#[test]
fn a_backward_formula_is_held_to_it_too() -> Result<()> {
    let x = DTensor::ones([6, 6], &fake(0, "tp=3"), "S(0)")?.requires_grad()?;
    let wasteful = || {
        let operands = Rule::new("...->...").align("wasteful", &[&x])?;
        let y = operands.output(operands.piece(0).clone())?;
        y.with_gradient(&[&x], [], |_, [], g| g.add(g.transpose(0, 1)?)).sum(..)
    };
    wasteful()?.backward()?;
    let loss = strict(wasteful)?;
    assert_refused(strict(|| loss.backward()), "strict mode");
    Ok(())
}
