//! Each collective's arguments, validated and turned into a [`Pattern`].

use std::borrow::Cow;
use std::sync::Arc;

use shardwise_tensor::{Call, DType, Device, Result, Tensor, ensure, usage};
use smallvec::smallvec;

use super::group::Group;
use super::handle::Handle;
use super::issue::CollectiveCall;
use crate::collective::{Pattern, ReduceOp, Shape, Split, rows};
use crate::monitor::Membership;

impl Group {
    /// Gives every member the elementwise reduction of all members' tensors.
    ///
    /// The result is bit-identical on all members. Half precision accumulates in f32.
    #[track_caller]
    pub fn all_reduce(&self, tensor: &Tensor, op: impl Into<ReduceOp>) -> Result<Handle> {
        let _call = Call::enter("all_reduce");
        let pattern = Pattern::AllReduce(op_for(op.into(), tensor.dtype())?);
        self.start(tensor, pattern, tensor.shape().into())
    }

    /// Gives every member all members' tensors, joined along dim 0. A scalar counts as one row.
    #[track_caller]
    pub fn all_gather(&self, tensor: &Tensor) -> Result<Handle> {
        let _call = Call::enter("all_gather");
        self.start_all_gather(tensor, Split::Even(rows(tensor.shape())))
    }

    /// [`all_gather`](Self::all_gather) where member `i` has `counts[i]` rows.
    #[track_caller]
    pub fn all_gather_uneven(&self, tensor: &Tensor, counts: &[usize]) -> Result<Handle> {
        let _call = Call::enter("all_gather_uneven");
        self.start_all_gather(tensor, self.joining(tensor, counts)?)
    }

    /// Reduces all members' tensors, and gives each an equal piece of dim 0.
    #[track_caller]
    pub fn reduce_scatter(&self, tensor: &Tensor, op: impl Into<ReduceOp>) -> Result<Handle> {
        let _call = Call::enter("reduce_scatter");
        let split = self.cutting_evenly(tensor, "reduce_scatter_uneven")?;
        self.start_reduce_scatter(tensor, split, op.into())
    }

    /// [`reduce_scatter`](Self::reduce_scatter) where member `i` gets `counts[i]` rows.
    #[track_caller]
    pub fn reduce_scatter_uneven(
        &self,
        tensor: &Tensor,
        counts: &[usize],
        op: impl Into<ReduceOp>,
    ) -> Result<Handle> {
        let _call = Call::enter("reduce_scatter_uneven");
        self.start_reduce_scatter(tensor, self.cutting(tensor, counts)?, op.into())
    }

    /// Sends piece `i` of dim 0 to member `i`, and joins what arrives in the members' order.
    #[track_caller]
    pub fn all_to_all(&self, tensor: &Tensor) -> Result<Handle> {
        let _call = Call::enter("all_to_all");
        let send = self.cutting_evenly(tensor, "all_to_all_uneven")?;
        let pattern = Pattern::AllToAll { receive: send.clone(), send };
        self.start(tensor, pattern, tensor.shape().into())
    }

    /// [`all_to_all`](Self::all_to_all) that sends `send[i]` rows to member `i`, and expects
    /// `receive[i]` rows from it.
    #[track_caller]
    pub fn all_to_all_uneven(
        &self,
        tensor: &Tensor,
        send: &[usize],
        receive: &[usize],
    ) -> Result<Handle> {
        let _call = Call::enter("all_to_all_uneven");
        let me = self.position()?;
        let (send, receive) = (self.cutting(tensor, send)?, self.split(receive)?);
        let (sent, received) = (send.count(me), receive.count(me));
        ensure!(sent == received, "member {me} sends itself {sent} rows but expects {received}");
        let result = with_rows(tensor, receive.total(self.size()));
        self.start(tensor, Pattern::AllToAll { send, receive }, result)
    }

    /// Sends `tensor` to member `to`, and receives a tensor of `shape` from member `from`.
    ///
    /// All members call it. With no `from`, the result is zeros.
    #[track_caller]
    pub fn permute(
        &self,
        tensor: &Tensor,
        to: Option<usize>,
        from: Option<usize>,
        shape: &[usize],
    ) -> Result<Handle> {
        let _call = Call::enter("permute");
        let me = Some(self.position()?);
        to.iter().chain(&from).try_for_each(|&peer| self.check_member(peer))?;
        ensure!(
            (to == me) == (from == me) && (to != me || shape == tensor.shape()),
            "a member that sends to itself must receive the same shape from itself, but this one \
             sends {:?} to {to:?} and receives {shape:?} from {from:?}",
            tensor.shape()
        );
        let pattern = Pattern::Permute { to, from };
        if from.is_some() {
            return self.start(tensor, pattern, shape.into());
        }
        let shape = Shape::from(shape);
        let handle = self.start(tensor, pattern, smallvec![0])?;
        Ok(handle.unpack(move |nothing| Tensor::zeros(&shape, nothing.dtype(), nothing.device())))
    }

