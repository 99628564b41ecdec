//! Kernels driven by indices.

use super::lane::Lane;
use super::line::{CHUNK, Line, walk};
use crate::context::ONE_THREAD;
use crate::kernel::{Locate, bad_index};
use crate::{Binary, Result, Tensor};

pub(super) unsafe fn locate(out: &Tensor, ids: &Tensor, how: &Locate) -> Result<()> {
    let Locate { ref held, size, ignore } = *how;
    let starts: Vec<usize> =
        held.iter().scan(0, |at, run| Some(std::mem::replace(at, *at + run.len()))).collect();
    let position = |id: i64| {
        if Some(id) == ignore {
            return Ok(-1);
        }
        let index =
            usize::try_from(id).ok().filter(|&i| i < size).ok_or_else(|| bad_index(id, size))?;
        let run = held.partition_point(|run| run.end <= index);
        let within = held.get(run).and_then(|run| index.checked_sub(run.start));
        Ok(within.map_or(-1, |within| (starts[run] + within) as i64))
    };
    let positions: Vec<i64> = Line::of(ids)
        .read(&mut Vec::new())
        .iter()
        .map(|&id| position(id))
        .collect::<Result<_>>()?;
    // SAFETY: the result is this kernel's alone.
    unsafe { Line::of(out).store(&positions) };
    Ok(())
}

/// Checks that every id is -1 or below `size`.
fn check(ids: &Tensor, size: usize) -> Result<()> {
    let mut distinct = ids.clone();
    for dim in (0..ids.ndim()).filter(|&dim| ids.strides[dim] == 0) {
        distinct.shape[dim] = 1;
    }
    let distinct = distinct.dense()?;
    match Line::of(&distinct)
        .read::<i64>(&mut Vec::new())
        .iter()
        .find(|&&id| id < -1 || id >= size as i64)
    {
        Some(&id) => Err(bad_index(id, size)),
        None => Ok(()),
    }
}

/// `table` stretched to `shape` by repeating the first entry of `dim`.
fn first_entries(table: &Tensor, dim: usize, shape: &[usize]) -> Result<Tensor> {
    table.narrow(dim, 0, 1)?.expand(shape)
}

/// Calls `visit` on matching parts of `line` and of the table, or with `None` for an id of -1.
///
/// # Safety
/// `first` must be a line of [`first_entries`], `step` the table's stride there, and the ids checked.
unsafe fn follow<'a>(
    [line, first, ids]: [Line<'a>; 3],
    step: usize,
    scratch: &mut Vec<i64>,
    mut visit: impl FnMut(Line<'a>, Option<Line<'a>>),
) {
    // One id for the whole line, as in an embedding, moves it in one piece.
    let (count, len) = if ids.stride == 0 { (1, line.len) } else { (line.len, 1) };
    for (i, &id) in ids.part(0, count).read(scratch).iter().enumerate() {
        // SAFETY: the table has entry `id`.
        let entry = (id >= 0).then(|| unsafe { first.part(i, len).moved(id as usize * step) });
        visit(line.part(i, len), entry);
    }
}

pub(super) unsafe fn gather(out: &Tensor, x: &Tensor, dim: usize, ids: &Tensor) -> Result<()> {
    check(ids, x.shape[dim])?;
    if x.numel() == 0 {
        // SAFETY: this is the caller's result.
        unsafe { super::elementwise::fill::<i64>(out, 0.into()) };
        return Ok(());
    }
    walk([out, &first_entries(x, dim, out.shape())?, ids], CHUNK, |lines| {
        let (mut scratch, mut zeros) = (Vec::new(), Vec::<f32>::new());
        for lines in lines {
            // SAFETY: the ids were checked, and lines of a result are disjoint.
            unsafe {
                follow(lines, x.strides[dim], &mut scratch, |out, entry| match entry {
                    Some(entry) => out.copy_from(entry),
                    None => out.write(&mut zeros, |out| out.fill(0.0)),
                });
            }
        }
    });
    Ok(())
}

/// Calls `put` on matching parts of `out` and of `src`, all on this thread, since ids may repeat.
///
/// # Safety
/// The ids must have been checked.
unsafe fn place<Put: FnMut(Line<'_>, Line<'_>)>(
    [out, ids, src]: [&Tensor; 3],
    dim: usize,
    put: impl Fn() -> Put + Sync,
) -> Result<()> {
    if out.numel() == 0 {
        return Ok(());
    }
    let _one_thread = ONE_THREAD.set(true);
    walk([src, &first_entries(out, dim, src.shape())?, ids], CHUNK, |lines| {
        let (mut scratch, mut put) = (Vec::new(), put());
        for lines in lines {
            // SAFETY: the ids were checked.
            unsafe {
                follow(lines, out.strides[dim], &mut scratch, |src, entry| {
                    entry.into_iter().for_each(|entry| put(entry, src))
                });
            }
        }
    });
    Ok(())
}

pub(super) unsafe fn scatter(
    tables: &[&Tensor],
    dim: usize,
    ids: &Tensor,
    sources: &[&Tensor],
) -> Result<()> {
    check(ids, tables.iter().map(|table| table.shape[dim]).fold(usize::MAX, usize::min))?;
    tables.iter().zip(sources).try_for_each(|(table, src)| {
        // SAFETY: the ids were checked, and this thread alone uses the result.
        unsafe { place([table, ids, src], dim, || |entry, src| entry.copy_from(src)) }
    })
}

pub(super) unsafe fn scatter_add<L: Lane>(
    out: &Tensor,
    dim: usize,
    ids: &Tensor,
    src: &Tensor,
) -> Result<()> {
    check(ids, out.shape[dim])?;
    let add = || {
        let [mut sums, mut olds, mut terms] = <[Vec<L>; 3]>::default();
        move |entry: Line<'_>, src: Line<'_>| {
            sums.resize(src.len, L::default());
            L::binary(Binary::Add, &mut sums, entry.read(&mut olds), src.read(&mut terms));
            // SAFETY: this thread alone uses the result.
            unsafe { entry.store(&sums) };
        }
    };
    // SAFETY: the ids were checked.
    unsafe { place([out, ids, src], dim, add) }
}
