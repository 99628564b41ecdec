//! Masks against attention that is written out with a whole matrix of scores.

use fastrand::Rng;
use shardwise_dtensor::testing::LayoutCheck;
use shardwise_dtensor::{DTensor, Mask, strict};
use shardwise_tensor::{Result, Tensor};

use crate::{assert_refused, eighths, fake, gradient, on, read};

const ROWS: usize = 3;
const POSITIONS: usize = 7;
const LENGTHS: [i64; ROWS] = [7, 0, 4];
/// An id may come back after another, and then starts a new document.
const DOCUMENTS: [[i64; POSITIONS]; ROWS] = [[0, 0, 0, 1, 0, 0, 2], [5; 7], [1, 2, 2, 2, 2, 3, 3]];

/// Makes a mask of the lengths and the documents.
type Make = fn(&DTensor, &DTensor) -> Result<Mask>;
/// Whether a row's query sees a key.
type Sees = fn(usize, usize, usize) -> bool;

fn together(row: usize, i: usize, j: usize) -> bool {
    DOCUMENTS[row][i.min(j)..=i.max(j)].iter().all(|&id| id == DOCUMENTS[row][i])
}

fn cases() -> [(Make, Sees); 9] {
    [
        (|_, _| Ok(Mask::Causal.window(3)), |_, i, j| j <= i && i - j < 3),
        (|_, _| Ok(Mask::None.window(2).after(1)), |_, i, j| (i + 1).abs_diff(j) < 2),
        (|_, _| Ok(Mask::Causal.window(0)), |_, _, _| false),
        (|_, _| Ok(Mask::Causal.after(usize::MAX).window(usize::MAX)), |_, i, j| j > i),
        (|lengths, _| Mask::None.lengths(lengths), |row, _, j| (j as i64) < LENGTHS[row]),
        (|_, ids| Mask::None.documents(ids), together),
        (
            |lengths, ids| Mask::Causal.window(3).documents(ids)?.lengths(lengths),
            |row, i, j| j <= i && i - j < 3 && together(row, i, j) && (j as i64) < LENGTHS[row],
        ),
        (
            |lengths, _| {
                Mask::Causal
                    .ranges(&lengths.neg()?.add(7)?.unsqueeze(1)?, &lengths.unsqueeze(1)?.add(9)?)
            },
            |row, i, j| j <= i && j as i64 >= 7 - LENGTHS[row],
        ),
        (
            |_, ids| Mask::None.ranges(&ids.sub(1)?, &ids.mul(2)?),
            |row, i, j| (DOCUMENTS[row][i] - 1..DOCUMENTS[row][i] * 2).contains(&(j as i64)),
        ),
    ]
}

fn inputs() -> Result<Vec<Tensor>> {
    let mut rng = Rng::with_seed(2);
    let mut all = Vec::from([4, 2, 2].map(|heads| eighths(&[ROWS, heads, POSITIONS, 4], &mut rng)));
    all.push(Tensor::from_slice(&LENGTHS, &[ROWS])?);
    all.push(Tensor::from_slice(DOCUMENTS.as_flattened(), &[ROWS, POSITIONS])?);
    Ok(all)
}

fn written_out([q, k, v]: [&DTensor; 3], sees: Sees) -> Result<DTensor> {
    let places = itertools::iproduct!(0..ROWS, 0..POSITIONS, 0..POSITIONS);
    let hidden = places.map(|(row, i, j)| !sees(row, i, j)).collect();
    let hidden = DTensor::from_vec(hidden, [ROWS, 1, POSITIONS, POSITIONS], q.mesh(), "R")?;
    let kv_heads = DTensor::from_vec(vec![0_i64, 0, 1, 1], [4], q.mesh(), "R")?;
    let scores = q.matmul(&k.index_select(1, &kv_heads)?.transpose(2, 3)?)?.div(2.0)?;
    let weights = scores.masked_fill(&hidden, -1e9)?.softmax(-1)?.masked_fill(&hidden, 0.0)?;
    weights.matmul(&v.index_select(1, &kv_heads)?)
}

