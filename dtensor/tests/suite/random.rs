//! Random numbers don't depend on the mesh.

use itertools::Itertools;
use shardwise_dtensor::testing::random_layout;
use shardwise_dtensor::{DTensor, Generator, Placement};
use shardwise_tensor::{DType, Device, Distribution, Result, Tensor};

use crate::{on, read};

#[test]
fn draws_are_the_same_bit_for_bit_on_any_mesh_and_layout() {
    let draws = |mesh| {
        on(mesh, |mesh| {
            let like = Tensor::empty(&[6, 5, 4], DType::F32, Device::Meta)?;
            let generator = Generator::new(mesh, 11)?;
            let draw = |seed| {
                let layout = random_layout(&like, mesh, seed)?;
                let normal = Distribution::Normal { mean: 1.0, std: 2.0 };
                let dtype = [DType::F32, DType::BF16, DType::F64][seed as usize % 3];
                let x = generator.sample(normal, &layout, dtype)?.dropout(0.5, &generator)?;
                let uniform = DTensor::rand(like.shape(), mesh, layout.placements(), &generator)?;
                Ok([read(&x)?, read(&uniform)?].concat())
            };
            (0..9).map(draw).collect::<Result<Vec<_>>>()
        })
    };
    let alone = draws("a=1").remove(0);
    assert!(alone.iter().tuple_windows().all(|(a, b)| a != b));
    for mesh in ["a=2", "a=7", "a=3,b=2"] {
        assert!(draws(mesh).iter().all(|got| *got == alone), "{mesh}");
    }
}

#[test]
fn replicas_agree_even_if_the_ranks_seeds_differ() {
    let masks = on("tp=3", |mesh| {
        let generator = Generator::new(mesh, mesh.world().rank() as u64)?;
        let ones = DTensor::ones([64], mesh, Placement::Replicate)?;
        ones.dropout(0.5, &generator)?.local_tensor().to_vec::<f32>()
    });
    assert!(masks.iter().all_equal());
    assert!(masks[0].contains(&0.0) && masks[0].contains(&2.0));
}

#[test]
fn a_resumed_generator_goes_on_where_it_was() {
    on("tp=2", |mesh| {
        let draw = |generator: &Generator| read(&DTensor::randn([5], mesh, "S(0)", generator)?);
        let generator = Generator::new(mesh, 3)?;
        draw(&generator)?;
        let resumed = Generator::resume(generator.seed(), generator.stream());
        assert_eq!(draw(&resumed)?, draw(&generator)?);
        Ok(())
    });
}
