//! Operators beyond the reference programs, and what operators may send.

use fastrand::Rng;
use shardwise_dtensor::testing::LayoutCheck;
use shardwise_dtensor::{Buffer, CrossEntropy, DTensor, Keep, LossReduction, Mask};
use shardwise_tensor::{DType, Result, Tensor};

use crate::{assert_refused, eighths, fake, on, read, vector};

fn check(inputs: &[Tensor], program: impl Fn(&[DTensor]) -> Result<DTensor> + Sync) -> Result<()> {
    let check = LayoutCheck::new(inputs.iter().cloned()).meshes(&[&[3], &[5], &[2, 2]]).samples(9);
    check.run(program).map(|tried| assert!(tried >= 9))
}

fn inputs<const N: usize>(shapes: [&[usize]; N]) -> [Tensor; N] {
    let mut rng = Rng::with_seed(4);
    shapes.map(|shape| eighths(shape, &mut rng))
}

#[test]
fn splitting_and_selecting_match_one_device() -> Result<()> {
    let x = inputs([&[6, 2, 5]]);
    check(&x, |x| x[0].split(0, [1, 0, 5])?[2].mul(2))?;
    check(&x, |x| x[0].chunk(0, 3).and_then(|parts| parts[0].mul(&parts[2])))?;
    check(&x, |x| x[0].flatten(0, 1)?.select(0, -2))?;
    check(&x, |x| x[0].gt(1.5)?.any(Keep([0, 2])))?;
    check(&x, |x| x[0].gt(-1.5)?.all(0))
}

#[test]
fn arithmetic_operators_are_the_methods() {
    on("tp=3", |mesh| {
        let (a, b) = (vector(&[1., 2.], mesh, "S(0)")?, vector(&[4., 8.], mesh, "R")?);
        let sum = ((&a + &b)? - (&b / &a)?)?;
        assert_eq!(read(&(1.0 - (-(sum * 2.0)?)?)?)?, [3., 13.]);
        Ok(())
    });
}

#[test]
fn tensors_without_elements_match_one_device() -> Result<()> {
    let x = inputs([&[0, 3], &[3, 2]]);
    check(&x, |x| x[0].matmul(&x[1])?.softmax(-1)?.sum(0))?;
    check(&x, |x| x[0].mean(0))?;
    check(&x, |x| DTensor::cat(&[&x[0], &x[1].transpose(0, 1)?], 0))
}

#[test]
fn large_integers_stay_exact() -> Result<()> {
    let big = (1_i64 << 60) + 1;
    let x = [Tensor::from_vec(vec![big, 3, -big, 5, big - 1, 7], &[3, 2])?];
    check(&x, |x| x[0].sum(0))?;
    check(&x, |x| x[0].argmax(0))?;
    check(&x, |x| x[0].cumsum(0))?;
    check(&x, |x| x[0].transpose(0, 1)?.matmul(&x[0].sign()?))?;
    check(&x, |x| Ok(x[0].topk(2, 0)?.0))
}

#[test]
fn nan_and_ties_order_as_on_one_device() -> Result<()> {
    let (nan, low) = (f32::NAN, f32::NEG_INFINITY);
    let x =
        [Tensor::from_vec(vec![2., low, 1., 2., low, nan, 0., low, nan, 2., low, 5.], &[4, 3])?];
    check(&x, |x| x[0].argmax(0))?;
    check(&x, |x| x[0].argmin(0))?;
    check(&x, |x| Ok(x[0].topk(3, 0)?.1))?;
    check(&x, |x| x[0].detach().amax(0))?;
    check(&x, |x| x[0].detach().logsumexp(0))
}

#[test]
fn attention_takes_any_cut_of_heads_and_positions() -> Result<()> {
    let x = inputs([&[2, 6, 3, 4], &[2, 2, 5, 4], &[2, 2, 5, 4]]);
    check(&x, |x| x[0].attention(&x[1], &x[2], Mask::Causal.after(2)))
}

#[test]
fn cross_entropy_options_match_one_device() -> Result<()> {
    let [logits] = inputs([&[4, 5]]);
    let weights = Tensor::from_vec(vec![1_f32, 3., 0.5, 2., 1.], &[5])?;
    let x = [logits, Tensor::from_vec(vec![4_i64, -100, 0, 2], &[4])?, weights];
    for reduction in [LossReduction::Mean, LossReduction::Sum, LossReduction::None] {
        check(&x, |x| {
            let options = CrossEntropy::new().reduction(reduction).label_smoothing(0.1);
            x[0].cross_entropy_with(&x[1], &options.weights(&x[2].detach()))
        })?;
    }
    Ok(())
}

