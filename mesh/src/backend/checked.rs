//! The endpoint of every backend whose peers are real: the monitor's checks around a [`Transport`].

use std::sync::Arc;
use std::time::Duration;

use shardwise_tensor::seam::raw::lend;
use shardwise_tensor::{Device, Error, Result, Tensor};

use super::interface::{Endpoint, Transfer};
use crate::collective::Signature;
use crate::monitor::{Check, Checker, Membership, Post};

/// When the members' signatures are compared, relative to the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
pub(crate) enum Checks {
    /// As `Before`, and the input is posted with the signature, for [`Check::input`].
    WithInput,
    /// [`Transport::finish`] is called once the members agree. If mismatched calls would harm the
    /// library, hold the work back until [`Check::verdict`] allows it.
    Before,
    /// [`Transport::finish`] is called without waiting. A failed check surfaces at a later
    /// collective, or at a read, on every rank that the result may have reached. It is for ranks
    /// that are processes.
    Beside,
}

/// Moves and reduces one rank's buffers. It never sees a barrier or a shape-only tensor.
pub(crate) trait Transport: Send + Sync + 'static {
    /// A collective that has been started.
    type Work: Send;

    /// Starts a collective whose signature has just been posted, without waiting for peers.
    ///
    /// There are three primitives, told apart by `check.signature().pattern`:
    ///
    /// - `AllReduce` and `ReduceScatter`. Results must be those of [`reduce`] up to the order of
    ///   summation, and bit-identical on all members.
    /// - Any other pattern is an exchange. `Signature::sent` gives the elements of the contiguous
    ///   input that go to each member, and `Signature::received` where each member's land in the
    ///   result, which they fill exactly. A transport may use a native all-gather or broadcast
    ///   where the pattern is one.
    ///
    /// The communicator is identified by [`Check::members`]. A send and its receive are an exchange
    /// between the two ranks `[sender, receiver]`, numbered apart from that pair's collectives.
    /// `input` may be strided or empty, and must not be changed unless nobody else holds it.
    ///
    /// [`reduce`]: crate::collective::reduce
    fn start(&self, check: &Check, input: &Tensor) -> Result<Self::Work>;

    /// The result, of shape `check.signature().result`. Waiting goes through [`Check::poll_until`].
    fn finish(work: Self::Work, check: &Check) -> Result<Tensor>;

    /// Waits for the work whose results are in use, under the deadline. Its checks have passed.
    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    /// Ends the rank's work; called once. After a `failure`, it must not wait for peers.
    fn shutdown(&self, _failure: Option<&Error>) -> Result<()> {
        Ok(())
    }
}

pub(crate) fn checked(
    checker: &Arc<Checker>,
    checks: Checks,
    transport: impl Transport,
) -> Box<dyn Endpoint> {
    Box::new(Checked { checker: checker.clone(), checks, transport })
}

struct Checked<T> {
    checker: Arc<Checker>,
    checks: Checks,
    transport: T,
}

impl<T: Transport> Endpoint for Checked<T> {
    fn start(
        &self,
        group: &Arc<Membership>,
        signature: Signature,
        input: &Tensor,
    ) -> Result<Box<dyn Transfer>> {
        let (checks, moves) = (self.checks, !input.is_meta());
        let shared = (moves && checks == Checks::WithInput).then(|| lend(input));
        let check =
            self.checker.post(group, Post { signature: signature.into(), input: shared })?;
        let progress = match moves {
            true => Progress::Moving(self.transport.start(&check, input)?),
            false => Progress::ShapeOnly(check.signature().blank(Device::Meta)?),
        };
        Ok(Box::new(CheckedTransfer::<T> { check, checks, progress: Some(progress) }))
    }

    #[inline]
    fn admitted(&self) -> Result<()> {
        self.checker.monitor().admits(self.checker.rank())
    }

    fn timeout(&self) -> Option<Duration> {
        Some(self.checker.monitor().timeout())
    }

    fn synchronize(&self) -> Result<()> {
        self.checker.check_used().and_then(|()| self.transport.synchronize())
    }

    fn survivors(&self) -> Result<Vec<usize>> {
        self.checker.regroup()
    }

    fn shutdown(&self, failure: Option<&Error>) -> Result<()> {
        let Self { checker, transport, .. } = self;
        // Peers are told first, so that none waits for this rank while it waits for them.
        checker.monitor().depart(checker.rank(), failure);
        let checked = match failure {
            None => checker.check_used().and_then(|()| checker.check_abandoned()),
            Some(_) => Ok(()),
        };
        let closed = transport.shutdown(failure.or(checked.as_ref().err()));
        checked.and(closed)
    }
}

struct CheckedTransfer<T: Transport> {
    check: Check,
    checks: Checks,
    /// Taken by `finish`.
    progress: Option<Progress<T::Work>>,
}

enum Progress<W> {
    /// The check is all there is to it.
    ShapeOnly(Tensor),
    Moving(W),
}

impl<T: Transport> Transfer for CheckedTransfer<T> {
    fn finish(mut self: Box<Self>) -> Result<Tensor> {
        match self.progress.take().expect("only `finish` takes the progress") {
            Progress::ShapeOnly(result) => self.check.agreed().map(|()| result),
            Progress::Moving(work) => {
                match self.checks {
                    Checks::Beside => self.check.defer(),
                    _ => self.check.agreed()?,
                }
                T::finish(work, &self.check)
            }
        }
    }
}

impl<T: Transport> Drop for CheckedTransfer<T> {
    fn drop(&mut self) {
        if self.progress.is_some() {
            self.check.abandon();
        }
    }
}
