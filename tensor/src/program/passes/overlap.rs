//! Giving each collective the most time to run beside kernels, without raising the peak of memory.

use super::merge::commute;
use crate::program::list::Program;
use crate::tape::{Step, Work};

/// How many steps a start or a wait may pass.
const REACH: usize = 256;

/// Moves each wait down to the first use of its result. Until then the collective holds its input.
pub(super) fn wait_late(program: &mut Program) {
    let (sizes, mut memory) = (sizes(program), Memory::of(program));
    let lives = program.lives();
    for at in (0..program.steps.len()).rev() {
        let (step, Work::Wait(number)) = (&program.steps[at], &program.steps[at].work) else {
            continue;
        };
        // A result that has no use is freed when it comes.
        if lives[step.writes[0].buffer].is_some_and(|(first, last)| first == last) {
            continue;
        }
        // A mark says that all before it has happened.
        let passes = |&to: &usize| {
            let other = &program.steps[to];
            commute(step, other)
                && !matches!(other.work, Work::Wait(_) | Work::Mark(_))
                && memory.takes(to, sizes[*number][0])
        };
        if let Some(to) = (at + 1..program.steps.len()).take(REACH).take_while(passes).last() {
            memory.add(at + 1..to + 1, sizes[*number][0]);
            program.steps[at..=to].rotate_left(1);
            memory.usage[at..=to].rotate_left(1);
        }
    }
}

/// Moves each start up to where its input is complete, but never past another start. From then on the
/// collective holds its result.
pub(super) fn start_early(program: &mut Program) {
    let (sizes, mut memory) = (sizes(program), Memory::of(program));
    for at in 0..program.steps.len() {
        let (step, Work::Start(number, _)) = (&program.steps[at], &program.steps[at].work) else {
            continue;
        };
        if sizes[*number][1] == 0 {
            continue;
        }
        let passes = |&to: &usize| {
            let other = &program.steps[to];
            commute(step, other)
                && !matches!(other.work, Work::Start(..))
                && memory.takes(to, sizes[*number][1])
        };
        if let Some(to) = (0..at).rev().take(REACH).take_while(passes).last() {
            memory.add(to..at, sizes[*number][1]);
            program.steps[to..=at].rotate_right(1);
            memory.usage[to..=at].rotate_right(1);
        }
    }
}

/// The bytes of each collective's input and result. The latter are 0 if nothing waits for it.
fn sizes(program: &Program) -> Vec<[usize; 2]> {
    let mut sizes = Vec::new();
    for Step { work, writes, reads, .. } in &program.steps {
        match *work {
            Work::Start(..) => sizes.push([program.bytes(reads[0].buffer), 0]),
            Work::Wait(number) => sizes[number][1] = program.bytes(writes[0].buffer),
            _ => {}
        }
    }
    sizes
}

struct Memory {
    /// The bytes that are held during each step.
    usage: Vec<usize>,
    peak: usize,
}

impl Memory {
    fn of(program: &Program) -> Self {
        let usage = program.usage(&program.lives(), |_| true);
        Self { peak: usage.iter().copied().max().unwrap_or(0), usage }
    }

    fn takes(&self, step: usize, bytes: usize) -> bool {
        self.usage[step] + bytes <= self.peak
    }

    fn add(&mut self, steps: std::ops::Range<usize>, bytes: usize) {
        self.usage[steps].iter_mut().for_each(|held| *held += bytes);
    }
}
