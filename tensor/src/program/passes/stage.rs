//! Keeping the addresses that kernels see the same from run to run, as a GPU's graphs need.

use crate::program::list::Program;
use crate::tape::{Buffer, Operand, Step, Work};
use crate::view::View;
use crate::{DType, Device, Kernel};

/// A larger argument or output is not worth a copy. The calls that use it stay outside any graph.
const SMALL: usize = 1 << 20;

/// Copies the `arguments` in before all else and the outputs out after it, and new state over the old.
pub(super) fn at_the_ends(program: &mut Program, arguments: usize) {
    settle(program);
    let Some(model) = program.steps.first().cloned() else { return };
    let is_small = |program: &Program, buffer| {
        matches!(program.device(buffer), Device::Cuda(_))
            && (1..=SMALL).contains(&program.bytes(buffer))
    };
    let (mut before, mut after) = (Vec::new(), Vec::new());
    for at in 0..arguments {
        let old = program.inputs[at].buffer;
        if is_small(program, old) {
            let (bytes, device) = (program.bytes(old), program.device(old));
            let given = std::mem::replace(
                &mut program.buffers[old],
                Buffer::Made { bytes, device, is_counted: true },
            );
            program.inputs[at].buffer = add(program, given);
            before.push(copy(program, &model, [old, program.inputs[at].buffer]));
        }
    }
    let mut is_marked = vec![false; program.buffers.len()];
    let marks = program.steps.iter().filter(|step| matches!(step.work, Work::Mark(_)));
    marks.flat_map(|mark| &mark.reads).for_each(|x| is_marked[x.buffer] = true);
    for at in 0..program.outputs.len() {
        let old = program.outputs[at].buffer;
        if is_small(program, old)
            && !is_marked[old]
            && matches!(program.buffers[old], Buffer::Made { .. })
        {
            program.outputs[at].buffer = add(program, program.buffers[old].clone());
            after.push(copy(program, &model, [program.outputs[at].buffer, old]));
        }
    }
    // The host's numbers, such as a learning rate, go first too.
    let is_upload = |step: &Step| {
        matches!(step.kernel(), Some(Kernel::Transfer))
            && matches!(
                program.buffers[step.reads[0].buffer],
                Buffer::Given { device: Device::Cpu, .. }
            )
            && program.inputs.contains(&step.reads[0])
    };
    let (uploads, rest): (Vec<_>, Vec<_>) = program.steps.iter().cloned().partition(is_upload);
    program.steps = [before, uploads, rest, after].concat();
}

/// Where a mark hands over from inputs to outputs that are like them, has the outputs take their places.
fn settle(program: &mut Program) {
    let (lives, count) = (program.lives(), program.buffers.len());
    let (mut is_input, mut outputs) = (vec![false; count], vec![Vec::new(); count]);
    program.inputs.iter().for_each(|input| is_input[input.buffer] = true);
    program.outputs.iter().enumerate().for_each(|(at, output)| outputs[output.buffer].push(at));
    for (at, mut step) in std::mem::take(&mut program.steps).into_iter().enumerate() {
        let pairs = if matches!(step.work, Work::Mark(_)) { step.reads.len() / 2 } else { 0 };
        for index in 0..pairs {
            let (old, new) = (step.reads[index].clone(), step.reads[pairs + index].clone());
            let is_free =
                is_input[old.buffer] && lives[old.buffer].is_some_and(|(_, last)| last == at);
            let is_alike = old.view == new.view
                && old.view.is_plain()
                && program.device(old.buffer) == program.device(new.buffer);
            if let (&[output], Buffer::Made { .. }) =
                (&outputs[new.buffer][..], &program.buffers[new.buffer])
                && is_free
                && is_alike
                && program.outputs[output] == new
            {
                let (writes, reads) = ([old.clone()].into(), [new][..].into());
                program.steps.push(Step {
                    work: Work::Kernel(Kernel::Copy),
                    writes,
                    reads,
                    ..step.clone()
                });
                (program.outputs[output], step.reads[pairs + index]) = (old.clone(), old);
            }
        }
        program.steps.push(step);
    }
}

fn add(program: &mut Program, buffer: Buffer) -> usize {
    program.buffers.push(buffer);
    program.buffers.len() - 1
}

/// A copy of all of a buffer, with the labels of `model`.
fn copy(program: &Program, model: &Step, [to, from]: [usize; 2]) -> Step {
    let all = |buffer| Operand { buffer, view: View::contiguous(&[program.bytes(to)], DType::U8) };
    Step {
        work: Work::Kernel(Kernel::Copy),
        writes: [all(to)].into(),
        reads: [all(from)][..].into(),
        ..model.clone()
    }
}
