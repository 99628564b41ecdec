//! Running a step's closure, to get a program and its binding.

use std::sync::Arc;

use itertools::Itertools;
use shardwise_mesh::DeviceMesh;
use shardwise_tensor::seam::program::Program;
use shardwise_tensor::{Call, Result, Scalar, Tensor, context};

use super::binding::{Binding, Left, Made};
use crate::state::{Capture, Form, Found, Shared};
use crate::{DTensor, lock};

/// A recording, or what stands against replaying it.
pub(super) type Outcome = Result<(Program, Binding), String>;

/// `cause`, with the call that it is about.
pub(super) fn because(cause: &str, call: Option<Call>) -> String {
    call.map_or_else(|| cause.to_owned(), |call| format!("{cause} in {call}"))
}

/// Runs `step` on `arguments`, and gives its results without their history.
pub(super) fn record(
    mesh: &DeviceMesh,
    arguments: &[&DTensor],
    step: impl FnOnce(&[DTensor]) -> Result<Vec<DTensor>>,
) -> Result<(Vec<DTensor>, Outcome)> {
    let (mut capture, mut given) =
        (Capture::new(), arguments.iter().map(|it| it.detach()).collect_vec());
    for argument in &mut given {
        argument.parts_mut().piece = capture.recording.argument(argument.local_tensor())?;
    }
    let (recorded, shared) = (capture.recording.resume(), Arc::new(Shared::new(Some(capture))));
    let results = {
        let _capture = context::provide::<Shared>(shared.clone());
        step(&given)
    };
    drop((recorded, given));

    // Only the pieces are held meanwhile, so that any other reference to one shows.
    let (mut pieces, mut made) = (Vec::new(), Vec::new());
    results?.into_iter().for_each(|result| made.push(output(&result, &mut pieces)));
    let capture = lock(&shared).take().expect("only this function takes it");
    let outcome =
        bind(capture, arguments.iter().map(|it| Form::of(it)).collect(), &made, &mut pieces);
    let result = |(Made { form, origin, .. }, piece): (&Made, Tensor)| {
        DTensor::assemble(piece, form.layout.clone(), form.dtype, *origin)
    };
    let results = made.iter().zip(pieces).map(result).collect();
    let is_outside = |ranks: &[usize]| ranks.iter().any(|&rank| mesh.coordinate_of(rank).is_none());
    let within = |(program, binding): (Program, Binding)| match program.reaches(is_outside) {
        Some(call) => Err(because("it communicates with ranks outside its mesh", call)),
        None => Ok((program, Binding { results: made, ..binding })),
    };
    Ok((results, outcome.and_then(within)))
}

fn output(tensor: &DTensor, pieces: &mut Vec<Tensor>) -> Made {
    pieces.push(tensor.local_tensor().clone());
    Made { index: pieces.len() - 1, form: Form::of(tensor), origin: *tensor.origin() }
}

/// Adds the state that the step has changed to the `pieces` of its `results`.
fn bind(
    capture: Capture,
    arguments: Vec<Form>,
    results: &[Made],
    pieces: &mut Vec<Tensor>,
) -> Outcome {
    let Capture { mut recording, mut states, numbers, .. } = capture;
    // What was made within the step and is gone, such as the gradient of a leaf, is no state.
    states.retain(|found| found.state.strong_count() > 0 || !found.inputs.is_empty());
    let mut changes = Vec::new();
    for (place, Found { state, settings: before, inputs, forms, mark }) in states.iter().enumerate()
    {
        let state = state.upgrade().ok_or("it makes new state each time")?;
        let settings = state.settings().ok_or("it leaves state partway through an update")?;
        let (mut count, mut is_as_found, mut is_alone) = (0, settings == *before, true);
        state.visit(&mut |tensor| {
            is_as_found &= forms.get(count).is_some_and(|form| form.is_of(tensor))
                && recording.is_input(inputs.start + count, tensor.local_tensor());
            (count, is_alone) = (count + 1, is_alone && tensor.is_alone());
        });
        if mark.is_none() && is_as_found && count == forms.len() {
            continue;
        }
        if !is_alone {
            return Err(
                "something else keeps a value that it gave to a parameter or to other state".into(),
            );
        }
        let (mark, mut tensors) = (mark.unwrap_or_else(|| recording.mark()), Vec::new());
        state.visit(&mut |tensor| tensors.push(output(tensor, pieces)));
        recording.hand_over(
            mark,
            inputs.clone().collect(),
            tensors.iter().map(|made| made.index).collect(),
        );
        changes.push(Left { place, mark, settings, tensors });
    }
    changes.sort_by_key(|left| left.mark);
    let added = |fed: &crate::state::Fed| match (fed.first, fed.number.get()) {
        (Scalar::Int(first), Some(Scalar::Int(last))) => Ok(last.wrapping_sub(first)),
        (first, Some(last)) if first == last => Ok(0),
        _ => Err("it makes a new generator or cache each time, or sets its own rate"),
    };
    let numbers =
        numbers.into_iter().map(|fed| added(&fed).map(|added| (fed, added))).try_collect()?;
    let program = recording
        .finish(pieces, &pieces[results.len()..])
        .map_err(|(cause, call)| because(cause, call))?;
    Ok((program, Binding { arguments, states, numbers, results: Vec::new(), changes }))
}
