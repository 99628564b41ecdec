//! Checkpoints that any mesh can load. `docs/checkpoints.md` has the format.
//!
//! | module | job |
//! |---|---|
//! | `save`, `restore`, `export` | the three things that users do |
//! | `share` | checks the ranks' lists, and deals out the writing |
//! | `saving` | a save from its lock to its commit |
//! | `index`, `data` | the file that lists the tensors and the files, and those that hold the pieces |
//! | `value` | small values within the index |
//! | `write`, `read` | safetensors files, block by block under checksums |
//! | `folder` | what may be written or deleted, and in which order, so that a kill loses nothing |
//! | `lock`, `output` | keeping other jobs out of a folder, for a save or for a whole run |
//! | `keep` | earlier checkpoints |
//! | `excerpt` | the part of the index that one rank needs |
//! | `team` | how the ranks come to one decision, or one error |

mod data;
mod excerpt;
mod export;
mod folder;
mod index;
mod keep;
mod lock;
mod output;
mod read;
mod restore;
mod save;
mod saving;
mod share;
mod team;
mod value;
mod write;

use std::collections::BTreeMap;
use std::collections::HashMap;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use serde::de::DeserializeOwned;
use shardwise_dtensor::Generator;
use shardwise_dtensor::seam::with_own_streams;
use shardwise_mesh::DeviceMesh;
use shardwise_mesh::seam::Exchange;
use shardwise_tensor::{Call, DType, Error, Result, usage};

use crate::pattern::{self, join};
use crate::{Module, Optimizer, Param};
pub use export::Export;
use index::{Index, Position};
pub use output::OutputFolder;
pub use restore::Restore;
pub use save::Save;
pub use saving::Saving;

/// A saved checkpoint, of which only the index has been read.
///
/// ```
/// # use shardwise_mesh::{DeviceMesh, launch};
/// # use shardwise_parallel::{AdamW, Checkpoint, Linear, Module, Save, Weights};
/// # let folder = tempfile::tempdir().unwrap();
/// for ranks in [2, 3] {
///     launch(ranks, |world| {
///         let mesh = DeviceMesh::new(&world, [("tp", ranks)])?;
///         let model = Linear::new(Weights::random(&mesh, 0), 4, 4)?;
///         let (mut optimizer, mut step) = (AdamW::new(model.parameters(), 1e-3), 0);
///         if let Some(saved) = Checkpoint::find(&mesh, &folder)? {
///             saved.restore().module("model", &model).optimizer("adamw", &mut optimizer).run()?;
///             step = saved.value("step")?;
///         }
///         assert_eq!(step, ranks - 2);
///         Save::new(&mesh)
///             .module("model", &model)
///             .optimizer("adamw", &optimizer)
///             .value("step", &(step + 1))
///             .write(&folder)
///     })?;
/// }
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
pub struct Checkpoint {
    team: Exchange,
    folder: PathBuf,
    /// Only the first rank's has the files, whose number grows with the ranks that saved.
    index: Index,
}

impl Checkpoint {
    /// Reads the index in `folder`. All ranks of `mesh` must call it.
    #[track_caller]
    pub fn open(mesh: &DeviceMesh, folder: impl AsRef<Path>) -> Result<Self> {
        let _call = Call::enter("Checkpoint::open");
        let missing = || Error::io(&folder, format!("no checkpoint: there is no {}", index::NAME));
        Self::find(mesh, &folder)?.ok_or_else(missing)
    }

    /// [`open`](Self::open), or `None` if no save to `folder` has finished. A damaged checkpoint is
    /// an error, so that a run never starts afresh over it.
    #[track_caller]
    pub fn find(mesh: &DeviceMesh, folder: impl AsRef<Path>) -> Result<Option<Self>> {
        let (_call, folder) = (Call::enter("Checkpoint::find"), folder.as_ref());
        let team = team::of(mesh)?;
        let mut whole = None;
        let outline = team.lead(|| {
            whole = Index::read(folder)?;
            Ok(whole.as_ref().map(Index::outline))
        })?;
        Ok(whole.or(outline).map(|index| Self { team, folder: folder.to_owned(), index }))
    }

    /// Makes `folder`, and fails now if a [`Save`] to it would be refused later. All ranks of `mesh`
    /// must call it.
    #[track_caller]
    pub fn prepare(mesh: &DeviceMesh, folder: impl AsRef<Path>) -> Result<()> {
        let (_call, folder) = (Call::enter("Checkpoint::prepare"), folder.as_ref());
        team::of(mesh)?.lead(|| saving::take(folder, mesh.world())?.check_room(1, 1))
    }

    /// Starts a list of what to load from it.
    pub fn restore(&self) -> Restore<'_> {
        Restore::new(self)
    }

    /// What [`Save::value`] stored under `name`.
    #[track_caller]
    pub fn value<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        let (_call, values) = (Call::enter("Checkpoint::value"), &self.index.values);
        let value = values.get(name).ok_or_else(|| self.lacks(name, values.keys()))?;
        let about =
            |error: Error| error.about(format_args!("{name:?} in {}", self.folder.display()));
        value::decode(value).map_err(about)
    }

    /// Whether [`Save::value`] stored anything under `name`.
    pub fn has_value(&self, name: &str) -> bool {
        self.index.values.contains_key(name)
    }

    /// The generator that [`Save::generator`] stored under `name`, at the position that it had.
    #[track_caller]
    pub fn generator(&self, name: &str) -> Result<Generator> {
        let Position { seed, stream } = self.value(name)?;
        let (start, mut own) = (index::own_streams(name), None);
        for name in self.index.values.keys().filter(|name| name.starts_with(&start)) {
            let own = own.get_or_insert_with(BTreeMap::new);
            for (piece, count) in self.value::<Vec<(u64, u64)>>(name)? {
                own.insert(piece, own.get(&piece).map_or(count, |&other| count.max(other)));
            }
        }
        Ok(own.into_iter().fold(Generator::resume(seed, stream), with_own_streams))
    }

    /// The name, dtype and shape of each tensor, in the order of the names.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, DType, &[usize])> {
        self.index.tensors.iter().map(|(name, at)| (name.as_str(), at.dtype, &at.shape[..]))
    }

    fn lacks<'a>(&self, name: &str, names: impl Iterator<Item = &'a String>) -> Error {
        let nearest = pattern::nearest(name, names.map(String::as_str));
        let hint = nearest.map(|nearest| format!("; the nearest is {nearest:?}"));
        let folder = self.folder.display();
        usage!("the checkpoint in {folder} has no {name:?}{}", hint.unwrap_or_default())
    }
}

impl std::fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Checkpoint({} tensors in {:?})", self.index.tensors.len(), self.folder)
    }
}

/// The parameters of `module`, by their names in a checkpoint.
fn keyed(name: &str, module: &(impl Module + ?Sized)) -> impl Iterator<Item = (String, Param)> {
    module.named_parameters().into_iter().map(move |(path, param)| (join(name, path), param))
}

/// The names of each parameter, in ascending order. One that several modules share has several.
struct Names<'a>(HashMap<usize, Vec<&'a str>>);

impl<'a> Names<'a> {
    fn of(params: &'a [(String, Param)]) -> Self {
        let names = params.iter().map(|(name, param)| (param.id().addr(), &name[..]));
        Self(names.sorted().into_group_map())
    }

    /// The parameters of the optimizer `name`, each with what the names of its entries may start
    /// with, in the order of those.
    fn states(&self, name: &str, optimizer: &dyn Optimizer) -> Result<Vec<(Vec<String>, Param)>> {
        let keyed = |param: Param| {
            let names = self.0.get(&param.id().addr()).ok_or_else(|| {
                usage!("{name:?} updates {param:?}, which is in none of the modules given; add its module")
            })?;
            Ok((names.iter().map(|path| join(name, path)).collect_vec(), param))
        };
        let mut all = optimizer.parameters().into_iter().map(keyed).collect::<Result<Vec<_>>>()?;
        all.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(all)
    }
}

/// The entry that counts a parameter's updates.
const STEPS: &str = "steps";
