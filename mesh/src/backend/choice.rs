//! Which backend serves a launch, or why none can.

use shardwise_tensor::{Error, ErrorKind, Result, ensure, usage};

use super::settings::{Backend, DeviceKind, Settings};
use crate::launcher::{Launcher, LauncherKind};

/// The backend for `settings`. Under a launcher it is one that joins the other processes, unless it
/// is to play a rank alone.
pub(super) fn choose(
    settings: &Settings,
    launcher: Option<&Launcher>,
    visible_gpus: fn() -> usize,
) -> Result<Backend> {
    let &Settings { ranks, device, backend, .. } = settings;
    if let Some(launcher) = launcher.filter(|_| backend != Some(Backend::Fake)) {
        let (kind, size) = (launcher.kind(), launcher.size());
        let whole_job_here = size == 1 && backend == Some(Backend::Threads);
        ensure!(
            size == ranks || whole_job_here,
            "{kind} started {}, but the program asks for {}; start one process for each rank, or \
             run it without {kind} to have ranks as threads",
            counted(size, "process", "processes"),
            counted(ranks, "rank", "ranks")
        );
    }
    let among_others = launcher.filter(|launcher| launcher.size() > 1).map(Launcher::kind);
    match (backend, device, among_others) {
        (None, DeviceKind::Cuda, None) if ranks > 1 && ranks <= visible_gpus() => Ok(Backend::Nccl),
        (None | Some(Backend::Threads), _, None) => Ok(Backend::Threads),
        (Some(Backend::Threads), _, Some(kind)) => Err(usage!(
            "the threads backend runs a whole job in one process, but {kind} started {ranks}; run \
             it without {kind}, or set SHARDWISE_LAUNCHER=none if each process is its own job"
        )),
        (Some(Backend::Fake), _, _) => Ok(Backend::Fake),
        (Some(Backend::Nccl), DeviceKind::Cpu, _) => {
            Err(usage!("the nccl backend carries GPU tensors; choose the cuda device"))
        }
        (Some(Backend::Mpi), DeviceKind::Cuda, _) => {
            Err(usage!("the mpi backend carries CPU tensors; GPUs use nccl, also under mpirun"))
        }
        (_, DeviceKind::Cuda, _) => Ok(Backend::Nccl),
        (_, DeviceKind::Cpu, Some(LauncherKind::Torchrun)) => Err(usage!(
            "CPU ranks cannot run under torchrun; start them with `mpirun -n {ranks}` on a build \
             with the `mpi` feature, run without a launcher to have them as threads, or choose \
             the cuda device"
        )),
        (_, DeviceKind::Cpu, None) if ranks > 1 => {
            Err(usage!("the mpi backend needs a process for each rank: use `mpirun -n {ranks}`"))
        }
        (_, DeviceKind::Cpu, _) => Ok(Backend::Mpi),
    }
}

/// The refusal of a backend whose feature is off.
#[cfg_attr(all(feature = "cuda", feature = "mpi"), expect(dead_code))]
pub(super) fn not_built(backend: Backend, launcher: Option<&Launcher>) -> Error {
    let fix = match backend {
        Backend::Mpi => {
            "`--features mpi` (Debian's packages are libopenmpi-dev, openmpi-bin and libclang-dev)"
        }
        _ => "`--features cuda`",
    };
    let need =
        launcher.map_or_else(String::new, |l| format!(", which ranks under {} need", l.kind()));
    let message = format!("this build has no {backend} backend{need}; rebuild with {fix}");
    Error::new(ErrorKind::Backend, message)
}

fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

#[cfg(test)]
mod tests {
    use itertools::iproduct;

    use super::*;
    use crate::launcher::tests::detect;

    const TORCHRUN: &str = "RANK=0 WORLD_SIZE=2";
    const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2";
    const SRUN: &str = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2";

    fn chosen(under: &str, ranks: usize, device: DeviceKind, backend: Option<Backend>) -> String {
        let (synchronous_checks, timeout, abort) = Default::default();
        let settings = Settings { ranks, device, backend, synchronous_checks, timeout, abort };
        choose(&settings, detect(under).unwrap().as_ref(), || 2)
            .map_or_else(|error| error.to_string(), |backend| backend.to_string())
    }

    #[test]
    fn launched_processes_are_never_worlds_of_their_own() {
        let backends = [None, Some(Backend::Threads), Some(Backend::Mpi), Some(Backend::Nccl)];
        let devices = [DeviceKind::Cpu, DeviceKind::Cuda];
        for (under, ranks, device, backend) in
            iproduct!([TORCHRUN, MPIRUN, SRUN], 1..4, devices, backends)
        {
            let choice = chosen(under, ranks, device, backend);
            assert_ne!(choice, "threads");
            assert_eq!(choice.contains("started 2 processes"), ranks != 2, "{choice}");
        }
    }

    #[test]
    fn ranks_get_a_gpu_each_if_there_are_enough() {
        let backends = [1, 2, 3].map(|ranks| chosen("", ranks, DeviceKind::Cuda, None));
        assert_eq!(backends, ["threads", "nccl", "threads"]);
    }

    #[test]
    fn the_device_picks_the_backend_or_the_refusal_says_what_to_do() {
        use DeviceKind::{Cpu, Cuda};
        for (under, device, backend, expected) in [
            ("", Cpu, None, "threads"),
            (MPIRUN, Cpu, None, "mpi"),
            (SRUN, Cpu, None, "mpi"),
            (MPIRUN, Cuda, None, "nccl"),
            (TORCHRUN, Cuda, None, "nccl"),
            (TORCHRUN, Cpu, None, "CPU ranks cannot run under torchrun; start them with `mpirun"),
            ("", Cpu, Some(Backend::Mpi), "the mpi backend needs a process for each rank"),
            ("", Cpu, Some(Backend::Nccl), "the nccl backend carries GPU tensors"),
        ] {
            let choice = chosen(under, 2, device, backend);
            assert!(choice.starts_with(expected), "{choice}");
        }
    }
}
