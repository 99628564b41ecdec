//! Pipelines and micro-batches of a model of the test's own, against one device.

use fastrand::Rng;
use shardwise::prelude::*;
use shardwise::{CrossEntropy, LossTerms, PipelineSchedule, Pipelined, local_map};

use crate::{alone, on, read};

const SCHEDULES: [PipelineSchedule; 3] =
    [PipelineSchedule::GPipe, PipelineSchedule::OneFOneB, PipelineSchedule::Interleaved];
const CLASSES: usize = 7;

#[derive(Module)]
struct Block {
    norm: LayerNorm,
    up: Linear,
    down: Linear,
    scope: Scope,
}

/// It has dropout, a head that is tied to its embedding, and two skip connections over all blocks.
#[derive(Module)]
pub struct Net {
    embed: Embedding,
    blocks: Vec<Block>,
    gain: Param,
    head: Linear,
    scope: Scope,
}

impl Net {
    pub fn new(mesh: &DeviceMesh, blocks: usize) -> Result<Self> {
        let weights = Weights::random(mesh, 3).dtype(DType::F64);
        let block = |index| {
            let weights = weights.at("blocks").at(index);
            Ok(Block {
                norm: LayerNorm::new(weights.at("norm"), 4, 1e-2)?,
                up: Linear::new(weights.at("up"), 4, 5)?,
                down: Linear::new(weights.at("down"), 5, 4)?,
                scope: Scope::new(),
            })
        };
        let embed = Embedding::new(weights.at("embed"), CLASSES, 4)?;
        Ok(Self {
            blocks: (0..blocks).map(block).collect::<Result<_>>()?,
            gain: weights.param("gain", [4], Init::Constant(0.5))?,
            head: Linear::from_params(weights.at("head"), embed.weight().clone(), None)?,
            embed,
            scope: Scope::new(),
        })
    }

    pub fn logits(&self, ids: &DTensor, noise: &Generator) -> Result<DTensor> {
        self.scope.run(ids, |ids| {
            let mut seen = vec![self.embed.forward(ids)?];
            for Block { norm, up, down, scope } in &self.blocks {
                let first = seen.get(1).cloned();
                seen.push(scope.run(&seen[seen.len() - 1], |x| {
                    let hidden =
                        up.forward(&norm.forward(x)?)?.flatten(0, 1)?.dropout(0.25, noise)?;
                    let hidden = local_map(&[&hidden], hidden.layout(), |it| it[0].tanh())?;
                    let y = x.add(down.forward(&hidden)?.reshape(x.shape())?)?;
                    first.map_or(Ok(y.clone()), |first| y.add(first.mul(&y)?.sin()?))
                })?);
            }
            // Here the rows are neither the first dim nor its outermost factor.
            let last = seen[seen.len() - 1].transpose(0, 1)?;
            let last =
                last.flatten(0, 1)?.dropout(0.25, noise)?.reshape(last.shape())?.transpose(0, 1)?;
            self.head.forward(&last.mul(self.gain.get()?)?.add(&seen[0])?)
        })
    }

    pub fn terms(&self, [ids, targets]: [&DTensor; 2], noise: &Generator) -> Result<LossTerms> {
        self.logits(ids, noise)?.cross_entropy_terms(targets, &CrossEntropy::new())
    }
}

/// Ids and targets, cut on `dp`. The first two rows have no target that counts.
pub fn batch(mesh: &DeviceMesh, rows: usize, seed: u64) -> Result<[DTensor; 2]> {
    let mut rng = Rng::with_seed(seed);
    let mut draw = |ignored: usize| {
        let id = |at| if at < ignored { -100 } else { rng.i64(0..CLASSES as i64) };
        let whole = DTensor::from_vec(
            (0..rows * 3).map(id).collect(),
            [rows, 3],
            mesh,
            Placement::Replicate,
        )?;
        whole.to_layout(&whole.layout().with([("dp", Placement::shard(0))])?)
    };
    Ok([draw(0)?, draw(7.min(rows * 3 - 1))?])
}

