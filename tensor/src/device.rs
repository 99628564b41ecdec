//! Where a tensor lives.

use std::fmt;
use std::str::FromStr;

use crate::{Error, ErrorKind, Result, usage};

/// Where a tensor's values are kept and its operators run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// The processor.
    #[default]
    Cpu,
    /// The NVIDIA GPU with this ordinal.
    Cuda(usize),
    /// Nowhere: a shape and a dtype without values.
    Meta,
}

impl Device {
    pub(crate) fn unavailable(self) -> Error {
        let message = format!("device {self} is not available: build with the `cuda` feature");
        Error::new(ErrorKind::Backend, message)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
            Self::Meta => f.write_str("meta"),
        }
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            "meta" => Ok(Self::Meta),
            _ => text
                .strip_prefix("cuda:")
                .and_then(|ordinal| ordinal.parse().ok())
                .map(Self::Cuda)
                .ok_or_else(|| usage!("unknown device {text:?}: use cpu, cuda, cuda:N or meta")),
        }
    }
}
