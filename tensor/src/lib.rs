//! One device's tensor and its kernels.

mod call;
mod error;

pub use call::{Call, CallGuard};
pub use error::{Error, ErrorKind, Result};