/// The losses, norms and last weights of two steps. Without a pipeline, they call forward and backward.
fn train(
    mesh: &DeviceMesh,
    net: &Net,
    pipeline: Option<&Pipelined>,
    rows: usize,
) -> Result<Vec<f64>> {
    let (noise, mut optimizer) =
        (Generator::new(mesh, 5)?, AdamW::new(net.parameters(), 0.1).eps(1e-3));
    let mut results = Vec::new();
    for step in 0..2 {
        let [ids, targets] = &batch(mesh, rows, step)?;
        let loss = match pipeline {
            Some(pipeline) => pipeline.run([ids, targets], |batch| net.terms(batch, &noise))?,
            None => net
                .terms([ids, targets], &noise)?
                .mean()
                .and_then(|loss| loss.backward().map(|()| loss))?,
        };
        results.extend([read(&loss)?, read(&optimizer.clip_and_step(0.5)?)?].concat());
        optimizer.zero_grad();
    }
    for param in net.parameters() {
        results.extend(read(&param.value()?.to_mesh(mesh, Placement::Replicate)?)?);
    }
    Ok(results)
}

/// Holds the pipeline that `seed` draws on `shape` against one device.
fn check(shape: &str, seed: u64) {
    let outcome = on(shape, |mesh| {
        let mut rng = Rng::with_seed(seed);
        let (blocks, rows) = (rng.usize(1..7), rng.usize(3..9));
        let mut net = Net::new(mesh, blocks)?;
        let mut plan = Plan::new()
            .with("blocks.*.up", ColwiseParallel::new())
            .with("blocks.*.down", RowwiseParallel::new());
        if rng.bool() {
            plan = plan.with("embed", RowwiseParallel::new()).with("head", ColwiseParallel::new());
        }
        if let Some(style) =
            [None, Some(Recompute::new()), Some(Recompute::selective())][rng.usize(..3)].clone()
        {
            plan = plan.with("blocks.*", style);
        }
        parallelize_module(&mut net, &mesh.submesh(["tp"])?, &plan)?;
        match (rng.u8(..3), mesh.submesh(["dp"])?) {
            (0, dp) => drop(replicate(&mut net, &dp)?),
            (1, dp) => drop(fully_shard(&mut net, &dp, &FullyShard::new().unit("blocks.*"))?),
            _ => {}
        }
        let options = Pipeline::new().stages("blocks.*").schedule(SCHEDULES[seed as usize % 3]);
        let options = options.micro_batches(rng.usize(1..8)).reduce_once(rng.bool());
        let pipeline = options.apply(&mut net, &mesh.submesh(["pp"])?)?;

        let got = train(mesh, &net, (rng.u8(..5) > 0).then_some(&pipeline), rows)?;
        let one = alone(mesh)?;
        let wanted =
            one.world().context().enter(|| train(&one, &Net::new(&one, blocks)?, None, rows))?;
        approx::assert_abs_diff_eq!(got[..], wanted[..], epsilon = 1e-7);
        Ok(())
    });
    outcome.unwrap_or_else(|error| panic!("pipeline {seed} on {shape}: {error}"));
}

#[test]
fn four_ranks_give_the_results_of_one_device() {
    let shapes = ["pp=4,dp=1,tp=1", "pp=2,dp=2,tp=1", "dp=1,tp=2,pp=2", "pp=1,dp=2,tp=2"];
    (0..12).zip(shapes.iter().cycle()).for_each(|(seed, shape)| check(shape, seed));
}

#[test]
fn any_pipeline_gives_the_results_of_one_device() {
    let shapes = [
        "pp=3,dp=1,tp=1",
        "dp=2,pp=3,tp=1",
        "pp=2,dp=2,tp=2",
        "pp=5,dp=1,tp=1",
        "pp=1,dp=3,tp=1",
        "pp=2,dp=1,tp=3",
        "pp=1,dp=1,tp=1",
    ];
    crate::seeds().zip(shapes.iter().cycle()).for_each(|(seed, shape)| check(shape, 100 + seed));
}

