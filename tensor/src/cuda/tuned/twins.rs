//! The table of tuned kernels.

use std::ffi::CStr;
use std::fmt;

use crate::DType;
use crate::cuda::source::File;
use crate::cuda::tiles::HEADS;

/// A tuned kernel, with any that must follow it. Attention's say how wide a head they take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::cuda) enum Tuned {
    Copy,
    Transpose,
    Cast,
    Fill,
    Unary,
    Binary,
    Gather,
    Scatter,
    IndexAdd,
    LogSumExp,
    Softmax,
    CrossEntropyGrad,
    Norm,
    NormGrad,
    Rope,
    SumOfSquares,
    AdamW,
    Attention(usize),
    AttentionGrad(usize),
    Decode(usize),
}

impl Tuned {
    /// Each with each dtype that it comes for.
    pub fn all() -> impl Iterator<Item = (Self, DType)> {
        use Tuned::*;
        let elementwise = [Copy, Transpose, Cast, Fill, Unary, Binary, Gather, Scatter, IndexAdd];
        let fused =
            [LogSumExp, Softmax, CrossEntropyGrad, Norm, NormGrad, Rope, SumOfSquares, AdamW];
        let attention = HEADS.map(|head| [Attention(head), AttentionGrad(head), Decode(head)]);
        let kernels = elementwise.into_iter().chain(fused).chain(attention.into_iter().flatten());
        let pairs = kernels.flat_map(|kernel| DType::ALL.iter().map(move |&dtype| (kernel, dtype)));
        pairs.filter(|(kernel, dtype)| kernel.file().takes(*dtype))
    }

    /// Its name after `tuned_`, which is its twin's name too if they take the same arguments.
    pub fn name(self) -> &'static CStr {
        match self {
            Self::Copy => c"copy",
            Self::Transpose => c"transpose",
            Self::Cast => c"cast",
            Self::Fill => c"fill",
            Self::Unary => c"unary",
            Self::Binary => c"binary",
            Self::Gather => c"gather",
            Self::Scatter => c"scatter",
            Self::IndexAdd => c"index_add",
            Self::LogSumExp => c"logsumexp",
            Self::Softmax => c"softmax",
            Self::CrossEntropyGrad => c"cross_entropy_grad",
            Self::Norm => c"normalize",
            Self::NormGrad => c"normalize_grad",
            Self::Rope => c"rope",
            Self::SumOfSquares => c"sum_squares",
            Self::AdamW => c"adamw",
            Self::Attention(_) => c"attend",
            Self::AttentionGrad(_) => c"attend_grad",
            Self::Decode(_) => c"attend_split",
        }
    }

    /// Its twin's file, and its own.
    pub fn files(self) -> [File; 2] {
        use Tuned::*;
        match self {
            Copy | Transpose | Cast | Fill | Unary | Binary => {
                [File::Elementwise, File::TunedElementwise]
            }
            Gather | Scatter | IndexAdd => [File::Index, File::TunedIndex],
            LogSumExp | Softmax | CrossEntropyGrad | Norm | NormGrad | Rope => {
                [File::Rows, File::TunedRows]
            }
            SumOfSquares | AdamW => [File::Training, File::TunedTraining],
            Attention(head) | AttentionGrad(head) | Decode(head) => {
                [File::Attention, File::TunedAttention(head)]
            }
        }
    }

    pub fn file(self) -> File {
        self.files()[1]
    }

    /// Whether it gives the bits of its twin. Only then may an address decide between the two, since
    /// replicas must stay equal wherever they lie.
    pub fn is_exact(self) -> bool {
        matches!(self.file(), File::TunedElementwise | File::TunedIndex)
            || matches!(self, Self::Rope | Self::AdamW)
    }
}

impl fmt::Display for Tuned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name().to_string_lossy())?;
        match self.file() {
            File::TunedAttention(head) => write!(f, "_{head}"),
            _ => Ok(()),
        }
    }
}
