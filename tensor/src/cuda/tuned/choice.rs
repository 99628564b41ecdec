//! Whether a tuned kernel runs, or its twin.

use std::collections::HashMap;
use std::fmt;
use std::io::{self, Write};
use std::sync::Mutex;

use super::{Tuned, trial};
use crate::cuda::cache::{Entry, TRIALS};
use crate::cuda::driver::{self, Hardware};
use crate::cuda::launch::Launch;
use crate::cuda::source::File;
use crate::cuda::{Gpu, chain, compile, lock};
use crate::{DType, Result, Tensor, usage};

/// The first architecture that has the tuned kernels' instructions.
const OLDEST: u32 = 80;

/// What one GPU knows of the tuned kernels.
pub(in crate::cuda) struct Choices {
    is_on: bool,
    trusted: Mutex<HashMap<(Tuned, DType), bool>>,
    /// Held during a trial. It is this GPU's alone, since the trial waits for the GPU, whose
    /// collectives may be waiting for the threads of the others.
    trying: Mutex<()>,
    /// The ways to replay a program that have been tried, by name.
    vouched: Mutex<HashMap<String, bool>>,
}

impl Choices {
    pub fn new(architecture: u32) -> Result<Self> {
        let setting = std::env::var_os("SHARDWISE_KERNELS").unwrap_or_default();
        let is_on = match setting.to_string_lossy().trim().to_lowercase().as_str() {
            "" | "tuned" => architecture >= OLDEST,
            "plain" => false,
            _ => return Err(usage!("SHARDWISE_KERNELS is {setting:?}, not plain or tuned")),
        };
        Ok(Self {
            is_on,
            trusted: Mutex::default(),
            trying: Mutex::default(),
            vouched: Mutex::default(),
        })
    }
}

impl Gpu {
    /// Whether anything but the plain way may be used.
    pub(in crate::cuda) fn is_tuned(&self) -> bool {
        self.choices.is_on
    }

    /// Whether to use `kernel`. The first time on this model of card, that takes a trial.
    pub(in crate::cuda) fn trusts(&self, kernel: Tuned, dtype: DType) -> Result<bool> {
        let Choices { is_on, trusted, trying, .. } = &self.choices;
        let known = || lock(trusted).get(&(kernel, dtype)).copied();
        let possible = (!is_on || !kernel.file().takes(dtype)).then_some(false);
        if let Some(answer) = trial::admits(kernel, dtype).or(possible).or_else(known) {
            return Ok(answer);
        }
        let _alone = lock(trying);
        if let Some(answer) = known() {
            return Ok(answer);
        }
        let difference = match self.verdict(kernel, dtype)?.read() {
            Some(text) => (!text.is_empty()).then(|| String::from_utf8_lossy(&text).into_owned()),
            None => self.try_out(kernel, dtype)?,
        };
        if let Some(difference) = &difference {
            let (ordinal, cause) = (self.ordinal, difference.lines().next().unwrap_or_default());
            warn(format_args!(
                "on cuda:{ordinal} the tuned {dtype} kernel {kernel} gives way to its slower twin, \
                 because {cause}; `shardwise doctor --device cuda` tries it again"
            ));
        }
        lock(trusted).insert((kernel, dtype), difference.is_none());
        Ok(difference.is_none())
    }

    /// Whether to use `way`, such as "graphs", in the place of plain launches. The first time on this
    /// model of card, `trial` says how the two differ, if they do.
    pub(crate) fn vouches_for(
        &self,
        way: &str,
        trial: impl FnOnce() -> Result<Option<String>>,
    ) -> Result<bool> {
        let vouched = || lock(&self.choices.vouched);
        if let Some(answer) = (!self.is_tuned()).then_some(false).or(vouched().get(way).copied()) {
            return Ok(answer);
        }
        let files = [File::Rows, File::TunedRows, File::Index, chain::example()];
        let builds = files.map(|file| compile::build(file, DType::F32, self.architecture));
        let builds = builds.into_iter().collect::<Result<Vec<_>>>()?;
        let card = (Hardware::of(self.ordinal)?.name()?, driver::version()?);
        let verdict =
            Entry::new(TRIALS, &way.replace(' ', "-"), (card, env!("CARGO_PKG_VERSION"), builds));
        // Only a success is kept, so the next process tries again what has failed.
        let is_known = verdict.read().is_some();
        if !is_known && let Some(cause) = trial()? {
            self.distrust(way, &cause);
        }
        let is_trusted = *vouched().entry(way.to_owned()).or_insert(true);
        if is_trusted && !is_known {
            verdict.write(&[]);
        }
        Ok(is_trusted)
    }