    /// Gives every member the tensor of member `root`. Of the others', only shape and dtype count.
    #[track_caller]
    pub fn broadcast(&self, tensor: &Tensor, root: usize) -> Result<Handle> {
        let _call = Call::enter("broadcast");
        self.check_member(root)?;
        self.start(tensor, Pattern::Broadcast { root }, tensor.shape().into())
    }

    /// Gives each member an equal piece of dim 0 of the tensor of member `root`.
    ///
    /// The others pass a tensor of the same shape and dtype; an expanded scalar will do.
    #[track_caller]
    pub fn scatter(&self, tensor: &Tensor, root: usize) -> Result<Handle> {
        let _call = Call::enter("scatter");
        self.start_scatter(tensor, self.cutting_evenly(tensor, "scatter_uneven")?, root)
    }

    /// [`scatter`](Self::scatter) where member `i` gets `counts[i]` rows.
    #[track_caller]
    pub fn scatter_uneven(&self, tensor: &Tensor, counts: &[usize], root: usize) -> Result<Handle> {
        let _call = Call::enter("scatter_uneven");
        self.start_scatter(tensor, self.cutting(tensor, counts)?, root)
    }

    /// Gives member `root` all members' tensors, joined along dim 0, and the others `None`.
    #[track_caller]
    pub fn gather(&self, tensor: &Tensor, root: usize) -> Result<Handle<Option<Tensor>>> {
        let _call = Call::enter("gather");
        self.start_gather(tensor, Split::Even(rows(tensor.shape())), root)
    }

    /// [`gather`](Self::gather) where member `i` has `counts[i]` rows.
    #[track_caller]
    pub fn gather_uneven(
        &self,
        tensor: &Tensor,
        counts: &[usize],
        root: usize,
    ) -> Result<Handle<Option<Tensor>>> {
        let _call = Call::enter("gather_uneven");
        self.start_gather(tensor, self.joining(tensor, counts)?, root)
    }

    /// Sends `tensor` to member `to`. Its handle waits until that member has called
    /// [`recv`](Self::recv); messages between two ranks arrive in order.
    #[track_caller]
    pub fn send(&self, tensor: &Tensor, to: usize) -> Result<Handle<()>> {
        let _call = Call::enter("send");
        let pair = self.pair(self.position()?, to)?;
        let handle = self.start_on(&pair, tensor, Pattern::Send, smallvec![0])?;
        Ok(handle.unpack(|_| Ok(())))
    }

    /// Receives what member `from` [`send`](Self::send)s, on this rank's device.
    #[track_caller]
    pub fn recv(&self, shape: &[usize], dtype: DType, from: usize) -> Result<Handle> {
        let _call = Call::enter("recv");
        let pair = self.pair(from, self.position()?)?;
        let nothing = Tensor::empty(&[0], dtype, self.world().device())?;
        self.start_on(&pair, &nothing, Pattern::Recv, shape.into())
    }

    /// Its handle waits until every member has called it.
    #[track_caller]
    pub fn barrier(&self) -> Result<Handle<()>> {
        let _call = Call::enter("barrier");
        // The check is all there is to it, so no backend is needed.
        let nothing = Tensor::empty(&[0], DType::U8, Device::Meta)?;
        let handle = self.start(&nothing, Pattern::Barrier, smallvec![0])?;
        Ok(handle.unpack(|_| Ok(())))
    }

    fn start_all_gather(&self, tensor: &Tensor, split: Split) -> Result<Handle> {
        let tensor = at_least_1d(tensor)?;
        let result = with_rows(&tensor, split.total(self.size()));
        self.start(&tensor, Pattern::AllGather(split), result)
    }

    fn start_reduce_scatter(&self, tensor: &Tensor, split: Split, op: ReduceOp) -> Result<Handle> {
        let result = with_rows(tensor, split.count(self.position()?));
        let pattern = Pattern::ReduceScatter(op_for(op, tensor.dtype())?, split);
        self.start(tensor, pattern, result)
    }

