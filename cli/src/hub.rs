//! The files that `--model` names, and the progress of their download.

use std::io::{self, IsTerminal};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use shardwise::models::{Download, Source};
use shardwise::{Result, ensure};

use crate::output;

pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// The model that `--model` and `--revision` name. Downloads are told of on standard error.
pub fn source(model: &Path, revision: Option<&str>) -> Result<Source> {
    ensure!(
        model.join("config.json").exists() || !model.join("adapter_config.json").exists(),
        "{} holds an adapter; give it as --adapter, with the model that it is for as --model",
        model.display()
    );
    let source = match revision {
        Some(revision) => Source::at(model, revision).map_err(|error| error.about("--revision")),
        None => Source::open(model),
    };
    let bar = Mutex::new(None);
    Ok(source?.on_download(move |download| {
        show(download, &mut bar.lock().unwrap_or_else(PoisonError::into_inner));
    }))
}

/// Fetches the files that an export copies, and warns of those that it may lack.
pub fn fetch_for_export(source: &Source) -> Result<()> {
    let unknown = source.fetch_copied_files()?.join(", ");
    if !unknown.is_empty() {
        output::note(format_args!(
            "the hub does not give these files, so the export lacks them even if {source} has them: \
             {unknown}"
        ));
    }
    Ok(())
}

fn show(download: Download<'_>, bar: &mut Option<ProgressBar>) {
    const TEMPLATE: &str = "{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left";
    match download {
        Download::Waiting { file, .. } => {
            output::note(format_args!("waiting for another process to download {file}"));
        }
        Download::Started { file, size, .. } if io::stderr().is_terminal() => {
            let new = size.map_or_else(ProgressBar::no_length, ProgressBar::new);
            ProgressStyle::with_template(TEMPLATE).into_iter().for_each(|s| new.set_style(s));
            let new = new.with_message(output::one_line(file));
            *bar = Some(new.with_finish(ProgressFinish::AndClear));
        }
        Download::Started { file, size, .. } => {
            let size = size.map_or(String::new(), |size| format!(" ({})", HumanBytes(size)));
            output::note(format_args!("downloading {file}{size}"));
        }
        Download::Received { bytes, .. } => bar.iter().for_each(|bar| bar.set_position(bytes)),
        Download::Ended => *bar = None,
        _ => {}
    }
}
