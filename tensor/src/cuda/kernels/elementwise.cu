// Copies, and kernels that treat each element alone. Results are contiguous unless they are walked.

KERNEL copy(T* out, const T* x, Walk<2> walk) {
    FOR_THREADS(i, walk.count) {
        Offsets<2> at = walk.at(i);
        out[at.of[0]] = x[at.of[1]];
    }
}

KERNEL cast(Any out, const T* x, Walk<2> walk) {
    FOR_THREADS(i, walk.count) {
        Offsets<2> at = walk.at(i);
        out.set(at.of[0], load(x[at.of[1]]));
    }
}

KERNEL fill(T* out, Scalar value, Walk<1> walk) {
    FOR_THREADS(i, walk.count) store(out[i], value.as<R>());
}

KERNEL unary(I64 op, T* out, const T* x, Walk<1> walk) {
    FOR_THREADS(i, walk.count) store(out[i], apply(op, load(x[walk.at(i).of[0]])));
}

// Without `b`, the right side is the scalar.
KERNEL binary(I64 op, I64 compares, void* out, const T* a, const T* b, Scalar scalar, Walk<2> walk) {
    FOR_THREADS(i, walk.count) {
        Offsets<2> at = walk.at(i);
        R result = apply(op, load(a[at.of[0]]), b ? load(b[at.of[1]]) : scalar.as<R>());
        if (compares) {
            store(((Bool*)out)[i], result);
        } else {
            store(((T*)out)[i], result);
        }
    }
}

KERNEL choose(T* out, const Bool* condition, const T* a, const T* b, Walk<3> walk) {
    FOR_THREADS(i, walk.count) {
        Offsets<3> at = walk.at(i);
        out[i] = load(condition[at.of[0]]) ? a[at.of[1]] : b[at.of[2]];
    }
}

struct Parts {
    const T* data[32];
    I64 count;
};

// Folds the parts in order, after the result of earlier ones if there is one. `out` may be that too.
KERNEL combine(I64 op, Any out, const R* earlier, Parts parts, I64 count) {
    FOR_THREADS(i, count) {
        R result = earlier ? earlier[i] : load(parts.data[0][i]);
        for (int part = earlier ? 0 : 1; part < parts.count; part++) {
            result = fold(op, result, load(parts.data[part][i]));
        }
        out.set(i, result);
    }
}
