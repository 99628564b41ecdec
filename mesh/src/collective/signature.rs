//! One member's call, in full: what it does, and what its peers must agree with.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use shardwise_tensor::{DType, Device, Result, Tensor};
use smallvec::SmallVec;

use super::kind::{Collective, ReduceOp, wire_dtype};
use crate::claims::{Claim, Journal, Site};

pub(crate) type Shape = SmallVec<[usize; 4]>;

/// The length of dim 0. A scalar is one row.
pub(crate) fn rows(shape: &[usize]) -> usize {
    shape.first().copied().unwrap_or(1)
}

fn row_length(shape: &[usize]) -> usize {
    shape.iter().skip(1).product()
}

/// How dim 0 is shared among the members. Equal counts are always `Even`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Split {
    /// Each member has this many rows.
    Even(usize),
    /// Where each member's rows end.
    Uneven(Box<[usize]>),
}

impl Split {
    pub fn new(counts: &[usize]) -> Self {
        if let Ok(&count) = counts.iter().all_equal_value() {
            return Self::Even(count);
        }
        let ends = counts.iter().scan(0, |end, count| {
            *end += count;
            Some(*end)
        });
        Self::Uneven(ends.collect())
    }

    /// Pieces that differ by at most one row.
    pub fn balanced(rows: usize, members: usize) -> Self {
        let counts = (0..members).map(|at| rows / members + usize::from(at < rows % members));
        Self::new(&counts.collect_vec())
    }

    /// The rows of `member`.
    pub fn range(&self, member: usize) -> Range<usize> {
        match self {
            Self::Even(count) => member * count..(member + 1) * count,
            Self::Uneven(ends) => member.checked_sub(1).map_or(0, |at| ends[at])..ends[member],
        }
    }

    pub fn count(&self, member: usize) -> usize {
        self.range(member).len()
    }

    pub fn total(&self, members: usize) -> usize {
        match self {
            Self::Even(count) => count.saturating_mul(members),
            Self::Uneven(ends) => ends[members - 1],
        }
    }
}

impl fmt::Display for Split {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Even(count) => write!(f, "{count} each"),
            Self::Uneven(ends) => {
                write!(f, "[{}]", (0..ends.len()).map(|member| self.count(member)).format(", "))
            }
        }
    }
}

/// A collective with its arguments. Members are named by their position in the group; in
/// `Send` and `Recv`, the sender is member 0 of a pair.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Pattern {
    AllReduce(ReduceOp),
    ReduceScatter(ReduceOp, Split),
    AllGather(Split),
    AllToAll { send: Split, receive: Split },
    Permute { to: Option<usize>, from: Option<usize> },
    Broadcast { root: usize },
    Scatter { root: usize, split: Split },
    Gather { root: usize, split: Split },
    Send,
    Recv,
    Barrier,
}

impl Pattern {
    /// Which collective this is.
    pub fn kind(&self) -> Collective {
        match self {
            Self::AllReduce(_) => Collective::AllReduce,
            Self::ReduceScatter(..) => Collective::ReduceScatter,
            Self::AllGather(_) => Collective::AllGather,
            Self::AllToAll { .. } => Collective::AllToAll,
            Self::Permute { .. } => Collective::Permute,
            Self::Broadcast { .. } => Collective::Broadcast,
            Self::Scatter { .. } => Collective::Scatter,
            Self::Gather { .. } => Collective::Gather,
            Self::Send => Collective::Send,
            Self::Recv => Collective::Recv,
            Self::Barrier => Collective::Barrier,
        }
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let uneven = |split: &Split| match split {
            Split::Even(_) => String::new(),
            Split::Uneven(_) => format!(", counts {split}"),
        };
        let peer = |peer: &Option<usize>| peer.map_or("nobody".into(), |at| at.to_string());
        f.write_str(self.kind().name())?;
        match self {
            Self::AllReduce(op) => write!(f, "({op})"),
            Self::ReduceScatter(op, split) => write!(f, "({op}{})", uneven(split)),
            Self::AllGather(split @ Split::Uneven(_)) => write!(f, "(counts {split})"),
            Self::AllToAll { send, receive } => write!(f, "(send {send}, receive {receive})"),
            Self::Permute { to, from } => write!(f, "(to {}, from {})", peer(to), peer(from)),
            Self::Broadcast { root } => write!(f, "(root {root})"),
            Self::Scatter { root, split } | Self::Gather { root, split } => {
                write!(f, "(root {root}{})", uneven(split))
            }
            Self::AllGather(_) | Self::Send | Self::Recv | Self::Barrier => Ok(()),
        }
    }
}

/// The distributed tensor that a call's input is a piece of.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Whole {
    pub shape: Shape,
    /// A fingerprint of its layouts before and after the call.
    pub cuts: u64,
    /// A fingerprint of what it was computed from.
    pub origin: u64,
}

