//! `shardwise generate`

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::OnceLock;
use std::{fmt, mem};

use serde::Serialize;
use shardwise::models::{
    Adapter, Chat, Generate, Generation, LanguageModel, Parallelism, Prompt, Source, Stop,
    TextStream, Tokenizer, read_prompts,
};
use shardwise::{DType, DeviceMesh, Error, MeshShape, Result, usage};

use crate::global::Global;
use crate::hub::{self, DEFAULT_MODEL};
use crate::parallelism::Stages;
use crate::{output, progress};

/// Continue prompts with a Hugging Face model, on a mesh
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("input").required(true))]
pub struct Args {
    /// A hub id, or a folder that transformers saved
    #[arg(long, value_name = "ID|DIR", default_value = DEFAULT_MODEL)]
    model: PathBuf,
    /// The branch, tag or commit of a model on the hub [default: main]
    #[arg(long, value_name = "REV")]
    revision: Option<String>,
    /// A LoRA adapter that peft or an export saved
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,
    /// The ranks, such as tp=4, or ep=2,tp=2 for a model with experts
    #[arg(long, default_value = "tp=1")]
    mesh: MeshShape,
    /// The text to continue as it stands, or with --chat, what the user says
    #[arg(long, group = "input", value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Token ids to continue, such as 1,2,3, for which no tokenizer is needed
    #[arg(long, group = "input", value_name = "IDS", allow_hyphen_values = true)]
    tokens: Option<Ids>,
    /// A .jsonl file in which each line has prompt, messages or tokens
    #[arg(long, group = "input", value_name = "FILE")]
    prompts: Option<PathBuf>,
    /// Put a text prompt through the model's chat template
    #[arg(long, conflicts_with = "tokens")]
    chat: bool,
    /// Start the chat with this system turn; it implies --chat
    #[arg(long, value_name = "TEXT", conflicts_with = "tokens", allow_hyphen_values = true)]
    system: Option<String>,
    /// The most prompts that run together [default: 16 for each rank of dp, fsdp and ep]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
    /// The most tokens of prompts that a rank reads in one pass [default: 2048]
    #[arg(long, value_name = "N")]
    prefill_chunk: Option<usize>,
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
    /// Sample at this temperature [default: 0, which is greedy, or 1 with --top-k or --top-p]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f64>,
    /// Sample among the fewest tokens that have this share of the probability
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f64>,
    /// Sample among this many of the likeliest tokens
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Make the tokens so far this much less likely; 1 is no penalty [default: the model's own]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    repetition_penalty: Option<f32>,
    /// The seed of the sampling, which gives the same tokens on any mesh
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Stop after any of these ids in place of the model's own; '' never stops
    #[arg(long, value_name = "IDS")]
    stop_tokens: Option<Ids>,
    /// Warm up once, then report the median speeds of N runs
    #[arg(long, value_name = "N")]
    repeat: Option<usize>,
    /// Run the model's code for each token, and do not compile it
    #[arg(long)]
    eager: bool,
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

struct Encoded {
    tokens: Vec<u32>,
    /// Whether its answer is wanted as text too.
    is_text: bool,
}

#[derive(Clone, Serialize)]
struct Report {
    prompt_tokens: Vec<u32>,
    text: Option<String>,
    #[serde(flatten)]
    generation: Generation,
}

impl Args {
    fn options(&self) -> Generate {
        let temperature = self
            .temperature
            .unwrap_or(if self.top_p.is_some() || self.top_k.is_some() { 1.0 } else { 0.0 });
        let mut options = Generate::new(self.max_new_tokens)
            .eager(self.eager)
            .temperature(temperature)
            .top_p(self.top_p.unwrap_or(1.0))
            .seed(self.seed);
        if let Some(Ids(tokens)) = &self.stop_tokens {
            options = options.stop_tokens(tokens.iter().copied());
        }
        options = self.top_k.into_iter().fold(options, Generate::top_k);
        options = self.repetition_penalty.into_iter().fold(options, Generate::repetition_penalty);
        options = self.batch.into_iter().fold(options, Generate::batch);
        options = self.prefill_chunk.into_iter().fold(options, Generate::prefill_chunk);
        self.repeat.into_iter().fold(options, Generate::repeat)
    }

    fn is_chat(&self) -> bool {
        self.chat || self.system.is_some()
    }

    /// `tokenizer` is loaded for the first prompt that needs it.
    fn encoded(
        &self,
        prompt: Prompt,
        source: &Source,
        tokenizer: &mut Option<Tokenizer>,
    ) -> Result<Encoded> {
        let prompt = match prompt {
            Prompt::Tokens(tokens) => return Ok(Encoded { tokens, is_text: false }),
            Prompt::Text(text) if self.is_chat() => Prompt::Chat(Chat::new().with("user", &text)),
            other => other,
        };
        let tokenizer = match tokenizer {
            Some(tokenizer) => tokenizer,
            none => none.insert(source.tokenizer()?),
        };
        let tokens = match prompt {
            Prompt::Text(text) => tokenizer.encode(&text, true)?,
            Prompt::Chat(chat) => tokenizer
                .encode_chat(&self.system.iter().fold(chat, |chat, text| chat.or_system(text)))?,
            _ => return Err(usage!("this kind of prompt is not supported")),
        };
        Ok(Encoded { tokens, is_text: true })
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
    options.check_options(&config)?;
    let adapter = args.adapter.as_ref().map(Adapter::open).transpose()?;
    adapter.iter().try_for_each(|adapter| adapter.check(&config))?;
    let mut tokenizer = None;
    let mut encode = |prompt| {
        let encoded = args.encoded(prompt, &source, &mut tokenizer)?;
        options.check(&config, &encoded.tokens).map(|()| encoded)
    };
    let prompts = match (&args.prompts, &args.prompt) {
        (Some(path), _) => read_prompts(path, encode)?,
        (_, Some(text)) => vec![encode(Prompt::Text(text.clone()))?],
        _ => vec![encode(Prompt::Tokens(args.tokens.clone().map_or(Vec::new(), |Ids(ids)| ids)))?],
    };
    let pretrained = source.pretrained()?;
    // This one has the settings of `generation_config.json` too.
    options.check_options(pretrained.config())?;

    let load = |mesh: &DeviceMesh| {
        let mut model = pretrained.load(mesh, args.dtype)?;
        adapter.iter().try_for_each(|adapter| model.adapt(adapter))?;
        model.parallelize(&parallelism).map(|()| model)
    };
    let job = Job {
        global,
        mesh: Parallelism::mesh_for(&config, &args.mesh)?,
        load: &load,
        options,
        tokenizer,
    };
    match args.prompts {
        Some(_) => job.answer_all(&prompts),
        None => job.answer(
            &prompts[0],
            args.prompt.as_deref().filter(|_| !args.is_chat()).unwrap_or_default(),
        ),
    }
}

struct Job<'a> {
    global: &'a Global,
    mesh: MeshShape,
    load: &'a (dyn Fn(&DeviceMesh) -> Result<LanguageModel> + Sync),
    options: Generate,
    tokenizer: Option<Tokenizer>,
}

impl Job<'_> {
    /// Writes one answer as it comes, after `echo`.
    fn answer(&self, prompt: &Encoded, echo: &str) -> Result<()> {
        let generation = self.global.run(&self.mesh, |mesh| {
            let model = (self.load)(mesh)?;
            if self.global.json || mesh.world().rank() > 0 {
                return self.options.run(&model, &prompt.tokens);
            }
            let mut text =
                self.tokenizer.as_ref().map(|tokenizer| tokenizer.stream(&prompt.tokens));
            // The echo waits for the first token, so that a failure to load prints nothing.
            let (mut unprinted, mut comma) = (echo.to_owned(), "");
            let generation = self.options.stream(&model, &prompt.tokens, |token| {
                let added = match &mut text {
                    Some(text) => text.push(token)?,
                    None => format!("{}{token}", mem::replace(&mut comma, ",")),
                };
                output::write(&(mem::take(&mut unprinted) + &added))
            })?;
            let end = text.map(TextStream::finish).transpose()?.unwrap_or_default();
            output::write(&format!("{unprinted}{end}\n")).map(|()| generation)
        })?;
        match generation.map(|generation| self.report(prompt, generation)).transpose()? {
            Some(report) if self.global.json => self.global.print(&report),
            report => {
                report.into_iter().for_each(output::note);
                Ok(())
            }
        }
    }

    /// Writes a line of JSON for each answer as it ends. Under `--json` they all come last, also if the
    /// run fails or is interrupted.
    fn answer_all(&self, prompts: &[Encoded]) -> Result<()> {
        #[derive(Serialize)]
        struct Line {
            index: usize,
            #[serde(flatten)]
            report: Report,
        }
        let tokens: Vec<_> = prompts.iter().map(|prompt| &prompt.tokens[..]).collect();
        let finished = vec![OnceLock::new(); prompts.len()];
        let outcome = self.global.run(&self.mesh, |mesh| {
            let bar = (mesh.world().rank() == 0).then(|| progress::bar(prompts.len() as u64));
            self.options.run_many(&(self.load)(mesh)?, &tokens, |index, generation| {
                let Some(bar) = &bar else { return Ok(()) };
                let report = self.report(&prompts[index], generation.clone())?;
                bar.inc(1);
                if self.global.json {
                    finished[index].get_or_init(|| report);
                    return Ok(());
                }
                let line = serde_json::to_string(&Line { index, report })
                    .map_err(|cause| Error::io("standard output", cause))?;
                bar.suspend(|| output::write(&(line + "\n")))
            })
        });
        let whole = outcome.as_ref().ok().and_then(Option::as_ref);
        let summary = Summary {
            results: finished.into_iter().map(OnceLock::into_inner).collect(),
            prefill_tokens_per_s: whole.and_then(|all| all.prefill_tokens_per_s),
            decode_tokens_per_s: whole.and_then(|all| all.decode_tokens_per_s),
        };
        if summary.results.iter().any(Option::is_some) {
            self.global.print(&summary)?;
        } else if whole.is_some() {
            output::note(summary);
        }
        outcome.map(drop)
    }

    fn report(&self, prompt: &Encoded, generation: Generation) -> Result<Report> {
        let tokenizer = self.tokenizer.as_ref().filter(|_| prompt.is_text);
        let text =
            tokenizer.map(|tokenizer| tokenizer.continuation(&prompt.tokens, &generation.tokens));
        Ok(Report { text: text.transpose()?, prompt_tokens: prompt.tokens.clone(), generation })
    }
}

#[derive(Serialize)]
struct Summary {
    results: Vec<Option<Report>>,
    prefill_tokens_per_s: Option<f64>,
    decode_tokens_per_s: Option<f64>,
}

fn speed(tokens_per_s: Option<f64>) -> String {
    tokens_per_s.map_or(String::new(), |speed| format!(" at {speed:.1}/s"))
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [prefill, decode] = [self.prefill_tokens_per_s, self.decode_tokens_per_s].map(speed);
        write!(
            f,
            "{} answers, with prompt tokens{prefill} and new tokens{decode}",
            self.results.len()
        )
    }
}

/// The line of figures after the text.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Generation { tokens, stop, collectives_per_token, .. } = &self.generation;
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
