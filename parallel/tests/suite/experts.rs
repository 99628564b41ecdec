use shardwise_dtensor::{DTensor, Placement};
use shardwise_mesh::{Collective, DeviceMesh, MeshShape, World, launch};
use shardwise_parallel::{
    ExpertParallel, ExpertTensorParallel, Experts, Module, Plan, Weights, parallelize_module,
};
use shardwise_tensor::Result;

const WIDTH: usize = 4;

fn experts(mesh: &DeviceMesh) -> Result<Experts> {
    let mut experts = Experts::new(Weights::random(mesh, 1), 5, WIDTH, 3)?;
    let plans = [
        ("tp", Plan::new().with("", ExpertTensorParallel::new())),
        ("ep", Plan::new().with("", ExpertParallel::new())),
    ];
    for (axis, plan) in plans.iter().filter(|(axis, _)| mesh.axis(axis).is_ok()) {
        parallelize_module(&mut experts, &mesh.submesh([axis])?, plan)?;
    }
    Ok(experts)
}

/// Each token through a copy of its own experts' weights, with no routing at all.
fn token_by_token(
    experts: &Experts,
    x: &DTensor,
    choices: &DTensor,
    gates: &DTensor,
) -> Result<DTensor> {
    let [tokens, k] = choices.sizes()?;
    let apply = |weight: usize, rows: &DTensor| {
        let chosen =
            experts.parameters()[weight].get()?.index_select(0, &choices.flatten(0, 1)?)?;
        chosen.matmul(&rows.unsqueeze(-1)?)?.squeeze(-1)
    };
    let rows = x.unsqueeze(1)?.expand([tokens, k, WIDTH])?.flatten(0, 1)?;
    let outputs = apply(1, &apply(0, &rows)?.silu()?.mul(apply(2, &rows)?)?)?;
    outputs.reshape([tokens, k, WIDTH])?.mul(gates.unsqueeze(-1)?)?.sum(1)
}

type Forward = fn(&Experts, &DTensor, &DTensor, &DTensor) -> Result<DTensor>;

/// The output and all gradients, on each rank.
fn results(shape: &str, layout: &str, choices: &[i64], forward: Forward) -> Result<Vec<Vec<f32>>> {
    let (shape, tokens): (MeshShape, _) = (shape.parse()?, choices.len() / 2);
    launch(shape.size(), |world| {
        let mesh = DeviceMesh::new(&world, &shape)?;
        let waves = |width: usize, layout: &str| {
            let values = (0..tokens * width).map(|at| (at as f32 * 1.7).cos()).collect();
            DTensor::from_vec::<f32>(values, [tokens, width], &mesh, layout)?.requires_grad()
        };
        let (experts, x, gates) = (experts(&mesh)?, waves(WIDTH, layout)?, waves(2, layout)?);
        let choices =
            DTensor::from_vec(choices.to_vec(), [tokens, 2], &mesh, Placement::Replicate)?;
        let y = forward(&experts, &x, &choices, &gates)?;
        y.sin()?.sum(..)?.backward()?;
        let mut all = vec![y, x.grad().unwrap(), gates.grad().unwrap()];
        for param in experts.parameters() {
            all.push(param.grad()?.unwrap());
        }
        Ok(all.iter().map(DTensor::to_vec).collect::<Result<Vec<_>>>()?.concat())
    })
}

fn assert_routed_rightly(choices: &[i64]) -> Result<()> {
    let wanted = results("one=1", "R", choices, token_by_token)?.remove(0);
    for (shape, layout) in [
        ("ep=1", "R"),
        ("ep=2", "S(0)"),
        ("ep=3", "R"),
        ("ep=3", "S(1)"),
        ("ep=7", "S(0)"),
        ("tp=4", "S(0)"),
        ("ep=2,tp=2", "S(0),R"),
        ("ep=2,dp=2", "S(0),S(0)"),
        ("dp=2,ep=2", "R,S(0)"),
    ] {
        for got in results(shape, layout, choices, Experts::forward)? {
            let close = got.iter().zip(&wanted).all(|(a, b)| (a - b).abs() < 1e-5);
            assert!(close && got.len() == wanted.len(), "{layout} on {shape}: {got:?}, {wanted:?}");
        }
    }
    Ok(())
}

#[test]
fn routing_gives_each_token_its_own_experts() -> Result<()> {
    assert_routed_rightly(&[4, 0, 1, 2, 3, 4, 0, 3, 2, 2, 1, 4, 4, 3])
}

#[test]
fn an_expert_or_a_rank_may_get_no_token() -> Result<()> {
    assert_routed_rightly(&[4, 3, 3, 4, 4, 4])?;
    assert_routed_rightly(&[0, 1])
}

#[test]
fn the_fake_backend_spreads_tokens_evenly() -> Result<()> {
    let world = World::fake(0, 5)?;
    let mesh = DeviceMesh::new(&world, [("ep", 5)])?;
    let (experts, x) = (experts(&mesh)?, DTensor::ones([50, WIDTH], &mesh, "S(0)")?);
    let (gates, choices) = x.topk(2, 1)?;
    let (_, log) = world.record(|| experts.forward(&x, &choices, &gates))?;
    assert_eq!((log.count(Collective::AllToAll), log.total()), (3, 3));
    // Of this rank's 20 visits, 16 are to other ranks' experts.
    assert_eq!(log.collectives().last().unwrap().bytes, 16 * WIDTH * 4);
    Ok(())
}

#[test]
fn an_unknown_expert_or_a_wrong_width_is_refused() -> Result<()> {
    let error = results("ep=2", "S(0)", &[0, 1, 2, 5], Experts::forward).unwrap_err();
    assert!(error.message().contains("chose expert 5, but there are 5"), "{error}");
    let narrow: Forward = |experts, _, choices, gates| experts.forward(gates, choices, gates);
    let error = results("ep=2", "S(0)", &[0, 1], narrow).unwrap_err();
    assert!(error.message().contains("need tokens [..., 4]"), "{error}");
    Ok(())
}
