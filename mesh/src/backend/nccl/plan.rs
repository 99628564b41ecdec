//! A collective as one group of NCCL's calls.
//!
//! Whatever must be computed happens on the rank's own stream, before those calls or after them. So
//! once a member has started, its peers need nothing more from it.

use std::ops::Range;

use shardwise_tensor::seam::raw;
use shardwise_tensor::{Binary, DType, Reduction, Result, Tensor};

use crate::collective::ReduceOp;
use crate::collective::{Pattern, Signature, Split};
use crate::monitor::Check;

/// One of NCCL's functions, with the member that it names.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    AllReduce(Reduction),
    ReduceScatter(Reduction),
    Reduce(Reduction, usize),
    AllGather,
    Broadcast(usize),
    Send(usize),
    Receive(usize),
}

/// A call with its arguments. `from` and `to` are addresses on the GPU.
pub(super) struct Call {
    pub kind: Kind,
    pub from: usize,
    pub to: usize,
    pub count: usize,
    pub dtype: DType,
}

/// The flat tensors that the calls point into.
pub(super) struct Buffers {
    source: Tensor,
    target: Tensor,
    form: Form,
}

/// How values travel, so that NCCL reduces them as one device would.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Plain,
    /// In f32, since NCCL rounds half precision at each step.
    Wide,
    /// Each beside a flag for NaN, which NCCL's max and min drop. The same reduction spreads the
    /// flag, which is this comparison of the value with itself.
    Flagged(Binary),
}

/// The calls of this member, and their buffers.
pub(super) fn plan(check: &Check, input: &Tensor) -> Result<(Vec<Call>, Buffers)> {
    let (me, members, signature) = (check.index(), check.ranks().len(), check.signature());
    let (mut calls, buffers) = match &signature.pattern {
        Pattern::AllReduce(op) => all_reduce(input, *op, members)?,
        Pattern::ReduceScatter(op, split) => reduce_scatter(input, *op, split, me, members)?,
        _ => exchange(input, signature, me, members)?,
    };
    // The other end of an empty call drops it too.
    calls.retain(|call| call.count > 0);
    Ok((calls, buffers))
}

fn all_reduce(input: &Tensor, op: ReduceOp, members: usize) -> Result<(Vec<Call>, Buffers)> {
    let form = Form::of(op, input.dtype(), members);
    let source = form.encode(input)?;
    // Any other form is a copy of our own, which can be reduced in place.
    let target = if form == Form::Plain { like(&source, source.numel())? } else { source.clone() };
    let buffers = Buffers { source, target, form };
    let call = buffers.call(Kind::AllReduce(op.reduction()), 0, 0, buffers.source.numel())?;
    Ok((vec![call], buffers))
}

fn reduce_scatter(
    input: &Tensor,
    op: ReduceOp,
    split: &Split,
    me: usize,
    members: usize,
) -> Result<(Vec<Call>, Buffers)> {
    let form = Form::of(op, input.dtype(), members);
    let (source, op) = (form.encode(input)?, op.reduction());
    let row = source.numel() / split.total(members).max(1);
    let buffers = Buffers { target: like(&source, split.count(me) * row)?, source, form };
    let reduce_to = |member| {
        let rows = split.range(member);
        buffers.call(Kind::Reduce(op, member), rows.start * row, 0, rows.len() * row)
    };
    let calls = match split {
        Split::Even(rows) => vec![buffers.call(Kind::ReduceScatter(op), 0, 0, rows * row)?],
        Split::Uneven(_) => (0..members).map(reduce_to).collect::<Result<_>>()?,
    };
    Ok((calls, buffers))
}

