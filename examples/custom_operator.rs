//! An operator of your own: a kernel, a rule and a backward formula.
//!
//! `cargo run --example custom_operator -- [cpu|cuda]`

use shardwise::prelude::*;
use shardwise::testing::LayoutCheck;
use shardwise::{CustomKernel, KernelArgs, KernelSpec, Rule, ensure, usage};

/// Checks a rank's pieces, and says what comes of them. A run on shapes needs only this.
fn describe(inputs: &[&Tensor], _: &[f64]) -> Result<KernelSpec> {
    let [a, b] = inputs else { return Err(usage!("it takes two tensors")) };
    let &[rows, width] = a.shape() else { return Err(usage!("{a} is no matrix")) };
    ensure!(a.shape() == b.shape(), "{a} and {b} differ in shape");
    ensure!([a.dtype(), b.dtype()] == [DType::F32; 2], "it takes f32, not {a} and {b}");
    Ok(KernelSpec::new(&[rows], DType::F32).sizes(&[rows, width]).flops(2 * rows * width))
}

fn on_cpu(args: &mut KernelArgs<'_>) -> Result<()> {
    // The width is 0 on a rank whose pieces are empty, and its terms must then be zeros.
    let (a, b, width) = (args.input::<f32>(0)?, args.input::<f32>(1)?, args.sizes()[1]);
    for (row, out) in args.output::<f32>()?.iter_mut().enumerate() {
        *out = (row * width..(row + 1) * width).map(|i| a[i] * b[i]).sum();
    }
    Ok(())
}

/// There is a thread for each element of the output, unless `describe` asks for another grid.
const ON_GPU: &str = r#"
extern "C" __global__ void row_dot(float* out, const float* a, const float* b, long long rows, long long width) {
    long long row = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= rows) return;
    float sum = 0;
    for (long long i = row * width; i < (row + 1) * width; i++) sum += a[i] * b[i];
    out[row] = sum;
}"#;

// SAFETY: the source takes the output, two inputs and two sizes, and keeps within what `describe` checks.
static ROW_DOT: CustomKernel =
    unsafe { CustomKernel::new("row_dot", describe).cpu(on_cpu).cuda(ON_GPU) };

/// The dot product of each row of `a` with the same row of `b`.
pub fn row_dot(a: &DTensor, b: &DTensor) -> Result<DTensor> {
    // All that sharding needs to know: `d` is summed over, and a pending sum may pass through
    // either input.
    const RULE: Rule = Rule::new("nd,nd->n").linear_in_each(&[0, 1]);
    let operands = RULE.align("row_dot", &[a, b])?;

    // The kernel sees plain tensors: this rank's pieces. The methods of `Tensor` would do as well.
    let result = operands.output(ROW_DOT.call(&[operands.piece(0), operands.piece(1)], &[])?)?;

    // The formula is written for one device, and holds on every mesh.
    Ok(result.with_gradient(&[a, b], [a, b], |input, [a, b], gradient| {
        gradient.unsqueeze(1)?.mul(if input == 0 { b } else { a })
    }))
}

fn main() -> Result<()> {
    let device = std::env::args().nth(1).map_or(Ok(DeviceKind::Cpu), |name| name.parse())?;
    let a = Tensor::from_vec((0..15).map(|i| i as f32 / 4.0).collect(), &[5, 3])?;
    let b = Tensor::from_vec((0..15).map(|i| 2.0 - i as f32 / 2.0).collect(), &[5, 3])?;
    let check = LayoutCheck::new([a, b]).device(device);
    let tried = check.run(|inputs| row_dot(&inputs[0], &inputs[1]))?;
    println!(
        "row_dot matches one device, in value and gradient, in {tried} combinations of layouts"
    );
    Ok(())
}
