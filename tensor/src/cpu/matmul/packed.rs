//! The product of many rows, where arithmetic is the limit. These are the loops around a [`Kernel`].
//!
//! One operand is packed into panels, a block at a time. The other passes by in strips of rows, which
//! are read where they lie if the kernel can, and each strip is prefetched during the one before.
//! With few rows in `a`, the product is made as `(bᵀ aᵀ)ᵀ`. Inference then packs no weight, holds no
//! second copy of one, and hardly waits for those that come cold from memory.

use std::cell::Cell;

use super::Matrix;
use super::ahead::{Ahead, CACHE_LINE};
use super::pack::{pack, pack_pairs, unpack};
use crate::cpu::line::sized;

/// The most terms of a sum that one block has.
pub(super) const DEPTH: usize = 1024;
const LINE: usize = CACHE_LINE / size_of::<f32>();

// Packing is too quick to allocate for, and each thread packs for itself.
thread_local! {
    static SCRATCH: Cell<Vec<Vec<f32>>> = const { Cell::new(Vec::new()) };
}

/// Lends `work` so many lanes of arbitrary values, which start on a cache line.
pub(super) fn with_scratch(len: usize, work: impl FnOnce(&mut [f32])) {
    let mut spare = SCRATCH.take();
    let mut own = spare.pop().unwrap_or_default();
    SCRATCH.set(spare);
    let lanes = sized(&mut own, len + LINE);
    let misalignment = lanes.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<f32>();
    work(&mut lanes[misalignment..][..len]);
    let mut spare = SCRATCH.take();
    spare.push(own);
    SCRATCH.set(spare);
}

/// Multiplies the part of a product whose sums fit in registers.
pub(super) trait Kernel {
    fn shape(&self) -> Shape;

    /// # Safety
    /// The tile must have the kernel's [`Shape`] and point to all that it says, and nothing else may
    /// use its sums meanwhile.
    unsafe fn multiply(&mut self, tile: &Tile, ahead: &mut Ahead);
}

/// The tiles that a kernel takes. It reads lanes of 32 bits, and one of each operand in a step.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    /// How many terms of a sum a lane holds: one `f32`, or two `bf16`.
    pub terms: usize,
    /// The most rows and columns.
    pub most: [usize; 2],
    /// What the rows, the columns and the steps are multiples of.
    pub unit: [usize; 3],
    /// How many rows pass by together, a multiple of the most in a tile, and about how many columns
    /// are packed together.
    pub block: [usize; 2],
    /// Whether it can add its finished sums to those in memory.
    pub can_add: bool,
}

/// One call of a [`Kernel`]. Strides are in lanes.
pub(super) struct Tile {
    pub rows: usize,
    pub columns: usize,
    pub steps: usize,
    /// Rows of `steps` lanes, and their stride. They need not be aligned.
    pub a: (*const f32, usize),
    /// For each step, a lane for the most columns that a tile has.
    pub b: *const f32,
    /// The sums, and the stride of their rows.
    pub c: (*mut f32, usize),
    /// Whether the sums are added to, and not set.
    pub add: bool,
}

/// The size, a multiple of `unit`, that cuts `len` into the fewest even blocks of about `most` or less.
fn even_block(len: usize, most: usize, unit: usize) -> usize {
    len.div_ceil(len.div_ceil(most)).next_multiple_of(unit)
}

/// # Safety
/// As for [`super::product`], with `c` in `f32`, or in `bf16` if it is set to sums of at most [`DEPTH`]
/// terms. A kernel of two terms takes only `bf16`.
pub(super) unsafe fn product(
    kernel: &mut dyn Kernel,
    c: Matrix<'_>,
    add: bool,
    a: Matrix<'_>,
    b: Matrix<'_>,
) {
    let Shape { terms, most, unit, block: [strip, breadth], can_add } = kernel.shape();
    let is_turned = a.height < b.width && a.height < a.width;
    let (c, a, b) =
        if is_turned { (c.transposed(), b.transposed(), a.transposed()) } else { (c, a, b) };
    let depth = even_block(a.width, DEPTH, terms * LINE);
    let breadth = even_block(b.width, breadth, most[1]);
    // Rows that are a power of two apart would share their places in the cache.
    let (pitch, spread) = (depth / terms + LINE, breadth + LINE);
    let sizes =
        [breadth * depth / terms, strip * pitch, strip * spread, (terms - 1) * strip * pitch];
    with_scratch(sizes.iter().sum(), |mut scratch| {
        let [block, copy, sums, spare] =
            sizes.map(|len| scratch.split_off_mut(..len).unwrap_or_default());
        for left in (0..b.width).step_by(breadth) {
            for front in (0..a.width).step_by(depth) {
                let (a, b) = (a.columns(front..front + depth), b.rows(front..front + depth));
                let (b, c) = (b.columns(left..left + breadth), c.columns(left..left + breadth));
                let steps = a.width.div_ceil(terms).next_multiple_of(unit[2]);
                (if terms == 1 { pack } else { pack_pairs })(block, [steps, most[1]], b);
                let (add, columns) = (add || front > 0, b.width.next_multiple_of(unit[1]));
                for top in (0..a.height).step_by(strip) {
                    let next = a.rows(top + strip..top + 2 * strip);
                    let (a, c) = (a.rows(top..top + strip), c.rows(top..top + strip));
                    let rows = a.height.next_multiple_of(unit[0]);
                    let a = (a.lanes(terms).filter(|it| [it.height, it.width] == [rows, steps]))
                        .unwrap_or_else(|| copy_rows(copy, spare, [terms, pitch], a));
                    let is_direct = (can_add || !add)
                        && c.lanes(1).is_some_and(|it| [it.height, it.width] == [rows, columns]);
                    let out = if is_direct { c } else { Matrix::dense_mut(sums, spread) };
                    let mut ahead = Ahead::new(next, (!is_direct).then_some(c));
                    for column in (0..columns).step_by(most[1]) {
                        for row in (0..rows).step_by(most[0]) {
                            let tile = Tile {
                                rows: most[0].min(rows - row),
                                columns: most[1].min(columns - column),
                                steps,
                                a: (a.at(row, 0), a.down),
                                b: block[column * steps..].as_ptr(),
                                c: (out.at(row, column), out.down),
                                add: add && is_direct,
                            };
                            // SAFETY: what is no whole number of units was given room above, and
                            // the caller has `c` to itself.
                            unsafe { kernel.multiply(&tile, &mut ahead) };
                        }
                    }
                    if !is_direct {
                        // SAFETY: there is a sum for each element of `c`, which is the caller's.
                        unsafe { unpack(c, add, out) };
                    }
                }
            }
        }
    });
}

/// `from` as rows of `pitch` lanes in `copy`, with zeros after the last term of each.
fn copy_rows<'a>(
    copy: &'a mut [f32],
    spare: &mut [f32],
    [terms, pitch]: [usize; 2],
    from: Matrix<'_>,
) -> Matrix<'a> {
    if terms == 1 {
        pack(copy, [from.height, pitch], from);
    } else {
        let (steps, width) = (from.width.div_ceil(terms), from.height);
        let pairs = from.lanes(terms).unwrap_or_else(|| {
            pack_pairs(spare, [steps, width], from.transposed());
            Matrix::dense(&spare[..steps * width], width).transposed()
        });
        pack(copy, [from.height, pitch], pairs);
    }
    Matrix::dense(copy, pitch)
}
