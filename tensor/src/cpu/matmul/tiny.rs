//! The product of matrices so small that preparing them would cost more than multiplying them.

use pulp::Simd;

use super::Matrix;
use crate::DType;

/// How many rows of `a` share each load from `b`.
const ROWS: usize = 8;

pub(super) fn suits(a: Matrix<'_>, b: Matrix<'_>) -> bool {
    let small = a.height * a.width <= 128 && b.width <= 16;
    small && a.dtype == DType::F32 && b.dtype == DType::F32 && b.across == 1
}

/// # Safety
/// As for [`super::product`], with `c` in `f32`, for operands that this kernel [`suits`].
pub(super) unsafe fn product(c: Matrix<'_>, add: bool, a: Matrix<'_>, b: Matrix<'_>) {
    struct TinyProduct<'a>(Matrix<'a>, bool, Matrix<'a>, Matrix<'a>);

    impl pulp::WithSimd for TinyProduct<'_> {
        type Output = ();

        #[inline(always)]
        fn with_simd<S: Simd>(self, simd: S) {
            let Self(c, add, a, b) = self;
            for left in (0..c.width).step_by(S::F32_LANES) {
                let len = S::F32_LANES.min(c.width - left);
                for top in (0..c.height).step_by(ROWS) {
                    // Rows past the last repeat it, and are not stored.
                    let rows: [usize; ROWS] = std::array::from_fn(|i| (top + i).min(c.height - 1));
                    let mut sums = [simd.splat_f32s(0.0); ROWS];
                    // SAFETY: each index is within its matrix, and the caller has `c` to itself.
                    unsafe {
                        for step in 0..a.width {
                            let terms = std::slice::from_raw_parts(b.at(step, left), len);
                            let terms = simd.partial_load_f32s(terms);
                            for (sum, row) in sums.iter_mut().zip(rows) {
                                let factor = simd.splat_f32s(*a.at(row, step));
                                *sum = simd.mul_add_e_f32s(factor, terms, *sum);
                            }
                        }
                        for (row, mut sum) in (top..c.height).zip(sums) {
                            let out = std::slice::from_raw_parts_mut(c.at(row, left), len);
                            if add {
                                sum = simd.add_f32s(sum, simd.partial_load_f32s(out));
                            }
                            simd.partial_store_f32s(out, sum);
                        }
                    }
                }
            }
        }
    }

    pulp::Arch::new().dispatch(TinyProduct(c, add, a, b));
}
