//! The wrappers by which the parts of a styled module notice that its scope was skipped.

use std::sync::Arc;

use shardwise_dtensor::DTensor;
use shardwise_tensor::{Error, Result};

use super::hook::Within;
use crate::module::Tree;
use crate::skipped::FirstRun;
use crate::{Copier, Inner, Level, Module, Visitor, Wrapper};

/// Has the layers and parameters that are fields of node `index` fail until its scope has run. Those
/// that are tied to another module may rightly be used there first.
pub(super) fn expect_run(tree: &Tree, index: usize) {
    let node = &tree.nodes[index];
    let Some(scope) = node.scope.as_ref().filter(|scope| !scope.is_built_in()) else { return };
    let first_run = Arc::new(FirstRun::of(node.name()));
    let begins = first_run.clone();
    scope.add(Arc::new(Within(Level::Parameters, move || begins.begin())));
    let mut is_own = vec![true; node.params.len()];
    let mut within = index + 1;
    while within < node.end {
        let inner = &tree.nodes[within];
        let Some(scope) = &inner.scope else {
            within += 1;
            continue;
        };
        is_own[inner.params.start - node.params.start..][..inner.params.len()].fill(false);
        if !tree.is_shared(scope.id()) {
            scope.add(Arc::new(Expecting(first_run.clone())));
        }
        within = inner.end;
    }
    for ((_, param), _) in
        tree.params[node.params.clone()].iter().zip(is_own).filter(|(_, own)| *own)
    {
        if !tree.is_shared(param.id().cast()) {
            param.expect(&first_run);
        }
    }
}

/// Fails until the scope of the module around this one has run.
struct Expecting(Arc<FirstRun>);

impl Module for Expecting {
    fn visit(&self, _: &mut Visitor) {}
}

impl Wrapper for Expecting {
    fn forward(&self, inputs: Vec<DTensor>, inner: Inner) -> Result<Vec<DTensor>> {
        let about = |error| inner.path().into_iter().fold(error, Error::about);
        self.0.check().map_err(about)?;
        inner.run(inputs)
    }

    fn level(&self) -> Level {
        Level::Parameters
    }

    fn passes_outputs(&self) -> bool {
        true
    }

    /// A copy may be of a part that then stands alone. If it is of the whole, it has the `forward` of
    /// its original, which is watched.
    fn for_copy(&self, _: &mut Copier) -> Result<Option<Box<dyn Wrapper>>> {
        Ok(Some(Box::new(Within(Level::Parameters, || ()))))
    }
}
