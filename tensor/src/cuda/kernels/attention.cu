// Attention. A "pair" is a batch entry and a q head, and scratch tensors are [pairs, rows, columns] of R.

struct Problem {
    I64 batch, heads, positions, size;
    I64 keys, reach;
    U64 group, first_head, first_kv_head;
    F64 scale;

    DEVICE I64 pairs() const { return batch * heads; }
    DEVICE I64 kv_head(I64 head) const { return I64((first_head + head) / group - first_kv_head); }
    DEVICE I64 visible(I64 position) const { return position + reach < 0 ? 0 : lesser(position + reach, keys); }
};

// A [b, h, s, d] tensor with dense rows.
struct Heads {
    T* data;
    I64 batch_stride, head_stride, position_stride;

    DEVICE T* row(I64 batch, I64 head, I64 position) const {
        return data + batch * batch_stride + head * head_stride + position * position_stride;
    }
};

#define ATTEND_THREADS 512

// A block for each query, of `size` to ATTEND_THREADS threads, with a running softmax. For each span
// of keys, a thread scores one key; then the threads form teams of `size`, and share out the values.
KERNEL attend(Problem p, R* lse, Heads out, Heads q, Heads k, Heads v) {
    __shared__ R query[ATTEND_THREADS], weights[ATTEND_THREADS];
    const int me = threadIdx.x, span = blockDim.x, size = int(p.size);
    const int teams = span / size, team = me / size, column = me % size;
    FOR_BLOCKS(task, p.pairs() * p.positions) {
        I64 batch = task, position = take_digit(batch, p.positions), head = take_digit(batch, p.heads);
        const I64 kv_head = p.kv_head(head), visible = p.visible(position);
        if (me < size) query[me] = load(q.row(batch, head, position)[me]);
        __syncthreads();

        R largest = -infinity(), sum = 0, result = 0;
        for (I64 start = 0; start < visible; start += span) {
            const int count = int(lesser(span, visible - start));
            R score = -infinity();
            if (me < count) {
                const T* key = k.row(batch, kv_head, start + me);
                R dot = 0;
                for (int i = 0; i < size; i++) dot += query[i] * load(key[i]);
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
                result += weights[i] * load(v.row(batch, kv_head, start + i)[column]);
            }
        }

        __syncthreads();
        weights[me] = result;
        __syncthreads();
        if (me < size) {
            for (int other = 1; other < teams; other++) result += weights[other * size + me];
            store(out.row(batch, head, position)[me], sum == 0 ? R(0) : result / sum);
        }
        if (me == 0) lse[task] = shift_for(largest) + log(sum);
    }
}

// Gives each pair its own copy of its visible keys or values.
KERNEL spread_heads(Problem p, R* out, Heads x) {
    FOR_THREADS(i, p.pairs() * p.keys * p.size) {
        I64 batch = i, column = take_digit(batch, p.size), key = take_digit(batch, p.keys);
        I64 head = take_digit(batch, p.heads);
        out[i] = load(x.row(batch, p.kv_head(head), key)[column]);
    }
}

// The reverse, for gradients: each kv head sums the copies of its group. What nobody saw gets zeros.
KERNEL sum_heads(Problem p, Heads out, const R* terms, I64 kv_heads, I64 keys) {
    FOR_THREADS(i, p.batch * kv_heads * keys * p.size) {
        I64 batch = i, column = take_digit(batch, p.size), key = take_digit(batch, keys);
        I64 kv_head = take_digit(batch, kv_heads);
        R sum = 0;
        if (key < p.keys && kv_head >= p.kv_head(0) && kv_head <= p.kv_head(p.heads - 1)) {
            // The group's first q head, by the numbers of all ranks, and how many of its heads are before ours.
            U64 first = (p.first_kv_head + kv_head) * p.group;
            U64 missing = first < p.first_head ? p.first_head - first : 0;
            I64 head = I64(first + missing - p.first_head);
            for (U64 member = missing; member < p.group && head < p.heads; member++, head++) {
                sum += terms[((batch * p.heads + head) * p.keys + key) * p.size + column];
            }
        }
        store(out.row(batch, kv_head, key)[column], sum);
    }
}

// The positions from `start` on, against the first `keys` keys.
struct Strip { I64 start, positions, keys; };

// Turns the products of queries and keys into weights, in place. A thread keeps to its own elements.
KERNEL weigh(Problem p, R* scores, R* lse, Strip strip) {
    FOR_BLOCKS(task, p.pairs() * strip.positions) {
        I64 pair = task, position = strip.start + take_digit(pair, strip.positions);
        const I64 visible = p.visible(position);
        R* row = scores + task * strip.keys;
        R largest = -infinity(), sum = 0;
        FOR_LANES(i, visible) {
            row[i] *= R(p.scale);
            largest = larger(largest, row[i]);
        }
        R shift = shift_for(block_max(largest));
        FOR_LANES(i, visible) sum += exp(row[i] - shift);
        sum = block_sum(sum);
        FOR_LANES(i, strip.keys) row[i] = i < visible && sum != 0 ? exp(row[i] - shift) / sum : R(0);
        if (threadIdx.x == 0) lse[pair * p.positions + position] = shift + log(sum);
    }
}

// In place, turns the products of queries and keys into weights, and those of the output's gradient
// and values into the gradient of the former products.
KERNEL weigh_grad(Problem p, R* weights, R* slopes, const R* lse, const R* grad, Heads out, Strip strip) {
    FOR_BLOCKS(task, p.pairs() * strip.positions) {
        I64 batch = task, position = strip.start + take_digit(batch, strip.positions);
        const I64 query = batch * p.positions + position, head = take_digit(batch, p.heads);
        R expected = 0;
        FOR_LANES(i, p.size) expected += grad[query * p.size + i] * load(out.row(batch, head, position)[i]);
        expected = block_sum(expected);
        const R shift = shift_for(lse[query]);
        const I64 visible = p.visible(position), first = task * strip.keys;
        FOR_LANES(i, strip.keys) {
            R weight = i < visible ? exp(weights[first + i] * R(p.scale) - shift) : R(0);
            weights[first + i] = weight;
            slopes[first + i] = i < visible ? weight * (slopes[first + i] - expected) * R(p.scale) : R(0);
        }
    }
}
