//! One rank that plays its part alone. Its peers are taken to do whatever it needs.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use shardwise_tensor::{Device, Error, Result, Tensor};

use super::interface::{Endpoint, Job, Transfer};
use super::settings::Backend;
use crate::abort::Abort;
use crate::collective::Signature;
use crate::members::Members;
use crate::monitor::{Checker, Membership};
use crate::sync::lock;
use crate::timeline::{Timed, Timeline};

#[derive(Clone, Debug)]
pub(crate) struct Fake {
    pub size: usize,
    /// Whether results are zeros, rather than shape-only.
    pub zeros: bool,
    pub abort: Abort,
    /// Where it lists what it does, if anybody wants to know.
    pub schedule: Option<Schedule>,
}

/// The collectives that a rank started and waited for, in order.
pub(crate) type Schedule = Arc<Mutex<Vec<Step>>>;

#[derive(Debug)]
pub(crate) enum Step {
    /// A call by the member at this position.
    Post(Members, usize, Arc<Signature>),
    /// Waits for what an earlier step posted.
    Wait(usize),
}

impl Fake {
    pub fn new(size: usize, abort: Abort) -> Self {
        Self { size, zeros: false, abort, schedule: None }
    }
}

impl Job for Fake {
    fn backend(&self) -> Backend {
        Backend::Fake
    }

    fn connect(&self, _: &Arc<Checker>) -> Result<(Device, Box<dyn Endpoint>)> {
        Ok((Device::Cpu, Box::new(self.clone())))
    }
}

impl Endpoint for Fake {
    fn start(
        &self,
        group: &Arc<Membership>,
        mut signature: Signature,
        input: &Tensor,
    ) -> Result<Box<dyn Transfer>> {
        let (index, mut posted) = (group.position()?, None);
        let result = match self.zeros {
            true => Tensor::zeros(&signature.result, signature.dtype, input.device())?,
            false => signature.blank(Device::Meta)?,
        };
        let timed = Timeline::start(group, index, &signature);
        if let Some(schedule) = &self.schedule {
            // Here a tensor may lack values only because a collective made it, on some ranks.
            signature.meta = false;
            let steps = &mut *lock(schedule);
            posted = Some((schedule.clone(), steps.len()));
            steps.push(Step::Post(group.members.clone(), index, signature.into()));
        }
        Ok(Box::new(Faked { result, posted, timed, _input: input.clone() }))
    }

    #[inline]
    fn admitted(&self) -> Result<()> {
        self.abort.check()
    }

    fn timeout(&self) -> Option<Duration> {
        None
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn survivors(&self) -> Result<Vec<usize>> {
        Ok((0..self.size).collect())
    }

    fn shutdown(&self, _: Option<&Error>) -> Result<()> {
        Ok(())
    }
}

struct Faked {
    result: Tensor,
    posted: Option<(Schedule, usize)>,
    timed: Option<Timed>,
    /// It is held as long as a real backend would hold it.
    _input: Tensor,
}

impl Transfer for Faked {
    fn finish(self: Box<Self>) -> Result<Tensor> {
        if let Some((schedule, step)) = self.posted {
            lock(&schedule).push(Step::Wait(step));
        }
        self.timed.into_iter().for_each(Timed::wait);
        Ok(self.result)
    }
}
