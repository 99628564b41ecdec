//! A compiled step gives what its closure gives, or says why it ran the closure.
//!
//! `SHARDWISE_TEST_DEVICE` picks the device: `cpu` (the default) or `cuda`.

use std::hash::Hash;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use shardwise::prelude::*;
use shardwise::{Compiled, ErrorKind, Formula, LossTerms, MeshShape, Optim, State, Update};

const RUNS: usize = 8;

#[derive(Module)]
struct Net {
    up: Linear,
    down: Linear,
    scope: Scope,
}

impl Net {
    /// Cut along `tp` and `fsdp`, as far as the mesh has those.
    fn on(mesh: &DeviceMesh) -> Result<Self> {
        let weights = Weights::random(mesh, 1);
        let (up, down) =
            (Linear::new(weights.at("up"), 3, 5)?, Linear::new(weights.at("down"), 5, 3)?);
        let mut net = Self { up, down, scope: Scope::new() };
        if let Ok(tp) = mesh.submesh(["tp"]) {
            let plan =
                Plan::new().with("up", ColwiseParallel::new()).with("down", RowwiseParallel::new());
            parallelize_module(&mut net, &tp, &plan)?;
        }
        if let Ok(fsdp) = mesh.submesh(["fsdp"]) {
            fully_shard(&mut net, &fsdp, &FullyShard::new())?;
        }
        Ok(net)
    }

    fn loss(&self, x: &DTensor) -> Result<DTensor> {
        self.scope.run(x, |x| self.down.forward(&self.up.forward(x)?.tanh()?))?.pow(2)?.mean(..)
    }

    fn step(&self, optimizer: &mut impl Optimizer, x: &DTensor) -> Result<[DTensor; 1]> {
        let loss = self.loss(x)?;
        loss.backward()?;
        optimizer.clip_and_step(0.5)?;
        optimizer.zero_grad();
        Ok([loss])
    }

    fn bits(&self) -> Result<Vec<u32>> {
        Ok(self
            .parameters()
            .iter()
            .map(|param| bits(&param.value()?))
            .collect::<Result<Vec<_>>>()?
            .concat())
    }
}

fn bits(tensor: &DTensor) -> Result<Vec<u32>> {
    Ok(tensor.to_dtype(DType::F32)?.to_vec()?.into_iter().map(f32::to_bits).collect())
}

fn batch(mesh: &DeviceMesh, rows: usize, run: usize) -> Result<DTensor> {
    let cuts = mesh
        .names()
        .iter()
        .map(|name| if name == "fsdp" { Placement::shard(0) } else { Placement::Replicate });
    DTensor::randn([rows, 3], mesh, Vec::from_iter(cuts), &Generator::resume(run as u64, 0))
}

fn on<T: Send>(shape: &str, body: impl Fn(&DeviceMesh) -> Result<T> + Sync) -> Result<Vec<T>> {
    let shape: MeshShape = shape.parse()?;
    let device =
        std::env::var("SHARDWISE_TEST_DEVICE").map_or(Ok(DeviceKind::Cpu), |name| name.parse())?;
    Launch::new(shape.size())
        .threads(1)
        .device(device)
        .run(|world| body(&DeviceMesh::new(&world, &shape)?))
}

/// A step that is compiled, or is only its closure.
struct Either<'a, S, F> {
    closure: &'a F,
    compiled: Option<Compiled<S, &'a F, 1, 1>>,
}

impl<'a, S: Hash, F: Fn(&mut S, [&DTensor; 1]) -> Result<[DTensor; 1]> + Sync> Either<'a, S, F> {
    fn new(mesh: &DeviceMesh, compiles: bool, closure: &'a F) -> Self {
        Self { closure, compiled: compiles.then(|| compile(mesh, closure).exact()) }
    }

    fn run(&mut self, state: &mut S, x: &DTensor) -> Result<DTensor> {
        let [output] = match &mut self.compiled {
            Some(compiled) => compiled.run(state, [x])?,
            None => (self.closure)(state, [x])?,
        };
        Ok(output)
    }

    /// Fails unless it has made at least so many replays.
    #[track_caller]
    fn has_replayed(&self, least: u64) {
        self.compiled
            .iter()
            .for_each(|it| assert!(it.replays() >= least, "{it:?}: {:?}", it.eager_because()));
    }

    #[track_caller]
    fn is_eager_because(&self, cause: &str) {
        if let Some(compiled) = &self.compiled {
            let said = compiled.eager_because().unwrap_or_default();
            assert!(compiled.replays() == 0 && said.contains(cause), "{compiled:?}: {said}");
        }
    }
}

