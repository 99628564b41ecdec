//! The headers of safetensors files.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::Deserialize;
use shardwise_tensor::{Error, Result, ensure, usage};

use super::entry::Entry;
use crate::pattern;

/// The format's own limit.
const MAX_HEADER: u64 = 100_000_000;

/// The entries of some files, by name.
pub(crate) struct Files(BTreeMap<String, Arc<Entry>>);

/// What one file has of a tensor.
pub(crate) struct Block {
    file: Arc<Stamp>,
    /// The index of its first element within the whole tensor.
    pub start: Vec<usize>,
    pub shape: Vec<usize>,
    pub dtype: Dtype,
    /// Where its bytes start in the file.
    pub offset: u64,
}

/// A file as it was when its header was read. It is not kept open: a large model has hundreds of
/// files, and each rank would hold them all.
#[derive(PartialEq)]
struct Stamp {
    path: PathBuf,
    length: u64,
    modified: Option<SystemTime>,
}

impl Stamp {
    fn open(path: &Path) -> Result<(File, Self)> {
        let open = || {
            // Opening a pipe would wait for a writer.
            if !path.metadata()?.is_file() {
                return Err(std::io::Error::other("not a file"));
            }
            let (file, path) = (File::open(path)?, std::path::absolute(path)?);
            let facts = file.metadata()?;
            Ok((file, Self { path, length: facts.len(), modified: facts.modified().ok() }))
        };
        open().map_err(|error| Error::io(path, error))
    }
}

impl Files {
    pub fn open(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        let (mut blocks, mut paths) = (BTreeMap::<_, Vec<_>>::new(), paths.into_iter().peekable());
        ensure!(paths.peek().is_some(), "no safetensors file was given");
        for path in paths {
            let (path, (file, stamp)) = (path.as_ref(), Stamp::open(path.as_ref())?);
            let (data, header) = read_header(file, stamp.length, path)?;
            let (file, mut places) = (Arc::new(stamp), places(&header, path)?);
            for (name, info) in header.tensors() {
                let place = places.remove(&name).map(|place| place.saved_offsets);
                blocks.entry(name).or_default().push(Block {
                    file: file.clone(),
                    start: place.unwrap_or_else(|| vec![0; info.shape.len()]),
                    shape: info.shape.clone(),
                    dtype: info.dtype,
                    offset: data + info.data_offsets.0 as u64,
                });
            }
        }
        let entry =
            |(name, blocks): (String, _)| Ok((name.clone(), Entry::new(name, blocks)?.into()));
        blocks.into_iter().map(entry).collect::<Result<_>>().map(Self)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn get(&self, name: &str) -> Option<&Arc<Entry>> {
        self.0.get(name)
    }

    pub fn find(&self, name: &str) -> Result<&Arc<Entry>> {
        self.get(name).ok_or_else(|| match pattern::nearest(name, self.names()) {
            Some(nearest) => usage!("the weights have no {name:?}; the nearest is {nearest:?}"),
            None => usage!("the weights have no {name:?}, nor any other entry"),
        })
    }
}

/// Where the data starts, and what it holds.
fn read_header(mut file: File, length: u64, path: &Path) -> Result<(u64, Metadata)> {
    let name = path.display();
    let mut read = |bytes: &mut [u8]| file.read_exact(bytes).map_err(|e| Error::io(path, e));
    let mut prefix = [0; 8];
    ensure!(length >= 8, "{name} is truncated: it has only {length} bytes");
    read(&mut prefix)?;
    let size = u64::from_le_bytes(prefix);
    ensure!(size <= MAX_HEADER, "{name} is not a safetensors file: it starts with no header");
    let start = 8 + size;
    ensure!(start <= length, "{name} is truncated: it ends within its header, at {length} bytes");
    let mut header = vec![0; size as usize];
    read(&mut header)?;
    let header: Metadata = serde_json::from_slice(&header)
        .map_err(|error| usage!("{name} has a malformed safetensors header: {error}"))?;
    let wanted = start.saturating_add(header.data_len() as u64);
    let fault = if length < wanted { "truncated" } else { "too long" };
    ensure!(length == wanted, "{name} is {fault}: it has {length} bytes, its header says {wanted}");
    Ok((start, header))
}

/// Where a block lies, in the file of one rank of PyTorch's distributed checkpoints.
#[derive(Deserialize)]
struct Place {
    saved_offsets: Vec<usize>,
}

fn places(header: &Metadata, path: &Path) -> Result<BTreeMap<String, Place>> {
    const NOTE: &str = "DCP_SHARDING_INFO";
    let note = header.metadata().as_ref().and_then(|notes| notes.get(NOTE));
    serde_json::from_str(note.map_or("{}", String::as_str))
        .map_err(|error| usage!("{} has a malformed {NOTE}: {error}", path.display()))
}

impl Block {
    pub fn path(&self) -> &Path {
        &self.file.path
    }

    pub fn open(&self) -> Result<File> {
        match Stamp::open(self.path())? {
            (file, stamp) if stamp == *self.file => Ok(file),
            _ => Err(Error::io(self.path(), "the file has changed since its header was read")),
        }
    }
}
