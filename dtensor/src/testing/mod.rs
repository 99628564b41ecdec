//! Tries a program on many meshes and layouts, against one device.

mod layouts;
mod redistribution;

use fastrand::Rng;
use itertools::Itertools;
use shardwise_mesh::{DeviceKind, DeviceMesh, Launch, World};
use shardwise_tensor::{DType, Device, Result, Tensor, ensure};

use crate::{DTensor, Layout, Placement};

pub use redistribution::check_redistribution;

/// Runs a program with its inputs in every layout on several meshes, and compares its result and
/// its gradients with those of one device. Use it on each operator that you write.
///
/// Where there are more combinations of layouts than [`samples`](Self::samples), a seeded sample
/// is taken. A third as many again have `unit`, `groups`, `after` and pending maxima and minima.
///
/// ```
/// # use shardwise_dtensor::testing::LayoutCheck;
/// # use shardwise_tensor::Tensor;
/// let x = Tensor::from_vec(vec![1_f32, -2.0, 3.0, 0.5, 4.0, -1.0], &[3, 2])?;
/// LayoutCheck::new([x]).run(|inputs| inputs[0].softmax(0)?.mul(&inputs[0]))?;
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct LayoutCheck {
    inputs: Vec<Tensor>,
    meshes: Vec<Vec<usize>>,
    samples: usize,
    seed: u64,
    tolerance: f64,
    device: DeviceKind,
    expected: Option<Outcome>,
}

#[derive(Clone, Debug)]
struct Outcome {
    output: Tensor,
    /// The gradient of the output, and those that it gives the inputs.
    backward: Option<(Tensor, Vec<Option<Tensor>>)>,
}

impl LayoutCheck {
    /// A check with these inputs, on meshes of 1, 2, 3, 4, 2×2 and 2×3 ranks.
    pub fn new(inputs: impl IntoIterator<Item = Tensor>) -> Self {
        Self {
            inputs: inputs.into_iter().collect(),
            meshes: vec![vec![1], vec![2], vec![3], vec![4], vec![2, 2], vec![2, 3]],
            samples: 24,
            seed: 0,
            tolerance: 1e-4,
            device: DeviceKind::Cpu,
            expected: None,
        }
    }

    /// The meshes, each as the sizes of its axes.
    pub fn meshes(self, meshes: &[&[usize]]) -> Self {
        Self { meshes: meshes.iter().map(|sizes| sizes.to_vec()).collect(), ..self }
    }

    /// How many combinations of layouts are tried on a mesh that has more. The default is 24.
    pub fn samples(self, samples: usize) -> Self {
        Self { samples, ..self }
    }

    /// Chooses the sample.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// How far floats may differ, relatively or absolutely. The default is 1e-4.
    pub fn tolerance(self, tolerance: f64) -> Self {
        Self { tolerance, ..self }
    }

    /// Where the meshes' ranks compute. They are threads of this process, and may share a GPU.
    pub fn device(self, device: DeviceKind) -> Self {
        Self { device, ..self }
    }

    /// Compares with this output rather than with that of one CPU. If `backward` is given, its
    /// first part is the output's gradient and its second has each float input's.
    pub fn expect(self, output: Tensor, backward: Option<(Tensor, Vec<Option<Tensor>>)>) -> Self {
        Self { expected: Some(Outcome { output, backward }), ..self }
    }

    /// Gives the number of combinations tried, or an error that names the first that differs.
    pub fn run(&self, program: impl Fn(&[DTensor]) -> Result<DTensor> + Sync) -> Result<usize> {
        let expected = self.expected.clone().map_or_else(|| self.on_one_device(&program), Ok)?;
        let on_mesh = |sizes: &Vec<usize>| {
            let launch = Launch::new(sizes.iter().product()).device(self.device).threads(1);
            let tried = launch.backend(shardwise_mesh::Backend::Threads).run(|world| {
                let mesh =
                    DeviceMesh::new(&world, ('a'..).map(String::from).zip(sizes.iter().copied()))?;
                let mut rng = Rng::with_seed(self.seed);
                let combinations =
                    layouts::combinations(&self.inputs, &mesh, self.samples, &mut rng)?;
                for layouts in &combinations {
                    self.try_layouts(layouts, &program, &expected, &mut rng).map_err(|error| {
                        error.about(format!(
                            "on mesh {mesh} from {}",
                            layouts.iter().format(" and ")
                        ))
                    })?;
                }
                Ok(combinations.len())
            })?;
            Ok(tried[0])
        };
        self.meshes.iter().map(on_mesh).sum()
    }

