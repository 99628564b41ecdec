//! `shardwise train`

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fmt};

use indicatif::HumanBytes;
use serde::Serialize;
use shardwise::models::{Config, Data, Dataset, Parallelism, Progress, Train, Training};
use shardwise::{DType, Error, ErrorKind, MeshShape, OutputFolder, Result, ensure, usage};

use crate::adapter::Lora;
use crate::data::TrainingFile;
use crate::global::Global;
use crate::hub::{self, DEFAULT_MODEL};
use crate::parallelism::Step;
use crate::progress::{Log, Printer};
use crate::{interrupt, paths};

/// Fine-tune a Hugging Face model on a mesh
#[derive(clap::Args)]
#[command(allow_negative_numbers = true, args_override_self = true)]
pub struct Args {
    /// A hub id, or a folder that transformers saved
    #[arg(long, value_name = "ID|DIR", default_value = DEFAULT_MODEL)]
    model: PathBuf,
    /// The branch, tag or commit of a model on the hub [default: main]
    #[arg(long, value_name = "REV")]
    revision: Option<String>,
    /// Records in a .jsonl file, text, or a .json list of token ids
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// Data of any of those kinds on which the loss is measured after the last step
    #[arg(long, value_name = "FILE")]
    eval_data: Option<PathBuf>,
    /// Also measure it after this many steps
    #[arg(long, value_name = "N", requires = "eval_data")]
    eval_every: Option<u64>,
    /// How often to go through the data
    #[arg(long, value_name = "N", default_value_t = 1)]
    epochs: u64,
    /// Take each epoch in another order
    #[arg(long)]
    shuffle: bool,
    /// The seed of --shuffle, and of a new adapter
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// The ranks, such as fsdp=2,tp=2; the axes are among pp, dp, fsdp, ep, cp, tp and tp2
    #[arg(long, default_value = "tp=1")]
    mesh: MeshShape,
    /// The steps in all, counting those before a resume [default: all of the epochs]
    #[arg(long, value_name = "N")]
    steps: Option<u64>,
    /// The records or rows of a step, over all ranks
    #[arg(long, value_name = "N", default_value_t = 4)]
    batch: usize,
    /// The most positions of each [default: 2048 for records and else 128, or the model's context if shorter]
    #[arg(long, value_name = "N")]
    seq_len: Option<usize>,
    /// The highest learning rate [default: 2e-5, or 2e-4 for an adapter]
    #[arg(long, value_name = "X")]
    lr: Option<f64>,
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
    /// The factor on the loss that spreads tokens over a model's experts
    #[arg(long, value_name = "X", default_value_t = 0.0)]
    router_loss: f64,
    /// The dtype of the weights: f32, bf16, f16 or f64
    #[arg(long, default_value = "f32")]
    dtype: DType,
    #[command(flatten)]
    step: Step,
    /// Run the model's code for each step, and do not compile it
    #[arg(long)]
    eager: bool,
    /// Resume from this folder if it holds a checkpoint, and save there
    #[arg(long, value_name = "DIR")]
    checkpoint: Option<PathBuf>,
    /// The steps between checkpoints; the last step is saved too [default: 100]
    #[arg(long, value_name = "N", requires = "checkpoint")]
    save_every: Option<u64>,
    /// Keep this many checkpoints before the latest, in subfolders
    #[arg(long, value_name = "N", default_value_t = 0, requires = "checkpoint")]
    keep: usize,
    /// Write the trained model as a folder that transformers or peft loads [default: without --checkpoint,
    /// a new folder here]
    #[arg(long, value_name = "DIR")]
    export: Option<PathBuf>,
    /// Drop the trained weights. SHARDWISE_NO_SAVE=1 does so for any run that names no output
    #[arg(long, conflicts_with_all = ["checkpoint", "export"])]
    no_save: bool,
    /// Add a line of JSON to this file for each step
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    #[command(flatten)]
    lora: Lora,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Decay {
    Constant,
    Cosine,
}

impl Args {
    fn options(&self, config: &Config, has_records: bool, has_adapter: bool) -> Result<Train> {
        let usual_length = config.context().min(if has_records { 2048 } else { 128 });
        let mut options = Train::new(self.batch, self.seq_len.unwrap_or(usual_length))
            .learning_rate(self.lr.unwrap_or(if has_adapter { 2e-4 } else { 2e-5 }))
            .epochs(self.epochs)
            .eager(self.eager)
            .router_loss(self.router_loss)
            .merge(self.lora.merge)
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
        options = self.shuffle.then_some(self.seed).into_iter().fold(options, Train::shuffle);
        options = self.eval_every.into_iter().fold(options, Train::eval_every);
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
        let outputs = [
            ("--trace", trace),
            ("--log", self.log.as_deref()),
            ("--checkpoint", checkpoint),
            ("--export", export),
        ];
        for (input, file) in
            [("--data", Some(&self.data)), ("--eval-data", self.eval_data.as_ref())]
        {
            let Some(file) = file else { continue };
            for (option, path) in outputs {
                ensure!(
                    !path.is_some_and(|path| paths::are_same(path, file)),
                    "{option} names the file of {input}, {}",
                    file.display()
                );
            }
            if let Some((folder, name)) = export.zip(file.file_name()) {
                ensure!(
                    !(paths::is_reserved(name.as_ref())
                        && paths::are_same(&folder.join(name), file)),
                    "--export would replace the file of {input}, {}",
                    file.display()
                );
            }
        }
        for (option, path) in &outputs[..2] {
            ensure!(
                path.is_none() || ![checkpoint, export].contains(path),
                "{option} names the folder of --checkpoint or --export"
            );
        }
        ensure!(trace.is_none() || trace != self.log.as_deref(), "--trace and --log name one file");
        if let Some(folder) = checkpoint.filter(|folder| paths::are_same(folder, &self.model)) {
            // A run that exported beside its checkpoint may go on from there.
            ensure!(
                self.resumes(),
                "--checkpoint names the folder of --model, {}; choose another",
                folder.display()
            );
        }
        Ok(())
    }
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let source = hub::source(&args.model, args.revision.as_deref())?;
    // All that can be refused is, before the weights are downloaded.
    args.check_outputs(global.trace.as_deref())?;
    ensure!(
        !args.lora.merge || args.checkpoint.is_none() || args.export.is_some(),
        "--merge is for an export; give --export DIR"
    );
    let unnamed = args.unnamed_export()?;
    let config = source.config()?;
    let parallelism = args.step.applied_to(Parallelism::training());
    parallelism.check(&config, &args.mesh)?;
    let adapter = args.lora.adapter(args.seed)?;
    adapter.iter().try_for_each(|adapter| adapter.check(&config))?;
    let options_for = |has_records| args.options(&config, has_records, adapter.is_some());
    let for_tokens = options_for(false)?;
    let file = TrainingFile::read(&args.data, &source, &config, args.resumes())?;
    let held_out = args
        .eval_data
        .as_ref()
        .map(|path| Dataset::open(path, &config, || source.tokenizer()))
        .transpose()?;
    if let Some(dataset) = file.settled() {
        let data = held_out.iter().fold(dataset.into(), Data::evaluated_on);
        options_for(matches!(dataset, Dataset::Records(_)))?.check(&config, data)?;
    }
    let pretrained = source.pretrained()?;
    let exports = args.export.is_some() || unnamed.is_some();
    if exports {
        hub::fetch_for_export(&source)?;
    }

