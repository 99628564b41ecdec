//! A parameter: the one thing in a model that changes.

mod copy;
pub(crate) mod home;
mod staged;
mod state;

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use itertools::Itertools;
use shardwise_dtensor::seam::{Gradient, changes, from_source, mending_replicas, named, uses};
use shardwise_dtensor::{DTensor, Layout, Placement, is_grad_enabled};
use shardwise_mesh::Backend;
use shardwise_mesh::seam::{count, fingerprint};
use shardwise_tensor::context::{self, CAUSE, Cause};
use shardwise_tensor::seam::program::not_recomputed;
use shardwise_tensor::{Call, DType, Result, Tensor, ensure};

use crate::skipped::FirstRun;
use crate::source::Source;
use crate::{Copier, lock};
use home::Home;

/// A tensor that a model keeps, and that is trained unless it was made
/// [non-trainable](Self::non_trainable).
///
/// A `Param` is an identity: a clone is the same parameter, which is how weights are tied, and it
/// stays the same when it is sharded, so an optimizer may be made before or after. One that comes
/// from [`Weights`](crate::Weights) holds nothing until its first use, by when it has its layout.
///
/// ```
/// # use shardwise_dtensor::DTensor;
/// # use shardwise_mesh::{DeviceMesh, World};
/// # use shardwise_parallel::Param;
/// # let mesh = DeviceMesh::new(&World::solo(), [("tp", 1)])?;
/// let gain = Param::new("gain", &DTensor::ones([2], &mesh, "R")?);
/// gain.get()?.mul(3.0)?.sum(..)?.backward()?;
/// assert_eq!(gain.grad()?.unwrap().to_vec::<f32>()?, [3.0, 3.0]);
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone)]
pub struct Param {
    slot: Arc<Slot>,
    /// This is not in the slot, which the supplier holds.
    supplier: Arc<OnceLock<Box<dyn Supplier>>>,
}

/// A parameter that is not kept alive.
#[derive(Clone)]
pub(crate) struct WeakParam(Weak<Slot>);

impl WeakParam {
    /// The parameter, if anything but a backward graph still has it.
    pub fn upgrade(&self) -> Option<Param> {
        let slot = self.0.upgrade()?;
        Some(Param { supplier: slot.supplier.upgrade()?, slot })
    }
}

/// What stands between a parameter's stored value and the one that forward uses.
pub(crate) trait Supplier: Send + Sync {
    /// The value for a forward pass, in its compute dtype, and tracked if the slot is.
    fn get(&self) -> Result<DTensor>;

    /// The layout of that value, and the dtype in which its gradient is taken.
    fn leaf(&self) -> Result<(Layout, DType)>;

    /// Drops all that was made from the stored value, which is about to change.
    fn forget(&self);

    /// Fails if the parameter can no longer be given another layout.
    fn check_placeable(&self) -> Result<()>;

    /// Gives suppliers like itself to the copies of all parameters that it works with, once.
    fn supply_copies(&self, copier: &mut Copier) -> Result<()>;
}

/// What a parameter stores.
pub(crate) struct Slot {
    pub name: Arc<str>,
    shape: Vec<usize>,
    pub dtype: DType,
    is_trainable: bool,
    /// Its name, and how many of that name its rank had made before.
    identity: u64,
    /// With how many parameters the module has that it was chosen for.
    compute_dtype: Mutex<(DType, usize)>,
    value: Mutex<Value>,
    pub gradient: Gradient,
    /// That of the styled module whose field it is.
    first_run: OnceLock<Arc<FirstRun>>,
    /// The norm that clipping found for the gradient and its companions.
    measured_norm: Mutex<Option<Arc<Tensor>>>,
    home: OnceLock<Home>,
    /// Parameters that are cut as this one is along one dim, each with that dim.
    followers: Mutex<Vec<(WeakParam, isize)>>,
    frozen: AtomicBool,
    revision: AtomicU64,
    serial: u64,
    supplier: Weak<OnceLock<Box<dyn Supplier>>>,
}

#[derive(Clone)]
enum Value {
    Unread(Source, Layout),
    Held(DTensor),
}

impl Value {
    fn layout(&self) -> &Layout {
        match self {
            Value::Unread(_, layout) => layout,
            Value::Held(tensor) => tensor.layout(),
        }
    }
}

