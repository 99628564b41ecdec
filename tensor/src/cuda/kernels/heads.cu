// What the plain and the tuned attention share: their parameters, and which tiles a mask lets them skip.

DEVICE int least(int a, int b) { return a < b ? a : b; }
DEVICE int most(int a, int b) { return a > b ? a : b; }

constexpr int INT_MOST = 0x7fffffff;

// From `first` up to, and without, `last`.
struct alignas(8) Range {
    int first, last;

    DEVICE bool is_empty() const { return first >= last; }
    DEVICE bool has(int i) const { return first <= i && i < last; }
    DEVICE bool covers(Range other) const { return first <= other.first && other.last <= last; }
    DEVICE Range within(Range other) const { return {most(first, other.first), least(last, other.last)}; }
    DEVICE Range around(Range other) const { return {least(first, other.first), most(last, other.last)}; }
};

// What changes nothing when it is put `around` another range.
#define NOTHING Range{INT_MOST, 0}

DEVICE Range from_lane(Range x, int distance) { return {from_lane(x.first, distance), from_lane(x.last, distance)}; }

// A tile's "rows" are queries, or keys for their gradients, and its "columns" are the other kind. These are the
// columns that some row meets, and some that all rows meet. Both are 0..0 if there are none.
struct Span { Range some, all; };

// One number for each query, as [batch, queries]. Without `data` there is no bound.
struct Bounds {
    const I64* data;
    I64 entry_stride, query_stride;

    DEVICE int at(int entry, int query, int otherwise, I64 keys) const {
        if (!data) return otherwise;
        const I64 bound = data[entry * entry_stride + query * query_stride];
        return bound < 0 ? 0 : lesser(bound, keys);
    }
};

struct Problem {
    I64 batch, heads, kv_heads, queries, keys, size;
    // Q head h uses kv head (h + skew) / group.
    I64 group, skew;
    F64 scale;
    Bounds starts, ends;

    DEVICE int kv_head(int head) const { return U32(head + skew) / U32(group); }
    DEVICE Range heads_of(int kv_head) const {
        return Range{int(kv_head * group - skew), int((kv_head + 1) * group - skew)}.within({0, int(heads)});
    }
    DEVICE I64 query_index(int entry, int head, int query) const { return (entry * heads + head) * queries + query; }

    // A query past the end counts as the last one.
    DEVICE Range keys_of(int entry, int query) const {
        query = least(query, queries - 1);
        return {starts.at(entry, query, 0, keys), ends.at(entry, query, keys, keys)};
    }

    // The span of a tile of queries, given the keys of one of them in each of the block's threads.
    static DEVICE Span span_of_queries(Range seen) {
        const Range some = across_block(seen.is_empty() ? NOTHING : seen, [](Range a, Range b) { return a.around(b); });
        const Range all = across_block(seen, [](Range a, Range b) { return a.within(b); });
        return {some.is_empty() ? Range{} : some, all.is_empty() ? Range{} : all};
    }

    // The span of a tile of keys. Ranges may come in any order, so the block's threads look at every query's.
    DEVICE Span span_of_keys(int entry, Range tile) const {
        tile = tile.within({0, int(keys)});
        Range some = NOTHING, all = NOTHING;
        int count = 0;
        _Pragma("unroll 4") for (int query = threadIdx.x; query < queries; query += blockDim.x) {
            const Range seen = keys_of(entry, query), self = {query, query + 1};
            if (!seen.within(tile).is_empty()) some = some.around(self);
            if (seen.covers(tile)) all = all.around(self), count++;
        }
        auto around = [](Range a, Range b) { return a.around(b); };
        some = across_block(some, around), all = across_block(all, around);
        count = across_block(count, [](int a, int b) { return a + b; });
        return {some.is_empty() ? Range{} : some, count == all.last - all.first ? all : Range{}};
    }
};

// `count` rows of one head, each of `size` elements.
struct Rows {
    T* data;
    I64 stride;
    int count, size;
};

// A [b, h, s, d] tensor with dense rows.
struct Heads {
    T* data;
    I64 batch_stride, head_stride, position_stride;

    DEVICE T* row(I64 entry, I64 head, I64 position) const {
        return data + entry * batch_stride + head * head_stride + position * position_stride;
    }
    DEVICE Rows rows(int entry, int head, int first, int last, int size) const {
        return {row(entry, head, first), position_stride, last - first, size};
    }
};

// What the queries' gradient leaves for the keys': a query's logsumexp, in whichever unit the two kernels agree on,
// and the product of its output and that output's gradient.
struct alignas(8) Stats { R shift, expected; };
