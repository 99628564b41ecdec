//! What the library does around any formula: state, master values, and steps that must not happen.

use itertools::iproduct;
use shardwise_dtensor::{DTensor, Layout};
use shardwise_mesh::{DeviceMesh, Launch};
use shardwise_parallel::{
    AdamW, Checkpoint, Clip, Formula, Optim, Optimizer, Param, Save, Sgd, State, Update,
    clip_grad_norm, move_module, move_optimizer,
};
use shardwise_tensor::{DType, ErrorKind, Result, usage};

use crate::checkpoint::{assert_says, counting, on_mesh};

type Make = fn(&[Param]) -> Box<dyn Optimizer>;

/// One with a kernel of its own, and one without.
fn optimizers() -> [Make; 2] {
    [
        |params| Box::new(AdamW::new(params.to_vec(), 1e-3).weight_decay(0.0)),
        |params| Box::new(Sgd::new(params.to_vec(), 1e-4).momentum(0.9)),
    ]
}

fn values(tensor: &DTensor) -> Result<Vec<f32>> {
    tensor.to_dtype(DType::F32)?.to_vec()
}

/// The parameter's count of steps, its value and all its state.
fn snapshot(optimizer: &dyn Optimizer, param: &Param) -> Result<(u64, Vec<Vec<f32>>)> {
    let state = optimizer.state(param)?;
    let all = [param.value()?].into_iter().chain(state.tensors.into_values());
    Ok((state.steps, all.map(|tensor| values(&tensor)).collect::<Result<_>>()?))
}

fn half(mesh: &DeviceMesh) -> Result<Param> {
    Ok(Param::new("w", &counting(2, &[2], mesh, "S(0)")?.to_dtype(DType::BF16)?))
}

#[test]
fn a_write_keeps_the_master_values_of_the_elements_that_it_leaves() -> Result<()> {
    on_mesh("a=3", |mesh| {
        for make in optimizers() {
            let params = [half(mesh)?, half(mesh)?];
            let (mut optimizer, [free, clamped]) = (make(&params), &params);
            for _ in 0..40 {
                free.get()?.add(clamped.get()?)?.sum(..)?.neg()?.backward()?;
                optimizer.step()?;
                optimizer.zero_grad();
                clamped.set_value(&clamped.value()?.clamp(0.0, 2.5)?)?;
            }
            let master = |param| values(&optimizer.state(param)?.tensors["master"]);
            assert!(master(free)?[0] > 2.02);
            assert_eq!(master(clamped)?[0], master(free)?[0]);
            assert!((2.5..2.508).contains(&master(clamped)?[1]));
        }
        Ok(())
    })
    .map(drop)
}

#[test]
fn state_that_was_saved_without_a_master_value_loads() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    on_mesh("a=2", |mesh| {
        let (param, mean) = (half(mesh)?, counting(5, &[2], mesh, "S(0)")?);
        let save = Save::new(mesh).module("m", &param).tensor("o.m.momentum_buffer", &mean);
        save.value("o.m.steps", &3).write(&folder)?;
        let mut sgd = Sgd::new([param.clone()], 0.1).momentum(0.9);
        Checkpoint::open(mesh, &folder)?
            .restore()
            .module("m", &param)
            .optimizer("o", &mut sgd)
            .run()?;
        assert_eq!(snapshot(&sgd, &param)?, (3, vec![vec![2., 3.], vec![2., 3.], vec![5., 6.]]));
        Ok(())
    })
    .map(drop)
}

#[test]
fn a_norm_that_is_not_finite_is_as_if_the_step_had_not_been() -> Result<()> {
    on_mesh("a=3", |mesh| {
        for (make, limit) in iproduct!(optimizers(), [1.0, f64::INFINITY]) {
            let run = |factors: &[f64], at_once: bool| {
                let params = [half(mesh)?];
                let mut optimizer = make(&params);
                for &factor in factors {
                    let last = counting(0, &[2], mesh, "S(0)")?.eq(1)?;
                    let gradient = params[0].value()?.masked_fill(&last, factor)?;
                    params[0].get()?.backward_with(&gradient)?;
                    match at_once {
                        true => optimizer.clip_and_step(limit).map(drop)?,
                        false => clip_grad_norm(&params, limit).and_then(|_| optimizer.step())?,
                    }
                    optimizer.zero_grad();
                }
                snapshot(&*optimizer, &params[0])
            };
            for at_once in [false, true] {
                // The square of 1e30 is beyond f32.
                let spoiled = [f64::NAN, 1.0, f64::INFINITY, 1e30, -2.0];
                assert_eq!(run(&spoiled, at_once)?, run(&[1.0, -2.0], at_once)?);
                assert_eq!(run(&spoiled[..1], at_once)?, run(&[], at_once)?);
            }
        }
        Ok(())
    })
    .map(drop)
}

