//! Training on examples, against PyTorch's losses and against one device.

use std::collections::BTreeSet;
use std::sync::Mutex;

use serde::Deserialize;
use shardwise_mesh::DeviceMesh;
use shardwise_models::{
    Adapter, Data, Example, Examples, LanguageModel, Parallelism, Pretrained, Train, Training,
};
use shardwise_parallel::{Pipeline, Recompute};
use shardwise_tensor::{DType, Result};
use tempfile::tempdir;

use crate::{assert_close, assert_refused, case, cases, narrowed, on_mesh};

pub fn examples(name: &str) -> Vec<Example> {
    #[derive(Deserialize)]
    struct Record {
        input_ids: Vec<u32>,
        labels: Option<Vec<i64>>,
    }
    let example = |record: Record| {
        record.labels.into_iter().fold(Example::new(record.input_ids), Example::labels)
    };
    cases(name).into_iter().map(example).collect()
}

pub fn prepared(
    name: &str,
    mesh: &DeviceMesh,
    adapter: Option<&Adapter>,
    parallelism: &Parallelism,
) -> Result<LanguageModel> {
    let mut model = Pretrained::open(case("models").join(name))?.load(mesh, DType::F32)?;
    adapter.into_iter().try_for_each(|adapter| model.adapt(adapter))?;
    model.parallelize(parallelism).map(|()| model)
}

fn run<'a>(
    name: &str,
    shape: &str,
    options: &Train,
    data: impl Into<Data<'a>>,
) -> Result<Training> {
    let data = data.into();
    Ok(on_mesh(shape, |mesh| {
        options.run(&prepared(name, mesh, None, &Parallelism::training())?, data, drop)
    })?
    .remove(0))
}

#[test]
fn losses_match_pytorch_with_and_without_an_adapter() -> Result<()> {
    #[derive(Deserialize)]
    struct Case {
        model: String,
        adapter: Option<String>,
        losses: Vec<f32>,
        grad_norms: Vec<f32>,
        eval_losses: Vec<f32>,
    }
    let (training, held_out) = (examples("data/ids.jsonl"), examples("data/ids-eval.jsonl"));
    let meshes =
        ["dp=3", "cp=2,tp=2", "tp=3", "ep=2,fsdp=2", "pp=2,tp=2", "pp=2,fsdp=2", "tp=2,tp2=2"];
    for (wanted, shape) in cases::<Case>("tune.jsonl").into_iter().zip(meshes) {
        let adapter =
            wanted.adapter.as_ref().map(|folder| Adapter::open(case(folder))).transpose()?;
        let got = on_mesh(shape, |mesh| {
            let model = prepared(
                &wanted.model["models/".len()..],
                mesh,
                adapter.as_ref(),
                &Parallelism::training(),
            )?;
            Train::new(7, 16).learning_rate(0.003).run(
                &model,
                Data::from(&training).evaluated_on(&held_out),
                drop,
            )
        })?;
        assert_close(&narrowed(&got[0].losses), &wanted.losses, shape);
        assert_close(&narrowed(&got[0].grad_norms), &wanted.grad_norms, shape);
        assert_close(&narrowed(&got[0].eval_losses), &wanted.eval_losses, shape);
    }
    Ok(())
}

#[test]
fn random_runs_give_the_losses_of_one_device() -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(17);
    for round in 0..12 {
        let name = ["gpt2", "gemma3", "qwen3_moe", "qwen2"][round % 4];
        let mut axes =
            vec!["pp", "dp", "fsdp", "cp", "tp", if name == "qwen3_moe" { "ep" } else { "tp2" }];
        rng.shuffle(&mut axes);
        let shape = format!("{}={},{}={}", axes[0], rng.usize(2..4), axes[1], rng.usize(1..3));
        let mut example = || {
            let ids = Vec::from_iter((0..rng.usize(..25)).map(|_| rng.u32(..80)));
            let labels = Vec::from_iter(
                ids.iter().map(|&id| if rng.bool() { id.into() } else { LanguageModel::IGNORED }),
            );
            Example::new(ids).labels(labels)
        };
        let data = Vec::from_iter((0..7).map(|_| example()));
        let options = Train::new(rng.usize(3..6), rng.usize(8..20))
            .learning_rate(0.01)
            .epochs(2)
            .steps(3)
            .shuffle(rng.u64(..));
        let adapter = rng.bool().then(|| Adapter::new(rng.usize(1..4)).seed(3));
        let recompute = rng.bool().then(Recompute::new);
        let spread = Parallelism::training()
            .recompute(recompute)
            .pipeline(Pipeline::new().micro_batches(rng.usize(1..4)));
        let figures = |shape, parallelism: &Parallelism| {
            let run = |mesh: &DeviceMesh| {
                options.run(&prepared(name, mesh, adapter.as_ref(), parallelism)?, &data, drop)
            };
            let Training { losses, grad_norms, .. } = on_mesh(shape, run)?.remove(0);
            Result::Ok(Vec::from_iter(
                narrowed(&[losses, grad_norms].concat()).into_iter().filter(|x| !x.is_nan()),
            ))
        };
        assert_close(
            &figures(&shape, &spread)?,
            &figures("tp=1", &Parallelism::training())?,
            (round, name, &shape),
        );
    }
    Ok(())
}

