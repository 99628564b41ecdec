//! The distributed tensor.

use std::borrow::Borrow;
use std::fmt;
use std::hash::Hash;
use std::sync::Arc;

use shardwise_mesh::DeviceMesh;
use shardwise_mesh::seam::{self, rank_of};
use shardwise_tensor::seam::{program, raw};
use shardwise_tensor::{Call, DType, Error, Result, Scalar, Tensor, context, ensure, usage};

use crate::autograd::Edge;
use crate::layout::resolve_dim;
use crate::origin::{Origin, Rows, bits};
use crate::rows::Event;
use crate::{Layout, Placement};

/// A tensor whose elements lie on the ranks of a mesh.
///
/// It is an immutable value that is cheap to clone, and it always shows its global shape. Every
/// operator gives what it would give on one device, on any layout, so all ranks of the mesh must
/// call the same operators in the same order.
///
/// ```
/// # use shardwise_dtensor::DTensor;
/// # use shardwise_mesh::{DeviceMesh, launch};
/// launch(3, |world| {
///     let mesh = DeviceMesh::new(&world, [("tp", 3)])?;
///     let x = DTensor::arange(0..5, &mesh, "S(0)")?; // 0 1 | 2 3 | 4
///     assert_eq!(x.mul(&x)?.sum(..)?.item::<i64>()?, 30);
///     Ok(())
/// })?;
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone)]
pub struct DTensor(Arc<Parts>);

#[derive(Clone)]
pub(crate) struct Parts {
    pub layout: Layout,
    pub piece: Tensor,
    /// The piece's dtype, unless a pending sum is kept wider until it is carried out.
    pub dtype: DType,
    /// Where the gradient goes.
    pub history: Option<Edge>,
    pub origin: Origin,
}

impl DTensor {
    /// The shape of the whole tensor.
    pub fn shape(&self) -> &[usize] {
        self.0.layout.shape()
    }

    /// The shape as an array, for `let [batch, seq, hidden] = x.sizes()?`.
    #[track_caller]
    pub fn sizes<const N: usize>(&self) -> Result<[usize; N]> {
        let _call = Call::enter("sizes");
        ensure!(self.ndim() == N, "{} should have {N} dims", self.summary());
        Ok(std::array::from_fn(|dim| self.shape()[dim]))
    }

    /// The size of one dim. A negative dim counts from the end.
    #[track_caller]
    pub fn size(&self, dim: isize) -> Result<usize> {
        let _call = Call::enter("size");
        Ok(self.shape()[self.dim(dim)?])
    }

    /// The number of dims.
    pub fn ndim(&self) -> usize {
        self.shape().len()
    }

    /// The number of elements in the whole tensor.
    pub fn numel(&self) -> usize {
        self.0.layout.numel()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// The mesh.
    pub fn mesh(&self) -> &DeviceMesh {
        self.0.layout.mesh()
    }

    /// Which rank holds what.
    pub fn layout(&self) -> &Layout {
        &self.0.layout
    }

    /// The layout as one placement for each axis of the mesh.
    pub fn placements(&self) -> Vec<Placement> {
        self.0.layout.placements()
    }

    /// This rank's piece as a plain tensor, with no gradient. If the layout is pending it is only
    /// this rank's term, and a half-precision sum's term is f32. On a rank outside the mesh it is
    /// shape-only.
    #[inline]
    pub fn local_tensor(&self) -> &Tensor {
        // Every operator comes by here, so what it goes on to do is done for this tensor's rank.
        rank_of(self.mesh().world()).adopt();
        &self.0.piece
    }

    /// [`update_local`](Self::update_local) for a change that is known to be the same on replicas.
    #[track_caller]
    pub(crate) fn change_piece<T>(
        &mut self,
        update: impl FnOnce(&mut Tensor) -> Result<T>,
    ) -> Result<T> {
        rank_of(self.mesh().world()).adopt();
        let parts = self.parts_mut();
        parts.history = None;
        let (dtype, result) = (parts.piece.dtype(), update(&mut parts.piece)?);
        let _call = Call::enter("update_local");
        ensure!(
            parts.piece.dtype() == dtype && parts.piece.shape() == &parts.layout.piece_shape()[..],
            "an update must keep the piece's dtype and shape, {dtype}{:?}",
            parts.layout.piece_shape()
        );
        Ok(result)
    }
}

impl DTensor {
    pub(crate) fn new(piece: Tensor, layout: Layout) -> Self {
        let dtype = piece.dtype();
        Self::with_dtype(piece, layout, dtype)
    }

