//! The planner: how a tensor gets from one layout to another.
//!
//! A plan is a pure function of the two layouts, so every rank makes the same one, and these hold:
//!
//! - With nothing pending there is at most one collective, and it brings each rank exactly the
//!   elements that it lacks. If no rank lacks any, there is none.
//! - A pending reduction is carried out on the smallest pieces that lead cheaply to the goal.
//!   Replicas share out a large one, and exchange the results.
//! - Becoming pending never communicates: one rank keeps each element and the others pad.
//!
//! `exchange` and `reduce` choose the steps, `routes` says what one rank sends and receives in a
//! step, and `packing` puts that into one buffer. `transfer` carries steps out, with a short cut in
//! `dry` for pieces without values. `across` moves a tensor to another mesh.

mod across;
mod dry;
mod exchange;
mod packing;
mod reduce;
mod region;
mod routes;
mod transfer;

use std::fmt;

use shardwise_mesh::Collective;
use shardwise_mesh::seam::wire_dtype;
use shardwise_tensor::{Call, DType, Result, ensure};
use smallvec::SmallVec;

use crate::layout::{Axes, Dim, DimList, Layout, cut_axes, elements_at};

pub(crate) use across::{is_one_mesh, move_across};
pub(crate) use reduce::{WORTH_A_COLLECTIVE, all_reduce_cost};
pub(crate) use region::take;
pub(crate) use transfer::{Move, Transfer};

/// The steps that take a tensor from one layout to another on the same mesh.
///
/// ```
/// # use shardwise_dtensor::{Layout, Redistribution};
/// # use shardwise_mesh::{Collective, DeviceMesh, World};
/// # use shardwise_tensor::DType;
/// let mesh = DeviceMesh::new(&World::fake(0, 4)?, [("dp", 2), ("tp", 2)])?;
/// let from = Layout::new([8, 16], &mesh, "S(0),S(1)")?;
/// let plan = Redistribution::new(&from, &Layout::new([8, 16], &mesh, "S(1),S(0)")?)?;
/// assert_eq!(plan.collectives(), [Collective::Permute]);
/// assert_eq!(plan.bytes(DType::F32), 128);
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Redistribution {
    from: Layout,
    steps: Steps,
}

type Steps = SmallVec<[Step; 2]>;

#[derive(Clone, Debug)]
struct Step {
    action: Action,
    /// The axes of the group that communicates.
    axes: Axes,
    to: Layout,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Action {
    /// Each rank drops what it no longer needs.
    Slice,
    /// Each rank pads its piece with the reduction's identity, so that the value becomes pending.
    Pad,
    Communicate(Collective),
}

/// What a plan for a pending reduction is after.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Aim {
    FewestBytes,
    /// No step that depends on the tensor's size, so that tensors can share their collectives.
    CommonSteps,
}

impl Step {
    fn local(action: Action, to: Layout) -> Self {
        Self { action, axes: Axes::NONE, to }
    }

    fn collective(&self) -> Option<Collective> {
        match self.action {
            Action::Communicate(collective) => Some(collective),
            Action::Slice | Action::Pad => None,
        }
    }

    /// The bytes of an element of `dtype` on the wire.
    fn width(&self, from: &Layout, dtype: DType) -> usize {
        let reduces =
            matches!(self.collective(), Some(Collective::AllReduce | Collective::ReduceScatter));
        let ranks = self.axes.ranks(from.mesh().sizes());
        if reduces { wire_dtype(from.reduction().into(), dtype, ranks) } else { dtype }.size()
    }

    fn received(&self, from: &Layout, at: &[usize]) -> usize {
        let ranks = self.axes.ranks(from.mesh().sizes());
        let elements = || elements_at(self.to.dims(), at);
        match self.collective() {
            None => 0,
            Some(Collective::ReduceScatter) => reduce::scatter_cost(ranks, elements()),
            Some(Collective::AllReduce) => reduce::all_reduce_cost(ranks, elements()),
            Some(_) => exchange::lacked(from.dims(), self.to.dims(), at),
        }
    }
}

impl Redistribution {
    /// Plans the way from `from` to `to`, which must have the same shape and mesh.
    #[track_caller]
    pub fn new(from: &Layout, to: &Layout) -> Result<Self> {
        let _call = Call::enter("Redistribution::new");
        check_ends(from, to).map(|()| Self::between(from, to))
    }

    /// A plan for a tensor that travels with others.
    pub(crate) fn in_company(from: &Layout, to: &Layout) -> Result<Self> {
        check_ends(from, to).map(|()| Self::with_aim(from, to, Aim::CommonSteps))
    }

    pub(crate) fn between(from: &Layout, to: &Layout) -> Self {
        Self::with_aim(from, to, Aim::FewestBytes)
    }

    fn with_aim(from: &Layout, to: &Layout, aim: Aim) -> Self {
        let mut steps = Steps::new();
        if from.numel() == 0 {
            steps.push(Step::local(Action::Slice, to.clone()));
            return Self { from: from.clone(), steps };
        }
        let same_reduction = from.reduction() == to.reduction();
        let kept =
            if same_reduction { from.pending_axes() & to.pending_axes() } else { Axes::NONE };
        let (reduced, padded) = (from.pending_axes() - kept, to.pending_axes() - kept);
        let goal = if padded.is_empty() {
            to.clone()
        } else {
            Layout::from_dims(to.mesh(), before_padding(from, to, padded), kept, to.reduction())
        };
        if !reduced.is_empty() {
            reduce::plan(from, reduced, &goal, aim, &mut steps);
        }
        let reached = steps.last().map_or(from, |step| &step.to);
        if *reached != goal {
            steps.push(exchange::plan(reached, goal));
        }
        if !padded.is_empty() {
            steps.push(Step::local(Action::Pad, to.clone()));
        }
        Self { from: from.clone(), steps }
    }

