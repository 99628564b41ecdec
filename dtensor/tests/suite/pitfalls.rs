//! Small programs on which distributed tensors have gone wrong in other systems.

use itertools::Itertools;
use shardwise_dtensor::{CrossEntropy, DTensor, Layout};
use shardwise_mesh::DeviceMesh;
use shardwise_tensor::{DType, Result, Tensor};

use crate::{assert_close, assert_refused, fake, gradient, on, pending, read, vector};

fn ids(values: &[i64], mesh: &DeviceMesh, placements: &str) -> Result<DTensor> {
    DTensor::from_vec(values.to_vec(), [values.len()], mesh, placements)
}

#[test]
fn reading_a_scalar_reduces_it_first() {
    on("tp=2", |mesh| {
        let x = vector(&[1., 2., 3., 4.], mesh, "S(0)")?;
        let read = [x.sum(..)?, x.mean(..)?, x.amax(..)?].map(|y| y.item::<f32>().unwrap());
        assert_eq!(read, [10., 2.5, 4.]);
        assert_close(&x.norm(2.0, ..)?, &[5.47723]);
        assert_close(&x.norm(2.0, ..)?.add(2)?, &[7.47723]);
        Ok(())
    });
}

#[test]
fn writes_reach_the_rank_that_holds_the_element() {
    on("tp=2", |mesh| {
        let (x, at) = (vector(&[1., 2., 3., 4.], mesh, "S(0)")?, DTensor::arange(0..4, mesh, "R")?);
        assert_eq!(read(&x.masked_fill(&at.eq(2)?, 9)?)?, [1., 2., 9., 4.]);
        let (zeros, values) = (DTensor::zeros([4], mesh, "S(0)")?, vector(&[7., 8.], mesh, "R")?);
        assert_eq!(
            read(&zeros.scatter_add(0, &ids(&[3, 0], mesh, "R")?, &values)?)?,
            [8., 0., 0., 7.]
        );
        Ok(())
    });
}

#[test]
fn a_fused_projection_splits_into_its_true_parts() {
    on("tp=2", |mesh| {
        for placements in ["S(0)", "S(0,groups=2)"] {
            let parts = vector(&[1., 2., 3., 4.], mesh, placements)?.chunk(0, 2)?;
            assert_eq!(read(&parts[0].mul(&parts[1])?.sum(..)?)?, [11.]);
        }
        let parts = vector(&[1., 2., 3., 4., 5., 6.], mesh, "S(0)")?.chunk(0, 3)?;
        assert_eq!(read(&parts[0].mul(&parts[1])?.mul(&parts[2])?.sum(..)?)?, [63.]);
        Ok(())
    });
}

#[test]
fn nan_survives_max_and_min_on_either_rank() {
    on("tp=2", |mesh| {
        for values in [[1., 2., 3., f32::NAN], [f32::NAN, 1., 2., 3.]] {
            let x = vector(&values, mesh, "S(0)")?;
            for y in [x.amax(..)?, x.amin(..)?, x.norm(f64::INFINITY, ..)?] {
                assert!(y.item::<f32>()?.is_nan());
            }
        }
        Ok(())
    });
}

#[test]
fn a_mesh_may_list_its_ranks_in_any_order() {
    on("all=4", |all| {
        let mesh = DeviceMesh::with_ranks(all.world(), [("tp", 4)], [2, 0, 3, 1])?;
        let whole = vector(&[0., 1., 2., 3.], &mesh, "R")?;
        let cut = whole.redistribute("S(0)")?;
        assert_eq!(
            (read(&cut)?, read(&cut.add(&whole)?)?),
            (vec![0., 1., 2., 3.], vec![0., 2., 4., 6.])
        );
        Ok(())
    });
}

#[test]
fn uneven_pieces_give_the_true_global_shape() {
    on("tp=2", |mesh| {
        let values = [&[1_f32, 2.][..], &[6.]][mesh.world().rank()];
        let x = DTensor::from_local(&Tensor::from_slice(values, &[values.len()])?, mesh, "S(0)")?;
        assert_eq!((x.shape(), read(&x.mean(..)?)?), (&[3][..], vec![3.]));
        Ok(())
    });
}

