//! What the programs share.

use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use shardwise::prelude::*;
use shardwise::{Error, MeshShape};

/// Runs `body` on each rank of a mesh such as `fsdp=2,tp=3`, and gives the first rank's result.
pub fn on_mesh<T: Send>(shape: &str, body: impl Fn(&DeviceMesh) -> Result<T> + Sync) -> Result<T> {
    let shape: MeshShape = shape.parse()?;
    Ok(launch(shape.size(), |world| body(&DeviceMesh::new(&world, &shape)?))?.remove(0))
}

#[track_caller]
pub fn assert_close(got: &[f32], wanted: &[f32]) {
    let close = got.iter().zip(wanted).all(|(got, wanted)| (got - wanted).abs() < 2e-4);
    assert!(close && got.len() == wanted.len(), "{got:?} should be {wanted:?}");
}

/// A folder that is removed when it is dropped.
pub struct Scratch(PathBuf);

impl Scratch {
    pub fn new(name: &str) -> Result<Self> {
        let (process, time) = (std::process::id(), UNIX_EPOCH.elapsed().unwrap().as_nanos());
        let path = std::env::temp_dir().join(format!("shardwise-{name}-{process}-{time}"));
        std::fs::create_dir(&path).map_err(|cause| Error::io(&path, cause))?;
        Ok(Self(path))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // A panic here would hide the test's own failure.
        let _ = std::fs::remove_dir_all(&self.0);
    }
}