impl Param {
    /// A parameter with this value and layout. Of replicas that differ, the first one's values are
    /// kept when the parameter is placed, replicated or sharded along their axis.
    pub fn new(name: impl fmt::Display, value: &DTensor) -> Self {
        Self::held(&name.to_string(), value, true)
    }

    /// [`new`](Self::new) for what PyTorch calls a buffer, such as a running mean. It is listed, saved
    /// and loaded like any parameter, and changed with [`set_value`](Self::set_value). But it never
    /// gets a gradient, mixed precision does not cast it, and [`fully_shard`](crate::fully_shard)
    /// does not cut it.
    pub fn non_trainable(name: impl fmt::Display, value: &DTensor) -> Self {
        Self::held(&name.to_string(), value, false)
    }

    fn held(name: &str, value: &DTensor, is_trainable: bool) -> Self {
        Self::with_value(
            name,
            value.dtype(),
            is_trainable,
            Value::Held(named(value.detach(), name)),
        )
    }

    pub(crate) fn unread(
        name: &str,
        source: Source,
        layout: Layout,
        dtype: DType,
        is_trainable: bool,
    ) -> Self {
        Self::with_value(name, dtype, is_trainable, Value::Unread(source, layout))
    }

    fn with_value(name: &str, dtype: DType, is_trainable: bool, value: Value) -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let supplier = Arc::default();
        let slot = Slot {
            supplier: Arc::downgrade(&supplier),
            name: name.into(),
            identity: fingerprint((name, count(value.layout().mesh().world(), name))),
            shape: value.layout().shape().to_vec(),
            dtype,
            is_trainable,
            compute_dtype: Mutex::new((dtype, usize::MAX)),
            value: Mutex::new(value),
            gradient: Gradient::of_parameter(name),
            first_run: OnceLock::new(),
            measured_norm: Mutex::default(),
            home: OnceLock::new(),
            followers: Mutex::default(),
            frozen: AtomicBool::new(!(is_trainable && dtype.is_float())),
            revision: AtomicU64::new(0),
            serial: MADE.fetch_add(1, Ordering::Relaxed),
        };
        Self { slot: Arc::new(slot), supplier }
    }

    /// The value for a forward pass: tracked unless it is frozen, gathered if
    /// [`fully_shard`](crate::fully_shard) has cut it, and cast under
    /// [`MixedPrecision`](crate::MixedPrecision).
    #[track_caller]
    pub fn get(&self) -> Result<DTensor> {
        let _call = Call::enter("Param::get");
        uses(&self.slot);
        self.slot.first_run.get().map_or(Ok(()), |run| run.check())?;
        let Some(stage) = self.slot.stage()? else { return self.get_stored() };
        self.get_on(&stage)
    }

    /// [`get`](Self::get), on the mesh on which it is stored.
    fn get_stored(&self) -> Result<DTensor> {
        if let Some(supplier) = self.supplier.get() {
            return supplier.get();
        }
        let value = self.slot.for_compute()?;
        if self.slot.is_tracked() { self.gradient().track(&value, self.dtype()) } else { Ok(value) }
    }

    /// The name that it was made with.
    pub fn name(&self) -> &str {
        &self.slot.name
    }

    /// The shape of the whole tensor.
    pub fn shape(&self) -> &[usize] {
        &self.slot.shape
    }

    /// The dtype in which it is stored.
    pub fn dtype(&self) -> DType {
        self.slot.dtype
    }

    /// The dtype in which forward uses it.
    pub fn compute_dtype(&self) -> DType {
        self.slot.compute_dtype()
    }

    /// The layout in which it is stored.
    pub fn layout(&self) -> Layout {
        self.slot.layout()
    }

    /// The value as it is stored, without history.
    #[track_caller]
    pub fn value(&self) -> Result<DTensor> {
        let _call = Call::enter("Param::value");
        self.slot.value()
    }

    /// Replaces the value with one of the same shape and dtype, in any layout.
    #[track_caller]
    pub fn set_value(&self, value: &DTensor) -> Result<()> {
        let (_call, _subject) =
            (Call::enter("set_value"), context::subject(self.slot.name.clone()));
        self.check_changeable()?;
        ensure!(
            value.shape() == self.shape() && value.dtype() == self.dtype(),
            "{self:?} can't be set to {value:?}: they need one shape and one dtype"
        );
        self.store(value.detach().to_layout(&self.layout())?);
        self.slot.revision.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }

    /// Changes the stored value, in place if nothing else holds it. `change` must not use this
    /// parameter. What it leaves goes to [`set_value`](Self::set_value), and if that refuses it,
    /// the parameter has no value until one is set.
    #[track_caller]
    pub fn update<T>(&self, change: impl FnOnce(&mut DTensor) -> Result<T>) -> Result<T> {
        let mut value = self.lend()?;
        let result = change(&mut value);
        self.set_value(&value)?;
        result
    }

    /// Where its gradient adds up: cut as the stored value is, and possibly still pending.
    pub(crate) fn gradient(&self) -> &Gradient {
        &self.slot.gradient
    }

    /// The gradient so far, in the parameter's layout, or `None` if none has come. If it is still
    /// pending this reduces it, so all ranks must call it. On the ranks of other pipeline stages it
    /// is only a shape.
    #[track_caller]
    pub fn grad(&self) -> Result<Option<DTensor>> {
        let _call = Call::enter("Param::grad");
        let _labels = (context::subject(self.slot.name.clone()), CAUSE.set(Cause::Gradient));
        if let Some(home) =
            self.slot.home.get().filter(|_| self.layout().mesh().coordinate().is_none())
        {
            let shape_only = || DTensor::full_in(&self.layout().reduced(), 0, self.dtype());
            return home.has_terms_elsewhere.load(Ordering::Relaxed).then(shape_only).transpose();
        }
        self.ready_copies()?;
        let Some(gradient) = self.gradient().get() else { return Ok(None) };
        let gradient = gradient.to_layout(&self.layout().reduced())?;
        self.gradient().replace(Some(gradient.clone()));
        gradient.to_dtype(self.dtype()).map(Some)
    }

    /// Replaces the gradient with one of the parameter's shape and dtype, in any layout.
    #[track_caller]
    pub fn set_grad(&self, gradient: &DTensor) -> Result<()> {
        let _call = Call::enter("Param::set_grad");
        let _subject = context::subject(self.slot.name.clone());
        ensure!(
            gradient.shape() == self.shape() && gradient.dtype() == self.dtype(),
            "{self:?} can't have the gradient {gradient:?}: they need one shape and one dtype"
        );
        let gradient = gradient.detach().to_layout(&self.layout().reduced())?;
        self.zero_grad();
        self.gradient().replace(Some(gradient));
        Ok(())
    }

    /// Forgets the gradient.
    pub fn zero_grad(&self) {
        uses(&self.slot);
        self.slot
            .home
            .get()
            .inspect(|home| home.has_terms_elsewhere.store(false, Ordering::Relaxed));
        self.gradient().clear();
        self.set_measured_norm(None);
    }

    /// Stops it from getting gradients.
    pub fn freeze(&self) {
        uses(&self.slot);
        self.slot.frozen.store(true, Ordering::Relaxed);
    }

    /// Lets it get gradients again. Only trainable floats can.
    pub fn unfreeze(&self) {
        uses(&self.slot);
        self.slot
            .frozen
            .store(!(self.is_trainable() && self.dtype().is_float()), Ordering::Relaxed);
    }

    /// Whether it gets no gradients.
    pub fn is_frozen(&self) -> bool {
        self.slot.is_frozen()
    }

    /// False if it was made [non-trainable](Self::non_trainable). Freezing does not change this.
    pub fn is_trainable(&self) -> bool {
        self.slot.is_trainable
    }

    /// Whether both are one parameter.
    pub fn same(&self, other: &Param) -> bool {
        self.id() == other.id()
    }

    /// Gives it other placements on the named axes, and leaves the rest. If it has been used
    /// already its value moves, so all ranks must call this.
    #[track_caller]
    pub fn place(
        &self,
        changes: impl IntoIterator<Item = (impl AsRef<str>, Placement)>,
    ) -> Result<()> {
        let _call = Call::enter("Param::place");
        let changes = changes.into_iter().map(|(axis, to)| (axis.as_ref().to_owned(), to));
        let changes = changes.collect_vec();
        let layout = self.placed(&self.layout(), &changes)?;
        self.move_to(&layout, &changes.into_iter().map(|(axis, _)| axis).collect_vec())?;
        self.place_followers()
    }

    /// Has `follower` be cut along `dim` as this one is, now and whenever it is placed.
    pub(crate) fn lead(&self, follower: &Param, dim: isize) -> Result<()> {
        lock(&self.slot.followers).push((follower.downgrade(), dim));
        self.place_followers()
    }

    fn followers(&self) -> Vec<(Param, isize)> {
        let followers = lock(&self.slot.followers);
        followers.iter().filter_map(|(follower, dim)| Some((follower.upgrade()?, *dim))).collect()
    }

    pub(crate) fn place_followers(&self) -> Result<()> {
        self.followers().iter().try_for_each(|(follower, dim)| {
            let layout = self.layout();
            let along = |placement| match placement {
                Placement::Shard(ref shard) if shard.dim() == *dim => placement,
                _ => Placement::Replicate,
            };
            follower
                .place(layout.mesh().names().iter().zip(layout.placements().into_iter().map(along)))
        })
    }

    /// The layout that `changes` would give it if it had `layout`.
    pub(crate) fn placed(
        &self,
        layout: &Layout,
        changes: &[(String, Placement)],
    ) -> Result<Layout> {
        self.supplier.get().map_or(Ok(()), |supplier| supplier.check_placeable())?;
        let layout = layout.with(changes.iter().cloned()).map_err(|e| e.about(self.name()))?;
        ensure!(!layout.is_pending(), "{self:?} can be cut or replicated, but not {layout}");
        Ok(layout)
    }

    /// Gives up the stored value until the next [`set_value`](Self::set_value), so that its piece has
    /// one owner and no lock is held.
    #[track_caller]
    pub(crate) fn lend(&self) -> Result<DTensor> {
        self.check_changeable()?;
        self.will_change();
        let value = self.value()?;
        *lock(&self.slot.value) = Value::Unread(Source::Lent, value.layout().clone());
        Ok(value)
    }

    /// How often its value has been set or updated.
    pub(crate) fn revision(&self) -> u64 {
        self.slot.revision.load(Ordering::Relaxed)
    }

    /// A parameter that was made later has a higher one.
    pub(crate) fn serial(&self) -> u64 {
        self.slot.serial
    }

    pub(crate) fn measured_norm(&self) -> Option<Arc<Tensor>> {
        lock(&self.slot.measured_norm).clone()
    }

    pub(crate) fn set_measured_norm(&self, norm: Option<Arc<Tensor>>) {
        uses(&self.slot);
        *lock(&self.slot.measured_norm) = norm;
    }

    /// Stores the value and the gradient in `layout`. Replicas along `axes` take the first one's
    /// values, so that weights which differ between ranks are never blended.
    pub(crate) fn move_to(&self, layout: &Layout, axes: &[String]) -> Result<()> {
        let _subject = context::subject(self.slot.name.clone());
        self.will_change();
        if let Some(gradient) = self.gradient().get() {
            self.gradient().replace(Some(gradient.to_layout(layout)?));
        }
        if let Value::Unread(_, unread) = &mut *lock(&self.slot.value) {
            *unread = layout.clone();
            return Ok(());
        }
        self.store(named(from_first_replica(&self.slot.value()?, layout, axes)?, self.name()));
        Ok(())
    }

    /// Keeps `value` as it is, in whatever layout it has.
    pub(crate) fn store(&self, value: DTensor) {
        self.will_change();
        let _change = changes(&self.slot);
        *lock(&self.slot.value) = Value::Held(value);
    }

    /// Has forward use it as `dtype`, if it is a float. That is chosen for a module of `extent`
    /// parameters, and gives way to what was chosen for a smaller one.
    pub(crate) fn compute_in(&self, dtype: DType, extent: usize) {
        if self.dtype().is_float() && extent <= lock(&self.slot.compute_dtype).1 {
            self.will_change();
            *lock(&self.slot.compute_dtype) = (dtype, extent);
        }
    }

    /// Has [`get`](Self::get) fail until `first_run` has begun.
    pub(crate) fn expect(&self, first_run: &Arc<FirstRun>) {
        self.slot.first_run.get_or_init(|| first_run.clone());
    }

    pub(crate) fn has_supplier(&self) -> bool {
        self.supplier.get().is_some()
    }

    /// It keeps its first supplier.
    pub(crate) fn supply_by(&self, supplier: impl Supplier + 'static) {
        self.supplier.get_or_init(|| Box::new(supplier));
    }

    fn will_change(&self) {
        self.slot.will_change();
        uses(&self.slot);
    }

    /// A number that is the same on ranks that make their parameters alike.
    pub(crate) fn identity(&self) -> u64 {
        self.slot.identity
    }

    pub(crate) fn slot(&self) -> &Arc<Slot> {
        &self.slot
    }

    pub(crate) fn downgrade(&self) -> WeakParam {
        WeakParam(Arc::downgrade(&self.slot))
    }

    pub(crate) fn id(&self) -> *const Slot {
        Arc::as_ptr(&self.slot)
    }
}

