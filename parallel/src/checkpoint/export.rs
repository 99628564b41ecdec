//! Whole weights in one safetensors file, for other programs to load.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs;
use std::io::Read;
use std::path::Path;

use itertools::Itertools;
use safetensors::tensor::Metadata;
use shardwise_dtensor::{DTensor, Placement, no_grad};
use shardwise_mesh::DeviceMesh;
use shardwise_tensor::{Call, Result, Tensor, ensure, usage};

use super::folder::{self, Folder};
use super::team::Team;
use super::write::Writer;

const WEIGHTS: &str = "model.safetensors";
/// Beside this file, [`WEIGHTS`] would hide another model's weights.
const INDEX: &str = "model.safetensors.index.json";
/// The note in the weights' header that lists the export's other files, with `/` between them.
const FILES: &str = "shardwise_files";

/// A folder in the manner of Hugging Face: `model.safetensors`, and small files beside it.
///
/// The mesh's first rank writes it, and holds one whole tensor at a time.
///
/// ```
/// # use shardwise_dtensor::DTensor;
/// # use shardwise_mesh::{DeviceMesh, launch};
/// # use shardwise_parallel::Export;
/// # let folder = tempfile::tempdir().unwrap();
/// launch(2, |world| {
///     let mesh = DeviceMesh::new(&world, [("tp", 2)])?;
///     let weight = DTensor::ones([3, 4], &mesh, "S(0)")?;
///     Export::new(&mesh).tensor("weight", &weight).file("config.json", "{}").write(&folder)
/// })?;
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[must_use]
pub struct Export {
    mesh: DeviceMesh,
    entries: Vec<Entry>,
    files: Vec<(String, Vec<u8>)>,
}

/// A tensor, and the entries that its bytes make up.
struct Entry {
    names: Vec<String>,
    shape: Vec<usize>,
    tensor: DTensor,
}

impl Export {
    /// An empty export, for the ranks of `mesh`.
    pub fn new(mesh: &DeviceMesh) -> Self {
        Self { mesh: mesh.clone(), entries: Vec::new(), files: Vec::new() }
    }

    /// Adds a tensor.
    pub fn tensor(mut self, name: &str, tensor: &DTensor) -> Self {
        let (names, shape) = (vec![name.to_owned()], tensor.shape().to_vec());
        self.entries.push(Entry { names, shape, tensor: tensor.detach() });
        self
    }

    /// Adds each index of dim 0 as a tensor of its own, as experts are stored.
    pub fn stack(mut self, name: impl Fn(usize) -> String, tensor: &DTensor) -> Self {
        let (&count, shape) = tensor.shape().split_first().unwrap_or((&1, &[]));
        let (names, shape) = ((0..count).map(name).collect(), shape.to_vec());
        self.entries.push(Entry { names, shape, tensor: tensor.detach() });
        self
    }

    /// Adds a file.
    pub fn file(mut self, name: &str, bytes: impl Into<Vec<u8>>) -> Self {
        self.files.push((name.to_owned(), bytes.into()));
        self
    }

    /// Makes `folder`, and fails now if [`write`](Self::write) would be refused later. All ranks of
    /// the mesh must call it.
    #[track_caller]
    pub fn prepare(&self, folder: impl AsRef<Path>) -> Result<()> {
        let _call = Call::enter("Export::prepare");
        Team::of(&self.mesh)?.lead(|| self.take(folder.as_ref()).map(drop))
    }

