// Attention for every float and every size of head, without tensor cores. This follows heads.cu.
//
// Each kernel adds the terms of a score in the same order, so that backward finds the scores that forward had.

constexpr int FEW_THREADS = 512;

// For a few queries, as in decoding: a block for each, of `size` to FEW_THREADS threads, with a running softmax.
// For each span of keys, a thread scores one key; then the threads form teams of `size`, and share out the values.
KERNEL attend_few(Problem p, R* lse, Heads out, Heads q, Heads k, Heads v) {
    __shared__ R query[FEW_THREADS], weights[FEW_THREADS];
    const int me = threadIdx.x, span = blockDim.x, size = int(p.size);
    const int teams = span / size, team = me / size, column = me % size;
    FOR_BLOCKS(task, p.batch * p.heads * p.queries) {
        I64 entry = task, position = take_digit(entry, p.queries), head = take_digit(entry, p.heads);
        const int kv_head = p.kv_head(head);
        const Range seen = p.keys_of(entry, position);
        if (me < size) query[me] = load(q.row(entry, head, position)[me]);
        __syncthreads();

        R largest = -infinity(), sum = 0, result = 0;
        for (int start = seen.first; start < seen.last; start += span) {
            const int count = least(span, seen.last - start);
            R score = -infinity();
            if (me < count) {
                const T* key = k.row(entry, kv_head, start + me);
                R dot = 0;
                for (int i = 0; i < size; i++) dot = fma(query[i], load(key[i]), dot);
                score = dot * R(p.scale);
            }
            // The barriers in here also keep `weights` until the last span's readers are done.
            R raised = larger(largest, block_max(score)), shift = shift_for(raised);
            R fade = exp(largest - shift), weight = exp(score - shift);
            largest = raised;
            weights[me] = weight;
            // And those in here make the new weights visible.
            sum = sum * fade + block_sum(weight);
            result *= fade;
            for (int i = team; i < count && team < teams; i += teams) {
                result += weights[i] * load(v.row(entry, kv_head, start + i)[column]);
            }
        }

        __syncthreads();
        weights[me] = result;
        __syncthreads();
        if (me < size) {
            for (int other = 1; other < teams; other++) result += weights[other * size + me];
            store(out.row(entry, head, position)[me], sum == 0 ? R(0) : result / sum);
        }
        if (me == 0) lse[task] = shift_for(largest) + log(sum);
    }
}

// The other kernels give a block a tile of rows, and a panel of the columns of its result. The threads form a square,
// and each has every SIDE-th row and column. Where a head has several panels, each works out the scores again.
constexpr int SIDE = 16, TILE = 256 / sizeof(R), PANEL = 128, OWN = TILE / SIDE;

DEVICE int own_row(int i) { return threadIdx.x / SIDE + i * SIDE; }
DEVICE int own_column(int j) { return threadIdx.x % SIDE + j * SIDE; }

template <int COLUMNS> struct Share { R of[OWN][COLUMNS / SIDE]; };

template <class Join> DEVICE R across_row(R x, Join join) {
    for (int distance = SIDE / 2; distance > 0; distance /= 2) x = join(x, from_lane(x, distance));
    return x;
}
DEVICE R row_sum(R x) { return across_row(x, [](R a, R b) { return a + b; }); }

DEVICE R element(Rows x, int row, int column) {
    return row < x.count && column < x.size ? load(x.data[row * x.stride + column]) : R(0);
}

// Each of the first TILE rows of `a` times each of those of `b`.
DEVICE Share<TILE> products(Rows a, Rows b) {
    __shared__ R left[SIDE][TILE + 1], right[SIDE][TILE + 1];
    Share<TILE> sums = {};
    for (int start = 0; start < a.size; start += SIDE) {
        __syncthreads();
        UNROLLED(i, OWN) {
            left[own_column(0)][own_row(i)] = element(a, own_row(i), start + own_column(0));
            right[own_column(0)][own_row(i)] = element(b, own_row(i), start + own_column(0));
        }
        __syncthreads();
        if (own_row(0) >= a.count || own_column(0) >= b.count) continue;
        UNROLLED(k, SIDE) {
            R across[OWN];
            UNROLLED(j, OWN) across[j] = right[k][own_column(j)];
            UNROLLED(i, OWN) {
                const R down = left[k][own_row(i)];
                UNROLLED(j, OWN) sums.of[i][j] = fma(down, across[j], sums.of[i][j]);
            }
        }
    }
    return sums;
}

