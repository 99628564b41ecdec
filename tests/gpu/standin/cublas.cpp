// cuBLAS: column-major matrix products, with every size, leading dimension and buffer checked.
#include <bit>
#include <cstring>
#include <set>
#include <vector>

#include "standin.h"

namespace standin {
namespace {

const char* const GEMM = "cublasGemmStridedBatchedEx";
const char* const GROUPED = "cublasGemmGroupedBatchedEx";

enum { BLAS_INVALID_VALUE = 7, BLAS_NOT_SUPPORTED = 15 };
enum Type { F32 = 0, F64 = 1, F16 = 2, BF16 = 14 };
enum Compute { COMPUTE_32F = 68, COMPUTE_64F = 70 };
enum Operation { PLAIN, TRANSPOSED };

struct Handle {
    int device;
    Stream* stream;
    std::set<std::vector<int>> loaded{};
};

// A batch of matrices that are `rows` by `columns` once their operation is applied.
struct Matrices {
    const char* name;
    char* data;
    int type, operation;
    long rows, columns, leading, stride;

    long width() const { return type == F64 ? 8 : type == F32 ? 4 : 2; }

    char* at(long batch, long row, long column) const {
        long within = operation == PLAIN ? row + column * leading : column + row * leading;
        return data + (batch * stride + within) * width();
    }

    size_t bytes(long count) const { return at(count - 1, rows - 1, columns - 1) + width() - data; }

    int check(long count, int device) const {
        long least = operation == PLAIN ? rows : columns;
        if (leading < least) {
            return reject(BLAS_INVALID_VALUE, "%s: the leading dimension of %s is %ld, below %ld", GEMM, name,
                          leading, least);
        }
        if (stride < 0 || uintptr_t(data) % width() || (operation != PLAIN && operation != TRANSPOSED)) {
            return reject(BLAS_INVALID_VALUE, "%s: %s has a bad stride, alignment or operation", GEMM, name);
        }
        return check_buffer(GEMM, data, bytes(count), device) ? BLAS_INVALID_VALUE : 0;
    }

    double get(long batch, long row, long column) const {
        char* element = at(batch, row, column);
        switch (type) {
            case F64: return *reinterpret_cast<double*>(element);
            case F32: return *reinterpret_cast<float*>(element);
            case F16: return *reinterpret_cast<_Float16*>(element);
            default: return std::bit_cast<float>(uint32_t(*reinterpret_cast<uint16_t*>(element)) << 16);
        }
    }

    void set(long batch, long row, long column, double value) const {
        char* element = at(batch, row, column);
        uint32_t bits = std::bit_cast<uint32_t>(float(value));
        uint32_t rounded = value != value ? 0x7fffffff : bits + 0x7fff + (bits >> 16 & 1);
        switch (type) {
            case F64: *reinterpret_cast<double*>(element) = value; break;
            case F32: *reinterpret_cast<float*>(element) = value; break;
            case F16: *reinterpret_cast<_Float16*>(element) = float(value); break;
            default: *reinterpret_cast<uint16_t*>(element) = rounded >> 16;
        }
    }
};

template <class Real>
__attribute__((optimize("O3"))) void multiply(const Matrices& a, const Matrices& b, const Matrices& c, long count,
                                              Real alpha, Real beta) {
    long m = c.rows, n = c.columns, k = a.columns;
    std::vector<Real> left(m * k), sums;
    for (long batch = 0; batch < count; batch++) {
        for (long p = 0; p < k; p++) {
            for (long i = 0; i < m; i++) left[p * m + i] = a.get(batch, i, p);
        }
        for (long j = 0; j < n; j++) {
            sums.assign(m, 0);
            Real* sum = sums.data();
            for (long p = 0; p < k; p++) {
                Real factor = b.get(batch, p, j);
                const Real* column = left.data() + p * m;
                for (long i = 0; i < m; i++) sum[i] += column[i] * factor;
            }
            for (long i = 0; i < m; i++) {
                c.set(batch, i, j, alpha * sum[i] + (beta == 0 ? 0 : beta * Real(c.get(batch, i, j))));
            }
        }
    }
}

template <class Real>
void queue(Stream* stream, Matrices a, Matrices b, Matrices c, long count, const void* alpha, const void* beta) {
    submit(stream, [=, alpha = *static_cast<const Real*>(alpha), beta = *static_cast<const Real*>(beta)] {
        if (!access(GEMM, a.data, a.bytes(count), Access::Read) &&
            !access(GEMM, b.data, b.bytes(count), Access::Read) &&
            !access(GEMM, c.data, c.bytes(count), Access::Write)) {
            multiply(a, b, c, count, alpha, beta);
        }
        return true;
    });
}

// One product of a group. Its addresses are on the device, so they are known only when its turn comes.
struct Product {
    Matrices a, b, c;
    double alpha, beta;

