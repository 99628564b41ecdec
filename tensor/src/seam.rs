//! What the other Shardwise crates build on. Users see none of it, and it may change freely.

/// The fused operators, and others that only distributed operators have a use for.
pub mod fused {
    pub use crate::kernel::Attention;
    pub use crate::ops::adamw::{AdamWStep, AdamWUpdate, adamw};
    pub use crate::ops::attention::{attention, attention_backward};
    pub use crate::ops::elementwise::combine;
    pub use crate::ops::index::{index_copy, locate};
    pub use crate::ops::matmul::grouped_matmul;
    pub use crate::ops::movement::pack;
    pub use crate::ops::random::{random, random_after};
    pub use crate::ops::reduce::sum_of_squares;
    pub use crate::ops::rows::{cross_entropy_grad, norm, norm_backward, rope};
    pub use crate::ops::sample::{sample, sampling};
    pub use crate::random::{Draw, RandomKey, Sampling};
}

/// Calls as values: recording them, and running them again.
pub mod program {
    pub use crate::program::{Arena, Executable, Passes, Program, Recording, Run};
    pub use crate::recompute::{Kept, Recomputation, optional, with_source};
    pub use crate::tape::{
        Communication, Policy, Started, is_recording, not_recomputed, unrecorded, when_recomputed,
        when_replayed, when_run_again,
    };
}

/// Addresses, streams and libraries, for communication backends.
pub mod raw {
    #[cfg(feature = "cuda")]
    pub use crate::cuda::{CollectiveLaunch, Event, Gpu, Library, Stream, compile_all};
    pub use crate::raw::{
        as_mut_ptr, as_ptr, bytes, bytes_mut, checksum, lend, storage_id, unexpanded,
    };
}

/// What shape-only kernel calls would ask of a device.
pub mod meter {
    pub use crate::meter::{Load, Meter};
}
