// Tiles of BF16 or F16 in shared memory, and their products on the tensor cores. This follows ../heads.cu.
//
// The host defines HEAD, the widest head that a tile holds, as 64 or 128. A "place" is a byte offset into `shared`.

extern __shared__ __align__(128) U8 shared[];

DEVICE U32 lane() { return threadIdx.x % WARP; }
DEVICE U32 pair_of(F32 first, F32 second) { return ptx::round_pair<IS_BRAIN<T>>(first, second); }

// Waits for the tiles that the whole block has started to fetch.
DEVICE void await_tiles() {
    ptx::await_copies();
    __syncthreads();
}

// 16 by 16 elements over a warp, as four quarters. Of each, a lane has two neighbours in row `lane / 4`.
struct Square { U32 pairs[4]; };

// A block keeps a tile of rows, and steps through the columns that they meet, STEP at a time. Each of its warps has
// STRIPS strips of 16 rows. RESIDENT blocks are to fit on a multiprocessor. The host gives it BYTES of shared memory.
template <int WARPS_, int STRIPS_, int STEP_, int RESIDENT_, U32 BYTES_> struct Shape {
    static constexpr int WARPS = WARPS_, STRIPS = STRIPS_, STEP = STEP_, RESIDENT = RESIDENT_;
    static constexpr U32 BYTES = BYTES_;
    static constexpr int THREADS = WARPS * WARP, ROWS = WARPS * STRIPS * 16;
    // How many rows a thread has a share of.
    static constexpr int OWN = 2 * STRIPS;
    static_assert(STRIPS <= 2 && STEP <= 64 && STEP % 16 == 0);
    static_assert(BYTES + 1024 <= 99 * 1024, "With the static shared memory, it must fit on sm_86, sm_89 and sm_120.");

    static DEVICE U32 strip(int i) { return i * WARPS + (WARPS == 1 ? 0 : threadIdx.x / WARP); }
    static DEVICE int row(int own) { return strip(own / 2) * 16 + own % 2 * 8 + lane() / 4; }
};

// A thread's share of [ROWS, COLUMNS]. Four neighbouring lanes share a row, two columns in every eight each.
template <class S, int COLUMNS> struct Sums {
    F32 of[S::STRIPS][COLUMNS / 2];

    DEVICE F32& at(int own, int i) { return of[own / 2][i / 2 * 4 + own % 2 * 2 + i % 2]; }
    static DEVICE int column(int i) { return i / 2 * 8 + i % 2 + lane() % 4 * 2; }

    // Columns `2 * i` and the next, scaled. A factor of zero gives zeros, whatever the sums hold.
    DEVICE U32 pair(int own, int i, F32 factor) {
        return factor == 0 ? 0 : pair_of(at(own, 2 * i) * factor, at(own, 2 * i + 1) * factor);
    }
};

DEVICE F32 row_max(F32 x) { return x = fmaxf(x, from_lane(x, 1)), fmaxf(x, from_lane(x, 2)); }
DEVICE F32 row_sum(F32 x) { return x += from_lane(x, 1), x + from_lane(x, 2); }

