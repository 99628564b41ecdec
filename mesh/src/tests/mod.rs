//! The protocol between processes, over its real sockets on loopback.

mod access;
#[path = "../../tests/suite/body.rs"]
mod body;
mod checks;
mod cluster;
mod leaving;
mod rendezvous;
mod scale;

use shardwise_tensor::{ErrorKind, Result, Tensor};

fn floats(values: &[f32]) -> Tensor {
    Tensor::from_slice(values, &[values.len()]).unwrap()
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, kind: ErrorKind, words: &str) {
    let Err(error) = result else { panic!("expected an error that says {words:?}") };
    assert!(error.kind() == kind && error.message().contains(words), "{error:?}");
}
