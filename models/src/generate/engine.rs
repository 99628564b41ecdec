//! Many prompts at once, in one cache.
//!
//! The cache of each data rank is divided into places, each of which holds one sequence at a time. The
//! longest prompts take the places first and settle their sizes, so any later prompt fits any place. A
//! pass has a row for each sequence that takes part, wherever its place is.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::iter::repeat_n;
use std::time::Instant;

use itertools::Itertools;
use shardwise_dtensor::seam::{Replayer, with_claim};
use shardwise_dtensor::{DTensor, no_grad};
use shardwise_tensor::context::kernel_calls;
use shardwise_tensor::{Result, ensure};

use super::sampler::{Row, Sampler};
use super::{Generate, Generation, Generations, Stop};
use crate::attention::Pass;
use crate::parallelism::{data_ranks, row_placements};
use crate::{Cache, Execution, LanguageModel, execution};

const BATCH_PER_RANK: usize = 16;

pub(super) enum Event<'a> {
    Token(u32),
    /// With the index of the prompt.
    Finished(usize, &'a Generation),
}

pub(super) struct Engine<'a> {
    options: &'a Generate,
    model: &'a LanguageModel,
    prompts: &'a [&'a [u32]],
    /// Their indices, longest first.
    order: Vec<usize>,
    /// The first slot of each place. Places are dealt out to the data ranks in turn.
    starts: Vec<usize>,
    ranks: usize,
    /// The positions of the longest sequence.
    horizon: usize,
    cache: Cache,
    sampler: Sampler,
    /// The collectives of a pass that decodes, or until there has been one, of the first pass.
    collectives: BTreeMap<&'static str, usize>,
    has_counted: [bool; 2],
    /// For the passes that read one token of each row.
    replayer: Replayer,
    /// The kernel calls of the last pass.
    kernels: u64,
}

/// A prompt that has a place.
#[derive(Default)]
struct Sequence<'a> {
    index: usize,
    prompt: &'a [u32],
    answer: Vec<u32>,
    logprobs: Vec<f32>,
    /// How many of its tokens are in the cache.
    cached: usize,
    speeds: Speeds,
}

/// The tokens and the seconds of prefill, and of decode.
#[derive(Clone, Copy, Default)]
struct Speeds([(usize, f64); 2]);

impl Speeds {
    fn add(&mut self, decodes: bool, tokens: usize, seconds: f64) {
        let total = &mut self.0[usize::from(decodes)];
        *total = (total.0 + tokens, total.1 + if tokens > 0 { seconds } else { 0.0 });
    }

    fn tokens_per_s(self) -> [Option<f64>; 2] {
        self.0.map(|(tokens, seconds)| (tokens > 0).then(|| tokens as f64 / seconds))
    }
}

impl Sequence<'_> {
    /// The tokens that the model has yet to read.
    fn unread(&self) -> &[u32] {
        match self.cached.checked_sub(self.prompt.len()) {
            Some(answered) => &self.answer[answered..],
            None => &self.prompt[self.cached..],
        }
    }
}

