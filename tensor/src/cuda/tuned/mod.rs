//! The tuned kernels, each of which gives way to its plain twin unless it has shown on this model
//! of card that it gives the twin's results.
//!
//! | module | job |
//! |---|---|
//! | `twins` | the table of tuned kernels |
//! | `examples`, `trial` | what each is tried on, and the comparison with its twin |
//! | `choice` | which of the two runs |
//! | `launches`, `attention` | the launches that differ from the twin's in more than their grid |

pub(super) mod attention;
mod choice;
mod examples;
pub(super) mod launches;
mod trial;
mod twins;

pub(super) use choice::Choices;
pub use choice::CudaKernel;
pub(super) use twins::Tuned;
