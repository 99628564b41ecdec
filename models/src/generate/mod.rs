//! Continuing prompts, token by token: `engine` runs many together, and `sampler` chooses each token.

mod engine;
mod sampler;

use std::collections::BTreeMap;

use serde::Serialize;
use shardwise_parallel::Module;
use shardwise_tensor::seam::fused::{RandomKey, Sampling};
use shardwise_tensor::{Result, ensure};

use self::engine::{Engine, Event};
use crate::{Config, Execution, LanguageModel};

/// The options of a generation. All ranks run it together, and all get the same tokens.
#[derive(Clone, Debug)]
#[must_use = "nothing is generated until `run`"]
pub struct Generate {
    max_new_tokens: usize,
    /// Each token is drawn from the stream of its own step.
    sampling: Sampling,
    top_k: Option<usize>,
    repetition_penalty: Option<f32>,
    stop_tokens: Option<Vec<u32>>,
    batch: Option<usize>,
    prefill_chunk: usize,
    repeat: Option<usize>,
    eager: bool,
}

/// Why a generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Stop {
    /// The last token is a stop token.
    Token,
    /// There are as many tokens as were asked for.
    Length,
    /// The model's context is full.
    Context,
}

/// What a generation gave.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Generation {
    /// The new tokens, with the stop token if there was one.
    pub tokens: Vec<u32>,
    /// Each token's natural-log probability under the model, before any penalty, temperature,
    /// top-k and top-p.
    pub logprobs: Vec<f32>,
    /// Why it ended.
    pub stop: Stop,
    /// The prompt's tokens over the time of the passes that read them.
    pub prefill_tokens_per_s: Option<f64>,
    /// The tokens after the first, over the time of their passes.
    pub decode_tokens_per_s: Option<f64>,
    /// This rank's collectives for one token, by name.
    pub collectives_per_token: BTreeMap<&'static str, usize>,
    /// Its kernel calls in the last pass.
    pub kernels_per_token: u64,
    /// How that pass was made.
    #[serde(flatten)]
    pub execution: Execution,
}

/// What a generation from many prompts gave.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Generations {
    /// One for each prompt, in their order.
    pub results: Vec<Generation>,
    /// The tokens of all prompts, over the time of the passes that read them.
    pub prefill_tokens_per_s: Option<f64>,
    /// The later tokens of all answers, over the time of their passes.
    pub decode_tokens_per_s: Option<f64>,
}

impl Generate {
    /// Greedy generation of at most `max_new_tokens`, up to one of the model's stop tokens. The
    /// repetition penalty of the model's `generation_config.json` applies, here and to sampling.
    pub fn new(max_new_tokens: usize) -> Self {
        let key = RandomKey { seed: 0, stream: 0 };
        let sampling = Sampling { temperature: 0.0, top_p: 1.0, key };
        Self {
            max_new_tokens,
            sampling,
            top_k: None,
            repetition_penalty: None,
            stop_tokens: None,
            batch: None,
            prefill_chunk: 2048,
            repeat: None,
            eager: false,
        }
    }

    /// Samples from the logits divided by `temperature`. At 0, the likeliest token is taken.
    pub fn temperature(self, temperature: f64) -> Self {
        Self { sampling: Sampling { temperature, ..self.sampling }, ..self }
    }

    /// Samples only among the fewest tokens that have this share of the probability.
    pub fn top_p(self, top_p: f64) -> Self {
        Self { sampling: Sampling { top_p, ..self.sampling }, ..self }
    }

    /// Samples only among the `k` likeliest tokens, and any that tie with the last of them.
    pub fn top_k(self, k: usize) -> Self {
        Self { top_k: Some(k), ..self }
    }

    /// Makes the tokens of the text so far less likely, in place of the model's own penalty. 1 is none.
    pub fn repetition_penalty(self, penalty: f32) -> Self {
        Self { repetition_penalty: Some(penalty), ..self }
    }

    /// The most prompts that run together, over all ranks. By default, 16 for each part into which the
    /// mesh cuts a batch.
    pub fn batch(self, prompts: usize) -> Self {
        Self { batch: Some(prompts), ..self }
    }

    /// The most tokens of prompts that a rank reads in one pass, which bounds its activations; 2,048
    /// by default.
    pub fn prefill_chunk(self, tokens: usize) -> Self {
        Self { prefill_chunk: tokens, ..self }
    }

    /// The seed of the sampling, which all ranks must share. It gives the same tokens on any mesh.
    pub fn seed(self, seed: u64) -> Self {
        Self { sampling: Sampling { key: RandomKey { seed, stream: 0 }, ..self.sampling }, ..self }
    }

    /// Stops after any of these tokens, in place of the model's own.
    pub fn stop_tokens(self, tokens: impl IntoIterator<Item = u32>) -> Self {
        Self { stop_tokens: Some(tokens.into_iter().collect()), ..self }
    }

    /// Runs this many more times after the first, and reports the median speeds of those.
    pub fn repeat(self, times: usize) -> Self {
        Self { repeat: Some(times), ..self }
    }

