// Random numbers, to the bits that cpu/random.rs defines, and the AdamW update.

struct Words { U32 a, b, c, d; };

DEVICE Words philox(U64 block, U64 stream, U64 seed) {
    Words x = {U32(block), U32(block >> 32), U32(stream), U32(stream >> 32)};
    U32 low = U32(seed), high = U32(seed >> 32);
    for (int turn = 0; turn < 10; turn++) {
        U64 p = U64(x.a) * 0xD2511F53u, q = U64(x.c) * 0xCD9E8D57u;
        x = {U32(q >> 32) ^ x.b ^ low, U32(q), U32(p >> 32) ^ x.d ^ high, U32(p)};
        low += 0x9E3779B9u;
        high += 0xBB67AE85u;
    }
    return x;
}

// `table` holds the size of each dim, and then each dim's offsets.
KERNEL draw(T* out, const U64* table, I64 count, I64 dims, I64 table_len, U64 seed, U64 stream, I64 normal,
            F64 start, F64 spread, F64 ceiling) {
    FOR_THREADS(i, count) {
        U64 index = 0;
        I64 rest = i, list = table_len;
        for (I64 dim = dims - 1; dim >= 0; dim--) {
            list -= table[dim];
            index += table[list + take_digit(rest, table[dim])];
        }
        Words words = philox(index / 4, stream, seed);
        F64 u0 = (index & 2 ? words.c : words.a) / 4294967296.0, u1 = (index & 2 ? words.d : words.b) / 4294967296.0;
        F64 standard = index & 1 ? u1 : u0;
        if (normal) {
            F64 angle = 6.283185307179586 * u1;
            standard = sqrt(-2 * log(1 - u0)) * (index & 1 ? sin(angle) : cos(angle));
        }
        F64 value = start + spread * standard;
        store(out[i], value < ceiling ? value : ceiling);
    }
}

struct Step { F64 size, unbias, eps, grad_scale, decay, take1, keep2, take2; };

// The gradient is of T, or if `wide`, of R.
KERNEL adamw(T* param, R* first, R* second, const void* grad, I64 wide, I64 count, Step step) {
    FOR_THREADS(i, count) {
        R g = (wide ? ((const R*)grad)[i] : load(((const T*)grad)[i])) * R(step.grad_scale);
        R mean = first[i] + (g - first[i]) * R(step.take1);
        R square = second[i] * R(step.keep2) + g * g * R(step.take2);
        R change = R(step.size) * mean / (sqrt(square) * R(step.unbias) + R(step.eps));
        store(param[i], load(param[i]) * R(step.decay) - change);
        first[i] = mean;
        second[i] = square;
    }
}
