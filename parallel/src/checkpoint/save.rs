//! The list of what to save.

use std::path::Path;

use itertools::Itertools;
use serde::Serialize;
use serde_json::Value;
use shardwise_dtensor::seam::own_streams;
use shardwise_dtensor::{DTensor, Generator};
use shardwise_mesh::DeviceMesh;
use shardwise_tensor::{Call, Result, context, ensure, usage};

use super::data::Entry;
use super::index::{self, Position};
use super::saving::{Job, Saving};
use super::share::Offer;
use super::{Names, STEPS, keyed, value};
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
    pub fn write(self, folder: impl AsRef<Path>) -> Result<()> {
        let _call = Call::enter("Save::write");
        self.begin(folder.as_ref()).and_then(|(job, entries)| job.write(entries))
    }

    /// [`write`](Self::write) in the background. It returns once each rank has copied its share to the
    /// host, so the checkpoint has the values of now, however training goes on.
    ///
    /// ```
    /// # use shardwise_dtensor::DTensor;
    /// # use shardwise_mesh::{DeviceMesh, launch};
    /// # use shardwise_parallel::{Linear, Module, Optimizer, Save, Sgd, Weights};
    /// # let folder = tempfile::tempdir().unwrap();
    /// launch(2, |world| {
    ///     let mesh = DeviceMesh::new(&world, [("dp", 2)])?;
    ///     let model = Linear::new(Weights::random(&mesh, 0), 4, 4)?;
    ///     let saving = Save::new(&mesh).module("model", &model).start(&folder)?;
    ///     model.forward(&DTensor::ones([2, 4], &mesh, "S(0)")?)?.sum(..)?.backward()?;
    ///     Sgd::new(model.parameters(), 0.1).step()?;
    ///     saving.wait()
    /// })?;
    /// # Ok::<(), shardwise_tensor::Error>(())
    /// ```
    #[track_caller]
    pub fn start(self, folder: impl AsRef<Path>) -> Result<Saving> {
        let _call = Call::enter("Save::start");
        self.begin(folder.as_ref()).map(|(job, entries)| job.start(entries))
    }

    fn begin(self, path: &Path) -> Result<(Job, Vec<Entry>)> {
        let (mesh, kept) = (self.mesh.clone(), self.kept.clone());
        Job::begin(&mesh, path, || self.offer(), kept)
    }

    fn offer(mut self) -> Result<Offer> {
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
        let values = self.values.into_iter().map(|(name, value)| value.map(|value| (name, value)));
        Ok(Offer { tensors: self.tensors, values: values.try_collect()? })
    }
}
