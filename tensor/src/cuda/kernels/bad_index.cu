// An index that is out of range is noted, and then counts as "not here".

struct BadIndex {
    U64 raised;
    I64 index, size;
};

// Whether `index` is in 0..size. If not, the first such index is kept for the host's next read.
DEVICE bool check(I64 index, I64 size, BadIndex* bad) {
    if (U64(index) < U64(size)) return true;
    if (atomicCAS(&bad->raised, 0ull, 1ull) == 0) {
        bad->index = index;
        bad->size = size;
    }
    return false;
}
