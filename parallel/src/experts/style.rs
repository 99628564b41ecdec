//! The two ways to cut [`Experts`](super::Experts). They combine, each on its own axes.

use std::fmt;

use shardwise_dtensor::Placement;
use shardwise_tensor::Result;

use crate::style::source;
use crate::{Site, Style};

/// Deals whole [`Experts`](crate::Experts) out to the ranks, whose number need not divide theirs.
///
/// Tokens travel to their experts and back by all-to-all, so these axes should cut the batch.
/// Where they don't yet, its first dim is cut on entry, and stays so.
#[derive(Clone, Default)]
#[must_use]
#[non_exhaustive]
pub struct ExpertParallel;

impl ExpertParallel {
    /// The style.
    pub fn new() -> Self {
        Self
    }
}

impl fmt::Debug for ExpertParallel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ExpertParallel::new()")
    }
}

impl Style for ExpertParallel {
    fn apply(&self, site: &mut Site) -> Result<()> {
        for name in ["w1", "w2", "w3"] {
            site.place(&site.param(name)?, Placement::shard(0));
        }
        let axes = site.mesh().names().to_vec();
        site.on_inputs(move |inputs| {
            // Choices and gates follow the tokens.
            for x in inputs.iter_mut().take(1) {
                let placements = x.mesh().names().iter().zip(x.placements());
                let uncut = placements
                    .filter(|(axis, on)| axes.contains(axis) && !matches!(on, Placement::Shard(_)));
                *x = x.to_layout(&x.layout().with(uncut.map(|on| (on.0, Placement::shard(0))))?)?;
            }
            Ok(())
        })
    }
}

/// Cuts the inner features of each of the [`Experts`](crate::Experts), as a colwise and a rowwise
/// layer would. The output is a pending sum, which is reduced to a replicated value.
#[derive(Clone, Default)]
#[must_use]
pub struct ExpertTensorParallel {
    output: Option<Placement>,
}

impl ExpertTensorParallel {
    /// With the usual output.
    pub fn new() -> Self {
        Self::default()
    }

    /// The output leaves with `placement` on every axis of the submesh.
    pub fn output(self, placement: impl Into<Placement>) -> Self {
        Self { output: Some(placement.into()) }
    }
}

impl fmt::Debug for ExpertTensorParallel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        source::write(f, "ExpertTensorParallel", [("output", self.output.as_ref().map(source::of))])
    }
}

impl Style for ExpertTensorParallel {
    fn apply(&self, site: &mut Site) -> Result<()> {
        for (name, dim) in [("w1", 1), ("w2", 2), ("w3", 1)] {
            site.place(&site.param(name)?, Placement::shard(dim));
        }
        site.outputs([Some(self.output.clone().unwrap_or(Placement::Replicate))])
    }
}
