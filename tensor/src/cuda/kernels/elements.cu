// The elements of each dtype, and the ways between them and numbers. Users' kernels get this file and no
// other. In front of it, source.rs defines ELEMENT and LANE.

typedef float F32;
typedef double F64;
typedef long long I64;
typedef unsigned long long U64;
typedef int I32;
typedef unsigned U32;
typedef unsigned char U8;
struct BF16 { unsigned short bits; };
struct F16 { unsigned short bits; };
struct Bool { U8 byte; };

// What tensors hold, and what arithmetic is done in.
typedef ELEMENT T;
typedef LANE R;

#define DEVICE __device__ __forceinline__

constexpr I64 I64_MAX = 0x7fffffffffffffffll, I64_MIN = -I64_MAX - 1;

DEVICE F32 load(F32 x) { return x; }
DEVICE F64 load(F64 x) { return x; }
DEVICE I64 load(I64 x) { return x; }
DEVICE I64 load(I32 x) { return x; }
DEVICE I64 load(U32 x) { return x; }
DEVICE I64 load(U8 x) { return x; }
DEVICE I64 load(Bool x) { return x.byte != 0; }
DEVICE F32 load(BF16 x) { return __uint_as_float(U32(x.bits) << 16); }

DEVICE F32 load(F16 x) {
#ifdef __CUDA_ARCH__
    F32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
#else
    return __builtin_bit_cast(_Float16, x.bits);
#endif
}

DEVICE F16 to_f16(F32 x) {
    F16 half;
#ifdef __CUDA_ARCH__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(x));
#else
    half.bits = __builtin_bit_cast(unsigned short, _Float16(x));
#endif
    return half;
}

// To nearest, ties to even. The instruction for this would need sm_80.
DEVICE BF16 to_bf16(F32 x) {
    U32 bits = __float_as_uint(x);
    U32 rounded = x != x ? bits | 1u << 22 : bits + 0x7fffu + (bits >> 16 & 1u);
    return BF16{(unsigned short)(rounded >> 16)};
}

// Floats truncate and saturate, and NaN becomes 0.
DEVICE I64 to_i64(I64 x) { return x; }
template <class V> DEVICE I64 to_i64(V x) {
    const V limit = V(9223372036854775808.0);
    return x != x ? 0 : x >= limit ? I64_MAX : x <= -limit ? I64_MIN : I64(x);
}

// Integers go by way of F64, as on the processor.
DEVICE F32 to_f32(F32 x) { return x; }
template <class V> DEVICE F32 to_f32(V x) { return F32(F64(x)); }

template <class V> DEVICE void store(F32& to, V x) { to = to_f32(x); }
template <class V> DEVICE void store(F64& to, V x) { to = F64(x); }
template <class V> DEVICE void store(BF16& to, V x) { to = to_bf16(to_f32(x)); }
template <class V> DEVICE void store(F16& to, V x) { to = to_f16(to_f32(x)); }
template <class V> DEVICE void store(I64& to, V x) { to = to_i64(x); }
template <class V> DEVICE void store(I32& to, V x) { to = I32(to_i64(x)); }
template <class V> DEVICE void store(U32& to, V x) { to = U32(to_i64(x)); }
template <class V> DEVICE void store(U8& to, V x) { to = U8(to_i64(x)); }
template <class V> DEVICE void store(Bool& to, V x) { to.byte = x != 0; }
