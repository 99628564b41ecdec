// Flash attention: the twins of ../attention.cu for BF16 and F16. This follows tiles.cu.
//
// The host defines each kernel's `Shape`, and makes sure that the scale is above zero, that the size of a head is a
// multiple of 8, and that each row starts on a multiple of 16 bytes. Every element of a result is written by one
// thread, so nothing needs zeroing and no sum depends on timing. The price is seven products in backward, where atomics
// need five.

constexpr F32 LN_2 = 0.6931471805599453f;

// Softmaxes are taken in powers of two.
DEVICE F32 scale_in_bits(const Problem& p) { return F32(p.scale) * LOG2_E; }

// What a block works on. Bands of heads go through their tiles together, to share the cache.
struct Task { int entry, head, tile; };
DEVICE Task find_task(U32 batch, U32 heads, U32 tiles) {
    constexpr U32 BAND = 16;
    const U32 before = blockIdx.x / (BAND * tiles) * BAND, rest = blockIdx.x - before * tiles;
    const U32 width = least(BAND, batch * heads - before), pair = before + rest % width;
    return {int(pair / heads), int(pair % heads), int(rest / width)};
}

// Shared memory for a block whose rows are queries.
template <class S, int KEPT> using QueryLayout = Layout<S, KEPT, S::ROWS * sizeof(Range)>;

// The keys that each of such a block's rows sees.
template <class S> struct Mask {
    Range* of_rows;
    Span span;

    template <class Find> DEVICE Mask(U32 place, Find find) : of_rows((Range*)(shared + place)) {
        const Range seen = find(threadIdx.x % S::ROWS);
        if (threadIdx.x < S::ROWS) of_rows[threadIdx.x] = seen;
        // Its barriers also make the ranges visible.
        span = Problem::span_of_queries(seen);
    }

    // A bit for each of this thread's columns that lie below `end`.
    static DEVICE U32 below(int end) {
        const int reach = least(most(end - int(lane() % 4 * 2), 0), S::STEP);
        return (1u << (reach / 8 * 2 + least(reach % 8, 2))) - 1;
    }

    DEVICE void apply(Sums<S, S::STEP>& sums, int start, F32 hidden) const {
        if (span.all.covers({start, start + S::STEP})) return;
        UNROLLED(own, S::OWN) {
            const Range range = of_rows[S::row(own)];
            const U32 met = below(range.last - start) & ~below(range.first - start);
            UNROLLED(i, S::STEP / 4) if (!(met & 1u << i)) sums.at(own, i) = hidden;
        }
    }
};

// A running softmax, and the values weighted by it.
template <class S> struct Softmax {
    using L = QueryLayout<S, 1>;
    Sums<S, HEAD> values = {};
    F32 shift[S::OWN], total[S::OWN];

    // Goes through some keys, for the queries that are on their way into the kept tile.
    DEVICE Softmax(const Problem& p, const Mask<S>& mask, Range keys, Heads k, Heads v, int entry, int kv_head) {
        UNROLLED(own, S::OWN) shift[own] = -3e38f, total[own] = 0;
        auto from = [&](Heads x, int start) { return x.rows(entry, kv_head, start, keys.last, p.size); };
        auto fetch = [&](int stage, int start) { L::fetch(stage, from(k, start), from(v, start)); };
        const F32 scale = scale_in_bits(p);
        fetch(0, keys.first);
        await_tiles();
        for (int start = keys.first, stage = 0; start < keys.last; start += S::STEP, stage ^= 1) {
            fetch(stage ^ 1, start + S::STEP);
            Sums<S, S::STEP> scores = multiply<S>(L::kept(0), L::staged(stage, 0));
            mask.apply(scores, start, -infinity());
            weigh(scores, scale);
            mix(values, scores, L::staged(stage, 1));
            await_tiles();
        }
        UNROLLED(own, S::OWN) total[own] = row_sum(total[own]);
    }

    // Turns scores into weights, and fades what the earlier ones gave.
    DEVICE void weigh(Sums<S, S::STEP>& scores, F32 scale) {
        UNROLLED(own, S::OWN) {
            F32 tops[2] = {scores.at(own, 0), scores.at(own, 1)};
            UNROLLED(i, S::STEP / 4 - 2) tops[i % 2] = fmaxf(tops[i % 2], scores.at(own, i + 2));
            const F32 top = fmaxf(row_max(fmaxf(tops[0], tops[1])) * scale, shift[own]);
            const F32 fade = ptx::ex2(shift[own] - top);
            shift[own] = top, total[own] *= fade;
            UNROLLED(i, HEAD / 4) values.at(own, i) *= fade;
        }
        UNROLLED(i, S::STEP / 4) UNROLLED(own, S::OWN) {
            total[own] += scores.at(own, i) = ptx::ex2(fma(scores.at(own, i), scale, -shift[own]));
        }
    }

    DEVICE F32 factor(int own) const { return total[own] == 0 ? 0 : 1 / total[own]; }
    DEVICE F32 lse(int own) const { return fma(shift[own], LN_2, log(total[own])); }
};

