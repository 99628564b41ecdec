//! One device's tensor and its kernels. Of a rank, this crate knows only its context.
//!
//! | module | job |
//! |---|---|
//! | `call`, `error` | the user's line, and the error type of every Shardwise crate, which names it |
//! | `dtype`, `device` | element types, scalars and devices |
//! | `memory`, `pool`, [`context`] | a rank's count of bytes, its threads, and all else that it has one of |
//! | `host`, `storage` | where host bytes come from, and who owns a tensor's |
//! | `tensor`, `view` | [`Tensor`], and its strided views |
//! | `real`, `pointwise`, `chain`, `reduction`, `random` | arithmetic, the table of elementwise operators, and other attributes of kernels |
//! | `kernel`, `contract`, `custom` | a kernel call as a value, the check of its tensors, and users' kernels |
//! | `cpu`, `cuda` | those kernels on the processor, and on NVIDIA GPUs under the feature of that name |
//! | `tape`, `meter`, `dispatch` | recording calls, telling their work, and the one function that makes them |
//! | `ops`, `raw`, `convert` | each operator's checks and result shape, and the ways in and out |
//! | `foreign`, `dlpack` | memory that is shared with another library |
//! | `steps`, `recompute` | running recorded calls again, for backward |
//! | `program` | a whole step, optimised and replayed |
//! | [`seam`] | what the other crates build on |

mod call;
mod chain;
pub mod context;
mod contract;
mod convert;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod custom;
mod device;
mod dispatch;
mod dlpack;
mod dtype;
mod error;
mod foreign;
mod host;
mod kernel;
mod memory;
mod meter;
mod ops;
mod pointwise;
mod pool;
mod program;
mod random;
mod raw;
mod real;
mod recompute;
mod reduction;
pub mod seam;
mod steps;
mod storage;
mod tape;
mod tensor;
mod view;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use call::{Call, CallGuard};
#[cfg(feature = "cuda")]
pub use cuda::{CudaDevice, CudaKernel, CudaLibrary, CudaReport};
pub use custom::{CustomKernel, KernelArgs, KernelSpec};
pub use device::Device;
pub use dlpack::DlPack;
pub use dtype::{DType, Element, Scalar};
pub use error::{Error, ErrorKind, Result};
pub use foreign::RawParts;
pub use half::{bf16, f16};
use kernel::Kernel;
pub use memory::Memory;
pub use pointwise::{Binary, Unary};
pub use random::Distribution;
pub use reduction::Reduction;
pub use tensor::Tensor;

/// No update under this crate's locks can stop halfway, so a panic elsewhere does not spoil them.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
