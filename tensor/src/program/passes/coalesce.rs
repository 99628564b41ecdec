//! Small all-reduces that are under way together, as one.
//!
//! Whether two are depends on this rank's calls, so ranks must compare their programs' collectives
//! before they replay one.

use std::collections::HashMap;

use super::merge::commute;
use crate::Kernel;
use crate::program::list::Program;
use crate::tape::{Buffer, Operand, Step, Work};
use crate::view::View;

/// Up to this many bytes, two copies take less time than a collective does to start.
const SMALL: usize = 256 << 10;

/// Waits must have been moved down first.
pub(super) fn all_reduces(program: &mut Program) {
    // State must lie as the next run expects it, and not within a larger buffer.
    let mut is_kept = vec![false; program.buffers.len()];
    let marks = program.steps.iter().filter(|step| matches!(step.work, Work::Mark(_)));
    marks.flat_map(|mark| &mark.reads).for_each(|state| is_kept[state.buffer] = true);
    let (mut old, mut group) = (std::mem::take(&mut program.steps), Vec::new());
    // The starts that follow one another with no wait between them.
    let mut groups = Vec::new();
    for (at, step) in old.iter().enumerate() {
        let may_pass = group.iter().all(|&member| commute(&old[member], step));
        let goes_on = match step.work {
            Work::Start(..) => {
                group.first().is_some_and(|&first| may_join(program, &old[first], step))
            }
            Work::Kernel(_) | Work::Note(_) => may_pass,
            _ => false,
        };
        if !goes_on {
            groups.extend(Some(std::mem::take(&mut group)).filter(|group| group.len() > 1));
        }
        group.extend(matches!(step.work, Work::Start(..)).then_some(at));
    }

    // What each step becomes, and for each old result, its new buffer and its offset there.
    let (mut new, mut moved) = (vec![None; old.len()], vec![None; program.buffers.len()]);
    let waits: HashMap<_, _> = old
        .iter()
        .enumerate()
        .filter_map(
            |(at, step)| if let Work::Wait(number) = step.work { Some((number, at)) } else { None },
        )
        .collect();
    for group in groups {
        let wait_of = |&at: &usize| {
            if let Work::Start(number, _) = old[at].work {
                waits.get(&number).copied()
            } else {
                None
            }
        };
        let Some(ends) = group.iter().map(wait_of).collect::<Option<Vec<_>>>() else { continue };
        let (first, total) =
            (&old[group[0]], group.iter().map(|&at| old[at].reads[0].view.numel()).sum());
        let Work::Start(number, communication) = &first.work else { continue };
        let are_plain = ends
            .iter()
            .all(|&at| old[at].writes[0].view.is_plain() && !is_kept[old[at].writes[0].buffer]);
        let Some(joined) = communication.flat(total).filter(|_| are_plain) else { continue };
        let (view, device) = (
            View::contiguous(&[total], first.reads[0].view.dtype),
            program.device(first.reads[0].buffer),
        );
        let [sent, received] =
            [0, 1].map(|at| Operand { buffer: program.buffers.len() + at, view: view.clone() });
        // On the fake backend a result is only a shape.
        let (bytes, result) = (view.span(), program.device(old[ends[0]].writes[0].buffer));
        program.buffers.extend([
            Buffer::Made { bytes, device, is_counted: true },
            Buffer::Given { bytes, device: result },
        ]);

        let (mut steps, mut offset) = (Vec::new(), 0);
        for (&start, &end) in group.iter().zip(&ends) {
            let input = &old[start].reads[0].view;
            let part = Operand {
                buffer: sent.buffer,
                view: View { offset, ..View::contiguous(&input.shape, input.dtype) },
            };
            steps.push(Step {
                work: Work::Kernel(Kernel::Copy),
                writes: [part].into(),
                ..old[start].clone()
            });
            moved[old[end].writes[0].buffer] = Some((received.buffer, offset));
            (new[start], new[end], offset) =
                (Some(Vec::new()), Some(Vec::new()), offset + input.numel());
        }
        steps.push(Step {
            work: Work::Start(*number, joined),
            reads: [sent][..].into(),
            ..first.clone()
        });
        let end = ends.into_iter().fold(usize::MAX, usize::min);
        new[end] = Some(vec![Step {
            work: Work::Wait(*number),
            writes: [received].into(),
            ..old[end].clone()
        }]);
        new[group[group.len() - 1]] = Some(steps);
    }
    program.steps =
        old.drain(..).zip(new).flat_map(|(step, new)| new.unwrap_or_else(|| vec![step])).collect();
    for operand in
        program.steps.iter_mut().flat_map(|step| &mut step.reads).chain(&mut program.outputs)
    {
        if let Some((buffer, offset)) = moved.get(operand.buffer).copied().flatten() {
            (operand.buffer, operand.view.offset) = (buffer, operand.view.offset + offset);
        }
    }
}

fn may_join(program: &Program, first: &Step, next: &Step) -> bool {
    let kind = |step: &Step| {
        let (Work::Start(_, communication), [Operand { buffer, view }]) =
            (&step.work, &step.reads[..])
        else {
            return None;
        };
        let is_small = (1..=SMALL).contains(&(view.numel() * view.dtype.size()));
        is_small.then_some((
            format!("{:?}", communication.flat(0)?),
            view.dtype,
            step.labels.narrow,
            program.device(*buffer),
        ))
    };
    kind(first).is_some() && kind(first) == kind(next)
}