#[test]
fn a_mask_hides_what_it_says_in_values_and_gradients() {
    on("tp=1", |mesh| {
        let whole = |x: &Tensor| DTensor::from_whole(x, mesh, "R");
        let x = inputs()?.iter().map(whole).collect::<Result<Vec<_>>>()?;
        for (index, (make, sees)) in cases().into_iter().enumerate() {
            let all = |attend: &dyn Fn([&DTensor; 3]) -> Result<DTensor>| {
                let [q, k, v] =
                    [x[0].requires_grad()?, x[1].requires_grad()?, x[2].requires_grad()?];
                let y = attend([&q, &k, &v])?;
                y.backward_with(&x[0].cos()?)?;
                Result::<_>::Ok([read(&y)?, gradient(&q)?, gradient(&k)?, gradient(&v)?].concat())
            };
            let got = all(&|[q, k, v]| q.attention(k, v, make(&x[3], &x[4])?))?;
            let wanted = all(&|qkv| written_out(qkv, sees))?;
            assert!(approx::abs_diff_eq!(&got[..], &wanted[..], epsilon = 1e-4), "case {index}");
        }
        Ok(())
    });
}

#[test]
fn masks_take_any_layout_of_theirs_and_of_the_heads() -> Result<()> {
    for (seed, (make, _)) in (0..).zip(cases()) {
        let check =
            LayoutCheck::new(inputs()?).meshes(&[&[3], &[5], &[2, 2]]).samples(6).seed(seed);
        assert!(check.run(|x| x[0].attention(&x[1], &x[2], make(&x[3], &x[4])?))? >= 18);
    }
    Ok(())
}

#[test]
fn a_mask_that_is_cut_like_the_batch_sends_nothing() -> Result<()> {
    let mesh = fake(1, "dp=2,tp=2");
    let x = DTensor::ones([ROWS, 4, POSITIONS, 4], &mesh, "S(0),S(1)")?;
    let ids = DTensor::from_vec(DOCUMENTS.concat(), [ROWS, POSITIONS], &mesh, "S(0),R")?;
    let lengths = DTensor::from_vec(LENGTHS.to_vec(), [ROWS], &mesh, "R,R")?;
    let attend = || x.attention(&x, &x, Mask::Causal.window(2).documents(&ids)?.lengths(&lengths)?);
    assert_eq!(mesh.world().record(|| strict(attend))?.1.total(), 0);
    Ok(())
}

#[test]
fn a_mask_that_does_not_fit_is_named() -> Result<()> {
    let mesh = fake(0, "tp=2");
    let x = DTensor::ones([2, 1, 5, 4], &mesh, "R")?;
    let zeros =
        |shape: &[usize]| DTensor::from_vec(vec![0_i64; shape.iter().product()], shape, &mesh, "R");
    assert_refused(
        Mask::None.lengths(&zeros(&[2, 5])?),
        "lengths must be integers of shape [batch]",
    );
    assert_refused(Mask::None.documents(&zeros(&[2, 5])?.eq(0)?), "not bool[2, 5]");
    assert_refused(x.attention(&x, &x, Mask::None.lengths(&zeros(&[3])?)?), "is for 3 rows");
    let documents = |shape| Mask::Causal.documents(&zeros(shape)?);
    for mask in [documents(&[2, 4])?, documents(&[2, 1])?, documents(&[2, 5])?.after(1)] {
        assert_refused(x.attention(&x, &x, mask), "a query and a key for each of its positions");
    }
    let elsewhere = DTensor::from_vec(vec![1_i64], [1], &fake(0, "dp=2"), "R")?;
    assert_refused(x.attention(&x, &x, Mask::None.lengths(&elsewhere)?), "another mesh");
    Ok(())
}
