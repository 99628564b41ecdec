//! The product of many rows, where arithmetic is the limit.
//!
//! A block of `a` is packed once and stays in the second-level cache. `b` passes by one narrow panel
//! at a time, and while the tiles of one panel are computed, the source of the next is prefetched.
//! So weights that come cold from memory cost hardly more than warm ones.

use std::cell::RefCell;

use pulp::Simd;

use super::Matrix;
use super::pack::{GROUP, pack};
use crate::cpu::line::sized;
use crate::cpu::simd::prefetch;

/// The most rows of `a`, and the most steps along the shared dim, in a block.
const BLOCK: [usize; 2] = [512, 256];
/// A result that is wider than this leaves the cache between blocks, so fewer and deeper ones pay.
const WIDEST_CACHED: usize = 4096;
const DEEP_BLOCK: [usize; 2] = [256, 768];
const CACHE_LINE: usize = 64;

/// The panels, and the cache lines that are to be prefetched.
pub(super) type Scratch = (Vec<f32>, Vec<*const u8>);

// Packing is too quick to allocate for, and each thread packs for itself.
thread_local! {
    static SCRATCH: RefCell<Scratch> = const { RefCell::new((Vec::new(), Vec::new())) };
}

type Vector<A> = <<A as Arithmetic>::Simd as Simd>::f32s;

/// What the 32-bit lanes of a panel hold, and how they are multiplied.
pub(super) trait Arithmetic: Copy {
    type Simd: Simd;
    /// How many terms of a sum each lane holds.
    const TERMS: usize;

    fn simd(self) -> Self::Simd;

    /// As [`pack`], with [`TERMS`](Self::TERMS) rows of `from` in each row of a panel.
    fn pack(panels: &mut [f32], width: usize, from: Matrix<'_>);

    fn multiply_add(self, a: Vector<Self>, b: Vector<Self>, sum: Vector<Self>) -> Vector<Self>;
}

/// Each lane holds one value, as an `f32`.
#[derive(Clone, Copy)]
struct Widened<S>(S);

impl<S: Simd> Arithmetic for Widened<S> {
    type Simd = S;
    const TERMS: usize = 1;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn pack(panels: &mut [f32], width: usize, from: Matrix<'_>) {
        pack(panels, width, from);
    }

    #[inline(always)]
    fn multiply_add(self, a: S::f32s, b: S::f32s, sum: S::f32s) -> S::f32s {
        self.0.mul_add_e_f32s(a, b, sum)
    }
}

/// # Safety
/// As for [`super::product`], with `c` in `f32`.
pub(super) unsafe fn product(c: Matrix<'_>, add: bool, a: Matrix<'_>, b: Matrix<'_>) {
    struct PackedProduct<'a>(Matrix<'a>, bool, Matrix<'a>, Matrix<'a>, &'a mut Scratch);

    impl pulp::WithSimd for PackedProduct<'_> {
        type Output = ();

        #[inline(always)]
        fn with_simd<S: Simd>(self, simd: S) {
            let Self(c, add, a, b, scratch) = self;
            // SAFETY: the contract is the same.
            unsafe { blocks(Widened(simd), c, add, a, b, scratch) }
        }
    }

    SCRATCH.with_borrow_mut(|scratch| {
        #[cfg(target_arch = "x86_64")]
        if let Some(pairs) = super::pairs::Pairs::suiting(a, b) {
            // SAFETY: the contract is the same.
            return unsafe { pairs.product(c, add, a, b, scratch) };
        }
        pulp::Arch::new().dispatch(PackedProduct(c, add, a, b, scratch));
    });
}

/// The size, a multiple of [`GROUP`] up to `most`, that cuts `len` into the fewest even blocks.
#[inline]
fn even_block(len: usize, most: usize) -> usize {
    if len <= most { len } else { len.div_ceil(len.div_ceil(most)) }.next_multiple_of(GROUP)
}

