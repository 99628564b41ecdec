//! Named axes and their sizes, with no ranks behind them.

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;
use shardwise_tensor::{Error, Result, ensure, usage};

use crate::members::MAX_RANKS;

/// The most axes that a mesh can have.
pub const MAX_AXES: usize = 8;

/// The axes of a mesh, written `dp=2,tp=4`. The last axis varies fastest.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct MeshShape {
    pub(super) names: Vec<String>,
    pub(super) sizes: Vec<usize>,
}

impl MeshShape {
    /// Checks that names are usable and different, and that sizes are positive and within limits.
    pub fn new(axes: impl IntoIterator<Item = (impl Into<String>, usize)>) -> Result<Self> {
        let mut shape = Self { names: Vec::new(), sizes: Vec::new() };
        for (name, size) in axes {
            let name: String = name.into();
            ensure!(shape.names.len() < MAX_AXES, "a mesh has at most {MAX_AXES} axes");
            ensure!(
                !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c)),
                "{name:?} cannot name a mesh axis: use letters, digits, '_', '-' and '.'"
            );
            ensure!(!shape.names.contains(&name), "mesh axis {name:?} is repeated");
            ensure!(size > 0, "mesh axis {name:?} has size 0; it needs at least 1");
            ensure!(
                shape.size().saturating_mul(size) <= MAX_RANKS,
                "mesh axis {name}={size} takes the mesh past the limit of {MAX_RANKS} ranks"
            );
            shape.names.push(name);
            shape.sizes.push(size);
        }
        Ok(shape)
    }

    /// The axes' names.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// The axes' sizes.
    pub fn sizes(&self) -> &[usize] {
        &self.sizes
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.sizes.iter().product()
    }

    /// The position of the axis called `name`. The error suggests the nearest name.
    pub fn axis(&self, name: &str) -> Result<usize> {
        self.names.iter().position(|axis| axis == name).ok_or_else(|| {
            let distance = |axis: &&String| strsim::damerau_levenshtein(axis, &name.to_lowercase());
            match self.names.iter().min_by_key(distance) {
                Some(near) => usage!("mesh {self} has no axis {name:?}; did you mean {near:?}?"),
                None => usage!("this mesh has no axes, so none is called {name:?}"),
            }
        })
    }
}

impl FromStr for MeshShape {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let axis = |part: &str| {
            let (name, size) = part.split_once('=')?;
            Some((name.trim().to_owned(), size.trim().parse().ok()?))
        };
        let bad = |part: &str| {
            usage!("mesh axis {:?} is not name=size; write a mesh like \"dp=2,tp=4\"", part.trim())
        };
        let axes = text.split(',').map(|part| axis(part).ok_or_else(|| bad(part)));
        Self::new(axes.collect::<Result<Vec<_>>>()?)
    }
}

impl fmt::Display for MeshShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.into_iter().map(|(name, size)| format!("{name}={size}")).join(","))
    }
}

impl IntoIterator for MeshShape {
    type Item = (String, usize);
    type IntoIter = std::iter::Zip<std::vec::IntoIter<String>, std::vec::IntoIter<usize>>;

    fn into_iter(self) -> Self::IntoIter {
        self.names.into_iter().zip(self.sizes)
    }
}

impl IntoIterator for &MeshShape {
    type Item = (String, usize);
    type IntoIter = <MeshShape as IntoIterator>::IntoIter;

    fn into_iter(self) -> Self::IntoIter {
        self.clone().into_iter()
    }
}
