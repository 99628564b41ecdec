// The twins of ../index.cu for ids that name whole rows, as an embedding's and a cache's do. They give the same bits.

typedef Pack<T, WIDE> Wide;

KERNEL_OF(THREADS, 6) tuned_gather(T* out, const T* x, const I64* ids, Walk<2> walk, I64 size, I64 stride,
                                   BadIndex* bad) {
    auto read = [&](Offsets<2> at) {
        const I64 id = ids[at.of[1]];
        return id != -1 && check(id, size, bad) ? fetch_along<WIDE>(x + id * stride, walk, at, 0) : Wide{};
    };
    walk_packs(walk, read, [&](I64 i, Offsets<2>, Wide pack) { write_whole(out + i * WIDE, pack); });
}

KERNEL_OF(THREADS, 6) tuned_scatter(T* out, const I64* ids, const T* src, Walk<3> walk, I64 size, I64 stride,
                                    BadIndex* bad) {
    auto read = [&](Offsets<3> at) { return fetch_along<WIDE>(src, walk, at, 2); };
    walk_packs(walk, read, [&](I64, Offsets<3> at, Wide pack) {
        const I64 id = ids[at.of[1]];
        if (id != -1 && check(id, size, bad)) write_whole(out + at.of[0] + id * stride, pack);
    });
}

// `out[ids[t]] += src[t]` for rows of `len`, which are whole, aligned packs. Atomic additions would land in any order,
// so a hash gives each id to one block, which adds its rows in the order of `t`. It goes through the ids in batches,
// and each warp lists the block's own within one stretch of the batch.
KERNEL_OF(512, 2) tuned_index_add(F32* out, const I64* ids, const T* src, I64 count, I64 len, I64 size, BadIndex* bad) {
    constexpr int BATCH = 8192, DEPTH = 4;
    __shared__ unsigned short listed[BATCH];
    __shared__ int ends[MAX_THREADS / WARP];
    const int warps = blockDim.x / WARP, lane = threadIdx.x % WARP, stretch = BATCH / warps;
    for (; count > 0; ids += BATCH, src += BATCH * len, count -= BATCH) {
        const int first = threadIdx.x / WARP * stretch;
        int end = first;
        _Pragma("unroll 4") for (int t = first + lane; t < first + stretch && t - lane < count; t += WARP) {
            const I64 id = t < count ? ids[t] : -1;
            const bool is_ours = id != -1 && U64(U32(id) * 0x9E3779B9u) * gridDim.x >> 32 == blockIdx.x;
            const U32 ours = __ballot_sync(0xffffffffu, is_ours && check(id, size, bad));
            if (ours >> lane & 1) listed[end + __popc(ours & ((1u << lane) - 1))] = t;
            end += __popc(ours);
        }
        if (lane == 0) ends[threadIdx.x / WARP] = end;
        __syncthreads();
        for (I64 column = threadIdx.x * MIXED; column < len; column += blockDim.x * MIXED) {
            // The sum of one id stays in registers for as long as the id repeats.
            Values<MIXED> sum = {};
            I64 held = -1;
            for (int warp = 0; warp < warps; warp++) {
                for (int at = warp * stretch, last = ends[warp]; at < last; at += DEPTH) {
                    Pack<T, MIXED> terms[DEPTH] = {};
                    UNROLLED(k, DEPTH) {
                        if (at + k < last) terms[k] = fetch_whole<MIXED>(src + listed[at + k] * len + column);
                    }
                    UNROLLED(k, DEPTH) {
                        if (at + k >= last) break;
                        const I64 id = ids[listed[at + k]];
                        if (id != held && held >= 0) put_whole(out + held * len + column, sum);
                        if (id != held) sum = fetch_whole<MIXED>(out + id * len + column).unpack();
                        held = id;
                        UNROLLED(j, MIXED) sum[j] += load(terms[k].get(j));
                    }
                }
            }
            if (held >= 0) put_whole(out + held * len + column, sum);
        }
        __syncthreads();
    }
}
