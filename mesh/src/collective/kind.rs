//! The collectives and their reductions.

use std::fmt;

use serde::{Deserialize, Serialize};
use shardwise_tensor::seam::fused;
use shardwise_tensor::{Binary, DType, Reduction, Result, Tensor};

/// A kind of communication.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Collective {
    /// Every member gets the reduction of all inputs.
    AllReduce,
    /// Every member gets all inputs, joined.
    AllGather,
    /// Every member gets one piece of the reduction of all inputs.
    ReduceScatter,
    /// Every member sends a piece to every member.
    AllToAll,
    /// Every member sends to at most one member, and hears from at most one.
    Permute,
    /// Every member gets the root's input.
    Broadcast,
    /// Every member gets one piece of the root's input.
    Scatter,
    /// The root gets all inputs, joined.
    Gather,
    /// One member's tensor leaves for another.
    Send,
    /// One member's tensor arrives at another.
    Recv,
    /// Every member waits for all.
    Barrier,
}

impl Collective {
    /// The name of the method that issues it, such as `"all_reduce"`.
    pub fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "all_reduce",
            Self::AllGather => "all_gather",
            Self::ReduceScatter => "reduce_scatter",
            Self::AllToAll => "all_to_all",
            Self::Permute => "permute",
            Self::Broadcast => "broadcast",
            Self::Scatter => "scatter",
            Self::Gather => "gather",
            Self::Send => "send",
            Self::Recv => "recv",
            Self::Barrier => "barrier",
        }
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// How a collective combines its members' values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum. On `bool` it is "or".
    Sum,
    /// The sum divided by the number of members. Floats only.
    Avg,
    /// The largest value, or NaN if there is one.
    Max,
    /// The smallest value, or NaN if there is one.
    Min,
    /// The product. On `bool` it is "and".
    Product,
}

impl ReduceOp {
    /// The reduction that comes before any division.
    pub(crate) fn reduction(self) -> Reduction {
        match self {
            Self::Sum | Self::Avg => Reduction::Sum,
            Self::Max => Reduction::Max,
            Self::Min => Reduction::Min,
            Self::Product => Reduction::Product,
        }
    }
}

impl From<Reduction> for ReduceOp {
    fn from(reduction: Reduction) -> Self {
        match reduction {
            Reduction::Sum => Self::Sum,
            Reduction::Max => Self::Max,
            Reduction::Min => Self::Min,
            Reduction::Product => Self::Product,
        }
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Avg => f.pad("avg"),
            other => other.reduction().fmt(f),
        }
    }
}

/// What reducing `pieces` means on every backend: in order, half precision rounded once.
pub fn reduce(op: ReduceOp, pieces: &[&Tensor]) -> Result<Tensor> {
    let (ReduceOp::Avg, [first, ..]) = (op, pieces) else {
        return fused::combine(op.reduction(), pieces);
    };
    // The sum may overflow a half-precision type in which the average fits.
    let dtype = first.dtype();
    let wide: Vec<_> =
        pieces.iter().map(|x| x.to_dtype(dtype.accumulator())).collect::<Result<_>>()?;
    fused::combine(op.reduction(), &Vec::from_iter(&wide))?
        .binary_scalar(Binary::Div, pieces.len().into())?
        .to_dtype(dtype)
}

/// The dtype in which `members` reduce values of `dtype`. A ring rounds at each step, so half
/// precision travels as f32, unless the result is exact or is rounded only once anyway.
pub fn wire_dtype(op: ReduceOp, dtype: DType, members: usize) -> DType {
    match op {
        _ if !dtype.is_float() => dtype,
        ReduceOp::Max | ReduceOp::Min => dtype,
        ReduceOp::Sum | ReduceOp::Product if members == 2 => dtype,
        _ => dtype.accumulator(),
    }
}
