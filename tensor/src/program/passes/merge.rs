//! Making one call of two that are near each other.

use crate::program::list::Program;
use crate::storage::Storage;
use crate::tape::{Operand, Step, Work};
use crate::{Device, Kernel, contract};

/// How many steps may lie between the two. Moving a call further would keep its buffers longer.
const REACH: usize = 12;

/// What a rule may ask about the rest of the program.
pub(super) struct Around<'a> {
    program: &'a Program,
    /// For each buffer, how often it is read, written or an output.
    uses: &'a [usize],
}

impl Around<'_> {
    /// Whether nothing but these `steps` uses `buffer`.
    pub fn is_private(&self, buffer: usize, steps: [&Step; 2]) -> bool {
        self.uses[buffer]
            == steps.iter().flat_map(|step| step.operands()).filter(|x| x.buffer == buffer).count()
    }

    /// `kernel` in the place of the call `like`, if it can take these operands.
    pub fn call(
        &self,
        like: &Step,
        kernel: Kernel,
        writes: &[Operand],
        reads: &[Operand],
    ) -> Option<Step> {
        let tensor = |x: &Operand| {
            // The contract looks at no values. A shape-only call is merged as a real one would be.
            let device = Some(self.program.device(x.buffer)).filter(|it| *it != Device::Meta);
            x.view.of(Storage::window(self.program.bytes(x.buffer), device.unwrap_or(Device::Cpu)))
        };
        let tensors = Vec::from_iter(writes.iter().chain(reads).map(tensor));
        let all = Vec::from_iter(&tensors);
        let is_apart = |out: &Operand| {
            writes.iter().chain(reads).filter(|x| x.buffer == out.buffer).count() == 1
        };
        let devices_agree = writes.iter().all(|out| {
            self.program.device(out.buffer) == self.program.device(like.writes[0].buffer)
        });
        (devices_agree
            && writes.iter().all(is_apart)
            && contract::holds(&kernel, &all[..writes.len()], &all[writes.len()..]))
        .then(|| Step {
            work: Work::Kernel(kernel),
            writes: writes.into(),
            reads: reads.into(),
            ..like.clone()
        })
    }
}

/// The one call that does what an earlier and a later kernel call do, if there is one.
pub(super) type Rule = fn(&Around, [&Step; 2]) -> Option<Step>;

/// Tries `rule` on each call and those before it. One of the two moves to the other.
pub(super) fn neighbours(program: &mut Program, rule: Rule) {
    let mut uses = vec![0; program.buffers.len()];
    let ends = program.inputs.iter().chain(&program.outputs);
    program.steps.iter().flat_map(Step::operands).chain(ends).for_each(|x| uses[x.buffer] += 1);
    let mut done = Vec::<Step>::with_capacity(program.steps.len());
    for step in std::mem::take(&mut program.steps) {
        done.push(step);
        while let Some((earlier, rises, merged)) =
            partner(&Around { program, uses: &uses }, &done, rule)
        {
            let later = done.len() - 1;
            done[earlier]
                .operands()
                .chain(done[later].operands())
                .for_each(|x| uses[x.buffer] -= 1);
            merged.operands().for_each(|x| uses[x.buffer] += 1);
            let (stays, goes) = if rises { (earlier, later) } else { (later, earlier) };
            done[stays] = merged;
            done.remove(goes);
            if rises {
                break;
            }
        }
    }
    program.steps = done;
}

/// The place of a partner for the last of `steps`, whether the last moves up to it, and their one call.
fn partner(around: &Around, steps: &[Step], rule: Rule) -> Option<(usize, bool, Step)> {
    let (later, before) = steps.split_last().filter(|(later, _)| later.kernel().is_some())?;
    let near =
        before.iter().enumerate().rev().filter(|(_, step)| !matches!(step.work, Work::Note(_)));
    near.take(REACH).filter(|(_, earlier)| earlier.kernel().is_some()).find_map(|(at, earlier)| {
        let merged = rule(around, [earlier, later])?;
        let passes = |step| before[at + 1..].iter().all(|between| commute(step, between));
        (passes(earlier) || passes(later)).then(|| (at, !passes(earlier), merged))
    })
}

/// Whether two steps may be taken in either order.
pub(super) fn commute(a: &Step, b: &Step) -> bool {
    let disturbs = |a: &Step, b: &Step| {
        matches!(a.work, Work::Effect(_))
            || a.writes.iter().any(|out| b.operands().any(|x| x.buffer == out.buffer))
    };
    !disturbs(a, b) && !disturbs(b, a)
}
