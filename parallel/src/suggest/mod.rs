//! Finding a plan for any module, by trying styles on shapes alone.
//!
//! | module | job |
//! |---|---|
//! | `roles` | which modules are repeats of one another |
//! | `flow` | which layers feed which |
//! | `moves` | the ways to cut a few layers together |
//!
//! Each move is run alone. It ends in a replicated value, so the costs of moves add up. Of the ways to cut
//! all layers, the one that sends least is chosen, and those of its moves that save time make the plan.
//! While that takes too much memory, the others are added, the cheapest for a byte first.

mod flow;
mod moves;
mod roles;

use bytesize::ByteSize;
use itertools::Itertools;
use shardwise_mesh::seam::{Rates, Timeline};
use shardwise_mesh::{DeviceMesh, Hardware, MeshShape};
use shardwise_tensor::{Call, Result, usage};

use crate::module::Tree;
use crate::shapes::on_shapes;
use crate::{Module, Plan, Recompute, parallelize_module};
use moves::{Model, Move};

/// The plan that a search of the built-in styles finds for a submesh of this `shape`, on H100s.
/// [`Suggest`] has options.
///
/// `build` makes the module on a fake mesh with those axes, and `run` does the work that counts, such as
/// forward and backward for one batch. Both are called a few times for each layer that is no repeat of
/// another, with shapes in place of values.
///
/// ```
/// # use shardwise_dtensor::DTensor;
/// # use shardwise_parallel::{Linear, Module, Weights, suggest_plan};
/// #[derive(Module)]
/// struct Mlp { up: Linear, down: Linear }
///
/// let plan = suggest_plan(
///     &"tp=4".parse()?,
///     |mesh| {
///         let layer = |name, inputs, outputs| Linear::new(Weights::random(mesh, 0).at(name), inputs, outputs);
///         Ok(Mlp { up: layer("up", 4096, 16384)?, down: layer("down", 16384, 4096)? })
///     },
///     |mlp, mesh| {
///         let x = DTensor::zeros([512, 4096], mesh, "R")?;
///         mlp.down.forward(&mlp.up.forward(&x)?.gelu()?)?.full_tensor().map(drop)
///     },
/// )?;
/// assert_eq!(plan.to_string(), r#"Plan::new()
///     .with("up", ColwiseParallel::new())
///     .with("down", RowwiseParallel::new())"#);
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[track_caller]
pub fn suggest_plan<M: Module>(
    shape: &MeshShape,
    build: impl Fn(&DeviceMesh) -> Result<M>,
    run: impl Fn(&M, &DeviceMesh) -> Result<()>,
) -> Result<Plan> {
    Suggest::new().plan(shape, build, run)
}

/// [`suggest_plan`] with options.
#[derive(Clone, Debug, Default)]
#[must_use = "nothing is searched until `plan`"]
pub struct Suggest {
    memory: Option<usize>,
    hardware: Hardware,
}

/// What the first rank needs for a run. Its pieces are the largest.
#[derive(Clone, Copy)]
struct Cost {
    seconds: f64,
    peak: f64,
    received: usize,
}

impl Cost {
    /// Whether it is worth a longer plan.
    fn beats(&self, other: &Cost) -> bool {
        self.received <= other.received && self.seconds < 0.99 * other.seconds
    }
}

impl Suggest {
    /// On H100s, with any amount of memory.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most bytes that a rank may hold during the run, weights included. If no cut is enough, repeated
    /// blocks get [`Recompute`].
    pub fn memory(self, bytes: usize) -> Self {
        Self { memory: Some(bytes), ..self }
    }

    /// The rates by which time is modelled.
    pub fn hardware(self, hardware: Hardware) -> Self {
        Self { hardware, ..self }
    }

