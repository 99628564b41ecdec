//! The tests of `shardwise-mesh`. Failing ranks are tested in the root package's `tests/faults`.

mod body;
mod collectives;
mod launch;
mod map;
mod mesh;
mod record;
mod verify;

use shardwise_tensor::{ErrorKind, Result, Tensor};

fn floats(values: &[f32]) -> Tensor {
    Tensor::from_vec(values.to_vec(), &[values.len()]).unwrap()
}

/// Asserts that `result` is an error of `kind` whose message contains `words`.
#[track_caller]
fn assert_fails<T>(result: Result<T>, kind: ErrorKind, words: &str) {
    let Err(error) = result else { panic!("expected an error that says {words:?}") };
    assert!(error.kind() == kind && error.message().contains(words), "{error:?}");
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, words: &str) {
    assert_fails(result, ErrorKind::Usage, words);
}
