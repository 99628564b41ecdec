//! Random numbers that are a function of (seed, stream, global index), and so of no layout.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use shardwise_mesh::seam::{fingerprint, rank_of};
use shardwise_mesh::{DeviceMesh, World};
use shardwise_tensor::context::{self, Rank};
use shardwise_tensor::seam::fused::{self, Draw, RandomKey};
use shardwise_tensor::{Call, DType, Distribution, Result, Scalar, Tensor, ensure, usage};

use crate::local::piece_being_mapped;
use crate::origin::{Origin, Owner};
use crate::rows::{Run, Window};
use crate::state::{Number, at_start, spoil_recording};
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
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Position {
    shared: u64,
    /// For each kind of piece, so that replicas stay in step whatever else a rank draws.
    own: BTreeMap<u64, u64>,
}

impl Position {
    fn stream(&mut self, owner: Option<Owner>) -> &mut u64 {
        owner.map_or(&mut self.shared, |owner| self.own.entry(owner.0).or_default())
    }
}

/// One of a generator's counts, as a replay finds and advances it.
struct Stream {
    positions: Weak<Mutex<Positions>>,
    world: World,
    owner: Option<Owner>,
}

impl Number for Stream {
    fn get(&self) -> Option<Scalar> {
        Some(
            lock(&*self.positions.upgrade()?)
                .of(&self.world)
                .stream(self.owner)
                .cast_signed()
                .into(),
        )
    }

    fn advance(&self, by: i64) {
        let Some(positions) = self.positions.upgrade() else { return };
        let mut positions = lock(&positions);
        let stream = positions.of(&self.world).stream(self.owner);
        *stream = stream.wrapping_add_signed(by);
    }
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
        &mut self.by_rank.entry(world.rank()).or_insert((rank, self.start.clone())).1
    }

    fn furthest(&self) -> Position {
        self.by_rank.values().map(|(_, position)| position).fold(&self.start, Ord::max).clone()
    }

    /// That of this thread's rank, if it has drawn.
    fn current(&self) -> Position {
        let rank = context::rank().as_ref().map_or_else(Weak::new, Arc::downgrade);
        let mine = self.by_rank.values().find(|(known, _)| known.ptr_eq(&rank));
        mine.map_or_else(|| self.furthest(), |(_, position)| position.clone())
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
        let positions = Positions {
            start: Position { shared: stream, own: BTreeMap::new() },
            ..Positions::default()
        };
        Self { seed, is_for_many: None, positions: Arc::new(positions.into()) }
    }

    /// The seed.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// The stream that the next draw will take.
    pub fn stream(&self) -> u64 {
        spoil_recording("the host read a generator's position");
        lock(&self.positions).current().shared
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
        self.draw_next(distribution, layout, dtype, &Origin::default())
    }

    /// The next draw, for a tensor of this `origin`.
    fn draw_next(
        &self,
        distribution: Distribution,
        layout: &Layout,
        dtype: DType,
        origin: &Origin,
    ) -> Result<DTensor> {
        let (owner, world) =
            (self.owner(layout.mesh(), origin.owner), layout.mesh().world().clone());
        let id = (Arc::as_ptr(&self.positions).addr(), owner.map_or(0, |owner| owner.0 + 1));
        let stream =
            || Stream { positions: Arc::downgrade(&self.positions), world: world.clone(), owner };
        let first = at_start(id, owner.is_none().then_some(layout.mesh()), stream)?;
        let key = self.next(&world, owner);
        let Some(run) = Run::current(&world).filter(|_| owner.is_none()) else {
            return draw_part(
                (key, first),
                distribution,
                layout,
                dtype,
                &Window::all(layout.shape()),
            );
        };
        let positions = self.positions.clone();
        let seek = move |stream| std::mem::replace(&mut lock(&positions).of(&world).shared, stream);
        run.rewind(Arc::as_ptr(&self.positions).addr(), key.stream, Box::new(seek));
        let drawn = draw_part(
            (key, first),
            distribution,
            layout,
            dtype,
            &run.window(layout.shape(), origin.rows)?,
        )?;
        let origin = drawn.origin().having(origin.rows);
        Ok(drawn.with_origin(origin))
    }

    fn next(&self, world: &World, owner: Option<Owner>) -> RandomKey {
        let mut positions = lock(&self.positions);
        let (stream, salt) =
            (positions.of(world).stream(owner), owner.map_or(0, |owner| owner.0 + 1));
        let seed = self.seed ^ salt.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        RandomKey { seed, stream: std::mem::replace(stream, stream.wrapping_add(1)) }
    }

    /// Whose streams a draw takes, unless it takes those that all ranks share.
    fn owner(&self, mesh: &DeviceMesh, piece: Option<Owner>) -> Option<Owner> {
        if !mesh.sizes().is_empty() || self.is_for_many == Some(false) {
            return None;
        }
        let known = piece.filter(|&piece| piece != Owner::THIS_RANK);
        let is_from_host = piece.is_none_or(|piece| piece.0 & Owner::THIS_RANK.0 != 0);
        let rank = Owner(Owner::THIS_RANK.0 | mesh.world().rank() as u64);
        match piece_being_mapped() {
            // What a map takes from the host is the same for the replicas of its output.
            Some(mapped) => {
                Owner::join(Some(mapped), known.map(|it| Owner(it.0 & !Owner::THIS_RANK.0)))
            }
            None if is_from_host => (known.is_some() || self.is_for_many.is_some()).then_some(rank),
            None => known,
        }
    }
}

