//! `shardwise doctor`

use std::fmt;
use std::sync::{Mutex, PoisonError};

use serde::Serialize;
use shardwise::{
    Backend, Binary, DType, Device, DeviceKind, DeviceMesh, Error, ErrorKind, MeshShape, ReduceOp,
    Result, Tensor,
};
use shardwise_mesh::Launcher;

use crate::global::Global;

/// Report the devices, libraries and launcher here; with --device cuda or --backend, try them too
#[derive(clap::Args)]
pub struct Args {}

/// What was found, or else why not and what to install.
#[derive(Serialize)]
#[serde(untagged)]
enum Found<T> {
    Yes(T),
    No { problem: String },
}

impl<T> From<Result<T>> for Found<T> {
    fn from(outcome: Result<T>) -> Self {
        outcome.map_or_else(|error| Self::No { problem: error.message().into() }, Self::Yes)
    }
}

#[derive(Serialize)]
struct Report {
    version: &'static str,
    /// Those that are built in.
    backends: Vec<String>,
    launcher: Option<Found<Place>>,
    cpu_threads: usize,
    cuda: Found<Cuda>,
    /// What to do for the backends that are not built in.
    advice: Vec<&'static str>,
    trial: Option<Found<Trial>>,
    /// Of the GPUs that this process tried.
    tuned_kernels: Vec<TunedKernels>,
}

#[derive(Serialize)]
struct Place {
    kind: String,
    rank: usize,
    size: usize,
    local_rank: usize,
    local_size: usize,
}

#[derive(Serialize)]
struct Cuda {
    driver: Found<Library>,
    nvrtc: Found<Library>,
    cublas: Found<Library>,
    nccl: Found<Library>,
    devices: Found<Vec<Gpu>>,
    kernel_cache: Option<String>,
}

#[derive(Serialize)]
struct Library {
    version: String,
    path: String,
}

#[derive(Serialize)]
struct Gpu {
    name: String,
    capability: String,
    bytes: usize,
}

#[derive(Serialize)]
struct Trial {
    device: String,
    backend: String,
    ranks: usize,
}

/// How one GPU's tuned kernels compare with their plain twins.
#[derive(Serialize)]
struct TunedKernels {
    device: String,
    compared: usize,
    differing: Vec<Difference>,
}

#[derive(Serialize)]
struct Difference {
    kernel: String,
    dtype: String,
    problem: String,
}

#[cfg(feature = "cuda")]
fn tuned_kernels(device: Device) -> Result<Option<TunedKernels>> {
    use shardwise::CudaKernel;
    let Device::Cuda(ordinal) = device else { return Ok(None) };
    let all = CudaKernel::compare_all(ordinal)?;
    let differs = |CudaKernel { name, dtype, difference, .. }| {
        Some(Difference { kernel: name, dtype: dtype.to_string(), problem: difference? })
    };
    let (compared, differing) = (all.len(), all.into_iter().filter_map(differs).collect());
    Ok(Some(TunedKernels { device: device.to_string(), compared, differing }))
}

#[cfg(not(feature = "cuda"))]
fn tuned_kernels(_: Device) -> Result<Option<TunedKernels>> {
    Ok(None)
}

/// The error that names the kernels which differ, if any does.
fn verdict(gpus: &[TunedKernels]) -> Option<Error> {
    let gpu = gpus.iter().find(|gpu| !gpu.differing.is_empty())?;
    let names: Vec<_> =
        gpu.differing.iter().map(|it| format!("{} {}", it.dtype, it.kernel)).collect();
    let message = format!(
        "on {} these tuned kernels differ from their slower twins, which will run instead: {}",
        gpu.device,
        names.join(", ")
    );
    Some(Error::new(ErrorKind::Backend, message))
}

#[cfg(feature = "cuda")]
fn cuda() -> Result<Cuda> {
    use shardwise::{CudaDevice, CudaLibrary, CudaReport};
    let CudaReport { driver, nvrtc, cublas, nccl, devices, cache, .. } = CudaReport::gather();
    let text = |path: std::path::PathBuf| path.display().to_string();
    let library = |CudaLibrary { version, path, .. }| Library { version, path: text(path) };
    let gpu = |CudaDevice { name, capability: (major, minor), bytes, .. }| Gpu {
        name,
        capability: format!("{major}.{minor}"),
        bytes,
    };
    let [driver, nvrtc, cublas, nccl] =
        [driver, nvrtc, cublas, nccl].map(|found| found.map(library).into());
    let devices = devices.map(|devices| devices.into_iter().map(gpu).collect()).into();
    Ok(Cuda { driver, nvrtc, cublas, nccl, devices, kernel_cache: cache.map(text) })
}

#[cfg(not(feature = "cuda"))]
fn cuda() -> Result<Cuda> {
    Err(Error::new(ErrorKind::Backend, "not built in: rebuild with `--features cuda`"))
}

/// Runs a kernel, a matrix product and an all-reduce on each rank.
fn trial(mesh: &DeviceMesh, device: DeviceKind) -> Result<Trial> {
    let world = mesh.world();
    let twos = Tensor::full(&[3, 3], 1, DType::F32, world.device())?
        .binary_scalar(Binary::Mul, 2.into())?;
    let sums = world.all().all_reduce(&twos.matmul(&twos, DType::F32)?, ReduceOp::Sum)?.wait()?;
    world.synchronize()?;
    let (got, ranks) = (sums.to_vec::<f32>()?, world.size());
    if got != [12.0 * ranks as f32; 9] {
        let message = format!("a trial sum on {} is {got:?}, not {}", world.device(), 12 * ranks);
        return Err(Error::new(ErrorKind::Backend, message));
    }
    Ok(Trial { device: device.to_string(), backend: world.backend().to_string(), ranks })
}

