//! Choosing each row's next token, on the ranks that hold the row.

use std::hash::Hash;

use itertools::Itertools;
use shardwise_dtensor::seam::{computed, origin_of};
use shardwise_dtensor::{DTensor, Layout};
use shardwise_mesh::DeviceMesh;
use shardwise_tensor::seam::fused::{self, RandomKey, Sampling};
use shardwise_tensor::{Binary, DType, Result, Tensor};

use super::Generate;
use crate::Config;
use crate::parallelism::row_placements;

pub(super) struct Sampler {
    sampling: Sampling,
    top_k: Option<usize>,
    penalty: Option<f32>,
    /// No text has more different tokens. Lists are padded to this, so that all steps have the same shapes.
    most_seen: usize,
}

/// The text of a row so far.
#[derive(Clone, Copy, Default)]
pub(super) struct Row<'a> {
    pub prompt: &'a [u32],
    pub answer: &'a [u32],
}

impl Sampler {
    /// For texts of at most `longest` tokens.
    pub fn new(options: &Generate, config: &Config, longest: usize) -> Self {
        Self {
            sampling: options.sampling,
            top_k: options
                .top_k
                .filter(|&k| k < config.vocabulary && options.sampling.temperature > 0.0),
            penalty: options
                .repetition_penalty
                .or(config.decoding.repetition_penalty)
                .filter(|&penalty| penalty != 1.0),
            most_seen: longest.min(config.vocabulary),
        }
    }

    /// What all ranks must share.
    pub fn settings(&self) -> impl Hash {
        let Sampling { temperature, top_p, key } = self.sampling;
        (
            temperature.to_bits(),
            top_p.to_bits(),
            key.seed,
            self.top_k,
            self.penalty.map(f32::to_bits),
        )
    }

    /// What [`choose`](Self::choose) needs to know of the `rows`: their settings, and under a penalty, the
    /// tokens that have occurred.
    pub fn inputs(&self, mesh: &DeviceMesh, rows: &[Row]) -> Result<Vec<DTensor>> {
        let of_step = |row: &Row| {
            let key = RandomKey { stream: row.answer.len() as u64, ..self.sampling.key };
            Sampling { key, ..self.sampling }
        };
        let seen = |row: &Row| {
            let tokens =
                row.prompt.iter().chain(row.answer).unique().map(|&token| i64::from(token));
            tokens.pad_using(self.most_seen, |_| -1).collect_vec()
        };
        let settings = fused::sampling(&rows.iter().map(of_step).collect_vec());
        let seen = self.penalty.map(|_| {
            Tensor::from_vec(rows.iter().flat_map(seen).collect(), &[rows.len(), self.most_seen])
        });
        [settings]
            .into_iter()
            .chain(seen)
            .map(|all| DTensor::from_whole(&all?, mesh, row_placements(mesh)))
            .collect()
    }

    /// For `logits` of shape `[rows, 1, vocabulary]`, each row's token and its log probability under the
    /// model.
    pub fn choose(&self, logits: &DTensor, inputs: &[DTensor]) -> Result<DTensor> {
        let by_rows = row_placements(logits.mesh());
        let logits = logits.redistribute(&by_rows)?;
        let (rows, own) = (logits.size(0)?, logits.local_tensor().shape()[0]);
        let piece = logits.local_tensor().reshape(&[own, logits.size(-1)?])?;
        let (tokens, logprobs) = self.sample(&piece, inputs)?;
        let column = |x: Tensor| x.to_dtype(DType::F64)?.reshape(&[own, 1]);
        let pairs = Tensor::cat(&[&column(tokens)?, &column(logprobs)?], 1)?;
        let layout = Layout::new([rows, 2], logits.mesh(), by_rows)?;
        Ok(computed(pairs, &layout, origin_of(&logits)))
    }

    /// What [`choose`](Self::choose) gave, on the host.
    pub fn read(chosen: &DTensor) -> Result<Vec<(u32, f32)>> {
        let pairs = chosen.full_tensor()?.to_vec::<f64>()?.into_iter().tuples();
        Ok(pairs.map(|(token, logprob)| (token as u32, logprob as f32)).collect())
    }

    fn sample(&self, logits: &Tensor, inputs: &[DTensor]) -> Result<(Tensor, Tensor)> {
        let how = inputs[0].local_tensor();
        if self.penalty.is_none() && self.top_k.is_none() {
            return fused::sample(logits, how);
        }
        let logits = logits.to_dtype(DType::F32)?;
        let mut scores = self.penalty.map_or(Ok(logits.clone()), |penalty| {
            Self::penalized(&logits, inputs[1].local_tensor(), penalty)
        })?;
        if let Some(k) = self.top_k {
            let least = scores.topk(k, 1, true)?.0.narrow(1, k - 1, 1)?;
            let never = Tensor::full(&[], f64::NEG_INFINITY, DType::F32, logits.device())?;
            scores = scores.binary(Binary::Lt, &least)?.where_else(&never, &scores)?;
        }
        let (tokens, _) = fused::sample(&scores, how)?;
        let logprobs = logits.softmax(true)?.gather(1, &tokens.reshape(&[tokens.numel(), 1])?)?;
        Ok((tokens, logprobs))
    }

    /// Divides the positive logits of the tokens that have occurred, and multiplies the negative ones.
    fn penalized(logits: &Tensor, seen: &Tensor, penalty: f32) -> Result<Tensor> {
        let device = logits.device();
        let constant = |value: f32, shape: &[usize]| {
            Tensor::full(&[], value, DType::F32, device)?.expand(shape)
        };
        let counts =
            constant(0.0, logits.shape())?.scatter_add(1, seen, &constant(1.0, seen.shape())?)?;
        let by = |op| logits.binary_scalar(op, penalty.into());
        let lowered = logits
            .binary_scalar(Binary::Lt, 0.into())?
            .where_else(&by(Binary::Mul)?, &by(Binary::Div)?)?;
        counts.binary_scalar(Binary::Gt, 0.into())?.where_else(&lowered, logits)
    }
}
