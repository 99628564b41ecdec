//! Bad input gets an error that names the cause.

use shardwise_dtensor::{DTensor, Mask, Rule};
use shardwise_mesh::{DeviceMesh, Launch};
use shardwise_tensor::{ErrorKind, Result};

use crate::{assert_refused, fake};

#[test]
fn shapes_dims_and_meshes_that_don_t_fit_are_named() -> Result<()> {
    let mesh = fake(0, "dp=2,tp=2");
    let (x, v) = (DTensor::ones([4, 6], &mesh, "S(0),R")?, DTensor::ones([5], &mesh, "R,R")?);
    assert_refused(x.add(&v), "f32[4, 6] S(0),R and f32[5] R,R");
    assert_refused(x.matmul(&x), "inner sizes");
    assert_refused(x.sum(2), "dim 2 is out of range");
    assert_refused(x.sum([0, -2]), "twice");
    assert_refused(x.reshape([5, -1]), "[4, 6]");
    assert_refused(x.narrow(0, 3, usize::MAX), "narrow");
    assert_refused(x.permute([0, 0]), "permute");
    assert_refused(x.topk(5, 0), "topk");
    assert_refused(x.chunk(0, 0), "chunk");
    assert_refused(DTensor::cat(&[], 0), "cat");
    assert_refused(x.attention(&x, &x, Mask::Causal), "attention");
    assert_refused(DTensor::einsum("ab,b->c", &[&x, &v]), "einsum");
    assert_refused(x.item::<f32>(), "one element");
    assert_refused(x.requires_grad()?.backward(), "one element");
    assert_refused(x.add(DTensor::ones([6], &mesh.submesh(["tp"])?, "R")?), "to_mesh");
    assert_refused(Rule::new("ab").align("mine", &[&x]), "has no \"->\"");
    Ok(())
}

#[test]
fn an_error_carries_the_user_s_line() -> Result<()> {
    let x = DTensor::ones([4], &fake(0, "tp=2"), "S(0)")?;
    let (error, line) = (x.softmax(3).unwrap_err(), line!());
    assert!(error.to_string().contains(&format!("misuse.rs:{line}")), "{error}");
    Ok(())
}

#[test]
fn an_index_out_of_range_is_an_error_wherever_the_table_is_cut() {
    type Lookup = fn(&DTensor, &DTensor) -> Result<DTensor>;
    let lookups: [Lookup; 2] = [DTensor::embedding, |ids, x| x.transpose(0, 1)?.cross_entropy(ids)];
    for placements in ["R", "S(0)", "S(1)"] {
        for lookup in lookups {
            let result = Launch::new(3).run(|world| {
                let mesh = DeviceMesh::new(&world, [("tp", 3)])?;
                let ids = DTensor::from_vec(vec![1_i64, 777], [2], &mesh, "R")?;
                lookup(&ids, &DTensor::ones([5, 2], &mesh, placements)?)?.full_tensor()
            });
            assert_refused(result, "777");
        }
    }
}

#[test]
fn ranks_whose_buffers_look_alike_but_whose_tensors_differ_are_told() {
    let cases = [
        ([([2, 6], "S(0)"), ([6, 2], "S(0)")], "of [6, 2]"),
        ([([4, 4], "S(0)"), ([4, 4], "S(1)")], "different layouts"),
    ];
    for (sides, words) in cases {
        let results = Launch::new(2).run_each(|world| {
            let (shape, placements) = sides[world.rank()];
            DTensor::ones(shape, &DeviceMesh::new(&world, [("tp", 2)])?, placements)?.full_tensor()
        });
        for result in results.unwrap() {
            assert_eq!(result.as_ref().unwrap_err().kind(), ErrorKind::Mismatch);
            assert_refused(result, words);
        }
    }
}

#[test]
fn a_rank_that_only_computes_notices_an_abort() -> Result<()> {
    let world = shardwise_mesh::World::solo();
    let x = DTensor::ones([2], &DeviceMesh::new(&world, [("a", 1)])?, "R")?;
    world.abort_handle().abort("enough");
    assert!(x.add(&x).is_err_and(|error| error.message().contains("enough")));
    Ok(())
}
