//! Kernels that users write.

use std::fmt;
use std::sync::Arc;

use crate::ops::device_of;
use crate::tensor::{Dims, dims};
use crate::{Call, DType, Element, Kernel, Result, Tensor, ensure, usage};

type Describe = fn(&[&Tensor], &[f64]) -> Result<KernelSpec>;
type OnCpu = fn(&mut KernelArgs<'_>) -> Result<()>;

/// A kernel of your own, which makes one tensor from some tensors and numbers.
///
/// It is called as the library's are. So it is skipped where an input is shape-only, its FLOPs are
/// counted, and a compiled step or recomputation calls it again. For that, its result must depend on
/// nothing but its arguments.
///
/// ```
/// # use shardwise_tensor::{CustomKernel, DType, KernelSpec, Tensor, ensure};
/// static SCALE: CustomKernel = CustomKernel::new("scale", |inputs, numbers| {
///     ensure!(inputs.len() == 1 && numbers.len() == 1, "it takes a tensor and a factor");
///     Ok(KernelSpec::new(inputs[0].shape(), DType::F32).flops(inputs[0].numel()))
/// })
/// .cpu(|args| {
///     let (x, factor) = (args.input::<f32>(0)?, args.numbers()[0] as f32);
///     args.output()?.iter_mut().zip(x).for_each(|(y, x): (&mut f32, _)| *y = factor * x);
///     Ok(())
/// });
///
/// let x = Tensor::from_vec(vec![1_f32, 2.], &[2])?;
/// assert_eq!(SCALE.call(&[&x], &[3.0])?.to_vec::<f32>()?, [3., 6.]);
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Debug)]
pub struct CustomKernel {
    name: &'static str,
    describe: Describe,
    cpu: Option<OnCpu>,
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only a GPU runs it"))]
    cuda: Option<&'static str>,
}

impl CustomKernel {
    /// A kernel whose `name` is a C identifier. `describe` is given the inputs and the numbers of each
    /// call, on every device. It checks them, and says what the output is, from shapes and dtypes alone.
    pub const fn new(
        name: &'static str,
        describe: fn(&[&Tensor], &[f64]) -> Result<KernelSpec>,
    ) -> Self {
        Self { name, describe, cpu: None, cuda: None }
    }

    /// The function that sets every element of the output on the CPU.
    #[must_use]
    pub const fn cpu(self, function: fn(&mut KernelArgs<'_>) -> Result<()>) -> Self {
        Self { cpu: Some(function), ..self }
    }

    /// The CUDA C++ that sets every element of the output on a GPU. It is compiled at its first use,
    /// once for each dtype of the first input.
    ///
    /// It defines an `extern "C" __global__` function with the kernel's name. That takes a pointer to
    /// the output, one to each input, a `long long` for each of the [sizes](KernelSpec::sizes), and a
    /// `double` for each number. It can include no header, and has these instead:
    ///
    /// | name | is |
    /// |---|---|
    /// | `F32`, `F64`, `BF16`, `F16`, `I64`, `I32`, `U32`, `U8`, `Bool` | an element of each dtype |
    /// | `T` | that of the first input |
    /// | `R` | what to compute on a `T` in: `float`, `double` or `long long` |
    /// | `load(element)`, `store(element, value)` | an element as such a number, and back |
    ///
    /// # Safety
    /// The function must have those parameters. For all arguments that `describe` accepts, it must
    /// read only within its tensors and write only within its output.
    #[must_use]
    pub const unsafe fn cuda(self, source: &'static str) -> Self {
        Self { cuda: Some(source), ..self }
    }

    /// The output for these `inputs`, of which the kernel sees contiguous forms, and `numbers`. An empty
    /// output needs no call, but an input may be empty where the output is not.
    #[track_caller]
    pub fn call(&'static self, inputs: &[&Tensor], numbers: &[f64]) -> Result<Tensor> {
        let (_call, name) = (Call::enter(self.name), self.name);
        let is_identifier = name.starts_with(|first: char| !first.is_ascii_digit())
            && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
        ensure!(is_identifier, "a kernel's name must be a C identifier, unlike {name:?}");
        ensure!(!inputs.is_empty(), "{name} needs at least one input, which says where it runs");
        let device = device_of(inputs)?;
        let spec = (self.describe)(inputs, numbers).map_err(|error| error.about(name))?;
        let out = Tensor::empty(&spec.shape, spec.dtype, device)?;
        if let Some([blocks, threads]) = spec.grid.filter(|_| out.numel() > 0) {
            ensure!(
                blocks > 0 && (32..=1024).contains(&threads) && threads.is_multiple_of(32),
                "{name} needs at least one block of 32, 64, .. or 1024 threads, not {blocks} of {threads}"
            );
        }
        let dense = inputs.iter().map(|input| input.contiguous()).collect::<Result<Vec<_>>>()?;
        let call = CustomCall { kernel: self, spec, numbers: numbers.into() };
        out.computed(Kernel::Custom(Arc::new(call)), &Vec::from_iter(&dense))
    }
}

/// What one call of a [`CustomKernel`] gives, and how it is run.
#[derive(Clone, Debug)]
#[must_use]
pub struct KernelSpec {
    shape: Dims,
    dtype: DType,
    flops: usize,
    sizes: Dims,
    grid: Option<[usize; 2]>,
}

impl KernelSpec {
    /// An output of this shape and dtype.
    pub fn new(shape: &[usize], dtype: DType) -> Self {
        Self { shape: dims(shape), dtype, flops: 0, sizes: Dims::new(), grid: None }
    }