    pub(crate) fn with_dtype(piece: Tensor, layout: Layout, dtype: DType) -> Self {
        Self::assemble(piece, layout, dtype, Origin::default())
    }

    #[inline]
    pub(crate) fn assemble(piece: Tensor, layout: Layout, dtype: DType, origin: Origin) -> Self {
        // A rank outside the mesh holds nothing, whatever its shapes say.
        let piece = if layout.mesh().coordinate().is_some() { piece } else { raw::lend(&piece) };
        Self(Arc::new(Parts { layout, piece, dtype, history: None, origin }))
    }

    pub(crate) fn parts(&self) -> &Parts {
        &self.0
    }

    pub(crate) fn parts_mut(&mut self) -> &mut Parts {
        Arc::make_mut(&mut self.0)
    }

    /// Whether it has no clone.
    pub(crate) fn is_alone(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    pub(crate) fn origin(&self) -> &Origin {
        &self.0.origin
    }

    pub(crate) fn with_origin(mut self, origin: Origin) -> Self {
        if self.0.origin != origin {
            self.parts_mut().origin = origin;
        }
        self
    }

    /// This tensor, as one that depends on a `detail` too, such as an operator's argument.
    pub(crate) fn depending_on(self, detail: impl Hash) -> Self {
        let detail = seam::fingerprint(detail);
        let origin = self.0.origin.with(detail);
        self.with_origin(origin).after(|_| Event::Argument(detail))
    }

    /// This tensor after an `event` that is no operator.
    #[inline]
    pub(crate) fn after(self, event: impl FnOnce(&DTensor) -> Event) -> Self {
        let origin = self.origin().after(self.mesh(), || (event(&self), Vec::new()));
        self.with_origin(origin)
    }

    /// This tensor, as the result of an operator that mixes the elements along `dim` of `input`, which
    /// must not be its rows.
    pub(crate) fn along(self, dim: usize, input: &DTensor) -> Self {
        self.depending_on(dim).after(|_| Event::Argument(input.shape()[dim] as u64))
    }

    /// This tensor, which is `value` throughout.
    pub(crate) fn filled_with(self, value: Scalar) -> Self {
        let rows = if value.to_f64() == 0.0 { Rows::Zero } else { Rows::NotAtAll };
        let origin = self.origin().having(rows);
        self.with_origin(origin).after(|_| Event::Argument(bits(value)))
    }

    pub(crate) fn is_widened(&self) -> bool {
        self.0.piece.dtype() != self.0.dtype
    }

    /// This tensor in the dtype of its terms, if a pending sum is kept wider than its own.
    pub(crate) fn unrounded(mut self) -> Self {
        if self.is_widened() {
            self.parts_mut().dtype = self.0.piece.dtype();
        }
        self
    }

    /// This tensor, with zeros for this rank's piece.
    pub(crate) fn zeroed_here(&self) -> Result<Self> {
        let (mut zeroed, piece) = (self.detach(), self.local_tensor());
        zeroed.parts_mut().piece =
            Tensor::zeros(&[], piece.dtype(), piece.device())?.expand(piece.shape())?;
        Ok(zeroed)
    }

    pub(crate) fn dim(&self, dim: isize) -> Result<usize> {
        resolve_dim(dim, self.shape())
    }

    /// Such as `f32[8, 16] S(0),R`.
    pub(crate) fn summary(&self) -> String {
        summary(self.layout(), self.dtype())
    }

    /// This tensor, as the result of the primitive `name`.
    pub(crate) fn made_by(self, name: &'static str, inputs: &[impl Borrow<DTensor>]) -> Self {
        self.note(name, inputs, 0);
        let origin = origin_of_result(self.layout(), name, inputs);
        self.with_origin(origin)
    }

    /// A new tensor that is [`made_by`](Self::made_by) `name`, with `flops` if the kernel calls counted
    /// fewer.
    #[inline]
    pub(crate) fn result(
        (piece, layout, dtype): (Tensor, Layout, DType),
        name: &'static str,
        inputs: &[DTensor],
        flops: u128,
    ) -> Self {
        let origin = origin_of_result(&layout, name, inputs);
        let result = Self::assemble(piece, layout, dtype, origin);
        result.note(name, inputs, flops);
        result
    }

    /// Tells the recorder, now and in any replay, that the primitive `name` made this tensor.
    #[inline]
    pub(crate) fn note(&self, name: &'static str, inputs: &[impl Borrow<DTensor>], flops: u128) {
        let is_recorded = seam::is_recording(self.mesh().world()) || program::is_recording();
        if !is_recorded || self.mesh().coordinate().is_none() {
            context::take_flops();
        } else {
            self.record(name, inputs, flops);
        }
    }

    #[cold]
    fn record(&self, name: &'static str, inputs: &[impl Borrow<DTensor>], flops: u128) {
        let form = |x: &DTensor| (x.layout().clone(), x.dtype());
        let inputs: Vec<_> = inputs.iter().map(|input| form(input.borrow())).collect();
        let (layout, dtype) = form(self);
        let note = move || {
            let (world, flops) = (layout.mesh().world(), context::take_flops().max(flops));
            if seam::is_recording(world) {
                let inputs = inputs.iter().map(|(layout, dtype)| summary(layout, *dtype)).collect();
                seam::note_operator(world, name, inputs, summary(&layout, dtype), flops);
            }
        };
        note();
        program::when_replayed(&self.0.piece, note);
    }
}

#[inline]
fn origin_of_result(
    layout: &Layout,
    name: &'static str,
    inputs: &[impl Borrow<DTensor>],
) -> Origin {
    let origins = inputs.iter().map(|input| input.borrow().origin());
    let event = || {
        (Event::Operator(name, layout.shape().into()), origins.clone().map(|it| it.rows).collect())
    };
    Origin::of_operator(name, origins.clone()).after(layout.mesh(), event)
}

/// The error for two tensors that `name` got on different meshes.
pub(crate) fn other_mesh(name: &str, first: &Layout, second: &Layout) -> Error {
    let on = |layout: &Layout| format!("{:?} {layout} on {:?}", layout.shape(), layout.mesh());
    match seam::check_same_world(first.mesh().world(), second.mesh().world()) {
        Err(foreign) => foreign.about(format!("{name} got {first:?} and {second:?}")),
        Ok(()) => usage!(
            "{name} got {}, and {}, which is another mesh; move one with to_mesh, or cross between \
             a mesh and a rank with to_local or from_local",
            on(first),
            on(second)
        ),
    }
}

fn summary(layout: &Layout, dtype: DType) -> String {
    format!("{dtype}{:?} {layout}", layout.shape())
}

/// The dtype, shape and layout, then this rank's piece. Printing never communicates, so one rank
/// may do it alone; print [`full_tensor`](DTensor::full_tensor) for the whole value.
impl fmt::Display for DTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (layout, rank) = (self.layout(), self.mesh().world().rank());
        writeln!(f, "{self:?}")?;
        match self.mesh().coordinate() {
            None => return write!(f, "rank {rank} is outside the mesh"),
            Some(_) if layout.is_replicated() => {}
            Some(_) => {
                let term = if layout.is_pending() { "a term of " } else { "" };
                writeln!(f, "rank {rank} holds {term}{:?}:", layout.held())?;
            }
        }
        write!(f, "{:#}", self.local_tensor())
    }
}

impl fmt::Debug for DTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DTensor {}", self.summary())?;
        if !self.mesh().sizes().is_empty() {
            write!(f, " on {}", self.mesh())?;
        }
        Ok(())
    }
}
