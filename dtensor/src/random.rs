//! Random numbers that are a function of (seed, stream, global index), and so of no layout.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use shardwise_mesh::seam::{fingerprint, rank_of};
use shardwise_mesh::{DeviceMesh, World};
use shardwise_tensor::context::{self, Rank};
use shardwise_tensor::seam::fused::{self, Draw, RandomKey};
use shardwise_tensor::{Call, DType, Distribution, Result, Tensor, ensure};

use crate::local::piece_being_mapped;
use crate::origin::Origin;
use crate::{DTensor, Layout, Placement, Placements, distribute_tensor, lock};

/// A source of random tensors. Each draw takes the next stream, and gives the same numbers, bit
/// for bit, on any mesh and in any layout. Clones share their position, but ranks never do.
///
/// Draws for a rank's own pieces, as in [`local_map`](crate::local_map), come from streams of their
/// own. They differ from piece to piece, and however many a rank makes, the others stay as they were.
///
/// ```
/// # use shardwise_dtensor::{DTensor, Generator};
/// # use shardwise_mesh::{DeviceMesh, launch};
/// launch(3, |world| {
///     let mesh = DeviceMesh::new(&world, [("tp", 3)])?;
///     let cut = DTensor::randn([5], &mesh, "S(0)", &Generator::new(&mesh, 7)?)?;
///     let whole = DTensor::randn([5], &mesh, "R", &Generator::new(&mesh, 7)?)?;
///     assert_eq!(cut.to_vec::<f32>()?, whole.to_vec::<f32>()?);
///     Ok(())
/// })?;
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Generator {
    seed: u64,
    /// Whether it was made for a mesh with axes. That is not known of one that was resumed.
    is_for_many: Option<bool>,
    positions: Arc<Mutex<Positions>>,
}

/// The streams that the next draws will take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Position {
    shared: u64,
    own: u64,
}

/// Where each rank of a world stands. Threads may share a generator, where processes would each have one.
#[derive(Debug, Default)]
struct Positions {
    start: Position,
    ranks: usize,
    by_rank: HashMap<usize, (Weak<Rank>, Position)>,
}

impl Positions {
    /// A world takes over where the one before it left off.
    fn of(&mut self, world: &World) -> &mut Position {
        let (rank, known) = (Arc::downgrade(rank_of(world)), self.by_rank.get(&world.rank()));
        if self.ranks != world.size() || known.is_some_and(|(known, _)| !known.ptr_eq(&rank)) {
            *self = Self { start: self.furthest(), ranks: world.size(), by_rank: HashMap::new() };
        }
        &mut self.by_rank.entry(world.rank()).or_insert((rank, self.start)).1
    }

    fn furthest(&self) -> Position {
        self.by_rank.values().map(|(_, position)| *position).fold(self.start, Position::max)
    }

    /// That of this thread's rank, if it has drawn.
    fn current(&self) -> Position {
        let rank = context::rank().as_ref().map_or_else(Weak::new, Arc::downgrade);
        let mine = self.by_rank.values().find(|(known, _)| known.ptr_eq(&rank));
        mine.map_or_else(|| self.furthest(), |(_, position)| *position)
    }
}

impl Generator {
    /// A generator with the seed that the mesh's first rank gives, so that replicas agree even if
    /// each rank seeds from its clock. All ranks of the mesh must call it.
    #[track_caller]
    pub fn new(mesh: &DeviceMesh, seed: u64) -> Result<Self> {
        let _call = Call::enter("Generator::new");
        let mine = Tensor::from_vec(vec![seed.cast_signed()], &[1])?;
        let agreed = distribute_tensor(&mine, mesh, Placement::Replicate)?;
        let agreed = if agreed.local_tensor().is_meta() { mine } else { agreed.full_tensor()? };
        let generator = Self::resume(agreed.to_vec::<i64>()?[0].cast_unsigned(), 0);
        Ok(Self { is_for_many: Some(!mesh.sizes().is_empty()), ..generator })
    }

    /// A generator at a known position, such as a checkpoint's. It does not communicate, so all
    /// ranks must give the same numbers.
    pub fn resume(seed: u64, stream: u64) -> Self {
        let positions =
            Positions { start: Position { shared: stream, own: 0 }, ..Positions::default() };
        Self { seed, is_for_many: None, positions: Arc::new(positions.into()) }
    }

