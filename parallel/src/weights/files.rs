//! The headers of safetensors files.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use safetensors::Dtype;
use safetensors::tensor::Metadata;
use shardwise_tensor::{DType, Error, Result, ensure, usage};

use crate::pattern;

/// The format's own limit.
const MAX_HEADER: u64 = 100_000_000;

/// The entries of some files, by name.
pub(super) struct Files(BTreeMap<String, Arc<Entry>>);

/// One stored tensor.
pub(crate) struct Entry {
    name: String,
    file: Arc<Stamp>,
    pub(super) shape: Vec<usize>,
    dtype: Dtype,
    /// Where its bytes start in the file.
    pub(super) offset: u64,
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
        let (mut entries, mut paths) = (BTreeMap::new(), paths.into_iter().peekable());
        ensure!(paths.peek().is_some(), "no safetensors file was given");
        for path in paths {
            let (path, (file, stamp)) = (path.as_ref(), Stamp::open(path.as_ref())?);
            let (start, header) = read_header(file, stamp.length, path)?;
            let file = Arc::new(stamp);
            for (name, info) in header.tensors() {
                let entry = Entry {
                    name: name.clone(),
                    file: file.clone(),
                    shape: info.shape.clone(),
                    dtype: info.dtype,
                    offset: start + info.data_offsets.0 as u64,
                };
                if let Some(first) = entries.insert(name, Arc::new(entry)) {
                    let (name, first, second) =
                        (&first.name, first.path().display(), path.display());
                    return Err(usage!("{name:?} is stored twice: in {first} and in {second}"));
                }
            }
        }
        Ok(Self(entries))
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

impl Entry {
    pub(super) fn path(&self) -> &Path {
        &self.file.path
    }

    pub(super) fn open(&self) -> Result<File> {
        match Stamp::open(self.path())? {
            (file, stamp) if stamp == *self.file => Ok(file),
            _ => Err(Error::io(self.path(), "the file has changed since its header was read")),
        }
    }

    pub(super) fn dtype(&self) -> Result<DType> {
        Ok(match self.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F64 => DType::F64,
            Dtype::BF16 => DType::BF16,
            Dtype::F16 => DType::F16,
            Dtype::I64 => DType::I64,
            Dtype::U32 => DType::U32,
            Dtype::U8 => DType::U8,
            Dtype::BOOL => DType::Bool,
            other => {
                return Err(usage!("{:?} is stored as {other}, which is unsupported", self.name));
            }
        })
    }

    pub(super) fn is_like(&self, other: &Self) -> Result<bool> {
        const CHUNK: usize = 1 << 20;
        if (self.dtype, &self.shape) != (other.dtype, &other.shape) {
            return Ok(false);
        }
        let bytes = self.shape.iter().product::<usize>() * self.dtype()?.size();
        let files = [(self, self.open()?), (other, other.open()?)];
        for start in (0..bytes).step_by(CHUNK) {
            let [ours, theirs] = files.each_ref().map(|(entry, file)| {
                let mut chunk = vec![0; CHUNK.min(bytes - start)];
                let read = file.read_exact_at(&mut chunk, entry.offset + start as u64);
                read.map(|()| chunk).map_err(|cause| Error::io(entry.path(), cause))
            });
            if ours? != theirs? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Refuses to be the source of a parameter that it doesn't fit.
    pub(super) fn check(&self, shape: &[usize], dtype: DType, transposed: bool) -> Result<()> {
        let (name, stored, mut wanted) = (&self.name, self.dtype()?, shape.to_vec());
        if transposed {
            wanted.reverse();
        }
        ensure!(
            self.shape == wanted,
            "{name:?} in {} has shape {:?}, but the model needs {wanted:?}",
            self.path().display(),
            self.shape
        );
        ensure!(
            stored.is_float() == dtype.is_float(),
            "{name:?} is stored as {stored} and can't be read as {dtype}: quantized weights are \
             unsupported, and integers are read only as integers"
        );
        Ok(())
    }
}
