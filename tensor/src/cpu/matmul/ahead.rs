//! Prefetches matrices a cache line at a time, so that a kernel can spread that among its steps.

use super::Matrix;
use crate::cpu::simd::prefetch;

pub(super) const CACHE_LINE: usize = 64;

/// The lines that are still to be prefetched. Nothing here is ever read through.
#[derive(Clone, Copy, Default)]
pub(super) struct Ahead {
    /// The addresses of the next line, and of the end of its run.
    next: usize,
    end: usize,
    runs: [Runs; 2],
}

/// Evenly spaced runs of bytes.
#[derive(Clone, Copy, Default)]
struct Runs {
    start: usize,
    len: usize,
    stride: usize,
    count: usize,
}

impl Runs {
    /// The rows or the columns of `matrix`, whichever are dense.
    fn of(matrix: Matrix<'_>) -> Self {
        let Matrix { ptr, dtype, height, width, down, across, .. } =
            if matrix.across == 1 { matrix } else { matrix.transposed() };
        let count = if across == 1 && width > 0 { height } else { 0 };
        Self { start: ptr.addr(), len: width * dtype.size(), stride: down * dtype.size(), count }
    }
}

impl Ahead {
    pub fn new(first: Matrix<'_>, second: Option<Matrix<'_>>) -> Self {
        Self { next: 0, end: 0, runs: [Runs::of(first), second.map(Runs::of).unwrap_or_default()] }
    }

    /// Asks for one more line, if there is one.
    #[inline(always)]
    pub fn advance(&mut self) {
        if self.next >= self.end {
            let Some(runs) = self.runs.iter_mut().find(|runs| runs.count > 0) else { return };
            (self.next, self.end) = (runs.start & !(CACHE_LINE - 1), runs.start + runs.len);
            (runs.start, runs.count) = (runs.start.wrapping_add(runs.stride), runs.count - 1);
        }
        prefetch(std::ptr::without_provenance::<u8>(self.next));
        self.next += CACHE_LINE;
    }
}
