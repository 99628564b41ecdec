//! Where a program's buffers lie: in one allocation, as far as that takes no more memory.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::list::Program;
use crate::storage::Storage;
use crate::tape::{Buffer, Work};
use crate::{Device, Result};

/// Buffers go into the arena up to the first of these sizes at which it stays within its budget. An
/// arena is held throughout a run, so large buffers can be better off with an allocation each.
const LIMITS: [usize; 6] = [usize::MAX, 16 << 20, 1 << 20, 64 << 10, 4 << 10, 256];
/// An arena may add one part in this many to the peak.
const BUDGET: usize = 50;
/// And on a GPU this much more, so that a small program is a graph too.
const GPU_SLACK: usize = 64 << 10;

/// The memory that programs compute in. Those that never run at once may share one.
#[derive(Default)]
pub struct Arena(Option<Arc<Storage>>);

impl Arena {
    /// The start of room for `layout`, which stays where it is until a larger one is asked for.
    pub(super) fn reserve(&mut self, layout: &Places) -> Result<*mut u8> {
        let fits = |storage: &Arc<Storage>| {
            storage.bytes() >= layout.bytes && storage.device() == layout.device
        };
        let storage = match self.0.take().filter(fits) {
            Some(storage) => storage,
            None => Storage::new(layout.bytes, layout.device)?,
        };
        Ok(self.0.insert(storage).ptr())
    }

    /// Frees it, unless it is on a GPU, whose graphs have its address.
    pub(super) fn rest(&mut self) {
        self.0.take_if(|storage| storage.device() == Device::Cpu);
    }
}

/// Which buffers lie where in an arena.
pub(super) struct Places {
    pub offsets: Vec<Option<usize>>,
    pub bytes: usize,
    pub device: Device,
}

/// When a buffer is first and last used.
type Life = Option<(usize, usize)>;

impl Places {
    pub fn of(program: &Program) -> Self {
        let (lives, count) = (program.lives(), program.buffers.len());
        let device = program.gpu().unwrap_or(Device::Cpu);
        let mut may_move: Vec<_> = (0..count)
            .map(|at| {
                matches!(program.buffers[at], Buffer::Made { .. }) && program.device(at) == device
            })
            .collect();
        // Outputs outlast the run, and a peer may read what was sent for as long as it likes.
        let sent = program.steps.iter().filter(|step| matches!(step.work, Work::Start(..)));
        for operand in sent.flat_map(|step| &step.reads).chain(&program.outputs) {
            may_move[operand.buffer] = false;
        }
        let peak = |places: &Self| {
            let usage = program.usage(&lives, |buffer| places.offsets[buffer].is_none());
            places.bytes + usage.into_iter().max().unwrap_or(0)
        };
        let none = Self { offsets: vec![None; count], bytes: 0, device };
        let most =
            peak(&none) + peak(&none) / BUDGET + if device == Device::Cpu { 0 } else { GPU_SLACK };
        let plans = LIMITS.into_iter().map(|limit| {
            let moves = |at: usize| may_move[at] && program.bytes(at) <= limit;
            Self::packed(
                program,
                &Vec::from_iter((0..count).map(|at| lives[at].filter(|_| moves(at)))),
                device,
            )
        });
        plans.into_iter().find(|places| peak(places) <= most).unwrap_or(none)
    }

    /// Gives each buffer that has a life, in the order of their starts, the smallest gap that holds it.
    fn packed(program: &Program, lives: &[Life], device: Device) -> Self {
        let alignment = if device == Device::Cpu { 64 } else { 256 };
        let each = lives.iter().enumerate().filter_map(|(buffer, life)| Some((buffer, (*life)?)));
        let mut events =
            Vec::from_iter(each.flat_map(|(buffer, (first, last))| {
                [(first, false, buffer), (last, true, buffer)]
            }));
        events.sort_unstable();
        let (mut offsets, mut gaps, mut bytes) = (vec![None; lives.len()], Gaps::default(), 0);
        for (_, _, buffer) in events {
            let size = program.bytes(buffer).max(1).next_multiple_of(alignment);
            match offsets[buffer] {
                Some(offset) => gaps.give(offset, size),
                None => offsets[buffer] = Some(gaps.take(size)),
            }
            bytes = gaps.end.max(bytes);
        }
        Self { offsets, bytes, device }
    }
}

/// The free stretches below `end`, of which none touches another or the end.
#[derive(Default)]
struct Gaps {
    by_offset: BTreeMap<usize, usize>,
    by_size: BTreeSet<(usize, usize)>,
    end: usize,
}

impl Gaps {
    fn take(&mut self, size: usize) -> usize {
        let Some(&(room, offset)) = self.by_size.range((size, 0)..).next() else {
            self.end += size;
            return self.end - size;
        };
        self.remove(offset);
        if room > size {
            self.give(offset + size, room - size);
        }
        offset
    }

    fn give(&mut self, mut offset: usize, size: usize) {
        let end = offset + size + self.remove(offset + size);
        if let Some((&before, &room)) = self.by_offset.range(..offset).next_back()
            && before + room == offset
        {
            offset -= self.remove(before);
        }
        if end == self.end {
            self.end = offset;
        } else {
            self.by_offset.insert(offset, end - offset);
            self.by_size.insert((end - offset, offset));
        }
    }

    /// Gives the size of the gap that started there, or 0.
    fn remove(&mut self, offset: usize) -> usize {
        let size = self.by_offset.remove(&offset).unwrap_or(0);
        self.by_size.remove(&(size, offset));
        size
    }
}
