//! `shardwise train`

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fmt};

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use shardwise::models::{Config, Parallelism, Progress, Train, Training};
use shardwise::{DType, Error, ErrorKind, MeshShape, OutputFolder, Result, ensure, usage};

use crate::data::Data;
use crate::global::Global;
use crate::hub::{self, DEFAULT_MODEL};
use crate::parallelism::Step;
use crate::{interrupt, output, paths};

/// Fine-tune a Hugging Face model on a mesh
#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// A hub id, or a folder that transformers saved
    #[arg(long, value_name = "ID|DIR", default_value = DEFAULT_MODEL)]
    model: PathBuf,
    /// The branch, tag or commit of a model on the hub [default: main]
    #[arg(long, value_name = "REV")]
    revision: Option<String>,
    /// A text file, or a .json list of token ids
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// The ranks, such as fsdp=2,tp=2; the axes are among pp, dp, fsdp, ep, cp, tp and tp2
    #[arg(long, default_value = "tp=1")]
    mesh: MeshShape,
    /// The steps in all, counting those before a resume [default: one pass over the data]
    #[arg(long, value_name = "N")]
    steps: Option<u64>,
    /// The rows of a step, over all ranks
    #[arg(long, value_name = "N", default_value_t = 4)]
    batch: usize,
    /// The positions of a row [default: 128, or the model's context if that is shorter]
    #[arg(long, value_name = "N")]
    seq_len: Option<usize>,
    /// The highest learning rate
    #[arg(long, value_name = "X", default_value = "2e-5")]
    lr: f64,
    /// The steps over which the rate rises
    #[arg(long, value_name = "N", default_value_t = 0)]
    warmup: u64,
    /// What the rate does after the warm-up
    #[arg(long, value_enum, default_value = "constant")]
    schedule: Decay,
    /// The rate at which the cosine ends [default: 0]
    #[arg(long, value_name = "X")]
    min_lr: Option<f64>,
    /// AdamW's weight decay
    #[arg(long, value_name = "X", default_value_t = 0.01)]
    weight_decay: f64,
    /// The limit on the gradient norm, or inf
    #[arg(long, value_name = "X", default_value_t = 1.0)]
    clip: f64,
    /// The dtype of the weights: f32, bf16, f16 or f64
    #[arg(long, default_value = "f32")]
    dtype: DType,
    #[command(flatten)]
    step: Step,
    /// Resume from this folder if it holds a checkpoint, and save there
    #[arg(long, value_name = "DIR")]
    checkpoint: Option<PathBuf>,
    /// The steps between checkpoints; the last step is saved too [default: 100]
    #[arg(long, value_name = "N", requires = "checkpoint")]
    save_every: Option<u64>,
    /// Keep this many checkpoints before the latest, in subfolders
    #[arg(long, value_name = "N", default_value_t = 0, requires = "checkpoint")]
    keep: usize,
    /// Write the trained model as a folder that transformers loads [default: without --checkpoint,
    /// a new folder here]
    #[arg(long, value_name = "DIR")]
    export: Option<PathBuf>,
    /// Drop the trained weights. SHARDWISE_NO_SAVE=1 does so for any run that names no output
    #[arg(long, conflicts_with_all = ["checkpoint", "export"])]
    no_save: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Decay {
    Constant,
    Cosine,
}

impl Args {
    fn options(&self, config: &Config) -> Result<Train> {
        let mut options = Train::new(self.batch, self.seq_len.unwrap_or(config.context().min(128)))
            .learning_rate(self.lr)
            .warmup(self.warmup)
            .weight_decay(self.weight_decay)
            .clip(self.clip);
        if self.schedule == Decay::Cosine {
            options = options.cosine(self.min_lr.unwrap_or(0.0));
        } else {
            ensure!(self.min_lr.is_none(), "--min-lr needs --schedule cosine");
        }
        if let Some(folder) = &self.checkpoint {
            options = options.checkpoint(folder).save_every(self.save_every.unwrap_or(100));
            options = options.keep(self.keep);
        }
        Ok(self.steps.into_iter().fold(options, Train::steps))
    }

    fn resumes(&self) -> bool {
        self.checkpoint.as_ref().is_some_and(|folder| folder.join("checkpoint.index.json").exists())
    }

    /// Where a run that names no output keeps its weights, unless it is to drop them.
    fn unnamed_export(&self) -> Result<Option<PathBuf>> {
        let setting = env::var_os("SHARDWISE_NO_SAVE").unwrap_or_default();
        let drops = match setting.to_string_lossy().trim().to_lowercase().as_str() {
            "" | "0" | "false" => self.no_save,
            "1" | "true" => true,
            _ => return Err(usage!("SHARDWISE_NO_SAVE is {setting:?}, not 1 or 0")),
        };
        let is_named = self.checkpoint.is_some() || self.export.is_some();
        let model = self.model.canonicalize().unwrap_or_else(|_| self.model.clone());
        let name = model.file_name().map_or("model".into(), |name| name.to_string_lossy());
        Ok((!drops && !is_named).then(|| format!("tuned-{}", name.trim()).into()))
    }

