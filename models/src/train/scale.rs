//! Dynamic loss scaling.

use serde::{Deserialize, Serialize};

/// A factor of 4096 lifts most gradients into the range of f16.
const FIRST_EXPONENT: u8 = 12;
const MAX_EXPONENT: u8 = 24;
/// An overflow costs one more pass, so trying a larger factor this often costs at most 1%.
const GROWTH_INTERVAL: u32 = 100;

/// The power of two by which the loss is multiplied before backward, so that small gradients don't
/// vanish in f16. It halves when a gradient overflows, and doubles after 100 steps in which none
/// did. It can be saved as a checkpoint's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LossScale {
    exponent: u8,
    /// Since it last changed.
    steps: u32,
}

impl LossScale {
    pub(super) const FIRST: Self = Self { exponent: FIRST_EXPONENT, steps: 0 };

    /// The factor of the next step.
    pub fn factor(self) -> f64 {
        2_f64.powi(self.exponent.into())
    }

    /// What to try after an overflow, unless the factor is 1.
    pub(super) fn halved(self) -> Option<Self> {
        Some(Self { exponent: self.exponent.checked_sub(1)?, steps: 0 })
    }

    /// What follows a step that did not overflow.
    pub(super) fn after_step(self) -> Self {
        match self.steps.saturating_add(1) {
            steps @ ..GROWTH_INTERVAL => Self { steps, ..self },
            _ => Self { exponent: self.exponent.saturating_add(1).min(MAX_EXPONENT), steps: 0 },
        }
    }
}
