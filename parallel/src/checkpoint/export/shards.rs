//! An export's weights as one safetensors file, or as several with an index.

use std::collections::{BTreeMap, HashMap};
use std::fs::Permissions;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use itertools::Itertools;
use safetensors::tensor::Metadata;
use serde::Deserialize;
use serde_json::json;
use shardwise_tensor::{DType, Error, Result};

use crate::checkpoint::folder;
use crate::checkpoint::write::Writer;

pub(super) const WEIGHTS: &str = "model.safetensors";
/// The file of an adapter's weights, which peft never splits.
pub(super) const ADAPTER: &str = "adapter_model.safetensors";
pub(super) const INDEX: &str = "model.safetensors.index.json";
/// The note in the weights' headers that lists the export's small files. It has `/` between them,
/// and `\` after a subfolder.
const FILES: &str = "shardwise_files";

/// One entry of a file.
pub(super) struct Part<'a> {
    pub name: &'a str,
    pub dtype: DType,
    pub shape: &'a [usize],
}

impl Part<'_> {
    fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }
}

/// The files, each with its name and its entries.
pub(super) struct Shards<'a>(Vec<(String, Vec<Part<'a>>)>);

impl<'a> Shards<'a> {
    /// Fills one file after another up to `limit`, which only a single entry may pass.
    pub fn deal(parts: impl Iterator<Item = Part<'a>>, limit: usize) -> Self {
        let (mut files, mut last, mut filled) = (Vec::new(), Vec::new(), 0);
        for part in parts {
            if filled > 0 && filled + part.bytes() > limit {
                files.push(std::mem::take(&mut last));
                filled = 0;
            }
            filled += part.bytes();
            last.push(part);
        }
        files.push(last);
        let name = |at: usize| match files.len() {
            1 => WEIGHTS.to_owned(),
            count => format!("model-{:05}-of-{count:05}.safetensors", at + 1),
        };
        Self((0..files.len()).map(name).collect_vec().into_iter().zip(files).collect())
    }

    pub fn of_adapter(parts: impl Iterator<Item = Part<'a>>) -> Self {
        Self(vec![(ADAPTER.to_owned(), parts.collect())])
    }

    /// The one by which a reader finds the others comes last.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| &name[..]).chain((self.0.len() > 1).then_some(INDEX))
    }

    /// About how long each file is, with its header.
    pub fn file_sizes(&self) -> impl Iterator<Item = u64> {
        let stored = |part: &Part| (part.bytes() + part.name.len() + 100) as u64;
        self.0.iter().map(move |(_, parts)| parts.iter().map(stored).sum::<u64>() + 500)
    }

    /// Writes the index if there is one, and stands ready for the tensors.
    pub fn start<'b>(
        &'b self,
        folder: PathBuf,
        small_files: impl Iterator<Item = &'b str>,
        mode: Option<Permissions>,
    ) -> Result<Filling<'b>> {
        if self.0.len() > 1 {
            let places = self
                .0
                .iter()
                .flat_map(|(file, parts)| parts.iter().map(move |part| (part.name, file)));
            let index = json!({
                "metadata": {"total_size": self.0.iter().flat_map(|file| &file.1).map(Part::bytes).sum::<usize>()},
                "weight_map": places.collect::<BTreeMap<_, _>>(),
            });
            let (path, text) = (folder.join(INDEX), format!("{index:#}\n"));
            folder::write(&path, text.as_bytes(), mode.clone()).map_err(|e| Error::io(&path, e))?;
        }
        let files = small_files.map(|name| name.replace('/', "\\")).join("/");
        // transformers wants to be told whose conventions the tensors follow.
        let notes = HashMap::from([("format".into(), "pt".into()), (FILES.into(), files)]);
        let mut filling =
            Filling { files: self.0.iter(), folder, notes, mode, writer: None, room: 0 };
        filling.append(&[]).map(|()| filling)
    }
}

/// The files while they are written, one after another.
pub(super) struct Filling<'a> {
    files: std::slice::Iter<'a, (String, Vec<Part<'a>>)>,
    folder: PathBuf,
    notes: HashMap<String, String>,
    mode: Option<Permissions>,
    writer: Option<Writer>,
    /// The bytes that the open file still lacks.
    room: usize,
}

impl Filling<'_> {
    /// Takes the bytes of the next entries. Each file is on the disk as soon as it is full.
    pub fn append(&mut self, mut bytes: &[u8]) -> Result<()> {
        loop {
            if let Some(writer) = &mut self.writer {
                let now;
                (now, bytes) = bytes.split_at(self.room.min(bytes.len()));
                writer.append(now)?;
                self.room -= now.len();
                if self.room > 0 {
                    return Ok(());
                }
            }
            self.writer.take().map(Writer::finish).transpose()?;
            let Some((name, parts)) = self.files.next() else { return Ok(()) };
            let entries = parts.iter().map(|part| (part.name, part.dtype, part.shape));
            let (path, notes) = (self.folder.join(name), self.notes.clone());
            self.writer = Some(Writer::create(&path, entries, notes, self.mode.clone())?);
            self.room = parts.iter().map(Part::bytes).sum();
        }
    }
}

/// The model or the adapter that a folder holds.
pub(super) struct Earlier {
    /// Its files of weights. Those by which a reader finds the others come first.
    pub weights: Vec<String>,
    /// Its small files, if an export wrote it.
    pub small_files: Option<Vec<String>>,
}

impl Earlier {
    pub fn of(folder: &Path, is_adapter: bool) -> Self {
        let there = |name: &String| folder.join(name).symlink_metadata().is_ok();
        let mut weights = vec![ADAPTER.to_owned()];
        if !is_adapter {
            weights = vec![WEIGHTS.to_owned(), INDEX.to_owned()];
            weights.extend(indexed_files(&folder.join(INDEX)).unwrap_or_default());
        }
        weights.retain(|name| folder::is_inside(name) && there(name));
        let notes =
            weights.iter().filter(|&name| name != INDEX).map(|name| note(&folder.join(name)));
        let note = notes.collect::<Option<Vec<_>>>().and_then(|notes| notes.into_iter().next());
        let small_files = note.map(|note| {
            let names = note.split('/').map(|name| name.replace('\\', "/"));
            names.filter(|name| folder::is_inside(name)).collect()
        });
        Self { weights, small_files }
    }
}

fn indexed_files(path: &Path) -> Option<Vec<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let index: Index = serde_json::from_reader(BufReader::new(folder::open(path).ok()?.0)).ok()?;
    let files = index.weight_map.into_values().filter(|name| name.ends_with(".safetensors"));
    Some(files.unique().collect())
}

fn note(path: &Path) -> Option<String> {
    let ((mut file, _), mut length) = (folder::open(path).ok()?, [0; 8]);
    file.read_exact(&mut length).ok()?;
    let header = BufReader::new(file).take(u64::from_le_bytes(length));
    serde_json::from_reader::<_, Metadata>(header).ok()?.metadata().as_ref()?.get(FILES).cloned()
}
