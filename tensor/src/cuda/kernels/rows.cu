// Fused kernels over the last dim of floats. Most give each row to a block.

// The sum of a row's exponentials, after `shift` is taken from each element.
struct Exponentials { R shift, sum; };

DEVICE Exponentials exponentials(const T* row, I64 len) {
    R largest = -infinity(), sum = 0;
    FOR_LANES(i, len) largest = larger(largest, load(row[i]));
    R shift = shift_for(block_max(largest));
    FOR_LANES(i, len) sum += exp(load(row[i]) - shift);
    return {shift, block_sum(sum)};
}

KERNEL logsumexp(R* out, const T* x, I64 rows, I64 len) {
    FOR_BLOCKS(row, rows) {
        Exponentials all = exponentials(x + row * len, len);
        if (threadIdx.x == 0) out[row] = all.shift + log(all.sum);
    }
}

KERNEL softmax(I64 logarithm, T* out, const T* x, I64 rows, I64 len) {
    FOR_BLOCKS(row, rows) {
        Exponentials all = exponentials(x + row * len, len);
        all.sum += all.sum - all.sum;  // Beside an infinity no element has a share.
        R log_sum = log(all.sum);
        FOR_LANES(i, len) {
            R shifted = load(x[row * len + i]) - all.shift;
            store(out[row * len + i], logarithm ? shifted - log_sum : exp(shifted) / all.sum);
        }
    }
}

KERNEL cross_entropy_grad(T* out, const T* logits, const R* lse, const I64* target, const R* scale, I64 rows,
                          I64 len, F64 on_target, F64 everywhere) {
    FOR_THREADS(i, rows * len) {
        I64 row = i, column = take_digit(row, len);
        R hit = column == target[row] ? R(on_target) : R(0);
        store(out[i], scale[row] * (exp(load(logits[i]) - lse[row]) - hit - R(everywhere)));
    }
}

// What brings a row to a mean square of 1, and if it is centred, to a mean of 0.
struct Moments {
    R mean, scale;

    DEVICE R standardize(T x) const { return (load(x) - mean) * scale; }
};

DEVICE Moments moments_of(const T* row, I64 len, R eps, bool center) {
    R mean = 0, squares = 0;
    if (center) {
        FOR_LANES(i, len) mean += load(row[i]);
        mean = block_sum(mean) / R(len);
    }
    FOR_LANES(i, len) {
        R deviation = load(row[i]) - mean;
        squares += deviation * deviation;
    }
    return {mean, 1 / sqrt(block_sum(squares) / R(len) + eps)};
}

// With a `residual`, that is first added to `x`, which gives `sum`.
KERNEL normalize(T* out, const T* x, const T* weight, const T* bias, T* sum, const T* residual, I64 rows, I64 len,
                 F64 eps, I64 center) {
    FOR_BLOCKS(row, rows) {
        if (residual) FOR_LANES(i, len) store(sum[row * len + i], load(x[row * len + i]) + load(residual[row * len + i]));
        const T* input = (residual ? sum : x) + row * len;
        Moments moments = moments_of(input, len, R(eps), center);
        FOR_LANES(i, len) {
            R scaled = moments.standardize(input[i]) * load(weight[i]);
            store(out[row * len + i], bias ? scaled + load(bias[i]) : scaled);
        }
    }
}

// Also keeps each row's moments, for the weight's gradient.
KERNEL normalize_grad(T* dx, Moments* kept, const T* x, const T* weight, const T* grad, I64 rows, I64 len, F64 eps,
                      I64 center) {
    FOR_BLOCKS(row, rows) {
        const I64 first = row * len;
        Moments moments = moments_of(x + first, len, R(eps), center);
        if (threadIdx.x == 0) kept[row] = moments;
        R along = 0, mean = 0;
        FOR_LANES(i, len) {
            R slope = load(grad[first + i]) * load(weight[i]);
            along += slope * moments.standardize(x[first + i]);
            mean += slope;
        }
        along = block_sum(along) / R(len);
        mean = center ? block_sum(mean) / R(len) : R(0);
        FOR_LANES(i, len) {
            R slope = load(grad[first + i]) * load(weight[i]);
            store(dx[first + i], (slope - mean - moments.standardize(x[first + i]) * along) * moments.scale);
        }
    }
}

