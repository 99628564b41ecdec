//! Long runs, which must stay right and leave nothing behind.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{fs, thread};

use shardwise_mesh::seam;
use shardwise_mesh::{DeviceMesh, Group, Handle, Launch, ReduceOp, World, launch};
use shardwise_tensor::{Result, Tensor, usage};

use crate::alone;

static HEAP: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.fetch_add(layout.size(), Ordering::Relaxed);
        // SAFETY: the caller's promises are those that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size(), Ordering::Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn heap() -> usize {
    HEAP.load(Ordering::Relaxed)
}

fn threads() -> usize {
    fs::read_dir("/proc/self/task").unwrap().count()
}

/// The kernel lists a thread for a moment after it has been joined.
fn assert_threads_return_to(count: usize) {
    let gone = (0..1000).any(|_| {
        thread::sleep(Duration::from_millis(5));
        threads() == count
    });
    assert!(gone, "{} threads are left of {count}", threads());
}

/// Starts collective `kind` on `step + position` in every slot, and gives the last slot expected.
fn start(group: &Group, kind: usize, step: usize) -> Result<(Handle, usize)> {
    let (me, n) = (group.index().unwrap(), group.size());
    let x = Tensor::from_vec(vec![(step + me) as i64; n], &[n])?;
    let (last, before) = (step + n - 1, (me + n - 1) % n);
    Ok(match kind {
        0 => (group.all_reduce(&x, ReduceOp::Sum)?, (step..=last).sum()),
        1 => (group.reduce_scatter(&x, ReduceOp::Max)?, last),
        2 => (group.all_gather(&x)?, last),
        3 => (group.all_to_all(&x)?, last),
        4 => (group.broadcast(&x, step % n)?, step + step % n),
        5 => (group.scatter(&x, step % n)?, step + step % n),
        _ => (group.permute(&x, Some((me + 1) % n), Some(before), &[n])?, step + before),
    })
}

/// All ranks draw the same calls. Each has its own delays, and waits or drops in its own order.
fn mixed_collectives(world: &World, steps: std::ops::Range<usize>) -> Result<()> {
    let mesh = DeviceMesh::new(world, [("a", 2), ("b", 2), ("c", 2)])?;
    let axes: [&[usize]; 6] = [&[0], &[1], &[2], &[2, 0], &[1, 2], &[0, 1, 2]];
    let [mut shared, mut own] =
        [steps.start, world.rank() + 1].map(|seed| fastrand::Rng::with_seed(seed as u64));
    let mut open = Vec::new();
    for step in steps {
        open.push(start(
            &seam::group_over(&mesh, axes[shared.usize(..6)])?,
            shared.usize(..7),
            step,
        )?);
        if own.usize(..200) == 0 {
            thread::sleep(Duration::from_micros(own.u64(..300)));
        }
        while own.usize(..40) < open.len() {
            let (handle, expected) = open.swap_remove(own.usize(..open.len()));
            if own.bool() {
                assert_eq!(handle.wait()?.to_vec::<i64>()?.last(), Some(&(expected as i64)));
            }
        }
    }
    Ok(())
}

#[test]
fn a_hundred_thousand_mixed_collectives_are_right_and_leak_nothing() {
    alone(&[], || {
        let threads_before = threads();
        let growth = launch(8, |world| {
            let at_rest = || -> Result<usize> {
                (0..3).try_for_each(|_| world.all().barrier()?.wait())?;
                let heap = heap();
                assert_eq!(world.memory().live(), 0);
                world.all().barrier()?.wait().map(|()| heap)
            };
            mixed_collectives(&world, 0..1000)?;
            let early = at_rest()?;
            mixed_collectives(&world, 1000..100_000)?;
            Ok(at_rest()?.saturating_sub(early))
        });
        // Queues keep the room of their longest backlog. A byte a collective would be more.
        assert!(growth.as_ref().unwrap().iter().all(|&bytes| bytes < 90_000), "{growth:?}");
        assert_threads_return_to(threads_before);
    });
}

#[test]
fn a_thousand_launches_leak_no_thread_and_no_memory() {
    alone(&[], || {
        let run = |number: usize, threads: usize| {
            let (ranks, fails) = (1 + number % 4, number.is_multiple_of(3));
            let result = Launch::new(ranks).threads(threads).run(|world| {
                let mesh = DeviceMesh::new(&world, [("x", ranks)])?;
                let group = mesh.local().world().all();
                drop(start(&mesh.group("x")?, number % 7, number)?);
                if fails && world.rank() == 0 {
                    return Err(usage!("on purpose"));
                }
                world.record(|| start(&group, 0, number)?.0.wait())
            });
            assert_eq!(result.is_err(), fails);
        };
        let threads_before = threads();
        // The queues of ended thread pools are freed a few pools late, at about 4 KB a thread.
        for (threads, slack) in [(1, 1000), (2, 200_000)] {
            (0..24).for_each(|number| run(number, threads));
            assert_threads_return_to(threads_before);
            let heap_before = heap();
            (0..1000).for_each(|number| run(number, threads));
            assert_threads_return_to(threads_before);
            assert!(heap() < heap_before + slack, "{heap_before} bytes became {}", heap());
        }
    });
}
