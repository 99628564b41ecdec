//! Views: reordering dims, repeating them and taking parts of them. Anything pending stays so.

use itertools::Itertools;
use shardwise_tensor::{Call, Result, ensure, usage};

use super::reshape::{Extent, extents};
use crate::autograd::Part;
use crate::layout::{Dim, DimList, Shape, check_shape};
use crate::rows::Event;
use crate::{Backward, DTensor};

impl DTensor {
    /// Reorders the dims: dim `i` of the result is `order[i]` of this tensor.
    #[track_caller]
    pub fn permute(&self, order: impl AsRef<[isize]>) -> Result<DTensor> {
        let (_call, asked) = (Call::enter("permute"), order.as_ref());
        let order: Shape = asked.iter().map(|&dim| self.dim(dim)).try_collect()?;
        ensure!(
            order.len() == self.ndim() && (0..self.ndim()).all(|dim| order.contains(&dim)),
            "{asked:?} should name each dim of {} once",
            self.summary()
        );
        self.permuted(order)
    }

    /// Swaps two dims.
    #[track_caller]
    pub fn transpose(&self, a: isize, b: isize) -> Result<DTensor> {
        let _call = Call::enter("transpose");
        let mut order: Shape = (0..self.ndim()).collect();
        order.swap(self.dim(a)?, self.dim(b)?);
        self.permuted(order)
    }

    /// Repeats dims of size 1, and adds leading dims, without copying. `-1` keeps a dim's size.
    #[track_caller]
    pub fn expand<E: Extent>(&self, shape: impl AsRef<[E]>) -> Result<DTensor> {
        let (_call, asked) = (Call::enter("expand"), shape.as_ref());
        let misfit = || usage!("{} can't be expanded to {asked:?}", self.summary());
        let added = asked.len().checked_sub(self.ndim()).ok_or_else(misfit)?;
        let (mut source, mut dims) = (self.layout().clone(), DimList::new());
        for (index, size) in extents(asked)?.enumerate() {
            let own = index.checked_sub(added).map(|own| (own, &self.layout().dims()[own]));
            dims.push(match (own, size) {
                (Some((_, dim)), _) if size.is_none_or(|size| size == dim.size()) => dim.clone(),
                (Some((own, dim)), Some(size)) if dim.size() == 1 => {
                    source = source.with_whole(own);
                    Dim::whole(size)
                }
                (None, Some(size)) => Dim::whole(size),
                _ => return Err(misfit()),
            });
        }
        check_shape(&dims.iter().map(Dim::size).collect::<Shape>())?;
        let layout = source.with_dims(dims);
        let piece = self.implied(&source)?.local_tensor().expand(&layout.piece_shape())?;
        let y = DTensor::with_dtype(piece, layout, self.dtype());
        Ok(self.as_view("expand", y, move |g| g.sum_to(source.shape())))
    }

    /// `length` positions of `dim`, from `start` on. Whole parts of a dim that is cut in `groups`
    /// are taken where they are; any other cut of that dim is gathered first.
    #[track_caller]
    pub fn narrow(&self, dim: isize, start: usize, length: usize) -> Result<DTensor> {
        let _call = Call::enter("narrow");
        let (dim, size) = (self.dim(dim)?, self.size(dim)?);
        ensure!(
            start <= size && length <= size - start,
            "{} has no {length} positions from {start} on along dim {dim}",
            self.summary()
        );
        if length == size {
            return Ok(self.unchanged());
        }
        let in_place = self.layout().dims()[dim].narrow(start, length, self.layout().here());
        let x = if in_place.is_some() {
            self.clone()
        } else {
            self.implied(&self.layout().with_whole(dim))?
        };
        let (part, offset) = in_place.unwrap_or((Dim::whole(length), start));
        let (from, layout) = (x.layout().clone(), x.layout().with_dim(dim, part));
        let piece =
            x.local_tensor().narrow(dim, offset, layout.dims()[dim].len_at(layout.here()))?;
        let y = DTensor::with_dtype(piece, layout, x.dtype()).made_by("narrow", &[&x]);
        let origin = y.origin().with((dim, start));
        let y = y.with_origin(origin).after(|_| Event::Part { start, size: length });
        Ok(Backward::new(&[&x]).attach_part(y, Part { of: from, dim, offset }))
    }

    /// Position `index` of `dim`, without that dim. A negative index counts from the end.
    #[track_caller]
    pub fn select(&self, dim: isize, index: isize) -> Result<DTensor> {
        let _call = Call::enter("select");
        let size = self.size(dim)?;
        let position =
            if index < 0 { size.checked_add_signed(index) } else { Some(index as usize) };
        let position = position
            .filter(|&position| position < size)
            .ok_or_else(|| usage!("{} has no position {index} along dim {dim}", self.summary()))?;
        self.narrow(dim, position, 1)?.squeeze(dim)
    }

    /// Consecutive parts of `dim` with these `lengths`, which must add up to its size.
    #[track_caller]
    pub fn split(&self, dim: isize, lengths: impl AsRef<[usize]>) -> Result<Vec<DTensor>> {
        let (_call, lengths) = (Call::enter("split"), lengths.as_ref());
        let (index, size) = (self.dim(dim)?, self.size(dim)?);
        ensure!(
            lengths.iter().copied().fold(0, usize::saturating_add) == size,
            "{lengths:?} don't add up to dim {index} of {}",
            self.summary()
        );
        let starts =
            lengths.iter().scan(0, |next, length| Some(std::mem::replace(next, *next + length)));
        let parts = starts.zip(lengths.iter().copied()).collect_vec();
        // If any part needs the dim whole, one gather serves them all.
        let (cut, here) = (&self.layout().dims()[index], self.layout().here());
        let in_place =
            parts.iter().all(|&(start, n)| n == size || cut.narrow(start, n, here).is_some());
        let x =
            if in_place { self.clone() } else { self.implied(&self.layout().with_whole(index))? };
        parts.into_iter().map(|(start, length)| x.narrow(dim, start, length)).collect()
    }

    /// Splits `dim` into parts of ⌈size / `count`⌉, as `torch.chunk`: there may be fewer than `count`.
    #[track_caller]
    pub fn chunk(&self, dim: isize, count: usize) -> Result<Vec<DTensor>> {
        let _call = Call::enter("chunk");
        ensure!(count > 0, "can't make 0 chunks");
        let (size, step) = (self.size(dim)?, self.size(dim)?.div_ceil(count).max(1));
        let lengths = (0..size.max(1)).step_by(step).map(|start| step.min(size - start));
        self.split(dim, lengths.collect_vec())
    }

    fn permuted(&self, order: Shape) -> Result<DTensor> {
        let dims = order.iter().map(|&dim| self.layout().dims()[dim].clone()).collect();
        let piece = self.local_tensor().permute(&order)?;
        let y = DTensor::with_dtype(piece, self.layout().with_dims(dims), self.dtype());
        let back: Shape = (0..order.len()).sorted_by_key(|&index| order[index]).collect();
        Ok(self.as_view("permute", y, |g| g.permuted(back)).depending_on(order))
    }

    /// Finishes `output`, a view of this tensor. A pending gradient passes through a view, to be
    /// reduced once with all others where the value was made.
    pub(super) fn as_view(
        &self,
        name: &'static str,
        output: DTensor,
        back: impl FnOnce(DTensor) -> Result<DTensor> + Send + 'static,
    ) -> DTensor {
        Backward::new(&[self])
            .keep_pending()
            .taking_any_cut()
            .saving_nothing()
            .attach_one(output.made_by(name, &[self]), |g| Ok(vec![Some(back(g)?)]))
    }
}
