//! The options of every subcommand, and launching ranks with them.

use std::fmt::Display;
use std::path::PathBuf;

use serde::Serialize;
use shardwise::{Backend, DeviceKind, DeviceMesh, Launch, MeshShape, Result};

use crate::trace::Trace;
use crate::{interrupt, output};

#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// Print one JSON object on standard output
    #[arg(long, global = true)]
    pub json: bool,
    /// What the ranks compute on: cpu or cuda
    #[arg(long, global = true, default_value_t)]
    pub device: DeviceKind,
    /// How the ranks communicate: threads, nccl or mpi [default: chosen by device and launcher]
    #[arg(long, global = true)]
    pub backend: Option<Backend>,
    /// Threads for each rank's kernels [default: the ranks share out the cores]
    #[arg(long, global = true, value_name = "N")]
    pub threads: Option<usize>,
    /// Write a Chrome trace of all ranks, which Perfetto opens
    #[arg(long, global = true, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    /// Let --trace, --log and --export replace what they would otherwise leave alone
    #[arg(long, global = true)]
    pub overwrite: bool,
}

impl Global {
    /// Runs `body` on each rank of a mesh, and prints the report that rank 0 returns.
    pub fn launch<R: Serialize + Display + Send>(
        &self,
        shape: &MeshShape,
        body: impl Fn(&DeviceMesh) -> Result<R> + Sync,
    ) -> Result<()> {
        self.run(shape, body)?.map_or(Ok(()), |report| self.print(&report))
    }

    /// Runs `body` on each rank of a mesh. Gives rank 0's result, if that rank is in this process.
    pub fn run<T: Send>(
        &self,
        shape: &MeshShape,
        body: impl Fn(&DeviceMesh) -> Result<T> + Sync,
    ) -> Result<Option<T>> {
        let mut launch = Launch::new(shape.size()).device(self.device);
        if let Some(backend) = self.backend {
            launch = launch.backend(backend);
        }
        if let Some(threads) = self.threads {
            launch = launch.threads(threads);
        }
        let trace = self.trace.as_deref().map(|path| Trace::new(path, self.overwrite));
        let results = interrupt::guarding(|abort| {
            launch.abort_on(abort).run(|world| {
                let body = || body(&DeviceMesh::new(&world, shape)?);
                let result = trace.as_ref().map_or_else(body, |trace| trace.of(&world, body))?;
                Ok((world.rank() == 0).then_some(result))
            })
        });
        trace.into_iter().for_each(Trace::salvage);
        Ok(results?.into_iter().flatten().next())
    }

    /// Prints a report: as JSON under `--json`, and otherwise for people.
    pub fn print(&self, report: &(impl Serialize + Display)) -> Result<()> {
        output::report(report, self.json)
    }
}