#[test]
fn a_pending_sum_is_reduced_before_it_is_narrowed() {
    on("tp=2", |mesh| {
        let cases =
            [(257., -256., DType::BF16), (70000., -69999., DType::F16), (0.75, 0.75, DType::I64)];
        for (a, b, dtype) in cases {
            assert_eq!(
                read(&pending(&[&[a], &[b]], DType::F32, mesh)?.to_dtype(dtype)?.sum(..)?)?,
                [1.]
            );
        }
        Ok(())
    });
}

#[test]
fn half_precision_reduces_in_f32() {
    on("tp=2", |mesh| {
        let cancelling = vector(&[256., 1., -256., 0.], mesh, "S(0)")?.to_dtype(DType::BF16)?;
        let large = vector(&[40000., 40000.], mesh, "S(0)")?.to_dtype(DType::F16)?;
        assert_eq!([read(&cancelling.sum(..)?)?, read(&large.mean(..)?)?], [[1.], [40000.]]);
        Ok(())
    });
    on("tp=4", |mesh| {
        let terms: [&[f32]; 4] = [&[256.; 8], &[1.; 8], &[-256.; 8], &[1.; 8]];
        assert_eq!(read(&pending(&terms, DType::BF16, mesh)?)?, [2.; 8]);
        Ok(())
    });
}

#[test]
fn uneven_shards_reshape_and_flatten() {
    on("tp=2", |mesh| {
        let numbers = |n| DTensor::arange(0..n, mesh, "S(0)");
        let rows = numbers(6)?.reshape([3, 2])?;
        assert_eq!(rows.sum(1)?.to_vec::<i64>()?, [1, 5, 9]);
        assert_eq!(rows.redistribute("S(0)")?.flatten(0, 1)?.to_vec::<i64>()?, [0, 1, 2, 3, 4, 5]);
        let flat = numbers(8)?.reshape([2, 4])?.redistribute("S(1)")?.flatten(0, 1)?;
        assert_eq!((flat.argmax(0)?.item::<i64>()?, flat.to_vec::<i64>()?), (7, (0..8).collect()));
        Ok(())
    });
}

#[test]
fn two_lookups_in_cut_tables_can_be_alive_at_once() {
    on("tp=2", |mesh| {
        let look_up = |table: &[f32], at| {
            ids(at, mesh, "R")?.embedding(&vector(table, mesh, "S(0)")?.unsqueeze(1)?)
        };
        let (a, b) =
            (look_up(&[1., 2., 3., 4.], &[3, 0])?, look_up(&[10., 20., 30., 40.], &[0, 3])?);
        assert_eq!([read(&a.add(&b)?)?, read(&a)?, read(&a)?], [[14., 41.], [4., 1.], [4., 1.]]);
        Ok(())
    });
}

#[test]
fn tensors_move_between_submeshes_and_to_a_flat_mesh() {
    on("dp=2,tp=2", |mesh| {
        let (values, dp, tp) = ([0., 1., 2., 3.], mesh.submesh(["dp"])?, mesh.submesh(["tp"])?);
        let grid = vector(&values, mesh, "S(0),S(0)")?;
        let moves = [
            (grid.clone(), mesh.flatten(["dp", "tp"], "all")?, "S(0)"),
            (grid, mesh.submesh(["tp", "dp"])?, "S(0),S(0)"),
            (vector(&values, &tp, "S(0)")?, dp, "S(0)"),
        ];
        for (x, target, placements) in moves {
            let moved = x.to_mesh(&target, placements)?;
            assert_eq!((moved.mesh(), read(&moved)?), (&target, values.to_vec()));
        }
        Ok(())
    });
}

#[test]
fn a_fake_rank_has_its_own_piece_and_no_made_up_numbers() -> Result<()> {
    let mesh = fake(1, "tp=4");
    let whole = Tensor::from_vec((0..8_i64).collect(), &[8])?;
    let x = shardwise_dtensor::distribute_tensor(&whole, &mesh, "S(0)")?;
    assert_eq!(x.local_tensor().to_vec::<i64>()?, [2, 3]);
    assert_refused(x.sum(..)?.item::<i64>(), "fake backend");
    Ok(())
}

#[test]
fn a_pending_sum_is_reduced_before_what_is_not_linear() {
    on("tp=2", |mesh| {
        let x = pending(&[&[3., -1.], &[-2., 4.]], DType::F32, mesh)?;
        assert_close(&x.add(10)?, &[11., 13.]);
        assert_close(&x.relu()?, &[1., 3.]);
        assert_close(&x.mul(&x)?, &[1., 9.]);
        assert_close(&x.clamp(f32::MIN, 2.0)?, &[1., 2.]);
        assert_close(&x.amax(..)?, &[3.]);
        assert_close(&x.norm(2.0, ..)?, &[3.16228]);
        assert_close(&x.mul(2)?, &[2., 6.]);
        assert_close(&x.mul(-5)?, &[-5., -15.]);
        Ok(())
    });
}

