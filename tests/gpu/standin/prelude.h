// Enough of CUDA C for our kernels, put in front of their source when g++ compiles them.
#include "kernel.h"

#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)
#define STANDIN_EXPORT extern "C" __attribute__((visibility("default")))
#define STANDIN_UNCHECKED __attribute__((no_sanitize("address", "alignment")))

extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];
static standin::State standin_here = {{}, {}, {}, {}, __ehdr_start, _end};
STANDIN_EXPORT standin::State* const standin_state = &standin_here;

#define threadIdx standin_here.thread
#define blockIdx standin_here.block
#define blockDim standin_here.block_size
#define gridDim standin_here.grid_size

// The compiler's address sanitizer calls these before each load and store.
STANDIN_UNCHECKED __attribute__((always_inline)) inline void standin_check(void* pointer, unsigned long bytes,
                                                                           unsigned long alignment, bool write) {
    unsigned long address = (unsigned long)pointer;
    standin::Region* region = standin_here.regions;
    while (region < standin_here.regions + standin::BUFFERS && address - region->begin >= region->bytes) region++;
    if (region == standin_here.regions + standin::BUFFERS) {
        for (unsigned count = standin_here.region_count - standin::BUFFERS; count > 1; count -= count / 2) {
            if (region[count / 2].begin <= address) region += count / 2;
        }
    }
    if (address < region->begin || address + bytes > region->begin + region->bytes || address % alignment) {
        standin_here.fault(&standin_here, address, bytes);
    }
    (write ? region->written : region->read) = true;
}

// And this for an access that is not aligned as its type is, which a GPU would make in one piece.
extern "C" STANDIN_UNCHECKED void __ubsan_handle_type_mismatch_v1(void*, void* p) {
    standin_here.fault(&standin_here, (unsigned long)p, 1);
}

#define STANDIN_CHECKS(N, ALIGNMENT)                                                                         \
    extern "C" STANDIN_UNCHECKED void __asan_load##N##_noabort(void* p) { standin_check(p, N, ALIGNMENT, false); } \
    extern "C" STANDIN_UNCHECKED void __asan_store##N##_noabort(void* p) { standin_check(p, N, ALIGNMENT, true); }
STANDIN_CHECKS(1, 1)
STANDIN_CHECKS(2, 2)
STANDIN_CHECKS(4, 4)
STANDIN_CHECKS(8, 8)
STANDIN_CHECKS(16, 8)
extern "C" STANDIN_UNCHECKED void __asan_loadN_noabort(void* p, long n) { standin_check(p, n, 1, false); }
extern "C" STANDIN_UNCHECKED void __asan_storeN_noabort(void* p, long n) { standin_check(p, n, 1, true); }

inline void __syncthreads() { standin_here.wait(&standin_here, standin::Barrier::Block); }

namespace standin {

// How many words each thread has started to copy, and not awaited.
static unsigned unawaited[MAX_THREADS];

// What each lane of this warp gave.
template <class V>
STANDIN_UNCHECKED const V* of_lanes(const V& value) {
    // Two sets of slots, so that a lane can post its next value before the others have read this one.
    static V slots[2][MAX_THREADS];
    static bool turns[MAX_THREADS];
    unsigned me = threadIdx.x;
    V* posted = slots[turns[me] ^= 1];
    posted[me] = value;
    standin_here.wait(&standin_here, Barrier::Warp);
    return posted + me / 32 * 32;
}

}  // namespace standin

template <class V>
STANDIN_UNCHECKED V __shfl_xor_sync(unsigned mask, V value, int lanes) {
    if (mask != ~0u || lanes >= 32) standin_here.misuse("a shuffle is not of one whole warp");
    return standin::of_lanes(value)[threadIdx.x % 32 ^ lanes];
}

STANDIN_UNCHECKED inline unsigned __ballot_sync(unsigned mask, bool yes) {
    if (mask != ~0u) standin_here.misuse("a vote is not of one whole warp");
    const bool* votes = standin::of_lanes(yes);
    unsigned bits = 0;
    for (int lane = 0; lane < 32; lane++) bits |= unsigned(votes[lane]) << lane;
    return bits;
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

// One thread runs at a time.
inline unsigned long long atomicCAS(unsigned long long* at, unsigned long long expected, unsigned long long value) {
    unsigned long long old = *at;
    if (old == expected) *at = value;
    return old;
}

#define STANDIN_MATH(name)                                          \
    extern "C" double name(double) noexcept;                        \
    inline float name(float x) { return __builtin_##name##f(x); }
STANDIN_MATH(fabs)
STANDIN_MATH(floor)
STANDIN_MATH(sqrt)
STANDIN_MATH(exp)
STANDIN_MATH(log)
STANDIN_MATH(log1p)
STANDIN_MATH(sin)
STANDIN_MATH(cos)
STANDIN_MATH(tanh)
extern "C" double pow(double, double) noexcept;
inline float pow(float a, float b) { return __builtin_powf(a, b); }
extern "C" double fmod(double, double) noexcept;
inline float fmod(float a, float b) { return __builtin_fmodf(a, b); }
extern "C" double fma(double, double, double) noexcept;
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
inline double normcdf(double x) { return 0.5 * __builtin_erfc(x * -0.7071067811865476); }
inline float normcdf(float x) { return float(normcdf(double(x))); }

inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }

namespace standin {

// A kernel's own signature says where each argument lies in the buffer of a launch.
template <class... A>
struct Layout {
    unsigned long offsets[sizeof...(A)] = {}, bytes = 0;

    constexpr Layout() {
        int i = 0;
        ((offsets[i] = (bytes + alignof(A) - 1) / alignof(A) * alignof(A), bytes = offsets[i++] + sizeof(A)), ...);
    }
};

template <int... I>
struct Indices {};

template <auto kernel, class... A, int... I>
constexpr Kernel describe(Indices<I...>, unsigned most_threads) {
    auto run = [](const char* arguments) STANDIN_UNCHECKED {
        constexpr Layout<A...> layout;
        kernel(*(A*)(arguments + layout.offsets[I])...);
        if (unawaited[threadIdx.x]) unawaited[threadIdx.x] = 0, standin_here.misuse("a copy was never awaited");
    };
    return {run, Layout<A...>().bytes, most_threads};
}

template <auto kernel, class... A>
constexpr Kernel describe(void (*)(A...), unsigned most_threads = MAX_THREADS, unsigned = 1) {
    return describe<kernel, A...>(Indices<__integer_pack(int(sizeof...(A)))...>(), most_threads);
}

}  // namespace standin

#define STANDIN_KERNEL(name, ...) \
    STANDIN_EXPORT const standin::Kernel standin_kernel_##name = standin::describe<name>(name, ##__VA_ARGS__);

#include "ptx.h"
