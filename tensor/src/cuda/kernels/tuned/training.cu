// The twins of ../training.cu. This follows ../lists.cu.

KERNEL_OF(THREADS, 4) tuned_sum_squares(F64* sums, Gradients list) {
    FOR_BLOCKS(chunk, list.all_chunks()) {
        const Gradients::Place place = list.find(chunk);
        F64 sum = 0;
        sweep<WIDE, 4>(place.len, [&](I64, I64, Values<WIDE> a) {
            F32 squares = 0;
            UNROLLED(j, WIDE) squares = fma(a[j], a[j], squares);
            sum += squares;
        }, list.items[place.item].data + place.start);
        sum = across_block(sum, [](F64 a, F64 b) { return a + b; });
        if (threadIdx.x == 0) sums[chunk] = sum;
    }
}

// It gives the bits of its twin.
KERNEL_OF(THREADS, 4) tuned_adamw(const F64* factors, I64 done, Parameters list) {
    typedef Values<MIXED> Four;
    FOR_BLOCKS(chunk, list.all_chunks()) {
        const Parameters::Place place = list.find(chunk);
        const Parameter& p = list.items[place.item];
        const AdamW step(factors, done + place.item);
        if (step.is_skipped()) continue;
        sweep<MIXED, 1>(place.len, [&](I64 i, I64 left, Four value, Four mean, Four square, Four grad) {
            UNROLLED(j, MIXED) step.update(value[j], mean[j], square[j], grad[j]);
            i += place.start;
            put(p.value + i, value, left), put(p.first + i, mean, left), put(p.second + i, square, left);
            if (p.rounded) put(p.rounded + i, value, left);
        }, p.value + place.start, p.first + place.start, p.second + place.start, p.grad + place.start);
    }
}