    fn on_one_device(&self, program: impl Fn(&[DTensor]) -> Result<DTensor>) -> Result<Outcome> {
        let mesh = DeviceMesh::new(&World::solo(), [("a", 1)])?;
        let whole = |tensor: &Tensor| DTensor::from_whole(tensor, &mesh, Placement::Replicate);
        let inputs: Vec<DTensor> = self.inputs.iter().map(|x| leaf(whole(x)?)).try_collect()?;
        let output = program(&inputs)?;
        let mut backward = None;
        if output.is_tracked() {
            let mut rng = Rng::with_seed(self.seed);
            let values = (0..output.numel()).map(|_| f64::from(rng.i32(-16..=16)) / 8.0).collect();
            let gradient = Tensor::from_vec(values, output.shape())?.to_dtype(output.dtype())?;
            output.backward_with(&whole(&gradient)?)?;
            let of = |input: &DTensor| input.grad().map(|grad| grad.full_tensor()).transpose();
            backward = Some((gradient, inputs.iter().map(of).try_collect()?));
        }
        Ok(Outcome { output: output.full_tensor()?, backward })
    }

    fn try_layouts(
        &self,
        layouts: &[Layout],
        program: impl Fn(&[DTensor]) -> Result<DTensor>,
        expected: &Outcome,
        rng: &mut Rng,
    ) -> Result<()> {
        let spread = |(tensor, layout)| leaf(layouts::spread(tensor, layout, rng)?);
        let inputs: Vec<DTensor> = self.inputs.iter().zip(layouts).map(spread).try_collect()?;
        let output = program(&inputs)?;
        self.compare("the output", &output, &expected.output)?;
        let Some((gradient, wanted)) = &expected.backward else { return Ok(()) };
        let layout = layouts::random(gradient, output.mesh(), rng)?;
        output.backward_with(&layouts::spread(gradient, &layout, rng)?)?;
        for (index, (input, wanted)) in inputs.iter().zip(wanted).enumerate() {
            let Some(wanted) = wanted else { continue };
            let zeros = || DTensor::full_in(input.layout(), 0, input.dtype());
            let got = input.grad().map_or_else(zeros, Ok)?;
            self.compare(&format!("the gradient of input {index}"), &got, wanted)?;
        }
        Ok(())
    }

    fn compare(&self, what: &str, got: &DTensor, wanted: &Tensor) -> Result<()> {
        let piece = got.local_tensor().shape();
        ensure!(
            piece == got.layout().local_shape(),
            "{what} is {got:?}, but has a piece of {piece:?}"
        );
        let whole = got.full_tensor()?.to_device(Device::Cpu)?;
        ensure!(
            (whole.dtype(), whole.shape()) == (wanted.dtype(), wanted.shape()),
            "{what} is {whole}, not {wanted}"
        );
        let same = if wanted.dtype().is_float() {
            let close = |(a, b): (f64, f64)| {
                let near = b.is_finite() && (a - b).abs() <= self.tolerance * b.abs().max(1.0);
                near || a == b || a.is_nan() && b.is_nan()
            };
            let values = |tensor: &Tensor| tensor.to_dtype(DType::F64)?.to_vec();
            values(&whole)?.into_iter().zip(values(wanted)?).all(close)
        } else {
            whole.to_bytes()? == wanted.to_bytes()?
        };
        ensure!(
            same,
            "{what}, in layout {}, is\n{whole:#}\nand should be\n{wanted:#}",
            got.layout()
        );
        Ok(())
    }
}

fn leaf(input: DTensor) -> Result<DTensor> {
    if input.dtype().is_float() { input.requires_grad() } else { Ok(input) }
}

/// A layout of any kind for a tensor like `tensor`. Ranks that give the same seed get the same one.
pub fn random_layout(tensor: &Tensor, mesh: &DeviceMesh, seed: u64) -> Result<Layout> {
    layouts::random(tensor, mesh, &mut Rng::with_seed(seed))
}

/// `tensor`, which every rank has, in `layout`. If that is pending, the ranks get random terms
/// that reduce to it exactly. All ranks must give the same seed.
pub fn spread(tensor: &Tensor, layout: &Layout, seed: u64) -> Result<DTensor> {
    layouts::spread(tensor, layout, &mut Rng::with_seed(seed))
}
