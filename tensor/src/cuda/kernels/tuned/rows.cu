// The twins of ../rows.cu. Most give each row to a block, and find it in the cache after their first pass.

// Approximate only where the operands have half precision.
DEVICE F32 quick_exp(F32 x) { return sizeof(T) == 2 ? ptx::ex2(x * LOG2_E) : exp(x); }

struct Two { F32 a, b; };

// Both sums over the block, with one barrier. Successive calls must be given the same `turn`.
DEVICE Two block_sums(Two x, bool& turn) {
    __shared__ Two of_warps[2][WARP];
    auto across_warp = [&] {
        for (int d = WARP / 2; d > 0; d /= 2) x = {x.a + from_lane(x.a, d), x.b + from_lane(x.b, d)};
    };
    across_warp();
    turn = !turn;
    if (threadIdx.x % WARP == 0) of_warps[turn][threadIdx.x / WARP] = x;
    __syncthreads();
    x = threadIdx.x % WARP < blockDim.x / WARP ? of_warps[turn][threadIdx.x % WARP] : Two{};
    across_warp();
    return x;
}

// The sum of a row's exponentials, after `shift` is taken from each element.
struct Exponentials { F32 shift, sum; };

// In one pass. The shift is always finite, so that infinities are never subtracted from each other.
DEVICE Exponentials exponentials(const T* row, I64 len) {
    constexpr F32 HIGHEST = 3.4028234663852886e38f;
    F32 shift = -HIGHEST, sum = 0;
    sweep<WIDE, 4>(len, [&](I64, I64 left, Values<WIDE> a) {
        if (left < WIDE) UNROLLED(j, WIDE) if (j >= left) a[j] = -infinity();
        F32 top = shift, terms = 0;
        UNROLLED(j, WIDE) top = fmaxf(top, a[j]);
        top = top < HIGHEST ? top : HIGHEST;
        UNROLLED(j, WIDE) terms += quick_exp(a[j] - top);
        sum = sum * quick_exp(shift - top) + terms;
        shift = top;
    }, row);
    const F32 top = block_max(shift);
    return {top, block_sum(sum * exp(shift - top))};
}

KERNEL_OF(THREADS, 4) tuned_logsumexp(F32* out, const T* x, I64 rows, I64 len) {
    FOR_BLOCKS(row, rows) {
        const Exponentials all = exponentials(x + row * len, len);
        if (threadIdx.x == 0) out[row] = all.shift + log(all.sum);
    }
}

KERNEL_OF(THREADS, 4) tuned_softmax(I64 logarithm, T* out, const T* x, I64 rows, I64 len) {
    FOR_BLOCKS(row, rows) {
        const Exponentials all = exponentials(x + row * len, len);
        const F32 sum = all.sum + (all.sum - all.sum);  // Beside an infinity no element has a share.
        const F32 log_sum = log(sum), share = 1 / sum;
        sweep<WIDE, 2>(len, [&](I64 i, I64 left, Values<WIDE> a) {
            UNROLLED(j, WIDE) a[j] = logarithm ? a[j] - all.shift - log_sum : quick_exp(a[j] - all.shift) * share;
            put(out + row * len + i, a, left);
        }, x + row * len);
    }
}

// A block for each `segment` elements of each row, which are whole packs.
KERNEL_OF(THREADS, 4) tuned_cross_entropy_grad(T* out, const T* logits, const F32* lse, const I64* target,
                                               const F32* scale, I64 rows, I64 len, F64 on_target, F64 everywhere,
                                               I64 segment) {
    const I64 segments = (len + segment - 1) / segment;
    const F32 on = on_target, all = everywhere;
    FOR_BLOCKS(task, rows * segments) {
        I64 row = task, start = take_digit(row, segments) * segment;
        const F32 shift = lse[row], factor = scale[row];
        const U64 wanted = target[row];
        auto over = [&](I64 start, I64 end) {
            sweep<WIDE, 2>(end - start, [&](I64 i, I64 left, Values<WIDE> a) {
                const int hit = wanted - (start + i) < WIDE ? int(wanted - (start + i)) : -1;
                UNROLLED(j, WIDE) a[j] = factor * (quick_exp(a[j] - shift) - (j == hit ? on : 0) - all);
                put(out + row * len + start + i, a, left);
            }, logits + row * len + start);
        };
        // Nothing is summed here, so the packs can begin where the address suits, even in rows of odd length.
        const I64 head = lesser(len, -U64(out + row * len) % 16 / sizeof(T));
        over(start + head, lesser(len, start + head + segment));
        if (start == 0) over(0, head);
    }
}

KERNEL_OF(THREADS, 4) tuned_normalize(T* out, const T* x, const T* weight, const T* bias, T* sum,
                                      const T* residual, I64 rows, I64 len, F64 eps, I64 center) {
    bool turn = false;
    FOR_BLOCKS(row, rows) {
        const T* input = (residual ? sum : x) + row * len;
        if (residual) {
            sweep<WIDE, 1>(len, [&](I64 i, I64 left, Values<WIDE> a, Values<WIDE> b) {
                UNROLLED(j, WIDE) a[j] += b[j];
                put(sum + row * len + i, a, left);
            }, x + row * len, residual + row * len);
            __syncthreads();
        }
        F32 total = 0, mean = 0;
        sweep<WIDE, 2>(len, [&](I64, I64, Values<WIDE> a) {
            UNROLLED(j, WIDE) total += center ? a[j] : a[j] * a[j];
        }, input);
        if (center) {
            mean = block_sums({total}, turn).a / F32(len), total = 0;
            sweep<WIDE, 1>(len, [&](I64, I64 left, Values<WIDE> a) {
                UNROLLED(j, WIDE) if (j < left) total += (a[j] - mean) * (a[j] - mean);
            }, input);
        }
        const F32 scale = 1 / sqrt(block_sums({total}, turn).a / F32(len) + F32(eps));
        sweep<WIDE, 2>(len, [&](I64 i, I64 left, Values<WIDE> a, Values<WIDE> w) {
            UNROLLED(j, WIDE) a[j] = (a[j] - mean) * scale * w[j];
            if (bias) {
                w = fetch<WIDE>(bias + i, left).unpack();
                UNROLLED(j, WIDE) a[j] += w[j];
            }
            put(out + row * len + i, a, left);
        }, input, weight);
    }
}

