//! The order in which units run, for prefetching.

/// Expects each forward pass to enter the units as the last one did, and the first one to go by
/// the order of the module's fields. A wrong guess costs one gather.
#[derive(Default)]
pub(super) struct Order {
    expected: Vec<usize>,
    /// The units of this pass so far. Entering one again begins the next pass.
    entered: Vec<usize>,
    /// The unit that was fetched ahead and has not been entered.
    guess: Option<usize>,
    /// The unit that was left last, to which backward comes after the next one to be left.
    left: Option<usize>,
}

/// What to do about other units on entering one.
pub(super) struct Advice {
    /// It was fetched in vain.
    pub release: Option<usize>,
    pub prefetch: Option<usize>,
}

impl Order {
    pub fn new(units: usize) -> Self {
        Self { expected: (0..units).collect(), ..Self::default() }
    }

    pub fn enter(&mut self, unit: usize) -> Advice {
        if self.entered.contains(&unit) {
            self.expected = std::mem::take(&mut self.entered);
        }
        self.entered.push(unit);
        let next = self.expected.iter().skip_while(|&&other| other != unit).nth(1).copied();
        let prefetch = next.filter(|next| !self.entered.contains(next));
        let guess = std::mem::replace(&mut self.guess, prefetch);
        Advice {
            release: guess.filter(|&guess| guess != unit && Some(guess) != prefetch),
            prefetch,
        }
    }

    /// Returns the unit that backward will need after this one.
    pub fn leave(&mut self, unit: usize) -> Option<usize> {
        self.left.replace(unit)
    }

    pub fn end_step(&mut self) {
        if !self.entered.is_empty() {
            self.expected = std::mem::take(&mut self.entered);
        }
        (self.guess, self.left) = (None, None);
    }
}
