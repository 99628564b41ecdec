//! Writes a safetensors file, one tensor at a time.

use std::collections::HashMap;
use std::fs::{File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use shardwise_tensor::{DType, Error, Result, ensure, usage};

use super::folder;
use super::index::DataFile;

pub(super) struct Writer {
    path: PathBuf,
    file: BufWriter<File>,
    facts: DataFile,
    entries: Vec<(String, TensorInfo)>,
}

impl Writer {
    /// Makes a file that must not exist yet, for `entries` in this order. To keep each aligned,
    /// those with larger elements must come first.
    pub fn create<'a>(
        path: &Path,
        entries: impl IntoIterator<Item = (&'a str, DType, &'a [usize])>,
        notes: HashMap<String, String>,
        mode: Option<Permissions>,
    ) -> Result<Self> {
        let (mut infos, mut end) = (Vec::new(), 0);
        for (name, dtype, shape) in entries {
            ensure!(name != "__metadata__", "safetensors keeps the name {name:?} for itself");
            let start = end;
            end += shape.iter().product::<usize>() * dtype.size();
            let (dtype, shape) = (stored_as(dtype)?, shape.to_vec());
            infos.push((name.to_owned(), TensorInfo { dtype, shape, data_offsets: (start, end) }));
        }
        let header = header(&infos, notes, 0).map_err(|cause| Error::io(path, cause))?;
        let file =
            BufWriter::new(folder::create(path, mode).map_err(|cause| Error::io(path, cause))?);
        let (header_bytes, header_crc32) = (header.len() as u64, crc32fast::hash(&header));
        let facts = DataFile { bytes: 0, header_bytes, header_crc32 };
        let mut writer = Self { path: path.to_owned(), file, facts, entries: infos };
        writer.append(&header)?;
        Ok(writer)
    }

    /// Replaces the notes with others that are no longer.
    pub fn revise(&mut self, notes: HashMap<String, String>) -> Result<()> {
        let revise = || {
            let header = header(&self.entries, notes, self.facts.header_bytes as usize)?;
            assert_eq!(header.len() as u64, self.facts.header_bytes, "the notes have grown");
            self.facts.header_crc32 = crc32fast::hash(&header);
            self.file.flush()?;
            self.file.get_ref().write_all_at(&header, 0)
        };
        revise().map_err(|cause| Error::io(&self.path, cause))
    }

    /// How much has been written.
    pub fn offset(&self) -> u64 {
        self.facts.bytes
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.facts.bytes += bytes.len() as u64;
        self.file.write_all(bytes).map_err(|cause| Error::io(&self.path, cause))
    }

    /// Returns once all is on the disk.
    pub fn finish(mut self) -> Result<DataFile> {
        let synced = self.file.flush().and_then(|()| self.file.get_ref().sync_all());
        synced.map(|()| self.facts).map_err(|cause| Error::io(&self.path, cause))
    }
}

/// All that comes before the first entry, padded to at least `length`.
fn header(
    entries: &[(String, TensorInfo)],
    notes: HashMap<String, String>,
    length: usize,
) -> io::Result<Vec<u8>> {
    let metadata = Metadata::new(Some(notes), entries.to_vec()).map_err(io::Error::other)?;
    let mut json = serde_json::to_vec(&metadata)?;
    json.resize(json.len().next_multiple_of(8).max(length.saturating_sub(size_of::<u64>())), b' ');
    Ok([&(json.len() as u64).to_le_bytes(), &json[..]].concat())
}

fn stored_as(dtype: DType) -> Result<Dtype> {
    Ok(match dtype {
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
        DType::BF16 => Dtype::BF16,
        DType::F16 => Dtype::F16,
        DType::I64 => Dtype::I64,
        DType::I32 => Dtype::I32,
        DType::U32 => Dtype::U32,
        DType::U8 => Dtype::U8,
        DType::Bool => Dtype::BOOL,
        other => return Err(usage!("safetensors has no dtype for {other}")),
    })
}
