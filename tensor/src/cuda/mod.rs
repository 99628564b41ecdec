//! Kernels for NVIDIA GPUs.
//!
//! Each GPU has one stream, which all threads share. Allocating, computing and freeing are queued
//! there in order, so a tensor can pass between threads with no further care, and only a read waits.
//!
//! | module | job |
//! |---|---|
//! | `library`, `versions`, `report` | finding NVIDIA's libraries in versions that fit, and saying what was found |
//! | `driver`, `stream`, `memory`, `upload` | GPUs, their streams and events, and their bytes |
//! | `foreign` | the order of our stream and another library's |
//! | `exclusion` | keeping loads and allocations away from collectives |
//! | `source`, `compile`, `cache`, `modules`, `launch` | the files of `kernels/`, from text to a running grid |
//! | `walk`, `heads`, `tiles` | the parameters and shapes that several kernels share |
//! | `tuned` | the tuned kernels, and whether one runs or its plain twin |
//! | `primitives`, `reduce`, `attention`, `chain`, `lists`, `blas` | what each kernel call launches |
//! | `bad_index` | errors that kernels find, which the next read reports |
//! | `graph` | many launches as one |

mod attention;
mod bad_index;
mod blas;
mod cache;
mod chain;
mod compile;
mod driver;
mod exclusion;
mod foreign;
mod graph;
mod heads;
mod launch;
mod library;
mod lists;
mod memory;
mod modules;
mod primitives;
mod reduce;
mod report;
mod source;
mod stream;
mod tiles;
mod tuned;
mod upload;
mod versions;
mod walk;

pub use compile::compile_all;
pub use driver::Gpu;
pub use exclusion::CollectiveLaunch;
pub(crate) use graph::Graph;
pub use library::Library;
pub(crate) use memory::Buffer;
pub use report::{CudaDevice, CudaLibrary, CudaReport};
pub use stream::{Event, Stream};
pub use tuned::CudaKernel;

use crate::{Error, ErrorKind, lock};

fn failure(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Backend, message)
}
