//! Which keys each query of an attention sees.

use shardwise_tensor::{Binary, Call, DType, Result, Tensor, ensure};
use smallvec::smallvec;

use crate::DTensor;
use crate::layout::{Dim, Layout};
use crate::origin::Origin;

/// Which keys each query of [`attention`](DTensor::attention) sees: one range of them. A query that
/// sees none gives zeros.
///
/// Start from [`Mask::None`] or [`Mask::Causal`], and narrow it. A mask takes two numbers a query,
/// never a matrix, and the kernels skip the keys that it hides.
///
/// ```
/// # use shardwise_dtensor::{DTensor, Mask};
/// # use shardwise_mesh::{DeviceMesh, World};
/// # let mesh = DeviceMesh::new(&World::solo(), [("tp", 1)])?;
/// let documents = DTensor::from_vec(vec![0_i64, 0, 0, 1, 1], [1, 5], &mesh, "R")?;
/// let mask = Mask::Causal.window(2).documents(&documents)?;
///
/// let zeros = DTensor::zeros([1, 1, 5, 1], &mesh, "R")?; // every score is the same
/// let values = DTensor::from_vec(vec![0_f32, 2., 4., 6., 8.], [1, 1, 5, 1], &mesh, "R")?;
/// let means = zeros.attention(&zeros, &values, &mask)?;
/// assert_eq!(means.to_vec::<f32>()?, [0., 1., 3., 6., 7.]);
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Mask {
    causal: bool,
    window: Option<usize>,
    past: usize,
    /// Further bounds, as `I64` of shape `[batch or 1, queries or 1]`.
    starts: Option<DTensor>,
    ends: Option<DTensor>,
    /// Whether they take query `i` for key `i`.
    has_documents: bool,
}

#[expect(non_upper_case_globals, reason = "they read as the plain cases of an enum")]
impl Mask {
    /// Every query sees every key.
    pub const None: Self = Self::new(false);
    /// Query `i` sees keys `0..=i`.
    pub const Causal: Self = Self::new(true);

    const fn new(causal: bool) -> Self {
        Self { causal, window: None, past: 0, starts: None, ends: None, has_documents: false }
    }

    /// The first `past` keys come from a cache, so query `i` stands at key `past + i`.
    pub fn after(self, past: usize) -> Self {
        Self { past, ..self }
    }

    /// A query sees only keys that are fewer than `size` positions from it. Under
    /// [`Causal`](Self::Causal) those are the last `size`, its own included.
    pub fn window(self, size: usize) -> Self {
        Self { window: Some(self.window.map_or(size, |other| other.min(size))), ..self }
    }

    /// Row `b` of the batch has `lengths[b]` keys, and padding after them.
    #[track_caller]
    pub fn lengths(self, lengths: &DTensor) -> Result<Self> {
        let _call = Call::enter("Mask::lengths");
        let ends = integers("lengths", lengths, 1, "[batch]")?.unsqueeze(1)?;
        Ok(Self { ends: tighter(self.ends, ends, Binary::Minimum)?, ..self })
    }

    /// Each run of equal neighbours in `ids`, `[batch, positions]`, is a document, whose queries
    /// see only its own keys. There must be one query and one key for each position.
    #[track_caller]
    pub fn documents(self, ids: &DTensor) -> Result<Self> {
        let _call = Call::enter("Mask::documents");
        let ids = integers("document ids", ids, 2, "[batch, positions]")?;
        let ids = ids.implied(&ids.layout().reduced().with_whole(1))?;
        let [starts, ends] = runs(ids.local_tensor())?
            .map(|bounds| DTensor::new(bounds, ids.layout().clone()).with_origin(*ids.origin()));
        Self { has_documents: true, ..self }.ranges(&starts, &ends)
    }

    /// Query `i` of row `b` sees only keys in `starts[b, i]..ends[b, i]`. Both are integers that
    /// broadcast to `[batch, queries]`, and may lie beyond the keys.
    #[track_caller]
    pub fn ranges(self, starts: &DTensor, ends: &DTensor) -> Result<Self> {
        let _call = Call::enter("Mask::ranges");
        let checked = |what, bounds| integers(what, bounds, 2, "[batch or 1, queries or 1]");
        Ok(Self {
            starts: tighter(self.starts, checked("starts", starts)?, Binary::Maximum)?,
            ends: tighter(self.ends, checked("ends", ends)?, Binary::Minimum)?,
            ..self
        })
    }

