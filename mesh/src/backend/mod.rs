//! What moves and reduces buffers.
//!
//! Arguments are validated above a backend, and the monitor numbers the calls, compares them,
//! notices dead ranks and deadlocks, and keeps the deadline. So a new backend is a [`Job`], a
//! [`Transport`](checked::Transport), and among processes a [`Link`](crate::monitor::Link).
//!
//! Each module uses only those above it.
//!
//! | module | job |
//! |---|---|
//! | `settings`, `choice` | what a launch asks for, and which backend can serve that |
//! | `interface` | what a launch and a world need of any backend |
//! | `checked` | that, for any transport whose peers are real |
//! | `fake`, `threads`, `mpi`, `nccl` | the backends |

pub(crate) mod checked;
mod choice;
pub(crate) mod fake;
mod interface;
#[cfg(feature = "mpi")]
mod mpi;
#[cfg(feature = "cuda")]
mod nccl;
mod settings;
mod threads;

use std::sync::Arc;

use shardwise_tensor::Result;

pub(crate) use interface::{Endpoint, Job, Transfer};
pub(crate) use settings::Settings;
pub use settings::{Backend, DeviceKind};

use crate::launcher::Launcher;
use crate::monitor::Monitor;

/// Picks the backend and joins the job.
///
/// Whatever blocks goes through [`Monitor::poll_until`], so that the timeout and an abort cover
/// initialisation too.
pub(crate) fn open(settings: &Settings) -> Result<(Arc<Monitor>, Box<dyn Job>)> {
    let launcher = Launcher::detect()?;
    let backend = choice::choose(settings, launcher.as_ref(), visible_gpus)?;
    let monitor = match (backend, &launcher) {
        (Backend::Fake, _) => Monitor::new(1, None, settings.timeout),
        (Backend::Threads, _) | (_, None) => Monitor::new(settings.ranks, None, settings.timeout),
        (_, Some(launcher)) => {
            Monitor::new(settings.ranks, Some(launcher.rank()), settings.timeout)
        }
    };
    settings.abort.watch(&monitor);
    let job: Box<dyn Job> = match backend {
        Backend::Fake => Box::new(fake::Fake::new(settings.ranks, settings.abort.clone())),
        Backend::Threads => Box::new(threads::ThreadsJob::new(settings)?),
        #[cfg(feature = "mpi")]
        Backend::Mpi => Box::new(mpi::MpiJob::new(&monitor)?),
        #[cfg(feature = "cuda")]
        Backend::Nccl => Box::new(nccl::NcclJob::new(settings, launcher, &monitor)?),
        #[cfg(not(all(feature = "cuda", feature = "mpi")))]
        other => return Err(choice::not_built(other, launcher.as_ref())),
    };
    Ok((monitor, job))
}

fn visible_gpus() -> usize {
    #[cfg(feature = "cuda")]
    if let Ok(count) = shardwise_tensor::seam::raw::Gpu::count() {
        return count;
    }
    0
}
