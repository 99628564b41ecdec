//! Which NVRTC, cuBLAS and NCCL fit the driver and the cards, and what to install if none does.
//!
//! A driver runs libraries of its own major version of CUDA, whatever their minor one, and of earlier
//! ones. A library serves the cards of its time.

use std::ffi::{CStr, c_int};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::sync::LazyLock;

use super::driver::{self, Hardware};
use super::library::{Wanted, shared};
use super::{Gpu, Library};
use crate::Result;

/// A version of CUDA, as major and minor.
type Cuda = (c_int, c_int);

/// Before this, NCCL keeps a call that is in progress in the storage of the thread that made it, and
/// another call or another thread then crashes.
const OLDEST_NCCL: [c_int; 3] = [2, 27, 3];

/// The oldest architecture that CUDA 13 serves.
const TURING: u32 = 75;

impl Library {
    /// NCCL.
    pub fn nccl() -> Result<&'static Self> {
        static NCCL: LazyLock<Result<Library>> = LazyLock::new(|| {
            let (names, oldest) = (&["libnccl.so.2".to_owned()], dotted(&OLDEST_NCCL));
            let wanted = Wanted { title: "NCCL", symbol: c"ncclGetVersion", names, files: names };
            for_these_cards(|machine| {
                let major = machine.best_major();
                let fix = format!(
                    "run `pip install -U nvidia-nccl-cu{major}`, or install libnccl2 {oldest} or \
                     later for CUDA {major}"
                );
                wanted.find(&fix, |nccl| {
                    let version = nccl.nccl_version()?;
                    if version < OLDEST_NCCL {
                        let version = dotted(&version);
                        return Ok(Some(format!(
                            "is version {version}, and those before {oldest} crash on non-blocking calls"
                        )));
                    }
                    // It carries PTX, which the driver compiles for a card newer than its kernels.
                    let Some(cuda) = nccl.nccl_cuda() else { return Ok(None) };
                    Ok(machine.objection(cuda, |card| serves(cuda, card.min(TURING))))
                })
            })
        });
        shared(&NCCL)
    }

    pub(super) fn nvrtc() -> Result<&'static Self> {
        static NVRTC: LazyLock<Result<Library>> = LazyLock::new(|| {
            let objection = |nvrtc: &Library, machine: &Machine| {
                let (cuda, targets) = (nvrtc.nvrtc_version()?.into(), nvrtc.nvrtc_targets()?);
                Ok(machine.objection(cuda, |card| targets.contains(&(card as c_int))))
            };
            let nvrtc =
                from_toolkit("NVRTC", "nvrtc", c"nvrtcGetCUBIN", "nvidia-cuda-nvrtc", objection)?;
            // NVRTC opens its built-in functions by name, which finds them only once they are open.
            nvrtc.open_neighbours("libnvrtc-builtins.so.");
            Ok(nvrtc)
        });
        shared(&NVRTC)
    }

    pub(super) fn cublas() -> Result<&'static Self> {
        static CUBLAS: LazyLock<Result<Library>> = LazyLock::new(|| {
            let objection = |cublas: &Library, machine: &Machine| {
                let [major, minor, _] = cublas.cublas_version()?;
                Ok(machine.objection((major, minor), |card| serves((major, minor), card)))
            };
            let symbol = c"cublasGemmStridedBatchedEx";
            from_toolkit("cuBLAS", "cublas", symbol, "nvidia-cublas", objection)
        });
        shared(&CUBLAS)
    }

    pub(super) fn nvrtc_version(&self) -> Result<[c_int; 2]> {
        type Version = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
        let [mut major, mut minor] = [0; 2];
        // SAFETY: this is the function's signature.
        unsafe { self.function::<Version>("nvrtcVersion")?(&mut major, &mut minor) };
        Ok([major, minor])
    }

    /// The architectures that NVRTC compiles for.
    fn nvrtc_targets(&self) -> Result<Vec<c_int>> {
        let mut count = 0;
        // SAFETY: these are the functions' signatures, and NVRTC lists as many as it counts.
        unsafe {
            self.function::<Query>("nvrtcGetNumSupportedArchs")?(&mut count);
            let mut targets = vec![0; count.max(0) as usize];
            self.function::<Query>("nvrtcGetSupportedArchs")?(targets.as_mut_ptr());
            Ok(targets)
        }
    }

    pub(super) fn cublas_version(&self) -> Result<[c_int; 3]> {
        type Property = unsafe extern "C" fn(c_int, *mut c_int) -> c_int;
        let mut version = [0; 3];
        for (property, part) in (0..).zip(&mut version) {
            // SAFETY: this is the function's signature. Its first three properties are the parts.
            unsafe { self.function::<Property>("cublasGetProperty")?(property, part) };
        }
        Ok(version)
    }

    pub(super) fn nccl_version(&self) -> Result<[c_int; 3]> {
        let mut code = 0;
        // SAFETY: this is the function's signature.
        unsafe { self.function::<Query>("ncclGetVersion")?(&mut code) };
        // Before 2.9 the minor version had one digit.
        let major = if code < 10_000 { 1000 } else { 10_000 };
        Ok([code / major, code % major / 100, code % 100])
    }

    /// The CUDA that NCCL was built for. No function gives it, but it ends a text such as
    /// `NCCL version 2.28.9+cuda13.0`, which lies a few megabytes into the file.
    fn nccl_cuda(&self) -> Option<Cuda> {
        let mut texts =
            BufReader::new(File::open(self.path()).ok()?).split(0).map_while(Result::ok);
        texts.find_map(|text| {
            let banner = str::from_utf8(text.strip_prefix(b"NCCL version ")?).ok()?;
            let (major, minor) = banner.split_once("+cuda")?.1.split_once('.')?;
            major.parse().ok().zip(minor.parse().ok())
        })
    }
}