    /// Gives up `way` for the rest of this process.
    pub(crate) fn distrust(&self, way: &str, cause: &str) {
        if lock(&self.choices.vouched).insert(way.to_owned(), false) != Some(false) {
            let (ordinal, cause) = (self.ordinal, cause.lines().next().unwrap_or_default());
            warn(format_args!(
                "on cuda:{ordinal} {way} give way to plain launches, because {cause}"
            ));
        }
    }

    /// The values of `x`. Unlike a program's read, this waits for no collective and takes no pending error.
    pub(crate) fn peek(&self, x: &Tensor) -> Result<Vec<f64>> {
        trial::read(self, x).map(|(_, values)| values)
    }

    /// Begins a launch of `kernel` if the operands fit it and it is trusted, and otherwise of the twin
    /// that has its name.
    pub(in crate::cuda) fn twin(
        &self,
        kernel: Tuned,
        dtype: DType,
        fits: bool,
    ) -> Result<Launch<'_>> {
        let [plain, tuned] = kernel.files();
        let file = if fits && self.trusts(kernel, dtype)? { tuned } else { plain };
        Ok(self.kernel(file, dtype, kernel.name()))
    }

    /// Where the outcome of a trial is kept: the difference that it found, or nothing.
    fn verdict(&self, kernel: Tuned, dtype: DType) -> Result<Entry> {
        let [plain, tuned] =
            kernel.files().map(|file| compile::build(file, dtype, self.architecture));
        let card = (Hardware::of(self.ordinal)?.name()?, driver::version()?);
        let key = (card, env!("CARGO_PKG_VERSION"), plain?, tuned?);
        Ok(Entry::new(TRIALS, &format!("{kernel}-{dtype}"), key))
    }

    fn try_out(&self, kernel: Tuned, dtype: DType) -> Result<Option<String>> {
        let (verdict, difference) =
            (self.verdict(kernel, dtype)?, trial::run(self, kernel, dtype)?);
        verdict.write(difference.as_deref().unwrap_or_default().as_bytes());
        Ok(difference)
    }
}

fn warn(text: fmt::Arguments) {
    io::stderr().write_all(format!("warning: {text}\n").as_bytes()).ok();
}

/// A tuned kernel for one dtype, and how it compares with its plain twin.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CudaKernel {
    /// The kernel's name.
    pub name: String,
    /// The dtype of its operands.
    pub dtype: DType,
    /// How it differs from its twin, which then runs in its place.
    pub difference: Option<String>,
}

impl CudaKernel {
    /// Holds each tuned kernel against its twin on one GPU, and keeps the outcomes for later runs.
    /// There are none on a card before sm_80, or under `SHARDWISE_KERNELS=plain`.
    pub fn compare_all(ordinal: usize) -> Result<Vec<Self>> {
        let gpu = Gpu::get(ordinal)?;
        let (_alone, mut all) = (lock(&gpu.choices.trying), Vec::<Self>::new());
        for (kernel, dtype) in Tuned::all().filter(|_| gpu.choices.is_on) {
            // A kernel that faults takes the GPU with it, and is the last that could be tried.
            let difference = gpu.try_out(kernel, dtype).map_err(|error| {
                match all.last().filter(|last| last.difference.is_some()) {
                    Some(last) => error.about(format!(
                        "after the tuned {} kernel {} failed",
                        last.dtype, last.name
                    )),
                    None => error,
                }
            })?;
            lock(&gpu.choices.trusted).insert((kernel, dtype), difference.is_none());
            all.push(Self { name: kernel.to_string(), dtype, difference });
        }
        Ok(all)
    }
}
