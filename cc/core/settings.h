// One variable's settings for one call, read on the device that runs it.
#ifndef TF_OPTIM_CORE_SETTINGS_H_
#define TF_OPTIM_CORE_SETTINGS_H_

#include "cc/core/random.h"
#include "cc/core/types.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

// See SettingIndex and Call for the meanings.
struct Settings {
  Action action;
  uint32_t key;  // hash of seed, step and variable
  bool first_update;
  bool moving;
  bool overwrite;
  bool zero_infs;
  bool zero_nans;
  float saturate;
  float gradient_scale;
  float micro_step_weight;
  float clip_value;
  float clip_scale;
  float decay;  // rate * weight decay
  float average_weight;
  float coefficients[kMaxCoefficients];
  float rule_sums[kSumCount - kRuleSums];  // of the statistics pass, during the update
  char* scratch;
};

TF_OPTIM_INLINE void LoadSettings(const Call& call, const Tensor& t, Pass pass, Settings& s) {
  const auto word = [](double x) {
    return static_cast<uint32_t>(x >= 0 && x < 0x1p62 ? static_cast<int64_t>(x) : 0);
  };
  const auto read = [&](int index) {
    const SettingSource& from = call.settings[index];
    return from.data[int64_t{from.stride} * t.id];
  };
  const auto read_float = [&](int index) { return static_cast<float>(read(index)); };
  const double action = read(kAction);
  const double step = read(kStep);
  s.action = action == 2 ? Action::kUpdate : action == 1 ? Action::kAccumulate : Action::kSkip;
  s.key = Absorb(Absorb(Mix(call.seed), word(step)), word(read(kStream)));
  s.first_update = step == 1;
  s.moving = read(kLearningRate) != 0;
  s.overwrite = read(kOverwrite) != 0;
  s.zero_infs = call.zero_infs;
  s.zero_nans = call.zero_nans;
  s.saturate = read_float(kSaturate);
  s.gradient_scale = read_float(kGradientScale);
  s.micro_step_weight = 1.0f / read_float(kMicroSteps);
  s.clip_value = read_float(kClipValue);
  s.clip_scale = read_float(kClipScale);
  s.decay = static_cast<float>(read(kLearningRate) * read(kWeightDecay));
  s.average_weight = read_float(kAverageWeight);
  for (int k = 0; k < kMaxCoefficients; ++k) {
    const int index = kCommonSettings + k;
    s.coefficients[k] = index < call.setting_count ? read_float(index) : 0.0f;
  }
  for (int k = kRuleSums; k < kSumCount; ++k) {
    s.rule_sums[k - kRuleSums] =
        pass == Pass::kUpdate ? static_cast<float>(call.sums[t.id].value[k]) : 0.0f;
  }
  s.scratch = call.scratch;
}

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_SETTINGS_H_
