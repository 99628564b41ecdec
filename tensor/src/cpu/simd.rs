//! Loops compiled once for each instruction set, of which the best is chosen at run time.

use crate::real::Real;

/// Runs the expression with the widest vectors at hand. Only code that is inlined into it gains them.
/// It takes what it names by value, since a scalar behind a reference might alias the results.
macro_rules! vectorized {
    ($body:expr) => {
        $crate::cpu::simd::dispatch(
            #[inline(always)]
            move || $body,
        )
    };
}
pub(super) use vectorized;

#[inline(always)]
pub(super) fn dispatch<T>(body: impl FnOnce() -> T) -> T {
    struct Body<F>(F);

    impl<T, F: FnOnce() -> T> pulp::WithSimd for Body<F> {
        type Output = T;

        #[inline(always)]
        fn with_simd<S: pulp::Simd>(self, _: S) -> T {
            self.0()
        }
    }

    pulp::Arch::new().dispatch(Body(body))
}

/// Asks for the cache line at `address`, which need not be valid, to be brought near.
#[inline(always)]
pub(super) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing and cannot fault.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Folds pairs of elements into independent partial results, so that the loop vectorises and the
/// rounding errors of a sum stay small.
#[inline(always)]
fn fold<T: Copy, R: Real>(
    (a, b): (&[T], &[T]),
    start: R,
    term: impl Fn(T, T) -> R,
    join: impl Fn(R, R) -> R,
) -> R {
    const WIDTH: usize = 32;
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<WIDTH>(), b.as_chunks::<WIDTH>());
    let mut partial = [start; WIDTH];
    for (a, b) in a.iter().zip(b) {
        for i in 0..WIDTH {
            partial[i] = join(partial[i], term(a[i], b[i]));
        }
    }
    let rest = a_rest.iter().zip(b_rest).fold(start, |rest, (&a, &b)| join(rest, term(a, b)));
    // Opaque, or the compiler narrows the loop above to suit the halving below.
    let mut partial = std::hint::black_box(partial);
    for half in [16, 8, 4, 2, 1] {
        for i in 0..half {
            partial[i] = join(partial[i], partial[i + half]);
        }
    }
    join(partial[0], rest)
}

pub(super) fn sum<R: Real>(x: &[R]) -> R {
    vectorized!(fold((x, x), R::ZERO, |x, _| x, |a, b| a + b))
}

pub(super) fn dot<R: Real>(a: &[R], b: &[R]) -> R {
    vectorized!(fold((a, b), R::ZERO, |a, b| a * b, |a, b| a + b))
}

pub(super) fn sum_of_squares<T: Copy + Into<f64>>(x: &[T]) -> f64 {
    vectorized!(fold((x, x), 0.0, |x, _| x.into() * x.into(), |a, b| a + b))
}

/// The largest element that is not NaN.
pub(super) fn max<R: Real>(x: &[R]) -> R {
    vectorized!(fold((x, x), R::NEG_INFINITY, |x, _| x, |a, b| if b > a { b } else { a }))
}

/// Replaces each `x` with `exp(x - shift)`.
pub(super) fn exp_minus<R: Real>(x: &mut [R], shift: R) {
    vectorized!(for x in x {
        *x = (*x - shift).exp();
    });
}

/// Replaces each `x` with `(x - shift) * scale`.
pub(super) fn shift_and_scale<R: Real>(x: &mut [R], shift: R, scale: R) {
    vectorized!(for x in x {
        *x = (*x - shift) * scale;
    });
}