    fn start_scatter(&self, tensor: &Tensor, split: Split, root: usize) -> Result<Handle> {
        self.check_member(root)?;
        let result = with_rows(tensor, split.count(self.position()?));
        self.start(tensor, Pattern::Scatter { root, split }, result)
    }

    fn start_gather(
        &self,
        tensor: &Tensor,
        split: Split,
        root: usize,
    ) -> Result<Handle<Option<Tensor>>> {
        self.check_member(root)?;
        let (tensor, is_root) = (at_least_1d(tensor)?, self.position()? == root);
        let result = with_rows(&tensor, if is_root { split.total(self.size()) } else { 0 });
        let handle = self.start(&tensor, Pattern::Gather { root, split }, result)?;
        Ok(handle.unpack(move |joined| Ok(is_root.then_some(joined))))
    }

    fn start(&self, input: &Tensor, pattern: Pattern, result: Shape) -> Result<Handle> {
        self.start_on(self.membership(), input, pattern, result)
    }

    fn start_on(
        &self,
        membership: &Arc<Membership>,
        input: &Tensor,
        pattern: Pattern,
        result: Shape,
    ) -> Result<Handle> {
        let bytes =
            result.iter().try_fold(input.dtype().size(), |n, &size| n.checked_mul(size.max(1)));
        ensure!(bytes.is_some_and(|n| n <= MAX_BYTES), "a result of shape {result:?} is too large");
        CollectiveCall {
            world: self.world().clone(),
            membership: membership.clone(),
            pattern,
            result,
        }
        .issue(input)
    }

    fn split(&self, counts: &[usize]) -> Result<Split> {
        let (given, size) = (counts.len(), self.size());
        ensure!(given == size, "{given} counts were given for the {size} members of {self}");
        let total = counts.iter().try_fold(0usize, |total, &count| total.checked_add(count));
        ensure!(total.is_some(), "the counts {counts:?} are too large");
        Ok(Split::new(counts))
    }

    /// The split of a result to which `tensor` is this member's part.
    fn joining(&self, tensor: &Tensor, counts: &[usize]) -> Result<Split> {
        let (split, me, shape) = (self.split(counts)?, self.position()?, tensor.shape());
        ensure!(
            counts[me] == rows(shape),
            "the counts {counts:?} give member {me} {} rows, but its tensor has shape {shape:?}",
            counts[me]
        );
        Ok(split)
    }

    /// The split of `tensor` into one piece for each member.
    fn cutting(&self, tensor: &Tensor, counts: &[usize]) -> Result<Split> {
        let (split, shape) = (self.split(counts)?, tensor.shape());
        let total = split.total(self.size());
        ensure!(
            shape.first() == Some(&total),
            "the counts {counts:?} add up to {total} rows, but the tensor has shape {shape:?}"
        );
        Ok(split)
    }

    fn cutting_evenly(&self, tensor: &Tensor, uneven_form: &str) -> Result<Split> {
        match tensor.shape() {
            [] => Err(usage!("a scalar has no dim 0 to cut among the members of {self}")),
            [rows, ..] if rows % self.size() == 0 => Ok(Split::Even(rows / self.size())),
            shape => Err(usage!(
                "dim 0 of shape {shape:?} does not divide among the {} members of {self}; \
                 use {uneven_form}",
                self.size()
            )),
        }
    }
}

/// Far more than any memory, and little enough that counting bytes cannot overflow.
const MAX_BYTES: usize = usize::MAX >> 8;

/// The operation that a backend applies to `dtype`.
fn op_for(op: ReduceOp, dtype: DType) -> Result<ReduceOp> {
    match (op, dtype) {
        (ReduceOp::Avg, _) if !dtype.is_float() => Err(usage!(
            "the average of {dtype} values is not one; cast them to a float, or sum them"
        )),
        (ReduceOp::Sum, DType::Bool) => Ok(ReduceOp::Max),
        (ReduceOp::Product, DType::Bool) => Ok(ReduceOp::Min),
        _ => Ok(op),
    }
}

fn at_least_1d(tensor: &Tensor) -> Result<Cow<'_, Tensor>> {
    if tensor.ndim() == 0 {
        tensor.reshape(&[1]).map(Cow::Owned)
    } else {
        Ok(Cow::Borrowed(tensor))
    }
}

/// The shape of `tensor` with another length of dim 0.
fn with_rows(tensor: &Tensor, rows: usize) -> Shape {
    std::iter::once(rows).chain(tensor.shape().iter().skip(1).copied()).collect()
}
