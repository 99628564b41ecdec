//! Random numbers that are a function of (seed, stream, global index), and so of no layout.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use shardwise_mesh::DeviceMesh;
use shardwise_tensor::seam::fused::{self, Draw, RandomKey};
use shardwise_tensor::{Call, DType, Distribution, Result, Tensor, ensure};

use crate::{DTensor, Layout, Placement, Placements, distribute_tensor};

/// A source of random tensors. Each draw takes the next stream, and gives the same numbers, bit
/// for bit, on any mesh and in any layout. Clones share their position.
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
    stream: Arc<AtomicU64>,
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
        Ok(Self::resume(agreed.to_vec::<i64>()?[0].cast_unsigned(), 0))
    }

    /// A generator at a known position, such as a checkpoint's. It does not communicate, so all
    /// ranks must give the same numbers.
    pub fn resume(seed: u64, stream: u64) -> Self {
        Self { seed, stream: Arc::new(AtomicU64::new(stream)) }
    }

    /// The seed.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// The stream that the next draw will take.
    pub fn stream(&self) -> u64 {
        self.stream.load(Ordering::Relaxed)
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
        let key =
            RandomKey { seed: self.seed, stream: self.stream.fetch_add(1, Ordering::Relaxed) };
        DTensor::from_pieces(layout, dtype, |held| {
            let offsets = |(dim, runs): (usize, &Vec<Range<usize>>)| {
                let stride: usize = layout.shape()[dim + 1..].iter().product();
                runs.iter().flat_map(Range::clone).map(|index| (index * stride) as u64).collect()
            };
            let offsets: Vec<Vec<u64>> = held.iter().enumerate().map(offsets).collect();
            fused::random(Draw { distribution, key, offsets }, dtype, layout.device())
        })
    }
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
        let dropped = generator.sample(UNIT, &self.layout().reduced(), DType::F32)?.lt(p)?;
        self.masked_fill(&dropped, 0.0)?.mul(if p < 1.0 { 1.0 / (1.0 - p) } else { 0.0 })
    }
}