/// Whether the options ask for a trial, which starts ranks.
pub fn tries(global: &Global) -> bool {
    global.device == DeviceKind::Cuda || global.backend.is_some()
}

pub fn run(Args {}: Args, global: &Global) -> Result<()> {
    let (launcher, cuda) = (Launcher::detect(), cuda());
    let job = launcher.as_ref().ok().and_then(Option::as_ref);
    let on_gpus = global.device == DeviceKind::Cuda;
    let ranks = match (job, &cuda) {
        (Some(job), _) => job.size(),
        (None, Ok(Cuda { devices: Found::Yes(gpus), .. })) if on_gpus => gpus.len().max(1),
        _ => 1,
    };
    let prints = job.is_none_or(|job| job.rank() == 0);
    let compared = Mutex::new(Vec::new());
    let on_rank = |mesh: &DeviceMesh| {
        let (trial, kernels) = (trial(mesh, global.device)?, tuned_kernels(mesh.device())?);
        compared.lock().unwrap_or_else(PoisonError::into_inner).extend(kernels);
        Ok(trial)
    };
    let outcome = match tries(global) {
        true => global.run(&MeshShape::new([("all", ranks)])?, on_rank),
        false => Ok(None),
    };
    let mut tuned_kernels = compared.into_inner().unwrap_or_else(PoisonError::into_inner);
    tuned_kernels.sort_by(|a, b| a.device.cmp(&b.device));
    let failure = outcome.as_ref().err().cloned().or(verdict(&tuned_kernels));

    let backends = [
        (Backend::Threads, true),
        (Backend::Nccl, cfg!(feature = "cuda")),
        (Backend::Mpi, cfg!(feature = "mpi")),
        (Backend::Fake, true),
    ];
    let for_mpi = "for CPU ranks in several processes, install libopenmpi-dev, openmpi-bin and \
                   libclang-dev, and rebuild with `--features mpi`";
    let report = Report {
        version: env!("CARGO_PKG_VERSION"),
        backends: backends.iter().filter(|pair| pair.1).map(|pair| pair.0.to_string()).collect(),
        launcher: launcher.transpose().map(|launcher| launcher.map(Place::from).into()),
        cpu_threads: std::thread::available_parallelism().map_or(1, usize::from),
        cuda: cuda.into(),
        advice: if cfg!(feature = "mpi") { vec![] } else { vec![for_mpi] },
        trial: outcome.transpose().map(Found::from),
        tuned_kernels,
    };
    if prints {
        global.print(&report)?;
    }
    failure.map_or(Ok(()), Err)
}

impl From<Launcher> for Place {
    fn from(launcher: Launcher) -> Self {
        Self {
            kind: launcher.kind().to_string(),
            rank: launcher.rank(),
            size: launcher.size(),
            local_rank: launcher.local_rank(),
            local_size: launcher.local_size(),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut row = |name: &str, value: &dyn fmt::Display| {
            writeln!(f, "{name:<10} {}", value.to_string().replace('\n', "\n           "))
        };
        row("shardwise", &self.version)?;
        row("backends", &self.backends.join(", "))?;
        row("launcher", &self.launcher.as_ref().map_or("none".into(), Found::to_string))?;
        row("cpu", &format_args!("{} threads", self.cpu_threads))?;
        match &self.cuda {
            Found::No { problem } => row("cuda", problem)?,
            Found::Yes(Cuda { driver, nvrtc, cublas, nccl, devices, kernel_cache }) => {
                match (devices, driver) {
                    (Found::Yes(gpus), _) => (gpus.iter().enumerate())
                        .try_for_each(|(ordinal, gpu)| row(&format!("cuda:{ordinal}"), gpu))?,
                    (_, Found::No { .. }) => row("cuda", &"no GPU can be used without the driver")?,
                    (Found::No { problem }, _) => row("cuda", problem)?,
                }
                row("driver", driver)?;
                row("NVRTC", nvrtc)?;
                row("cuBLAS", cublas)?;
                row("NCCL", nccl)?;
                row("kernels", &kernel_cache.as_deref().unwrap_or("set SHARDWISE_CACHE_DIR"))?;
            }
        }
        self.advice.iter().try_for_each(|advice| row("advice", advice))?;
        // A failed trial is the command's error.
        if let Some(Found::Yes(Trial { device, backend, ranks })) = &self.trial {
            row(
                "trial",
                &format_args!("passed on {device}, over {backend}, in a world of {ranks}"),
            )?;
        }
        for TunedKernels { device, compared, differing } in &self.tuned_kernels {
            let agree = compared - differing.len();
            match compared {
                0 => row("tuned", &format_args!("{device} runs the plain kernels only"))?,
                _ => row(
                    "tuned",
                    &format_args!(
                        "{agree} of {compared} kernels agree with their twins on {device}"
                    ),
                )?,
            }
            for Difference { kernel, dtype, problem } in differing {
                row("differs", &format_args!("{dtype} {kernel}: {problem}"))?;
            }
        }
        Ok(())
    }
}

impl<T: fmt::Display> fmt::Display for Found<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Yes(found) => found.fmt(f),
            Self::No { problem } => f.write_str(problem),
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, rank, size, local_size, .. } = self;
        write!(f, "{kind} (rank {rank} of {size}, with {local_size} on this host)")
    }
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<8} {}", self.version, self.path)
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gibibytes = self.bytes as f64 / f64::from(1 << 30);
        write!(f, "{}, {gibibytes:.0} GiB, compute capability {}", self.name, self.capability)
    }
}
