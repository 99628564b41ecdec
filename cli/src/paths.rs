//! Keeping the options that name outputs away from inputs.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use shardwise::models::Pretrained;

/// Whether both exist and are one file or folder, by whatever names.
pub fn are_same(one: &Path, other: &Path) -> bool {
    let [one, other] = [one, other].map(|path| path.metadata().map(|at| (at.dev(), at.ino())).ok());
    one.is_some() && one == other
}

/// Whether models, exports or checkpoints have a file of this name, or of that which it links to.
pub fn is_reserved(path: &Path) -> bool {
    let is_reserved = |path: &Path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        ["config.json", "adapter_config.json", "shardwise.lock"].contains(&&*name)
            || [".safetensors", ".index.json", ".jinja"].iter().any(|end| name.ends_with(end))
            || Pretrained::copies(&name)
    };
    is_reserved(path) || path.canonicalize().is_ok_and(|target| is_reserved(&target))
}
