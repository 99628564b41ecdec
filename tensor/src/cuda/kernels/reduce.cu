// Reductions, running sums and ranking, all of contiguous tensors.

// Folds [outer, n, inner] into [outer, segments, inner].
struct Folding {
    I64 op;
    Scalar identity;
    I64 outer, n, inner, segment;

    DEVICE I64 segments() const { return (n + segment - 1) / segment; }
    DEVICE W add(W total, T x) const { return fold(op, total, W(load(x))); }
};

// For `inner` of 1: a block for each segment.
KERNEL fold_rows(Any out, const T* x, Folding how) {
    const I64 op = how.op, segments = how.segments();
    FOR_BLOCKS(task, how.outer * segments) {
        I64 row = task, start = take_digit(row, segments) * how.segment;
        W total = how.identity.as<W>();
        FOR_LANES(i, lesser(how.segment, how.n - start)) total = how.add(total, x[row * how.n + start + i]);
        total = across_block(total, [op](W a, W b) { return fold(op, a, b); });
        if (threadIdx.x == 0) out.set(task, total);
    }
}

// A thread for each column of each segment.
KERNEL fold_columns(Any out, const T* x, Folding how) {
    const I64 segments = how.segments();
    FOR_THREADS(task, how.outer * segments * how.inner) {
        I64 slab = task, column = take_digit(slab, how.inner), start = take_digit(slab, segments) * how.segment;
        W total = how.identity.as<W>();
        for (I64 i = start; i < lesser(start + how.segment, how.n); i++) {
            total = how.add(total, x[(slab * how.n + i) * how.inner + column]);
        }
        out.set(task, total);
    }
}

DEVICE F64 plus(F64 a, F64 b) { return a + b; }
DEVICE I64 plus(I64 a, I64 b) { return I64(U64(a) + U64(b)); }

// Each thread sums its own stretch of the row, then goes over it again from the sum of those before.
KERNEL cumsum(T* out, const T* x, I64 rows, I64 len, I64 reverse) {
    __shared__ W sums[MAX_THREADS];
    const I64 stretch = (len + blockDim.x - 1) / blockDim.x;
    const I64 start = lesser(threadIdx.x * stretch, len), end = lesser(start + stretch, len);
    const I64 step = reverse ? -1 : 1;
    FOR_BLOCKS(row, rows) {
        const I64 first = row * len + (reverse ? len - 1 : 0);
        W total = 0;
        for (I64 i = start; i < end; i++) total = plus(total, W(load(x[first + i * step])));
        sums[threadIdx.x] = total;
        __syncthreads();
        total = 0;
        for (unsigned before = 0; before < threadIdx.x && start < end; before++) total = plus(total, sums[before]);
        __syncthreads();
        for (I64 i = start; i < end; i++) {
            total = plus(total, W(load(x[first + i * step])));
            store(out[first + i * step], total);
        }
    }
}

// An entry's place in the order that was asked for: lower keys first, and then lower indices.
struct Rank { I64 key, index; };

DEVICE bool precedes(Rank a, Rank b) { return a.key < b.key || (a.key == b.key && a.index < b.index); }
DEVICE Rank from_lane(Rank x, int distance) { return {from_lane(x.key, distance), from_lane(x.index, distance)}; }

DEVICE I64 key_of(I64 x, bool largest, bool) { return largest ? ~x : x; }

// An integer that orders as the float does, with both zeros equal.
DEVICE I64 key_of(F64 x, bool largest, bool nan_first) {
    if (x != x) return nan_first ? I64_MIN : I64_MAX;
    I64 bits = x == 0 ? 0 : __double_as_longlong(x);
    return key_of(bits < 0 ? bits ^ I64_MAX : bits, largest, nan_first);
}

DEVICE Rank rank_of(const T* row, I64 index, bool largest, bool nan_first) {
    return {key_of(W(load(row[index])), largest, nan_first), index};
}

// Each pass finds the best entry after the last one picked.
KERNEL pick(I64* indices, const T* x, I64 rows, I64 len, I64 largest, I64 k) {
    FOR_BLOCKS(row, rows) {
        Rank last = {I64_MIN, -1};
        for (I64 place = 0; place < k; place++) {
            Rank best = {I64_MAX, I64_MAX};
            FOR_LANES(i, len) {
                Rank rank = rank_of(x + row * len, i, largest, largest || k == 1);
                if (precedes(last, rank) && precedes(rank, best)) best = rank;
            }
            last = across_block(best, [](Rank a, Rank b) { return precedes(a, b) ? a : b; });
            if (threadIdx.x == 0) indices[row * k + place] = last.index;
        }
    }
}

// One step of a sorting network: puts the entries at places `i` and `i ^ mask` in order. A place past
// the row's end counts as last, so it never moves. A mask of 0 lists the entries as they lie.
KERNEL exchange(I64* order, const T* x, I64 rows, I64 len, I64 largest, I64 mask) {
    FOR_THREADS(task, rows * len) {
        I64 row = task, i = take_digit(row, len), j = i ^ mask;
        I64* places = order + row * len;
        if (mask == 0) places[i] = i;
        if (j <= i || j >= len) continue;
        Rank a = rank_of(x + row * len, places[i], largest, largest);
        Rank b = rank_of(x + row * len, places[j], largest, largest);
        if (precedes(b, a)) {
            places[i] = b.index;
            places[j] = a.index;
        }
    }
}