fn exchange(
    input: &Tensor,
    signature: &Signature,
    me: usize,
    members: usize,
) -> Result<(Vec<Call>, Buffers)> {
    let (sent, received) = (|to| signature.sent(me, to), |from| signature.received(me, from));
    // The input of a member that sends nothing may be a huge expanded scalar.
    let source = match (0..members).map(sent).all(|range| Range::is_empty(&range)) {
        true => like(input, 0)?,
        false => Form::Plain.encode(input)?,
    };
    let target = like(input, signature.result.iter().product())?;
    let buffers = Buffers { source, target, form: Form::Plain };
    let broadcast_from = |root| {
        let call =
            buffers.call(Kind::Broadcast(root), 0, received(root).start, received(root).len());
        call.map(|call| if root == me { call } else { Call { from: call.to, ..call } })
    };
    let messages = |peer| {
        [
            buffers.call(Kind::Send(peer), sent(peer).start, 0, sent(peer).len()),
            buffers.call(Kind::Receive(peer), 0, received(peer).start, received(peer).len()),
        ]
    };
    let calls = match signature.pattern {
        Pattern::AllGather(Split::Even(_)) => {
            vec![buffers.call(Kind::AllGather, 0, 0, input.numel())?]
        }
        Pattern::AllGather(_) | Pattern::Broadcast { .. } => {
            (0..members).map(broadcast_from).collect::<Result<_>>()?
        }
        _ => (0..members).flat_map(messages).collect::<Result<_>>()?,
    };
    Ok((calls, buffers))
}

impl Buffers {
    /// The result, for a stream that comes after the calls.
    pub fn into_result(self, check: &Check) -> Result<Tensor> {
        let (signature, Self { source, target, form }) = (check.signature(), self);
        drop(source);
        let mut result = form.decode(target)?;
        if let Pattern::AllReduce(ReduceOp::Avg) | Pattern::ReduceScatter(ReduceOp::Avg, _) =
            signature.pattern
        {
            // NCCL's own average scales each term by a rounded reciprocal.
            result = result.binary_scalar(Binary::Div, check.ranks().len().into())?;
        }
        result.to_dtype(signature.dtype)?.reshape(&signature.result)
    }

    /// A call on `count` elements, at these offsets in the source and the target.
    fn call(&self, kind: Kind, from: usize, to: usize, count: usize) -> Result<Call> {
        let dtype = self.source.dtype();
        let address = |flat, at: usize| {
            raw::as_ptr(flat).map(|start| start.expose_provenance() + at * dtype.size())
        };
        let (from, to) = (address(&self.source, from)?, address(&self.target, to)?);
        Ok(Call { kind, from, to, count, dtype })
    }
}

impl Form {
    fn of(op: ReduceOp, dtype: DType, members: usize) -> Self {
        match op {
            _ if !dtype.is_float() => Self::Plain,
            ReduceOp::Max => Self::Flagged(Binary::Ne),
            ReduceOp::Min => Self::Flagged(Binary::Eq),
            // Two values are rounded once anyway.
            ReduceOp::Sum | ReduceOp::Product if members == 2 => Self::Plain,
            _ if dtype.accumulator() == dtype => Self::Plain,
            _ => Self::Wide,
        }
    }

    fn encode(self, input: &Tensor) -> Result<Tensor> {
        let encoded = match self {
            Self::Plain => input.clone(),
            Self::Wide => input.to_dtype(input.dtype().accumulator())?,
            Self::Flagged(comparison) => {
                let values = input.reshape(&[input.numel(), 1])?;
                let flags = values.binary(comparison, &values)?.to_dtype(input.dtype())?;
                Tensor::cat(&[&values, &flags], 1)?
            }
        };
        encoded.contiguous()?.reshape(&[encoded.numel()])
    }

    fn decode(self, flat: Tensor) -> Result<Tensor> {
        let Self::Flagged(comparison) = self else { return Ok(flat) };
        let pairs = flat.reshape(&[flat.numel() / 2, 2])?;
        let flag_of_nan = i64::from(comparison == Binary::Ne);
        let is_nan = pairs.narrow(1, 1, 1)?.binary_scalar(Binary::Eq, flag_of_nan.into())?;
        let nan = Tensor::full(&[], f64::NAN, flat.dtype(), flat.device())?;
        is_nan.where_else(&nan, &pairs.narrow(1, 0, 1)?)
    }
}

fn like(tensor: &Tensor, length: usize) -> Result<Tensor> {
    Tensor::empty(&[length], tensor.dtype(), tensor.device())
}