// Adds the first TILE rows of `b`, weighted.
DEVICE void mix(Share<PANEL>& sums, const Share<TILE>& weights, Rows b) {
    __shared__ R all_weights[TILE][TILE + 1], terms[SIDE][PANEL];
    for (int start = 0; start < least(b.count, TILE); start += SIDE) {
        __syncthreads();
        if (start == 0) UNROLLED(i, OWN) UNROLLED(j, OWN) all_weights[own_row(i)][own_column(j)] = weights.of[i][j];
        UNROLLED(j, PANEL / SIDE) terms[own_row(0)][own_column(j)] = element(b, start + own_row(0), own_column(j));
        __syncthreads();
        for (int k = 0; k < least(SIDE, b.count - start) && own_column(0) < b.size; k++) {
            R down[OWN];
            UNROLLED(i, OWN) down[i] = all_weights[own_row(i)][start + k];
            UNROLLED(j, PANEL / SIDE) {
                if (j * SIDE >= b.size) break;
                const R term = terms[k][own_column(j)];
                UNROLLED(i, OWN) sums.of[i][j] = fma(down[i], term, sums.of[i][j]);
            }
        }
    }
}

// What a block works on: the rows from `top` on, and the result's columns from `edge` on.
struct Task {
    int entry, head, top, edge;

    static DEVICE I64 count(const Problem& p, I64 heads, I64 rows) {
        return p.batch * heads * ((rows + TILE - 1) / TILE) * ((p.size + PANEL - 1) / PANEL);
    }
    DEVICE Task(const Problem& p, I64 heads, I64 rows, I64 index) {
        edge = take_digit(index, (p.size + PANEL - 1) / PANEL) * PANEL;
        top = take_digit(index, (rows + TILE - 1) / TILE) * TILE;
        head = take_digit(index, heads), entry = index;
    }

    DEVICE Rows panel(Rows x) const { return {x.data + edge, x.stride, x.count, x.size - edge}; }

    // Writes out sums, each row with its factor. A factor of zero gives zeros, whatever the sums hold.
    template <class Factor> DEVICE void write(Rows to, const Share<PANEL>& sums, Factor factor_of) const {
        to = panel(to);
        UNROLLED(i, OWN) UNROLLED(j, PANEL / SIDE) {
            if (own_row(i) >= to.count || own_column(j) >= to.size) continue;
            const R factor = factor_of(i);
            store(to.data[own_row(i) * to.stride + own_column(j)], factor == 0 ? R(0) : sums.of[i][j] * factor);
        }
    }
};

KERNEL_OF(SIDE * SIDE, 1) attend(Problem p, R* lse, Heads out, Heads q, Heads k, Heads v) {
    FOR_BLOCKS(index, Task::count(p, p.heads, p.queries)) {
        const Task task(p, p.heads, p.queries, index);
        const int entry = task.entry, kv_head = p.kv_head(task.head);
        const Range span = p.span_of_queries(p.keys_of(entry, task.top + threadIdx.x % TILE)).some;
        auto mine = [&](Heads x) { return x.rows(entry, task.head, task.top, p.queries, p.size); };
        Range seen[OWN];
        R largest[OWN], sum[OWN];
        UNROLLED(i, OWN) seen[i] = p.keys_of(entry, task.top + own_row(i)), largest[i] = -infinity(), sum[i] = 0;
        Share<PANEL> values = {};
        for (int start = span.first; start < span.last; start += TILE) {
            auto from = [&](Heads x) { return x.rows(entry, kv_head, start, span.last, p.size); };
            Share<TILE> scores = products(mine(q), from(k));
            UNROLLED(i, OWN) {
                R raised = largest[i];
                UNROLLED(j, OWN) {
                    R& score = scores.of[i][j];
                    score = seen[i].has(start + own_column(j)) ? score * R(p.scale) : -infinity();
                    raised = larger(raised, score);
                }
                raised = across_row(raised, [](R a, R b) { return larger(a, b); });
                const R shift = shift_for(raised), fade = exp(largest[i] - shift);
                largest[i] = raised, sum[i] *= fade;
                UNROLLED(j, OWN) sum[i] += scores.of[i][j] = exp(scores.of[i][j] - shift);
                UNROLLED(j, PANEL / SIDE) values.of[i][j] *= fade;
            }
            mix(values, scores, task.panel(from(v)));
        }
        UNROLLED(i, OWN) {
            sum[i] = row_sum(sum[i]);
            const int query = task.top + own_row(i);
            if (query >= p.queries || task.edge + own_column(0) > 0) continue;
            lse[p.query_index(entry, task.head, query)] = shift_for(largest[i]) + log(sum[i]);
        }
        task.write(mine(out), values, [&](int i) { return sum[i] == 0 ? R(0) : 1 / sum[i]; });
    }
}