#[test]
fn a_norm_stops_only_its_own_parameters_until_their_gradients_are_set() -> Result<()> {
    on_mesh("a=2", |mesh| {
        for make in optimizers() {
            let params = [half(mesh)?, half(mesh)?];
            let (mut optimizer, good) = (make(&params), params[0].value()?);
            for (param, factor) in params.iter().zip([f64::NAN, 1.0]) {
                param.set_grad(&good.mul(factor)?)?;
                clip_grad_norm(std::slice::from_ref(param), Clip::infinity(1.0))?;
            }
            for wanted in [[0, 1], [1, 2]] {
                optimizer.step()?;
                assert_eq!(params.each_ref().map(|p| optimizer.state(p).unwrap().steps), wanted);
                params[0].set_grad(&good)?;
            }
        }
        Ok(())
    })
    .map(drop)
}

#[test]
fn a_step_after_a_failed_backward_is_refused_until_zero_grad() -> Result<()> {
    on_mesh("a=2", |mesh| {
        for make in optimizers() {
            let params = [half(mesh)?];
            let mut optimizer = make(&params);
            params[0].get()?.sum(..)?.backward()?;
            let w = params[0].get()?;
            let broken = w.detach().with_gradient(&[&w], [], |_, [], _| Err(usage!("no memory")));
            assert_says(broken.sum(..)?.backward(), &["no memory"]);
            assert_says(optimizer.step(), &["gradient of w", "zero_grad"]);
            assert_says(optimizer.clip_and_step(1.0), &["gradient of w", "zero_grad"]);
            optimizer.zero_grad();
            params[0].get()?.sum(..)?.backward()?;
            optimizer.step()?;
            assert_eq!(optimizer.state(&params[0])?.steps, 1);
        }
        Ok(())
    })
    .map(drop)
}

/// Parameters with pending gradients that add up to 2, 4, 6 and so on.
fn with_pending_gradients(mesh: &DeviceMesh, names: &[&str]) -> Result<Vec<Param>> {
    let make = |(name, factor): (&&str, i64)| {
        let param = Param::new(name, &DTensor::zeros([1], mesh, "R")?);
        param.get()?.mul(DTensor::ones([2], mesh, "S(0)")?)?.mul(factor)?.sum(..)?.backward()?;
        Ok(param)
    };
    names.iter().zip(1..).map(make).collect()
}

#[test]
fn ranks_may_list_parameters_in_any_order() -> Result<()> {
    on_mesh("a=2", |mesh| {
        let params = with_pending_gradients(mesh, &["c", "a", "b"])?;
        let mut listed = params.clone();
        listed.rotate_left(mesh.world().rank());
        Sgd::new(listed, 1.0).clip_and_step(100.0)?;
        let stepped = params.iter().map(|param| param.value()?.item::<f32>());
        assert_eq!(stepped.collect::<Result<Vec<_>>>()?, [-2.0, -4.0, -6.0]);
        Ok(())
    })
    .map(drop)
}

#[test]
fn lists_that_names_cannot_reconcile_are_a_mismatch_on_every_rank() -> Result<()> {
    for (names, is_reduced) in [(["w", "w"], false), (["w", "v"], false), (["w", "v"], true)] {
        let outcomes = Launch::new(2).run_each(|world| {
            let mut params = with_pending_gradients(&DeviceMesh::new(&world, [("a", 2)])?, &names)?;
            params.iter().filter(|_| is_reduced).try_for_each(|param| param.grad().map(drop))?;
            params.rotate_left(world.rank());
            params.truncate(if names[0] == names[1] { 2 } else { 1 });
            Sgd::new(params, 1.0).clip_and_step(1.0)
        })?;
        for outcome in outcomes {
            assert_eq!(outcome.as_ref().unwrap_err().kind(), ErrorKind::Mismatch);
            assert_says(outcome, &[if names[0] == names[1] { "w (number 2), w" } else { "v" }]);
        }
    }
    Ok(())
}

