//! Optimizers of a user's own, written with public names only.

use std::path::Path;

use shardwise::prelude::*;
use shardwise::{Formula, MeshShape, Optim, ParamGroup, State, Update};

/// Momentum, made nearly orthogonal by Newton-Schulz steps. A vector counts as one row.
struct Muon;

impl Formula for Muon {
    fn state(&self, _: &Param) -> Vec<State> {
        vec![State::new("momentum")]
    }

    fn update(&self, p: &mut Update) -> Result<()> {
        p.state[0] = p.state[0].mul(0.95)?.add(&p.gradient)?;
        let x =
            p.state[0].mul(0.95)?.add(&p.gradient)?.reshape([-1, p.value.size(-1)? as isize])?;
        let mut x = x.div(x.norm(2.0, ..)?.add(1e-7)?)?;
        for _ in 0..5 {
            let a = x.linear(&x)?;
            x = x.mul(3.4445)?.add(a.mul(-4.775)?.add(a.matmul(&a)?.mul(2.0315)?)?.matmul(&x)?)?;
        }
        let direction = x.reshape(p.value.shape())?.add(p.value.mul(p.weight_decay)?)?;
        p.value = p.value.sub(direction.mul(&p.learning_rate)?)?;
        Ok(())
    }
}

/// For a matrix, the second moment is the product of a column and a row.
struct Adafactor;

impl Formula for Adafactor {
    fn state(&self, param: &Param) -> Vec<State> {
        let &[rows, columns] = param.shape() else { return vec![State::new("squares")] };
        vec![State::new("rows").shape([rows, 1]), State::new("columns").shape([1, columns])]
    }

    fn update(&self, p: &mut Update) -> Result<()> {
        let (share, squares) = (p.step.pow(-0.8)?, p.gradient.pow(2)?.add(1e-30)?);
        let blend = |old: &DTensor, new: DTensor| old.add(new.sub(old)?.mul(&share)?);
        let variance = if let [rows, columns] = &mut p.state[..] {
            *rows = blend(rows, squares.mean(1)?.unsqueeze(1)?)?;
            *columns = blend(columns, squares.mean(0)?.unsqueeze(0)?)?;
            rows.div(rows.mean(..)?)?.mul(&*columns)?
        } else {
            p.state[0] = blend(&p.state[0], squares)?;
            p.state[0].clone()
        };
        let direction = p.gradient.div(variance.sqrt()?)?;
        let direction = direction.div(direction.pow(2)?.mean(..)?.sqrt()?.maximum(1.0)?)?;
        p.value = p.value.sub(direction.mul(&p.learning_rate)?)?;
        Ok(())
    }
}

#[derive(Module)]
struct Mlp {
    up: Linear,
    down: Linear,
    scope: Scope,
}

const STEPS: u64 = 12;

/// Trains bf16 weights until step `end`, from the checkpoint in `folder` if there is one. Gives the
/// losses, and the master values at the end.
fn train<F: Formula>(
    formula: fn() -> F,
    shape: &str,
    folder: &Path,
    end: u64,
) -> Result<[Vec<f32>; 2]> {
    let shape: MeshShape = shape.parse()?;
    let mut ranks = launch(shape.size(), |world| {
        let mesh = DeviceMesh::new(&world, &shape)?;
        let weights = Weights::random(&mesh, 0).dtype(DType::BF16);
        let mut model = Mlp {
            up: Linear::new(weights.at("up"), 5, 7)?,
            down: Linear::new(weights.at("down"), 7, 3)?,
            scope: Scope::new(),
        };
        let plan = Plan::new().with("up", ColwiseParallel::new());
        let plan = plan.with("down", RowwiseParallel::new());
        parallelize_module(&mut model, &mesh.submesh(["tp"])?, &plan)?;
        // The passes are in f32, so that only the optimizer could set two meshes apart.
        let options = FullyShard::new().compute_dtype(DType::F32).reduce_dtype(DType::F32);
        fully_shard(&mut model, &mesh.submesh(["fsdp"])?, &options)?;
        let slow = ParamGroup::new(model.down.parameters()).learning_rate_scale(0.5);
        let mut optimizer = Optim::from_formula(formula(), model.parameters(), 0.04).group(slow);

        let mut start = 0;
        if let Some(saved) = Checkpoint::find(&mesh, folder)? {
            saved.restore().module("model", &model).optimizer("own", &mut optimizer).run()?;
            start = saved.value("step")?;
        }
        let x = DTensor::randn([11, 5], &mesh, "S(0),R", &Generator::new(&mesh, 1)?)?;
        let mut losses = Vec::new();
        for _ in start..end {
            let y = model.scope.run(&x, |x| model.down.forward(&model.up.forward(x)?.tanh()?))?;
            let loss = y.sub(x.narrow(1, 0, 3)?)?.pow(2)?.mean(..)?;
            loss.backward()?;
            optimizer.clip_and_step(1.0)?;
            optimizer.zero_grad();
            losses.push(loss.item()?);
        }
        let save = Save::new(&mesh).module("model", &model).optimizer("own", &optimizer);
        save.value("step", &end).write(folder)?;
        let master = |param: &Param| optimizer.state(param)?.tensors["master"].to_vec();
        Ok([losses, model.parameters().iter().map(master).collect::<Result<Vec<_>>>()?.concat()])
    })?;
    Ok(ranks.remove(0))
}

fn trains_and_resumes_as_on_one_device<F: Formula>(formula: fn() -> F) -> Result<()> {
    let [alone, moving] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let [losses, masters] = train(formula, "fsdp=1,tp=1", alone.path(), STEPS)?;
    assert!(losses[losses.len() - 1] < 0.7 * losses[0], "{losses:?}");

    let [first, _] = train(formula, "fsdp=2,tp=2", moving.path(), 5)?;
    let [second, _] = train(formula, "fsdp=1,tp=5", moving.path(), 9)?;
    let [third, resumed] = train(formula, "fsdp=3,tp=1", moving.path(), STEPS)?;
    approx::assert_relative_eq!([first, second, third].concat()[..], losses[..], epsilon = 1e-4);
    approx::assert_relative_eq!(resumed[..], masters[..], epsilon = 1e-4);
    Ok(())
}

#[test]
fn muon_trains_bf16_weights_on_any_mesh() -> Result<()> {
    trains_and_resumes_as_on_one_device(|| Muon)
}

#[test]
fn adafactor_trains_bf16_weights_on_any_mesh() -> Result<()> {
    trains_and_resumes_as_on_one_device(|| Adafactor)
}
