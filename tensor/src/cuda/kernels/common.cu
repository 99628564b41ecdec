// What all of our kernels share. In front of this, source.rs defines WIDEST and the dtype codes, turns
// the table of pointwise operators into `apply` and `fold`, and puts elements.cu.
//
// Grids and blocks have one dimension, and a block is a whole number of warps. Indices have 64 bits,
// and every parameter is made of 8-byte words.

// What long sums are kept in.
typedef WIDEST W;

#define MAX_THREADS 1024
#define MAX_DIMS 16
#define WARP 32
// A kernel of at most `threads` threads, with few enough registers that `resident` blocks fit on a multiprocessor.
#define KERNEL_OF(threads, resident) extern "C" __global__ void __launch_bounds__(threads, resident)
#define KERNEL KERNEL_OF(MAX_THREADS, 1)
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

// Shares 0..count among the grid's threads, among its blocks, and among one block's threads.
#define FOR_THREADS(i, count) \
    for (I64 i = I64(blockIdx.x) * blockDim.x + threadIdx.x; i < (count); i += I64(gridDim.x) * blockDim.x)
#define FOR_BLOCKS(i, count) for (I64 i = blockIdx.x; i < (count); i += gridDim.x)
#define FOR_LANES(i, count) for (I64 i = threadIdx.x; i < (count); i += blockDim.x)

DEVICE F32 infinity() { return __uint_as_float(0x7f800000u); }
DEVICE I64 lesser(I64 a, I64 b) { return a < b ? a : b; }

// A contiguous or strided result whose dtype is known only at run time.
struct Any {
    I64 dtype;
    void* data;

    template <class V> DEVICE void set(I64 at, V x) const {
        switch (dtype) {
            case DTYPE_F32: return store(((F32*)data)[at], x);
            case DTYPE_F64: return store(((F64*)data)[at], x);
            case DTYPE_BF16: return store(((BF16*)data)[at], x);
            case DTYPE_F16: return store(((F16*)data)[at], x);
            case DTYPE_I64: return store(((I64*)data)[at], x);
            case DTYPE_I32: return store(((I32*)data)[at], x);
            case DTYPE_U32: return store(((U32*)data)[at], x);
            case DTYPE_U8: return store(((U8*)data)[at], x);
            case DTYPE_Bool: return store(((Bool*)data)[at], x);
        }
    }
};

// One number, both as a float and as an integer.
struct Scalar {
    F64 real;
    I64 whole;

    template <class V> DEVICE V as() const { return V(0.5) != 0 ? V(real) : V(whole); }
};

// Takes the lowest digit off `rest`, in base `size`. Dividing 64 bits is slow, and seldom needed.
DEVICE I64 take_digit(I64& rest, I64 size) {
    I64 quotient = (rest | size) >> 32 ? rest / size : I64(U32(rest) / U32(size));
    I64 digit = rest - quotient * size;
    rest = quotient;
    return digit;
}

template <int N> struct Offsets { I64 of[N]; };

// Where N tensors keep each of the `count` elements of one shape. Dims are listed innermost first.
template <int N> struct Walk {
    I64 count, dims;
    I64 sizes[MAX_DIMS];
    I64 strides[MAX_DIMS][N];

    DEVICE Offsets<N> at(I64 rest) const {
        Offsets<N> offsets = {};
        const int last = dims - 1;
        _Pragma("unroll 1") for (int dim = 0; dim < last; dim++) {
            const I64 index = take_digit(rest, sizes[dim]);
            UNROLLED(i, N) offsets.of[i] += index * strides[dim][i];
        }
        UNROLLED(i, N) offsets.of[i] += rest * strides[last][i];
        return offsets;
    }
};

template <class V> DEVICE V from_lane(V x, int distance) { return __shfl_xor_sync(0xffffffffu, x, distance); }

// Joins the values of all the block's threads, each of which must call this and gets the same result.
template <class V, class Join> DEVICE V across_block(V x, Join join) {
    __shared__ V of_warps[MAX_THREADS / WARP];
    for (int distance = WARP / 2; distance > 0; distance /= 2) x = join(x, from_lane(x, distance));
    // Some threads may still be reading what the last call left.
    __syncthreads();
    if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = x;
    __syncthreads();
    x = of_warps[0];
    for (unsigned warp = 1; warp < blockDim.x / WARP; warp++) x = join(x, of_warps[warp]);
    return x;
}

// The larger, or NaN if either is.
DEVICE R larger(R a, R b) { return a > b || a != a ? a : b; }
DEVICE R block_max(R x) { return across_block(x, [](R a, R b) { return larger(a, b); }); }
DEVICE R block_sum(R x) { return across_block(x, [](R a, R b) { return a + b; }); }

// What to subtract before `exp`, given the largest element. Infinity would turn itself into NaN.
DEVICE R shift_for(R largest) { return largest > -infinity() && largest < infinity() ? largest : R(0); }

// N neighbours, which move as one.
template <class E, int N> struct alignas(sizeof(E) * N) Lanes { E of[N]; };