    /// The starts and the ends for this rank's piece of `queries`, which meet `keys` keys.
    pub(super) fn bounds(&self, queries: &DTensor, keys: usize) -> Result<[Option<Tensor>; 2]> {
        let ([batch, _, count, _], layout) = (queries.sizes()?, queries.layout());
        ensure!(
            !self.has_documents || (self.past, keys) == (0, count) && self.covers(count),
            "a mask of documents needs a query and a key for each of its positions, not {count} \
             queries and {keys} keys, of which {} come before them",
            self.past
        );
        let own_piece = |bounds: &DTensor| {
            DTensor::check_same_mesh("attention", &[queries, bounds])?;
            let [rows, columns] = bounds.sizes()?;
            ensure!(
                [1, batch].contains(&rows) && [1, count].contains(&columns),
                "the mask is for {rows} rows of {columns} queries, and doesn't fit {}",
                queries.summary()
            );
            let like = |dim: usize, size| match size {
                1 => Dim::whole(1),
                _ => layout.dims()[dim].clone(),
            };
            let cut = layout.with_dims(smallvec![like(0, rows), like(2, columns)]);
            Ok(bounds.implied(&cut)?.local_tensor().clone())
        };
        let both = |given: &Option<DTensor>, offset: Option<i128>, join| {
            let given = given.as_ref().map(own_piece).transpose()?;
            let band = offset.map(|offset| shifted_positions(layout, offset)).transpose()?;
            match (given, band) {
                (Some(given), Some(band)) => given.binary(join, &band).map(Some),
                (given, band) => Ok(given.or(band)),
            }
        };
        let (past, window) = (self.past as i128, self.window.map(|size| size as i128));
        let ahead = if self.causal { Some(1) } else { window };
        Ok([
            both(&self.starts, window.map(|size| past + 1 - size), Binary::Maximum)?,
            both(&self.ends, ahead.map(|ahead| past + ahead), Binary::Minimum)?,
        ])
    }

    /// `result`, as a tensor that depends on this mask.
    pub(super) fn mark(&self, result: DTensor) -> DTensor {
        let own = result.origin().with((self.causal, self.window, self.past));
        let bounds = self.starts.iter().chain(&self.ends).map(DTensor::origin);
        result.with_origin(bounds.fold(own, Origin::and))
    }

    fn covers(&self, queries: usize) -> bool {
        self.ends.as_ref().is_some_and(|ends| ends.shape()[1] == queries)
    }
}

/// The position of each of this rank's queries, plus `offset`.
fn shifted_positions(queries: &Layout, offset: i128) -> Result<Tensor> {
    // Far beyond any number of keys, and far from overflow.
    let offset = offset.clamp(-1 << 62, 1 << 62) as i64;
    let line = queries.with_dims(smallvec![queries.dims()[2].clone()]);
    let positions = DTensor::of_pieces(&line, DType::I64, |held| {
        let shifted = held[0].iter().cloned().flatten().map(|position| position as i64 + offset);
        Tensor::from_vec(shifted.collect(), &line.piece_shape())
    })?;
    Ok(positions.local_tensor().clone())
}

fn integers(what: &str, x: &DTensor, ndim: usize, shape: &str) -> Result<DTensor> {
    ensure!(
        x.ndim() == ndim && !x.dtype().is_float() && x.dtype() != DType::Bool,
        "a mask's {what} must be integers of shape {shape}, not {}",
        x.summary()
    );
    x.implied_reduced()?.to_dtype(DType::I64)
}

fn tighter(old: Option<DTensor>, new: DTensor, join: Binary) -> Result<Option<DTensor>> {
    match old {
        Some(old) => old.binary(join, new.into()).map(Some),
        None => Ok(Some(new)),
    }
}

/// Where the run of equal neighbours that each element is in starts and ends, along dim 1.
fn runs(ids: &Tensor) -> Result<[Tensor; 2]> {
    let (shape, len) = (ids.shape(), ids.shape()[1]);
    let before = [&ids.narrow(1, 0, len.min(1))?, &ids.narrow(1, 0, len.saturating_sub(1))?];
    let changes = ids.binary(Binary::Ne, &Tensor::cat(&before, 1)?)?;
    let run = changes.to_dtype(DType::I64)?.cumsum(1, false)?;
    let constant = |value: i64| Tensor::full(&[], value, DType::I64, ids.device())?.expand(shape);
    let sizes = constant(0)?.scatter_add(1, &run, &constant(1)?)?;
    let ends = sizes.cumsum(1, false)?.gather(1, &run)?;
    Ok([ends.binary(Binary::Sub, &sizes.gather(1, &run)?)?, ends])
}