/// The error of each rank when `terms` makes the loss of the logits and the targets.
fn refusals(shape: &str, terms: fn(DTensor, &DTensor) -> Result<LossTerms>) -> Result<Vec<String>> {
    on(shape, |mesh| {
        let (mut net, noise) = (Net::new(mesh, 3)?, Generator::new(mesh, 5)?);
        let pipeline = Pipeline::new()
            .stages("blocks.*")
            .micro_batches(5)
            .apply(&mut net, &mesh.submesh(["pp"])?)?;
        let [ids, targets] = &batch(mesh, 5, 0)?;
        let outcome =
            pipeline.run([ids, targets], |[ids, targets]| terms(net.logits(ids, &noise)?, targets));
        assert!(outcome.is_ok() || net.gain.grad()?.is_none_or(|it| it.local_tensor().is_meta()));
        Ok(outcome.err().map(|error| error.to_string()).unwrap_or_default())
    })
}

#[test]
fn a_loss_that_micro_batches_would_change_is_refused_on_every_rank() -> Result<()> {
    fn over_targets(sum: Result<DTensor>, targets: &DTensor) -> Result<LossTerms> {
        Ok(LossTerms { sum: sum?, count: CrossEntropy::new().count(targets)? })
    }
    type Case = (&'static str, fn(DTensor, &DTensor) -> Result<LossTerms>);
    let cases: [Case; 14] = [
        ("div", |y, t| over_targets(y.sum(..)?.div(y.size(0)?), t)),
        ("full", |y, t| {
            over_targets(
                y.sum(..)?.div(DTensor::full([], y.size(0)?, DType::F64, t.mesh(), "R,R")?),
                t,
            )
        }),
        ("arange", |y, t| {
            over_targets(
                y.sum([1, 2])?
                    .mul(DTensor::arange(0..y.size(0)? as i64, t.mesh(), "R,R")?)?
                    .sum(..),
                t,
            )
        }),
        ("attention", |y, t| {
            let packed = y.flatten(0, 1)?.unsqueeze(0)?.unsqueeze(0)?;
            over_targets(packed.attention(&packed, &packed, Mask::Causal)?.sum(..), t)
        }),
        ("narrow", |y, t| over_targets(y.narrow(0, 1, y.size(0)? - 1)?.sum(..), t)),
        ("", |y, t| {
            over_targets(DTensor::full([], 0, DType::F64, t.mesh(), "R,R")?.add(y.sum(..)?), t)
        }),
        ("", |y, t| {
            let pair = DTensor::cat(&[&y, &y.tanh()?], 0)?.chunk(0, 2)?;
            over_targets(pair[0].sub(&pair[1])?.sigmoid()?.sum(..), t)
        }),
        ("cross_entropy", |y, t| over_targets(y.cross_entropy(t), t)),
        ("couples the rows", |y, t| over_targets(y.sub(y.mean(Keep(0))?)?.pow(2)?.sum(..), t)),
        ("softmax", |y, t| over_targets(y.softmax(0)?.pow(2)?.sum(..), t)),
        ("couples the rows", |y, t| over_targets(y.sum(..)?.add(1.0), t)),
        ("can't read", |y, t| over_targets(y.mul(y.amax(..)?.item::<f64>()?)?.sum(..), t)),
        ("not from weights", |y, _| Ok(LossTerms { sum: y.sum(..)?, count: y.gt(0.0)?.sum(..)? })),
        ("", |y, t| {
            over_targets(y.mean(-1)?.sum(0)?.mul(0.5)?.sum(..)?.add(y.softmax(-1)?.sum(..)?), t)
        }),
    ];
    for (shape, (words, terms)) in
        ["pp=1,dp=2", "pp=2,dp=1"].into_iter().flat_map(|s| cases.map(|c| (s, c)))
    {
        for error in refusals(shape, terms)? {
            assert!(
                error.contains(words) && error.is_empty() == words.is_empty(),
                "{shape}, {words:?}: {error}"
            );
        }
    }
    Ok(())
}

#[test]
fn a_stage_that_fails_is_named_by_all_the_others() -> Result<()> {
    let outcomes = Launch::new(4).run_each(|world| {
        let mesh = DeviceMesh::new(&world, [("pp", 4), ("dp", 1)])?;
        let (mut net, noise) = (Net::new(&mesh, 4)?, Generator::new(&mesh, 5)?);
        let options = Pipeline::new().stages("blocks.*").sizes([1; 4]);
        let (pipeline, mut runs) = (options.apply(&mut net, &mesh.submesh(["pp"])?)?, 0);
        let [ids, targets] = &batch(&mesh, 8, 0)?;
        read(&pipeline.run([ids, targets], |batch| {
            runs += 1;
            shardwise::ensure!(world.rank() != 2 || runs < 5, "out of memory");
            net.terms(batch, &noise)
        })?)
    })?;
    for outcome in outcomes {
        assert!(
            outcome
                .as_ref()
                .is_err_and(|it| it.message().contains("stage 2, micro-batch 2: out of memory")),
            "{outcome:?}"
        );
    }
    Ok(())
}

#[test]
fn replicated_gradients_are_reduced_once_and_sharded_ones_as_asked() -> Result<()> {
    let count = |is_sharded: bool, reduces_once: bool| {
        on("dp=2", |mesh| {
            let (mut net, noise) = (Net::new(mesh, 1)?, Generator::new(mesh, 5)?);
            if is_sharded {
                fully_shard(&mut net, mesh, &FullyShard::new())?
            } else {
                replicate(&mut net, mesh)?
            };
            let pipeline = Pipeline::new()
                .micro_batches(3)
                .reduce_once(reduces_once)
                .apply(&mut net, &mesh.local())?;
            let [ids, targets] = &batch(mesh, 6, 0)?;
            let (_, log) = mesh
                .world()
                .record(|| pipeline.run([ids, targets], |batch| net.terms(batch, &noise)))?;
            Ok(log
                .collectives()
                .filter(|it| it.cause == shardwise::context::Cause::Gradient)
                .count())
        })
    };
    assert_eq!([count(false, false)?[0], count(true, false)?[0], count(true, true)?[0]], [1, 3, 1]);
    Ok(())
}

#[test]
fn an_optimizer_may_have_state_before_the_pipeline_and_no_weight_changes_within_it() -> Result<()> {
    let steps = |mesh: &DeviceMesh| {
        let (mut net, noise) = (Net::new(mesh, 3)?, Generator::new(mesh, 5)?);
        let (mut optimizer, [ids, targets]) =
            (AdamW::new(net.parameters(), 0.1).eps(1e-3), &batch(mesh, 5, 0)?);
        net.terms([ids, targets], &noise)?.mean()?.backward()?;
        optimizer.step()?;
        optimizer.zero_grad();
        let pipeline = Pipeline::new()
            .stages("blocks.*")
            .micro_batches(2)
            .apply(&mut net, &mesh.submesh(["pp"])?)?;
        pipeline.run([ids, targets], |batch| net.terms(batch, &noise))?;
        let gain = read(&net.gain.grad()?.expect("a gradient").to_mesh(mesh, "R,R")?)?;
        optimizer.step()?;
        let changing = pipeline
            .run([ids], |_| net.gain.update(|_| Ok(())).and(net.terms([ids, targets], &noise)));
        assert!(changing.is_err_and(|error| error.message().contains("can't be changed")));
        Ok([
            gain,
            read(&no_grad(|| pipeline.run([ids, targets], |batch| net.terms(batch, &noise)))?)?,
        ]
        .concat())
    };
    let (wanted, got) = (on("pp=1,dp=1", steps)?.remove(0), on("pp=3,dp=1", steps)?);
    got.iter().for_each(|got| approx::assert_abs_diff_eq!(got[..], wanted[..], epsilon = 1e-7));
    Ok(())
}