using Forward = Shape<FORWARD>;

// A block for each tile of queries, the last first, as they tend to see the most.
KERNEL_OF(Forward::THREADS, Forward::RESIDENT) tuned_attend(Problem p, F32* lse, Heads out, Heads q, Heads k, Heads v) {
    using S = Forward;
    using L = QueryLayout<S, 1>;
    const int tiles = (p.queries + S::ROWS - 1) / S::ROWS;
    const Task task = find_task(p.batch, p.heads, tiles);
    const int entry = task.entry, head = task.head, top = (tiles - 1 - task.tile) * S::ROWS;
    auto mine = [&](Heads x) { return x.rows(entry, head, top, p.queries, p.size); };
    L::kept(0).fetch<S>(mine(q));
    const Mask<S> mask(L::REST, [&](int row) { return p.keys_of(entry, top + row); });
    Softmax<S> softmax(p, mask, mask.span.some, k, v, entry, p.kv_head(head));
    L::kept(0).send(mine(out), softmax.values, [&](int own) { return softmax.factor(own); });
    UNROLLED(own, S::OWN) {
        const int query = top + S::row(own);
        if (query < p.queries && lane() % 4 == 0) lse[p.query_index(entry, head, query)] = softmax.lse(own);
    }
}

// The four lanes of a row share out its chunks.
DEVICE F32 row_product(const T* a, const T* b, int size) {
    F32 sum = 0;
    UNROLLED(i, HEAD / 32) {
        const int at = i * 32 + lane() % 4 * 8;
        if (at >= size) continue;
        Values<WIDE> x = fetch_whole<WIDE>(a + at).unpack(), y = fetch_whole<WIDE>(b + at).unpack();
        UNROLLED(j, WIDE) sum = fma(x[j], y[j], sum);
    }
    return row_sum(sum);
}

using QueryGrad = Shape<QUERY_GRAD>;

// A block for each tile of queries. The `stats` that it leaves have their shifts in bits.
KERNEL_OF(QueryGrad::THREADS, QueryGrad::RESIDENT) tuned_attend_query_grad(
    Problem p, Stats* stats, Heads q_grad, Heads q, Heads k, Heads v, Heads grad, Heads out, const F32* lse) {
    using S = QueryGrad;
    using L = QueryLayout<S, 2>;
    const int tiles = (p.queries + S::ROWS - 1) / S::ROWS;
    const Task task = find_task(p.batch, p.heads, tiles);
    const int entry = task.entry, head = task.head, top = (tiles - 1 - task.tile) * S::ROWS;
    auto mine = [&](Heads x) { return x.rows(entry, head, top, p.queries, p.size); };
    L::kept(0).fetch<S>(mine(q)), L::kept(1).fetch<S>(mine(grad));
    const Mask<S> mask(L::REST, [&](int row) { return p.keys_of(entry, top + row); });
    const Range keys = mask.span.some;
    const int kv_head = p.kv_head(head);
    auto from = [&](Heads x, int start) { return x.rows(entry, kv_head, start, keys.last, p.size); };
    auto fetch = [&](int stage, int start) { L::fetch(stage, from(k, start), from(v, start)); };
    fetch(0, keys.first);

    Stats of_rows[S::OWN];
    UNROLLED(own, S::OWN) {
        const int query = least(top + S::row(own), p.queries - 1);
        const I64 at = p.query_index(entry, head, query);
        of_rows[own].shift = shift_for(lse[at]) * LOG2_E;
        of_rows[own].expected = row_product(grad.row(entry, head, query), out.row(entry, head, query), p.size);
        if (query == top + S::row(own) && lane() % 4 == 0) stats[at] = of_rows[own];
    }

    await_tiles();
    const F32 scale = scale_in_bits(p);
    Sums<S, HEAD> sums = {};
    for (int start = keys.first, stage = 0; start < keys.last; start += S::STEP, stage ^= 1) {
        fetch(stage ^ 1, start + S::STEP);
        Sums<S, S::STEP> scores = multiply<S>(L::kept(0), L::staged(stage, 0));
        Sums<S, S::STEP> slopes = multiply<S>(L::kept(1), L::staged(stage, 1));
        UNROLLED(i, S::STEP / 4) UNROLLED(own, S::OWN) {
            const F32 weight = ptx::ex2(fma(scores.at(own, i), scale, -of_rows[own].shift));
            slopes.at(own, i) = weight * (slopes.at(own, i) - of_rows[own].expected);
        }
        mask.apply(slopes, start, 0);
        mix(sums, slopes, L::staged(stage, 0));
        await_tiles();
    }
    auto factor = [&](int own) { return mask.of_rows[S::row(own)].is_empty() ? 0 : F32(p.scale); };
    L::kept(0).send(mine(q_grad), sums, factor);
}

