//! Restoring: check the names and shapes, read every piece, and only then change anything.

use std::collections::{BTreeMap, HashSet};

use itertools::Itertools;
use shardwise_dtensor::seam::{named, read_pieces};
use shardwise_dtensor::{DTensor, Layout};
use shardwise_tensor::{Call, DType, Result, ensure, usage};

use super::excerpt::{self, Needs};
use super::read::Reader;
use super::{Checkpoint, Names, STEPS, data, index, keyed};
use crate::optim::{Declared, MASTER};
use crate::pattern::join;
use crate::{Module, Optimizer, OptimizerState, Param};

/// A list of what to load from a [`Checkpoint`], which has an example.
///
/// Everything keeps the layout that it has, so shard a model first, and each rank reads only its
/// own part. Ranks may list different things.
#[must_use]
pub struct Restore<'a> {
    checkpoint: &'a Checkpoint,
    /// The names of the modules and optimizers. All that is stored under them must be loaded.
    wholes: Vec<String>,
    params: Vec<(String, Param)>,
    optimizers: Vec<(String, &'a mut dyn Optimizer)>,
    tensors: Vec<(String, &'a mut DTensor)>,
    converts: bool,
}

struct Wanted {
    name: String,
    layout: Layout,
    dtype: DType,
}

/// An optimizer's state for one parameter, of which the tensors are still to be read.
struct Pending {
    optimizer: usize,
    param: Param,
    key: String,
    steps: u64,
    parts: Vec<&'static str>,
}

impl<'a> Restore<'a> {
    pub(super) fn new(checkpoint: &'a Checkpoint) -> Self {
        let (wholes, params, optimizers, tensors) = Default::default();
        Self { checkpoint, wholes, params, optimizers, tensors, converts: false }
    }

    /// Adds each parameter of `module`. The checkpoint must have these under `name`, and no others.
    /// To load a part of a model, give that part and its path, such as `"model.encoder"`.
    pub fn module(mut self, name: &str, module: &(impl Module + ?Sized)) -> Self {
        self.wholes.push(name.to_owned());
        self.params.extend(keyed(name, module));
        self
    }

    /// Adds an optimizer's state. Its parameters must be in modules that are added too.
    pub fn optimizer(mut self, name: &str, optimizer: &'a mut dyn Optimizer) -> Self {
        self.wholes.push(name.to_owned());
        self.optimizers.push((name.to_owned(), optimizer));
        self
    }

    /// Adds a tensor, which is replaced by the stored one in the same layout.
    pub fn tensor(mut self, name: &str, tensor: &'a mut DTensor) -> Self {
        self.tensors.push((name.to_owned(), tensor));
        self
    }

    /// Converts what is stored in another dtype, which is otherwise an error.
    pub fn convert_dtypes(self) -> Self {
        Self { converts: true, ..self }
    }

    /// Loads it all. All ranks must call it. A missing or extra tensor, another shape or dtype, or
    /// damage on any rank is the same error on every rank, and then nothing has changed.
    #[track_caller]
    pub fn run(mut self) -> Result<()> {
        let (_call, Checkpoint { team, folder, index }) =
            (Call::enter("Restore::run"), self.checkpoint);
        let (wanted, pending) = team.agree(self.plan())?;
        let need = |wanted: &Wanted| (wanted.name.clone(), index::runs_of(&wanted.layout.held()));
        let is_member = |wanted: &Wanted| wanted.layout.mesh().coordinate().is_some();
        let needs: Needs = wanted.iter().filter(|wanted| is_member(wanted)).map(need).collect();
        let index = &team.deal(Ok((self.wholes.clone(), needs)), |lists| {
            self.check_extras(&lists)?;
            let (whole, damage) = data::with_pieces(index, folder)?;
            let needs = lists.iter().map(|(_, needs)| needs);
            let is_lost = |(name, runs): &&(String, Vec<_>)| {
                whole.tensors[name].pieces.is_empty() && index::numel(runs) > 0
            };
            match damage.zip(needs.clone().flatten().find(is_lost)) {
                Some((damage, (name, _))) => Err(damage.about(format_args!("{name:?}"))),
                None => Ok(excerpt::cut(&whole, needs)),
            }
        })?;

        let mut reader = Reader::new(folder, index);
        let read = |Wanted { name, layout, dtype }: &Wanted| {
            let tensor = read_pieces(layout, *dtype, |held| {
                reader.read(&index.tensors[name], &index::runs_of(held))?.to_dtype(*dtype)
            });
            Ok((
                name.clone(),
                named(tensor.map_err(|error| error.about(format_args!("{name:?}")))?, name),
            ))
        };
        let loaded = wanted.iter().map(read).collect::<Result<BTreeMap<_, _>>>();
        let loaded = team.agree(loaded.and_then(|all| self.check_ties(&all).map(|()| all)))?;

        for (name, param) in &self.params {
            param.set_value(&loaded[name])?;
        }
        for (name, tensor) in self.tensors {
            *tensor = loaded[&name].clone();
        }
        for Pending { optimizer, param, key, steps, parts } in pending {
            let tensors = parts.into_iter().map(|part| (part, loaded[&join(&key, part)].clone()));
            let state = OptimizerState { steps, tensors: tensors.collect() };
            let (formula, members) = self.optimizers[optimizer].1.parts_mut();
            members.set_state(formula, &param, state)?;
        }
        Ok(())
    }

    /// What this rank is to read, all of which the checkpoint has.
    fn plan(&self) -> Result<(Vec<Wanted>, Vec<Pending>)> {
        let params = self.params.iter().map(|(name, param)| Wanted {
            name: name.clone(),
            layout: param.layout().reduced(),
            dtype: param.dtype(),
        });
        let tensors = self.tensors.iter().map(|(name, tensor)| Wanted {
            name: name.clone(),
            layout: tensor.layout().clone(),
            dtype: tensor.dtype(),
        });
        let (mut wanted, mut pending) = (params.chain(tensors).collect_vec(), Vec::new());
        wanted.iter().try_for_each(|wanted| self.check(wanted))?;

        let names = Names::of(&self.params);
        for (at, (name, optimizer)) in self.optimizers.iter().enumerate() {
            let (formula, members) = optimizer.parts();
            for (mut keys, param) in names.states(name, &**optimizer)? {
                let is_stored = |key: &String| self.checkpoint.has_value(&join(key, STEPS));
                let key = keys.swap_remove(keys.iter().position(is_stored).unwrap_or(0));
                let (steps, mut parts) = (self.checkpoint.value(&join(&key, STEPS))?, Vec::new());
                let declared = members.declared(formula, &param)?.into_iter().filter(|_| steps > 0);
                for Declared { name: part, layout, dtype, .. } in declared {
                    let state = Wanted { name: join(&key, part), layout, dtype };
                    // The value stands in for it. Users' optimizers of the first release had none.
                    if part == MASTER && !self.checkpoint.index.tensors.contains_key(&state.name) {
                        continue;
                    }
                    self.check(&state)?;
                    wanted.push(state);
                    parts.push(part);
                }
                pending.push(Pending { optimizer: at, param, key, steps, parts });
            }
        }
        if let Some(name) = wanted.iter().map(|wanted| &wanted.name).duplicates().next() {
            return Err(usage!("two things are to be loaded from {name:?}"));
        }
        Ok((wanted, pending))
    }

    fn check(&self, Wanted { name, layout, dtype }: &Wanted) -> Result<()> {
        let (tensors, folder) = (&self.checkpoint.index.tensors, self.checkpoint.folder.display());
        let stored =
            tensors.get(name).ok_or_else(|| self.checkpoint.lacks(name, tensors.keys()))?;
        ensure!(
            stored.shape == layout.shape(),
            "{name:?} has shape {:?} in {folder}, but {:?} here",
            stored.shape,
            layout.shape()
        );
        ensure!(
            stored.dtype == *dtype || self.converts,
            "{name:?} is {0} in {folder}, but {dtype} here; load it as {0}, or convert it with \
             Restore::convert_dtypes",
            stored.dtype
        );
        Ok(())
    }

    /// Refuses a parameter that several modules share, if its names hold different values.
    fn check_ties(&self, loaded: &BTreeMap<String, DTensor>) -> Result<()> {
        for names in Names::of(&self.params).0.into_values().sorted() {
            for (one, other) in names.into_iter().tuple_windows() {
                let [a, b] = [one, other].map(|name| loaded[name].local_tensor());
                ensure!(
                    a.is_meta() || a.to_bytes()? == b.to_bytes()?,
                    "{one:?} and {other:?} are one parameter here, but differ in the checkpoint in \
                     {}; untie them, or load only one",
                    self.checkpoint.folder.display()
                );
            }
        }
        Ok(())
    }

    /// Refuses a tensor that is stored under one of the ranks' wholes, and that no rank loads.
    fn check_extras(&self, lists: &[(Vec<String>, Needs)]) -> Result<()> {
        let wholes = lists.iter().flat_map(|(wholes, _)| wholes).map(String::as_str);
        let wholes: HashSet<_> = wholes.collect();
        let loaded: HashSet<_> =
            lists.iter().flat_map(|(_, needs)| needs).map(|(name, _)| name).collect();
        let is_under_a_whole = |name: &str| {
            let ends = name.match_indices('.').map(|(at, _)| at).chain([0, name.len()]);
            ends.map(|end| &name[..end]).any(|start| wholes.contains(start))
        };
        let mut extras = (self.checkpoint.index.tensors.keys())
            .filter(|name| !loaded.contains(name) && is_under_a_whole(name));
        let Some(first) = extras.next() else { return Ok(()) };
        let more = match extras.count() {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        let folder = self.checkpoint.folder.display();
        Err(usage!(
            "the checkpoint in {folder} has {first:?}{more}, for which there is no place here"
        ))
    }
}
