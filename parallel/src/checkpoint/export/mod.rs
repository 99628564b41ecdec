//! Whole weights in safetensors files, for other programs to load: `shards` is those files,
//! `route` how tensors get to them, and `install` how they take the place of earlier ones.

mod install;
mod route;
mod shards;

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use rustix::fs::{Access, access};
use shardwise_dtensor::seam::compare_replicas;
use shardwise_dtensor::{DTensor, no_grad};
use shardwise_mesh::DeviceMesh;
use shardwise_mesh::seam::Exchange;
use shardwise_tensor::{Call, Error, Result, context, ensure, usage};

use super::folder::{self, Folder};
use super::team;
use install::Changes;
use route::Route;
use shards::{ADAPTER, Earlier, Filling, INDEX, Part, Shards, WEIGHTS};

/// A folder in the manner of Hugging Face: `model.safetensors` or several files with an index, and
/// small files beside them.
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
    shard_bytes: usize,
    is_adapter: bool,
    replaces: Replaces,
}

enum Replaces {
    Nothing,
    Export,
    /// With the files that go if they are beside a model.
    Anything(Vec<String>),
}

/// A tensor, and the entries that its bytes make up.
struct Entry {
    names: Vec<String>,
    shape: Vec<usize>,
    tensor: DTensor,
}

impl Entry {
    /// What all ranks must agree on. It must have a name.
    fn summary(&self) -> String {
        format!(
            "{:?} as {}{:?} {}",
            self.names[0],
            self.tensor.dtype(),
            self.tensor.shape(),
            self.tensor.layout()
        )
    }
}

