// All the inline PTX of the tuned kernels, for sm_80 and later. The stand-in has a C++ twin of each function.
//
// `BRAIN` picks bf16 over f16. A "pair" is two of those in a word, the first in its low half.

#ifdef __CUDA_ARCH__
namespace ptx {

// Results below 2^-126 become 0.
DEVICE F32 ex2(F32 x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

template <bool BRAIN> DEVICE U32 round_pair(F32 first, F32 second) {
    U32 pair;
    if constexpr (BRAIN) {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    } else {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    }
    return pair;
}

// Stores 2 or 4 words in global memory at once. Left to itself, the compiler splits some of these.
template <int WORDS> DEVICE void store_words(void* to, const U32 (&x)[WORDS]) {
    const U64 at = __cvta_generic_to_global(to);
    if constexpr (WORDS == 2) {
        asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(at), "r"(x[0]), "r"(x[1]) : "memory");
    } else {
        static_assert(WORDS == 4);
        asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(at), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
                     : "memory");
    }
}

// Starts to bring an address into the cache, which unlike an early load takes no register.
DEVICE void prefetch(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// Starts to copy 4 or 16 bytes into shared memory. Unless they are `real`, it writes zeros and reads nothing.
template <int BYTES> DEVICE void start_copy(void* to, const void* from, bool real) {
    const U32 place = __cvta_generic_to_shared(to), count = real ? BYTES : 0;
    if constexpr (BYTES == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(place), "l"(from), "r"(count) : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(place), "l"(from), "r"(count) : "memory");
    }
}

// Waits for this thread's copies.
DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A warp loads four matrices of 8 by 8 from shared memory: lane i points to row `i % 8` of matrix `i / 8`. Of each
// matrix, or of its transpose, a lane gets the pair in row `lane / 4` at column `lane % 4 * 2`.
template <bool TRANSPOSE> DEVICE void load_matrices(U32 (&pairs)[4], const void* row) {
#define LOAD_MATRICES(how)                                                                \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])          \
                 : "r"(U32(__cvta_generic_to_shared(row)))                                 \
                 : "memory")
    if constexpr (TRANSPOSE) LOAD_MATRICES(".trans"); else LOAD_MATRICES("");
}

// A warp adds the products of 16 rows `a` and 8 columns `b`, all 16 long, to four `sums` in each lane.
template <bool BRAIN> DEVICE void mma(F32* sums, const U32 (&a)[4], U32 b0, U32 b1) {
#define MMA(type)                                                                 \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "   \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])     \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (BRAIN) MMA("bf16"); else MMA("f16");
}

}  // namespace ptx
#endif
