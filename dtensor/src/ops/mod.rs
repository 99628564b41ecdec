//! The operators. A primitive is a rule, a local kernel and a backward formula; the rest are
//! composed of primitives, and so shard and differentiate for free.

mod arithmetic;
mod attention;
mod binary;
mod cast;
mod einsum;
mod index;
mod join;
mod kv_cache;
mod linear_loss;
mod loss;
mod low_rank;
mod mask;
mod matmul;
mod norm;
mod order;
mod reduce;
mod reshape;
mod shift;
mod summary;
mod unary;
mod view;

pub use binary::Operand;
pub use binary::swiglu;
pub use kv_cache::KvCache;
pub use loss::{CrossEntropy, LossReduction, LossTerms};
pub use low_rank::low_rank_linear;
pub use mask::Mask;
pub use matmul::grouped_matmul;
pub use reduce::{Dims, Keep};
pub use reshape::Extent;
