//! Where a leaf's gradient adds up.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use shardwise_mesh::DeviceMesh;
use shardwise_mesh::seam::rank_of;
use shardwise_tensor::{Binary, Call, DType, Reduction, Result, ensure};

use crate::origin::Origin;
use crate::state::{State, changes, uses};
use crate::{DTensor, Layout, lock};

/// A place in which gradients add up, over any number of uses and backward calls. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Gradient(Arc<Place>);

#[derive(Debug, Default)]
struct Place(Mutex<Sum>);

#[derive(Debug, Default)]
struct Sum {
    sum: Option<DTensor>,
    is_wide: bool,
    /// What tells its sum from other leaves' that came of the same losses.
    leaf: Origin,
    /// The backward call and the origin of the last term.
    latest: (u64, Origin),
    /// Its rank's backward calls, and how many had failed when it began to expect terms.
    since: Option<(Arc<Calls>, u64)>,
}

/// How many backward calls a rank has begun, and how many have failed.
#[derive(Debug, Default)]
pub(super) struct Calls {
    pub begun: AtomicU64,
    pub failed: AtomicU64,
}

impl Calls {
    pub fn of(mesh: &DeviceMesh) -> Arc<Self> {
        rank_of(mesh.world()).shared()
    }
}

impl Gradient {
    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }

    /// The sum so far, or `None` if no gradient has come.
    pub fn get(&self) -> Option<DTensor> {
        uses(&self.0);
        lock(&self.0.0).sum.clone()
    }

    /// Puts another form of the sum so far in its place, and returns the old one.
    pub fn replace(&self, gradient: Option<DTensor>) -> Option<DTensor> {
        let _change = changes(&self.0);
        lock(&self.0.0).put(gradient)
    }

    /// Starts again from nothing.
    pub fn clear(&self) {
        let _change = changes(&self.0);
        self.0.clear();
    }

    /// Notes that backward has come to its leaf on `mesh`, although the terms may come later.
    pub fn expect_terms(&self, mesh: &DeviceMesh) {
        uses(&self.0);
        lock(&self.0.0).expect_terms(mesh);
    }

    /// Whether a backward call of its rank has failed since it began to expect terms, so that it may
    /// lack some.
    pub fn is_incomplete(&self) -> bool {
        uses(&self.0);
        self.0.settings().is_none()
    }

    /// That of the parameter `name`. Its sum is f32 from the second term on, if they are in half precision.
    pub fn of_parameter(name: &str) -> Self {
        let leaf = Origin::default().with(name);
        Self(Arc::new(Place(Mutex::new(Sum { is_wide: true, leaf, ..Sum::default() }))))
    }

    pub(super) fn of_leaf(leaf: &DTensor) -> Self {
        Self(Arc::new(Place(Mutex::new(Sum { leaf: *leaf.origin(), ..Sum::default() }))))
    }

    /// Adds `gradient`. If it is cut like the sum so far, this doesn't communicate.
    #[track_caller]
    pub fn add(&self, gradient: &DTensor) -> Result<()> {
        let (_call, _change) = (Call::enter("Gradient::add"), changes(&self.0));
        let mut state = lock(&self.0.0);
        let sum = match &state.sum {
            None => gradient.detach(),
            Some(sum) => {
                let dtype = if state.is_wide { sum.dtype().accumulator() } else { sum.dtype() };
                accumulate(&as_dtype(sum, dtype)?, &as_dtype(gradient, dtype)?)?
            }
        };
        // Ranks that took different branches may add more or fewer terms of one backward call.
        let new = (Calls::of(sum.mesh()).begun.load(Relaxed), *gradient.origin());
        let origin = match &state.sum {
            None => state.leaf.and(&new.1),
            Some(sum) if new == state.latest || new.1 == Origin::default() => *sum.origin(),
            Some(sum) => sum.origin().and(&new.1),
        };
        state.latest = new;
        state.put(Some(sum.with_origin(origin)));
        Ok(())
    }
}

impl State for Place {
    fn settings(&self) -> Option<u64> {
        let since = &lock(&self.0).since;
        since
            .as_ref()
            .is_none_or(|(calls, failed)| calls.failed.load(Relaxed) == *failed)
            .then_some(0)
    }

    fn visit(&self, each: &mut dyn FnMut(&mut DTensor)) {
        lock(&self.0).sum.iter_mut().for_each(each);
    }

    fn clear(&self) {
        let mut state = lock(&self.0);
        (state.sum, state.since) = (None, None);
    }

    fn set(&self, mut tensors: Vec<DTensor>, _: u64) {
        lock(&self.0).put(tensors.pop());
    }
}

impl Sum {
    fn put(&mut self, sum: Option<DTensor>) -> Option<DTensor> {
        sum.iter().for_each(|sum| self.expect_terms(sum.mesh()));
        std::mem::replace(&mut self.sum, sum)
    }

    fn expect_terms(&mut self, mesh: &DeviceMesh) {
        self.since.get_or_insert_with(|| {
            let calls = Calls::of(mesh);
            let failed = calls.failed.load(Relaxed);
            (calls, failed)
        });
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
    Ok(DTensor::with_dtype(piece, layout, sum.dtype()).with_origin(*sum.origin()))
}
