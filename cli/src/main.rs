//! The `shardwise` command: arguments and printing. The work is the library's.
//!
//! | module | job |
//! |---|---|
//! | `global` | the options of every subcommand, and launching ranks with them |
//! | `output` | reports on standard output, errors on standard error |
//! | `hub` | the files that `--model` names, and the progress of their download |
//! | `data`, `adapter`, `progress` | what `train` takes, its options for LoRA, and how it is going |
//! | `parallelism` | the options that say how a model and its step are spread |
//! | `interrupt`, `trace` | signals, and `--trace` |
//! | `paths`, `options` | outputs that would replace inputs, and options' names in errors |
//!
//! Each subcommand is a module with an `Args` and a `run(args, &Global) -> Result<()>`.

mod adapter;
mod bench;
mod data;
mod doctor;
mod estimate;
mod generate;
mod global;
mod hub;
mod interrupt;
mod layout;
mod options;
mod output;
mod parallelism;
mod paths;
mod plan;
mod progress;
mod schedule;
mod trace;
mod train;

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use shardwise::{Result, ensure};
use tracing_subscriber::EnvFilter;

use crate::global::Global;

/// Device meshes, distributed tensors and tensor parallelism.
#[derive(Parser)]
#[command(name = "shardwise", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: Global,
}

#[derive(Subcommand)]
enum Command {
    Generate(generate::Args),
    Train(train::Args),
    Estimate(estimate::Args),
    Doctor(doctor::Args),
    Layout(layout::Args),
    Plan(plan::Args),
    Schedule(schedule::Args),
    Bench(bench::Args),
}

fn run(Cli { command, global }: Cli) -> Result<()> {
    let starts_ranks = match &command {
        Command::Generate(_) | Command::Train(_) | Command::Bench(_) => true,
        Command::Plan(args) => args.run,
        Command::Doctor(_) => doctor::tries(&global),
        Command::Estimate(_) | Command::Layout(_) | Command::Schedule(_) => false,
    };
    ensure!(
        starts_ranks || global.trace.is_none(),
        "--trace is for the commands that start ranks: generate, train, bench, plan --run and \
         doctor --device cuda"
    );
    match command {
        Command::Generate(args) => generate::run(args, &global),
        Command::Estimate(args) => estimate::run(args, &global),
        Command::Doctor(args) => doctor::run(args, &global),
        Command::Train(args) => train::run(args, &global),
        Command::Layout(args) => layout::run(args, &global),
        Command::Plan(args) => plan::run(args, &global),
        Command::Schedule(args) => schedule::run(args, &global),
        Command::Bench(args) => bench::run(args, &global),
    }
}

fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return output::refuse_arguments(&error),
    };
    if let Ok(filter) = EnvFilter::try_from_env("SHARDWISE_LOG") {
        let logger = tracing_subscriber::fmt().with_env_filter(filter).with_writer(io::stderr);
        // It would tell of a closed standard error on standard error, and panic.
        logger.log_internal_errors(false).with_ansi(io::stderr().is_terminal()).init();
    }
    match interrupt::install().and_then(|()| run(cli)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => output::fail(&options::in_place_of_methods(error)),
    }
}