// Both gradients in one pass, for rows of whole packs, at most one for each thread. A thread keeps its columns through
// all its block's rows, and leaves their part of the weight's gradient in `partial`, which is [blocks, len].
KERNEL tuned_normalize_grad(T* dx, F32* partial, const T* x, const T* weight, const T* grad, I64 rows, I64 len, F64 eps,
                            I64 center) {
    const int column = threadIdx.x * WIDE, left = column < len ? WIDE : 0;
    const F32 per_column = 1 / F32(len), epsilon = eps;
    const Pack<T, WIDE> w = fetch<WIDE>(weight + column, left);
    Values<WIDE> dweight = {};
    bool turn = false;
    ROLLED FOR_BLOCKS(row, rows) {
        const I64 at = row * len + column, next = at + gridDim.x * len;
        if (left && row + gridDim.x < rows) ptx::prefetch(x + next), ptx::prefetch(grad + next);
        const Pack<T, WIDE> these = fetch<WIDE>(x + at, left), grads = fetch<WIDE>(grad + at, left);
        Values<WIDE> a = these.unpack(), g = grads.unpack();
        // The means over the row of two functions of an element and of its slope.
        auto means = [&](auto terms) {
            Two sums = {};
            UNROLLED(j, WIDE) {
                const Two term = terms(a[j], g[j] * load(w.get(j)));
                sums = {sums.a + term.a, sums.b + term.b};
            }
            sums = block_sums(left ? sums : Two{}, turn);
            return Two{sums.a * per_column, sums.b * per_column};
        };
        const Two mean = center ? means([](F32 a, F32 slope) { return Two{a, slope}; }) : Two{};
        UNROLLED(j, WIDE) a[j] -= mean.a;
        const Two second = means([](F32 a, F32 slope) { return Two{a * a, a * slope}; });
        const F32 scale = 1 / sqrt(second.a + epsilon), along = second.b * scale;
        UNROLLED(j, WIDE) {
            const F32 standard = a[j] * scale;
            dweight[j] += g[j] * standard;
            a[j] = (g[j] * load(w.get(j)) - mean.b - standard * along) * scale;
        }
        if (left) put_whole(dx + at, a);
    }
    if (left) *(Pack<F32, WIDE>*)(partial + blockIdx.x * len + column) = Pack<F32, WIDE>::rounded(dweight);
}

// Sums the rows that `tuned_normalize_grad` left. A block for each strip of 32 columns.
KERNEL tuned_normalize_weight_grad(T* dweight, const F32* partial, I64 rows, I64 len) {
    constexpr int STRIP = 32, LANES = STRIP / MIXED;
    __shared__ F32 of_warps[MAX_THREADS / WARP][STRIP];
    const int edge = blockIdx.x * STRIP, within = threadIdx.x % LANES * MIXED;
    Values<MIXED> sums = {};
    _Pragma("unroll 4") for (int row = threadIdx.x / LANES; row < rows; row += blockDim.x / LANES) {
        const Pack<F32, MIXED> terms = fetch_whole<MIXED>(partial + row * len + lesser(edge + within, len - MIXED));
        UNROLLED(j, MIXED) sums[j] += terms.get(j);
    }
    UNROLLED(j, MIXED) {
        for (int distance = LANES; distance < WARP; distance *= 2) sums[j] += from_lane(sums[j], distance);
        if (threadIdx.x % WARP < LANES) of_warps[threadIdx.x / WARP][within + j] = sums[j];
    }
    __syncthreads();
    if (threadIdx.x >= lesser(STRIP, len - edge)) return;
    F32 total = 0;
    for (U32 warp = 0; warp < blockDim.x / WARP; warp++) total += of_warps[warp][threadIdx.x];
    store(dweight[edge + threadIdx.x], total);
}

// It gives the bits of its twin. A thread takes one pack from each half of a row.
KERNEL_OF(THREADS, 4) tuned_rope(T* out, const T* x, const F32* cosines, const F32* sines, Walk<3> walk, I64 half,
                                 I64 inverse) {
    auto read = [&](Offsets<3> at) {
        return Several<Pack<T, WIDE>, 2>{fetch_whole<WIDE>(x + at.of[1]), fetch_whole<WIDE>(x + at.of[1] + half)};
    };
    walk_packs<1>(walk, read, [&](I64, Offsets<3> at, auto packs) {
        Values<WIDE> c = fetch_whole<WIDE>(cosines + at.of[2]).unpack();
        Values<WIDE> s = fetch_whole<WIDE>(sines + at.of[2]).unpack();
        Values<WIDE> a = packs.of[0].unpack(), b = packs.of[1].unpack();
        UNROLLED(j, WIDE) {
            const F32 sine = inverse ? -s[j] : s[j], turned = a[j] * c[j] - b[j] * sine;
            b[j] = b[j] * c[j] + a[j] * sine;
            a[j] = turned;
        }
        put_whole(out + at.of[0], a);
        put_whole(out + at.of[0] + half, b);
    });
}