    /// Its floating-point operations, for recordings and estimates.
    pub fn flops(self, flops: usize) -> Self {
        Self { flops, ..self }
    }

    /// The sizes that the CPU function and the CUDA function are told.
    pub fn sizes(self, sizes: &[usize]) -> Self {
        Self { sizes: dims(sizes), ..self }
    }

    /// On a GPU, so many blocks of so many threads, which are whole warps. Without this there is a thread
    /// for each element of the output, and as many more as fill the last block of 256.
    pub fn grid(self, blocks: usize, threads: usize) -> Self {
        Self { grid: Some([blocks, threads]), ..self }
    }
}

/// What the CPU function of a [`CustomKernel`] works on. All elements are in row-major order.
pub struct KernelArgs<'a> {
    call: &'a CustomCall,
    // In a replay these tensors have their memory only during the call, so no user may clone one.
    out: &'a Tensor,
    inputs: &'a [&'a Tensor],
}

impl<'a> KernelArgs<'a> {
    /// The elements of an input. `T` must be its dtype.
    pub fn input<T: Element>(&self, index: usize) -> Result<&'a [T]> {
        let input = self.inputs.get(index).ok_or_else(|| usage!("there is no input {index}"))?;
        input.elements()?.to_slice().ok_or_else(|| usage!("{input} is not contiguous"))
    }

    /// The elements of the output, which hold arbitrary values. `T` must be its dtype.
    pub fn output<T: Element>(&mut self) -> Result<&mut [T]> {
        ensure!(self.out.dtype == T::DTYPE, "the output is {}, not {}", self.out, T::DTYPE);
        // SAFETY: the output is contiguous, aligned, valid for its dtype, and this call's alone.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.out.ptr().cast(), self.out.numel()) })
    }

    /// The dtype of the first input, which CUDA source knows as `T`.
    pub fn dtype(&self) -> DType {
        self.inputs[0].dtype
    }

    /// The [sizes](KernelSpec::sizes) of the call.
    pub fn sizes(&self) -> &'a [usize] {
        self.call.sizes()
    }

    /// The numbers that the call was given.
    pub fn numbers(&self) -> &'a [f64] {
        self.call.numbers()
    }
}

/// The attributes of a [`Kernel::Custom`].
pub struct CustomCall {
    kernel: &'static CustomKernel,
    spec: KernelSpec,
    numbers: Box<[f64]>,
}

impl CustomCall {
    pub fn name(&self) -> &'static str {
        self.kernel.name
    }

    pub fn flops(&self) -> u128 {
        self.spec.flops as u128
    }

    pub fn sizes(&self) -> &[usize] {
        &self.spec.sizes
    }

    pub fn numbers(&self) -> &[f64] {
        &self.numbers
    }

    pub fn gives(&self, out: &Tensor) -> bool {
        out.dtype == self.spec.dtype && out.shape == self.spec.shape
    }

    /// # Safety
    /// As for [`Kernels::run`](crate::kernel::Kernels::run).
    pub unsafe fn run_on_cpu(&self, out: &Tensor, inputs: &[&Tensor]) -> Result<()> {
        let name = self.name();
        let function =
            self.kernel.cpu.ok_or_else(|| usage!("{name} has no function for the CPU"))?;
        if out.dtype == DType::Bool {
            // SAFETY: the output is contiguous and this call's alone. Not every byte is a `bool`.
            unsafe { out.ptr().write_bytes(0, out.bytes()) };
        }
        function(&mut KernelArgs { call: self, out, inputs }).map_err(|error| error.about(name))
    }

    #[cfg(feature = "cuda")]
    pub fn cuda_source(&self) -> Result<&'static str> {
        let name = self.name();
        self.kernel
            .cuda
            .ok_or_else(|| usage!("{name} has no CUDA source, so it cannot run on a GPU"))
    }

    /// Blocks, and the threads of each.
    #[cfg(feature = "cuda")]
    pub fn grid(&self, out: &Tensor) -> [usize; 2] {
        self.spec.grid.unwrap_or([out.numel().div_ceil(256), 256])
    }
}

/// Recordings are compared by this text, so the address tells apart two kernels of one name.
impl fmt::Debug for CustomCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} at {:p} {:?}", self.kernel, self.spec)
    }
}

impl fmt::Display for CustomCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        self.numbers.iter().try_for_each(|number| write!(f, ", {number:?}"))
    }
}
