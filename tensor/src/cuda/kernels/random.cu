// Random numbers, to the bits that cpu/random.rs defines, and the sampling of tokens.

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
KERNEL draw(T* out, const U64* table, I64 count, I64 dims, I64 table_len, U64 seed, U64 stream, const U64* streams,
            I64 normal, F64 start, F64 spread, F64 ceiling) {
    FOR_THREADS(i, count) {
        U64 index = 0;
        I64 rest = i, list = table_len;
        for (I64 dim = dims - 1; dim >= 0; dim--) {
            list -= table[dim];
            index += table[list + take_digit(rest, table[dim])];
        }
        Words words = philox(index / 4, stream + *streams, seed);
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

// `Sampling` of ops/sample.rs.
struct Sampling {
    F64 temperature, top_p;
    U64 seed, stream;
};

struct Runner {
    R score;
    I64 token;

    DEVICE bool beats(Runner other) const {
        return score > other.score || (score == other.score && token < other.token);
    }
};

DEVICE Runner from_lane(Runner x, int distance) { return {from_lane(x.score, distance), from_lane(x.token, distance)}; }
DEVICE Runner block_best(Runner x) { return across_block(x, [](Runner a, Runner b) { return a.beats(b) ? a : b; }); }

// The logarithm of -ln(u). An unlikely token wins only with a `u` near 1, so there its distance from 1 is what counts.
DEVICE R log_time(U32 word) {
    const R unit = 1 / 4294967296.0;
    return log(word >> 31 ? -log1p(-R(0u - word) * unit) : -log(R(word) * unit));
}

#define FOR_TOKENS(i, len) _Pragma("unroll 8") FOR_LANES(i, len)

// A block for each row. Nothing is sorted: all tokens race, and a winner that turns out to be outside the nucleus is
// left out of the next race, with all that are less likely. That takes about 1 / top_p races, and few at worst.
KERNEL sample(I64* tokens, F32* logprobs, const T* logits, const Sampling* settings, I64 rows, I64 len) {
    FOR_BLOCKS(row, rows) {
        const T* x = logits + row * len;
        const Sampling how = settings[row];
        auto by_logit = [&](I64 i) { return Runner{load(x[i]), i}; };
        Runner top = {-infinity(), 0};
        FOR_TOKENS(i, len) if (by_logit(i).beats(top)) top = by_logit(i);
        top = block_best(top);
        // The tempered weight of the tokens that are likelier than `limit`. A NaN among the logits makes it NaN.
        auto weight_before = [&](Runner limit, R coldness) {
            R sum = 0;
            FOR_TOKENS(i, len) {
                if (!limit.beats(by_logit(i)) && i != limit.token) sum += exp((load(x[i]) - top.score) * coldness);
            }
            return block_sum(sum);
        };
        Runner limit = {-infinity(), len}, winner = top;
        const R log_sum = log(weight_before(limit, 1));

        if (how.temperature > 0 && log_sum == log_sum) {
            // Neither 0 nor infinity, which would meet each other in a product.
            const R coldness = how.temperature < 1e-30 ? 1e30 : how.temperature > 1e30 ? 1e-30 : 1 / how.temperature;
            const R share = how.top_p < 1 ? R(how.top_p) * weight_before(limit, coldness) : R(0);
            do {
                Runner best = {-infinity(), top.token};
                FOR_LANES(four, (len + 3) / 4) {
                    const Words words = philox(four, how.stream, how.seed);
                    const U32 noise[4] = {words.a, words.b, words.c, words.d};
                    UNROLLED(j, 4) {
                        const I64 i = 4 * four + j;
                        if (i >= len || !by_logit(i).beats(limit)) continue;
                        const R score = (load(x[i]) - top.score) * coldness - log_time(noise[j]);
                        if (score > best.score) best = {score, i};
                    }
                }
                limit = winner = by_logit(block_best(best).token);
            } while (how.top_p < 1 && winner.token != top.token && weight_before(winner, coldness) >= share);
        }
        if (threadIdx.x == 0) tokens[row] = winner.token, logprobs[row] = winner.score - top.score - log_sum;
    }
}
