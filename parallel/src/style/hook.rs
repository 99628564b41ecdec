//! The wrapper that changes a module's inputs or its outputs, and the change that styles make.

use itertools::Itertools;
use shardwise_dtensor::DTensor;
use shardwise_tensor::{Result, ensure};

use crate::target::{Changes, Target};
use crate::{Inner, Level, Module, Visitor, Wrapper};

/// Changes the outputs at [`Level::Outputs`], and the inputs at any other level.
pub(super) struct Hook<F>(pub Level, pub F);

impl<F> Module for Hook<F> {
    fn visit(&self, _: &mut Visitor) {}
}

impl<F: Fn(&mut [DTensor]) -> Result<()> + Send + Sync + 'static> Wrapper for Hook<F> {
    fn forward(&self, inputs: Vec<DTensor>, inner: Inner) -> Result<Vec<DTensor>> {
        let path = inner.path();
        let change = |mut tensors: Vec<DTensor>| match self.1(&mut tensors) {
            Ok(()) => Ok(tensors),
            Err(error) => Err(path.into_iter().fold(error, |error, path| error.about(path))),
        };
        match self.0 {
            Level::Outputs => change(inner.run(inputs)?),
            _ => inner.run(change(inputs)?),
        }
    }

    fn level(&self) -> Level {
        self.0
    }

    fn passes_outputs(&self) -> bool {
        self.0 != Level::Outputs
    }
}

/// Runs the module while what the function gives is alive, such as the guard of a mode.
pub(super) struct Within<F>(pub Level, pub F);

impl<F> Module for Within<F> {
    fn visit(&self, _: &mut Visitor) {}
}

impl<G, F: Fn() -> G + Send + Sync + 'static> Wrapper for Within<F> {
    fn forward(&self, inputs: Vec<DTensor>, inner: Inner) -> Result<Vec<DTensor>> {
        let _guard = self.1();
        inner.run(inputs)
    }

    fn level(&self) -> Level {
        self.0
    }

    fn passes_outputs(&self) -> bool {
        true
    }
}

/// A hook that makes its changes to each tensor that has some.
pub(super) fn redistributing(
    side: &'static str,
    each: Vec<Option<Changes>>,
) -> impl Fn(&mut [DTensor]) -> Result<()> + use<> {
    let targets = each.into_iter().map(|changes| changes.map(Target::new)).collect_vec();
    move |tensors| {
        let (given, wanted) = (tensors.len(), targets.len());
        ensure!(given == wanted, "its style is for {wanted} {side}s, but its scope has {given}");
        for (tensor, target) in tensors.iter_mut().zip(&targets) {
            if let Some(target) = target {
                *tensor = tensor.to_layout(&target.for_layout(tensor.layout())?)?;
            }
        }
        Ok(())
    }
}
