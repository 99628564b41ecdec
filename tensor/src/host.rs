//! Host memory for tensors. It is always initialised. Unless it was taken over from a `Vec`, it is
//! aligned to a cache line, and reused when large.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use memmap2::MmapMut;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use crate::{Element, Error, ErrorKind, Result};

const LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;
/// From this size on, `malloc` would give pages back at each free and fault them in again.
const MAPPED: usize = 64 << 10;
/// What the cache may keep even when little is in use.
const ALWAYS_KEPT: usize = 256 << 20;
/// The most blocks that it keeps, which bounds the search for one.
const MOST_BLOCKS: usize = 2048;

static CACHE: Mutex<Cache> =
    Mutex::new(Cache { idle: VecDeque::new(), idle_bytes: 0, used: 0, peak: 0, room: 0 });

/// Bytes that hold arbitrary values.
pub(crate) struct HostBuffer {
    start: *mut u8,
    owner: Owner,
}

enum Owner {
    Heap { _bytes: Vec<u8> },
    Given { _values: Box<dyn Send> },
    Mapped(Option<Block>),
}

impl HostBuffer {
    pub(crate) fn new(bytes: usize) -> Result<Self> {
        if bytes < MAPPED {
            let mut heap = vec![0; bytes + LINE - 1];
            let start = align(heap.as_mut_ptr(), LINE);
            return Ok(Self { start, owner: Owner::Heap { _bytes: heap } });
        }
        // Sixteen sizes to each doubling, so that a tensor which grows slowly finds its old block.
        let mut block =
            Block::take(bytes.next_multiple_of(1 << (bytes.ilog2() - 4))).map_err(|e| {
                Error::new(ErrorKind::Backend, format!("cannot allocate {bytes} bytes on cpu: {e}"))
            })?;
        Ok(Self { start: block.start(), owner: Owner::Mapped(Some(block)) })
    }

    pub(crate) fn given<T: Element>(mut values: Vec<T>) -> Self {
        let start = values.as_mut_ptr().cast();
        Self { start, owner: Owner::Given { _values: Box::new(values) } }
    }

    pub(crate) fn ptr(&self) -> *mut u8 {
        self.start
    }
}

impl Drop for HostBuffer {
    fn drop(&mut self) {
        if let Owner::Mapped(block) = &mut self.owner
            && let Some(block) = block.take()
        {
            block.give_back();
        }
    }
}

/// What this process holds, and what the machine or its container has left.
fn room_for_process() -> usize {
    let (mut system, Ok(process)) = (System::new(), sysinfo::get_current_pid()) else {
        return usize::MAX;
    };
    system.refresh_memory();
    let memory = ProcessRefreshKind::nothing().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[process]), false, memory);
    let Some(process) = system.process(process) else { return usize::MAX };
    let contained = process.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory);
    let room = (process.memory() + system.available_memory()).min(contained) + system.total_swap();
    room.try_into().unwrap_or(usize::MAX)
}

fn align(ptr: *mut u8, to: usize) -> *mut u8 {
    ptr.map_addr(|address| address.next_multiple_of(to))
}

struct Block {
    map: MmapMut,
    size: usize,
}

impl Block {
    fn take(size: usize) -> std::io::Result<Self> {
        let mut cache = Cache::lock();
        if let Some(block) = cache.reuse(size) {
            return Ok(block);
        }
        cache.check_room(size)?;
        // Idle blocks make way, so that the cache adds at most a quarter to the most that was ever in
        // use. A training step needs that much, since activations and gradients differ in size.
        let used = cache.used.saturating_add(size);
        let peak = cache.peak.max(used);
        let evicted = cache.shrink_to(peak - used + peak / 4 + 4 * HUGE_PAGE);
        drop(cache);
        drop(evicted);

        let block = Self::map(size).or_else(|_| {
            Cache::lock().shrink_to(0);
            Self::map(size)
        })?;
        let mut cache = Cache::lock();
        cache.used += size;
        cache.peak = cache.peak.max(cache.used);
        Ok(block)
    }

    fn map(size: usize) -> std::io::Result<Self> {
        // The slack that lets a block start on a huge page is never touched, so it costs nothing.
        let slack = if size >= HUGE_PAGE { HUGE_PAGE } else { 0 };
        let mut block = Self { map: MmapMut::map_anon(size + slack)?, size };
        #[cfg(target_os = "linux")]
        if slack > 0 {
            let offset = block.start().addr() - block.map.as_ptr().addr();
            // Only a hint: kernels without huge pages refuse it.
            let _ = block.map.advise_range(memmap2::Advice::HugePage, offset, size);
        }
        Ok(block)
    }

    fn start(&mut self) -> *mut u8 {
        align(self.map.as_mut_ptr(), if self.size >= HUGE_PAGE { HUGE_PAGE } else { LINE })
    }

    fn give_back(self) {
        let mut cache = Cache::lock();
        cache.used -= self.size;
        cache.idle_bytes += self.size;
        cache.idle.push_back(self);
        // Between steps, a training run holds about a third of its peak.
        let limit = cache.used.saturating_mul(2).max(ALWAYS_KEPT);
        let _evicted = cache.shrink_to(limit);
        // Unmapping is slow, so it happens after the lock is released.
        drop(cache);
    }
}

struct Cache {
    /// Oldest first.
    idle: VecDeque<Block>,
    idle_bytes: usize,
    used: usize,
    peak: usize,
    /// The most that could be in use, when the system was last asked.
    room: usize,
}

impl Cache {
    fn lock() -> MutexGuard<'static, Self> {
        CACHE.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Refuses a block that the machine has no memory for. The kernel would grant it, and kill the
    /// process once it is filled.
    fn check_room(&mut self, size: usize) -> std::io::Result<()> {
        if size > self.room.saturating_sub(self.used) {
            self.room = room_for_process();
        }
        let free = self.room.saturating_sub(self.used);
        if size <= free {
            return Ok(());
        }
        Err(std::io::Error::other(format!(
            "out of memory: tensors hold {} bytes, and the machine has only {free} more",
            self.used
        )))
    }

    /// The newest idle block of this size, which is the likeliest to be in the processor's cache.
    fn reuse(&mut self, size: usize) -> Option<Block> {
        let block = self.idle.remove(self.idle.iter().rposition(|block| block.size == size)?)?;
        self.idle_bytes -= size;
        self.used += size;
        self.peak = self.peak.max(self.used);
        Some(block)
    }

    fn shrink_to(&mut self, bytes: usize) -> Vec<Block> {
        let mut evicted = Vec::new();
        while (self.idle_bytes > bytes || self.idle.len() > MOST_BLOCKS)
            && let Some(block) = self.idle.pop_front()
        {
            self.idle_bytes -= block.size;
            evicted.push(block);
        }
        evicted
    }
}
