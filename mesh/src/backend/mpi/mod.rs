//! CPU ranks as processes that `mpirun` or `srun` started.
//!
//! Only MPI's non-blocking messages are used. Its collectives would drop NaN, know no half
//! precision, may differ between members, and need communicators whose making cannot be timed out.
//!
//! | module | job |
//! |---|---|
//! | `session` | starting and ending MPI, and the thread that keeps it moving |
//! | `traffic` | one launch's notices and collectives |
//! | `calls` | the foreign functions |

mod calls;
mod session;
mod traffic;

use std::ops::Range;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use shardwise_tensor::{Device, Error, Result, Tensor, ensure};

use super::relay::Relay;
use super::{Backend, Checks, Job, Transfer, Transport};
use crate::board::{Board, Link, Seat, Ticket};
use crate::lock;
use session::{Place, with_traffic};
use traffic::{Delivery, Traffic};

/// How long a rank drives its messages between two looks at the deadline. They move only while it
/// does, and every member has arrived by then, so sleeping would cost bandwidth.
const DRIVE: Duration = Duration::from_millis(20);

pub(super) struct MpiJob {
    board: Arc<Board>,
    place: Place,
}

impl MpiJob {
    pub(super) fn new(board: &Arc<Board>) -> Result<Self> {
        let job = Self { board: board.clone(), place: session::start(board)? };
        board.attach(job.local_ranks(), Arc::new(Mpi(Arc::downgrade(board))));
        session::join(board, job.place)?;
        Ok(job)
    }
}

impl Job for MpiJob {
    fn backend(&self) -> Backend {
        Backend::Mpi
    }

    fn local_ranks(&self) -> Range<usize> {
        self.place.rank..self.place.rank + 1
    }

    fn ranks_on_host(&self) -> usize {
        self.place.neighbours
    }

    fn connect(&self, _seat: &Arc<Seat>) -> Result<(Device, Box<dyn Transport>)> {
        Ok((Device::Cpu, Box::new(Mpi(Arc::downgrade(&self.board)))))
    }

    fn close(&self, _failure: Option<&Error>) -> Result<()> {
        session::leave(&self.board, self.place.rank)
    }
}

/// The way to a launch's traffic. It does nothing once that launch is over.
#[derive(Clone)]
struct Mpi(Weak<Board>);

impl Mpi {
    fn with<T: Default>(&self, work: impl FnOnce(&mut Traffic) -> Result<T>) -> Result<T> {
        self.0.upgrade().map_or_else(|| Ok(T::default()), |board| with_traffic(&board, work))
    }
}

impl Link for Mpi {
    fn send(&self, to: &[usize], message: &[u8]) -> Result<()> {
        self.with(|traffic| traffic.notify(to, message))
    }

    fn poll(&self) -> Result<()> {
        self.with(Traffic::advance)
    }
}

impl Transport for Mpi {
    fn checks(&self) -> Checks {
        Checks::Before
    }

    fn start(&self, ticket: &Ticket, input: &Tensor) -> Result<Box<dyn Transfer>> {
        ensure!(input.device() == Device::Cpu, "the mpi backend cannot carry {input:?}");
        let relay = Relay::new(ticket, input)?;
        let delivery = self.with(|traffic| {
            let delivery = traffic.launch(ticket, relay);
            traffic.advance().map(|()| delivery)
        })?;
        Ok(Box::new(Messages { mpi: self.clone(), delivery }))
    }
}

struct Messages {
    mpi: Mpi,
    delivery: Delivery,
}

impl Transfer for Messages {
    fn finish(self: Box<Self>, ticket: &Ticket) -> Result<Tensor> {
        let relay = ticket.poll_until(|| {
            let start = Instant::now();
            loop {
                self.mpi.poll()?;
                let relay = lock(&self.delivery).take();
                if relay.is_some() || start.elapsed() > DRIVE {
                    return Ok(relay);
                }
                // The peer may be waiting for this very core.
                thread::yield_now();
            }
        })?;
        relay.result()?.reshape(&ticket.signature().result)
    }
}