/// One member's call.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Signature {
    /// What is done.
    pub pattern: Pattern,
    /// The type of the input and of the result.
    #[serde(with = "dtype_name")]
    pub dtype: DType,
    /// The shape of this member's input.
    pub shape: Shape,
    /// The shape of what arrives here. It has no elements if nothing does.
    pub result: Shape,
    pub meta: bool,
    /// Whether half precision is summed as it is, and not in f32.
    pub narrow: bool,
    pub subject: Option<Arc<str>>,
    pub whole: Option<Whole>,
    /// The rank's, if there is a `whole`. It travels only in a dispute.
    #[serde(skip)]
    pub journal: Option<Journal>,
    /// The caller's name for the group. Like the site, it is reported but need not agree.
    pub group: Arc<str>,
    pub site: Site,
}

impl Signature {
    /// A result that has no values: it is shape-only, or has no elements.
    pub fn blank(&self, device: Device) -> Result<Tensor> {
        Tensor::empty(&self.result, self.dtype, device)
    }

    /// In an exchange, the elements of the contiguous input that member `me` sends to member `to`.
    #[cfg_attr(not(any(feature = "cuda", feature = "mpi")), allow(dead_code))]
    pub fn sent(&self, me: usize, to: usize) -> Range<usize> {
        let (rows, length) = (self.sent_rows(me, to), row_length(&self.shape));
        rows.start * length..rows.end * length
    }

    /// In an exchange, the elements of the result that member `me` receives from member `from`.
    pub fn received(&self, me: usize, from: usize) -> Range<usize> {
        let (rows, length) = (self.received_rows(me, from), row_length(&self.result));
        rows.start * length..rows.end * length
    }

    pub fn sent_rows(&self, me: usize, to: usize) -> Range<usize> {
        let all = 0..rows(&self.shape);
        match &self.pattern {
            Pattern::AllGather(_) => all,
            Pattern::AllToAll { send, .. } => send.range(to),
            Pattern::Permute { to: peer, .. } if *peer == Some(to) => all,
            Pattern::Broadcast { root } if *root == me => all,
            Pattern::Scatter { root, split } if *root == me => split.range(to),
            Pattern::Gather { root, .. } if *root == to => all,
            Pattern::Send if to != me => all,
            _ => 0..0,
        }
    }

    pub fn received_rows(&self, me: usize, from: usize) -> Range<usize> {
        let all = 0..rows(&self.result);
        match &self.pattern {
            Pattern::AllGather(split) => split.range(from),
            Pattern::AllToAll { receive, .. } => receive.range(from),
            Pattern::Permute { from: peer, .. } if *peer == Some(from) => all,
            Pattern::Broadcast { root } | Pattern::Scatter { root, .. } if *root == from => all,
            Pattern::Gather { root, split } if *root == me => split.range(from),
            Pattern::Recv if from != me => all,
            _ => 0..0,
        }
    }

    /// The bytes that member `me` receives from the others; for a reduction, as a ring would.
    pub fn bytes(&self, me: usize, members: usize) -> usize {
        let result: usize = self.result.iter().product();
        let elements = match self.pattern {
            Pattern::AllReduce(_) => 2 * (members - 1) * result.div_ceil(members),
            Pattern::ReduceScatter(..) => result.saturating_mul(members - 1),
            _ => result - self.received(me, me).len(),
        };
        elements.saturating_mul(self.wire_dtype(members).size())
    }

    /// The dtype in which values travel.
    pub fn wire_dtype(&self, members: usize) -> DType {
        match self.pattern {
            Pattern::AllReduce(op) | Pattern::ReduceScatter(op, _) if !self.narrow => {
                wire_dtype(op, self.dtype, members)
            }
            _ => self.dtype,
        }
    }

    /// The rank's latest claims.
    pub fn claims(&self) -> Vec<Claim> {
        self.journal.as_ref().map(Journal::latest).unwrap_or_default()
    }

    /// The shape of the tensor that the call is about.
    pub fn operand_shape(&self) -> &[usize] {
        if self.pattern == Pattern::Recv { &self.result } else { &self.shape }
    }

    /// The operand in words: `f32[8, 16] for layers.0.weight`.
    pub fn operand(&self) -> String {
        let mut text = match &self.pattern {
            Pattern::Barrier => return String::new(),
            Pattern::Permute { from: Some(_), .. } if self.shape != self.result => {
                format!("{}{:?} -> {:?}", self.dtype, self.shape, self.result)
            }
            _ => format!("{}{:?}", self.dtype, self.operand_shape()),
        };
        if let Some(whole) = self.whole.as_ref().filter(|whole| whole.shape != self.shape) {
            text += &format!(" of {:?}", whole.shape);
        }
        if self.meta {
            text += " (shape only)";
        }
        if let Some(subject) = &self.subject {
            text += &format!(" for {subject}");
        }
        text
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let call = format!("{} {}", self.pattern, self.operand());
        write!(f, "{} at {}", call.trim_end(), self.site)
    }
}

mod dtype_name {
    use serde::{Deserialize, Deserializer, Serializer, de};
    use shardwise_tensor::DType;

    pub fn serialize<S: Serializer>(dtype: &DType, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(dtype)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<DType, D::Error> {
        <&str>::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}
