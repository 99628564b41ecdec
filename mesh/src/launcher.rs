//! Recognising the program that started this process as one rank of a job.

use std::{env, fmt, fs, iter, process};

use shardwise_tensor::{Result, ensure, usage};

/// A program that starts one process for each rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LauncherKind {
    /// PyTorch's launcher, or anything else that sets `RANK` and `WORLD_SIZE`.
    Torchrun,
    /// The launcher of Open MPI or MPICH.
    Mpirun,
    /// Slurm's launcher.
    Srun,
}

impl fmt::Display for LauncherKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Torchrun => "torchrun",
            Self::Mpirun => "mpirun",
            Self::Srun => "srun",
        })
    }
}

/// This process's place in a job, as its launcher describes it.
///
/// ```
/// # use shardwise_mesh::Launcher;
/// if Launcher::detect()?.is_none_or(|launcher| launcher.rank() == 0) {
///     println!("once for the whole job");
/// }
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Launcher {
    kind: LauncherKind,
    rank: usize,
    size: usize,
    local_rank: usize,
    local_size: usize,
    job: String,
}

impl Launcher {
    /// The launcher that started this process, if any did.
    ///
    /// A Slurm step of one task is not a launch, nor is what runs in the shell of `srun --pty`, and
    /// `SHARDWISE_LAUNCHER=none` hides any launcher. Malformed variables are an error.
    pub fn detect() -> Result<Option<Self>> {
        Environment(&variable, &ancestry).launcher()
    }

    /// Which launcher it is.
    pub fn kind(&self) -> LauncherKind {
        self.kind
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of processes in the job.
    pub fn size(&self) -> usize {
        self.size
    }

    /// This process's position among those on its host.
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }

    /// The number of the job's processes on this host.
    pub fn local_size(&self) -> usize {
        self.local_size
    }

    /// What tells this job from others. It is the same on all its ranks, and may be empty.
    pub fn job(&self) -> &str {
        &self.job
    }
}

/// Shows `mpirun (rank 1 of 4)`.
impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (rank {} of {})", self.kind, self.rank, self.size)
    }
}

/// An environment variable. An empty one is not set.
pub(crate) fn variable(name: &str) -> Option<String> {
    env::var_os(name).filter(|text| !text.is_empty()).map(|text| text.to_string_lossy().into())
}

