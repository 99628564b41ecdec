//! Users' kernels and other libraries' memory, on meshes and in recorded steps.
//!
//! `SHARDWISE_TEST_DEVICE` picks the device: `cpu` (the default) or `cuda`.

#[expect(dead_code, reason = "its `main` is the example's")]
#[path = "../examples/custom_operator.rs"]
mod example;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use example::row_dot;
use shardwise::prelude::*;
use shardwise::testing::LayoutCheck;
use shardwise::{CustomKernel, Device, FakeWorld, KernelSpec, Log, RawParts, Rule, checkpoint};

fn device() -> Result<DeviceKind> {
    std::env::var("SHARDWISE_TEST_DEVICE").map_or(Ok(DeviceKind::Cpu), |name| name.parse())
}

fn on<T: Send>(ranks: usize, body: impl Fn(&DeviceMesh) -> Result<T> + Sync) -> Result<Vec<T>> {
    let launch = Launch::new(ranks).threads(1).device(device()?);
    launch.run(|world| body(&DeviceMesh::new(&world, [("tp", ranks)])?))
}

fn input(mesh: &DeviceMesh, seed: u64) -> Result<DTensor> {
    DTensor::randn([50, 4], mesh, "S(1)", &Generator::resume(seed, 0))
}

fn flops_of_row_dot(log: &Log) -> Vec<u128> {
    log.operators().filter(|it| it.name == "row_dot").map(|it| it.flops).collect()
}

/// The gradient of a loss in which backward needs the kernel's result.
fn gradient(x: &DTensor, recomputes: bool) -> Result<DTensor> {
    let x = x.requires_grad()?;
    let body = |_: &[DTensor]| row_dot(&x.sin()?, &x.exp()?)?.sin();
    if recomputes { checkpoint(&[], body)? } else { body(&[])? }.sum(..)?.backward()?;
    Ok(x.grad().expect("a gradient"))
}

#[test]
fn a_kernel_gives_what_our_operators_give_on_every_layout() -> Result<()> {
    let ramp = |step: f32| Tensor::from_vec((0..12).map(|i| i as f32 * step).collect(), &[4, 3]);
    let check = LayoutCheck::new([ramp(0.25)?, ramp(-0.5)?]).device(device()?).samples(9);
    let difference = |x: &[DTensor]| row_dot(&x[0], &x[1])?.sub(x[0].mul(&x[1])?.sum(1)?);
    let (zeros, ones) = (ramp(0.0)?, Tensor::from_vec(vec![1_f32; 4], &[4])?);
    let backward = Some((ones, vec![Some(zeros.clone()), Some(zeros)]));
    let check = check.expect(Tensor::from_vec(vec![0_f32; 4], &[4])?, backward);
    check.meshes(&[&[3], &[5], &[7], &[2, 2]]).run(difference).map(|tried| assert!(tried > 0))
}

#[test]
fn a_kernel_is_verified_and_priced_on_shapes() -> Result<()> {
    let priced = |world: World, rows: usize| {
        let mesh = DeviceMesh::new(&world, [("tp", 3)])?;
        let x = DTensor::ones([rows, 4], &mesh, "S(1)")?;
        world.record(|| gradient(&x, false)).map(|(_, log)| flops_of_row_dot(&log))
    };
    assert_eq!(verify(3, |world| priced(world, 5))?, [[20], [20], [0]]);
    assert_eq!(priced(FakeWorld::new(0, 3).device(Device::Meta).build()?, 1 << 40)?, [4 << 40]);
    Ok(())
}

