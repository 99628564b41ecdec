//! What is kept on disk between runs. Processes share it without locks, and it is safe to delete.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

/// Where compiled kernels are kept.
pub(super) const KERNELS: &str = "kernels";
/// Where the outcomes of the tuned kernels' trials are.
pub(super) const TRIALS: &str = "trials";

/// One of the folders above, if there is a place for it.
pub(super) fn folder(name: &str) -> Option<PathBuf> {
    let named = |variable| env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from);
    let user = || named("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    Some(named("SHARDWISE_CACHE_DIR").or_else(|| Some(user()?.join("shardwise")))?.join(name))
}

/// A file that may hold some bytes.
pub(super) struct Entry(Option<PathBuf>);

impl Entry {
    /// `name` is for people, and `key` is all that the bytes depend on.
    pub fn new(within: &str, name: &str, key: impl Hash) -> Self {
        let name = format!("{name}-{:016x}", digest(key)).to_lowercase();
        Self(folder(within).map(|folder| folder.join(name)))
    }

    /// An entry ends with a checksum, because the driver trusts the lengths within a CUBIN.
    pub fn read(&self) -> Option<Vec<u8>> {
        let whole = fs::read(self.0.as_ref()?).ok()?;
        let (bytes, checksum) = whole.split_last_chunk()?;
        (digest(bytes) == u64::from_le_bytes(*checksum)).then(|| bytes.to_vec())
    }

    /// An entry appears whole or not at all. A cache that cannot be written only costs time.
    pub fn write(&self, bytes: &[u8]) {
        let write = |path: &Path| -> io::Result<()> {
            let folder = path.parent().unwrap_or(path);
            fs::create_dir_all(folder)?;
            let mut draft = tempfile::NamedTempFile::new_in(folder)?;
            draft.write_all(&[bytes, &digest(bytes).to_le_bytes()].concat())?;
            draft.persist(path)?;
            Ok(())
        };
        self.0.as_deref().map(write);
    }
}

fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_entry_is_a_miss() -> io::Result<()> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("kernels/entry");
        let entry = Entry(Some(path.clone()));
        entry.write(b"machine code");
        assert_eq!(entry.read().as_deref(), Some(&b"machine code"[..]));
        let whole = fs::read(&path)?;
        for length in 0..whole.len() {
            fs::write(&path, &whole[..length])?;
            assert_eq!(entry.read(), None);
        }
        Ok(())
    }
}
