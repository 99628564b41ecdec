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
//! | `protocol` | what the ranks say to meet |
//! | `leader`, `follower` | rank 0's side of that, and the others' |

mod connection;
mod follower;
mod key;
mod leader;
mod master;
mod network;
mod protocol;
mod store;

use std::env;
use std::sync::Arc;

use shardwise_tensor::Result;

use crate::launcher::Launcher;
use crate::monitor::Monitor;
use key::Key;
use master::Master;
pub(crate) use network::Network;
#[cfg(test)]
pub(crate) use network::Usage;
use protocol::Rendezvous;

/// Waits until every process has come, and links `monitor` to theirs.
/// `variable` reads the environment.
pub(crate) fn join(
    launcher: &Launcher,
    variable: &dyn Fn(&str) -> Option<String>,
    monitor: &Arc<Monitor>,
) -> Result<Network> {
    let master = Master::new(launcher, variable)?;
    let key = Key::load(variable("SHARDWISE_TOKEN"), env::home_dir().as_deref())?;
    let key = key.derive(&[b"job", launcher.job().as_bytes()]);
    let job = Rendezvous { launcher, master, key, monitor };
    if launcher.rank() == 0 { leader::lead(&job) } else { follower::follow(&job) }
}
