//! The text that NVRTC compiles: one file of `kernels/`, for one dtype.

use std::fmt;

use super::tiles::{HEADS, Shape};
use crate::pointwise::CUDA_HELPERS;
use crate::{Binary, DType, Reduction, Unary};

/// A file of kernels. Those of a tuned one are twins of the plain one's, and their names start with
/// `tuned_`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum File {
    Elementwise,
    Reduce,
    Index,
    Rows,
    Attention,
    Random,
    Training,
    /// With the text of its kernel.
    Chain(&'static str),
    TunedElementwise,
    TunedIndex,
    TunedRows,
    TunedTraining,
    /// For heads up to this wide.
    TunedAttention(usize),
    /// A user's, whose one kernel has this name.
    Custom {
        name: &'static str,
        source: &'static str,
    },
}

macro_rules! texts {
    ($($name:literal),*) => { concat!($(include_str!(concat!("kernels/", $name, ".cu"))),*) };
}

/// Whether the tuned kernel has `op`. The others keep the processor busy, and not the memory.
pub(super) fn is_tuned_unary(op: Unary) -> bool {
    !matches!(op, Unary::Sin | Unary::Cos | Unary::Log1p | Unary::Softplus)
}

/// Likewise. Comparisons, which give bytes, are left out too.
pub(super) fn is_tuned_binary(op: Binary) -> bool {
    !matches!(op, Binary::Pow | Binary::Remainder) && !op.is_comparison()
}

impl File {
    /// A user's kernel that needs all that such a kernel is given.
    pub const CUSTOM_EXAMPLE: Self = Self::Custom {
        name: "twice",
        source: r#"extern "C" __global__ void twice(T* x) { store(*x, R(2) * load(*x)); }"#,
    };

    pub fn all() -> impl Iterator<Item = Self> {
        use File::*;
        let plain = [Elementwise, Reduce, Index, Rows, Attention, Random, Training];
        let tuned = [TunedElementwise, TunedIndex, TunedRows, TunedTraining];
        plain.into_iter().chain(tuned).chain(HEADS.map(TunedAttention))
    }

    pub fn is_tuned(self) -> bool {
        use File::*;
        matches!(
            self,
            TunedElementwise | TunedIndex | TunedRows | TunedTraining | TunedAttention(_)
        )
    }

    /// Whether the file's kernels are defined for `dtype`.
    pub fn takes(self, dtype: DType) -> bool {
        match self {
            Self::Elementwise | Self::Reduce | Self::Index | Self::Custom { .. } => true,
            Self::Chain(_) => dtype == DType::F32,
            Self::TunedAttention(_) => matches!(dtype, DType::BF16 | DType::F16),
            _ if self.is_tuned() => matches!(dtype, DType::F32 | DType::BF16 | DType::F16),
            _ => dtype.is_float(),
        }
    }

    /// The file, after those that it follows.
    fn text(self) -> &'static str {
        match self {
            Self::Elementwise => texts!("elementwise"),
            Self::Reduce => texts!("reduce"),
            Self::Index => texts!("bad_index", "index"),
            Self::Rows => texts!("rows"),
            Self::Attention => texts!("heads", "attention"),
            Self::Random => texts!("random"),
            Self::Training => texts!("lists", "training"),
            Self::Chain(_) => texts!("chain"),
            Self::TunedElementwise => texts!("tuned/elementwise"),
            Self::TunedIndex => texts!("bad_index", "tuned/index"),
            Self::TunedRows => texts!("tuned/rows"),
            Self::TunedTraining => texts!("lists", "tuned/training"),
            Self::TunedAttention(_) => texts!("heads", "tuned/tiles", "tuned/attention"),
            Self::Custom { source, .. } => source,
        }
    }

    /// The macros that this file alone needs.
    fn defines(self, architecture: u32) -> String {
        let list = |codes: Vec<u64>| format!("{codes:?}").replace(['[', ']'], "");
        match self {
            Self::TunedAttention(head) => Shape::defines(head, architecture),
            Self::TunedElementwise => {
                let unary =
                    Unary::ALL.iter().filter(|&&op| is_tuned_unary(op)).map(|&op| op as u64);
                let binary =
                    Binary::ALL.iter().filter(|&&op| is_tuned_binary(op)).map(|&op| op as u64);
                format!(
                    "#define UNARY {}\n#define BINARY {}\n",
                    list(unary.collect()),
                    list(binary.collect())
                )
            }
            _ => String::new(),
        }
    }

    /// The whole program. It needs no header of the CUDA toolkit.
    pub fn program(self, dtype: DType, architecture: u32) -> String {
        let (float, lane) = (dtype.is_float(), lane(dtype));
        let types = format!(
            "#define ELEMENT {dtype:?}\n#define LANE {lane:?}\n#define WIDEST {:?}\n",
            widest(dtype)
        );
        if let Self::Custom { name, .. } = self {
            // The compiler's messages then have the user's own line numbers.
            let start = format!("#line 1 \"{name}\"\n");
            return [&types, texts!("elements"), &start, self.text()].concat();
        }
        let dtypes =
            DType::ALL.iter().map(|&dtype| format!("DTYPE_{dtype:?} = {}, ", dtype as u64));
        let unary = Unary::ALL.iter().map(|&op| (op as u64, op.cuda_formula(float)));
        let binary = Binary::ALL.iter().map(|&op| (op as u64, op.cuda_formula(float)));
        let folds = [Reduction::Sum, Reduction::Max, Reduction::Min, Reduction::Product]
            .map(|op| (op as u64, op.binary().cuda_formula(float)));
        [
            types.as_str(),
            &format!("enum {{ {} }};\n", dtypes.collect::<String>()),
            CUDA_HELPERS,
            &switch("apply(long long op, R x)", unary),
            &switch("apply(long long op, R a, R b)", binary),
            &switch("fold(long long op, R a, R b)", folds.into_iter()),
            &self.defines(architecture),
            texts!("elements", "common"),
            if self.is_tuned() { texts!("tuned/ptx", "tuned/packs") } else { "" },
            self.text(),
            if let Self::Chain(kernel) = self { kernel } else { "" },
        ]
        .concat()
    }
}

impl fmt::Display for File {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TunedAttention(head) => write!(f, "TunedAttention{head}"),
            Self::Chain(_) => f.write_str("Chain"),
            Self::Custom { name, .. } => f.write_str(name),
            _ => write!(f, "{self:?}"),
        }
    }
}

/// The type in which kernels compute on `dtype`.
pub(super) fn lane(dtype: DType) -> DType {
    if dtype.is_float() { dtype.accumulator() } else { DType::I64 }
}

/// The type in which long sums of `dtype` are kept.
pub(super) fn widest(dtype: DType) -> DType {
    if dtype.is_float() { DType::F64 } else { DType::I64 }
}

/// A function that picks a row of the table in [`crate::pointwise`]. All threads pick the same, so
/// this costs little, and spares a compilation for each operator.
fn switch(signature: &str, rows: impl Iterator<Item = (u64, Option<&'static str>)>) -> String {
    let cases: String = rows
        .filter_map(|(code, formula)| Some(format!("    case {code}: return {};\n", formula?)))
        .collect();
    format!(
        "template <class R> __device__ __forceinline__ R {signature} {{\n  switch (op) {{\n{cases}  }}\n  return 0;\n}}\n"
    )
}
