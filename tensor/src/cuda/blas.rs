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

// cuBLAS has this from 12.5 on.
functions!(Grouped -> sys::cublasStatus_t {
    multiply = cublasGemmGroupedBatchedEx(
        cublasHandle_t, *const cublasOperation_t, *const cublasOperation_t, *const c_int, *const c_int,
        *const c_int, *const c_void, *const c_void, cudaDataType, *const c_int, *const c_void,
        cudaDataType, *const c_int, *const c_void, *const c_void, cudaDataType, *const c_int, c_int,
        *const c_int, cublasComputeType_t
    );
});

/// A cuBLAS handle on a GPU's stream, which is never destroyed.
pub(super) struct Blas {
    cublas: Cublas,
    grouped: Option<Grouped>,
    handle: Handle<sys::cublasContext>,
    /// Whether it was last used during a capture, and so on another stream.
    is_captured: bool,
    /// cuBLAS loads each of its kernels at the first product that needs it, and does not say when.
    /// So the first product of each kind counts as a load.
    seen: HashSet<Kind>,
}

/// Roughly what cuBLAS chooses a kernel by. It is coarse, so that ragged sizes soon bring no new one.
#[derive(PartialEq, Eq, Hash)]
struct Kind {
    is_grouped: bool,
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
        let grouped = Grouped::load(Library::cublas()?).ok();
        Ok(Self {
            cublas,
            grouped,
            handle: Handle(handle),
            is_captured: false,
            seen: HashSet::new(),
        })
    }

    fn of<'a>(gpu: &Gpu, made: &'a mut Option<Self>) -> Result<&'a mut Self> {
        let blas = match made {
            Some(blas) => blas,
            unset => unset.insert(Self::new(gpu)?),
        };
        if blas.is_captured != gpu.is_capturing() {
            gpu.bind()?;
            // SAFETY: the handle and the stream are alive, and their context is current.
            check(unsafe { (blas.cublas.set_stream)(blas.handle.0, gpu.target().as_ptr()) })?;
            blas.is_captured = !blas.is_captured;
        }
        Ok(blas)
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

/// The type of the arithmetic, and in it `count` factors on the product and on the old values.
fn arithmetic(dtype: DType, count: usize) -> (cublasComputeType_t, [Vec<u64>; 2]) {
    let (compute, one) = match dtype {
        DType::F64 => (cublasComputeType_t::CUBLAS_COMPUTE_64F, 1_f64.to_bits()),
        // A word holds two.
        _ => (cublasComputeType_t::CUBLAS_COMPUTE_32F, u64::from(1_f32.to_bits()) * 0x1_0000_0001),
    };
    (compute, [vec![one; count], vec![0; count]])
}

impl Gpu {
    /// Each `[out, a, b]` as by [`multiply`](Self::multiply), with one launch for all where cuBLAS can.
    /// They are batches of one matrix, and share a dtype.
    pub(super) unsafe fn multiply_groups(&self, products: &[[Tensor; 3]]) -> Result<()> {
        let dtype = products[0][0].dtype;
        // Unlike in a plain product, cuBLAS can't see these addresses, and takes them to be aligned.
        let is_aligned =
            dtype.size() > 2 || products.iter().flatten().all(|x| x.ptr().addr() % 16 == 0);
        if !(is_aligned
            && self.is_tuned()
            && Blas::of(self, &mut lock(&self.blas))?.grouped.is_some())
        {
            // SAFETY: each product is as the caller has promised.
            return products.iter().try_for_each(|[out, a, b]| unsafe { self.multiply(out, a, b) });
        }
        let operands = |at: usize| {
            products.iter().map(|product| Matrices::of(&product[at])).collect::<Result<Vec<_>>>()
        };
        let sizes = |at: usize, dim: usize| {
            products.iter().map(|product| size(product[at].shape[dim])).collect::<Result<Vec<_>>>()
        };
        let (a, b, m, n, k) =
            (operands(1)?, operands(2)?, sizes(0, 1)?, sizes(0, 2)?, sizes(1, 2)?);
        let [(a_operations, a_leading), (b_operations, b_leading)]: [(Vec<_>, Vec<_>); 2] =
            [&a, &b].map(|all| all.iter().map(|x| (x.operation, x.leading)).unzip());
        let tensors =
            b.iter().chain(&a).map(|x| &*x.tensor).chain(products.iter().map(|[out, ..]| out));
        let addresses: Vec<i64> = tensors.map(|x| x.ptr().addr() as i64).collect();
        let addresses = Tensor::from_slice(&addresses, &[addresses.len()])?
            .to_device(products[0][0].device())?;
        let (count, data_type) = (products.len(), data_type(&products[0][0]));
        let list = |at: usize| addresses.ptr().wrapping_add(at * count * size_of::<i64>()).cast();
        let ((compute, [alpha, beta]), ones) = (arithmetic(dtype, count), vec![1; count]);

        let mut blas = lock(&self.blas);
        let Blas { grouped: Some(grouped), handle, seen, .. } = Blas::of(self, &mut blas)? else {
            unreachable!("it was there above")
        };
        let kind = Kind {
            is_grouped: true,
            dtypes: [dtype; 2],
            operations: [a_operations[0], b_operations[0]],
            magnitudes: [&ones, &m, &n, &k].map(|sizes| sizes.iter().max()?.checked_ilog2()),
            alignments: [&a_leading, &b_leading, &n]
                .map(|leading| ((leading[0] as usize * dtype.size()) | 16).trailing_zeros()),
        };
        let _load = seen.insert(kind).then(|| self.begin_load()).transpose()?;
        let _may_wait = exclusion::may_wait();
        self.bind()?;
        // SAFETY: as in `multiply`. The lists of addresses are on this GPU, and the others on the host.
        #[rustfmt::skip]
        let status = unsafe {
            (grouped.multiply)(
                handle.0, b_operations.as_ptr(), a_operations.as_ptr(), n.as_ptr(), m.as_ptr(), k.as_ptr(),
                alpha.as_ptr().cast(), list(0), data_type, b_leading.as_ptr(), list(1), data_type, a_leading.as_ptr(),
                beta.as_ptr().cast(), list(2), data_type, n.as_ptr(), size(count)?, ones.as_ptr(), compute,
            )
        };
        check(status)
    }

    /// `[batch, m, k]` times `[batch, k, n]` into `[batch, m, n]`, whose matrices are each contiguous.
    pub(super) unsafe fn multiply(&self, out: &Tensor, a: &Tensor, b: &Tensor) -> Result<()> {
        let (batch, m) = (size(out.shape[0])?, size(out.shape[1])?);
        let (n, k) = (size(out.shape[2])?, size(a.shape[2])?);
        let (compute, factors) = arithmetic(out.dtype, 1);
        let [alpha, beta] = factors.each_ref().map(|factor| factor.as_ptr().cast());
        let (a, b) = (Matrices::of(a)?, Matrices::of(b)?);
        let mut blas = lock(&self.blas);
        let Blas { cublas, handle, seen, .. } = Blas::of(self, &mut blas)?;
        let alignment = |x: &Tensor, leading: c_int| {
            (x.ptr().addr() | (leading as usize * x.dtype.size()) | 16).trailing_zeros()
        };
        let kind = Kind {
            is_grouped: false,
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
