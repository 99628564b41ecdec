//! The settings that hold for a stretch of one thread's work.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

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

/// The distributed tensor that a collective carries a piece of. Ranks must agree on it, since
/// their buffers alone can look alike.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Whole {
    /// Its shape.
    pub shape: SmallVec<[usize; 4]>,
    /// A fingerprint of its layouts before and after the call.
    pub cuts: u64,
}

/// What work is for. Recordings and reports show it, and a replayed call gets it back.
#[derive(Clone, Debug, Default)]
pub struct Labels {
    /// Why collectives are issued.
    pub cause: Cause,
    /// The full dotted path of the module that is running.
    pub module: Option<Arc<str>>,
    /// The parameter, or other thing, that collectives are for. Ranks must agree on it.
    pub subject: Option<Arc<str>>,
    /// Whether half-precision terms are rounded and summed as they are, and not in f32.
    pub narrow: bool,
    /// What collectives carry pieces of.
    pub whole: Option<Arc<Whole>>,
}

#[derive(Clone, Default)]
pub(super) struct Modes {
    pub labels: Labels,
    pub phase: Phase,
    pub no_grad: bool,
    pub uncounted: bool,
    pub one_thread: bool,
    pub provided: Provided,
}

/// Values that higher layers have provided, innermost first.
#[derive(Clone, Default)]
pub struct Provided(Option<Arc<(Arc<dyn Any + Send + Sync>, Provided)>>);

impl Provided {
    pub(super) fn with(&self, value: Arc<dyn Any + Send + Sync>) -> Self {
        Self(Some(Arc::new((value, self.clone()))))
    }

    #[inline]
    pub(super) fn find<T: Send + Sync + 'static>(&self) -> Option<Arc<T>> {
        let mut entries = std::iter::successors(self.0.as_deref(), |(_, outer)| outer.0.as_deref());
        entries.find(|(value, _)| value.is::<T>())?.0.clone().downcast().ok()
    }
}