    /// Refuses an output that names an input, but for an export over the model.
    fn check_outputs(&self, trace: Option<&Path>) -> Result<()> {
        let (checkpoint, export) = (self.checkpoint.as_deref(), self.export.as_deref());
        for (option, path) in
            [("--trace", trace), ("--checkpoint", checkpoint), ("--export", export)]
        {
            let is_data = path.is_some_and(|path| paths::are_same(path, &self.data));
            ensure!(!is_data, "{option} names the file of --data, {}", self.data.display());
        }
        ensure!(
            trace.is_none() || ![checkpoint, export].contains(&trace),
            "--trace names the folder of --checkpoint or --export"
        );
        if let Some(folder) = checkpoint.filter(|folder| paths::are_same(folder, &self.model)) {
            // A run that exported beside its checkpoint may go on from there.
            ensure!(
                self.resumes(),
                "--checkpoint names the folder of --model, {}; choose another",
                folder.display()
            );
        }
        if let Some((folder, name)) = export.zip(self.data.file_name()) {
            ensure!(
                !(paths::is_reserved(name.as_ref())
                    && paths::are_same(&folder.join(name), &self.data)),
                "--export would replace the file of --data, {}",
                self.data.display()
            );
        }
        Ok(())
    }
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let source = hub::source(&args.model, args.revision.as_deref())?;
    // All that can be refused is, before the weights are downloaded.
    args.check_outputs(global.trace.as_deref())?;
    let unnamed = args.unnamed_export()?;
    let config = source.config()?;
    let parallelism = args.step.applied_to(Parallelism::training());
    parallelism.check(&config, &args.mesh)?;
    let options = args.options(&config)?;
    let data = Data::read(&args.data, &source, (&options, &config), args.resumes())?;
    let pretrained = source.pretrained()?;
    let exports = args.export.is_some() || unnamed.is_some();
    if exports {
        hub::fetch_for_export(&source)?;
    }

    let (saves, stopped_after) = (exports || args.checkpoint.is_some(), OnceLock::new());
    global.launch(&args.mesh, |mesh| {
        let mut model = pretrained.load(mesh, args.dtype)?;
        model.parallelize(&parallelism)?;
        let fresh = unnamed.as_ref().map(|name| OutputFolder::fresh(mesh, name)).transpose();
        let fresh = fresh
            .map_err(|error| usage!("{}; give --export DIR, or --no-save", error.message()))?;
        let mut options = options.clone();
        if let Some(folder) = args.export.as_deref().or(fresh.as_ref().map(AsRef::as_ref)) {
            options = options.export(&pretrained, folder).overwrite(global.overwrite);
        }
        if saves {
            options = options.stop_on(&interrupt::STOP);
        }
        let mut print =
            (mesh.world().rank() == 0).then(|| printer(fresh.as_ref().map(AsRef::as_ref)));
        let training = options.run(&model, data.tokens(&options, mesh)?, |progress| {
            if saves && matches!(progress, Progress::Started { .. }) {
                interrupt::defer();
            }
            print.iter_mut().for_each(|print| print(&progress));
        })?;
        if training.stopped {
            stopped_after.get_or_init(|| training.resumed_from + training.losses.len() as u64);
        }
        let shown = |folder: &PathBuf| folder.display().to_string();
        let [checkpoint, export] =
            [&args.checkpoint, &training.export].map(|at| at.as_ref().map(shown));
        Ok(Report { training, checkpoint, export })
    })?;
    stopped_after.get().map_or(Ok(()), |step| {
        Err(Error::new(
            ErrorKind::Aborted,
            format!("interrupted after step {step}, which is saved"),
        ))
    })
}

/// Writes a line for each event, and keeps a bar beneath them on a terminal.
fn printer(fresh: Option<&Path>) -> impl FnMut(&Progress) {
    let bar = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
    if let Ok(style) = ProgressStyle::with_template("{wide_bar} {pos}/{len}, {eta} left") {
        bar.set_style(style);
    }
    move |progress| {
        let line = match *progress {
            Progress::Started { done, tokens_used, last, .. } => {
                bar.set_length(last);
                bar.set_position(done);
                bar.reset_eta();
                match (done, fresh) {
                    (0, None) => return,
                    (0, Some(folder)) => format!("the weights will go to {}", folder.display()),
                    _ => format!("resuming after step {done} of {last}, at token {tokens_used}"),
                }
            }
            Progress::Stepped { step, loss, grad_norm, learning_rate, tokens_per_s, .. } => {
                bar.set_position(step);
                format!(
                    "step {step}/{}  loss {loss:.4}  grad norm {grad_norm:.3}  lr \
                     {learning_rate:.2e}  {tokens_per_s:.0} tokens/s",
                    bar.length().unwrap_or(step)
                )
            }
            Progress::Saved { step, .. } => format!("saved step {step}"),
            _ => return,
        };
        bar.suspend(|| output::note(line));
    }
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    training: Training,
    checkpoint: Option<String>,
    export: Option<String>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Training { resumed_from, losses, train_tokens_per_s, .. } = &self.training;
        if let Some((first, last)) = losses.first().zip(losses.last()) {
            let end = resumed_from + losses.len() as u64;
            writeln!(f, "loss {first:.4} at step {}, {last:.4} at step {end}", resumed_from + 1)?;
            train_tokens_per_s.iter().try_for_each(|speed| write!(f, "{speed:.0} tokens/s, "))?;
            let peak = HumanBytes(self.training.peak_bytes as u64);
            let collectives: usize = self.training.collectives_per_step.values().sum();
            writeln!(f, "{collectives} collectives a step, at most {peak} on rank 0")?;
        } else {
            writeln!(f, "no step was left after step {resumed_from}")?;
        }
        self.checkpoint.iter().try_for_each(|folder| writeln!(f, "checkpoint: {folder}"))?;
        self.export.iter().try_for_each(|folder| writeln!(f, "export: {folder}"))
    }
}
