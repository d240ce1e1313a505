// Muon's Newton-Schulz iteration on the CPU, in float32. tf_optim/_rules/newton_schulz.py has the
// formulas, and the same in stock ops.
#ifndef TF_OPTIM_MUON_NEWTON_SCHULZ_H_
#define TF_OPTIM_MUON_NEWTON_SCHULZ_H_

#include <vector>

#include "cc/cpu/parallel.h"

namespace tf_optim::muon {

struct Quintic {
  float a, b, c;
};

// The input is the sum of the gradient and the momentum, each times its weight.
struct Matrix {
  const float *gradient, *momentum;
  float gradient_weight, momentum_weight;
  float* result;
  float result_scale;
  int64_t rows, columns;
  std::vector<Quintic> rounds;
  int64_t span;  // the most rounds that share one Gram matrix
};

// The results do not depend on the number of threads.
void Orthogonalize(std::vector<Matrix> matrices, const cpu::Threads& threads);

}  // namespace tf_optim::muon

#endif  // TF_OPTIM_MUON_NEWTON_SCHULZ_H_
