//! What a compiled step may use besides its inputs, and how each such thing tells a recording of itself.
//!
//! [`State`] holds tensors, which a replay takes and gives back. A [`Number`] lies on the host, and
//! reaches a replay as a tensor. Anything else that the step finds is a constant.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use shardwise_mesh::DeviceMesh;
use shardwise_tensor::context::{self, UNCOUNTED};
use shardwise_tensor::seam::program::{Recording, not_recomputed, unrecorded};
use shardwise_tensor::{DType, Result, Scalar, Tensor};

use crate::origin::Owner;
use crate::{DTensor, Layout, lock};

/// Something that lasts from step to step. It calls [`uses`] before it is looked at, and [`changes`]
/// around a change.
pub trait State: Send + Sync {
    /// All but its tensors that decides what a step does with it, or `None` if no step can be replayed
    /// on it as it is now.
    fn settings(&self) -> Option<u64>;

    /// Shows `each` its tensors, always in one order.
    fn visit(&self, _each: &mut dyn FnMut(&mut DTensor)) {}

    /// Lets go of its tensors, and of all that it has made from them, until it is [`set`](Self::set).
    fn clear(&self) {}

    /// Becomes as a step left it, with these tensors and settings.
    fn set(&self, _tensors: Vec<DTensor>, _settings: u64) {}
}

/// A number that changes from step to step, such as a rate or a position.
pub trait Number: Send + Sync {
    /// Its value, or `None` if it is gone or would be refused.
    fn get(&self) -> Option<Scalar>;

    /// Whether a step has room to add this much to a whole number.
    fn has_room(&self, _for_more: i64) -> bool {
        true
    }

    /// Adds that, as the step would have.
    fn advance(&self, _by: i64) {}
}

/// All that a program relies on of a tensor, but how its piece lies in memory.
#[derive(Clone, PartialEq)]
pub(crate) struct Form {
    pub layout: Layout,
    pub dtype: DType,
    /// It decides which random numbers are drawn for the tensor.
    owner: Option<Owner>,
}

impl Form {
    pub fn of(tensor: &DTensor) -> Self {
        Self {
            layout: tensor.layout().clone(),
            dtype: tensor.dtype(),
            owner: tensor.origin().owner,
        }
    }

    #[inline]
    pub fn is_of(&self, tensor: &DTensor) -> bool {
        (&self.layout, self.dtype, self.owner)
            == (tensor.layout(), tensor.dtype(), tensor.origin().owner)
    }
}

/// A state as a recording first found it.
pub(crate) struct Found {
    pub state: Weak<dyn State>,
    pub settings: u64,
    /// Its tensors, among the program's inputs.
    pub inputs: Range<usize>,
    pub forms: Vec<Form>,
    /// The point after its last change.
    pub mark: Option<usize>,
}

/// A number as a recording first found it.
pub(crate) struct Fed {
    pub id: (usize, u64),
    pub number: Box<dyn Number>,
    pub first: Scalar,
    /// Its place among the program's inputs.
    pub input: usize,
    /// The ranks that must have the same.
    pub shared_by: Option<DeviceMesh>,
    on_host: Tensor,
}

/// What a step has used so far. It is provided while the step is recorded.
pub(crate) struct Capture {
    pub recording: Recording,
    pub states: Vec<Found>,
    pub numbers: Vec<Fed>,
    /// In `states`, by address.
    places: HashMap<usize, usize>,
    _counted: Counted,
}

/// How many steps are being recorded in this process. While there is none, state has nothing to do.
static CAPTURES: AtomicUsize = AtomicUsize::new(0);

struct Counted;

impl Drop for Counted {
    fn drop(&mut self) {
        CAPTURES.fetch_sub(1, Relaxed);
    }
}

pub(crate) type Shared = Mutex<Option<Capture>>;

