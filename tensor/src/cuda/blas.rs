//! Matrix products, by cuBLAS. Sums are never kept in half precision, and TF32 is off.

use std::borrow::Cow;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use cudarc::cublas::sys::{self, cublasComputeType_t, cublasOperation_t, cudaDataType};

use super::driver::Handle;
use super::{Gpu, Library, failure, lock};
use crate::{DType, Result, Tensor, usage};

/// A cuBLAS handle on a GPU's stream, which is never destroyed.
pub(super) struct Blas(Handle<sys::cublasContext>);

fn check(status: sys::cublasStatus_t) -> Result<()> {
    status.result().map_err(|_| failure(format!("cuBLAS failed with {status:?}")))
}

impl Blas {
    fn new(gpu: &Gpu) -> Result<Self> {
        Library::cublas()?;
        let (stream, mut handle) = (gpu.stream.bound()?, null_mut());
        let exact = sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
        // SAFETY: cuBLAS is loaded, and the stream's context is current.
        unsafe {
            check(sys::cublasCreate_v2(&mut handle))?;
            check(sys::cublasSetStream_v2(handle, stream.cast()))?;
            check(sys::cublasSetMathMode(handle, exact))?;
        }
        Ok(Self(Handle(handle)))
    }
}

/// `[batch, rows, columns]` as cuBLAS reads it. It is column-major, so it sees the transpose.
struct Matrices<'a> {
    tensor: Cow<'a, Tensor>,
    operation: cublasOperation_t,
    leading: c_int,
}

impl<'a> Matrices<'a> {
    /// Copies the tensor only if neither its rows nor its columns are dense and apart.
    fn of(tensor: &'a Tensor) -> Result<Self> {
        let leading = |outer: usize, inner: usize| {
            let (len, step) = (tensor.shape[inner], tensor.strides[outer]);
            let leading = if tensor.shape[outer] == 1 { len } else { step };
            let dense = len == 1 || tensor.strides[inner] == 1;
            c_int::try_from(leading).ok().filter(|_| dense && leading >= len)
        };
        let (tensor, operation, leading) = match (leading(1, 2), leading(2, 1)) {
            (Some(leading), _) => (Cow::Borrowed(tensor), cublasOperation_t::CUBLAS_OP_N, leading),
            (_, Some(leading)) => (Cow::Borrowed(tensor), cublasOperation_t::CUBLAS_OP_T, leading),
            _ => (tensor.dense()?, cublasOperation_t::CUBLAS_OP_N, size(tensor.shape[2])?),
        };
        Ok(Self { tensor, operation, leading })
    }
}

fn size(size: usize) -> Result<c_int> {
    size.try_into()
        .map_err(|_| usage!("a matrix product on a GPU takes sizes below 2^31, not {size}"))
}

fn data_type(tensor: &Tensor) -> cudaDataType {
    match tensor.dtype {
        DType::F64 => cudaDataType::CUDA_R_64F,
        DType::BF16 => cudaDataType::CUDA_R_16BF,
        DType::F16 => cudaDataType::CUDA_R_16F,
        _ => cudaDataType::CUDA_R_32F,
    }
}

impl Gpu {
    /// `[batch, m, k]` times `[batch, k, n]` into `[batch, m, n]`, whose matrices are each contiguous.
    pub(super) unsafe fn multiply(&self, out: &Tensor, a: &Tensor, b: &Tensor) -> Result<()> {
        let (batch, m) = (size(out.shape[0])?, size(out.shape[1])?);
        let (n, k) = (size(out.shape[2])?, size(a.shape[2])?);
        // The factors on the product and on the old values have the type of the arithmetic.
        let (doubles, singles) = ([1.0_f64, 0.0], [1.0_f32, 0.0]);
        let (compute, [alpha, beta]): (_, [*const c_void; 2]) = if out.dtype == DType::F64 {
            (
                cublasComputeType_t::CUBLAS_COMPUTE_64F,
                doubles.each_ref().map(|x| (&raw const *x).cast()),
            )
        } else {
            (
                cublasComputeType_t::CUBLAS_COMPUTE_32F,
                singles.each_ref().map(|x| (&raw const *x).cast()),
            )
        };
        let (a, b) = (Matrices::of(a)?, Matrices::of(b)?);
        let mut blas = lock(&self.blas);
        let Blas(handle) = match &mut *blas {
            Some(blas) => blas,
            unset => unset.insert(Blas::new(self)?),
        };
        self.bind()?;
        // SAFETY: the sizes, leading dimensions and strides are those of live tensors on this GPU,
        // whose context is current. The transpose of the result is that of `b` times that of `a`.
        check(unsafe {
            sys::cublasGemmStridedBatchedEx(
                handle.0,
                b.operation,
                a.operation,
                n,
                m,
                k,
                alpha,
                b.tensor.ptr().cast(),
                data_type(&b.tensor),
                b.leading,
                b.tensor.strides[0] as i64,
                a.tensor.ptr().cast(),
                data_type(&a.tensor),
                a.leading,
                a.tensor.strides[0] as i64,
                beta,
                out.ptr().cast(),
                data_type(out),
                n,
                out.strides[0] as i64,
                batch,
                compute,
                sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        })
    }
}