impl Export {
    /// An empty export, for the ranks of `mesh`.
    pub fn new(mesh: &DeviceMesh) -> Self {
        let (entries, files, replaces) = (Vec::new(), Vec::new(), Replaces::Export);
        Self {
            mesh: mesh.clone(),
            entries,
            files,
            shard_bytes: 5_000_000_000,
            is_adapter: false,
            replaces,
        }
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

    /// Adds a file, whose name may start with a subfolder. Only the first rank's are written.
    pub fn file(mut self, name: &str, bytes: impl Into<Vec<u8>>) -> Self {
        self.files.push((name.to_owned(), bytes.into()));
        self
    }

    /// The most bytes of tensors in one file, unless it holds just one; 5 GB by default.
    pub fn shard_bytes(self, shard_bytes: usize) -> Self {
        Self { shard_bytes, ..self }
    }

    /// Writes the tensors to `adapter_model.safetensors`, where peft looks for an adapter's. An adapter
    /// and a model never replace each other.
    pub fn adapter(self) -> Self {
        Self { is_adapter: true, ..self }
    }

    /// Takes an earlier export for a stranger's, which is in the way.
    pub fn refuse_earlier(self) -> Self {
        Self { replaces: Replaces::Nothing, ..self }
    }

    /// Also replaces weights and files that no export wrote. With a model that is replaced go the
    /// files named in `stale`, since its tokenizer must not stay beside these weights.
    pub fn overwrite(self, stale: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { replaces: Replaces::Anything(stale.into_iter().map_into().collect()), ..self }
    }

    /// Where the files of the export in `folder` lie. That is a subfolder if the job was killed
    /// while it moved them into place, and otherwise `folder` itself.
    pub fn location(folder: impl AsRef<Path>) -> PathBuf {
        install::location(folder.as_ref())
    }

    /// Makes `folder`, and fails now if [`write`](Self::write) would be refused later, or has no
    /// room. All ranks of the mesh must call it.
    #[track_caller]
    pub fn prepare(&self, folder: impl AsRef<Path>) -> Result<()> {
        let (_call, path) = (Call::enter("Export::prepare"), folder.as_ref());
        team::of(&self.mesh)?.lead(|| {
            let (shards, folder) = (self.shards(), Folder::take(path, self.mesh.world())?);
            self.changes(&shards, &Self::location(path))?;
            let small = self.files.iter().map(|(_, bytes)| bytes.len() as u64);
            let sizes = shards.file_sizes().chain(small).collect_vec();
            folder.check_room(sizes.iter().sum(), sizes.into_iter().max().unwrap_or(0))
        })
    }

    /// Writes the folder. All ranks of the mesh must call it, with the same tensors in any order.
    ///
    /// An earlier export is replaced, and stays whole until the new one is. Each file keeps the
    /// mode of the one that it replaces. Any other file that is in the way is an error.
    #[track_caller]
    pub fn write(self, folder: impl AsRef<Path>) -> Result<()> {
        let (_call, team) = (Call::enter("Export::write"), team::of(&self.mesh)?);
        let (path, shards) = (folder.as_ref(), self.shards());
        let routes = self.routes(&team)?;
        let named = routes.iter().map(|(entry, _)| (&entry.names[0][..], &entry.tensor));
        let on_mesh = named.filter(|(_, tensor)| *tensor.mesh() == self.mesh);
        compare_replicas(&self.mesh, &on_mesh.collect_vec())?;
        let mut output =
            team.agree((team.index() == 0).then(|| self.stage(&shards, path)).transpose())?;

        // After a failure the writer goes on receiving, so that all ranks hear of it below.
        let mut outcome = Ok(());
        for (Entry { names, tensor, .. }, route) in routes {
            let _subject = context::subject(names[0].as_str());
            let whole = no_grad(|| route.follow(tensor, &self.mesh))?;
            if let Some((filling, ..)) = &mut output {
                outcome = outcome.and_then(|()| filling.append(&whole.local_tensor().to_bytes()?));
            }
        }
        team.lead(|| {
            let Some((_, folder, changes)) = output else { return Ok(()) };
            outcome.and_then(|()| self.mesh.world().synchronize())?;
            install::commit(&folder, path, &changes)
        })
    }

    /// The entries in the writer's order, if all ranks have the same ones.
    fn routes(&self, team: &Exchange) -> Result<Vec<(&Entry, Route)>> {
        let entries = || self.in_order().filter(|entry| !entry.names.is_empty());
        let listed = team.lead(|| Ok(entries().map(Entry::summary).collect_vec()))?;
        let (rank, writer) = (self.mesh.world().rank(), self.mesh.ranks()[0]);
        let matched = || {
            self.check_names()?;
            let mut own: HashMap<_, _> = entries().map(|entry| (entry.summary(), entry)).collect();
            let route = |summary: &String| {
                let lacks = || usage!("rank {writer} exports {summary}, and rank {rank} does not");
                let entry = own.remove(summary).ok_or_else(lacks)?;
                let route = Route::of(&entry.tensor, &self.mesh);
                Ok((entry, route.map_err(|error| error.about(summary))?))
            };
            let routes = listed.iter().map(route).collect::<Result<_>>()?;
            own.into_keys().min().map_or(Ok(routes), |summary| {
                Err(usage!("rank {rank} exports {summary}, and rank {writer} does not"))
            })
        };
        team.agree(matched())
    }

    fn check_names(&self) -> Result<()> {
        let twice = self.entries.iter().flat_map(|entry| &entry.names).duplicates().next();
        twice.map_or(Ok(()), |name| Err(usage!("two tensors are to be exported as {name:?}")))
    }

    /// Larger elements come first, which keeps each entry aligned.
    fn in_order(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().sorted_by_key(|entry| Reverse(entry.tensor.dtype().size()))
    }

    fn shards(&self) -> Shards<'_> {
        let parts = self.in_order().flat_map(|Entry { names, shape, tensor }| {
            names.iter().map(move |name| Part { name, dtype: tensor.dtype(), shape })
        });
        if self.is_adapter {
            Shards::of_adapter(parts)
        } else {
            Shards::deal(parts, self.shard_bytes)
        }
    }

    fn file_names(&self) -> impl Iterator<Item = &str> {
        self.files.iter().map(|(name, _)| &name[..])
    }

