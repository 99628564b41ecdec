//! How a run is going: a bar on a terminal, a line for each step elsewhere, and `--log`.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use serde_json::json;
use shardwise::models::Progress;
use shardwise::{Error, Result, ensure};

use crate::{output, paths};

/// A bar with the time left, which only a terminal shows.
pub fn bar(length: u64) -> ProgressBar {
    let bar = ProgressBar::new(length).with_finish(ProgressFinish::AndClear);
    ProgressStyle::with_template("{wide_bar} {pos}/{len}, {eta} left{msg}")
        .into_iter()
        .for_each(|style| bar.set_style(style));
    bar
}

/// A line for work of unknown length, which only a terminal shows.
pub fn spinner() -> ProgressBar {
    ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear)
}

/// The file of `--log`. Lines are added to it, so a resumed run goes on there.
pub struct Log<'a> {
    path: &'a Path,
    file: File,
}

impl<'a> Log<'a> {
    pub fn open(path: &'a Path, overwrite: bool) -> Result<Self> {
        const START: &[u8] = b"{\"step\":";
        let (name, failed) = (path.display(), |cause| Error::io(path, cause));
        ensure!(
            !paths::is_reserved(path),
            "--log {name} has the name of a file of a model or a checkpoint; choose another"
        );
        let (mut start, mut end) = (Vec::new(), [b'\n']);
        if path.is_file() {
            let old = File::open(path).map_err(failed)?;
            let last = old.metadata().map_err(failed)?.len().saturating_sub(1);
            old.read_at(&mut end, last).map_err(failed)?;
            old.take(START.len() as u64).read_to_end(&mut start).map_err(failed)?;
        }
        let is_log = START.starts_with(&start);
        ensure!(
            is_log || overwrite,
            "--log {name} names a file that is no log; choose another, or use --overwrite"
        );
        // It may lie in the folder of an output.
        path.parent().into_iter().try_for_each(fs::create_dir_all).map_err(failed)?;
        let file =
            File::options().create(true).write(true).append(is_log).truncate(!is_log).open(path);
        let mut file = file.map_err(failed)?;
        // A run that was killed may have left half a line.
        if is_log && end != [b'\n'] {
            writeln!(file).map_err(failed)?;
        }
        Ok(Self { path, file })
    }

    fn write(&mut self, step: u64, rest: serde_json::Value) -> Result<()> {
        #[derive(Serialize)]
        struct Line {
            step: u64,
            #[serde(flatten)]
            rest: serde_json::Value,
        }
        let line = serde_json::to_string(&Line { step, rest })
            .map_err(|cause| Error::io(self.path, cause))?;
        self.file.write_all((line + "\n").as_bytes()).map_err(|cause| Error::io(self.path, cause))
    }
}

/// Tells of what `train` does.
pub struct Printer<'a> {
    bar: ProgressBar,
    log: Option<Log<'a>>,
    /// The folder that was made for the weights, if the user named none.
    fresh: Option<&'a Path>,
    has_records: bool,
    has_told_of_cut: bool,
}

impl<'a> Printer<'a> {
    pub fn new(log: Option<Log<'a>>, fresh: Option<&'a Path>, has_records: bool) -> Self {
        Self { bar: bar(0), log, fresh, has_records, has_told_of_cut: false }
    }

    pub fn show(&mut self, progress: &Progress) {
        match *progress {
            Progress::Started { done, epochs_done, used, last, .. } => {
                self.bar.set_length(last);
                self.bar.set_position(done);
                self.bar.reset_eta();
                let item = if self.has_records { "record" } else { "token" };
                let epoch = if epochs_done > 0 {
                    format!(" of epoch {}", epochs_done + 1)
                } else {
                    String::new()
                };
                match (done, self.fresh) {
                    (0, None) => {}
                    (0, Some(folder)) => {
                        self.note(format!("the weights will go to {}", folder.display()))
                    }
                    _ => self.note(format!(
                        "resuming after step {done} of {last}, at {item} {used}{epoch}"
                    )),
                }
            }
            Progress::Stepped {
                step,
                epoch,
                tokens,
                cut,
                without_target,
                loss,
                grad_norm,
                learning_rate,
                tokens_per_s,
                ..
            } => {
                self.log(step, json!({
                    "epoch": epoch, "loss": loss, "grad_norm": grad_norm, "lr": learning_rate, "tokens": tokens,
                    "tokens_per_s": tokens_per_s, "records_cut": cut, "records_without_target": without_target,
                }));
                if cut > 0 && !std::mem::replace(&mut self.has_told_of_cut, true) {
                    self.note("some records are longer than --seq-len, and are cut short".into());
                }
                let figures = match tokens {
                    0 => "  no record has a target".to_owned(),
                    _ => format!(
                        "  loss {loss:.4}  grad norm {grad_norm:.3}  lr {learning_rate:.2e}  {tokens_per_s:.0} tokens/s"
                    ),
                };
                if self.bar.is_hidden() {
                    output::note(format_args!(
                        "step {step}/{}{figures}",
                        self.bar.length().unwrap_or(step)
                    ));
                }
                self.bar.set_message(figures);
                self.bar.set_position(step);
            }
            Progress::Evaluated { step, loss, cut, without_target, .. } => {
                self.log(step, json!({"eval_loss": loss}));
                let mut line = format!("eval loss {loss:.4} after step {step}");
                if cut + without_target > 0 {
                    line += &format!(
                        "; of --eval-data, {cut} records were cut short by --seq-len, and {without_target} had no target"
                    );
                }
                self.note(line);
            }
            Progress::Saved { step, .. } => self.note(format!("saved step {step}")),
            _ => {}
        }
    }

    fn note(&self, line: String) {
        self.bar.suspend(|| output::note(line));
    }

    /// A log that can't be written is not worth the run.
    fn log(&mut self, step: u64, line: serde_json::Value) {
        if let Some(Err(error)) = self.log.as_mut().map(|log| log.write(step, line)) {
            self.log = None;
            self.note(format!("the log ends here: {}", error.message()));
        }
    }
}
