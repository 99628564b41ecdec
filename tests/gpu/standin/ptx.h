// A twin in C++ of each function in the kernels' ptx.cu, written from the PTX manual. What is
// asynchronous ends as late as it may, so a missing wait gives wrong numbers.
#pragma once

namespace standin {

template <bool BRAIN>
STANDIN_UNCHECKED inline float widen(unsigned short bits) {
    return BRAIN ? __uint_as_float(unsigned(bits) << 16) : float(__builtin_bit_cast(_Float16, bits));
}

template <bool BRAIN>
inline unsigned narrow(float x) {
    unsigned bits = __float_as_uint(x);
    if (x != x) return 0x7fff;
    return BRAIN ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : __builtin_bit_cast(unsigned short, _Float16(x));
}

STANDIN_UNCHECKED inline void check_shared(const void* pointer, unsigned long bytes) {
    unsigned long offset = (const unsigned char*)pointer - standin_here.shared;
    if (offset >= standin_here.regions[SHARED].bytes || offset % bytes) {
        standin_here.misuse("an address in shared memory is out of bounds or misaligned");
    }
}

struct Copy {
    unsigned* to;
    unsigned word;
};
constexpr unsigned MOST_COPIES = 512;
static Copy copies[MAX_THREADS][MOST_COPIES];

}  // namespace standin

namespace ptx {

inline float ex2(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }

template <bool BRAIN>
inline unsigned round_pair(float first, float second) {
    return standin::narrow<BRAIN>(first) | standin::narrow<BRAIN>(second) << 16;
}

template <int WORDS>
STANDIN_UNCHECKED void store_words(void* to, const unsigned (&words)[WORDS]) {
    standin_check(to, sizeof words, sizeof words, true);
    __builtin_memcpy(to, words, sizeof words);
}

inline void prefetch(const void*) {}

// Until it is awaited, the place holds NaNs.
template <int BYTES>
STANDIN_UNCHECKED void start_copy(void* to, const void* from, bool real) {
    unsigned& count = standin::unawaited[threadIdx.x];
    standin::check_shared(to, BYTES);
    if (real) standin_check(const_cast<void*>(from), BYTES, BYTES, false);
    if (count + BYTES / 4 > standin::MOST_COPIES) standin_here.misuse("too many copies are under way");
    for (int i = 0; i < BYTES / 4; i++) {
        standin::copies[threadIdx.x][count++] = {(unsigned*)to + i, real ? ((const unsigned*)from)[i] : 0};
        ((unsigned*)to)[i] = ~0u;
    }
}

STANDIN_UNCHECKED inline void await_copies() {
    unsigned& count = standin::unawaited[threadIdx.x];
    for (unsigned i = 0; i < count; i++) *standin::copies[threadIdx.x][i].to = standin::copies[threadIdx.x][i].word;
    count = 0;
}

template <bool TRANSPOSE>
STANDIN_UNCHECKED __attribute__((noinline)) void load_matrices(unsigned (&pairs)[4], const void* row) {
    struct Row {
        unsigned short of[8];
    } own;
    standin::check_shared(row, 16);
    __builtin_memcpy(&own, row, 16);
    const Row* rows = standin::of_lanes(own);
    const unsigned group = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
    for (int matrix = 0; matrix < 4; matrix++, rows += 8) {
        pairs[matrix] = TRANSPOSE ? rows[column].of[group] | unsigned(rows[column + 1].of[group]) << 16
                                  : rows[group].of[column] | unsigned(rows[group].of[column + 1]) << 16;
    }
}

// With g as `lane / 4` and t as `lane % 4 * 2`, a lane's `a` are the pairs at (g, t), (g + 8, t),
// (g, t + 8) and (g + 8, t + 8); its `b` are those of column g at t and t + 8; and its sums are at
// (g, t), (g, t + 1), (g + 8, t) and (g + 8, t + 1).
template <bool BRAIN>
STANDIN_UNCHECKED __attribute__((noinline)) void mma(float* sums, const unsigned (&a)[4], unsigned b0, unsigned b1) {
    struct Fragments {
        float rows[2][4], column[4];
    } own;
    for (int k = 0; k < 4; k++) {
        for (int half = 0; half < 2; half++) {
            own.rows[half][k] = standin::widen<BRAIN>(a[half + k / 2 * 2] >> k % 2 * 16);
        }
        own.column[k] = standin::widen<BRAIN>((k < 2 ? b0 : b1) >> k % 2 * 16);
    }
    const Fragments* all = standin::of_lanes(own);
    const unsigned group = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
    for (int i = 0; i < 4; i++) {
        float sum = sums[i];
        for (int lane = 0; lane < 4; lane++) {
            const float *left = all[4 * group + lane].rows[i / 2], *right = all[4 * (column + i % 2) + lane].column;
            sum += (left[0] * right[0] + left[1] * right[1]) + (left[2] * right[2] + left[3] * right[3]);
        }
        sums[i] = sum;
    }
}

}  // namespace ptx