/// # Safety
/// As for [`product`].
#[inline(always)]
pub(super) unsafe fn blocks<A: Arithmetic>(
    arithmetic: A,
    c: Matrix<'_>,
    add: bool,
    a: Matrix<'_>,
    b: Matrix<'_>,
    (floats, upcoming): &mut Scratch,
) {
    // A tile's rows and vectors. With sixteen registers, the compiler spills the sums of a larger one.
    let (rows, widest) = if A::Simd::REGISTER_COUNT >= 32 { (GROUP, 3) } else { (GROUP / 2, 2) };
    let breadth = widest * A::Simd::F32_LANES;
    let [height, depth] = if b.width > WIDEST_CACHED { DEEP_BLOCK } else { BLOCK };
    let (height, depth) = (even_block(a.height, height), even_block(a.width, depth * A::TERMS));
    let floats = sized(floats, (breadth + height) * depth / A::TERMS + CACHE_LINE);
    let misalignment = floats.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<f32>();
    let (panel, block) = floats[misalignment..].split_at_mut(breadth * depth / A::TERMS);

    for top in (0..a.height).step_by(height) {
        for front in (0..a.width).step_by(depth) {
            let a = a.rows(top..top + height).columns(front..front + depth).transposed();
            let (steps, tiles) = (a.height.div_ceil(A::TERMS), a.width.div_ceil(GROUP));
            A::pack(block, GROUP, a);
            let source = |front, left| b.rows(front..front + depth).columns(left..left + breadth);
            for left in (0..b.width).step_by(breadth) {
                let vectors = breadth.min(b.width - left).div_ceil(A::Simd::F32_LANES);
                A::pack(panel, vectors * A::Simd::F32_LANES, source(front, left));
                let last = left + breadth >= b.width;
                list_lines(
                    upcoming,
                    if last { source(front + depth, 0) } else { source(front, left + breadth) },
                );
                let mut shares = upcoming.chunks(upcoming.len().div_ceil(tiles).max(1));

                let c = c.rows(top..top + height).columns(left..left + breadth);
                for row in (0..c.height).step_by(rows) {
                    let tile = Tile {
                        c: c.rows(row..row + rows),
                        add: add || front > 0,
                        a: block[row / GROUP * GROUP * steps + row % GROUP..].as_ptr(),
                        b: panel.as_ptr(),
                        steps,
                        upcoming: shares.next().unwrap_or_default(),
                    };
                    // SAFETY: the panels were packed for this tile, and the caller has `c` to itself.
                    unsafe {
                        match (rows, vectors) {
                            (GROUP, 1) => tile.run::<A, GROUP, 1>(arithmetic),
                            (GROUP, 2) => tile.run::<A, GROUP, 2>(arithmetic),
                            (GROUP, _) => tile.run::<A, GROUP, 3>(arithmetic),
                            (_, 1) => tile.run::<A, { GROUP / 2 }, 1>(arithmetic),
                            (_, _) => tile.run::<A, { GROUP / 2 }, 2>(arithmetic),
                        }
                    }
                }
            }
        }
    }
}

/// Lists the cache lines of `matrix`, if its rows or its columns are dense.
fn list_lines(lines: &mut Vec<*const u8>, matrix: Matrix<'_>) {
    lines.clear();
    let matrix = if matrix.across == 1 { matrix } else { matrix.transposed() };
    if matrix.across == 1 && matrix.width > 0 {
        for row in 0..matrix.height {
            let start = matrix.rows(row..row + 1).ptr.cast_const();
            let count = (start.addr() % CACHE_LINE + matrix.width * matrix.dtype.size())
                .div_ceil(CACHE_LINE);
            lines.extend((0..count).map(|line| start.wrapping_add(line * CACHE_LINE)));
        }
    }
}

/// The part of a product whose sums fit in registers.
struct Tile<'a> {
    c: Matrix<'a>,
    add: bool,
    /// [`GROUP`] values for each step.
    a: *const f32,
    /// The tile's vectors for each step.
    b: *const f32,
    steps: usize,
    /// Lines to prefetch on the way.
    upcoming: &'a [*const u8],
}

impl Tile<'_> {
    /// # Safety
    /// The panels must hold `steps` steps of `ROWS` values and `WIDE` vectors, which cover `c`, and
    /// nothing else may use `c` meanwhile.
    #[inline(always)]
    unsafe fn run<A: Arithmetic, const ROWS: usize, const WIDE: usize>(self, arithmetic: A) {
        const UNROLL: usize = 4;
        let simd = arithmetic.simd();
        let (c, lanes) = (self.c.ptr.cast::<f32>(), A::Simd::F32_LANES);
        let at = |row: usize, vector: usize| {
            c.wrapping_add(row.wrapping_mul(self.c.down).wrapping_add(vector * lanes))
        };
        for row in 0..ROWS {
            (0..WIDE).for_each(|vector| prefetch(at(row, vector)));
        }
        let mut sums = [[simd.splat_f32s(0.0); WIDE]; ROWS];
        let (mut a, mut b) = (self.a, self.b.cast::<[Vector<A>; WIDE]>());
        // SAFETY: the panels are read once through, and `c` only within its height and width.
        unsafe {
            macro_rules! step {
                () => {
                    let vectors = b.read_unaligned();
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let factor = simd.splat_f32s(*a.add(row));
                        for vector in 0..WIDE {
                            sums[vector] =
                                arithmetic.multiply_add(factor, vectors[vector], sums[vector]);
                        }
                    }
                    (a, b) = (a.add(GROUP), b.add(1));
                };
            }
            let mut upcoming = self.upcoming.iter();
            for _ in 0..self.steps / UNROLL {
                if let Some(&line) = upcoming.next() {
                    prefetch(line);
                }
                for _ in 0..UNROLL {
                    step!();
                }
            }
            for _ in 0..self.steps % UNROLL {
                step!();
            }

            if self.c.height == ROWS && self.c.width == WIDE * lanes {
                for (row, sums) in sums.iter().enumerate() {
                    for (vector, &sum) in sums.iter().enumerate() {
                        let out = at(row, vector).cast::<Vector<A>>();
                        out.write_unaligned(if self.add {
                            simd.add_f32s(out.read_unaligned(), sum)
                        } else {
                            sum
                        });
                    }
                }
            } else {
                // A copy, so that the sums themselves never need an address.
                let spilled = sums;
                for (row, sums) in spilled.iter().enumerate().take(self.c.height) {
                    let out = std::slice::from_raw_parts_mut(at(row, 0), self.c.width);
                    for (out, &sum) in out.iter_mut().zip(bytemuck::cast_slice::<_, f32>(sums)) {
                        *out = if self.add { *out + sum } else { sum };
                    }
                }
            }
        }
    }
}
