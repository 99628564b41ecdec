//! Where parameters come from: a seed, or safetensors files.

use std::collections::HashMap;
use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use itertools::Itertools;
use shardwise_dtensor::{Generator, Layout, Placement};
use shardwise_mesh::DeviceMesh;
use shardwise_tensor::seam::fused::RandomKey;
use shardwise_tensor::{Call, DType, Result, ensure};

use crate::param::WeakParam;
use crate::pattern::join;
use crate::source::{Entry, Files, Init, Source, fingerprint};
use crate::{Param, lock};

/// A source of parameters, at some path within a model. It prints as that path.
///
/// A parameter's name and shape are checked when it is made, but its values wait for its first
/// use. By then it has its layout, so each rank reads or draws only its own piece.
///
/// ```
/// # use shardwise_mesh::{DeviceMesh, World};
/// # use shardwise_parallel::{Init, Weights};
/// # let mesh = DeviceMesh::new(&World::solo(), [("tp", 1)])?;
/// let block = Weights::random(&mesh, 0).at("layers").at(3);
/// let gain = block.param("gain", [8], Init::Ones)?;
/// assert_eq!(gain.name(), "layers.3.gain");
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone)]
pub struct Weights {
    origin: Origin,
    mesh: DeviceMesh,
    path: String,
    dtype: DType,
    rename: Option<Rename>,
    transposed: bool,
}

type Rename = Arc<dyn Fn(&str) -> String + Send + Sync>;

#[derive(Clone)]
enum Origin {
    Random {
        /// A failure to agree on it is reported by the first parameter.
        seed: Result<u64>,
        /// The parameters that have random values, by path.
        drawn: Arc<Mutex<HashMap<String, WeakParam>>>,
    },
    Files(Arc<Files>),
}

impl Weights {
    /// Fresh parameters, whose values depend on the seed and their path alone. All ranks of the
    /// mesh must call it, and they take the first one's seed.
    ///
    /// So it is an error to draw at a path whose parameter is still alive. For a second model with
    /// the same values, call this again.
    #[track_caller]
    pub fn random(mesh: &DeviceMesh, seed: u64) -> Self {
        let _call = Call::enter("Weights::random");
        let seed = Generator::new(mesh, seed).map(|agreed| agreed.seed());
        Self::new(mesh, Origin::Random { seed, drawn: Arc::default() })
    }

    /// The entries of safetensors files. Only the headers are read now, and a file that is
    /// malformed or truncated is an error. The files of a PyTorch distributed checkpoint each have
    /// a rank's parts of the entries, and count as the whole that those make up.
    #[track_caller]
    pub fn safetensors(
        mesh: &DeviceMesh,
        files: impl IntoIterator<Item = impl AsRef<Path>>,
    ) -> Result<Self> {
        let _call = Call::enter("Weights::safetensors");
        Ok(Self::new(mesh, Origin::Files(Arc::new(Files::open(files)?))))
    }

    fn new(mesh: &DeviceMesh, origin: Origin) -> Self {
        let (mesh, path) = (mesh.clone(), String::new());
        Self { origin, mesh, path, dtype: DType::F32, rename: None, transposed: false }
    }

    /// The weights of a child module.
    #[must_use]
    pub fn at(&self, name: impl fmt::Display) -> Self {
        Self { path: join(&self.path, name), ..self.clone() }
    }

    /// Parameters are of `dtype` rather than f32. Stored values are converted.
    #[must_use]
    pub fn dtype(&self, dtype: DType) -> Self {
        Self { dtype, ..self.clone() }
    }

    /// Files store each parameter under the name that `rename` gives for its whole path. An
    /// earlier renaming applies to the result.
    #[must_use]
    pub fn renamed(&self, rename: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        let rename: Rename = match self.rename.clone() {
            Some(earlier) => Arc::new(move |path| earlier(&rename(path))),
            None => Arc::new(rename),
        };
        Self { rename: Some(rename), ..self.clone() }
    }

    /// Files store the matrices under this path as `[in, out]`, as GPT-2's do.
    #[must_use]
    pub fn transposed(&self) -> Self {
        Self { transposed: true, ..self.clone() }
    }

    /// The mesh that parameters lie on.
    pub fn mesh(&self) -> &DeviceMesh {
        &self.mesh
    }

    /// Whether the files have the parameter `name` under this path. Random weights store nothing.
    pub fn contains(&self, name: impl fmt::Display) -> bool {
        self.entry(name).is_some()
    }

    /// The dtype in which the files have the parameter `name` under this path.
    pub fn stored_dtype(&self, name: impl fmt::Display) -> Option<DType> {
        self.entry(name)?.dtype().ok()
    }

    /// Whether the files have the same dtype, shape and bytes for two parameters under this path.
    pub fn stores_alike(&self, a: impl fmt::Display, b: impl fmt::Display) -> Result<bool> {
        self.entry(a).zip(self.entry(b)).map_or(Ok(false), |(a, b)| a.is_like(b))
    }

