//! Users' kernels on one device.

use shardwise_tensor::*;

use crate::oracle::*;

on_each_device!(
    a_kernel_gets_dense_inputs_of_any_dtypes_with_its_sizes_and_numbers,
    a_kernel_that_cannot_run_says_why,
);

/// For each row of `x`, whether the sum of the entries that `mask` picks is above a number.
const EXCEEDS: CustomKernel = CustomKernel::new("exceeds", |inputs, numbers| {
    let ([x, mask], [_]) = (inputs, numbers) else { return Err(usage!("it takes three things")) };
    let &[rows, len] = x.shape() else { return Err(usage!("{x} is no matrix")) };
    ensure!(mask.shape() == [len] && mask.dtype() == DType::Bool, "{mask} is no mask for {x}");
    Ok(KernelSpec::new(&[rows], DType::Bool).sizes(&[rows, len]).grid(2, 32))
});

fn exceeds<T: Element + Into<f64>>(args: &mut KernelArgs<'_>) -> Result<()> {
    let (x, mask, limit) = (args.input::<T>(0)?, args.input::<bool>(1)?, args.numbers()[0]);
    for (row, out) in args.output()?.iter_mut().enumerate() {
        let picked = mask.iter().zip(&x[row * mask.len()..]).filter(|(picks, _)| **picks);
        *out = picked.map(|(_, &x)| x.into()).sum::<f64>() > limit;
    }
    Ok(())
}

const SOURCE: &str = r#"
extern "C" __global__ void exceeds(Bool* out, const T* x, const Bool* mask, long long rows, long long len,
                                   double limit) {
    for (long long row = blockIdx.x * blockDim.x + threadIdx.x; row < rows; row += gridDim.x * blockDim.x) {
        R sum = 0;
        for (long long i = 0; i < len; i++) if (load(mask[i])) sum += load(x[row * len + i]);
        store(out[row], sum > limit);
    }
}"#;

// SAFETY: the source has the parameters that `EXCEEDS` describes, and keeps within those sizes.
static ANYWHERE: CustomKernel = unsafe { EXCEEDS.cuda(SOURCE) }.cpu(|args| match args.dtype() {
    DType::BF16 => exceeds::<bf16>(args),
    _ => exceeds::<i32>(args),
});

fn a_kernel_gets_dense_inputs_of_any_dtypes_with_its_sizes_and_numbers(
    device: Device,
) -> Result<()> {
    let mut inputs = Inputs::new(device);
    for dtype in [DType::I32, DType::BF16] {
        for ([rows, len], limit) in [([131, 7], 0.3), ([3, 0], -1.0), ([0, 3], 0.0)] {
            let x = inputs.any(&[len, rows], dtype)?.transpose(0, 1)?;
            let mask = inputs.any(&[len], DType::Bool)?;
            let sums = (array(&x) * array(&mask)).sum_axis(ndarray::Axis(1));
            let wanted = sums.mapv(|sum| f64::from(sum > limit));
            assert_close(&ANYWHERE.call(&[&x, &mask], &[limit])?, &wanted, 0.0);
        }
    }
    Ok(())
}

fn a_kernel_that_cannot_run_says_why(device: Device) -> Result<()> {
    static NOWHERE: CustomKernel = EXCEEDS;
    static UNNAMED: CustomKernel = CustomKernel::new("a/b", |_, _| Err(usage!("never asked")));
    static RAGGED: CustomKernel =
        CustomKernel::new("ragged", |_, _| Ok(KernelSpec::new(&[1], DType::U8).grid(1, 33)));
    // SAFETY: it does not compile, so it never runs.
    static BROKEN: CustomKernel = unsafe { EXCEEDS.cuda("no C at all") }.cpu(exceeds::<f64>);

    let mask = Tensor::zeros(&[2], DType::Bool, device)?;
    let x = Tensor::zeros(&[3, 2], DType::I32, device)?;
    assert_refused(ANYWHERE.call(&[&x, &x], &[0.0]), "exceeds: i32[3, 2] is no mask");
    assert_refused(ANYWHERE.call(&[], &[]), "at least one input");
    assert_refused(UNNAMED.call(&[&x], &[]), "C identifier");
    assert_refused(RAGGED.call(&[&x], &[]), "not 1 of 33");
    let (lacks, fault) = match device {
        Device::Cpu => ("no function for the CPU", "exceeds: cannot read i32[3, 2] as f64"),
        _ => ("no CUDA source", "cannot compile the exceeds kernels of i32"),
    };
    assert_refused(NOWHERE.call(&[&x, &mask], &[0.0]), lacks);
    let error = BROKEN.call(&[&x, &mask], &[0.0]).unwrap_err();
    assert!(error.message().contains(fault), "{error}");
    // On shapes, it needs neither.
    let shape_only = NOWHERE.call(&[&x, &mask.to_device(Device::Meta)?], &[0.0])?;
    assert!(shape_only.is_meta() && shape_only.shape() == [3]);
    Ok(())
}
