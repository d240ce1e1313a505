// cuBLAS's real-valued products, in plain loops that sum in double. Its headers need others that
// TensorFlow does not ship, so its enums are ints here.
#include <cstring>

#include "tests/simulated_gpu/driver/memory.h"
#include "tests/simulated_gpu/driver/state.h"
#include "tests/simulated_gpu/ptx/types.h"

namespace simulated_gpu::cublas {

constexpr int kFloat = 0, kDouble = 1, kHalf = 2, kBfloat16 = 14;  // of cudaDataType
constexpr int kExecutionFailed = 13;

// A batch of matrices in column-major order.
struct Matrices {
  uint64_t address;
  int data_type;
  int leading;
  bool transposed = false;
  int64_t stride = 0;

  ptx::Type ElementType() const {
    if (data_type == kBfloat16) return ptx::TypeNamed("bf16");
    if (data_type > kHalf) ptx::Fail("unsupported data type");
    return {ptx::Type::kFloat, data_type == kDouble ? 64 : data_type == kFloat ? 32 : 16};
  }

  char* At(int64_t batch, int64_t row, int64_t column) const {
    const int64_t index = transposed ? column + row * leading : row + column * leading;
    const int size = ElementType().bits / 8;
    return BytesForKernel(address + (batch * stride + index) * size, size);
  }

  double Get(int64_t batch, int64_t row, int64_t column) const {
    uint64_t bits = 0;
    std::memcpy(&bits, At(batch, row, column), ElementType().bits / 8);
    return ptx::ToReal(bits, ElementType());
  }

  void Set(int64_t batch, int64_t row, int64_t column, double value) const {
    const uint64_t bits = ptx::FromReal(value, ElementType());
    std::memcpy(At(batch, row, column), &bits, ElementType().bits / 8);
  }
};

// c = alpha a b + beta c, where c is m by n. The factors are floats, unless c holds doubles.
int Gemm(int m, int n, int k, const void* alpha, Matrices a, Matrices b, const void* beta,
         Matrices c, int batches = 1) {
  const auto read = [&](const void* x) {
    return c.data_type == kDouble ? *static_cast<const double*>(x) : *static_cast<const float*>(x);
  };
  const auto multiply = [&] {
    if (!CurrentContext()) ptx::Fail("there is no current context");
    for (int batch = 0; batch < batches; ++batch) {
      for (int column = 0; column < n; ++column) {
        for (int row = 0; row < m; ++row) {
          double sum = 0;
          for (int l = 0; l < k; ++l) sum += a.Get(batch, row, l) * b.Get(batch, l, column);
          // With no beta, c may be unwritten, and so NaN.
          const double kept = read(beta) ? read(beta) * c.Get(batch, row, column) : 0;
          c.Set(batch, row, column, read(alpha) * sum + kept);
        }
      }
    }
  };
  return Try("multiply matrices", CUDA_ERROR_UNKNOWN, multiply) ? kExecutionFailed : 0;
}

// As rows, y = x a', which makes the vectors' increments their leading dimensions.
int Gemv(int type, int ta, int m, int n, const void* alpha, uint64_t a, int lda, uint64_t x,
         int incx, const void* beta, uint64_t y, int incy) {
  return Gemm(1, ta ? n : m, ta ? m : n, alpha, {x, type, incx}, {a, type, lda, !ta}, beta,
              {y, type, incy});
}

// The parameters have the names of cuBLAS's reference.
extern "C" {

int cublasGemmStridedBatchedEx(void*, int ta, int tb, int m, int n, int k, const void* alpha,
                               uint64_t a, int a_type, int lda, int64_t a_stride, uint64_t b,
                               int b_type, int ldb, int64_t b_stride, const void* beta, uint64_t c,
                               int c_type, int ldc, int64_t c_stride, int batches) {
  return Gemm(m, n, k, alpha, {a, a_type, lda, ta != 0, a_stride},
              {b, b_type, ldb, tb != 0, b_stride}, beta, {c, c_type, ldc, false, c_stride},
              batches);
}

int cublasGemmEx(void*, int ta, int tb, int m, int n, int k, const void* alpha, uint64_t a,
                 int a_type, int lda, uint64_t b, int b_type, int ldb, const void* beta, uint64_t c,
                 int c_type, int ldc) {
  return Gemm(m, n, k, alpha, {a, a_type, lda, ta != 0}, {b, b_type, ldb, tb != 0}, beta,
              {c, c_type, ldc});
}

[[gnu::alias("cublasGemmEx")]] decltype(cublasGemmEx) cublasSgemmEx;

#define DEFINE_PRODUCTS(letter, type)                                                              \
  int cublas##letter##gemv_v2(void*, int ta, int m, int n, const void* alpha, uint64_t a, int lda, \
                              uint64_t x, int incx, const void* beta, uint64_t y, int incy) {      \
    return Gemv(type, ta, m, n, alpha, a, lda, x, incx, beta, y, incy);                            \
  }                                                                                                \
  int cublas##letter##gemm_v2(void*, int ta, int tb, int m, int n, int k, const void* alpha,       \
                              uint64_t a, int lda, uint64_t b, int ldb, const void* beta,          \
                              uint64_t c, int ldc) {                                               \
    return Gemm(m, n, k, alpha, {a, type, lda, ta != 0}, {b, type, ldb, tb != 0}, beta,            \
                {c, type, ldc});                                                                   \
  }                                                                                                \
  int cublas##letter##gemmStridedBatched(void*, int ta, int tb, int m, int n, int k,               \
                                         const void* alpha, uint64_t a, int lda, int64_t a_stride, \
                                         uint64_t b, int ldb, int64_t b_stride, const void* beta,  \
                                         uint64_t c, int ldc, int64_t c_stride, int batches) {     \
    return Gemm(m, n, k, alpha, {a, type, lda, ta != 0, a_stride},                                 \
                {b, type, ldb, tb != 0, b_stride}, beta, {c, type, ldc, false, c_stride},          \
                batches);                                                                          \
  }

DEFINE_PRODUCTS(S, kFloat)
DEFINE_PRODUCTS(D, kDouble)

int cublasCreate_v2(void** handle) {
  *handle = handle;
  return 0;
}

int cublasLtCreate(void** handle) { return cublasCreate_v2(handle); }
int cublasDestroy_v2() { return 0; }
int cublasLtDestroy() { return 0; }
int cublasSetStream_v2() { return 0; }
int cublasSetWorkspace_v2() { return 0; }
int cublasSetPointerMode_v2() { return 0; }
int cublasSetMathMode() { return 0; }

int cublasGetPointerMode_v2(void*, int* mode) { return *mode = 0; }
int cublasGetMathMode(void*, int* mode) { return *mode = 0; }

int cublasGetStream_v2(void*, void** stream) {
  *stream = nullptr;
  return 0;
}

int cublasGetVersion_v2(void*, int* version) {
  *version = 120500;
  return 0;
}

// TensorFlow answers a missing call with an error, and crashes if that error has no text.
const char* cublasGetStatusString(int) { return "the simulated cuBLAS failed, or lacks this call"; }

}  // extern "C"

}  // namespace simulated_gpu::cublas