impl Capture {
    pub fn new() -> Self {
        CAPTURES.fetch_add(1, Relaxed);
        let (recording, states, numbers, places) = Default::default();
        Self { recording, states, numbers, places, _counted: Counted }
    }

    fn find(&mut self, state: Arc<dyn State>) -> usize {
        let (recording, place) = (&mut self.recording, self.states.len());
        let known = *self.places.entry(Arc::as_ptr(&state).addr()).or_insert(place);
        if known < place {
            return known;
        }
        let (first, mut forms, settings) = (recording.inputs(), Vec::new(), state.settings());
        if settings.is_none() {
            recording.spoil("it began with state that was partway through an update");
        }
        state.visit(&mut |tensor| {
            if recording.computes(tensor.local_tensor()) {
                recording.spoil("it made state from a tensor of its own");
            }
            let is_shared = !tensor.is_alone();
            recording.state(&mut tensor.parts_mut().piece, is_shared);
            forms.push(Form::of(tensor));
        });
        let (state, inputs) = (Arc::downgrade(&state), first..recording.inputs());
        self.states.push(Found {
            state,
            settings: settings.unwrap_or(0),
            inputs,
            forms,
            mark: None,
        });
        place
    }
}

#[inline]
fn with_capture<T>(work: impl FnOnce(&mut Capture) -> T) -> Option<T> {
    if CAPTURES.load(Relaxed) == 0 {
        return None;
    }
    lock(&*context::provided::<Shared>()?).as_mut().map(work)
}

/// Says that the step which is being recorded, if there is one, relies on `state`. The caller must not
/// hold its lock.
#[inline]
pub fn uses(state: &Arc<impl State + 'static>) {
    with_capture(|capture| capture.find(state.clone()));
}

/// [`uses`] for a change, which is complete when the guard is dropped.
#[inline]
pub fn changes(state: &Arc<impl State + 'static>) -> Change {
    Change(with_capture(|capture| capture.find(state.clone())))
}

/// A change of state that is under way.
#[must_use = "the change is complete when this is dropped"]
pub struct Change(Option<usize>);

impl Drop for Change {
    #[inline]
    fn drop(&mut self) {
        if let Some(place) = self.0 {
            with_capture(|capture| capture.states[place].mark = Some(capture.recording.mark()));
        }
    }
}

/// Says that a replay could not repeat what the open call does, which is this.
#[inline]
pub fn spoil_recording(cause: &'static str) {
    with_capture(|capture| capture.recording.spoil(cause));
}

/// While a step is recorded, the value that a number had when the step first asked, also as a 0-D tensor
/// on the host that a replay fills anew. `id` tells it from other numbers.
pub fn at_start<N: Number + 'static>(
    id: (usize, u64),
    shared_by: Option<&DeviceMesh>,
    number: impl FnOnce() -> N,
) -> Result<Option<(Scalar, Tensor)>> {
    let feed = |capture: &mut Capture| {
        if let Some(known) = capture.numbers.iter().find(|fed| fed.id == id) {
            return Ok(Some((known.first, known.on_host.clone())));
        }
        let (number, input) = (Box::new(number()), capture.recording.inputs());
        let Some(first) = number.get() else {
            capture.recording.spoil("a number was not valid");
            return Ok(None);
        };
        let on_host = capture.recording.argument(&unrecorded(|| on_host(first))?)?;
        capture.numbers.push(Fed {
            id,
            number,
            first,
            input,
            shared_by: shared_by.cloned(),
            on_host: on_host.clone(),
        });
        Ok(Some((first, on_host)))
    };
    not_recomputed(|| with_capture(feed).unwrap_or(Ok(None)))
}

/// `number` as a 0-D tensor of `F64` or `I64`.
pub fn on_host(number: Scalar) -> Result<Tensor> {
    let _uncounted = UNCOUNTED.set(true);
    match number {
        Scalar::Int(whole) => Tensor::from_slice(&[whole], &[]),
        _ => Tensor::from_slice(&[number.to_f64()], &[]),
    }
}
