// Compiled once per instruction set, with TF_OPTIM_TARGET naming it.
// See Note [One namespace per target] in cc/core/target.h.
#include "cc/cpu/kernels.h"

#include "cc/core/passes.h"
#include "cc/core/quantize.h"
#include "cc/cpu/lanes.h"

#if TF_OPTIM_VECTOR_BYTES > 0
#include "cc/cpu/narrow.h"
#endif

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {
namespace {

void RunUnitsOnCpu(Pass pass, const Call& call, const Tensor& t, int64_t first, int64_t last,
                   Sums* result) {
  Settings settings;
  LoadSettings(call, t, pass, settings);
  Sums sums = {};
  VisitPass(pass, [&](auto tag) {
    RunUnits<CpuLanes, decltype(tag)::kPass>(t, settings, first, last, sums);
  });
  *result = sums;
}

template <int kCount>
void StreamTo(const float* source, float* const* targets, int64_t first, int64_t last) {
  float* target[kCount];
  for (int k = 0; k < kCount; ++k) target[k] = targets[k];
  TF_OPTIM_INDEPENDENT
  for (int64_t i = first; i < last; ++i) {
    TF_OPTIM_UNROLL
    for (int k = 0; k < kCount; ++k) target[k][i] += source[i];
  }
}

void StreamRange(const float* source, float* const* targets, int count, int64_t first,
                 int64_t last) {
  if (count == 1) StreamTo<1>(source, targets, first, last);
  if (count == 2) StreamTo<2>(source, targets, first, last);
  if (count == 3) StreamTo<3>(source, targets, first, last);
  if (count == 4) StreamTo<4>(source, targets, first, last);
}

}  // namespace

extern const CpuKernels kKernels = {RunUnitsOnCpu, StreamRange, QuantizeRange<CpuLanes>};

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim
