//! Saving: the ranks say what they hold, the leader deals out the writing, and one rename of the
//! index commits it.

use std::cmp::Reverse;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use shardwise_dtensor::seam::{origin_of, own_streams};
use shardwise_dtensor::{DTensor, Generator, Placement};
use shardwise_mesh::{DeviceMesh, World};
use shardwise_tensor::seam::raw::checksum;
use shardwise_tensor::{Call, DType, Error, Result, context, ensure, usage};

use super::folder::{self, Folder};
use super::index::{self, DataFile, Index, Piece, Position, Runs, Stored};
use super::team;
use super::write::Writer;
use super::{Names, STEPS, keep, keyed, value};
use crate::pattern::join;
use crate::{Module, Optimizer, Param};

/// A list of what to save. [`Checkpoint`](super::Checkpoint) has an example.
///
/// Ranks may list different things, in any order. What several list under one name must be the same thing.
#[must_use]
pub struct Save<'a> {
    mesh: DeviceMesh,
    params: Vec<(String, Param)>,
    optimizers: Vec<(String, &'a dyn Optimizer)>,
    tensors: Vec<(String, DTensor)>,
    values: Vec<(String, Result<Value>)>,
    kept: Option<(String, usize)>,
}

/// What one rank has.
#[derive(Serialize, Deserialize)]
struct Offer {
    claims: Vec<Claim>,
    values: Vec<(String, Value)>,
}

#[derive(Serialize, Deserialize)]
struct Claim {
    name: String,
    #[serde(with = "index::by_name")]
    dtype: DType,
    shape: Vec<usize>,
    /// `None` if the rank holds no element.
    runs: Option<Vec<Runs>>,
    /// Of the piece, if other ranks may hold it too. One copy is written, so all must be alike.
    crc32: Option<u32>,
    /// Of a tensor that is cut over the whole mesh. Pieces of different tensors must not be joined.
    origin: Option<u64>,
}

/// One rank's file, and the pieces in it by their tensors' names.
type Written = Option<(String, DataFile, Vec<(String, Piece)>)>;

impl<'a> Save<'a> {
    /// An empty list, for the ranks of `mesh`.
    pub fn new(mesh: &DeviceMesh) -> Self {
        let (params, optimizers, tensors, values) = Default::default();
        Self { mesh: mesh.clone(), params, optimizers, tensors, values, kept: None }
    }

    /// Adds each parameter of `module`, as `name.path`.
    pub fn module(mut self, name: &str, module: &(impl Module + ?Sized)) -> Self {
        self.params.extend(keyed(name, module));
        self
    }

    /// Adds an optimizer's state. Its parameters must be in modules that are added too. Its options,
    /// such as the learning rate, are the program's and are not saved.
    pub fn optimizer(mut self, name: &str, optimizer: &'a dyn Optimizer) -> Self {
        self.optimizers.push((name.to_owned(), optimizer));
        self
    }

    /// Adds a tensor, which must not be pending.
    pub fn tensor(mut self, name: &str, tensor: &DTensor) -> Self {
        self.tensors.push((name.to_owned(), tensor.detach()));
        self
    }

    /// Adds a generator's seed and position.
    pub fn generator(self, name: &str, generator: &Generator) -> Self {
        let (rank, first) = (self.mesh.world().rank(), self.mesh.ranks()[0]);
        let save = match own_streams(generator).filter(|own| rank == first || !own.is_empty()) {
            Some(own) => {
                self.value(&format!("{}{rank}", index::own_streams(name)), &Vec::from_iter(own))
            }
            None => self,
        };
        save.value(name, &Position { seed: generator.seed(), stream: generator.stream() })
    }

    /// Adds something small that JSON can hold, such as the step or the position in the data. Its
    /// numbers may also be infinite or NaN.
    pub fn value(mut self, name: &str, value: &(impl Serialize + ?Sized)) -> Self {
        let json = value::encode(value).map_err(|error| error.about(format_args!("{name:?}")));
        self.values.push((name.to_owned(), json));
        self
    }

    /// Keeps the checkpoint that this save replaces, in a subfolder named after its whole number
    /// [`value`](Self::value) `label`, such as `step-100`. The last `count` of those stay, and with
    /// a count of 0 nothing is kept or deleted.
    pub fn keep(self, label: &str, count: usize) -> Self {
        Self { kept: (count > 0).then(|| (label.to_owned(), count)), ..self }
    }

    /// Replaces the checkpoint in `folder`, which all ranks must be able to reach. All ranks of the
    /// mesh must call it, and they all succeed or all get the same error.
    ///
    /// The new checkpoint is on the disk when this returns. Until then, whatever happens to the job
    /// or the disk, the earlier one stays whole. Other files in the folder are left alone.
    #[track_caller]
    pub fn write(mut self, folder: impl AsRef<Path>) -> Result<()> {
        let (_call, path) = (Call::enter("Save::write"), folder.as_ref());
        let (team, mut index, mut taken) = (team::of(&self.mesh)?, Index::new(), None);
        let (id, mode, share) = team.deal(self.offer(team.size()), |offers| {
            let shares = deal(offers, self.mesh.ranks(), &mut index)?;
            let folder = taken.insert(take(path, self.mesh.world())?);
            if !path.join(index::NAME).exists() {
                folder.replace(folder::FIRST_SAVE, &[])?;
            }
            self.kept.iter().try_for_each(|(label, _)| keep::set_aside(folder, path, label))?;
            let earlier = folder::listing(path).into_iter().find(|name| folder::is_data_file(name));
            let mode = earlier.and_then(|name| folder::mode(&path.join(name))).map(|m| m.mode());
            Ok(shares.into_iter().map(|share| (folder.id, mode, share)).collect())
        })?;

        let share = share.into_iter().map(|at| &self.tensors[at]).collect_vec();
        let file = folder::data_file(id, team.index());
        let written = write_file(path, file, mode.map(Permissions::from_mode), share);
        let outcome = team.decide(written, |written| {
            taken.as_ref().map_or(Ok(()), |folder| commit(index, written, folder, path))
        });
        if let Some(folder) = taken {
            sweep(&folder, path);
            if let (Ok(()), Some((label, count))) = (&outcome, &self.kept) {
                keep::prune(path, label, *count, self.mesh.world());
            }
        }
        // No rank returns before the leader has tidied up and unlocked.
        let tidied = team.lead(|| Ok(()));
        outcome.and(tidied)
    }

    /// Lists all tensors in `self.tensors`, and describes them in that order.
    fn offer(&mut self, ranks: usize) -> Result<Offer> {
        // A value that is pending, or state whose parameter has moved, takes a collective.
        for (name, param) in self.params.iter().sorted_by_key(|(name, _)| name) {
            let _subject = context::subject(name.as_str());
            self.tensors.push((name.clone(), param.value()?));
        }
        let names = Names::of(&self.params);
        for (name, optimizer) in self.optimizers.iter().sorted_by_key(|(name, _)| name) {
            for (keys, param) in names.states(name, *optimizer)? {
                if param.layout().mesh().coordinate().is_none() {
                    continue;
                }
                let (key, state) = (&keys[0], optimizer.state(&param)?);
                self.values.push((join(key, STEPS), Ok(state.steps.into())));
                self.tensors
                    .extend(state.tensors.into_iter().map(|(part, t)| (join(key, part), t)));
            }
        }
        for (label, _) in self.kept.iter() {
            let is_number = |value: &Result<Value>| value.as_ref().is_ok_and(Value::is_u64);
            ensure!(
                !label.contains('/')
                    && self.values.iter().any(|v| v.0 == *label && is_number(&v.1)),
                "checkpoints can't be kept by {label:?}, which is no value with a whole number"
            );
        }
        let mut twice = (self.tensors.iter().map(|(name, _)| name).duplicates())
            .chain(self.values.iter().map(|(name, _)| name).duplicates());
        if let Some(name) = twice.next() {
            return Err(usage!("two things are to be saved as {name:?}"));
        }
        let claim = |(name, tensor): &(String, DTensor)| {
            let (layout, piece) = (tensor.layout(), tensor.local_tensor());
            ensure!(
                !layout.is_pending(),
                "{name:?} is {layout}, so its ranks hold terms and not values; redistribute it first"
            );
            let holds = layout.mesh().coordinate().is_some() && piece.numel() > 0;
            let axes = layout.placements().into_iter().zip(layout.mesh().sizes());
            let cuts = axes.filter(|(on, _)| *on != Placement::Replicate).map(|(_, size)| size);
            let is_shared = layout.mesh().size() != ranks || cuts.product::<usize>() < ranks;
            let is_cut = layout.mesh().size() == ranks && holds && !layout.is_replicated();
            Ok(Claim {
                name: name.clone(),
                dtype: tensor.dtype(),
                shape: tensor.shape().to_vec(),
                runs: holds.then(|| index::runs_of(&layout.held())),
                crc32: (holds && is_shared && ranks > 1).then(|| checksum(piece)).transpose()?,
                origin: is_cut.then(|| origin_of(tensor).shared()),
            })
        };
        Ok(Offer {
            claims: self.tensors.iter().map(claim).collect::<Result<_>>()?,
            values: self.values.drain(..).map(|(name, v)| v.map(|v| (name, v))).try_collect()?,
        })
    }
}

/// Enters the values and the tensors' shapes in `index`, and gives for each rank the positions of
/// the claims that it is to write. A piece goes to the holder that has least to write so far.
fn deal(offers: Vec<Offer>, ranks: &[usize], index: &mut Index) -> Result<Vec<Vec<usize>>> {
    let (mut holders, mut origins) = (BTreeMap::<_, Vec<_>>::new(), HashMap::new());
    for (rank, offer) in offers.iter().enumerate() {
        for (name, value) in &offer.values {
            let first = index.values.entry(name.clone()).or_insert_with(|| value.clone());
            ensure!(first == value, "{name:?} is {first} on one rank and {value} on another");
        }
        for (at, Claim { name, dtype, shape, runs, crc32, origin }) in
            offer.claims.iter().enumerate()
        {
            if let Some(origin) = origin {
                let (first, theirs) = *origins.entry(name).or_insert((rank, origin));
                ensure!(
                    theirs == origin,
                    "ranks {} and {} computed their pieces of {name:?} from different values",
                    ranks[first],
                    ranks[rank]
                );
            }
            match index.tensors.entry(name.clone()) {
                Entry::Vacant(entry) => {
                    entry.insert(Stored {
                        dtype: *dtype,
                        shape: shape.clone(),
                        pieces: Vec::new(),
                    });
                }
                Entry::Occupied(entry) => {
                    let first = entry.get();
                    ensure!(
                        (first.dtype, &first.shape) == (*dtype, shape),
                        "{name:?} is {}{:?} on one rank and {dtype}{shape:?} on another",
                        first.dtype,
                        first.shape
                    );
                }
            }
            if let Some(runs) = runs {
                let bytes = index::numel(runs) * dtype.size();
                holders.entry((Reverse(bytes), name, runs)).or_default().push((rank, at, crc32));
            }
        }
    }
    let (mut shares, mut loads) = (vec![Vec::new(); offers.len()], vec![0; offers.len()]);
    for ((Reverse(bytes), name, _), holders) in holders {
        if let Some((one, other)) = holders.iter().tuple_windows().find(|(a, b)| a.2 != b.2) {
            return Err(usage!(
                "ranks {} and {} hold different values as {name:?}; if they are not meant to be \
                 replicas, give each its own name, or join them with from_local",
                ranks[one.0],
                ranks[other.0]
            ));
        }
        if let Some(&(rank, at, _)) = holders.iter().min_by_key(|(rank, ..)| loads[*rank]) {
            shares[rank].push(at);
            loads[rank] += bytes;
        }
    }
    Ok(shares)
}

fn write_file(
    folder: &Path,
    file: String,
    mode: Option<Permissions>,
    mut share: Vec<&(String, DTensor)>,
) -> Result<Written> {
    if share.is_empty() {
        return Ok(None);
    }
    share.sort_by_key(|(name, tensor)| (Reverse(tensor.dtype().size()), name));
    let entries = share.iter().map(|(name, t)| (&name[..], t.dtype(), t.local_tensor().shape()));
    let mut writer = Writer::create(&folder.join(&file), entries, HashMap::new(), mode)?;
    let mut pieces = Vec::new();
    for (name, tensor) in share {
        let bytes = tensor.local_tensor().to_bytes().map_err(|error| error.about(name))?;
        // Enough blocks that a reader of a part skips the rest, and few enough for a small index.
        let block_bytes = (bytes.len() / 32).next_power_of_two().clamp(16 << 10, 1 << 20);
        let (runs, offset) = (index::runs_of(&tensor.layout().held()), writer.offset());
        let write = |block| writer.append(block).map(|()| crc32fast::hash(block));
        let crc32 = bytes.chunks(block_bytes).map(write).try_collect()?;
        pieces.push((name.clone(), Piece { runs, file: file.clone(), offset, block_bytes, crc32 }));
    }
    Ok(Some((file, writer.finish()?, pieces)))
}

fn commit(mut index: Index, written: Vec<Written>, folder: &Folder, path: &Path) -> Result<()> {
    for (name, facts, pieces) in written.into_iter().flatten() {
        if !path.join(&name).is_file() {
            let cause =
                format!("another rank wrote {name}, but not here; all must share the folder");
            return Err(Error::io(path, cause));
        }
        index.files.insert(name, facts);
        for (name, piece) in pieces {
            index.tensors.entry(name).and_modify(|stored| stored.pieces.push(piece));
        }
    }
    index.validate()?;
    folder.replace(index::NAME, index.to_text()?.as_bytes())
}

/// Locks a folder whose checkpoint may be replaced.
pub(super) fn take(path: &Path, world: &World) -> Result<Folder> {
    let folder = Folder::take(path, world)?;
    Index::check_replaceable(path)?;
    // What a killed save left may be why the disk is full.
    sweep(&folder, path);
    Ok(folder)
}

/// Deletes the data files that the index on the disk does not name, so it is safe at any moment.
fn sweep(folder: &Folder, path: &Path) {
    if let Ok(index) = Index::read(path) {
        let is_named = |name: &str| index.iter().any(|index| index.files.contains_key(name));
        folder.sweep(|name| folder::is_data_file(name) && !is_named(name));
        folder.sweep(|name| index.is_some() && name == folder::FIRST_SAVE);
    }
}