    /// The names of all entries as the files spell them, in order.
    pub fn names(&self) -> Vec<String> {
        match &self.origin {
            Origin::Files(files) => files.names().map(str::to_owned).collect(),
            Origin::Random { .. } => Vec::new(),
        }
    }

    /// The parameter `name` under this path, replicated until it is placed. Files must have it in
    /// this shape; random weights start from `init`.
    #[track_caller]
    pub fn param(
        &self,
        name: impl fmt::Display,
        shape: impl AsRef<[usize]>,
        init: Init,
    ) -> Result<Param> {
        let _call = Call::enter("Weights::param");
        self.make(join(&self.path, name), shape.as_ref(), init, true)
    }

    /// [`param`](Self::param) for a [non-trainable](Param::non_trainable) one, such as a running mean.
    /// It is of `dtype`, whatever that of these weights is.
    #[track_caller]
    pub fn non_trainable(
        &self,
        name: impl fmt::Display,
        shape: impl AsRef<[usize]>,
        dtype: DType,
        init: Init,
    ) -> Result<Param> {
        let _call = Call::enter("Weights::non_trainable");
        self.dtype(dtype).make(join(&self.path, name), shape.as_ref(), init, false)
    }

    fn make(&self, path: String, shape: &[usize], init: Init, is_trainable: bool) -> Result<Param> {
        let layout = Layout::new(shape, &self.mesh, Placement::Replicate)?;
        let unread =
            |source| Param::unread(&path, source, layout.clone(), self.dtype, is_trainable);
        match &self.origin {
            Origin::Random { seed, drawn } => {
                let key = RandomKey { seed: seed.clone()?, stream: fingerprint(path.bytes()) };
                let source = Source::fresh(init, key, self.dtype).map_err(|e| e.about(&path))?;
                if matches!(source, Source::Constant(_)) {
                    return Ok(unread(source));
                }
                let mut drawn = lock(drawn);
                ensure!(
                    drawn.get(&path).and_then(WeakParam::upgrade).is_none(),
                    "{path:?} has been drawn from these weights already, and would get the same \
                     random values again; give each layer its own path with `weights.at(name)`, tie \
                     them by sharing one Param, or call `Weights::random` again for a second model"
                );
                let param = unread(source);
                drawn.insert(path, param.downgrade());
                Ok(param)
            }
            Origin::Files(files) => {
                let transposed = self.transposed && layout.shape().len() == 2;
                let entry = files.find(&self.stored_name(&path))?;
                entry.check(layout.shape(), self.dtype, transposed)?;
                Ok(unread(Source::Stored { entry: entry.clone(), transposed }))
            }
        }
    }

    /// [`param`](Self::param) for one that files may store in slices along dim 0, each under the
    /// name that `slice` gives for its index, or else `packed` with others.
    pub(crate) fn stack(
        &self,
        name: &str,
        slice: impl Fn(usize) -> String,
        packed: Packed,
        shape: [usize; 3],
        init: Init,
    ) -> Result<Param> {
        let files = match &self.origin {
            Origin::Files(files) if !self.contains(name) => files,
            _ => return self.param(name, shape, init),
        };
        let layout = Layout::new(shape, &self.mesh, Placement::Replicate)?;
        let source = if let Some(entry) = self.entry(packed.name) {
            ensure!(!self.transposed, "{:?} can't be read transposed", packed.name);
            let [stacked, rows, columns] = shape;
            entry.check(
                &[stacked, rows.saturating_mul(packed.count), columns],
                self.dtype,
                false,
            )?;
            Source::Rows { entry: entry.clone(), first: packed.index * rows }
        } else {
            let entry = |index| {
                let entry = files.find(&self.stored_name(&join(&self.path, slice(index))))?;
                entry.check(&shape[1..], self.dtype, self.transposed).map(|()| entry.clone())
            };
            let entries = (0..shape[0]).map(entry).try_collect()?;
            Source::Slices { entries, transposed: self.transposed }
        };
        Ok(Param::unread(&join(&self.path, name), source, layout, self.dtype, true))
    }

    fn stored_name(&self, path: &str) -> String {
        self.rename.as_ref().map_or_else(|| path.to_owned(), |rename| rename(path))
    }

    fn entry(&self, name: impl fmt::Display) -> Option<&Arc<Entry>> {
        match &self.origin {
            Origin::Files(files) => files.get(&self.stored_name(&join(&self.path, name))),
            Origin::Random { .. } => None,
        }
    }
}

impl fmt::Display for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.path)
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Weights({:?} as {} on {})", self.path, self.dtype, self.mesh)
    }
}

/// The `index`-th of `count` stacks of one shape that the entry `name` joins along dim 1.
pub(crate) struct Packed {
    pub name: &'static str,
    pub index: usize,
    pub count: usize,
}