#[test]
fn over_a_cut_dim_only_statistics_travel() -> Result<()> {
    type Operator = fn(&DTensor, &DTensor, &DTensor) -> Result<DTensor>;
    let operators: [(&str, Operator); 10] = [
        ("softmax", |x, _, _| x.softmax(1)),
        ("log_softmax", |x, _, _| x.log_softmax(1)),
        ("logsumexp", |x, _, _| x.logsumexp(1)),
        ("cross_entropy", |x, _, targets| x.cross_entropy(targets)),
        ("rms_norm", |x, weight, _| x.rms_norm(weight, 1e-5)),
        ("layer_norm", |x, weight, _| x.layer_norm(weight, Some(weight), 1e-5)),
        ("var", |x, _, _| x.var(1)),
        ("norm", |x, _, _| x.norm(2.0, 1)),
        ("argmax", |x, _, _| x.argmax(1)),
        ("topk", |x, _, _| Ok(x.topk(3, 1)?.0)),
    ];
    let mesh = fake(0, "tp=3");
    let bytes = |operator: Operator, width: usize| {
        let x = DTensor::ones([4, width], &mesh, "S(1)")?.requires_grad()?;
        let weight = DTensor::ones([width], &mesh, "S(0)")?;
        let targets = DTensor::arange(0..4, &mesh, "R")?;
        let (_, log) = mesh.world().record(|| {
            let y = operator(&x, &weight, &targets)?;
            if y.is_tracked() { y.sum(..)?.backward() } else { Ok(()) }
        })?;
        Result::Ok(log.bytes())
    };
    for (name, operator) in operators {
        assert_eq!(bytes(operator, 1000)?, bytes(operator, 100)?, "{name}");
    }
    Ok(())
}

#[test]
fn a_pending_sum_passes_through_what_is_linear_only() -> Result<()> {
    let mesh = fake(0, "tp=3");
    let (x, w) = (DTensor::ones([4, 6], &mesh, "P(sum)")?, DTensor::ones([2, 6], &mesh, "R")?);
    let (y, log) =
        mesh.world().record(|| x.add(&x)?.mul(3)?.neg()?.linear(&w)?.reshape([8])?.sum(..))?;
    assert!(y.layout().is_pending() && log.total() == 0);
    for y in [x.relu()?, x.add(1)?, x.mul(f64::INFINITY)?, x.to_dtype(DType::I64)?, x.div(0)?] {
        assert!(!y.layout().is_pending());
    }
    Ok(())
}

#[test]
fn reshaping_along_the_cuts_moves_nothing() -> Result<()> {
    let mesh = fake(1, "tp=2");
    let qkv = DTensor::ones([5, 36], &mesh, "S(1,groups=3,unit=4)")?;
    let (_, log) = mesh.world().record(|| {
        let heads = qkv.chunk(1, 3)?[1].reshape([5, 3, 4])?;
        assert_eq!(heads.local_tensor().shape(), [5, 1, 4]);
        heads.transpose(0, 1)?.flatten(0, 2)
    })?;
    assert_eq!(log.total(), 0);
    Ok(())
}

#[test]
fn a_buffer_grows_without_changing_what_was_read() {
    on("tp=3", |mesh| {
        let column = |values: &[f32], placements| vector(values, mesh, placements)?.unsqueeze(1);
        let mut buffer = Buffer::new(&column(&[0., 0.], "S(0)")?, 1, 2)?;
        buffer.append(&column(&[1., 2.], "S(0)")?)?;
        let earlier = buffer.contents()?;
        buffer.write(0, &column(&[3., 4.], "P(sum)")?)?;
        buffer.append(&column(&[5., 6.], "R")?)?;
        assert_eq!(
            (read(&earlier)?, read(&buffer.contents()?)?),
            (vec![1., 2.], vec![3., 5., 4., 6.])
        );
        assert_refused(buffer.append(&earlier), "room for 2");
        Ok(())
    });
}

#[test]
fn printing_shows_this_rank_s_piece_and_never_communicates() -> Result<()> {
    let mesh = fake(1, "tp=2");
    let x = vector(&[1., 2., 3., 4., 5.], &mesh, "S(0)")?;
    let (text, log) = mesh.world().record(|| Ok(x.to_string()))?;
    assert!(text.starts_with("DTensor f32[5] S(0) on tp=2\nrank 1 holds [[3..5]]:\n"), "{text}");
    assert_eq!(log.total(), 0);
    Ok(())
}

#[test]
fn a_padding_row_is_read_but_gets_no_gradient() -> Result<()> {
    let ([table], ids) = (inputs([&[5, 2]]), vec![3_i64, 0, 3, 4, 4, 1]);
    let both = [Tensor::from_vec(ids.clone(), &[2, 3])?, table];
    check(&both, |x| x[0].embedding_with_padding(&x[1], 3))?;
    on("tp=3", |mesh| {
        let ids = DTensor::from_vec(ids.clone(), [6], mesh, "R")?;
        let table = DTensor::ones([5, 1], mesh, "S(0)")?.requires_grad()?;
        let rows = ids.embedding_with_padding(&table, 3)?;
        assert_eq!(read(&rows)?, [1.; 6]);
        rows.sum(..)?.backward()?;
        assert_eq!(read(&table.grad().unwrap())?, [1., 1., 0., 0., 2.]);
        assert_refused(ids.embedding_with_padding(&table, 5), "no row 5");
        Ok(())
    });
    Ok(())
}
