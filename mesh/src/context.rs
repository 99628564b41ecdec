//! Why this thread is communicating, and for which part of a model.
//!
//! The recorder and the mismatch check read these values. Each setter returns a guard that puts
//! the earlier value back.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use crate::collective::Whole;

/// Why a collective was issued.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Cause {
    /// The program or a style asked for it.
    #[default]
    Asked,
    /// An operator's inputs were laid out in a way that it could not use.
    Implied,
    /// An operator exchanged a small statistic, such as a maximum.
    Statistic,
    /// A gradient was reduced.
    Gradient,
    /// A value was read.
    Read,
}

/// Which pass of a training step is running.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Phase {
    /// Anything outside `backward`.
    #[default]
    Forward,
    /// Gradients are being computed.
    Backward,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Asked => "asked",
            Self::Implied => "implied",
            Self::Statistic => "statistic",
            Self::Gradient => "gradient",
            Self::Read => "read",
        })
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Forward => "forward",
            Self::Backward => "backward",
        })
    }
}

thread_local! {
    static CAUSE: Cell<Cause> = const { Cell::new(Cause::Asked) };
    static PHASE: Cell<Phase> = const { Cell::new(Phase::Forward) };
    static MODULE: RefCell<Option<Arc<str>>> = const { RefCell::new(None) };
    static SUBJECT: RefCell<Option<Arc<str>>> = const { RefCell::new(None) };
    static WHOLE: RefCell<Option<Whole>> = const { RefCell::new(None) };
}

/// Restores the earlier value when it is dropped.
#[must_use = "the earlier value returns when the guard is dropped"]
#[derive(Debug)]
pub struct Guard {
    earlier: Earlier,
    thread_bound: PhantomData<*const ()>,
}

#[derive(Debug)]
enum Earlier {
    Cause(Cause),
    Phase(Phase),
    Module(Option<Arc<str>>),
    Subject(Option<Arc<str>>),
    Whole(Option<Whole>),
}

impl Guard {
    #[inline]
    fn restoring(earlier: Earlier) -> Self {
        Self { earlier, thread_bound: PhantomData }
    }
}

impl Drop for Guard {
    #[inline]
    fn drop(&mut self) {
        match &mut self.earlier {
            Earlier::Cause(cause) => CAUSE.set(*cause),
            Earlier::Phase(phase) => PHASE.set(*phase),
            Earlier::Module(path) => MODULE.set(path.take()),
            Earlier::Subject(name) => SUBJECT.set(name.take()),
            Earlier::Whole(whole) => WHOLE.set(whole.take()),
        }
    }
}

/// Says why the collectives that follow are issued.
#[inline]
#[doc(hidden)]
pub fn cause(cause: Cause) -> Guard {
    Guard::restoring(Earlier::Cause(CAUSE.replace(cause)))
}

/// Says which pass what follows belongs to.
#[inline]
#[doc(hidden)]
pub fn phase(phase: Phase) -> Guard {
    Guard::restoring(Earlier::Phase(PHASE.replace(phase)))
}

/// Says which module what follows belongs to, by its full dotted path.
#[inline]
#[doc(hidden)]
pub fn module(path: Option<Arc<str>>) -> Guard {
    Guard::restoring(Earlier::Module(MODULE.replace(path)))
}

/// Says which parameter the collectives that follow are for. Ranks must agree on it, which tells
/// apart two calls that are otherwise alike.
#[inline]
pub fn subject(name: impl Into<Arc<str>>) -> Guard {
    Guard::restoring(Earlier::Subject(SUBJECT.replace(Some(name.into()))))
}

/// Says that the collectives that follow carry pieces of a tensor of `shape`, with a fingerprint
/// of how it is cut before and after. Ranks must agree on both: their buffers alone can look alike.
#[inline]
#[doc(hidden)]
pub fn whole(shape: &[usize], cuts: u64) -> Guard {
    Guard::restoring(Earlier::Whole(WHOLE.replace(Some(Whole { shape: shape.into(), cuts }))))
}

pub(crate) fn current_whole() -> Option<Whole> {
    WHOLE.with_borrow(Clone::clone)
}

/// What [`cause`] last said.
#[inline]
#[doc(hidden)]
pub fn current_cause() -> Cause {
    CAUSE.get()
}

/// What [`phase`] last said.
#[inline]
#[doc(hidden)]
pub fn current_phase() -> Phase {
    PHASE.get()
}

/// What [`module`] last said.
#[inline]
#[doc(hidden)]
pub fn current_module() -> Option<Arc<str>> {
    MODULE.with_borrow(Clone::clone)
}

/// What [`subject`] last said.
#[inline]
#[doc(hidden)]
pub fn current_subject() -> Option<Arc<str>> {
    SUBJECT.with_borrow(Clone::clone)
}
