//! The secret that a job's processes share, and what is signed with it.

use std::fs::{DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use hmac::{Hmac, KeyInit, Mac};
use itertools::Itertools;
use sha2::Sha256;
use shardwise_tensor::{Error, Result, ensure, usage};

/// Where the secret is kept when no variable gives it, under the user's home.
const FILE: &str = ".shardwise/token";

/// What to do when two processes turn out to have different keys.
pub(super) const ADVICE: &str = "it belongs to another job, or its SHARDWISE_TOKEN differs; hosts \
                                 that share no home folder need the same SHARDWISE_TOKEN on all";

/// A proof that whoever made it has the key, or a random number of the same size.
pub(super) type Tag = [u8; 32];

#[derive(Clone)]
pub(super) struct Key(Hmac<Sha256>);

impl Key {
    pub fn new(secret: &[u8]) -> Self {
        Self(Hmac::new_from_slice(secret).expect("HMAC takes a key of any length"))
    }

    /// The `token` if there is one, and otherwise the user's own, which is made at its first use.
    pub fn load(token: Option<String>, home: Option<&Path>) -> Result<Self> {
        let (token, source) = match (token, home) {
            (Some(token), _) => (token.into_bytes(), "SHARDWISE_TOKEN".into()),
            (None, Some(home)) => {
                let path = home.join(FILE);
                let advise = |cause| format!("{cause}; or set SHARDWISE_TOKEN to a random secret");
                let token = read_or_make(&path).map_err(|cause| Error::io(&path, advise(cause)))?;
                (token, path.display().to_string())
            }
            (None, None) => {
                return Err(usage!(
                    "there is no home folder; set SHARDWISE_TOKEN to a random secret"
                ));
            }
        };
        // An editor may have saved it with a byte order mark.
        let (token, _, is_malformed) = encoding_rs::UTF_8.decode(&token);
        ensure!(!is_malformed, "{source} is not text; delete it to get a new one");
        ensure!(!token.trim().is_empty(), "{source} is blank; it must hold a random secret");
        Ok(Self::new(token.trim().as_bytes()))
    }

    /// A key that serves only the purpose that `parts` name.
    pub fn derive(&self, parts: &[&[u8]]) -> Self {
        Self::new(&self.sign(parts))
    }

    pub fn sign(&self, parts: &[&[u8]]) -> Tag {
        self.over(parts).finalize().into_bytes().into()
    }

    /// Compares in constant time.
    pub fn verifies(&self, parts: &[&[u8]], tag: &[u8]) -> bool {
        self.over(parts).verify_slice(tag).is_ok()
    }

    /// Lengths keep one list of parts from passing for another.
    fn over(&self, parts: &[&[u8]]) -> Hmac<Sha256> {
        parts.iter().fold(self.0.clone(), |mac, part| {
            mac.chain_update((part.len() as u64).to_le_bytes()).chain_update(part)
        })
    }
}

pub(super) fn random() -> io::Result<Tag> {
    let mut bytes = Tag::default();
    getrandom::fill(&mut bytes).map_err(io::Error::other)?;
    Ok(bytes)
}

/// All ranks may try to make the file at once. It appears whole, and the first one stays.
fn read_or_make(path: &Path) -> io::Result<Vec<u8>> {
    if let (false, Some(folder)) = (path.try_exists()?, path.parent()) {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all(format!("{:02x}\n", random()?.iter().format("")).as_bytes())?;
        draft.as_file().sync_all()?;
        match draft.persist_noclobber(path).map_err(io::Error::from) {
            Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => return Err(cause),
            _ => {}
        }
    }
    let (mut file, mut token) = (File::open(path)?, Vec::new());
    if file.metadata()?.permissions().mode() & 0o077 != 0 {
        return Err(io::Error::other(
            "other users have access to it; run `chmod 600` on it, or delete it to get a new one",
        ));
    }
    file.read_to_end(&mut token).map(|_| token)
}

#[cfg(test)]
mod tests {
    use std::{fs, thread};

    use super::*;

    fn tag(token: Option<&str>, home: &Path) -> Result<Tag> {
        Ok(Key::load(token.map(Into::into), Some(home))?.sign(&[]))
    }

    #[test]
    fn ranks_that_start_together_share_one_private_file() -> Result<()> {
        let [home, other] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let tags = thread::scope(|scope| {
            [(); 7]
                .map(|()| scope.spawn(|| tag(None, home.path())))
                .map(|t| t.join().unwrap().unwrap())
        });
        assert!(tags.iter().all_equal() && tags[0] != tag(None, other.path())?);
        let path = home.path().join(FILE);
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);
        assert_eq!(tag(Some(&fs::read_to_string(&path).unwrap()), other.path())?, tags[0]);

        fs::set_permissions(&path, fs::Permissions::from_mode(0o644)).unwrap();
        assert!(tag(None, home.path()).unwrap_err().message().contains("run `chmod 600` on it"));
        Ok(())
    }

    #[test]
    fn a_file_gives_the_same_key_however_an_editor_saved_it() -> Result<()> {
        let (home, text) = (tempfile::tempdir().unwrap(), "\u{feff}abc\r\n");
        let (path, clean) = (home.path().join(FILE), tag(Some("abc"), home.path())?);
        assert_ne!(tag(None, home.path())?, clean);
        for bytes in [text.into(), text.encode_utf16().flat_map(u16::to_le_bytes).collect_vec()] {
            fs::write(&path, bytes).unwrap();
            assert_eq!(tag(None, home.path())?, clean);
        }
        assert_eq!(tag(Some(text), home.path())?, clean);
        fs::write(&path, b"a\xffc").unwrap();
        assert!(tag(None, home.path()).unwrap_err().message().contains("is not text"));
        Ok(())
    }

    #[test]
    fn a_key_that_cannot_be_had_names_the_variable() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let (no_home, blank) = (Key::load(None, None).map(drop), tag(Some(" "), file.path()));
        for error in [no_home.err(), blank.err(), tag(None, file.path()).err()] {
            assert!(error.unwrap().message().contains("SHARDWISE_TOKEN"));
        }
    }
}
