// Moving neighbouring elements together, as "packs" of up to 16 bytes. Elements are F32, BF16 or F16.
//
// Which thread gets which element depends on the shape alone. An address decides only whether a pack moves whole or
// piece by piece, so it changes the speed and never the bits.

constexpr int WIDE = 16 / sizeof(T);
// Where tensors of T and of F32 meet, the wider type sets the number of elements.
constexpr int MIXED = 4;
constexpr int THREADS = 256;
constexpr F32 LOG2_E = 1.4426950408889634f;

#define ROLLED _Pragma("unroll 1")

template <class E> constexpr bool IS_BRAIN = false;
template <> constexpr bool IS_BRAIN<BF16> = true;

// N neighbours, as arithmetic has them.
template <int N> struct Values {
    F32 of[N];

    DEVICE F32& operator[](int j) { return of[j]; }
};

DEVICE U32 bits_of(F32 x) { return __float_as_uint(x); }
template <class E> DEVICE U32 bits_of(E x) { return x.bits; }

// N neighbours, as memory has them. It holds words, or the compiler would give each element a register, and wait for
// loads in order to fill it.
template <class E, int N> struct alignas(sizeof(E) * N < 16 ? sizeof(E) * N : 16) Pack {
    static constexpr int EACH = 4 / sizeof(E), WORDS = N / EACH;
    U32 words[WORDS];

    DEVICE E get(int j) const {
        if constexpr (EACH == 1) return __uint_as_float(words[j]);
        else return E{(unsigned short)(words[j / 2] >> j % 2 * 16)};
    }
    // The element must have been zero.
    DEVICE void set(int j, E x) { words[j / EACH] |= bits_of(x) << j % EACH * 16; }

    DEVICE Values<N> unpack() const {
        Values<N> all;
        UNROLLED(j, N) all[j] = load(get(j));
        return all;
    }

    static DEVICE Pack rounded(Values<N> values) {
        Pack pack;
        UNROLLED(i, WORDS) {
            if constexpr (EACH == 1) pack.words[i] = bits_of(values[i]);
            else pack.words[i] = ptx::round_pair<IS_BRAIN<E>>(values[2 * i], values[2 * i + 1]);
        }
        return pack;
    }

    static DEVICE Pack repeated(E x) {
        Pack pack = {};
        UNROLLED(j, N) pack.set(j, x);
        return pack;
    }
};

template <int N, class E> DEVICE bool is_aligned(const E* at) { return U64(at) % alignof(Pack<E, N>) == 0; }
template <int N, class E> DEVICE Pack<E, N> fetch_whole(const E* from) { return *(const Pack<E, N>*)from; }

template <int N, class E> DEVICE void write_whole(E* to, Pack<E, N> pack) { ptx::store_words(to, pack.words); }
template <int N, class E> DEVICE void put_whole(E* to, Values<N> x) { write_whole(to, Pack<E, N>::rounded(x)); }

// In these two, the address may be any, and only the first `left` elements exist. The others read as zero.
template <int N, class E> DEVICE Pack<E, N> fetch(const E* from, I64 left) {
    if ((left >= N) & is_aligned<N>(from)) return fetch_whole<N>(from);
    Pack<E, N> pack = {};
    UNROLLED(j, N) if (j < left) pack.set(j, from[j]);
    return pack;
}

template <int N, class E> DEVICE void put(E* to, Values<N> values, I64 left) {
    const Pack<E, N> pack = Pack<E, N>::rounded(values);
    if ((left >= N) & is_aligned<N>(to)) return write_whole(to, pack);
    UNROLLED(j, N) if (j < left) to[j] = pack.get(j);
}

template <class P, int COUNT> struct Several { P of[COUNT]; };

// A block calls `use(i, left, the N values of each source from i on)` over 0..count. A thread has DEPTH loads of each
// source under way before it uses the first.
template <int N, int DEPTH, class Use, class... E> DEVICE void sweep(I64 count, Use use, const E*... from) {
    const int step = blockDim.x * N;
    // Up to here, all of a thread's DEPTH packs move whole.
    const I64 last = (is_aligned<N>(from) & ...) ? count - (DEPTH - 1) * step - N : -1;
    ROLLED for (I64 i = threadIdx.x * N; i < count; i += step * DEPTH) {
        auto read = [&](auto* source) {
            Several<decltype(fetch_whole<N>(source)), DEPTH> packs;
            UNROLLED(k, DEPTH) packs.of[k] = fetch_whole<N>(source + i + k * step);
            return packs;
        };
        if (i <= last) {
            [&](auto... packs) { UNROLLED(k, DEPTH) use(i + k * step, N, packs.of[k].unpack()...); }(read(from)...);
            continue;
        }
        ROLLED for (I64 at = i; at < lesser(count, i + DEPTH * step); at += step) {
            [&](auto... packs) { use(at, count - at, packs.unpack()...); }(fetch<N>(from + at, count - at)...);
        }
    }
}

// Calls `use(i, offsets, read(offsets))` for each step of a walk that the host has put in whole, aligned packs. The
// grid has a thread for every DEPTH of them, which reads them all before it uses the first.
template <int DEPTH = 2, int M, class Read, class Use>
DEVICE void walk_packs(const Walk<M>& walk, Read read, Use use) {
    const I64 first = I64(blockIdx.x) * (THREADS * DEPTH) + threadIdx.x;
    Offsets<M> at[DEPTH];
    decltype(read(at[0])) packs[DEPTH];
    if (first >= walk.count) return;
    // A pack past the end is the last one again, which spares the loads a branch.
    UNROLLED(k, DEPTH) at[k] = walk.at(lesser(first + k * THREADS, walk.count - 1));
    UNROLLED(k, DEPTH) packs[k] = read(at[k]);
    UNROLLED(k, DEPTH) if (first + k * THREADS < walk.count) use(first + k * THREADS, at[k], packs[k]);
}

// The pack of `data`, which is tensor `i` of a walk. Along the innermost dim, it may repeat one element.
template <int N, class E, int M>
DEVICE Pack<E, N> fetch_along(const E* data, const Walk<M>& walk, Offsets<M> at, int i) {
    return walk.strides[0][i] ? fetch_whole<N>(data + at.of[i]) : Pack<E, N>::repeated(data[at.of[i]]);
}
