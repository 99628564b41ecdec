//! Each kernel for many rows, emulated on every processor and on the real instructions where they are.

use half::bf16;
use pulp::{Scalar128b, Scalar256b, Scalar512b};

use super::choice::{Choice, Product, passes_trial, stored};
use super::packed::{self, DEPTH, Kernel};
use super::vectors::Widened;
use super::{Matrix, amx, emulation, pairs};

fn of(mut kernel: impl Kernel) -> impl FnMut(Matrix<'_>, bool, Matrix<'_>, Matrix<'_>) {
    // SAFETY: these tests give `bf16` operands that fit, and borrow the results mutably.
    move |c, add, a, b| unsafe { packed::product(&mut kernel, c, add, a, b) }
}

fn emulated_tiles() -> impl Kernel {
    // SAFETY: these registers are its own.
    unsafe { amx::Tiles::new(emulation::Amx::default()) }
}

fn numbers(len: usize, mut number: impl FnMut() -> f32) -> Vec<bf16> {
    (0..len).map(|_| bf16::from_f32(number())).collect()
}

/// Integers make every sum exact. Each matrix lies within a larger one, whose other elements would
/// show if they were read or written.
fn assert_exact(product: &mut Product<'_>) {
    let mut rng = fastrand::Rng::with_seed(1);
    let ragged =
        [[1, 1, 1], [5, 33, 70], [70, 33, 5], [49, 97, 51], [3, DEPTH + 7, 35], [9, 5, 531]];
    let whole = [[32, 64, 96], [96, 64, 32], [32, DEPTH + 64, 32]];
    for [m, k, n] in ragged.into_iter().chain(whole) {
        for (turn_a, turn_b, margin) in (0..8).map(|i| (i & 1 > 0, i & 2 > 0, 1 + i / 4)) {
            let mut operand = |[height, width]: [usize; 2], is_turned| {
                let size = [height + 2 * margin, width + 2 * margin];
                let mut values = vec![bf16::NAN; size[0] * size[1]];
                let own = numbers(height * width, || rng.i8(-9..10).into());
                for (i, &value) in own.iter().enumerate() {
                    let (row, column) = (i / width + margin, i % width + margin);
                    values
                        [if is_turned { column * size[0] + row } else { row * size[1] + column }] =
                        value;
                }
                (own, values)
            };
            let ((a, mut all_a), (b, mut all_b)) =
                (operand([m, k], turn_a), operand([k, n], turn_b));
            let within = |all, [height, width]: [usize; 2], is_turned| {
                let all = stored(all, [height + 2 * margin, width + 2 * margin], is_turned);
                all.rows(margin..margin + height).columns(margin..margin + width)
            };
            let (left, right) =
                (within(&mut all_a, [m, k], turn_a), within(&mut all_b, [k, n], turn_b));
            let sum = |i: usize, j: usize| {
                (0..k).map(|at| a[i * k + at].to_f32() * b[at * n + j].to_f32()).sum::<f32>()
            };
            let places = (0..=m).flat_map(|i| (0..=n).map(move |j| (i, j)));
            let sums: Vec<_> = places.map(|(i, j)| (i < m && j < n).then(|| sum(i, j))).collect();
            let case = format!("{m}x{k}x{n}, turned {turn_a} and {turn_b}, margin {margin}");

            let mut c = vec![0.5f32; sums.len()];
            for (add, times) in [(false, 1.0), (true, 2.0)] {
                product(
                    Matrix::dense_mut(&mut c, n + 1).rows(0..m).columns(0..n),
                    add,
                    left,
                    right,
                );
                let want = sums.iter().map(|sum| sum.map_or(0.5, |sum| times * sum));
                assert!(want.eq(c.iter().copied()), "{case}");
            }
            if k <= DEPTH {
                let mut c = vec![bf16::PI; sums.len()];
                product(
                    Matrix::dense_mut(&mut c, n + 1).rows(0..m).columns(0..n),
                    false,
                    left,
                    right,
                );
                let want = sums.iter().map(|sum| sum.map_or(bf16::PI, bf16::from_f32));
                assert!(want.eq(c), "{case}, rounded");
            }
        }
    }
}

/// Threads cut a product at different places, and that must not change how a sum rounds.
fn assert_alike_in_parts(product: &mut Product<'_>) {
    let (mut rng, [m, k, n]) = (fastrand::Rng::with_seed(2), [64, DEPTH + 64, 64]);
    let [mut a, mut b] = [m * k, k * n].map(|len| numbers(len, || rng.f32() - 0.5));
    let (a, b) = (stored(&mut a, [m, k], false), stored(&mut b, [k, n], true));
    let (mut whole, mut parts) = (vec![0f32; m * n], vec![0f32; m * n]);
    product(Matrix::dense_mut(&mut whole, n), false, a, b);
    for rows in [0..13, 13..m] {
        product(Matrix::dense_mut(&mut parts, n).rows(rows.clone()), false, a.rows(rows), b);
    }
    assert!(whole == parts);
}

fn assert_sound(product: &mut Product<'_>) {
    assert_exact(product);
    assert_alike_in_parts(product);
    assert!(passes_trial(product));
}

#[test]
fn vectors_of_every_width_multiply() {
    assert_sound(&mut of(Widened(Scalar128b)));
    assert_sound(&mut of(Widened(Scalar256b)));
    assert_sound(&mut of(Widened(Scalar512b)));
}

#[test]
fn emulated_pairs_multiply() {
    assert_sound(&mut of(emulation::Pairs));
}

#[test]
fn emulated_tiles_multiply() {
    assert_sound(&mut of(emulated_tiles()));
}

#[test]
fn each_kernel_of_this_processor_multiplies() {
    let (pairs, amx) =
        (pairs::Pairs::detect().map(Choice::Pairs), amx::Amx::detect().map(Choice::Amx));
    println!("AVX-512 BF16 is here: {}; AMX is here: {}", pairs.is_some(), amx.is_some());
    for choice in [Some(Choice::Widened), pairs, amx].into_iter().flatten() {
        // SAFETY: as in `of`.
        assert_sound(&mut |c, add, a, b| unsafe { choice.product(c, add, a, b) });
    }
}

#[test]
fn a_faulty_kernel_fails_its_trial() {
    let mut sound = of(emulated_tiles());
    assert!(!passes_trial(&mut |c, _, a, b| sound(c, false, a, b)), "it never adds");
    assert!(
        !passes_trial(&mut |c, add, a, b| {
            let even = 0..a.width & !1;
            sound(c, add, a.columns(even.clone()), b.rows(even));
        }),
        "it drops an odd last term"
    );
}
