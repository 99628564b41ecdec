//! A rank's data file. Its header says which piece of its tensor each entry is.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::fs::{File, Permissions};
use std::io::{self, Read};
use std::path::Path;

use serde::Deserialize;
use shardwise_dtensor::DTensor;
use shardwise_tensor::{DType, Error, Result, Tensor, usage};

use super::folder;
use super::index::{self, DataFile, Index, Piece, Runs};
use super::write::Writer;

/// The note in the header that lists the pieces.
const PIECES: &str = "pieces";

/// A piece that is to be written.
pub(super) struct Entry {
    name: String,
    dtype: DType,
    runs: Vec<Runs>,
    values: Values,
}

enum Values {
    Held(Tensor),
    Copied(Vec<u8>),
}

impl Entry {
    pub fn new((name, tensor): &(String, DTensor)) -> Self {
        let (runs, piece) =
            (index::runs_of(&tensor.layout().held()), tensor.local_tensor().clone());
        Self { name: name.clone(), dtype: tensor.dtype(), runs, values: Values::Held(piece) }
    }

    /// The same with a copy on the host in place of the tensor, which can then be updated in place.
    pub fn copied(self) -> Result<Self> {
        Ok(Self { values: Values::Copied(self.bytes()?.into_owned()), ..self })
    }

    fn bytes(&self) -> Result<Cow<'_, [u8]>> {
        match &self.values {
            Values::Held(piece) => piece.to_bytes().map_err(|error| error.about(&self.name)),
            Values::Copied(bytes) => Ok(bytes.into()),
        }
    }

    /// Its piece, with numbers as long as they can be in place of those that only writing gives.
    fn longest_piece(&self) -> (String, Piece) {
        let bytes = index::numel(&self.runs) * self.dtype.size();
        // Enough blocks that a reader of a part skips the rest, and few enough for a small header.
        let block_bytes = (bytes / 32).next_power_of_two().clamp(16 << 10, 1 << 20);
        let (runs, crc32) = (self.runs.clone(), vec![u32::MAX; bytes.div_ceil(block_bytes)]);
        (
            self.name.clone(),
            Piece { runs, file: String::new(), offset: u64::MAX, block_bytes, crc32 },
        )
    }
}

/// Writes a new file, unless there is no entry, and frees each entry once it is written.
pub(super) fn write(
    path: &Path,
    mode: Option<Permissions>,
    mut entries: Vec<Entry>,
) -> Result<Option<DataFile>> {
    if entries.is_empty() {
        return Ok(None);
    }
    entries.sort_by(|a, b| (b.dtype.size(), &a.name).cmp(&(a.dtype.size(), &b.name)));
    let mut pieces: Vec<_> = entries.iter().map(Entry::longest_piece).collect();
    let notes = |pieces: &[(String, Piece)]| {
        let by_name: BTreeMap<_, _> = pieces.iter().map(|(name, piece)| (name, piece)).collect();
        let text = serde_json::to_string(&by_name).map_err(|cause| Error::io(path, cause))?;
        Result::Ok(HashMap::from([(PIECES.to_owned(), text)]))
    };
    let shapes: Vec<_> = entries.iter().map(|entry| index::sizes(&entry.runs)).collect();
    let listed = entries
        .iter()
        .zip(&shapes)
        .map(|(entry, shape)| (&entry.name[..], entry.dtype, &shape[..]));
    let mut writer = Writer::create(path, listed, notes(&pieces)?, mode)?;
    for (entry, (_, piece)) in entries.into_iter().zip(&mut pieces) {
        piece.offset = writer.offset();
        for (block, crc32) in entry.bytes()?.chunks(piece.block_bytes).zip(&mut piece.crc32) {
            *crc32 = writer.append(block).map(|()| crc32fast::hash(block))?;
        }
    }
    writer.revise(notes(&pieces)?)?;
    writer.finish().map(Some)
}

/// `index` with the pieces that its files list. A tensor is left without any if some may be in a
/// damaged file, and the first damage is given too.
pub(super) fn with_pieces(index: &Index, folder: &Path) -> Result<(Index, Option<Error>)> {
    let (mut whole, mut damage) = (index.clone(), None);
    for (file, facts) in index.files.iter().filter(|_| !index.has_pieces()) {
        let path = folder.join(file);
        let pieces = pieces_in(&path, facts).unwrap_or_else(|cause| {
            damage.get_or_insert(Error::io(&path, cause));
            BTreeMap::new()
        });
        for (name, piece) in pieces {
            let unknown =
                || usage!("{} has a piece of {name:?}, which is not in the index", path.display());
            let stored = whole.tensors.get_mut(&name).ok_or_else(unknown)?;
            stored.pieces.push(Piece { file: file.clone(), ..piece });
        }
    }
    for (name, stored) in &mut whole.tensors {
        match stored.check_pieces(&index.files) {
            Err(_) if damage.is_some() => stored.pieces.clear(),
            checked => checked
                .map_err(|error| error.about(format_args!("{name:?} in {}", folder.display())))?,
        }
    }
    Ok((whole, damage))
}

fn pieces_in(path: &Path, facts: &DataFile) -> io::Result<BTreeMap<String, Piece>> {
    #[derive(Deserialize)]
    struct Header {
        #[serde(rename = "__metadata__")]
        notes: HashMap<String, String>,
    }
    let mut header = Vec::new();
    open(path, facts, Some(&mut header))?;
    let Header { notes } =
        serde_json::from_slice(header.get(size_of::<u64>()..).unwrap_or_default())?;
    Ok(serde_json::from_str(notes.get(PIECES).map_or("", String::as_str))?)
}

/// Opens a file that must have the length that the index says. Given room for it, it checks the header too.
pub(super) fn open(
    path: &Path,
    facts: &DataFile,
    header: Option<&mut Vec<u8>>,
) -> io::Result<File> {
    let (file, length) = folder::open(path)?;
    if length != facts.bytes {
        return Err(damaged(format!("it has {length} bytes, and the index says {}", facts.bytes)));
    }
    if let Some(header) = header {
        header.clear();
        (&file).take(facts.header_bytes).read_to_end(header)?;
        if crc32fast::hash(header) != facts.header_crc32 {
            return Err(damaged("the checksum of its header does not match".into()));
        }
    }
    Ok(file)
}

pub(super) fn damaged(how: String) -> io::Error {
    io::Error::other(format!("the file is damaged: {how}"))
}
