//! The kernel that keeps its sums in vector registers.

use pulp::Simd;

use super::ahead::Ahead;
use super::packed::{Kernel, Shape, Tile};
use crate::cpu::simd::prefetch;

pub(super) type Vector<A> = <<A as Arithmetic>::Simd as Simd>::f32s;

/// What the lanes of a vector hold, and how they are multiplied.
pub(super) trait Arithmetic: Copy {
    type Simd: Simd;
    /// As [`Shape::terms`].
    const TERMS: usize;

    fn simd(self) -> Self::Simd;

    /// Runs `work` with the instructions. Only code that is inlined into it gains them.
    fn enable(self, work: impl FnOnce());

    fn multiply_add(self, a: Vector<Self>, b: Vector<Self>, sum: Vector<Self>) -> Vector<Self>;
}

/// Each lane holds one value, as an `f32`.
#[derive(Clone, Copy)]
pub(super) struct Widened<S>(pub S);

impl<S: Simd> Arithmetic for Widened<S> {
    type Simd = S;
    const TERMS: usize = 1;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn enable(self, work: impl FnOnce()) {
        self.0.vectorize(work);
    }

    #[inline(always)]
    fn multiply_add(self, a: S::f32s, b: S::f32s, sum: S::f32s) -> S::f32s {
        self.0.mul_add_e_f32s(a, b, sum)
    }
}

/// Whether there are 32 vector registers, and not 16.
const fn is_roomy<S: Simd>() -> bool {
    S::REGISTER_COUNT >= 32 || S::F32_LANES >= 16
}

impl<A: Arithmetic> Kernel for A {
    fn shape(&self) -> Shape {
        let lanes = A::Simd::F32_LANES;
        // The larger tile reads its panels twice as fast, so they must fit in the second-level cache.
        let (most, breadth) =
            if is_roomy::<A::Simd>() { ([8, 3 * lanes], 288) } else { ([6, 2 * lanes], 512) };
        Shape { terms: A::TERMS, most, unit: [2, lanes, 1], block: [48, breadth], can_add: true }
    }

    unsafe fn multiply(&mut self, tile: &Tile, ahead: &mut Ahead) {
        // SAFETY: each arm has the tile's rows and vectors.
        unsafe {
            match (tile.columns / A::Simd::F32_LANES, const { is_roomy::<A::Simd>() }) {
                (1, _) => with_vectors::<A, 1>(*self, tile, ahead),
                (3, true) => with_vectors::<A, 3>(*self, tile, ahead),
                _ => with_vectors::<A, 2>(*self, tile, ahead),
            }
        }
    }
}

#[inline(always)]
unsafe fn with_vectors<A: Arithmetic, const WIDE: usize>(it: A, tile: &Tile, ahead: &mut Ahead) {
    // SAFETY: each arm has the tile's rows.
    unsafe {
        match (tile.rows, const { is_roomy::<A::Simd>() }) {
            (2, _) => run::<A, 2, WIDE>(it, tile, ahead),
            (4, _) => run::<A, 4, WIDE>(it, tile, ahead),
            (8, true) => run::<A, 8, WIDE>(it, tile, ahead),
            _ => run::<A, 6, WIDE>(it, tile, ahead),
        }
    }
}

/// # Safety
/// As for [`Kernel::multiply`], with a tile of `ROWS` rows of `WIDE` vectors.
#[inline(always)]
unsafe fn run<A: Arithmetic, const ROWS: usize, const WIDE: usize>(
    arithmetic: A,
    tile: &Tile,
    ahead: &mut Ahead,
) {
    const UNROLL: usize = 4;
    let (simd, lanes) = (arithmetic.simd(), A::Simd::F32_LANES);
    let &Tile { steps, a: (mut a, pitch), mut b, c: (c, spread), add, .. } = tile;
    let out = move |row: usize, vector: usize| {
        c.wrapping_add(row.wrapping_mul(spread).wrapping_add(vector * lanes)).cast::<Vector<A>>()
    };
    arithmetic.enable(
        // SAFETY: the rows and the panel are read once through, and the sums lie within the tile.
        #[inline(always)]
        move || unsafe {
            let breadth = arithmetic.shape().most[1];
            for row in 0..ROWS {
                (0..WIDE).for_each(|vector| prefetch(out(row, vector)));
            }
            let mut sums = [[simd.splat_f32s(0.0); WIDE]; ROWS];
            macro_rules! step {
                () => {
                    let vectors = b.cast::<[Vector<A>; WIDE]>().read_unaligned();
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let factor =
                            simd.splat_f32s(a.add(row.wrapping_mul(pitch)).read_unaligned());
                        for i in 0..WIDE {
                            sums[i] = arithmetic.multiply_add(factor, vectors[i], sums[i]);
                        }
                    }
                    (a, b) = (a.add(1), b.add(breadth));
                };
            }
            for _ in 0..steps / UNROLL {
                ahead.advance();
                for _ in 0..UNROLL {
                    step!();
                }
            }
            for _ in 0..steps % UNROLL {
                step!();
            }
            for (row, sums) in sums.iter().enumerate() {
                for (vector, &sum) in sums.iter().enumerate() {
                    let out = out(row, vector);
                    out.write_unaligned(if add {
                        simd.add_f32s(out.read_unaligned(), sum)
                    } else {
                        sum
                    });
                }
            }
        },
    );
}