    void run(int device) const {
        long bytes = a.columns * a.width(), alignment = a.width() > 2 ? 1 : bytes % 16 == 0 ? 16 : bytes % 4 == 0 ? 4 : 1;
        for (const Matrices* x : {&a, &b, &c}) {
            if (uintptr_t(x->data) % alignment) {
                reject(BLAS_INVALID_VALUE, "%s: %s is not aligned to %ld bytes", GROUPED, x->name, alignment);
                return;
            }
            if (x->check(1, device) || access(GROUPED, x->data, x->bytes(1), x == &c ? Access::Write : Access::Read)) return;
        }
        a.type == F64 ? multiply<double>(a, b, c, 1, alpha, beta) : multiply<float>(a, b, c, 1, alpha, beta);
    }
};

}  // namespace

API int cublasGetProperty(int property, int* value) {
    *value = property == 0 ? 13 : 0;
    return 0;
}

API int cublasCreate_v2(Handle** handle) {
    if (check_current(__func__, current_device())) return BLAS_INVALID_VALUE;
    load(__func__);
    *handle = new Handle{current_device(), nullptr};
    return 0;
}

API int cublasSetStream_v2(Handle* handle, Stream* stream) {
    if (check_current(__func__, handle->device) || check_stream(__func__, stream)) return BLAS_INVALID_VALUE;
    handle->stream = stream;
    return 0;
}

// Sums here are always in full precision, so only the modes that promise as much are taken.
API int cublasSetMathMode(Handle*, int mode) {
    constexpr int DISALLOW_REDUCED_PRECISION_REDUCTION = 16;
    if (mode == DISALLOW_REDUCED_PRECISION_REDUCTION) return 0;
    return reject(BLAS_NOT_SUPPORTED, "cublasSetMathMode: mode %d may round partial sums", mode);
}

API int cublasGemmStridedBatchedEx(Handle* handle, int a_operation, int b_operation, int m, int n, int k,
                                   const void* alpha, char* a_data, int a_type, int lda, long a_stride,
                                   char* b_data, int b_type, int ldb, long b_stride, const void* beta,
                                   char* c_data, int c_type, int ldc, long c_stride, int count, int compute, int) {
    if (check_current(GEMM, handle->device) || check_stream(GEMM, handle->stream)) return BLAS_INVALID_VALUE;
    if (m <= 0 || n <= 0 || k <= 0 || count <= 0) {
        return reject(BLAS_INVALID_VALUE, "%s: %d products of %d x %d x %d", GEMM, count, m, n, k);
    }
    bool half = a_type == F16 || a_type == BF16;
    if (!(half || a_type == F32 || a_type == F64) || b_type != a_type ||
        !(c_type == a_type || (half && c_type == F32)) || compute != (a_type == F64 ? COMPUTE_64F : COMPUTE_32F)) {
        return reject(BLAS_NOT_SUPPORTED, "%s: types %d and %d into %d by %d", GEMM, a_type, b_type, c_type, compute);
    }
    Matrices a{"A", a_data, a_type, a_operation, m, k, lda, a_stride};
    Matrices b{"B", b_data, b_type, b_operation, k, n, ldb, b_stride};
    Matrices c{"C", c_data, c_type, PLAIN, m, n, ldc, c_stride};
    for (const Matrices& operand : {a, b, c}) TRY(operand.check(count, handle->device));
    if (count > 1 && size_t(c_stride * c.width()) < c.bytes(1)) {
        return reject(BLAS_INVALID_VALUE, "%s: the results overlap", GEMM);
    }
    // cuBLAS loads each of its kernels at the first product that needs it.
    if (handle->loaded.insert({a_type, c_type, a_operation, b_operation}).second) load(GEMM);
    auto held = [&](const Matrices& x) { return size_t((x.stride ? count : 1) * x.rows * x.columns * x.width()); };
    if (is_dry()) return note_in_ledger("gemm", {held(c), held(a), held(b)}), 0;
    (a_type == F64 ? queue<double> : queue<float>)(handle->stream, a, b, c, count, alpha, beta);
    return 0;
}

API int cublasGemmGroupedBatchedEx(Handle* handle, const int* a_operations, const int* b_operations, const int* m,
                                   const int* n, const int* k, const void* alpha, char** a_list, int a_type,
                                   const int* lda, char** b_list, int b_type, const int* ldb, const void* beta,
                                   char** c_list, int c_type, const int* ldc, int groups, const int* sizes, int compute) {
    if (check_current(GROUPED, handle->device) || check_stream(GROUPED, handle->stream)) return BLAS_INVALID_VALUE;
    if (!(a_type == F16 || a_type == BF16 || a_type == F32 || a_type == F64) || b_type != a_type || c_type != a_type ||
        compute != (a_type == F64 ? COMPUTE_64F : COMPUTE_32F)) {
        return reject(BLAS_NOT_SUPPORTED, "%s: types %d and %d into %d by %d", GROUPED, a_type, b_type, c_type, compute);
    }
    auto factor = [&](const void* list, int at) {
        return a_type == F64 ? static_cast<const double*>(list)[at] : static_cast<const float*>(list)[at];
    };
    std::vector<Product> products;
    std::vector<size_t> held(3);
    for (int at = 0; at < groups; at++) {
        if (m[at] <= 0 || n[at] <= 0 || k[at] <= 0 || sizes[at] <= 0) {
            return reject(BLAS_INVALID_VALUE, "%s: %d products of %d x %d x %d", GROUPED, sizes[at], m[at], n[at], k[at]);
        }
        Product product{{"A", nullptr, a_type, a_operations[at], m[at], k[at], lda[at], 0},
                        {"B", nullptr, b_type, b_operations[at], k[at], n[at], ldb[at], 0},
                        {"C", nullptr, c_type, PLAIN, m[at], n[at], ldc[at], 0},
                        factor(alpha, at), factor(beta, at)};
        products.insert(products.end(), sizes[at], product);
        int which = 0;
        for (const Matrices& x : {product.c, product.a, product.b}) held[which++] += sizes[at] * x.rows * x.columns * x.width();
    }
    if (products.empty()) return reject(BLAS_INVALID_VALUE, "%s: %d groups", GROUPED, groups);
    size_t bytes = products.size() * sizeof(char*);
    for (char** list : {a_list, b_list, c_list}) {
        if (check_buffer(GROUPED, list, bytes, handle->device)) return BLAS_INVALID_VALUE;
    }
    if (handle->loaded.insert({a_type, a_operations[0], b_operations[0]}).second) load(GROUPED);
    if (is_dry()) return note_in_ledger("gemm", held), 0;
    submit(handle->stream, [=, device = handle->device] {
        for (char** list : {a_list, b_list, c_list}) {
            if (access(GROUPED, list, bytes, Access::Read)) return true;
        }
        for (size_t at = 0; at < products.size(); at++) {
            Product product = products[at];
            product.a.data = a_list[at], product.b.data = b_list[at], product.c.data = c_list[at];
            product.run(device);
        }
        return true;
    });
    return 0;
}

}  // namespace standin