/// How many draws `generator` has made for each kind of piece, unless it makes no such draws.
pub fn own_streams(generator: &Generator) -> Option<BTreeMap<u64, u64>> {
    let own = lock(&generator.positions).current().own;
    (generator.is_for_many == Some(true) || !own.is_empty()).then_some(own)
}

/// `generator`, as one that has made these draws.
pub fn with_own_streams(generator: Generator, own: BTreeMap<u64, u64>) -> Generator {
    let start = Position { shared: generator.stream(), own };
    let positions = Arc::new(Positions { start, ..Positions::default() }.into());
    Generator { is_for_many: Some(true), positions, ..generator }
}

/// The tensor in `layout` that `key` stands for.
pub fn draw(
    key: RandomKey,
    distribution: Distribution,
    layout: &Layout,
    dtype: DType,
) -> Result<DTensor> {
    draw_part((key, None), distribution, layout, dtype, &Window::all(layout.shape()))
}

/// The `window` of the tensor that `key` stands for. A step that is being recorded has the `first` stream
/// that it took, and counts from there.
fn draw_part(
    (key, first): (RandomKey, Option<(Scalar, Tensor)>),
    distribution: Distribution,
    layout: &Layout,
    dtype: DType,
    window: &Window,
) -> Result<DTensor> {
    let origin = Origin::of_whole(
        layout.mesh(),
        "random numbers (another seed, or more or fewer draws)",
        || Ok(fingerprint((key.seed, key.stream, format!("{distribution:?}")))),
    )?;
    let drawn = DTensor::of_pieces(layout, dtype, |held| {
        let offsets = |(dim, runs): (usize, &Vec<Range<usize>>)| {
            let stride: usize = window.whole[dim + 1..].iter().product();
            runs.iter()
                .flat_map(Range::clone)
                .map(|index| (window.index(dim, index) * stride) as u64)
                .collect()
        };
        let offsets: Vec<Vec<u64>> = held.iter().enumerate().map(offsets).collect();
        let Some((first, streams)) = first else {
            return fused::random(Draw { distribution, key, offsets }, dtype, layout.device());
        };
        let key =
            RandomKey { stream: key.stream.wrapping_sub(first.to_i64().cast_unsigned()), ..key };
        fused::random_after(
            Draw { distribution, key, offsets },
            &streams.to_device(layout.device())?,
            dtype,
        )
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

    /// An i64 tensor, uniform in `range`. It takes two of the generator's streams.
    ///
    /// Each element is the remainder of 63 random bits, so the chances of the `n` numbers differ by
    /// at most `n` parts in 2^63.
    #[track_caller]
    pub fn randint(
        range: Range<i64>,
        shape: impl AsRef<[usize]>,
        mesh: &DeviceMesh,
        placements: impl Placements,
        generator: &Generator,
    ) -> Result<DTensor> {
        let _call = Call::enter("randint");
        let count = range.end.checked_sub(range.start).filter(|&count| count > 0);
        let count = count.ok_or_else(|| {
            usage!("randint needs a range of 1 to {} numbers, not {range:?}", i64::MAX)
        })?;
        let layout = Layout::new(shape, mesh, placements)?;
        // A uniform number has 32 random bits.
        let bits = |count: u32| {
            let distribution = Distribution::Uniform { low: 0.0, high: (1_u64 << count) as f64 };
            generator.sample(distribution, &layout.reduced(), DType::F64)?.to_dtype(DType::I64)
        };
        let word = bits(31)?.mul(1_i64 << 32)?.add(bits(32)?)?;
        word.remainder(count)?.add(range.start)?.to_layout(&layout)
    }

    /// Zeroes each element with probability `p`, and scales the others by `1 / (1 - p)`.
    #[track_caller]
    pub fn dropout(&self, p: f64, generator: &Generator) -> Result<DTensor> {
        let _call = Call::enter("dropout");
        ensure!((0.0..=1.0).contains(&p), "dropout needs a probability from 0 to 1, not {p}");
        if p == 0.0 {
            return Ok(self.unchanged());
        }
        let dropped = generator
            .draw_next(UNIT, &self.layout().reduced(), DType::F32, self.origin())?
            .lt(p)?;
        self.masked_fill(&dropped, 0.0)?.mul(if p < 1.0 { 1.0 / (1.0 - p) } else { 0.0 })
    }
}