    /// As [`suggest_plan`]. It is an error if no plan fits.
    #[track_caller]
    pub fn plan<M: Module>(
        &self,
        shape: &MeshShape,
        build: impl Fn(&DeviceMesh) -> Result<M>,
        run: impl Fn(&M, &DeviceMesh) -> Result<()>,
    ) -> Result<Plan> {
        let (_call, rates) = (Call::enter("suggest_plan"), Rates::new(&self.hardware)?);
        let model = on_shapes(shape, 0, |mesh| {
            let module = build(mesh)?;
            let tree = Tree::of(&module);
            let roles = roles::of(&tree);
            let seen = flow::trace(&tree, &roles, || run(&module, mesh))?;
            Ok(Model { roles, seen, ranks: shape.size() })
        })?;
        self.search(&model, &|plan| {
            on_shapes(shape, 0, |mesh| {
                let mut module = build(mesh)?;
                parallelize_module(&mut module, mesh, plan)?;
                module.materialize()?;
                let tally = Timeline::play(&rates, 1.0, |timeline| {
                    run(&module, mesh).map(|()| timeline.lap())
                })?;
                let (peak, received) = (
                    mesh.world().memory().peak() as f64,
                    tally.bytes.into_values().fold(0, usize::saturating_add),
                );
                Ok(Cost { seconds: tally.seconds, peak, received })
            })
        })
    }

    fn search(&self, model: &Model, cost_of: &dyn Fn(&Plan) -> Result<Cost>) -> Result<Plan> {
        let (plain, limit) = (cost_of(&Plan::new())?, self.memory.unwrap_or(usize::MAX) as f64);
        // The model runs uncut, so a failure means that it can't take that plan.
        let tried = |cuts: Move| Some((cost_of(&model.plan(&[&cuts], false)).ok()?, cuts));
        let each = |ways: Vec<Move>| {
            let order = |(cost, _): &(Cost, _)| (cost.received, cost.seconds.to_bits());
            ways.into_iter().filter_map(tried).sorted_by_key(order).collect_vec()
        };
        let all = model.moves().into_iter().map(each).filter(|ways| !ways.is_empty()).collect_vec();
        let traffic =
            all.iter().map(|ways| (&ways[0].1, ways[0].0.received as f64 - plain.received as f64));
        let cover =
            model.cover(&traffic.collect_vec()).into_iter().map(|at| &all[at]).collect_vec();
        let (quicker, slower): (Vec<_>, Vec<_>) =
            cover.iter().map(|ways| &ways[0]).partition(|(cost, _)| cost.seconds < plain.seconds);
        let price =
            |cost: &Cost| (cost.seconds - plain.seconds) / (plain.peak - cost.peak).max(1.0);
        let slower = slower.into_iter().sorted_by(|a, b| price(&a.0).total_cmp(&price(&b.0)));
        // Last of all, a way that sends more but holds less takes the place of the first.
        let leaner = cover.iter().filter_map(|ways| {
            let others = ways.iter().filter(|(cost, _)| cost.peak < ways[0].0.peak);
            others.min_by(|a, b| a.0.peak.total_cmp(&b.0.peak))
        });
        let moves =
            quicker.iter().copied().chain(slower).chain(leaner).map(|(_, cuts)| cuts).collect_vec();

        let blocks = model.roles.iter().filter(|role| role.is_repeated && role.has_scope);
        let mut leanest = plain.peak;
        for recompute in [None, Some(Recompute::selective()), Some(Recompute::new())] {
            for moves in (quicker.len()..=moves.len()).map(|count| &moves[..count]) {
                let fitting = [false, true].into_iter().filter_map(|by_sequence| {
                    let recomputed = recompute.iter().cartesian_product(blocks.clone());
                    let plan = recomputed
                        .fold(model.plan(moves, by_sequence), |plan, (how, role)| {
                            role.with(plan, how.clone())
                        });
                    let cost = cost_of(&plan).ok()?;
                    leanest = leanest.min(cost.peak);
                    (cost.peak <= limit).then_some((plan, cost))
                });
                if let Some((plan, _)) = fitting.reduce(|a, b| if b.1.beats(&a.1) { b } else { a })
                {
                    return Ok(plan);
                }
            }
        }
        let [limit, leanest] = [limit, leanest].map(|bytes| ByteSize(bytes as u64));
        Err(usage!(
            "no plan on {} ranks fits in {limit} a rank; the leanest needs {leanest}",
            model.ranks
        ))
    }
}
