//! The parameters of one step on their way through a formula, or through a kernel.

use itertools::{Itertools, izip};
use shardwise_dtensor::seam::{Origin, computed, origin_of};
use shardwise_dtensor::{DTensor, Layout, Placement};
use shardwise_tensor::{Result, Tensor, context, ensure};

use super::formula::{Declared, Update};
use super::member::Member;

/// The parameters that have a gradient, in an order on which ranks agree.
pub struct Batch<'a> {
    pub(super) members: &'a mut [Member],
    pub(super) entries: &'a [Entry],
    /// On the device, a row for each member: its rate, its weight decay, the number of this update,
    /// and the factor on its gradient. That is NaN if the update is to be skipped.
    pub(super) numbers: &'a Tensor,
    /// How many of the entries have been updated.
    pub(super) done: usize,
}

pub(super) struct Entry {
    /// Its place among the members.
    pub row: usize,
    pub label: String,
    pub gradient: DTensor,
    pub declared: Vec<Declared>,
    pub weight_decay: f64,
    /// Whether its factor comes from a norm. Otherwise that is 1.
    pub is_measured: bool,
}

/// This rank's pieces for one parameter. Nothing else holds them, so a kernel may write to them.
pub(super) struct Pieces<'a> {
    pub row: usize,
    pub gradient: &'a Tensor,
    /// The parameter's own.
    pub stored: Tensor,
    /// That of the old value and the gradient.
    origin: Origin,
    /// The formula's state, and last the master value if there is one.
    pub state: Vec<Tensor>,
}

impl Batch<'_> {
    /// Runs `formula` on one parameter after another. One on which it fails stays as it was.
    pub(super) fn each(&mut self, formula: impl Fn(&mut Update) -> Result<()>) -> Result<()> {
        for entry in self.entries {
            let (_subject, member) =
                (context::subject(entry.label.as_str()), &mut self.members[entry.row]);
            let updated = update(member, entry, self.numbers, &formula);
            updated.map_err(|error| error.about(member.param.name()))?;
            self.done += 1;
        }
        Ok(())
    }

    /// Runs `kernel` on the pieces of all parameters, with [`numbers`](Self::numbers). Ranks must
    /// agree on its `options`.
    pub(super) fn in_place(
        &mut self,
        options: &[f64],
        kernel: impl FnOnce(&mut [Pieces], &Tensor) -> Result<()>,
    ) -> Result<()> {
        let mut all = Vec::new();
        let lent = self.entries.iter().try_for_each(|entry| {
            let (_subject, member) =
                (context::subject(entry.label.as_str()), &mut self.members[entry.row]);
            all.push(lend(member, entry).map_err(|error| error.about(member.param.name()))?);
            Ok(())
        });
        // Whatever fails, each parameter gets its tensors back.
        let mut outcome = lent.and_then(|()| kernel(&mut all, self.numbers));
        self.done = if outcome.is_ok() { all.len() } else { 0 };
        let options = &options.iter().map(|option| option.to_bits()).collect_vec();
        for (entry, pieces) in self.entries.iter().zip(all) {
            outcome = outcome.and(take_back(&mut self.members[entry.row], entry, pieces, options));
        }
        outcome
    }
}

fn update(
    member: &mut Member,
    entry: &Entry,
    numbers: &Tensor,
    formula: impl Fn(&mut Update) -> Result<()>,
) -> Result<()> {
    let Entry { row, gradient, declared, weight_decay, is_measured, .. } = entry;
    let (dtype, count) = (member.param.dtype(), declared.len() - usize::from(member.has_master()));
    let mut old: Vec<_> = declared.iter().map(|state| member.current(state)).try_collect()?;
    if !member.has_master() {
        old.push(member.param.value()?);
    }

    let scalar = Layout::new([], gradient.mesh(), Placement::Replicate)?;
    let number = |column| {
        let piece = numbers.narrow(0, *row, 1)?.narrow(1, column, 1)?.reshape(&[])?;
        Result::Ok(computed(piece.to_dtype(dtype.accumulator())?, &scalar, Origin::default()))
    };
    let factor = is_measured.then(|| number(3)).transpose()?;
    let gradient = gradient.to_dtype(dtype.accumulator())?;
    let mut update = Update {
        value: old[count].clone(),
        state: old[..count].to_vec(),
        gradient: factor.iter().try_fold(gradient, |gradient, factor| gradient.mul(factor))?,
        learning_rate: number(0)?,
        step: number(2)?,
        weight_decay: *weight_decay,
    };
    formula(&mut update)?;
    let Update { value, state, .. } = { update };
    let left = state.len();
    ensure!(left == count, "the formula declares {count} tensors of state, but left {left}");

    let is_taken = factor.map(|factor| factor.eq(&factor)).transpose()?;
    let names = declared[..count].iter().map(|state| state.name).chain(["value"]);
    let settle = |(name, new, old): (&str, DTensor, &DTensor)| {
        let shape = old.shape();
        ensure!(new.shape() == shape, "the formula's {name} must have shape {shape:?}: {new:?}");
        let new = new.detach().to_layout(old.layout())?.to_dtype(old.dtype())?;
        is_taken.iter().try_fold(new, |new, is_taken| is_taken.where_else(&new, old))
    };
    let new: Vec<_> =
        izip!(names, state.into_iter().chain([value]), &old).map(settle).try_collect()?;
    member.store(&new[count].to_dtype(dtype)?, declared, new)
}

fn lend<'a>(member: &mut Member, entry: &'a Entry) -> Result<Pieces<'a>> {
    let piece = |state| member.current(state).map(|tensor| tensor.local_tensor().clone());
    let state = entry.declared.iter().map(piece).try_collect()?;
    let value = member.param.lend()?;
    let (stored, origin) =
        (value.local_tensor().clone(), origin_of(&value).and(&origin_of(&entry.gradient)));
    member.keep(Default::default());
    Ok(Pieces { row: entry.row, gradient: entry.gradient.local_tensor(), stored, origin, state })
}

fn take_back(member: &mut Member, entry: &Entry, pieces: Pieces, options: &[u64]) -> Result<()> {
    let (origin, state) = (pieces.origin.with(options), entry.declared.iter().zip(pieces.state));
    let state = state.map(|(state, piece)| computed(piece, &state.layout, origin.with(state.name)));
    member.store(
        &computed(pieces.stored, &member.param.layout(), origin),
        &entry.declared,
        state.collect(),
    )
}