    /// Writes the folder. All ranks of the mesh must call it, with the same tensors.
    ///
    /// An earlier export is replaced, each file all at once and the weights last, and then its
    /// other files are deleted. Any other file that is in the way is an error.
    #[track_caller]
    pub fn write(mut self, folder: impl AsRef<Path>) -> Result<()> {
        let (_call, team) = (Call::enter("Export::write"), Team::of(&self.mesh)?);
        self.entries.sort_by_key(|entry| Reverse(entry.tensor.dtype().size()));
        let path = folder.as_ref();
        let open = || self.open(path);
        let mut output = team.agree((team.index == 0).then(open).transpose())?;

        let first =
            DeviceMesh::with_ranks(self.mesh.world(), [("writer", 1)], [self.mesh.ranks()[0]])?;
        // After a failure the writer goes on receiving, so that all ranks hear of it below.
        let mut outcome = Ok(());
        for Entry { tensor, .. } in &self.entries {
            let whole = no_grad(|| tensor.to_mesh(&first, Placement::Replicate))?;
            if let Some((_, writer)) = &mut output {
                outcome = outcome.and_then(|()| append(writer, whole.local_tensor()));
            }
        }
        team.lead(|| {
            let Some((folder, writer)) = output else { return Ok(()) };
            outcome.and_then(|()| writer.finish())?;
            self.mesh.world().synchronize()?;
            let earlier = earlier_files(&path.join(WEIGHTS)).unwrap_or_default();
            folder.commit(WEIGHTS)?;
            // Another model's tokenizer must not stay beside these weights.
            let is_kept = |name: &str| name == WEIGHTS || self.files.iter().any(|f| f.0 == name);
            folder.sweep(|name| earlier.split('/').contains(name) && !is_kept(name));
            Ok(())
        })
    }

    /// Writes the small files, and starts the weights under a temporary name.
    fn open(&self, path: &Path) -> Result<(Folder, Writer)> {
        let folder = self.take(path)?;
        self.files.iter().try_for_each(|(name, bytes)| folder.replace(name, bytes))?;
        let entries = self.entries.iter().flat_map(|Entry { names, shape, tensor }| {
            names.iter().map(move |name| (&name[..], tensor.dtype(), &shape[..]))
        });
        let files = self.files.iter().map(|(name, _)| name).join("/");
        // transformers wants to be told whose conventions the tensors follow.
        let notes = HashMap::from([("format".into(), "pt".into()), (FILES.into(), files)]);
        let writer = Writer::create(&folder.temporary(), entries, notes)?;
        Ok((folder, writer))
    }

    fn take(&self, path: &Path) -> Result<Folder> {
        let tensors = self.entries.iter().flat_map(|entry| &entry.names);
        if let Some(name) = tensors.duplicates().next() {
            return Err(usage!("two tensors are to be exported as {name:?}"));
        }
        let earlier = earlier_files(&path.join(WEIGHTS));
        let check = |name: &str, is_ours: bool| {
            let file = path.join(name);
            ensure!(
                is_ours || file.symlink_metadata().is_err(),
                "won't replace {}, which no export wrote; choose another folder",
                file.display()
            );
            Ok(())
        };
        check(WEIGHTS, earlier.is_some()).and(check(INDEX, false))?;
        for (name, bytes) in &self.files {
            let is_plain = Path::new(name).file_name() == Some(name.as_ref()) && name != WEIGHTS;
            ensure!(is_plain, "{name:?} can't be the name of a file beside {WEIGHTS}");
            let listed = earlier.iter().flat_map(|files| files.split('/')).contains(&name[..]);
            // An export that was killed has left these, but no weights that list them.
            let file = path.join(name);
            check(name, listed || file.is_file() && fs::read(file).is_ok_and(|old| old == *bytes))?;
        }
        Folder::take(path)
    }
}

fn append(writer: &mut Writer, tensor: &Tensor) -> Result<()> {
    writer.append(&tensor.to_bytes()?)
}

/// The note on other files in the weights at `path`, if an export wrote them.
fn earlier_files(path: &Path) -> Option<String> {
    let ((mut file, _), mut length) = (folder::open(path).ok()?, [0; 8]);
    file.read_exact(&mut length).ok()?;
    let header = std::io::BufReader::new(file).take(u64::from_le_bytes(length));
    serde_json::from_reader::<_, Metadata>(header).ok()?.metadata().as_ref()?.get(FILES).cloned()
}
