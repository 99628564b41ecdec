//! Masks, memory that another owner shares, and a kernel of the program's own.

use std::sync::Arc;

use shardwise::prelude::*;
use shardwise::{CustomKernel, KernelArgs, KernelSpec, RawParts, Rule};

use crate::support::{assert_close, on_mesh};

#[test]
fn a_query_averages_the_values_that_its_mask_leaves() -> Result<()> {
    on_mesh("cp=3", |mesh| {
        let zeros = DTensor::zeros([1, 1, 5, 1], mesh, "S(2)")?;
        let values = DTensor::from_vec(vec![1_f32, 3., 5., 7., 9.], [1, 1, 5, 1], mesh, "S(2)")?;
        let seen = |mask: Mask| zeros.attention(&zeros, &values, &mask)?.to_vec::<f32>();
        let lengths = DTensor::from_vec(vec![2_i64], [1], mesh, "R")?;
        let documents = DTensor::from_vec(vec![0_i64, 0, 0, 1, 1], [1, 5], mesh, "R")?;

        assert_close(&seen(Mask::Causal.window(2))?, &[1., 2., 4., 6., 8.]);
        assert_close(&seen(Mask::None.lengths(&lengths)?)?, &[2.; 5]);
        assert_close(&seen(Mask::Causal.documents(&documents)?)?, &[1., 2., 3., 7., 8.]);
        Ok(())
    })
}

#[test]
fn shared_memory_is_not_copied_and_returns_to_its_owner() -> Result<()> {
    let table: Arc<[f32]> = [1., 2., 3., 4., 5., 6.].into();
    on_mesh("tp=3", |mesh| {
        let mine = &table[2 * mesh.world().rank()..][..2];
        let parts = RawParts::new(mine.as_ptr(), DType::F32, &[2]);
        // SAFETY: the clone keeps the table alive, and nothing can change it.
        let piece = unsafe { Tensor::from_raw_parts(parts, table.clone())? };
        // SAFETY: both sides only read.
        let lent = unsafe { Tensor::from_dlpack(piece.to_dlpack(None)?, None)? };

        let x = DTensor::from_local_in(&lent, &Layout::new([6], mesh, "S(0)")?)?;
        assert_eq!(x.local_tensor().as_ndarray::<f32>()?.as_ptr(), mine.as_ptr());
        assert_eq!(x.sum(..)?.item::<f32>()?, 21.0);
        Ok(())
    })?;
    assert_eq!(Arc::strong_count(&table), 1);
    Ok(())
}

fn describe(inputs: &[&Tensor], _: &[f64]) -> Result<KernelSpec> {
    Ok(KernelSpec::new(inputs[0].shape(), inputs[0].dtype()).flops(inputs[0].numel()))
}

fn on_cpu(args: &mut KernelArgs<'_>) -> Result<()> {
    let (x, slope) = (args.input::<f32>(0)?, args.numbers()[0] as f32);
    for (y, &x) in args.output::<f32>()?.iter_mut().zip(x) {
        *y = if x < 0.0 { slope * x } else { x };
    }
    Ok(())
}

static LEAKY_RELU: CustomKernel = CustomKernel::new("leaky_relu", describe).cpu(on_cpu);

#[test]
fn a_custom_kernel_runs_on_uneven_and_empty_pieces() -> Result<()> {
    on_mesh("tp=3", |mesh| {
        let x = DTensor::from_vec(vec![-4_f32, 2., -8., 0.], [4], mesh, "S(0)")?;
        let operands = Rule::new("...->...").align("leaky_relu", &[&x])?;
        let y = operands.output(LEAKY_RELU.call(&[operands.piece(0)], &[0.25])?)?;
        assert_eq!(y.to_vec::<f32>()?, [-1., 2., -2., 0.]);
        Ok(())
    })
}