// [ROWS, HEAD], as panels of 64 columns. Each row swaps its chunks of 16 bytes about, to use all banks.
template <int ROWS> struct Tile {
    static constexpr U32 PANEL = ROWS * 128, BYTES = PANEL * HEAD / 64;
    U32 start;

    static DEVICE U32 offset(U32 row, U32 chunk) { return chunk / 8 * PANEL + row * 128 + (chunk ^ row) % 8 * 16; }

    // The square that is `down` and `across` in the tile, of which this lane names a row and a chunk.
    template <bool TRANSPOSE> DEVICE Square square(U32 down, U32 across, U32 row, U32 chunk) const {
        const U32 place = start + across / 4 * PANEL + down * 2048 + (offset(row, chunk) ^ across % 4 * 32);
        Square x;
        ptx::load_matrices<TRANSPOSE>(x.pairs, shared + place);
        return x;
    }
    // Its quarters by columns, or by rows.
    template <bool TRANSPOSE> DEVICE Square by_columns(U32 down, U32 across) const {
        return square<TRANSPOSE>(down, across, lane() % 16, lane() / 16);
    }
    DEVICE Square by_rows(U32 down, U32 across) const {
        return square<false>(down, across, lane() / 16 * 8 + lane() % 8, lane() / 8 % 2);
    }

    // Shares the chunks among a block's threads. Those that are not real lie beyond `rows`.
    template <class S, class Visit> DEVICE void for_chunks(Rows rows, Visit visit) const {
        constexpr int LEAP = S::THREADS / 8;
        static_assert(ROWS % LEAP == 0);
        const int row = threadIdx.x / 8, chunk = threadIdx.x % 8;
        T* data = rows.data + row * rows.stride + chunk * 8;
        UNROLLED(i, ROWS / LEAP) {
            UNROLLED(panel, HEAD / 64) {
                const U32 place = start + offset(row + i * LEAP % 8, chunk) + panel * PANEL + i * LEAP / 8 * 1024;
                const int count = panel * 64 < rows.size - chunk * 8 ? rows.count - row : 0;
                visit(shared + place, data + panel * 64, i * LEAP < count);
            }
            data += LEAP * rows.stride;
        }
    }

    // Starts to copy, and fills the rest with zeros. With no rows, it does nothing.
    template <class S> DEVICE void fetch(Rows from) const {
        if (from.count <= 0) return;
        for_chunks<S>(from, [](U8* chunk, T* data, bool real) { ptx::start_copy<16>(chunk, data, real); });
    }

    // Writes out sums, each row with its factor. They go through this tile, to leave in whole chunks.
    template <class S, class Factor> DEVICE void send(Rows to, Sums<S, HEAD>& sums, Factor factor_of) const {
        __syncthreads();
        UNROLLED(own, S::OWN) {
            const U32 row = offset(S::row(own), 0) + lane() % 4 * 4;
            const F32 factor = factor_of(own);
            UNROLLED(i, HEAD / 8) {
                *(U32*)(shared + start + (row ^ i % 8 * 16) + i / 8 * PANEL) = sums.pair(own, i, factor);
            }
        }
        __syncthreads();
        for_chunks<S>(to, [](U8* chunk, T* data, bool real) {
            if (real) write_whole(data, fetch_whole<WIDE>((const T*)chunk));
        });
    }
};

// The product of each row of `a` with each row of `b`.
template <class S> DEVICE Sums<S, S::STEP> multiply(Tile<S::ROWS> a, Tile<S::STEP> b) {
    Sums<S, S::STEP> sums = {};
    UNROLLED(k, HEAD / 16) {
        Square left[S::STRIPS];
        UNROLLED(m, S::STRIPS) left[m] = a.template by_columns<false>(S::strip(m), k);
        UNROLLED(n, S::STEP / 16) {
            const Square right = b.by_rows(n, k);
            UNROLLED(m, S::STRIPS) UNROLLED(i, 2) {
                ptx::mma<IS_BRAIN<T>>(
                    sums.of[m] + 8 * n + 4 * i, left[m].pairs, right.pairs[2 * i], right.pairs[2 * i + 1]);
            }
        }
    }
    return sums;
}

// Adds the rows of `b`, weighted. The weights are rounded, and lie in registers just as a left side must.
template <class S> DEVICE void mix(Sums<S, HEAD>& sums, const Sums<S, S::STEP>& weights, Tile<S::STEP> b) {
    Square left[S::STEP / 16][S::STRIPS];
    UNROLLED(m, S::STRIPS) UNROLLED(i, S::STEP / 4) {
        left[i / 4][m].pairs[i % 4] = pair_of(weights.of[m][2 * i], weights.of[m][2 * i + 1]);
    }
    UNROLLED(k, S::STEP / 16) UNROLLED(n, HEAD / 16) {
        const Square right = b.template by_columns<true>(k, n);
        UNROLLED(m, S::STRIPS) UNROLLED(i, 2) {
            ptx::mma<IS_BRAIN<T>>(
                sums.of[m] + 8 * n + 4 * i, left[k][m].pairs, right.pairs[2 * i], right.pairs[2 * i + 1]);
        }
    }
}

// Shared memory: KEPT tiles of rows, two stages with two tiles of columns each, and EXTRA bytes. One stage is fetched
// while the other is multiplied.
template <class S, int KEPT, U32 EXTRA> struct Layout {
    static constexpr U32 STAGED = KEPT * Tile<S::ROWS>::BYTES, REST = STAGED + 4 * Tile<S::STEP>::BYTES;
    static_assert(REST + EXTRA == S::BYTES, "The host has miscounted shared memory.");

    static DEVICE Tile<S::ROWS> kept(int i) { return {i * Tile<S::ROWS>::BYTES}; }
    static DEVICE Tile<S::STEP> staged(int stage, int i) { return {STAGED + (2 * stage + i) * Tile<S::STEP>::BYTES}; }
    static DEVICE void fetch(int stage, Rows a, Rows b) {
        staged(stage, 0).template fetch<S>(a), staged(stage, 1).template fetch<S>(b);
    }
};
