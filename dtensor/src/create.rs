//! Making distributed tensors.

use std::ops::Range;

use shardwise_mesh::seam::rank_of;
use shardwise_mesh::{Backend, DeviceMesh};
use shardwise_tensor::context::UNCOUNTED;
use shardwise_tensor::seam::raw;
use shardwise_tensor::{Call, DType, Device, Element, Result, Scalar, Tensor, ensure};

use crate::layout::{Axes, Dim, DimList, Factor};
use crate::origin::{Origin, Owner, bits, note_lone_error};
use crate::replicas::claim_piece;
use crate::rows::Event;
use crate::{DTensor, Layout, Placement, Placements, plan};

/// A checksum takes the repeats of an expanded tensor only up to this many elements.
const MAX_EXPANDED: usize = 1 << 24;

/// Distributes the tensor that the mesh's first rank gives. The other ranks give one of the same
/// shape and dtype, whose values are ignored, and each receives only its piece.
///
/// On the fake backend there is no other rank, so this rank's values stand in.
#[track_caller]
pub fn distribute_tensor(
    tensor: &Tensor,
    mesh: &DeviceMesh,
    placements: impl Placements,
) -> Result<DTensor> {
    let _call = Call::enter("distribute_tensor");
    let layout = Layout::new(tensor.shape(), mesh, placements)?;
    if mesh.world().backend() == Backend::Fake || mesh.coordinate().is_none() {
        return DTensor::cut_from(tensor, &layout);
    }
    // Cutting a factor of size 1 with every axis leaves all elements on the first rank.
    let cuts: Vec<_> =
        Axes::spanning(mesh.sizes()).iter().map(|axis| layout.cut_by(axis)).collect();
    let shape = if tensor.ndim() == 0 { &[1] } else { tensor.shape() };
    let first = Dim::from_factors([Factor::new(1, &cuts), Factor::new(shape[0], &[])]);
    let on_first = Layout::replicated(shape, mesh).with_dim(0, first);
    let source = DTensor::cut_from(&tensor.reshape(shape)?, &on_first)?;
    let source = source.with_origin(Origin::next_on(mesh, "distribute_tensor")?);
    if tensor.ndim() == 0 {
        return source
            .redistribute(Placement::Replicate)?
            .reshape([0_usize; 0])?
            .to_layout(&layout);
    }
    source.to_layout(&layout)
}

/// [`DTensor::from_pieces`] for a tensor that has a name, which ranks may make in any order.
#[track_caller]
pub fn read_pieces(
    layout: &Layout,
    dtype: DType,
    make: impl FnOnce(&[Vec<Range<usize>>]) -> Result<Tensor>,
) -> Result<DTensor> {
    let mut origin = Origin::default();
    let tensor = DTensor::of_pieces(layout, dtype, |held| {
        let (piece, _call) = (make(held)?, Call::enter("from_pieces"));
        origin = claim_piece(&piece, &layout.reduced())?;
        Ok(piece)
    })?;
    Ok(tensor.with_origin(origin))
}

impl DTensor {
    /// Takes this rank's piece of a tensor that every rank has, without communication. If the
    /// ranks' values might differ, use [`distribute_tensor`]: here that is an error, at the first
    /// collective on what came of them.
    #[track_caller]
    pub fn from_whole(
        tensor: &Tensor,
        mesh: &DeviceMesh,
        placements: impl Placements,
    ) -> Result<DTensor> {
        let _call = Call::enter("from_whole");
        let cut = Self::cut_from(tensor, &Layout::new(tensor.shape(), mesh, placements)?)?;
        // Reading a GPU would make the host wait for it.
        let values = || match tensor.device() {
            Device::Cpu if tensor.numel() <= MAX_EXPANDED => raw::checksum(tensor).map(u64::from),
            Device::Cpu => raw::checksum(&raw::unexpanded(tensor)).map(u64::from),
            _ => Ok(0),
        };
        let origin = match mesh.sizes().is_empty() {
            true => Origin::owned_by(Owner::THIS_RANK),
            false => Origin::of_whole(mesh, "values", values)?,
        };
        Ok(cut
            .with_origin(origin)
            .after(|_| Event::Values(tensor.shape().into(), values().unwrap_or(0))))
    }

    /// [`from_whole`](Self::from_whole) for row-major values.
    #[track_caller]
    pub fn from_vec<T: Element>(
        values: Vec<T>,
        shape: impl AsRef<[usize]>,
        mesh: &DeviceMesh,
        placements: impl Placements,
    ) -> Result<DTensor> {
        let _call = Call::enter("from_vec");
        rank_of(mesh.world()).adopt();
        Self::from_whole(&Tensor::from_vec(values, shape.as_ref())?, mesh, placements)
    }

    /// Makes each rank's piece with `make`, which is told the indices that the rank
    /// [holds](Layout::held), so that no rank builds the whole tensor. `make` is not called where
    /// pieces are shape-only.
    #[track_caller]
    pub fn from_pieces(
        layout: &Layout,
        dtype: DType,
        make: impl FnOnce(&[Vec<Range<usize>>]) -> Result<Tensor>,
    ) -> Result<DTensor> {
        let next = Origin::next_in(layout)?;
        let tensor = read_pieces(layout, dtype, make)
            .inspect_err(|error| note_lone_error(layout.mesh(), error))?;
        let origin = tensor.origin().and(&next);
        Ok(tensor.with_origin(origin))
    }

