// What the kernel of a chain of pointwise operators calls. chain.rs writes that kernel.

// The N elements of operand `i` at one step of a walk. Along the innermost dim, it may repeat one.
template <int N, class E, int M> DEVICE Lanes<E, N> take(const E* data, const Walk<M>& walk, Offsets<M> at, int i) {
    if (N == 1 || walk.strides[0][i]) return *(const Lanes<E, N>*)(data + at.of[i]);
    Lanes<E, N> repeated;
    UNROLLED(j, N) repeated.of[j] = data[at.of[i]];
    return repeated;
}

template <class E> DEVICE F32 rounded(F32 x) {
    E narrow;
    store(narrow, x);
    return F32(load(narrow));
}