impl<'a> Engine<'a> {
    pub fn new(options: &'a Generate, model: &'a LanguageModel, prompts: &'a [&'a [u32]]) -> Self {
        let (config, ranks) = (model.config(), data_ranks(model.mesh()));
        let order =
            (0..prompts.len()).sorted_by_key(|&index| Reverse(prompts[index].len())).collect_vec();
        let first = order.iter().take(options.batch.unwrap_or(BATCH_PER_RANK * ranks));
        let sizes = first.map(|&index| options.positions(config, prompts[index])).collect_vec();
        let (mut starts, mut taken) = (Vec::new(), vec![0; ranks]);
        for (place, size) in sizes.iter().enumerate() {
            starts.push(taken[place % ranks]);
            taken[place % ranks] += size;
        }
        let horizon = sizes.first().copied().unwrap_or(0);
        let (cache, sampler) = (Cache::shared(taken[0]), Sampler::new(options, config, horizon));
        Self {
            options,
            model,
            prompts,
            order,
            starts,
            ranks,
            horizon,
            cache,
            sampler,
            collectives: BTreeMap::new(),
            has_counted: [false; 2],
            // A prompt has been read by then, and the weights before that.
            replayer: execution::replayer(model.mesh(), options.eager).warm(),
            kernels: 0,
        }
    }

    pub fn run(&mut self, listener: &mut dyn FnMut(Event) -> Result<()>) -> Result<Generations> {
        let mut waiting = self
            .order
            .clone()
            .into_iter()
            .map(|index| Sequence { index, prompt: self.prompts[index], ..Sequence::default() })
            .collect_vec()
            .into_iter();
        let mut places = self.starts.iter().map(|_| waiting.next()).collect_vec();
        let (mut results, mut speeds) = (vec![None; self.prompts.len()], Speeds::default());
        loop {
            for place in &mut places {
                while let Some(stop) = place.as_ref().and_then(|sequence| self.stop_of(sequence)) {
                    let Some(done) = std::mem::replace(place, waiting.next()) else { break };
                    let [prefill_tokens_per_s, decode_tokens_per_s] = done.speeds.tokens_per_s();
                    let (tokens, logprobs, collectives_per_token) =
                        (done.answer, done.logprobs, self.collectives.clone());
                    let result = Generation {
                        tokens,
                        logprobs,
                        stop,
                        prefill_tokens_per_s,
                        decode_tokens_per_s,
                        collectives_per_token,
                        kernels_per_token: self.kernels,
                        execution: Execution::of(&self.replayer),
                    };
                    listener(Event::Finished(done.index, results[done.index].insert(result)))?;
                }
            }
            let Some((rows, length)) = self.next_pass(&places) else { break };
            let started = Instant::now();
            let chosen = self.counted_pass(&places, &rows, length)?;
            let (seconds, mut totals) = (started.elapsed().as_secs_f64(), [0; 2]);
            for (place, (token, logprob)) in rows.into_iter().zip(chosen) {
                let Some(sequence) = place.and_then(|place| places[place].as_mut()) else {
                    continue;
                };
                let (read, decodes) =
                    (sequence.unread().len().min(length), !sequence.answer.is_empty());
                sequence.cached += read;
                sequence.speeds.add(decodes, read, seconds);
                totals[usize::from(decodes)] += read;
                if sequence.unread().is_empty() {
                    ensure!(
                        logprob.is_finite(),
                        "the model's logits are not finite: its weights are damaged, or overflow this dtype"
                    );
                    sequence.answer.push(token);
                    sequence.logprobs.push(logprob);
                    listener(Event::Token(token))?;
                }
            }
            [false, true]
                .into_iter()
                .zip(totals)
                .for_each(|(decodes, tokens)| speeds.add(decodes, tokens, seconds));
        }
        let [prefill_tokens_per_s, decode_tokens_per_s] = speeds.tokens_per_s();
        Ok(Generations {
            results: results.into_iter().flatten().collect(),
            prefill_tokens_per_s,
            decode_tokens_per_s,
        })
    }

    fn stop_of(&self, sequence: &Sequence) -> Option<Stop> {
        let config = self.model.config();
        let stop_tokens = self.options.stop_tokens.as_deref().unwrap_or(config.stop_tokens());
        match sequence.answer.last() {
            Some(last) if stop_tokens.contains(last) => Some(Stop::Token),
            _ if sequence.answer.len() == self.options.max_new_tokens => Some(Stop::Length),
            _ => (sequence.cached == config.context).then_some(Stop::Context),
        }
    }

    /// The place of each row of the next pass, if it is not padding, and the length of the rows. Prompts
    /// are read before anything is decoded, those of about one length together.
    fn next_pass(&self, places: &[Option<Sequence>]) -> Option<(Vec<Option<usize>>, usize)> {
        /// Rows this short cost less than another pass would, however much of them is padding.
        const SHORT: usize = 16;
        let chunk = self.options.prefill_chunk;
        let unread =
            |place: usize| places[place].as_ref().map_or(0, |sequence| sequence.unread().len());
        let length = (0..places.len()).map(unread).max().filter(|&most| most > 0)?.min(chunk);
        let of_rank = |rank: usize| {
            let own = (rank..places.len())
                .step_by(self.ranks)
                .filter(|&place| unread(place) >= length.min(2));
            let longest_first = own.sorted_by_key(|&place| Reverse(unread(place))).enumerate();
            let joins = |&(row, place): &(usize, usize)| {
                let is_alike = length <= SHORT || 8 * unread(place) >= 7 * length;
                row == 0 || length == 1 || is_alike && (row + 1) * length <= chunk
            };
            longest_first.take_while(joins).map(|(_, place)| Some(place)).collect_vec()
        };
        let by_rank = (0..self.ranks).map(of_rank).collect_vec();
        let each = by_rank.iter().map(Vec::len).max()?;
        Some((
            by_rank
                .into_iter()
                .flat_map(|rows| rows.into_iter().pad_using(each, |_| None))
                .collect(),
            length,
        ))
    }

    fn counted_pass(
        &mut self,
        places: &[Option<Sequence>],
        rows: &[Option<usize>],
        length: usize,
    ) -> Result<Vec<(u32, f32)>> {
        let decodes =
            length == 1 && places.iter().flatten().any(|sequence| !sequence.answer.is_empty());
        if std::mem::replace(&mut self.has_counted[usize::from(decodes)], true) {
            return self.pass(places, rows, length);
        }
        let (chosen, log) = self.model.mesh().world().record(|| self.pass(places, rows, length))?;
        self.collectives = log.counts();
        Ok(chosen)
    }

    /// Reads up to `length` tokens of each row, and chooses the token after them.
    fn pass(
        &mut self,
        places: &[Option<Sequence>],
        rows: &[Option<usize>],
        length: usize,
    ) -> Result<Vec<(u32, f32)>> {
        let (mut ids, mut positions, mut slots, mut texts) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let idle = Sequence::default();
        for row in rows {
            let sequence = row.and_then(|place| places[place].as_ref()).unwrap_or(&idle);
            let (start, unread) = (row.map_or(0, |place| self.starts[place]), sequence.unread());
            let read = &unread[..unread.len().min(length)];
            // Padding comes first, so that each row ends with its last token.
            let (padding, places) =
                (length - read.len(), sequence.cached..sequence.cached + read.len());
            ids.extend(repeat_n(0, padding).chain(read.iter().map(|&id| i64::from(id))));
            positions.extend(repeat_n(-1, padding).chain(places.clone().map(|at| at as i64)));
            slots.extend(repeat_n(-1, padding).chain(places.map(|at| (start + at) as i64)));
            texts.push(Row { prompt: sequence.prompt, answer: &sequence.answer });
        }
        let (model, shape) = (self.model, [rows.len(), length]);
        let by_rows =
            |numbers| DTensor::from_vec(numbers, shape, model.mesh(), row_placements(model.mesh()));
        let ids = with_claim(model.batch(ids, shape)?, "settings of sampling", || {
            Ok(self.sampler.settings())
        })?;
        let mut inputs = vec![ids, by_rows(positions)?, by_rows(slots)?];
        inputs.extend(self.sampler.inputs(model.mesh(), &texts)?);
        let step = |cache: &mut Cache, inputs: &[DTensor]| {
            let (positions, slots) = (inputs[1].clone(), inputs[2].clone());
            let mut pass = Pass::new(model.config(), positions, slots, self.horizon, Some(cache))?;
            Ok(vec![self.sampler.choose(&model.logits(&inputs[0], &mut pass)?, &inputs[3..])?])
        };
        let before = kernel_calls();
        let chosen = no_grad(|| {
            match places.iter().flatten().any(|it| !it.answer.is_empty()) && length == 1 {
                true => {
                    self.replayer.run(&mut self.cache, &inputs.iter().collect_vec(), |_| 0, step)
                }
                false => step(&mut self.cache, &inputs),
            }
        })?;
        self.kernels = kernel_calls() - before;
        Sampler::read(&chosen[0])
    }
}