using KeyGrad = Shape<KEY_GRAD>;

// A block for each tile of keys, which goes through the queries of each q head of its group in turn.
KERNEL_OF(KeyGrad::THREADS, KeyGrad::RESIDENT) tuned_attend_key_grad(
    Problem p, const Stats* stats, Heads k_grad, Heads v_grad, Heads q, Heads k, Heads v, Heads grad) {
    using S = KeyGrad;
    using L = Layout<S, 2, 2 * S::STEP * sizeof(Stats)>;
    const Task task = find_task(p.batch, p.kv_heads, (p.keys + S::ROWS - 1) / S::ROWS);
    const int entry = task.entry, kv_head = task.head, top = task.tile * S::ROWS;
    auto mine = [&](Heads x) { return x.rows(entry, kv_head, top, p.keys, p.size); };
    const Span span = p.span_of_keys(entry, {top, top + S::ROWS});
    const Range queries = span.some, heads = queries.is_empty() ? Range{} : p.heads_of(kv_head);
    if (!heads.is_empty()) L::kept(0).fetch<S>(mine(k)), L::kept(1).fetch<S>(mine(v));

    struct Step { int head, start, stage; };
    auto advance = [&](Step& step) {
        step.stage ^= 1, step.start += S::STEP;
        if (step.start >= queries.last) step.head++, step.start = queries.first;
    };
    // A stage's shifts come first, and then its expected products.
    auto stat = [](int stage, int field) { return (F32*)(shared + L::REST) + (2 * stage + field) * S::STEP; };
    Step next = {heads.first, queries.first, 0};
    auto fetch = [&] {
        if (next.head >= heads.last) return;
        auto from = [&](Heads x) { return x.rows(entry, next.head, next.start, queries.last, p.size); };
        L::fetch(next.stage, from(q), from(grad));
        const int me = threadIdx.x;
        const F32* fields = (const F32*)(stats + p.query_index(entry, next.head, next.start + me));
        const bool real = next.start + me < queries.last;
        if (me < S::STEP) UNROLLED(i, 2) ptx::start_copy<4>(stat(next.stage, i) + me, fields + i, real);
        advance(next);
    };

    fetch();
    await_tiles();
    const F32 scale = scale_in_bits(p);
    Sums<S, HEAD> k_sums = {}, v_sums = {};
    for (Step step = {heads.first, queries.first, 0}; step.head < heads.last; advance(step)) {
        fetch();
        // A bit for each of this thread's scores whose query doesn't see its key.
        U32 hidden = 0;
        static_assert(S::OWN * S::STEP / 4 <= 32);
        if (!span.all.covers({step.start, step.start + S::STEP})) {
            _Pragma("unroll 4") for (int i = 0; i < S::STEP / 4; i++) {
                const int query = step.start + Sums<S, S::STEP>::column(i);
                const Range seen = query < queries.last ? p.keys_of(entry, query) : Range{};
                UNROLLED(own, S::OWN) hidden |= U32(!seen.has(top + S::row(own))) << (i * S::OWN + own);
            }
        }
        // Sets each score or slope from itself, and from one field of its query's stats.
        auto update = [&](Sums<S, S::STEP>& sums, int field, auto formula) {
            UNROLLED(i, S::STEP / 8) {
                const Pack<F32, 2> two = fetch_whole<2>(stat(step.stage, field) + sums.column(2 * i));
                UNROLLED(j, 2) UNROLLED(own, S::OWN) sums.at(own, 2 * i + j) = formula(own, 2 * i + j, two.get(j));
            }
            if (hidden == 0) return;
            UNROLLED(i, S::STEP / 4) UNROLLED(own, S::OWN) if (hidden >> (i * S::OWN + own) & 1) sums.at(own, i) = 0;
        };
        Sums<S, S::STEP> scores = multiply<S>(L::kept(0), L::staged(step.stage, 0));
        update(scores, 0, [&](int own, int i, F32 shift) { return ptx::ex2(fma(scores.at(own, i), scale, -shift)); });
        mix(v_sums, scores, L::staged(step.stage, 1));
        Sums<S, S::STEP> slopes = multiply<S>(L::kept(1), L::staged(step.stage, 1));
        update(slopes, 1, [&](int own, int i, F32 mean) { return scores.at(own, i) * (slopes.at(own, i) - mean); });
        mix(k_sums, slopes, L::staged(step.stage, 0));
        await_tiles();
    }
    L::kept(0).send(mine(k_grad), k_sums, [&](int) { return F32(p.scale); });
    L::kept(1).send(mine(v_grad), v_sums, [](int) { return 1.0f; });
}

