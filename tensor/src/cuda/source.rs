//! The text that NVRTC compiles: one file of `kernels/`, for one dtype.

use crate::pointwise::CUDA_HELPERS;
use crate::{Binary, DType, Reduction, Unary};

/// A file of kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum File {
    Elementwise,
    Reduce,
    Index,
    Rows,
    Attention,
    Random,
    Training,
}

impl File {
    pub const ALL: [Self; 7] = [
        Self::Elementwise,
        Self::Reduce,
        Self::Index,
        Self::Rows,
        Self::Attention,
        Self::Random,
        Self::Training,
    ];

    /// Whether the file's kernels are defined for `dtype`.
    pub fn takes(self, dtype: DType) -> bool {
        dtype.is_float() || matches!(self, Self::Elementwise | Self::Reduce | Self::Index)
    }

    fn text(self) -> &'static str {
        match self {
            Self::Elementwise => include_str!("kernels/elementwise.cu"),
            Self::Reduce => include_str!("kernels/reduce.cu"),
            Self::Index => include_str!("kernels/index.cu"),
            Self::Rows => include_str!("kernels/rows.cu"),
            Self::Attention => {
                concat!(include_str!("kernels/heads.cu"), include_str!("kernels/attention.cu"))
            }
            Self::Random => include_str!("kernels/random.cu"),
            Self::Training => {
                concat!(include_str!("kernels/lists.cu"), include_str!("kernels/training.cu"))
            }
        }
    }

    /// The whole program. It needs no header of the CUDA toolkit.
    pub fn program(self, dtype: DType) -> String {
        let (float, lane) = (dtype.is_float(), lane(dtype));
        let types = format!(
            "#define ELEMENT {dtype:?}\n#define LANE {lane:?}\n#define WIDEST {:?}\n",
            widest(dtype)
        );
        let dtypes =
            DType::ALL.iter().map(|&dtype| format!("DTYPE_{dtype:?} = {}, ", dtype as u64));
        let unary = Unary::ALL.iter().map(|&op| (op as u64, op.cuda_formula(float)));
        let binary = Binary::ALL.iter().map(|&op| (op as u64, op.cuda_formula(float)));
        let folds = [Reduction::Sum, Reduction::Max, Reduction::Min, Reduction::Product]
            .map(|op| (op as u64, op.binary().cuda_formula(float)));
        [
            &types,
            &format!("enum {{ {} }};\n", dtypes.collect::<String>()),
            CUDA_HELPERS,
            &switch("apply(long long op, R x)", unary),
            &switch("apply(long long op, R a, R b)", binary),
            &switch("fold(long long op, R a, R b)", folds.into_iter()),
            include_str!("kernels/common.cu"),
            self.text(),
        ]
        .concat()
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
        "template <class R> __device__ R {signature} {{\n  switch (op) {{\n{cases}  }}\n  return 0;\n}}\n"
    )
}