    let (saves, stopped_after) = (exports || args.checkpoint.is_some(), OnceLock::new());
    global.launch(&Parallelism::mesh_for(&config, &args.mesh)?, |mesh| {
        let mut model = pretrained.load(mesh, args.dtype)?;
        adapter.iter().try_for_each(|adapter| model.adapt(adapter))?;
        model.parallelize(&parallelism)?;
        let fresh = unnamed.as_ref().map(|name| OutputFolder::fresh(mesh, name)).transpose();
        let fresh = fresh
            .map_err(|error| usage!("{}; give --export DIR, or --no-save", error.message()))?;
        let (data, has_records) = file.data(&for_tokens, mesh)?;
        let mut options = options_for(has_records)?;
        if let Some(folder) = args.export.as_deref().or(fresh.as_ref().map(AsRef::as_ref)) {
            options = options.export(&pretrained, folder).overwrite(global.overwrite);
        }
        if saves {
            options = options.stop_on(&interrupt::STOP);
        }
        let printer = || {
            let log =
                args.log.as_ref().map(|path| Log::open(path, global.overwrite)).transpose()?;
            Result::Ok(Printer::new(log, fresh.as_ref().map(AsRef::as_ref), has_records))
        };
        let mut printer = (mesh.world().rank() == 0).then(printer).transpose()?;
        let training =
            options.run(&model, held_out.iter().fold(data, Data::evaluated_on), |progress| {
                if saves && matches!(progress, Progress::Started { .. }) {
                    interrupt::defer();
                }
                printer.iter_mut().for_each(|printer| printer.show(&progress));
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
        let steps: Vec<_> =
            (resumed_from + 1..).zip(losses).filter(|(_, loss)| loss.is_finite()).collect();
        if let Some(((start, first), (end, last))) = steps.first().zip(steps.last()) {
            writeln!(f, "loss {first:.4} at step {start}, {last:.4} at step {end}")?;
            train_tokens_per_s.iter().try_for_each(|speed| write!(f, "{speed:.0} tokens/s, "))?;
            let peak = HumanBytes(self.training.peak_bytes as u64);
            let collectives: usize = self.training.collectives_per_step.values().sum();
            writeln!(f, "{collectives} collectives a step, at most {peak} on rank 0")?;
        } else if losses.is_empty() {
            writeln!(f, "no step was left after step {resumed_from}")?;
        }
        let Training { eval_losses, eval_steps, records_cut, records_without_target, .. } =
            &self.training;
        if let Some((loss, step)) = eval_losses.last().zip(eval_steps.last()) {
            writeln!(f, "eval loss {loss:.4} after step {step}")?;
        }
        if records_cut + records_without_target > 0 {
            writeln!(
                f,
                "records cut short: {records_cut}; records with no target: {records_without_target}"
            )?;
        }
        self.checkpoint.iter().try_for_each(|folder| writeln!(f, "checkpoint: {folder}"))?;
        self.export.iter().try_for_each(|folder| writeln!(f, "export: {folder}"))
    }
}