    /// A generator like this one, at a known [`own_stream`](Self::own_stream).
    #[must_use]
    pub fn with_own_stream(self, own: u64) -> Self {
        let positions =
            Positions { start: Position { shared: self.stream(), own }, ..Positions::default() };
        Self { is_for_many: Some(true), positions: Arc::new(positions.into()), ..self }
    }

    /// The seed.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// The stream that the next draw will take.
    pub fn stream(&self) -> u64 {
        lock(&self.positions).current().shared
    }

    /// The stream that the next draw for this rank's own pieces will take.
    pub fn own_stream(&self) -> u64 {
        lock(&self.positions).current().own
    }

    /// Draws a tensor in `layout`.
    #[track_caller]
    pub fn sample(
        &self,
        distribution: Distribution,
        layout: &Layout,
        dtype: DType,
    ) -> Result<DTensor> {
        let _call = Call::enter("sample");
        draw(self.next(layout.mesh(), None), distribution, layout, dtype)
    }

    /// The key of the next draw on `mesh`, for a tensor that may have come from a `piece` of another.
    fn next(&self, mesh: &DeviceMesh, piece: Option<u32>) -> RandomKey {
        let is_own_mesh = mesh.sizes().is_empty() && self.is_for_many != Some(false);
        // Ranks are counted from the other end, so that none has the numbers of a piece.
        let rank = || self.is_for_many.map(|_| !(mesh.world().rank() as u32));
        let owner = is_own_mesh.then(|| piece.or_else(piece_being_mapped).or_else(rank)).flatten();
        let mut positions = lock(&self.positions);
        let Position { shared, own } = positions.of(mesh.world());
        let (stream, salt) = owner.map_or((shared, 0), |owner| (own, u64::from(owner) + 1));
        let seed = self.seed ^ salt.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        RandomKey { seed, stream: std::mem::replace(stream, stream.wrapping_add(1)) }
    }
}

/// The tensor in `layout` that `key` stands for.
pub fn draw(
    key: RandomKey,
    distribution: Distribution,
    layout: &Layout,
    dtype: DType,
) -> Result<DTensor> {
    let origin = Origin::of_whole(
        layout.mesh(),
        "random numbers (another seed, or more or fewer draws)",
        || Ok(fingerprint((key.seed, key.stream))),
    )?;
    let drawn = DTensor::of_pieces(layout, dtype, |held| {
        let offsets = |(dim, runs): (usize, &Vec<Range<usize>>)| {
            let stride: usize = layout.shape()[dim + 1..].iter().product();
            runs.iter().flat_map(Range::clone).map(|index| (index * stride) as u64).collect()
        };
        let offsets: Vec<Vec<u64>> = held.iter().enumerate().map(offsets).collect();
        fused::random(Draw { distribution, key, offsets }, dtype, layout.device())
    })?;
    Ok(drawn.with_origin(origin))
}

const UNIT: Distribution = Distribution::Uniform { low: 0.0, high: 1.0 };

impl DTensor {
    /// An f32 tensor, uniform in `[0, 1)`.
    #[track_caller]
    pub fn rand(
        shape: impl AsRef<[usize]>,
        mesh: &DeviceMesh,
        placements: impl Placements,
        generator: &Generator,
    ) -> Result<DTensor> {
        let _call = Call::enter("rand");
        generator.sample(UNIT, &Layout::new(shape, mesh, placements)?, DType::F32)
    }

    /// An f32 tensor, normal with mean 0 and variance 1.
    #[track_caller]
    pub fn randn(
        shape: impl AsRef<[usize]>,
        mesh: &DeviceMesh,
        placements: impl Placements,
        generator: &Generator,
    ) -> Result<DTensor> {
        let _call = Call::enter("randn");
        let normal = Distribution::Normal { mean: 0.0, std: 1.0 };
        generator.sample(normal, &Layout::new(shape, mesh, placements)?, DType::F32)
    }

    /// Zeroes each element with probability `p`, and scales the others by `1 / (1 - p)`.
    #[track_caller]
    pub fn dropout(&self, p: f64, generator: &Generator) -> Result<DTensor> {
        let _call = Call::enter("dropout");
        ensure!((0.0..=1.0).contains(&p), "dropout needs a probability from 0 to 1, not {p}");
        if p == 0.0 {
            return Ok(self.unchanged());
        }
        let (layout, key) =
            (self.layout().reduced(), generator.next(self.mesh(), self.origin().piece));
        let dropped = draw(key, UNIT, &layout, DType::F32)?.lt(p)?;
        self.masked_fill(&dropped, 0.0)?.mul(if p < 1.0 { 1.0 / (1.0 - p) } else { 0.0 })
    }
}
