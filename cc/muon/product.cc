// Compiled once per instruction set. The build renames Eigen's namespace for each, for the reason
// in Note [One namespace per target] in cc/core/target.h.
#include "cc/muon/product.h"

// Matrices of up to 256 x 256 are then packed on the stack, whose pages are not fresh.
#define EIGEN_STACK_ALLOCATION_LIMIT (256 * 1024)
#include "Eigen/Core"

namespace tf_optim::TF_OPTIM_TARGET {
namespace {

using RowMajor = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Input = Eigen::Map<const RowMajor>;
using Output = Eigen::Map<RowMajor>;

void Mirror(Output c, int64_t first, int64_t last) {
  constexpr int64_t kSide = 16;  // of a square whose lines stay in the cache
  for (int64_t top = first; top < last; top += kSide) {
    const int64_t bottom = top + kSide < last ? top + kSide : last;
    for (int64_t j = 0; j < bottom; ++j) {
      for (int64_t i = j < top ? top : j + 1; i < bottom; ++i) c(j, i) = c(i, j);
    }
  }
}

template <class A, class B>
void MultiplySymmetric(const A& a, const B& b, Output c, int64_t first, int64_t last) {
  const int64_t count = last - first;
  const auto panel = a.middleRows(first, count);
  if (first > 0) c.block(first, 0, count, first).noalias() = panel * b.middleCols(0, first);
  c.block(first, first, count, count).triangularView<Eigen::Lower>() =
      panel * b.middleCols(first, count);
  Mirror(c, first, last);
}

}  // namespace

void Multiply(const Product& p, int64_t first, int64_t last) {
  Output c(p.c, p.rows, p.columns);
  const Input a(p.a, p.rows, p.depth), b(p.b, p.depth, p.columns);
  if (p.form == Product::kSymmetricOfRows) {
    MultiplySymmetric(a, Input(p.b, p.columns, p.depth).transpose(), c, first, last);
  } else if (p.form == Product::kSymmetricOfColumns) {
    MultiplySymmetric(Input(p.a, p.depth, p.rows).transpose(), b, c, first, last);
  } else {
    c.middleRows(first, last - first).noalias() = a.middleRows(first, last - first) * b;
  }
}

}  // namespace tf_optim::TF_OPTIM_TARGET
