// A tile of each of a variable's slots, on its way through the rule.
#ifndef TF_OPTIM_CORE_SLOTS_H_
#define TF_OPTIM_CORE_SLOTS_H_

#include "cc/core/settings.h"
#include "cc/core/storage.h"

namespace tf_optim {
inline namespace TF_OPTIM_TARGET {

// Holds them in float32, whatever their formats. A CPU has a faster class for the usual narrow
// tiles, with the same members and the same results: cc/cpu/block_slots.h.
template <class L>
class WideSlots {
 public:
  TF_OPTIM_INLINE void Load(const Tensor& t, const Settings&, const Tile& tile,
                            Request<L>* requests) {
    TF_OPTIM_UNROLL
    for (int k = 0; k < kMaxSlots; ++k) {
      if (k >= t.slot_count) continue;
      PrefetchAhead<L>(t.slots[k], tile);
      float* values = requests[k].TakeSlot(t.slots[k], tile, storage_[k]);
      if (L::kInPlace) values_[k] = values;
    }
  }

  // Scales the gradient, decays the weights and applies the rule, in one loop.
  template <class R>
  TF_OPTIM_INLINE void Step(const R& rule, int size, const float* g, float scale, float* p,
                            float decay) {
    const uint32_t decays = decay != 0 ? ~0u : 0;  // a mask, since infinity * 0 is NaN
    L::Each(0, size, [&](int i, int) TF_OPTIM_INLINE_LAMBDA {
      float slot[kMaxSlots] = {};
      TF_OPTIM_UNROLL
      for (int k = 0; k < R::kSlots; ++k) slot[k] = Values(k)[i];
      float weight = p[i];
      weight -= FromBits(BitsOf(weight * decay) & decays);
      rule.Step(g[i] * scale, weight, slot);
      p[i] = weight;
      TF_OPTIM_UNROLL
      for (int k = 0; k < R::kSlots; ++k) Values(k)[i] = slot[k];
    });
  }

  TF_OPTIM_INLINE void Store(const Tensor& t, const Settings& s, const Tile& tile) {
    TF_OPTIM_UNROLL
    for (int k = 0; k < kMaxSlots; ++k) {
      if (k < t.slot_count) StoreSlot<L>(Values(k), tile, s.key, kSlotStream, t.slots[k]);
    }
  }

 private:
  // A pointer into this object would keep it out of a GPU's registers.
  TF_OPTIM_INLINE float* Values(int k) { return L::kInPlace ? values_[k] : storage_[k]; }

  alignas(64) float storage_[kMaxSlots][L::kSize];
  float* values_[kMaxSlots];
};

}  // namespace TF_OPTIM_TARGET
}  // namespace tf_optim

#endif  // TF_OPTIM_CORE_SLOTS_H_
