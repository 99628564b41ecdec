//! The order of the elements along a dim. To find the best few of a dim that is cut, each rank
//! nominates its own, and only the nominees travel.

use shardwise_tensor::{Call, DType, Result, Scalar, Tensor, ensure};

use crate::DTensor;
use crate::layout::{Dim, ORIGIN, Shape};

impl DTensor {
    /// The index of the largest element along `dim`: the first of a tie, or the first NaN.
    #[track_caller]
    pub fn argmax(&self, dim: isize) -> Result<DTensor> {
        let _call = Call::enter("argmax");
        self.detach().best(1, self.dim(dim)?, true)?.1.squeeze(dim)
    }

    /// The index of the smallest element along `dim`: the first of a tie, or the first NaN.
    #[track_caller]
    pub fn argmin(&self, dim: isize) -> Result<DTensor> {
        let _call = Call::enter("argmin");
        self.detach().best(1, self.dim(dim)?, false)?.1.squeeze(dim)
    }

    /// The `k` largest elements along `dim`, in falling order, and their indices. Of a tie the
    /// lower index comes first, and NaN counts as largest.
    #[track_caller]
    pub fn topk(&self, k: usize, dim: isize) -> Result<(DTensor, DTensor)> {
        let _call = Call::enter("topk");
        self.best(k, self.dim(dim)?, true)
    }

    /// The elements in order along `dim`, which is gathered if it is cut, and the indices that they
    /// had. Equal elements keep their order, and NaN counts as largest.
    #[track_caller]
    pub fn sort(&self, dim: isize, descending: bool) -> Result<(DTensor, DTensor)> {
        let _call = Call::enter("sort");
        let dim = self.dim(dim)?;
        let whole = self.implied(&self.layout().reduced().with_whole(dim))?;
        let (values, indices) = whole.best(self.shape()[dim], dim, descending)?;
        Ok((values.along(dim, self), indices.along(dim, self)))
    }

    fn best(&self, k: usize, dim: usize, largest: bool) -> Result<(DTensor, DTensor)> {
        ensure!(
            k <= self.shape()[dim],
            "{} has fewer than {k} elements along dim {dim}",
            self.summary()
        );
        let x = self.implied_reduced()?;
        let (values, indices) = match x.layout().dims()[dim].is_whole() {
            true => x.local_tensor().topk(k, dim, largest)?,
            false => x.best_of_nominees(k, dim, largest)?,
        };
        let (from, layout) = (x.layout().clone(), x.layout().with_dim(dim, Dim::whole(k)));
        let values = DTensor::new(values, layout.clone()).made_by("topk", &[&x]);
        let indices = DTensor::new(indices, layout).with_origin(values.origin().with("indices"));
        let values = values.with_gradient(&[&x], [&indices], move |_, [indices], g| {
            DTensor::scattered(&from, g.dtype(), dim, indices, g, None)
        });
        Ok((values, indices))
    }

    fn best_of_nominees(&self, k: usize, dim: usize, largest: bool) -> Result<(Tensor, Tensor)> {
        let (piece, size) = (self.local_tensor(), self.shape()[dim]);
        let seats = k.min(self.layout().dims()[dim].len_at(&ORIGIN));
        let (values, local) = piece.topk(seats.min(piece.shape()[dim]), dim, largest)?;
        let positions = DTensor::positions(self.layout(), dim)?;
        let indices = positions.local_tensor().expand(piece.shape())?.gather(dim, &local)?;

        // Values and indices travel together, in a dtype that holds both exactly. Empty seats get
        // the worst value and an index past the end, so they lose even a tie.
        let (wire, worst): (_, Scalar) = match (self.dtype().is_float(), largest) {
            (true, true) => (DType::F64, f64::NEG_INFINITY.into()),
            (true, false) => (DType::F64, f64::INFINITY.into()),
            (false, true) => (DType::I64, i64::MIN.into()),
            (false, false) => (DType::I64, i64::MAX.into()),
        };
        let mut empty = Shape::from(values.shape());
        empty[dim] = seats - empty[dim];
        let filler = |value: Scalar| Tensor::full(&empty, value, wire, piece.device());
        let parts = [
            &values.to_dtype(wire)?,
            &filler(worst)?,
            &indices.to_dtype(wire)?,
            &filler(size.into())?,
        ];
        let mut order: Shape =
            (0..self.ndim()).filter(|&other| other != dim).chain([dim]).collect();
        let summary = Tensor::cat(&parts, dim)?.permute(&order)?;
        let best = self.combine_summaries(dim, summary, |all| {
            let [rows, nominees] = [all.shape()[0], all.shape()[1] * seats];
            let half =
                |which: usize| all.narrow(2, which * seats, seats)?.reshape(&[rows, nominees]);
            let (indices, order) = half(1)?.topk(nominees, 1, false)?;
            let (values, winners) = half(0)?.gather(1, &order)?.topk(k, 1, largest)?;
            Tensor::cat(&[&values, &indices.gather(1, &winners)?], 1)
        })?;
        order = (0..self.ndim() - 1).collect();
        order.insert(dim, self.ndim() - 1);
        let half =
            |which: usize, dtype| best.permute(&order)?.narrow(dim, which * k, k)?.to_dtype(dtype);
        Ok((half(0, self.dtype())?, half(1, DType::I64)?))
    }
}