// Turns a product of a query and a key into its weight, and one of the output's gradient and a value into the slope of
// the score.
DEVICE void weigh(R& score, R& slope, bool is_seen, R scale, Stats stats) {
    score = is_seen ? exp(score * scale - stats.shift) : R(0);
    slope = is_seen ? score * (slope - stats.expected) : R(0);
}

KERNEL_OF(SIDE * SIDE, 1) attend_query_grad(Problem p, Stats* stats, Heads q_grad, Heads q, Heads k, Heads v,
                                            Heads grad, Heads out, const R* lse) {
    FOR_BLOCKS(index, Task::count(p, p.heads, p.queries)) {
        const Task task(p, p.heads, p.queries, index);
        const int entry = task.entry, kv_head = p.kv_head(task.head);
        const Range span = p.span_of_queries(p.keys_of(entry, task.top + threadIdx.x % TILE)).some;
        auto mine = [&](Heads x) { return x.rows(entry, task.head, task.top, p.queries, p.size); };
        Range seen[OWN];
        Stats of_rows[OWN];
        UNROLLED(i, OWN) {
            const int query = task.top + own_row(i);
            const I64 at = p.query_index(entry, task.head, least(query, p.queries - 1));
            R expected = 0;
            for (int column = own_column(0); column < p.size; column += SIDE) {
                expected += element(mine(grad), own_row(i), column) * element(mine(out), own_row(i), column);
            }
            seen[i] = p.keys_of(entry, query), of_rows[i] = {shift_for(lse[at]), row_sum(expected)};
            if (query < p.queries && task.edge + own_column(0) == 0) stats[at] = of_rows[i];
        }
        Share<PANEL> sums = {};
        for (int start = span.first; start < span.last; start += TILE) {
            auto from = [&](Heads x) { return x.rows(entry, kv_head, start, span.last, p.size); };
            Share<TILE> scores = products(mine(q), from(k)), slopes = products(mine(grad), from(v));
            UNROLLED(i, OWN) UNROLLED(j, OWN) {
                weigh(scores.of[i][j], slopes.of[i][j], seen[i].has(start + own_column(j)), R(p.scale), of_rows[i]);
            }
            mix(sums, slopes, task.panel(from(k)));
        }
        task.write(mine(q_grad), sums, [&](int i) { return seen[i].is_empty() ? R(0) : R(p.scale); });
    }
}

// A tile of keys goes through the queries of each q head of its group in turn, so no sum depends on timing.
KERNEL_OF(SIDE * SIDE, 1) attend_key_grad(Problem p, const Stats* stats, Heads k_grad, Heads v_grad, Heads q, Heads k,
                                          Heads v, Heads grad) {
    FOR_BLOCKS(index, Task::count(p, p.kv_heads, p.keys)) {
        const Task task(p, p.kv_heads, p.keys, index);
        const int entry = task.entry;
        const Range span = p.span_of_keys(entry, {task.top, task.top + TILE}).some, heads = p.heads_of(task.head);
        auto mine = [&](Heads x) { return x.rows(entry, task.head, task.top, p.keys, p.size); };
        Share<PANEL> k_sums = {}, v_sums = {};
        for (int head = heads.first; head < heads.last; head++) {
            for (int start = span.first; start < span.last; start += TILE) {
                auto from = [&](Heads x) { return x.rows(entry, head, start, span.last, p.size); };
                Share<TILE> scores = products(mine(k), from(q)), slopes = products(mine(v), from(grad));
                UNROLLED(j, OWN) {
                    const int query = start + own_column(j);
                    const Range seen = span.has(query) ? p.keys_of(entry, query) : Range{};
                    const Stats of_query = span.has(query) ? stats[p.query_index(entry, head, query)] : Stats{};
                    UNROLLED(i, OWN) {
                        weigh(scores.of[i][j], slopes.of[i][j], seen.has(task.top + own_row(i)), R(p.scale), of_query);
                    }
                }
                mix(v_sums, scores, task.panel(from(grad)));
                mix(k_sums, slopes, task.panel(from(q)));
            }
        }
        task.write(mine(k_grad), k_sums, [&](int) { return R(p.scale); });
        task.write(mine(v_grad), v_sums, [](int) { return R(1); });
    }
}