impl Slot {
    pub fn layout(&self) -> Layout {
        lock(&self.value).layout().clone()
    }

    pub fn value(self: &Arc<Self>) -> Result<DTensor> {
        uses(self);
        let mut value = lock(&self.value);
        let tensor = match &*value {
            Value::Held(tensor) if !tensor.layout().is_pending() => return Ok(tensor.clone()),
            Value::Held(tensor) => not_recomputed(|| tensor.to_layout(&tensor.layout().reduced())),
            Value::Unread(source, layout) => not_recomputed(|| {
                let _subject = context::subject(self.name.clone());
                Ok(named(source.read(layout, self.dtype)?, &self.name))
            }),
        };
        let tensor = tensor.map_err(|error| error.about(&self.name))?;
        *value = Value::Held(tensor.clone());
        Ok(tensor)
    }

    fn will_change(&self) {
        self.supplier
            .upgrade()
            .iter()
            .filter_map(|it| it.get())
            .for_each(|supplier| supplier.forget());
    }

    pub fn compute_dtype(&self) -> DType {
        lock(&self.compute_dtype).0
    }

    /// The value in its compute dtype. Backward casts it again, and keeps no copy until then.
    pub fn for_compute(self: &Arc<Self>) -> Result<DTensor> {
        let (value, dtype) = (self.value()?, self.compute_dtype());
        if dtype == self.dtype { Ok(value) } else { from_source(move || value.to_dtype(dtype)) }
    }