using Decode = Shape<DECODE>;

// For few queries and many keys: a warp for each split of one kv head's keys. Its rows are the group's heads, for one
// query after another. With one split it writes the result. With more it leaves `parts` [b, h, s, splits, size + 1],
// each of which ends with its logsumexp.
KERNEL_OF(Decode::THREADS, Decode::RESIDENT) tuned_attend_split(
    Problem p, I64 splits, F32* parts, F32* lse, Heads out, Heads q, Heads k, Heads v) {
    using S = Decode;
    using L = QueryLayout<S, 1>;
    static_assert(S::ROWS == 16);
    I64 rest = blockIdx.x;
    const int top = take_digit(rest, (p.queries * p.group + S::ROWS - 1) / S::ROWS) * S::ROWS;
    const int kv_head = take_digit(rest, p.kv_heads), split = take_digit(rest, splits), entry = rest;
    if (p.heads_of(kv_head).is_empty()) return;
    auto query_of = [&](int row) { return int(U32(top + row) / U32(p.group)); };
    auto head_of = [&](int row) { return int((kv_head - query_of(row)) * p.group + top + row - p.skew); };
    auto is_real = [&](int row) { return query_of(row) < p.queries && U32(head_of(row)) < p.heads; };

    UNROLLED(i, HEAD / 16) {
        const int row = lane() / 2, chunk = 2 * i + lane() % 2;
        const T* from = q.row(entry, head_of(row), query_of(row)) + chunk * 8;
        ptx::start_copy<16>(shared + L::kept(0).offset(row, chunk), from, is_real(row) && chunk * 8 < p.size);
    }
    const Mask<S> mask(L::REST, [&](int row) { return p.keys_of(entry, query_of(row)); });
    const Range keys = mask.span.some;
    const U32 steps = (keys.last - keys.first + S::STEP - 1) / S::STEP;
    const int share = (steps + U32(splits) - 1) / U32(splits) * S::STEP, first = keys.first + split * share;
    Softmax<S> softmax(p, mask, keys.within({first, first + share}), k, v, entry, kv_head);

    UNROLLED(own, S::OWN) {
        const int row = S::row(own), head = head_of(row), query = query_of(row);
        if (!is_real(row)) continue;
        const I64 at = p.query_index(entry, head, query);
        const F32 factor = softmax.factor(own);
        Sums<S, HEAD>& values = softmax.values;
        if (splits == 1) {
            T* to = out.row(entry, head, query);
            UNROLLED(i, HEAD / 8) if (i * 8 < p.size) *(U32*)(to + values.column(2 * i)) = values.pair(own, i, factor);
            if (lane() % 4 == 0) lse[at] = softmax.lse(own);
        } else {
            F32* to = parts + (at * splits + split) * (p.size + 1);
            UNROLLED(i, HEAD / 4) if (i / 2 * 8 < p.size) {
                to[values.column(i)] = factor == 0 ? 0 : values.at(own, i) * factor;
            }
            if (lane() % 4 == 0) to[p.size] = softmax.lse(own);
        }
    }
}

// A block for each query, and a thread for each column. All loads start before the first is used.
KERNEL_OF(HEAD, 1) tuned_join_splits(Problem p, I64 splits, const F32* parts, F32* lse, Heads out) {
    constexpr int MOST_SPLITS = 64;
    __shared__ F32 weights[MOST_SPLITS];
    const int me = threadIdx.x, count = splits, size = p.size;
    parts += blockIdx.x * splits * (size + 1);
    const F32 own = me < count ? parts[me * (size + 1) + size] : -infinity();
    F32 values[MOST_SPLITS], sum = 0;
    UNROLLED(i, MOST_SPLITS) values[i] = i < count && me < size ? parts[i * (size + 1) + me] : 0;
    const F32 shift = shift_for(block_max(own)), weight = exp(own - shift);
    if (me < MOST_SPLITS) weights[me] = weight;
    // Its barriers also make the weights visible.
    const F32 total = block_sum(weight);
    UNROLLED(i, MOST_SPLITS) sum = fma(values[i], weights[i], sum);
    I64 entry = blockIdx.x, query = take_digit(entry, p.queries), head = take_digit(entry, p.heads);
    if (me < size) store(out.row(entry, head, query)[me], total == 0 ? 0 : sum / total);
    if (me == 0) lse[blockIdx.x] = shift + log(total);
}
