//! The learning rate as a function of the step.

use std::f64::consts::PI;

/// A learning rate for each step. It has no state, so a resumed run needs only its step.
///
/// ```
/// # use shardwise_parallel::Schedule;
/// let schedule = Schedule::warmup_cosine(1.0, 2, 6).floor(0.2);
/// assert_eq!([0, 1, 2, 6, 99].map(|step| schedule.at(step)), [0.5, 1.0, 1.0, 0.2, 0.2]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Schedule {
    peak: f64,
    warmup: u64,
    /// The step at which the cosine reaches the floor.
    end: Option<u64>,
    floor: f64,
}

impl Schedule {
    /// The same rate throughout.
    pub fn constant(learning_rate: f64) -> Self {
        Self { peak: learning_rate, warmup: 0, end: None, floor: 0.0 }
    }

    /// Rises to `peak` over `warmup` steps, then falls along half a cosine until step `total`.
    pub fn warmup_cosine(peak: f64, warmup: u64, total: u64) -> Self {
        Self { end: Some(total), ..Self::constant(peak).warmup(warmup) }
    }

    /// The first `steps` steps rise in equal parts, and the last of them has the full rate.
    pub fn warmup(self, steps: u64) -> Self {
        Self { warmup: steps, ..self }
    }

    /// The rate at which the cosine ends and stays, instead of 0.
    pub fn floor(self, learning_rate: f64) -> Self {
        Self { floor: learning_rate, ..self }
    }

    /// The rate of a step, counting from 0.
    pub fn at(&self, step: u64) -> f64 {
        match self.end {
            _ if step < self.warmup => self.peak * (step + 1) as f64 / self.warmup as f64,
            None => self.peak,
            Some(end) if step >= end => self.floor,
            Some(end) => {
                let progress = (step - self.warmup) as f64 / (end - self.warmup) as f64;
                self.floor + (self.peak - self.floor) * (1.0 + (PI * progress).cos()) / 2.0
            }
        }
    }
}
