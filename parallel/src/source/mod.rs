//! What a parameter's first value is made from: a seed, or safetensors files.

mod entry;
mod files;
mod read;

use std::sync::Arc;

use itertools::Itertools;
use shardwise_dtensor::seam::{draw, read_pieces, with_claim};
use shardwise_dtensor::{DTensor, Layout};
use shardwise_tensor::seam::fused::RandomKey;
use shardwise_tensor::{DType, Distribution, Result, Tensor, ensure, usage};

pub(crate) use entry::Entry;
pub(crate) use files::Files;

/// How a parameter starts out when its [`Weights`](crate::Weights) are random.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// All zeros.
    Zeros,
    /// All ones.
    Ones,
    /// One value throughout.
    Constant(f64),
    /// Evenly from `low..high`.
    Uniform {
        /// The lower end.
        low: f64,
        /// The upper end.
        high: f64,
    },
    /// From a normal distribution.
    Normal {
        /// Its mean.
        mean: f64,
        /// Its standard deviation.
        std: f64,
    },
}

/// Where a parameter that holds no value gets one.
#[derive(Clone)]
pub(crate) enum Source {
    Constant(f64),
    Random(Distribution, RandomKey),
    Stored {
        entry: Arc<Entry>,
        transposed: bool,
    },
    /// One entry for each index of dim 0.
    Slices {
        entries: Vec<Arc<Entry>>,
        transposed: bool,
    },
    /// The indices of an entry's dim 1 from `first` on.
    Rows {
        entry: Arc<Entry>,
        first: usize,
    },
    /// An update has the value, or failed to give it back.
    Lent,
}

impl Source {
    pub fn fresh(init: Init, key: RandomKey, dtype: DType) -> Result<Self> {
        let (distribution, start, spread) = match init {
            Init::Zeros => return Ok(Self::Constant(0.0)),
            Init::Ones => return Ok(Self::Constant(1.0)),
            Init::Constant(value) => return Ok(Self::Constant(value)),
            Init::Uniform { low, high } => (Distribution::Uniform { low, high }, low, high - low),
            Init::Normal { mean, std } => (Distribution::Normal { mean, std }, mean, std),
        };
        ensure!(
            dtype.is_float() && start.is_finite() && spread.is_finite() && spread >= 0.0,
            "can't draw {dtype} from {init:?}: it takes floats, and a finite spread from 0 up"
        );
        Ok(Self::Random(distribution, key))
    }

    /// Makes this rank's piece, without communication.
    pub fn read(&self, layout: &Layout, dtype: DType) -> Result<DTensor> {
        let entries = match self {
            Self::Stored { entry, .. } | Self::Rows { entry, .. } => std::slice::from_ref(entry),
            Self::Slices { entries, .. } => entries,
            _ => return self.piece(layout, dtype),
        };
        let samples = || entries.iter().map(|entry| entry.sample()).try_collect::<_, Vec<_>, _>();
        with_claim(self.piece(layout, dtype)?, "stored weights", samples)
    }

    fn piece(&self, layout: &Layout, dtype: DType) -> Result<DTensor> {
        let device = layout.mesh().device();
        match self {
            Self::Constant(value) => DTensor::full_in(layout, *value, dtype),
            Self::Random(distribution, key) => draw(*key, *distribution, layout, dtype),
            Self::Stored { entry, transposed } => read_pieces(layout, dtype, |held| {
                read::piece(entry, held, *transposed, dtype, device)
            }),
            Self::Slices { entries, transposed } => read_pieces(layout, dtype, |held| {
                let mut piece = Tensor::empty(&layout.local_shape(), dtype, device)?;
                for (at, index) in held[0].iter().cloned().flatten().enumerate() {
                    let slice =
                        read::piece(&entries[index], &held[1..], *transposed, dtype, device)?;
                    piece.write(&[at, 0, 0], &slice.reshape(&[&[1], slice.shape()].concat())?)?;
                }
                Ok(piece)
            }),
            Self::Rows { entry, first } => read_pieces(layout, dtype, |held| {
                let mut held = held.to_vec();
                held[1].iter_mut().for_each(|run| *run = first + run.start..first + run.end);
                read::piece(entry, &held, false, dtype, device)
            }),
            Self::Lent => Err(usage!("its value is with an update that is running, or went wrong")),
        }
    }
}

/// FNV-1a. Unlike the standard library's hash, it is the same in every build.
pub(crate) fn fingerprint(bytes: impl IntoIterator<Item = u8>) -> u64 {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.into_iter().fold(0xcbf2_9ce4_8422_2325, step)
}
