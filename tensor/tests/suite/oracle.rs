//! Inputs in awkward layouts, and comparison with arrays of `f64`.

use fastrand::Rng;
use ndarray::{ArrayD, ArrayRef, Dimension};
use shardwise_tensor::context::Rank;
use shardwise_tensor::{DType, Device, ErrorKind, Result, Tensor};

pub const FLOATS: [DType; 4] = [DType::F32, DType::F64, DType::BF16, DType::F16];

/// A seeded source of tensors on one device.
pub struct Inputs {
    pub rng: Rng,
    device: Device,
}

impl Inputs {
    pub fn new(device: Device) -> Self {
        Self { rng: Rng::with_seed(7), device }
    }

    /// A contiguous tensor of floats in -2..2, or of small integers.
    pub fn dense(&mut self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let values = ArrayD::from_shape_simple_fn(shape, || match dtype {
            DType::Bool => f64::from(self.rng.bool()),
            DType::U8 | DType::U32 => f64::from(self.rng.u8(..6)),
            DType::I64 | DType::I32 => f64::from(self.rng.i8(-5..6)),
            _ => self.rng.f64() * 4.0 - 2.0,
        });
        tensor(&values, dtype, self.device)
    }

    /// As [`dense`](Self::dense), but as often as not with gaps, or with its dims out of order.
    pub fn any(&mut self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let mut order: Vec<usize> = (0..shape.len()).collect();
        if self.rng.bool() {
            self.rng.shuffle(&mut order);
        }
        let margin = self.rng.usize(..2);
        let padded: Vec<usize> = order.iter().map(|&dim| shape[dim] + margin).collect();
        let mut back = order.clone();
        back.sort_by_key(|&dim| order[dim]);
        let whole = self.dense(&padded, dtype)?.permute(&back)?;
        (0..shape.len()).try_fold(whole, |view, dim| view.narrow(dim, margin, shape[dim]))
    }

    /// `I64` indices below `size`, some of them -1.
    pub fn ids(&mut self, shape: &[usize], size: usize) -> Result<Tensor> {
        let ids = ArrayD::from_shape_simple_fn(shape, || self.rng.i64(-1..size as i64));
        Tensor::from_ndarray(&ids)?.to_device(self.device)
    }
}

pub fn tensor<D: Dimension>(
    values: &ArrayRef<f64, D>,
    dtype: DType,
    device: Device,
) -> Result<Tensor> {
    Tensor::from_ndarray(values)?.to_dtype(dtype)?.to_device(device)
}

pub fn vector(values: &[f64], dtype: DType, device: Device) -> Result<Tensor> {
    tensor(&ndarray::aview1(values), dtype, device)
}

pub fn array(tensor: &Tensor) -> ArrayD<f64> {
    tensor.to_device(Device::Cpu).and_then(|host| host.to_dtype(DType::F64)?.to_ndarray()).unwrap()
}

/// Asserts that `got` is `want` rounded to its dtype, give or take `ulps` units of the arithmetic's
/// precision, relative to the value or to 1.
#[track_caller]
pub fn assert_close<D: Dimension>(got: &Tensor, want: &ArrayRef<f64, D>, ulps: f64) {
    let (rounding, unit) = match got.dtype() {
        DType::F64 => (0.0, f64::EPSILON),
        DType::F32 => (0.0, f32::EPSILON.into()),
        DType::BF16 => (1.0 / 256.0, f32::EPSILON.into()),
        DType::F16 => (1.0 / 2048.0, f32::EPSILON.into()),
        _ => (0.0, 0.0),
    };
    assert_eq!(got.shape(), want.shape());
    let rounded = array(&tensor(want, got.dtype(), Device::Cpu).unwrap());
    for (i, ((x, &want), rounded)) in
        array(got).into_iter().zip(want.iter()).zip(rounded).enumerate()
    {
        let allowed = rounding * want.abs() + ulps * unit * want.abs().max(1.0);
        let near = want.is_finite() && (x - want).abs() <= allowed;
        assert!(
            near || x == rounded || x.is_nan() && want.is_nan(),
            "{got:?}: element {i} is {x}, not {want}"
        );
    }
}

/// Asserts that `result` is a usage error whose message has `words`.
#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(result: Result<T>, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == ErrorKind::Usage && error.message().contains(words), "{error:?}");
}

pub fn logsumexp<'a>(values: impl IntoIterator<Item = &'a f64>) -> f64 {
    values.into_iter().map(|x| x.exp()).sum::<f64>().ln()
}

/// The most bytes that the tensors which `body` makes hold at once.
pub fn peak_of<T>(body: impl FnOnce() -> Result<T>) -> Result<usize> {
    let rank = Rank::new();
    rank.context().enter(body).map(|_| rank.memory().peak())
}
