//! Where a leaf's gradient adds up.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use shardwise_mesh::seam::rank_of;
use shardwise_tensor::{Binary, Call, DType, Reduction, Result, ensure};

use crate::{DTensor, Layout, lock};

/// A place in which gradients add up, over any number of uses and backward calls. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Gradient(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    sum: Option<DTensor>,
    is_wide: bool,
    /// How many of its rank's backward calls had failed when its first term came.
    failures_before: Option<u64>,
}

/// How many of a rank's backward calls have failed.
#[derive(Default)]
pub(super) struct Failures(AtomicU64);

impl Failures {
    fn of(tensor: &DTensor) -> Arc<Self> {
        rank_of(tensor.mesh().world()).shared()
    }

    pub fn note(root: &DTensor) {
        Self::of(root).0.fetch_add(1, Relaxed);
    }
}

impl Gradient {
    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }

    /// The sum so far, or `None` if no gradient has come.
    pub fn get(&self) -> Option<DTensor> {
        lock(&self.0).sum.clone()
    }

    /// Puts another form of the sum so far in its place, and returns the old one.
    pub fn replace(&self, gradient: Option<DTensor>) -> Option<DTensor> {
        lock(&self.0).put(gradient)
    }

    /// Starts again from nothing.
    pub fn clear(&self) {
        let mut state = lock(&self.0);
        (state.sum, state.failures_before) = (None, None);
    }

    /// Whether a backward call of its rank has failed since its first term came, so that it may
    /// lack some.
    pub fn is_incomplete(&self) -> bool {
        let State { sum, failures_before, .. } = &*lock(&self.0);
        sum.as_ref().is_some_and(|sum| Some(Failures::of(sum).0.load(Relaxed)) > *failures_before)
    }

    /// One whose sum is f32 from its second term on, if they are in half precision.
    pub fn wide() -> Self {
        Self(Arc::new(Mutex::new(State { is_wide: true, ..State::default() })))
    }

    /// Adds `gradient`. If it is cut like the sum so far, this doesn't communicate.
    #[track_caller]
    pub fn add(&self, gradient: &DTensor) -> Result<()> {
        let (_call, mut state) = (Call::enter("Gradient::add"), lock(&self.0));
        let sum = match &state.sum {
            None => gradient.detach(),
            Some(sum) => {
                let dtype = if state.is_wide { sum.dtype().accumulator() } else { sum.dtype() };
                accumulate(&as_dtype(sum, dtype)?, &as_dtype(gradient, dtype)?)?
            }
        };
        state.put(Some(sum));
        Ok(())
    }
}

impl State {
    fn put(&mut self, sum: Option<DTensor>) -> Option<DTensor> {
        if let Some(sum) = &sum {
            self.failures_before.get_or_insert_with(|| Failures::of(sum).0.load(Relaxed));
        }
        std::mem::replace(&mut self.sum, sum)
    }
}

/// `gradient` as `dtype`. Unlike `to_dtype`, it never reduces what is pending in order to round it.
pub(super) fn as_dtype(gradient: &DTensor, dtype: DType) -> Result<DTensor> {
    if gradient.dtype() == dtype {
        Ok(gradient.clone())
    } else {
        gradient.clone().unrounded().to_dtype(dtype)
    }
}

/// The cuts of `layout`, with as much of the pending sum of `gradient` as they leave room for.
pub(super) fn cut_like(layout: &Layout, gradient: &DTensor) -> Layout {
    layout.with_pending(gradient.layout().pending_axes() - layout.cut_axes(), Reduction::Sum)
}

/// `sum + term`, cut as `sum` is. Unlike `add`, it never reduces what can stay pending.
pub(super) fn accumulate(sum: &DTensor, term: &DTensor) -> Result<DTensor> {
    ensure!(
        (sum.shape(), sum.dtype(), sum.mesh()) == (term.shape(), term.dtype(), term.mesh()),
        "can't add the gradient {term:?} to {sum:?}"
    );
    let pending = sum.layout().pending_axes() | cut_like(sum.layout(), term).pending_axes();
    let layout = sum.layout().with_pending(pending, Reduction::Sum);
    let (sum, term) = (sum.to_layout(&layout)?, term.to_layout(&layout)?);
    let (a, b) = (sum.local_tensor(), term.local_tensor());
    let wider = if a.dtype().size() < b.dtype().size() { b.dtype() } else { a.dtype() };
    let piece = a.to_dtype(wider)?.binary(Binary::Add, &b.to_dtype(wider)?)?;
    Ok(DTensor::with_dtype(piece, layout, sum.dtype()))
}