#[test]
fn a_kernel_is_recomputed_and_replayed_with_its_flops() -> Result<()> {
    for ranks in [1, 3, 5] {
        on(ranks, |mesh| {
            let x = input(mesh, 0)?;
            let (kept, once) = mesh.world().record(|| gradient(&x, false))?;
            let (recomputed, twice) = mesh.world().record(|| gradient(&x, true))?;
            assert_eq!(kept.to_vec::<f32>()?, recomputed.to_vec::<f32>()?);
            let flops = 2 * x.local_tensor().numel() as u128;
            assert_eq!(flops_of_row_dot(&once), [flops]);
            assert_eq!(flops_of_row_dot(&twice), [flops; 2]);

            for recomputes in [false, true] {
                let mut step = compile(mesh, |(): &mut (), [x]| Ok([gradient(x, recomputes)?]));
                for seed in 0..8 {
                    let x = input(mesh, seed)?;
                    let [got] = step.run(&mut (), [&x])?;
                    assert_eq!(got.to_vec::<f32>()?, gradient(&x, false)?.to_vec::<f32>()?);
                }
                let (_, log) = mesh.world().record(|| step.run(&mut (), [&x]))?;
                let calls = step.to_string().matches("Custom(row_dot)").count() as u128;
                assert!(step.replays() >= 5 && calls > 0, "{step}");
                assert_eq!((step.eager_because(), log.flops()), (None, calls * flops));
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_step_whose_kernel_or_its_numbers_change_is_not_replayed() -> Result<()> {
    const FILL: CustomKernel =
        CustomKernel::new("fill", |x, _| Ok(KernelSpec::new(x[0].shape(), DType::F64)));
    static KERNELS: [CustomKernel; 2] = [
        FILL.cpu(|args| {
            let number = args.numbers()[0];
            args.output().map(|out| out.fill(number))
        }),
        FILL.cpu(|args| args.output().map(|out| out.fill(1.0))),
    ];
    let mesh = DeviceMesh::new(&World::solo(), [("tp", 1)])?;
    for changes_the_kernel in [false, true] {
        let runs = AtomicU32::new(0);
        let mut step = compile(&mesh, |(): &mut (), [x]| {
            let odd = runs.fetch_add(1, SeqCst) % 2;
            let (kernel, number) = if changes_the_kernel { (odd as usize, 0) } else { (0, odd) };
            let operands = Rule::new("...->...").align("fill", &[x])?;
            Ok([operands.output(KERNELS[kernel].call(&[operands.piece(0)], &[number.into()])?)?])
        });
        for run in 0..6 {
            let [y] = step.run(&mut (), [&DTensor::ones([1], &mesh, "R")?])?;
            assert_eq!(y.item::<f64>()?, f64::from(run % 2));
        }
    }
    Ok(())
}

/// Another library's number, which that library changes between steps.
#[derive(Default)]
struct Theirs(Arc<AtomicU32>);

impl Theirs {
    fn set(&self, value: f32) {
        self.0.store(value.to_bits(), SeqCst);
    }

    fn wrapped(&self) -> Result<Tensor> {
        let parts = RawParts::new(self.0.as_ptr(), DType::F32, &[1]);
        // SAFETY: the clone keeps the number, which is set only between the steps that read it.
        unsafe { Tensor::from_raw_parts(parts, self.0.clone()) }
    }
}

#[test]
fn a_replay_reads_foreign_memory_anew() -> Result<()> {
    on(1, |mesh| {
        let theirs = Theirs::default();
        let wrapped = theirs.wrapped()?;
        let mut step = compile(mesh, |(): &mut (), [x]| {
            Ok([x.add(DTensor::from_whole(&wrapped, mesh, "R")?.neg()?)?])
        });
        for run in 0..8_u8 {
            theirs.set(run.into());
            let [y] = step.run(&mut (), [&DTensor::zeros([1], mesh, "R")?])?;
            assert_eq!(y.item::<f32>()?, -f32::from(run));
        }
        assert!(step.replays() >= 5, "{:?}", step.eager_because());
        drop((step, theirs));
        Ok(())
    })
    .map(drop)
}

#[test]
fn a_step_that_wraps_lends_or_views_is_run_and_not_replayed() -> Result<()> {
    let (mesh, theirs) = (DeviceMesh::new(&World::solo(), [("tp", 1)])?, Theirs::default());
    let is_eager = |cause: &str, crossing: &(dyn Fn(&Tensor) -> Result<()> + Sync)| {
        let mut step = compile(&mesh, |(): &mut (), [x]| {
            let y = x.neg()?;
            crossing(y.local_tensor()).map(|()| [y])
        });
        for _ in 0..5 {
            step.run(&mut (), [&DTensor::ones([1], &mesh, "R")?])?;
        }
        let said = step.eager_because().unwrap_or_default();
        assert!(step.replays() == 0 && said.contains(cause), "{said}");
        Result::Ok(())
    };
    is_eager("wrapped another library's memory", &|_| theirs.wrapped().map(drop))?;
    // SAFETY: nobody gets it.
    is_eager("lent a tensor", &|y| unsafe { y.to_dlpack(None) }.map(drop))?;
    is_eager("the host read a value", &|y| y.as_ndarray::<f32>().map(drop))
}

#[test]
fn an_optimizer_writes_to_no_wrapped_or_lent_weight() -> Result<()> {
    for compiles in [false, true] {
        on(3, |mesh| {
            let layout = Layout::new([2], mesh, "S(0)")?;
            let theirs = Tensor::full(&layout.local_shape(), 1, DType::F32, mesh.device())?;
            // SAFETY: nothing but the library could write, and it has the one stream.
            let shared = |x: &Tensor| unsafe { Tensor::from_dlpack(x.to_dlpack(None)?, None) };
            let weight = Param::new("weight", &DTensor::from_local_in(&shared(&theirs)?, &layout)?);
            let closure = |optimizer: &mut AdamW, []: [&DTensor; 0]| {
                weight.get()?.sum(..)?.backward()?;
                optimizer.step()?;
                optimizer.zero_grad();
                Ok([])
            };
            let mut optimizer = AdamW::new(vec![weight.clone()], 0.1);
            let (mut step, mut loans) = (compile(mesh, closure), vec![(theirs.to_vec()?, theirs)]);
            for run in 0..14 {
                let [] = match compiles {
                    true => step.run(&mut optimizer, [])?,
                    false => closure(&mut optimizer, [])?,
                };
                assert!(!compiles || !(5..=10).contains(&run) || step.eager_because().is_none());
                if run % 4 == 1 {
                    let loan = shared(weight.value()?.local_tensor())?;
                    loans.push((loan.to_vec::<f32>()?, loan));
                } else if run == 10 {
                    weight.set_value(&DTensor::from_local_in(&shared(&loans[0].1)?, &layout)?)?;
                }
            }
            assert!(weight.value()?.to_vec::<f32>()?.iter().all(|&value| value < 0.8));
            loans
                .iter()
                .try_for_each(|(then, loan)| loan.to_vec::<f32>().map(|now| assert_eq!(*then, now)))
        })?;
    }
    Ok(())
}
