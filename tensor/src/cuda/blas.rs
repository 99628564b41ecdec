//! Matrix products, by cuBLAS. Sums are never kept in half precision, and TF32 is off.

use std::borrow::Cow;
use std::collections::HashSet;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use cudarc::cublas::sys::{
    self, cublasComputeType_t, cublasHandle_t, cublasOperation_t, cudaDataType,
};

use super::driver::Handle;
use super::library::functions;
use super::{Gpu, Library, exclusion, failure, lock};
use crate::{DType, Result, Tensor, usage};

functions!(Cublas -> sys::cublasStatus_t {
    create = cublasCreate_v2(*mut cublasHandle_t);
    set_stream = cublasSetStream_v2(cublasHandle_t, *mut c_void);
    set_math_mode = cublasSetMathMode(cublasHandle_t, sys::cublasMath_t);
    multiply = cublasGemmStridedBatchedEx(
        cublasHandle_t, cublasOperation_t, cublasOperation_t, c_int, c_int, c_int, *const c_void,
        *const c_void, cudaDataType, c_int, i64, *const c_void, cudaDataType, c_int, i64,
        *const c_void, *mut c_void, cudaDataType, c_int, i64, c_int, cublasComputeType_t,
        sys::cublasGemmAlgo_t
    );
});

/// A cuBLAS handle on a GPU's stream, which is never destroyed.
pub(super) struct Blas {
    cublas: Cublas,
    handle: Handle<sys::cublasContext>,
    /// cuBLAS loads each of its kernels at the first product that needs it, and does not say when.
    /// So the first product of each kind counts as a load.
    seen: HashSet<Kind>,
}

/// Roughly what cuBLAS chooses a kernel by. It is coarse, so that ragged sizes soon bring no new one.
#[derive(PartialEq, Eq, Hash)]
struct Kind {
    dtypes: [DType; 2],
    operations: [cublasOperation_t; 2],
    /// The logarithms of the sizes.
    magnitudes: [Option<u32>; 4],
    /// That of each matrix's rows, as a logarithm, up to 16 bytes.
    alignments: [u32; 3],
}

fn check(status: sys::cublasStatus_t) -> Result<()> {
    status.result().map_err(|_| failure(format!("cuBLAS failed with {status:?}")))
}

impl Blas {
    fn new(gpu: &Gpu) -> Result<Self> {
        let (cublas, mut handle) = (Cublas::load(Library::cublas()?)?, null_mut());
        let exact = sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
        let _load = gpu.begin_load()?;
        // SAFETY: the stream's context is current.
        unsafe {
            check((cublas.create)(&mut handle))?;
            check((cublas.set_stream)(handle, gpu.stream.as_ptr()))?;
            check((cublas.set_math_mode)(handle, exact))?;
        }
        Ok(Self { cublas, handle: Handle(handle), seen: HashSet::new() })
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
        let Blas { cublas, handle, seen } = match &mut *blas {
            Some(blas) => blas,
            unset => unset.insert(Blas::new(self)?),
        };
        let alignment = |x: &Tensor, leading: c_int| {
            (x.ptr().addr() | (leading as usize * x.dtype.size()) | 16).trailing_zeros()
        };
        let kind = Kind {
            dtypes: [a.tensor.dtype, out.dtype],
            operations: [a.operation, b.operation],
            magnitudes: [batch, m, n, k].map(c_int::checked_ilog2),
            alignments: [(&*a.tensor, a.leading), (&*b.tensor, b.leading), (out, n)]
                .map(|(x, leading)| alignment(x, leading)),
        };
        let _load = seen.insert(kind).then(|| self.begin_load()).transpose()?;
        let _may_wait = exclusion::may_wait();
        self.bind()?;
        // SAFETY: the sizes, leading dimensions and strides are those of live tensors on this GPU,
        // whose context is current. The transpose of the result is that of `b` times that of `a`.
        check(unsafe {
            (cublas.multiply)(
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
