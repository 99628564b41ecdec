//! What an optimizer keeps for one parameter: its formula's state, and the master value.

use std::collections::BTreeMap;

use std::sync::{Arc, Mutex};

use itertools::Itertools;
use shardwise_dtensor::DTensor;
use shardwise_dtensor::seam::{self, changes, computed, note_updated, origin_of, uses};
use shardwise_tensor::{Result, ensure};

use super::formula::{Declared, State};
use crate::{Param, lock};

/// The f32 value of a half-precision parameter, in which updates too small for it add up.
pub(crate) const MASTER: &str = "master";

pub(super) type Tensors = BTreeMap<&'static str, DTensor>;

#[derive(Debug)]
pub(super) struct Member {
    pub param: Param,
    pub lr_scale: Option<f64>,
    pub weight_decay: Option<f64>,
    kept: Arc<Kept>,
}

#[derive(Debug)]
struct Kept {
    param: Param,
    contents: Mutex<Contents>,
}

#[derive(Debug, Default)]
struct Contents {
    tensors: Tensors,
    /// Those of the tensors, while a replay has them.
    names: Vec<&'static str>,
    /// Those that an update leaves, which are more if a restore has left some out.
    declared: Vec<&'static str>,
    /// The parameter's revision that the master value is known to round to.
    revision: Option<u64>,
}

impl seam::State for Kept {
    fn settings(&self) -> Option<u64> {
        Some(self.is_in_step().into())
    }

    fn visit(&self, each: &mut dyn FnMut(&mut DTensor)) {
        lock(&self.contents).tensors.values_mut().for_each(each);
    }

    fn clear(&self) {
        let mut contents = lock(&self.contents);
        contents.names = std::mem::take(&mut contents.tensors).into_keys().collect();
    }

    /// The parameter has been set already, since a step stores that first.
    fn set(&self, tensors: Vec<DTensor>, settings: u64) {
        let mut contents = lock(&self.contents);
        let names = if tensors.len() == contents.names.len() {
            &contents.names
        } else {
            &contents.declared
        };
        contents.tensors = names.iter().copied().zip(tensors).collect();
        contents.revision = (settings != 0).then(|| self.param.revision());
    }
}

impl Kept {
    fn is_in_step(&self) -> bool {
        lock(&self.contents).revision == Some(self.param.revision())
    }
}

impl Member {
    pub fn new(param: Param) -> Self {
        let kept = Arc::new(Kept { param: param.clone(), contents: Mutex::default() });
        Self { param, lr_scale: None, weight_decay: None, kept }
    }

    pub fn has_master(&self) -> bool {
        self.param.dtype() != self.param.dtype().accumulator()
    }

    /// What a formula declares, and last the master value if there is one.
    pub fn declare(&self, mut states: Vec<State>) -> Result<Vec<Declared>> {
        let has_master = self.has_master();
        states.push(State::new(MASTER));
        let mut declared: Vec<_> = states.into_iter().map(|s| s.of(&self.param)).try_collect()?;
        ensure!(
            declared.iter().map(|state| state.name).all_unique(),
            "an optimizer's state needs different names, none of them {MASTER:?}"
        );
        declared.truncate(declared.len() - usize::from(!has_master));
        Ok(declared)
    }

    /// The tensor as the next update would find it.
    pub fn current(&self, state: &Declared) -> Result<DTensor> {
        uses(&self.kept);
        let tensor = lock(&self.kept.contents).tensors.get(state.name).cloned();
        let kept = tensor.as_ref().map(|tensor| {
            check(state, tensor)?;
            if Some(tensor.mesh()) != self.param.pipeline_mesh()
                || state.layout.mesh().coordinate().is_none()
            {
                return tensor.to_layout(&state.layout);
            }
            // It was made before the pipeline, when every stage had it.
            let piece = tensor.redistribute(state.layout.placements())?.local_tensor().clone();
            Ok(computed(piece, &state.layout, origin_of(tensor)))
        });
        match kept.transpose()? {
            Some(master) if state.name == MASTER => self.after_writes(master),
            Some(tensor) => Ok(tensor),
            None if state.name == MASTER => self.param.value()?.to_dtype(state.dtype),
            None => state.fresh(),
        }
    }

    /// An element that was changed from elsewhere has a new master value. The others keep theirs.
    fn after_writes(&self, master: DTensor) -> Result<DTensor> {
        if self.kept.is_in_step() {
            return Ok(master);
        }
        let value = self.param.value()?;
        let is_as_left = master.to_dtype(value.dtype())?.eq(&value)?;
        is_as_left.where_else(&master, value.to_dtype(master.dtype())?)
    }

    /// The tensors as they were left, whatever has happened to the parameter since.
    pub fn kept(&self) -> Tensors {
        uses(&self.kept);
        lock(&self.kept.contents).tensors.clone()
    }

    /// Keeps tensors from elsewhere.
    pub fn keep(&mut self, tensors: Tensors) {
        self.put(tensors, None);
    }

    fn put(&self, tensors: Tensors, revision: Option<u64>) {
        let _change = changes(&self.kept);
        let mut contents = lock(&self.kept.contents);
        if revision.is_some() {
            contents.declared = tensors.keys().copied().collect();
        }
        (contents.tensors, contents.revision) = (tensors, revision);
    }

    /// Stores the outcome of an update: the parameter's value, and a tensor for each of `declared`.
    pub fn store(
        &mut self,
        value: &DTensor,
        declared: &[Declared],
        tensors: Vec<DTensor>,
    ) -> Result<()> {
        uses(&self.kept);
        self.param.set_value(value)?;
        note_updated(self.param.identity(), value)?;
        self.put(
            declared.iter().map(|state| state.name).zip(tensors).collect(),
            Some(self.param.revision()),
        );
        Ok(())
    }
}

pub(super) fn check(state: &Declared, tensor: &DTensor) -> Result<()> {
    let (name, shape, dtype) = (state.name, state.layout.shape(), state.dtype);
    ensure!(
        tensor.shape() == shape && tensor.dtype() == dtype,
        "the optimizer's {name} must be {dtype}{shape:?}, not {tensor:?}"
    );
    Ok(())
}
