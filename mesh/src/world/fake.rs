//! Worlds that no launch made: one rank plays its part alone, on the calling thread.

use shardwise_tensor::{Call, Device, Result};

use super::rank::{Parts, World};
use crate::abort::Abort;
use crate::backend::Backend;
use crate::backend::fake::{Fake, Schedule};
use crate::members::{check_ranks, check_size};

/// The options of a fake world. See [`World::fake`].
#[derive(Clone, Debug)]
#[must_use = "call `build` to get the world"]
pub struct FakeWorld {
    rank: usize,
    size: usize,
    device: Device,
    zeros: bool,
}

impl FakeWorld {
    /// Plays `rank` of `size`, on the CPU.
    pub fn new(rank: usize, size: usize) -> Self {
        Self { rank, size, device: Device::Cpu, zeros: false }
    }

    /// Where tensors are made. On [`Device::Meta`] nothing takes memory or time.
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// Makes collectives return zeros, for stepping through a program that reads their results.
    pub fn zeros(self, zeros: bool) -> Self {
        Self { zeros, ..self }
    }

    /// Makes the world.
    #[track_caller]
    pub fn build(self) -> Result<World> {
        let _call = Call::enter("FakeWorld::build");
        self.build_with(None)
    }

    pub(crate) fn build_with(self, schedule: Option<Schedule>) -> Result<World> {
        check_size(self.size)?;
        check_ranks(&[self.rank], self.size)?;
        Ok(self.world(Backend::Fake, schedule))
    }

    fn world(self, backend: Backend, schedule: Option<Schedule>) -> World {
        let (Self { rank, size, device, zeros }, abort) = (self, Abort::new());
        let endpoint = Box::new(Fake { size, zeros, abort: abort.clone(), schedule });
        World::new(Parts { rank, size, device, backend, abort, endpoint, job: None })
    }
}

impl World {
    /// Plays `rank` of a world of `size` on this thread, alone. [`FakeWorld`] has more options.
    ///
    /// What a collective returns is shape-only, so reading it is an error and never a made-up
    /// number.
    #[track_caller]
    pub fn fake(rank: usize, size: usize) -> Result<Self> {
        FakeWorld::new(rank, size).build()
    }

    /// A world of one CPU rank on this thread, with no launch.
    pub fn solo() -> Self {
        // It has no peer to fake, so its values are real.
        FakeWorld::new(0, 1).world(Backend::Threads, None)
    }
}
