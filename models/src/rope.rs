//! The frequencies of rotary position embeddings, and their tables.

use std::f32::consts::TAU;
use std::sync::{Mutex, PoisonError};

use shardwise_dtensor::DTensor;
use shardwise_tensor::{Result, ensure, usage};

use crate::json::{Keys, MAX_SIZE};

/// Frequencies are worked out on the host, even for a dry run.
const MAX_HEAD_WIDTH: usize = 1 << 16;

#[derive(Clone, Debug)]
pub(crate) struct Rope {
    /// One for each pair of a head's width, in f32 as transformers computes them.
    frequencies: Vec<f32>,
    /// The positions that scaling has made room for. `max_position_embeddings` may not count them.
    pub context: usize,
    /// YaRN's factor on both queries and keys.
    pub attention_factor: f64,
}

impl Default for Rope {
    fn default() -> Self {
        Self { frequencies: Vec::new(), context: 0, attention_factor: 1.0 }
    }
}

impl Rope {
    /// Reads `rope_theta` and `rope_scaling`, or `rope_parameters`. If the family has them `by_layer_type`,
    /// these are for the layers that see all positions.
    pub fn read(
        config: &Keys,
        head_width: usize,
        context: usize,
        by_layer_type: bool,
    ) -> Result<Self> {
        let scaling = config.object("rope_scaling")?.filter(|scaling| !scaling.0.is_empty());
        let given = if by_layer_type {
            let mut given = of_layer_type(config, "full_attention")?;
            given.0.extend(scaling.unwrap_or_default().0);
            given
        } else {
            scaling.or(config.object("rope_parameters")?).unwrap_or_default()
        };
        Self::of(config, &given, config.require("rope_theta")?, head_width, context)
    }

    /// Reads the settings of the layers that have a window.
    pub fn read_local(config: &Keys, head_width: usize, context: usize) -> Result<Self> {
        let theta = config.get_or("rope_local_base_freq", 1e4)?;
        Self::of(config, &of_layer_type(config, "sliding_attention")?, theta, head_width, context)
    }

    fn of(
        config: &Keys,
        given: &Keys,
        theta: f32,
        head_width: usize,
        context: usize,
    ) -> Result<Self> {
        if let Some((kind, _)) = given.0.iter().find(|(_, value)| value.is_object()) {
            return Err(usage!(
                "rope_parameters for each layer type ({kind:?}) are not implemented for this family"
            ));
        }
        let number = |key| positive(key, given.require(key).map_err(|e| e.about("rope"))?);
        ensure!(
            given.get_or("partial_rotary_factor", config.get_or("partial_rotary_factor", 1.0)?)?
                == 1.0,
            "a partial_rotary_factor is not implemented"
        );
        ensure!(head_width.is_multiple_of(2), "rope needs an even head_dim, not {head_width}");
        ensure!(
            head_width <= MAX_HEAD_WIDTH,
            "head_dim is {head_width}, more than {MAX_HEAD_WIDTH}"
        );
        // Unlike the other keys, this one counts for more outside the rope's own settings.
        let original = || {
            let key = "original_max_position_embeddings";
            positive(key, config.get_or(key, given.get_or(key, context as f32)?)?)
        };
        let stretched = |positions: f64, by: f64| ((positions * by) as usize).min(MAX_SIZE);

        let theta = positive("rope_theta", given.get_or("rope_theta", theta)?)?;
        let plain =
            (0..head_width / 2).map(|i| theta.powf((2 * i) as f32 / head_width as f32).recip());
        let kind = given.get_or("rope_type", given.get_or("type", "default".to_owned())?)?;
        let mut rope = Self::default();
        rope.frequencies = match kind.as_str() {
            "default" => plain.collect(),
            "linear" => {
                let factor = number("factor")?;
                rope.context = stretched(context as f64, given.require("factor")?);
                plain.map(|frequency| frequency / factor).collect()
            }
            "llama3" => {
                let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
                ensure!(low < high, "the rope's low_freq_factor must be below its high one");
                let (original, factor) = (original()?, number("factor")?);
                // Slow waves are stretched by the factor, fast ones stay, and those between blend.
                let stretch = |frequency: f32| {
                    let turns = original / (TAU / frequency);
                    let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                    (1.0 - kept) * frequency / factor + kept * frequency
                };
                plain.map(stretch).collect()
            }
            "yarn" => {
                let original = original()?;
                let factor =
                    positive("factor", given.get_or("factor", context as f32 / original)?)?;
                rope.context = stretched(original.into(), factor.into());
                rope.attention_factor = yarn_attention_factor(given, factor.into())?;
                // The same, but the blend is linear in the pair's index.
                let [first, last] =
                    yarn_ramp(given, original.into(), theta.into(), head_width as f64)?;
                let stretch = |(pair, frequency): (usize, f32)| {
                    let share = ((pair as f32 - first) / (last - first)).clamp(0.0, 1.0);
                    share * frequency / factor + (1.0 - share) * frequency
                };
                plain.enumerate().map(stretch).collect()
            }
            _ => {
                return Err(usage!(
                    "the rope type {kind:?} is not implemented; default, linear, llama3 and yarn are"
                ));
            }
        };
        Ok(rope)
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

fn positive(key: &str, value: f32) -> Result<f32> {
    ensure!(value > 0.0 && value.is_finite(), "the rope's {key} is {value}, not positive");
    Ok(value)
}

fn of_layer_type(config: &Keys, layer_type: &str) -> Result<Keys> {
    let all = config.object("rope_parameters")?.unwrap_or_default();
    Ok(all.object(layer_type)?.unwrap_or_default())
}

/// A key of YaRN's, of which a zero counts as absent.
fn yarn_key(given: &Keys, key: &str) -> Result<Option<f64>> {
    Ok(given.get(key)?.filter(|&value| value != 0.0))
}

fn yarn_attention_factor(given: &Keys, factor: f64) -> Result<f64> {
    let gain = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
    let usual = match (yarn_key(given, "mscale")?, yarn_key(given, "mscale_all_dim")?) {
        (Some(weight), Some(of_all)) => gain(weight) / gain(of_all),
        _ => gain(1.0),
    };
    let chosen = given.get_or("attention_factor", usual)?;
    positive("attention_factor", chosen as f32).map(|_| chosen)
}

/// The pairs between which YaRN goes from keeping a frequency to stretching it.
fn yarn_ramp(given: &Keys, original: f64, theta: f64, width: f64) -> Result<[f32; 2]> {
    // The pair that makes this many turns over the original context.
    let pair = |turns: f64| width / 2.0 * (original / (turns * f64::from(TAU))).log(theta);
    let first = pair(yarn_key(given, "beta_fast")?.unwrap_or(32.0));
    let last = pair(yarn_key(given, "beta_slow")?.unwrap_or(1.0));
    ensure!(
        first.is_finite() && last.is_finite(),
        "YaRN needs positive betas, and a rope_theta other than 1"
    );
    let (first, last) =
        if given.get_or("truncate", true)? { (first.floor(), last.ceil()) } else { (first, last) };
    let (first, last) = (first.max(0.0), last.min(width - 1.0));
    Ok([first, if first == last { last + 0.001 } else { last }].map(|pair| pair as f32))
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
        Ok((positions.embedding(cos)?, positions.embedding(sin)?))
    }
}