    /// Runs the model's code for each token. Otherwise that pass is [compiled](shardwise_dtensor::compile).
    pub fn eager(self, eager: bool) -> Self {
        Self { eager, ..self }
    }

    /// The part of [`check`](Self::check) that needs no prompt.
    pub fn check_options(&self, config: &Config) -> Result<()> {
        config.decoding.check()?;
        self.sampling.check()?;
        let counts = [
            ("repeat", self.repeat),
            ("top-k", self.top_k),
            ("batch", self.batch),
            ("the prefill chunk", Some(self.prefill_chunk)),
        ];
        for (name, count) in counts {
            ensure!(count != Some(0), "{name} must be at least 1");
        }
        let penalty = self.repetition_penalty.unwrap_or(1.0);
        ensure!(
            penalty > 0.0 && penalty.is_finite(),
            "the repetition penalty is {penalty}, not a positive number"
        );
        config
            .check_tokens(self.stop_tokens.as_deref().unwrap_or(&[]))
            .map_err(|e| e.about("the stop tokens"))
    }

    /// Checks the options and the prompt, as [`run`](Self::run) does, before any weight is at hand.
    pub fn check(&self, config: &Config, prompt: &[u32]) -> Result<()> {
        self.check_options(config)?;
        ensure!(!prompt.is_empty(), "the prompt is empty; it needs at least one token");
        config
            .check_tokens(prompt)
            .and(config.check_positions(prompt.len()))
            .map_err(|e| e.about("the prompt"))?;
        let positions = self.positions(config, prompt);
        config.cache_limit.map_or(Ok(()), |limit| limit.check(positions))
    }

    /// Continues `prompt`.
    pub fn run(&self, model: &LanguageModel, prompt: &[u32]) -> Result<Generation> {
        self.stream(model, prompt, |_| Ok(()))
    }

    /// Continues `prompt`, and calls `each` with every token as it comes. Reading the weights and
    /// the time spent in `each` are left out of the speeds.
    pub fn stream(
        &self,
        model: &LanguageModel,
        prompt: &[u32],
        mut each: impl FnMut(u32) -> Result<()>,
    ) -> Result<Generation> {
        self.check(model.config(), prompt)?;
        let mut all = self.run_engine(model, &[prompt], &mut |event| match event {
            Event::Token(token) => each(token),
            Event::Finished(..) => Ok(()),
        })?;
        let Generations { prefill_tokens_per_s, decode_tokens_per_s, .. } = all;
        Ok(Generation { prefill_tokens_per_s, decode_tokens_per_s, ..all.results.remove(0) })
    }

    /// Continues each of `prompts` as [`run`](Self::run) would, up to [`batch`](Self::batch) at a time.
    /// `finished` gets each answer as soon as it ends, with the index of its prompt.
    ///
    /// The longest prompts start first, so the cache needs room for no more than those.
    pub fn run_many(
        &self,
        model: &LanguageModel,
        prompts: &[impl AsRef<[u32]>],
        mut finished: impl FnMut(usize, &Generation) -> Result<()>,
    ) -> Result<Generations> {
        self.check_options(model.config())?;
        let prompts: Vec<_> = prompts.iter().map(AsRef::as_ref).collect();
        for (index, prompt) in prompts.iter().enumerate() {
            self.check(model.config(), prompt)
                .map_err(|error| error.about(format_args!("prompt {index}")))?;
        }
        self.run_engine(model, &prompts, &mut |event| match event {
            Event::Token(_) => Ok(()),
            Event::Finished(index, generation) => finished(index, generation),
        })
    }

    fn run_engine(
        &self,
        model: &LanguageModel,
        prompts: &[&[u32]],
        listener: &mut dyn FnMut(Event) -> Result<()>,
    ) -> Result<Generations> {
        model.materialize()?;
        // Ranks finish reading at different times, which is not the first token's fault.
        let mesh = model.mesh();
        mesh.world().group(mesh.ranks())?.barrier()?.wait()?;

        let mut engine = Engine::new(self, model, prompts);
        let mut first = engine.run(listener)?;
        if let Some(times) = self.repeat {
            let runs =
                (0..times).map(|_| engine.run(&mut |_| Ok(()))).collect::<Result<Vec<_>>>()?;
            first.prefill_tokens_per_s =
                median(runs.iter().filter_map(|run| run.prefill_tokens_per_s));
            first.decode_tokens_per_s =
                median(runs.iter().filter_map(|run| run.decode_tokens_per_s));
        }
        Ok(first)
    }

    /// How many positions the model will see: the last token is never fed back.
    fn positions(&self, config: &Config, prompt: &[u32]) -> usize {
        prompt.len().saturating_add(self.max_new_tokens.saturating_sub(1)).min(config.context)
    }
}

pub(crate) fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    let upper = values.get(values.len() / 2)?;
    Some(upper.midpoint(values[(values.len() - 1) / 2]))
}
