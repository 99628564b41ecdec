//! The frequencies of rotary position embeddings, and their tables.

use std::f32::consts::TAU;
use std::sync::{Mutex, PoisonError};

use shardwise_dtensor::DTensor;
use shardwise_tensor::{Result, ensure, usage};

use crate::json::{MAX_SIZE, Object};

/// Frequencies are worked out on the host, even for a dry run.
const MAX_HEAD_WIDTH: usize = 1 << 16;

#[derive(Clone, Debug, Default)]
pub(crate) struct Rope {
    /// One for each pair of a head's width, in f32 as transformers computes them.
    frequencies: Vec<f32>,
    /// By how much linear scaling has drawn the positions together.
    squeeze: Option<f64>,
}

impl Rope {
    /// Reads `rope_theta` and `rope_scaling`, or `rope_parameters`.
    pub fn read(config: &Object, head_width: usize, theta: f32, context: usize) -> Result<Self> {
        let scaling = config.object("rope_scaling")?.filter(|scaling| !scaling.0.is_empty());
        let given = scaling.or(config.object("rope_parameters")?).unwrap_or_default();
        if let Some((kind, _)) = given.0.iter().find(|(_, value)| value.is_object()) {
            return Err(usage!(
                "rope_parameters for each layer type ({kind:?}) are not implemented"
            ));
        }
        let either = |key, default| given.get_or(key, config.get_or(key, default)?);
        let positive = |key: &str, value: f32| {
            ensure!(value > 0.0 && value.is_finite(), "the rope's {key} is {value}, not positive");
            Ok(value)
        };
        let number = |key| positive(key, given.require(key).map_err(|e| e.about("rope"))?);
        ensure!(
            either("partial_rotary_factor", 1.0)? == 1.0,
            "a partial_rotary_factor is not implemented"
        );
        ensure!(head_width.is_multiple_of(2), "rope needs an even head_dim, not {head_width}");
        ensure!(
            head_width <= MAX_HEAD_WIDTH,
            "head_dim is {head_width}, more than {MAX_HEAD_WIDTH}"
        );

        let theta = positive("rope_theta", either("rope_theta", theta)?)?;
        let plain =
            (0..head_width / 2).map(|i| theta.powf((2 * i) as f32 / head_width as f32).recip());
        let kind = given.get_or("rope_type", given.get_or("type", "default".to_owned())?)?;
        let mut squeeze = None;
        let frequencies = match kind.as_str() {
            "default" => plain.collect(),
            "linear" => {
                let factor = number("factor")?;
                squeeze = given.get("factor")?;
                plain.map(|frequency| frequency / factor).collect()
            }
            "llama3" => {
                let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
                ensure!(low < high, "the rope's low_freq_factor must be below its high one");
                // Unlike the other keys, this one counts for more outside the rope's own settings.
                let key = "original_max_position_embeddings";
                let original =
                    positive(key, config.get_or(key, given.get_or(key, context as f32)?)?)?;
                let factor = number("factor")?;
                // Slow waves are stretched by the factor, fast ones stay, and those between blend.
                let stretch = |frequency: f32| {
                    let turns = original / (TAU / frequency);
                    let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                    (1.0 - kept) * frequency / factor + kept * frequency
                };
                plain.map(stretch).collect()
            }
            _ => {
                return Err(usage!(
                    "the rope type {kind:?} is not implemented; default, linear and llama3 are"
                ));
            }
        };
        Ok(Self { frequencies, squeeze })
    }

    /// The positions that the model takes, given its `max_position_embeddings`. With linear scaling
    /// that key keeps the length from before the scaling.
    pub fn context(&self, stated: usize) -> usize {
        self.squeeze.map_or(stated, |by| ((stated as f64 * by) as usize).clamp(stated, MAX_SIZE))
    }

    /// The geometric mean of the frequencies, or 1 if there is none.
    pub fn mean_frequency(&self) -> f64 {
        let logs = self.frequencies.iter().map(|&frequency| f64::from(frequency).ln());
        (logs.sum::<f64>() / self.frequencies.len().max(1) as f64).exp()
    }

    /// The frequency that the base and every kind of scaling change most, or 0 if there is none.
    pub fn lowest_frequency(&self) -> f32 {
        self.frequencies.last().copied().unwrap_or(0.0)
    }
}

/// The cosines and the sines of some positions.
pub(crate) type Angles = (DTensor, DTensor);

/// The angles of all positions that a model has needed so far, which are worked out once.
pub(crate) struct Tables {
    rope: Rope,
    made: Mutex<Option<Angles>>,
}

impl Tables {
    pub fn new(rope: &Rope) -> Self {
        Self { rope: rope.clone(), made: Mutex::default() }
    }

    /// The angles of `positions`, which are below `horizon`.
    pub fn at(&self, positions: &DTensor, horizon: usize) -> Result<Angles> {
        let (mesh, mut made) =
            (positions.mesh(), self.made.lock().unwrap_or_else(PoisonError::into_inner));
        let kept = made.take().filter(|(cos, _)| cos.mesh() == mesh && cos.shape()[0] >= horizon);
        let (cos, sin) = made.insert(match kept {
            Some(angles) => angles,
            None => DTensor::rope_tables(mesh, 0..horizon, &self.rope.frequencies)?,
        });
        Ok((cos.index_select(0, positions)?, sin.index_select(0, positions)?))
    }
}
