//! The styles that PyTorch users know.

use std::fmt;
use std::sync::Arc;

use shardwise_dtensor::{Placement, Shard};
use shardwise_tensor::{Result, context, usage};

use super::hook::{Within, redistributing};
use super::{Site, Style, source};
use crate::target::{Changes, OutputGoal, Target};
use crate::{LayerKind, Level};

/// Cuts a layer's outputs: a [`Linear`](crate::Linear)'s weight by rows, with its bias, or an
/// [`Embedding`](crate::Embedding)'s table by columns.
///
/// The input is replicated first, and the output stays cut along its last dim.
#[derive(Clone, Default)]
#[must_use]
pub struct ColwiseParallel(Options);

/// Cuts what a layer sums over: a [`Linear`](crate::Linear)'s weight by columns, or an
/// [`Embedding`](crate::Embedding)'s table by rows.
///
/// A Linear's input is cut as its weight's columns are, and ids are replicated. The output is a
/// pending sum, which is reduced to a replicated value. A bias counts once.
#[derive(Clone, Default)]
#[must_use]
pub struct RowwiseParallel(Options);

#[derive(Clone)]
struct Options {
    input: Option<Placement>,
    output: Option<Placement>,
    unit: usize,
    groups: usize,
    axes: Option<Vec<String>>,
}

impl Default for Options {
    fn default() -> Self {
        Self { input: None, output: None, unit: 1, groups: 1, axes: None }
    }
}

macro_rules! options {
    ($($style:ident),*) => {$(
        impl $style {
            /// With the usual input and output.
            pub fn new() -> Self {
                Self::default()
            }

            /// The input passes through `placement` on its way to what the layer needs. This
            /// costs nothing if it arrives so, and an input knows its layout, so it may be left out.
            pub fn input(self, placement: impl Into<Placement>) -> Self {
                Self(Options { input: Some(placement.into()), ..self.0 })
            }

            /// The output leaves with `placement` on every axis of the submesh.
            pub fn output(self, placement: impl Into<Placement>) -> Self {
                Self(Options { output: Some(placement.into()), ..self.0 })
            }

            /// Keeps blocks of `unit` features whole, such as attention heads.
            pub fn unit(self, unit: usize) -> Self {
                Self(Options { unit, ..self.0 })
            }

            /// The features are `groups` packed parts, such as q, k and v, and each is cut.
            pub fn groups(self, groups: usize) -> Self {
                Self(Options { groups, ..self.0 })
            }

            /// Cuts on these axes of the submesh only, and replicates on the others.
            pub fn axes(self, axes: impl IntoIterator<Item = impl Into<String>>) -> Self {
                Self(Options { axes: Some(axes.into_iter().map(Into::into).collect()), ..self.0 })
            }
        }

        impl fmt::Debug for $style {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.write(f, stringify!($style))
            }
        }
    )*};
}

options!(ColwiseParallel, RowwiseParallel);

impl Options {
    fn write(&self, f: &mut fmt::Formatter<'_>, style: &str) -> fmt::Result {
        let count = |count: usize| (count != 1).then(|| count.to_string());
        let options = [
            ("groups", count(self.groups)),
            ("unit", count(self.unit)),
            ("axes", self.axes.as_ref().map(|axes| format!("{axes:?}"))),
            ("input", self.input.as_ref().map(source::of)),
            ("output", self.output.as_ref().map(source::of)),
        ];
        source::write(f, style, options)
    }

    /// Cuts `dim` on the style's axes, and replicates on the rest of the submesh.
    fn cut(&self, site: &Site, dim: isize) -> Result<Changes> {
        let mut changes =
            site.everywhere(&Shard::new(dim).unit(self.unit).groups(self.groups).into());
        if let Some(axes) = &self.axes {
            axes.iter().try_for_each(|axis| site.mesh().axis(axis).map(drop))?;
            let others = changes.iter_mut().filter(|(axis, _)| !axes.contains(axis));
            others.for_each(|(_, placement)| *placement = Placement::Replicate);
        }
        Ok(changes)
    }

    fn prepare_input(&self, site: &mut Site, needed: Changes) -> Result<()> {
        // The last dim is cut as the weight is, whether or not its unit is spelled out again.
        if let Some(given) = self.input.clone().filter(|given| *given != Placement::shard(-1)) {
            site.inputs([Some(given)])?;
        }
        site.on_inputs(redistributing("input", vec![Some(needed)]))
    }
}

