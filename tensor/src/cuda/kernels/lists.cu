// The parameters of kernels that take many tensors in one launch. The plain and the tuned ones share them.

// A block takes this many elements of one tensor at a time.
constexpr I64 CHUNK = 16384;

template <class Item, int MOST> struct List {
    I64 count;
    // How many chunks the items have, up to and with each.
    I64 chunks[MOST];
    Item items[MOST];

    DEVICE I64 all_chunks() const { return chunks[count - 1]; }

    // The item that holds a chunk, and the chunk's elements within it.
    struct Place { I64 item, start, len; };
    DEVICE Place find(I64 chunk) const {
        int item = 0;
        for (int leap = MOST / 2; leap > 0; leap /= 2) {
            if (item + leap < count && chunks[item + leap - 1] <= chunk) item += leap;
        }
        const I64 start = (chunk - (item ? chunks[item - 1] : 0)) * CHUNK;
        return {item, start, lesser(CHUNK, items[item].len - start)};
    }
};

struct Gradient {
    const T* data;
    I64 len;
};
typedef List<Gradient, 128> Gradients;

// `rounded` may be absent.
struct Parameter {
    R *value, *first, *second;
    T* rounded;
    const T* grad;
    I64 len;
};
typedef List<Parameter, 64> Parameters;

// One parameter's numbers for this step. They lie in device memory, as `Kernel::AdamW` lists them.
struct AdamW {
    R eps, take1, keep2, take2, size, unbias, decay, grad_scale;

    DEVICE AdamW(const F64* all, I64 parameter)
        : eps(all[0]), take1(all[1]), keep2(all[2]), take2(all[3]), size(all[4 + 4 * parameter]),
          unbias(all[5 + 4 * parameter]), decay(all[6 + 4 * parameter]), grad_scale(all[7 + 4 * parameter]) {}

    DEVICE bool is_skipped() const { return grad_scale != grad_scale; }

    DEVICE void update(R& value, R& mean, R& square, R grad) const {
        grad *= grad_scale;
        mean += (grad - mean) * take1;
        square = square * keep2 + grad * grad * take2;
        value = value * decay - size * mean / (sqrt(square) * unbias + eps);
    }
};
