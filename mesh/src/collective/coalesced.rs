//! Many tensors of one dtype in one collective.
//!
//! They travel in a flat buffer that is ordered by member, then by tensor, so that each member's
//! share is one run of it.

use std::borrow::Borrow;

use itertools::{Itertools, izip};
use shardwise_tensor::{Call, Result, Tensor, ensure};

use super::calls::with_rows;
use super::{Handle, ReduceOp, Shape, Split, rows};
use crate::Group;

impl Group {
    /// [`all_reduce`](Self::all_reduce) of each tensor, in one collective.
    #[track_caller]
    pub fn all_reduce_coalesced(
        &self,
        tensors: &[impl Borrow<Tensor>],
        op: impl Into<ReduceOp>,
    ) -> Result<Handle<Vec<Tensor>>> {
        let _call = Call::enter("all_reduce_coalesced");
        let tensors = of_one_dtype(tensors)?;
        let shapes = tensors.iter().map(|tensor| Shape::from(tensor.shape())).collect_vec();
        let parts = format!("{:?}", shapes.iter().format(", "));
        let handle = self.start_all_reduce(&pack(&tensors)?, op.into(), Some(parts))?;
        Ok(handle.unpack(move |flat| unpack(&flat, shapes)))
    }

    /// [`all_gather`](Self::all_gather) of each tensor, in one collective.
    #[track_caller]
    pub fn all_gather_coalesced(
        &self,
        tensors: &[impl Borrow<Tensor>],
    ) -> Result<Handle<Vec<Tensor>>> {
        let _call = Call::enter("all_gather_coalesced");
        let tensors = of_one_dtype(tensors)?;
        let splits = tensors.iter().map(|tensor| Split::Even(rows(tensor.shape()))).collect();
        self.gather_many(&tensors, splits)
    }

    /// [`all_gather_uneven`](Self::all_gather_uneven) of each tensor with its counts, in one
    /// collective.
    #[track_caller]
    pub fn all_gather_coalesced_uneven(
        &self,
        tensors: &[impl Borrow<Tensor>],
        counts: &[impl AsRef<[usize]>],
    ) -> Result<Handle<Vec<Tensor>>> {
        let _call = Call::enter("all_gather_coalesced_uneven");
        let tensors = of_one_dtype(tensors)?;
        let splits = splits(&tensors, counts, |tensor, counts| self.joining(tensor, counts))?;
        self.gather_many(&tensors, splits)
    }

    /// [`reduce_scatter`](Self::reduce_scatter) of each tensor, in one collective.
    #[track_caller]
    pub fn reduce_scatter_coalesced(
        &self,
        tensors: &[impl Borrow<Tensor>],
        op: impl Into<ReduceOp>,
    ) -> Result<Handle<Vec<Tensor>>> {
        let _call = Call::enter("reduce_scatter_coalesced");
        let tensors = of_one_dtype(tensors)?;
        let split = |tensor| self.cutting_evenly(tensor, "reduce_scatter_coalesced_uneven");
        self.scatter_many(&tensors, tensors.iter().copied().map(split).try_collect()?, op.into())
    }

    /// [`reduce_scatter_uneven`](Self::reduce_scatter_uneven) of each tensor with its counts, in
    /// one collective.
    #[track_caller]
    pub fn reduce_scatter_coalesced_uneven(
        &self,
        tensors: &[impl Borrow<Tensor>],
        counts: &[impl AsRef<[usize]>],
        op: impl Into<ReduceOp>,
    ) -> Result<Handle<Vec<Tensor>>> {
        let _call = Call::enter("reduce_scatter_coalesced_uneven");
        let tensors = of_one_dtype(tensors)?;
        let splits = splits(&tensors, counts, |tensor, counts| self.cutting(tensor, counts))?;
        self.scatter_many(&tensors, splits, op.into())
    }

    fn gather_many(&self, tensors: &[&Tensor], splits: Vec<Split>) -> Result<Handle<Vec<Tensor>>> {
        let packing = Packing::new(tensors, splits, self.size());
        let parts = Some(packing.describe());
        let handle = self.start_all_gather(&pack(tensors)?, packing.flat_split(), parts)?;
        Ok(handle.unpack(move |flat| packing.join(&flat)))
    }

    fn scatter_many(
        &self,
        tensors: &[&Tensor],
        splits: Vec<Split>,
        op: ReduceOp,
    ) -> Result<Handle<Vec<Tensor>>> {
        let packing = Packing::new(tensors, splits, self.size());
        let shapes = packing.shapes_of(self.position()?).collect_vec();
        let (flat, parts) = (packing.cut(tensors)?, Some(packing.describe()));
        let handle = self.start_reduce_scatter(&flat, packing.flat_split(), op, parts)?;
        Ok(handle.unpack(move |flat| unpack(&flat, shapes)))
    }
}

