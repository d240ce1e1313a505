#include "cc/muon/newton_schulz.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <memory>
#include <new>

#include "cc/cpu/dispatch.h"
#include "cc/muon/product.h"

namespace tf_optim::muon {
namespace {

constexpr double kLeastNorm = 1e-7;
constexpr int64_t kPanelRows = 256;
constexpr double kProductsPerElement = 32;  // multiply-adds that take as long as an update of one

MultiplyRows* ChooseMultiply() {
#ifdef __x86_64__
  if (cpu::DefaultInstructionSet() == "avx512") return avx512::Multiply;
  if (cpu::DefaultInstructionSet() == "avx2") return avx2::Multiply;
#endif
  return baseline::Multiply;
}

// Calls body(k) for each k. A thread of the pool must not throw, and both we and Eigen allocate.
template <class Body>
void ForEach(const cpu::Threads& threads, int64_t count, double multiply_adds, Body&& body) {
  std::atomic<int64_t> next = 0;
  std::atomic<bool> out_of_memory = false;
  const auto elements = static_cast<int64_t>(multiply_adds / kProductsPerElement);
  cpu::ParallelFor(threads, std::min<int64_t>(count, threads.count), elements, [&](auto, auto) {
    try {
      for (int64_t k = next++; k < count; k = next++) body(k);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  });
  if (out_of_memory) throw std::bad_alloc();
}

double CostOf(const Matrix& m) {
  return static_cast<double>(m.rows * m.columns) * std::min(m.rows, m.columns) * m.rounds.size();
}

// A thread keeps a small one, since fresh pages would take a third as long as the products.
std::shared_ptr<float[]> Scratch(int64_t size) {
  constexpr int64_t kKept = 1 << 19;
  if (size > kKept) return std::shared_ptr<float[]>(new float[size]);
  thread_local const std::shared_ptr<float[]> kept(new float[kKept]);
  return kept;
}

class Iteration {
 public:
  Iteration(const Matrix& m, MultiplyRows* multiply, const cpu::Threads& threads)
      : m_(m), multiply_(multiply), threads_(threads), n_(std::min(m.rows, m.columns)) {}

  void Run() const {
    const int64_t size = m_.rows * m_.columns, total = m_.rounds.size();
    const int64_t spans = (total + m_.span - 1) / m_.span;
    const auto scratch = Scratch(size + (m_.span > 1 ? 4 : 2) * n_ * n_);
    // Each span moves X to the other array, and the last one must leave it in the result.
    float *x = m_.result, *next = scratch.get();
    if (spans % 2) std::swap(x, next);
    WriteNormalized(x, total == 0 ? m_.result_scale : 1);
    for (int64_t left = spans - 1, first = 0; left >= 0; --left) {
      const int64_t last = total - left * m_.span;
      const float* q = Factor(x, first, last, scratch.get() + size);
      Multiply(
          {Product::kGeneral, IsWide() ? q : x, IsWide() ? x : q, next, m_.rows, m_.columns, n_});
      std::swap(x, next);
      first = last;
    }
  }

 private:
  bool IsWide() const { return m_.rows <= m_.columns; }

  void WriteNormalized(float* x, double scale) const {
    constexpr int kWidth = 8;  // sums that do not wait for each other
    const int64_t size = m_.rows * m_.columns;
    const float *g = m_.gradient, *a = m_.momentum;
    const float g_weight = m_.gradient_weight, a_weight = m_.momentum_weight;
    for (int64_t i = 0; i < size; ++i) x[i] = g_weight * g[i] + a_weight * a[i];
    double sums[kWidth] = {}, squares = 0;
    for (int64_t at = 0; at + kWidth <= size; at += kWidth) {
      for (int k = 0; k < kWidth; ++k) sums[k] += double{x[at + k]} * x[at + k];
    }
    for (int64_t i = size - size % kWidth; i < size; ++i) squares += double{x[i]} * x[i];
    for (const double sum : sums) squares += sum;
    scale /= std::sqrt(squares) + kLeastNorm;  // which may be too small for a float
    for (int64_t i = 0; i < size; ++i) x[i] = static_cast<float>(x[i] * scale);
  }

  // The symmetric matrix by which rounds [first, last) multiply X. It lies in `squares`.
  const float* Factor(const float* x, int64_t first, int64_t last, float* squares) const {
    float *r = squares, *z = r + n_ * n_, *q = nullptr, *spare = nullptr;
    const auto form = IsWide() ? Product::kSymmetricOfRows : Product::kSymmetricOfColumns;
    Multiply({form, x, x, r, n_, n_, std::max(m_.rows, m_.columns)});
    for (int64_t k = first;; ++k) {
      const float scale = k + 1 == static_cast<int64_t>(m_.rounds.size()) ? m_.result_scale : 1;
      const float a = m_.rounds[k].a * scale, b = m_.rounds[k].b * scale,
                  c = m_.rounds[k].c * scale;
      MultiplyCommuting(r, r, z);
      for (int64_t i = 0; i < n_ * n_; ++i) z[i] = b * r[i] + c * z[i];
      for (int64_t i = 0; i < n_; ++i) z[i * n_ + i] += a;
      if (k > first) {
        MultiplyCommuting(q, z, spare);
        std::swap(q, spare);
      }
      if (k + 1 == last) return k > first ? q : z;
      if (k == first) q = z + n_ * n_, spare = q + n_ * n_;
      MultiplyCommuting(z, r, spare);
      MultiplyCommuting(spare, z, r);
      if (k == first) std::swap(q, z);
    }
  }

  // The product of two polynomials in one symmetric matrix is symmetric.
  void MultiplyCommuting(const float* a, const float* b, float* c) const {
    Multiply({Product::kSymmetricOfRows, a, b, c, n_, n_, n_});
  }

  void Multiply(const Product& p) const {
    const int64_t panels = (p.rows + kPanelRows - 1) / kPanelRows;
    const auto start = [&](int64_t k) {
      return k == panels ? p.rows : p.rows * k / panels / 8 * 8;
    };
    // The lowest panel of a symmetric product is the longest.
    ForEach(threads_, panels, static_cast<double>(p.rows * p.columns) * p.depth,
            [&](int64_t k) { multiply_(p, start(panels - 1 - k), start(panels - k)); });
  }

  const Matrix& m_;
  MultiplyRows* multiply_;
  const cpu::Threads& threads_;
  int64_t n_;
};

}  // namespace

void Orthogonalize(std::vector<Matrix> matrices, const cpu::Threads& threads) {
  static MultiplyRows* const multiply = ChooseMultiply();
  std::sort(matrices.begin(), matrices.end(),
            [](const Matrix& a, const Matrix& b) { return CostOf(a) > CostOf(b); });
  double left = 0;
  for (const Matrix& m : matrices) left += CostOf(m);
  // A thread takes a whole matrix. One that is much more than its share goes by panels, and its
  // task lets idle threads help.
  const cpu::Threads alone;
  ForEach(threads, matrices.size(), left, [&](int64_t k) {
    const bool is_shared = CostOf(matrices[k]) * threads.count > left / 2;
    Iteration(matrices[k], multiply, is_shared ? threads : alone).Run();
  });
}

}  // namespace tf_optim::muon
