// The gradients' norm and the AdamW update, over many tensors at once. This follows lists.cu.

// Leaves one sum for each chunk.
KERNEL sum_squares(W* sums, Gradients list) {
    FOR_BLOCKS(chunk, list.all_chunks()) {
        const Gradients::Place place = list.find(chunk);
        const T* x = list.items[place.item].data + place.start;
        W sum = 0;
        FOR_LANES(i, place.len) sum += W(load(x[i])) * W(load(x[i]));
        sum = across_block(sum, [](W a, W b) { return a + b; });
        if (threadIdx.x == 0) sums[chunk] = sum;
    }
}

// Earlier launches have taken `done` parameters.
KERNEL adamw(const F64* factors, I64 done, Parameters list) {
    FOR_BLOCKS(chunk, list.all_chunks()) {
        const Parameters::Place place = list.find(chunk);
        const Parameter p = list.items[place.item];
        const AdamW step(factors, done + place.item);
        if (step.is_skipped()) continue;
        FOR_LANES(within, place.len) {
            const I64 i = place.start + within;
            step.update(p.value[i], p.first[i], p.second[i], load(p.grad[i]));
            if (p.rounded) store(p.rounded[i], p.value[i]);
        }
    }
}