/// Whole tensors, and how each is shared among the members.
struct Packing {
    shapes: Vec<Shape>,
    splits: Vec<Split>,
    members: usize,
}

impl Packing {
    fn new(tensors: &[&Tensor], splits: Vec<Split>, members: usize) -> Self {
        let shapes = izip!(tensors, &splits).map(|(x, split)| with_rows(x, split.total(members)));
        Self { shapes: shapes.collect(), splits, members }
    }

    fn shapes_of(&self, member: usize) -> impl Iterator<Item = Shape> {
        izip!(&self.shapes, &self.splits).map(move |(whole, split)| {
            let mut shape = whole.clone();
            shape[0] = split.count(member);
            shape
        })
    }

    fn flat_split(&self) -> Split {
        let count = |member| self.shapes_of(member).map(|shape| numel(&shape)).sum();
        Split::new(&(0..self.members).map(count).collect_vec())
    }

    fn describe(&self) -> String {
        let part = |(shape, split): (&Shape, &Split)| match split {
            Split::Even(_) => format!("{shape:?}"),
            Split::Uneven(_) => format!("{shape:?} in {split}"),
        };
        izip!(&self.shapes, &self.splits).map(part).join(", ")
    }

    /// The flat buffer of whole `tensors`.
    fn cut(&self, tensors: &[&Tensor]) -> Result<Tensor> {
        // A dry run of a large mesh would spend its time cutting pieces that hold nothing.
        if tensors.iter().any(|tensor| tensor.is_meta()) {
            return pack(tensors);
        }
        let mut pieces = Vec::with_capacity(self.members * tensors.len());
        for member in 0..self.members {
            for (tensor, split) in izip!(tensors, &self.splits) {
                pieces.push(tensor.narrow(0, split.range(member).start, split.count(member))?);
            }
        }
        pack(&Vec::from_iter(&pieces))
    }

    /// The whole tensors in a flat buffer.
    fn join(&self, flat: &Tensor) -> Result<Vec<Tensor>> {
        let empty = |shape: &Shape| Tensor::empty(shape, flat.dtype(), flat.device());
        let mut wholes: Vec<_> = self.shapes.iter().map(empty).try_collect()?;
        if flat.is_meta() {
            return Ok(wholes);
        }
        let pieces = unpack(flat, (0..self.members).flat_map(|member| self.shapes_of(member)))?;
        for (member, pieces) in pieces.chunks(wholes.len()).enumerate() {
            for (whole, piece, split) in izip!(&mut wholes, pieces, &self.splits) {
                let mut starts = Shape::from_elem(0, piece.ndim());
                starts[0] = split.range(member).start;
                whole.write(&starts, piece)?;
            }
        }
        Ok(wholes)
    }
}

fn of_one_dtype(tensors: &[impl Borrow<Tensor>]) -> Result<Vec<&Tensor>> {
    let tensors = tensors.iter().map(Borrow::borrow).collect_vec();
    ensure!(!tensors.is_empty(), "a coalesced collective needs at least one tensor");
    let dtypes = || tensors.iter().map(|tensor: &&Tensor| tensor.dtype());
    ensure!(
        dtypes().all_equal(),
        "a coalesced collective takes tensors of one dtype, not {}; make one call for each",
        dtypes().dedup().format(" and ")
    );
    Ok(tensors)
}

fn splits(
    tensors: &[&Tensor],
    counts: &[impl AsRef<[usize]>],
    split: impl Fn(&Tensor, &[usize]) -> Result<Split>,
) -> Result<Vec<Split>> {
    let (lists, needed) = (counts.len(), tensors.len());
    ensure!(lists == needed, "{lists} lists of counts were given for {needed} tensors");
    izip!(tensors, counts).map(|(tensor, counts)| split(tensor, counts.as_ref())).collect()
}

fn numel(shape: &[usize]) -> usize {
    shape.iter().product()
}

fn pack(tensors: &[&Tensor]) -> Result<Tensor> {
    let flat: Vec<_> = tensors.iter().map(|x| x.reshape(&[x.numel()])).try_collect()?;
    Tensor::cat(&Vec::from_iter(&flat), 0)
}

/// Successive views of `flat`.
fn unpack(flat: &Tensor, shapes: impl IntoIterator<Item = Shape>) -> Result<Vec<Tensor>> {
    let mut end = 0;
    let view = |shape: Shape| {
        let start = end;
        end += numel(&shape);
        flat.narrow(0, start, end - start)?.reshape(&shape)
    };
    shapes.into_iter().map(view).collect()
}
