// The twins of ../elementwise.cu, which give the same bits. The host defines the codes of the operators that are here,
// as UNARY and BINARY.

typedef Pack<T, WIDE> Wide;

KERNEL_OF(THREADS, 6) tuned_copy(T* out, const T* x, Walk<2> walk) {
    auto read = [&](Offsets<2> at) { return fetch_along<WIDE>(x, walk, at, 1); };
    walk_packs(walk, read, [&](I64, Offsets<2> at, Wide pack) { write_whole(out + at.of[0], pack); });
}

// Its packs are half as long, so that neither side has gaps between threads, and a thread takes twice as many.
KERNEL_OF(THREADS, 4) tuned_cast(Any out, const T* x, Walk<2> walk) {
    auto read = [&](Offsets<2> at) { return fetch_along<MIXED>(x, walk, at, 1); };
    walk_packs<4>(walk, read, [&](I64, Offsets<2> at, Pack<T, MIXED> pack) {
        switch (out.dtype) {
            case DTYPE_F32: return put_whole((F32*)out.data + at.of[0], pack.unpack());
            case DTYPE_BF16: return put_whole((BF16*)out.data + at.of[0], pack.unpack());
            case DTYPE_F16: return put_whole((F16*)out.data + at.of[0], pack.unpack());
        }
    });
}

KERNEL_OF(THREADS, 6) tuned_fill(T* out, Scalar value, Walk<1> walk) {
    T element;
    store(element, value.as<R>());
    auto read = [&](Offsets<1>) { return Wide::repeated(element); };
    walk_packs(walk, read, [&](I64 i, Offsets<1>, Wide pack) { write_whole(out + i * WIDE, pack); });
}

// Calls `body` with `op` as a constant, so that a pack costs one branch, and not one for each element.
template <int... OPERATORS, class Body> DEVICE void with_constant(I64 op, Body body) {
    (void)((op == OPERATORS && (body(OPERATORS), true)) || ...);
}

KERNEL_OF(THREADS, 6) tuned_unary(I64 op, T* out, const T* x, Walk<1> walk) {
    auto read = [&](Offsets<1> at) { return fetch_along<WIDE>(x, walk, at, 0); };
    walk_packs(walk, read, [&](I64 i, Offsets<1>, Wide pack) {
        Values<WIDE> a = pack.unpack();
        with_constant<UNARY>(op, [&](I64 op) { UNROLLED(j, WIDE) a[j] = apply(op, a[j]); });
        put_whole(out + i * WIDE, a);
    });
}

// It takes no comparison. Without `b`, the right side is the scalar.
KERNEL_OF(THREADS, 4) tuned_binary(I64 op, I64, T* out, const T* a, const T* b, Scalar scalar, Walk<2> walk) {
    auto read = [&](Offsets<2> at) {
        return Several<Wide, 2>{fetch_along<WIDE>(a, walk, at, 0), b ? fetch_along<WIDE>(b, walk, at, 1) : Wide{}};
    };
    walk_packs(walk, read, [&](I64 i, Offsets<2>, Several<Wide, 2> packs) {
        Values<WIDE> x = packs.of[0].unpack(), y = packs.of[1].unpack();
        if (!b) UNROLLED(j, WIDE) y[j] = scalar.as<R>();
        with_constant<BINARY>(op, [&](I64 op) { UNROLLED(j, WIDE) x[j] = apply(op, x[j], y[j]); });
        put_whole(out + i * WIDE, x);
    });
}

// A copy of matrices whose rows are dense in `out`, and whose columns are in `x`. The walk is over the matrices, whose
// sizes are whole packs. A block for each tile.
KERNEL_OF(THREADS, 6) tuned_transpose(T* out, const T* x, Walk<2> matrices, I64 rows, I64 columns, I64 out_stride,
                                      I64 x_stride) {
    constexpr int TILE = 64, TURNS = TILE * TILE / WIDE / THREADS;
    __shared__ T tile[TILE][TILE + 4 / sizeof(T)];
    I64 matrix = blockIdx.x;
    const I64 left = take_digit(matrix, (columns + TILE - 1) / TILE) * TILE;
    const I64 top = take_digit(matrix, (rows + TILE - 1) / TILE) * TILE;
    const Offsets<2> at = matrices.at(matrix);
    auto line = [](int turn) { return (turn * THREADS + threadIdx.x) * WIDE / TILE; };
    const int along = threadIdx.x * WIDE % TILE;
    Wide packs[TURNS] = {};
    UNROLLED(turn, TURNS) {
        if (left + line(turn) >= columns || top + along >= rows) continue;
        packs[turn] = fetch_whole<WIDE>(x + at.of[1] + (left + line(turn)) * x_stride + top + along);
    }
    UNROLLED(turn, TURNS) UNROLLED(j, WIDE) tile[line(turn)][along + j] = packs[turn].get(j);
    __syncthreads();
    UNROLLED(turn, TURNS) {
        if (top + line(turn) >= rows || left + along >= columns) continue;
        Wide pack = {};
        UNROLLED(j, WIDE) pack.set(j, tile[along + j][line(turn)]);
        write_whole(out + at.of[0] + (top + line(turn)) * out_stride + left + along, pack);
    }
}