/// A function that only writes its answer.
type Query = unsafe extern "C" fn(*mut c_int) -> c_int;

pub(super) fn dotted(version: &[c_int]) -> String {
    Vec::from_iter(version.iter().map(c_int::to_string)).join(".")
}

/// What a library must fit. With no driver, anything does.
struct Machine<'a> {
    driver: Option<Cuda>,
    /// The architectures, as in `sm_90`.
    cards: &'a [u32],
}

impl Machine<'_> {
    /// The newest major version of CUDA that fits.
    fn best_major(&self) -> c_int {
        let is_old = self.driver.is_some_and(|(major, _)| major < 13)
            || self.cards.iter().any(|&card| card < TURING);
        if is_old { 12 } else { 13 }
    }

    /// What is wrong with a library that is for this `cuda`, and `serves` those cards.
    fn objection(&self, (major, minor): Cuda, serves: impl Fn(u32) -> bool) -> Option<String> {
        let fault = match self.driver {
            Some((runs, point)) if runs < major => format!("but the driver runs {runs}.{point}"),
            _ => format!("which does not serve sm_{}", self.cards.iter().find(|&&c| !serves(c))?),
        };
        Some(format!("is for CUDA {major}.{minor}, {fault}"))
    }
}

/// Whether NVIDIA's own kernels for this version of CUDA include some for `card`.
fn serves(cuda: Cuda, card: u32) -> bool {
    match card {
        ..TURING => ((11, 0)..(13, 0)).contains(&cuda),
        TURING..90 => cuda >= (11, 0),
        90..100 => cuda >= (11, 8),
        100.. => cuda >= (12, 8),
    }
}

/// Searches for all the visible cards. One that only drives a display may be too old for any copy,
/// so it is enough to fit the first, which is the fastest.
fn for_these_cards(find: impl Fn(&Machine) -> Result<Library>) -> Result<Library> {
    let card = |ordinal| Hardware::of(ordinal)?.architecture();
    let cards = Vec::from_iter((0..Gpu::count().unwrap_or(0)).flat_map(card));
    let driver = driver::version().ok();
    match find(&Machine { driver, cards: &cards }) {
        Err(_) if cards.iter().any(|&card| card != cards[0]) => {
            find(&Machine { driver, cards: &cards[..1] })
        }
        found => found,
    }
}

/// A library whose major version is CUDA's.
fn from_toolkit(
    title: &str,
    name: &str,
    symbol: &CStr,
    wheel: &str,
    objection: impl Fn(&Library, &Machine) -> Result<Option<String>>,
) -> Result<Library> {
    let names = &["", ".13", ".12", ".11"].map(|major| format!("lib{name}.so{major}"));
    let wanted = Wanted { title, symbol, names, files: names };
    for_these_cards(|machine| {
        let major = machine.best_major();
        let suffix = if major == 12 { "-cu12" } else { "" };
        let fix = format!(
            "run `pip install -U {wheel}{suffix}`, or install the latest CUDA {major} and name its \
             folder in CUDA_HOME"
        );
        wanted.find(&fix, |library| objection(library, machine))
    })
}