    pub fn is_frozen(self: &Arc<Self>) -> bool {
        uses(self);
        self.frozen.load(Ordering::Relaxed)
    }

    pub fn is_tracked(self: &Arc<Self>) -> bool {
        is_grad_enabled() && !self.is_frozen()
    }
}

pub(crate) fn check_compute_dtype(dtype: DType) -> Result<DType> {
    ensure!(dtype.is_float(), "the compute dtype must be a float, not {dtype}");
    Ok(dtype)
}

/// `tensor` in `layout`, with the first replica's values along `axes`.
pub(crate) fn from_first_replica(
    tensor: &DTensor,
    layout: &Layout,
    axes: &[String],
) -> Result<DTensor> {
    // On the fake backend there is no other rank, so this one's values stand in.
    if layout.mesh().world().backend() == Backend::Fake {
        return tensor.to_layout(layout);
    }
    mending_replicas(tensor, axes, |tensor| as_terms(&tensor, axes)?.to_layout(layout))
}

/// `tensor` as a pending sum on those of `axes` on which it is replicated: the first replica's
/// values, and zeros on the others. This never communicates.
pub(crate) fn as_terms(tensor: &DTensor, axes: &[String]) -> Result<DTensor> {
    let placements = tensor.mesh().names().iter().zip(tensor.placements());
    let replicated =
        placements.filter(|(axis, on)| *on == Placement::Replicate && axes.contains(axis));
    tensor.to_layout(&tensor.layout().with(replicated.map(|(axis, _)| (axis, Placement::SUM)))?)
}

impl fmt::Debug for Param {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Param {} {}{:?} {}", self.name(), self.dtype(), self.shape(), self.layout())
    }
}