/// The variables in which a launcher gives rank, size, local rank and local size.
type Names = [&'static str; 4];

const TORCHRUN: Names = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"];
const MPICH: Names = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"];
const OPEN_MPI: Names = [
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
];

/// Slurm numbers its batch, interactive and external steps from here up.
const SPECIAL_STEPS: usize = 0xffff_fff0;

/// A running program, as far as it tells of a launcher.
struct Process {
    id: usize,
    has_terminal: bool,
    arguments: Vec<String>,
}

/// This process, its parent, and so on up.
fn ancestry() -> Vec<Process> {
    let read = |id: usize| {
        let [status, line] = ["stat", "cmdline"].map(|file| fs::read(format!("/proc/{id}/{file}")));
        let [status, line] =
            [status.ok()?, line.ok()?].map(|b| String::from_utf8_lossy(&b).into_owned());
        // After the name come the state, the parent, the group, the session and the terminal.
        let fields = Vec::from_iter(status.rsplit_once(')')?.1.split_whitespace());
        let (has_terminal, arguments) = (*fields.get(4)? != "0", line.split('\0').map(Into::into));
        Some((
            Process { id, has_terminal, arguments: arguments.collect() },
            fields[1].parse().ok()?,
        ))
    };
    let line = iter::successors(read(process::id() as usize), |&(_, parent)| read(parent));
    line.map(|(process, _)| process).collect()
}

/// A process's variables, and its [`ancestry`].
struct Environment<'a>(&'a dyn Fn(&str) -> Option<String>, &'a dyn Fn() -> Vec<Process>);

impl Environment<'_> {
    /// Launchers nest, as in `srun torchrun`, and leave the outer one's variables set. So the
    /// innermost comes first, and the names that anybody's script may set come last.
    fn launcher(&self) -> Result<Option<Launcher>> {
        use LauncherKind::{Mpirun, Torchrun};
        if let Some(setting) = self.0("SHARDWISE_LAUNCHER") {
            ensure!(
                setting == "none",
                "SHARDWISE_LAUNCHER is {setting:?}; it can only be \"none\""
            );
            return Ok(None);
        }
        let has = |name| self.0(name).is_some();
        // Each of torchrun's agents counts its own restarts, so that count is no part of the job.
        let torchrun = || self.read(Torchrun, TORCHRUN, &["TORCHELASTIC_RUN_ID"]);
        let launcher = if has("TORCHELASTIC_RUN_ID") {
            torchrun()?
        } else if has(OPEN_MPI[0]) {
            self.read(Mpirun, OPEN_MPI, &["PMIX_NAMESPACE"])?
        } else if has(MPICH[0]) && has(MPICH[2]) {
            self.mpich()?
        } else if has("PMI_ID") && has("PMI_PORT") && !has(MPICH[0]) {
            return Err(usage!(
                "`mpiexec -pmi-port` does not tell a process the size of its job; leave that option \
                 out, or set SHARDWISE_LAUNCHER=none if each process is its own job"
            ));
        } else if let Some(step) = self.slurm_step()? {
            step
        } else if has(MPICH[0]) && has(MPICH[1]) && !has("SLURM_STEP_ID") {
            self.mpich()?
        } else if has(TORCHRUN[0]) && has(TORCHRUN[1]) {
            torchrun()?
        } else {
            return Ok(None);
        };
        Ok(Some(launcher))
    }

    /// MPICH names a job in no variable. But its proxy on each host is told where mpiexec listens.
    fn mpich(&self) -> Result<Launcher> {
        let job = self.1().into_iter().find_map(|process| {
            process.arguments.into_iter().skip_while(|word| word != "--control-port").nth(1)
        });
        let launcher = self.read(LauncherKind::Mpirun, MPICH, &[])?;
        Ok(Launcher { job: job.unwrap_or_default(), ..launcher })
    }

    /// Whether this process was started from the shell of `srun --pty`, which is the step's task 0.
    /// Steps that are started from there inherit its variable, but their tasks have no terminal.
    fn is_in_slurm_shell(&self) -> Result<bool> {
        if self.0("SLURM_PTY_PORT").is_none() || self.number("SLURM_PROCID")? != Some(0) {
            return Ok(false);
        }
        let (task, ancestry) = (self.number("SLURM_TASK_PID")?, self.1());
        let task = ancestry.iter().position(|process| Some(process.id) == task);
        Ok(task.is_none_or(|at| at > 0 && ancestry[at].has_terminal))
    }

    /// `sbatch` and `salloc` set a rank and a number of tasks too, but start only one process.
    fn slurm_step(&self) -> Result<Option<Launcher>> {
        let size = match (self.number("SLURM_STEP_ID")?, self.0("SLURM_STEP_NUM_TASKS")) {
            (Some(SPECIAL_STEPS..), _) | (None, None) => return Ok(None),
            (_, Some(_)) => "SLURM_STEP_NUM_TASKS",
            (_, None) => "SLURM_NTASKS",
        };
        if self.number(size)?.is_none_or(|size| size == 1) || self.is_in_slurm_shell()? {
            return Ok(None);
        }
        let names = ["SLURM_PROCID", size, "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"];
        let job = ["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"];
        self.read(LauncherKind::Srun, names, &job).map(Some)
    }

    fn read(&self, kind: LauncherKind, names: Names, job: &[&str]) -> Result<Launcher> {
        let required = |name| {
            self.number(name)?.ok_or_else(|| {
                usage!(
                    "this process seems to have been started by {kind}, but {name} is not set; \
                     set SHARDWISE_LAUNCHER=none if it was not"
                )
            })
        };
        let (rank, size) = (required(names[0])?, required(names[1])?);
        ensure!(rank < size, "{} is {rank}, but {} is only {size}", names[0], names[1]);
        let local_rank = self.number(names[2])?.unwrap_or(0);
        let local_size = match kind {
            LauncherKind::Srun => self.tasks_on_node(names[3])?,
            _ => self.number(names[3])?,
        };
        let local_size = local_size.unwrap_or(local_rank.saturating_add(1));
        ensure!(
            local_rank < local_size && local_size <= size,
            "{} and {} make this process number {local_rank} of {local_size} on its host, which \
             does not fit a job of {size}",
            names[2],
            names[3]
        );
        let job = job.iter().filter_map(|name| self.0(name)).collect::<Vec<_>>().join(".");
        Ok(Launcher { kind, rank, size, local_rank, local_size, job })
    }

    /// This node's entry in a list such as `8(x3),4`.
    fn tasks_on_node(&self, name: &str) -> Result<Option<usize>> {
        let Some(list) = self.0(name) else { return Ok(None) };
        let mut node = self.number("SLURM_NODEID")?.unwrap_or(0);
        let entries = list.split(',').map_while(|entry| {
            let repeated = entry.strip_suffix(')').and_then(|entry| entry.split_once("(x"));
            let (tasks, nodes) = repeated.unwrap_or((entry, "1"));
            Some((tasks.parse().ok()?, nodes.parse::<usize>().ok()?))
        });
        for (tasks, nodes) in entries {
            match node.checked_sub(nodes) {
                Some(later) => node = later,
                None => return Ok(Some(tasks)),
            }
        }
        Err(usage!("{name} is {list:?}, which gives no number of tasks for this node"))
    }

    fn number(&self, name: &str) -> Result<Option<usize>> {
        let parse = |text: String| {
            text.trim().parse().map_err(|_| usage!("{name} is {text:?}, not a whole number"))
        };
        self.0(name).map(parse).transpose()
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// The launcher in an environment written as `A=1 B=2`.
    pub(crate) fn detect(environment: &str) -> Result<Option<Launcher>> {
        Environment(&|name| lookup(environment, name), &ancestors).launcher()
    }

    /// This process is number 1. Its parent has a terminal, and the next one is MPICH's proxy.
    fn ancestors() -> Vec<Process> {
        let process = |(id, has_terminal, line): (_, _, &str)| Process {
            id,
            has_terminal,
            arguments: line.split(' ').map(Into::into).collect(),
        };
        let proxy = "hydra_pmi_proxy --control-port node1:4321 --proxy-id 0";
        [(1, true, "shardwise"), (2, true, "bash"), (3, false, proxy)].map(process).into()
    }

    pub(crate) fn lookup(environment: &str, name: &str) -> Option<String> {
        let mut pairs = environment.split_whitespace().filter_map(|pair| pair.split_once('='));
        pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into())
    }

    fn describe(environment: &str) -> String {
        let text = |l: Launcher| format!("{l}, {} of {}, {:?}", l.local_rank, l.local_size, l.job);
        detect(environment).unwrap().map_or("none".into(), text)
    }

    const STEP: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=11 \
                        SLURM_LOCALID=1 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=4(x2),3";

    #[test]
    fn the_innermost_launcher_is_the_one_detected() {
        assert_eq!(describe(STEP), "srun (rank 9 of 11), 1 of 3, \"7.0\"");
        let by_hand = format!("{STEP} RANK=0 WORLD_SIZE=2 PMI_RANK=9 PMI_SIZE=11");
        assert_eq!(describe(&by_hand), describe(STEP));
        let mpich = format!("{STEP} PMI_RANK=2 PMI_SIZE=3 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1");
        assert_eq!(describe(&mpich), "mpirun (rank 2 of 3), 0 of 1, \"node1:4321\"");
        let open_mpi = format!("{STEP} OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=5");
        assert_eq!(describe(&open_mpi), "mpirun (rank 1 of 5), 0 of 1, \"\"");
        let torchrun = format!(
            "{open_mpi} RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 \
             TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=2"
        );
        assert_eq!(describe(&torchrun), "torchrun (rank 3 of 4), 1 of 2, \"none\"");
        assert_eq!(describe(&format!("{torchrun} SHARDWISE_LAUNCHER=none")), "none");
    }

    #[test]
    fn batch_scripts_and_shells_are_not_launches() {
        for environment in [
            "",
            "WORLD_SIZE=8",
            "SLURM_PROCID=0 SLURM_NTASKS=8",
            "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_ID=4294967290",
            "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_STEP_ID=0 PMI_RANK=0 PMI_SIZE=1",
        ] {
            assert_eq!(describe(environment), "none", "{environment}");
        }
    }

    #[test]
    fn the_shell_of_a_step_is_no_rank_but_the_tasks_that_it_starts_are() {
        let step = "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=8 SLURM_PTY_PORT=40000";
        for (more, expected) in [
            ("SLURM_PROCID=0", "none"),
            ("SLURM_PROCID=0 SLURM_TASK_PID=2", "none"),
            ("SLURM_PROCID=0 SLURM_TASK_PID=1", "srun (rank 0 of 8)"),
            ("SLURM_PROCID=0 SLURM_TASK_PID=3", "srun (rank 0 of 8)"),
            ("SLURM_PROCID=5 SLURM_TASK_PID=2", "srun (rank 5 of 8)"),
        ] {
            assert!(describe(&format!("{step} {more}")).starts_with(expected), "{more}");
        }
    }

    #[test]
    fn a_malformed_variable_is_named() {
        for (environment, name) in [
            ("RANK=two WORLD_SIZE=4", "RANK is \"two\""),
            ("RANK=4 WORLD_SIZE=4", "WORLD_SIZE is only 4"),
            ("RANK=0 WORLD_SIZE=2 LOCAL_RANK=5", "LOCAL_RANK"),
            ("OMPI_COMM_WORLD_RANK=0", "OMPI_COMM_WORLD_SIZE is not set"),
            (&format!("SLURM_NODEID=3 {STEP}"), "SLURM_STEP_TASKS_PER_NODE"),
            ("PMI_ID=1 PMI_PORT=node1:4321 MPI_LOCALRANKID=1", "`mpiexec -pmi-port`"),
            ("SHARDWISE_LAUNCHER=ssh", "SHARDWISE_LAUNCHER"),
        ] {
            let error = detect(environment).unwrap_err();
            assert!(error.message().contains(name), "{error}");
        }
    }
}
