//! Operators that treat each element alone.

use std::f64::consts::{PI, SQRT_2};

use ndarray::{ArrayD, Zip};
use shardwise_tensor::seam::fused::{self};
use shardwise_tensor::*;

use crate::oracle::*;

on_each_device!(
    unary_operators_match_their_formulas,
    unary_operators_hold_at_the_extremes,
    binary_operators_broadcast,
    scalars_are_not_rounded_to_half,
    integers_wrap_and_divide_by_zero,
    select_takes_nothing_from_the_other_side,
    combine_rounds_once_and_keeps_nan,
);

fn unary(op: Unary, x: f64) -> f64 {
    match op {
        Unary::Neg => -x,
        Unary::Abs => x.abs(),
        Unary::Sign => f64::from(x > 0.0) - f64::from(x < 0.0),
        Unary::Exp => x.exp(),
        Unary::Log => x.ln(),
        Unary::Sqrt => x.sqrt(),
        Unary::Rsqrt => x.sqrt().recip(),
        Unary::Reciprocal => x.recip(),
        Unary::Tanh => x.tanh(),
        Unary::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Relu => binary(Binary::Maximum, x, 0.0),
        Unary::Silu => x / (1.0 + (-x).exp()),
        Unary::Gelu => 0.5 * x * (1.0 + libm::erf(x / SQRT_2)),
        Unary::GeluTanh => {
            0.5 * x * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
        }
        Unary::Floor => x.floor(),
        Unary::Log1p => x.ln_1p(),
        Unary::Softplus if x > 700.0 => x,
        Unary::Softplus => x.exp().ln_1p(),
        _ => panic!("{op} has no oracle"),
    }
}

fn binary(op: Binary, a: f64, b: f64) -> f64 {
    let slope = |op| {
        let rise = |h: f64| unary(op, a + h) - unary(op, a - h);
        (8.0 * rise(1e-3) - rise(2e-3)) / 12e-3
    };
    match op {
        Binary::Maximum | Binary::Minimum if a.is_nan() || b.is_nan() => f64::NAN,
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => a / b,
        Binary::Maximum => a.max(b),
        Binary::Minimum => a.min(b),
        Binary::Pow => a.powf(b),
        Binary::SwiGlu => unary(Unary::Silu, a) * b,
        Binary::SiluGrad => slope(Unary::Silu) * b,
        Binary::GeluGrad => slope(Unary::Gelu) * b,
        Binary::GeluTanhGrad => slope(Unary::GeluTanh) * b,
        Binary::Eq => (a == b).into(),
        Binary::Ne => (a != b).into(),
        Binary::Lt => (a < b).into(),
        Binary::Le => (a <= b).into(),
        Binary::Gt => (a > b).into(),
        Binary::Ge => (a >= b).into(),
        Binary::Remainder if b < 0.0 => -(-a).rem_euclid(b),
        Binary::Remainder => a.rem_euclid(b),
        _ => panic!("{op} has no oracle"),
    }
}

fn unary_operators_match_their_formulas(device: Device) -> Result<()> {
    let mut inputs = Inputs::new(device);
    for &op in Unary::ALL {
        for &dtype in DType::ALL {
            for shape in [&[][..], &[0, 2], &[3, 5, 67]] {
                let x = inputs.any(shape, dtype)?;
                if (op, dtype) == (Unary::Neg, DType::Bool) {
                    assert_refused(x.unary(op), "has no negative");
                } else if dtype.is_float() || op.takes_integers() {
                    assert_close(&x.unary(op)?, &array(&x).mapv(|x| unary(op, x)), 4.0);
                } else {
                    assert_refused(x.unary(op), "needs floats");
                }
            }
        }
    }
    Ok(())
}

fn unary_operators_hold_at_the_extremes(device: Device) -> Result<()> {
    let mut values: Vec<f64> = (-1200..1200).map(|i| f64::from(i) / 13.0).collect();
    values.extend([
        f64::NAN,
        f64::INFINITY,
        f64::NEG_INFINITY,
        -0.0,
        88.7,
        88.8,
        1e-20,
        1e10,
        -1e10,
    ]);
    let x = vector(&values, DType::F32, device)?;
    for &op in Unary::ALL {
        assert_close(&x.unary(op)?, &array(&x).mapv(|x| unary(op, x)), 4.0);
    }
    // Small results are right to their own last digits too.
    let small = vector(&[-80.0, -9.0, -0.36, -0.34, 1e-3, 1e-20], DType::F32, device)?;
    for op in [Unary::Exp, Unary::Tanh, Unary::Sigmoid, Unary::Softplus] {
        for (got, x) in array(&small.unary(op)?).into_iter().zip(array(&small)) {
            assert!((got / unary(op, x) - 1.0).abs() < 5e-7, "{op}({x}) is not {got}");
        }
    }
    Ok(())
}

