//! Computing once what depends on no input.

use crate::context::UNCOUNTED;
use crate::program::list::Program;
use crate::tape::{Buffer, Held, Step};
use crate::view::View;
use crate::{DType, Device, Kernel, Result, Tensor, dispatch};

/// A larger result is computed in each run, since a constant is held for as long as its program.
const SMALL: usize = 4 << 10;

pub(super) fn constants(program: &mut Program) -> Result<()> {
    let mut writers = vec![0; program.buffers.len()];
    // An output is as good as written by the caller, who may go on to change it in place.
    for operand in program.steps.iter().flat_map(|step| &step.writes).chain(&program.outputs) {
        writers[operand.buffer] += 1;
    }
    for step in std::mem::take(&mut program.steps) {
        let (Some(kernel), [out]) = (step.kernel(), &step.writes[..]) else {
            program.steps.push(step);
            continue;
        };
        let is_worth_it = match program.buffers[out.buffer] {
            Buffer::Made { device: Device::Meta, .. } => false,
            Buffer::Made { bytes, .. } => bytes <= SMALL || matches!(kernel, Kernel::Transfer),
            _ => false,
        };
        match operands(program, &step).filter(|_| is_worth_it && writers[out.buffer] == 1) {
            Some(reads) => {
                let _uncounted = UNCOUNTED.set(true);
                let (bytes, device) = (program.bytes(out.buffer), program.device(out.buffer));
                let mut result =
                    View::of(&out.view, Tensor::empty(&[bytes], DType::U8, device)?.storage);
                dispatch::run_all(kernel, vec![&mut result], &Vec::from_iter(&reads))?;
                program.buffers[out.buffer] = Buffer::Outside(Held::Here(result.storage));
            }
            None => program.steps.push(step),
        }
    }
    Ok(())
}

/// What `step` reads, if all of it is constant. Foreign memory is not: its owner may refill it.
fn operands(program: &Program, step: &Step) -> Option<Vec<Tensor>> {
    let constant = |buffer| program.constant(buffer).filter(|storage| !storage.is_foreign());
    step.reads.iter().map(|x| Some(x.view.of(constant(x.buffer)?.clone()))).collect()
}