    /// An f32 tensor of zeros.
    #[track_caller]
    pub fn zeros(
        shape: impl AsRef<[usize]>,
        mesh: &DeviceMesh,
        placements: impl Placements,
    ) -> Result<DTensor> {
        let _call = Call::enter("zeros");
        Self::full(shape, 0.0, DType::F32, mesh, placements)
    }

    /// An f32 tensor of ones.
    #[track_caller]
    pub fn ones(
        shape: impl AsRef<[usize]>,
        mesh: &DeviceMesh,
        placements: impl Placements,
    ) -> Result<DTensor> {
        let _call = Call::enter("ones");
        Self::full(shape, 1.0, DType::F32, mesh, placements)
    }

    /// A tensor in which every element is `value`.
    #[track_caller]
    pub fn full(
        shape: impl AsRef<[usize]>,
        value: impl Into<Scalar>,
        dtype: DType,
        mesh: &DeviceMesh,
        placements: impl Placements,
    ) -> Result<DTensor> {
        let _call = Call::enter("full");
        Self::full_in(&Layout::new(shape, mesh, placements)?, value, dtype)
    }

    /// [`full`](Self::full) in a layout that is at hand, such as another tensor's.
    #[track_caller]
    pub fn full_in(layout: &Layout, value: impl Into<Scalar>, dtype: DType) -> Result<DTensor> {
        let (_call, value) = (Call::enter("full"), value.into());
        let full = Self::of_pieces(layout, dtype, |_| {
            Tensor::full(&layout.piece_shape(), value, dtype, layout.device())
        })?;
        Ok(full
            .with_origin(Origin::of_whole(layout.mesh(), "values", || Ok(bits(value)))?)
            .filled_with(value))
    }

    /// The i64 numbers of `range`.
    #[track_caller]
    pub fn arange(
        range: Range<i64>,
        mesh: &DeviceMesh,
        placements: impl Placements,
    ) -> Result<DTensor> {
        let _call = Call::enter("arange");
        let length = range.end.saturating_sub(range.start).max(0) as usize;
        let numbers = Self::positions(&Layout::new([length], mesh, placements)?, 0)?;
        Ok(numbers.add(range.start)?.along(0, &numbers))
    }
}

impl DTensor {
    /// [`from_pieces`](Self::from_pieces) for a `make` that gives replicas the same values.
    #[track_caller]
    pub(crate) fn of_pieces(
        layout: &Layout,
        dtype: DType,
        make: impl FnOnce(&[Vec<Range<usize>>]) -> Result<Tensor>,
    ) -> Result<DTensor> {
        let (reduced, device) = (layout.reduced(), layout.device());
        let shape = reduced.piece_shape();
        let _uncounted = layout.mesh().coordinate().is_none().then(|| UNCOUNTED.set(true));
        let piece = match device {
            Device::Meta => Tensor::empty(&shape, dtype, device)?,
            _ => make(&reduced.held())?,
        };
        let _call = Call::enter("from_pieces");
        ensure!(
            piece.shape() == &shape[..] && piece.dtype() == dtype,
            "this rank's piece of {layout:?} is {dtype}{shape:?}, not {}{:?}",
            piece.dtype(),
            piece.shape()
        );
        let piece = if piece.is_meta() { piece } else { piece.to_device(device)? };
        DTensor::new(piece, reduced).to_layout(layout)
    }

    pub(crate) fn cut_from(whole: &Tensor, layout: &Layout) -> Result<DTensor> {
        let replicated = Layout::replicated(whole.shape(), layout.mesh());
        Self::of_pieces(layout, whole.dtype(), |_| plan::take(whole, &replicated, layout))
    }

    /// A tensor that is `value` throughout, and takes the memory of one element.
    pub(crate) fn constant(layout: &Layout, value: Scalar, dtype: DType) -> Result<DTensor> {
        let one = Tensor::full(&[], value, dtype, layout.device())?;
        Ok(DTensor::new(one.expand(&layout.piece_shape())?, layout.reduced())
            .depending_on(bits(value))
            .filled_with(value))
    }

    /// A replicated 0-D tensor with this tensor's mesh and dtype.
    pub(crate) fn scalar_like(&self, value: impl Into<Scalar>) -> Result<DTensor> {
        Self::constant(&Layout::replicated(&[], self.mesh()), value.into(), self.dtype())
    }

    /// Each element's index along `dim`, as an i64 tensor that broadcasts against `layout`.
    pub(crate) fn positions(layout: &Layout, dim: usize) -> Result<DTensor> {
        let mut dims = DimList::from_elem(Dim::whole(1), layout.dims().len() - dim);
        dims[0] = layout.dims()[dim].clone();
        let layout = layout.with_dims(dims);
        Self::of_pieces(&layout, DType::I64, |held| {
            Tensor::from_bytes(DType::I64, &layout.piece_shape(), |bytes| {
                let indices = held[0].iter().flat_map(Range::clone);
                for (slot, index) in bytes.as_chunks_mut().0.iter_mut().zip(indices) {
                    *slot = (index as i64).to_ne_bytes();
                }
                Ok(())
            })
        })
    }
}
