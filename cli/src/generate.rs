//! `shardwise generate`

use std::path::PathBuf;
use std::str::FromStr;
use std::{fmt, mem};

use serde::Serialize;
use shardwise::models::{Generate, Generation, Parallelism, Stop, TextStream};
use shardwise::{DType, MeshShape, Result};

use crate::global::Global;
use crate::hub::{self, DEFAULT_MODEL};
use crate::output;
use crate::parallelism::Stages;

/// Continue a prompt with a Hugging Face model, tensor-parallel
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("input").required(true))]
pub struct Args {
    /// A hub id, or a folder that transformers saved
    #[arg(long, value_name = "ID|DIR", default_value = DEFAULT_MODEL)]
    model: PathBuf,
    /// The branch, tag or commit of a model on the hub [default: main]
    #[arg(long, value_name = "REV")]
    revision: Option<String>,
    /// The ranks, such as tp=4, or ep=2,tp=2 for a model with experts
    #[arg(long, default_value = "tp=1")]
    mesh: MeshShape,
    /// The text to continue, as it stands: no chat template is applied
    #[arg(long, group = "input", value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Token ids to continue, such as 1,2,3, for which no tokenizer is needed
    #[arg(long, group = "input", value_name = "IDS", allow_hyphen_values = true)]
    tokens: Option<Ids>,
    /// The most tokens to add
    #[arg(long, value_name = "N", default_value_t = 64)]
    max_new_tokens: usize,
    /// What the weights are converted to: f32, bf16, f16 or f64
    #[arg(long, default_value = "f32")]
    dtype: DType,
    /// Sum half precision over ranks as it is: half the bytes, but more rounding
    #[arg(long)]
    narrow_wire: bool,
    #[command(flatten)]
    stages: Stages,
    /// Sample at this temperature [default: 0, which is greedy, or 1 with --top-p]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f64>,
    /// Sample among the fewest tokens that have this share of the probability
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f64>,
    /// The seed of the sampling, which gives the same tokens on any mesh
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Stop after any of these ids in place of the model's own; '' never stops
    #[arg(long, value_name = "IDS")]
    stop_tokens: Option<Ids>,
    /// Warm up once, then report the median speeds of N runs
    #[arg(long, value_name = "N")]
    repeat: Option<usize>,
}

/// Token ids, apart by commas or spaces, perhaps in brackets.
#[derive(Clone)]
struct Ids(Vec<u32>);

impl FromStr for Ids {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let list = text.trim().trim_start_matches('[').trim_end_matches(']');
        let words = list.split(',').flat_map(str::split_whitespace);
        let id = |word: &str| word.parse().map_err(|_| format!("{word:?} is not a token id"));
        words.map(id).collect::<Result<_, _>>().map(Self)
    }
}

#[derive(Serialize)]
struct Report {
    prompt_tokens: Vec<u32>,
    text: Option<String>,
    #[serde(flatten)]
    generation: Generation,
}

impl Args {
    fn options(&self) -> Generate {
        let temperature = self.temperature.unwrap_or(if self.top_p.is_some() { 1.0 } else { 0.0 });
        let mut options = Generate::new(self.max_new_tokens)
            .temperature(temperature)
            .top_p(self.top_p.unwrap_or(1.0))
            .seed(self.seed);
        if let Some(Ids(tokens)) = &self.stop_tokens {
            options = options.stop_tokens(tokens.iter().copied());
        }
        self.repeat.into_iter().fold(options, Generate::repeat)
    }
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let (source, options) = (hub::source(&args.model, args.revision.as_deref())?, args.options());
    // All that can be refused is, before the weights are downloaded.
    let (config, parallelism) = (
        source.config()?,
        Parallelism::inference().narrow_wire(args.narrow_wire).pipeline(args.stages.pipeline()),
    );
    parallelism.check(&config, &args.mesh)?;
    let tokenizer = args.prompt.as_ref().map(|_| source.tokenizer()).transpose()?;
    let prompt = match (&tokenizer, &args.prompt) {
        (Some(tokenizer), Some(text)) => tokenizer.encode(text, true)?,
        _ => args.tokens.map_or(Vec::new(), |Ids(ids)| ids),
    };
    options.check(&config, &prompt)?;
    let pretrained = source.pretrained()?;
    // This one has the settings of `generation_config.json` too.
    options.check(pretrained.config(), &prompt)?;

    let generation = global.run(&args.mesh, |mesh| {
        let mut model = pretrained.load(mesh, args.dtype)?;
        model.parallelize(&parallelism)?;
        if global.json || mesh.world().rank() > 0 {
            return options.run(&model, &prompt);
        }
        let mut text = tokenizer.as_ref().map(|tokenizer| tokenizer.stream(&prompt));
        // The prompt waits for the first token, so that a failure to load prints nothing.
        let (mut unprinted, mut comma) = (args.prompt.clone().unwrap_or_default(), "");
        let generation = options.stream(&model, &prompt, |token| {
            let added = match &mut text {
                Some(text) => text.push(token)?,
                None => format!("{}{token}", mem::replace(&mut comma, ",")),
            };
            output::write(&(mem::take(&mut unprinted) + &added))
        })?;
        let end = text.map(TextStream::finish).transpose()?.unwrap_or_default();
        output::write(&format!("{unprinted}{end}\n")).map(|()| generation)
    })?;

    let Some(generation) = generation else { return Ok(()) };
    let text = tokenizer.map(|tokenizer| tokenizer.continuation(&prompt, &generation.tokens));
    let report = Report { text: text.transpose()?, prompt_tokens: prompt, generation };
    if global.json {
        return global.print(&report);
    }
    output::note(report);
    Ok(())
}

/// The line of figures after the text.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Generation { tokens, stop, collectives_per_token, .. } = &self.generation;
        let speed = |speed: Option<f64>| speed.map_or(String::new(), |s| format!(" at {s:.1}/s"));
        write!(
            f,
            "{} prompt tokens{}, {} new{}, {} collectives a token",
            self.prompt_tokens.len(),
            speed(self.generation.prefill_tokens_per_s),
            tokens.len(),
            speed(self.generation.decode_tokens_per_s),
            collectives_per_token.values().sum::<usize>()
        )?;
        f.write_str(if *stop == Stop::Context { "; the model's context is full" } else { "" })
    }
}
