//! The wrappers by which the parts of a styled module notice that its scope was skipped.

use std::sync::Arc;

use shardwise_dtensor::DTensor;

use super::hook::{Hook, Within};
use crate::Level;
use crate::module::Tree;
use crate::skipped::FirstRun;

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
            let first_run = first_run.clone();
            scope
                .add(Arc::new(Hook(Level::Parameters, move |_: &mut [DTensor]| first_run.check())));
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
