//! One device's tensor and its kernels. This crate knows nothing of ranks.
//!
//! | module | job |
//! |---|---|
//! | `error`, `call` | the error type of every Shardwise crate, and the user's line that it names |
//! | `dtype`, `device` | element types, scalars and devices |
//! | `tensor`, `view`, `convert` | [`Tensor`], its strided views, and the ways in and out |
//! | `storage`, `host`, `memory` | who owns the bytes, where host bytes come from, and their count |
//! | `pointwise`, `real` | the table of elementwise operators, and the arithmetic under it |
//! | `ops` | each operator's checks and result shape, once for all devices |
//! | `kernels` | the primitives that a device supplies |
//! | `cpu`, `threads` | those primitives on the processor, and the threads that share them |
//! | `cuda` | those primitives on NVIDIA GPUs, under the feature of that name |

mod call;
mod convert;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod device;
mod dtype;
mod error;
mod host;
#[doc(hidden)]
pub mod internal;
mod kernels;
mod memory;
mod ops;
mod pointwise;
mod real;
mod storage;
mod tensor;
mod threads;
mod view;

pub use call::{Call, CallGuard};
#[cfg(feature = "cuda")]
pub use cuda::{CudaDevice, CudaKernel, CudaLibrary, CudaReport};
pub use device::Device;
pub use dtype::{DType, Element, Scalar};
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use memory::{Memory, MemoryGuard};
#[doc(hidden)]
pub use ops::{AdamWStep, AdamWUpdate, Attention, RandomKey, Sampling};
pub use ops::{Distribution, Reduction};
pub use pointwise::{Binary, Unary};
pub use tensor::Tensor;
pub use threads::{Threads, ThreadsGuard};