    /// Writes the small files to a temporary subfolder, and starts the weights there.
    fn stage<'a>(
        &'a self,
        shards: &'a Shards,
        path: &Path,
    ) -> Result<(Filling<'a>, Folder, Changes)> {
        let folder = Folder::take(path, self.mesh.world())?;
        install::finish(&folder, path)?;
        let (changes, staged) = (self.changes(shards, path)?, folder.temporary());
        fs::create_dir(&staged).map_err(|cause| Error::io(path, cause))?;
        for (name, bytes) in &self.files {
            let (file, old) = (staged.join(name), path.join(name));
            let made = file.parent().map(fs::create_dir_all).transpose();
            let written = made.and_then(|_| folder::write(&file, bytes, folder::mode(&old)));
            written.map_err(|cause| Error::io(old, cause))?;
        }
        let weights =
            Earlier::of(path, self.is_adapter).weights.into_iter().find(|name| name != INDEX);
        let mode = weights.and_then(|name| folder::mode(&path.join(name)));
        Ok((shards.start(staged, self.file_names(), mode)?, folder, changes))
    }

    /// What is to happen to the files in `path`, if it may.
    fn changes(&self, shards: &Shards, path: &Path) -> Result<Changes> {
        self.check_names()?;
        let Earlier { weights, small_files } = Earlier::of(path, self.is_adapter);
        // transformers would load the adapter on top of the model.
        ensure!(
            !weights.is_empty() || Earlier::of(path, !self.is_adapter).weights.is_empty(),
            "{} holds {}, and can't take {} too; choose another folder",
            path.display(),
            if self.is_adapter { "a model" } else { "an adapter" },
            if self.is_adapter { "an adapter" } else { "a model" }
        );
        let stale = match &self.replaces {
            Replaces::Anything(stale) if !weights.is_empty() => stale.iter(),
            _ => [].iter(),
        };
        for name in self.file_names().chain(stale.clone().map(String::as_str)) {
            let is_taken = shards.names().chain([WEIGHTS, ADAPTER, INDEX]).contains(name);
            ensure!(
                folder::is_inside(name) && !name.contains('\\') && !is_taken,
                "{name:?} can't be the name of a file beside {WEIGHTS}"
            );
        }
        let committed = path.join(install::COMMITTED);
        ensure!(!committed.exists(), "{} is in the way; move it", committed.display());
        ensure!(
            !matches!(self.replaces, Replaces::Nothing) || small_files.is_none(),
            "won't replace the model in {}, which another run exported; choose another folder, or \
             use Export::overwrite",
            path.display()
        );
        let exported = small_files
            .iter()
            .flat_map(|files| weights.iter().chain(files))
            .collect::<HashSet<_>>();
        let removed = weights.iter().chain(small_files.iter().flatten()).chain(stale);
        let added = self.file_names().chain(shards.names());
        let changes =
            Changes { removed: removed.cloned().collect(), added: added.map_into().collect() };
        for name in changes.removed.iter().chain(&changes.added) {
            let file = path.join(name);
            if let Some(parent) = file.parent().filter(|parent| parent.exists()) {
                access(parent, Access::WRITE_OK).map_err(|cause| Error::io(parent, cause))?;
            }
            let facts = match file.symlink_metadata() {
                Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => continue,
                facts => facts.map_err(|cause| Error::io(&file, cause))?,
            };
            let is_same = |(ours, bytes): &(String, Vec<u8>)| {
                ours == name && file.is_file() && fs::read(&file).is_ok_and(|old| old == *bytes)
            };
            ensure!(!facts.is_dir(), "won't replace {}, which is a folder", file.display());
            ensure!(
                matches!(self.replaces, Replaces::Anything(_))
                    || exported.contains(name)
                    || self.files.iter().any(is_same),
                "won't replace {}, which no export wrote; choose another folder, or use \
                 Export::overwrite",
                file.display()
            );
        }
        Ok(changes)
    }
}