#[test]
fn packed_rows_may_be_longer_than_the_context() -> Result<()> {
    let data = Vec::from_iter((0..9).map(|row| Example::new((row..row + 30).collect())));
    on_mesh("tp=1", |mesh| {
        let model = prepared("gpt2", mesh, None, &Parallelism::training())?;
        let [together, apart] = [9, 1].map(|rows| Train::new(rows, 29).evaluate(&model, &data));
        assert_close(&[together? as f32], &[apart? as f32], "gpt2");
        Ok(())
    })
    .map(drop)
}

/// Notes which of its examples were asked for.
struct Watched(Vec<Example>, Mutex<Vec<usize>>);

impl Examples for Watched {
    fn count(&self) -> usize {
        self.0.len()
    }

    fn get(&self, index: usize, enough: usize) -> Result<Example> {
        self.1.lock().unwrap().push(index);
        self.0.get(index, enough)
    }
}

#[test]
fn each_epoch_fetches_each_example_once_over_all_ranks_in_an_order_of_its_own() -> Result<()> {
    let data = Watched(examples("data/ids.jsonl")[..11].to_vec(), Mutex::default());
    let report = run("deep", "dp=2,tp=2", &Train::new(4, 8).epochs(2).shuffle(1), &data)?;
    let fetched = data.1.into_inner().unwrap();
    assert_eq!((report.losses.len(), fetched.len()), (6, 22));
    let sets = |indices: &[usize]| BTreeSet::from_iter(indices.iter().copied());
    assert!(fetched.chunks(11).all(|epoch| sets(epoch).len() == 11));
    assert_ne!(sets(&fetched[..4]), sets(&fetched[11..15]));
    Ok(())
}

#[test]
fn a_shuffled_run_resumes_in_the_middle_of_an_epoch_on_another_mesh() -> Result<()> {
    let (records, tokens) = (
        examples("data/ids.jsonl")[..10].to_vec(),
        Vec::from_iter((0..300).map(|at| at * at % 83)),
    );
    for (data, more) in [
        (Data::from(&records), Data::from(&examples("data/ids.jsonl"))),
        ((&tokens).into(), (&[&tokens[..], &tokens].concat()).into()),
    ] {
        let (options, folder) =
            (Train::new(4, 23).learning_rate(0.01).epochs(3).shuffle(5), tempdir().unwrap());
        let (whole, options) =
            (run("deep", "tp=1", &options, data)?, options.checkpoint(folder.path()));
        let first = run("deep", "fsdp=2", &options.clone().steps(4), data)?;
        assert_refused(
            run("deep", "tp=1", &options.clone().shuffle(6), data),
            "its seed of shuffling is 5, not 6",
        );
        assert_refused(run("deep", "tp=1", &options, more), "can't go on with more");
        let second = run("deep", "pp=2,dp=2", &options, data)?;
        assert_eq!(whole.losses.len(), 9);
        assert_close(
            &narrowed(&[first.losses, second.losses].concat()),
            &narrowed(&whole.losses),
            data,
        );
    }
    Ok(())
}

#[test]
fn examples_that_are_cut_or_have_no_target_are_counted() -> Result<()> {
    let late = Example::new(vec![1; 9]).labels([vec![LanguageModel::IGNORED; 8], vec![1]].concat());
    let data = vec![
        late.clone(),
        Example::new(vec![2]),
        Example::new(vec![3; 6]),
        Example::new(vec![4; 7]),
    ];
    let report = run(
        "deep",
        "dp=2",
        &Train::new(2, 5).eval_every(1),
        Data::from(&data).evaluated_on(&data),
    )?;
    assert_eq!(
        (report.records_cut, report.records_without_target, &report.eval_steps[..]),
        (2, 2, &[1, 2][..])
    );
    // The first step changed nothing, so the second has the loss that was measured between them.
    assert!(report.losses[0].is_nan());
    assert_close(&narrowed(&report.losses[1..]), &narrowed(&report.eval_losses[..1]), "no target");
    assert_refused(run("deep", "tp=1", &Train::new(2, 5), &vec![late]), "nothing was learned");
    assert_refused(
        run("deep", "tp=1", &Train::new(2, 5).steps(3), &data),
        "4 records are enough for 2 steps",
    );
    Ok(())
}

#[test]
fn the_router_loss_is_that_of_transformers_or_is_refused() -> Result<()> {
    let tokens = Vec::from_iter((0..30).map(|at| at * at % 83));
    let options = Train::new(3, 9).steps(1).router_loss(0.5);
    let whole = Parallelism::training().pipeline(Pipeline::new().micro_batches(1));
    let rows = Vec::from_iter(tokens.chunks(10).map(|row| Example::new(row.to_vec())));
    for (shape, data) in [("ep=2,tp=2", Data::from(&tokens)), ("pp=2,cp=2", Data::from(&rows))] {
        let got = on_mesh(shape, |mesh| {
            options.run(&prepared("qwen3_moe", mesh, None, &whole)?, data, drop)
        })?;
        assert_close(
            &narrowed(&[got[0].losses[0], got[0].grad_norms[0]]),
            &[6.46929, 3.65224],
            shape,
        );
    }
    assert_refused(run("qwen3_moe", "pp=2", &options, &tokens), "needs one micro-batch");
    assert_refused(run("deep", "tp=1", &options, &tokens), "this one has none");
    Ok(())
}