// Sums each `segment` rows into one row of `partial`.
KERNEL normalize_weight_grad(R* partial, const Moments* moments, const T* x, const T* grad, I64 rows, I64 len,
                             I64 segment) {
    FOR_THREADS(task, (rows + segment - 1) / segment * len) {
        I64 slab = task, column = take_digit(slab, len);
        R sum = 0;
        for (I64 row = slab * segment; row < lesser(rows, (slab + 1) * segment); row++) {
            sum += load(grad[row * len + column]) * moments[row].standardize(x[row * len + column]);
        }
        partial[task] = sum;
    }
}

// A thread for each pair. The walk is over the first halves of the rows of `out` and `x`, and over the tables.
DEVICE void turn(T* out, const T* x, const R* cosines, const R* sines, const Walk<3>& walk, I64 half, I64 inverse) {
    FOR_THREADS(i, walk.count) {
        const Offsets<3> at = walk.at(i);
        const R a = load(x[at.of[1]]), b = load(x[at.of[1] + half]);
        const R c = cosines[at.of[2]], s = inverse ? -sines[at.of[2]] : sines[at.of[2]];
        store(out[at.of[0]], a * c - b * s);
        store(out[at.of[0] + half], b * c + a * s);
    }
}

KERNEL rope(T* out, const T* x, const R* cosines, const R* sines, Walk<3> walk, I64 half, I64 inverse) {
    turn(out, x, cosines, sines, walk, half, inverse);
}

KERNEL rope_pair(T* out, const T* x, Walk<3> walk, T* second, const T* y, Walk<3> second_walk, const R* cosines,
                 const R* sines, I64 half, I64 inverse) {
    turn(out, x, cosines, sines, walk, half, inverse);
    turn(second, y, cosines, sines, second_walk, half, inverse);
}

// `FEW_ROWS` and `MOST_SIBLINGS` of kernel.rs.
constexpr int FEW_ROWS = 4, MOST_SIBLINGS = 4;

// The transpose of a right-hand side, with `n` rows, and where its product goes.
struct Sibling {
    void* out;
    const T* weight;
    I64 n;
};

struct Siblings { Sibling each[MOST_SIBLINGS]; };

// A warp for each of the `columns` of all results, so each weight is read once, in order. An address decides only
// whether neighbours move together, and never the order of the sums.
KERNEL_OF(256, 2) sibling_products(I64 dtype, Siblings all, const T* a, I64 m, I64 k, I64 columns) {
    constexpr int N = 16 / sizeof(T);
    FOR_THREADS(task, columns * WARP) {
        I64 column = task / WARP;
        Sibling own = all.each[0];
        UNROLLED(i, MOST_SIBLINGS - 1) if (column >= own.n) column -= own.n, own = all.each[i + 1];
        const T* weight = own.weight + column * k;
        const I64 first = task % WARP * N;
        R sums[FEW_ROWS] = {};
        if (k % N == 0 && (U64(weight) | U64(a)) % 16 == 0) {
            _Pragma("unroll 4") for (I64 at = first; at < k; at += WARP * N) {
                const Lanes<T, N> w = *(const Lanes<T, N>*)(weight + at);
                UNROLLED(row, FEW_ROWS) if (row < m) {
                    const Lanes<T, N> x = *(const Lanes<T, N>*)(a + row * k + at);
                    UNROLLED(j, N) sums[row] += load(x.of[j]) * load(w.of[j]);
                }
            }
        } else {
            for (I64 at = first; at < k; at += WARP * N) {
                for (I64 i = at; i < lesser(k, at + N); i++) {
                    UNROLLED(row, FEW_ROWS) if (row < m) sums[row] += load(a[row * k + i]) * load(weight[i]);
                }
            }
        }
        UNROLLED(row, FEW_ROWS) if (row < m) {
            for (int distance = WARP / 2; distance > 0; distance /= 2) sums[row] += from_lane(sums[row], distance);
            if (first == 0) Any{dtype, own.out}.set(row * own.n + column, sums[row]);
        }
    }
}
