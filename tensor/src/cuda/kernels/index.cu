// Kernels driven by indices. This follows bad_index.cu.

struct Run { I64 start, len, position; };

struct Runs {
    Run each[32];
    I64 count;
};

// Launches after the first bring more runs, and keep what the earlier ones found.
KERNEL locate(I64* out, const I64* ids, I64 count, I64 size, I64 ignores, I64 ignored, Runs runs, I64 first,
              BadIndex* bad) {
    FOR_THREADS(i, count) {
        I64 id = ids[i], position = first ? -1 : out[i];
        if (!(ignores && id == ignored) && check(id, size, bad)) {
            for (int run = 0; run < runs.count; run++) {
                I64 within = id - runs.each[run].start;
                if (within >= 0 && within < runs.each[run].len) position = runs.each[run].position + within;
            }
        }
        out[i] = position;
    }
}

// The walk is over the ids, and over `x` with entry 0 of the indexed dim in the place of each.
KERNEL gather(T* out, const T* x, const I64* ids, Walk<2> walk, I64 size, I64 stride, BadIndex* bad) {
    FOR_THREADS(i, walk.count) {
        Offsets<2> at = walk.at(i);
        I64 id = ids[at.of[1]];
        out[i] = id != -1 && check(id, size, bad) ? x[at.of[0] + id * stride] : T{};
    }
}

// The reverse of `gather`: the walk is over `out` with entry 0 in the place of each, over the ids, and over `src`.
DEVICE void place(T* out, const I64* ids, const T* src, const Walk<3>& walk, I64 size, I64 stride, BadIndex* bad) {
    FOR_THREADS(i, walk.count) {
        Offsets<3> at = walk.at(i);
        I64 id = ids[at.of[1]];
        if (id != -1 && check(id, size, bad)) out[at.of[0] + id * stride] = src[at.of[2]];
    }
}

KERNEL scatter(T* out, const I64* ids, const T* src, Walk<3> walk, I64 size, I64 stride, BadIndex* bad) {
    place(out, ids, src, walk, size, stride, bad);
}

struct Placing {
    T* out;
    const T* src;
    Walk<3> walk;
    I64 size, stride;
};

KERNEL scatter_pair(Placing a, Placing b, const I64* ids, BadIndex* bad) {
    place(a.out, ids, a.src, a.walk, a.size, a.stride, bad);
    place(b.out, ids, b.src, b.walk, b.size, b.stride, bad);
}

// The accumulator dtype of T.
template <class E> struct Sum { typedef E Type; };
template <> struct Sum<BF16> { typedef F32 Type; };
template <> struct Sum<F16> { typedef F32 Type; };

template <class V> DEVICE V plus(V a, V b) { return a + b; }
DEVICE I64 plus(I64 a, I64 b) { return I64(U64(a) + U64(b)); }

// Atomic additions would land in any order, and replicas would drift apart. So each line along the
// indexed dim has `shares` threads, a power of two, and each adds the ids of its own remainder in order.
// The walk is over the first entries of the lines, and `steps` are the strides along them.
KERNEL scatter_add(Sum<T>::Type* out, const I64* ids, const T* src, Walk<3> lines, Offsets<3> steps, I64 count,
                   I64 size, I64 shares, BadIndex* bad) {
    FOR_THREADS(task, lines.count * shares) {
        I64 share = task;
        Offsets<3> at = lines.at(take_digit(share, lines.count));
        for (I64 i = 0; i < count; i++) {
            I64 id = ids[at.of[1] + i * steps.of[1]];
            if ((id & (shares - 1)) != share || id == -1 || !check(id, size, bad)) continue;
            Sum<T>::Type& sum = out[at.of[0] + id * steps.of[0]];
            store(sum, plus(load(sum), load(src[at.of[2] + i * steps.of[2]])));
        }
    }
}
