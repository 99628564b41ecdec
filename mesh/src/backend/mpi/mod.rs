//! CPU ranks as processes that `mpirun` or `srun` started.
//!
//! Only MPI's non-blocking messages are used. Its collectives would drop NaN, know no half
//! precision, may differ between members, and need communicators whose making cannot be timed out.
//!
//! Each module uses only those above it.
//!
//! | module | job |
//! |---|---|
//! | `calls` | the foreign functions |
//! | `relay` | a collective as messages between pairs |
//! | `traffic` | one launch's messages |
//! | `session` | starting and ending MPI, and the thread that keeps it moving |

mod calls;
mod relay;
mod session;
mod traffic;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use shardwise_tensor::{Device, Result, Tensor, ensure};

use super::checked::{Checks, Transport, checked};
use super::interface::{Endpoint, Job};
use super::settings::Backend;
use crate::monitor::{Check, Checker, Link, Monitor};
use crate::sync::lock;
use relay::Relay;
use session::{Place, with_traffic};
use traffic::{Delivery, Traffic};

/// How long a rank drives its messages between two looks at the deadline. They move only while it
/// does, and every member has arrived by then, so sleeping would cost bandwidth.
const DRIVE: Duration = Duration::from_millis(20);

/// How long it does so without offering its core to others.
const SPIN: Duration = Duration::from_micros(50);

pub(super) struct MpiJob {
    monitor: Arc<Monitor>,
    place: Place,
}

impl MpiJob {
    pub(super) fn new(monitor: &Arc<Monitor>) -> Result<Self> {
        let place = session::start(monitor)?;
        session::join(monitor, place)?;
        monitor.attach(Arc::new(MpiLink(Arc::downgrade(monitor))));
        Ok(Self { monitor: monitor.clone(), place })
    }
}

impl Job for MpiJob {
    fn backend(&self) -> Backend {
        Backend::Mpi
    }

    fn ranks_on_host(&self) -> Option<usize> {
        Some(self.place.neighbours)
    }

    fn connect(&self, checker: &Arc<Checker>) -> Result<(Device, Box<dyn Endpoint>)> {
        let (monitor, place) = (self.monitor.clone(), self.place);
        Ok((
            Device::Cpu,
            checked(checker, Checks::Before, Mpi { monitor, place, groups: 0.into() }),
        ))
    }

    fn close(&self) -> Result<()> {
        session::leave(&self.monitor, self.place.rank)
    }
}

/// It does nothing once its launch is over.
struct MpiLink(Weak<Monitor>);

impl Link for MpiLink {
    fn flush(&self) -> Result<()> {
        self.0.upgrade().map_or(Ok(()), |monitor| with_traffic(&monitor, Traffic::send_control))
    }

    fn poll(&self) -> Result<()> {
        self.0.upgrade().map_or(Ok(()), |monitor| with_traffic(&monitor, Traffic::advance))
    }
}

struct Mpi {
    monitor: Arc<Monitor>,
    place: Place,
    /// How many groups this rank has numbered.
    groups: AtomicUsize,
}

impl Mpi {
    /// Gives the group of `check` a number that no other of the job has, as its first member.
    fn number_group(&self, check: &Check) -> Result<()> {
        let (count, Place { rank, max_groups, .. }) =
            (self.groups.fetch_add(1, Ordering::Relaxed), self.place);
        ensure!(
            count < max_groups,
            "rank {rank} is the first member of more than {max_groups} groups and pairs, which is \
             the limit for this MPI's tags"
        );
        check.share_communicator_id(&((count * self.monitor.size() + rank) as u32).to_le_bytes());
        Ok(())
    }
}

impl Transport for Mpi {
    type Work = (Arc<Monitor>, Delivery);

    fn start(&self, check: &Check, input: &Tensor) -> Result<Self::Work> {
        let start = || {
            ensure!(input.device() == Device::Cpu, "the mpi backend cannot carry {input:?}");
            if check.index() == 0 && check.communicator_id().is_none() {
                self.number_group(check)?;
            }
            let relay = Relay::new(check, input)?;
            with_traffic(&self.monitor, |traffic| traffic.start(check, relay))
        };
        // The call has been posted, so the peers count on its messages, and on their order.
        let delivery =
            start().inspect_err(|error| self.monitor.depart(self.place.rank, Some(error)))?;
        Ok((self.monitor.clone(), delivery))
    }

    fn finish((monitor, delivery): Self::Work, check: &Check) -> Result<Tensor> {
        let relay = check.poll_until(|| {
            let start = Instant::now();
            loop {
                let (relay, waited) = (lock(&delivery).take(), start.elapsed());
                if relay.is_some() || waited > DRIVE {
                    return Ok(relay);
                } else if waited > SPIN || !monitor.may_spin() {
                    // The peer may be waiting for this very core.
                    thread::yield_now();
                }
                with_traffic(&monitor, Traffic::advance)?;
            }
        })?;
        relay.result()?.reshape(&check.signature().result)
    }
}
