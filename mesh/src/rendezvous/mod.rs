//! How GPU ranks in separate processes find each other, and carry their monitors' messages. No
//! tensor travels this way.
//!
//! Each module uses only those above it.
//!
//! | module | job |
//! |---|---|
//! | `key` | the secret that the job's processes share |
//! | `connection` | sockets whose ends have proved that they know it |
//! | `master` | where rank 0 is |
//! | `store` | how its port is found under torchrun |
//! | `network` | the monitor's link |
//! | `join` | the rendezvous itself |

mod connection;
mod join;
mod key;
mod master;
mod network;
mod store;

use std::env;
use std::sync::Arc;

use shardwise_tensor::Result;

use crate::launcher::Launcher;
use crate::monitor::Monitor;
use join::Rendezvous;
use key::Key;
use master::Master;
pub(crate) use network::Network;
#[cfg(test)]
pub(crate) use network::Usage;

/// Waits until every process has come to the program's nth `launch`, and links `monitor` to theirs.
/// `variable` reads the environment.
pub(crate) fn join(
    launcher: &Launcher,
    variable: &dyn Fn(&str) -> Option<String>,
    launch: usize,
    monitor: &Arc<Monitor>,
) -> Result<Network> {
    let master = Master::new(launcher, variable)?;
    let key = Key::load(variable("SHARDWISE_TOKEN"), env::home_dir().as_deref())?;
    let size = (launcher.size() as u64).to_le_bytes();
    let key = key.derive(&[b"job", launcher.job().as_bytes(), &size]);
    Rendezvous { launcher, master, key, launch, monitor }.join()
}
