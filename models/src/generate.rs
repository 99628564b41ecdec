//! Continuing a prompt, token by token.

use std::collections::BTreeMap;
use std::time::Instant;

use serde::Serialize;
use shardwise_parallel::Module;
use shardwise_tensor::seam::fused::{self, RandomKey, Sampling};
use shardwise_tensor::{DType, Result, Tensor, ensure};

use crate::penalty::RepetitionPenalty;
use crate::{Cache, Config, LanguageModel};

/// The options of a generation. All ranks run it together, and all get the same tokens.
#[derive(Clone, Debug)]
#[must_use = "nothing is generated until `run`"]
pub struct Generate {
    max_new_tokens: usize,
    /// Each token is drawn from the stream of its own step.
    sampling: Sampling,
    stop_tokens: Option<Vec<u32>>,
    repeat: Option<usize>,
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
    /// Each token's natural-log probability under the model, before any penalty, temperature and
    /// top-p.
    pub logprobs: Vec<f32>,
    /// Why it ended.
    pub stop: Stop,
    /// The prompt's tokens over the time to the first new token.
    pub prefill_tokens_per_s: Option<f64>,
    /// The later tokens over their time.
    pub decode_tokens_per_s: Option<f64>,
    /// This rank's collectives for one token, by name.
    pub collectives_per_token: BTreeMap<&'static str, usize>,
}

impl Generate {
    /// Greedy generation of at most `max_new_tokens`, up to one of the model's stop tokens. The
    /// repetition penalty of the model's `generation_config.json` applies, here and to sampling.
    pub fn new(max_new_tokens: usize) -> Self {
        let key = RandomKey { seed: 0, stream: 0 };
        let sampling = Sampling { temperature: 0.0, top_p: 1.0, key };
        Self { max_new_tokens, sampling, stop_tokens: None, repeat: None }
    }

    /// Samples from the logits divided by `temperature`. At 0, the likeliest token is taken.
    pub fn temperature(self, temperature: f64) -> Self {
        Self { sampling: Sampling { temperature, ..self.sampling }, ..self }
    }

    /// Samples only among the fewest tokens that have this share of the probability.
    pub fn top_p(self, top_p: f64) -> Self {
        Self { sampling: Sampling { top_p, ..self.sampling }, ..self }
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

    /// Checks the options and the prompt, as [`run`](Self::run) does, before any weight is at hand.
    pub fn check(&self, config: &Config, prompt: &[u32]) -> Result<()> {
        config.decoding.check()?;
        self.sampling.check()?;
        ensure!(self.repeat != Some(0), "repeat must be at least 1");
        ensure!(!prompt.is_empty(), "the prompt is empty; it needs at least one token");
        config
            .check_tokens(prompt)
            .and(config.check_positions(prompt.len()))
            .map_err(|e| e.about("the prompt"))?;
        config
            .check_tokens(self.stop_tokens.as_deref().unwrap_or(&[]))
            .map_err(|e| e.about("the stop tokens"))?;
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
        each: impl FnMut(u32) -> Result<()>,
    ) -> Result<Generation> {
        self.check(model.config(), prompt)?;
        model.materialize()?;
        // Ranks finish reading at different times, which is not the first token's fault.
        let mesh = model.mesh();
        mesh.world().group(mesh.ranks())?.barrier()?.wait()?;

        let mut cache = Cache::new(self.positions(model.config(), prompt));
        let mut first = self.once(model, prompt, &mut cache, true, each)?;
        if let Some(times) = self.repeat {
            let again = |_| self.once(model, prompt, &mut cache, false, |_| Ok(()));
            let runs = (0..times).map(again).collect::<Result<Vec<_>>>()?;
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

    /// The `step`-th token from one row of logits, and its log probability under the model.
    fn choose(
        &self,
        logits: &Tensor,
        step: usize,
        penalty: Option<&mut RepetitionPenalty>,
    ) -> Result<(u32, f32)> {
        let key = RandomKey { stream: step as u64, ..self.sampling.key };
        let (how, logits) =
            ([Sampling { key, ..self.sampling }], logits.reshape(&[1, logits.numel()])?);
        let (token, logprob) = match penalty {
            None => fused::sample(&logits, &how)?,
            Some(penalty) => {
                let logits = logits.to_dtype(DType::F32)?;
                let (token, _) = fused::sample(&penalty.apply(&logits)?, &how)?;
                penalty.note(&token)?;
                let logprob = logits.softmax(true)?.index_select(1, &token)?;
                (token, logprob)
            }
        };
        let logprob = logprob.to_vec::<f32>()?[0];
        ensure!(
            logprob.is_finite(),
            "the model's logits are not finite: its weights are damaged, or overflow this dtype"
        );
        Ok((token.to_vec::<i64>()?[0] as u32, logprob))
    }

    fn once(
        &self,
        model: &LanguageModel,
        prompt: &[u32],
        cache: &mut Cache,
        counting: bool,
        mut each: impl FnMut(u32) -> Result<()>,
    ) -> Result<Generation> {
        let (config, device) = (model.config(), model.mesh().device());
        let stop_tokens = self.stop_tokens.as_deref().unwrap_or(config.stop_tokens());
        let penalty = |by| RepetitionPenalty::new(by, prompt, config.vocabulary, device);
        let mut penalty = config.decoding.repetition_penalty.map(penalty).transpose()?;
        let (mut tokens, mut logprobs, mut seconds) = (Vec::new(), Vec::new(), Vec::new());
        let mut collectives_per_token = BTreeMap::new();
        cache.len = 0;
        let stop = loop {
            let step = tokens.len();
            let input = match tokens.last() {
                Some(last) if stop_tokens.contains(last) => break Stop::Token,
                _ if step == self.max_new_tokens => break Stop::Length,
                _ if cache.len() == config.context => break Stop::Context,
                Some(last) => std::slice::from_ref(last),
                None => prompt,
            };
            let start = Instant::now();
            // The prompt's pass stands in for a decoding step only if none follows.
            let logits = if counting && step <= 1 {
                let (logits, log) =
                    model.mesh().world().record(|| next_logits(model, input, cache))?;
                collectives_per_token = log.counts();
                logits
            } else {
                next_logits(model, input, cache)?
            };
            let (token, logprob) = self.choose(&logits, step, penalty.as_mut())?;
            seconds.push(start.elapsed().as_secs_f64());
            tokens.push(token);
            logprobs.push(logprob);
            each(token)?;
        };
        let later = seconds.get(1..).filter(|later| !later.is_empty());
        Ok(Generation {
            tokens,
            logprobs,
            stop,
            prefill_tokens_per_s: seconds.first().map(|first| prompt.len() as f64 / first),
            decode_tokens_per_s: later.map(|later| later.len() as f64 / later.iter().sum::<f64>()),
            collectives_per_token,
        })
    }
}

/// The logits that follow `tokens`, whole on every rank.
fn next_logits(model: &LanguageModel, tokens: &[u32], cache: &mut Cache) -> Result<Tensor> {
    let ids = model.batch(tokens.iter().map(|&id| id.into()).collect(), [1, tokens.len()])?;
    model.forward_cached(&ids, cache)?.full_tensor()
}

pub(crate) fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    let upper = values.get(values.len() / 2)?;
    Some(upper.midpoint(values[(values.len() - 1) / 2]))
}