/// Keeps state of several shapes and dtypes.
struct Tally;

impl Formula for Tally {
    fn state(&self, param: &Param) -> Vec<State> {
        vec![
            State::new("calls").shape([]).dtype(DType::I64).initial(10),
            State::new("rows").shape(&param.shape()[..1]).dtype(DType::BF16),
            State::new("gram").shape([param.shape()[0]; 2]),
            State::new("positive").dtype(DType::Bool),
        ]
    }

    fn update(&self, p: &mut Update) -> Result<()> {
        let (g, old) = (&p.gradient, &p.state);
        let (calls, rows) = (old[0].add(&p.step)?, old[1].add(g.sum(1)?)?);
        p.state = vec![calls, rows, old[2].add(g.linear(g)?)?, g.gt(0)?];
        Ok(())
    }
}

#[test]
fn state_of_any_shape_and_dtype_follows_its_parameter_and_resumes() -> Result<()> {
    let run = |shape, layout, folder: &tempfile::TempDir, steps| {
        on_mesh(shape, |mesh| {
            let model = [Param::new("w", &counting(0, &[3, 2], mesh, layout)?)];
            let mut optimizer = Optim::from_formula(Tally, model.clone(), 1.0);
            if let Some(saved) = Checkpoint::find(mesh, folder)? {
                saved.restore().module("m", &model).optimizer("o", &mut optimizer).run()?;
            }
            move_module(&mut model.clone(), mesh)?;
            move_optimizer(&mut optimizer)?;
            model[0].set_grad(&model[0].value()?)?;
            (0..steps).try_for_each(|_| optimizer.step())?;
            Save::new(mesh).module("m", &model).optimizer("o", &optimizer).write(folder)?;
            let rows = Layout::new([3], mesh, &layout.replace("S(1)", "R"))?;
            assert_eq!(*optimizer.state(&model[0])?.tensors["rows"].layout(), rows);
            snapshot(&optimizer, &model[0])
        })
    };
    let [alone, moving] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let wanted = run("a=1", "R", &alone, 3)?.remove(0);
    assert_eq!((wanted.0, &wanted.1[1], &wanted.1[4]), (3, &vec![16.0], &vec![3.0, 15.0, 27.0]));
    run("a=2,b=2", "S(0),S(1)", &moving, 2)?;
    assert_eq!(run("a=5", "S(0)", &moving, 1)?[4], wanted);
    Ok(())
}

struct Faulty(&'static str, fn(&mut Update) -> Result<()>);

impl Formula for Faulty {
    fn state(&self, _: &Param) -> Vec<State> {
        vec![State::new(self.0)]
    }

    fn update(&self, param: &mut Update) -> Result<()> {
        param.value = param.value.add(1)?;
        self.1(param)
    }
}

#[test]
fn a_formula_that_breaks_its_declaration_is_refused_and_changes_nothing() -> Result<()> {
    on_mesh("a=2", |mesh| {
        for (formula, cause) in [
            (Faulty("sum", |p| p.gradient.sum(..).map(|sum| p.state[0] = sum)), "sum must have"),
            (Faulty("sum", |p| p.value.sum(..).map(|sum| p.value = sum)), "value must have"),
            (Faulty("sum", |p| p.state.pop().map(drop).ok_or(usage!("none"))), "but left 0"),
            (Faulty("master", |_| Ok(())), "different names"),
        ] {
            let param = half(mesh)?;
            param.set_grad(&param.value()?)?;
            assert_says(Optim::from_formula(formula, [param.clone()], 1.0).step(), &["w", cause]);
            assert_eq!(values(&param.value()?)?, [2.0, 3.0]);
        }
        Ok(())
    })
    .map(drop)
}