fn kind(site: &Site, style: &str) -> Result<LayerKind> {
    site.kind().ok_or_else(|| {
        usage!(
            "{style} is for a Linear or an Embedding; name one, or write a Style for this module"
        )
    })
}

impl Style for ColwiseParallel {
    fn apply(&self, site: &mut Site) -> Result<()> {
        let dim = match kind(site, "ColwiseParallel")? {
            LayerKind::Linear => 0,
            LayerKind::Embedding => 1,
        };
        site.place_on(&site.param("weight")?, self.0.cut(site, dim)?);
        if let Some(bias) = site.find("bias") {
            site.place_on(&bias, self.0.cut(site, 0)?);
        }
        self.0.prepare_input(site, site.everywhere(&Placement::Replicate))?;
        match self.0.output.clone().filter(|output| *output != Placement::shard(-1)) {
            Some(output) => site.outputs([Some(output)]),
            None => Ok(()),
        }
    }
}

impl Style for RowwiseParallel {
    fn apply(&self, site: &mut Site) -> Result<()> {
        let (dim, input) = match kind(site, "RowwiseParallel")? {
            LayerKind::Linear => (1, self.0.cut(site, -1)?),
            LayerKind::Embedding => (0, site.everywhere(&Placement::Replicate)),
        };
        site.place_on(&site.param("weight")?, self.0.cut(site, dim)?);
        let output = self.0.output.clone().unwrap_or(Placement::Replicate);
        if let Some(bias) = site.find("bias") {
            site.place(&bias, Placement::Replicate);
            let goal = Arc::new(OutputGoal(Target::new(site.everywhere(&output))));
            site.wrap(Within(Level::Body, move || context::provide::<OutputGoal>(goal.clone())))?;
        }
        self.0.prepare_input(site, input)?;
        site.outputs([Some(output)])
    }
}

/// Runs a module that treats each position alone, such as a norm, on a cut sequence.
///
/// Its parameters are replicated, and its first input is cut along the sequence, of any length.
#[derive(Clone)]
#[must_use]
pub struct SequenceParallel {
    dim: isize,
}

impl SequenceParallel {
    /// For inputs of shape `[batch, sequence, ...]`.
    pub fn new() -> Self {
        Self { dim: 1 }
    }

    /// The sequence is `dim`.
    pub fn dim(self, dim: isize) -> Self {
        Self { dim }
    }
}

impl Default for SequenceParallel {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for SequenceParallel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        source::write(
            f,
            "SequenceParallel",
            [("dim", (self.dim != 1).then(|| self.dim.to_string()))],
        )
    }
}

impl Style for SequenceParallel {
    fn apply(&self, site: &mut Site) -> Result<()> {
        site.parameters().iter().for_each(|param| site.place(param, Placement::Replicate));
        let cut = redistributing("input", vec![Some(site.everywhere(&Placement::shard(self.dim)))]);
        site.on_inputs(move |inputs| cut(inputs.get_mut(..1).unwrap_or_default()))
    }
}

/// Redistributes the inputs of any module that has a [`Scope`](crate::Scope).
///
/// Gathering a cut sequence here, once, saves each of the module's colwise layers from doing it.
#[derive(Clone)]
#[must_use]
pub struct PrepareModuleInput(Vec<Option<Placement>>);

impl PrepareModuleInput {
    /// A placement for each input, or `None` to leave one as it is.
    pub fn new(placements: impl IntoIterator<Item = Option<Placement>>) -> Self {
        Self(placements.into_iter().collect())
    }
}

impl fmt::Debug for PrepareModuleInput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PrepareModuleInput::new({})", source::of_each(&self.0))
    }
}

impl Style for PrepareModuleInput {
    fn apply(&self, site: &mut Site) -> Result<()> {
        site.inputs(self.0.clone())
    }
}

/// Redistributes the outputs of any module that has a [`Scope`](crate::Scope).
#[derive(Clone)]
#[must_use]
pub struct PrepareModuleOutput(Vec<Option<Placement>>);

impl PrepareModuleOutput {
    /// A placement for each output, or `None` to leave one as it is.
    pub fn new(placements: impl IntoIterator<Item = Option<Placement>>) -> Self {
        Self(placements.into_iter().collect())
    }
}

impl fmt::Debug for PrepareModuleOutput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PrepareModuleOutput::new({})", source::of_each(&self.0))
    }
}

impl Style for PrepareModuleOutput {
    fn apply(&self, site: &mut Site) -> Result<()> {
        site.outputs(self.0.clone())
    }
}