/// `program` must give the same with and without compiling, on meshes that leave some shards empty.
fn holds(program: impl Fn(&DeviceMesh, bool) -> Result<Vec<u32>> + Sync) -> Result<()> {
    for shape in ["tp=1", "tp=3", "fsdp=2,tp=2", "fsdp=7"] {
        on(shape, |mesh| {
            assert!(program(mesh, true)? == program(mesh, false)?, "on {shape}");
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn lazy_state_and_a_changing_rate_are_replayed() -> Result<()> {
    holds(|mesh, compiles| {
        let net = Net::on(mesh)?;
        let closure = |optimizer: &mut AdamW, [x]: [&DTensor; 1]| net.step(optimizer, x);
        let (mut optimizer, mut step) =
            (AdamW::new(net.parameters(), 0.0), Either::new(mesh, compiles, &closure));
        for run in 0..RUNS {
            optimizer.set_learning_rate(0.01 * run as f64);
            step.run(&mut optimizer, &batch(mesh, 5, run)?)?;
        }
        step.has_replayed(5);
        assert_eq!(optimizer.state(net.up.weight())?.steps, RUNS as u64);
        optimizer.set_learning_rate(f64::NAN);
        let refusal = step.run(&mut optimizer, &batch(mesh, 5, 0)?).unwrap_err();
        assert!(refusal.message().contains("the learning rate must be"), "{refusal}");
        net.bits()
    })
}

/// Has a term that needs a collective.
struct Normalized;

impl Formula for Normalized {
    fn state(&self, _: &Param) -> Vec<State> {
        vec![State::new("mean")]
    }

    fn update(&self, p: &mut Update) -> Result<()> {
        p.state[0] = p.state[0].add(p.gradient.sub(&p.state[0])?.div(&p.step)?)?;
        let length = p.state[0].pow(2)?.sum(..)?.sqrt()?.add(1e-6)?;
        p.value = p.value.sub(p.state[0].div(length)?.mul(&p.learning_rate)?)?;
        Ok(())
    }
}

#[test]
fn an_optimizer_of_ones_own_is_replayed_and_another_is_not_taken_for_it() -> Result<()> {
    holds(|mesh, compiles| {
        let net = Net::on(mesh)?;
        let closure =
            |optimizer: &mut Optim<Normalized>, [x]: [&DTensor; 1]| net.step(optimizer, x);
        let mut both =
            [0.1, 0.2].map(|rate| Optim::from_formula(Normalized, net.parameters(), rate));
        let mut step = Either::new(mesh, compiles, &closure);
        for run in 0..2 * RUNS {
            step.run(&mut both[run / RUNS], &batch(mesh, 5, run)?)?;
        }
        step.has_replayed(10);
        net.bits()
    })
}

#[test]
fn values_and_outputs_that_are_held_across_a_replay_stay_as_they_were() -> Result<()> {
    holds(|mesh, compiles| {
        let net = Net::on(mesh)?;
        let closure = |optimizer: &mut AdamW, [x]: [&DTensor; 1]| net.step(optimizer, x);
        let (mut optimizer, mut step) =
            (AdamW::new(net.parameters(), 0.1), Either::new(mesh, compiles, &closure));
        let mut held = Vec::new();
        for run in 0..2 * RUNS {
            held.push(step.run(&mut optimizer, &batch(mesh, 5, run)?)?);
            if run > 5 && run % 3 == 0 {
                held.push(net.up.weight().value()?);
                held.extend(optimizer.state(net.down.weight())?.tensors.into_values());
            }
        }
        step.has_replayed(13);
        Ok(held.iter().map(bits).collect::<Result<Vec<_>>>()?.concat())
    })
}

#[test]
fn a_forward_pass_sees_weights_that_changed_between_its_replays() -> Result<()> {
    holds(|mesh, compiles| {
        let net = Net::on(mesh)?;
        let closure = |(): &mut (), [x]: [&DTensor; 1]| Ok([no_grad(|| net.loss(x))?]);
        let (mut step, mut seen, mut snapshots) =
            (Either::new(mesh, compiles, &closure), Vec::new(), Vec::new());
        for run in 0..2 * RUNS {
            seen.extend(bits(&step.run(&mut (), &batch(mesh, 5, run)?)?)?);
            if run % 6 == 5 {
                snapshots.extend(net.parameters().iter().map(Param::value));
                net.up.weight().set_value(&net.up.weight().value()?.mul(2)?)?;
            }
        }
        step.has_replayed(4);
        Ok(seen)
    })
}

#[test]
fn a_save_and_a_resume_between_replays_lose_nothing() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    holds(|mesh, compiles| {
        let net = Net::on(mesh)?;
        let closure = |optimizer: &mut AdamW, [x]: [&DTensor; 1]| net.step(optimizer, x);
        let (mut optimizer, mut step) =
            (AdamW::new(net.parameters(), 0.1), Either::new(mesh, compiles, &closure));
        for run in 0..2 * RUNS {
            step.run(&mut optimizer, &batch(mesh, 5, run)?)?;
            if run == 5 {
                Save::new(mesh)
                    .module("net", &net)
                    .optimizer("optimizer", &optimizer)
                    .write(&folder)?;
            } else if run == 9 {
                let saved = Checkpoint::open(mesh, &folder)?;
                saved.restore().module("net", &net).optimizer("optimizer", &mut optimizer).run()?;
            }
        }
        step.has_replayed(10);
        assert_eq!(optimizer.state(net.up.weight())?.steps, 12);
        net.bits()
    })
}

#[test]
fn another_shape_layout_or_frozen_flag_records_anew() -> Result<()> {
    holds(|mesh, compiles| {
        let net = Net::on(mesh)?;
        let closure = |optimizer: &mut AdamW, [x]: [&DTensor; 1]| net.step(optimizer, x);
        let (mut optimizer, mut step) =
            (AdamW::new(net.parameters(), 0.1), Either::new(mesh, compiles, &closure));
        for run in 0..25 {
            let x = batch(mesh, if run / 5 == 1 { 9 } else { 5 }, run)?;
            let x = if run / 5 == 2 { x.redistribute(Placement::Replicate)? } else { x };
            if run / 5 == 3 {
                net.up.weight().freeze()
            } else {
                net.up.weight().unfreeze()
            }
            step.run(&mut optimizer, &x)?;
        }
        step.has_replayed(15);
        net.bits()
    })
}

#[test]
fn gradients_add_up_over_replays_until_a_step_of_the_optimizer() -> Result<()> {
    holds(|mesh, compiles| {
        let net = Net::on(mesh)?;
        let closure = |(): &mut (), [x]: [&DTensor; 1]| {
            net.loss(x).and_then(|loss| loss.backward().map(|()| [loss]))
        };
        let (mut optimizer, mut step) =
            (Sgd::new(net.parameters(), 0.1), Either::new(mesh, compiles, &closure));
        for run in 0..3 * RUNS {
            step.run(&mut (), &batch(mesh, 5, run)?)?;
            if run % 3 == 2 {
                optimizer.step()?;
                optimizer.zero_grad();
            }
        }
        step.has_replayed(if mesh.axis("fsdp").is_ok() { 0 } else { 10 });
        net.bits()
    })
}

#[test]
fn dropout_draws_the_next_numbers_in_each_replay() -> Result<()> {
    holds(|mesh, compiles| {
        let noise = Generator::new(mesh, 3)?;
        let closure = |(): &mut (), [x]: [&DTensor; 1]| {
            Ok([x.dropout(0.5, &noise)?.dropout(0.25, &noise)?])
        };
        let (mut step, mut seen) = (Either::new(mesh, compiles, &closure), Vec::new());
        for _ in 0..RUNS {
            seen.push(bits(&step.run(&mut (), &batch(mesh, 9, 0)?)?)?);
            seen.push(bits(&DTensor::rand([2], mesh, Placement::Replicate, &noise)?)?);
        }
        step.has_replayed(5);
        assert!(seen[10] != seen[12] && noise.stream() == 3 * RUNS as u64);
        Ok(seen.concat())
    })
}

#[test]
fn what_a_replay_could_not_repeat_runs_eagerly_and_is_named() -> Result<()> {
    type Trap<'a> = (&'a str, &'a (dyn Fn(&mut i32, &DTensor) -> Result<DTensor> + Sync));
    holds(|mesh, compiles| {
        let (counter, log, mut seen) = (AtomicI32::new(0), Mutex::new(Vec::new()), Vec::new());
        let (sum, noise) = (Mutex::new(batch(mesh, 5, 0)?), Generator::resume(0, 0));
        let number = Tensor::from_vec(vec![2_f32], &[1])?;
        let traps: [Trap; 10] = [
            ("differ from run to run in mul at tests/compiled.rs", &|_, x| {
                x.mul(counter.fetch_add(1, Relaxed))
            }),
            ("differ from run to run", &|_, x| x.mul(counter.fetch_add(1, Relaxed) % 2)),
            ("the host read a value", &|_, x| x.mul(number.to_vec::<f32>()?[0])),
            ("changes the hash of its state", &|count, x| {
                *count += 1;
                x.mul(*count / 6)
            }),
            ("the host read a value in item at tests/compiled.rs", &|_, x| {
                x.div(x.sum(..)?.item::<f32>()?)
            }),
            ("keeps a tensor that was made in exp at tests/compiled.rs", &|_, x| {
                x.exp().inspect(|y| log.lock().unwrap().push(y.clone()))
            }),
            ("keeps a tensor", &|_, x| {
                x.add(std::mem::replace(&mut *sum.lock().unwrap(), x.sin()?))
            }),
            ("read a generator's position", &|_, x| {
                x.dropout(0.5, &noise)?.mul(noise.stream() as i64 / 6)
            }),
            ("a new generator", &|_, x| x.dropout(0.5, &Generator::resume(0, 0))),
            ("had not entered", &|_, x| {
                std::thread::scope(|scope| scope.spawn(|| x.exp()).join().unwrap())
            }),
        ];
        for (cause, trap) in traps {
            let closure = |count: &mut i32, [x]: [&DTensor; 1]| Ok([trap(count, x)?]);
            let (mut step, mut count) = (Either::new(mesh, compiles, &closure), 0);
            for run in 0..2 * RUNS {
                seen.extend(bits(&step.run(&mut count, &batch(mesh, 5, run)?)?)?);
            }
            step.is_eager_because(cause);
        }
        assert_eq!(log.lock().unwrap().len(), 2 * RUNS);
        Ok(seen)
    })
}

#[test]
fn a_tensor_that_is_swapped_between_replays_is_found_anew() -> Result<()> {
    holds(|mesh, compiles| {
        let (offset, mut seen) = (Mutex::new(batch(mesh, 5, 99)?), Vec::new());
        let closure = |(): &mut (), [x]: [&DTensor; 1]| Ok([x.add(&*offset.lock().unwrap())?]);
        let mut step = Either::new(mesh, compiles, &closure);
        for run in 0..2 * RUNS {
            seen.extend(bits(&step.run(&mut (), &batch(mesh, 5, run)?)?)?);
            if run == RUNS {
                *offset.lock().unwrap() = batch(mesh, 5, 98)?;
            }
        }
        step.has_replayed(10);
        Ok(seen)
    })
}

#[test]
fn a_change_on_one_rank_records_anew_on_all_or_is_a_mismatch_that_names_the_lines() -> Result<()> {
    let run = |frozen: fn(&Net) -> &Param| {
        on("tp=3", |mesh| {
            let net = Net::on(mesh)?;
            let closure = |(): &mut (), [x]: [&DTensor; 1]| {
                let loss = net.loss(x)?;
                net.parameters()
                    .iter()
                    .filter(|it| !it.is_frozen())
                    .try_for_each(|it| it.value()?.sum(..)?.redistribute("R").map(drop))?;
                Ok([loss])
            };
            let mut step = Either::new(mesh, true, &closure);
            for run in 0..2 * RUNS {
                if run == RUNS && mesh.world().rank() == 1 {
                    frozen(&net).freeze();
                }
                let x = batch(mesh, 5, run)?;
                assert_eq!(bits(&no_grad(|| step.run(&mut (), &x))?)?, bits(&net.loss(&x)?)?);
            }
            Ok(step.compiled.map(|it| it.replays()))
        })
    };
    // That bias is replicated, so its sum takes no collective.
    assert_eq!(run(|net| net.down.bias().unwrap())?, [Some(11); 3]);
    let error = run(|net| net.up.weight()).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Mismatch && error.to_string().contains("tests/compiled.rs:"),
        "{error}"
    );
    Ok(())
}

#[test]
fn ranks_that_drift_apart_between_replays_get_the_error_of_the_closure() {
    for (rate, rows) in [(0.2, 0), (0.1, 1)] {
        let outcome = on("tp=3", |mesh| {
            let net = Net::on(mesh)?;
            let mut step = compile(mesh, |optimizer: &mut AdamW, [x]| net.step(optimizer, x));
            let mut optimizer = AdamW::new(net.parameters(), 0.1);
            for run in 0..RUNS {
                let strays = run == 5 && mesh.world().rank() == 2;
                optimizer.set_learning_rate(if strays { rate } else { 0.1 });
                step.run(&mut optimizer, [&batch(mesh, 5, run + if strays { rows } else { 0 })?])?;
            }
            Ok(())
        });
        let error = outcome.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Mismatch && error.to_string().contains("rank 2"),
            "{error}"
        );
    }
}

#[test]
fn a_replay_that_fails_leaves_the_state_as_it_was() -> Result<()> {
    on("tp=1", |mesh| {
        let table = Embedding::new(Weights::random(mesh, 0), 4, 2)?;
        let mut step = compile(mesh, |optimizer: &mut AdamW, [ids]| {
            let loss = table.forward(ids)?.sum(..)?;
            loss.backward()?;
            optimizer.clip_and_step(1.0)?;
            optimizer.zero_grad();
            Ok([loss])
        });
        let mut optimizer = AdamW::new(table.parameters(), 0.1);
        let mut run = |id: i64| {
            step.run(&mut optimizer, [&DTensor::from_vec(vec![id], [1], mesh, "R")?])?[0]
                .item::<f32>()
        };
        (0..RUNS).try_for_each(|_| run(1).map(drop))?;
        let before = bits(&table.weight().value()?)?;
        assert!(run(4).unwrap_err().message().contains("index 4 is out of range"));
        // A GPU reports it at the next read, when the step is over.
        assert!(
            mesh.device() != shardwise::Device::Cpu || bits(&table.weight().value()?)? == before
        );
        run(1)?;
        assert!(run(-7).unwrap_err().message().contains("index -7 is out of range"));
        assert_eq!(step.eager_because(), None);
        Ok(())
    })
    .map(drop)
}

#[test]
fn a_replay_appears_in_a_recording_as_the_closure_does() -> Result<()> {
    on("fsdp=2,tp=2", |mesh| {
        let net = Net::on(mesh)?;
        let mut step = compile(mesh, |optimizer: &mut AdamW, [x]| net.step(optimizer, x));
        let (mut optimizer, x) = (AdamW::new(net.parameters(), 0.1), batch(mesh, 6, 0)?);
        let mut run = || mesh.world().record(|| step.run(&mut optimizer, [&x])).map(|(_, log)| log);
        let logs = (0..4).map(|_| run()).collect::<Result<Vec<_>>>()?;
        assert_eq!(
            (logs[3].counts(), logs[3].bytes(), logs[3].flops()),
            (logs[1].counts(), logs[1].bytes(), logs[1].flops())
        );
        assert_eq!(step.replays(), 1);
        Ok(())
    })
    .map(drop)
}

#[test]
fn a_restore_of_an_optimizer_that_has_no_moments_yet_can_be_repeated() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    holds(|mesh, compiles| {
        let net = Net::on(mesh)?;
        let closure = |optimizer: &mut AdamW, [x]: [&DTensor; 1]| net.step(optimizer, x);
        let (mut optimizer, mut step) =
            (AdamW::new(net.parameters(), 0.1), Either::new(mesh, compiles, &closure));
        Save::new(mesh).module("net", &net).optimizer("optimizer", &optimizer).write(&folder)?;
        for _ in 0..5 {
            Checkpoint::open(mesh, &folder)?
                .restore()
                .module("net", &net)
                .optimizer("optimizer", &mut optimizer)
                .run()?;
            (0..3).try_for_each(|run| step.run(&mut optimizer, &batch(mesh, 5, run)?).map(drop))?;
        }
        step.has_replayed(9);
        net.bits()
    })
}

#[test]
fn a_step_within_a_pipeline_draws_for_each_micro_batch() -> Result<()> {
    holds(|mesh, compiles| {
        let (mut net, noise) = (Net::on(mesh)?, Generator::new(mesh, 0)?);
        let pipeline = Pipeline::new().micro_batches(5).apply(&mut net, &mesh.local())?;
        let closure = |(): &mut (), [x]: [&DTensor; 1]| Ok([x.dropout(0.5, &noise)?]);
        let mut step = Either::new(mesh, compiles, &closure);
        bits(&pipeline.run([&batch(mesh, 35, 0)?], |[x]| {
            let count = DTensor::full([], x.size(0)?, DType::F32, mesh, Placement::Replicate)?;
            Ok(LossTerms { sum: step.run(&mut (), x)?.sum(..)?, count })
        })?)
    })
}