fn binary_operators_broadcast(device: Device) -> Result<()> {
    let mut inputs = Inputs::new(device);
    let mut check = |op: Binary, dtype: DType, [left, right, shape]: [&[usize]; 3]| {
        let (a, b) = (inputs.any(left, dtype)?, inputs.any(right, dtype)?);
        let mut want = ArrayD::zeros(shape);
        Zip::from(&mut want).and_broadcast(&array(&a)).and_broadcast(&array(&b)).for_each(
            |want, &a, &b| {
                let exact = binary(op, a, b);
                *want = if dtype.is_float() {
                    exact
                } else if exact.is_finite() {
                    exact.trunc()
                } else {
                    0.0
                };
            },
        );
        // The oracle's slopes are differences, good to ten digits.
        let ulps = if op.name().ends_with("grad") && dtype == DType::F64 { 1e6 } else { 8.0 };
        let got = a.binary(op, &b)?;
        assert_eq!(got.dtype(), if op.is_comparison() { DType::Bool } else { dtype });
        assert_close(&got, &want, ulps);
        Ok::<_, Error>(())
    };
    for &op in Binary::ALL {
        for &dtype in DType::ALL.iter().filter(|dtype| dtype.is_float() || op.takes_integers()) {
            check(op, dtype, [&[3, 1, 37], &[5, 1], &[3, 5, 37]])?;
            check(op, dtype, [&[], &[7], &[7]])?;
            check(op, dtype, [&[0, 1], &[3], &[0, 3]])?;
        }
    }
    check(Binary::Sub, DType::F32, [&[101, 2051], &[2051], &[101, 2051]])
}

fn scalars_are_not_rounded_to_half(device: Device) -> Result<()> {
    let x = Inputs::new(device).any(&[3, 1500], DType::BF16)?;
    for (op, scalar) in [(Binary::Mul, 1.003), (Binary::Pow, 2.0), (Binary::Lt, 1.001)] {
        assert_close(
            &x.binary_scalar(op, scalar.into())?,
            &array(&x).mapv(|x| binary(op, x, scalar)),
            1.0,
        );
    }
    assert_refused(x.to_dtype(DType::I64)?.binary_scalar(Binary::Mul, 0.5.into()), "needs floats");
    Ok(())
}

fn integers_wrap_and_divide_by_zero(device: Device) -> Result<()> {
    let x = Tensor::from_vec(vec![i64::MIN, i64::MAX, -7], &[3])?.to_device(device)?;
    let with = |op, scalar: i64| x.binary_scalar(op, scalar.into())?.to_vec::<i64>();
    assert_eq!(with(Binary::Add, 1)?, [i64::MIN + 1, i64::MIN, -6]);
    assert_eq!(with(Binary::Div, -1)?, [i64::MIN, -i64::MAX, 7]);
    assert_eq!(with(Binary::Div, 0)?, [0; 3]);
    assert_eq!(with(Binary::Remainder, 3)?, [1, 1, 2]);
    assert_eq!(with(Binary::Remainder, i64::MIN)?, [0, -1, -7]);
    assert_eq!([with(Binary::Remainder, -1)?, with(Binary::Remainder, 0)?], [[0; 3]; 2]);
    assert_eq!(with(Binary::Pow, 3)?, [0, i64::MAX, -343]);
    Ok(())
}

fn select_takes_nothing_from_the_other_side(device: Device) -> Result<()> {
    let mut inputs = Inputs::new(device);
    for &dtype in DType::ALL {
        let (condition, a) = (inputs.any(&[5, 1, 9], DType::Bool)?, inputs.any(&[5, 3, 9], dtype)?);
        let b = Tensor::full(&[], f64::NAN, dtype, device)?;
        let other = array(&b).sum();
        let want = Zip::from(&array(&a))
            .and_broadcast(&array(&condition))
            .map_collect(|&a, &c| if c == 0.0 { other } else { a });
        assert_close(&condition.where_else(&a, &b)?, &want, 0.0);
    }
    Ok(())
}

fn combine_rounds_once_and_keeps_nan(device: Device) -> Result<()> {
    let mut inputs = Inputs::new(device);
    for op in [Reduction::Sum, Reduction::Max, Reduction::Min, Reduction::Product] {
        for &dtype in DType::ALL {
            for count in [1, 2, 3, 4, 7] {
                let len = if dtype == DType::F32 { 20_003 } else { 515 };
                let mut parts =
                    (0..count).map(|_| inputs.any(&[2, len], dtype)).collect::<Result<Vec<_>>>()?;
                parts[count / 2]
                    .write(&[1, 3], &Tensor::full(&[1, 1], f64::NAN, dtype, device)?)?;
                let join = |a: ArrayD<f64>, b| {
                    Zip::from(&a).and(&b).map_collect(|&a, &b| binary(op.binary(), a, b))
                };
                let want = parts.iter().map(array).reduce(join).unwrap();
                assert_close(&fused::combine(op, &parts.iter().collect::<Vec<_>>())?, &want, 8.0);
            }
        }
    }
    Ok(())
}

#[test]
fn operands_that_disagree_are_named() -> Result<()> {
    let x = Tensor::zeros(&[2, 3], DType::F32, Device::Cpu)?;
    assert_refused(x.binary(Binary::Add, &x.transpose(0, 1)?), "f32[2, 3] and f32[3, 2]");
    assert_refused(x.binary(Binary::Add, &x.to_dtype(DType::F16)?), "cast one");
    assert_refused(x.where_else(&x, &x), "must be bool");
    assert_refused(fused::combine(Reduction::Sum, &[&x, &x.narrow(0, 0, 1)?]), "must be f32[2, 3]");
    Ok(())
}