#[test]
fn mean_weighs_uneven_shards() {
    let cases: [(_, &[f32], _, _); 3] = [
        ("tp=2", &[1., 2., 6.], "S(0)", 3.),
        ("tp=4", &[-3.], "S(0)", -3.),
        ("dp=2,tp=2", &[1., 2., 3., 4., 5., 21.], "S(0),S(0)", 6.),
    ];
    for (mesh, values, placements, mean) in cases {
        on(mesh, |mesh| {
            vector(values, mesh, placements)?.mean(..).map(|y| assert_close(&y, &[mean]))
        });
    }
}

#[test]
fn uneven_grids_keep_their_values_between_all_pairs_of_layouts() {
    on("dp=2,tp=2", |mesh| {
        let each = ["R", "S(0)", "S(1)"];
        let layouts =
            each.iter().cartesian_product(each).map(|(a, b)| format!("{a},{b}")).collect_vec();
        for shape in [[5, 3], [1, 2]] {
            let values = (0..(shape[0] * shape[1]) as i64).collect_vec();
            for (from, to) in layouts.iter().cartesian_product(&layouts) {
                let x = DTensor::from_vec(values.clone(), shape, mesh, from.as_str())?;
                let moved = x.to_layout(&Layout::new(shape, mesh, to.as_str())?)?;
                assert_eq!(moved.to_vec::<i64>()?, values);
            }
        }
        Ok(())
    });
}

#[test]
fn argmax_gives_global_indices() {
    on("tp=2", |mesh| {
        assert_eq!(vector(&[9., 1., 2., 8.], mesh, "S(0)")?.argmax(0)?.item::<i64>()?, 0);
        let (value, index) = vector(&[1., 2., 9., 8.], mesh, "S(0)")?.topk(1, 0)?;
        assert_eq!((value.item::<f32>()?, index.item::<i64>()?), (9., 2));
        Ok(())
    });
}

#[test]
fn cross_entropy_over_a_cut_batch_weighs_all_rows() {
    let cases = [
        ([0, -100, 1, 1], [1., 1.], 1.28955),
        ([-100, -100, 1, 1], [1., 1.], 1.87087),
        ([0, 0, 1, 1], [1., 3.], 1.58317),
    ];
    for (labels, weights, loss) in cases {
        let run = |mesh: &DeviceMesh| {
            let logits =
                DTensor::from_vec(vec![2_f32, 0., 0., 1., 3., 0., 0., 0.], [4, 2], mesh, "S(0)")?;
            let (logits, mut options) = (logits.requires_grad()?, CrossEntropy::new());
            if weights != [1., 1.] {
                options = options.weights(&vector(&weights, mesh, "R")?);
            }
            let got = logits.cross_entropy_with(&ids(&labels, mesh, "S(0)")?, &options)?;
            assert_close(&got, &[loss]);
            got.backward()?;
            gradient(&logits)
        };
        approx::assert_abs_diff_eq!(on("tp=2", run)[1][..], on("tp=1", run)[0][..], epsilon = 1e-6);
    }
}

#[test]
fn a_gradient_passes_through_unwrapping_and_rewrapping_a_pending_sum() {
    on("tp=2", |mesh| {
        let x = vector(&[1., 2.], mesh, "S(0)")?.requires_grad()?;
        let sum = DTensor::from_local(&x.sum(..)?.to_local(), mesh, "P(sum)")?;
        sum.mul(&sum)?.backward()?;
        assert_eq!(gradient(&x)?, [6., 6.]);
        Ok(())
    });
}

#[test]
fn a_product_over_no_elements_leaves_the_bias() {
    on("tp=2", |mesh| {
        let (a, b) = (DTensor::zeros([2, 0], mesh, "S(1)")?, DTensor::zeros([0, 2], mesh, "S(0)")?);
        assert_eq!(read(&a.matmul(&b)?.add(vector(&[5., 6.], mesh, "R")?)?)?, [5., 6., 5., 6.]);
        Ok(())
    });
}