    /// This plan for terms that are wider than their sum. A large all-reduce becomes a reduce-scatter,
    /// after which the sum is rounded, and an all-gather of half the bytes.
    pub(crate) fn gathering_narrow(mut self) -> Self {
        let ends_reduction =
            |step: &Step| step.collective() == Some(Collective::AllReduce) && !step.to.is_pending();
        if let Some(at) = self.steps.iter().position(ends_reduction)
            && let Some(halves) = reduce::in_halves(&self.steps[at])
        {
            self.steps.remove(at);
            self.steps.insert_many(at, halves);
        }
        self
    }

    /// The collectives, in order.
    pub fn collectives(&self) -> Vec<Collective> {
        self.steps.iter().filter_map(Step::collective).collect()
    }

    /// The bytes that the busiest rank receives. This looks at every rank of the mesh.
    pub fn bytes(&self, dtype: DType) -> usize {
        let bytes = |at: &[usize]| {
            self.legs().map(|(from, step)| step.received(from, at) * step.width(from, dtype)).sum()
        };
        self.busiest(bytes)
    }

    /// The fewest bytes that any plan could bring the busiest rank: those that it lacks. There is
    /// no such simple bound when either layout is pending.
    pub fn least_bytes(&self, dtype: DType) -> Option<usize> {
        let (from, to) = (&self.from, self.steps.last().map_or(&self.from, |step| &step.to));
        (!from.is_pending() && !to.is_pending())
            .then(|| self.busiest(|at| exchange::lacked(from.dims(), to.dims(), at)) * dtype.size())
    }

    /// The bytes that this rank sends. Where replicas could each supply a piece, they take turns.
    pub fn bytes_sent(&self, dtype: DType) -> usize {
        let sent = self.legs().map(|(from, step)| {
            routes::elements_sent(from, step).saturating_mul(step.width(from, dtype))
        });
        sent.fold(0, usize::saturating_add)
    }

    pub(crate) fn communicates(&self) -> bool {
        self.steps.iter().any(|step| step.collective().is_some())
    }

    /// About how many elements the busiest rank receives, without looking at every rank.
    pub(crate) fn cost(&self) -> usize {
        let sizes = self.from.mesh().sizes();
        let cutting = self.steps.iter().map(|step| step.to.cut_axes()).collect::<Axes>();
        let corners = (cutting | self.from.cut_axes()).corners(sizes);
        corners.map(|at| self.received(&at)).max().unwrap_or(0)
    }

    /// Each step with the layout that it starts from.
    fn legs(&self) -> impl Iterator<Item = (&Layout, &Step)> {
        std::iter::once(&self.from).chain(self.steps.iter().map(|step| &step.to)).zip(&self.steps)
    }

    fn received(&self, at: &[usize]) -> usize {
        self.legs().map(|(from, step)| step.received(from, at)).sum()
    }

    fn busiest(&self, elements: impl Fn(&[usize]) -> usize) -> usize {
        let sizes = self.from.mesh().sizes();
        Axes::spanning(sizes).members(sizes, &[]).map(|at| elements(&at)).max().unwrap_or(0)
    }
}

fn check_ends(from: &Layout, to: &Layout) -> Result<()> {
    ensure!(
        from.mesh() == to.mesh(),
        "a redistribution stays on one mesh, but {:?} is another mesh than {:?}; use to_mesh",
        to.mesh(),
        from.mesh()
    );
    ensure!(
        from.shape() == to.shape(),
        "a redistribution keeps the shape, but {from:?} is to become {to:?}"
    );
    Ok(())
}

/// The cuts of `to`, with the `padded` axes still cutting what they cut in `from`.
fn before_padding(from: &Layout, to: &Layout, padded: Axes) -> DimList {
    let choose = |(old, new): (&Dim, &Dim)| {
        if old.axes() - padded == new.axes() && old.is_within(new) {
            return old.clone();
        }
        let staying = old.cuts().filter(|cut| padded.contains(cut.axis));
        staying.fold(new.clone(), |dim, cut| dim.cut_further(cut))
    };
    let dims: DimList = from.dims().iter().zip(to.dims()).map(choose).collect();
    debug_assert_eq!(cut_axes(&dims) - padded, to.cut_axes());
    dims
}

/// One line for each step.
impl fmt::Display for Redistribution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.steps.is_empty() {
            return write!(f, "nothing to do: {}", self.from);
        }
        for (index, (from, step)) in self.legs().enumerate() {
            f.write_str(if index == 0 { "" } else { "\n" })?;
            match step.action {
                Action::Slice => f.write_str("slice locally")?,
                Action::Pad => f.write_str("pad locally")?,
                Action::Communicate(collective) => {
                    write!(f, "{} over {}", collective.name(), from.name_axes(step.axes))?;
                }
            }
            write!(f, ": {from} -> {}", step.to)?;
        }
        Ok(())
    }
}
