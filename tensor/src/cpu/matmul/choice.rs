//! Which kernel multiplies many rows on this processor.

use std::io::{self, Write};
use std::sync::LazyLock;

use half::bf16;
use pulp::Simd;

use super::vectors::Widened;
use super::{Matrix, packed};
#[cfg(target_arch = "x86_64")]
use super::{amx, pairs};
use crate::DType;

/// The `bf16` instructions take subnormal numbers as zero. Shorter sums gain nothing, and keep theirs.
const SHORTEST: usize = 32;

#[derive(Clone, Copy)]
pub(super) enum Choice {
    /// The widest vectors of `f32`. Half precision then takes the same arithmetic, and half the memory.
    Widened,
    #[cfg(target_arch = "x86_64")]
    Pairs(pairs::Pairs),
    #[cfg(target_arch = "x86_64")]
    Amx(amx::Amx),
}

impl Choice {
    #[inline]
    pub fn of(a: Matrix<'_>, b: Matrix<'_>) -> Self {
        static FOR_BF16: LazyLock<Choice> = LazyLock::new(Choice::for_bf16);
        let suits = a.dtype == DType::BF16 && b.dtype == DType::BF16 && a.width >= SHORTEST;
        if suits { *FOR_BF16 } else { Self::Widened }
    }

    /// It goes by the kind of processor and not by a timing, so that every rank rounds alike.
    fn for_bf16() -> Self {
        let is_sound = |&(name, choice): &(&str, Self)| {
            // SAFETY: the trial's operands are `bf16`, and fit.
            let is_sound =
                passes_trial(&mut |c, add, a, b| unsafe { choice.product(c, add, a, b) });
            if !is_sound {
                let text =
                    format!("warning: the {name} kernel gave wrong results, and is not used\n");
                io::stderr().write_all(text.as_bytes()).ok();
            }
            is_sound
        };
        Self::faster().into_iter().find(is_sound).map_or(Self::Widened, |(_, choice)| choice)
    }

    /// The kernels that beat widening here, the best first.
    #[cfg(target_arch = "x86_64")]
    fn faster() -> Vec<(&'static str, Self)> {
        // AMD's cores multiply pairs as often as `f32`, which doubles the rate. Intel's do so half as
        // often or less.
        let is_amd = std::arch::x86_64::__cpuid(0).ebx == u32::from_le_bytes(*b"Auth");
        let amx = amx::Amx::detect().map(|it| ("AMX", Self::Amx(it)));
        let pairs = pairs::Pairs::detect().filter(|_| is_amd);
        amx.into_iter().chain(pairs.map(|it| ("AVX-512 BF16", Self::Pairs(it)))).collect()
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn faster() -> Vec<(&'static str, Self)> {
        Vec::new()
    }

    /// # Safety
    /// As for [`packed::product`].
    pub unsafe fn product(self, c: Matrix<'_>, add: bool, a: Matrix<'_>, b: Matrix<'_>) {
        struct WidenedProduct<'a>(Matrix<'a>, bool, Matrix<'a>, Matrix<'a>);

        impl pulp::WithSimd for WidenedProduct<'_> {
            type Output = ();

            fn with_simd<S: Simd>(self, simd: S) {
                let Self(c, add, a, b) = self;
                // SAFETY: the contract is the same.
                unsafe { packed::product(&mut Widened(simd), c, add, a, b) }
            }
        }

        match self {
            Self::Widened => pulp::Arch::new().dispatch(WidenedProduct(c, add, a, b)),
            #[cfg(target_arch = "x86_64")]
            // SAFETY: the contract is the same.
            Self::Pairs(mut pairs) => unsafe { packed::product(&mut pairs, c, add, a, b) },
            #[cfg(target_arch = "x86_64")]
            // SAFETY: as above, and the product calls nothing else that uses the tile registers.
            Self::Amx(amx) => unsafe { packed::product(&mut amx::Tiles::new(amx), c, add, a, b) },
        }
    }
}

/// Sets a matrix to the product of two more, or adds that to it.
pub(super) type Product<'a> = dyn FnMut(Matrix<'_>, bool, Matrix<'_>, Matrix<'_>) + 'a;

/// Whether `product` agrees with the plain kernel, on whole and on ragged tiles in every order. The
/// operands are small integers, so that no order of summing rounds.
pub(super) fn passes_trial(product: &mut Product<'_>) -> bool {
    let numbers = |len: usize, seed: usize| -> Vec<bf16> {
        let number = |i: usize| (i + seed).wrapping_mul(0x9e37_79b9) >> 13 & 31;
        (0..len).map(|i| bf16::from_f32(number(i) as f32 - 15.0)).collect()
    };
    [[64, 64, 64], [35, 67, 53]].into_iter().all(|[m, k, n]| {
        let (mut a, mut b) = (numbers(m * k, 1), numbers(k * n, 7919));
        [[false, false], [false, true], [true, false]].into_iter().all(|[turn_a, turn_b]| {
            let a = stored(&mut a, [m, k], turn_a);
            let b = stored(&mut b, [k, n], turn_b);
            let (mut got, mut want) = (vec![1f32; m * n], vec![1f32; m * n]);
            [false, true].into_iter().all(|add| {
                product(Matrix::dense_mut(&mut got, n), add, a, b);
                // SAFETY: the shapes fit, and the result is borrowed mutably.
                unsafe { Choice::Widened.product(Matrix::dense_mut(&mut want, n), add, a, b) };
                got == want
            })
        })
    })
}

/// `values` as a matrix of this size, by rows, or by columns if it `is_turned`.
pub(super) fn stored(
    values: &mut [bf16],
    [height, width]: [usize; 2],
    is_turned: bool,
) -> Matrix<'_> {
    match is_turned {
        true => Matrix::dense_mut(values, height).transposed(),
        false => Matrix::dense_mut(values, width),
    }
}
