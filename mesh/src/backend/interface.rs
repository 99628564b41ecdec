//! What a launch and a world need of any backend.

use std::sync::Arc;
use std::time::Duration;

use shardwise_tensor::{Device, Error, Result, Tensor};

use super::settings::Backend;
use crate::collective::Signature;
use crate::monitor::{Checker, Membership};

/// This process's part in a job.
pub(crate) trait Job: Send + Sync {
    fn backend(&self) -> Backend;

    /// How many ranks share the cores that this process may use, if that is not just its own.
    fn ranks_on_host(&self) -> Option<usize> {
        None
    }

    /// Makes a local rank's device and endpoint. Ranks may do so at the same time.
    fn connect(&self, checker: &Arc<Checker>) -> Result<(Device, Box<dyn Endpoint>)>;

    /// Leaves the job, once every local rank has shut down.
    fn close(&self) -> Result<()> {
        Ok(())
    }
}

/// How one rank reaches the others.
pub(crate) trait Endpoint: Send + Sync {
    /// Starts a valid call on a group of several members, without waiting for them.
    fn start(
        &self,
        group: &Arc<Membership>,
        signature: Signature,
        input: &Tensor,
    ) -> Result<Box<dyn Transfer>>;

    /// Fails if the job was stopped, or has gone on without this rank.
    fn admitted(&self) -> Result<()>;

    /// How long a wait may last, if there are waits.
    fn timeout(&self) -> Option<Duration>;

    /// Waits until the results that are in use have been checked and computed.
    fn synchronize(&self) -> Result<()>;

    /// Agrees with the other live ranks on who is left.
    fn survivors(&self) -> Result<Vec<usize>>;

    /// Leaves the job, in good order or because of a `failure`. It is called once.
    fn shutdown(&self, failure: Option<&Error>) -> Result<()>;
}

/// A collective under way. If it is dropped or finished late, peers still get their results.
pub(crate) trait Transfer: Send {
    fn finish(self: Box<Self>) -> Result<Tensor>;
}

/// A result that needs nobody else.
impl Transfer for Tensor {
    fn finish(self: Box<Self>) -> Result<Tensor> {
        Ok(*self)
    }
}
